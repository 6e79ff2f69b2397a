//! The settings of each twin: what is critical, which webhooks may start past it, and its lifeline.

use std::collections::{BTreeMap, BTreeSet};

use super::selection::{Choice, Choices};
use super::{Inputs, TwinStates, survey};
use crate::k8s::installation::OwnInstallation;
use crate::model::coverage::PEERS;
use crate::model::installation::Installation;
use crate::model::twin_state::{Maker, Mode, Scope, Settings, TwinState};
use crate::model::{Configuration, Configurations, Key};
use crate::plan::TwinSpec;
use crate::policy::Installed;

/// One for each configuration that is more than observed. The state machine has yet to give each its position.
///
/// `stamp` is `None` where another config is in force, or none yet.
pub fn of(
    inputs: &Inputs<'_>,
    originals: &Configurations,
    (choices, own_twin_states): (&Choices, &TwinStates),
    all_twin_states: &TwinStates,
    installed: &Installed,
    stamp: Option<i64>,
) -> BTreeMap<Key, TwinSpec> {
    let survey = &inputs.published.surveyed.survey;
    let bound = survey::bound(inputs);
    let coverage = inputs.config.coverage();
    let is_rescued = |original: &Configuration| {
        all_twin_states.get(&original.key).is_some_and(TwinState::is_rescued_by_name)
    };
    let webhook_namespaces =
        coverage.webhook_namespaces(originals.values().map(|original| &**original), is_rescued);
    let exists = |namespace: &String| {
        if inputs.services.has_any_in(namespace) {
            return Some(true);
        }
        let (asked, listed) = inputs.watched.namespaces.as_ref()?;
        asked.include(namespace).then(|| listed.contains_key(namespace))
    };
    let spec = |(key, choice): (&Key, &Choice)| {
        let original = originals.get(key);
        let stored = own_twin_states.get(key).map(|twin_state| &twin_state.settings.scope);
        let rule = stored.and_then(|scope| scope.rules.list.iter().find(|rule| rule.name == PEERS));
        // A replica that has just started must not take away what another has seen.
        let was_critical = |name: &str| {
            rule.iter().flat_map(|rule| &rule.namespaces).any(|pattern| pattern.names(name))
        };
        let mut peers =
            original.map(|original| webhook_namespaces.gated_by(original)).unwrap_or_default();
        peers.retain(|namespace| exists(namespace).unwrap_or_else(|| was_critical(namespace)));
        let installation = match &inputs.published.installation {
            // Keep the known installation. Otherwise a twin that is recreated now would drop the
            // check from its condition.
            None | Some(OwnInstallation::Unknown) => {
                let asked = originals
                    .get(key)
                    .into_iter()
                    .flat_map(|original| &original.entries)
                    .flat_map(Installation::all_in);
                let mut known =
                    stored.and_then(|scope| scope.installation.clone()).into_iter().chain(asked);
                known.find(|known| known.guard == inputs.config.cluster.name)
            }
            Some(own) => own.in_force().cloned(),
        };
        let mut scope =
            Scope { per_entry: true, installation, ..coverage.scope(&key.name, installed, &peers) };
        if let Some(original) = original {
            scope.rescued = own_twin_states
                .get(key)
                .map(|twin_state| rescued(twin_state, original, &scope))
                .unwrap_or_default();
            scope.allowed = stored.map(|stored| stored.allowed.clone()).unwrap_or_default();
            scope.starting = survey.rings.starting(original, &coverage, &bound, |service| {
                inputs.services.has_no_pod(service)
            });
        }
        let lifeline = survey.lifeline(&coverage, key, installed);
        let cluster = &inputs.config.cluster;
        let spec = TwinSpec {
            made_by: Maker::Guard,
            guard: Some(cluster.name.clone()),
            stamp: stamp.unwrap_or(0),
            settings: Settings {
                mode: choice.mode,
                ..cluster.settings(&key.name, scope, lifeline)
            },
            position: Default::default(),
        };
        (key.clone(), spec)
    };
    let protected = choices.iter().filter(|(_, choice)| choice.mode != Mode::Observe);
    protected.map(spec).collect()
}

/// A guard that takes over from `rescue NAME` also keeps the webhook's own namespace, until it recovers.
fn rescued(twin_state: &TwinState, original: &Configuration, scope: &Scope) -> BTreeSet<String> {
    let stored = &twin_state.settings.scope;
    let mut rescued = stored.rescued.clone();
    if twin_state.made_by == Maker::Rescue && stored.own_namespace {
        rescued.extend(scope.uncovered_namespaces(original));
    }
    rescued
}
