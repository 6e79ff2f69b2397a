//! One entry of a configuration, and whether the apiserver would call it for a request.

use serde::Deserialize;
use serde_json::Value;

use super::requests::{Kind, Request};
use crate::admission::Phase;
use crate::config::File;
use crate::doctor::selector::{Labels, Selector};
use crate::doctor::{Criteria, Facts, Object};
use crate::k8s::{Configuration, Entry};
use crate::policy::presets::InstalledCnis;
use crate::policy::{Rules, cel};
use crate::protect::marks::{self, CONDITION, Scope};
use crate::text::excerpt;

pub struct Hook {
    pub object: Object,
    pub phase: Phase,
    pub entry: Entry,
    pub matcher: Matcher,
    pub is_twin: bool,
    /// The requests that our own condition keeps away from it.
    shield: Option<Rules>,
    /// Some namespace that it selects, a tenant's if possible.
    pub some_namespace: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Matcher {
    rules: Vec<OperationRule>,
    namespace_selector: Selector,
    pub object_selector: Selector,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct OperationRule {
    api_groups: Vec<String>,
    api_versions: Vec<String>,
    resources: Vec<String>,
    operations: Vec<String>,
    scope: String,
}

impl Hook {
    /// Of originals and of twins.
    pub fn all(facts: &Facts, criteria: &Criteria) -> Vec<Self> {
        let twins = facts.configurations.values().filter(|c| marks::original_key(c).is_some());
        let configurations = facts.originals().chain(twins.map(|twin| (**twin).clone()));
        // Without a twin there is no record, but the condition may still be the usual one.
        let default = File::default();
        let file = criteria.config.as_ref().unwrap_or(&default);
        let usual =
            [facts.rules(criteria), file.rules(None), file.rules(Some(&InstalledCnis::new()))];
        let usual = usual.map(|rules| Scope { own_namespace: true, rules });
        let hooks = configurations.flat_map(|configuration| {
            let mut scopes = Vec::new();
            if let Some(record) = facts.record(&configuration.key) {
                scopes.extend([record.settings.scope].into_iter().chain(record.retiring));
            }
            scopes.extend(usual.iter().cloned());
            let hook = |entry| Self::new(facts, &configuration, entry, &scopes);
            configuration.entries.iter().map(hook).collect::<Vec<_>>()
        });
        hooks.collect()
    }

    fn new(facts: &Facts, configuration: &Configuration, entry: &Entry, scopes: &[Scope]) -> Self {
        // The apiserver has validated these fields, or else the reader of manifests has.
        let matcher = Matcher::deserialize(Value::Object(entry.rest.clone())).unwrap_or_default();
        let shield = entry.condition(CONDITION).and_then(|live| {
            let mut candidates = scopes.iter().map(|scope| scope.rules_for(&entry.client_config));
            candidates.find(|rules| {
                marks::excluding(&cel::critical(rules))
                    .split_whitespace()
                    .eq(live.split_whitespace())
            })
        });
        let selector = &matcher.namespace_selector;
        let selected = facts.namespaces.iter().filter(|(name, namespace)| match facts.is_live {
            true => selector.matches(&namespace.metadata.labels),
            false => selector.matches(&facts.labels_of(name)),
        });
        let some_namespace = Some("default")
            .filter(|name| selector.matches(&facts.labels_of(name)))
            .or_else(|| {
                selected.map(|(name, _)| name.as_str()).min_by_key(|n| n.starts_with("kube-"))
            })
            .map(str::to_owned);
        Self {
            object: (&configuration.key).into(),
            phase: configuration.key.phase,
            entry: entry.clone(),
            is_twin: marks::is_ours(configuration),
            matcher,
            shield,
            some_namespace,
        }
    }

    pub fn fails_closed(&self) -> bool {
        self.entry.failure_policy.as_deref() != Some("Ignore")
    }

    pub fn has_rules(&self) -> bool {
        !self.matcher.rules.is_empty()
    }

    pub fn is_shielded(&self) -> bool {
        self.shield.is_some()
    }

    /// By everything but the object's labels and [`Self::undecided`].
    pub fn covers(&self, facts: &Facts, request: &Request) -> bool {
        let is_selected =
            |name: &str| self.matcher.namespace_selector.matches(&facts.labels_of(name));
        let envelope = &request.envelope;
        self.matcher.rules.iter().any(|rule| rule.matches(request))
            && match (&request.namespace_object, envelope.namespace.as_str()) {
                _ if request.is_anywhere => self.some_namespace.is_some(),
                (Some(name), _) => is_selected(name),
                // No namespaceSelector can exempt what is cluster-scoped.
                (None, "") => true,
                (None, name) => is_selected(name),
            }
            && self.shield.as_ref().is_none_or(|rules| rules.classify(envelope).is_none())
    }

    pub fn gates(&self, facts: &Facts, request: &Request, labels: &Labels) -> bool {
        self.matcher.object_selector.matches(labels) && self.covers(facts, request)
    }

    /// A line for each condition that may keep requests away. Doctor runs nobody's CEL.
    pub fn undecided(&self) -> Vec<String> {
        let is_known = |name: &str| name == CONDITION && (self.is_shielded() || self.is_twin);
        let unknown = self.entry.match_conditions.iter().filter(|c| !is_known(&c.name));
        let line = |condition: &crate::k8s::Condition| {
            let expression = condition.expression.split_whitespace().collect::<Vec<_>>().join(" ");
            format!(
                "could not decide whether the matchCondition {} of {} exempts them: {}",
                condition.name,
                self.entry.name,
                excerpt(&expression, 160)
            )
        };
        unknown.map(line).collect()
    }

    pub fn shown(&self) -> String {
        format!("{} entry {}", self.phase.as_str(), self.entry.name)
    }
}

impl OperationRule {
    fn matches(&self, request: &Request) -> bool {
        let (group, resource, subresource) = request.parts();
        let has = |list: &[String], word: &str| list.iter().any(|item| item == "*" || item == word);
        // `*` covers no subresource, while `pods/*` covers plain pods too.
        let is_named = |pattern: &String| {
            let (its, its_sub) = pattern.split_once('/').unwrap_or((pattern, ""));
            ["*", resource].contains(&its) && ["*", subresource].contains(&its_sub)
        };
        let is_cluster_scoped = request.envelope.namespace.is_empty();
        has(&self.operations, request.envelope.operation.as_str())
            && self.resources.iter().any(is_named)
            && match request.kind {
                Kind::BuiltIn => has(&self.api_groups, group) && has(&self.api_versions, "v1"),
                Kind::Custom => self.api_groups.iter().any(|its| its == group),
                Kind::Configured => has(&self.api_groups, group),
            }
            && match self.scope.as_str() {
                "Cluster" => is_cluster_scoped,
                "Namespaced" => !is_cluster_scoped || request.kind == Kind::Configured,
                _ => true,
            }
    }
}
