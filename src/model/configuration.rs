//! Mutating and validating webhook configurations, as one type.
//!
//! Fields that this release does not know are carried along, so that a twin copies them and a
//! write to the original loses none.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::HttpsUrl;
use crate::admission::Phase;
use crate::route_name::RouteName;
use crate::text::excerpt;
use crate::trust::{Bundle, Problem};

/// The match condition's name, as a guard or `rescue` adds it, and its opposite on a twin.
pub const CONDITION: &str = "webhook-guard";
pub const FIELD_MANAGER: &str = "webhook-guard";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// Where kubectl and kapp keep the manifest that they last applied.
const SOURCES: [&str; 2] =
    ["kubectl.kubernetes.io/last-applied-configuration", "kapp.k14s.io/original"];

pub type Configurations = BTreeMap<Key, Arc<Configuration>>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub phase: Phase,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Configuration {
    pub key: Key,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub annotations: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// The name and uid of the configuration that owns it, as an original does its twin.
    pub owner: Option<(String, String)>,
    pub other_owners: Vec<OwnerReference>,
    pub entries: Vec<Entry>,
    /// The entries on which someone else has written a condition with the guard's name.
    pub foreign_conditions: BTreeSet<String>,
    /// Why its entries could not be read. It exists all the same, and must not be written.
    pub undecodable: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Entry {
    pub name: String,
    pub client_config: ClientConfig,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_conditions: Vec<Condition>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub name: String,
    pub expression: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceRef>,
    /// In base64, as the API holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceRef {
    pub namespace: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(default = "https_port")]
    pub port: u16,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// As an entry declares them. Only one from before Kubernetes 1.22 can have the last two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum SideEffects {
    #[default]
    None,
    NoneOnDryRun,
    Some,
    Unknown,
}

impl SideEffects {
    pub fn allow_dry_runs(self) -> bool {
        matches!(self, Self::None | Self::NoneOnDryRun)
    }

    pub fn are_absent(self, is_dry_run: bool) -> bool {
        self == Self::None || is_dry_run && self.allow_dry_runs()
    }
}

/// Fields of a later Kubernetes. They are written back but never compared, so a new default causes no write.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Unknown(Map<String, Value>);

impl PartialEq for Unknown {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Condition {
    pub fn new(name: &str, expression: String) -> Self {
        Self { name: name.into(), expression, unknown: Unknown::default() }
    }
}

pub fn kind(phase: Phase) -> &'static str {
    match phase {
        Phase::Mutating => "MutatingWebhookConfiguration",
        Phase::Validating => "ValidatingWebhookConfiguration",
    }
}

impl Key {
    /// What metrics, logs and the record call one of this configuration's entries.
    pub fn route_name(&self, entry: &str) -> RouteName {
        RouteName::of_entry(&self.name, self.phase, entry)
    }

    pub fn both(name: &str) -> [Self; 2] {
        Phase::BOTH.map(|phase| Self { phase, name: name.to_owned() })
    }
}

impl Configuration {
    /// Whether a managed platform runs it beside its control plane, where no pod or node is needed.
    pub fn is_platforms_own(&self) -> bool {
        const LABELS: [&str; 3] = [
            "kubernetes.azure.com/controlPlaneWebhook",
            "eks.amazonaws.com/component",
            "addonmanager.kubernetes.io/mode",
        ];
        LABELS.iter().any(|label| self.labels.contains_key(*label))
            && self.entries.iter().all(|entry| entry.client_config.service.is_none())
    }

    pub fn new(key: Key) -> Self {
        Self {
            key,
            uid: String::new(),
            resource_version: String::new(),
            generation: 0,
            annotations: BTreeMap::new(),
            labels: BTreeMap::new(),
            owner: None,
            other_owners: Vec::new(),
            entries: Vec::new(),
            foreign_conditions: BTreeSet::new(),
            undecodable: None,
        }
    }

    pub fn from_object(phase: Phase, mut object: DynamicObject) -> Self {
        let webhooks = object.data.get_mut("webhooks").map(Value::take).unwrap_or_default();
        let entries = serde_path_to_error::deserialize::<_, Option<Vec<Entry>>>(webhooks);
        let metadata = object.metadata;
        let annotations = metadata.annotations.unwrap_or_default();
        let managers = metadata.managed_fields.iter().flatten();
        let foreign_conditions = managers
            .filter(|fields| fields.manager.as_deref() != Some(FIELD_MANAGER))
            .filter_map(|fields| fields.fields_v1.as_ref())
            .flat_map(|fields| conditioned_by_manager(&fields.0))
            .chain(
                SOURCES
                    .iter()
                    .filter_map(|source| annotations.get(*source))
                    .flat_map(|manifest| conditioned_in(manifest)),
            )
            .collect();
        let mut other_owners = metadata.owner_references.unwrap_or_default();
        let owner = other_owners.extract_if(.., |owner| owner.kind == kind(phase)).next();
        Self {
            key: Key { phase, name: metadata.name.unwrap_or_default() },
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            annotations,
            labels: metadata.labels.unwrap_or_default(),
            other_owners,
            owner: owner.map(|owner| (owner.name, owner.uid)),
            foreign_conditions,
            undecodable: entries.as_ref().err().map(|why| excerpt(&format!("webhooks{why}"), 300)),
            entries: entries.ok().flatten().unwrap_or_default(),
        }
    }

