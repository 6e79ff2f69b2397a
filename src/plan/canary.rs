//! The canary proves that the apiserver can reach and trust the guard.
//!
//! No webhook can block a write to a webhook configuration, so it is also where replicas keep
//! what they must agree on while every other write fails.

use serde_json::json;

use super::{Action, Write};
use crate::model::Configuration;
use crate::model::annotations::{self, AKS_OPT_OUT, CANARY, Canary};

/// The canary as it should be, with whatever else the live one holds.
pub fn object(
    canary: &Canary,
    live: Option<&Configuration>,
    ca_bundle: Option<&str>,
) -> Option<Configuration> {
    let Canary { guard, namespace, address, .. } = canary;
    let entry = json!({
        "name": format!("canary.{guard}.webhook-guard"),
        "clientConfig": address.client_config(&Canary::path(guard), ca_bundle),
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "objectSelector": {"matchLabels": {CANARY: guard}},
        "matchConditions": [{"name": "dry-run", "expression": "has(request.dryRun) && request.dryRun"}],
        "failurePolicy": "Ignore",
        "timeoutSeconds": 3,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "matchPolicy": "Equivalent",
        "reinvocationPolicy": "Never",
    });
    let mut object = live.cloned().unwrap_or_else(|| Configuration::new(Canary::key(guard)));
    object.entries = vec![serde_json::from_value(entry).ok()?];
    object.undecodable = None;
    object.annotations.insert(AKS_OPT_OUT.into(), "true".into());
    // Compare values and not text, or two releases in one rollout would rewrite each other's JSON
    // for ever.
    if annotations::read(&object, CANARY).as_ref() != Ok(canary) {
        annotations::write(&mut object, CANARY, canary);
    }
    Some(object)
}

/// The write that makes the cluster's canary this one, unless it is already.
pub fn write(object: Configuration, live: Option<&Configuration>) -> Option<Write> {
    let action = if live.is_some() { Action::Update } else { Action::Create };
    (live != Some(&object)).then_some(Write { action, object, summary: "the canary" })
}
