//! What a guard would let past each entry, at rest and in an outage. `plan` decides both.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::analysis::Survey;
use crate::analysis::hook::Hook;
use crate::model::annotations::{Canary, INLINED};
use crate::model::coverage::Coverage;
use crate::model::ownership::Ownership;
use crate::model::standby::{FallbackReason, Shared, is_released};
use crate::model::twin_state::{Maker, Mode, Scope, Settings, TwinState};
use crate::model::{Configuration, Key, Snapshot};
use crate::plan::{self, Access, Current, EntryFacts, Facts, Health, TwinSpec};
use crate::policy::Rules;

pub struct Guard {
    pub coverage: Coverage,
    /// The settings come from a config file that is assumed to be in force, not from the cluster.
    pub is_given: bool,
    /// The guard stays dead throughout the drill.
    pub is_down: bool,
    protected: BTreeMap<Key, Protected>,
    /// The configurations that the guard covers but cannot fully protect, each with the reason.
    pub shortfalls: BTreeMap<Key, String>,
    /// By configuration: how the apiserver refused a running guard's dry run.
    pub refused: BTreeMap<String, String>,
}

struct Protected {
    at_rest: Scope,
    in_an_outage: Scope,
    is_inline: bool,
}

impl Guard {
    pub fn new(snapshot: &Snapshot, given: Option<&Coverage>) -> Self {
        let stored = Coverage::stored(&snapshot.configurations).map(|(coverage, _)| coverage);
        let survey = given
            .or(stored.as_ref())
            .map(|coverage| Survey::of(snapshot, coverage))
            .unwrap_or_default();
        Self::surveyed(snapshot, given, &survey, &survey.rings.bound_in(snapshot))
    }

    pub fn surveyed(
        snapshot: &Snapshot,
        given: Option<&Coverage>,
        survey: &Survey,
        bound: &BTreeSet<String>,
    ) -> Self {
        let cluster = &snapshot.configurations;
        let stored = if given.is_none() { Coverage::stored(cluster) } else { None };
        let (stored, canary) = stored.unzip();
        let installed = &snapshot.installed;
        let coverage = given.cloned().or(stored).unwrap_or_default();
        let originals = Vec::from_iter(snapshot.originals());
        let twin_states = TwinState::all(cluster);
        let webhook_namespaces = coverage.webhook_namespaces(&originals, |original| {
            twin_states.get(&original.key).is_some_and(TwinState::is_rescued_by_name)
        });
        let fallbacks = Vec::from_iter(Shared::all(cluster).flat_map(|shared| shared.fallbacks));

        let refused = BTreeMap::from_iter(Shared::all(cluster).flat_map(|shared| shared.refused));

        let mut protected = BTreeMap::new();
        let mut shortfalls = BTreeMap::new();
        for original in originals.iter().filter(|original| !is_released(cluster, original)) {
            let key = &original.key;
            let is_chosen = |mode: &Mode| {
                *mode != Mode::Observe
                    && (coverage.named(&key.name).is_some() || survey.risky.contains(key))
            };
            let Some(mode) = coverage.mode(&key.name).filter(is_chosen) else { continue };
            let has = |reason| {
                fallbacks.iter().any(|fallback| fallback.is_for(key) && fallback.reason == reason)
            };
            let mut peers = webhook_namespaces.gated_by(original);
            peers.retain(|namespace| snapshot.may_have_namespace(namespace));
            let starting = survey.rings.starting(original, &coverage, bound, |_| true);
            let scope = Scope { starting, ..coverage.scope(&key.name, installed, &peers) };
            let mut lifeline = survey.lifeline(&coverage, key, installed);
            lifeline.is_copied = has(FallbackReason::ConditionCopied)
                || snapshot.policies.iter().any(|(_, policy)| policy.follows(original));
            let spec = TwinSpec {
                made_by: Maker::Guard,
                guard: canary
                    .as_ref()
                    .map(|canary| canary.guard.clone())
                    .or_else(|| twin_states.get(key)?.guard.clone()),
                stamp: i64::MAX,
                settings: Settings { mode, max_wait_ms: u64::MAX, address: None, scope, lifeline },
                position: Default::default(),
            };
            let facts = Facts {
                is_shipped: Ownership::of(cluster, original, twin_states.get(key))
                    .ships_the_split(),
                is_contested: has(FallbackReason::Contested),
                is_copied: spec.settings.lifeline.is_copied,
                ..Facts::new(mode, BTreeMap::new())
            };
            let mut at_rest = stepped(&spec, &facts, original, Health::Working);
            // With no guard running, nothing lets a webhook's own pods past it.
            at_rest.settings.scope.starting.clear();
            let in_an_outage = stepped(&spec, &facts, original, Health::Failing(String::new()));
            let scope_of = |spec: &TwinSpec| spec.twin_state(String::new()).in_force();
            let scopes = Protected {
                at_rest: scope_of(&at_rest),
                in_an_outage: scope_of(&in_an_outage),
                is_inline: mode == Mode::Inline && facts.is_permanent(),
            };
            if let Some(why) =
                plan::refusal(cluster, key, in_an_outage).or(refused.get(&key.to_string()).cloned())
            {
                shortfalls.insert(key.clone(), why);
                continue;
            }
            if facts.is_copied
                && let Some(why) = survey.lifelines.get(key).and_then(|need| need.without_pods())
            {
                shortfalls.insert(key.clone(), why);
            }
            protected.insert(key.clone(), scopes);
        }
        let is_gone =
            Self::has_no_pod(snapshot) || snapshot.installations.values().any(|holds| !holds);
        let is_given = given.is_some();
        Self { coverage, is_given, is_down: is_gone && !is_given, protected, shortfalls, refused }
    }

