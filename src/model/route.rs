//! What a route is, whether a file or a cluster described it. No I/O.

use std::sync::Arc;
use std::time::Duration;

use super::Target;
use crate::admission::Phase;
use crate::policy::Rules;
use crate::policy::waits::Waits;
use crate::route_name::RouteName;
use crate::trust::{Bundle, Identity, Problem};

/// One webhook, and the paths on the guard's port that lead to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub name: RouteName,
    /// Empty where the webhook is only observed.
    pub mounts: Vec<Mount>,
    pub webhook: Webhook,
    pub phase: Option<Phase>,
    pub waits: Waits,
    pub side_effects: SideEffects,
    pub probe: Probe,
}

/// A path prefix on the guard's port, and what is critical behind it.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// Without a trailing slash, so the root is empty.
    pub prefix: String,
    pub rules: Arc<Rules>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Webhook {
    pub target: Target,
    /// For the Host header.
    pub authority: String,
    pub path: String,
    pub server_name: String,
    pub bundle: Result<Bundle, Problem>,
    pub identity: Option<Identity>,
    pub offer_http2: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub interval: Duration,
    pub path: Option<String>,
    /// Also finds out, at an unused path, whether the webhook wants credentials that the guard lacks.
    pub checks_auth: bool,
}

/// A URL as a `clientConfig` allows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct HttpsUrl {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    pub authority: String,
    /// Without a trailing slash.
    pub path: String,
}

/// As an entry declares them. Only one from before Kubernetes 1.22 can have the last two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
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

impl Default for Probe {
    fn default() -> Self {
        Self { interval: Duration::from_secs(2), path: None, checks_auth: false }
    }
}

impl HttpsUrl {
    pub fn is_loopback(&self) -> bool {
        is_loopback(&self.host)
    }
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

impl TryFrom<String> for HttpsUrl {
    type Error = String;

    /// The error does not quote the URL, which might hold a password.
    fn try_from(text: String) -> Result<Self, String> {
        let wrong = |why: &str| format!("{why}; write it like https://127.0.0.1:8443/validate");
        let url = url::Url::parse(&text)
            .map_err(|error| wrong(&format!("this is not a URL ({error})")))?;
        let (Some(host), "https") = (url.host_str(), url.scheme()) else {
            return Err(wrong("a webhook's URL must start with https://"));
        };
        if url.query().is_some()
            || url.fragment().is_some()
            || !url.username().is_empty()
            || url.password().is_some()
        {
            return Err(wrong("a webhook's URL may have no user, query or fragment"));
        }
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(443),
            authority: url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")),
            path: url.path().trim_end_matches('/').to_owned(),
        })
    }
}
