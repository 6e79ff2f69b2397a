//! Work that may be slow or may pass through admission, such as keeping the CA and making test
//! calls. Each job is a task beside the main loop: it reads [`Requests`] and writes [`Published`].

pub(super) mod holder;
pub(super) mod preflight;
mod reach;
pub(super) mod surveyor;
mod suspicion;
pub(super) mod waker;
pub(super) mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::holder::Hold;
use self::preflight::{Preflights, Refusals};
use self::surveyor::{SurveyInput, SurveyResult};
use self::suspicion::Suspicions;
use self::waker::Wake;
use self::witness::{WitnessRequest, WitnessStatus};
use super::authority::{self, Authorities};
use super::canary::Reach;
use crate::config::Cluster;
use crate::k8s::detect::{self, Detection};
use crate::k8s::installation::{self, OwnInstallation};
use crate::k8s::policies;
use crate::k8s::{Access, ApiError, Denials};
use crate::model::annotations::Address;
use crate::task::{self, Task};

pub struct Tasks {
    requests: watch::Sender<Requests>,
    published: watch::Receiver<Published>,
    _tasks: [Task; 11],
}

/// What the loop wants of the tasks. Each is idle while its field is unset.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requests {
    /// How long a new CA lasts. It is unset unless the guard keeps its own CA.
    pub ca_validity: Option<Duration>,
    /// The `caBundle` that is stored on the canary. A change means that another replica may have
    /// made a new CA.
    pub ca_bundle: Option<String>,
    pub canary_urgency: CanaryUrgency,
    /// How many ClusterRoleBindings exist. A change is the sign to look for new platforms.
    pub binding_count: usize,
    /// The guard may no longer watch webhook configurations, so it may have been uninstalled.
    pub is_denied: bool,
    /// The conditions that an admission policy should keep in place.
    pub hold: Hold,
    /// The writes to try as dry runs, before an outage needs them.
    pub preflights: Arc<Preflights>,
    /// The guard's address as the stored canary has it. Canaries are sent only while this is set.
    pub canary_address: Option<Address>,
    /// Whether to detect the platform from the apiserver's version and API groups.
    pub wants_platforms: bool,
    /// Whether to check that the guard is still installed.
    pub wants_installation: bool,
    /// The input for working out which webhooks could block a cold start.
    pub survey: Option<Arc<SurveyInput>>,
    /// The test calls to make through the apiserver, by witness ID.
    pub witness_requests: BTreeMap<String, WitnessRequest>,
    /// The IDs of the witnesses whose results should be kept, even if they are not being called
    /// now.
    pub witness_ids: BTreeSet<String>,
    /// The webhook entries to look for in the apiserver's failure counters and in Events.
    pub entry_names: BTreeSet<String>,
    /// The namespaces whose Events are read. Only critical ones are, because a tenant could forge
    /// an Event elsewhere.
    pub event_namespaces: BTreeSet<String>,
    /// During an outage, the apiserver's failure counters are read more often.
    pub is_any_engaged: bool,
    /// The failing webhooks whose blocked workloads should be woken.
    pub wake: Option<Wake>,
}

/// How much it matters just now whether the apiserver reaches the guard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CanaryUrgency {
    /// Every twin is direct.
    #[default]
    Idle,
    InPath,
    /// Some protected webhook is failing, or may be.
    Outage,
}

/// The latest value of each task.
#[derive(Clone, Default)]
pub struct Published {
    pub authorities: Option<Authorities>,
    pub reach: Reach,
    /// What the apiserver's version and API groups show.
    pub platforms: Option<Detection>,
    /// The API version of mutating admission policies, if the cluster serves them.
    pub policy_version: Option<&'static str>,
    pub hold_error: Option<ApiError>,
    pub refusals: Refusals,
    pub installation: Option<OwnInstallation>,
    pub surveyed: Arc<SurveyResult>,
    /// The results of the test calls, by witness ID.
    pub witness_statuses: BTreeMap<String, WitnessStatus>,
    pub suspicions: Suspicions,
}

#[derive(Clone)]
struct Context {
    pub client: Client,
    /// Its name and namespace change only at a restart.
    pub cluster: Cluster,
    pub requests: watch::Receiver<Requests>,
    pub published: watch::Sender<Published>,
}

