//! The Services that webhooks are called by, and their EndpointSlices.
//!
//! Each is watched by name, since tenants may share its namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::Client;
use kube::api::DynamicObject;
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::ApiError;
use super::api::{self, ENDPOINT_SLICE, Kind, SERVICE, SERVICE_NAME, SMALL_PAGE};
use super::cache::{Cache, Query};
use crate::model::objects::{EndpointSlice, Service};
use crate::model::{ServiceRef, Target};

/// A Service's namespace and name.
pub type ServiceName = (String, String);

pub struct ServiceCache {
    client: Client,
    changed: Arc<Notify>,
    all: BTreeMap<ServiceName, (Cache<Service>, Cache<EndpointSlice>)>,
}

/// What the cache held at one moment.
#[derive(Default)]
pub struct Services {
    /// A name is absent until its first lists have come, or have failed.
    pub all: BTreeMap<ServiceName, Result<Listed, ApiError>>,
    pub watch_error: Option<ApiError>,
}

type Listed = (Option<Arc<Service>>, Vec<Arc<EndpointSlice>>);

/// The most EndpointSlices that are kept for a Service. Each holds a hundred endpoints.
const MAX_SLICES: usize = 100;

impl ServiceCache {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        Self { client, changed, all: BTreeMap::new() }
    }

    pub fn watch_only(&mut self, names: BTreeSet<ServiceName>) {
        self.all.retain(|name, _| names.contains(name));
        for (namespace, name) in names {
            if !self.all.contains_key(&(namespace.clone(), name.clone())) {
                let caches = self.start_both(&namespace, &name);
                self.all.insert((namespace, name), caches);
            }
        }
    }

    pub fn get(&self) -> Services {
        let mut all = Services::default();
        for (name, (service, slices)) in &self.all {
            let service = service.contents();
            let slices = slices.contents();
            let listed = if service.is_synced && slices.is_synced {
                let slices = slices.objects.values().cloned().collect();
                Some(Ok((service.objects.get(&name.1).cloned(), slices)))
            } else {
                service.list_error.clone().or(slices.list_error.clone()).map(Err)
            };
            all.all.extend(listed.map(|listed| (name.clone(), listed)));
            all.watch_error =
                all.watch_error.or(service.watch_error.clone()).or(slices.watch_error.clone());
        }
        all
    }

    fn start_both(&self, namespace: &str, name: &str) -> (Cache<Service>, Cache<EndpointSlice>) {
        // An invalid name would break the selector. No Service has an upper-case name, so this
        // matches none.
        let name = if api::is_dns_label(name) { name } else { "NONE" };
        let named = Query { fields: Some(format!("metadata.name={name}")), ..Query::default() };
        let its_own = Query {
            labels: Some(format!("{SERVICE_NAME}={name}")),
            page: Some(SMALL_PAGE),
            room: Some(MAX_SLICES),
            ..Query::default()
        };
        (self.start(SERVICE, namespace, named), self.start(ENDPOINT_SLICE, namespace, its_own))
    }

    fn start<T: DeserializeOwned + PartialEq + Send + Sync + 'static>(
        &self,
        kind: Kind<'_>,
        namespace: &str,
        query: Query,
    ) -> Cache<T> {
        let read = |object: DynamicObject, _: Option<&T>| {
            api::view(DynamicObject { metadata: ObjectMeta::default(), ..object })
        };
        Cache::start(api::api(&self.client, kind, namespace), query, &self.changed, Box::new(read))
    }
}

impl Services {
    pub fn get(&self, reference: &ServiceRef) -> Option<&Service> {
        self.all.get(&reference.key())?.as_ref().ok()?.0.as_deref()
    }

    /// Whether some Service in this namespace is known to exist.
    pub fn has_any_in(&self, namespace: &str) -> bool {
        let mut nearby = self.all.iter().filter(|(name, _)| name.0 == namespace);
        nearby.any(|(_, listed)| matches!(listed, Ok((Some(_), _))))
    }

    /// Whether it is known to have no ready endpoint.
    pub fn has_no_pod(&self, reference: &ServiceRef) -> bool {
        matches!(self.resolve(reference), Some(Ok(Target::Service { endpoints, .. })) if endpoints.is_empty())
    }

    /// `None` until the first lists have come.
    pub fn resolve(&self, reference: &ServiceRef) -> Option<Result<Target, &ApiError>> {
        Some(self.all.get(&reference.key())?.as_ref().map(|(service, slices)| {
            reference.resolve(service.as_deref(), slices.iter().map(Arc::as_ref))
        }))
    }
}
