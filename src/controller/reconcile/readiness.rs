//! Whether an engagement would work: the writes to try beforehand, and the conditions that a policy must hold.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::Inputs;
use super::desired::Decisions;
use super::reverts::Reverts;
use crate::controller::tasks::holder::Hold;
use crate::controller::tasks::preflight::{Preflight, Preflights};
use crate::model::stage::Stage;
use crate::model::standby::{Shared, is_released};
use crate::model::{Key, annotations};
use crate::plan::{Desired, Intent};
use crate::text::digest;

#[derive(Default)]
pub struct ReadinessMemory {
    /// This replica's dry-run results that have been seen on the canary, and when they were last
    /// seen.
    told: BTreeMap<Key, (Option<String>, Instant)>,
    lapses: u64,
}

/// Replicas try at different times, so one whose result was overwritten waits this long to tell it again.
const RETELL: Duration = Duration::from_secs(10);

/// The dry runs to make: one for each configuration on standby that is not engaged.
pub fn preflights(inputs: &Inputs<'_>, decisions: &Decisions, desired: &Desired) -> Preflights {
    let cluster = &inputs.configurations;
    let judges =
        inputs.watched.policies.iter().filter(|(_, policy)| policy.judges_configurations());
    let policies = digest(
        &judges
            .map(|(_, policy)| format!("{} {}", policy.metadata.uid, policy.metadata.generation))
            .join(" "),
        12,
    );
    let preflight = |(key, intent): (&Key, &Intent)| {
        let (Intent::Protect(spec), Some(Stage::Resting | Stage::Overriding)) =
            (intent, decisions.stages.get(key))
        else {
            return None;
        };
        let keys = [key.clone(), annotations::twin_key(key)];
        let pair: BTreeMap<_, _> = keys
            .into_iter()
            .filter_map(|key| Some((key.clone(), cluster.get(&key)?.clone())))
            .collect();
        let versions = pair.values().map(|live| &live.resource_version).join(" ");
        let version = format!("{policies} {} {versions}", spec.stamp);
        Some((key.clone(), Preflight { version, pair, spec: spec.clone() }))
    };
    let all = desired.intents.iter().filter_map(preflight);
    if desired.ca_bundle.is_none() || desired.is_released {
        return Preflights::default();
    }
    Preflights {
        all: all.collect(),
        repeats: inputs.is_policed(),
        ca_bundle: desired.ca_bundle.clone(),
        seed: desired.seed.clone(),
    }
}

impl ReadinessMemory {
    /// Merges this replica's dry-run results into the stored `Shared::refused`.
    pub fn refused(
        &mut self,
        inputs: &Inputs<'_>,
        stored: &Shared,
        decisions: &Decisions,
    ) -> BTreeMap<String, String> {
        let covered = BTreeSet::from_iter(decisions.stages.keys().map(Key::to_string));
        let mut refused = stored.refused.clone();
        for (key, result) in &inputs.published.refusals {
            let name = key.to_string();
            if refused.get(&name) == result.as_ref() {
                self.told.insert(key.clone(), (result.clone(), inputs.now));
            } else if self
                .told
                .get(key)
                .is_none_or(|(told, at)| told != result || inputs.now >= *at + RETELL)
            {
                refused.remove(&name);
                refused.extend(result.clone().map(|why| (name, why)));
            }
        }
        refused.retain(|name, _| covered.contains(name));
        self.told.retain(|key, _| decisions.stages.contains_key(key));
        refused
    }

    /// Chooses the configurations whose condition a policy should keep in place. One stays chosen
    /// while it is protected, because the policy hides whether its owner still removes the
    /// condition.
    pub fn hold(
        &mut self,
        inputs: &Inputs<'_>,
        stored: &Shared,
        decisions: &Decisions,
        (reverts, reverted): (&BTreeMap<Key, Reverts>, &[Key]),
    ) -> (BTreeSet<String>, Hold) {
        let cluster = &inputs.configurations;
        let was_held = |key: &Key| stored.held.contains(&key.to_string());
        let is_held = |key: &&Key| {
            (was_held(key) || reverts.get(key).is_some_and(|reverts| reverts.recur(inputs.now)))
                && cluster.get(key).is_some_and(|live| !is_released(cluster, live))
        };
        let held = Vec::from_iter(decisions.stages.keys().filter(is_held));
        self.lapses += u64::from(reverted.iter().any(was_held));
        let mut hold = Hold {
            version: inputs.published.policy_version,
            lapses: self.lapses,
            ..Hold::default()
        };
        for key in &held {
            hold.configurations.entry(key.phase).or_default().insert(key.name.clone());
        }
        (held.iter().map(ToString::to_string).collect(), hold)
    }
}
