//! The `cluster` section: which of other people's webhooks to protect, and how.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::probe::{ProbeSection, check_timing};
use super::{Flaw, Span, require};
use crate::model::HttpsUrl;
use crate::model::annotations::Address;
use crate::model::coverage::{Coverage, Discover, Named, best_match};
use crate::model::twin_state::{Lifeline, Mode, Scope, Settings};
use crate::policy::presets::Critical;
use crate::policy::{Policy, waits};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Cluster {
    /// Replicas of one name share a CA, a canary and their twins.
    pub name: String,
    pub namespace: String,
    /// How the apiserver reaches the guard. Not needed where everything is only observed.
    pub advertise: Option<Advertise>,
    pub protect: Vec<Protect>,
    /// Covers every configuration that `protect` does not name.
    pub discover: Option<Discover>,
    /// Whether standby keeps in place what a cold start needs.
    pub lifeline: bool,
    /// How long standby stays engaged after the last fault.
    pub disengage_after: Span,
    /// Whether to wake critical workloads that are backing off, as `rescue` does.
    pub wake_workloads: bool,
    pub own_namespace: bool,
    pub ca_validity: Span,
    pub record: Recording,
}

/// The stored record of outages and bypasses, and the replicas' stored status.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct Recording {
    pub enabled: bool,
    pub retention: Span,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Advertise {
    pub url: Option<HttpsUrl>,
    /// In the guard's own namespace.
    pub service: Option<String>,
    /// The Service's port; 443 where left out.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Protect {
    /// Names the mutating and the validating configuration of that name. A trailing `*` matches a prefix.
    pub name: String,
    #[serde(default)]
    pub mode: Mode,
    pub max_wait: Option<Span>,
    /// Whether the webhook's own namespace is critical for it; `cluster.ownNamespace` where left out.
    pub own_namespace: Option<bool>,
    /// `cluster.lifeline` where left out.
    pub lifeline: Option<bool>,
    /// Replaces the top-level `critical` for this webhook.
    pub critical: Option<Critical>,
    #[serde(default)]
    pub probe: ProbeSection,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
}

impl Cluster {
    /// Finds the item of `protect` with this exact name, or else with the longest matching prefix.
    pub fn listed(&self, name: &str) -> Option<&Protect> {
        best_match(&self.protect, |protect| &protect.name, name)
    }

    /// The mode that discovery gives this configuration, unless `protect` names it.
    pub fn discovers(&self, name: &str) -> Option<Mode> {
        if self.listed(name).is_some() {
            return None;
        }
        self.discover.as_ref()?.mode_for(name)
    }

    pub fn coverage(&self, policy: Policy) -> Coverage {
        let named = |protect: &Protect| Named {
            name: protect.name.clone(),
            mode: protect.mode,
            own_namespace: protect.own_namespace.unwrap_or(self.own_namespace),
            critical: protect.critical.clone(),
            lifeline: protect.lifeline.unwrap_or(self.lifeline),
            other_values: protect.other_values(),
        };
        let named = self.protect.iter().map(named).collect();
        let discover = self.discover.clone();
        Coverage {
            policy,
            own_namespace: self.own_namespace,
            lifeline: self.lifeline,
            named,
            discover,
            ..Coverage::default()
        }
    }

    pub fn address(&self) -> Option<Address> {
        let Advertise { url, service, port } = self.advertise.clone()?;
        let namespace = self.namespace.clone();
        let port = port.unwrap_or(443);
        let by_url = url.map(|url| Address::Url(format!("https://{}", url.authority)));
        by_url.or(service.map(|name| Address::Service { namespace, name, port }))
    }

