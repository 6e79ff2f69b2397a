//! What the controller watches beside configurations and Services. It works without any of it.
//!
//! Nothing here reads a tenant's namespace, unless a webhook lives there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use kube::Client;
use kube::api::DynamicObject;
use kube::core::{NotUsed, Object};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::api::{self, API_SERVICE, CLUSTER_ROLE_BINDING, CRD, Kind, NAMESPACE, SMALL_PAGE};
use super::cache::{Cache, Query};
use super::detect::Detection;
use super::{ApiError, ServiceName};
use crate::model::admission_policy::AdmissionPolicy;
use crate::model::objects::{ApiService, ClusterRoleBinding, Crd, CrdSpec, Meta, Workload};
use crate::model::selector::Labels;

pub struct Watches {
    client: Client,
    changed: Arc<Notify>,
    bindings: Option<Cache<ClusterRoleBinding>>,
    /// By kind and version.
    policies: BTreeMap<(&'static str, &'static str), Cache<AdmissionPolicy>>,
    discovery: Option<(Cache<ApiService>, Cache<Crd>)>,
    namespaces: Option<(Namespaces, Vec<Cache<Labels>>)>,
    /// The service accounts of the workloads behind each Service, keyed by the Service and its
    /// selector.
    accounts: BTreeMap<(ServiceName, Labels), [Cache<String>; 3]>,
}

/// The watches that depend on which webhooks the cluster has.
#[derive(Default)]
pub struct Wanted {
    pub namespaces: Option<Namespaces>,
    /// The Services whose pods' accounts matter, with their selectors.
    pub accounts_behind: BTreeSet<(ServiceName, Labels)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Namespaces {
    Named(BTreeSet<String>),
    /// A rule with a pattern could match any namespace.
    All,
}

/// What the watches held at one moment.
#[derive(Default)]
pub struct Watched {
    /// Each admission policy, with its kind.
    pub policies: Vec<(&'static str, Arc<AdmissionPolicy>)>,
    /// The namespaces that were asked for, and the labels of those that exist. It is `None` until
    /// they are listed.
    pub namespaces: Option<(Namespaces, BTreeMap<String, Arc<Labels>>)>,
    pub api_services: Vec<Arc<ApiService>>,
    /// The CRDs that have a conversion webhook.
    pub crds: Vec<Arc<Crd>>,
    /// What ClusterRoleBindings show. `None` until their first list has come, or has failed.
    pub bindings: Option<Detection>,
    /// Each Service with each account of the workloads behind it.
    pub accounts_behind: BTreeSet<(ServiceName, String)>,
    /// What cannot be read, and why.
    pub unseen: BTreeMap<&'static str, ApiError>,
}

/// Keeps a watch's URL within what proxies accept.
const NAMES_PER_WATCH: usize = 100;
const MAX_WORKLOADS: usize = 100;

impl Namespaces {
    pub fn include(&self, name: &str) -> bool {
        match self {
            Self::Named(names) => names.contains(name),
            Self::All => true,
        }
    }
}

impl Watches {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        Self {
            client,
            changed,
            bindings: None,
            policies: BTreeMap::new(),
            discovery: None,
            namespaces: None,
            accounts: BTreeMap::new(),
        }
    }

    /// `mutating_version` is the API version that serves mutating admission policies, if any does.
    pub fn set(&mut self, protects: bool, discovers: bool, mutating_version: Option<&'static str>) {
        if protects != self.bindings.is_some() {
            self.bindings = protects.then(|| self.start(CLUSTER_ROLE_BINDING));
        }
        let mut before = std::mem::take(&mut self.policies);
        let served = AdmissionPolicy::KINDS.map(|kind| api::policy_kind(kind, mutating_version));
        if protects {
            for served @ (_, version, kind) in served.into_iter().flatten() {
                let cache = before.remove(&(kind, version)).unwrap_or_else(|| self.start(served));
                self.policies.insert((kind, version), cache);
            }
        }
        if discovers != self.discovery.is_some() {
            self.discovery = discovers.then(|| (self.start(API_SERVICE), self.crds()));
        }
    }

    pub fn want(&mut self, wanted: Wanted) {
        if self.namespaces.as_ref().map(|(which, _)| which) != wanted.namespaces.as_ref() {
            self.namespaces = wanted.namespaces.map(|which| (which.clone(), self.labels(which)));
        }
        self.accounts.retain(|behind, _| wanted.accounts_behind.contains(behind));
        for behind in wanted.accounts_behind {
            if !self.accounts.contains_key(&behind) {
                let ((namespace, _), selector) = &behind;
                let caches = ["Deployment", "StatefulSet", "DaemonSet"]
                    .map(|kind| self.accounts(kind, namespace, selector.clone()));
                self.accounts.insert(behind, caches);
            }
        }
    }

