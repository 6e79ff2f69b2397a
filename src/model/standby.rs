//! What replicas store in order to agree on standby. Later releases must go on reading all of it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::annotations::{self, Canary, SHARED, SKIP};
use super::annotations::{Unreadable, WITNESS};
use super::installation::Installation;
use super::{Configuration, Configurations, Key};
use crate::admission::Phase;
use crate::policy::Installed;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    pub format: u32,
    /// The random value from which every replica derives the same token for a twin.
    pub seed: String,
    pub fallbacks: Vec<Fallback>,
    /// What `release NAME` has released, as [`Key`] prints it. An owner's sync may strip the annotation.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub released: BTreeSet<String>,
    /// The guard's installation, so that `render` can put its check into a condition.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installation: Option<Installation>,
    /// The CNIs and platforms that were detected. `None` until a replica has looked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<Installed>,
    /// The configurations whose condition an admission policy keeps in place.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub held: BTreeSet<String>,
    /// Why the apiserver would refuse to engage each of these, for `drill`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub refused: BTreeMap<String, String>,
}

/// Why one configuration may not be split for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    pub kind: Phase,
    pub configuration: String,
    pub reason: FallbackReason,
    /// The one entry that it is about, where it is not about all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<String>,
    /// The guard's failure, or the policy that holds the copy.
    pub detail: String,
    /// The configuration's UID, and below it the config's fingerprint, when this was found.
    pub uid: String,
    pub fingerprint: String,
    /// Probes did not show the failure, so only an answer to a real request can clear it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hidden_from_probes: bool,
    /// A replica can call the webhook, and will drop this unless another objects.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub doubted: bool,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::AsRefStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FallbackReason {
    Contested,
    CannotCall,
    ConditionCopied,
}

/// The annotation of a witness configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Witnesses {
    pub format: u32,
    pub guard: String,
    /// A counter for each witness. Raising it makes the apiserver open a new TLS connection.
    pub epochs: BTreeMap<String, u8>,
    /// By witness: the Unix time until which some replica wants it.
    #[serde(default)]
    pub wanted_until: BTreeMap<String, i64>,
}

/// No webhook serves this path, so a test call to it has no side effects.
pub const UNUSED_PATH: &str = "/webhook-guard-witness";

impl Shared {
    /// What each guard in the cluster has stored.
    pub fn all(cluster: &Configurations) -> impl Iterator<Item = Self> {
        Canary::all(cluster).filter_map(|(_, live)| annotations::read(live, SHARED).ok())
    }

    /// What some guard has found installed, for whoever cannot read the evidence.
    pub fn installed(cluster: &Configurations) -> Installed {
        Self::all(cluster).find_map(|shared| shared.installed).unwrap_or_default()
    }
}

/// Whether guards leave it alone.
pub fn is_released(cluster: &Configurations, live: &Configuration) -> bool {
    live.annotations.contains_key(SKIP)
        || Shared::all(cluster).any(|shared| shared.released.contains(&live.key.to_string()))
}

impl Fallback {
    pub fn is_for(&self, key: &Key) -> bool {
        self.kind == key.phase && self.configuration == key.name
    }
}

impl Witnesses {
    /// A release that reads only format 1 would keep a witness for every webhook, so it must leave these alone.
    pub const FORMAT: u32 = 2;

    pub fn read(live: &Configuration) -> Result<Self, Unreadable> {
        annotations::parse_versioned(annotations::text(live, WITNESS)?, Self::FORMAT)
    }

    /// Like the canary, it sorts before any dead webhook.
    pub fn key(guard: &str, phase: Phase) -> Key {
        Key { phase, name: format!("0--{guard}-witness") }
    }
}
