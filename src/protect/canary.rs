//! The canary proves that the apiserver can reach and trust the guard.
//!
//! No webhook can block a write to a webhook configuration, so it is also where replicas keep
//! what they must agree on while every other write fails.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::marks::{self, AKS_OPT_OUT, Address, CANARY};
use super::plan::{Action, Write};
use crate::admission::Phase;
use crate::k8s::{Configuration, FIELD_MANAGER, Key, Snapshot, Trouble, within};
use crate::policy::presets::InstalledCnis;
use crate::proxy::CANARY_DENIAL;

/// The canary's annotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Canary {
    pub format: u32,
    pub guard: String,
    pub namespace: String,
    pub address: Address,
    /// Of the newest config that any replica has loaded.
    pub stamp: i64,
    pub fingerprint: String,
    /// The names that this config lists.
    pub protects: Vec<String>,
    /// Recorded once, when a node is first seen Ready.
    pub cnis: Option<InstalledCnis>,
    /// Set by `release --all`: running guards stand down.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub released: bool,
}

impl Canary {
    /// `0-` sorts before any other start of a name, so no dead webhook is called ahead of it.
    pub fn key(guard: &str) -> Key {
        Key { phase: Phase::Mutating, name: format!("0--{guard}-canary") }
    }

    pub fn path(guard: &str) -> String {
        format!("/canary/{guard}")
    }

    pub fn all(cluster: &Snapshot) -> impl Iterator<Item = (Self, &Configuration)> {
        cluster.values().filter_map(|live| Some((marks::read(live, CANARY).ok()?, &**live)))
    }

    /// The write that makes the cluster's canary this one, unless it is already.
    pub fn write(&self, live: Option<&Configuration>, ca_bundle: Option<&str>) -> Option<Write> {
        let entry = json!({
            "name": format!("canary.{}.webhook-guard", self.guard),
            "clientConfig": self.address.client_config(&Self::path(&self.guard), ca_bundle),
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}},
            "objectSelector": {"matchLabels": {CANARY: self.guard}},
            "matchConditions": [{"name": "dry-run", "expression": "has(request.dryRun) && request.dryRun"}],
            "failurePolicy": "Ignore",
            "timeoutSeconds": 3,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "matchPolicy": "Equivalent",
            "reinvocationPolicy": "Never",
        });
        let mut object =
            live.cloned().unwrap_or_else(|| Configuration::new(Self::key(&self.guard)));
        object.entries = vec![serde_json::from_value(entry).ok()?];
        object.annotations.insert(AKS_OPT_OUT.into(), "true".into());
        marks::write(&mut object, CANARY, self);
        let action = if live.is_some() { Action::Update } else { Action::Create };
        (live != Some(&object)).then_some(Write { action, object, summary: "the canary" })
    }
}

/// Makes a dry run that only the canary matches. Nothing but the guard's denial proves reach.
pub async fn send(client: &Client, guard: &str, namespace: &str) -> Result<(), String> {
    let name = format!("{guard}-canary");
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {CANARY: guard}}});
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    match within(5, api.patch(&name, &PatchParams::apply(FIELD_MANAGER).dry_run(), &Patch::Apply(object))).await {
        Err(Trouble::Refused(message)) if message.contains(CANARY_DENIAL) => Ok(()),
        Err(trouble @ (Trouble::Forbidden(_) | Trouble::NotFound(_))) => Err(format!("the canary cannot be sent: {trouble}")),
        Err(trouble @ Trouble::Away(_)) => Err(format!("the canary did not come back ({trouble}); check cluster.advertise if this lasts")),
        _ => Err("the apiserver's call does not reach the guard; check cluster.advertise, and any firewall between the control plane and the guard's port".into()),
    }
}
