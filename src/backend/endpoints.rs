//! A route's endpoints, and the health of the whole: it is down when every one of them is.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::connector::Peer;
use super::endpoint::Endpoint;
use super::health::{Event, Fault, FaultKind, Health, Rank};
use super::probe::{ProbeResult, ProbeState, Probers, Subscriber};
use super::reachability::Reachability;
use super::status::EndpointStatus;
use super::{Failure, Lane};
use crate::clock;
use crate::model::{Probe, Route};
use crate::route_name::RouteName;
use crate::telemetry::{Reason, RouteMetrics, Throttle};
use crate::trust::TrustStatus;

pub(super) struct Endpoints {
    name: RouteName,
    pub metrics: RouteMetrics,
    pub replay_due: Notify,
    all: ArcSwap<Vec<Arc<Endpoint>>>,
    round_robin: AtomicUsize,
    reported: Mutex<Reported>,
    has_ever_reached: AtomicBool,
    changed: Arc<Notify>,
}

struct Reported {
    is_up: bool,
    since: (Instant, Timestamp),
    failure_lines: Throttle,
}

/// How often a ClusterIP is probed while its pods answer. It is probed sooner when a pod fails a
/// probe.
const SPARE_INTERVAL: Duration = Duration::from_secs(60);

impl Endpoints {
    pub fn new(name: &RouteName, metrics: RouteMetrics, changed: Arc<Notify>) -> Arc<Self> {
        let since = (Instant::now(), clock::now());
        let failure_lines = Throttle::new(1, Duration::from_secs(30));
        Arc::new(Self {
            name: name.clone(),
            metrics,
            replay_due: Notify::new(),
            all: ArcSwap::default(),
            round_robin: 0.into(),
            reported: Reported { is_up: true, since, failure_lines }.into(),
            has_ever_reached: false.into(),
            changed,
        })
    }

    /// An endpoint that is new, or whose TLS settings changed, counts as up until it fails.
    pub fn update(self: &Arc<Self>, route: &Route, probers: &Probers) {
        let old = self.all.load();
        let peers = Peer::all(&route.webhook);
        let has_pods = peers.iter().any(Peer::is_pod);
        let endpoint = |peer: Peer| {
            let floor = if has_pods && !peer.is_pod() { SPARE_INTERVAL } else { Duration::ZERO };
            let probe = Probe { interval: route.probe.interval.max(floor), ..route.probe.clone() };
            old.iter().find(|known| known.prober.is(&peer, &probe)).cloned().unwrap_or_else(|| {
                let subscriber: Weak<Self> = Arc::downgrade(self);
                Arc::new(Endpoint::new(probers.subscribe(peer, &probe, subscriber)))
            })
        };
        self.all.store(Arc::new(peers.into_iter().map(endpoint).collect()));
        self.changed.notify_one();
        self.report();
    }

    /// The best first. Equals take turns.
    pub fn in_order(&self, lane: Lane) -> Vec<Arc<Endpoint>> {
        let (mut order, spare) = self.in_use();
        let first = self.round_robin.fetch_add(1, Relaxed) % order.len().max(1);
        order.rotate_left(first);
        order.sort_by_cached_key(|endpoint| {
            let rank = endpoint.rank();
            (rank, rank == Rank::Down && endpoint.pools[lane].is_empty())
        });
        order.extend(spare);
        order
    }

    /// The endpoints that decide the route's health, and separately the ClusterIP if it is only a
    /// spare. The ClusterIP leads to the same pods, so it counts only if it works and their own
    /// addresses do not.
    pub fn in_use(&self) -> (Vec<Arc<Endpoint>>, Option<Arc<Endpoint>>) {
        let mut all = Vec::clone(&self.all.load());
        let fails = |endpoint: &Arc<Endpoint>| endpoint.health.lock().fails_probes();
        let is_spare = matches!(&all[..], [pods @ .., last]
            if !pods.is_empty() && !last.peer().is_pod() && (fails(last) || !pods.iter().all(fails)));
        let spare = all.pop_if(|_| is_spare);
        (all, spare)
    }

    /// Why a call that may take `wait` would be futile at every endpoint, if it would.
    pub fn outage(&self, lane: Lane, wait: Duration) -> Option<Failure> {
        let in_use = self.in_use().0;
        let is_futile = in_use.iter().all(|endpoint| endpoint.is_futile(lane, wait));
        if is_futile { in_use.first()?.cause.lock().clone() } else { None }
    }

    pub fn has_been_up_for(&self, span: Duration) -> bool {
        let reported = self.reported.lock();
        reported.is_up && reported.since.0.elapsed() >= span
    }

