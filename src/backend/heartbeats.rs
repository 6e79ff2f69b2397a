//! Paces one route's calls about leases and nodes. A large cluster sends hundreds a second, which
//! would bury a stalled webhook in connections.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Budget, Permit};

pub(super) struct Heartbeats {
    turns: Budget,
    limit: usize,
    /// When the first call after the webhook's last answer was sent.
    unanswered_since: Mutex<Option<Instant>>,
    answered: Notify,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Waited {
    No,
    /// The call waited because the webhook had gone silent.
    ForAnswer,
    /// The call waited because of the guard's own limit.
    ForTurn,
}

/// After this much silence, new calls wait, because they would only add to the webhook's backlog.
const HESITATION: Duration = Duration::from_millis(100);
/// After this much silence, no more heartbeats are queued, because each holds a connection open.
const STALL: Duration = Duration::from_millis(600);

impl Heartbeats {
    pub fn new(limit: usize) -> Self {
        Self {
            turns: Budget::new(limit),
            limit,
            unanswered_since: None.into(),
            answered: Notify::new(),
        }
    }

    /// Waits for permission to call the webhook, until `deadline`.
    pub async fn turn(&self, deadline: Instant) -> (Option<Permit>, Waited) {
        let answered = self.answered.notified();
        let is_silent = self.silence() >= HESITATION;
        let hesitates = is_silent && self.turns.left() < self.limit * 7 / 8;
        let waited = if is_silent { Waited::ForAnswer } else { Waited::ForTurn };
        match self.turns.acquire(1) {
            Some(turn) if hesitates => {
                (timeout_at(deadline, answered).await.ok().map(|()| turn), waited)
            }
            Some(turn) => (Some(turn), Waited::No),
            None if self.stall().is_some() => (None, waited),
            None => (timeout_at(deadline, self.turns.wait()).await.ok().flatten(), waited),
        }
    }

    pub fn record_call(&self) {
        self.unanswered_since.lock().get_or_insert_with(Instant::now);
    }

    pub fn record_answer(&self) {
        *self.unanswered_since.lock() = None;
        self.answered.notify_waiters();
    }

    pub fn stall(&self) -> Option<Duration> {
        Some(self.silence()).filter(|silence| *silence >= STALL)
    }

    fn silence(&self) -> Duration {
        self.unanswered_since.lock().map(|since| since.elapsed()).unwrap_or_default()
    }
}
