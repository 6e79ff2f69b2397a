//! One call, made at as many of a route's endpoints as it takes to get a verdict.
//!
//! This file runs the attempts. `retry` decides which ones to make.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::endpoint::{CallOptions, Endpoint};
use super::endpoints::Endpoints;
use super::health::{Event, Fault, FaultKind, Rank};
use super::retry::{AfterFailure, Candidate, RetryPolicy};
use super::{Answer, Capacity, Failure, Lane, Lanes, Payload};
use crate::admission::{Phase, Verdict};
use crate::model::Route;
use crate::telemetry::Throttle;

pub type Answered = Result<(Answer, Verdict), Failure>;

/// What all of a route's calls share.
pub(super) struct Dispatcher {
    pub endpoints: Arc<Endpoints>,
    pub capacity: Arc<Capacity>,
    /// Limits the extra copies of slow calls, so that a stalled webhook does not get triple the load.
    hedges: Lanes<Mutex<Throttle>>,
}

/// One call in flight. It makes progress only in [`Self::until`], which may be called again.
pub(super) struct Dispatch {
    dispatcher: Arc<Dispatcher>,
    pub payload: Arc<Payload>,
    phase: Option<Phase>,
    options: CallOptions,
    policy: RetryPolicy<Arc<Endpoint>>,
    running: Vec<Attempt>,
}

struct Attempt {
    endpoint: Arc<Endpoint>,
    started: Instant,
    is_sent: bool,
    /// Its timeout has already been counted against the endpoint.
    is_overdue: bool,
    future: BoxFuture<'static, Result<Progress, Failure>>,
}

enum Progress {
    /// The flag says whether the connection came from the pool.
    Connected((Connection, bool)),
    Answered(Answer, Verdict),
}

impl Candidate for Arc<Endpoint> {
    fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(self, other)
    }

    fn is_pod(&self) -> bool {
        self.peer().is_pod()
    }

    fn rank(&self) -> Rank {
        Endpoint::rank(self)
    }

    fn has_worked_since(&self, time: std::time::Instant) -> bool {
        self.health.lock().has_worked_since(time)
    }

    fn is_futile(&self, lane: Lane, wait: Duration) -> bool {
        Endpoint::is_futile(self, lane, wait)
    }
}

impl Dispatcher {
    pub fn new(endpoints: Arc<Endpoints>, capacity: Arc<Capacity>) -> Arc<Self> {
        // The burst is enough for one of three replicas to freeze at 1,000 calls a second.
        let hedges = Lanes::from_fn(|_| Throttle::new(256, Duration::from_millis(500)).into());
        Arc::new(Self { endpoints, capacity, hedges })
    }

    pub fn start(
        self: &Arc<Self>,
        route: &Route,
        payload: Arc<Payload>,
        (lane, deadline): (Lane, Instant),
        order: Vec<Arc<Endpoint>>,
    ) -> Dispatch {
        let is_dry_run = payload.envelope.as_ref().is_some_and(|request| request.dry_run);
        let is_repeatable = route.side_effects.are_absent(is_dry_run);
        let now = Instant::now().into_std();
        let mut dispatch = Dispatch {
            dispatcher: self.clone(),
            payload,
            phase: route.phase,
            options: CallOptions { lane, deadline, is_repeatable },
            policy: RetryPolicy::new(order, lane, is_repeatable, now, deadline.into_std()),
            running: Vec::new(),
        };
        if let Some(first) = dispatch.policy.next_endpoint() {
            dispatch.try_at(first);
        }
        dispatch
    }
}

impl Dispatch {
    /// Returns `None` if there is no result by `deadline`.
    pub async fn until(&mut self, deadline: Instant) -> Option<Answered> {
        while !self.running.is_empty() {
            let hedge_at = self.policy.hedge_time(deadline.into_std()).map(Instant::from_std);
            let running = &mut self.running;
            let finished = poll_fn(|cx| {
                let mut polled =
                    running.iter_mut().map(|attempt| attempt.future.as_mut().poll(cx)).enumerate();
                let ready = polled.find(|(_, poll)| poll.is_ready());
                ready.map_or(Poll::Pending, |(at, poll)| poll.map(|result| (at, result)))
            });
            let (at, result) = match timeout_at(hedge_at.unwrap_or(deadline), finished).await {
                Ok(finished) => finished,
                Err(_) if hedge_at.is_some() => {
                    self.hedge();
                    continue;
                }
                Err(_) => return None,
            };
            let attempt = self.running.remove(at);
            match result {
                Ok(Progress::Connected(connection @ (_, is_pooled))) => {
                    if !is_pooled {
                        self.dispatcher.endpoints.observe(&attempt.endpoint, Event::Connected);
                    }
                    self.send(attempt.endpoint, connection, attempt.started);
                }
                Ok(Progress::Answered(answer, verdict)) => {
                    self.succeed(&attempt);
                    return Some(Ok((answer, verdict)));
                }
                Err(failure) => self.fail(&attempt, failure),
            }
        }
        Some(Err(self.policy.give_up()))
    }

