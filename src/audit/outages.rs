//! When each webhook failed, as one replica saw it. No I/O.

use std::collections::BTreeMap;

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
    /// When standby applied the split. `null` where it did not, or a permanent split was in place.
    pub engaged_at: Option<Timestamp>,
}

/// What is wrong with a webhook now.
pub struct Fault {
    pub since: Timestamp,
    pub why: String,
    pub is_engaged: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outages {
    /// The oldest first.
    pub list: Vec<Outage>,
    /// For lack of room.
    pub dropped: u64,
}

const MAX_OUTAGES: usize = 200;
/// A webhook that fails again this soon has not recovered. That keeps one that flaps from filling the list.
pub const RELAPSE_SECONDS: i64 = 10;

impl Outages {
    /// Takes the faults of this moment, by webhook, and says whether anything changed.
    pub fn observe(&mut self, mut faults: BTreeMap<String, Fault>, now: Timestamp) -> bool {
        let mut has_changed = false;
        for outage in self.list.iter_mut().rev() {
            let goes_on = |it: &Fault| {
                outage.to.is_none_or(|to| it.since.duration_since(to).as_secs() < RELAPSE_SECONDS)
            };
            let before = (outage.to, outage.engaged_at);
            if let Some(fault) = faults.get(&outage.webhook).filter(|it| goes_on(it)) {
                outage.to = None;
                outage.engaged_at = outage.engaged_at.or(fault.is_engaged.then_some(now));
                faults.remove(&outage.webhook);
            } else {
                outage.to.get_or_insert(now);
            }
            has_changed |= before != (outage.to, outage.engaged_at);
        }
        has_changed |= !faults.is_empty();
        self.list.extend(faults.into_iter().map(|(webhook, fault)| Outage {
            webhook,
            from: fault.since,
            to: None,
            why: excerpt(&fault.why, 300),
            engaged_at: fault.is_engaged.then_some(now),
        }));
        while self.list.len() > MAX_OUTAGES && self.drop_oldest() {}
        has_changed
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ever() == 0
    }

    /// Listed or not.
    pub(super) fn ever(&self) -> u64 {
        self.dropped.saturating_add(self.list.len() as u64)
    }

    /// Says whether there was one that has ended.
    pub(super) fn drop_oldest(&mut self) -> bool {
        let Some(at) = self.list.iter().position(|it| it.to.is_some()) else { return false };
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

    fn down(since: i64, is_engaged: bool) -> BTreeMap<String, Fault> {
        [("hook".into(), Fault { since: at(since), why: "refused".into(), is_engaged })].into()
    }

    #[test]
    fn an_outage_runs_from_the_fault_to_the_recovery_and_takes_in_a_relapse() {
        let mut outages = Outages::default();
        assert!(outages.observe(down(10, false), at(11)));
        assert!(!outages.observe(down(10, false), at(12)));
        assert!(outages.observe(down(10, true), at(13)));
        assert!(outages.observe(BTreeMap::new(), at(20)));
        assert!(outages.observe(down(25, true), at(25)));
        outages.observe(BTreeMap::new(), at(30));
        assert!(!outages.observe(BTreeMap::new(), at(31)));
        outages.observe(down(100, false), at(100));
        let spans = Vec::from_iter(outages.list.iter().map(|it| (it.from, it.engaged_at, it.to)));
        assert_eq!(spans, [(at(10), Some(at(13)), Some(at(30))), (at(100), None, None)]);
    }

    #[test]
    fn the_oldest_make_room_and_are_counted() {
        let mut outages = Outages::default();
        for second in (0..1000).map(|it| it * 60) {
            outages.observe(down(second, false), at(second));
            outages.observe(BTreeMap::new(), at(second + 1));
        }
        assert_eq!((outages.list.len(), outages.dropped), (200, 800));
        assert_eq!(outages.list[0].from, at(800 * 60));
    }
}
