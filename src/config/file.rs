//! The config file's keys, their defaults, and the checks that need no other file.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::units::{Address, Size, Span};
use super::{Cluster, Flaw};
use crate::policy::Override;
use crate::policy::presets::Critical;
use crate::route::{DEFAULT_MAX_WAIT, HttpsUrl, Probe};
use crate::text;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct File {
    pub listen: Address,
    pub admin: Address,
    /// Lets a second guard bind the same ports, for a rolling update on one host.
    pub reuse_port: bool,
    /// How long to go on accepting after SIGTERM, while the Service drops this address.
    pub drain_delay: Span,
    pub tls: TlsSection,
    pub routes: Vec<RouteSection>,
    pub critical: Critical,
    pub overrides: Vec<Override>,
    pub cluster: Option<Cluster>,
    pub limits: Limits,
    pub denial_loops: DenialLoops,
    pub rechecks: Rechecks,
    /// Absent, `serve` runs no checks.
    pub doctor: Option<Doctor>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct TlsSection {
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub ca_bundle: Option<PathBuf>,
    pub names: Vec<String>,
    pub webhook_configs: Vec<String>,
    pub client_ca: Option<PathBuf>,
    pub client_names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RouteSection {
    pub name: String,
    #[serde(default)]
    pub prefix: String,
    #[serde(default = "default_max_wait")]
    pub max_wait: Span,
    pub backend: BackendSection,
    #[serde(default)]
    pub probe: ProbeSection,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackendSection {
    pub url: HttpsUrl,
    pub ca: PathBuf,
    pub server_name: Option<String>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ProbeSection {
    pub interval: Span,
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Limits {
    /// For a review, and for a webhook's answer.
    pub max_body: Size,
    /// For each route and lane.
    pub max_in_flight: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct DenialLoops {
    pub threshold: usize,
    pub window: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Rechecks {
    pub enabled: bool,
    pub max_bytes: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Doctor {
    /// From the end of one run to the start of the next.
    pub interval: Span,
    /// For a connection, and again for its handshake.
    pub timeout: Span,
    pub expiry_window: Span,
}

impl File {
    /// YAML or JSON, as any editor saves it.
    pub(super) fn parse(bytes: &[u8]) -> Result<Value, Flaw> {
        let text = text::decode(bytes)
            .ok_or_else(|| Flaw::new("", "this is not text; save it as UTF-8"))?;
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        let parsed = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        // JSON may be indented with tabs, which YAML forbids; as YAML, repeated keys are caught.
        let text = if parsed { text.replace('\t', " ").into() } else { text };
        match serde_saphyr::from_str_with_options(&text, options) {
            Ok(Value::Null) => {
                Err(Flaw::new("", "the file is empty; give it `routes` or `cluster`"))
            }
            Ok(value) => Ok(value),
            Err(error) => Err(Flaw::new("", format!("this is not valid YAML: {error}"))),
        }
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self, Flaw> {
        let Some(sections) = value.as_object_mut() else {
            return Err(Flaw::new(
                "",
                "this is not a config; it should be a map with keys such as `tls` and `routes`",
            ));
        };
        sections.retain(|_, section| !section.is_null());
        let file: Self = serde_path_to_error::deserialize(value)
            .map_err(|e| Flaw::new(e.path().to_string(), e.inner()))?;
        file.check()?;
        Ok(file)
    }

    fn check(&self) -> Result<(), Flaw> {
        let (mut names, mut prefixes) = (HashSet::new(), HashSet::new());
        for (at, route) in self.routes.iter().enumerate() {
            let key = |key| format!("routes[{at}].{key}");
            route.check().map_err(|flaw| Flaw::new(key(flaw.key), flaw.why))?;
            if !names.insert(&route.name) {
                return Err(Flaw::new(
                    key("name".into()),
                    format!("{:?} is used twice; give each route its own name", route.name),
                ));
            }
            if !prefixes.insert(route.prefix.trim_end_matches('/')) {
                return Err(Flaw::new(
                    key("prefix".into()),
                    "another route has this prefix; give each its own",
                ));
            }
        }
        for (at, lift) in self.overrides.iter().enumerate() {
            let protected = |route: &str| {
                self.cluster
                    .iter()
                    .flat_map(|c| &c.protect)
                    .any(|p| route.split('/').next() == Some(&p.name))
            };
            if let Some(route) =
                lift.routes.iter().find(|route| !names.contains(route) && !protected(route))
            {
                return Err(Flaw::new(
                    format!("overrides[{at}].routes"),
                    format!("there is no route {route:?}; `webhook-guard status` lists them"),
                ));
            }
        }
        if !self.tls.client_names.is_empty() && self.tls.client_ca.is_none() {
            return Err(Flaw::new(
                "tls.clientNames",
                "names mean nothing without a CA; set tls.clientCa too",
            ));
        }
        if !(1..=100_000).contains(&self.limits.max_in_flight) {
            return Err(Flaw::new("limits.maxInFlight", "choose from 1 to 100000"));
        }
        if !(2..=100).contains(&self.denial_loops.threshold) {
            return Err(Flaw::new("denialLoops.threshold", "choose from 2 to 100"));
        }
        let (second, day) = (Duration::from_secs(1), Duration::from_secs(86_400));
        self.denial_loops
            .window
            .within(second, day)
            .map_err(|why| Flaw::new("denialLoops.window", why))?;
        self.drain_delay
            .within(Duration::ZERO, 300 * second)
            .map_err(|why| Flaw::new("drainDelay", why))?;
        if let Some(doctor) = self.doctor {
            for (key, span, most) in [
                ("doctor.interval", doctor.interval, day),
                ("doctor.timeout", doctor.timeout, 60 * second),
                ("doctor.expiryWindow", doctor.expiry_window, 365 * day),
            ] {
                span.within(second / 10, most).map_err(|why| Flaw::new(key, why))?;
            }
        }
        self.cluster.as_ref().map_or(Ok(()), Cluster::check)
    }
}

impl RouteSection {
    fn check(&self) -> Result<(), Flaw> {
        if self.name.is_empty()
            || self.name.len() > 63
            || !self.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        {
            return Err(Flaw::new(
                "name",
                format!(
                    "{:?} is not a name; use up to 63 letters, digits, `-`, `_` and `.`",
                    self.name
                ),
            ));
        }
        if !self.prefix.is_empty() && (!is_path(&self.prefix) || self.prefix.contains('?')) {
            return Err(Flaw::new(
                "prefix",
                format!("{:?} is not a path; write it like /gmsa", self.prefix),
            ));
        }
        if let Some(name) = &self.backend.server_name
            && rustls::pki_types::ServerName::try_from(name.as_str()).is_err()
        {
            return Err(Flaw::new(
                "backend.serverName",
                format!(
                    "{name:?} is not a host name; write it like webhook.system.svc, without a port"
                ),
            ));
        }
        check_timing(self.max_wait, &self.probe)
    }
}

pub(super) fn check_timing(max_wait: Span, probe: &ProbeSection) -> Result<(), Flaw> {
    let least = Duration::from_millis(10);
    max_wait.within(least, Duration::from_secs(30)).map_err(|why| Flaw::new("maxWait", why))?;
    probe
        .interval
        .within(least, Duration::from_secs(86_400))
        .map_err(|why| Flaw::new("probe.interval", why))?;
    match &probe.path {
        Some(path) if !is_path(path) => {
            Err(Flaw::new("probe.path", format!("{path:?} is not a path; write it like /healthz")))
        }
        _ => Ok(()),
    }
}

fn is_path(text: &str) -> bool {
    text.starts_with('/') && !text.contains('#') && text.parse::<http::uri::PathAndQuery>().is_ok()
}

pub(super) fn default_max_wait() -> Span {
    Span(DEFAULT_MAX_WAIT)
}

impl From<&ProbeSection> for Probe {
    fn from(section: &ProbeSection) -> Self {
        Self { interval: section.interval.0, path: section.path.clone() }
    }
}

impl Default for File {
    fn default() -> Self {
        Self {
            listen: Address(([0, 0, 0, 0], 10643).into()),
            admin: Address(([0, 0, 0, 0], 10690).into()),
            reuse_port: false,
            drain_delay: Span::seconds(1),
            tls: TlsSection::default(),
            routes: Vec::new(),
            critical: Critical::default(),
            overrides: Vec::new(),
            cluster: None,
            limits: Limits::default(),
            denial_loops: DenialLoops::default(),
            rechecks: Rechecks::default(),
            doctor: None,
        }
    }
}

impl Default for ProbeSection {
    fn default() -> Self {
        Self { interval: Span(Probe::default().interval), path: None }
    }
}

impl Default for Limits {
    fn default() -> Self {
        // A write of 3 MiB is sent twice, as object and oldObject, and escaping can grow it sixfold.
        Self { max_body: Size(48 << 20), max_in_flight: 512 }
    }
}

impl Default for DenialLoops {
    fn default() -> Self {
        Self { threshold: 10, window: Span::seconds(3600) }
    }
}

impl Default for Doctor {
    fn default() -> Self {
        // cert-manager renews 30 days ahead, and some webhooks renew their own only 15 days ahead.
        let expiry_window = Span::seconds(14 * 86_400);
        Self { interval: Span::seconds(600), timeout: Span::seconds(4), expiry_window }
    }
}

impl Default for Rechecks {
    fn default() -> Self {
        Self { enabled: true, max_bytes: Size(16 << 20) }
    }
}
