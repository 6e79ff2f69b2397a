//! Overrides, the only way past a denial. Each is narrow, explicit, and expires.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Pattern, Patterns, Rule, Rules};
use crate::admission::{Denial, Envelope};
use crate::route_name::RouteName;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Override {
    #[serde(deserialize_with = "not_blank")]
    pub name: String,
    #[serde(rename = "match")]
    pub rule: Rule,
    /// Looked for in the message and in the reason, since some webhooks leave the message empty.
    #[serde(deserialize_with = "not_blank")]
    pub denial: String,
    #[serde(deserialize_with = "instant")]
    #[cfg_attr(test, schemars(with = "String"))]
    pub expires: Timestamp,
    /// If this is left out, the override applies to every route.
    #[serde(default, deserialize_with = "not_empty", skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub routes: Vec<RouteName>,
}

impl Override {
    pub fn is_expired(&self, now: Timestamp) -> bool {
        now >= self.expires
    }

    /// False where no request can match both this and one of `rules`.
    pub fn overlaps(&self, rules: &Rules) -> bool {
        let meet = |one: &Option<Patterns>, other: &Option<Patterns>| {
            one.as_ref().zip(other.as_ref()).is_none_or(|(one, other)| one.overlap(other))
        };
        // Groups can rule out a match only for service accounts, since only their groups are known.
        let is_account = |user: &Pattern| user.as_str().starts_with("system:serviceaccount:");
        let are_accounts =
            self.rule.users.as_ref().is_some_and(|users| users.iter().all(is_account));
        let is_theirs = |pattern: &Pattern| {
            pattern.as_str().starts_with("system:serviceaccounts")
                || ["system:serviceaccounts", "system:authenticated"]
                    .iter()
                    .any(|group| pattern.matches(group))
        };
        rules.spelled_out().any(|rule| {
            meet(&rule.namespaces, &self.rule.namespaces)
                && meet(&rule.users, &self.rule.users)
                && meet(&rule.resources, &self.rule.resources)
                && meet(&rule.operations, &self.rule.operations)
                && (!are_accounts
                    || rule.groups.as_ref().is_none_or(|groups| groups.iter().any(is_theirs)))
        })
    }

    pub fn is_for_route(&self, route: &RouteName) -> bool {
        self.routes.is_empty() || self.routes.contains(route)
    }

    pub fn applies(
        &self,
        route: &RouteName,
        request: &Envelope,
        denial: &Denial,
        now: Timestamp,
    ) -> bool {
        !self.is_expired(now)
            && self.is_for_route(route)
            && denial.contains(&self.denial)
            && self.rule.matches(request)
    }
}

fn not_blank<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?.filter(|text| !text.trim().is_empty());
    text.ok_or_else(|| {
        serde::de::Error::custom(
            "this is empty; an override needs a name, and the text of the one denial that it lifts",
        )
    })
}

fn not_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<RouteName>, D::Error> {
    let routes =
        Option::<Vec<RouteName>>::deserialize(deserializer)?.filter(|routes| !routes.is_empty());
    routes.ok_or_else(|| {
        serde::de::Error::custom("the list is empty; name a route, or remove the key to cover all")
    })
}

fn instant<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let text = String::deserialize(deserializer)?;
    // A date with no time means the start of that day, so that the override ends sooner rather than
    // later.
    text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).map_err(|_| {
        serde::de::Error::custom(format!(
            "{text:?} is neither a date nor a time with a zone; write it like 2030-01-31 or 2030-01-31T18:00:00Z"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Operation;

    #[test]
    fn an_override_needs_its_route_rule_text_and_time() {
        let entry: Override = serde_saphyr::from_str(
            "{name: n, match: {users: [op]}, denial: Unauthorized, expires: 2030-01-01, routes: [r]}",
        )
        .unwrap();
        assert_eq!(entry.expires.to_string(), "2030-01-01T00:00:00Z");
        let request = |user| Envelope::sample(user, Operation::Create, "namespaces", "");
        let by_reason = Denial { reason: "Unauthorized".into(), ..Denial::default() };
        let by_message = Denial {
            message: "you are Unauthorized here".into(),
            reason: "Forbidden".into(),
            code: 403,
        };
        let before = entry.expires - jiff::SignedDuration::from_secs(1);

        assert!(entry.applies(&"r".into(), &request("op"), &by_reason, before));
        assert!(entry.applies(&"r".into(), &request("op"), &by_message, before));
        assert!(!entry.applies(&"other".into(), &request("op"), &by_reason, before));
        assert!(!entry.applies(&"r".into(), &request("eve"), &by_reason, before));
        assert!(!entry.applies(&"r".into(), &request("op"), &Denial::default(), before));
        assert!(!entry.applies(&"r".into(), &request("op"), &by_reason, entry.expires));
    }
}
