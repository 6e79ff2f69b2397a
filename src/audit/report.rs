//! The replicas' runs as one account: the outages, what got in, and where the record is blind. No I/O.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::outages::{Outage, RELAPSE_SECONDS};
use super::record::RescueInvocation;
use super::record::{LIVENESS_INTERVAL, Record, Run, earlier, later};
use super::{Dropped, Entry, Listing, Recheck, live_recheck};
use crate::policy::Rule;
use crate::route_name::RouteName;
use crate::telemetry::{Outcome, RecheckResult};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub since: Timestamp,
    pub until: Timestamp,
    pub outages: Vec<OutageReport>,
    #[serde(flatten)]
    pub listing: Listing,
    pub dropped_outages: u64,
    pub gaps: Vec<Gap>,
    /// The replicas that still write to the record.
    pub running: Vec<String>,
    /// Overrides, and bypasses of a failure too short to count as an outage.
    #[serde(skip)]
    pub stray: Vec<Entry>,
}

#[derive(Debug, Serialize)]
pub struct OutageReport {
    #[serde(flatten)]
    pub outage: Outage,
    /// How many requests got in.
    pub admitted: u64,
    /// Requests that were repeated before and after it, and so may have been in it too.
    #[serde(skip)]
    pub spanning: usize,
    #[serde(skip)]
    pub bypasses: Vec<Entry>,
}

/// A span in which requests may have skipped a webhook and left no trace.
#[derive(Debug, Serialize)]
pub struct Gap {
    pub kind: GapKind,
    pub from: Timestamp,
    /// `null` while it lasts.
    pub to: Option<Timestamp>,
    pub why: String,
    /// `null` where it concerns all that the guard protects.
    pub webhook: Option<String>,
    /// The critical objects that were made in it, and still exist.
    pub objects: Vec<GapObject>,
    /// What could not be listed, and why.
    pub unlisted: Vec<String>,
    /// Some of that is for an error, and not because the kind is never listed.
    #[serde(skip)]
    pub has_failed_list: bool,
    /// Critical at the time, beyond today's rules.
    #[serde(skip)]
    pub namespaces: BTreeSet<String>,
    #[serde(skip)]
    pub allowed: Vec<Rule>,
    /// For a rescue: who ran it, and with which flags.
    pub asked: Vec<RescueInvocation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GapKind {
    BeforeRecord,
    Rescue,
    GuardDown,
    GuardUnreached,
    FailedOpen,
    PolicyCopy,
    ReplicaLost,
    Unsaved,
    RecordLost,
}

#[derive(Clone, Debug, Serialize)]
pub struct GapObject {
    pub resource: String,
    pub namespace: String,
    pub name: String,
    pub created: Timestamp,
    /// `null` unless `--recheck` got an answer.
    pub recheck: Option<Recheck>,
    /// The entries that it may have skipped.
    #[serde(skip)]
    pub routes: Vec<RouteName>,
}

/// The longest that a bypass stays in memory alone, while the apiserver takes writes.
pub const UNSAVED: Duration = Duration::from_secs(5);
/// A request can be bypassed before its webhook is marked down, or wait on past the recovery.
const SLACK: Duration = Duration::from_secs(60);
const LOST_RECHECK: &str = "its replica stopped before the webhook was back";

impl Report {
    pub fn of(record: &Record, since: Timestamp, now: Timestamp) -> Self {
        let entries = entries(record, since, now);
        let outages = merged(record, now, |run| &run.outages.list);
        let mut outages = Vec::from_iter(
            outages.into_iter().filter(|outage| outage.to.is_none_or(|to| to >= since)).map(
                |outage| OutageReport { outage, admitted: 0, spanning: 0, bypasses: Vec::new() },
            ),
        );
        let mut stray = Vec::new();
        for entry in &entries {
            let places = BTreeSet::from_iter(
                [entry.first, entry.last]
                    .into_iter()
                    .filter_map(|time| nearest(&outages, entry, time)),
            );
            places.iter().for_each(|at| outages[*at].bypasses.push(entry.clone()));
            stray.extend(places.is_empty().then(|| entry.clone()));
        }
        for OutageReport { outage, admitted, spanning, bypasses } in &mut outages {
            let spans = |entry: &&Entry| {
                entry.subject.webhook() == outage.webhook
                    && entry.first < outage.from
                    && outage.to.is_some_and(|to| to < entry.last)
            };
            *spanning =
                entries.iter().filter(spans).filter(|entry| !bypasses.contains(entry)).count();
            *bypasses = folded(std::mem::take(bypasses));
            *admitted = bypasses.iter().fold(0, |sum, entry| sum.saturating_add(entry.count));
        }
        let runs = || record.runs.iter().filter(|run| run.seen >= since || run.is_alive(now));
        let mut gaps = gaps(record, since, now);
        gaps.retain(|gap| gap.to.is_none_or(|to| to >= since));
        gaps.sort_by_key(|gap| gap.from);
        Self {
            since,
            until: now,
            outages,
            listing: listing(record, since, now),
            dropped_outages: runs()
                .flat_map(|run| run.spans().map(|spans| spans.dropped))
                .fold(record.dropped_spans.since(since).count, u64::saturating_add),
            gaps,
            running: runs().filter(|run| run.is_alive(now)).map(|run| run.pod.clone()).collect(),
            stray: folded(stray),
        }
    }
}

/// What the rechecks said of the listed bypasses, and of the objects made in gaps.
#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub made_in_gaps: usize,
    pub denied: usize,
    pub mutated: usize,
    pub allowed: usize,
    /// No recheck was made, or it gave no verdict.
    pub not_known: usize,
}

