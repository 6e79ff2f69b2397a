//! Everything that the guard stores in a cluster. Later releases must go on reading all of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::twin_entry::Part;
use super::{
    ClientConfig, Configuration, Configurations, Entry, FIELD_MANAGER, Key, MANAGED_BY, ServiceRef,
};
use crate::admission::Phase;
use crate::text::digest;

/// The format of every annotation except those on twins and witnesses, which have their own.
pub const FORMAT: u32 = 1;

pub const TWIN_SUFFIX: &str = "--guard";

/// On a twin: its [state](super::twin_state::TwinState).
pub const TWIN_STATE: &str = "webhook-guard/twin";
/// On a canary.
pub const CANARY: &str = "webhook-guard/canary";
/// On a canary: what replicas [share](super::standby::Shared).
pub const SHARED: &str = "webhook-guard/shared";
/// On a canary: the guard's [coverage](super::coverage::Coverage).
pub const COVERAGE: &str = "webhook-guard/coverage";
/// On a witness configuration.
pub const WITNESS: &str = "webhook-guard/witness";
/// On an original: guards leave it alone.
pub const SKIP: &str = "webhook-guard/skip";
/// `release` sets this beside [`SKIP`]. If only this one is left, a person took the release back.
/// If both are gone, the owner's sync removed them.
pub const RELEASED: &str = "webhook-guard/released";
/// On an original: its [`Inlined`].
pub const INLINED: &str = "webhook-guard/inline";
/// On a workload that `rescue` woke from its back-off.
pub const WOKEN: &str = "webhook-guard/woken";
/// Each of these annotations asks a CA injector to keep a configuration's `caBundle` current.
pub const CA_INJECTION: [&str; 4] = [
    "cert-manager.io/inject-ca-from",
    "cert-manager.io/inject-ca-from-secret",
    "cert-manager.io/inject-apiserver-ca",
    "service.beta.openshift.io/inject-cabundle",
];
/// AKS would otherwise edit a twin's selectors, which the guard would then put back, for ever.
pub const AKS_OPT_OUT: &str = "admissions.enforcer/disabled";
/// A label. Gardener would otherwise shorten a twin's timeouts, with the same result.
pub const GARDENER_OPT_OUT: &str = "remediation.webhook.shoot.gardener.cloud/exclude";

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

/// The canary's annotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Canary {
    pub format: u32,
    pub guard: String,
    pub namespace: String,
    pub address: Address,
    /// Grows whenever the config in force, or what was detected, changes.
    pub stamp: i64,
    /// Set when an older config took over because no replica with the newer one was left. It holds
    /// the stamp that the older config had before that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loaded: Option<i64>,
    /// Set by a replica with another config, to ask whether any replica still runs this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub challenged: bool,
    pub fingerprint: String,
    /// The names that this config lists.
    pub protects: Vec<String>,
    /// Set by `release --all`: running guards stop writing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub released: bool,
}

/// Which of a protected entry's two paths on the guard a call arrives at.
#[derive(Clone, Copy)]
pub enum PathKind {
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

/// The original of each twin, whether or not it exists.
pub fn twinned(cluster: &Configurations) -> impl Iterator<Item = Key> {
    cluster.values().filter_map(|twin| original_key(twin))
}

/// `None` for anything but a twin.
pub fn original_key(twin: &Configuration) -> Option<Key> {
    let name = twin.key.name.strip_suffix(TWIN_SUFFIX)?.to_owned();
    (role(twin) == Some(TWIN_STATE)).then_some(Key { phase: twin.key.phase, name })
}

/// Other people's configurations, as they are stored.
pub fn originals(cluster: &Configurations) -> impl Iterator<Item = &Configuration> {
    cluster.values().map(|live| &**live).filter(|live| !is_ours(live))
}

pub fn is_ours(configuration: &Configuration) -> bool {
    role(configuration).is_some()
}

/// Tells whether this is a twin, a canary or witnesses, by returning the annotation for that role.
/// If someone has removed the annotation, the name and the entries decide.
pub fn role(configuration: &Configuration) -> Option<&'static str> {
    let Configuration { key: Key { name, .. }, annotations, labels, entries, .. } = configuration;
    let is_our_entry =
        |Entry { name, .. }: &Entry| name.ends_with(".webhook-guard") || Part::of(name).is_some();
    let looks_ours = || {
        labels.get(MANAGED_BY).is_some_and(|manager| manager == FIELD_MANAGER)
            || entries.is_empty() && name.starts_with("0--") && name.ends_with("-witness")
            || !entries.is_empty() && entries.iter().all(is_our_entry)
    };
    let by_name = || match name.strip_prefix("0--") {
        _ if name.ends_with(TWIN_SUFFIX) => Some(TWIN_STATE),
        Some(rest) if rest.ends_with("-canary") => Some(CANARY),
        Some(rest) if rest.ends_with("-witness") => Some(WITNESS),
        _ => None,
    };
    let annotated = [TWIN_STATE, CANARY, WITNESS]
        .into_iter()
        .find(|annotation| annotations.contains_key(*annotation));
    annotated.or_else(|| {
        let role = by_name()?;
        looks_ours().then_some(role)
    })
}

