//! The state that is reported for a configuration, and why.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub state: State,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::AsRefStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Protected,
    /// It is protected while the guard runs, and would still keep the cluster down after a cold start.
    Partial,
    /// Writes are under way.
    Pending,
    Observed,
    NeverReached,
    Contested,
    Released,
    Missing,
    Refused,
}

impl State {
    pub fn because(self, why: impl Into<String>) -> Status {
        Status { state: self, why: why.into() }
    }
}
