//! Rules over what the apiserver vouches for. [`super::cel`] must agree with the matcher here.

use serde::{Deserialize, Deserializer, Serialize};

use super::{Pattern, Patterns};
use crate::admission::{Envelope, Operation};

/// A request matches when every list given holds a match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(!remote))]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Rule {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(default, deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<Patterns>,
    #[serde(default, deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    pub users: Option<Patterns>,
    #[serde(default, deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    pub groups: Option<Patterns>,
    #[serde(default, deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    pub resources: Option<Patterns>,
    #[serde(default, deserialize_with = "upper_case", skip_serializing_if = "Option::is_none")]
    pub operations: Option<Patterns>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    #[serde(rename = "rules")]
    pub list: Vec<Rule>,
    /// What these match is ordinary, whatever else matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<Rule>,
    /// If set, a rule that names no user or group applies only to these users.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machines: Option<Patterns>,
    /// Where given, nothing in any other namespace is critical, nor is any other Namespace object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<Patterns>,
}

/// Why a request is critical.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Criticality {
    /// An index into [`Rules`].
    pub rule: usize,
    /// No tenant can write the object, so a failure on it is evidence against the webhook.
    pub beyond_tenants: bool,
    pub is_heartbeat: bool,
}

/// Requests so dangerous that a rule covers them only by naming them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Guarded {
    Connect,
    EphemeralContainers,
    NamespaceDeletion,
}

impl Rules {
    pub fn classify(&self, request: &Envelope) -> Option<Criticality> {
        let is_machine =
            self.machines.as_ref().is_none_or(|machines| machines.matches(&request.user));
        let holds = |rule: &Rule| (is_machine || rule.names_someone()) && rule.matches(request);
        let rule = self.list.iter().position(holds)?;
        if !self.is_within(request) || self.exception(request).is_some() {
            return None;
        }
        let owns_namespace = |rule: &Rule| {
            rule.namespaces.is_some() && !rule.names_someone() && rule.matches(request)
        };
        let beyond_tenants =
            request.namespace.is_empty() || self.list[rule..].iter().any(owns_namespace);
        Some(Criticality { rule, beyond_tenants, is_heartbeat: request.is_heartbeat() })
    }

    fn is_within(&self, request: &Envelope) -> bool {
        let Some(within) = &self.within else { return true };
        if request.resource.split('/').next() == Some("namespaces") {
            within.matches(&request.name)
        } else {
            request.namespace.is_empty() || within.matches(&request.namespace)
        }
    }

    /// The namespaces that the rules name; `None` where one has a pattern.
    pub fn named_namespaces(&self) -> Option<Vec<String>> {
        let names = self.list.iter().flat_map(|rule| &rule.namespaces).flat_map(Patterns::iter);
        names.map(|name| name.prefix().is_none().then(|| name.to_string())).collect()
    }

    /// Adds a rule that holds in its own namespaces, whatever `within` was.
    pub fn add(&mut self, rule: Rule) {
        if let (Some(within), Some(namespaces)) = (&mut self.within, &rule.namespaces) {
            within.add(namespaces);
        }
        self.list.push(rule);
    }

    /// The exception that matches the request. Unlike a rule, it covers a dangerous kind of request
    /// without naming it.
    pub fn exception(&self, request: &Envelope) -> Option<&Rule> {
        self.except.iter().find(|rule| rule.lists_match(request))
    }

    pub fn name(&self, criticality: Criticality) -> &str {
        self.list.get(criticality.rule).map_or("", |rule| &rule.name)
    }

    /// Rules under which a request is critical if it is under either set.
    pub fn widened(mut self, other: Self) -> Self {
        self.list.extend(other.list);
        self.except.retain(|rule| other.except.contains(rule));
        let union = |(mut ours, theirs): (Patterns, Patterns)| {
            ours.add(&theirs);
            ours
        };
        self.machines = self.machines.zip(other.machines).map(union);
        self.within = self.within.zip(other.within).map(union);
        self
    }

    /// The list, with `machines` written into the rules that it limits.
    pub(super) fn spelled_out(&self) -> impl Iterator<Item = Rule> {
        self.list.iter().cloned().map(|rule| {
            if rule.names_someone() { rule } else { Rule { users: self.machines.clone(), ..rule } }
        })
    }
}

impl FromIterator<Rule> for Rules {
    fn from_iter<T: IntoIterator<Item = Rule>>(list: T) -> Self {
        Self { list: list.into_iter().collect(), ..Self::default() }
    }
}

impl Rule {
    pub fn for_namespace(name: &str, namespace: &str) -> Option<Self> {
        Self::for_namespaces(name, [namespace])
    }

