//! The bounded record of requests that were admitted without the webhook's consent.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use super::subject::{MAX_NAME, denial_text};
use super::{Review, Subject};
use crate::admission::{Denial, Envelope, ObjectName, Operation, Verdict};
use crate::backend::{Call, Failure};
use crate::capacity::{Budget, Lane, Lease};
use crate::config::Rechecks;
use crate::sync::Lock;
use crate::telemetry::{Outcome, RecheckResult};
use crate::text::excerpt;

/// Three shelves, so that leases cannot push out a ConfigMap, nor ConfigMaps the one pod that matters.
pub struct Ledger(Mutex<[Shelf; 3]>);

pub enum Admission<'a> {
    Bypassed { rule: &'a str, failure: &'a Failure },
    Overridden { name: &'a str, denial: &'a Denial },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// Why the webhook failed, or the denial that was overridden.
    pub cause: String,
    /// None where there is nothing to recheck.
    pub recheck: Option<Recheck>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recheck {
    /// `null` while it is pending.
    pub result: Option<RecheckResult>,
    /// The denial's text, or why the result is unknown.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    /// The latest first.
    pub bypasses: Vec<Entry>,
    /// Requests that are no longer listed, for lack of room.
    pub dropped: u64,
}

/// Names one admission, so that a verdict on it is not taken for one on a later repeat.
#[derive(Clone)]
pub struct Ticket {
    shelf: usize,
    key: Key,
    count: u64,
    is_sensitive: bool,
}

/// A review that waits for its recheck.
pub(super) struct Kept {
    pub envelope: Envelope,
    pub call: Call,
    _lease: Lease,
}

type Key = (Subject, Outcome, bool);

struct Shelf {
    records: LruCache<Key, Record>,
    dropped: u64,
    /// None where rechecks are off.
    bodies: Option<Budget>,
    journal: Journal,
}

struct Record {
    entry: Entry,
    kept: Option<Arc<Kept>>,
    attempts: u32,
    due: Instant,
}

const ENTRIES_PER_SHELF: NonZeroUsize = NonZeroUsize::new(1000).unwrap();
/// Leaves time for a late verdict, and for the webhook to be marked down.
const FIRST_RECHECK: Duration = Duration::from_secs(2);
const MAX_ATTEMPTS: u32 = 20;

// The shelves.
const PODS: usize = 0;
const OTHER: usize = 1;
const ROUTINE: usize = 2;

impl Ledger {
    pub fn new(rechecks: Rechecks) -> Self {
        let shelf = |eighths: usize, log_burst| Shelf {
            records: LruCache::unbounded(),
            dropped: 0,
            bodies: rechecks.enabled.then(|| Budget::new(rechecks.max_bytes.0 / 8 * eighths)),
            journal: Journal::new(log_burst),
        };
        // In the order of `PODS`, `OTHER` and `ROUTINE`.
        Self(Mutex::new([shelf(4, 10), shelf(3, 10), shelf(1, 5)]))
    }

    pub fn record(&self, review: Review<'_>, admission: &Admission<'_>) -> Ticket {
        let (envelope, now) = (review.envelope, Timestamp::now());
        let (outcome, rule, cause) = match admission {
            Admission::Bypassed { rule, failure } => {
                (Outcome::Bypassed, rule, excerpt(&failure.to_string(), 1024))
            }
            Admission::Overridden { name, denial } => {
                (Outcome::Overridden, name, denial_text(denial, envelope.is_sensitive()))
            }
        };
        let subject = match envelope.name.as_str() {
            "" => review.subject(&ObjectName::read(envelope, &review.call.body).shown()),
            name => review.subject(name),
        };
        let (at, key) = (shelf_for(review, outcome), (subject.clone(), outcome, envelope.dry_run));

        let shelf = &mut self.0.locked()[at];
        let earlier = shelf.records.pop(&key).map(|record| record.entry);
        let is_recheckable = outcome == Outcome::Bypassed
            && !envelope.dry_run
            && matches!(envelope.operation, Operation::Create | Operation::Update);
        let kept =
            shelf.bodies.as_ref().filter(|_| is_recheckable).map(|budget| keep(review, budget));
        let recheck = kept.as_ref().map(|kept| match kept {
            Ok(_) => Recheck { result: None, detail: None },
            Err(why) => {
                Recheck { result: Some(RecheckResult::Unknown), detail: Some((*why).into()) }
            }
        });
        let entry = Entry {
            subject,
            outcome,
            dry_run: envelope.dry_run,
            first: earlier.as_ref().map_or(now, |earlier| earlier.first),
            last: now,
            count: earlier.as_ref().map_or(1, |earlier| earlier.count + 1),
            rule: excerpt(rule, MAX_NAME),
            cause,
            recheck: earlier
                .as_ref()
                .and_then(|earlier| earlier.recheck.clone())
                .filter(Recheck::is_denial)
                .or(recheck),
        };
        // The same object in a later outage deserves a line of its own.
        let is_repeat =
            earlier.is_some_and(|earlier| now.duration_since(earlier.last).as_secs() < 60);
        shelf.journal.write(&entry, is_repeat, Instant::now());

        let ticket = Ticket {
            shelf: at,
            key: key.clone(),
            count: entry.count,
            is_sensitive: envelope.is_sensitive(),
        };
        shelf.records.push(
            key,
            Record {
                entry,
                kept: kept.and_then(Result::ok),
                attempts: 0,
                due: Instant::now() + FIRST_RECHECK,
            },
        );
        if shelf.records.len() > ENTRIES_PER_SHELF.get() {
            shelf.dropped += shelf.records.pop_lru().map_or(0, |(_, record)| record.entry.count);
        }
        ticket
    }

