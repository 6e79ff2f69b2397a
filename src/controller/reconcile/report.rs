//! The plan's states, with what discovery and standby add to them.

use itertools::Itertools;

use super::desired::Decisions;
use super::selection::{self, Choices};
use super::{Inputs, TwinStates};
use crate::analysis::Survey;
use crate::controller::Protection;
use crate::k8s::installation::OwnInstallation;
use crate::model::conditions;
use crate::model::installation::{GROUP, RESOURCE};
use crate::model::ownership::Ownership;
use crate::model::stage::Stage;
use crate::model::standby::{Fallback, FallbackReason};
use crate::model::twin_state::{Mode, TwinState};
use crate::model::{Configuration, Configurations};
use crate::plan::{Planned, State};
use crate::shell::shell_word;

pub fn protection(
    inputs: &Inputs<'_>,
    mut steps: Vec<Planned>,
    (originals, all_twin_states): (&Configurations, &TwinStates),
    choices: &Choices,
    (decisions, survey): (&Decisions, &Survey),
) -> Vec<Protection> {
    let cluster = &inputs.configurations;
    let observed = choices.keys().filter(|key| steps.iter().all(|step| step.key != **key));
    steps.extend(Vec::from_iter(observed.map(|key| Planned::observed(key.clone(), cluster))));
    let reported = |step: Planned| {
        let key = step.key.clone();
        let choice = choices.get(&step.key);
        let mut protection = Protection::of(step, cluster)?;
        let own = decisions
            .in_force
            .get(&key)
            .into_iter()
            .flatten()
            .unique_by(|fallback| fallback.reason as u8);
        let twin_state = all_twin_states.get(&key);
        let is_shipped = cluster
            .get(&key)
            .is_some_and(|live| Ownership::of(cluster, live, twin_state).ships_the_split());
        let is_conditioned = cluster
            .get(&key)
            .is_some_and(|live| live.entries.iter().any(conditions::has_condition));
        let rescued = twin_state.iter().flat_map(|state| &state.settings.scope.rescued);
        protection.rescued = rescued.cloned().collect();
        if !protection.rescued.is_empty() {
            let namespaces = protection.rescued.iter().join(", ");
            protection.warnings.push(format!(
                "`rescue` made all requests in {namespaces} critical, until the webhook recovers"
            ));
        }
        let allowed = twin_state.iter().flat_map(|state| &state.settings.scope.allowed);
        let warning =
            |name| format!("`rescue` also lets through {name}, until the webhook recovers");
        protection.warnings.extend(allowed.map(|rule| &rule.name).unique().map(warning));
        if protection.state == State::Refused && is_conditioned && twin_state.is_none() {
            protection.warnings.push(format!(
                "it has the guard's match condition and no fail-open copy, so critical requests can skip it even while it is healthy; list it under `protect`, or run `webhook-guard release {}`",
                shell_word(&key.name)
            ));
        }
        protection.stage = twin_state
            .map(|twin_state| twin_state.position.stage)
            .or(decisions.stages.get(&key).copied());
        protection.lifeline =
            cluster.get(&key).and_then(|live| has_lifeline(inputs, live, twin_state, survey));
        protection.mode = choice.map(|choice| choice.mode);
        protection.harmless = inputs.published.surveyed.of.configurations.contains_key(&key)
            && !survey.risky.contains(&key);
        let entries = cluster.get(&key).into_iter().flat_map(|live| &live.entries);
        let fail_open = entries.filter(|entry| entry.fails_open());
        protection.fail_open = fail_open.map(|entry| entry.name.clone()).collect();
        protection.engaged =
            is_conditioned && twin_state.is_some_and(|state| state.position.stage.is_engaged());
        protection.fallbacks = own.clone().map(|fallback| fallback.reason).collect();
        if matches!(
            protection.state,
            State::Protected | State::Partial | State::Observed | State::Contested
        ) {
            protection
                .why
                .extend(choice.and_then(|choice| choice.note).map(|note| format!("; {note}")));
        }
        for fallback in own {
            match explanation(fallback) {
                why if is_shipped => protection.warnings.push(format!(
                    "{why}. It cannot fall back to standby while its owner ships the condition"
                )),
                why if protection.mode == Some(Mode::Standby)
                    || fallback.reason == FallbackReason::Contested =>
                {
                    protection.why += &format!("; {why}")
                }
                why => protection.warnings.push(format!("it has fallen back to standby: {why}")),
            }
        }
        Some(protection)
    };
    let unmatched = selection::unmatched_patterns(&inputs.config.cluster, originals);
    let unmatched = unmatched.map(|pattern| {
        Protection::new(
            None,
            pattern.into(),
            State::Missing.because("this pattern matches nothing"),
        )
    });
    steps.into_iter().filter_map(reported).chain(unmatched).collect()
}

/// Whether a cold start would get past it. `None` where it is not in the way of one.
fn has_lifeline(
    inputs: &Inputs<'_>,
    live: &Configuration,
    twin_state: Option<&TwinState>,
    survey: &Survey,
) -> Option<bool> {
    let need = survey.lifelines.get(&live.key)?;
    let mut needed = live.entries.iter().filter(|entry| need.entries.contains(&entry.name));
    let lacks_pods = |twin_state: &TwinState| {
        twin_state.settings.lifeline.is_copied
            && twin_state.position.stage != Stage::Split
            && need.without_pods().is_some()
    };
    let is_revoked = matches!(inputs.published.installation, Some(OwnInstallation::Revoked(_)));
    Some(
        twin_state.is_some_and(|twin_state| !lacks_pods(twin_state))
            && !is_revoked
            && needed.all(conditions::has_condition),
    )
}

/// A line for each thing that the guard would look at, and cannot.
pub fn unseen(inputs: &Inputs<'_>, no_witness: Option<String>) -> Vec<String> {
    let refused = inputs.watched.unseen.iter().chain(&inputs.published.suspicions.unseen);
    let inconclusive =
        inputs.published.witness_statuses.values().find_map(|status| status.inconclusive.as_ref());
    let no_witness = no_witness.or(inconclusive.map(|(why, _)| why.clone()));
    let no_witness =
        no_witness.map(|why| format!("whether the apiserver itself can call a webhook: {why}"));
    let ungranted = (inputs.published.installation == Some(OwnInstallation::NotGranted)).then(|| {
        format!("whether it is still installed, so its conditions would outlive it: grant it `get` on {RESOURCE}.{GROUP}, as docs/rbac.yaml does")
    });
    no_witness
        .into_iter()
        .chain(ungranted)
        .chain(inputs.published.hold_error.iter().map(|error| {
            format!("whether an admission policy can hold a contested condition: {error}")
        }))
        .chain(refused.map(|(what, error)| format!("{what}: {error}")))
        .collect()
}

fn explanation(Fallback { reason, detail, configuration, .. }: &Fallback) -> String {
    match reason {
        FallbackReason::Contested => format!(
            "for a split that holds, have the owner ship what `webhook-guard render {}` prints",
            shell_word(configuration)
        ),
        FallbackReason::CannotCall => format!(
            "the apiserver can call the webhook and the guard cannot ({detail}), so bypasses are not listed one by one; give the guard that path or credential"
        ),
        FallbackReason::ConditionCopied => format!(
            "{detail} copies the guard's match condition, which switches it off for the same requests. So the guard steps in only after a test call has failed, and only for what a cold start needs"
        ),
    }
}