impl Report {
    pub fn totals(&self) -> Totals {
        let made = self.gaps.iter().flat_map(|gap| &gap.objects);
        let made = made.unique_by(|made| (&made.resource, &made.namespace, &made.name));
        let made = Vec::from_iter(made.map(|made| made.recheck.as_ref()?.result));
        // A dry run changed nothing, and an override was for a denial that is known.
        let unasked = |entry: &&Entry| !entry.dry_run && entry.outcome == Outcome::Bypassed;
        let bypasses = self.listing.bypasses.iter().filter(unasked).map(Entry::result);
        let mut totals = Totals { made_in_gaps: made.len(), ..Totals::default() };
        for result in bypasses.chain(made) {
            *match result {
                Some(RecheckResult::Denied) => &mut totals.denied,
                Some(RecheckResult::Mutated) => &mut totals.mutated,
                Some(RecheckResult::Allowed) => &mut totals.allowed,
                Some(RecheckResult::Unknown) | None => &mut totals.not_known,
            } += 1;
        }
        totals
    }
}

/// Lists all replicas' bypasses in the form of one replica's `/bypasses`.
pub fn listing(record: &Record, since: Timestamp, now: Timestamp) -> Listing {
    let mut dropped = Dropped::default();
    let all = record.runs.iter().map(|run| run.dropped).chain([record.dropped]);
    all.for_each(|of_run| dropped.add(of_run.since(since)));
    let mut bypasses = folded(entries(record, since, now));
    bypasses.sort_by_key(|entry| Reverse(entry.last));
    Listing { bypasses, dropped }
}

fn entries(record: &Record, since: Timestamp, now: Timestamp) -> Vec<Entry> {
    let mut entries = Vec::new();
    for run in &record.runs {
        for mut entry in run.bypasses.iter().filter(|entry| entry.last >= since).cloned() {
            let hint =
                if live_recheck::applies_to(&entry) { "; try `report --recheck`" } else { "" };
            if let Some(pending) = entry
                .recheck
                .as_mut()
                .filter(|recheck| recheck.result.is_none() && !run.is_alive(now))
            {
                *pending = Recheck::unknown(format!("{LOST_RECHECK}{hint}"));
            }
            entries.push(entry);
        }
    }
    entries
}

