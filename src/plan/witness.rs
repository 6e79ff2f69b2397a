//! Witnesses: entries that make the apiserver try a webhook, for a dry run of the guard's own.
//!
//! Selectors keep them off every other request, so they cost no CEL. Each exists only while its webhook may be
//! failing, since platforms refuse upgrades to a cluster with an entry like this.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Action, Write};
use crate::admission::Phase;
use crate::model::annotations::{self, AKS_OPT_OUT, Address, WITNESS};
use crate::model::standby::{UNUSED_PATH, Witnesses};
use crate::model::{ClientConfig, Configuration, Entry};
use crate::text::digest;

/// A test entry for one server. Webhook entries that differ only in their paths share one.
#[derive(Clone, Debug, PartialEq)]
pub struct Witness {
    pub id: String,
    pub client_config: ClientConfig,
    /// The webhook's own timeout, so that a slow webhook does not count as failed.
    pub timeout: u32,
    pub epoch: u8,
    /// The Unix time after which any replica may remove it.
    pub wanted_until: i64,
}

/// How many variants of a bundle are used in turn. The apiserver keeps a client for each one, so
/// their number must be limited. By the time one is reused, its idle connections have closed.
pub const EPOCHS: u8 = 64;

/// A dry run with this label fails at [`SENTINEL`] once the apiserver knows that witness and epoch.
/// It tells a webhook that allows anything on any path from a witness that is not yet in force.
pub const SENTINEL_LABEL: &str = "webhook-guard/sentinel";
pub const SENTINEL: &str = "sentinel.witness.webhook-guard";

impl Witness {
    /// `None` where the entry has no usable address.
    pub fn of(phase: Phase, entry: &Entry) -> Option<Self> {
        let mut client_config = entry.client_config.clone();
        let authority = client_config.destination().ok()?.authority;
        match &mut client_config.service {
            Some(service) => service.path = Some(UNUSED_PATH.into()),
            None => client_config.url = Some(format!("https://{authority}{UNUSED_PATH}")),
        }
        let bundle = client_config.ca_bundle.as_deref().unwrap_or_default();
        let id = digest(
            &format!("{} {authority} {} {bundle}", phase.as_str(), client_config.url.is_some()),
            16,
        );
        Some(Self { id, client_config, timeout: entry.timeout(), epoch: 0, wanted_until: 0 })
    }

    /// A new connection is forced by changing the `caBundle`, so an entry without one cannot be
    /// refreshed.
    pub fn can_refresh(&self) -> bool {
        self.client_config.ca_bundle.as_ref().is_some_and(|bundle| !bundle.is_empty())
    }

    pub fn refresh(&mut self) {
        self.epoch = (self.epoch % EPOCHS + 1) % EPOCHS;
    }

    fn entry(&self, phase: Phase, namespace: &str) -> Option<Entry> {
        // A bundle with other bytes gets another client, which has no pooled connection.
        let padded = |encoded: &str| {
            let newlines = b"\n".repeat(usize::from(self.epoch) + 1);
            Some(BASE64_STANDARD.encode([BASE64_STANDARD.decode(encoded).ok()?, newlines].concat()))
        };
        let ca_bundle =
            if self.can_refresh() { self.client_config.ca_bundle.as_deref() } else { None };
        let config =
            ClientConfig { ca_bundle: ca_bundle.and_then(padded), ..self.client_config.clone() };
        let selector = json!({"matchLabels": {WITNESS: label(&self.id, self.epoch)}});
        entry(&entry_name(&self.id), &config, selector, self.timeout, (phase, namespace))
    }
}

pub fn entry_name(id: &str) -> String {
    format!("{id}.witness.webhook-guard")
}

pub fn label(id: &str, epoch: u8) -> String {
    format!("{id}-{epoch}")
}

/// The write that gives the cluster these witnesses, unless it has them already.
pub fn write(
    (guard, namespace): (&str, &str),
    phase: Phase,
    witnesses: &BTreeMap<String, Witness>,
    live: Option<&Configuration>,
) -> Option<Write> {
    let labels: Vec<_> =
        witnesses.values().map(|witness| label(&witness.id, witness.epoch)).collect();
    let selector =
        json!({"matchExpressions": [{"key": SENTINEL_LABEL, "operator": "In", "values": labels}]});
    let nowhere = Address::nowhere().client_config(UNUSED_PATH, None);
    let sentinel = if labels.is_empty() {
        None
    } else {
        entry(SENTINEL, &nowhere, selector, 1, (phase, namespace))
    };
    let mut object =
        live.cloned().unwrap_or_else(|| Configuration::new(Witnesses::key(guard, phase)));
    let entries = witnesses.values().filter_map(|witness| witness.entry(phase, namespace));
    object.entries = entries.chain(sentinel).collect();
    object.undecodable = None;
    let epochs = witnesses.values().map(|witness| (witness.id.clone(), witness.epoch)).collect();
    let wanted_until =
        witnesses.values().map(|witness| (witness.id.clone(), witness.wanted_until)).collect();
    let stored = Witnesses { format: Witnesses::FORMAT, guard: guard.into(), epochs, wanted_until };
    annotations::write(&mut object, WITNESS, &stored);
    object.annotations.insert(AKS_OPT_OUT.into(), "true".into());
    let action = if live.is_some() { Action::Update } else { Action::Create };
    (live != Some(&object)).then_some(Write { action, object, summary: "the witnesses" })
}

/// With every default spelled out, so that it compares equal to what the apiserver stores.
fn entry(
    name: &str,
    client_config: &ClientConfig,
    object_selector: Value,
    timeout: u32,
    (phase, namespace): (Phase, &str),
) -> Option<Entry> {
    let mut entry = json!({
        "name": name,
        "clientConfig": client_config,
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE", "UPDATE"], "scope": "Namespaced"}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "objectSelector": object_selector,
        // The apiserver's error message is how the guard learns the result.
        "failurePolicy": "Fail",
        "timeoutSeconds": timeout,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "matchPolicy": "Exact",
    });
    if phase == Phase::Mutating {
        entry["reinvocationPolicy"] = "Never".into();
    }
    serde_json::from_value(entry).ok()
}
