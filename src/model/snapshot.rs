//! A cluster at one moment. `None`, or a missing key, means "not known", never "absent".

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::admission_policy::{AdmissionPolicy, Parameters, PolicyBinding};
use super::annotations;
use super::installation::Installation;
use super::objects::{
    ApiService, Crd, EndpointSlice, Event, Meta, Namespace, Node, Pod, ResourceSet, Service,
    Workload,
};
use super::selector::Labels;
use super::twin_state::TwinState;
use super::{
    ApiserverEvidence, Configuration, Configurations, Dial, DialResult, Endpoint, FIELD_MANAGER,
    Key, Object, ServiceRef, Target, inline,
};
use crate::admission::{Envelope, Operation};
use crate::policy::installed::{Evidence, SYSTEM_NAMESPACES};
use crate::policy::{Installed, Policy, Rules};
use crate::text::printable;

#[derive(Default)]
pub struct Snapshot {
    pub now: Timestamp,
    /// From a cluster. Manifests are only ever a part of one.
    pub is_live: bool,
    pub configurations: Configurations,
    /// The configurations' metadata, whose labels and owners show who manages each.
    pub metadata: BTreeMap<Object, Meta>,
    pub namespaces: BTreeMap<String, Namespace>,
    /// Whether a namespace that is not in the map does not exist.
    pub has_all_namespaces: bool,
    /// By the Service's namespace and name.
    pub backends: BTreeMap<(String, String), ServiceBackend>,
    /// Each admission policy, with its kind.
    pub policies: Vec<(&'static str, AdmissionPolicy)>,
    /// Each binding, with the kind of its policy.
    pub policy_bindings: Vec<(&'static str, PolicyBinding)>,
    /// By a policy's kind and its binding's name.
    pub parameters: BTreeMap<(&'static str, String), Parameters>,
    /// The whole spec of each critical workload's pods, where there is a policy to judge it. By [`Workload::shown`].
    pub pod_specs: BTreeMap<String, serde_json::Value>,
    pub api_services: Vec<ApiService>,
    /// The CRDs that have a conversion webhook.
    pub crds: Vec<Crd>,
    pub evidence: Evidence,
    pub installed: Installed,
    /// The workloads in critical namespaces and in webhooks' namespaces, and all node agents.
    pub workloads: Vec<Workload>,
    /// The resource, namespace and name of each thing that their pods need and that is known to exist.
    pub existing: BTreeSet<(&'static str, String, String)>,
    /// `FailedCreate` events, where a workload lacks pods.
    pub refusals: Vec<Event>,
    /// By namespace, where a DaemonSet lacks pods.
    pub pods: BTreeMap<String, Vec<Pod>>,
    pub nodes: Vec<Node>,
    pub resource_sets: Vec<ResourceSet>,
    /// The unavailable APIServices that a ClusterResourceSet's ConfigMap names, by its namespace and name.
    pub carried: BTreeMap<(String, String), Vec<String>>,
    pub dials: BTreeMap<Dial, DialResult>,
    /// Whether each guard that a condition asks about is still installed.
    pub installations: BTreeMap<Installation, bool>,
    pub apiserver: Option<ApiserverEvidence>,
    pub unchecked: Vec<Unchecked>,
}

/// What is behind a Service's name.
#[derive(Default)]
pub struct ServiceBackend {
    /// `None` where it does not exist.
    pub service: Option<Service>,
    pub slices: Option<Vec<EndpointSlice>>,
    /// The pods that the Service selects. For manifests, these are pod templates.
    pub pods: Option<Vec<Pod>>,
    /// Where it does not exist, the namespaces that have a Service of its name.
    pub elsewhere: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Unchecked {
    pub reason: Gap,
    pub what: String,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gap {
    /// The apiserver or a file did not give it.
    Unreadable,
    /// No dial from here could tell.
    NotDialled,
    /// Manifests cannot tell.
    NeedsCluster,
    /// A further look that failed or told nothing. It never changes doctor's exit code.
    NotSeen,
}

const POD_CREATOR: &str = "system:serviceaccount:kube-system:daemon-set-controller";

impl Snapshot {
    pub fn backend(&self, service: &ServiceRef) -> Option<&ServiceBackend> {
        self.backends.get(&(service.namespace.clone(), service.name.clone()))
    }

    /// False where that is not known.
    pub fn has_no_endpoint(&self, service: &ServiceRef) -> bool {
        self.backend(service).is_some_and(|backend| {
            backend.service.is_none()
                || backend.ready_endpoints(service).is_some_and(|ready| ready.is_empty())
        })
    }

    /// Whether this condition asks about a guard that is known to be uninstalled.
    pub fn has_lapsed(&self, condition: &str) -> bool {
        Installation::named_in(condition).and_then(|named| self.installations.get(&named))
            == Some(&false)
    }

    /// Whether no configuration has an entry of this name. Our own come and go, and do not count.
    pub fn is_unregistered(&self, entry: &str) -> bool {
        let mut entries = self.configurations.values().flat_map(|live| &live.entries);
        !entry.contains(FIELD_MANAGER) && entries.all(|known| known.name != entry)
    }

    /// Each binding with its policy and that policy's kind. A policy with no binding does nothing.
    pub fn bound_policies(
        &self,
    ) -> impl Iterator<Item = (&'static str, &AdmissionPolicy, &PolicyBinding)> {
        self.policy_bindings.iter().filter_map(|(kind, binding)| {
            let is_its = |(its_kind, policy): &&(_, AdmissionPolicy)| {
                its_kind == kind && policy.metadata.name == binding.spec.policy_name
            };
            Some((*kind, &self.policies.iter().rfind(is_its)?.1, binding))
        })
    }

    pub fn twin_state(&self, original: &Key) -> Option<TwinState> {
        TwinState::of(&self.configurations, original)
    }

    /// Other people's configurations, as their owners mean them.
    pub fn originals(&self) -> impl Iterator<Item = Configuration> {
        let theirs = annotations::originals(&self.configurations);
        theirs.map(|live| inline::restore(live, self.twin_state(&live.key).as_ref()).original)
    }

    /// A namespace that is not known still has the label that the apiserver gives to all.
    pub fn labels_of(&self, namespace: &str) -> Labels {
        let known = self.namespaces.get(namespace).map(|known| known.metadata.labels.clone());
        let mut labels = known.unwrap_or_default();
        labels.insert("kubernetes.io/metadata.name".into(), namespace.into());
        labels
    }

    /// What is critical here: the presets of what this cluster has, and the config's rules.
    pub fn rules(&self, policy: &Policy) -> Rules {
        policy.rules(&self.installed)
    }

    pub fn may_have_namespace(&self, name: &str) -> bool {
        !self.has_all_namespaces || self.namespaces.contains_key(name)
    }

    /// The namespaces whose pods are critical.
    pub fn critical_namespaces(&self, rules: &Rules) -> BTreeSet<String> {
        let names = self.namespaces.keys().map(String::as_str).chain(SYSTEM_NAMESPACES);
        let is_critical = |name: &&str| {
            rules
                .classify(&Envelope::sample(POD_CREATOR, Operation::Create, "pods", name))
                .is_some()
        };
        // Nothing runs in these two.
        let names = names.filter(|name| !["kube-node-lease", "kube-public"].contains(name));
        names.filter(is_critical).map(str::to_owned).collect()
    }
}

impl ServiceBackend {
    /// `None` unless it is a Service whose endpoints are known.
    pub fn ready_endpoints(&self, reference: &ServiceRef) -> Option<Vec<Endpoint>> {
        match self.resolve(reference) {
            Target::Service { endpoints, .. } if self.slices.is_some() => Some(endpoints),
            _ => None,
        }
    }

    pub fn resolve(&self, reference: &ServiceRef) -> Target {
        reference.resolve(self.service.as_ref(), self.slices.iter().flatten())
    }
}

impl Unchecked {
    pub fn new(reason: Gap, what: impl AsRef<str>, why: impl AsRef<str>) -> Self {
        Self {
            reason,
            what: printable(what.as_ref()).into_owned(),
            why: printable(why.as_ref()).into_owned(),
        }
    }
}
