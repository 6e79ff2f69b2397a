//! The cluster's admission policies: which kinds it serves, and the guard's own.

use kube::Client;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use serde_json::Value;

use super::api::{ADMISSION, Partial, api, policy_kind};
use super::{ApiError, within};
use crate::model::FIELD_MANAGER;
use crate::model::admission_policy::AdmissionPolicy;

const MUTATING: &str = "MutatingAdmissionPolicy";
const SECONDS: u64 = 15;

/// Lists the admission policies, each with its kind.
pub async fn list(client: &Client) -> Result<Vec<(&'static str, AdmissionPolicy)>, ApiError> {
    let version = mutating_version(client).await?;
    let mut all = Vec::new();
    for kind in AdmissionPolicy::KINDS {
        let Some(served) = policy_kind(kind, version) else { continue };
        let policies = api::<Partial<AdmissionPolicy>>(client, served, "");
        let listed = within(30, policies.list(&ListParams::default())).await?;
        all.extend(listed.into_iter().map(|policy| (kind, policy.object)));
    }
    Ok(all)
}

/// The version in which MutatingAdmissionPolicy is served, if any. Asking for the kind itself could end in a 404.
pub async fn mutating_version(client: &Client) -> Result<Option<&'static str>, ApiError> {
    let groups = within(SECONDS, client.list_api_groups()).await?.groups;
    let served = Vec::from_iter(
        groups.iter().filter(|group| group.name == ADMISSION).flat_map(|group| &group.versions),
    );
    for version in ["v1", "v1beta1"] {
        if let Some(served) = served.iter().find(|served| served.version == version) {
            let list =
                within(SECONDS, client.list_api_group_resources(&served.group_version)).await?;
            if list.resources.iter().any(|resource| resource.kind == MUTATING) {
                return Ok(Some(version));
            }
        }
    }
    Ok(None)
}

/// Applies a mutating policy and then its binding, each given by its `spec`.
pub async fn apply(
    client: &Client,
    (version, name): (&str, &str),
    specs: [Value; 2],
) -> Result<(), ApiError> {
    for (kind, spec) in kinds().iter().zip(specs) {
        let metadata =
            serde_json::json!({"name": name, "labels": {crate::model::MANAGED_BY: FIELD_MANAGER}});
        let object = serde_json::json!({"apiVersion": format!("{ADMISSION}/{version}"), "kind": kind, "metadata": metadata, "spec": spec});
        let objects = api::<DynamicObject>(client, (ADMISSION, version, kind), "");
        within(
            SECONDS,
            objects.patch(name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(object)),
        )
        .await?;
    }
    Ok(())
}

/// Deletes the binding and then the policy. Returns whether there was either.
pub async fn delete(
    client: &Client,
    (version, name): (&str, &str),
    dry_run: bool,
) -> Result<bool, ApiError> {
    let mut existed = false;
    for kind in kinds().iter().rev() {
        let objects = api::<DynamicObject>(client, (ADMISSION, version, kind), "");
        match within(
            SECONDS,
            objects.delete(name, &DeleteParams { dry_run, ..DeleteParams::default() }),
        )
        .await
        {
            Err(ApiError::NotFound(_)) => {}
            deleted => existed |= deleted.map(|_| true)?,
        }
    }
    Ok(existed)
}

fn kinds() -> [String; 2] {
    [MUTATING.into(), format!("{MUTATING}Binding")]
}