    /// Notes what the webhook said in the end, and returns the result to count, if it is news.
    pub fn settle(&self, ticket: &Ticket, verdict: &Verdict) -> Option<RecheckResult> {
        let (result, detail) = match verdict {
            Verdict::Allowed { mutated: false } => (RecheckResult::Allowed, None),
            Verdict::Allowed { mutated: true } => (RecheckResult::Mutated, None),
            Verdict::Denied(denial) => {
                (RecheckResult::Denied, Some(denial_text(denial, ticket.is_sensitive)))
            }
            Verdict::Unread => {
                (RecheckResult::Unknown, Some("the guard cannot read the webhook's answer".into()))
            }
        };
        let mut shelves = self.0.locked();
        let record = shelves[ticket.shelf]
            .records
            .peek_mut(&ticket.key)
            .filter(|record| !record.entry.dry_run)?;
        let is_latest = record.entry.count == ticket.count;
        let is_settled = record.kept.is_none()
            && record.entry.recheck.as_ref().is_some_and(|r| r.result == Some(result));
        if is_settled || !is_latest && result != RecheckResult::Denied {
            return None;
        }
        if is_latest {
            record.kept = None;
        }
        // Of folded requests, one that would have been denied is the one to remember.
        if !record.entry.recheck.as_ref().is_some_and(Recheck::is_denial) {
            if result == RecheckResult::Denied {
                let subject = &record.entry.subject;
                tracing::warn!(route = subject.route, object = %subject, denial = detail, "the webhook would have denied a request that bypassed it");
            }
            record.entry.recheck = Some(Recheck { result: Some(result), detail });
        }
        Some(result)
    }

    /// The oldest review that is due, on a route that `is_ready`; pods before all else.
    pub(super) fn next_recheck(
        &self,
        now: Instant,
        is_ready: impl Fn(&str) -> bool,
    ) -> Option<(Ticket, Arc<Kept>)> {
        self.0.locked().iter().enumerate().find_map(|(at, shelf)| {
            shelf.records.iter().rev().find_map(|(key, record)| {
                let kept =
                    record.kept.as_ref().filter(|_| record.due <= now && is_ready(&key.0.route))?;
                Some((
                    Ticket {
                        shelf: at,
                        key: key.clone(),
                        count: record.entry.count,
                        is_sensitive: false,
                    },
                    kept.clone(),
                ))
            })
        })
    }

    /// Puts a recheck that got no verdict back for later. Says whether it was given up instead.
    pub(super) fn postpone(&self, ticket: &Ticket, failure: &Failure, now: Instant) -> bool {
        let mut shelves = self.0.locked();
        let Some(record) = shelves[ticket.shelf].records.peek_mut(&ticket.key) else {
            return false;
        };
        record.attempts += 1;
        record.due = now + Duration::from_secs(1 << record.attempts.min(4));
        let is_hopeless = record.attempts >= MAX_ATTEMPTS;
        if is_hopeless {
            record.kept = None;
            let unknown = Recheck {
                result: Some(RecheckResult::Unknown),
                detail: Some(excerpt(&failure.to_string(), 1024)),
            };
            record.entry.recheck =
                record.entry.recheck.take().filter(Recheck::is_denial).or(Some(unknown));
        }
        is_hopeless
    }

    pub fn summarise(&self) {
        self.0.locked().iter_mut().for_each(|shelf| shelf.journal.summarise());
    }

    pub fn list(&self) -> Listing {
        let mut listing = Listing::default();
        for shelf in self.0.locked().iter() {
            listing.bypasses.extend(shelf.records.iter().map(|(_, record)| record.entry.clone()));
            listing.dropped += shelf.dropped;
        }
        listing.bypasses.sort_by_key(|entry| std::cmp::Reverse(entry.last));
        listing
    }
}

impl Ticket {
    pub(super) fn route(&self) -> &str {
        &self.key.0.route
    }
}

impl Recheck {
    pub fn is_denial(&self) -> bool {
        self.result == Some(RecheckResult::Denied)
    }
}

fn shelf_for(review: Review<'_>, outcome: Outcome) -> usize {
    let resource = review.envelope.resource.as_str();
    let is_routine = review.lane != Lane::Core
        || resource.ends_with("/status")
        || resource != "secrets" && review.envelope.is_sensitive()
        || matches!(
            resource.split('.').next(),
            Some("leases" | "events" | "endpoints" | "endpointslices")
        );
    match outcome {
        Outcome::Overridden => OTHER,
        _ if is_routine => ROUTINE,
        _ if resource == "pods" && !review.envelope.dry_run => PODS,
        _ => OTHER,
    }
}

