//! `webhook-cycle`: webhooks that gate each other's pods, so that none can start while all are down.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::drill::Link;
use super::drill::guard::Guard;
use super::drill::webhook_cycles::{FoundCycle, cure, find, names, webhooks};
use super::hook::Hook;
use super::values::HOW_TO_APPLY;
use super::{Code, Context, Criteria, Diagnosis, Finding, Severity, Survey, objects};
use crate::model::Snapshot;
use crate::model::coverage::Coverage;
use crate::text::first_few;

/// A cycle as `status` shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cycle {
    pub configurations: BTreeSet<String>,
    /// The chart values that would break this cycle and all others, if there are any.
    #[serde(default)]
    pub values: Option<String>,
}

/// The cycles that a running guard with this coverage would not break. `bound` is as for
/// `Rings::starting`.
pub fn cycles_left(
    snapshot: &Snapshot,
    coverage: &Coverage,
    survey: &Survey,
    bound: &BTreeSet<String>,
) -> Vec<Cycle> {
    let criteria = Criteria { policy: coverage.policy.clone(), ..Criteria::default() };
    let context = Context::new(snapshot, &criteria);
    let guard = Guard::surveyed(snapshot, Some(coverage), survey, bound);
    let units = webhooks(&context);
    let found = find(&context, &units, &guard);
    let values = cure(&found).values(coverage);
    let cycle = |(hooks, _): &FoundCycle<'_>| Cycle {
        configurations: names(hooks),
        values: values.clone(),
    };
    found.iter().map(cycle).collect()
}

/// The caller prints the values after this text, on a line of their own.
fn advice(has_values: bool) -> String {
    let exempt = "Have one exempt the next one's namespace.";
    if !has_values {
        return exempt.into();
    }
    format!(
        "{exempt} Or, if no tenant writes in their namespaces, name them to the guard. {HOW_TO_APPLY}"
    )
}

pub fn findings(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let guard = Guard::new(context.snapshot, context.criteria.coverage.as_ref());
    let units = webhooks(context);
    let found = find(context, &units, &guard);
    let values = cure(&found).values(&guard.coverage);
    let finding = |(hooks, links): FoundCycle<'_>| {
        let is_dead = |hook: &&Hook| hook.is_dead(diagnoses);
        let (severity, summary) = if hooks.iter().all(is_dead) {
            (
                Severity::Error,
                "These webhooks are down and gate each other's pods, so none can start.",
            )
        } else {
            (
                Severity::Warning,
                "These webhooks gate each other's pods, so once all are down none can start.",
            )
        };
        let line = |Link { from, configuration, request, .. }: Link| {
            format!(
                "{} gates {}, for {from}",
                configuration.unwrap_or_default(),
                request.unwrap_or_default()
            )
        };
        let finding = Finding::new(Code::WebhookCycle, severity, summary)
            .about(objects(hooks.iter().copied()))
            .evidence(links.into_iter().map(line))
            .undecided(hooks.iter().flat_map(|hook| hook.undecided()));
        let finding = match severity {
            Severity::Error => finding.rescue(
                context,
                "First let their pods through; tenants stay blocked:",
                objects(hooks.iter().copied()),
                &BTreeSet::new(),
            ),
            Severity::Warning => finding,
        };
        finding.cure(advice(values.is_some()), values.clone())
    };
    found.into_iter().map(finding).collect()
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = first_few(&self.configurations, 6);
        let advice = advice(self.values.is_some());
        write!(
            f,
            "{names} gate each other's pods, so the guard would not bring them back. {advice}"
        )?;
        self.values.iter().try_for_each(|values| write!(f, "\n  {values}"))
    }
}
