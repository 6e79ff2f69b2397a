//! Decides whether and when a call tries another endpoint, sends a second copy, or gives up.
//! There is no I/O here and the time is passed in; `dispatch` carries out the decisions.
//!
//! While the webhook cannot have read a call, it may be tried again anywhere. After that, only a
//! critical call with no side effects is sent again, and only to another pod.
//!
//! To *hedge* is to start another attempt while the earlier ones are still unanswered.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use super::health::{FaultKind, Rank};
use super::{Failure, Lane};

/// If one of three replicas behind an address is bad, this many dials all fail once in 6,000 calls.
const MAX_TRIES: usize = 8;
const MAX_TRIES_WHILE_DOWN: usize = 2;
const MAX_SENDS: usize = 3;
/// The apiserver waits at least this much longer for the guard than it would for the webhook.
const MAX_HEDGE_DELAY: Duration = Duration::from_millis(500);

/// What the policy asks about an endpoint. It asks only when it needs the answer, because health
/// changes during a call, and because a first attempt must not pay for the lock on it.
pub(super) trait Candidate: Clone {
    fn is_same(&self, other: &Self) -> bool;
    /// Any other address may lead to a different replica on each new connection.
    fn is_pod(&self) -> bool;
    fn rank(&self) -> Rank;
    fn has_worked_since(&self, time: Instant) -> bool;
    /// Whether it is already known to give no answer within `wait`.
    fn is_futile(&self, lane: Lane, wait: Duration) -> bool;
}

/// The attempts that one call has made, and those that it may still make.
pub(super) struct RetryPolicy<E> {
    /// The best comes first. The first `tries` of them have been tried.
    order: Vec<E>,
    lane: Lane,
    /// Whether the webhook can get the call twice without harm.
    is_repeatable: bool,
    deadline: Instant,
    tries: usize,
    /// How many attempts the webhook may have read.
    sends: usize,
    hedge_delay: Duration,
    next_hedge: Instant,
    /// What to report if no attempt succeeds.
    failure: Option<Failure>,
}

/// What to do about an attempt that failed.
#[derive(Debug, PartialEq)]
pub(super) struct AfterFailure<E> {
    /// The fault to count against the endpoint's health, if any.
    pub fault: Option<FaultKind>,
    /// Where to try now. The call gives up once this is `None` and no attempt is running.
    pub next: Option<E>,
}

impl<E: Candidate> RetryPolicy<E> {
    pub fn new(
        order: Vec<E>,
        lane: Lane,
        is_repeatable: bool,
        now: Instant,
        deadline: Instant,
    ) -> Self {
        let time_left = deadline.saturating_duration_since(now);
        let hedge_delay = (time_left / 4).clamp(MAX_HEDGE_DELAY / 10, MAX_HEDGE_DELAY);
        Self {
            order,
            lane,
            is_repeatable,
            deadline,
            tries: 0,
            sends: 0,
            hedge_delay,
            next_hedge: now + hedge_delay,
            failure: None,
        }
    }

    /// Where the next attempt may go. Call [`Self::note_try`] if it is made.
    pub fn next_endpoint(&mut self) -> Option<E> {
        let is_retry = self.tries > 0;
        // Health may have changed while the earlier attempts ran.
        if is_retry && let Some(untried) = self.order.get_mut(self.tries..) {
            untried.sort_by_cached_key(|endpoint| (!endpoint.is_pod(), endpoint.rank()));
        }
        let untried = self.order.get(self.tries);
        if self.sends > 0 {
            let may_repeat =
                self.is_repeatable && self.lane != Lane::Ordinary && self.sends < MAX_SENDS;
            return untried.filter(|endpoint| may_repeat && endpoint.is_pod()).cloned();
        }
        let is_down = is_retry && self.order.iter().all(|endpoint| endpoint.rank() == Rank::Down);
        if is_down {
            return if self.tries < MAX_TRIES_WHILE_DOWN { untried.cloned() } else { None };
        }
        if self.tries >= MAX_TRIES {
            return None;
        }
        // An address that is not a pod's is worth dialling again, as another replica may answer.
        untried.or_else(|| self.order.iter().find(|endpoint| !endpoint.is_pod())).cloned()
    }

