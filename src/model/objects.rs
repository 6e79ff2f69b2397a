//! The few fields of each kind that the guard reads.
//!
//! The rest is skipped while parsing, so a CRD's schema or the value of a pod's variable is never kept.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Deserializer};

use super::selector::{Labels, Selector};
use super::{ClientConfig, ServiceRef};
use crate::policy::installed::Evidence;

/// Names an object by its kind and name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub struct Object {
    pub kind: &'static str,
    pub name: String,
}

/// Every field may be absent, and the apiserver writes `null` for some empty lists.
macro_rules! views {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(rename_all = "camelCase", default)]
        pub struct $name {
            $($(#[$note])* #[serde(deserialize_with = "or_default")] pub $field: $type),*
        }
    )*};
}

pub(super) use views;

pub(super) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

views! {
    Meta {
        name: String,
        namespace: String,
        uid: String,
        generation: i64,
        labels: Labels,
        annotations: Labels,
        owner_references: Vec<Reference>,
        deletion_timestamp: Option<String>,
    }
    Reference { api_version: String, kind: String, namespace: String, name: String, uid: String, controller: bool }
    Condition { r#type: String, status: String, reason: String, message: String }
    Conditions { conditions: Vec<Condition> }

    Namespace { metadata: Meta, status: Conditions }
    ClusterRoleBinding { metadata: Meta, subjects: Vec<Reference>, role_ref: Reference }
    ClusterRole { metadata: Meta, rules: Vec<Grant> }
    Grant { api_groups: Vec<String>, resources: Vec<String>, resource_names: Vec<String>, verbs: Vec<String> }

    Node { metadata: Meta, spec: NodeSpec, status: Conditions }
    NodeSpec { taints: Vec<Taint> }
    /// A taint, or a toleration of one.
    Taint { key: String, operator: String, value: String, effect: String }

    Service { metadata: Meta, spec: ServiceSpec }
    ServiceSpec {
        r#type: String,
        #[serde(rename = "clusterIP")]
        cluster_ip: String,
        ip_families: Vec<String>,
        external_name: String,
        selector: Labels,
        ports: Vec<ServicePort>,
    }
    ServicePort { name: String, protocol: String, port: u16, target_port: Option<IntOrString> }

    EndpointSlice { metadata: Meta, ports: Vec<SlicePort>, endpoints: Vec<SliceEndpoint> }
    SlicePort { name: String, port: Option<i32> }
    SliceEndpoint { addresses: Vec<String>, conditions: Readiness, target_ref: Reference }
    Readiness { ready: Option<bool> }

    /// A pod, or a pod template.
    Pod { metadata: Meta, spec: PodSpec, status: PodStatus }
    PodSpec {
        node_name: String,
        host_network: bool,
        dns_policy: String,
        service_account_name: String,
        automount_service_account_token: Option<bool>,
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        volumes: Vec<Volume>,
        node_selector: Labels,
        affinity: Affinity,
        tolerations: Vec<Taint>,
    }
    Container { ports: Vec<ContainerPort>, env: Vec<Variable>, env_from: Vec<Sources> }
    Variable { value_from: Sources }
    ContainerPort { name: String, protocol: String, container_port: u16 }
    Volume { host_path: HostPath, config_map: Source, secret: Source, projected: Projected }
    Projected { sources: Vec<Sources> }
    Sources {
        #[serde(alias = "configMapRef", alias = "configMapKeyRef")]
        config_map: Source,
        #[serde(alias = "secretRef", alias = "secretKeyRef")]
        secret: Source,
    }
    Source {
        #[serde(alias = "secretName")]
        name: String,
        optional: bool,
    }
    HostPath { path: String }
    Affinity { node_affinity: NodeAffinity }
    NodeAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: NodeTerms,
    }
    NodeTerms { node_selector_terms: Vec<NodeTerm> }
    NodeTerm { match_expressions: Vec<LabelSelectorRequirement> }
    PodStatus { phase: String, conditions: Vec<Condition>, container_statuses: Vec<ContainerStatus> }
    ContainerStatus { state: ContainerState }
    ContainerState { waiting: Condition }

    Workload { kind: String, metadata: Meta, spec: WorkloadSpec, status: WorkloadStatus }
    WorkloadSpec { replicas: Option<i64>, selector: Selector, template: Pod }
    /// A workload with its whole pod spec, for an admission policy's expressions. It is never
    /// shown.
    WorkloadBody { metadata: Meta, spec: BodySpec }
    BodySpec { template: BodyTemplate }
    BodyTemplate { spec: serde_json::Value }
    WorkloadStatus {
        observed_generation: i64,
        replicas: i64,
        desired_number_scheduled: i64,
        current_number_scheduled: i64,
        number_unavailable: i64,
        #[serde(alias = "numberReady")]
        ready_replicas: i64,
        conditions: Vec<Condition>,
    }

    Event {
        involved_object: Reference,
        message: String,
        last_timestamp: Option<Timestamp>,
        event_time: Option<Timestamp>,
        series: Series,
    }
    Series { last_observed_time: Option<Timestamp> }

    ApiService { metadata: Meta, spec: ApiServiceSpec, status: Conditions }
    ApiServiceSpec {
        service: Option<ServiceRef>,
        ca_bundle: Option<String>,
        #[serde(rename = "insecureSkipTLSVerify")]
        skips_verification: bool,
    }

    Crd { metadata: Meta, spec: CrdSpec, status: CrdStatus }
    CrdSpec { conversion: Conversion, versions: Vec<CrdVersion> }
    CrdVersion { name: String, served: bool, storage: bool }
    CrdStatus { stored_versions: Vec<String> }
    Conversion { strategy: String, webhook: ConversionWebhook }
    ConversionWebhook { client_config: ClientConfig }

    /// Cluster API's ClusterResourceSet.
    ResourceSet { metadata: Meta, spec: ResourceSetSpec }
    ResourceSetSpec { resources: Vec<Reference> }
    ConfigMap { data: Labels }
    /// Any object, where only its name matters.
    Named { metadata: Meta }
}

