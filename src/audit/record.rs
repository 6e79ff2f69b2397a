//! The stored record: what each replica saw, in one bounded document. No I/O.
//!
//! A replica replaces only its own run, and does so from memory. A write that is lost, repeated or
//! undone therefore loses nothing, and counts nothing twice.

#[cfg(test)]
pub(super) mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::outages::Outages;
use super::{Class, Dropped, Entry, live_recheck};
use crate::model::annotations::{Unreadable, parse_versioned};
use crate::policy::Rule;
use crate::text::excerpt;

pub const FORMAT: u32 = 1;
/// A ConfigMap holds 1 MiB. The rest is for a damaged record's text.
pub const MAX_BYTES: usize = 768 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub format: u32,
    /// Nothing is known of the time before.
    pub since: Timestamp,
    /// The oldest first.
    pub runs: Vec<Run>,
    pub rescues: Vec<Rescue>,
    /// When it was last found deleted or damaged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost: Option<Timestamp>,
    /// When `release --all` last removed every twin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released: Option<Timestamp>,
    /// The bypasses of runs that are no longer listed.
    #[serde(flatten)]
    pub dropped: Dropped,
    /// Those runs' outages, and rescues that are no longer listed.
    #[serde(default)]
    pub dropped_spans: Dropped,
}

/// One process of one replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub id: String,
    pub pod: String,
    pub started: Timestamp,
    /// When it was last known to be alive.
    pub seen: Timestamp,
    /// It stopped in good order, or `release --all` left it nothing to serve. It wrote all that it had.
    pub ended: bool,
    /// When its writes to the record began to fail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsaved: Option<Timestamp>,
    /// Grows with each change to the fields below.
    pub revision: u64,
    pub outages: Outages,
    /// While the apiserver could not reach the guard, and so twins failed open.
    pub unreached: Outages,
    /// While a twin failed open, so that the apiserver admitted requests that the guard did not see.
    #[serde(default, skip_serializing_if = "Outages::is_empty")]
    pub failed_open: Outages,
    /// While an admission policy had a copy of a condition that covered pods. Each is named for the policy.
    #[serde(default, skip_serializing_if = "Outages::is_empty")]
    pub copied: Outages,
    pub bypasses: Vec<Entry>,
    #[serde(flatten)]
    pub dropped: Dropped,
}

/// While critical requests could skip a webhook, with no guard in between.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rescue {
    pub webhook: String,
    pub from: Timestamp,
    pub to: Option<Timestamp>,
    /// Those that it made critical, beyond the usual rules.
    pub namespaces: BTreeSet<String>,
    /// The rules of `--allow` and `--everyone`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub asked: Vec<RescueInvocation>,
}

/// Who ran `rescue`, and with which flags that let more through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RescueInvocation {
    pub by: String,
    pub flags: String,
}

/// A replica's sign of life, which is stored apart from the record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Liveness {
    pub pod: String,
    pub seen: Timestamp,
    /// As in [`Run`].
    #[serde(default)]
    pub unsaved: Option<Timestamp>,
}

impl Rescue {
    fn new(webhook: String, from: Timestamp) -> Self {
        Self {
            webhook,
            from,
            to: None,
            namespaces: BTreeSet::new(),
            allowed: Vec::new(),
            asked: Vec::new(),
        }
    }
}

/// How often a replica shows that it is alive.
pub const LIVENESS_INTERVAL: Duration = Duration::from_secs(15);
/// Two liveness updates have been missed.
pub const SILENCE: Duration = Duration::from_secs(35);

/// Without the status ConfigMap, the record still shows roughly how long a replica lived.
const REFRESH: Duration = Duration::from_hours(6);
const MAX_RUNS: usize = 200;
const MAX_RESCUES: usize = 100;
const MAX_CAUSE: usize = 160;
/// Measuring the record is slow, so this many outages go between two measures.
const BATCH: usize = 20;
const WIDEST_DROPPED: Dropped = Dropped { count: u64::MAX, until: Some(Timestamp::MAX) };