    /// The `caBundle` of its first entry, for a canary.
    pub fn ca_bundle(&self) -> Option<&str> {
        self.entries.first()?.client_config.ca_bundle.as_deref()
    }
}

impl Entry {
    pub fn timeout(&self) -> u32 {
        self.timeout_seconds.unwrap_or(10)
    }

    /// Whether the apiserver admits a request when the call fails. The default is `Fail`.
    pub fn fails_open(&self) -> bool {
        self.failure_policy.as_deref() == Some("Ignore")
    }

    /// The host and port that it calls.
    pub fn server(&self) -> Option<String> {
        self.client_config.destination().ok().map(|url| url.authority)
    }

    pub fn side_effects(&self) -> SideEffects {
        let declared =
            self.rest.get("sideEffects").and_then(|value| SideEffects::deserialize(value).ok());
        declared.unwrap_or(SideEffects::Unknown)
    }

    /// How often one write may call it. `IfNeeded` is called again even after it has failed open.
    pub fn calls(&self) -> u32 {
        1 + u32::from(
            self.rest.get("reinvocationPolicy").is_some_and(|policy| policy == "IfNeeded"),
        )
    }

    pub fn condition(&self, name: &str) -> Option<&str> {
        Some(&self.match_conditions.iter().find(|condition| condition.name == name)?.expression)
    }
}

impl ServiceRef {
    /// `NAMESPACE/NAME`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl ClientConfig {
    /// Where the apiserver sends a call, and the name that it verifies there.
    pub fn destination(&self) -> Result<HttpsUrl, String> {
        match (&self.service, &self.url) {
            (Some(service), _) => {
                let host = format!("{}.{}.svc", service.name, service.namespace);
                let path =
                    service.path.as_deref().unwrap_or_default().trim_end_matches('/').to_owned();
                let authority = format!("{host}:{}", service.port);
                Ok(HttpsUrl { authority, host, port: service.port, path })
            }
            (None, url) => url.clone().unwrap_or_default().try_into(),
        }
    }

    /// Whom the apiserver trusts for this call. An empty `caBundle` means its host's public CAs.
    pub fn bundle(&self) -> Result<Bundle, Problem> {
        let encoded = self.ca_bundle.as_deref().filter(|encoded| !encoded.is_empty());
        match encoded.map(|encoded| BASE64_STANDARD.decode(encoded)) {
            None => Ok(Bundle::public()),
            Some(Ok(pem)) => Bundle::from_ca_bundle(&pem),
            Some(Err(_)) => Err(Problem::DamagedBundle { why: "it is not base64".into() }),
        }
    }

    /// Whether its `caBundle` only marks the place, for an installer or the webhook itself to fill.
    pub fn has_placeholder(&self) -> bool {
        let encoded = self.ca_bundle.as_deref().unwrap_or_default();
        let decoded = BASE64_STANDARD.decode(encoded);
        encoded.starts_with(['$', '<'])
            || decoded.is_ok_and(|pem| matches!(pem.trim_ascii(), b"" | b"\\n"))
    }

    pub fn encode_bundle(bundle: &Bundle) -> String {
        BASE64_STANDARD.encode(bundle.pem())
    }
}

/// Reads one manager's `managedFields`, where a list item's key is spelled `k:{"name":"…"}`.
fn conditioned_by_manager(fields: &Value) -> Vec<String> {
    fn items(list: &Value) -> impl Iterator<Item = (String, &Value)> {
        list.as_object().into_iter().flatten().filter_map(|(key, item)| {
            let key: Value = serde_json::from_str(key.strip_prefix("k:")?).ok()?;
            Some((key["name"].as_str()?.to_owned(), item))
        })
    }
    let has_condition = |entry: &Value| {
        items(&entry["f:matchConditions"])
            .any(|(name, fields)| name == CONDITION && fields.get("f:expression").is_some())
    };
    items(&fields["f:webhooks"])
        .filter(|(_, entry)| has_condition(entry))
        .map(|(name, _)| name)
        .collect()
}

/// The entries that have the guard's condition in a last-applied manifest. `managedFields` can miss
/// these, because a client-side apply does not take over a field that it leaves unchanged.
fn conditioned_in(manifest: &str) -> Vec<String> {
    #[derive(Default, Deserialize)]
    struct Manifest {
        webhooks: Vec<Entry>,
    }
    let Manifest { webhooks } = serde_json::from_str(manifest).unwrap_or_default();
    webhooks
        .into_iter()
        .filter(|entry| entry.condition(CONDITION).is_some())
        .map(|entry| entry.name)
        .collect()
}

fn https_port() -> u16 {
    443
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", kind(self.phase).to_lowercase(), crate::text::printable(&self.name))
    }
}
