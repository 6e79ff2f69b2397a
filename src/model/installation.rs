//! The part of a condition that asks the apiserver whether the guard is still installed.
//!
//! It tests a made-up right, which only the guard's ClusterRole grants. Deleting that role or its
//! binding then gives every request back to the webhook, with no hook and no running guard.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::conditions::guard_conditions;
use super::{Configuration, Entry};
use crate::policy::cel::quote;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Installation {
    /// The namespace of the guard's service account.
    pub namespace: String,
    pub account: String,
    /// The `cluster.name`.
    pub guard: String,
}

/// A made-up API group and resource. The right that is tested is `get` on the guard's name in them.
pub const GROUP: &str = "webhook-guard";
pub const RESOURCE: &str = "installations";

const CALL: &str = "authorizer.serviceAccount(";
const ACCOUNT_PREFIX: &str = "system:serviceaccount:";

impl Installation {
    /// `None` unless the user is a service account.
    pub fn of_user(user: &str, guard: &str) -> Option<Self> {
        let (namespace, account) = user.strip_prefix(ACCOUNT_PREFIX)?.split_once(':')?;
        Self::new([namespace, account, guard])
    }

    /// The one that a condition asks about.
    pub fn named_in(condition: &str) -> Option<Self> {
        let literals = condition.rsplit_once(CALL)?.1.split('"').skip(1).step_by(2);
        let [namespace, account, _, _, guard] = literals.take(5).collect_array()?;
        Self::new([namespace, account, guard]).filter(|named| condition.contains(&named.cel()))
    }

    pub fn all_in(entry: &Entry) -> impl Iterator<Item = Self> {
        guard_conditions(entry).filter_map(Self::named_in)
    }

    /// Whether the condition of that name, on any entry, asks about the guard with this `cluster.name`.
    pub fn is_asked_about(live: &Configuration, condition: &str, guard: &str) -> bool {
        let conditions = live.entries.iter().filter_map(|entry| entry.condition(condition));
        conditions.filter_map(Self::named_in).any(|named| named.guard == guard)
    }

    pub fn user(&self) -> String {
        format!("{ACCOUNT_PREFIX}{}:{}", self.namespace, self.account)
    }

    /// Accepts only plain Kubernetes names, because the CEL check fails on any other.
    fn new(names: [&str; 3]) -> Option<Self> {
        let is_plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-.".contains(&b);
        let are_names = names.iter().all(|name| !name.is_empty() && name.bytes().all(is_plain));
        let [namespace, account, guard] = names.map(str::to_owned);
        are_names.then_some(Self { namespace, account, guard })
    }

    fn cel(&self) -> String {
        let [namespace, account, guard] =
            [&self.namespace, &self.account, &self.guard].map(|name| quote(name));
        format!(
            r#"{CALL}{namespace}, {account}).group("{GROUP}").resource("{RESOURCE}").name({guard}).check("get").allowed()"#
        )
    }
}

/// The check comes last, so that only critical requests pay for it.
pub fn while_installed(critical: String, installation: Option<&Installation>) -> String {
    match installation {
        Some(installation) => format!("({critical}) &&\n{}", installation.cel()),
        None => critical,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_names_its_installation_and_a_look_alike_names_none() {
        let installation = Installation::of_user("system:serviceaccount:ns:sa", "g");
        let condition = while_installed("true".into(), installation.as_ref());
        assert!(installation.is_some() && Installation::named_in(&condition) == installation);
        for other in [condition.replace("\"get\"", "\"list\""), "true".into(), CALL.into()] {
            assert_eq!(Installation::named_in(&other), None, "{other}");
        }
        for user in ["ann", "system:serviceaccount:ns", "system:serviceaccount:ns:a\"b"] {
            assert_eq!(Installation::of_user(user, "g"), None, "{user}");
        }
    }
}
