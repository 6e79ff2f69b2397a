//! Tells an owner that syncs now and then from one that fights. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Inputs, TwinStates};
use crate::model::annotations::{self, SKIP};
use crate::model::conditions::{CONDITION, RENDERED};
use crate::model::twin_state::TwinState;
use crate::model::{Configuration, Entry, Key};

#[derive(Default)]
pub struct Reverts {
    /// Each entry's condition when it was last seen.
    conditions: BTreeMap<String, String>,
    times: VecDeque<Instant>,
    /// When the condition last appeared.
    added_at: Option<Instant>,
    /// How many times in a row it was removed soon after it came.
    streak: u32,
    /// Our last write, until the watch shows something later.
    unseen_write: Option<Configuration>,
}

const LIMIT: usize = 5;
const WINDOW: Duration = Duration::from_secs(60);
/// Between tries against an owner that reverts while standby is engaged.
const RETRY_GAP: Duration = Duration::from_secs(2);

/// A removal this soon answers the guard's write. A later one is the owner's own routine.
const SOON: Duration = Duration::from_secs(10);
const MAX_GAP: Duration = Duration::from_secs(60);

/// Brings each of `keys` up to date, and returns those that were just reverted.
pub fn observe<'a>(
    all: &mut BTreeMap<Key, Reverts>,
    inputs: &Inputs<'_>,
    all_twin_states: &TwinStates,
    keys: impl Iterator<Item = &'a Key>,
) -> Vec<Key> {
    let Inputs { configurations: cluster, writes, now, .. } = inputs;
    all.retain(|key, _| {
        cluster.contains_key(key) || cluster.contains_key(&annotations::twin_key(key))
    });
    let mut is_reverted = |live: &Configuration| {
        let reverts = all.entry(live.key.clone()).or_default();
        let twin_state = all_twin_states.get(&live.key);
        if let Some(scope) = twin_state.map(TwinState::in_force) {
            // The twin says beforehand which conditions a guard is about to remove.
            reverts
                .conditions
                .retain(|name, _| scope.entries.iter().all(|kept| kept.contains(name)));
        }
        if twin_state.is_some_and(|state| state.withdrawn || state.is_stepping_back()) {
            reverts.conditions.clear();
            reverts.unseen_write = None;
            return false;
        }
        let written = writes.written.iter().find(|written| written.key == live.key);
        reverts.unseen_write = written.cloned().or(reverts.unseen_write.take());
        // The watch may show our write and its undoing as one change, so start from what we wrote.
        if let Some(written) = reverts
            .unseen_write
            .take_if(|written| written.resource_version != live.resource_version)
        {
            reverts.conditions.clear();
            reverts.observe(&written, *now);
        }
        !writes.in_flight.contains(&live.key) && reverts.observe(live, *now)
    };
    keys.filter(|key| cluster.get(key).is_some_and(|live| is_reverted(live))).cloned().collect()
}

impl Reverts {
    /// Says whether someone else has just removed or rewritten a condition.
    fn observe(&mut self, live: &Configuration, now: Instant) -> bool {
        let condition =
            |entry: &Entry| Some((entry.name.clone(), entry.condition(CONDITION)?.to_owned()));
        let current: BTreeMap<_, _> = live.entries.iter().filter_map(condition).collect();
        let is_lost = |name: &String| match (self.conditions.get(name), current.get(name)) {
            (Some(_), None) => true,
            (Some(before), Some(now)) => before != now && live.foreign_conditions.contains(name),
            (None, _) => false,
        };
        let is_revert = !live.annotations.contains_key(SKIP)
            && live
                .entries
                .iter()
                .any(|entry| is_lost(&entry.name) && entry.condition(RENDERED).is_none());
        if current.len() > self.conditions.len() {
            self.added_at = Some(now);
        }
        self.conditions = current;
        if is_revert {
            let is_soon = self.added_at.is_some_and(|at| now < at + SOON);
            self.streak = if is_soon { self.streak.saturating_add(1) } else { 0 };
            self.times.retain(|time| now < *time + WINDOW);
            self.times.push_back(now);
        }
        is_revert
    }

    /// Whether the condition was removed twice in the last minute. An owner that syncs every few
    /// minutes does not count.
    pub fn recur(&self, now: Instant) -> bool {
        self.times.iter().filter(|time| now < **time + WINDOW).count() >= 2
    }

    pub fn is_contested(&self, now: Instant) -> bool {
        self.times.iter().filter(|time| now < **time + WINDOW).count() >= LIMIT
    }

    /// Whether the owner undoes the condition as soon as it comes, and the last one has not lasted either.
    pub fn is_fighting(&self, now: Instant) -> bool {
        let has_lasted = !self.is_missing() && self.added_at.is_some_and(|at| now >= at + SOON);
        self.streak as usize >= LIMIT && !has_lasted
    }

    /// Whether the guard must wait before it adds the condition again. At rest it backs off, and never stops trying.
    pub fn is_too_soon(&self, is_engaged: bool, now: Instant) -> bool {
        let gap = match self.streak.checked_sub(LIMIT as u32) {
            _ if is_engaged => RETRY_GAP,
            Some(doublings) => {
                RETRY_GAP.saturating_mul(2_u32.saturating_pow(doublings)).min(MAX_GAP)
            }
            None => Duration::ZERO,
        };
        self.is_missing() && self.added_at.is_some_and(|at| now < at + gap)
    }

    fn is_missing(&self) -> bool {
        self.added_at.is_some_and(|at| self.times.back() >= Some(&at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::conditions::set_condition;

    fn revert_every(gap: Duration, times: u32) -> (Reverts, Instant) {
        let bare = Configuration {
            entries: vec![Entry::default()],
            ..Configuration::new(Key::both("a")[0].clone())
        };
        let mut conditioned = bare.clone();
        set_condition(&mut conditioned.entries[0], Some("true".into()));
        let mut reverts = Reverts::default();
        let start = Instant::now();
        for turn in 0..times {
            assert!(!reverts.observe(&conditioned, start + gap * turn));
            assert!(reverts.observe(&bare, start + gap * turn));
        }
        (reverts, start + gap * (times - 1))
    }

    #[test]
    fn an_owner_that_syncs_every_30_seconds_is_never_contested() {
        let (reverts, end) = revert_every(Duration::from_secs(30), 1000);
        assert!(!reverts.is_contested(end));
    }

    #[test]
    fn against_an_owner_that_reverts_at_once_it_backs_off_up_to_a_minute_unless_engaged() {
        let wait = |times, is_engaged| {
            let (reverts, end) = revert_every(Duration::from_secs(1), times);
            (0..)
                .find(|gap| !reverts.is_too_soon(is_engaged, end + Duration::from_secs(*gap)))
                .unwrap()
        };
        assert_eq!([4, 5, 6, 7, 1000].map(|times| wait(times, false)), [0, 2, 4, 8, 60]);
        assert_eq!([1, 1000].map(|times| wait(times, true)), [2, 2]);
    }

    #[test]
    fn the_fifth_removal_in_a_minute_is_contested() {
        let (reverts, end) = revert_every(Duration::from_secs(14), 4);
        assert!(!reverts.is_contested(end));
        let (reverts, end) = revert_every(Duration::from_secs(14), 5);
        assert!(reverts.is_contested(end) && !reverts.is_contested(end + WINDOW));
    }
}
