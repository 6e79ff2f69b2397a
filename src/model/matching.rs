//! Which requests an entry's rules and selectors match.

use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde_json::{Value, json};

use super::Entry;
use super::selector::Selector;
use crate::admission::Operation;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Matcher {
    pub rules: Vec<OperationRule>,
    pub namespace_selector: Selector,
    pub object_selector: Selector,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OperationRule {
    pub api_groups: Vec<String>,
    api_versions: Vec<String>,
    resources: Vec<String>,
    operations: Vec<String>,
    scope: String,
}

/// A request, or with `None` in a field, every request that differs only there.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a> {
    pub group: &'a str,
    pub resource: &'a str,
    /// Empty for the resource itself.
    pub subresource: Option<&'a str>,
    pub version: Option<&'a str>,
    pub operation: Option<Operation>,
    pub is_namespaced: Option<bool>,
}

impl Entry {
    pub fn matcher(&self) -> Matcher {
        // The apiserver has validated these fields, or else the reader of manifests has.
        let fields = self.rest.iter().map(|(key, value)| (key.as_str(), value));
        Matcher::deserialize(MapDeserializer::new(fields)).unwrap_or_default()
    }

    /// Its `rules`, narrowed to one API group and resource.
    pub fn rules_on(&self, (group, resource): (&str, &str)) -> Value {
        let written = self.rest.get("rules").and_then(Value::as_array).into_iter().flatten();
        let mut narrowed = Vec::new();
        for (rule, written) in self.matcher().rules.iter().zip(written) {
            let has_group = rule.api_groups.iter().any(|listed| listed == "*" || listed == group);
            if !has_group {
                continue;
            }
            // Each pattern gets its own rule, because the apiserver refuses overlapping patterns in
            // one list.
            for pattern in &rule.resources {
                let Some(rest) = pattern.strip_prefix('*').or(pattern.strip_prefix(resource))
                else {
                    continue;
                };
                if let (Some(mut rule), true) =
                    (written.as_object().cloned(), rest.is_empty() || rest.starts_with('/'))
                {
                    rule.insert("apiGroups".into(), json!([group]));
                    rule.insert("resources".into(), json!([format!("{resource}{rest}")]));
                    narrowed.push(rule);
                }
            }
        }
        json!(narrowed)
    }
}

impl Matcher {
    /// Whether its rules match any request for this API group and resource.
    pub fn covers(&self, (group, resource): (&str, &str)) -> bool {
        let any_request = Attributes { group, resource, ..Attributes::default() };
        self.rules.iter().any(|rule| rule.matches(any_request))
    }

    /// Whether its rules match any such request. The resource is spelled as the guard's rules do.
    pub fn meets(&self, resource: Option<&str>, operation: Operation) -> bool {
        let Some((whole, subresource)) = resource.map(split_subresource) else {
            let allows = |listed: &String| ["*", operation.as_str()].contains(&listed.as_str());
            return self.rules.iter().any(|rule| rule.operations.iter().any(allows));
        };
        let (resource, group) = whole.split_once('.').unwrap_or((whole, ""));
        let subresource = Some(subresource);
        let operation = Some(operation);
        // Under `matchPolicy: Equivalent`, a rule on either group of events matches both.
        let groups = if resource == "events" { [group, "", "events.k8s.io"] } else { [group; 3] };
        groups.into_iter().any(|group| {
            let request =
                Attributes { group, resource, subresource, operation, ..Default::default() };
            self.rules.iter().any(|rule| rule.matches(request))
        })
    }

    /// Each API group and resource that its rules name, without subresources. Either may be `*`.
    pub fn resources(&self) -> impl Iterator<Item = (&str, &str)> {
        self.rules.iter().flat_map(|rule| {
            let resources = || rule.resources.iter().map(|pattern| split_subresource(pattern).0);
            rule.api_groups.iter().flat_map(move |group| resources().map(|r| (group.as_str(), r)))
        })
    }
}

impl OperationRule {
    /// Its operations, and its resources as the guard's rules spell them. A wildcard stays `*`.
    pub fn spelled_out(&self) -> (&[String], Vec<String>) {
        let spell = |group: &String, pattern: &String| {
            let (resource, subresource) = split_subresource(pattern);
            let dot = if group.is_empty() { "" } else { "." };
            format!("{resource}{dot}{group}/{subresource}").trim_end_matches('/').to_owned()
        };
        let resources = self
            .api_groups
            .iter()
            .flat_map(|group| self.resources.iter().map(move |pattern| spell(group, pattern)));
        (&self.operations, resources.collect())
    }

    pub fn matches(&self, request: Attributes<'_>) -> bool {
        let fits =
            |pattern: &str, value: Option<&str>| value.is_none_or(|v| ["*", v].contains(&pattern));
        let allows = |list: &[String], value: Option<&str>| {
            value.is_none() || list.iter().any(|pattern| fits(pattern, value))
        };
        // `*` covers no subresource, while `pods/*` covers plain pods too.
        let is_named = |pattern: &String| {
            let (resource, subresource) = split_subresource(pattern);
            fits(resource, Some(request.resource)) && fits(subresource, request.subresource)
        };
        allows(&self.api_groups, Some(request.group))
            && allows(&self.api_versions, request.version)
            && allows(&self.operations, request.operation.map(Operation::as_str))
            && self.resources.iter().any(is_named)
            && match (self.scope.as_str(), request.is_namespaced) {
                ("Cluster", Some(is_namespaced)) => !is_namespaced,
                ("Namespaced", Some(is_namespaced)) => is_namespaced,
                _ => true,
            }
    }
}

pub fn split_subresource(resource: &str) -> (&str, &str) {
    resource.split_once('/').unwrap_or((resource, ""))
}