    /// A rule for everything in these namespaces. `default` is left out, because anyone may write
    /// there.
    pub fn for_namespaces<'a>(name: &str, all: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let namespaces =
            Patterns::exactly(all.into_iter().filter(|namespace| *namespace != "default"))?;
        Some(Self { name: name.to_owned(), namespaces: Some(namespaces), ..Self::default() })
    }

    pub(super) fn names_someone(&self) -> bool {
        self.users.is_some() || self.groups.is_some()
    }

    pub fn matches(&self, request: &Envelope) -> bool {
        match Guarded::of(request) {
            None => self.lists_match(request),
            Some(guarded) => self.naming(guarded).is_some_and(|rule| rule.lists_match(request)),
        }
    }

    /// The part of this rule that names a guarded kind of request.
    pub(super) fn naming(&self, guarded: Guarded) -> Option<Self> {
        let names =
            |list: &Option<Patterns>, word| list.as_ref().is_some_and(|list| list.names(word));
        let named = match guarded {
            Guarded::Connect if names(&self.operations, "CONNECT") => true,
            Guarded::Connect => {
                let suffixes = ["/exec", "/attach", "/portforward", "/proxy"];
                let connects =
                    |pattern: &Pattern| suffixes.iter().any(|end| pattern.as_str().ends_with(end));
                return Some(Self {
                    resources: Some(self.resources.as_ref()?.keep(connects)?),
                    ..self.clone()
                });
            }
            Guarded::EphemeralContainers => names(&self.resources, EPHEMERAL_CONTAINERS),
            Guarded::NamespaceDeletion => {
                names(&self.resources, "namespaces") && names(&self.operations, "DELETE")
            }
        };
        named.then(|| self.clone())
    }

    fn lists_match(&self, request: &Envelope) -> bool {
        let holds = |list: &Option<Patterns>, value: &str| {
            list.as_ref().is_none_or(|list| list.matches(value))
        };
        let has_group = |list: &Patterns| request.groups.iter().any(|group| list.matches(group));
        holds(&self.namespaces, &request.namespace)
            && holds(&self.users, &request.user)
            && self.groups.as_ref().is_none_or(has_group)
            && holds(&self.resources, &request.resource)
            && holds(&self.operations, request.operation.as_str())
    }

    fn validate(&self) -> Result<(), String> {
        if *self == (Self { name: self.name.clone(), ..Self::default() }) {
            return Err("an empty rule would match everything; give it namespaces, users, groups, resources or operations".into());
        }
        let is_unknown =
            |pattern: &&Pattern| !Operation::ALL.iter().any(|op| pattern.matches(op.as_str()));
        if let Some(unknown) = self.operations.iter().flat_map(Patterns::iter).find(is_unknown) {
            let unknown = unknown.as_str();
            return Err(format!(
                "{unknown:?} is not an operation; use CREATE, UPDATE, DELETE or CONNECT"
            ));
        }
        let lists = [&self.resources, &self.namespaces].into_iter().flatten();
        let is_stray = |c: char| c.is_uppercase() || c.is_whitespace() || c == ',';
        match lists
            .flat_map(Patterns::iter)
            .map(Pattern::as_str)
            .find(|name| name.contains(is_stray))
        {
            Some(name) => Err(format!(
                "{name:?} can never match; write each namespace or resource as its own lower-case item, such as `pods` or `deployments.apps/scale`"
            )),
            None => Ok(()),
        }
    }
}

impl Guarded {
    pub(super) const ALL: [Self; 3] =
        [Self::Connect, Self::EphemeralContainers, Self::NamespaceDeletion];

    fn of(request: &Envelope) -> Option<Self> {
        match (request.operation, request.resource.as_str()) {
            (Operation::Connect, _) => Some(Self::Connect),
            (_, EPHEMERAL_CONTAINERS) => Some(Self::EphemeralContainers),
            (Operation::Delete, "namespaces") => Some(Self::NamespaceDeletion),
            _ => None,
        }
    }
}

pub(super) const EPHEMERAL_CONTAINERS: &str = "pods/ephemeralcontainers";

// `remote = "Self"` makes the derives plain functions, which these wrap to validate every rule.
impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rule = Self::deserialize(deserializer)?;
        rule.validate().map_err(serde::de::Error::custom)?;
        Ok(rule)
    }
}

impl Serialize for Rule {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// `namespaces:` with nothing after it must not widen a rule to every namespace.
fn not_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Patterns>, D::Error> {
    let list = Option::<Vec<Pattern>>::deserialize(deserializer)?.unwrap_or_default();
    Patterns::try_from(list).map(Some).map_err(serde::de::Error::custom)
}

fn upper_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Patterns>, D::Error> {
    Ok(not_null(deserializer)?.map(Patterns::into_upper_case))
}

#[cfg(test)]
mod tests {
    use Operation::{Connect, Create, Delete, Update};

    use super::*;

