//! One call, made at as many of a route's endpoints as it takes to get a verdict.
//!
//! Until the webhook could have read it, a call moves on freely. After that, only a critical one
//! with no side effects does, and only to another pod.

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
use super::{Answer, Capacity, Failure, Lane, Lanes, Payload};
use crate::admission::{Phase, Verdict};
use crate::model::Route;
use crate::telemetry::Throttle;

pub type Answered = Result<(Answer, Verdict), Failure>;

/// What all of a route's calls share.
pub(super) struct Dispatcher {
    pub endpoints: Arc<Endpoints>,
    pub capacity: Arc<Capacity>,
    /// Attempts beside one that is merely slow. A webhook that stalls must not get each call thrice.
    hedges: Lanes<Mutex<Throttle>>,
}

/// It makes progress only in [`Self::until`], which may be called again.
pub(super) struct Dispatch {
    dispatcher: Arc<Dispatcher>,
    pub payload: Arc<Payload>,
    phase: Option<Phase>,
    options: CallOptions,
    order: Vec<Arc<Endpoint>>,
    running: Vec<Attempt>,
    tries: usize,
    /// The attempts that the webhook may have read.
    sends: usize,
    /// How long an attempt may take before the next starts beside it.
    stagger: Duration,
    next_hedge: Instant,
    /// What to return if no attempt succeeds.
    failure: Option<Failure>,
}

struct Attempt {
    endpoint: Arc<Endpoint>,
    started: Instant,
    is_sent: bool,
    /// Its endpoint has been charged with its silence.
    is_overdue: bool,
    future: BoxFuture<'static, Result<Progress, Failure>>,
}

enum Progress {
    /// With whether it was pooled.
    Connected((Connection, bool)),
    Answered(Answer, Verdict),
}

/// Behind one address, one bad replica in three fails this many dials once in 6,000 calls.
const MAX_TRIES: usize = 8;
const MAX_TRIES_WHILE_DOWN: usize = 2;
const MAX_SENDS: usize = 3;
/// A twin's margin leaves this much beyond the webhook's own timeout.
const MAX_STAGGER: Duration = Duration::from_millis(500);

impl Dispatcher {
    pub fn new(endpoints: Arc<Endpoints>, capacity: Arc<Capacity>) -> Arc<Self> {
        // Enough at once for one replica of three that freezes under 1,000 calls a second.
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
        let is_dry_run = payload.envelope.as_ref().is_some_and(|it| it.dry_run);
        let is_repeatable = route.side_effects.are_absent(is_dry_run);
        let now = Instant::now();
        let stagger = ((deadline - now) / 4).clamp(MAX_STAGGER / 10, MAX_STAGGER);
        let mut dispatch = Dispatch {
            dispatcher: self.clone(),
            payload,
            phase: route.phase,
            options: CallOptions { lane, deadline, is_repeatable },
            order,
            running: Vec::new(),
            tries: 0,
            sends: 0,
            stagger,
            next_hedge: now + stagger,
            failure: None,
        };
        if let Some(first) = dispatch.next_endpoint() {
            dispatch.try_at(first);
        }
        dispatch
    }
}

