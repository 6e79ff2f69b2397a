//! Takes bypass events, and hands each to the recheck queue, the ledger and the log.
//!
//! That happens before the request is answered, so no trace can be lost in a channel.

mod worker;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;

use super::AuditedRequest;
use super::flags::{Flag, Flags};
use super::ledger::{Class, Entry, Key, Ledger, Listing, Recheck};
use super::log::BypassLog;
use super::recheck::RecheckQueue;
use super::store::OwnWrites;
use super::subject::{MAX_NAME, denial_note};
use crate::admission::{Denial, Envelope, ObjectName, Verdict};
use crate::backend::{Backend, Failure};
use crate::clock;
use crate::config::Rechecks;
use crate::telemetry::{Outcome, RecheckResult};
use crate::text::excerpt;

/// A request was admitted without the webhook's consent.
pub struct BypassEvent<'a> {
    pub request: AuditedRequest<'a>,
    pub reason: BypassReason<'a>,
}

pub enum BypassReason<'a> {
    Failure { rule: &'a str, failure: &'a Failure },
    Override { name: &'a str, denial: &'a Denial },
}

pub struct Bypasses {
    /// By [`Class`].
    partitions: Mutex<[Partition; 3]>,
    changes: AtomicU64,
    pub flags: Flags,
    /// The configurations whose condition an admission policy copies.
    pub copied: Mutex<BTreeSet<String>>,
    /// Set where there is a stored record.
    pub own_writes: ArcSwapOption<OwnWrites>,
}

/// Names one bypass, so that a verdict on it is not taken for one on a later repeat.
pub struct BypassId {
    partition: usize,
    key: Key,
    count: u64,
}

struct Partition {
    rechecks: RecheckQueue,
    ledger: Ledger,
    log: BypassLog,
}

impl Bypasses {
    pub fn new(rechecks: Rechecks) -> Self {
        let partition = |class: Class| Partition {
            rechecks: RecheckQueue::new(
                rechecks.enabled.then_some(rechecks.max_bytes.0 / 8 * class.eighths()),
            ),
            ledger: Ledger::new(),
            log: BypassLog::new(),
        };
        Self {
            partitions: Mutex::new([Class::Pod, Class::Other, Class::Routine].map(partition)),
            changes: AtomicU64::new(0),
            copied: Mutex::default(),
            flags: Flags::default(),
            own_writes: ArcSwapOption::empty(),
        }
    }

    /// The guard's own writes are not traced, since tracing one would cause another write.
    pub fn is_own_write(&self, request: &Envelope) -> bool {
        self.own_writes.load().as_ref().is_some_and(|own_writes| own_writes.include(request))
    }

    /// Grows whenever [`Self::list`] has changed.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn emit(&self, event: &BypassEvent<'_>) -> BypassId {
        let mut entry = event.entry();
        let now = Instant::now();
        let key = (entry.subject.clone(), entry.outcome, entry.dry_run);
        let partition = entry.class as usize;
        let Partition { rechecks, ledger, log } = &mut self.partitions.lock()[partition];
        if entry.outcome == Outcome::Bypassed {
            entry.recheck = rechecks.enqueue(&key, event.request, now);
        }
        ledger.fold(&key, &mut entry);
        log.write(&entry, now);
        let count = entry.count;
        if let Some(evicted) = ledger.insert(key.clone(), entry) {
            rechecks.remove(&evicted);
        }
        self.changes.fetch_add(1, Relaxed);
        BypassId { partition, key, count }
    }

    /// Stores and counts the webhook's late verdict. If it objects, the object in `review` gets an
    /// Event.
    pub fn conclude(
        &self,
        bypass_id: &BypassId,
        verdict: &Verdict,
        review: &[u8],
        backend: &Backend,
    ) {
        let Some(recheck @ Recheck { result: Some(result), .. }) = self.settle(bypass_id, verdict)
        else {
            return;
        };
        backend.metrics().count_recheck(result);
        self.flags.extend(Flag::of_review(&bypass_id.key.0, &recheck, review));
    }

    /// Notes what the webhook said in the end, and returns that, if it is news.
    fn settle(&self, bypass_id: &BypassId, verdict: &Verdict) -> Option<Recheck> {
        let recheck = match verdict {
            Verdict::Allowed { .. } if self.copied.lock().contains(bypass_id.key.0.webhook()) => {
                let why = "the webhook allows it, but an admission policy with a copy of the condition did not judge it; try `report --recheck`";
                Recheck::unknown(why)
            }
            Verdict::Allowed { mutated: false } => Recheck::of(RecheckResult::Allowed),
            Verdict::Allowed { mutated: true } => Recheck::of(RecheckResult::Mutated),
            Verdict::Denied(denial) => {
                Recheck::denied(denial_note(bypass_id.key.0.route.entry(), denial.code))
            }
            Verdict::Unread => Recheck::unknown("the guard cannot read the webhook's answer"),
        };
        let Partition { rechecks, ledger, .. } = &mut self.partitions.lock()[bypass_id.partition];
        let entry = ledger.entries.peek_mut(&bypass_id.key).filter(|entry| !entry.dry_run)?;
        let is_latest = entry.count == bypass_id.count;
        let is_known = !rechecks.contains(&bypass_id.key)
            && entry.recheck.iter().any(|earlier| earlier.result == recheck.result);
        if is_known || !is_latest && !recheck.is_denial() {
            return None;
        }
        if is_latest {
            rechecks.remove(&bypass_id.key);
        }
        if entry.set_recheck(recheck.clone()) && recheck.is_denial() {
            let subject = &entry.subject;
            tracing::warn!(route = subject.route.as_str(), user = subject.user, object = %subject, denial = recheck.detail, "the webhook would have denied a request that bypassed it");
        }
        self.changes.fetch_add(1, Relaxed);
        Some(recheck)
    }

    pub fn summarise(&self) {
        self.partitions.lock().iter_mut().for_each(|partition| partition.log.summarise());
    }

    pub fn list(&self) -> Listing {
        let mut listing = Listing::default();
        for Partition { ledger, .. } in self.partitions.lock().iter() {
            listing.bypasses.extend(ledger.entries.iter().map(|(_, entry)| entry.clone()));
            listing.dropped.add(ledger.dropped);
        }
        listing.bypasses.sort_by_key(|entry| std::cmp::Reverse(entry.last));
        listing
    }
}