    /// Counts a timeout against each endpoint that is still silent. The attempts keep running.
    pub fn time_out(&mut self, wait: Duration) -> Failure {
        let failure = Failure::Timeout(wait);
        for (at, attempt) in self.running.iter().enumerate() {
            if !self.running[..at].iter().any(|earlier| earlier.endpoint.is_same(&attempt.endpoint))
            {
                self.charge(attempt, &failure, FaultKind::Timeout);
            }
        }
        self.running.iter_mut().for_each(|attempt| attempt.is_overdue = true);
        self.policy.time_out(wait)
    }

    pub fn lane(&self) -> Lane {
        self.options.lane
    }

    pub fn was_repeated(&self) -> bool {
        self.policy.was_repeated()
    }

    fn try_at(&mut self, endpoint: Arc<Endpoint>) {
        let lane = self.options.lane;
        let started = Instant::now();
        self.policy.note_try();
        if let Some(pooled) = endpoint.pools[lane].take() {
            return self.send(endpoint, (pooled, true), started);
        }
        let waiting = endpoint.clone().connection(lane, self.dispatcher.capacity.max_in_flight);
        let future = Box::pin(waiting.map_ok(Progress::Connected));
        self.running.push(Attempt { endpoint, started, is_sent: false, is_overdue: false, future });
    }

    fn send(&mut self, endpoint: Arc<Endpoint>, connection: (Connection, bool), started: Instant) {
        // Dials that are still under way have lost the race, and must not send the call again.
        self.running.retain(|attempt| attempt.is_sent);
        self.policy.note_send();
        let called = endpoint.clone();
        let payload = self.payload.clone();
        let options = self.options;
        let phase = self.phase;
        let capacity = self.dispatcher.capacity.clone();
        let future = Box::pin(async move {
            let answer = called.call(connection, &payload.call, options, &capacity).await?;
            let verdict = match &payload.envelope {
                Some(request) if answer.status().is_success() => {
                    Verdict::read(request, phase, answer.headers(), answer.body())?
                }
                _ => Verdict::Unread,
            };
            Ok(Progress::Answered(answer, verdict))
        });
        self.running.push(Attempt { endpoint, started, is_sent: true, is_overdue: false, future });
    }

    fn hedge(&mut self) {
        let now = Instant::now().into_std();
        for attempt in &self.running {
            self.dispatcher.endpoints.observe(&attempt.endpoint, Event::SuspectCall);
        }
        let running =
            self.running.iter().map(|attempt| (&attempt.endpoint, attempt.started.into_std()));
        let take_token = || self.dispatcher.hedges[self.options.lane].lock().allows(now);
        if let Some(next) = self.policy.hedge(now, running, take_token) {
            self.try_at(next);
        }
    }

    fn succeed(&self, winner: &Attempt) {
        if self.payload.envelope.is_some() {
            self.dispatcher.endpoints.observe(&winner.endpoint, Event::Verdict);
        }
        for earlier in self.running.iter().filter(|attempt| attempt.started < winner.started) {
            let failure = Failure::Timeout(earlier.started.elapsed());
            self.charge(earlier, &failure, FaultKind::Overtaken);
        }
    }

    fn fail(&mut self, attempt: &Attempt, failure: Failure) {
        let running = self.running.iter().map(|other| &other.endpoint);
        let AfterFailure { fault, next } =
            self.policy.after_failure(&attempt.endpoint, attempt.is_sent, &failure, running);
        if let Some(kind) = fault {
            self.charge(attempt, &failure, kind);
        }
        self.policy.remember(failure);
        if let Some(next) = next {
            self.try_at(next);
        }
    }

    /// Counts a failed attempt against its endpoint's health.
    fn charge(&self, attempt: &Attempt, failure: &Failure, kind: FaultKind) {
        let fault = Fault { kind, started: attempt.started.into_std() };
        if !attempt.is_overdue {
            // After a timeout, the other pooled connections may hang too, so they are closed. They
            // are kept if they seem to work, because new dials would burden a slow webhook.
            let Attempt { endpoint, is_sent, .. } = attempt;
            let has_worked = endpoint.has_worked_since(fault.started);
            if matches!(failure, Failure::Timeout(_))
                && (!has_worked || *is_sent && !endpoint.is_pod())
            {
                endpoint.pools[self.options.lane].clear();
            }
            self.dispatcher.endpoints.call_failed(
                &attempt.endpoint,
                self.options.lane,
                failure,
                fault,
            );
        }
    }
}
