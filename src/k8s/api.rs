//! kube's `Api` for the model's types. None needs discovery, which may be what is broken.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta};
use kube::core::{DynamicResourceScope, ListMeta};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{ApiError, within};
use crate::admission::Phase;
use crate::model::{self, Configuration, Configurations};

/// An API group, a version and a kind.
pub type Kind<'a> = (&'a str, &'a str, &'a str);

pub const NAMESPACE: Kind<'_> = ("", "v1", "Namespace");
pub const NODE: Kind<'_> = ("", "v1", "Node");
pub const SERVICE: Kind<'_> = ("", "v1", "Service");
pub const ENDPOINT_SLICE: Kind<'_> = ("discovery.k8s.io", "v1", "EndpointSlice");
pub const API_SERVICE: Kind<'_> = ("apiregistration.k8s.io", "v1", "APIService");
pub const CLUSTER_ROLE_BINDING: Kind<'_> =
    ("rbac.authorization.k8s.io", "v1", "ClusterRoleBinding");
pub const CRD: Kind<'_> = ("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
/// A CRD, or anything that a tenant writes, can be over a megabyte. The guard's memory is small.
pub const SMALL_PAGE: u32 = 10;
/// The label that ties an EndpointSlice to its Service.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

/// Reads only the fields of `T`. A `DynamicObject` would hold every CRD's schema in memory.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct Partial<T> {
    pub object: T,
    /// `Api` needs a `Resource`, but does not look at this when it gets, lists or patches.
    #[serde(skip)]
    unused: ObjectMeta,
}

pub trait View: Clone + Debug + DeserializeOwned {}
impl<T: Clone + Debug + DeserializeOwned> View for T {}

/// `namespace` is empty for a cluster-scoped kind.
pub fn api<K>(client: &Client, (group, version, kind): Kind<'_>, namespace: &str) -> Api<K>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
{
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    match namespace {
        "" => Api::all_with(client.clone(), &resource),
        namespace => Api::namespaced_with(client.clone(), namespace, &resource),
    }
}

/// As `Api::list`, which demands `items`. Kubernetes 1.30 leaves that out of an empty list of admission policies.
pub async fn list_page<K: Resource + View>(
    api: &Api<K>,
    params: &ListParams,
) -> kube::Result<(Vec<K>, ListMeta)> {
    #[derive(Deserialize)]
    struct Page<K> {
        items: Option<Vec<K>>,
        metadata: ListMeta,
    }
    let request = kube::core::Request::new(api.resource_url())
        .list(params)
        .map_err(kube::Error::BuildRequest)?;
    let Page { items, metadata } = api.clone().into_client().request(request).await?;
    Ok((items.unwrap_or_default(), metadata))
}

/// The few fields of an object that the model reads.
pub fn view<T: DeserializeOwned>(object: DynamicObject) -> Option<T> {
    serde_json::to_value(object).and_then(T::deserialize).ok()
}

/// Whether a namespace or a Service could have this name. A configuration may give any text.
pub fn is_dns_label(name: &str) -> bool {
    (1..64).contains(&name.len())
        && name.trim_matches('-') == name
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

pub const ADMISSION: &str = "admissionregistration.k8s.io";

/// `None` for a mutating policy or its binding, where no version is served.
pub fn policy_kind<'a>(kind: &'a str, mutating_version: Option<&'a str>) -> Option<Kind<'a>> {
    Some((ADMISSION, if kind.starts_with("Mutating") { mutating_version? } else { "v1" }, kind))
}

pub fn configuration_kind(phase: Phase) -> Kind<'static> {
    ("admissionregistration.k8s.io", "v1", model::kind(phase))
}

pub fn configurations(client: &Client, phase: Phase) -> Api<DynamicObject> {
    api(client, configuration_kind(phase), "")
}

/// Both kinds, as they are now.
pub async fn list_configurations(client: &Client) -> Result<Configurations, ApiError> {
    let mut all = Configurations::new();
    for phase in Phase::BOTH {
        for object in within(20, configurations(client, phase).list(&ListParams::default())).await?
        {
            let configuration = Configuration::from_object(phase, object);
            all.insert(configuration.key.clone(), Arc::new(configuration));
        }
    }
    Ok(all)
}

impl<T> Resource for Partial<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.unused
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.unused
    }
}
