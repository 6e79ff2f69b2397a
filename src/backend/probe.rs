//! Probes each address once, however many routes lead there.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::Failure;
use super::connector::{Connector, Peer};
use super::health::HANDSHAKE_LIMIT;
use crate::model::Probe;
use crate::task::{self, Task};

/// Every prober that some route uses.
#[derive(Default)]
pub struct Probers {
    all: Mutex<Vec<Weak<Prober>>>,
    /// Notified when an endpoint begins or ceases to fail.
    pub changed: Arc<Notify>,
}

/// Probes until it is dropped.
pub(super) struct Prober {
    pub state: Arc<ProbeState>,
    _task: Task,
}

pub(super) struct ProbeState {
    pub connector: Connector,
    settings: Probe,
    wanted: Notify,
    subscribers: Mutex<Vec<Weak<dyn Subscriber>>>,
    /// When the latest probe that passed began.
    last_pass: Mutex<Option<Instant>>,
    /// The 401 or 403 that the last auth check got, if it did, and when.
    last_auth_check: Mutex<Option<(Option<u16>, Instant)>>,
    /// Since when the webhook has demanded a credential that the guard does not have.
    lacks_credentials_since: Mutex<Option<Instant>>,
}

/// The webhook answers the guard with a 401 or a 403.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AuthRejection {
    pub status: u16,
    /// It rejects real requests, not only the test request to an unused path.
    pub is_real: bool,
}

/// An endpoint's last probe.
#[derive(Clone)]
pub(super) struct ProbeResult {
    pub failure: Option<Failure>,
    pub started: std::time::Instant,
    pub rejection_status: Option<u16>,
}

impl AuthRejection {
    pub(super) fn status_in(status: http::StatusCode) -> Option<u16> {
        Some(status.as_u16()).filter(|code| matches!(code, 401 | 403))
    }
}

pub(super) trait Subscriber: Send + Sync {
    fn probed(&self, by: &ProbeState, result: &Result<(), Failure>, started: Instant);
}

/// A probe counts as failed after this long. It can still pass later, within the apiserver's own
/// limit.
const OVERDUE: Duration = Duration::from_secs(3);
/// However many failures ask for a probe, a struggling webhook gets no more than one in this time.
const MIN_GAP: Duration = Duration::from_millis(500);
/// The time between probes while an earlier one hangs.
const HUNG_GAP: Duration = Duration::from_secs(1);
/// A probe tries this often at an address with several replicas behind it, since one may be bad.
const TRIES: usize = 3;
const AUTH_CHECK_LIMIT: Duration = Duration::from_secs(1);
const AUTH_CHECK_GAP: Duration = Duration::from_secs(10);
const MAX_CREDENTIALS_BACKOFF: Duration = Duration::from_hours(1);

impl Probers {
    /// The subscriber hears of a probe soon, whether or not the prober is new.
    pub(super) fn subscribe(
        &self,
        peer: Peer,
        settings: &Probe,
        subscriber: Weak<dyn Subscriber>,
    ) -> Arc<Prober> {
        let mut all = self.all.lock();
        all.retain(|prober| prober.strong_count() > 0);
        if let Some(shared) =
            all.iter().filter_map(Weak::upgrade).find(|prober| prober.is(&peer, settings))
        {
            let mut subscribers = shared.state.subscribers.lock();
            subscribers.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&subscriber));
            subscribers.push(subscriber);
            shared.hasten();
            return shared.clone();
        }
        let state = Arc::new(ProbeState {
            connector: Connector::new(peer),
            settings: settings.clone(),
            wanted: Notify::new(),
            subscribers: vec![subscriber].into(),
            last_pass: None.into(),
            last_auth_check: None.into(),
            lacks_credentials_since: None.into(),
        });
        let prober = Arc::new(Prober { _task: task::spawn("probes", state.clone().run()), state });
        all.push(Arc::downgrade(&prober));
        prober
    }
}

impl Prober {
    pub fn is(&self, peer: &Peer, settings: &Probe) -> bool {
        self.state.connector.peer == *peer && self.state.settings == *settings
    }

    /// Brings the next probe forward.
    pub fn hasten(&self) {
        self.state.wanted.notify_one();
    }
}

