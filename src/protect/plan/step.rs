//! The one write that takes a pair toward its target: the twin first on the way in, last on the way out.

use super::pair::Target;
use super::{Action, State, Step, Write};
use crate::k8s::{Configuration, Snapshot};
use crate::protect::marks::{self, RECORD};

impl Target {
    pub fn next_step(self, cluster: &Snapshot) -> Step {
        let live_twin = cluster
            .get(&marks::twin_key(&self.key))
            .filter(|twin| twin.annotations.contains_key(RECORD));
        let live = cluster.get(&self.key);
        let write = |action, object, summary| Some(Write { action, object, summary });
        let original =
            self.original.filter(|original| live.is_some_and(|live| **live != *original));
        let write = match (self.twin, live_twin, original) {
            _ if self.is_frozen => None,
            (Some(twin), None, _) => write(
                Action::Create,
                twin,
                "the twin, which takes critical requests and fails open",
            ),
            (Some(twin), Some(live_twin), _) if twin != **live_twin => {
                write(Action::Update, twin, "the twin's entries and record")
            }
            (.., Some(original)) => {
                let summary = live.map_or("", |live| summarise(live, &original));
                write(Action::Update, original, summary)
            }
            (None, Some(live_twin), None) => {
                write(Action::Delete, (**live_twin).clone(), "the twin")
            }
            _ => None,
        };
        let state = if write.is_some() && self.state == State::Protected {
            State::Pending
        } else {
            self.state
        };
        Step { key: self.key, state, why: self.why, write, warnings: self.warnings }
    }
}

fn summarise(live: &Configuration, next: &Configuration) -> &'static str {
    let conditions = |configuration: &Configuration| {
        configuration.entries.iter().filter(|entry| marks::has_condition(entry)).count()
    };
    match conditions(next).cmp(&conditions(live)) {
        std::cmp::Ordering::Greater => {
            "add the match condition that leaves critical requests to the twin"
        }
        std::cmp::Ordering::Less => "remove the guard's match condition",
        std::cmp::Ordering::Equal if live.entries == next.entries => "the guard's annotations",
        std::cmp::Ordering::Equal => "the guard's match condition or clientConfig",
    }
}