fn keep(review: Review<'_>, budget: &Budget) -> Result<Arc<Kept>, &'static str> {
    if review.envelope.is_sensitive() {
        return Err("the bodies of Secrets, tokens and reviews are never kept");
    }
    let call = review.call;
    let headers: usize =
        call.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    let lease = budget
        .lease(call.body.len() + call.path.len() + headers)
        .ok_or("its body was not kept: rechecks.maxBytes is used up")?;
    Ok(Arc::new(Kept {
        envelope: review.envelope.clone(),
        call: call.detached(Bytes::copy_from_slice(&call.body)),
        _lease: lease,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bypass(ledger: &Ledger, resource: &str, name: &str, body_bytes: usize) -> Ticket {
        let envelope = Envelope {
            name: name.into(),
            ..Envelope::sample("u", Operation::Create, resource, "kube-system")
        };
        let call = Call { body: vec![b' '; body_bytes].into(), ..Call::default() };
        let review = Review { route: "r", envelope: &envelope, call: &call, lane: Lane::Core };
        ledger.record(review, &Admission::Bypassed { rule: "core", failure: &Failure::TooLarge })
    }

    fn recheck_of(ledger: &Ledger, name: &str) -> Option<Recheck> {
        ledger.list().bypasses.into_iter().find(|entry| entry.subject.name == name).unwrap().recheck
    }

    fn next(ledger: &Ledger) -> Option<Ticket> {
        ledger
            .next_recheck(Instant::now() + Duration::from_secs(3600), |_| true)
            .map(|(ticket, _)| ticket)
    }

    #[test]
    fn a_long_outage_is_bounded_and_keeps_the_pod() {
        let ledger = Ledger::new(Rechecks::default());
        bypass(&ledger, "pods", "the-pod", 10);
        for at in 0..20_000 {
            bypass(&ledger, "leases.coordination.k8s.io", &format!("node-{}", at % 5000), 4000);
            bypass(&ledger, "configmaps", &format!("map-{at}"), 40_000);
        }
        let listing = ledger.list();
        assert_eq!(listing.bypasses.len(), 2001);
        assert_eq!(
            listing.bypasses.iter().map(|entry| entry.count).sum::<u64>() + listing.dropped,
            40_001
        );
        assert_eq!(next(&ledger).unwrap().key.0.name, "the-pod");
        let shelves = ledger.0.locked();
        let kept = shelves
            .iter()
            .flat_map(|shelf| shelf.records.iter())
            .filter_map(|(_, record)| record.kept.as_ref());
        assert!(
            kept.map(|kept| kept.call.body.len()).sum::<usize>() <= Rechecks::default().max_bytes.0
        );
    }

    #[test]
    fn repeats_fold_and_a_denial_among_them_is_remembered() {
        let ledger = Ledger::new(Rechecks::default());
        let (first, second) = (bypass(&ledger, "pods", "p", 10), bypass(&ledger, "pods", "p", 10));
        assert_eq!(ledger.settle(&first, &Verdict::Allowed { mutated: false }), None);
        let denial = Verdict::Denied(Denial { message: "no\x1b".into(), ..Denial::default() });
        assert_eq!(ledger.settle(&first, &denial), Some(RecheckResult::Denied));
        assert_eq!(
            ledger.settle(&second, &Verdict::Allowed { mutated: false }),
            Some(RecheckResult::Allowed)
        );
        assert_eq!(ledger.list().bypasses[0].count, 2);
        assert_eq!(recheck_of(&ledger, "p").unwrap().detail.as_deref(), Some(r"no\u{1b}"));
        assert!(next(&ledger).is_none());
    }

    #[test]
    fn credentials_are_never_kept_and_nothing_is_with_rechecks_off() {
        let ledger = Ledger::new(Rechecks::default());
        for resource in [
            "secrets",
            "tokenreviews.authentication.k8s.io",
            "subjectaccessreviews.authorization.k8s.io",
        ] {
            bypass(&ledger, resource, resource, 10);
            assert_eq!(recheck_of(&ledger, resource).unwrap().result, Some(RecheckResult::Unknown));
        }
        assert!(next(&ledger).is_none());

        let ledger = Ledger::new(Rechecks { enabled: false, ..Rechecks::default() });
        bypass(&ledger, "pods", "p", 10);
        assert!(next(&ledger).is_none() && recheck_of(&ledger, "p").is_none());
    }

    #[test]
    fn a_recheck_that_never_gets_a_verdict_is_given_up() {
        let ledger = Ledger::new(Rechecks::default());
        let ticket = bypass(&ledger, "pods", "p", 10);
        let given_up: Vec<_> = (0..MAX_ATTEMPTS)
            .map(|_| ledger.postpone(&ticket, &Failure::TooLarge, Instant::now()))
            .collect();
        assert_eq!(given_up.iter().position(|given_up| *given_up), Some(given_up.len() - 1));
        assert_eq!(recheck_of(&ledger, "p").unwrap().result, Some(RecheckResult::Unknown));
        assert!(next(&ledger).is_none());
    }
}
