//! Carries out one write, on the condition that nobody has written in between.

use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::{Map, Value, json};

use super::marks::{self, AKS_OPT_OUT, CANARY, INLINED, RECORD, SKIP};
use super::plan::{Action, Write};
use crate::k8s::{self, Configuration, FIELD_MANAGER, Trouble, within};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Real,
    DryRun,
}

const SECONDS: u64 = 15;

/// Server-side apply creates what is absent whatever version it is given, and conflicts with what
/// is present, since no object has this one. Unlike a POST, RBAC can limit it by name.
pub const IF_ABSENT: &str = "1";

pub async fn apply(client: &Client, write: &Write, effect: Effect) -> Result<(), Trouble> {
    let object = &write.object;
    let (api, name, dry_run) =
        (k8s::api(client, object.key.phase), &object.key.name, effect == Effect::DryRun);
    let params = PatchParams {
        dry_run,
        field_manager: Some(FIELD_MANAGER.into()),
        ..PatchParams::default()
    };
    let written = match write.action {
        Action::Delete => {
            let preconditions = Preconditions {
                resource_version: Some(object.resource_version.clone()),
                uid: Some(object.uid.clone()),
            };
            let params = DeleteParams {
                dry_run,
                preconditions: Some(preconditions),
                ..DeleteParams::default()
            };
            return within(SECONDS, api.delete(name, &params)).await.map(drop);
        }
        Action::Create => {
            let mut manifest = manifest(object);
            manifest["metadata"]["resourceVersion"] = IF_ABSENT.into();
            match within(SECONDS, api.patch(name, &params, &Patch::Apply(manifest))).await {
                Err(Trouble::Refused(why))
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
        |entries: &[k8s::Entry]| entries.iter().any(|entry| !entry.match_conditions.is_empty());
    let stored = Configuration::from_object(object.key.phase, written)
        .map(|stored| stored.entries)
        .unwrap_or_default();
    if has_conditions(&object.entries) && !has_conditions(&stored) {
        // Known to the apiserver, but behind a feature gate.
        return Err(no_match_conditions());
    }
    Ok(())
}

fn no_match_conditions() -> Trouble {
    Trouble::Refused("this cluster has no matchConditions; upgrade to Kubernetes 1.30 or later, or use a static route".into())
}

/// Whether `original` could be written, before a twin is made that would be of no use otherwise.
pub async fn may_update(client: &Client, original: &k8s::Key) -> Result<(), Trouble> {
    let params = PatchParams { dry_run: true, ..PatchParams::default() };
    within(
        SECONDS,
        k8s::api(client, original.phase).patch(&original.name, &params, &Patch::Merge(json!({}))),
    )
    .await
    .map(drop)
}

/// One of the guard's own configurations, whole.
pub fn manifest(object: &Configuration) -> Value {
    let mut metadata = json!({
        "name": object.key.name,
        "labels": {"app.kubernetes.io/managed-by": FIELD_MANAGER},
        "annotations": object.annotations,
    });
    if object.owner.is_some() {
        metadata["ownerReferences"] = owner_references(object);
    }
    json!({"apiVersion": API_VERSION, "kind": k8s::kind(object.key.phase), "metadata": metadata, "webhooks": object.entries})
}

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

/// Names only the guard's own annotations, so that everyone else's metadata stays as it is.
fn merge_patch(object: &Configuration) -> Value {
    let is_ours = marks::is_ours(object);
    let keys: &[&str] = if is_ours { &[RECORD, CANARY, AKS_OPT_OUT] } else { &[SKIP, INLINED] };
    let annotations: Map<_, _> =
        keys.iter().map(|key| ((*key).to_owned(), json!(object.annotations.get(*key)))).collect();
    let mut metadata =
        json!({"resourceVersion": object.resource_version, "annotations": annotations});
    if is_ours {
        metadata["ownerReferences"] = owner_references(object);
    }
    json!({"metadata": metadata, "webhooks": object.entries})
}

fn owner_references(object: &Configuration) -> Value {
    let reference = |(name, uid): &(String, String)| json!([{"apiVersion": API_VERSION, "kind": k8s::kind(object.key.phase), "name": name, "uid": uid}]);
    object.owner.as_ref().map(reference).into()
}
