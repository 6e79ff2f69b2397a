//! From the cluster's state and the wanted state to the next writes. No I/O.
//!
//! One invariant orders everything: **the twin covers whatever the live condition excludes.** So
//! the twin is written first and deleted last, and is narrowed only once the original has changed.
//! Each write is conditional on the version that was read, and there is one write a configuration,
//! so it is safe to stop after any of them, and for several planners to run at once.

mod pair;
mod step;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::budget;
use super::marks::{self, Maker, Settings};
use crate::k8s::{Configuration, Key, Snapshot};

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// By the original's key. Whatever is not listed is left alone.
    pub intents: BTreeMap<Key, Intent>,
    /// The guard's CAs, in base64. Where `None`, a twin keeps those it has.
    pub ca_bundle: Option<String>,
    /// Random. New tokens are derived from it, which keeps the plan pure.
    pub seed: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    Protect(Arc<Claim>),
    /// Repair what exists, by the twin's own record, and start nothing.
    Keep,
    /// As `Keep`, but where a condition has lost its twin, make one by this claim.
    Cover(Arc<Claim>),
    /// Add no condition, and keep a twin only for those that are there.
    BackOff(Basis),
    /// Release it for the config with this stamp, having first told replicas with older ones.
    Withdraw(i64),
    Release(Skip),
}

/// What shapes the twin of a contested configuration.
#[derive(Clone, Debug, PartialEq)]
pub enum Basis {
    /// As under `Protect`.
    Claim(Arc<Claim>),
    /// As under `Cover`.
    Stopgap(Arc<Claim>),
    /// As under `Keep`.
    Record,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub made_by: Maker,
    pub guard: Option<String>,
    pub stamp: i64,
    pub settings: Settings,
}

/// What becomes of the annotation that keeps guards away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    Set,
    Clear,
    Leave,
}

/// Where one configuration stands, and its next write.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub key: Key,
    pub state: State,
    pub why: String,
    pub write: Option<Write>,
    /// What deserves a warning though the state is as wanted.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Protected,
    /// Writes are under way.
    Pending,
    Observed,
    NeverReached,
    Contested,
    Released,
    Missing,
    Refused,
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

pub fn plan(cluster: &Snapshot, wanted: &Wanted) -> Vec<Step> {
    // Twins that are not ours to write share the time budget too.
    let twinned = cluster.values().filter_map(|twin| marks::original_key(twin));
    let keys: BTreeSet<_> = wanted.intents.keys().cloned().chain(twinned).collect();
    let target_for = |key: Key| {
        pair::Target::new(cluster, wanted.intents.get(&key).unwrap_or(&Intent::Keep), key, wanted)
    };
    let mut targets: Vec<_> = keys.into_iter().map(target_for).collect();
    let overruns = budget::fit(
        &mut targets.iter_mut().filter_map(|target| target.twin.as_mut()).collect::<Vec<_>>(),
    );

    targets.retain(|target| wanted.intents.contains_key(&target.key));
    let with_overruns = |mut step: Step| {
        let twin = marks::twin_key(&step.key);
        step.warnings.extend(
            overruns
                .iter()
                .filter(|overrun| overrun.twins.contains(&twin))
                .map(|overrun| overrun.text.clone()),
        );
        step
    };
    targets.into_iter().map(|target| with_overruns(target.next_step(cluster))).collect()
}

/// Every write that the plan would make if nobody else wrote, the cluster after them, and the last steps.
pub fn rehearse(cluster: &Snapshot, wanted: &Wanted) -> (Vec<Write>, Snapshot, Vec<Step>) {
    let (mut cluster, mut writes) = (cluster.clone(), Vec::new());
    for _ in 0..MAX_ROUNDS {
        let next: Vec<_> =
            plan(&cluster, wanted).into_iter().filter_map(|step| step.write).collect();
        if next.is_empty() {
            break;
        }
        next.iter().for_each(|write| write.pretend(&mut cluster));
        writes.extend(next);
    }
    let steps = plan(&cluster, wanted);
    (writes, cluster, steps)
}

/// No change takes more than four writes; the rest is room for conflicts.
pub const MAX_ROUNDS: usize = 12;

impl Intent {
    /// What is left of it while nothing new may be protected.
    pub fn on_hold(self) -> Self {
        match self {
            Self::Protect(claim) => Self::Cover(claim),
            other => other,
        }
    }

    /// What is left of it while the owner keeps removing the condition.
    pub fn contested(self) -> Self {
        match self {
            Self::Protect(claim) => Self::BackOff(Basis::Claim(claim)),
            Self::Cover(claim) => Self::BackOff(Basis::Stopgap(claim)),
            Self::Keep => Self::BackOff(Basis::Record),
            Self::BackOff(_) | Self::Withdraw(_) | Self::Release(_) => self,
        }
    }
}

impl Write {
    pub fn pretend(&self, cluster: &mut Snapshot) {
        match self.action {
            Action::Delete => cluster.remove(&self.object.key),
            Action::Create | Action::Update => {
                cluster.insert(self.object.key.clone(), Arc::new(self.object.clone()))
            }
        };
    }
}

impl State {
    pub fn label(self) -> &'static str {
        match self {
            Self::Protected => "protected",
            Self::Pending => "pending",
            Self::Observed => "observed",
            Self::NeverReached => "never-reached",
            Self::Contested => "contested",
            Self::Released => "released",
            Self::Missing => "missing",
            Self::Refused => "refused",
        }
    }
}
