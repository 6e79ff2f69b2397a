//! Requests that kube's `Api` cannot send: as another user, as a JSON patch, or to read the
//! answer's headers. kube still builds each one, and this changes only what it must.

use http::HeaderValue;
use kube::api::{DynamicObject, GetParams, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::Value;

use super::api::{self, LONG_CALL};
use super::{ApiError, within};
use crate::admission::Envelope;

type Request = http::Request<Vec<u8>>;

pub(super) const IMPERSONATE_USER: &str = "impersonate-user";
const DRY_RUN: PostParams = PostParams { dry_run: true, field_manager: None };

/// Tries to get an object as `user`, or else as the caller. The caller sets the deadline.
pub async fn try_get_as(
    api: &Api<DynamicObject>,
    user: Option<&str>,
    name: &str,
) -> kube::Result<()> {
    let request = builder(api).get(name, &GetParams::default());
    send(api, request, user.map(|user| (IMPERSONATE_USER, user)).as_slice()).await.map(drop)
}

pub async fn merge_patch_as(
    api: &Api<DynamicObject>,
    user: &str,
    name: &str,
    patch: Value,
) -> Result<(), ApiError> {
    let request = builder(api).patch(name, &PatchParams::default(), &Patch::Merge(patch));
    within(LONG_CALL, send(api, request, &[(IMPERSONATE_USER, user)])).await.map(drop)
}

/// Creates `object` in a dry run, as the envelope's user.
pub async fn dry_run_as(
    client: &Client,
    envelope: &Envelope,
    object: &Value,
) -> Result<(), ApiError> {
    let api = api::of_resource(client, &envelope.resource, &envelope.namespace);
    let mut headers = vec![(IMPERSONATE_USER, envelope.user.as_str())];
    // The apiserver gives a service account its groups, but not a node.
    if envelope.groups.iter().any(|group| group == "system:nodes") {
        headers.push(("impersonate-group", "system:nodes"));
    }
    let request = builder(&api).create(&DRY_RUN, object.to_string().into());
    within(LONG_CALL, send(&api, request, &headers)).await.map(drop)
}

/// kube's own JSON patch would bring in two more crates, only to set this content type.
pub async fn json_patch(
    api: &Api<DynamicObject>,
    name: &str,
    patch: Value,
) -> Result<Value, ApiError> {
    let request = builder(api).patch(name, &PatchParams::default(), &Patch::Merge(patch));
    let headers = [("content-type", "application/json-patch+json")];
    within(LONG_CALL, async {
        let answer = send(api, request, &headers).await?;
        serde_json::from_str(&answer).map_err(kube::Error::SerdeError)
    })
    .await
}

/// A dry run that replaces the object named `replaced`, or else creates one.
///
/// It returns the whole answer, even a refusal, since kube would drop the Warning headers.
pub async fn dry_run_with_warnings(
    api: &Api<DynamicObject>,
    replaced: Option<&str>,
    object: &Value,
) -> Result<http::Response<Value>, ApiError> {
    let body = object.to_string().into();
    let request = match replaced {
        Some(name) => builder(api).replace(name, &DRY_RUN, body),
        None => builder(api).create(&DRY_RUN, body),
    };
    within(LONG_CALL, async {
        let request = request.map_err(kube::Error::BuildRequest)?.map(Into::into);
        let (head, body) = api.clone().into_client().send(request).await?.into_parts();
        let body = serde_json::from_slice(&body.collect_bytes().await?)
            .map_err(kube::Error::SerdeError)?;
        Ok(http::Response::from_parts(head, body))
    })
    .await
}

fn builder(api: &Api<DynamicObject>) -> kube::core::Request {
    kube::core::Request::new(api.resource_url())
}

async fn send(
    api: &Api<DynamicObject>,
    request: Result<Request, kube::core::request::Error>,
    headers: &[(&'static str, &str)],
) -> kube::Result<String> {
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    for &(name, value) in headers {
        let value =
            HeaderValue::try_from(value).map_err(|error| kube::Error::HttpError(error.into()))?;
        request.headers_mut().insert(name, value);
    }
    api.clone().into_client().request_text(request).await
}
