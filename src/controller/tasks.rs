//! Whatever may be slow or pass through admission, such as the CA, the canary and the witnesses. Each
//! is a task beside the loop, which takes a request and publishes a value.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::authority::{self, Authorities};
use super::canary::{self, Reach};
use super::surveyor::{SurveyInput, Surveyed};
use super::suspicion::Suspicions;
use super::waker::Wake;
use super::witness::{Summons, Testimony};
use crate::config::Cluster;
use crate::k8s::detect::{self, Detection};
use crate::k8s::installation::{self, OwnInstallation};
use crate::k8s::{Access, ApiError, apiservers};
use crate::model::annotations::Address;
use crate::task::{self, Task};

pub struct Tasks {
    requests: watch::Sender<Requests>,
    published: watch::Receiver<Published>,
    _tasks: [Task; 9],
}

/// What the loop wants of the tasks. Each is idle while its field is unset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requests {
    pub ca_validity: Option<Duration>,
    /// Where the live canary points.
    pub canary_address: Option<Address>,
    pub wants_platforms: bool,
    pub wants_installation: bool,
    pub survey: Option<Arc<SurveyInput>>,
    /// By witness.
    pub summons: BTreeMap<String, Summons>,
    /// Those whose failed calls matter.
    pub entry_names: BTreeSet<String>,
    /// The critical ones. A tenant could forge an Event anywhere else.
    pub event_namespaces: BTreeSet<String>,
    pub is_any_engaged: bool,
    pub wake: Option<Wake>,
}

/// The latest value of each task.
#[derive(Clone, Default)]
pub struct Published {
    pub authorities: Option<Authorities>,
    pub reach: Reach,
    /// What the apiserver's version and API groups show.
    pub platforms: Option<Detection>,
    pub installation: Option<OwnInstallation>,
    pub surveyed: Arc<Surveyed>,
    /// By witness.
    pub testimony: BTreeMap<String, Testimony>,
    pub suspicions: Suspicions,
}

#[derive(Clone)]
pub(super) struct Context {
    pub client: Client,
    /// Its name and namespace change only at a restart.
    pub cluster: Cluster,
    pub requests: watch::Receiver<Requests>,
    pub published: watch::Sender<Published>,
}

const SOON: Duration = Duration::from_millis(200);
const AFTER_LOSS: Duration = Duration::from_secs(1);
const EACH_APISERVER: Duration = Duration::from_secs(10);
const PLATFORMS_AGAIN: Duration = Duration::from_secs(60);
const TRIES: u8 = 3;
const STEADY: Duration = Duration::from_secs(3);
/// The apiserver learns of a new canary a moment after it is written.
const SETTLING: Duration = Duration::from_secs(3);

impl Tasks {
    pub fn start(client: &Client, access: Access, cluster: &Cluster) -> Self {
        let (requests, receiver) = watch::channel(Requests::default());
        let (sender, published) = watch::channel(Published::default());
        let context = Context {
            client: client.clone(),
            cluster: cluster.clone(),
            requests: receiver,
            published: sender,
        };
        let tasks = [
            task::spawn("CA", context.clone().keep_authorities()),
            task::spawn("canary", context.clone().send_canaries()),
            task::spawn(
                "canary through each apiserver",
                context.clone().try_each_apiserver(access),
            ),
            task::spawn("witnesses", context.clone().hear_witnesses()),
            task::spawn("suspicion", context.clone().gather_suspicions()),
            task::spawn("waking", context.clone().wake_workloads()),
            task::spawn("platform detection", context.clone().detect_platforms()),
            task::spawn("installation", context.clone().check_installation()),
            task::spawn("survey", context.survey()),
        ];
        Self { requests, published, _tasks: tasks }
    }

    pub fn request(&self, requests: Requests) {
        if *self.requests.borrow() != requests {
            self.requests.send_replace(requests);
        }
    }

    pub fn published(&mut self) -> Published {
        self.published.borrow_and_update().clone()
    }