/// One entry for each request, the most urgent first.
fn folded(entries: Vec<Entry>) -> Vec<Entry> {
    // If there are several verdicts, keep the one that most needs a person's attention.
    let weight = |entry: &Entry| match entry.result() {
        Some(RecheckResult::Denied) => 4,
        Some(RecheckResult::Mutated) => 3,
        Some(RecheckResult::Unknown) => 2,
        None => 1,
        Some(RecheckResult::Allowed) => 0,
    };
    let mut places = HashMap::new();
    let mut all = Vec::<Entry>::new();
    for entry in &entries {
        let at = *places.entry(entry.key()).or_insert(all.len());
        let Some(one) = all.get_mut(at) else {
            all.push(entry.clone());
            continue;
        };
        one.first = one.first.min(entry.first);
        one.last = one.last.max(entry.last);
        one.count = one.count.saturating_add(entry.count);
        if weight(entry) > weight(one) {
            one.recheck = entry.recheck.clone();
        }
    }
    all.sort_by_key(|entry| (entry.urgency(), entry.first));
    all
}

/// The outage of its webhook that is closest to `time`.
fn nearest(outages: &[OutageReport], entry: &Entry, time: Timestamp) -> Option<usize> {
    let distance = |outage: &Outage| {
        time.duration_since(time.max(outage.from).min(outage.to.unwrap_or(Timestamp::MAX)))
            .unsigned_abs()
    };
    let own = outages
        .iter()
        .enumerate()
        .filter(|(_, report)| report.outage.webhook == entry.subject.webhook());
    let (distance, at) = own.map(|(at, report)| (distance(&report.outage), at)).min()?;
    (distance <= SLACK && entry.outcome == Outcome::Bypassed).then_some(at)
}

/// Merges the replicas' outages where they overlap, oldest first. An open outage ends when its
/// replica does.
fn merged(record: &Record, now: Timestamp, list: fn(&Run) -> &Vec<Outage>) -> Vec<Outage> {
    let mut views = Vec::new();
    for run in &record.runs {
        let end = (!run.is_alive(now)).then_some(run.seen);
        views.extend(
            list(run).iter().map(|outage| Outage { to: outage.to.or(end), ..outage.clone() }),
        );
    }
    views.sort_by_key(|outage| outage.from);
    let mut all = Vec::<Outage>::new();
    for view in views {
        let touches = |outage: &&mut Outage| {
            outage.to.is_none_or(|to| view.from.duration_since(to).as_secs() < RELAPSE_SECONDS)
        };
        match all
            .iter_mut()
            .rfind(|outage| outage.has_cause(&view.webhook, &view.reason))
            .filter(touches)
        {
            Some(one) => {
                one.reason = one.reason.take().or(view.reason);
                one.to = one.to.zip(view.to).map(|(one, other)| one.max(other));
                one.engaged_at = one.engaged_at.into_iter().chain(view.engaged_at).min();
            }
            None => all.push(view),
        }
    }
    all
}

