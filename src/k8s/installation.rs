//! Asks the apiserver what an [`Installation`]'s check would say.
//!
//! A GET of an API that does not exist ends in 403 or 404. Unlike an access review it passes no
//! admission, so a dead webhook cannot block it.

use kube::Client;
use kube::api::ListParams;
use serde_json::json;

use super::{ApiError, api, custom_requests, within};
use crate::admission::Phase;
use crate::model::installation::{GROUP, Installation, RESOURCE};

/// What a guard knows of its own.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnInstallation {
    Holds(Installation),
    /// The guard's other rights are gone too: it is being uninstalled.
    Revoked(Installation),
    /// It is a service account, whose role lacks the right.
    NotGranted,
    /// It is no service account, or it may read everything, so the check would prove nothing.
    Unsuited,
    /// The apiserver gives no clear answer.
    Unknown,
}

const SECONDS: u64 = 5;

impl OwnInstallation {
    /// What conditions should ask about.
    pub fn in_force(&self) -> Option<&Installation> {
        match self {
            Self::Holds(own) | Self::Revoked(own) => Some(own),
            Self::NotGranted | Self::Unsuited | Self::Unknown => None,
        }
    }
}

/// The caller's own, where it is a service account that is denied a right which nobody grants.
pub async fn identify(client: &Client, guard: &str) -> Result<Option<Installation>, ApiError> {
    let denial = denial(client, "controls", guard, None).await?;
    Ok(denial.and_then(|denial| Installation::of_user(denied_user(&denial)?, guard)))
}

pub async fn check_own(client: &Client, own: Installation) -> Result<OwnInstallation, ApiError> {
    let guard = own.guard.clone();
    let is_granted =
        async || denial(client, RESOURCE, &guard, None).await.map(|denial| denial.is_none());
    if is_granted().await? {
        return Ok(OwnInstallation::Holds(own));
    }
    let configurations = api::configurations(client, Phase::Mutating);
    match within(SECONDS, configurations.list_metadata(&ListParams::default().limit(1))).await {
        Err(ApiError::Forbidden(_)) => Ok(OwnInstallation::Revoked(own)),
        Err(error) => Err(error),
        // The binding may have come back between the two calls.
        Ok(_) if is_granted().await? => Ok(OwnInstallation::Holds(own)),
        Ok(_) => Ok(OwnInstallation::NotGranted),
    }
}

/// `None` where the caller may not impersonate that account.
pub async fn holds(client: &Client, installation: &Installation) -> Option<bool> {
    let user = installation.user();
    match denial(client, RESOURCE, &installation.guard, Some(&user)).await.ok()? {
        None => Some(true),
        Some(denial) => {
            (denied_user(&denial) == Some(&user) && denial.contains(RESOURCE)).then_some(false)
        }
    }
}

async fn denial(
    client: &Client,
    resource: &str,
    guard: &str,
    user: Option<&str>,
) -> Result<Option<String>, ApiError> {
    let api = api::of_resource(client, &format!("{resource}.{GROUP}"), "");
    match within(SECONDS, custom_requests::try_get_as(&api, user, guard)).await {
        Ok(()) | Err(ApiError::NotFound(_)) => Ok(None),
        Err(ApiError::Forbidden(why)) => Ok(Some(why)),
        Err(error) => Err(error),
    }
}

fn denied_user(denial: &str) -> Option<&str> {
    Some(denial.split_once("User \"")?.1.split_once('"')?.0)
}

/// As a review, which ends in no error. It passes admission, so only a clear no is of any use.
pub async fn is_denied(client: &Client, guard: &str) -> bool {
    let attributes = json!({"verb": "get", "group": GROUP, "resource": RESOURCE, "name": guard});
    let reviews = api::of_resource(client, "selfsubjectaccessreviews.authorization.k8s.io", "");
    let answer =
        api::create(&reviews, None, json!({"spec": {"resourceAttributes": attributes}})).await;
    answer.is_ok_and(|review| review["status"]["allowed"] == false)
}
