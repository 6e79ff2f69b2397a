//! Which configurations a guard covers, in which mode, and by which rules.
//!
//! The guard stores this on its canary. `drill` and `rescue` read it there.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::annotations::{self, COVERAGE, Canary};
use super::twin_state::{Mode, Scope};
use super::{Configuration, Configurations};
use crate::admission::Operation::{Create, Update};
use crate::policy::installed::SYSTEM_NAMESPACES;
use crate::policy::presets::Critical;
use crate::policy::{Installed, Pattern, Policy, Rule, Rules};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Coverage {
    pub format: u32,
    pub policy: Policy,
    /// The `ownNamespace` of configurations that `protect` does not name.
    pub own_namespace: bool,
    #[serde(default)]
    pub lifeline: bool,
    pub named: Vec<Named>,
    pub discover: Option<Discover>,
}

/// An item of `protect`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    pub name: String,
    pub mode: Mode,
    pub own_namespace: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub critical: Option<Critical>,
    #[serde(default)]
    pub lifeline: bool,
    /// Its other keys, as the chart's values spell them, so that a suggested list loses none.
    #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
    pub other_values: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default, expecting = "`{}`, or a map with mode and exclude")]
pub struct Discover {
    /// For those that can deadlock. The rest are observed.
    pub mode: Mode,
    pub exclude: Vec<Pattern>,
}

/// The namespaces of the webhooks that an administrator named, each with that name.
pub struct WebhookNamespaces(BTreeSet<(String, String)>);

/// What a webhook's pods may need written before they serve.
const NEEDED_TO_START: [&str; 13] = [
    "pods",
    "pods/binding",
    "pods/status",
    "serviceaccounts",
    "serviceaccounts/token",
    "configmaps",
    "secrets",
    "services",
    "endpointslices.discovery.k8s.io",
    "leases.coordination.k8s.io",
    "replicasets.apps",
    "deployments.apps",
    "persistentvolumeclaims",
];

impl Coverage {
    /// The coverage of a guard that has stored one, unless `release --all` has stopped that guard.
    pub fn stored(cluster: &Configurations) -> Option<(Self, Canary)> {
        Self::all_stored(cluster).next()
    }

    pub fn all_stored(cluster: &Configurations) -> impl Iterator<Item = (Self, Canary)> {
        let running = Canary::all(cluster).filter(|(canary, _)| !canary.released);
        running.filter_map(|(canary, live)| Some((annotations::read(live, COVERAGE).ok()?, canary)))
    }

    pub fn named(&self, name: &str) -> Option<&Named> {
        best_match(&self.named, |named| &named.name, name)
    }

    /// The mode that the config asks for. Discovery still only observes a webhook that it finds
    /// harmless.
    pub fn mode(&self, name: &str) -> Option<Mode> {
        self.named(name)
            .map(|named| named.mode)
            .or(self.discover.as_ref().and_then(|discover| discover.mode_for(name)))
    }

    /// The top-level `critical`, and each name's own.
    pub fn criticals(&self) -> impl Iterator<Item = &Critical> {
        self.named.iter().flat_map(|named| &named.critical).chain([&self.policy.critical])
    }

    /// What is critical for the configuration `name`, where `peers` are the other webhooks' namespaces that count.
    pub fn scope(&self, name: &str, installed: &Installed, peers: &BTreeSet<String>) -> Scope {
        let mut rules = self.policy_for(name).rules(installed);
        rules.list.extend(Rule::for_namespaces(PEERS, peers.iter().map(String::as_str)));
        // A discovered webhook may live among tenants, so its namespace gets only `Scope::starting`.
        let own_namespace = self.named(name).is_some_and(|named| named.own_namespace);
        Scope { own_namespace, rules, ..Scope::default() }
    }

    pub fn lifeline_rules(&self, name: &str, installed: &Installed) -> Rules {
        self.policy_for(name).lifeline(installed)
    }

