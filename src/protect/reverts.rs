//! Tells an owner that syncs now and then from one that fights. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::marks::{CONDITION, SKIP};
use crate::k8s::Configuration;

#[derive(Default)]
pub struct Reverts {
    /// Each entry's condition when it was last seen.
    conditions: BTreeMap<String, String>,
    times: VecDeque<Instant>,
    contested_since: Option<Instant>,
    /// Since when every entry has had the condition.
    intact_since: Option<Instant>,
}

const LIMIT: usize = 5;
const WINDOW: Duration = Duration::from_secs(60);
const BACK_OFF: Duration = Duration::from_secs(600);

impl Reverts {
    /// Says whether someone else has just removed or rewritten a condition.
    pub fn observe(&mut self, live: &Configuration, now: Instant) -> bool {
        let current: BTreeMap<_, _> = live
            .entries
            .iter()
            .filter_map(|entry| Some((entry.name.clone(), entry.condition(CONDITION)?.to_owned())))
            .collect();
        let is_lost = |name: &String| match (self.conditions.get(name), current.get(name)) {
            (Some(_), None) => true,
            (Some(before), Some(now)) => {
                before != now && live.foreign_conditions.contains(&(name.clone(), CONDITION.into()))
            }
            (None, _) => false,
        };
        let is_revert = !live.annotations.contains_key(SKIP)
            && live.entries.iter().any(|entry| is_lost(&entry.name));
        let is_intact = !is_revert && current.len() == live.entries.len();
        self.intact_since = is_intact.then(|| self.intact_since.unwrap_or(now));
        self.contested_since
            .take_if(|_| self.intact_since.is_some_and(|since| now >= since + WINDOW));
        self.conditions = current;
        if is_revert {
            self.times.retain(|time| now < *time + WINDOW);
            self.times.push_back(now);
            if self.times.len() >= LIMIT {
                self.contested_since = Some(now);
            }
        }
        is_revert
    }

    /// For a write of our own, which an owner may undo before the watch shows it.
    pub fn note_own_write(&mut self, written: &Configuration) {
        self.conditions.clear();
        self.observe(written, Instant::now());
    }

    pub fn is_contested(&self, now: Instant) -> bool {
        self.contested_since.is_some_and(|since| now < since + BACK_OFF)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::{Entry, Key};
    use crate::protect::twin::set_condition;

    fn revert_every(gap: Duration, times: u32) -> (Reverts, Instant) {
        let bare = Configuration {
            entries: vec![Entry::default()],
            ..Configuration::new(Key::both("a")[0].clone())
        };
        let mut conditioned = bare.clone();
        set_condition(&mut conditioned.entries[0], Some("true".into()));
        let (mut reverts, start) = (Reverts::default(), Instant::now());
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
    fn the_fifth_removal_in_a_minute_is_and_the_guard_tries_again_later() {
        let (reverts, end) = revert_every(Duration::from_secs(14), 4);
        assert!(!reverts.is_contested(end));
        let (reverts, end) = revert_every(Duration::from_secs(14), 5);
        assert!(reverts.is_contested(end) && !reverts.is_contested(end + BACK_OFF));
    }
}
