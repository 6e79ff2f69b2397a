//! A route's webhook over time: it outlives changes of address, trust and rules.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::health::{Event, Health, State};
use super::link::Link;
use super::{Answer, Call, Capacity, Failure};
use crate::admission::replay::{self, Objects};
use crate::admission::{Envelope, Verdict};
use crate::body::FREE_BYTES;
use crate::capacity::{Budget, Lane, Lanes, Lease};
use crate::route::Route;
use crate::sync::{Lock, Task};
use crate::telemetry::{RouteMetrics, Throttle};
use crate::trust::TrustStatus;

pub struct Backend {
    pub metrics: RouteMetrics,
    route: ArcSwap<Route>,
    link: ArcSwap<Link>,
    capacity: Arc<Capacity>,
    in_flight: Lanes<Budget>,
    unattended: Mutex<VecDeque<Task>>,
    condition: Mutex<Condition>,
    probe_wanted: Arc<Notify>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendStatus {
    pub name: String,
    pub webhook: String,
    pub healthy: bool,
    pub since: Timestamp,
    /// Why it is down.
    pub cause: Option<String>,
    pub certificate: TrustStatus,
}

struct Condition {
    health: Health,
    since: Timestamp,
    /// The last failure that counted.
    cause: Option<Failure>,
    /// The last core review that failed, as a dry run.
    replay: Option<Arc<(Call, Envelope)>>,
    failure_lines: Throttle,
}

const MAX_UNATTENDED: usize = 32;
const REPLAY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLAY_BYTES: usize = 256 * 1024;

impl Backend {
    /// Starts probing at once. A webhook is up until shown otherwise, so nothing is bypassed untried.
    pub fn start(route: Route, capacity: Arc<Capacity>, metrics: RouteMetrics) -> Arc<Self> {
        let backend = Arc::new(Self {
            metrics,
            link: ArcSwap::from_pointee(Link::new(route.webhook.clone())),
            route: ArcSwap::from_pointee(route),
            in_flight: Lanes::new(|_| Budget::new(capacity.max_in_flight)),
            unattended: Mutex::default(),
            capacity,
            condition: Mutex::new(Condition {
                health: Health::new(std::time::Instant::now()),
                since: Timestamp::now(),
                cause: None,
                replay: None,
                failure_lines: Throttle::new(1, Duration::from_secs(30)),
            }),
            probe_wanted: Arc::default(),
        });
        tokio::spawn(super::probe::run(Arc::downgrade(&backend), backend.probe_wanted.clone()));
        backend
    }

    pub fn update(&self, route: Route) {
        if self.link.load().webhook != route.webhook {
            self.link.store(Arc::new(Link::new(route.webhook.clone())));
        }
        if *self.route() != route {
            self.route.store(Arc::new(route));
            self.probe_wanted.notify_one();
        }
    }

    pub fn route(&self) -> Arc<Route> {
        self.route.load_full()
    }

    pub fn reserve(&self, lane: Lane) -> Option<Lease> {
        self.in_flight[lane].lease(1)
    }

    /// Runs a call whose request is already answered: a trial, or one that may yet get a late verdict.
    ///
    /// The oldest gives way, so that calls which hang cannot keep a new trial out. They may pin
    /// only a part of the bytes in flight, which are for requests that someone is waiting for.
    pub fn leave_running(&self, call: &Call, work: impl Future<Output = ()> + Send + 'static) {
        let Some(lease) =
            self.capacity.unattended.lease(call.body.len().saturating_sub(FREE_BYTES))
        else {
            return;
        };
        let mut unattended = self.unattended.locked();
        unattended.retain(|task| !task.is_finished());
        if unattended.len() >= MAX_UNATTENDED {
            unattended.pop_front();
        }
        unattended.push_back(Task::spawn(async move {
            work.await;
            drop(lease);
        }));
    }

    /// Asks the webhook, and leaves its health alone.
    pub async fn ask(
        &self,
        call: &Call,
        request: Option<&Envelope>,
        lane: Lane,
        retry_until: Instant,
    ) -> Result<(Answer, Verdict), Failure> {
        let answer = self.link.load_full().call(call, lane, &self.capacity, retry_until).await?;
        let verdict = match request.filter(|_| answer.status().is_success()) {
            Some(request) => {
                Verdict::read(request, self.route.load().phase, answer.headers(), answer.body())?
            }
            None => Verdict::Unread,
        };
        Ok((answer, verdict))
    }

    /// Why the webhook is down, if it is.
    pub fn outage(&self) -> Option<Failure> {
        let condition = self.condition.locked();
        condition.cause.as_ref().filter(|_| condition.health.state() != State::Up).cloned()
    }

    pub fn has_been_up_for(&self, span: Duration) -> bool {
        let health = &self.condition.locked().health;
        health.state() == State::Up && health.since().elapsed() >= span
    }