    pub fn get(&self) -> Watched {
        let mut all = Watched::default();
        let unseen = &mut all.unseen;
        if let Some(bindings) = &self.bindings {
            for (&(kind, _), cache) in &self.policies {
                let listed = read(cache, "admission policies that copy the condition", unseen);
                let listed = listed.unwrap_or_default().into_values();
                all.policies.extend(listed.map(|policy| (kind, policy)));
            }
            let bindings = bindings.contents();
            let mut found = Detection { error: bindings.error().cloned(), ..Detection::default() };
            bindings.objects.values().for_each(|binding| binding.add_to(&mut found.evidence));
            all.bindings = (bindings.is_synced || found.error.is_some()).then_some(found);
        }
        if let Some((which, caches)) = &self.namespaces {
            let what = "the labels of namespaces, for selectors";
            let listed: Option<Vec<_>> =
                caches.iter().map(|cache| read(cache, what, unseen)).collect();
            all.namespaces =
                listed.map(|lists| (which.clone(), lists.into_iter().flatten().collect()));
        }
        for ((service, _), caches) in &self.accounts {
            let what = "the accounts of webhooks that gate each other";
            let listed = caches.iter().filter_map(|cache| read(cache, what, unseen)).flatten();
            all.accounts_behind.extend(listed.map(|(_, name)| (service.clone(), (*name).clone())));
        }
        if let Some((api_services, crds)) = &self.discovery {
            let api_services = read(api_services, "APIServices", unseen).unwrap_or_default();
            all.api_services = api_services.into_values().collect();
            let crds = read(crds, "conversion webhooks", unseen).unwrap_or_default();
            all.crds = crds.into_values().collect();
        }
        all
    }

    fn start<T: DeserializeOwned + PartialEq + Send + Sync + 'static>(
        &self,
        kind: Kind<'_>,
    ) -> Cache<T> {
        let read = |mut object: DynamicObject, _: Option<&T>| {
            object.metadata.annotations = None;
            object.metadata.managed_fields = None;
            api::view(object)
        };
        let query = Query { is_optional: true, ..Query::default() };
        Cache::start(api::api(&self.client, kind, ""), query, &self.changed, Box::new(read))
    }

    fn labels(&self, which: Namespaces) -> Vec<Cache<Labels>> {
        let start = |labels| {
            let read = |object: DynamicObject, _: Option<&Labels>| {
                Some(object.metadata.labels.unwrap_or_default())
            };
            let query = Query { labels, ..in_small_pages() };
            Cache::start(
                api::api(&self.client, NAMESPACE, ""),
                query,
                &self.changed,
                Box::new(read),
            )
        };
        let Namespaces::Named(names) = which else { return vec![start(None)] };
        let chunks = names.iter().filter(|name| api::is_dns_label(name)).chunks(NAMES_PER_WATCH);
        let selector = |mut names: itertools::Chunk<'_, _>| {
            Some(format!("kubernetes.io/metadata.name in ({})", names.join(",")))
        };
        chunks.into_iter().map(selector).map(start).collect()
    }

    fn accounts(&self, kind: &str, namespace: &str, selector: Labels) -> Cache<String> {
        let read = move |object: DynamicObject, _: Option<&String>| {
            api::view::<Workload>(object)?.account_behind(&selector).map(str::to_owned)
        };
        let query = Query { room: Some(MAX_WORKLOADS), ..in_small_pages() };
        let workloads = api::api(&self.client, ("apps", "v1", kind), namespace);
        Cache::start(workloads, query, &self.changed, Box::new(read))
    }

    /// Skips each CRD's schema while parsing, since schemas are large.
    fn crds(&self) -> Cache<Crd> {
        let read = |object: Object<CrdSpec, NotUsed>, _: Option<&Crd>| {
            let metadata = Meta { name: object.metadata.name?, ..Meta::default() };
            Some(Crd { metadata, spec: object.spec, ..Crd::default() }).filter(Crd::converts)
        };
        Cache::start(
            api::api(&self.client, CRD, ""),
            in_small_pages(),
            &self.changed,
            Box::new(read),
        )
    }
}

fn in_small_pages() -> Query {
    Query { page: Some(SMALL_PAGE), is_optional: true, ..Query::default() }
}

/// `None` until the first list has come, or has been forbidden.
fn read<T: PartialEq + Send + Sync + 'static>(
    cache: &Cache<T>,
    what: &'static str,
    unseen: &mut BTreeMap<&'static str, ApiError>,
) -> Option<BTreeMap<String, Arc<T>>> {
    let contents = cache.contents();
    // Where the cluster has no such kind, there is nothing to miss.
    let error = contents.error().filter(|error| !matches!(error, ApiError::NotFound(_)));
    unseen.extend(error.map(|error| (what, error.clone())));
    let is_known = contents.is_synced || matches!(error, Some(ApiError::Forbidden(_)));
    is_known.then(|| contents.objects.clone())
}
