//! The config file's keys, their defaults, and the checks that need no other file.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use rustls::pki_types::ServerName;
use serde::Deserialize;
use serde_json::Value;

use super::probe::{ProbeSection, check_timing, is_path};
use super::units::{Address, DAY, SECOND, Size, Span};
use super::{Cluster, Flaw, Kind, require};
use crate::model::annotations::Canary;
use crate::model::coverage::Coverage;
use crate::model::{HttpsUrl, SideEffects};
use crate::policy::presets::Critical;
use crate::policy::{Override, Policy};
use crate::text;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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
    /// Set if this was made from the chart's values. It holds their inline certificates, by the
    /// path that stands for each.
    #[serde(skip)]
    pub(super) from_values: Option<BTreeMap<PathBuf, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RouteSection {
    pub name: String,
    #[serde(default)]
    pub prefix: String,
    pub max_wait: Option<Span>,
    #[serde(default)]
    pub side_effects: SideEffects,
    pub backend: BackendSection,
    #[serde(default)]
    pub probe: ProbeSection,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BackendSection {
    pub url: HttpsUrl,
    pub ca: PathBuf,
    pub server_name: Option<String>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Limits {
    /// For a review, and for a webhook's answer.
    pub max_body: Size,
    /// For each route and lane.
    pub max_in_flight: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct DenialLoops {
    pub threshold: usize,
    pub window: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Rechecks {
    pub enabled: bool,
    pub max_bytes: Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Doctor {
    /// From the end of one run to the start of the next.
    pub interval: Span,
    /// For a connection, and again for its handshake.
    pub timeout: Span,
    pub expiry_window: Span,
}

impl File {
    pub fn policy(&self) -> Policy {
        let own = self.cluster.as_ref().filter(|cluster| cluster.own_namespace);
        Policy {
            critical: self.critical.clone(),
            guard_namespace: own.map(|cluster| cluster.namespace.clone()),
        }
    }

    /// It covers nothing where there is no `cluster`.
    pub fn coverage(&self) -> Coverage {
        self.cluster.clone().unwrap_or_default().coverage(self.policy())
    }

    /// Takes the guard's namespace from the installed guard, since chart values do not name it.
    pub fn placed_like(&self, canary: Option<&Canary>) -> Self {
        let mut file = self.clone();
        if let (Some(cluster), Some(canary), Some(_)) =
            (&mut file.cluster, canary, &self.from_values)
        {
            cluster.namespace = canary.namespace.clone();
            cluster.advertise = None;
        }
        file
    }

    /// Checks what `serve` needs, except for the files that it reads.
    pub(super) fn check_for_serving(&self) -> Result<(), Flaw> {
        let why = "there is nothing to guard; add a route, or a `cluster` section";
        require(!self.routes.is_empty() || self.cluster.is_some(), "routes", why)?;
        let tls = &self.tls;
        check_pair("tls", ["cert", "key"], [&tls.cert, &tls.key])?;
        let backends =
            self.routes.iter().map(|route| [&route.backend.client_cert, &route.backend.client_key]);
        let backends =
            backends.enumerate().map(|(at, pair)| (format!("routes[{at}].backend"), pair));
        let protected = self.cluster.iter().flat_map(|cluster| &cluster.protect).enumerate();
        let protected = protected.map(|(at, protect)| {
            (format!("cluster.protect[{at}]"), [&protect.client_cert, &protect.client_key])
        });
        for (section, pair) in backends.chain(protected) {
            check_pair(&section, ["clientCert", "clientKey"], pair)?;
        }
        let is_advertised = self.cluster.iter().any(|cluster| cluster.advertise.is_some());
        if tls.cert.is_some() {
            let why = "twins must be told whom to trust; name the CA of tls.cert, or leave out `tls` so that the guard keeps its own";
            return require(tls.ca_bundle.is_some() || !is_advertised, "tls.caBundle", why);
        }
        let why = "the guard needs a certificate; set tls.cert and tls.key";
        require(self.cluster.is_some(), "tls", why)?;
        let why = "routes need a certificate; set tls.cert and tls.key, or cluster.advertise";
        require(self.routes.is_empty() || is_advertised, "tls", why)
    }

    /// YAML or JSON, as any editor saves it. To Helm, `yes` and `off` are booleans.
    pub(super) fn parse(bytes: &[u8], kind: Kind) -> Result<Value, Flaw> {
        let text = text::decode_strictly(bytes).map_err(|why| Flaw::new("", why))?;
        let options =
            serde_saphyr::options! { strict_booleans: kind == Kind::Config, with_snippet: false };
        let parsed = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        // JSON may be indented with tabs, which YAML forbids. It is still parsed as YAML, to catch
        // repeated keys.
        let text = if parsed { text.replace('\t', " ").into() } else { text };
        match serde_saphyr::from_str_with_options(&text, options) {
            Ok(Value::Null) => {
                Err(Flaw::new("", "the file is empty; give it `routes` or `cluster`"))
            }
            Ok(value) => Ok(value),
            Err(error) => {
                let why = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                Err(Flaw::new("", format!("this is not valid YAML: {why}")))
            }
        }
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self, Flaw> {
        let why = "this is not a config; it should be a map with keys such as `tls` and `routes`";
        let sections = value.as_object_mut().ok_or_else(|| Flaw::new("", why))?;
        sections.retain(|_, section| !section.is_null());
        // Serde would read a list as the section's fields in order, and so `[]` as "on".
        require(!value["cluster"].is_array(), "cluster", "this should be a map, not a list")?;
        let file: Self = serde_path_to_error::deserialize(value)
            .map_err(|error| Flaw::new(error.path().to_string(), error.inner()))?;
        file.check()?;
        Ok(file)
    }

    fn check(&self) -> Result<(), Flaw> {
        let mut names = HashSet::new();
        let mut prefixes = HashSet::new();
        for (at, route) in self.routes.iter().enumerate() {
            let under = |flaw: Flaw| flaw.under(&format!("routes[{at}]"));
            route.check().map_err(under)?;
            let why = format!("{:?} is used twice; give each route its own name", route.name);
            require(names.insert(route.name.as_str()), "name", why).map_err(under)?;
            let why = "another route has this prefix; give each its own";
            let is_new = prefixes.insert(route.prefix.trim_end_matches('/'));
            require(is_new, "prefix", why).map_err(under)?;
        }
        for (at, Override { routes, .. }) in self.overrides.iter().enumerate() {
            for route in routes {
                let configuration = route.configuration();
                let is_listed =
                    self.cluster.iter().any(|cluster| cluster.listed(configuration).is_some());
                let why = format!("there is no route {route:?}; `webhook-guard status` lists them");
                let key = format!("overrides[{at}].routes");
                require(names.contains(route.as_str()) || is_listed, key, why)?;
            }
        }
        let Self { tls, limits, denial_loops: loops, .. } = self;
        let why = "names mean nothing without a CA; set tls.clientCa too";
        require(tls.client_names.is_empty() || tls.client_ca.is_some(), "tls.clientNames", why)?;
        let why = "choose from 1 to 100000";
        require((1..=100_000).contains(&limits.max_in_flight), "limits.maxInFlight", why)?;
        let why = "choose from 2 to 100";
        require((2..=100).contains(&loops.threshold), "denialLoops.threshold", why)?;
        loops.window.check("denialLoops.window", SECOND, DAY)?;
        self.drain_delay.check("drainDelay", Duration::ZERO, 300 * SECOND)?;
        if let Some(doctor) = self.doctor {
            doctor.interval.check("doctor.interval", SECOND / 10, DAY)?;
            doctor.timeout.check("doctor.timeout", SECOND / 10, 60 * SECOND)?;
            doctor.expiry_window.check("doctor.expiryWindow", SECOND / 10, 365 * DAY)?;
        }
        self.cluster.iter().try_for_each(Cluster::check).map_err(|flaw| flaw.under("cluster"))
    }
}

impl RouteSection {
    fn check(&self) -> Result<(), Flaw> {
        let Self { name, prefix, .. } = self;
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let why = format!("{name:?} is not a name; use up to 63 letters, digits, `-`, `_` and `.`");
        require(is_plain && (1..=63).contains(&name.len()), "name", why)?;
        let why = format!("{prefix:?} is not a path; write it like /gmsa");
        require(prefix.is_empty() || is_path(prefix) && !prefix.contains('?'), "prefix", why)?;
        if let Some(host) = self.backend.server_name.as_deref() {
            let why = format!(
                "{host:?} is not a host name; write it like webhook.system.svc, without a port"
            );
            require(ServerName::try_from(host).is_ok(), "backend.serverName", why)?;
        }
        check_timing(self.max_wait, &self.probe)
    }
}

fn check_pair(
    section: &str,
    [cert, key]: [&str; 2],
    paths: [&Option<PathBuf>; 2],
) -> Result<(), Flaw> {
    match paths {
        [Some(_), None] => {
            Err(Flaw::new(key, "a certificate needs its key; set this too").under(section))
        }
        [None, Some(_)] => {
            Err(Flaw::new(cert, "a key needs its certificate; set this too").under(section))
        }
        _ => Ok(()),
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
            from_values: None,
        }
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
        let expiry_window = Span(crate::trust::EXPIRY_WINDOW);
        Self { interval: Span::seconds(600), timeout: Span::seconds(4), expiry_window }
    }
}

impl Default for Rechecks {
    fn default() -> Self {
        Self { enabled: true, max_bytes: Size(16 << 20) }
    }
}
