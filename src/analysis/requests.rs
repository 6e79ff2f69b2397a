//! The requests that entries are tried against: those in `requests.yaml`, and those that each rule in force names.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::LazyLock;

use serde::Deserialize;

use crate::admission::{Envelope, Operation};
use crate::model::Snapshot;
use crate::model::matching::{Attributes, OperationRule, split_subresource};
use crate::policy::builtin::{self, PLATFORMS, starts_a_platform};
use crate::policy::{Pattern, Patterns, Rule, Rules};
use crate::text::embedded;

#[derive(Clone)]
pub struct Request {
    /// Worded to follow "needed to" in a sentence.
    pub why: String,
    pub envelope: Envelope,
    /// It is critical in every namespace; the one in the envelope is an example.
    pub is_anywhere: bool,
    /// The Namespace that it writes, whose labels a `namespaceSelector` then sees.
    pub namespace_object: Option<String>,
    pub kind: Kind,
    /// Only a rule names it. No start of a node or a pod is known to need it.
    pub is_from_a_rule: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Served as v1 only.
    BuiltIn,
    /// A CNI's, which the cluster may not have.
    Custom,
    /// A custom resource that a rule names, with neither its version nor its scope.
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

/// The built-in resources that are cluster-scoped.
const CLUSTER_SCOPED: [&str; 25] = [
    "apiservices",
    "certificatesigningrequests",
    "clusterrolebindings",
    "clusterroles",
    "csidrivers",
    "csinodes",
    "customresourcedefinitions",
    "flowschemas",
    "ingressclasses",
    "ipaddresses",
    "mutatingwebhookconfigurations",
    "namespaces",
    "nodes",
    "persistentvolumes",
    "priorityclasses",
    "prioritylevelconfigurations",
    "runtimeclasses",
    "selfsubjectaccessreviews",
    "storageclasses",
    "subjectaccessreviews",
    "tokenreviews",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
    "validatingwebhookconfigurations",
    "volumeattachments",
];

pub fn critical(snapshot: &Snapshot, rules: &Rules, namespaces: &BTreeSet<String>) -> Vec<Request> {
    let listed = LISTED.iter().flat_map(|listed| listed.requests(namespaces));
    let mut all = Vec::from_iter(listed.chain(of_platforms(snapshot)));
    all.retain(|request| rules.classify(&request.envelope).is_some());
    let mut places = HashSet::<_>::from_iter(all.iter().map(Request::place));
    // A preset's rule without resources needs no samples: `requests.yaml` already lists what its
    // accounts write.
    let names_a_request = |rule: &&Rule| rule.resources.is_some() || !builtin::is_preset(rule);
    for request in
        rules.list.iter().filter(names_a_request).flat_map(|rule| of_rule(rule, namespaces))
    {
        if rules.classify(&request.envelope).is_some() && places.insert(request.place()) {
            all.push(request);
        }
    }
    all
}

/// By platform, what its server writes as it starts.
pub fn starts_of_platforms(rules: &Rules) -> BTreeMap<&str, Vec<Request>> {
    let mut starts = BTreeMap::<_, Vec<_>>::new();
    for rule in rules.list.iter().filter(|rule| starts_a_platform(rule)) {
        let platform = rule.name.split('/').next().unwrap_or_default();
        starts.entry(platform).or_default().extend(of_rule(rule, &BTreeSet::new()));
    }
    starts
}

/// `resource` is spelled as in rules. False for any custom one.
pub fn is_cluster_scoped(resource: &str) -> bool {
    resource.split(['.', '/']).next().is_some_and(|plural| CLUSTER_SCOPED.contains(&plural))
}

/// What the cluster's platforms write, under their own names, so that a node can join.
pub fn of_platforms(snapshot: &Snapshot) -> Vec<Request> {
    let mut requests = Vec::new();
    for platform in
        PLATFORMS.iter().filter(|platform| snapshot.installed.platforms.contains(&platform.name))
    {
        let rules = platform.rules.iter().filter(|rule| rule.resources.is_some());
        for request in rules.flat_map(|rule| of_rule(rule, &BTreeSet::new())) {
            let why = format!("add a node on {}", platform.name);
            let needed = match request.parts() {
                (_, "certificatesigningrequests", "") => Some(Operation::Create),
                (_, "certificatesigningrequests" | "nodes", _) => Some(Operation::Update),
                _ => None,
            };
            let is_needed = needed == Some(request.envelope.operation);
            requests.extend(is_needed.then_some(Request { why, is_from_a_rule: false, ..request }));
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
            is_from_a_rule: false,
        }
    }

    /// As [`Self::new`], in whichever namespace an entry selects.
    pub fn anywhere(user: &str, operation: Operation, resource: &str) -> Self {
        Self { is_anywhere: true, ..Self::new(user, operation, resource, "default") }
    }

    /// All that an entry's rules and selectors can see of it.
    fn place(&self) -> (String, Option<String>, bool) {
        (self.shown(), self.namespace_object.clone(), self.kind == Kind::Custom)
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
        if self.is_anywhere {
            return format!("{operation} {resource} in any namespace");
        }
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

/// The groups that the apiserver gives a user of this name.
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
    let namespaces = Vec::from_iter(examples(&rule.namespaces));
    let mut requests = Vec::new();
    for resource in examples(&rule.resources).filter(|resource| !resource.ends_with('*')) {
        for operation in possible_operations(&resource) {
            requests.extend(samples(&user, (*operation, &resource), &namespaces));
        }
    }
    // A rule that names users but no resources covers all that they write, so try the listed requests.
    if rule.resources.is_none() && (rule.users.is_some() || rule.groups.is_some()) {
        requests.extend(LISTED.iter().flat_map(|listed| listed.requests(critical)));
    }
    for request in &mut requests {
        request.why = format!("follow the rule {}", rule.name).trim_end().to_owned();
        request.is_from_a_rule = true;
        request.envelope.user = user.clone();
        request.envelope.groups = examples(&rule.groups).collect();
    }
    requests.retain(|request| rule.matches(&request.envelope));
    requests
}

/// One request in each of `namespaces`. If that is empty, one wherever such a request can occur.
fn samples(
    user: &str,
    (operation, resource): (Operation, &str),
    namespaces: &[String],
) -> Vec<Request> {
    let group = split_subresource(resource).0.split_once('.').map_or("", |(_, group)| group);
    let is_built_in =
        !group.contains('.') || group.ends_with(".k8s.io") && !group.starts_with("gateway.");
    let kind = if is_built_in { Kind::BuiltIn } else { Kind::Configured };
    let request =
        |namespace: &str| Request { kind, ..Request::new(user, operation, resource, namespace) };
    match namespaces {
        [] if resource == "namespaces" => {
            let of = |name: &str| {
                let mut request = Request { namespace_object: Some(name.into()), ..request("") };
                request.envelope.name = name.into();
                request
            };
            vec![of("kube-system"), of("default")]
        }
        [] if is_built_in && !is_cluster_scoped(resource) => {
            vec![Request::anywhere(user, operation, resource)]
        }
        [] => vec![request("")],
        _ => namespaces.iter().map(|namespace| request(namespace)).collect(),
    }
}

/// The operations that the apiserver supports on this resource.
fn possible_operations(resource: &str) -> &'static [Operation] {
    use Operation::{Connect, Create, Delete, Update};
    match split_subresource(resource) {
        (_, "exec" | "attach" | "portforward" | "proxy") => &[Connect],
        (_, "binding" | "eviction" | "token") => &[Create],
        (whole, "") if is_review(whole) => &[Create],
        (_, "") => &[Create, Update, Delete],
        _ => &[Update],
    }
}

/// Whether the resource only asks the apiserver a question, and is never stored.
pub fn is_review(resource: &str) -> bool {
    ["reviews.authentication.k8s.io", "reviews.authorization.k8s.io"]
        .iter()
        .any(|end| resource.ends_with(end))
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

    #[test]
    fn each_resource_that_a_rule_names_is_tried() {
        let everything = serde_json::json!({"presets": ["core", "drain", "cni", "platforms"]});
        let critical_section: Critical = serde_json::from_value(everything).unwrap();
        let rules = critical_section.rules(&crate::policy::Installed::everything());
        let tried = critical(&Snapshot::default(), &rules, &["kube-system".into()].into());
        for rule in &rules.list {
            for resource in rule.resources.iter().flat_map(Patterns::iter) {
                let is_it = |request: &Request| request.envelope.resource == resource.as_str();
                assert!(tried.iter().any(is_it), "{}: {resource}", rule.name);
            }
        }
    }
}