    pub async fn changed(&mut self) {
        if self.published.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Context {
    async fn keep_authorities(mut self) -> Infallible {
        let mut current = None;
        loop {
            let validity = self.wait_for(|requests| requests.ca_validity).await;
            let refreshed =
                authority::refresh(&self.client, &self.cluster, current.as_ref(), validity).await;
            current = refreshed.or(current);
            self.published.send_if_modified(|published| {
                let last = std::mem::replace(&mut published.authorities, current.clone());
                last.as_ref().map(|it| (&it.all, &it.unsaved))
                    != current.as_ref().map(|it| (&it.all, &it.unsaved))
            });
            sleep(if current.is_some() { STEADY } else { SOON }).await;
        }
    }

    async fn send_canaries(mut self) -> Infallible {
        loop {
            let address = self.wait_for(|requests| requests.canary_address.clone()).await;
            let has_moved =
                |requests: &Requests| requests.canary_address.as_ref() != Some(&address);
            let (since, mut pause) = (Instant::now(), SOON);
            while timeout(pause, self.wait_for(|it| has_moved(it).then_some(()))).await.is_err() {
                let result = canary::send(&self.client, &self.cluster).await;
                let is_void = has_moved(&self.requests.borrow())
                    || result.is_err() && since.elapsed() < SETTLING;
                pause = if is_void {
                    SOON
                } else if result.is_err() {
                    AFTER_LOSS
                } else {
                    STEADY
                };
                if !is_void {
                    self.publish_reach(|reach| reach.record(&address, result));
                }
            }
        }
    }

    /// The guard's own connection leads to one apiserver. Those that it cannot call stay unknown.
    async fn try_each_apiserver(mut self, access: Access) -> Infallible {
        let mut clients = BTreeMap::new();
        loop {
            sleep(EACH_APISERVER).await;
            self.wait_for(|requests| requests.canary_address.clone()).await;
            let mut addresses = apiservers::list(&self.client).await.unwrap_or_default();
            // With only one, the ordinary canary has tried it.
            if addresses.len() == 1 {
                addresses.clear();
            }
            clients.retain(|address, _| addresses.contains(address));
            for address in addresses {
                if !clients.contains_key(&address)
                    && let Ok(client) = access.connect_at(address).await
                {
                    clients.insert(address, client);
                }
            }
            let send = async |(address, client): (&SocketAddr, &Client)| {
                Some((*address, canary::came_back(&canary::send(client, &self.cluster).await)?))
            };
            let results =
                futures_util::future::join_all(Vec::from_iter(clients.iter().map(send))).await;
            self.publish_reach(|it| it.by_apiserver = results.into_iter().flatten().collect());
        }
    }

    /// Wakes the loop only for news.
    fn publish_reach(&self, change: impl FnOnce(&mut Reach)) {
        let gist = |it: &Reach| (it.reached.clone(), it.last.clone(), it.partial_loss());
        self.published.send_if_modified(|Published { reach, .. }| {
            let before = gist(reach);
            change(reach);
            before != gist(reach)
        });
    }

    /// Karpenter may be installed later.
    async fn detect_platforms(mut self) -> Infallible {
        loop {
            self.wait_for(|requests| requests.wants_platforms.then_some(())).await;
            let found = detect::server(&self.client).await;
            let is_passing = found.error.iter().any(|it| !matches!(it, ApiError::Forbidden(_)));
            self.published
                .send_if_modified(|it| it.platforms.replace(found.clone()) != Some(found));
            sleep(if is_passing { STEADY } else { PLATFORMS_AGAIN }).await;
        }
    }

    async fn check_installation(mut self) -> Infallible {
        self.wait_for(|requests| requests.wants_installation.then_some(())).await;
        let (mut own, mut failures) = (None, 0_u8);
        loop {
            let found = async {
                if own.is_none() {
                    own = Some(installation::identify(&self.client, &self.cluster.name).await?);
                }
                match own.clone().flatten() {
                    Some(own) => installation::check_own(&self.client, own).await,
                    None => Ok(OwnInstallation::Unsuited),
                }
            };
            let found = found.await.ok();
            failures = found.as_ref().map_or(failures.saturating_add(1), |_| 0);
            self.published.send_if_modified(|it| {
                // Protection waits for a first answer, but not for ever.
                let given_up = (failures >= TRIES).then_some(OwnInstallation::Unknown);
                let next = found.or(it.installation.clone()).or(given_up);
                std::mem::replace(&mut it.installation, next) != it.installation
            });
            sleep(if (1..TRIES).contains(&failures) { AFTER_LOSS } else { STEADY }).await;
        }
    }

    pub(super) async fn wait_for<T>(&mut self, field: impl Fn(&Requests) -> Option<T>) -> T {
        let value =
            self.requests.wait_for(|it| field(it).is_some()).await.ok().and_then(|it| field(&it));
        match value {
            Some(value) => value,
            // The loop is gone, and this task is about to be dropped.
            None => std::future::pending().await,
        }
    }
}