    pub fn take_trial(&self, request: &Envelope) -> bool {
        let object = BuildHasherDefault::<DefaultHasher>::default().hash_one((
            &request.resource,
            &request.namespace,
            &request.name,
        ));
        self.condition.locked().health.take_trial(object, std::time::Instant::now())
    }

    pub fn record_verdict(&self) {
        self.observe(Event::Verdict, None);
    }

    /// A failure that says nothing of the webhook's health, since a tenant may have caused it.
    pub fn record_failure(&self, failure: &Failure) {
        self.count(failure);
        self.probe_wanted.notify_one();
        let mut condition = self.condition.locked();
        if condition.health.state() == State::Up
            && condition.failure_lines.allows(std::time::Instant::now())
        {
            tracing::info!(route = self.route().name, cause = %failure, "a call to the webhook failed");
        }
    }

    pub fn record_core_failure(
        &self,
        failure: &Failure,
        call: &Call,
        request: &Envelope,
        started: Instant,
    ) {
        self.count(failure);
        let is_keepable = !request.is_sensitive() && call.body.len() <= MAX_REPLAY_BYTES;
        let replay = replay::dry_run(
            request,
            &call.body,
            if is_keepable { Objects::Whole } else { Objects::Emptied },
        );
        if let Some(replay) = replay {
            self.condition.locked().replay =
                Some(Arc::new((call.detached(replay.body), replay.envelope)));
        }
        self.observe(Event::CoreRequestFailed { started: started.into_std() }, Some(failure));
    }

    pub fn status(&self) -> BackendStatus {
        let (route, cause) = (self.route(), self.outage());
        let assessment = self.link.load().assessment.locked().clone();
        BackendStatus {
            name: route.name.clone(),
            webhook: format!("https://{}{}", route.webhook.authority, route.webhook.path),
            healthy: cause.is_none(),
            since: self.condition.locked().since,
            cause: cause.map(|failure| failure.to_string()),
            certificate: assessment.map_or_else(
                || TrustStatus::unknown("no handshake has shown a certificate yet"),
                |seen| (&seen).into(),
            ),
        }
    }

    pub(super) async fn probe(self: &Arc<Self>) {
        let (route, link) = (self.route(), self.link.load_full());
        link.pool.prune();
        let limit = route.max_wait.max(Duration::from_secs(1));
        let result = timeout(limit, link.probe(route.probe.path.as_deref()))
            .await
            .unwrap_or(Err(Failure::Timeout(limit)));
        if !Arc::ptr_eq(&link, &self.link.load()) {
            return;
        }
        match result {
            Ok(()) => {
                self.observe(Event::ProbePassed, None);
                self.replay();
            }
            Err(Failure::Starved) => {}
            Err(failure) => {
                self.count(&failure);
                self.observe(Event::ProbeFailed, Some(&failure));
            }
        }
    }

    /// Lets a webhook that requests took down come back without traffic.
    fn replay(self: &Arc<Self>) {
        let condition = self.condition.locked();
        let Some(replay) =
            condition.replay.clone().filter(|_| condition.health.state() == State::DownByRequests)
        else {
            return;
        };
        let backend = self.clone();
        // Beside the probes, so that one that hangs does not delay the next.
        tokio::spawn(async move {
            let deadline = Instant::now() + REPLAY_TIMEOUT;
            if let Ok(Ok(_)) = timeout_at(
                deadline,
                backend.ask(&replay.0, Some(&replay.1), Lane::Core, Instant::now()),
            )
            .await
            {
                backend.record_verdict();
            }
        });
    }

    fn count(&self, failure: &Failure) {
        self.metrics.count_failure(failure.reason());
        // The pool's other connections may lead into the same hole, or to a chain no longer trusted.
        if matches!(failure, Failure::Timeout(_) | Failure::Certificate(_)) {
            self.link.load().pool.clear();
        }
    }

    fn observe(&self, event: Event, failure: Option<&Failure>) {
        let mut condition = self.condition.locked();
        let changed = condition.health.observe(event, std::time::Instant::now());
        let is_up = condition.health.state() == State::Up;
        if let Some(failure) = failure.filter(|_| !is_up) {
            condition.cause = Some(failure.clone());
        }
        if matches!(event, Event::Verdict) {
            condition.replay = None;
        }
        if !changed {
            return;
        }
        condition.since = Timestamp::now();
        let route = &self.route().name;
        match failure {
            Some(failure) => {
                tracing::warn!(route, healthy = false, reason = failure.reason().label(), cause = %failure, "the webhook is down; critical requests now bypass it")
            }
            None => tracing::info!(
                route,
                healthy = true,
                "the webhook is up; every request goes to it again"
            ),
        }
    }
}
