//! kube's `Api` for the model's types. Only `in_preferred_version` uses discovery, because a broken
//! aggregated API can break that too.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta, PostParams};
use kube::core::{DynamicResourceScope, ListMeta};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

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
/// A deadline in seconds that outlasts the apiserver's own 34s, so that its error reaches us.
pub const LONG_CALL: u64 = 36;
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
    scoped(client, &ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind)), namespace)
}

/// Version `v1` of a resource that is spelled as in rules, such as `deployments.apps`.
pub fn of_resource(client: &Client, resource: &str, namespace: &str) -> Api<DynamicObject> {
    in_version(client, resource, "v1", namespace)
}

/// Like [`of_resource`], but in the version that the apiserver prefers.
pub async fn in_preferred_version(
    client: &Client,
    resource: &str,
    namespace: &str,
) -> Result<Api<DynamicObject>, ApiError> {
    let Some((_, name)) = resource.split_once('.') else {
        return Ok(of_resource(client, resource, namespace));
    };
    let groups = within(LONG_CALL, client.list_api_groups()).await?.groups;
    let preferred = groups.into_iter().find(|group| group.name == name);
    // Where the group is not served, any version ends in the apiserver's own 404.
    let version = preferred.and_then(|group| group.preferred_version).map(|listed| listed.version);
    Ok(in_version(client, resource, version.as_deref().unwrap_or("v1"), namespace))
}

fn in_version(
    client: &Client,
    resource: &str,
    version: &str,
    namespace: &str,
) -> Api<DynamicObject> {
    let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
    // kube escapes only names and namespaces, and a resource may come from the stored record.
    let kind = GroupVersionKind::gvk(&escaped(group), &escaped(version), "");
    scoped(client, &ApiResource::from_gvk_with_plural(&kind, &escaped(plural)), namespace)
}

fn scoped<K>(client: &Client, resource: &ApiResource, namespace: &str) -> Api<K>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
{
    match namespace {
        "" => Api::all_with(client.clone(), resource),
        namespace => Api::namespaced_with(client.clone(), namespace, resource),
    }
}

/// Percent-encodes one segment of a path.
pub fn escaped(segment: &str) -> String {
    url::form_urlencoded::byte_serialize(segment.as_bytes()).collect::<String>().replace('+', "%20")
}

/// Lists every object's metadata, page by page. The apiserver sends nothing else of them.
pub async fn list_metadata(api: &Api<DynamicObject>) -> Result<Vec<ObjectMeta>, ApiError> {
    let mut params = ListParams::default().limit(500);
    let mut all = Vec::new();
    loop {
        let page = within(LONG_CALL, api.list_metadata(&params)).await?;
        all.extend(page.items.into_iter().map(|object| object.metadata));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

pub async fn namespace_names(client: &Client) -> Result<Vec<String>, ApiError> {
    let all = list_metadata(&api(client, NAMESPACE, "")).await?;
    Ok(all.into_iter().filter_map(|metadata| metadata.name).collect())
}

/// Creates an object from its fields other than `metadata`, and returns those of the answer.
pub async fn create(
    api: &Api<DynamicObject>,
    name: Option<String>,
    data: Value,
) -> Result<Value, ApiError> {
    let metadata = ObjectMeta { name, ..ObjectMeta::default() };
    let object = DynamicObject { types: None, metadata, data };
    Ok(within(LONG_CALL, api.create(&PostParams::default(), &object)).await?.data)
}

/// Asks the apiserver who the caller is. This passes through admission, so a webhook can refuse it.
pub async fn own_user(client: &Client) -> Option<String> {
    let reviews = of_resource(client, "selfsubjectreviews.authentication.k8s.io", "");
    let answer = create(&reviews, None, json!({})).await.ok()?;
    answer["status"]["userInfo"]["username"].as_str().map(str::to_owned)
}

/// Lists one page. `Api::list` fails without `items`, which Kubernetes 1.30 leaves out of an empty
/// list of admission policies.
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