    fn matches(rule: &str, operation: Operation, resource: &str, namespace: &str) -> bool {
        let rule: Rule = serde_saphyr::from_str(rule).unwrap();
        rule.matches(&Envelope::sample("ann", operation, resource, namespace))
    }

    #[test]
    fn every_list_must_match() {
        let rule =
            "{namespaces: [a, 'team-*'], users: [ann], resources: [pods], operations: [create]}";
        assert!(matches(rule, Create, "pods", "a") && matches(rule, Create, "pods", "team-b"));
        assert!(!matches(rule, Update, "pods", "a"));
        assert!(!matches(rule, Create, "pods/binding", "a"));
        assert!(!matches(rule, Create, "pods", "ab"));
        assert!(!matches("{namespaces: [a], users: [bob]}", Create, "pods", "a"));
        assert!(!matches("{namespaces: [a], groups: ['*']}", Create, "pods", "a"));
        assert!(!matches("{namespaces: ['*']}", Create, "nodes", ""));
    }

    #[test]
    fn dangerous_requests_match_only_by_name() {
        for wide in [
            "{users: [ann]}",
            "{resources: ['*'], operations: ['*']}",
            "{resources: ['pods/*', namespaces]}",
        ] {
            assert!(!matches(wide, Connect, "pods/exec", "a"), "{wide}");
            assert!(!matches(wide, Update, "pods/ephemeralcontainers", "a"), "{wide}");
            assert!(!matches(wide, Delete, "namespaces", ""), "{wide}");
        }
        assert!(matches("{operations: [CONNECT]}", Connect, "pods/exec", "a"));
        assert!(matches("{resources: [pods/exec]}", Connect, "pods/exec", "a"));
        assert!(!matches("{resources: [pods/exec, 'pods/*']}", Connect, "pods/attach", "a"));
        assert!(matches(
            "{resources: [pods/ephemeralcontainers]}",
            Update,
            "pods/ephemeralcontainers",
            "a"
        ));
        assert!(!matches("{operations: [DELETE]}", Delete, "namespaces", ""));
        assert!(matches(
            "{resources: [namespaces], operations: [DELETE]}",
            Delete,
            "namespaces",
            ""
        ));
    }

    #[test]
    fn rules_that_would_surprise_are_refused() {
        for rule in [
            "{name: x}",
            "{users: []}",
            "{users: [ann], namespaces: null}",
            "{users: ['']}",
            "{users: ['a*b']}",
            "{operations: [patch]}",
            "{resources: [Pod]}",
            "{namespaces: ['a, b']}",
            "{labels: [a]}",
        ] {
            assert!(serde_saphyr::from_str::<Rule>(rule).is_err(), "{rule}");
        }
    }

    #[test]
    fn only_objects_that_tenants_cannot_write_speak_for_health() {
        let rules: Rules =
            serde_saphyr::from_str("rules: [{users: [ann]}, {namespaces: [system]}]").unwrap();
        let beyond = |namespace| {
            rules.classify(&Envelope::sample("ann", Update, "x", namespace)).unwrap().beyond_tenants
        };
        assert!(beyond("system") && beyond(""));
        assert!(!beyond("tenant"));
    }

    #[test]
    fn a_namespaces_own_rule_covers_that_namespace_alone_and_gives_its_name() {
        let rules = Rules::from_iter(
            ["a", "b"].map(|ns| Rule::for_namespace(&format!("own-{ns}"), ns).unwrap()),
        );
        let name = |namespace| {
            let request = Envelope::sample("ann", Create, "pods", namespace);
            rules.classify(&request).map(|criticality| rules.name(criticality))
        };
        assert_eq!(["a", "b", "ab", ""].map(name), [Some("own-a"), Some("own-b"), None, None]);
    }

    #[test]
    fn widened_rules_lose_nothing_that_either_calls_critical() {
        let read = |yaml| serde_saphyr::from_str::<Rules>(yaml).unwrap();
        let old = read(
            "{rules: [{namespaces: [a]}], except: [{resources: [x]}, {resources: [y]}], machines: [m]}",
        );
        let new = read("{rules: [{namespaces: [b]}], except: [{resources: [y]}], machines: [n]}");
        let both = old.widened(new);
        let is_critical = |user, resource, namespace| {
            both.classify(&Envelope::sample(user, Create, resource, namespace)).is_some()
        };
        assert!(is_critical("m", "pods", "a") && is_critical("n", "x", "b"));
        assert!(!is_critical("m", "y", "a") && !is_critical("ann", "pods", "a"));
    }

    #[test]
    fn default_and_wildcards_get_no_rule_of_their_own() {
        for namespace in ["default", "*", "team-*", ""] {
            assert_eq!(Rule::for_namespace("own", namespace), None, "{namespace}");
        }
    }
}
