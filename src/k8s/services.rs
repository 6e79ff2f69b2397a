//! The Services and EndpointSlices of the namespaces that webhooks live in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::Client;
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::ApiError;
use super::api::{self, ENDPOINT_SLICE, Kind, SERVICE, SERVICE_NAME};
use super::cache::{Cache, Query};
use crate::model::objects::{EndpointSlice, Service};
use crate::model::{ServiceRef, Target};

pub struct ServiceCache {
    client: Client,
    changed: Arc<Notify>,
    namespaces: BTreeMap<String, (Cache<Service>, Cache<EndpointSlice>)>,
}

/// What the cache held at one moment.
#[derive(Default)]
pub struct Services {
    /// A namespace is absent until its first lists have come, or have failed.
    pub namespaces: BTreeMap<String, Result<Listed, ApiError>>,
    pub watch_error: Option<ApiError>,
}

type Listed = (BTreeMap<String, Arc<Service>>, BTreeMap<String, Arc<EndpointSlice>>);

impl ServiceCache {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        Self { client, changed, namespaces: BTreeMap::new() }
    }

    pub fn watch_only(&mut self, namespaces: BTreeSet<String>) {
        self.namespaces.retain(|namespace, _| namespaces.contains(namespace));
        for namespace in namespaces {
            if !self.namespaces.contains_key(&namespace) {
                let caches =
                    (self.start(SERVICE, &namespace), self.start(ENDPOINT_SLICE, &namespace));
                self.namespaces.insert(namespace, caches);
            }
        }
    }

    pub fn get(&self) -> Services {
        let mut all = Services::default();
        for (namespace, (services, slices)) in &self.namespaces {
            let (services, slices) = (services.contents(), slices.contents());
            let listed = if services.is_synced && slices.is_synced {
                Some(Ok((services.objects.clone(), slices.objects.clone())))
            } else {
                services.list_error.clone().or(slices.list_error.clone()).map(Err)
            };
            all.namespaces.extend(listed.map(|listed| (namespace.clone(), listed)));
            all.watch_error =
                all.watch_error.or(services.watch_error.clone()).or(slices.watch_error.clone());
        }
        all
    }

    fn start<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        kind: Kind<'_>,
        namespace: &str,
    ) -> Cache<T> {
        let read = |object: DynamicObject, _: Option<&T>| api::view(object);
        let api = api::api(&self.client, kind, namespace);
        Cache::start(api, Query::default(), &self.changed, Box::new(read))
    }
}

impl Services {
    pub fn get(&self, reference: &ServiceRef) -> Option<&Service> {
        let (services, _) = self.namespaces.get(&reference.namespace)?.as_ref().ok()?;
        services.get(&reference.name).map(Arc::as_ref)
    }

    /// Whether it is known to have no ready endpoint.
    pub fn has_no_pod(&self, reference: &ServiceRef) -> bool {
        matches!(self.resolve(reference), Some(Ok(Target::Service { endpoints, .. })) if endpoints.is_empty())
    }

    /// `None` until the first lists have come.
    pub fn resolve(&self, reference: &ServiceRef) -> Option<Result<Target, &ApiError>> {
        Some(self.namespaces.get(&reference.namespace)?.as_ref().map(|(services, slices)| {
            let slices = slices.values().map(Arc::as_ref);
            let own =
                slices.filter(|it| it.metadata.labels.get(SERVICE_NAME) == Some(&reference.name));
            reference.resolve(services.get(&reference.name).map(Arc::as_ref), own)
        }))
    }
}
