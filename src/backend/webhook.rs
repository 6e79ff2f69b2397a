//! A route's webhook over time: which requests wait for it, for how long, and how many at once.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::body::FREE_BYTES;
use super::dispatch::{Answered, Dispatch, Dispatcher};
use super::endpoints::Endpoints;
use super::health::PROMPT;
use super::heartbeats::{Heartbeats, Waited};
use super::replay::Replays;
use super::status::{BackendStatus, CutShort};
use super::{Budget, Capacity, Failure, Lane, Lanes, Payload, Permit, Probers, Reachability};
use crate::admission::Verdict;
use crate::model::Route;
use crate::policy::waits::MAX_TIMEOUT;
use crate::task::{self, Task};
use crate::telemetry::{RouteMetrics, Throttle};

pub struct Backend {
    route: Arc<ArcSwap<Route>>,
    dispatcher: Arc<Dispatcher>,
    in_flight: Lanes<Budget>,
    heartbeats: Heartbeats,
    late_calls: Lanes<Budget>,
    /// Limits the trial calls to a webhook that is down: one throttle for tenants' objects, and one
    /// for the rest.
    trials: [Mutex<Throttle>; 2],
    shed_lines: Mutex<Throttle>,
    last_cut_short: Mutex<Option<CutShort>>,
    replays: Arc<Replays>,
    _replaying: Task,
}

#[derive(Clone, Copy)]
struct Request<'a> {
    payload: &'a Arc<Payload>,
    lane: Lane,
    started: Instant,
    wait: Duration,
    deadline: Instant,
}

pub struct CallResponse {
    pub result: Answered,
    /// The call, where it may still bring a verdict.
    pub unfinished: Option<Unfinished>,
}

pub struct Unfinished {
    dispatch: Dispatch,
    started: Instant,
    /// How long the request waited, if it used all of its time. `None` for a trial, whose wait is
    /// short on purpose.
    waited: Option<Duration>,
    place: Option<Permit>,
}

/// The guard reached its own limit. That is not the webhook's fault, so it never causes a bypass.
pub struct LaneFull;

const MAX_LATE_CALLS: usize = 32;
/// Up to this many times `maxInFlight` heartbeats may be at the webhook or in the queue.
const HEARTBEAT_FACTOR: usize = 3;
/// How long a trial's request waits, in case the webhook is back.
const TRIAL_WAIT: Duration = Duration::from_millis(250);

impl Backend {
    pub fn start(
        route: Route,
        capacity: Arc<Capacity>,
        metrics: RouteMetrics,
        probers: &Probers,
    ) -> Arc<Self> {
        let endpoints = Endpoints::new(&route.name, metrics, probers.changed.clone());
        let limit = capacity.max_in_flight;
        endpoints.update(&route, probers);
        let route = Arc::new(ArcSwap::from_pointee(route));
        let replays = Arc::<Replays>::default();
        let dispatcher = Dispatcher::new(endpoints, capacity);
        let factor = |lane| if lane == Lane::Heartbeat { HEARTBEAT_FACTOR } else { 1 };
        Arc::new(Self {
            in_flight: Lanes::from_fn(|lane| Budget::new(limit * factor(lane))),
            heartbeats: Heartbeats::new(limit),
            late_calls: Lanes::from_fn(|_| Budget::new(MAX_LATE_CALLS)),
            trials: [(); 2].map(|()| Throttle::new(3, Duration::from_millis(500)).into()),
            shed_lines: Throttle::new(3, Duration::from_secs(10)).into(),
            last_cut_short: None.into(),
            _replaying: task::spawn(
                "replays",
                replays.clone().run(route.clone(), dispatcher.clone()),
            ),
            route,
            dispatcher,
            replays,
        })
    }

    pub fn update(&self, route: Route, probers: &Probers) {
        if *self.route() != route {
            self.dispatcher.endpoints.update(&route, probers);
            self.route.store(Arc::new(route));
        }
    }

    pub fn route(&self) -> Arc<Route> {
        self.route.load_full()
    }

    pub fn metrics(&self) -> &RouteMetrics {
        &self.dispatcher.endpoints.metrics
    }

    pub fn reachability(&self) -> Reachability {
        self.dispatcher.endpoints.reachability()
    }

    /// Why it is down, and since when.
    pub fn fault(&self) -> Option<(Failure, Timestamp)> {
        let (cause, since) = self.dispatcher.endpoints.state();
        Some((cause?, since))
    }