impl Dispatch {
    /// `None` where there is no result yet.
    pub async fn until(&mut self, deadline: Instant) -> Option<Answered> {
        while !self.running.is_empty() {
            let (running, hedge_at) = (&mut self.running, self.next_hedge);
            let finished = poll_fn(|cx| {
                let mut polled =
                    running.iter_mut().map(|it| it.future.as_mut().poll(cx)).enumerate();
                let ready = polled.find(|(_, poll)| poll.is_ready());
                ready.map_or(Poll::Pending, |(at, poll)| poll.map(|result| (at, result)))
            });
            let may_hedge = hedge_at < self.options.deadline.min(deadline);
            let Ok((at, result)) =
                timeout_at(if may_hedge { hedge_at } else { deadline }, finished).await
            else {
                if !may_hedge {
                    return None;
                }
                self.hedge();
                continue;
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
        Some(Err(self.failure.take().unwrap_or(Failure::Starved)))
    }

    /// Charges each endpoint that is still silent. Its attempt may go on.
    pub fn time_out(&mut self, wait: Duration) -> Failure {
        let failure = Failure::Timeout(wait);
        for (at, attempt) in self.running.iter().enumerate() {
            if !self.running[..at].iter().any(|it| Arc::ptr_eq(&it.endpoint, &attempt.endpoint)) {
                self.charge(attempt, &failure, FaultKind::Timeout);
            }
        }
        self.running.iter_mut().for_each(|attempt| attempt.is_overdue = true);
        // The request has its answer by now, so no other endpoint need be troubled.
        self.order.clear();
        self.failure.take().filter(|it| matches!(it, Failure::Starved)).unwrap_or(failure)
    }

    pub fn lane(&self) -> Lane {
        self.options.lane
    }

    pub fn was_repeated(&self) -> bool {
        self.sends > 1
    }

    fn next_endpoint(&mut self) -> Option<Arc<Endpoint>> {
        // Health may have changed while the earlier attempts ran.
        if let Some(untried) = self.order.get_mut(self.tries..).filter(|_| self.tries > 0) {
            untried.sort_by_cached_key(|it| (!it.peer().is_pod(), it.rank()));
        }
        let next = self.order.get(self.tries);
        if self.sends > 0 {
            let may_repeat = self.options.is_repeatable && self.options.lane != Lane::Ordinary;
            return next
                .filter(|it| may_repeat && self.sends < MAX_SENDS && it.peer().is_pod())
                .cloned();
        }
        let is_down = self.tries > 0 && self.order.iter().all(|it| it.rank() == Rank::Down);
        let again = || self.order.iter().find(|it| !it.peer().is_pod() && !is_down);
        let limit = if is_down { MAX_TRIES_WHILE_DOWN } else { MAX_TRIES };
        next.or_else(again).filter(|_| self.tries < limit).cloned()
    }

    fn try_at(&mut self, endpoint: Arc<Endpoint>) {
        let (lane, started) = (self.options.lane, Instant::now());
        self.tries += 1;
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
        self.sends += 1;
        let (called, payload) = (endpoint.clone(), self.payload.clone());
        let options = self.options;
        let phase = self.phase;
        let capacity = self.dispatcher.capacity.clone();
        let future = Box::pin(async move {
            let answer = called.call(connection, &payload.call, options, &capacity).await?;
            let verdict = match payload.envelope.as_ref().filter(|_| answer.status().is_success()) {
                Some(request) => Verdict::read(request, phase, answer.headers(), answer.body())?,
                None => Verdict::Unread,
            };
            Ok(Progress::Answered(answer, verdict))
        });
        self.running.push(Attempt { endpoint, started, is_sent: true, is_overdue: false, future });
    }

    fn hedge(&mut self) {
        let (dispatcher, now) = (self.dispatcher.clone(), Instant::now());
        self.next_hedge = now + self.stagger;
        self.running
            .iter()
            .for_each(|it| dispatcher.endpoints.observe(&it.endpoint, Event::SuspectCall));
        let Some(next) = self.next_endpoint() else { return };
        let (lane, left) = (self.options.lane, self.options.deadline - now);
        let has_worked =
            |it: &Endpoint, since: Instant| it.health.lock().has_worked_since(since.into_std());
        // Then it is one pod that is silent, and not the whole webhook that is slow.
        let is_overtaken = self
            .running
            .iter()
            .all(|it| has_worked(&next, it.started) && !has_worked(&it.endpoint, it.started));
        if !next.is_futile(lane, left)
            && (is_overtaken || dispatcher.hedges[lane].lock().allows(now.into_std()))
        {
            self.try_at(next);
        }
    }

    fn succeed(&self, winner: &Attempt) {
        if self.payload.envelope.is_some() {
            self.dispatcher.endpoints.observe(&winner.endpoint, Event::Verdict);
        }
        for earlier in self.running.iter().filter(|it| it.started < winner.started) {
            let failure = Failure::Timeout(earlier.started.elapsed());
            self.charge(earlier, &failure, FaultKind::Overtaken);
        }
    }

    fn fail(&mut self, attempt: &Attempt, failure: Failure) {
        // Under TLS 1.3, a client certificate is refused after the request has left.
        let is_unread = !attempt.is_sent || matches!(failure, Failure::ClientCertificate(_));
        // A stale connection, and then a failed dial, must not use up a repeat.
        let is_free = is_unread || self.options.is_repeatable && failure.is_in_dial();
        self.sends -= usize::from(attempt.is_sent && is_free);
        let is_ours = matches!(failure, Failure::Starved);
        let is_there = |it: &Arc<Endpoint>| Arc::ptr_eq(it, &attempt.endpoint);
        let next = self.next_endpoint();
        let next = next.filter(|it| failure.may_be_replica_specific() || !is_ours && !is_there(it));
        // Several tries at one address count as one.
        let is_retried =
            next.iter().chain(self.running.iter().map(|it| &it.endpoint)).any(is_there);
        if !is_ours && !is_retried {
            let is_dial = is_unread || failure.is_in_dial();
            self.charge(
                attempt,
                &failure,
                if is_dial { FaultKind::Dial } else { FaultKind::Error },
            );
        }
        // The guard's own failure bypasses nothing, and an answer says more than a failed dial.
        let weight = |it: &Failure| (matches!(it, Failure::Starved), !it.is_in_dial());
        if self.failure.as_ref().is_none_or(|earlier| weight(&failure) > weight(earlier)) {
            self.failure = Some(failure);
        }
        if let Some(next) = next {
            self.try_at(next);
        }
    }

    fn charge(&self, attempt: &Attempt, failure: &Failure, kind: FaultKind) {
        let fault = Fault { kind, started: attempt.started.into_std() };
        if !attempt.is_overdue {
            // The lane's other connections there may hang too. Closing those that work would only
            // add dials to a webhook that is slow to accept them.
            let Attempt { endpoint, is_sent, .. } = attempt;
            let has_worked = endpoint.health.lock().has_worked_since(fault.started);
            if matches!(failure, Failure::Timeout(_))
                && (!has_worked || *is_sent && !endpoint.peer().is_pod())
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
