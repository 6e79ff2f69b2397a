//! Reads manifests into a [`Snapshot`]. A document that cannot be read is noted, and hides no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::admission_policy::{AdmissionPolicy, Parameters};
use super::documents::Reader;
use super::matching::Matcher;
use super::objects::{
    ClusterRole, ClusterRoleBinding, Crd, Meta, Named, Namespace, Pod, Service, Workload,
};
use super::{
    CallTarget, Configuration, Entry, Gap, ServiceBackend, ServiceRef, Snapshot, Unchecked, olm,
};
use crate::admission::Phase;
use crate::policy::Installed;
use crate::policy::installed::SYSTEM_NAMESPACES;
use crate::text::{decode_strictly, excerpt};

#[derive(Default)]
struct Reading {
    snapshot: Snapshot,
    services: Vec<Service>,
    /// Pods, and workloads' pod templates.
    pods: Vec<Pod>,
    objects: usize,
    /// Every object's metadata, by kind, since any object can be a policy's parameter.
    metadata: BTreeMap<String, Vec<Meta>>,
    reader: Reader,
}

const NEEDED: [(&str, &str); 3] =
    [("ConfigMap", "configmaps"), ("Secret", "secrets"), ("ServiceAccount", "serviceaccounts")];

impl Snapshot {
    /// Takes each file's name, and its bytes or why it has none.
    pub fn from_files(
        files: impl IntoIterator<Item = (String, Result<Vec<u8>, String>)>,
        now: Timestamp,
    ) -> Self {
        let mut reading = Reading::default();
        let mut names = Vec::new();
        for (name, bytes) in files {
            match bytes.as_deref().map_err(String::as_str).and_then(|bytes| decode_strictly(bytes))
            {
                Ok(text) => reading.file(&name, &text),
                Err(why) => reading.note(&name, why),
            }
            names.push(name);
        }
        // This happens, for example, with the output of a `helm template` that failed.
        if reading.objects == 0 && reading.snapshot.unchecked.is_empty() {
            let why = "there is no Kubernetes object here; give manifests as YAML or JSON";
            reading.note(&excerpt(&names.join(", "), 200), why);
        }
        Self { now, ..reading.finish() }
    }
}

impl Reading {
    fn file(&mut self, name: &str, text: &str) {
        for document in self.reader.documents(text) {
            let flaws = match document {
                Ok((line, value)) => {
                    self.document(value).into_iter().map(|why| (line, why)).collect()
                }
                Err(flaw) => vec![flaw],
            };
            flaws.iter().for_each(|(line, why)| self.note(&format!("{name}, line {line}"), why));
        }
    }