    /// The `ownNamespace` setting that applies to this configuration.
    pub fn trusts_namespace_of(&self, name: &str) -> bool {
        self.named(name).map_or(self.own_namespace, |named| named.own_namespace)
    }

    pub fn wants_lifeline(&self, name: &str) -> bool {
        self.named(name).map_or(self.lifeline, |named| named.lifeline)
    }

    pub fn policy_for(&self, name: &str) -> Policy {
        let own = self.named(name).and_then(|named| named.critical.as_ref());
        Policy { critical: own.unwrap_or(&self.policy.critical).clone(), ..self.policy.clone() }
    }

    /// The namespaces of the webhooks in `protect`, and of those for which `is_rescued` is true.
    pub fn webhook_namespaces<'a>(
        &self,
        originals: impl IntoIterator<Item = &'a Configuration>,
        is_rescued: impl Fn(&Configuration) -> bool,
    ) -> WebhookNamespaces {
        let mut webhook_namespaces = BTreeSet::new();
        let mut shared = BTreeSet::new();
        for original in originals {
            let name = &original.key.name;
            let rescued = is_rescued(original).then_some(self.own_namespace);
            let namespaces = original.entries.iter().flat_map(|entry| &entry.client_config.service);
            let namespaces = namespaces.map(|service| service.namespace.clone());
            match self.named(name).map(|named| named.own_namespace).or(rescued) {
                Some(true) => {
                    webhook_namespaces.extend(namespaces.map(|namespace| (namespace, name.clone())))
                }
                // `ownNamespace: false` means that tenants write there, so no other webhook may
                // open it either.
                Some(false) => shared.extend(namespaces),
                None => {}
            }
        }
        webhook_namespaces.retain(|(namespace, _)| {
            !shared.contains(namespace) && !SYSTEM_NAMESPACES.contains(&namespace.as_str())
        });
        WebhookNamespaces(webhook_namespaces)
    }
}

/// The name of the rule for other webhooks' namespaces.
pub const PEERS: &str = "other-webhooks-namespaces";

impl WebhookNamespaces {
    /// The namespaces of the other webhooks that `original` could keep from starting.
    ///
    /// This ignores selectors, because a namespace's labels can change at any time. Listing an
    /// exempt namespace does no harm, since its requests never reach the entry.
    pub fn gated_by(&self, original: &Configuration) -> BTreeSet<String> {
        let others = self.0.iter().filter(|(_, name)| *name != original.key.name);
        let others: BTreeSet<_> = others.map(|(namespace, _)| namespace.clone()).collect();
        let can_hold_up = || {
            original.entries.iter().map(super::Entry::matcher).any(|matcher| {
                let meets = |resource: &&str| {
                    [Create, Update].iter().any(|op| matcher.meets(Some(resource), *op))
                };
                NEEDED_TO_START.iter().any(meets)
            })
        };
        if !others.is_empty() && can_hold_up() { others } else { BTreeSet::new() }
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(namespace, _)| namespace)
    }
}

impl Discover {
    pub fn mode_for(&self, name: &str) -> Option<Mode> {
        (!self.exclude.iter().any(|pattern| pattern.matches(name))).then_some(self.mode)
    }
}

impl Default for Discover {
    fn default() -> Self {
        Self { mode: Mode::Standby, exclude: Vec::new() }
    }
}

impl Default for Coverage {
    fn default() -> Self {
        Self {
            format: annotations::FORMAT,
            policy: Policy::default(),
            own_namespace: true,
            lifeline: true,
            named: Vec::new(),
            discover: None,
        }
    }
}

/// The item with the exact name, or else with the longest prefix.
pub fn best_match<'a, T>(items: &'a [T], name_of: fn(&T) -> &String, name: &str) -> Option<&'a T> {
    let matching = items.iter().filter(|item| names(name_of(item), name));
    matching.max_by_key(|item| (name_of(item) == name, name_of(item).len()))
}

/// Whether an item of `protect` covers this name.
pub fn names(item: &str, name: &str) -> bool {
    item.strip_suffix('*').map_or(item == name, |prefix| name.starts_with(prefix))
}
