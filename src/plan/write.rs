//! The one write that takes a pair toward its desired state, and the state that is reported meanwhile.

use std::sync::Arc;

use super::Desired;
use super::pair::DesiredPair;
use super::status::{State, Status};
use crate::model::annotations;
use crate::model::conditions;
use crate::model::twin_state::TwinState;
use crate::model::{Configuration, Configurations, Key};

/// One configuration's reported state, and its next write.
#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    pub key: Key,
    pub status: Status,
    pub write: Option<Write>,
    /// What deserves a warning though the state is as desired.
    pub warnings: Vec<String>,
    /// The requests that wait less long than the webhook's own timeout, a line for each kind.
    pub waits: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub action: Action,
    /// As it should be, with the `resourceVersion` that the write is conditional on.
    pub object: Configuration,
    pub summary: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create,
    Update,
    Delete,
}

impl DesiredPair {
    /// The twin is written first on the way in, and last on the way out.
    pub fn next_step(self, cluster: &Configurations, desired: &Desired) -> Planned {
        let live_twin = cluster
            .get(&annotations::twin_key(&self.key))
            .filter(|twin| annotations::original_key(twin).is_some());
        let live = cluster.get(&self.key);
        let write = |action, object, summary| Some(Write { action, object, summary });
        let original =
            self.original.filter(|original| live.is_some_and(|live| **live != *original));
        let write = match (self.twin, live_twin, original) {
            _ if self.is_frozen || desired.is_released => None,
            (Some(twin), None, _) => write(
                Action::Create,
                twin,
                "the twin, a copy that takes critical requests and fails open",
            ),
            // The twin goes first, unless its write only renews a mark. That can be due on every
            // pass, and the original would then never be written.
            (Some(twin), Some(live_twin), original)
                if twin != **live_twin
                    && !(original.is_some() && only_renews(live_twin, &twin)) =>
            {
                let summary = if narrows(live_twin, &twin) {
                    NARROW
                } else {
                    "which requests this fail-open copy takes, and whom it calls"
                };
                write(Action::Update, twin, summary)
            }
            (.., Some(original)) => {
                let summary = live.map_or("", |live| summarise(live, &original));
                write(Action::Update, original, summary)
            }
            (None, Some(live_twin), None) => {
                write(Action::Delete, (**live_twin).clone(), "the twin, its fail-open copy")
            }
            _ => None,
        };
        let status = reported(&self.key, self.status, write.is_some(), desired);
        Planned { key: self.key, status, write, warnings: self.warnings, waits: self.waits }
    }
}

/// Decides a pair's reported state, which nothing revises. `settled` is what holds once every write is made.
fn reported(key: &Key, settled: Status, has_write: bool, desired: &Desired) -> Status {
    match (settled.state, desired.write_errors.get(key), desired.holds.get(key)) {
        _ if desired.is_released => {
            State::Released.because("`release --all` was run; restart the guard to protect again")
        }
        (_, Some(error), _) if has_write => State::Refused.because(error),
        (State::Protected | State::Pending, _, Some(hold)) => hold.clone(),
        (State::Protected, ..) if let Some(Status { state, why }) = desired.shortfalls.get(key) => {
            state.because(format!("{}; {why}", settled.why))
        }
        (State::Protected, ..) if has_write => State::Pending.because(settled.why),
        _ => settled,
    }
}

impl Planned {
    /// For a configuration that is only probed.
    pub fn observed(key: Key, cluster: &Configurations) -> Self {
        let status = if cluster.contains_key(&key) {
            State::Observed.because("it is only probed")
        } else {
            State::Missing.because("it does not exist")
        };
        Self { key, status, write: None, warnings: Vec::new(), waits: Vec::new() }
    }
}

impl Write {
    /// Whether this write makes a twin cover less. Another replica may be adding a condition that
    /// needs the twin just now.
    pub fn uncovers(&self) -> bool {
        self.action == Action::Delete || self.summary == NARROW
    }

    pub fn pretend(&self, cluster: &mut Configurations) {
        match self.action {
            Action::Delete => cluster.remove(&self.object.key),
            Action::Create | Action::Update => {
                cluster.insert(self.object.key.clone(), Arc::new(self.object.clone()))
            }
        };
    }
}

const NARROW: &str = "leave this fail-open copy only what a cold start needs";

fn narrows(live: &Configuration, next: &Configuration) -> bool {
    let (Ok(live), Ok(next)) = (TwinState::read(live), TwinState::read(next)) else { return false };
    live.position == next.position
        && !live.retiring.is_empty()
        && next.retiring.is_empty()
        && next.in_force().is_lifeline()
}

/// Whether the next twin takes the same requests to the same places, and differs only in its marks'
/// counters, texts and authors.
fn only_renews(live: &Configuration, next: &Configuration) -> bool {
    let substance = |twin: &Configuration| {
        let mut twin_state = TwinState::read(twin).ok()?;
        let marks = std::mem::take(&mut twin_state.position.marks).into_iter();
        let findings = Vec::from_iter(marks.map(|(entry, mark)| (entry, mark.reason, mark.path)));
        Some((twin_state, findings))
    };
    live.entries == next.entries
        && live.owner == next.owner
        && !TwinState::is_outdated(live)
        && substance(live).is_some_and(|live| Some(live) == substance(next))
}

fn summarise(live: &Configuration, next: &Configuration) -> &'static str {
    let conditions = |configuration: &Configuration| {
        configuration.entries.iter().filter(|entry| conditions::has_condition(entry)).count()
    };
    match conditions(next).cmp(&conditions(live)) {
        std::cmp::Ordering::Greater => {
            "add the match condition that leaves critical requests to its fail-open copy"
        }
        std::cmp::Ordering::Less => "remove the guard's match condition",
        std::cmp::Ordering::Equal if live.entries == next.entries => "the guard's annotations",
        std::cmp::Ordering::Equal => "the guard's match condition or clientConfig",
    }
}
