//! The `probe` and `maxWait` keys, which a static route and an item of `cluster.protect` both have.

use serde::Deserialize;

use super::units::{DAY, SECOND, Span};
use super::{Flaw, require};
use crate::model::Probe;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct ProbeSection {
    pub interval: Span,
    pub path: Option<String>,
}

impl Default for ProbeSection {
    fn default() -> Self {
        Self { interval: Span(Probe::default().interval), path: None }
    }
}

impl From<&ProbeSection> for Probe {
    fn from(section: &ProbeSection) -> Self {
        Self { interval: section.interval.0, path: section.path.clone(), checks_auth: false }
    }
}

pub(super) fn check_timing(max_wait: Option<Span>, probe: &ProbeSection) -> Result<(), Flaw> {
    max_wait.iter().try_for_each(|wait| wait.check("maxWait", SECOND / 100, 30 * SECOND))?;
    probe.interval.check("probe.interval", SECOND / 100, DAY)?;
    let path = probe.path.as_deref().unwrap_or("/");
    require(is_path(path), "probe.path", format!("{path:?} is not a path; write it like /healthz"))
}

pub(super) fn is_path(text: &str) -> bool {
    text.starts_with('/') && !text.contains('#') && text.parse::<http::uri::PathAndQuery>().is_ok()
}