const SOON: Duration = Duration::from_millis(200);
const AFTER_LOSS: Duration = Duration::from_secs(1);
const PLATFORMS_AGAIN: Duration = Duration::from_secs(300);
const CA_AGAIN: Duration = Duration::from_secs(45);
const REVIEW_GAP: Duration = Duration::from_secs(45);
const TRIES: u8 = 3;
const STEADY: Duration = Duration::from_secs(3);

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
            task::spawn("witnesses", context.clone().call_witnesses()),
            task::spawn("suspicion", context.clone().gather_suspicions()),
            task::spawn("waking", context.clone().wake_workloads()),
            task::spawn("platform detection", context.clone().detect_platforms()),
            task::spawn("installation", context.clone().check_installation()),
            task::spawn("holding conditions", context.clone().hold_conditions()),
            task::spawn("dry runs of engagements", context.clone().preflight_engagements()),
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
            let (validity, bundle) = self
                .wait_for(|requests| Some((requests.ca_validity?, requests.ca_bundle.clone())))
                .await;
            let refreshed =
                authority::refresh(&self.client, &self.cluster, current.as_ref(), validity).await;
            current = refreshed.or(current);
            self.published.send_if_modified(|published| {
                let last = std::mem::replace(&mut published.authorities, current.clone());
                last.as_ref().map(|cas| (&cas.all, &cas.unsaved))
                    != current.as_ref().map(|cas| (&cas.all, &cas.unsaved))
            });
            sleep(if current.is_some() { STEADY } else { SOON }).await;
            // Another replica's new CA shows in the canary's bundle.
            let is_saved = current.as_ref().is_some_and(|cas| cas.unsaved.is_none());
            let change =
                self.wait_for(|requests| (!is_saved || requests.ca_bundle != bundle).then_some(()));
            let _ = timeout((validity / 100).min(CA_AGAIN), change).await;
        }
    }

    /// Looks again when the number of ClusterRoleBindings changes, because a new platform or
    /// Kubernetes version adds some.
    async fn detect_platforms(mut self) -> Infallible {
        let mut denials = Denials::default();
        loop {
            let bindings = self
                .wait_for(|requests| {
                    (requests.wants_platforms || requests.wants_installation)
                        .then_some(requests.binding_count)
                })
                .await;
            let (found, version) = tokio::join!(
                detect::server(&self.client),
                policies::mutating_version(&self.client)
            );
            match &found.error {
                None => denials.end(),
                Some(error) if denials.is_passing(error, Instant::now()) => {
                    sleep(AFTER_LOSS).await;
                    continue;
                }
                Some(_) => {}
            }
            let should_retry = found
                .error
                .iter()
                .chain(version.as_ref().err())
                .any(|error| !matches!(error, ApiError::Forbidden(_)));
            self.published.send_if_modified(|published| {
                let version = version.unwrap_or(published.policy_version);
                let is_news = std::mem::replace(&mut published.policy_version, version) != version;
                published.platforms.replace(found.clone()) != Some(found) || is_news
            });
            sleep(STEADY).await;
            let change = self.wait_for(|requests| {
                (should_retry || requests.binding_count != bindings).then_some(())
            });
            let _ = timeout(PLATFORMS_AGAIN, change).await;
        }
    }

    async fn check_installation(mut self) -> Infallible {
        self.wait_for(|requests| requests.wants_installation.then_some(())).await;
        let mut own = None;
        let mut failures = 0_u8;
        let mut denials = Denials::with_grace(AFTER_LOSS);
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
            let is_held = matches!(found, Some(OwnInstallation::Holds(_)));
            if is_held {
                denials.end();
            } else if denials.is_within_grace(Instant::now()) {
                // An apiserver that has just started denies everything for a moment.
                sleep(AFTER_LOSS).await;
                continue;
            }
            failures = found.as_ref().map_or(failures.saturating_add(1), |_| 0);
            self.published.send_if_modified(|published| {
                // Protection waits for a first answer, but not for ever.
                let given_up = (failures >= TRIES).then_some(OwnInstallation::Unknown);
                let next = found.clone().or(published.installation.clone()).or(given_up);
                std::mem::replace(&mut published.installation, next) != published.installation
            });
            sleep(if (1..TRIES).contains(&failures) { AFTER_LOSS } else { STEADY }).await;
            match found {
                Some(OwnInstallation::Unsuited) => return std::future::pending().await,
                Some(OwnInstallation::Holds(_) | OwnInstallation::NotGranted) => {
                    self.await_change(is_held).await
                }
                _ => {}
            }
        }
    }

    /// Waits for a sign that the installation has changed. The check itself is not polled, because
    /// the apiserver counts each one as an error.
    async fn await_change(&mut self, is_held: bool) {
        loop {
            let is_denied = |requests: &Requests| requests.is_denied.then_some(());
            if timeout(REVIEW_GAP, self.wait_for(is_denied)).await.is_ok()
                || installation::is_denied(&self.client, &self.cluster.name).await == is_held
            {
                return;
            }
        }
    }

    async fn wait_for<T>(&mut self, field: impl Fn(&Requests) -> Option<T>) -> T {
        let value = self
            .requests
            .wait_for(|requests| field(requests).is_some())
            .await
            .ok()
            .and_then(|requests| field(&requests));
        match value {
            Some(value) => value,
            // The loop is gone, and this task is about to be dropped.
            None => std::future::pending().await,
        }
    }
}