    pub fn has_been_up_for(&self, span: Duration) -> bool {
        self.dispatcher.endpoints.has_been_up_for(span)
    }

    /// `started` is when the request began to arrive.
    pub async fn ask(
        &self,
        payload: &Arc<Payload>,
        lane: Lane,
        started: Instant,
    ) -> Result<CallResponse, LaneFull> {
        let (wait, deadline) = match &payload.envelope {
            Some(request) if lane != Lane::Ordinary => {
                let is_down = || self.fault().is_some();
                let wait = self.route.load().waits.for_critical(payload.timeout, request, is_down);
                // However slowly the body came, the webhook gets half of the wait.
                (wait, (started + wait).max(Instant::now() + wait / 2))
            }
            _ => (payload.timeout.for_ordinary(), started + payload.timeout.for_ordinary()),
        };
        let request = Request { payload, lane, started, wait, deadline };
        if let Some(outage) = self.outage(&request) {
            return Ok(self.try_anyway(&request, outage).await);
        }
        let Some(_place) = self.in_flight[lane].acquire(1) else { return self.overflow(lane) };
        if lane == Lane::Heartbeat {
            return self.ask_in_turn(&request).await;
        }
        let mut dispatch = self.dispatch(payload, lane, deadline);
        let result = dispatch.until(deadline).await;
        Ok(self.conclude(&request, dispatch, result))
    }

    /// While the webhook is down, a few requests still try it, in case it is back. The rest skip
    /// it.
    async fn try_anyway(&self, request: &Request<'_>, outage: Failure) -> CallResponse {
        let Request { payload, lane, started, deadline, .. } = *request;
        if !self.trials[usize::from(lane.is_core())].lock().allows(Instant::now().into_std()) {
            return Err(outage).into();
        }
        let mut dispatch = self.dispatch(payload, lane, deadline);
        let mut result = dispatch.until(deadline.min(Instant::now() + TRIAL_WAIT)).await;
        if result.is_none() {
            if self.outage(request).is_some() {
                let unfinished = Unfinished { dispatch, started, waited: None, place: None };
                return CallResponse { result: Err(outage), unfinished: Some(unfinished) };
            }
            // The trial's own handshake has ended the outage.
            result = dispatch.until(deadline).await;
        }
        self.conclude(request, dispatch, result)
    }

    async fn ask_in_turn(&self, request: &Request<'_>) -> Result<CallResponse, LaneFull> {
        let Request { payload, lane, wait, deadline, .. } = *request;
        let (turn, waited) = self.heartbeats.turn(deadline).await;
        if let Some(outage) = (waited != Waited::No).then(|| self.outage(request)).flatten() {
            return Ok(Err(outage).into());
        }
        let Some(_turn) = turn else {
            return match self.overflow(lane) {
                Err(LaneFull) if waited == Waited::ForAnswer => {
                    Ok(Err(Failure::Timeout(wait)).into())
                }
                other => other,
            };
        };
        self.heartbeats.record_call();
        let mut dispatch = self.dispatch(payload, lane, deadline);
        let has_been_answering =
            || self.heartbeats.stall().is_none_or(|stall| stall < wait * 3 / 4);
        match dispatch.until(deadline).await {
            // The guard's queue used up the time, so the timeout is not the webhook's fault.
            None if waited == Waited::ForTurn && has_been_answering() => Err(LaneFull),
            result => Ok(self.conclude(request, dispatch, result)),
        }
    }

    fn conclude(
        &self,
        request: &Request<'_>,
        mut dispatch: Dispatch,
        result: Option<Answered>,
    ) -> CallResponse {
        let Request { payload, lane, started, wait, .. } = *request;
        let has_verdict = matches!(result, Some(Ok(_)));
        if lane == Lane::Heartbeat
            && (has_verdict || result.is_some() && started.elapsed() < PROMPT)
        {
            self.heartbeats.record_answer();
        }
        if lane.is_core() && (!has_verdict || dispatch.was_repeated()) {
            self.replays.keep(payload);
        }
        result.map(CallResponse::from).unwrap_or_else(|| {
            let result = Err(dispatch.time_out(wait));
            self.dispatcher.endpoints.replay_due.notify_one();
            let place =
                if lane == Lane::Ordinary { None } else { self.late_calls[lane].acquire(1) };
            let late =
                |place| Unfinished { dispatch, started, waited: Some(wait), place: Some(place) };
            CallResponse { result, unfinished: place.map(late) }
        })
    }

