//! Where a configuration stands, as its twin stores it. `plan::step` decides what comes next.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// Standby while the webhook works. The twin holds the lifeline, and without one there is no twin.
    #[default]
    Resting,
    /// The webhook works, and all critical requests go to the twin, since an override may apply.
    Overriding,
    /// An entry is suspected or known to fail, so all critical requests go to the twin.
    Engaged,
    /// Like `Engaged`, but because a person ran `rescue`.
    Rescued,
    /// After `rescue --despite-denials`: critical requests skip the webhook, even where it answers.
    Skipped,
    /// All critical requests go through the guard, at all times.
    Split,
}

/// All that replicas share about one configuration's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    pub stage: Stage,
    /// By the original's entry. One that has no mark is direct.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub marks: BTreeMap<String, Mark>,
}

/// What one replica has found about an entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub reason: Reason,
    pub path: Path,
    pub why: String,
    /// The replica that found it. Only that one takes it back before it lapses.
    pub by: String,
    /// A counter that is raised while the finding still holds. Each replica expires the mark some
    /// time after it last saw a change, so their clocks need not agree.
    pub beat: u64,
}

/// Why an entry is marked. If replicas disagree, the variant that is listed later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// The guard needs to see its answers: an override may apply, or a rescue waits for a verdict.
    Watched,
    Suspected,
    Failing,
}

/// Whom a twin's entry calls. If replicas disagree, the variant that is listed later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Path {
    Guard,
    /// The webhook itself, by the original's `clientConfig`.
    Direct,
    /// A closed port, so that `Ignore` applies at once.
    Nowhere,
}

impl Stage {
    /// Whether it is there only for an outage.
    pub fn is_engaged(self) -> bool {
        matches!(self, Self::Engaged | Self::Rescued | Self::Skipped)
    }
}

impl From<Stage> for Position {
    fn from(stage: Stage) -> Self {
        Self { stage, marks: BTreeMap::new() }
    }
}

impl Position {
    /// The most serious mark that reports a fault.
    pub fn fault(&self) -> Option<&Mark> {
        let faults = self.marks.values().filter(|mark| mark.reason > Reason::Watched);
        faults.max_by_key(|mark| mark.reason)
    }
}
