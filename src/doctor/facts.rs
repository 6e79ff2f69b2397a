//! The snapshot that the checks read. `None`, or a missing key, means "not known", never "absent".

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::callee::{Dial, Outcome};
use super::objects::{
    ApiService, Crd, Event, Namespace, Node, Pod, ResourceSet, Service, Slice, Workload,
};
use super::selector::Labels;
use super::{Criteria, Unchecked};
use crate::admission::{Envelope, Operation};
use crate::config::File;
use crate::k8s::{Configuration, Key, ServiceRef, Snapshot};
use crate::policy::presets::SYSTEM_NAMESPACES;
use crate::policy::{Rules, presets};
use crate::protect::inline;
use crate::protect::marks::{self, Record};

#[derive(Default)]
pub struct Facts {
    pub(super) now: Timestamp,
    /// From a cluster. Manifests are only ever a part of one.
    pub(super) is_live: bool,
    pub(super) configurations: Snapshot,
    pub(super) namespaces: BTreeMap<String, Namespace>,
    /// Whether a namespace that is not in the map does not exist.
    pub(super) has_all_namespaces: bool,
    /// By the Service's namespace and name.
    pub(super) backends: BTreeMap<(String, String), Backend>,
    pub(super) api_services: Vec<ApiService>,
    /// Those with a conversion webhook.
    pub(super) crds: Vec<Crd>,
    /// Those of critical namespaces, and of webhooks' own.
    pub(super) workloads: Vec<Workload>,
    /// `FailedCreate` events, where a workload lacks pods.
    pub(super) refusals: Vec<Event>,
    /// By namespace, where a DaemonSet lacks pods.
    pub(super) pods: BTreeMap<String, Vec<Pod>>,
    pub(super) nodes: Vec<Node>,
    pub(super) resource_sets: Vec<ResourceSet>,
    /// The unavailable APIServices that a ClusterResourceSet's ConfigMap names, by its namespace and name.
    pub(super) carried: BTreeMap<(String, String), Vec<String>>,
    pub(super) dials: BTreeMap<Dial, Outcome>,
    pub(super) unchecked: Vec<Unchecked>,
}

/// What is behind a Service's name.
#[derive(Default)]
pub struct Backend {
    /// `None` where it does not exist.
    pub service: Option<Service>,
    pub slices: Option<Vec<Slice>>,
    /// Those that it selects; in manifests, their templates.
    pub pods: Option<Vec<Pod>>,
}

pub const POD_CREATOR: &str = "system:serviceaccount:kube-system:daemon-set-controller";

impl Facts {
    pub(super) fn backend(&self, service: &ServiceRef) -> Option<&Backend> {
        self.backends.get(&(service.namespace.clone(), service.name.clone()))
    }

    pub(super) fn record(&self, original: &Key) -> Option<Record> {
        marks::record(&self.configurations, original)
    }

    /// Other people's configurations, as their owners mean them.
    pub(super) fn originals(&self) -> impl Iterator<Item = Configuration> {
        let theirs = self.configurations.values().filter(|live| !marks::is_ours(live));
        theirs.map(|live| inline::restore(live, self.record(&live.key).as_ref()).original)
    }

    /// A namespace that is not known still has the label that the apiserver gives to all.
    pub(super) fn labels_of(&self, namespace: &str) -> Labels {
        let known = self.namespaces.get(namespace).map(|known| known.metadata.labels.clone());
        let mut labels = known.unwrap_or_default();
        labels.insert("kubernetes.io/metadata.name".into(), namespace.into());
        labels
    }

    /// What is critical here: the presets of the CNIs that this cluster has, and the config's rules.
    pub(super) fn rules(&self, criteria: &Criteria) -> Rules {
        let installed = presets::installed_cnis(|name| self.namespaces.contains_key(name));
        criteria.config.as_ref().unwrap_or(&File::default()).rules(Some(&installed))
    }

    /// Those whose pods are critical.
    pub(super) fn critical_namespaces(&self, rules: &Rules) -> BTreeSet<String> {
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
