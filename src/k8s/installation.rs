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

/// Whether the guard still has the right that marks it as installed.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnInstallation {
    Holds(Installation),
    /// The guard's other rights are gone too: it is being uninstalled.
    Revoked(Installation),
    /// The guard runs as a service account whose role lacks the right.
    NotGranted,
    /// The guard is not a service account, or may read everything, so the check would prove
    /// nothing.
    Unsuited,
    /// The apiserver gives no clear answer.
    Unknown,
}

const SECONDS: u64 = 5;

impl OwnInstallation {
    /// The installation that match conditions should check for.
    pub fn in_force(&self) -> Option<&Installation> {
        match self {
            Self::Holds(own) | Self::Revoked(own) => Some(own),
            Self::NotGranted | Self::Unsuited | Self::Unknown => None,
        }
    }
}

/// Finds the caller's service account. It asks for a right that nobody grants, and reads the name
/// from the denial.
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

/// Asks by an access review, which leaves no 403 in the audit log. A webhook can block a review, so
/// only a clear "no" counts.
pub async fn is_denied(client: &Client, guard: &str) -> bool {
    let attributes = json!({"verb": "get", "group": GROUP, "resource": RESOURCE, "name": guard});
    let reviews = api::of_resource(client, "selfsubjectaccessreviews.authorization.k8s.io", "");
    let answer =
        api::create(&reviews, None, json!({"spec": {"resourceAttributes": attributes}})).await;
    answer.is_ok_and(|review| review["status"]["allowed"] == false)
}
