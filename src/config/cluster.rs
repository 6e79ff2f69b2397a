//! The `cluster` section: which of other people's webhooks to protect, and how.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::file::{ProbeSection, check_timing, default_max_wait};
use super::{Flaw, Span};
use crate::route::HttpsUrl;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Cluster {
    /// Replicas of one name share a CA, a canary and their twins.
    #[serde(default = "default_name")]
    pub name: String,
    #[serde(default = "default_namespace")]
    pub namespace: String,
    /// How the apiserver reaches the guard. Not needed where everything is only observed.
    pub advertise: Option<Advertise>,
    #[serde(default)]
    pub protect: Vec<Protect>,
    #[serde(default = "yes")]
    pub own_namespace: bool,
    #[serde(default = "default_ca_validity")]
    pub ca_validity: Span,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Advertise {
    pub url: Option<HttpsUrl>,
    /// In the guard's own namespace.
    pub service: Option<String>,
    /// The Service's port; 443 where left out.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Protect {
    /// Names the mutating and the validating configuration of that name.
    pub name: String,
    #[serde(default)]
    pub mode: Mode,
    #[serde(default = "default_max_wait")]
    pub max_wait: Span,
    /// Whether the webhook's own namespace is critical for it; `cluster.ownNamespace` where left out.
    pub own_namespace: Option<bool>,
    #[serde(default)]
    pub probe: ProbeSection,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Observe,
    #[default]
    Split,
    Inline,
}

impl Cluster {
    pub const DEFAULT_NAME: &str = "webhook-guard";

    pub(super) fn check(&self) -> Result<(), Flaw> {
        let service = self.advertise.as_ref().and_then(|advertise| advertise.service.as_ref());
        for (key, label) in [
            ("name", Some(&self.name)),
            ("namespace", Some(&self.namespace)),
            ("advertise.service", service),
        ] {
            if let Some(label) = label.filter(|label| !is_label(label)) {
                return Err(Flaw::new(
                    format!("cluster.{key}"),
                    format!(
                        "{label:?} is not a Kubernetes name; use up to 63 lower-case letters, digits and `-`"
                    ),
                ));
            }
        }
        let is_clear = match &self.advertise {
            Some(Advertise { url: Some(url), service: None, port: None }) => url.path.is_empty(),
            Some(Advertise { url: None, service: Some(_), port }) => *port != Some(0),
            Some(_) => false,
            None => self.protect.iter().all(|protect| protect.mode == Mode::Observe),
        };
        if !is_clear {
            return Err(Flaw::new(
                "cluster.advertise",
                "say how the apiserver reaches the guard: either {url: \"https://127.0.0.1:10643\"}, with no path, or {service: NAME, port: 443}",
            ));
        }
        let decade = Duration::from_secs(87_600 * 3600);
        self.ca_validity
            .within(Duration::from_secs(30), decade)
            .map_err(|why| Flaw::new("cluster.caValidity", why))?;
        let mut names = HashSet::new();
        for (at, protect) in self.protect.iter().enumerate() {
            let key = |key: &str| format!("cluster.protect[{at}].{key}");
            check_timing(protect.max_wait, &protect.probe)
                .map_err(|flaw| Flaw::new(key(&flaw.key), flaw.why))?;
            if protect.name.is_empty() || !names.insert(&protect.name) {
                return Err(Flaw::new(
                    key("name"),
                    format!(
                        "{:?} is empty or listed twice; name each configuration once",
                        protect.name
                    ),
                ));
            }
        }
        Ok(())
    }
}

fn is_label(name: &str) -> bool {
    let plain = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    plain && (1..=63).contains(&name.len()) && !name.starts_with('-') && !name.ends_with('-')
}

fn default_name() -> String {
    Cluster::DEFAULT_NAME.into()
}

fn default_namespace() -> String {
    "kube-system".into()
}

fn default_ca_validity() -> Span {
    Span::seconds(365 * 86_400)
}

fn yes() -> bool {
    true
}
