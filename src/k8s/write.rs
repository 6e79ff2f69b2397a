//! Carries out one write, on the condition that nobody has written in between.

use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::{Map, Value, json};

use super::api::configurations;
use super::{ApiError, within};
use crate::model::annotations::{
    self, AKS_OPT_OUT, CA_INJECTION, CANARY, COVERAGE, GARDENER_OPT_OUT, INLINED, RELEASED, SHARED,
    SKIP, TWIN_STATE, WITNESS,
};
use crate::model::{Configuration, Entry, FIELD_MANAGER, Key, MANAGED_BY, kind};
use crate::plan::{Action, Write};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Real,
    DryRun,
}

const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const SECONDS: u64 = 15;

/// A resourceVersion that no object has. With it, server-side apply creates an absent object and
/// conflicts with a present one, as a POST would; but unlike a POST, RBAC can limit it by name.
pub const IF_ABSENT: &str = "1";

pub async fn apply(client: &Client, write: &Write, effect: Effect) -> Result<(), ApiError> {
    let object = &write.object;
    let api = configurations(client, object.key.phase);
    let name = &object.key.name;
    let dry_run = effect == Effect::DryRun;
    let params = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER) };
    let written = match write.action {
        Action::Delete => {
            let uid = object.uid.clone().into();
            let resource_version = object.resource_version.clone().into();
            let preconditions = Some(Preconditions { uid, resource_version });
            let params = DeleteParams { dry_run, preconditions, ..DeleteParams::default() };
            return within(SECONDS, api.delete(name, &params)).await.map(drop);
        }
        Action::Create => {
            let mut manifest = manifest(object);
            manifest["metadata"]["resourceVersion"] = IF_ABSENT.into();
            match within(SECONDS, api.patch(name, &params, &Patch::Apply(manifest))).await {
                Err(ApiError::Refused(why) | ApiError::Unavailable(_, why))
                    if why.contains("matchConditions: field not declared") =>
                {
                    return Err(no_match_conditions());
                }
                result => result?,
            }
        }
        Action::Update => {
            within(SECONDS, api.patch(name, &params, &Patch::Merge(merge_patch(object)))).await?
        }
    };
    let has_conditions =
        |entries: &[Entry]| entries.iter().any(|entry| !entry.match_conditions.is_empty());
    let stored = Configuration::from_object(object.key.phase, written).entries;
    if has_conditions(&object.entries) && !has_conditions(&stored) {
        // The apiserver knows the field but dropped it, because its feature gate is off.
        return Err(no_match_conditions());
    }
    Ok(())
}

fn no_match_conditions() -> ApiError {
    ApiError::Refused("this cluster has no matchConditions; upgrade to Kubernetes 1.30 or later, or use a static route".into())
}

/// Checks by a dry run that `original` may be written. If it may not, a twin would be of no use.
pub async fn may_update(client: &Client, original: &Key) -> Result<(), ApiError> {
    let params = PatchParams { dry_run: true, ..PatchParams::default() };
    let api = configurations(client, original.phase);
    let nothing = Patch::Merge(json!({}));
    within(SECONDS, api.patch(&original.name, &params, &nothing)).await.map(drop)
}

/// The full manifest of one of the guard's own configurations.
pub fn manifest(object: &Configuration) -> Value {
    let Configuration { key, labels, annotations, .. } = object;
    let mut metadata = json!({"name": key.name, "labels": labels, "annotations": annotations});
    metadata["labels"][MANAGED_BY] = FIELD_MANAGER.into();
    if object.owner.is_some() {
        metadata["ownerReferences"] = owner_references(object);
    }
    json!({"apiVersion": API_VERSION, "kind": kind(object.key.phase), "metadata": metadata, "webhooks": object.entries})
}

/// Names only the guard's own annotations, so that everyone else's metadata stays as it is.
fn merge_patch(object: &Configuration) -> Value {
    let is_ours = annotations::is_ours(object);
    let keys: &[&str] = if is_ours {
        &[&[TWIN_STATE, CANARY, COVERAGE, SHARED, WITNESS, AKS_OPT_OUT][..], &CA_INJECTION].concat()
    } else {
        &[SKIP, RELEASED, INLINED]
    };
    let annotations: Map<_, _> =
        keys.iter().map(|key| ((*key).to_owned(), json!(object.annotations.get(*key)))).collect();
    let mut metadata =
        json!({"resourceVersion": object.resource_version, "annotations": annotations});
    if is_ours {
        metadata["ownerReferences"] = owner_references(object);
        metadata["labels"] = json!({GARDENER_OPT_OUT: object.labels.get(GARDENER_OPT_OUT)});
    }
    json!({"metadata": metadata, "webhooks": object.entries})
}

fn owner_references(object: &Configuration) -> Value {
    let reference = |(name, uid): &(String, String)| json!({"apiVersion": API_VERSION, "kind": kind(object.key.phase), "name": name, "uid": uid});
    object
        .owner
        .iter()
        .map(reference)
        .chain(object.other_owners.iter().map(|owner| json!(owner)))
        .collect()
}