    pub fn observe(&self, endpoint: &Endpoint, event: Event) {
        let summary = |health: &Health| (health.rank() == Rank::Down, health.fails_probes());
        let mut health = endpoint.health.lock();
        let before = summary(&health);
        health.observe(event, Instant::now());
        let after = summary(&health);
        drop(health);
        if before.0 != after.0 && endpoint.peer().is_pod() {
            let route = self.name.as_str();
            let EndpointStatus { address, pod, cause, .. } = endpoint.into();
            match cause {
                Some(cause) => tracing::warn!(route, address, pod, cause, "an endpoint is down"),
                None => tracing::info!(route, address, pod, "an endpoint is up"),
            }
        }
        if before != after {
            self.report();
            self.changed.notify_one();
        }
    }

    pub fn reachability(&self) -> Reachability {
        Reachability::of(&self.in_use().0, self.has_ever_reached.load(Relaxed))
    }

    /// Only a core call counts toward an outage, since a tenant may have caused any other failure.
    pub fn call_failed(&self, endpoint: &Endpoint, lane: Lane, failure: &Failure, fault: Fault) {
        self.metrics.count_failure(failure.reason());
        if lane.is_core() {
            *endpoint.cause.lock() = Some(failure.clone());
        }
        if endpoint.rank() != Rank::Down {
            self.all.load().iter().for_each(|other| other.prober.hasten());
        }
        let event = if lane.is_core() { Event::CoreCallFailed(fault) } else { Event::SuspectCall };
        self.observe(endpoint, event);
        let mut reported = self.reported.lock();
        if !lane.is_core() && reported.is_up && reported.failure_lines.allows(Instant::now()) {
            tracing::info!(route = self.name.as_str(), cause = %failure, "a call to the webhook failed");
        }
    }

    /// Why the route is down, if it is, and since when it has been up or down.
    pub fn state(&self) -> (Option<Failure>, Timestamp) {
        (self.cause(), self.reported.lock().since.1)
    }

    /// The worst that any endpoint serves, since the apiserver may meet any of them.
    pub fn certificate(&self) -> TrustStatus {
        let seen =
            |endpoint: &Arc<Endpoint>| endpoint.prober.state.connector.assessment.lock().clone();
        let all = self.in_use().0;
        match all
            .iter()
            .filter_map(seen)
            .min_by_key(|assessment| (assessment.problem.is_none(), assessment.expiry()))
        {
            Some(worst) => (&worst).into(),
            None => TrustStatus::unknown("no handshake has shown a certificate yet"),
        }
    }

    fn cause(&self) -> Option<Failure> {
        let in_use = self.in_use().0;
        let is_down = in_use.iter().all(|endpoint| endpoint.rank() == Rank::Down);
        if is_down { in_use.first()?.cause.lock().clone() } else { None }
    }

    fn report(&self) {
        let mut reported = self.reported.lock();
        let route = self.name.as_str();
        let cause = self.cause();
        if reported.is_up == cause.is_none() {
            return;
        }
        reported.is_up = cause.is_none();
        reported.since = (Instant::now(), clock::now());
        match cause {
            Some(failure) => {
                tracing::warn!(route, healthy = false, reason = failure.reason().as_ref(), cause = %failure, "the webhook is down")
            }
            None => tracing::info!(route, healthy = true, "the webhook is up"),
        }
    }
}

impl Subscriber for Endpoints {
    fn probed(&self, by: &ProbeState, result: &Result<(), Failure>, started: tokio::time::Instant) {
        let all = self.all.load();
        let Some(endpoint) = all.iter().find(|endpoint| std::ptr::eq(&*endpoint.prober.state, by))
        else {
            return;
        };
        endpoint.pools.values().for_each(|pool| pool.prune());
        let rejection_status = by.rejection_status();
        let probed = ProbeResult {
            failure: result.clone().err(),
            started: started.into_std(),
            rejection_status,
        };
        self.has_ever_reached.fetch_or(result.is_ok(), Relaxed);
        let before = endpoint.last_probe.lock().replace(probed);
        if before.as_ref().is_none_or(|probe| probe.rejection_status != rejection_status) {
            self.changed.notify_one();
        }
        let Err(failure) = result else {
            self.observe(endpoint, Event::ProbePassed);
            return self.replay_due.notify_one();
        };
        if let Some(spare) =
            all.last().filter(|last| endpoint.peer().is_pod() && !last.peer().is_pod())
        {
            // Its last probe may be a minute old.
            spare
                .last_probe
                .lock()
                .take_if(|_| before.is_some_and(|probe| probe.failure.is_none()));
            spare.prober.hasten();
        }
        // A node without kube-proxy has no route to a ClusterIP, and needs none.
        if endpoint.peer().is_pod() || all.len() == 1 {
            self.metrics.count_failure(failure.reason());
        }
        let kind = match failure.reason() {
            Reason::Timeout => FaultKind::Timeout,
            Reason::Status | Reason::Answer => FaultKind::Error,
            _ => FaultKind::Dial,
        };
        *endpoint.cause.lock() = Some(failure.clone());
        self.observe(endpoint, Event::ProbeFailed(Fault { kind, started: started.into_std() }));
    }
}
