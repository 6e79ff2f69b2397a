//! Gathers each configuration's facts, takes the state machine's step, and asks the plan for the result.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evidence::Evidence;
use super::findings::{self, FallbackRemoval};
use super::reverts::Reverts;
use super::selection::{Choice, Choices};
use super::{Inputs, TwinStates};
use crate::admission::Operation;
use crate::controller::tasks::surveyor::SurveyResult;
use crate::k8s::installation::OwnInstallation;
use crate::model::annotations;
use crate::model::conditions::CONDITION;
use crate::model::installation::Installation;
use crate::model::ownership::Ownership;
use crate::model::stage::Stage;
use crate::model::standby::{Fallback, FallbackReason, Shared};
use crate::model::twin_state::{Maker, Mode, Scope, TwinState};
use crate::model::{Configuration, Entry, Key};
use crate::plan::Health;
use crate::plan::{
    self, Access, Actor, Current, Desired, EntryFacts, Facts, Intent, Reach, Skip, State, Status,
    TwinSpec,
};
use crate::policy::{Override, Patterns};
use crate::text::digest;

#[derive(Default)]
pub struct DesiredMemory {
    pub reverts: BTreeMap<Key, Reverts>,
    current: BTreeMap<Key, Current>,
    removals: BTreeMap<Key, BTreeMap<String, FallbackRemoval>>,
}

pub struct Sources<'a> {
    pub choices: &'a Choices,
    /// Those that this guard answers for.
    pub twin_states: &'a TwinStates,
    pub all_twin_states: &'a TwinStates,
    pub surveyed: &'a SurveyResult,
    pub evidence: &'a BTreeMap<Key, BTreeMap<String, Evidence>>,
    pub shared: &'a Shared,
    /// `None` while another replica's config is in force.
    pub stamp: Option<i64>,
    pub fingerprint: &'a str,
    /// Why nothing new may be protected: at all, and for single configurations.
    pub hold: Option<&'a Status>,
    pub route_holds: &'a BTreeMap<Key, Status>,
}

#[derive(Default)]
pub struct Decisions {
    pub desired: Desired,
    /// What the replicas should remember.
    pub to_store: Vec<Fallback>,
    /// The fallbacks in `to_store`, and those that are still stored.
    pub in_force: BTreeMap<Key, Vec<Fallback>>,
    pub stages: BTreeMap<Key, Stage>,
}

const REVOKED: &str = "the guard's ClusterRole or its binding is gone, so every request goes to the webhook; restore it, or finish the uninstall with `webhook-guard release --all`";

pub fn decide(
    inputs: &Inputs<'_>,
    sources: &Sources<'_>,
    specs: BTreeMap<Key, TwinSpec>,
    memory: &mut DesiredMemory,
) -> Decisions {
    let mut decisions = Decisions::default();
    let intents = &mut decisions.desired.intents;
    intents.extend(
        sources
            .twin_states
            .iter()
            .map(|(key, twin_state)| (key.clone(), unlisted(twin_state, sources.stamp))),
    );
    let strays = strays(inputs, sources.all_twin_states)
        .filter(|key| sources.stamp.is_some() && !specs.contains_key(key));
    intents.extend(strays.map(|key| (key, Intent::Release(Skip::Leave))));
    memory.current.retain(|key, _| specs.contains_key(key));
    memory.removals.retain(|key, _| specs.contains_key(key));

    for (key, spec) in specs {
        let known = (
            inputs.configurations.get(&key),
            sources.choices.get(&key),
            sources.evidence.get(&key),
        );
        let intent = match known {
            (Some(live), Some(&choice), Some(evidence)) => {
                let twin_state = sources.twin_states.get(&key);
                Case { inputs, sources, live, choice, evidence, twin_state }.decide(
                    spec,
                    memory,
                    &mut decisions,
                )
            }
            // The plan says that it is missing, and removes any twin.
            _ => Intent::Protect(Arc::new(spec)),
        };
        if let Some(OwnInstallation::Revoked(_)) = inputs.published.installation {
            decisions.desired.holds.insert(key.clone(), State::Refused.because(REVOKED));
        }
        if sources.shared.released.contains(&key.to_string()) {
            decisions.desired.skipped.insert(key.clone());
        }
        decisions.desired.intents.insert(key, intent);
    }
    decisions
}

/// One configuration that exists, and that the guard protects.
struct Case<'a> {
    inputs: &'a Inputs<'a>,
    sources: &'a Sources<'a>,
    live: &'a Configuration,
    choice: Choice,
    evidence: &'a BTreeMap<String, Evidence>,
    twin_state: Option<&'a TwinState>,
}