/// Reads an annotation that carries a format version.
pub fn read<T: serde::de::DeserializeOwned>(
    configuration: &Configuration,
    annotation: &str,
) -> Result<T, Unreadable> {
    parse_versioned(text(configuration, annotation)?, FORMAT)
}

pub fn text<'a>(configuration: &'a Configuration, annotation: &str) -> Result<&'a str, Unreadable> {
    match configuration.annotations.get(annotation) {
        Some(text) => Ok(text),
        None if role(configuration) == Some(annotation) => Err(Unreadable::Damaged),
        None => Err(Unreadable::Foreign),
    }
}

/// Parses JSON whose `format` is at most `newest`.
pub fn parse_versioned<T: serde::de::DeserializeOwned>(
    text: &str,
    newest: u32,
) -> Result<T, Unreadable> {
    match format(text) {
        Some(format) if format > newest => Err(Unreadable::Newer),
        _ => serde_json::from_str(text).map_err(|_| Unreadable::Damaged),
    }
}

/// The `format` that this JSON declares.
pub fn format(text: &str) -> Option<u32> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    serde_json::from_str(text).ok().map(|Versioned { format }| format)
}

pub fn write(configuration: &mut Configuration, annotation: &str, value: &impl Serialize) {
    let text = serde_json::to_string(value).unwrap_or_default();
    configuration.annotations.insert(annotation.to_owned(), text);
}

/// A Service's path allows only DNS labels, so the entry's name is hashed.
pub fn path(kind: PathKind, token: &str, entry: &str) -> String {
    let name = match kind {
        PathKind::Twin => "twin",
        PathKind::Inline => "inline",
    };
    format!("/{name}/{}/{}", kind.token(token), digest(entry, 12))
}

/// Replicas that share the seed know a twin's paths before it exists.
pub fn token(seed: &str, original: &Key) -> String {
    digest(&format!("{seed} {original}"), 32)
}

impl Canary {
    /// `0-` sorts before any other start of a name, so no dead webhook is called ahead of it.
    pub fn key(guard: &str) -> Key {
        Key { phase: Phase::Mutating, name: format!("0--{guard}-canary") }
    }

    pub fn path(guard: &str) -> String {
        format!("/canary/{guard}")
    }

    pub fn all(cluster: &Configurations) -> impl Iterator<Item = (Self, &Configuration)> {
        cluster.values().filter_map(|live| Some((read(live, CANARY).ok()?, &**live)))
    }
}

impl PathKind {
    pub fn token(self, twin_token: &str) -> String {
        match self {
            Self::Twin => twin_token.to_owned(),
            // The apiserver shows this one to any tenant whose call fails, so it is a one-way hash.
            Self::Inline => digest(twin_token, 32),
        }
    }
}

impl Address {
    pub fn client_config(&self, path: &str, ca_bundle: Option<&str>) -> ClientConfig {
        let (url, service) = match self.clone() {
            Self::Url(base) => (Some(format!("{base}{path}")), None),
            Self::Service { namespace, name, port } => {
                let path = Some(path.into());
                (
                    None,
                    Some(ServiceRef { namespace, name, path, port, unknown: Default::default() }),
                )
            }
        };
        ClientConfig { url, service, ca_bundle: ca_bundle.map(str::to_owned), ..Default::default() }
    }

    /// For a twin that no guard serves: a port that refuses at once, so that `Ignore` applies.
    pub fn nowhere() -> Self {
        Self::Url("https://127.0.0.1:1".into())
    }
}
