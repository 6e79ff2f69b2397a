//! Which configurations the guard covers, and in which mode: by name, by pattern, or by discovery.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Inputs, TwinStates};
use crate::config::Cluster;
use crate::controller::tasks::surveyor::SurveyResult;
use crate::model::annotations;
use crate::model::conditions::RENDERED;
use crate::model::coverage::names;
use crate::model::installation::Installation;
use crate::model::twin_state::{Maker, Mode, TwinState};
use crate::model::{Configuration, Configurations, Key, inline};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub mode: Mode,
    /// Why discovery did not give it the mode that the config asks for.
    pub note: Option<&'static str>,
    /// It cannot be judged yet, so it is neither protected nor released.
    pub is_undecided: bool,
}

pub type Choices = BTreeMap<Key, Choice>;

const HARMLESS: &str = "it cannot block or stall critical requests";
const PLATFORMS_OWN: &str = "the platform runs it with its control plane";
const RENDERED_FOR_US: &str =
    "the config does not protect it, but what was rendered for it relies on this guard";

/// Other people's configurations, with whatever `inline` did undone.
pub fn originals(cluster: &Configurations, all_twin_states: &TwinStates) -> Configurations {
    let restored = |live: &Configuration| {
        let twin_state = all_twin_states.get(&live.key);
        (live.key.clone(), Arc::new(inline::restore(live, twin_state).original))
    };
    annotations::originals(cluster).map(restored).collect()
}

pub fn choose(
    inputs: &Inputs<'_>,
    originals: &Configurations,
    all_twin_states: &TwinStates,
    surveyed: &SurveyResult,
) -> Choices {
    let cluster = &inputs.config.cluster;
    let plain = |mode| Choice { mode, note: None, is_undecided: false };
    let exact = cluster.protect.iter().filter(|protect| !protect.name.ends_with('*'));
    let mut choices: Choices = exact
        .flat_map(|protect| Key::both(&protect.name).map(|key| (key, plain(protect.mode))))
        .collect();
    for original @ Configuration { key, .. } in originals.values().map(Arc::as_ref) {
        let is_undecided = !surveyed.of.configurations.contains_key(key);
        let discovered = cluster.discovers(&key.name).map(|mode| match mode {
            Mode::Observe => plain(mode),
            _ if original.is_platforms_own() => {
                Choice { note: Some(PLATFORMS_OWN), ..plain(Mode::Observe) }
            }
            _ if is_undecided || surveyed.survey.risky.contains(key) => {
                Choice { is_undecided, ..plain(mode) }
            }
            _ => Choice { note: Some(HARMLESS), ..plain(Mode::Observe) },
        });
        let listed =
            cluster.listed(&key.name).map(|protect| Choice { is_undecided, ..plain(protect.mode) });
        choices.extend(listed.or(discovered).map(|choice| (key.clone(), choice)));
    }
    for live in originals.values() {
        if choices.get(&live.key).is_none_or(|choice| choice.mode == Mode::Observe)
            && relies_on_this_guard(inputs, live, all_twin_states.get(&live.key))
        {
            choices.insert(
                live.key.clone(),
                Choice { note: Some(RENDERED_FOR_US), ..plain(Mode::Standby) },
            );
        }
    }
    choices
}

/// The twins that this guard answers for.
pub fn own_twin_states(inputs: &Inputs<'_>, choices: &Choices, all: &TwinStates) -> TwinStates {
    let is_own = |key: &Key, twin_state: &TwinState| match twin_state.made_by {
        Maker::Guard => twin_state.guard.as_ref() == Some(&inputs.config.cluster.name),
        Maker::Rescue | Maker::Render => choices
            .get(key)
            .is_some_and(|choice| choice.mode != Mode::Observe && !choice.is_undecided),
    };
    let mut own = all.clone();
    own.retain(|key, twin_state| is_own(key, twin_state));
    own
}

/// Whether a rendered twin or condition depends on this guard. If the guard only observed such a
/// webhook, critical requests would always skip it.
fn relies_on_this_guard(
    inputs: &Inputs<'_>,
    live: &Configuration,
    twin_state: Option<&TwinState>,
) -> bool {
    let cluster = &inputs.config.cluster;
    let twin = twin_state.filter(|state| state.made_by == Maker::Render);
    cluster.advertise.is_some()
        && (Installation::is_asked_about(live, RENDERED, &cluster.name)
            || twin.is_some_and(|state| state.settings.address == cluster.address()))
}

pub fn unmatched_patterns<'a>(
    cluster: &'a Cluster,
    originals: &'a Configurations,
) -> impl Iterator<Item = &'a str> {
    let patterns = cluster
        .protect
        .iter()
        .map(|protect| protect.name.as_str())
        .filter(|name| name.ends_with('*'));
    patterns.filter(|pattern| !originals.keys().any(|key| names(pattern, &key.name)))
}