impl Record {
    pub fn new(since: Timestamp) -> Self {
        Self {
            format: FORMAT,
            since,
            runs: Vec::new(),
            rescues: Vec::new(),
            lost: None,
            released: None,
            dropped: Dropped::default(),
            dropped_spans: Dropped::default(),
        }
    }

    pub fn parse(text: &str) -> Result<Self, Unreadable> {
        parse_versioned(text, FORMAT)
    }

    /// Brings in a replica's own run and the liveness of silent ones, and says whether a write is due.
    pub fn refresh(
        &mut self,
        own: Run,
        silent: &BTreeMap<String, Liveness>,
        cutoff: Timestamp,
    ) -> bool {
        let before = (self.runs.clone(), self.rescues.len());
        self.note_seen(silent);
        self.expire(cutoff);
        // Compare revisions, not contents. If the record is full, replicas would otherwise keep
        // overwriting each other's last entries.
        let is_current = |run: &Run| {
            (&run.id, run.revision, run.ended) == (&own.id, own.revision, own.ended)
                && run.seen
                    > earlier(
                        own.seen,
                        REFRESH.min(own.seen.duration_since(cutoff).unsigned_abs() / 2),
                    )
        };
        let is_due = !self.runs.iter().any(is_current)
            || (&self.runs, self.rescues.len()) != (&before.0, before.1);
        if is_due {
            self.put(own);
            self.expire(cutoff);
        }
        is_due
    }

    /// Replaces the run with the same id, and keeps what only the stored copy knows.
    fn put(&mut self, mut run: Run) {
        run.bypasses.iter_mut().for_each(|entry| entry.cause = excerpt(&entry.cause, MAX_CAUSE));
        if let Some(at) = self.runs.iter().position(|stored| stored.id == run.id) {
            let stored = self.runs.remove(at);
            // A released replica protects again once it gets a new config.
            if stored.ended && !run.ended {
                self.released = None;
            }
            run.carry_over(stored.bypasses);
        }
        self.since = self.since.min(run.started);
        self.runs.push(run);
        self.runs.sort_by_key(|run| run.started);
    }

    /// Takes in each replica's liveness, by run.
    pub fn note_seen(&mut self, liveness: &BTreeMap<String, Liveness>) {
        for (id, Liveness { pod, seen, unsaved }) in liveness.clone() {
            match (self.runs.iter_mut().find(|run| run.id == id), unsaved) {
                (Some(run), _) if !run.ended && run.seen < seen => {
                    run.seen = seen;
                    run.unsaved = unsaved;
                }
                (None, Some(started)) => {
                    self.put(Run { id, pod, started, seen, unsaved, ..Run::default() })
                }
                _ => {}
            }
        }
    }

    /// Notes a `release --all`, and copies in each replica's liveness before the command deletes it.
    ///
    /// A repeat of a finished release keeps the first one's time. It is known by the missing canary,
    /// which a release deletes last.
    pub fn note_release(
        &mut self,
        liveness: &BTreeMap<String, Liveness>,
        found_canary: bool,
        now: Timestamp,
    ) {
        self.note_seen(liveness);
        let is_after_all_runs = |released| self.runs.iter().all(|run| run.started <= released);
        if found_canary || !self.released.is_some_and(is_after_all_runs) {
            self.released = Some(now);
        }
    }

    /// Takes the rescues in force, with their namespaces. New ones began at `from`.
    pub fn note_rescues(
        &mut self,
        mut rescued: BTreeMap<String, BTreeSet<String>>,
        from: Timestamp,
        now: Timestamp,
    ) {
        for rescue in self.rescues.iter_mut().filter(|rescue| rescue.to.is_none()) {
            match rescued.remove(&rescue.webhook) {
                Some(namespaces) => rescue.namespaces.extend(namespaces),
                None => rescue.to = Some(now),
            }
        }
        let new = |(webhook, namespaces)| Rescue { namespaces, ..Rescue::new(webhook, from) };
        self.rescues.extend(rescued.into_iter().map(new));
        self.drop_old_rescues();
    }

