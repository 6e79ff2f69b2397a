//! Which configurations can deadlock a cluster, for discovery to choose their modes.

use std::collections::{BTreeMap, BTreeSet};

use super::{Context, Criteria, Cycle, cycles, hook, scope, start};
use crate::model::coverage::Coverage;
use crate::model::objects::Pod;
use crate::model::selector::Labels;
use crate::model::timeouts::{self, LEASES};
use crate::model::{Key, Snapshot};
use crate::policy::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Risk {
    /// It can block or stall critical requests, or keep a webhook from starting.
    Deadlock,
    /// Among them are leader elections, which a hang ends before standby can engage.
    Elections,
}

/// Each configuration's risk, and the cycles that a guard with this coverage leaves.
///
/// The snapshot's configurations must be as their owners mean them, without the guard's condition.
pub fn survey(snapshot: &Snapshot, coverage: &Coverage) -> (BTreeMap<Key, Risk>, Vec<Cycle>) {
    let criteria = Criteria {
        policy: coverage.policy.clone(),
        coverage: Some(coverage.clone()),
        ..Criteria::default()
    };
    let context = Context::new(snapshot, &criteria);
    let units = cycles::webhooks(&context);
    let cycles = cycles::find(&context, &units).iter().map(|(hooks, _)| Cycle::of(hooks)).collect();
    (risks(snapshot, &coverage.policy), cycles)
}

/// Other people's conditions are taken to match.
pub fn risks(snapshot: &Snapshot, policy: &Policy) -> BTreeMap<Key, Risk> {
    let criteria = Criteria { policy: policy.clone(), ..Criteria::default() };
    let context = Context::new(snapshot, &criteria);
    let no_labels = Labels::new();
    let mut risks = BTreeMap::new();
    for request in &context.requests {
        let (group, resource, _) = request.parts();
        let called: Vec<_> =
            context.hooks.iter().filter(|hook| hook.gates(snapshot, request, &no_labels)).collect();
        let wait = hook::wait(called.iter().copied());
        let stalls = wait.total() > timeouts::budget((group, resource));
        let is_election =
            (group, resource) == LEASES && request.envelope.namespace == "kube-system";
        let risk = if is_election { Risk::Elections } else { Risk::Deadlock };
        for hook in called.into_iter().filter(|hook| stalls || hook.fails_closed()) {
            let worst = risks.entry(hook.key()).or_insert(risk);
            *worst = risk.max(*worst);
        }
    }
    let services = context.hooks.iter().flat_map(|hook| &hook.entry.client_config.service);
    let homes: BTreeSet<_> = services.map(|service| &service.namespace).collect();
    let writes =
        Vec::from_iter(homes.iter().flat_map(|home| start::any_webhook(home, &Pod::default())));
    for hook in context.hooks.iter().filter(|hook| hook.fails_closed()) {
        if !risks.contains_key(&hook.key()) && scope::first_gate(&context, hook, &writes).is_some()
        {
            risks.insert(hook.key(), Risk::Deadlock);
        }
    }
    risks
}
