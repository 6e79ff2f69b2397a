//! From each configuration's mode and evidence to what the plan is asked for.

use std::collections::BTreeMap;

use super::canary::CanaryPlan;
use super::engagement::Standby;
use super::evidence::Evidence;
use super::fallbacks::{self, Doubt};
use super::reverts::Reverts;
use super::selection::Choices;
use super::{Inputs, Records, intents};
use crate::k8s::installation::OwnInstallation;
use crate::model::Key;
use crate::model::annotations::{Maker, Mode};
use crate::model::standby::{Fallback, FallbackReason};
use crate::plan::{Desired, Intent, Skip, State, Status, TwinSpec};

#[derive(Default)]
pub struct ProtectionMemory {
    pub reverts: BTreeMap<Key, Reverts>,
    each: BTreeMap<Key, (Option<Standby>, Doubt)>,
}

pub struct Sources<'a> {
    pub choices: &'a Choices,
    pub records: &'a Records,
    pub specs: BTreeMap<Key, TwinSpec>,
    pub evidence: &'a BTreeMap<Key, Evidence>,
    pub canary: &'a CanaryPlan,
    pub route_holds: &'a BTreeMap<Key, Status>,
    pub fingerprint: &'a str,
}

pub struct Decided {
    pub desired: Desired,
    /// What the canary should hold.
    pub to_store: Vec<Fallback>,
    /// Those, and the ones that are stored still.
    pub in_force: BTreeMap<Key, Vec<Fallback>>,
}

const REVOKED: &str = "the guard's ClusterRole or its binding is gone, so every request goes to the webhook; restore it, or finish the uninstall with `webhook-guard release --all`";

pub fn decide(inputs: &Inputs<'_>, sources: Sources<'_>, memory: &mut ProtectionMemory) -> Decided {
    let Sources { choices, records, specs, canary, fingerprint, .. } = sources;
    let stamp = canary.stamp_in_force;
    let mut desired = Desired::default();
    let mut to_store = Vec::new();
    let mut in_force = BTreeMap::new();
    desired
        .intents
        .extend(records.iter().map(|(key, it)| (key.clone(), intents::unlisted(it, stamp))));
    let strays = intents::strays(inputs).filter(|key| stamp.is_some() && !specs.contains_key(key));
    desired.intents.extend(strays.map(|key| (key, Intent::Release(Skip::Leave))));
    memory.each.retain(|key, _| specs.contains_key(key));
    for (key, spec) in specs {
        let (Some(&choice), (standby, doubt)) =
            (choices.get(&key), memory.each.entry(key.clone()).or_default())
        else {
            continue;
        };
        let evidence = sources.evidence.get(&key);
        let record = records.get(&key);
        let stored: Vec<_> = canary.shared.fallbacks.iter().filter(|it| it.is_for(&key)).collect();
        let mut fallbacks: Vec<_> = stored.iter().copied().cloned().collect();
        if let (Some(live), Some(evidence), Some(_)) =
            (inputs.configurations.get(&key), evidence, stamp)
        {
            let is_contested = choice.mode != Mode::Standby
                && standby.is_none()
                && memory.reverts.get(&key).is_some_and(|it| it.is_contested(inputs.now));
            let case = fallbacks::Case { live, stored, evidence, is_contested, fingerprint };
            let next = fallbacks::next(inputs, &case, doubt);
            fallbacks.retain(|old| next.iter().all(|it| it.reason != old.reason));
            fallbacks.extend(next.clone());
            to_store.extend(next);
        }
        let is_in_force = stamp.is_some();
        let case = intents::Case {
            key: &key,
            choice,
            spec,
            is_in_force,
            record,
            evidence,
            fallbacks: &fallbacks,
        };
        let (mut intent, undecided) = intents::of(inputs, case, standby);
        // A twin that this guard has already is still repaired, and so is still protection.
        let is_covered = matches!(intent, Intent::Protect(_) | Intent::Cover(_) | Intent::Keep)
            && record.is_some_and(|it| it.made_by == Maker::Guard);
        let hold = canary.hold.as_ref().or(sources.route_holds.get(&key));
        if let Some(hold) = hold.or(undecided.as_ref().filter(|_| !is_covered)) {
            intent = intent.on_hold();
            desired.holds.extend((!is_covered).then(|| (key.clone(), hold.clone())));
        }
        if let Some(OwnInstallation::Revoked(_)) = inputs.published.installation {
            desired.holds.insert(key.clone(), State::Refused.because(REVOKED));
        }
        if canary.shared.released.contains(&key.to_string()) {
            desired.skipped.insert(key.clone());
        }
        if fallbacks.iter().any(|it| it.reason == FallbackReason::Contested) {
            desired.contested.insert(key.clone());
        }
        desired.intents.insert(key.clone(), intent);
        in_force.insert(key, fallbacks);
    }
    Decided { desired, to_store, in_force }
}
