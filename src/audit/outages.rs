//! When each webhook failed, as one replica saw it. No I/O.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::text::excerpt;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outage {
    pub webhook: String,
    pub from: Timestamp,
    /// `null` while it lasts.
    pub to: Option<Timestamp>,
    pub why: String,
    /// The kind of fault, such as `certificate`. Absent where only the apiserver saw it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// When standby applied the split. `null` where it did not, or a permanent split was in place.
    pub engaged_at: Option<Timestamp>,
}

/// What is wrong with a webhook now.
pub struct Fault {
    pub webhook: String,
    pub since: Timestamp,
    pub why: String,
    pub reason: Option<String>,
    pub is_engaged: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outages {
    /// The oldest first.
    pub list: Vec<Outage>,
    /// How many were dropped for lack of room.
    pub dropped: u64,
}

const MAX_OUTAGES: usize = 200;
/// A webhook that fails again this soon has not recovered. That keeps one that flaps from filling the list.
pub const RELAPSE_SECONDS: i64 = 10;

impl Fault {
    /// A fault with no cause, for the lists that record only spans of time.
    pub fn span(name: &str, since: Timestamp) -> Self {
        Self { webhook: name.into(), since, why: String::new(), reason: None, is_engaged: false }
    }
}

impl Outage {
    /// A fault of unknown kind may be any outage of its webhook.
    pub(super) fn has_cause(&self, webhook: &str, reason: &Option<String>) -> bool {
        self.webhook == webhook
            && (self.reason == *reason || self.reason.is_none() || reason.is_none())
    }
}

impl Outages {
    /// Takes the faults of this moment, and says whether anything changed. Each cause gets an outage of its own.
    pub fn observe(&mut self, mut faults: Vec<Fault>, now: Timestamp) -> bool {
        let mut has_changed = false;
        for outage in self.list.iter_mut().rev() {
            let before = outage.clone();
            let goes_on = |fault: &Fault| {
                outage.has_cause(&fault.webhook, &fault.reason)
                    && outage.to.is_none_or(|to| now.duration_since(to).as_secs() < RELAPSE_SECONDS)
            };
            if let Some(fault) = faults.iter().position(goes_on).map(|at| faults.remove(at)) {
                outage.to = None;
                outage.reason = outage.reason.take().or(fault.reason);
                outage.engaged_at = outage.engaged_at.or(fault.is_engaged.then_some(now));
            } else {
                outage.to.get_or_insert(now);
            }
            has_changed |= before != *outage;
        }
        has_changed |= !faults.is_empty();
        for Fault { webhook, since, why, reason, is_engaged } in faults {
            // A webhook that fails in a new way has been down since its first fault.
            let earlier = self.list.iter().filter(|outage| outage.webhook == webhook);
            let from = earlier.filter_map(|outage| outage.to).fold(since, Timestamp::max);
            let why = excerpt(&why, 300);
            let engaged_at = is_engaged.then_some(now);
            self.list.push(Outage { webhook, from, to: None, why, reason, engaged_at });
        }
        while self.list.len() > MAX_OUTAGES && self.drop_oldest() {}
        has_changed
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ever() == 0
    }

    /// Counts all outages, including the dropped ones.
    pub(super) fn ever(&self) -> u64 {
        self.dropped.saturating_add(self.list.len() as u64)
    }

    /// Drops the oldest outage that has ended, and returns whether there was one.
    pub(super) fn drop_oldest(&mut self) -> bool {
        let Some(at) = self.list.iter().position(|outage| outage.to.is_some()) else {
            return false;
        };
        self.list.remove(at);
        self.dropped = self.dropped.saturating_add(1);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn down(since: i64, is_engaged: bool) -> Vec<Fault> {
        vec![Fault { is_engaged, ..Fault::span("hook", at(since)) }]
    }

    #[test]
    fn each_cause_is_kept_however_soon_the_next_begins_and_a_flapping_one_is_listed_once() {
        let mut outages = Outages::default();
        let steps = [
            (10, 10, None),
            (10, 11, Some("certificate")),
            (22, 22, Some("connect")),
            (22, 40, Some("timeout")),
            (22, 42, Some("connect")),
            (22, 43, Some("timeout")),
        ];
        for (since, now, reason) in steps {
            if now == 22 {
                outages.observe(Vec::new(), at(20));
            }
            let why = reason.unwrap_or("x509").into();
            let reason = reason.map(Into::into);
            outages.observe(vec![Fault { why, reason, ..Fault::span("hook", at(since)) }], at(now));
        }
        let spans = Vec::from_iter(
            outages.list.iter().map(|outage| (&*outage.why, outage.from, outage.to)),
        );
        let expected = [("x509", 10, Some(20)), ("connect", 22, Some(43)), ("timeout", 40, None)];
        assert_eq!(spans, expected.map(|(why, from, to)| (why, at(from), to.map(at))));
    }

    #[test]
    fn an_outage_runs_from_the_fault_to_the_recovery_and_takes_in_a_relapse() {
        let mut outages = Outages::default();
        assert!(outages.observe(down(10, false), at(11)));
        assert!(!outages.observe(down(10, false), at(12)));
        assert!(outages.observe(down(10, true), at(13)));
        assert!(outages.observe(Vec::new(), at(20)));
        assert!(outages.observe(down(25, true), at(25)));
        outages.observe(Vec::new(), at(30));
        assert!(!outages.observe(Vec::new(), at(31)));
        outages.observe(down(100, false), at(100));
        let spans = Vec::from_iter(
            outages.list.iter().map(|outage| (outage.from, outage.engaged_at, outage.to)),
        );
        assert_eq!(spans, [(at(10), Some(at(13)), Some(at(30))), (at(100), None, None)]);
    }

    #[test]
    fn the_oldest_make_room_and_are_counted() {
        let mut outages = Outages::default();
        for second in (0..1000).map(|minute| minute * 60) {
            outages.observe(down(second, false), at(second));
            outages.observe(Vec::new(), at(second + 1));
        }
        assert_eq!((outages.list.len(), outages.dropped), (200, 800));
        assert_eq!(outages.list[0].from, at(800 * 60));
    }
}