fn gaps(record: &Record, since: Timestamp, now: Timestamp) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let begins = record.runs.first().map(|run| run.started.max(record.since));
    if begins.is_none_or(|begins| begins > since) {
        let why = "no guard kept a record yet, or that part of it has expired or was deleted";
        gaps.push(Gap::new(GapKind::BeforeRecord, (since, begins), why.into()));
    }
    gaps.extend(record.lost.map(|to| {
        let why = "the record was deleted or damaged, so what stopped replicas had written is gone; a damaged one's text is under its ConfigMap's key `damaged`";
        Gap::new(GapKind::RecordLost, (begins.unwrap_or(to).min(to), Some(to)), why.into())
    }));
    gaps.extend(without_guard(record, now).into_iter().map(|span| {
        let why = "no replica of the guard was running, so nothing was recorded of any critical request that got past a failing webhook";
        Gap::new(GapKind::GuardDown, span, why.into())
    }));
    gaps.extend(record.runs.iter().filter_map(|run| incomplete(run, now)));
    gaps.extend(merged(record, now, |run| &run.unreached.list).into_iter().map(|outage| {
        let why = "the apiserver could not reach the guard, so nothing was recorded of any critical request that got past a failing webhook";
        Gap::new(GapKind::GuardUnreached, (outage.from, outage.to), why.into())
    }));
    gaps.extend(merged(record, now, |run| &run.failed_open.list).into_iter().map(|outage| {
        let why = format!("the apiserver admitted critical requests past {} by itself (it failed open), so the guard did not see them", outage.webhook);
        Gap { webhook: Some(outage.webhook), ..Gap::new(GapKind::FailedOpen, (outage.from, outage.to), why) }
    }));
    gaps.extend(merged(record, now, |run| &run.copied.list).into_iter().map(|outage| {
        let why = format!(
            "{} had a copy of the guard's match condition, so it did not judge critical pods",
            outage.webhook
        );
        Gap::new(GapKind::PolicyCopy, (outage.from, outage.to), why)
    }));
    gaps.extend(record.rescues.iter().map(|rescue| Gap {
        webhook: Some(rescue.webhook.clone()),
        namespaces: rescue.namespaces.clone(),
        allowed: rescue.allowed.clone(),
        asked: rescue.asked.clone(),
        ..Gap::new(
            GapKind::Rescue,
            (rescue.from, rescue.to),
            format!(
                "`rescue` let critical requests past {}, with no guard in between",
                rescue.webhook
            ),
        )
    }));
    gaps
}

/// Finds the spans in which no replica ran. `release --all` ends one, since no twin can then skip a
/// webhook.
fn without_guard(record: &Record, now: Timestamp) -> Vec<(Timestamp, Option<Timestamp>)> {
    let mut spans = Vec::new();
    let mut covered = record.runs.first().map(|run| run.started);
    for (at, run) in record.runs.iter().enumerate() {
        covered = if run.is_alive(now) { None } else { covered.map(|until| until.max(run.seen)) };
        let next = record.runs.get(at + 1).map(|next| next.started);
        let to = next
            .into_iter()
            .chain(record.released.filter(|released| *released >= run.started))
            .min();
        spans.extend(covered.filter(|from| to.is_none_or(|to| *from < to)).map(|from| (from, to)));
    }
    spans
}

fn incomplete(run: &Run, now: Timestamp) -> Option<Gap> {
    let pod = &run.pod;
    let to = (!run.is_alive(now)).then(|| later(run.seen, LIVENESS_INTERVAL));
    if let Some(from) = run.unsaved {
        let why = format!(
            "the replica {pod} could not write the record, so only its log and its memory have its bypasses"
        );
        return Some(Gap::new(GapKind::Unsaved, (from, to), why));
    }
    let why = format!(
        "the replica {pod} was killed, so its last seconds may be missing; or it was cut off from the apiserver, and more may be"
    );
    (!run.ended && to.is_some())
        .then(|| Gap::new(GapKind::ReplicaLost, (earlier(run.seen, UNSAVED), to), why))
}

impl Gap {
    pub fn new(kind: GapKind, (from, to): (Timestamp, Option<Timestamp>), why: String) -> Self {
        Self {
            kind,
            from,
            has_failed_list: false,
            to,
            why,
            webhook: None,
            objects: Vec::new(),
            unlisted: Vec::new(),
            namespaces: BTreeSet::new(),
            allowed: Vec::new(),
            asked: Vec::new(),
        }
    }

    /// A creation time has whole seconds.
    pub fn holds(&self, created: Timestamp) -> bool {
        created.as_second() >= self.from.as_second() && self.to.is_none_or(|to| created <= to)
    }
}