    /// Whether there is a guard behind a Service, and that has no ready endpoint.
    pub fn has_no_pod(snapshot: &Snapshot) -> bool {
        let mut services = Canary::all(&snapshot.configurations)
            .filter_map(|(canary, _)| canary.address.client_config("", None).service);
        services.any(|service| snapshot.has_no_endpoint(&service))
    }

    pub fn protects_any(&self) -> bool {
        !self.protected.is_empty()
    }

    /// The requests that would skip the entry once the guard runs. `None` if the guard changes
    /// nothing.
    pub fn in_an_outage(&self, hook: &Hook) -> Option<Rules> {
        Some(rules(&self.protected.get(&hook.key())?.in_an_outage, hook))
    }

    /// The requests that a given config would always let skip the entry. `None` if the conditions
    /// in the cluster apply instead.
    pub fn at_rest(&self, hook: &Hook) -> Option<Rules> {
        if !self.is_given {
            return None;
        }
        let protected = self.protected.get(&hook.key())?;
        Some(rules(&protected.at_rest, hook))
    }

    /// Under `inline`, nothing reaches the webhook but through the guard.
    pub fn cuts_off(&self, snapshot: &Snapshot, hook: &Hook) -> bool {
        let live = snapshot.configurations.get(&hook.key());
        let is_inline = live.is_some_and(|live| live.annotations.contains_key(INLINED))
            || self.is_given
                && self.protected.get(&hook.key()).is_some_and(|protected| protected.is_inline);
        self.is_down && is_inline
    }
}

/// The twin that a guard would write next, if the configuration is at rest and all its entries have
/// this health.
fn stepped(spec: &TwinSpec, facts: &Facts, original: &Configuration, health: Health) -> TwinSpec {
    let entry = EntryFacts { health, access: Access::Connects, has_override: false };
    let entries =
        original.entries.iter().map(|listed| (listed.name.clone(), entry.clone())).collect();
    let now = Instant::now();
    let next = plan::step(&Current::new(None, now), &Facts { entries, ..facts.clone() }, now);
    TwinSpec { position: next.position, ..spec.clone() }
}

fn rules(scope: &Scope, hook: &Hook) -> Rules {
    if scope.is_for(&hook.entry) {
        scope.rules_for(&hook.entry.client_config)
    } else {
        Rules::default()
    }
}