    /// Returns what is wrong with it.
    fn document(&mut self, mut value: Value) -> Vec<String> {
        let kind = value["kind"].as_str().unwrap_or_default().to_owned();
        let has_items = value.get("items").is_some_and(|items| items.is_array() || items.is_null());
        let items = match (&mut value, kind.strip_suffix("List")) {
            (Value::Null, _) => return Vec::new(),
            (Value::Array(items), _) => std::mem::take(items),
            (Value::Object(_), Some(item_kind)) if has_items => {
                self.objects += 1;
                let mut items =
                    value["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
                // The apiserver's own lists leave the kind off their items.
                for item in items.iter_mut().filter_map(Value::as_object_mut) {
                    item.entry("kind").or_insert(item_kind.into());
                    item.entry("apiVersion").or_insert(value["apiVersion"].clone());
                }
                items
            }
            (Value::Object(_), _) => {
                let name =
                    excerpt(value["metadata"]["name"].as_str().unwrap_or("without a name"), 253);
                let flaw = self.object(&kind, value).err();
                let named = |why| format!("{kind} {name}: {why}").trim_start().to_owned();
                return flaw.map(named).into_iter().collect();
            }
            _ => {
                return vec![
                    "this is not a Kubernetes object; remove it, or comment it out".into(),
                ];
            }
        };
        // A list of plain values is some other tool's file.
        let items = items.into_iter().enumerate().filter(|(_, item)| item.is_object());
        let flaws = items.flat_map(|(at, item)| {
            self.document(item).into_iter().map(move |why| format!("item {}: {why}", at + 1))
        });
        flaws.collect()
    }

    fn object(&mut self, kind: &str, mut value: Value) -> Result<(), String> {
        drop_nulls(&mut value);
        self.objects += usize::from(!kind.is_empty());
        let version = value["apiVersion"].as_str().unwrap_or_default().to_owned();
        let group = version.rsplit_once('/').map_or("", |(group, _)| group);
        if let Ok(Named { metadata }) = typed(&value) {
            self.metadata
                .entry(kind.into())
                .or_default()
                .push(Meta { annotations: BTreeMap::new(), ..metadata });
        }
        let policy_kind = AdmissionPolicy::KINDS.into_iter().find(|known| kind.starts_with(known));
        match (group, kind) {
            (_, "MutatingWebhookConfiguration") => self.configuration(Phase::Mutating, value)?,
            (_, "ValidatingWebhookConfiguration") => {
                self.configuration(Phase::Validating, value)?
            }
            ("admissionregistration.k8s.io", _) if let Some(policy_kind) = policy_kind => {
                if kind.ends_with("Binding") {
                    self.snapshot.policy_bindings.push((policy_kind, typed(&value)?))
                } else {
                    self.snapshot.policies.push((policy_kind, typed(&value)?))
                }
            }
            ("", "Service") => self.services.push(typed(&value)?),
            ("", "Pod") => self.pods.push(typed(&value)?),
            ("", "Node") => self.snapshot.nodes.push(typed(&value)?),
            ("", _)
                if let Some((_, resource)) =
                    NEEDED.into_iter().find(|(needed, _)| *needed == kind) =>
            {
                // Only the name is used, so no flaw in the rest is worth a refusal.
                let Named { metadata } = typed(&value).unwrap_or_default();
                self.snapshot.existing.insert((resource, metadata.namespace, metadata.name));
            }
            ("operators.coreos.com", "ClusterServiceVersion") => {
                if value["spec"].get("webhookdefinitions").is_some() {
                    self.needs_cluster("a ClusterServiceVersion's webhookdefinitions", olm::CAVEAT);
                }
                self.document(olm::objects(&value).into()).into_iter().next().map_or(Ok(()), Err)?
            }
            ("rbac.authorization.k8s.io", "ClusterRoleBinding") => {
                let binding: ClusterRoleBinding = typed(&value)?;
                binding.add_to(&mut self.snapshot.evidence);
                let has_account =
                    binding.subjects.iter().any(|subject| subject.kind == "ServiceAccount");
                if binding.role_ref.name == "cluster-admin" && has_account {
                    self.may_register("ClusterRoleBinding", &binding.metadata);
                }
            }
            ("rbac.authorization.k8s.io", "ClusterRole") => {
                let role: ClusterRole = typed(&value)?;
                if role.may_register_webhooks() {
                    self.may_register("ClusterRole", &role.metadata);
                }
            }
            ("", "Namespace") => {
                let namespace: Namespace = typed(&value)?;
                self.snapshot.namespaces.insert(namespace.metadata.name.clone(), namespace);
            }
            ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet") => {
                let workload: Workload = typed(&value)?;
                if workload.spec.replicas != Some(0) || kind != "ReplicaSet" {
                    let mut pod = workload.spec.template.clone();
                    pod.metadata.namespace = workload.metadata.namespace.clone();
                    pod.metadata.name = workload.metadata.name.clone();
                    self.pods.push(pod);
                    self.snapshot
                        .pod_specs
                        .insert(workload.shown(), value["spec"]["template"]["spec"].take());
                    self.snapshot.workloads.push(workload);
                }
            }
            ("apiregistration.k8s.io", "APIService") => {
                self.snapshot.api_services.push(typed(&value)?)
            }
            ("apiextensions.k8s.io", "CustomResourceDefinition") => {
                self.snapshot.crds.extend(Some(typed(&value)?).filter(Crd::converts));
            }
            ("addons.cluster.x-k8s.io", "ClusterResourceSet") => {
                self.snapshot.resource_sets.push(typed(&value)?);
            }
            _ if value["webhooks"][0].get("clientConfig").is_some() => {
                let [mutating, validating] = Phase::BOTH.map(super::kind);
                return Err(format!(
                    "it has webhooks, so its kind must be {mutating} or {validating}"
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn configuration(&mut self, phase: Phase, mut value: Value) -> Result<(), String> {
        #[derive(serde::Deserialize)]
        struct Webhooks<T> {
            #[serde(default = "Vec::new")]
            webhooks: Vec<T>,
        }
        if value["apiVersion"].as_str().is_some_and(|version| version.ends_with("/v1beta1")) {
            return Err("v1beta1 has other defaults, and went in Kubernetes 1.22; use admissionregistration.k8s.io/v1".into());
        }
        typed::<Webhooks<Matcher>>(&value)?;
        for (at, entry) in typed::<Webhooks<Entry>>(&value)?.webhooks.iter().enumerate() {
            let wrong = |key, why: &str| format!("webhooks[{at}].{key}: {why}");
            let config = &entry.client_config;
            if config.url.is_some() == config.service.is_some() {
                return Err(wrong("clientConfig", "give it either a url or a service"));
            }
            config.destination().map_err(|why| wrong("clientConfig.url", &why))?;
            if !matches!(entry.failure_policy.as_deref(), None | Some("Fail" | "Ignore")) {
                return Err(wrong("failurePolicy", "write Fail or Ignore"));
            }
            if !(1..=30).contains(&entry.timeout()) {
                return Err(wrong("timeoutSeconds", "choose from 1 to 30"));
            }
        }
        if value["metadata"]["name"].is_null() {
            let generated =
                value["metadata"]["generateName"].as_str().map(|prefix| format!("{prefix}*"));
            value["metadata"]["name"] = generated.ok_or("give it a metadata.name")?.into();
        }
        let configuration = Configuration::from_object(phase, typed(&value)?);
        // As with `kubectl apply`, the last of one name wins.
        self.snapshot.configurations.insert(configuration.key.clone(), Arc::new(configuration));
        Ok(())
    }

    fn note(&mut self, place: &str, why: &str) {
        self.snapshot.unchecked.push(Unchecked::new(Gap::Unreadable, place, why));
    }

    fn needs_cluster(&mut self, what: &str, why: &str) {
        self.snapshot.unchecked.push(Unchecked::new(Gap::NeedsCluster, what, why));
    }

    fn may_register(&mut self, kind: &str, Meta { name, .. }: &Meta) {
        let why = "it may create webhook configurations, as operators do when they start; run this without -f once it runs";
        self.needs_cluster(
            &format!("any webhook that the account with {kind} {name} registers"),
            why,
        );
    }

    fn note_entries_without_rules(&mut self) {
        for original in Vec::from_iter(self.snapshot.originals()) {
            for entry in original.entries.iter().filter(|entry| entry.matcher().rules.is_empty()) {
                let why = "it has no rules, so its operator probably fills them in when it starts; run this without -f once it runs";
                self.needs_cluster(&format!("the entry {} of {}", entry.name, original.key), why);
            }
        }
    }

    fn find_parameters(&mut self) {
        let mut found = BTreeMap::new();
        let namespaces =
            self.snapshot.namespaces.keys().map(String::as_str).chain(SYSTEM_NAMESPACES);
        for (kind, policy, binding) in self.snapshot.bound_policies() {
            let (Some(param_kind), Some(wanted)) =
                (&policy.spec.param_kind, &binding.spec.param_ref)
            else {
                continue;
            };
            let objects = self.metadata.get(&param_kind.kind).into_iter().flatten();
            let own_namespaces = BTreeSet::from_iter(
                objects.filter(|object| wanted.selects(object)).map(|object| &*object.namespace),
            );
            // One with no namespace is cluster-scoped, or leaves that to the installer.
            let parameters = if own_namespaces.is_empty()
                || own_namespaces.contains("")
                || !wanted.namespace.is_empty()
            {
                Parameters::Shared(
                    own_namespaces.contains("") || own_namespaces.contains(&*wanted.namespace),
                )
            } else {
                Parameters::PerNamespace(
                    namespaces
                        .clone()
                        .map(|namespace| (namespace.into(), own_namespaces.contains(namespace)))
                        .collect(),
                )
            };
            found.insert((kind, binding.metadata.name.clone()), parameters);
        }
        self.snapshot.parameters = found;
    }

    fn finish(mut self) -> Snapshot {
        self.snapshot.installed = Installed::default().after(&self.snapshot.evidence);
        let targets = self.snapshot.call_targets();
        let called =
            Vec::from_iter(targets.iter().filter_map(|target| target.config.service.as_ref()));
        self.find_parameters();
        self.note_entries_without_rules();
        for wanted @ ServiceRef { namespace, name, .. } in called {
            match self.backend(wanted, &targets) {
                Some(backend) => {
                    drop(self.snapshot.backends.insert((namespace.clone(), name.clone()), backend))
                }
                None => {
                    let what = format!("the ports of Service {namespace}/{name}");
                    self.needs_cluster(&what, "the Service is not among the manifests");
                }
            }
        }
        if self.objects > 0 && targets.is_empty() {
            let why = "the manifests hold none, but some operators register theirs when they start";
            self.needs_cluster("webhooks", why);
        }
        self.needs_cluster(
            "endpoints, served certificates, workloads, and the cluster's own namespaces and webhooks",
            "manifests do not show them; run this without -f",
        );
        self.snapshot
    }

    /// What ties a caller to its vendor: its own name, and the custom API groups that it is for.
    fn subjects(&self, target: &CallTarget) -> Vec<String> {
        let name = &target.object.name;
        let mut groups = Vec::new();
        if target.entry.is_empty() {
            groups.extend(name.split_once('.').map(|(_, group)| group.to_owned()));
        }
        for original in self.snapshot.originals().filter(|original| original.key.name == *name) {
            let rules = original.entries.iter().flat_map(|entry| entry.matcher().rules);
            groups.extend(rules.flat_map(|rule| rule.api_groups));
        }
        groups.retain(|group| group.contains('.') && !group.ends_with(".k8s.io"));
        groups.push(name.clone());
        groups
    }

    /// `None` where the manifests do not say.
    fn backend(&self, wanted: &ServiceRef, targets: &[CallTarget]) -> Option<ServiceBackend> {
        // Charts often leave the namespace to `helm install`.
        let is_here = |namespace: &str| namespace.is_empty() || namespace == wanted.namespace;
        let mut namesakes =
            self.services.iter().filter(|service| service.metadata.name == wanted.name);
        let own_namespaces = namesakes.clone().map(|service| service.metadata.namespace.clone());
        let Some(service) = namesakes.rfind(|service| is_here(&service.metadata.namespace)) else {
            // A Service of the same name elsewhere may be another vendor's, if only unrelated
            // webhooks call it.
            let subjects_at = |namespace: &str| {
                let calls_it = |target: &&CallTarget| {
                    target.config.service.as_ref().is_some_and(|service| {
                        (&*service.namespace, &service.name) == (namespace, &wanted.name)
                    })
                };
                BTreeSet::from_iter(
                    targets.iter().filter(calls_it).flat_map(|target| self.subjects(target)),
                )
            };
            let own = subjects_at(&wanted.namespace);
            let is_likely = |own_namespace: &String| {
                let theirs = subjects_at(own_namespace);
                theirs.is_empty() || !theirs.is_disjoint(&own)
            };
            let elsewhere = Vec::from_iter(own_namespaces.filter(is_likely));
            return (!elsewhere.is_empty())
                .then(|| ServiceBackend { elsewhere, ..ServiceBackend::default() });
        };
        let selected = self.pods.iter().filter(|pod| {
            is_here(&pod.metadata.namespace) && service.selects(&pod.metadata.labels)
        });
        let pods = (!service.spec.selector.is_empty()).then(|| selected.cloned().collect());
        Some(ServiceBackend { service: Some(service.clone()), pods, ..ServiceBackend::default() })
    }
}

fn typed<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let why = excerpt(&error.inner().to_string(), 200);
        let why = ["u16", "u32", "i64"].iter().fold(why, |why, rust| {
            why.replace(&format!("expected {rust}"), "expected a number in range, without quotes")
        });
        format!("{}: {why}; correct that field", error.path())
    })
}

/// Kubernetes reads `key:` with nothing after it as no key.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