impl Meta {
    pub fn path(&self) -> String {
        match self.namespace.as_str() {
            "" => self.name.clone(),
            namespace => format!("{namespace}/{}", self.name),
        }
    }

    pub fn controller(&self) -> Option<&Reference> {
        self.owner_references.iter().find(|owner| owner.controller)
    }
}

pub fn condition<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == kind)
}

fn is_tcp(protocol: &str) -> bool {
    matches!(protocol, "" | "TCP")
}

impl Service {
    pub fn tcp_ports(&self) -> impl Iterator<Item = &ServicePort> {
        self.spec.ports.iter().filter(|port| is_tcp(&port.protocol))
    }

    pub fn port(&self, number: u16) -> Option<&ServicePort> {
        self.tcp_ports().find(|port| port.port == number)
    }

    /// A Service without a selector selects no pod.
    pub fn selects(&self, pod: &Labels) -> bool {
        !self.spec.selector.is_empty() && Selector::of(&self.spec.selector).matches(pod)
    }

    pub fn is_external(&self) -> bool {
        self.spec.r#type == "ExternalName"
    }
}

impl Node {
    pub fn is_ready(&self) -> bool {
        condition(&self.status.conditions, "Ready").is_some_and(|ready| ready.status == "True")
    }
}

impl Pod {
    /// Init containers count, since a sidecar is one.
    pub fn tcp_ports(&self) -> impl Iterator<Item = &ContainerPort> {
        let containers = self.spec.containers.iter().chain(&self.spec.init_containers);
        containers.flat_map(|container| &container.ports).filter(|port| is_tcp(&port.protocol))
    }

    /// The ConfigMaps and Secrets that it takes, each with its resource.
    pub fn sources(&self) -> impl Iterator<Item = (&'static str, &Source)> {
        let PodSpec { volumes, containers, init_containers, .. } = &self.spec;
        let variables = containers.iter().chain(init_containers).flat_map(|container| {
            container.env.iter().map(|variable| &variable.value_from).chain(&container.env_from)
        });
        let nested = volumes.iter().flat_map(|volume| &volume.projected.sources).chain(variables);
        let mounted = volumes.iter().map(|volume| (&volume.config_map, &volume.secret));
        let pairs = mounted.chain(nested.map(|sources| (&sources.config_map, &sources.secret)));
        let all = pairs.flat_map(|(map, secret)| [("configmaps", map), ("secrets", secret)]);
        all.filter(|(_, source)| !source.name.is_empty())
    }

    /// The resource and name of each object that it cannot start without.
    pub fn needs(&self) -> BTreeSet<(&'static str, &str)> {
        let required = self.sources().filter(|(_, source)| !source.optional);
        let account =
            Some(&*self.spec.service_account_name).filter(|name| !["", "default"].contains(name));
        let all = required.map(|(resource, source)| (resource, &*source.name));
        all.chain(account.map(|name| ("serviceaccounts", name))).collect()
    }

