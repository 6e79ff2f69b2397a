//! What a person asks `rescue` to let through, beyond the critical requests.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde_json::json;

use super::builtin::{self, GENERAL};
use super::rule::EPHEMERAL_CONTAINERS;
use super::{Installed, Pattern, Patterns, Rule};
use crate::admission::Operation;
use crate::shell::shell_word;
use crate::text::{nearest, printable};

#[derive(Clone, Debug, PartialEq)]
pub enum Allowance {
    Preset(String),
    /// Its name is the text that it was read from.
    Rule(Box<Rule>),
    Everyone,
}

const KEYS: [&str; 5] = ["user", "group", "resource", "operation", "namespace"];
const EVERYONE: &str = "everyone";

impl Allowance {
    pub fn rules(&self, installed: &Installed) -> Vec<Rule> {
        let rules = match self {
            Self::Preset(name) => match GENERAL.iter().find(|preset| preset.name == *name) {
                Some(general) => installed.narrowed(general).collect(),
                None => {
                    let named = builtin::all().filter(|preset| preset.name == *name);
                    named.flat_map(builtin::Preset::named_rules).collect()
                }
            },
            Self::Rule(rule) => vec![(**rule).clone()],
            Self::Everyone => everyone(),
        };
        rules.into_iter().map(for_people_too).collect()
    }
}

/// Whether these came from [`Allowance::Everyone`], which no `except` limits.
pub fn is_everyone(rules: &[Rule]) -> bool {
    rules.iter().any(|rule| rule.name == EVERYONE)
}

/// Lists the most dangerous kinds of request too, because a rule covers those only if it names
/// them.
fn everyone() -> Vec<Rule> {
    let rule = |resources: &[&str]| Rule {
        name: EVERYONE.into(),
        resources: Patterns::exactly(resources.iter().copied()),
        operations: Patterns::exactly(Operation::ALL.map(Operation::as_str)),
        ..Rule::default()
    };
    vec![rule(&[]), rule(&[EPHEMERAL_CONTAINERS, "namespaces"])]
}

/// Under `people: false`, a rule that names nobody would hold for machines alone.
fn for_people_too(rule: Rule) -> Rule {
    if rule.names_someone() {
        return rule;
    }
    let anyone = Vec::from_iter(Pattern::try_from("*".to_owned()));
    Rule { users: anyone.try_into().ok(), ..rule }
}

impl FromStr for Allowance {
    type Err = String;

    /// A preset's name, or a list such as `user=ann,resource=pods`. A key may be repeated.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if !text.contains('=') {
            let presets = Vec::from_iter(builtin::all().map(|preset| preset.name.as_str()));
            return one_of("preset", text, &presets).map(|name| Self::Preset(name.into())).map_err(
                |why| format!("{why}. A rule looks like user=ann,resource=pods,namespace=shop"),
            );
        }
        let mut lists = BTreeMap::<String, Vec<String>>::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let Some((key, value)) = pair.split_once('=') else {
                return Err(format!(
                    "\"{}\" has no key; repeat the key for each value, as in operation=CREATE,operation=UPDATE",
                    printable(pair)
                ));
            };
            let key = one_of("key", key.trim(), &KEYS)?;
            let mut value = value.trim().to_owned();
            if key == "operation" && value != "*" {
                let known = Operation::ALL.map(Operation::as_str);
                value = one_of("operation", &value.to_uppercase(), &known)?.into();
            }
            lists.entry(format!("{key}s")).or_default().push(value);
        }
        let rule: Rule = serde_json::from_value(json!(lists)).map_err(|error| error.to_string())?;
        Ok(Self::Rule(Box::new(Rule { name: text.into(), ..rule })))
    }
}

fn one_of<'a>(what: &str, given: &str, known: &[&'a str]) -> Result<&'a str, String> {
    if let Some(found) = known.iter().find(|name| **name == given) {
        return Ok(found);
    }
    let hint = match nearest(given, known.iter().copied()).first() {
        Some(near) if !given.is_empty() => format!("did you mean {near}?"),
        _ => format!("choose from {}", known.iter().join(", ")),
    };
    Err(format!("there is no {what} \"{}\"; {hint}", printable(given)))
}

/// Quotes a rule as one shell word. An `=` needs no quoting, because shells give it no meaning in
/// an argument.
pub fn as_argument(rule: &str) -> String {
    rule.split('=').map(shell_word).join("=")
}

/// As it is given on the command line.
impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preset(name) => write!(f, "--allow {name}"),
            Self::Rule(rule) => write!(f, "--allow {}", as_argument(&rule.name)),
            Self::Everyone => f.write_str("--everyone"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Envelope;
    use crate::policy::Rules;

    fn allows(allowance: &Allowance, user: &str, (operation, resource): (Operation, &str)) -> bool {
        let machines = Patterns::exactly(["system:apiserver"]);
        let rules =
            Rules { list: allowance.rules(&Installed::default()), machines, ..Rules::default() };
        let namespace = if resource == "namespaces" { "" } else { "shop" };
        rules.classify(&Envelope::sample(user, operation, resource, namespace)).is_some()
    }

    #[test]
    fn everyone_covers_every_kind_of_request() {
        let resources = ["pods", "pods/exec", EPHEMERAL_CONTAINERS, "namespaces", "a.b.c/status"];
        for request in Operation::ALL.into_iter().cartesian_product(resources) {
            assert!(allows(&Allowance::Everyone, "ann", request), "{request:?}");
        }
    }

    #[test]
    fn a_rule_covers_what_it_names_and_nothing_else() {
        let rule = " resource=pods, operation=create,operation=Delete,".parse().unwrap();
        assert!(allows(&rule, "ann", (Operation::Create, "pods")));
        assert!(allows(&rule, "ann", (Operation::Delete, "pods")));
        assert!(!allows(&rule, "ann", (Operation::Update, "pods")));
        assert!(!allows(&rule, "ann", (Operation::Create, "secrets")));
    }

    #[test]
    fn drain_trusts_no_account_that_a_tenant_could_make() {
        let drain = "drain".parse().unwrap();
        let eviction = (Operation::Create, "pods/eviction");
        assert!(allows(&drain, "system:serviceaccount:kube-system:karpenter", eviction));
        assert!(!allows(&drain, "system:serviceaccount:karpenter:karpenter", eviction));
        assert!(!allows(&drain, "ann", eviction));
    }

    #[test]
    fn a_mistake_is_refused_with_the_nearest_match() {
        for (text, says) in [
            ("drian", "no preset \"drian\"; did you mean drain?"),
            ("", "choose from core, drain"),
            ("usr=ann", "no key \"usr\"; did you mean user?"),
            ("namespaces=shop", "did you mean namespace?"),
            ("operation=creat", "did you mean CREATE?"),
            ("operation=get", "choose from CREATE"),
            ("operation=CREATE,UPDATE", "repeat the key"),
            ("user=", "an empty name"),
            ("resource=Pods", "lower-case"),
        ] {
            let error = text.parse::<Allowance>().unwrap_err();
            assert!(error.contains(says), "{text}: {error}");
        }
    }
}
