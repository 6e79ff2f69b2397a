//! What the next survey needs, and what must be watched for that.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Inputs;
use crate::controller::tasks::surveyor::SurveyInput;
use crate::k8s::{Namespaces, Wanted};
use crate::model::coverage::Coverage;
use crate::model::{Configuration, Configurations, ServiceRef, conditions};
use crate::policy::Installed;
use crate::policy::installed::SYSTEM_NAMESPACES;

/// The input is `None` until the namespaces that it needs are listed.
pub fn next(
    inputs: &Inputs<'_>,
    originals: &Configurations,
    installed: &Installed,
) -> (Wanted, Option<SurveyInput>) {
    if inputs.config.cluster.advertise.is_none() {
        return (Wanted::default(), None);
    }
    let coverage = inputs.config.coverage();
    let which = namespaces(&coverage, originals, installed);
    let behind = |reference: &ServiceRef| {
        Some((reference.key(), inputs.services.get(reference)?.spec.selector.clone()))
    };
    let accounts_behind = may_be_bound(inputs).filter_map(behind).collect();
    let listed = inputs.watched.namespaces.as_ref().filter(|(listed, _)| *listed == which);
    let input = listed.map(|(_, namespaces)| SurveyInput {
        configurations: originals.iter().map(|(key, live)| (key.clone(), bare(live))).collect(),
        namespaces: namespaces.clone(),
        installed: installed.clone(),
        coverage,
        bound: bound(inputs),
    });
    (Wanted { namespaces: Some(which), accounts_behind }, input)
}

/// Of the webhooks that block each other, the Services whose pods' account a ClusterRoleBinding
/// names.
pub fn bound(inputs: &Inputs<'_>) -> BTreeSet<String> {
    let is_bound = |reference: &&ServiceRef| {
        let mut nearby = bound_accounts(inputs).filter(|account| account.0 == reference.namespace);
        nearby.any(|(_, name)| {
            inputs.watched.accounts_behind.contains(&(reference.key(), name.clone()))
        })
    };
    may_be_bound(inputs).filter(is_bound).map(ServiceRef::id).collect()
}

/// The Services whose workloads are worth reading. A binding must name an account in their
/// namespace, so that no tenant's namespace is read needlessly.
fn may_be_bound<'a>(inputs: &'a Inputs<'_>) -> impl Iterator<Item = &'a ServiceRef> {
    // Without discovery, a name is all the evidence that a webhook needs.
    let discovers = inputs.config.cluster.discover.is_some();
    inputs.published.surveyed.survey.rings.unvouched().filter(move |service| {
        discovers && bound_accounts(inputs).any(|account| account.0 == service.namespace)
    })
}

fn bound_accounts<'a>(inputs: &'a Inputs<'_>) -> impl Iterator<Item = &'a (String, String)> {
    inputs.watched.bindings.iter().flat_map(|found| &found.evidence.bound_accounts)
}

/// The critical namespaces and the webhooks' own. No other namespace's labels affect a cold start.
fn namespaces(
    coverage: &Coverage,
    originals: &Configurations,
    installed: &Installed,
) -> Namespaces {
    let mut names = BTreeSet::from(SYSTEM_NAMESPACES.map(str::to_owned));
    names.extend(coverage.policy.guard_namespace.clone());
    for critical in coverage.criticals() {
        let Some(named) = critical.rules(installed).named_namespaces() else {
            return Namespaces::All;
        };
        names.extend(named);
    }
    let entries = originals.values().flat_map(|original| &original.entries);
    let services = entries.flat_map(|entry| &entry.client_config.service);
    names.extend(services.map(|service| service.namespace.clone()));
    Namespaces::Named(names)
}

/// Strips what the guard itself writes, so that its own writes cause no new survey.
fn bare(live: &Configuration) -> Arc<Configuration> {
    let mut entries = live.entries.clone();
    entries.iter_mut().for_each(conditions::remove_conditions);
    // Labels can mark it as a platform's own.
    let labels = if live.is_platforms_own() { live.labels.clone() } else { Default::default() };
    Arc::new(Configuration { entries, labels, ..Configuration::new(live.key.clone()) })
}