impl Case<'_> {
    fn decide(
        &self,
        mut spec: TwinSpec,
        memory: &mut DesiredMemory,
        decisions: &mut Decisions,
    ) -> Intent {
        let key = &self.live.key;
        let now = self.inputs.now;
        let any_twin_state = self.sources.all_twin_states.get(key);
        let is_shipped =
            Ownership::of(&self.inputs.configurations, self.live, any_twin_state).ships_the_split();
        let fallbacks = self.fallbacks(is_shipped, memory, &mut decisions.to_store);
        let facts = self.facts(&spec.settings.scope, is_shipped, &fallbacks);
        decisions.in_force.insert(key.clone(), fallbacks);

        let current =
            memory.current.entry(key.clone()).or_insert_with(|| Current::new(self.twin_state, now));
        current.observe(self.twin_state, &facts, now);
        let next = plan::step(current, &facts, now);
        let stage = next.position.stage;
        spec.position = next.position;
        spec.settings.lifeline.is_copied = facts.is_copied;
        if next.ends_rescue {
            spec.settings.scope.end_rescue();
        }

        let hold = self.hold(&facts, stage);
        let stored = self
            .twin_state
            .filter(|twin_state| twin_state.made_by == Maker::Guard)
            .map(|twin_state| twin_state.position.stage);
        let stage = if hold.is_some() { stored.unwrap_or_default() } else { stage };
        let is_fighting =
            !is_shipped && memory.reverts.get(key).is_some_and(|reverts| reverts.is_fighting(now));
        decisions
            .desired
            .shortfalls
            .extend(self.shortfall(&facts, stage, is_fighting).map(|status| (key.clone(), status)));
        decisions.stages.insert(key.clone(), stage);
        let Some(hold) = hold else { return Intent::Protect(Arc::new(spec)) };
        // An existing twin is still repaired during a hold, so it counts as protection. On standby
        // that is so only if the hold is temporary.
        let is_covered = stored.is_some_and(|stage| {
            stage == Stage::Split || !facts.is_permanent() && hold.state == State::Pending
        });
        decisions.desired.holds.extend((!is_covered).then(|| (key.clone(), hold)));
        Intent::Cover(Arc::new(spec))
    }

    /// The fallbacks that apply now. Only a replica whose config is in force may change them.
    fn fallbacks(
        &self,
        is_shipped: bool,
        memory: &mut DesiredMemory,
        to_store: &mut Vec<Fallback>,
    ) -> Vec<Fallback> {
        let Self { inputs, sources, live, evidence, .. } = *self;
        let stored = Vec::from_iter(
            sources.shared.fallbacks.iter().filter(|fallback| fallback.is_for(&live.key)),
        );
        let mut in_force = Vec::from_iter(stored.iter().copied().cloned());
        if sources.stamp.is_some() {
            let is_contested =
                self.twin_state.is_some_and(|twin_state| twin_state.position.stage == Stage::Split)
                    && memory
                        .reverts
                        .get(&live.key)
                        .is_some_and(|reverts| reverts.is_contested(inputs.now));
            let fingerprint = sources.fingerprint;
            let case =
                findings::Case { live, stored, evidence, is_shipped, is_contested, fingerprint };
            let next =
                findings::next(inputs, &case, memory.removals.entry(live.key.clone()).or_default());
            in_force.retain(|old| {
                next.iter().all(|new| (new.reason, &new.entry) != (old.reason, &old.entry))
            });
            in_force.extend(next.clone());
            to_store.extend(next);
        }
        in_force
    }

    fn facts(&self, scope: &Scope, is_shipped: bool, fallbacks: &[Fallback]) -> Facts {
        let Inputs { config, published, seed, wall_clock, .. } = self.inputs;
        let has = |reason| fallbacks.iter().any(|fallback| fallback.reason == reason);
        let of_entry = |entry: &Entry| {
            let Evidence { health, access, .. } = self.evidence.get(&entry.name)?.clone();
            let locks_out = |fallback: &Fallback| {
                fallback.reason == FallbackReason::CannotCall
                    && fallback.entry.iter().all(|name| *name == entry.name)
            };
            let access =
                if fallbacks.iter().any(locks_out) { Access::OnlyApiserver } else { access };
            let mut overrides =
                config.overrides.iter().filter(|lifting| !lifting.is_expired(*wall_clock));
            let has_override =
                overrides.any(|lifting| can_apply(lifting, &self.live.key, entry, scope));
            Some((entry.name.clone(), EntryFacts { health, access, has_override }))
        };
        Facts {
            actor: Actor::Replica(digest(seed, 8)),
            mode: self.choice.mode,
            is_shipped,
            is_contested: has(FallbackReason::Contested),
            is_copied: has(FallbackReason::ConditionCopied),
            reach: match published.reach.verdict(config.cluster.address().as_ref()) {
                // Earlier results were for the old address, so assume that the new one is not
                // reached.
                Reach::Untried if self.has_moved() => Reach::Lost,
                // A working webhook would be skipped if the guard were out of reach, so that must be known afresh.
                Reach::Reached if published.reach.is_stale && self.may_work() => Reach::Untried,
                reach => reach,
            },
            entries: self.live.entries.iter().filter_map(of_entry).collect(),
            calm: config.cluster.disengage_after.0,
        }
    }

    fn may_work(&self) -> bool {
        self.choice.mode == Mode::Standby
            && self.evidence.values().all(|evidence| !matches!(evidence.health, Health::Failing(_)))
    }

    /// Whether the twin leads to a guard at another address than the config has now.
    fn has_moved(&self) -> bool {
        let address = self.inputs.config.cluster.address();
        self.twin_state.is_some_and(|twin_state| {
            twin_state.calls_guard() && twin_state.settings.address != address
        })
    }

    /// Why the step may not be taken yet.
    fn hold(&self, facts: &Facts, stage: Stage) -> Option<Status> {
        let Sources { hold, route_holds, stamp, .. } = self.sources;
        let awaits_split =
            facts.is_permanent() && matches!(stage, Stage::Resting | Stage::Overriding);
        let why = match facts.unknown() {
            _ if let Some(hold) = hold.or(route_holds.get(&self.live.key)) => {
                return Some(hold.clone());
            }
            _ if self.choice.is_undecided => "the guard is working out which requests it can block",
            _ if stamp.is_none() => "another config is in force",
            _ if stage == Stage::Split && self.has_moved() && facts.reach != Reach::Reached => {
                "the apiserver has not reached the guard at its new address"
            }
            // These two end in a moment, so no twin is written for the time in between.
            _ if awaits_split && facts.reach == Reach::Untried => {
                "the guard is finding out whether the apiserver reaches it"
            }
            Some(why) if awaits_split && facts.reach == Reach::Reached => why,
            _ => return None,
        };
        Some(State::Pending.because(why))
    }

    /// What is reported instead of `protected`.
    fn shortfall(&self, facts: &Facts, stage: Stage, is_fighting: bool) -> Option<Status> {
        let SurveyResult { survey, cycles, .. } = self.sources.surveyed;
        let key = &self.live.key;
        let config = self.inputs.config;
        let need = if stage == Stage::Split { None } else { survey.lifelines.get(key) };
        let has_lifeline = config
            .cluster
            .listed(&key.name)
            .and_then(|protect| protect.lifeline)
            .unwrap_or(config.cluster.lifeline);
        let is_resting = matches!(stage, Stage::Resting | Stage::Overriding);
        let tried = self.inputs.published.refusals.get(key);
        Some(match &self.inputs.published.reach.last {
            _ if is_resting && let Some(Some(why)) = tried => State::Refused.because(format!("in an outage the guard could not engage (let critical requests past it), as a dry run shows: {why}")),
            _ if is_resting && tried.is_none() && self.inputs.is_policed() => State::Pending.because("the guard is trying whether admission policies would allow its writes in an outage"),
            _ if facts.is_contested || is_fighting => State::Contested.because("its owner keeps removing the guard's match condition"),
            Some(Err(why)) if facts.is_permanent() && stage != Stage::Split => {
                State::NeverReached.because(format!("it is not split, since {why}"))
            }
            _ if cycles.iter().any(|cycle| cycle.configurations.contains(&key.name)) => {
                State::Partial.because("it and another webhook would keep each other from starting")
            }
            _ if need.is_some() && !has_lifeline => {
                State::Partial.because("`lifeline` is off for it, so after the loss of every pod it would keep the guard's own from starting")
            }
            _ if facts.is_copied && let Some(why) = need.and_then(|need| need.without_pods()) => State::Partial.because(why),
            _ if !stage.is_engaged() && stage != Stage::Split && let Some(why) = facts.unknown() => State::Pending.because(why),
            _ => return None,
        })
    }
}