impl BypassEvent<'_> {
    fn entry(&self) -> Entry {
        let AuditedRequest { envelope, call, .. } = self.request;
        let now = clock::now();
        let (outcome, rule, cause) = match self.reason {
            BypassReason::Failure { rule, failure } => {
                (Outcome::Bypassed, rule, excerpt(&failure.to_string(), 1024))
            }
            BypassReason::Override { name, denial } => {
                (Outcome::Overridden, name, denial_note(self.request.route.entry(), denial.code))
            }
        };
        let subject = match envelope.name.as_str() {
            "" => self.request.subject(&ObjectName::read(envelope, &call.body).shown()),
            name => self.request.subject(name),
        };
        let dry_run = envelope.dry_run;
        let rule = excerpt(rule, MAX_NAME);
        Entry {
            subject,
            outcome,
            dry_run,
            first: now,
            last: now,
            count: 1,
            rule,
            cause,
            recheck: None,
            class: self.class(),
        }
    }

    fn class(&self) -> Class {
        let AuditedRequest { envelope, lane, .. } = self.request;
        let resource = envelope.resource.as_str();
        let kind = resource.split('.').next().unwrap_or_default();
        let is_routine = !lane.is_core()
            || resource.ends_with("/status")
            || resource != "secrets" && envelope.is_sensitive()
            || ["leases", "events", "endpoints", "endpointslices"].contains(&kind);
        match self.reason {
            BypassReason::Override { .. } => Class::Other,
            _ if is_routine => Class::Routine,
            _ if resource == "pods" && !envelope.dry_run => Class::Pod,
            _ => Class::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;
    use std::time::Duration;

    use super::*;
    use crate::admission::{Envelope, Operation};
    use crate::audit::recheck;
    use crate::backend::{Call, Lane};
    use crate::route_name::RouteName;

    static ROUTE: LazyLock<RouteName> = LazyLock::new(|| "r".into());

    fn bypass(bypasses: &Bypasses, resource: &str, name: &str, body_bytes: usize) -> BypassId {
        let envelope = Envelope {
            name: name.into(),
            ..Envelope::sample("u", Operation::Create, resource, "kube-system")
        };
        let call = Call { body: vec![b' '; body_bytes].into(), ..Call::default() };
        let review =
            AuditedRequest { route: &ROUTE, envelope: &envelope, call: &call, lane: Lane::Core };
        let reason = BypassReason::Failure { rule: "core", failure: &Failure::TooLarge };
        bypasses.emit(&BypassEvent { request: review, reason })
    }

    fn recheck_of(bypasses: &Bypasses, name: &str) -> Option<Recheck> {
        bypasses
            .list()
            .bypasses
            .into_iter()
            .find(|entry| entry.subject.name == name)
            .unwrap()
            .recheck
    }

    fn next(bypasses: &Bypasses) -> Option<BypassId> {
        bypasses
            .next_recheck(Instant::now() + Duration::from_secs(3600), |_| true)
            .map(|(bypass_id, _)| bypass_id)
    }

    #[test]
    fn a_long_outage_is_bounded_and_keeps_the_pod() {
        let bypasses = Bypasses::new(Rechecks::default());
        bypass(&bypasses, "pods", "the-pod", 10);
        for at in 0..20_000 {
            bypass(&bypasses, "leases.coordination.k8s.io", &format!("node-{}", at % 5000), 4000);
            bypass(&bypasses, "configmaps", &format!("map-{at}"), 40_000);
        }
        let listing = bypasses.list();
        assert_eq!(listing.bypasses.len(), 2001);
        assert_eq!(
            listing.bypasses.iter().map(|entry| entry.count).sum::<u64>() + listing.dropped.count,
            40_001
        );
        assert_eq!(next(&bypasses).unwrap().key.0.name, "the-pod");
        let kept: usize =
            bypasses.partitions.lock().iter().map(|part| part.rechecks.kept_bytes()).sum();
        assert!(kept <= Rechecks::default().max_bytes.0);
    }

    #[test]
    fn repeats_fold_and_a_denial_among_them_is_remembered() {
        let bypasses = Bypasses::new(Rechecks::default());
        let first = bypass(&bypasses, "pods", "p", 10);
        let second = bypass(&bypasses, "pods", "p", 10);
        assert_eq!(bypasses.settle(&first, &Verdict::Allowed { mutated: false }), None);
        let denial = Verdict::Denied(Denial { message: "no\x1b".into(), ..Denial::default() });
        assert_eq!(bypasses.settle(&first, &denial).unwrap().result, Some(RecheckResult::Denied));
        assert_eq!(
            bypasses.settle(&second, &Verdict::Allowed { mutated: false }).unwrap().result,
            Some(RecheckResult::Allowed)
        );
        assert_eq!(bypasses.list().bypasses[0].count, 2);
        assert_eq!(
            recheck_of(&bypasses, "p").unwrap().detail.as_deref(),
            Some("r answered with code 400")
        );
        assert!(next(&bypasses).is_none());
    }

    #[test]
    fn credentials_are_never_kept_and_nothing_is_with_rechecks_off() {
        let bypasses = Bypasses::new(Rechecks::default());
        for resource in [
            "secrets",
            "tokenreviews.authentication.k8s.io",
            "subjectaccessreviews.authorization.k8s.io",
        ] {
            bypass(&bypasses, resource, resource, 10);
            assert_eq!(
                recheck_of(&bypasses, resource).unwrap().result,
                Some(RecheckResult::Unknown)
            );
        }
        assert!(next(&bypasses).is_none());

        let bypasses = Bypasses::new(Rechecks { enabled: false, ..Rechecks::default() });
        bypass(&bypasses, "pods", "p", 10);
        assert!(next(&bypasses).is_none() && recheck_of(&bypasses, "p").is_none());
    }

    #[test]
    fn a_recheck_that_never_gets_a_verdict_is_given_up() {
        let bypasses = Bypasses::new(Rechecks::default());
        let bypass_id = bypass(&bypasses, "pods", "p", 10);
        let given_up: Vec<_> = (0..recheck::MAX_ATTEMPTS)
            .map(|_| bypasses.postpone(&bypass_id, &Failure::TooLarge, Instant::now()))
            .collect();
        assert_eq!(given_up.iter().position(|given_up| *given_up), Some(given_up.len() - 1));
        assert_eq!(recheck_of(&bypasses, "p").unwrap().result, Some(RecheckResult::Unknown));
        assert!(next(&bypasses).is_none());
    }

    #[test]
    fn rechecks_are_given_up_only_once_their_route_has_stayed_away() {
        let bypasses = Bypasses::new(Rechecks::default());
        let start = Instant::now();
        bypass(&bypasses, "pods", "p", 10);
        let is_pending_after = |seconds, exists| {
            bypasses.abandon_rechecks(start + Duration::from_secs(seconds), |_| exists);
            next(&bypasses).is_some()
        };
        assert!(is_pending_after(0, false) && is_pending_after(4, true));
        assert!(is_pending_after(100, false) && !is_pending_after(105, false));
        assert_eq!(recheck_of(&bypasses, "p"), Some(Recheck::unknown("its route was removed")));
        assert!(bypasses.partitions.lock().iter().all(|part| part.rechecks.kept_bytes() == 0));
    }
}