impl ProbeState {
    /// Probes overlap, so that one that hangs does not hide a recovery.
    async fn run(self: Arc<Self>) -> Infallible {
        let mut running = FuturesUnordered::new();
        loop {
            let started = Instant::now();
            let mut gap = self.settings.interval;
            if self.rejection_status().is_none() {
                gap = gap.max(self.credentials_backoff(started));
            }
            running.push(task::contained(self.probe(started)));
            loop {
                let next = started + if running.is_empty() { gap } else { gap.max(HUNG_GAP) };
                tokio::select! {
                    () = sleep_until(next) => break,
                    () = self.wanted.notified() => gap = gap.min(MIN_GAP),
                    Some(_) = running.next() => {}
                }
            }
        }
    }

    async fn probe(&self, started: Instant) {
        let mut probing = pin!(async {
            let mut tries_left = if self.connector.peer.is_pod() { 1 } else { TRIES };
            loop {
                tries_left -= 1;
                match self.connector.probe(self.settings.path.as_deref()).await {
                    Err(failure)
                        if tries_left > 0
                            && failure.may_be_replica_specific()
                            && started.elapsed() < MIN_GAP => {}
                    result => return result,
                }
            }
        });
        if let Ok(result) = timeout(OVERDUE, &mut probing).await {
            if result.is_ok() && self.settings.checks_auth {
                self.check_auth(started).await;
            }
            return self.publish(result, started);
        }
        self.publish(Err(Failure::Timeout(OVERDUE)), started);
        if let Ok(Ok(())) = timeout_at(started + HANDSHAKE_LIMIT, probing).await {
            self.publish(Ok(()), started);
        }
    }

    /// A try without credentials puts an error in a healthy webhook's log, so tries get rarer while
    /// nothing changes.
    fn credentials_backoff(&self, now: Instant) -> Duration {
        let since = self.lacks_credentials_since.lock().unwrap_or(now);
        now.saturating_duration_since(since).min(MAX_CREDENTIALS_BACKOFF)
    }

    pub fn rejection_status(&self) -> Option<u16> {
        self.last_auth_check.lock().and_then(|(refusal, _)| refusal)
    }

    /// Checks once whether the webhook rejects the guard, and repeats that only while it answers
    /// 401 or 403.
    async fn check_auth(&self, now: Instant) {
        if self.last_auth_check.lock().is_none_or(|(refusal, at)| {
            refusal.is_some() && now >= at + AUTH_CHECK_GAP.max(self.credentials_backoff(at))
        }) {
            let status = timeout(AUTH_CHECK_LIMIT, self.connector.check_auth())
                .await
                .ok()
                .and_then(Result::ok);
            let refusal = refusal_after(self.rejection_status(), status);
            *self.last_auth_check.lock() = Some((refusal, now));
        }
    }

    fn publish(&self, result: Result<(), Failure>, started: Instant) {
        let mut last_pass = self.last_pass.lock();
        if *last_pass > Some(started) || matches!(result, Err(Failure::Starved)) {
            return;
        }
        if result.is_ok() {
            *last_pass = Some(started);
        }
        let lacks_certificate = matches!(result, Err(Failure::ClientCertificate(_)))
            && !self.connector.peer.has_identity();
        let lacks_credentials =
            lacks_certificate || result.is_ok() && self.rejection_status().is_some();
        let mut since = self.lacks_credentials_since.lock();
        *since = lacks_credentials.then(|| since.unwrap_or(started));
        drop(since);
        let subscribers = self.subscribers.lock().clone();
        for subscriber in subscribers.iter().filter_map(Weak::upgrade) {
            subscriber.probed(self, &result, started);
        }
    }
}

/// If a check gets no answer, the earlier refusal still stands.
fn refusal_after(known: Option<u16>, status: Option<http::StatusCode>) -> Option<u16> {
    status.map_or(known, AuthRejection::status_in)
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    #[test]
    fn only_an_answer_changes_what_is_known_of_a_refusal() {
        assert_eq!(refusal_after(Some(401), None), Some(401));
        assert_eq!(refusal_after(Some(401), Some(StatusCode::NOT_FOUND)), None);
        assert_eq!(refusal_after(None, Some(StatusCode::FORBIDDEN)), Some(403));
        assert_eq!(refusal_after(None, None), None);
    }
}
