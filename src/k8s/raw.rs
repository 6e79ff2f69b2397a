//! Calls for which kube's `Api` has no place: as another user, or with a JSON patch.

use http::header::{ACCEPT, CONTENT_TYPE};
use kube::Client;
use serde_json::Value;

use super::{ApiError, within};
use crate::admission::Envelope;
use crate::model::FIELD_MANAGER;

/// The apiserver ends a write at 34s, and says why.
const SECONDS: u64 = 36;

/// The path of a collection. `resource` is spelled as in rules, and `namespace` may be empty.
pub fn collection(resource: &str, namespace: &str) -> String {
    collection_at("v1", resource, namespace)
}

/// As [`collection`], in the version that the apiserver prefers.
pub async fn preferred_collection(
    client: &Client,
    resource: &str,
    namespace: &str,
) -> Result<String, ApiError> {
    let group = match resource.split_once('.') {
        Some((_, group)) => get(client, &format!("/apis/{}", segment(group))).await?,
        None => Value::Null,
    };
    let version = group["preferredVersion"]["version"].as_str().unwrap_or("v1");
    Ok(collection_at(version, resource, namespace))
}

fn collection_at(version: &str, resource: &str, namespace: &str) -> String {
    let (plural, root) = match resource.split_once('.') {
        Some((plural, group)) => {
            (segment(plural), format!("/apis/{}/{}", segment(group), segment(version)))
        }
        None => (segment(resource), "/api/v1".into()),
    };
    if namespace.is_empty() {
        format!("{root}/{plural}")
    } else {
        format!("{root}/namespaces/{}/{plural}", segment(namespace))
    }
}

pub fn object(resource: &str, namespace: &str, name: &str) -> String {
    format!("{}/{}", collection(resource, namespace), segment(name))
}

pub fn segment(name: &str) -> String {
    url::form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20")
}

pub async fn get(client: &Client, path: &str) -> Result<Value, ApiError> {
    send(client, http::Request::get(path), Vec::new()).await
}

pub async fn patch(client: &Client, path: &str, patch: &Value) -> Result<Value, ApiError> {
    let request = http::Request::patch(path).header(CONTENT_TYPE, "application/json-patch+json");
    send(client, request, patch.to_string().into()).await
}

/// A merge patch, as `user` if one is given.
pub async fn merge(
    client: &Client,
    user: Option<&str>,
    path: &str,
    patch: &Value,
) -> Result<Value, ApiError> {
    let request = http::Request::patch(path).header(CONTENT_TYPE, "application/merge-patch+json");
    let request =
        user.iter().fold(request, |request, user| request.header("impersonate-user", *user));
    send(client, request, patch.to_string().into()).await
}

pub async fn post(client: &Client, path: &str, object: &Value) -> Result<Value, ApiError> {
    let request = http::Request::post(path).header(CONTENT_TYPE, "application/json");
    send(client, request, object.to_string().into()).await
}

/// Server-side apply, which takes over any field that someone else has written.
pub async fn apply(client: &Client, path: &str, object: &Value) -> Result<Value, ApiError> {
    let request = http::Request::patch(format!("{path}?fieldManager={FIELD_MANAGER}&force=true"));
    send(
        client,
        request.header(CONTENT_TYPE, "application/apply-patch+yaml"),
        object.to_string().into(),
    )
    .await
}

/// The metadata of each object in a collection, and nothing else of it.
pub async fn list_metadata(client: &Client, path: &str) -> Result<Vec<Value>, ApiError> {
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let request = http::Request::get(format!("{path}?limit=500&continue={}", segment(&token)))
            .header(ACCEPT, "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
        let mut page = send(client, request, Vec::new()).await?;
        all.extend(
            page["items"].as_array_mut().into_iter().flatten().map(|it| it["metadata"].take()),
        );
        token = page["metadata"]["continue"].as_str().unwrap_or_default().into();
        if token.is_empty() {
            return Ok(all);
        }
    }
}

/// A dry run as the caller: its status, its warnings and its body, whether or not it was refused.
pub async fn dry_run(
    client: &Client,
    method: http::Method,
    path: &str,
    object: &Value,
) -> Result<http::Response<Value>, ApiError> {
    let request = http::Request::builder().method(method).uri(format!("{path}?dryRun=All"));
    let request =
        request.header(CONTENT_TYPE, "application/json").body(Vec::from(object.to_string()).into());
    within(SECONDS, async {
        let (head, body) =
            client.send(request.map_err(kube::Error::HttpError)?).await?.into_parts();
        let body = serde_json::from_slice(&body.collect_bytes().await?)
            .map_err(kube::Error::SerdeError)?;
        Ok(http::Response::from_parts(head, body))
    })
    .await
}

/// With a `uid`, only that very object.
pub async fn delete(client: &Client, path: &str, uid: Option<&str>) -> Result<Value, ApiError> {
    let options = serde_json::json!({"preconditions": {"uid": uid}});
    send(
        client,
        http::Request::delete(path).header(CONTENT_TYPE, "application/json"),
        options.to_string().into(),
    )
    .await
}

/// A dry run, as the envelope's user.
pub async fn try_create(
    client: &Client,
    envelope: &Envelope,
    object: &Value,
) -> Result<Value, ApiError> {
    let path = format!("{}?dryRun=All", collection(&envelope.resource, &envelope.namespace));
    let request = http::Request::post(path)
        .header(CONTENT_TYPE, "application/json")
        .header("impersonate-user", &envelope.user);
    // The apiserver gives an account its groups by itself.
    let groups = envelope.groups.iter().filter(|it| *it == "system:nodes");
    send(
        client,
        groups.fold(request, |it, group| it.header("impersonate-group", group)),
        object.to_string().into(),
    )
    .await
}

async fn send(
    client: &Client,
    request: http::request::Builder,
    body: Vec<u8>,
) -> Result<Value, ApiError> {
    within(SECONDS, async {
        client.request(request.body(body).map_err(kube::Error::HttpError)?).await
    })
    .await
}