    /// What the twin of the configuration `name` should hold; the defaults, where it is not listed.
    pub fn settings(&self, name: &str, scope: Scope, lifeline: Lifeline) -> Settings {
        let protect = self.listed(name);
        let max_wait =
            protect.and_then(|protect| protect.max_wait).map_or(waits::MAX_TIMEOUT, |wait| wait.0);
        Settings {
            mode: protect.map(|protect| protect.mode).unwrap_or_default(),
            max_wait_ms: u64::try_from(max_wait.as_millis()).unwrap_or(u64::MAX),
            address: self.address(),
            scope,
            lifeline,
        }
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        check_label("name", &self.name)?;
        check_label("namespace", &self.namespace)?;
        let mut services = self.advertise.iter().flat_map(|advertise| &advertise.service);
        services.try_for_each(|service| check_label("advertise.service", service))?;
        let is_clear = match &self.advertise {
            Some(Advertise { url: Some(url), service: None, port: None }) => url.path.is_empty(),
            Some(Advertise { url: None, service: Some(_), port }) => *port != Some(0),
            Some(_) => false,
            None => {
                let modes = self.protect.iter().map(|protect| protect.mode);
                modes
                    .chain(self.discover.iter().map(|discover| discover.mode))
                    .all(|mode| mode == Mode::Observe)
            }
        };
        let why = "say how the apiserver reaches the guard: either {url: \"https://127.0.0.1:10643\"}, with no path, or {service: NAME, port: 443}";
        require(is_clear, "advertise", why)?;
        let decade = Duration::from_hours(87_600);
        self.ca_validity.check("caValidity", Duration::from_secs(30), decade)?;
        self.disengage_after.check(
            "disengageAfter",
            Duration::from_secs(1),
            Duration::from_hours(24),
        )?;
        self.record.retention.check("record.retention", Duration::from_secs(60), decade)?;
        let is_inline =
            self.discover.as_ref().is_some_and(|discover| discover.mode == Mode::Inline);
        let why = "inline edits each webhook's address; use standby, split or observe, and name any for inline in `protect`";
        require(!is_inline, "discover.mode", why)?;
        let mut names = HashSet::new();
        for (at, Protect { name, max_wait, probe, .. }) in self.protect.iter().enumerate() {
            let why = format!("{name:?} is empty or listed twice; name each configuration once");
            let is_pattern_sound = !name.strip_suffix('*').unwrap_or(name).contains('*');
            let stray =
                format!("{name:?} has a `*` before its end; only a trailing `*` is allowed");
            check_timing(*max_wait, probe)
                .and(require(is_pattern_sound, "name", stray))
                .and(require(!name.is_empty() && names.insert(name), "name", why))
                .map_err(|flaw| flaw.under(&format!("protect[{at}]")))?;
        }
        Ok(())
    }
}

impl Protect {
    fn other_values(&self) -> Map<String, Value> {
        let span = |span: Span| format!("{}ms", span.0.as_millis());
        let mut values = Map::new();
        values.extend(self.max_wait.map(|wait| ("maxWait".into(), span(wait).into())));
        if self.probe != ProbeSection::default() {
            let mut probe = json!({"interval": span(self.probe.interval)});
            self.probe.path.iter().for_each(|path| probe["path"] = json!(path));
            values.insert("probe".into(), probe);
        }
        // The chart mounts each Secret in a folder of its name.
        let secret = self
            .client_cert
            .as_ref()
            .and_then(|path| path.parent()?.strip_prefix(CHART_SECRETS).ok());
        match (secret, &self.client_cert) {
            (Some(name), _) => {
                drop(values.insert("clientSecretName".into(), name.to_string_lossy().into()))
            }
            (None, Some(_)) => {
                let files = [("clientCert", &self.client_cert), ("clientKey", &self.client_key)];
                values.extend(files.map(|(key, path)| {
                    (key.into(), path.as_ref().map(|path| path.to_string_lossy()).into())
                }));
            }
            (None, None) => {}
        }
        values
    }
}

const CHART_SECRETS: &str = "/var/run/webhook-guard/secrets";

fn check_label(key: &str, name: &str) -> Result<(), Flaw> {
    let is_plain = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    let is_label = is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name;
    let why = "is not a Kubernetes name; use up to 63 lower-case letters, digits and `-`";
    require(is_label, key, format!("{name:?} {why}"))
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            name: "webhook-guard".into(),
            namespace: "kube-system".into(),
            advertise: None,
            protect: Vec::new(),
            discover: None,
            lifeline: true,
            disengage_after: Span::seconds(120),
            wake_workloads: false,
            own_namespace: true,
            ca_validity: Span::seconds(365 * 86_400),
            record: Recording::default(),
        }
    }
}

impl Default for Recording {
    fn default() -> Self {
        Self { enabled: true, retention: Span::seconds(30 * 86_400) }
    }
}
