//! The names and prefixes that rules match against.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// An exact name, or a prefix when it ends in `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct Pattern(String);

/// Never empty: an empty list could be read as "nothing" or as "anything".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "Vec<Pattern>")]
pub struct Patterns(
    // Shared, because every configuration and route holds copies of the same few rules.
    Arc<[Pattern]>,
);

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn prefix(&self) -> Option<&str> {
        self.0.strip_suffix('*')
    }

    /// Not even `*` matches what is absent, such as the namespace of a node.
    pub fn matches(&self, value: &str) -> bool {
        match self.prefix() {
            Some(prefix) => !value.is_empty() && value.starts_with(prefix),
            None => self.0 == value,
        }
    }
}

impl Patterns {
    pub fn iter(&self) -> std::slice::Iter<'_, Pattern> {
        self.0.iter()
    }

    pub fn matches(&self, value: &str) -> bool {
        self.iter().any(|pattern| pattern.matches(value))
    }

    /// Whether some value matches both.
    pub fn overlap(&self, other: &Self) -> bool {
        self.iter()
            .cartesian_product(other.iter())
            .any(|(one, other)| one.matches(&other.0) || other.matches(&one.0))
    }

    /// Whether `value` is spelled out, not merely covered by a prefix.
    pub fn names(&self, value: &str) -> bool {
        self.iter().any(|pattern| pattern.0 == value)
    }

    pub fn keep(&self, keep: impl Fn(&Pattern) -> bool) -> Option<Self> {
        Self::try_from(self.iter().filter(|pattern| keep(pattern)).cloned().collect::<Vec<_>>())
            .ok()
    }

    pub(super) fn into_upper_case(self) -> Self {
        Self(self.iter().map(|pattern| Pattern(pattern.0.to_ascii_uppercase())).collect())
    }

    pub(super) fn add(&mut self, more: &Self) {
        let new = more.iter().unique().filter(|pattern| !self.0.contains(pattern));
        self.0 = self.iter().chain(new).cloned().collect();
    }

    /// Drops any name that would be read as a prefix. Returns `None` if none is left.
    pub fn exactly<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let patterns = names.into_iter().flat_map(|name| Pattern::try_from(name.to_owned()));
        Self::try_from(Vec::from_iter(patterns.filter(|pattern| pattern.prefix().is_none()))).ok()
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.is_empty() {
            return Err("an empty name matches nothing; remove it".into());
        }
        if text.strip_suffix('*').unwrap_or(&text).contains('*') {
            return Err(format!(
                "{text:?} has a `*` before its end; only a trailing `*` is allowed"
            ));
        }
        Ok(Self(text))
    }
}

impl TryFrom<Vec<Pattern>> for Patterns {
    type Error = &'static str;

    fn try_from(patterns: Vec<Pattern>) -> Result<Self, Self::Error> {
        if patterns.is_empty() {
            Err("the list is empty; add a name, or remove the key to match anything")
        } else {
            Ok(Self(patterns.into()))
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_shown_as_it_was_written() {
        assert_eq!(Pattern::try_from("team-*".to_owned()).unwrap().to_string(), "team-*");
    }
}
