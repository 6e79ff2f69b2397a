//! Log lines for bypasses. Each has one of its own, but for routine repeats, which are summarised.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use lru::LruCache;

use super::{Class, Entry};
use crate::route_name::RouteName;

pub(super) struct BypassLog {
    hasher: RandomState,
    /// When each routine request last came. The ledger is too small for a large cluster's leases.
    seen: LruCache<u64, Instant>,
    /// By route.
    repeats: BTreeMap<RouteName, Repeats>,
}

#[derive(Default)]
struct Repeats {
    count: u64,
    objects: Vec<String>,
}

const OBJECTS_PER_SUMMARY: usize = 50;
const REMEMBERED: usize = 20_000;
/// The same object in a later outage deserves a line of its own. A node's status comes every 5 minutes.
const REPEAT_WINDOW: Duration = Duration::from_mins(6);

impl BypassLog {
    pub fn new() -> Self {
        Self { hasher: RandomState::new(), seen: LruCache::unbounded(), repeats: BTreeMap::new() }
    }

    pub fn write(&mut self, entry: &Entry, now: Instant) {
        let subject = &entry.subject;
        if entry.class != Class::Routine || !self.is_repeat(entry, now) {
            tracing::warn!(
                route = subject.route.as_str(),
                outcome = entry.outcome.as_ref(),
                user = subject.user,
                operation = subject.operation.as_str(),
                resource = subject.resource,
                namespace = subject.namespace,
                name = subject.name,
                dry_run = entry.dry_run,
                rule = entry.rule,
                cause = entry.cause,
                "admitted a request without the webhook's consent"
            );
            return;
        }
        let repeats = self.repeats.entry(subject.route.clone()).or_default();
        repeats.count += 1;
        if repeats.objects.len() < OBJECTS_PER_SUMMARY {
            let object = subject.to_string();
            if !repeats.objects.contains(&object) {
                repeats.objects.push(object);
            }
        }
    }

    pub fn summarise(&mut self) {
        for (route, Repeats { count, objects }) in std::mem::take(&mut self.repeats) {
            tracing::warn!(
                route = route.as_str(),
                count,
                objects = objects.join(", "),
                "admitted more requests without the webhook's consent; /bypasses lists them"
            );
        }
    }

    fn is_repeat(&mut self, entry: &Entry, now: Instant) -> bool {
        let last = self.seen.put(self.hasher.hash_one(entry.key()), now);
        if self.seen.len() > REMEMBERED {
            self.seen.pop_lru();
        }
        last.is_some_and(|last| now.duration_since(last) < REPEAT_WINDOW)
    }
}
