//! The requests that entries are tried against: those in `requests.yaml`, and a config's own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::Deserialize;

use crate::admission::{Envelope, Operation};
use crate::model::Snapshot;
use crate::model::matching::{Attributes, OperationRule, split_subresource};
use crate::policy::builtin::PLATFORMS;
use crate::policy::{Pattern, Patterns, Policy, Rule, Rules};
use crate::text::embedded;

#[derive(Clone)]
pub struct Request {
    /// Completes "needed to".
    pub why: String,
    pub envelope: Envelope,
    /// It is critical in every namespace; the one in the envelope is an example.
    pub is_anywhere: bool,
    /// The Namespace that it writes, whose labels a `namespaceSelector` then sees.
    pub namespace_object: Option<String>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Served as v1 only.
    BuiltIn,
    /// A CNI's, which the cluster may not have.
    Custom,
    /// From a config's rule, which gives neither version nor scope.
    Configured,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Listed {
    why: String,
    r#in: String,
    user: String,
    #[serde(default)]
    custom: bool,
    namespace_object: Option<String>,
    resources: BTreeMap<String, Vec<Operation>>,
}

static LISTED: LazyLock<Vec<Listed>> = LazyLock::new(|| embedded(include_str!("requests.yaml")));

pub fn critical(
    snapshot: &Snapshot,
    rules: &Rules,
    namespaces: &BTreeSet<String>,
    policy: &Policy,
) -> Vec<Request> {
    let own = policy.critical.rules.iter().flat_map(|rule| of_rule(rule, namespaces));
    let listed = LISTED.iter().flat_map(|listed| listed.requests(namespaces));
    let all = listed.chain(of_platforms(snapshot)).chain(own);
    all.filter(|request| rules.classify(&request.envelope).is_some()).collect()
}

/// What the cluster's platforms write, under their own names, so that a node can join.
pub fn of_platforms(snapshot: &Snapshot) -> Vec<Request> {
    let mut requests = Vec::new();
    for platform in PLATFORMS.iter().filter(|it| snapshot.installed.platforms.contains(&it.name)) {
        let rules = platform.rules.iter().filter(|rule| rule.resources.is_some());
        for request in rules.flat_map(|rule| of_rule(rule, &BTreeSet::new())) {
            let why = format!("add a node on {}", platform.name);
            let kind = Kind::BuiltIn;
            let needed = match request.parts() {
                (_, "certificatesigningrequests", "") => Some(Operation::Create),
                (_, "certificatesigningrequests" | "nodes", _) => Some(Operation::Update),
                _ => None,
            };
            let is_needed = needed == Some(request.envelope.operation);
            requests.extend(is_needed.then_some(Request { why, kind, ..request }));
        }
    }
    requests
}

/// Every resource that the listed requests name, spelled as in rules.
pub fn known_resources() -> impl Iterator<Item = &'static str> {
    LISTED.iter().flat_map(|listed| listed.resources.keys()).map(String::as_str)
}

impl Request {
    pub fn new(user: &str, operation: Operation, resource: &str, namespace: &str) -> Self {
        let envelope = Envelope::sample(user, operation, resource, namespace);
        Self {
            why: String::new(),
            envelope: Envelope { groups: implied_groups(user), ..envelope },
            is_anywhere: false,
            namespace_object: None,
            kind: Kind::BuiltIn,
        }
    }

    /// Its API group, resource and subresource.
    pub fn parts(&self) -> (&str, &str, &str) {
        let (whole, subresource) = split_subresource(&self.envelope.resource);
        let (resource, group) = whole.split_once('.').unwrap_or((whole, ""));
        (group, resource, subresource)
    }

    /// Such as `CREATE pods in shop`.
    pub fn shown(&self) -> String {
        let Envelope { operation, resource, namespace, .. } = &self.envelope;
        format!(
            "{operation} {resource}{}{namespace}",
            if namespace.is_empty() { "" } else { " in " }
        )
    }

