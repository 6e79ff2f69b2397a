//! `unclaimed-namespace`: a namespace that the guard's rules trust, and that a tenant could still create.

use std::collections::BTreeMap;

use super::{Code, Context, Finding, Severity, grouped};
use crate::model::Object;
use crate::policy::installed::claimable;
use crate::shell::shell_word;
use crate::text::first_few;

/// Only rules that are in force count: those of twins, and of a config that doctor was given.
pub fn namespaces(context: &Context<'_>) -> Option<Finding> {
    let snapshot = context.snapshot;
    if !snapshot.has_all_namespaces {
        return None;
    }
    let mut trusting = Vec::new();
    for original in snapshot.originals() {
        let Some(twin_state) = snapshot.twin_state(&original.key) else { continue };
        let rules =
            original.entries.iter().map(|e| twin_state.settings.scope.rules_for(&e.client_config));
        trusting.extend(rules.map(|rules| (Some(Object::from(&original.key)), rules)));
    }
    if context.criteria.has_config {
        trusting.push((None, context.rules.clone()));
    }
    let is_open = |name: &&str| {
        !snapshot.namespaces.contains_key(*name) && !snapshot.installed.reserves(name)
    };
    let mut absent = BTreeMap::new();
    let mut configurations = Vec::new();
    for (object, rules) in &trusting {
        for rule in &rules.list {
            for namespace in claimable(rule).filter(is_open) {
                absent.entry(namespace).or_insert(rule.name.as_str());
                configurations.extend(object.clone());
            }
        }
    }
    if absent.is_empty() {
        return None;
    }
    let summary = format!(
        "The guard's rules trust a namespace that does not exist: {}.",
        first_few(absent.keys(), 3)
    );
    let by_rule = grouped(absent.iter().map(|(namespace, rule)| (rule, namespace)));
    let creatable =
        absent.keys().filter(|name| !name.starts_with('-')).map(|name| shell_word(name));
    let create = |name| context.commands.kubectl("", &format!("create namespace {name}"));
    Some(
        Finding::new(Code::UnclaimedNamespace, Severity::Warning, summary)
            .about(configurations)
            .about(absent.keys().map(|name| Object { kind: "Namespace", name: (*name).into() }))
            .evidence(by_rule.into_iter().map(|(rule, names)| format!("the rule {rule}: {}", first_few(names, 8))))
            .consequences(["whoever may create namespaces can claim it, and get past a webhook that is down".into()])
            .cure(
                "Drop the rule, the named preset or the leftover ClusterRoleBinding that makes it trusted. Or create it yourself:",
                creatable.map(create),
            ),
    )
}
