//! Finds rings: webhooks that block each other's pods. Decides whose pods may skip which webhook
//! while both are down.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::drill::deadlocks::deadlocks;
use super::hook::Hook;
use super::start::{self, Write};
use crate::admission::Phase;
use crate::model::coverage::Coverage;
use crate::model::objects::Pod;
use crate::model::selector::Labels;
use crate::model::twin_state::Starting;
use crate::model::{Configuration, ServiceRef, Snapshot};

/// For each member's Service, the other members whose pods it can block.
#[derive(Default)]
pub struct Rings(BTreeMap<String, Vec<Gated>>);

struct Gated {
    service: ServiceRef,
    /// It can already mutate the blocking webhook's pods, so its owner gains no power by skipping
    /// that webhook.
    mutates_the_gate: bool,
    /// The configurations that call it.
    names: BTreeSet<String>,
}

impl Rings {
    pub(super) fn of(snapshot: &Snapshot, hooks: &[&Hook]) -> Self {
        let served = hooks.iter().filter_map(|hook| Some((hook.service()?.id(), *hook)));
        let served: BTreeMap<_, _> = served.into_group_map().into_iter().collect();
        let members = Vec::from_iter(
            served.values().filter_map(|hooks| Some((hooks.first()?.service()?, hooks))),
        );
        let starts = Vec::from_iter(
            members
                .iter()
                .map(|(service, _)| start::pod("Deployment", &service.namespace, &Pod::default())),
        );
        let gated_by = |(gate, hooks): &(&ServiceRef, &Vec<&Hook>)| {
            let is_gated = |at: &usize| {
                let blocks = |hook: &&Hook| {
                    hook.fails_closed()
                        && starts[*at].iter().any(|write| hook.meets(snapshot, write))
                };
                members[*at].0.namespace != gate.namespace && hooks.iter().any(blocks)
            };
            (0..members.len()).filter(is_gated).collect()
        };
        let gated: Vec<BTreeSet<_>> = members.iter().map(gated_by).collect();

        let mut rings = BTreeMap::new();
        for ring in deadlocks(&gated) {
            for at in &ring.members {
                let gate = members[*at].0;
                let pod = Write::pod_creation("Deployment", &gate.namespace, &Labels::new());
                let mutates = |hook: &&Hook| {
                    hook.phase == Phase::Mutating
                        && hook.meets(snapshot, &pod)
                        && hook.foreign_conditions().next().is_none()
                };
                let link = |other: &usize| Gated {
                    service: members[*other].0.clone(),
                    mutates_the_gate: members[*other].1.iter().any(mutates),
                    names: members[*other].1.iter().map(|hook| hook.object.name.clone()).collect(),
                };
                rings.insert(gate.id(), gated[*at].intersection(&ring.members).map(link).collect());
            }
        }
        Self(rings)
    }

    /// The members that can be trusted only if a ClusterRoleBinding names their account.
    pub fn unvouched(&self) -> impl Iterator<Item = &ServiceRef> {
        let links = self.0.values().flatten().filter(|gated| !gated.mutates_the_gate);
        links.map(|gated| &gated.service).unique_by(|service| service.id())
    }

    /// Computes `Scope::starting`. `bound` is the result of [`Self::bound_in`].
    pub fn starting(
        &self,
        original: &Configuration,
        coverage: &Coverage,
        bound: &BTreeSet<String>,
        has_no_pod: impl Fn(&ServiceRef) -> bool,
    ) -> Starting {
        if !coverage.trusts_namespace_of(&original.key.name) {
            return BTreeMap::new();
        }
        let namespaces = |gate: &ServiceRef| {
            let may_pass = |gated: &&Gated| {
                has_no_pod(&gated.service)
                    && gated.names.iter().all(|name| coverage.trusts_namespace_of(name))
                    && (gated.mutates_the_gate || bound.contains(&gated.service.id()))
            };
            let others = self.0.get(&gate.id()).into_iter().flatten().filter(may_pass);
            let all = others.map(|gated| &gated.service).chain([gate]);
            (gate.id(), all.map(|service| service.namespace.clone()).collect())
        };
        let services = original.entries.iter().flat_map(|entry| &entry.client_config.service);
        services.filter(|service| has_no_pod(service)).map(namespaces).collect()
    }

    /// Those of [`Self::unvouched`] whose pods' account a ClusterRoleBinding names.
    pub fn bound_in(&self, snapshot: &Snapshot) -> BTreeSet<String> {
        let is_bound = |reference: &&ServiceRef| {
            let service = snapshot.backend(reference).and_then(|backend| backend.service.as_ref());
            let namespace = &reference.namespace;
            // A chart's output may leave the namespace to the installer.
            let nearby = snapshot
                .workloads
                .iter()
                .filter(|workload| ["", namespace].contains(&&*workload.metadata.namespace));
            let mut accounts =
                nearby.filter_map(|workload| workload.account_behind(&service?.spec.selector));
            accounts.any(|name| {
                snapshot.evidence.bound_accounts.contains(&(namespace.clone(), name.into()))
            })
        };
        self.unvouched().filter(is_bound).map(ServiceRef::id).collect()
    }
}
