//! Everything that the guard stores in a cluster. Later releases must go on reading all of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::config::Mode;
use crate::k8s::{ClientConfig, Configuration, Entry, Key, ServiceRef, Snapshot};
use crate::policy::{Rule, Rules, cel};
use crate::text::digest;

pub const FORMAT: u32 = 1;

/// The match condition on the original, and its opposite on the twin.
pub const CONDITION: &str = "webhook-guard";
pub const TWIN_SUFFIX: &str = "--guard";
pub const ENTRY_PREFIX: &str = "webhook-guard.";
pub const LEASE_ENTRY_PREFIX: &str = "webhook-guard-leases.";

/// On a twin: its [`Record`].
pub const RECORD: &str = "webhook-guard/twin";
/// On a canary.
pub const CANARY: &str = "webhook-guard/canary";
/// On an original: guards leave it alone.
pub const SKIP: &str = "webhook-guard/skip";
/// On an original: its [`Inlined`].
pub const INLINED: &str = "webhook-guard/inline";
/// On a workload that `rescue` woke.
pub const WOKEN: &str = "webhook-guard/woken";
/// AKS would otherwise edit a twin's selectors, which the guard would then put back, for ever.
pub const AKS_OPT_OUT: &str = "admissions.enforcer/disabled";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub format: u32,
    pub made_by: Maker,
    /// The `cluster.name` of the guard that holds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<String>,
    /// Of two configs, the one with the greater stamp is the newer.
    pub stamp: i64,
    /// Part of the twin's path. Only calls that carry it can be critical.
    pub token: String,
    #[serde(flatten)]
    pub settings: Settings,
    /// Earlier rules, which the twin goes on covering until the original has the new ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retiring: Vec<Scope>,
    /// A copy of the original's annotation, in case its owner drops that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inlined: Option<Inlined>,
    /// Someone changed a `clientConfig` under `inline`, so `split` applies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inline_abandoned: bool,
    /// The config with this record's stamp no longer lists it, so nobody may put the condition back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withdrawn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Maker {
    Guard,
    Rescue,
    Render,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub mode: Mode,
    pub max_wait_ms: u64,
    /// None where no guard is known.
    pub address: Option<Address>,
    #[serde(flatten)]
    pub scope: Scope,
}

/// What is critical for one configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Scope {
    /// Whether each entry's Service's namespace is critical for that entry.
    pub own_namespace: bool,
    pub rules: Rules,
}

/// How the apiserver reaches a guard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Address {
    Url(String),
    Service { namespace: String, name: String, port: u16 },
}

/// What `inline` wrote into an original, and what was there before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inlined {
    pub format: u32,
    pub token: String,
    pub address: Address,
    pub ca_bundle: Option<String>,
    /// By entry.
    pub saved: BTreeMap<String, ClientConfig>,
}

#[derive(Clone, Copy)]
pub enum DoorKind {
    Twin,
    Inline,
}

/// A configuration under a twin's name that cannot be treated as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Foreign,
    Newer,
    Damaged,
}

pub fn twin_key(original: &Key) -> Key {
    Key { phase: original.phase, name: format!("{}{TWIN_SUFFIX}", original.name) }
}

/// Whether the entry has the guard's match condition, whoever wrote it.
pub fn has_condition(entry: &Entry) -> bool {
    entry.condition(CONDITION).is_some()
}

/// What the twin of `original` holds, where it has one that can be read.
pub fn record(cluster: &Snapshot, original: &Key) -> Option<Record> {
    read(cluster.get(&twin_key(original))?, RECORD).ok()
}

/// `None` for anything but a twin.
pub fn original_key(twin: &Configuration) -> Option<Key> {
    let name = twin
        .key
        .name
        .strip_suffix(TWIN_SUFFIX)
        .filter(|_| twin.annotations.contains_key(RECORD))?;
    Some(Key { phase: twin.key.phase, name: name.to_owned() })
}

pub fn is_ours(configuration: &Configuration) -> bool {
    [RECORD, CANARY].iter().any(|mark| configuration.annotations.contains_key(*mark))
}

/// Reads an annotation that carries a format version.
pub fn read<T: serde::de::DeserializeOwned>(
    configuration: &Configuration,
    annotation: &str,
) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let text = configuration.annotations.get(annotation).ok_or(Unreadable::Foreign)?;
    match serde_json::from_str::<Versioned>(text) {
        Ok(Versioned { format }) if format > FORMAT => Err(Unreadable::Newer),
        _ => serde_json::from_str(text).map_err(|_| Unreadable::Damaged),
    }
}

pub fn write(configuration: &mut Configuration, annotation: &str, value: &impl Serialize) {
    configuration
        .annotations
        .insert(annotation.to_owned(), serde_json::to_string(value).unwrap_or_default());
}

/// A Service's path allows only DNS labels, so the entry's name is hashed.
pub fn path(door: DoorKind, token: &str, entry: &str) -> String {
    let name = match door {
        DoorKind::Twin => "twin",
        DoorKind::Inline => "inline",
    };
    format!("/{name}/{}/{}", door.token(token), digest(entry, 12))
}

/// The condition that keeps the requests in `covered` away from the original.
pub fn excluding(covered: &str) -> String {
    format!("!({covered})")
}

/// What a live condition keeps away from its entry, whoever wrote it.
pub fn excluded_by(entry: &Entry) -> Option<String> {
    let condition = entry.condition(CONDITION)?.trim();
    let inner = condition
        .strip_prefix("!(")
        .and_then(|rest| rest.strip_suffix(')'))
        .filter(|inner| cel::is_balanced(inner));
    // The line break ends any comment.
    Some(inner.map_or_else(|| format!("!({condition}\n)"), str::to_owned))
}

impl DoorKind {
    pub fn token(self, twins: &str) -> String {
        match self {
            Self::Twin => twins.to_owned(),
            // The apiserver shows this one to any tenant whose call fails.
            Self::Inline => digest(twins, 32),
        }
    }
}

impl Scope {
    pub fn rules_for(&self, webhook: &ClientConfig) -> Rules {
        let service = webhook.service.as_ref().filter(|_| self.own_namespace);
        let own = service
            .and_then(|service| Rule::for_namespace("webhook-namespace", &service.namespace));
        Rules(self.rules.0.iter().cloned().chain(own).collect())
    }
}

impl Address {
    pub fn client_config(&self, path: &str, ca_bundle: Option<&str>) -> ClientConfig {
        let ca_bundle = ca_bundle.map(str::to_owned);
        match self.clone() {
            Self::Url(base) => {
                ClientConfig { url: Some(format!("{base}{path}")), service: None, ca_bundle }
            }
            Self::Service { namespace, name, port } => ClientConfig {
                url: None,
                service: Some(ServiceRef { namespace, name, path: Some(path.to_owned()), port }),
                ca_bundle,
            },
        }
    }

    /// For a twin that no guard serves: a port that refuses at once, so that `Ignore` applies.
    pub fn nowhere() -> Self {
        Self::Url("https://127.0.0.1:1".into())
    }
}