    /// Notes who asked for a rescue. If a guard took over at once, no rescue is open, so this adds
    /// one that has ended.
    pub fn note_request(
        &mut self,
        webhook: &str,
        (asked, allowed): (&RescueInvocation, &[Rule]),
        (from, now): (Timestamp, Timestamp),
    ) {
        let is_same_rescue =
            |rescue: &Rescue| rescue.webhook == webhook && rescue.to.is_none_or(|to| to >= from);
        if !self.rescues.iter().any(is_same_rescue) {
            self.rescues.push(Rescue { to: Some(now), ..Rescue::new(webhook.into(), from) });
        }
        if let Some(rescue) = self.rescues.iter_mut().rfind(|rescue| is_same_rescue(rescue)) {
            let new = Vec::from_iter(allowed.iter().filter(|rule| !rescue.allowed.contains(rule)));
            rescue.allowed.extend(new.into_iter().cloned());
            if !rescue.asked.contains(asked) {
                rescue.asked.push(asked.clone());
            }
        }
        self.drop_old_rescues();
    }

    fn drop_old_rescues(&mut self) {
        while self.rescues.len() > MAX_RESCUES
            && let Some(at) = self.rescues.iter().position(|rescue| rescue.to.is_some())
        {
            self.dropped_spans.add(Dropped { count: 1, until: self.rescues.remove(at).to });
        }
    }

    /// Forgets what ended before `cutoff`. That does not count as dropped.
    pub fn expire(&mut self, cutoff: Timestamp) {
        let is_kept = |end: Option<Timestamp>| end.is_none_or(|end| end >= cutoff);
        self.runs.retain(|run| run.seen >= cutoff);
        for run in &mut self.runs {
            run.bypasses.retain(|entry| entry.last >= cutoff);
            run.spans_mut()
                .into_iter()
                .for_each(|spans| spans.list.retain(|outage| is_kept(outage.to)));
            run.dropped = run.dropped.since(cutoff);
        }
        self.rescues.retain(|rescue| is_kept(rescue.to));
        self.lost = self.lost.filter(|lost| *lost >= cutoff);
        self.dropped = self.dropped.since(cutoff);
        self.dropped_spans = self.dropped_spans.since(cutoff);
        self.since = self.since.max(cutoff);
    }

    /// Drops and counts what does not fit in `bytes`.
    pub fn trim(&mut self, bytes: usize) {
        while self.runs.len() > MAX_RUNS {
            self.drop_oldest_run();
        }
        let take = |(at, run): (usize, &mut Run)| {
            std::mem::take(&mut run.bypasses).into_iter().map(move |entry| (at, entry))
        };
        let entries = self.runs.iter_mut().enumerate().flat_map(take).collect();
        self.trim_outages(bytes / 4);
        let room = bytes.saturating_sub(size(self) + self.runs.len() * size(&WIDEST_DROPPED));
        self.fill(entries, room);
    }

    fn trim_outages(&mut self, bytes: usize) {
        while size(self) > bytes {
            let length =
                |run: &Run| run.spans().iter().map(|spans| spans.list.len()).sum::<usize>();
            let Some(run) = self.runs.iter_mut().max_by_key(|run| length(run)) else { return };
            let before = length(run);
            for _ in 0..BATCH {
                for spans in run.spans_mut() {
                    spans.drop_oldest();
                }
            }
            if length(run) == before {
                return;
            }
        }
    }

