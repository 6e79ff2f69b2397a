//! A route's name, as metrics, logs, overrides and the record spell it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::admission::Phase;

/// One of three forms:
///
/// - `configuration/phase/entry`, for an entry of a webhook configuration;
/// - `name/conversion` or `name/apiservice`, for a server that the guard only probes;
/// - a plain name, for a static route.
///
/// A clone allocates nothing.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RouteName(Arc<str>);

impl RouteName {
    pub fn of_entry(configuration: &str, phase: Phase, entry: &str) -> Self {
        format!("{configuration}/{}/{entry}", phase.as_str()).into()
    }

    pub fn of_conversion(crd: &str) -> Self {
        format!("{crd}/conversion").into()
    }

    pub fn of_api_service(api_service: &str) -> Self {
        format!("{api_service}/apiservice").into()
    }

    /// The webhook configuration's name. For a static route, its whole name.
    pub fn configuration(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// `None` unless the route is for an entry of a webhook configuration.
    pub fn phase(&self) -> Option<Phase> {
        let name = self.0.split('/').nth(1)?;
        Phase::BOTH.into_iter().find(|phase| phase.as_str() == name)
    }

    /// The entry's name. For a static route, its whole name.
    pub fn entry(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn is_static(&self) -> bool {
        !self.0.contains('/')
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for RouteName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for RouteName {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl From<&str> for RouteName {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<String> for RouteName {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for RouteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), f)
    }
}

/// As a quoted string, since error messages use it.
impl fmt::Debug for RouteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_has_its_parts() {
        let entry = RouteName::of_entry("hook", Phase::Mutating, "a.b.c");
        for (name, parts) in [
            (entry, ("hook", Some(Phase::Mutating), "a.b.c")),
            (RouteName::of_conversion("crd"), ("crd", None, "conversion")),
            ("gmsa".into(), ("gmsa", None, "gmsa")),
        ] {
            assert_eq!((name.configuration(), name.phase(), name.entry()), parts);
        }
    }

    #[test]
    fn it_is_stored_and_printed_as_a_string() {
        let name = RouteName::of_entry("hook", Phase::Validating, "e");
        let quoted = r#""hook/validating/e""#;
        assert_eq!(serde_json::to_string(&name).unwrap(), quoted);
        assert_eq!(serde_json::from_str::<RouteName>(quoted).unwrap(), name);
        assert_eq!(format!("{name} {name:?}"), format!("hook/validating/e {quoted}"));
    }
}