    pub fn note_try(&mut self) {
        self.tries += 1;
    }

    pub fn note_send(&mut self) {
        self.sends += 1;
    }

    pub fn was_repeated(&self) -> bool {
        self.sends > 1
    }

    /// When to consider a hedge, unless the call or the caller's wait ends first.
    pub fn hedge_time(&self, wait_ends: Instant) -> Option<Instant> {
        (self.next_hedge < self.deadline.min(wait_ends)).then_some(self.next_hedge)
    }

    /// Where to hedge now, if anywhere. `running` has each unanswered attempt and its start.
    /// `take_token` draws on the route's allowance of hedges, and is called only if one is needed.
    pub fn hedge<'a>(
        &mut self,
        now: Instant,
        mut running: impl Iterator<Item = (&'a E, Instant)>,
        take_token: impl FnOnce() -> bool,
    ) -> Option<E>
    where
        E: 'a,
    {
        self.next_hedge = now + self.hedge_delay;
        let next = self.next_endpoint()?;
        // If the next endpoint has worked meanwhile and these have not, then single pods are
        // silent. The webhook as a whole is not overloaded, so the hedge needs no token.
        let is_overtaken = running.all(|(endpoint, started)| {
            next.has_worked_since(started) && !endpoint.has_worked_since(started)
        });
        if next.is_futile(self.lane, self.deadline.saturating_duration_since(now)) {
            return None;
        }
        (is_overtaken || take_token()).then_some(next)
    }

    /// `running` has the endpoints of the call's other attempts.
    pub fn after_failure<'a>(
        &mut self,
        failed: &E,
        was_sent: bool,
        failure: &Failure,
        mut running: impl Iterator<Item = &'a E>,
    ) -> AfterFailure<E>
    where
        E: 'a,
    {
        // Under TLS 1.3, a client certificate is refused after the request has left.
        let is_unread = !was_sent || matches!(failure, Failure::ClientCertificate(_));
        // A stale connection, and then a failed dial, must not use up a repeat.
        if was_sent && (is_unread || self.is_repeatable && failure.is_in_dial()) {
            self.sends -= 1;
        }
        let is_guards_fault = matches!(failure, Failure::Starved);
        let next = self.next_endpoint().filter(|next| {
            failure.may_be_replica_specific() || !is_guards_fault && !next.is_same(failed)
        });
        // Several tries at one address count as one fault, so only the last of them is counted.
        let is_retried = next.as_ref().is_some_and(|next| next.is_same(failed))
            || running.any(|endpoint| endpoint.is_same(failed));
        let fault = if is_guards_fault || is_retried {
            None
        } else if is_unread || failure.is_in_dial() {
            Some(FaultKind::Dial)
        } else {
            Some(FaultKind::Error)
        };
        AfterFailure { fault, next }
    }

    /// Keeps the failure that matters most. The guard's own comes first, because it must prevent
    /// a bypass. After that, a bad answer says more than a failed dial.
    pub fn remember(&mut self, failure: Failure) {
        let weight =
            |failure: &Failure| (matches!(failure, Failure::Starved), !failure.is_in_dial());
        if self.failure.as_ref().is_none_or(|earlier| weight(&failure) > weight(earlier)) {
            self.failure = Some(failure);
        }
    }

    /// The failure to report when no attempt is left.
    pub fn give_up(&mut self) -> Failure {
        self.failure.take().unwrap_or(Failure::Starved)
    }

    /// The failure to report when the request has waited for `wait`. No new attempt follows,
    /// because the request is answered now.
    pub fn time_out(&mut self, wait: Duration) -> Failure {
        self.order.clear();
        match self.failure.take() {
            Some(Failure::Starved) => Failure::Starved,
            _ => Failure::Timeout(wait),
        }
    }
}