    pub fn matches(&self, rule: &OperationRule) -> bool {
        let (group, resource, subresource) = self.parts();
        let is_namespaced = !self.envelope.namespace.is_empty();
        let attributes = Attributes {
            group,
            resource,
            subresource: Some(subresource),
            version: (self.kind == Kind::BuiltIn).then_some("v1"),
            operation: Some(self.envelope.operation),
            is_namespaced: (is_namespaced || self.kind != Kind::Configured)
                .then_some(is_namespaced),
        };
        // A wildcard is no evidence that the cluster has this CNI's resources.
        rule.matches(attributes)
            && (self.kind != Kind::Custom || rule.api_groups.iter().any(|its| its == group))
    }
}

/// Those that the apiserver gives a user of this name.
pub fn implied_groups(user: &str) -> Vec<String> {
    let mut groups = match Vec::from_iter(user.split(':'))[..] {
        ["system", "node", _] => vec!["system:nodes".into()],
        ["system", "bootstrap", _] => vec!["system:bootstrappers".into()],
        ["system", "serviceaccount", namespace, _] => {
            vec!["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")]
        }
        _ => Vec::new(),
    };
    groups.push("system:authenticated".into());
    groups
}

impl Listed {
    fn requests(&self, critical: &BTreeSet<String>) -> Vec<Request> {
        let namespaces = match self.r#in.as_str() {
            "cluster" => vec![""],
            "critical" => critical.iter().map(String::as_str).collect(),
            "any" => vec!["default"],
            one => vec![one],
        };
        let mut requests = Vec::new();
        for namespace in namespaces {
            for (resource, operations) in &self.resources {
                requests.extend(operations.iter().map(|operation| {
                    let mut request = Request::new(&self.user, *operation, resource, namespace);
                    request.envelope.name = self.namespace_object.clone().unwrap_or_default();
                    Request {
                        why: self.why.clone(),
                        is_anywhere: self.r#in == "any",
                        namespace_object: self.namespace_object.clone(),
                        kind: if self.custom { Kind::Custom } else { Kind::BuiltIn },
                        ..request
                    }
                }));
            }
        }
        requests
    }
}

/// Sample requests for a rule. One that lists only namespaces gets none: the listed requests
/// are already tried in every critical namespace.
fn of_rule(rule: &Rule, critical: &BTreeSet<String>) -> Vec<Request> {
    fn examples(list: &Option<Patterns>) -> impl Iterator<Item = String> {
        list.iter().flat_map(Patterns::iter).map(Pattern::to_string)
    }
    let user = examples(&rule.users).next().unwrap_or("anyone".into());
    let mut namespaces: Vec<_> = examples(&rule.namespaces).collect();
    if namespaces.is_empty() {
        namespaces.push(String::new());
    }
    let mut requests = Vec::new();
    for resource in examples(&rule.resources).filter(|resource| !resource.ends_with('*')) {
        for (namespace, operation) in namespaces.iter().flat_map(|n| Operation::ALL.map(|o| (n, o)))
        {
            let request = Request::new(&user, operation, &resource, namespace);
            requests.push(Request { kind: Kind::Configured, ..request });
        }
    }
    // A rule that names users but no resources covers all that they write, so try the listed requests.
    if rule.resources.is_none() && (rule.users.is_some() || rule.groups.is_some()) {
        requests.extend(LISTED.iter().flat_map(|listed| listed.requests(critical)));
    }
    for request in &mut requests {
        request.why = format!("follow the rule {}", rule.name).trim_end().to_owned();
        request.envelope.user = user.clone();
        request.envelope.groups = examples(&rule.groups).collect();
    }
    requests.retain(|request| rule.matches(&request.envelope));
    requests
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::presets::Critical;

    #[test]
    fn the_presets_call_every_listed_request_critical() {
        let rules = Critical::default().rules(&crate::policy::Installed::everything());
        let namespaces = ["kube-system".into()].into();
        let requests: Vec<_> = LISTED.iter().flat_map(|l| l.requests(&namespaces)).collect();
        assert!(!requests.is_empty());
        for request in requests {
            assert!(rules.classify(&request.envelope).is_some(), "{:?}", request.envelope);
        }
    }
}
