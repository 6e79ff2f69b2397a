//! Admission policies, their bindings, and whether the parameters that they need exist.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::{Api, ApiResource, GroupVersionKind};
use serde::de::IgnoredAny;

use super::{Loader, Purpose, page};
use crate::k8s::api::{self, Partial, View};
use crate::k8s::{ApiError, policies};
use crate::model::Snapshot;
use crate::model::admission_policy::{AdmissionPolicy, ParamRef, Parameters};
use crate::model::objects::{Reference, WorkloadBody};
use crate::policy::Policy;

impl Loader<'_> {
    pub(super) async fn policies(&self, snapshot: &mut Snapshot, policy: &Policy) {
        let version = self
            .further("mutating admission policies", policies::mutating_version(self.client).await)
            .flatten();
        for kind in AdmissionPolicy::KINDS {
            let what = format!("each {kind}");
            let listed = self.served(kind, version).await;
            // `drill` and `rescue` work without the right to list policies, and say that they did
            // not look.
            let listed = match self.purpose {
                Purpose::Drill => self.further(&what, listed),
                _ => self.noted(&what, listed),
            };
            let policies: Vec<AdmissionPolicy> = listed.unwrap_or_default();
            if policies.is_empty() {
                continue;
            }
            snapshot.policies.extend(policies.into_iter().map(|policy| (kind, policy)));
            let bindings = self.served(&format!("{kind}Binding"), version).await;
            let bindings =
                self.further(&format!("whether any {kind} blocks critical requests"), bindings);
            snapshot
                .policy_bindings
                .extend(bindings.into_iter().flatten().map(|binding| (kind, binding)));
        }
        if snapshot.policy_bindings.is_empty() {
            return;
        }
        let namespaces = snapshot.critical_namespaces(&snapshot.rules(policy));
        let mut parameters = BTreeMap::new();
        for (kind, policy, binding) in snapshot.bound_policies() {
            let Some(param_kind) = &policy.spec.param_kind else { continue };
            let name = &binding.metadata.name;
            let found =
                self.parameters(param_kind, binding.spec.param_ref.as_ref(), &namespaces).await;
            let found = self.further(&format!("the parameters of {kind}Binding {name}"), found);
            parameters.extend(found.map(|found| ((kind, name.clone()), found)));
        }
        snapshot.parameters = parameters;
        self.pod_specs(snapshot, &namespaces).await;
    }

    /// Empty where this release of Kubernetes lacks the kind.
    async fn served<T: View>(
        &self,
        kind: &str,
        mutating_version: Option<&str>,
    ) -> Result<Vec<T>, ApiError> {
        let Some(kind) = api::policy_kind(kind, mutating_version) else { return Ok(Vec::new()) };
        match self.pages(kind, "", page(), Some).await {
            Err(ApiError::NotFound(_)) => Ok(Vec::new()),
            listed => listed,
        }
    }

    async fn parameters(
        &self,
        Reference { api_version, kind, .. }: &Reference,
        wanted: Option<&ParamRef>,
        namespaces: &BTreeSet<String>,
    ) -> Result<Parameters, ApiError> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let discovery = match group {
            "" => self.call(self.client.list_core_api_resources(version)).await,
            _ => self.call(self.client.list_api_group_resources(api_version)).await,
        };
        let served = match discovery {
            Err(ApiError::NotFound(_)) => Vec::new(),
            discovery => discovery?.resources,
        };
        let Some(served) =
            served.iter().find(|resource| resource.kind == *kind && !resource.name.contains('/'))
        else {
            return Ok(Parameters::NoSuchKind);
        };
        let Some(wanted) = wanted.filter(|wanted| wanted.is_required()) else {
            return Ok(Parameters::Shared(true));
        };
        if (group, kind.as_str()) == ("", "Secret") {
            return Err(ApiError::Refused("they are in a Secret, and this reads none".into()));
        }
        let resource = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(group, version, kind),
            &served.name,
        );
        if !served.namespaced || !wanted.namespace.is_empty() {
            let api = if served.namespaced {
                Api::namespaced_with(self.client.clone(), &wanted.namespace, &resource)
            } else {
                Api::all_with(self.client.clone(), &resource)
            };
            return Ok(Parameters::Shared(self.has_any(&api, wanted).await?));
        }
        let mut found = BTreeMap::new();
        for namespace in namespaces {
            let api = Api::namespaced_with(self.client.clone(), namespace, &resource);
            found.insert(namespace.clone(), self.has_any(&api, wanted).await?);
        }
        Ok(Parameters::PerNamespace(found))
    }

    async fn has_any(
        &self,
        api: &Api<Partial<IgnoredAny>>,
        wanted: &ParamRef,
    ) -> Result<bool, ApiError> {
        if wanted.name.is_empty() {
            let params = page().limit(1).labels_from(&wanted.selector.0);
            return Ok(!self.call(api::list_page(api, &params)).await?.0.is_empty());
        }
        match self.call(api.get(&wanted.name)).await {
            Err(ApiError::NotFound(_)) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Ignores errors, because the same lists were just read and any error was noted then.
    async fn pod_specs(&self, snapshot: &mut Snapshot, namespaces: &BTreeSet<String>) {
        let workloads = snapshot
            .workloads
            .iter()
            .filter(|workload| namespaces.contains(&workload.metadata.namespace));
        let wanted = BTreeSet::from_iter(workloads.clone().map(|workload| workload.shown()));
        let lists = BTreeSet::from_iter(
            workloads.map(|workload| (workload.kind.clone(), workload.metadata.namespace.clone())),
        );
        for (kind, namespace) in lists {
            let spec = |WorkloadBody { metadata, spec }| {
                let shown = format!("{kind} {}", metadata.path());
                wanted.contains(&shown).then_some((shown, spec.template.spec))
            };
            let listed = self.pages(("apps", "v1", &kind), &namespace, page(), spec).await;
            snapshot.pod_specs.extend(listed.unwrap_or_default());
        }
    }
}
