//! What the controller reports, in `/status` and as metrics. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::admission::Phase;
use crate::analysis::Cycle;
use crate::model::stage::Stage;
use crate::model::standby::FallbackReason;
use crate::model::twin_state::Mode;
use crate::model::{Configurations, Key};
use crate::plan::{Planned, State, Status};
use crate::route_name::RouteName;
use crate::text::excerpt;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// Whether the apiserver's own call reaches a guard; `null` where nothing is advertised.
    pub reachable: Option<bool>,
    /// What is wrong beside the configurations, each with its cure.
    pub problems: Vec<String>,
    pub protection: Vec<Protection>,
    /// How the apiserver's calls to each webhook fare. The routes show the guard's own calls.
    #[serde(default)]
    pub apiserver: Vec<ApiserverView>,
    /// What the guard would look at and cannot, each with the reason.
    #[serde(default)]
    pub unseen: Vec<String>,
    /// Discovered webhooks that gate each other. Each is among the problems too.
    #[serde(default)]
    pub cycles: Vec<Cycle>,
    /// `release --all` has told the guard to stand down.
    #[serde(default)]
    pub released: bool,
    /// Only the configurations in `protect` are covered.
    #[serde(default)]
    pub discovery_off: bool,
    /// The configurations that `discover.exclude` leaves out.
    #[serde(default)]
    pub excluded: BTreeSet<String>,
    /// A watch has failed, so what the guard knows of the webhooks may be old.
    #[serde(default)]
    pub stale: bool,
    /// For the record.
    #[serde(skip)]
    pub gaps: OpenGaps,
    /// For the record: this guard answers for at least one twin.
    #[serde(skip)]
    pub has_twins: bool,
}

/// Where requests may be getting in unseen just now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpenGaps {
    /// The configurations whose twins have failed open, and since when.
    pub failed_open: BTreeMap<String, Timestamp>,
    /// The admission policies that a copy of a condition keeps from judging pods.
    pub copied: BTreeSet<String>,
}

/// How the apiserver's own calls to one webhook fare.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApiserverView {
    pub route: RouteName,
    pub state: View,
    pub cause: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::AsRefStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum View {
    Reaches,
    /// It reaches the webhook, and the guard does not.
    Alone,
    /// Calls have failed lately, though a tenant may have made them fail.
    Failing,
    Unreachable,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Protection {
    /// `null` where neither kind exists.
    pub kind: Option<Phase>,
    pub configuration: String,
    pub state: State,
    pub why: String,
    pub warnings: Vec<String>,
    /// The requests that wait less long than the webhook's own timeout, a line for each kind.
    #[serde(default)]
    pub waits: Vec<String>,
    /// As the config or discovery has it, whatever the fallbacks.
    pub mode: Option<Mode>,
    /// `null` where the guard does not protect it.
    #[serde(default)]
    pub stage: Option<Stage>,
    /// Whether its lifeline is in place; `null` where it needs none.
    #[serde(default)]
    pub lifeline: Option<bool>,
    /// All critical requests go to the twin, for an outage.
    #[serde(default)]
    pub engaged: bool,
    #[serde(default)]
    pub fallbacks: Vec<FallbackReason>,
    /// It cannot block or stall a critical request.
    #[serde(default)]
    pub harmless: bool,
    /// The entries with `failurePolicy: Ignore`.
    #[serde(default, rename = "failOpen", skip_serializing_if = "Vec::is_empty")]
    pub fail_open: Vec<String>,
    /// The namespaces that `rescue` has made critical.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub rescued: BTreeSet<String>,
}

impl Protection {
    /// A name stands for both kinds, and most vendors have only one. So a missing one is listed
    /// only where the other is missing too, and then once.
    pub(super) fn of(
        Planned { key, status, warnings, waits, .. }: Planned,
        cluster: &Configurations,
    ) -> Option<Self> {
        let kind = (status.state != State::Missing).then_some(key.phase);
        let is_any_there = Key::both(&key.name).iter().any(|key| cluster.contains_key(key));
        let is_listed = kind.is_some() || !is_any_there && key.phase == Phase::Validating;
        is_listed.then(|| Self { warnings, waits, ..Self::new(kind, key.name, status) })
    }

    pub(super) fn new(
        kind: Option<Phase>,
        configuration: String,
        Status { state, why }: Status,
    ) -> Self {
        Self {
            kind,
            configuration,
            state,
            why: excerpt(&why, 1000),
            warnings: Vec::new(),
            waits: Vec::new(),
            mode: None,
            stage: None,
            lifeline: None,
            engaged: false,
            fallbacks: Vec::new(),
            harmless: false,
            fail_open: Vec::new(),
            rescued: BTreeSet::new(),
        }
    }

    pub fn is_fine(&self) -> bool {
        matches!(self.state, State::Protected | State::Observed)
    }

    pub(super) fn key(&self) -> Key {
        Key { phase: self.kind.unwrap_or(Phase::Validating), name: self.configuration.clone() }
    }
}
