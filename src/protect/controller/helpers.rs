//! Calls that pass through admission or may be slow, each kept out of the loop's way.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use kube::Client;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::k8s::Trouble;
use crate::policy::presets::InstalledCnis;
use crate::protect::authority::Held;
use crate::protect::marks::Address;
use crate::protect::wanted::Goal;
use crate::protect::{canary, cni};
use crate::sync::{Lock, Task};

pub struct Helpers {
    found: Arc<Mutex<Found>>,
    /// Where the live canary points, once the guard is ready for it.
    pub canary_address: watch::Sender<Option<Address>>,
    pub wants_cnis: Arc<AtomicBool>,
    /// Set while `release --all` is at work, so that the Secret is not made again.
    pub is_paused: Arc<AtomicBool>,
    _tasks: [Task; 3],
}

#[derive(Clone, Default, PartialEq)]
pub struct Found {
    pub held: Held,
    /// The last address that the canary came back from.
    pub reached: Option<Address>,
    /// What became of the last canary.
    pub reach: Option<Result<(), String>>,
    pub cnis: Option<Result<Option<InstalledCnis>, Trouble>>,
}

#[derive(Clone)]
struct Context {
    client: Client,
    goals: watch::Receiver<Arc<Goal>>,
    found: Arc<Mutex<Found>>,
    changed: Arc<Notify>,
}

const SOON: Duration = Duration::from_millis(200);
const STEADY: Duration = Duration::from_secs(3);
/// The apiserver learns of a new canary a moment after it is written.
const SETTLING: Duration = Duration::from_secs(3);

impl Helpers {
    pub fn start(
        client: &Client,
        goals: &watch::Receiver<Arc<Goal>>,
        changed: &Arc<Notify>,
    ) -> Self {
        let context = Context {
            client: client.clone(),
            goals: goals.clone(),
            found: Arc::default(),
            changed: changed.clone(),
        };
        let (canary_address, addresses) = watch::channel(None);
        let (wants_cnis, is_paused) =
            (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
        let tasks = [
            Task::spawn(context.clone().keep_authorities(is_paused.clone())),
            Task::spawn(context.clone().send_canaries(addresses)),
            Task::spawn(context.clone().detect_cnis(wants_cnis.clone())),
        ];
        Self { found: context.found, canary_address, wants_cnis, is_paused, _tasks: tasks }
    }

    pub fn found(&self) -> MutexGuard<'_, Found> {
        self.found.locked()
    }
}

impl Context {
    async fn keep_authorities(self, is_paused: Arc<AtomicBool>) {
        loop {
            let goal = self.goals.borrow().clone();
            let (cluster, mut held) = (&goal.cluster, self.found.locked().held.clone());
            if goal.ca_bundle.is_none() && goal.address().is_some() && !is_paused.load(Relaxed) {
                held = held
                    .refresh(&self.client, &cluster.name, &cluster.namespace, cluster.ca_validity.0)
                    .await;
                self.note(|found| found.held = held.clone());
            }
            sleep(if held.authorities.is_empty() { SOON } else { STEADY }).await;
        }
    }

    async fn send_canaries(self, mut addresses: watch::Receiver<Option<Address>>) {
        let mut since = Instant::now();
        loop {
            let (goal, address) =
                (self.goals.borrow().clone(), addresses.borrow_and_update().clone());
            let mut pause = STEADY;
            if address.is_some() {
                let reach =
                    canary::send(&self.client, &goal.cluster.name, &goal.cluster.namespace).await;
                if reach.is_ok() && !addresses.has_changed().unwrap_or(true) {
                    self.note(|found| (found.reached, found.reach) = (address, Some(Ok(()))));
                } else if since.elapsed() < SETTLING {
                    pause = SOON;
                } else {
                    self.note(|found| found.reach = Some(reach));
                }
            }
            if timeout(pause, addresses.changed()).await.is_ok() {
                since = Instant::now();
                sleep(SOON).await;
            }
        }
    }

    async fn detect_cnis(self, is_wanted: Arc<AtomicBool>) {
        loop {
            if is_wanted.load(Relaxed) {
                let cnis = cni::detect(&self.client).await;
                self.note(|found| found.cnis = Some(cnis));
                sleep(STEADY).await;
            } else {
                sleep(SOON).await;
            }
        }
    }

    fn note(&self, change: impl FnOnce(&mut Found)) {
        let mut found = self.found.locked();
        let before = found.clone();
        change(&mut found);
        if *found != before {
            self.changed.notify_one();
        }
    }
}
