//! Keeps bypassed requests, to replay them as dry runs once the webhook is back. It is advice only.
//!
//! This is the guard's recheck, and `live_recheck` is the one of `report --recheck`. Neither can do
//! the other's job. A dry run through the apiserver needs the right to read and write the object,
//! which the guard must not have, and a sidecar has no cluster at all. `report` cannot replay a
//! request, because no body is ever stored. Both give a [`Recheck`], and raise the same Events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use bytes::Bytes;
use lru::LruCache;

use super::AuditedRequest;
use super::ledger::{Key, Recheck};
use crate::admission::replay::{self, Objects};
use crate::admission::{Envelope, Operation, Verdict};
use crate::backend::{Backend, Budget, Call, Failure, Payload, Permit};
use crate::policy::waits::Timeout;
use crate::route_name::RouteName;

pub struct RecheckQueue {
    /// In the order of their arrival.
    waiting: LruCache<Key, Waiting>,
    /// `None` where rechecks are off.
    bytes: Option<Budget>,
}

pub struct SavedRequest {
    envelope: Envelope,
    call: Call,
    _permit: Permit,
}

struct Waiting {
    kept: Arc<SavedRequest>,
    due: Instant,
    backoff: ExponentialBackoff,
    route_missing_since: Option<Instant>,
}

/// The pause between rechecks. A webhook that has just recovered has a backlog of real work.
pub const PAUSE: Duration = Duration::from_millis(250);
pub const CALM: Duration = Duration::from_secs(1);
pub const MAX_ATTEMPTS: usize = 20;
/// Leaves time for a late verdict, and for the webhook to be marked down.
const FIRST_DELAY: Duration = Duration::from_secs(2);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(FIRST_DELAY)
    .with_max_delay(Duration::from_secs(16))
    .with_max_times(MAX_ATTEMPTS - 1);
/// An owner may delete its configuration and create it again, which brings the route back.
const ROUTE_GRACE: Duration = Duration::from_secs(5);

impl RecheckQueue {
    pub fn new(max_bytes: Option<usize>) -> Self {
        Self { waiting: LruCache::unbounded(), bytes: max_bytes.map(Budget::new) }
    }

    /// Replaces an earlier request under `key`. `None` where there is nothing to recheck.
    pub fn enqueue(
        &mut self,
        key: &Key,
        request: AuditedRequest<'_>,
        now: Instant,
    ) -> Option<Recheck> {
        let AuditedRequest { envelope, call, .. } = request;
        self.remove(key);
        let is_write = matches!(envelope.operation, Operation::Create | Operation::Update);
        if !is_write || envelope.dry_run {
            return None;
        }
        let budget = self.bytes.as_ref()?;
        if envelope.is_sensitive() {
            return Some(Recheck::unknown(
                "the bodies of Secrets, tokens and reviews are never kept",
            ));
        }
        let headers = call.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        let Some(_permit) =
            budget.acquire(call.body.len() + call.path.len() + headers.sum::<usize>())
        else {
            return Some(Recheck::unknown("its body was not kept: rechecks.maxBytes is used up"));
        };
        let call = call.detached(Bytes::copy_from_slice(&call.body));
        let kept = Arc::new(SavedRequest { envelope: envelope.clone(), call, _permit });
        let due = now + FIRST_DELAY;
        let backoff = BACKOFF.build();
        self.waiting.push(key.clone(), Waiting { kept, due, backoff, route_missing_since: None });
        Some(Recheck::default())
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.waiting.contains(key)
    }

    pub fn remove(&mut self, key: &Key) {
        self.waiting.pop(key);
    }

    pub fn next(
        &self,
        now: Instant,
        is_ready: impl Fn(&RouteName) -> bool,
    ) -> Option<(Key, Arc<SavedRequest>)> {
        let mut oldest_first = self.waiting.iter().rev();
        let (key, waiting) =
            oldest_first.find(|(key, waiting)| waiting.due <= now && is_ready(&key.0.route))?;
        Some((key.clone(), waiting.kept.clone()))
    }

    /// Says whether it has run out of attempts.
    pub fn postpone(&mut self, key: &Key, now: Instant) -> bool {
        let Some(waiting) = self.waiting.peek_mut(key) else { return false };
        waiting.backoff.next().map(|delay| waiting.due = now + delay).is_none()
    }

    /// The requests whose route has been gone for a while.
    pub fn orphans(&mut self, now: Instant, exists: impl Fn(&RouteName) -> bool) -> Vec<Key> {
        let orphan = |(key, Waiting { route_missing_since: since, .. }): (&Key, &mut Waiting)| {
            *since = (!exists(&key.0.route)).then(|| since.unwrap_or(now));
            (now >= (*since)? + ROUTE_GRACE).then(|| key.clone())
        };
        self.waiting.iter_mut().filter_map(orphan).collect()
    }

    #[cfg(test)]
    pub fn kept_bytes(&self) -> usize {
        self.waiting.iter().map(|(_, waiting)| waiting.kept.call.body.len()).sum()
    }
}

impl SavedRequest {
    pub fn body(&self) -> &[u8] {
        &self.call.body
    }

    pub async fn replay(&self, backend: &Backend) -> Result<Verdict, Failure> {
        let Some(replay) = replay::dry_run(&self.envelope, &self.call.body, Objects::Whole) else {
            return Ok(Verdict::Unread);
        };
        let call = self.call.detached(replay.body);
        let timeout = Timeout::from_query(None);
        let payload = Payload { call, envelope: Some(replay.envelope), timeout };
        backend.ask_aside(payload).await.map(|(_, verdict)| verdict)
    }
}