/// For a twin whose original the config does not protect.
fn unlisted(twin_state: &TwinState, stamp: Option<i64>) -> Intent {
    stamp.filter(|stamp| *stamp >= twin_state.stamp).map_or(Intent::Keep, Intent::Withdraw)
}

/// Originals with a condition of this guard's and no twin that can be read, as a restore leaves them.
fn strays(inputs: &Inputs<'_>, all_twin_states: &TwinStates) -> impl Iterator<Item = Key> {
    annotations::originals(&inputs.configurations)
        .filter(|live| Installation::is_asked_about(live, CONDITION, &inputs.config.cluster.name))
        .filter(|live| !all_twin_states.contains_key(&live.key))
        .map(|live| live.key.clone())
}

/// False where no critical request that the entry meets can match the override.
fn can_apply(lifting: &Override, key: &Key, entry: &Entry, scope: &Scope) -> bool {
    let rule = &lifting.rule;
    let matcher = entry.matcher();
    let is_met = |resource: Option<&str>| {
        let is_listed = |operation: &Operation| {
            rule.operations.iter().all(|list| list.matches(operation.as_str()))
        };
        Operation::ALL
            .into_iter()
            .filter(is_listed)
            .any(|operation| matcher.meets(resource, operation))
    };
    let is_any_met = |resources: &Patterns| {
        resources
            .iter()
            .any(|pattern| is_met(pattern.prefix().is_none().then_some(pattern.as_str())))
    };
    lifting.is_for_route(&key.route_name(&entry.name))
        && lifting.overlaps(&scope.rules_for(&entry.client_config))
        && rule.resources.as_ref().map_or_else(|| is_met(None), is_any_met)
}
