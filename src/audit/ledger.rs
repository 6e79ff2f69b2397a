//! The bounded record of requests that were admitted without the webhook's consent.

use jiff::Timestamp;
use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::Subject;
use crate::telemetry::{Outcome, RecheckResult};

/// Repeats of a request are folded into one entry, and the least recent entry makes room.
pub(super) struct Ledger {
    pub entries: LruCache<Key, Entry>,
    pub dropped: Dropped,
}

pub(super) type Key = (Subject, Outcome, bool);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    #[serde(flatten)]
    pub subject: Subject,
    pub outcome: Outcome,
    pub dry_run: bool,
    pub first: Timestamp,
    pub last: Timestamp,
    pub count: u64,
    /// The critical rule, or the override.
    pub rule: String,
    /// Why the webhook failed, or the code of the denial that was overridden.
    pub cause: String,
    /// None where there is nothing to recheck.
    pub recheck: Option<Recheck>,
    #[serde(default)]
    pub class: Class,
}

/// Each class has its own share of the room, so that leases cannot push out a ConfigMap, nor
/// ConfigMaps a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    Pod,
    #[default]
    Other,
    /// Leases, statuses, events and the like, and whatever a tenant can cause.
    Routine,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recheck {
    /// `null` while it is pending.
    pub result: Option<RecheckResult>,
    /// Who denied it and with which code, or why the result is unknown.
    pub detail: Option<String>,
    /// When `report --recheck` asked about the live object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub live: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    /// The latest first.
    pub bypasses: Vec<Entry>,
    #[serde(flatten)]
    pub dropped: Dropped,
}

/// Requests that are no longer listed, for lack of room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    #[serde(rename = "dropped")]
    pub count: u64,
    /// When the latest of them was admitted.
    #[serde(rename = "droppedUntil", default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

const MAX_ENTRIES: usize = 1000;

impl Ledger {
    pub fn new() -> Self {
        Self { entries: LruCache::unbounded(), dropped: Dropped::default() }
    }

    /// Folds `entry` into an earlier one of the same request.
    pub fn fold(&mut self, key: &Key, entry: &mut Entry) {
        let Some(earlier) = self.entries.pop(key) else { return };
        entry.first = earlier.first;
        entry.count = earlier.count + 1;
        entry.recheck = earlier.recheck.filter(Recheck::is_denial).or(entry.recheck.take());
    }

    /// Returns the key of the entry that had to make room.
    pub fn insert(&mut self, key: Key, entry: Entry) -> Option<Key> {
        self.entries.push(key, entry);
        if self.entries.len() <= MAX_ENTRIES {
            return None;
        }
        let (key, evicted) = self.entries.pop_lru()?;
        self.dropped.add(evicted.as_dropped());
        Some(key)
    }
}

impl Class {
    /// Its share of whatever room there is.
    pub(super) fn eighths(self) -> usize {
        match self {
            Self::Pod => 4,
            Self::Other => 3,
            Self::Routine => 1,
        }
    }
}

impl Dropped {
    pub fn add(&mut self, more: Self) {
        *self = Self {
            count: self.count.saturating_add(more.count),
            until: self.until.max(more.until),
        };
    }

    /// Nothing, where all of them were before `time`.
    pub fn since(self, time: Timestamp) -> Self {
        if self.until.is_some_and(|until| until < time) { Self::default() } else { self }
    }
}

impl Entry {
    /// Takes a result from `report --recheck`, unless the stored one says more. A denial always
    /// stays, and "unknown" never replaces a verdict. A mutation of the original request gives way
    /// only to a denial.
    pub fn take_live_recheck(&mut self, recheck: Recheck) {
        let is_current =
            recheck.is_denial() && recheck.live.is_some() || recheck.live >= Some(self.last);
        let is_taken = match self.result() {
            Some(RecheckResult::Denied) => false,
            Some(RecheckResult::Mutated)
                if self.recheck.iter().all(|earlier| earlier.live.is_none()) =>
            {
                recheck.is_denial()
            }
            Some(RecheckResult::Allowed | RecheckResult::Mutated) => {
                recheck.result != Some(RecheckResult::Unknown)
            }
            Some(RecheckResult::Unknown) | None => true,
        };
        if is_current && is_taken {
            self.recheck = Some(recheck);
        }
    }

    pub fn key(&self) -> (&Subject, Outcome, bool) {
        (&self.subject, self.outcome, self.dry_run)
    }

    pub fn result(&self) -> Option<RecheckResult> {
        self.recheck.as_ref()?.result
    }

    /// Whether the webhook would have denied or changed it.
    pub fn is_flagged(&self) -> bool {
        matches!(self.result(), Some(RecheckResult::Denied | RecheckResult::Mutated))
    }

    /// Those that need a person sort first, then pods, so that leases do not hide them.
    pub fn urgency(&self) -> (bool, bool, Class) {
        (self.result() != Some(RecheckResult::Denied), !self.is_flagged(), self.class)
    }

    pub(super) fn as_dropped(&self) -> Dropped {
        Dropped { count: self.count, until: Some(self.last) }
    }

    /// Stores `recheck` and returns true, unless an earlier repeat of the request was denied. That
    /// denial matters more.
    pub(super) fn set_recheck(&mut self, recheck: Recheck) -> bool {
        self.recheck.take_if(|earlier| !earlier.is_denial());
        let is_taken = self.recheck.is_none();
        self.recheck.get_or_insert(recheck);
        is_taken
    }
}

impl Recheck {
    pub fn of(result: RecheckResult) -> Self {
        Self { result: Some(result), ..Self::default() }
    }

    /// `note` says who denies it. It must not quote the denial, which may quote the object.
    pub fn denied(note: String) -> Self {
        Self { detail: Some(note), ..Self::of(RecheckResult::Denied) }
    }

    pub fn unknown(why: impl Into<String>) -> Self {
        Self { detail: Some(why.into()), ..Self::of(RecheckResult::Unknown) }
    }

    pub fn is_denial(&self) -> bool {
        self.result == Some(RecheckResult::Denied)
    }
}
