//! The cluster's admission policies, for a command that asks once.

use kube::Client;
use kube::api::ListParams;

use super::api::{Partial, api, policy_kind};
use super::{ApiError, within};
use crate::model::admission_policy::AdmissionPolicy;

/// With their kinds.
pub async fn list(client: &Client) -> Result<Vec<(&'static str, AdmissionPolicy)>, ApiError> {
    let mut all = Vec::new();
    for kind in AdmissionPolicy::KINDS {
        let policies = api::<Partial<AdmissionPolicy>>(client, policy_kind(kind), "");
        match within(30, policies.list(&ListParams::default())).await {
            // This release of Kubernetes has none.
            Err(ApiError::NotFound(_)) => {}
            listed => all.extend(listed?.into_iter().map(|policy| (kind, policy.object))),
        }
    }
    Ok(all)
}
