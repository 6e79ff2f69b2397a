//! What the controller watches beside configurations and Services. It works without any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::Client;
use kube::api::DynamicObject;
use kube::core::{NotUsed, Object};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::ApiError;
use super::api::{self, API_SERVICE, CLUSTER_ROLE_BINDING, CRD, CRD_PAGE, Kind, NAMESPACE};
use super::cache::{Cache, Query};
use crate::model::objects::{
    AdmissionPolicy, ApiService, ClusterRoleBinding, Crd, CrdSpec, Meta, Namespace, Workload,
};

pub struct Watches {
    client: Client,
    changed: Arc<Notify>,
    policies: Option<[Cache<AdmissionPolicy>; 2]>,
    namespaces: Option<Cache<Namespace>>,
    discovery: Option<(Cache<ApiService>, Cache<Crd>)>,
    bindings: Option<Cache<ClusterRoleBinding>>,
    /// By namespace.
    workloads: BTreeMap<String, [Cache<Workload>; 3]>,
}

/// What they held at one moment.
#[derive(Default)]
pub struct Watched {
    /// With their kinds.
    pub policies: Vec<(&'static str, Arc<AdmissionPolicy>)>,
    /// `None` until their first list has come, or has failed.
    pub namespaces: Option<Vec<Arc<Namespace>>>,
    pub api_services: Vec<Arc<ApiService>>,
    /// Those with a conversion webhook.
    pub crds: Vec<Arc<Crd>>,
    /// The namespace and name of each service account that a ClusterRoleBinding names.
    pub bound_accounts: BTreeSet<(String, String)>,
    /// Each has only its pods' labels and account.
    pub workloads: Vec<Arc<Workload>>,
    /// What cannot be read, and why.
    pub unseen: BTreeMap<&'static str, ApiError>,
}

impl Watches {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        let (policies, namespaces, discovery, bindings, workloads) = Default::default();
        Self { client, changed, policies, namespaces, discovery, bindings, workloads }
    }

    pub fn set(&mut self, protects: bool, discovers: bool) {
        let policies = || AdmissionPolicy::KINDS.map(|kind| self.start(api::policy_kind(kind)));
        if protects != self.policies.is_some() {
            self.policies = protects.then(policies);
            self.namespaces = protects.then(|| self.start(NAMESPACE));
        }
        if discovers != self.discovery.is_some() {
            self.discovery = discovers.then(|| (self.start(API_SERVICE), self.crds()));
        }
    }

    /// Looks for an administrator's evidence on the webhooks in these namespaces.
    pub fn look_for_evidence(&mut self, namespaces: &BTreeSet<String>) {
        if namespaces.is_empty() == self.bindings.is_some() {
            self.bindings = (!namespaces.is_empty()).then(|| self.start(CLUSTER_ROLE_BINDING));
        }
        // Only where a binding names some account, so that no tenant's namespace is read for nothing.
        let accounts = self.bound_accounts(&mut BTreeMap::new());
        let bound =
            &BTreeSet::from_iter(accounts.into_iter().map(|(namespace, _)| namespace)) & namespaces;
        self.workloads.retain(|namespace, _| bound.contains(namespace));
        for namespace in bound {
            if !self.workloads.contains_key(&namespace) {
                let caches = ["Deployment", "StatefulSet", "DaemonSet"]
                    .map(|kind| self.workloads(kind, &namespace));
                self.workloads.insert(namespace, caches);
            }
        }
    }

    fn bound_accounts(
        &self,
        unseen: &mut BTreeMap<&'static str, ApiError>,
    ) -> BTreeSet<(String, String)> {
        let what = "the ClusterRoleBindings that let webhooks which gate each other come back";
        let bindings = self.bindings.as_ref().and_then(|cache| read(cache, what, unseen));
        bindings.iter().flatten().flat_map(|binding| binding.accounts()).collect()
    }

    fn workloads(&self, kind: &str, namespace: &str) -> Cache<Workload> {
        let read = |object: DynamicObject, _: Option<&Workload>| {
            let whole: Workload = api::view(object)?;
            let mut kept = Workload::default();
            kept.metadata.namespace = whole.metadata.namespace;
            kept.spec.template.metadata.labels = whole.spec.template.metadata.labels;
            kept.spec.template.spec.service_account_name =
                whole.spec.template.spec.service_account_name;
            Some(kept)
        };
        let query = Query { page: Some(CRD_PAGE), is_optional: true, ..Query::default() };
        Cache::start(
            api::api(&self.client, ("apps", "v1", kind), namespace),
            query,
            &self.changed,
            Box::new(read),
        )
    }

    pub fn get(&self) -> Watched {
        let mut all = Watched::default();
        let unseen = &mut all.unseen;
        for (kind, cache) in AdmissionPolicy::KINDS.into_iter().zip(self.policies.iter().flatten())
        {
            let listed = read(cache, "admission policies that copy the condition", unseen);
            all.policies.extend(listed.into_iter().flatten().map(|policy| (kind, policy)));
        }
        let what = "the labels of namespaces, for selectors";
        all.namespaces = self.namespaces.as_ref().and_then(|cache| read(cache, what, unseen));
        all.bound_accounts = self.bound_accounts(unseen);
        for cache in self.workloads.values().flatten() {
            let what = "the accounts of webhooks that gate each other";
            all.workloads.extend(read(cache, what, unseen).into_iter().flatten());
        }
        if let Some((api_services, crds)) = &self.discovery {
            all.api_services = read(api_services, "APIServices", unseen).unwrap_or_default();
            all.crds = read(crds, "conversion webhooks", unseen).unwrap_or_default();
        }
        all
    }

    fn start<T: DeserializeOwned + Send + Sync + 'static>(&self, kind: Kind<'_>) -> Cache<T> {
        let read = |mut object: DynamicObject, _: Option<&T>| {
            (object.metadata.annotations, object.metadata.managed_fields) = (None, None);
            api::view(object)
        };
        let query = Query { is_optional: true, ..Query::default() };
        Cache::start(api::api(&self.client, kind, ""), query, &self.changed, Box::new(read))
    }

    /// Their schemas are skipped while they are parsed.
    fn crds(&self) -> Cache<Crd> {
        let read = |object: Object<CrdSpec, NotUsed>, _: Option<&Crd>| {
            let metadata = Meta { name: object.metadata.name?, ..Meta::default() };
            Some(Crd { metadata, spec: object.spec, ..Crd::default() }).filter(Crd::converts)
        };
        let query = Query { page: Some(CRD_PAGE), is_optional: true, ..Query::default() };
        Cache::start(api::api(&self.client, CRD, ""), query, &self.changed, Box::new(read))
    }
}

fn read<T: Send + Sync + 'static>(
    cache: &Cache<T>,
    what: &'static str,
    unseen: &mut BTreeMap<&'static str, ApiError>,
) -> Option<Vec<Arc<T>>> {
    let contents = cache.contents();
    // Where the cluster has no such kind, there is nothing to miss.
    let error = contents.error().filter(|error| !matches!(error, ApiError::NotFound(_)));
    unseen.extend(error.map(|error| (what, error.clone())));
    let is_known = contents.is_synced || matches!(error, Some(ApiError::Forbidden(_)));
    is_known.then(|| contents.objects.values().cloned().collect())
}