    /// For a recheck, which takes no place in any lane and cannot take the webhook down.
    pub async fn ask_aside(&self, payload: Payload) -> Answered {
        let limit = self.route.load().waits.for_trial(payload.timeout);
        let deadline = Instant::now() + limit;
        let mut dispatch = self.dispatch(&Arc::new(payload), Lane::Ordinary, deadline);
        dispatch.until(deadline).await.unwrap_or(Err(Failure::Timeout(limit)))
    }

    /// Lets a call go on after its request is answered. It is never cancelled for a newer one: a
    /// webhook that is coming back answers the oldest first.
    pub fn finish(
        self: &Arc<Self>,
        Unfinished { mut dispatch, started, waited, place }: Unfinished,
        on_verdict: impl FnOnce(Verdict) + Send + 'static,
    ) {
        // These bodies have a small budget of their own, so that they leave room for requests that
        // are still waiting.
        let charged = dispatch.payload.call.body.len().saturating_sub(FREE_BYTES);
        let lane = dispatch.lane();
        if !lane.is_core() && charged > 0 {
            return;
        }
        let Some(bytes) = self.dispatcher.capacity.background.acquire(charged) else { return };
        let route = self.route();
        let timeout = dispatch.payload.timeout;
        let limit = if waited.is_some() { MAX_TIMEOUT } else { route.waits.for_trial(timeout) };
        let backend = Arc::downgrade(self);
        tokio::spawn(async move {
            let _held = (place, bytes);
            let result = dispatch.until(started + limit).await;
            let Some(result) = result else { return drop(dispatch.time_out(limit)) };
            let (Ok((_, verdict)), Some(backend)) = (result, backend.upgrade()) else { return };
            if lane == Lane::Heartbeat {
                backend.heartbeats.record_answer();
            }
            if let Some(waited) = waited
                && started.elapsed() < route.waits.own(timeout)
            {
                *backend.last_cut_short.lock() = Some(CutShort {
                    at: Timestamp::now(),
                    waited_seconds: waited.as_secs_f64(),
                    took_seconds: started.elapsed().as_secs_f64(),
                });
            }
            on_verdict(verdict);
        });
    }

    /// Counts and logs a request that was refused for lack of capacity.
    pub fn record_shed(&self, lane: Lane) {
        let total = self.metrics().count_shed(lane as usize);
        if self.shed_lines.lock().allows(Instant::now().into_std()) {
            let route = self.route();
            tracing::warn!(
                route = route.name.as_str(),
                lane = lane.as_ref(),
                total,
                "refused a request for lack of capacity; see whether the webhook is slow, or raise `limits`"
            );
        }
    }

    pub fn status(&self) -> BackendStatus {
        let route = self.route();
        let endpoints = &self.dispatcher.endpoints;
        let (cause, since) = endpoints.state();
        let is_recent =
            |cut_short: &CutShort| Timestamp::now().duration_since(cut_short.at).as_hours() < 1;
        BackendStatus {
            name: route.name.clone(),
            webhook: format!("https://{}{}", route.webhook.authority, route.webhook.path),
            healthy: cause.is_none(),
            since,
            cause: cause.map(|failure| failure.to_string()),
            certificate: endpoints.certificate(),
            endpoints: endpoints.in_use().0.iter().map(|endpoint| (&**endpoint).into()).collect(),
            max_wait_seconds: route.waits.max_wait.map(|wait| wait.as_secs_f64()),
            cut_short: self.last_cut_short.lock().clone().filter(is_recent),
        }
    }

    fn dispatch(&self, payload: &Arc<Payload>, lane: Lane, deadline: Instant) -> Dispatch {
        let order = self.dispatcher.endpoints.in_order(lane);
        self.dispatcher.start(&self.route.load(), payload.clone(), (lane, deadline), order)
    }

    /// An ordinary request is always tried, whatever the webhook's health.
    fn outage(&self, &Request { lane, wait, .. }: &Request<'_>) -> Option<Failure> {
        if lane == Lane::Ordinary { None } else { self.dispatcher.endpoints.outage(lane, wait) }
    }

    /// A full lane is the guard's failure, unless heartbeats have piled up because the webhook is
    /// silent.
    fn overflow(&self, lane: Lane) -> Result<CallResponse, LaneFull> {
        if lane != Lane::Heartbeat {
            return Err(LaneFull);
        }
        let stall = self.heartbeats.stall().ok_or(LaneFull)?;
        Ok(Err(Failure::Timeout(stall)).into())
    }
}

impl From<Answered> for CallResponse {
    fn from(result: Answered) -> Self {
        Self { result, unfinished: None }
    }
}
