//! Mutating and validating webhook configurations, as one type.
//!
//! Fields that this release does not know are carried along, so that a twin copies them and a
//! write to the original loses none.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Trouble, within};
use crate::admission::Phase;
use crate::route::HttpsUrl;
use crate::trust::{Bundle, Certificate, Problem};

pub const FIELD_MANAGER: &str = "webhook-guard";

pub type Snapshot = BTreeMap<Key, Arc<Configuration>>;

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
    /// The name and uid of its first owner.
    pub owner: Option<(String, String)>,
    pub entries: Vec<Entry>,
    /// Each entry and match condition that someone other than the guard has written.
    pub foreign_conditions: BTreeSet<(String, String)>,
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceRef {
    pub namespace: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(default = "https_port")]
    pub port: u16,
}

/// Where the apiserver sends a call, and the name that it verifies there.
pub type Destination = HttpsUrl;

pub fn kind(phase: Phase) -> &'static str {
    match phase {
        Phase::Mutating => "MutatingWebhookConfiguration",
        Phase::Validating => "ValidatingWebhookConfiguration",
    }
}

pub fn api(client: &Client, phase: Phase) -> Api<DynamicObject> {
    Api::all_with(
        client.clone(),
        &ApiResource::from_gvk(&GroupVersionKind::gvk(
            "admissionregistration.k8s.io",
            "v1",
            kind(phase),
        )),
    )
}

impl Key {
    pub fn both(name: &str) -> [Self; 2] {
        Phase::BOTH.map(|phase| Self { phase, name: name.to_owned() })
    }
}

impl Configuration {
    pub fn new(key: Key) -> Self {
        Self {
            key,
            uid: String::new(),
            resource_version: String::new(),
            generation: 0,
            annotations: BTreeMap::new(),
            owner: None,
            entries: Vec::new(),
            foreign_conditions: BTreeSet::new(),
        }
    }

    pub fn from_object(phase: Phase, mut object: DynamicObject) -> Result<Self, serde_json::Error> {
        let entries: Option<Vec<Entry>> = serde_json::from_value(
            object.data.get_mut("webhooks").map(Value::take).unwrap_or_default(),
        )?;
        let metadata = object.metadata;
        let others = metadata
            .managed_fields
            .iter()
            .flatten()
            .filter(|fields| fields.manager.as_deref() != Some(FIELD_MANAGER));
        let foreign_conditions = others
            .filter_map(|fields| fields.fields_v1.as_ref())
            .flat_map(|fields| conditions_in(&fields.0))
            .collect();
        Ok(Self {
            key: Key { phase, name: metadata.name.unwrap_or_default() },
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            owner: metadata
                .owner_references
                .into_iter()
                .flatten()
                .next()
                .map(|owner| (owner.name, owner.uid)),
            entries: entries.unwrap_or_default(),
            foreign_conditions,
        })
    }

    /// Both kinds, as they are now.
    pub async fn list(client: &Client) -> Result<Snapshot, Trouble> {
        let mut snapshot = Snapshot::new();
        for phase in Phase::BOTH {
            for object in within(20, api(client, phase).list(&ListParams::default())).await? {
                let configuration = Self::from_object(phase, object)
                    .map_err(|error| Trouble::Refused(error.to_string()))?;
                snapshot.insert(configuration.key.clone(), Arc::new(configuration));
            }
        }
        Ok(snapshot)
    }
}

impl Entry {
    pub fn timeout(&self) -> u32 {
        self.timeout_seconds.unwrap_or(10)
    }

    pub fn condition(&self, name: &str) -> Option<&str> {
        self.match_conditions
            .iter()
            .find(|condition| condition.name == name)
            .map(|condition| condition.expression.as_str())
    }

    /// Each API group and resource that its rules name, without subresources. Either may be `*`.
    pub fn resources(&self) -> impl Iterator<Item = (&str, &str)> {
        fn words<'a>(rule: &'a Value, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
            rule[key].as_array().into_iter().flatten().filter_map(Value::as_str)
        }
        let rules = self.rest.get("rules").and_then(Value::as_array).into_iter().flatten();
        rules.flat_map(|rule| {
            let resources =
                move || words(rule, "resources").filter_map(|resource| resource.split('/').next());
            words(rule, "apiGroups")
                .flat_map(move |group| resources().map(move |resource| (group, resource)))
        })
    }
}

impl ClientConfig {
    pub fn destination(&self) -> Result<Destination, String> {
        match (&self.service, &self.url) {
            (Some(service), _) => {
                let host = format!("{}.{}.svc", service.name, service.namespace);
                let path =
                    service.path.as_deref().unwrap_or_default().trim_end_matches('/').to_owned();
                Ok(Destination {
                    authority: format!("{host}:{}", service.port),
                    host,
                    port: service.port,
                    path,
                })
            }
            (None, url) => url.clone().unwrap_or_default().try_into(),
        }
    }

    /// Whom the apiserver trusts for this call. An empty `caBundle` means its host's public CAs.
    pub fn bundle(&self) -> Result<Bundle, Problem> {
        match self
            .ca_bundle
            .as_deref()
            .filter(|encoded| !encoded.is_empty())
            .map(|encoded| BASE64_STANDARD.decode(encoded))
        {
            None => Ok(PUBLIC_CAS.clone()),
            Some(Ok(pem)) => Bundle::from_ca_bundle(&pem),
            Some(Err(_)) => Err(Problem::DamagedBundle { why: "it is not base64".into() }),
        }
    }

    pub fn encode_bundle(bundle: &Bundle) -> String {
        BASE64_STANDARD.encode(bundle.pem())
    }
}

/// This host's, or Mozilla's where it has none, as in the scratch image.
static PUBLIC_CAS: LazyLock<Bundle> = LazyLock::new(|| {
    let native = rustls_native_certs::load_native_certs().certs;
    let roots = if native.is_empty() { webpki_root_certs::TLS_SERVER_ROOT_CERTS } else { &native };
    Bundle::new(roots.iter().filter_map(|der| Certificate::parse(der).ok()))
});

/// Reads one manager's `managedFields`, where a list item's key is spelled `k:{"name":"…"}`.
fn conditions_in(fields: &Value) -> Vec<(String, String)> {
    fn items(list: &Value) -> impl Iterator<Item = (String, &Value)> {
        list.as_object().into_iter().flatten().filter_map(|(key, item)| {
            let key: Value = serde_json::from_str(key.strip_prefix("k:")?).ok()?;
            Some((key["name"].as_str()?.to_owned(), item))
        })
    }
    let of_entry = |(entry, fields): (String, &Value)| {
        let written = items(&fields["f:matchConditions"])
            .filter(|(_, fields)| fields.get("f:expression").is_some());
        written.map(|(condition, _)| (entry.clone(), condition)).collect::<Vec<_>>()
    };
    items(&fields["f:webhooks"]).flat_map(of_entry).collect()
}

fn https_port() -> u16 {
    443
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", kind(self.phase).to_lowercase(), crate::text::printable(&self.name))
    }
}