    /// Gives each entry back to the run at its index, while there is room.
    fn fill(&mut self, mut entries: Vec<(usize, Entry)>, mut room: usize) {
        // Classes take turns, so that each has its share and none is wasted.
        entries.sort_by_key(|(_, entry)| Reverse(entry.last));
        let mut turns = [0_usize; 3];
        let mut turn_of = |entry: &Entry| {
            turns[entry.class as usize] += 12 / entry.class.eighths();
            turns[entry.class as usize]
        };
        let mut entries =
            Vec::from_iter(entries.into_iter().map(|(at, entry)| (turn_of(&entry), at, entry)));
        // Tenants can cause routine entries, so a verdict does not move those ahead.
        entries.sort_by_key(|(turn, _, entry)| {
            (!entry.is_flagged() || entry.class == Class::Routine, *turn)
        });
        for (_, at, entry) in entries {
            match room.checked_sub(size(&entry) + 1) {
                Some(left) => {
                    room = left;
                    self.runs[at].bypasses.push(entry);
                }
                None => self.runs[at].dropped.add(entry.as_dropped()),
            }
        }
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.runs.iter_mut().flat_map(|run| &mut run.bypasses)
    }

    /// Counts the last day's rechecks that were still pending when their replica stopped, and that
    /// `report --recheck` could settle.
    pub fn lost_rechecks(&self, now: Timestamp) -> usize {
        let gone = self.runs.iter().filter(|run| !run.is_alive(now)).flat_map(|run| &run.bypasses);
        let recent = gone.filter(|entry| entry.last >= earlier(now, Duration::from_hours(24)));
        recent
            .filter(|entry| {
                entry.recheck.is_some()
                    && entry.result().is_none()
                    && live_recheck::applies_to(entry)
            })
            .count()
    }

    /// Drops empty runs first, since a crash loop makes many. Age counts from a run's last sign of
    /// life, so a replica that outlives the loop is kept.
    fn drop_oldest_run(&mut self) {
        let older = &self.runs[..self.runs.len() - MAX_RUNS / 2];
        let at = older.iter().position_min_by_key(|run| (!run.bypasses.is_empty(), run.seen));
        let mut run = self.runs.remove(at.unwrap_or(0));
        for entry in &run.bypasses {
            run.dropped.add(entry.as_dropped());
        }
        self.dropped.add(run.dropped);
        let count = run.spans().map(Outages::ever).into_iter().fold(0, u64::saturating_add);
        if count > 0 {
            self.dropped_spans.add(Dropped { count, until: Some(run.seen) });
        }
    }
}

impl Run {
    pub fn spans(&self) -> [&Outages; 4] {
        [&self.outages, &self.unreached, &self.failed_open, &self.copied]
    }

    fn spans_mut(&mut self) -> [&mut Outages; 4] {
        [&mut self.outages, &mut self.unreached, &mut self.failed_open, &mut self.copied]
    }

    pub fn is_alive(&self, now: Timestamp) -> bool {
        !self.ended && !is_silent(self.seen, now)
    }

    /// Keeps the verdicts of `report --recheck`, and flagged entries that the ledger has since evicted.
    fn carry_over(&mut self, stored: Vec<Entry>) {
        let places: HashMap<_, _> =
            self.bypasses.iter().enumerate().map(|(at, entry)| (entry.key(), at)).collect();
        let stored = Vec::from_iter(stored.into_iter().map(|entry| {
            (
                places
                    .get(&entry.key())
                    .copied()
                    .filter(|at| self.bypasses[*at].first == entry.first),
                entry,
            )
        }));
        for (place, entry) in stored {
            match place.map(|at| &mut self.bypasses[at]) {
                Some(own) => {
                    entry.recheck.into_iter().for_each(|recheck| own.take_live_recheck(recheck))
                }
                None if entry.is_flagged() => {
                    self.dropped.count = self.dropped.count.saturating_sub(entry.count);
                    self.bypasses.push(entry);
                }
                None => {}
            }
        }
    }
}

pub fn is_silent(seen: Timestamp, now: Timestamp) -> bool {
    seen < earlier(now, SILENCE)
}

pub fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    time.saturating_sub(by).unwrap_or(time)
}

pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.saturating_add(by).unwrap_or(time)
}

fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |bytes| bytes.len())
}
