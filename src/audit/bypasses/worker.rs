//! Replays bypassed requests once their webhook is back.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{BypassId, Bypasses, Partition};
use crate::audit::ledger::{Key, Recheck};
use crate::audit::recheck::{self, SavedRequest};
use crate::backend::{Backend, Failure};
use crate::route_name::RouteName;
use crate::telemetry::RecheckResult;
use crate::text::excerpt;

impl Bypasses {
    /// Rechecks one request at a time, for ever.
    pub async fn run_rechecks(
        &self,
        backend_of: impl Fn(&RouteName) -> Option<Arc<Backend>>,
    ) -> Infallible {
        loop {
            tokio::time::sleep(recheck::PAUSE).await;
            self.abandon_rechecks(Instant::now(), |route| backend_of(route).is_some());
            let is_ready = |route: &RouteName| {
                backend_of(route).is_some_and(|backend| backend.has_been_up_for(recheck::CALM))
            };
            let Some((bypass_id, kept)) = self.next_recheck(Instant::now(), is_ready) else {
                continue;
            };
            let Some(backend) = backend_of(&bypass_id.key.0.route) else { continue };
            if !backend.route().side_effects.allow_dry_runs() {
                let why = "its sideEffects allow no dry run".into();
                self.partitions.lock()[bypass_id.partition].give_up(
                    &bypass_id.key,
                    why,
                    &self.changes,
                );
                backend.metrics().count_recheck(RecheckResult::Unknown);
                continue;
            }
            let replayed = crate::task::contained(kept.replay(&backend)).await;
            match replayed.unwrap_or(Err(Failure::Reset("the guard panicked".into()))) {
                Ok(verdict) => self.conclude(&bypass_id, &verdict, kept.body(), &backend),
                Err(failure) if self.postpone(&bypass_id, &failure, Instant::now()) => {
                    backend.metrics().count_recheck(RecheckResult::Unknown);
                }
                Err(_) => {}
            }
        }
    }

    /// The oldest request that is due, on a route that `is_ready`; pods before all else.
    pub(super) fn next_recheck(
        &self,
        now: Instant,
        is_ready: impl Fn(&RouteName) -> bool,
    ) -> Option<(BypassId, Arc<SavedRequest>)> {
        self.partitions.lock().iter().enumerate().find_map(
            |(partition, Partition { rechecks, ledger, .. })| {
                let (key, kept) = rechecks.next(now, &is_ready)?;
                let count = ledger.entries.peek(&key)?.count;
                Some((BypassId { partition, key, count }, kept))
            },
        )
    }

    /// Puts a recheck that got no verdict back for later. Says whether it was given up instead.
    pub(super) fn postpone(&self, bypass_id: &BypassId, failure: &Failure, now: Instant) -> bool {
        let partition = &mut self.partitions.lock()[bypass_id.partition];
        let is_hopeless = partition.rechecks.postpone(&bypass_id.key, now);
        if is_hopeless {
            partition.give_up(&bypass_id.key, excerpt(&failure.to_string(), 1024), &self.changes);
        }
        is_hopeless
    }

    pub(super) fn abandon_rechecks(&self, now: Instant, exists: impl Fn(&RouteName) -> bool) {
        for partition in self.partitions.lock().iter_mut() {
            for key in partition.rechecks.orphans(now, &exists) {
                partition.give_up(&key, "its route was removed".into(), &self.changes);
            }
        }
    }
}

impl Partition {
    fn give_up(&mut self, key: &Key, why: String, changes: &AtomicU64) {
        changes.fetch_add(1, Relaxed);
        self.rechecks.remove(key);
        if let Some(entry) = self.ledger.entries.peek_mut(key) {
            entry.set_recheck(Recheck::unknown(why));
        }
    }
}