    /// Whether it mounts the folders in which a kubelet looks for its network plugin.
    pub fn installs_network(&self) -> bool {
        self.mounts("/cni/net.d") || self.mounts("/cni/bin")
    }

    /// A network or volume plugin, by its looks. Any tenant who may use hostPath can look so.
    pub fn is_node_agent(&self) -> bool {
        self.installs_network() || self.mounts("/plugins_registry")
    }

    fn mounts(&self, folder: &str) -> bool {
        self.spec.volumes.iter().any(|volume| volume.host_path.path.contains(folder))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.spec.tolerations.iter().any(|toleration| {
            ["", taint.key.as_str()].contains(&toleration.key.as_str())
                && ["", taint.effect.as_str()].contains(&toleration.effect.as_str())
                && (toleration.operator == "Exists" || toleration.value == taint.value)
        })
    }

    pub fn is_over(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }
}

impl Workload {
    /// Pods that exist and are unready do not count: no webhook is refusing those.
    pub fn lacks_pods(&self) -> bool {
        let status = &self.status;
        match self.kind.as_str() {
            _ if self.metadata.deletion_timestamp.is_some() => false,
            // A controller that cannot even write the status leaves an old generation in it.
            "DaemonSet" => {
                status.current_number_scheduled < status.desired_number_scheduled
                    || status.desired_number_scheduled == 0
                        && status.observed_generation < self.metadata.generation
            }
            _ => status.replicas < self.spec.replicas.unwrap_or(1),
        }
    }

    /// Whether this pod counts among its own.
    pub fn has(&self, pod: &Pod) -> bool {
        pod.metadata.namespace == self.metadata.namespace
            && pod.metadata.deletion_timestamp.is_none()
            && !pod.is_over()
            && self.spec.selector.matches(&pod.metadata.labels)
    }

    /// Lowers the status to the number of pods that exist. The status may be stale, because a
    /// webhook that blocks the pods may block status updates too.
    pub fn correct_status(&mut self, pods: i64) {
        let WorkloadStatus { replicas, current_number_scheduled, ready_replicas, .. } =
            &mut self.status;
        for count in [replicas, current_number_scheduled, ready_replicas] {
            *count = pods.min(*count);
        }
    }

    /// The account of its pods, where a Service with this selector leads to them.
    pub fn account_behind(&self, selector: &Labels) -> Option<&str> {
        let Pod { metadata, spec, .. } = &self.spec.template;
        let is_selected = !selector.is_empty() && Selector::of(selector).matches(&metadata.labels);
        is_selected.then_some(match &*spec.service_account_name {
            "" => "default",
            name => name,
        })
    }

    pub fn shown(&self) -> String {
        format!("{} {}", self.kind, self.metadata.path())
    }
}

impl Event {
    pub fn time(&self) -> Option<Timestamp> {
        self.series.last_observed_time.or(self.last_timestamp).or(self.event_time)
    }
}

impl ClusterRoleBinding {
    pub fn add_to(&self, evidence: &mut Evidence) {
        let account = |subject: &Reference| match &*subject.kind {
            "ServiceAccount" => Some((subject.namespace.clone(), subject.name.clone())),
            "User" => {
                let account = subject.name.strip_prefix("system:serviceaccount:")?;
                account.split_once(':').map(|(namespace, name)| (namespace.into(), name.into()))
            }
            _ => None,
        };
        evidence.signs.cluster_role_bindings.insert(self.metadata.name.clone());
        evidence.bound_accounts.extend(self.subjects.iter().filter_map(account));
    }
}

impl ClusterRole {
    pub fn may_register_webhooks(&self) -> bool {
        let has = |list: &[String], wanted: &str| {
            list.iter().any(|item| item == "*" || item.ends_with(wanted))
        };
        self.rules.iter().any(|grant| {
            has(&grant.api_groups, "admissionregistration.k8s.io")
                && has(&grant.resources, "webhookconfigurations")
                && has(&grant.verbs, "create")
                && grant.resource_names.is_empty()
        })
    }
}

impl Crd {
    pub fn converts(&self) -> bool {
        self.spec.conversion.strategy == "Webhook"
    }
}

impl ApiService {
    /// The apiserver's verdict, where it is that the API is not available.
    pub fn outage(&self) -> Option<&Condition> {
        condition(&self.status.conditions, "Available")
            .filter(|available| available.status != "True" && self.spec.service.is_some())
    }
}
