//! One admission policy with one binding, and what it does to a write.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::analysis::conditions::{Conditions, Extras};
use crate::analysis::hook::{selects_any, selects_namespace};
use crate::analysis::requests::is_review;
use crate::analysis::start::Write;
use crate::model::admission_policy::{AdmissionPolicy, Parameters, PolicyBinding};
use crate::model::matching::{Matcher, OperationRule};
use crate::model::{Object, Snapshot};

pub struct BoundPolicy<'a> {
    pub kind: &'static str,
    pub policy: &'a AdmissionPolicy,
    pub binding: &'a PolicyBinding,
    snapshot: &'a Snapshot,
    of_policy: MatchResources,
    of_binding: MatchResources,
}

/// A policy's `matchConstraints`, or a binding's `matchResources`.
struct MatchResources {
    matcher: Matcher,
    excluded: Vec<OperationRule>,
    has_rules: bool,
    selects_any: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PolicyDecision {
    Admits,
    /// Its expressions read what is not known.
    Undecided,
    Refuses(Cause),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    NoSuchKind,
    NoParameter,
    /// This validation is false.
    Validation(String),
    /// The refusal that a controller reported.
    Reported(String),
}

impl<'a> BoundPolicy<'a> {
    pub fn all(snapshot: &'a Snapshot) -> Vec<Self> {
        let new = |(kind, policy, binding): (_, &'a AdmissionPolicy, &'a PolicyBinding)| Self {
            of_policy: MatchResources::new(snapshot, &policy.spec.match_constraints),
            of_binding: MatchResources::new(snapshot, &binding.spec.match_resources),
            kind,
            policy,
            binding,
            snapshot,
        };
        snapshot.bound_policies().map(new).collect()
    }

    pub fn object(&self) -> Object {
        Object { kind: self.kind, name: self.policy.metadata.name.clone() }
    }

    pub fn binding_object(&self) -> Object {
        let kind = if self.validates() {
            "ValidatingAdmissionPolicyBinding"
        } else {
            "MutatingAdmissionPolicyBinding"
        };
        Object { kind, name: self.binding.metadata.name.clone() }
    }

    pub fn matches(&self, write: &Write) -> bool {
        self.constraints_match(write) && self.of_binding.matches(self.snapshot, write)
    }

    /// The defect that makes it refuse everything that it matches, whatever the binding's
    /// `validationActions` are.
    pub fn defect(&self) -> Option<Cause> {
        match self.parameters()? {
            Parameters::NoSuchKind => Some(Cause::NoSuchKind),
            Parameters::Shared(false) if self.requires_parameters() => Some(Cause::NoParameter),
            Parameters::Shared(_) | Parameters::PerNamespace(_) => None,
        }
    }

    /// In the apiserver's order: the kind, the parameter, the conditions, the validations.
    pub fn evaluate(
        &self,
        conditions: &mut Conditions,
        write: &Write,
        pod_spec: Option<&Value>,
    ) -> PolicyDecision {
        let defect = self.defect();
        if defect == Some(Cause::NoSuchKind) && self.constraints_match(write) {
            return PolicyDecision::Refuses(Cause::NoSuchKind);
        }
        if !self.matches(write) {
            return PolicyDecision::Admits;
        }
        if defect.is_some() || self.lacks_parameter_for(write) {
            return PolicyDecision::Refuses(Cause::NoParameter);
        }
        if !self.binding.spec.validation_actions.iter().any(|action| action == "Deny") {
            return PolicyDecision::Admits;
        }
        let spec = &self.policy.spec;
        let mut extras = Extras::default();
        extras.pod_spec = pod_spec;
        for variable in &spec.variables {
            conditions.define((&variable.name, &variable.expression), write, &mut extras);
        }
        let mut holds = |expression: &str| conditions.holds_with(expression, write, &extras);
        let applies = Vec::from_iter(
            spec.match_conditions.iter().map(|condition| holds(&condition.expression)),
        );
        let results = Vec::from_iter(
            spec.validations
                .iter()
                .map(|validation| (holds(&validation.expression), &validation.expression)),
        );
        // Without its parameter such a policy is skipped.
        let may_be_skipped =
            self.binding.spec.param_ref.as_ref().is_some_and(|reference| !reference.is_required());
        match results.iter().find(|(holds, _)| *holds == Some(false)) {
            _ if applies.contains(&Some(false)) => PolicyDecision::Admits,
            Some((_, expression)) if !applies.contains(&None) && !may_be_skipped => {
                PolicyDecision::Refuses(Cause::Validation((*expression).clone()))
            }
            None if results.iter().all(|(holds, _)| holds.is_some()) => PolicyDecision::Admits,
            _ => PolicyDecision::Undecided,
        }
    }

    /// Such as `ConfigMap default/limits`.
    pub fn parameter(&self) -> String {
        let kind = self.policy.spec.param_kind.as_ref().map_or("parameter", |kind| &kind.kind);
        let Some(wanted) = &self.binding.spec.param_ref else { return kind.into() };
        match (&*wanted.namespace, &*wanted.name) {
            ("", "") => format!("{kind} with the labels {}", wanted.selector.0),
            (namespace, "") => {
                format!("{kind} in {namespace} with the labels {}", wanted.selector.0)
            }
            ("", name) => format!("{kind} {name}"),
            (namespace, name) => format!("{kind} {namespace}/{name}"),
        }
    }

    fn validates(&self) -> bool {
        self.kind == AdmissionPolicy::KINDS[0]
    }

    /// The apiserver applies no policy to a token review or an access review.
    fn constraints_match(&self, write: &Write) -> bool {
        self.of_policy.has_rules
            && !is_review(&write.request.envelope.resource)
            && self.of_policy.matches(self.snapshot, write)
    }

    /// `None` if the parameters are not known, or if missing ones would not cause a refusal.
    fn parameters(&self) -> Option<&Parameters> {
        let found =
            self.snapshot.parameters.get(&(self.kind, self.binding.metadata.name.clone()))?;
        self.policy.fails_closed().then_some(found)
    }

    fn requires_parameters(&self) -> bool {
        self.binding.spec.param_ref.as_ref().is_some_and(|wanted| wanted.is_required())
    }

    fn lacks_parameter_for(&self, Write { request, .. }: &Write) -> bool {
        let Some(Parameters::PerNamespace(found)) = self.parameters() else { return false };
        match request.envelope.namespace.as_str() {
            // There is no namespace to look in.
            "" => true,
            namespace => {
                self.requires_parameters()
                    && !request.is_anywhere
                    && found.get(namespace) == Some(&false)
            }
        }
    }
}

impl MatchResources {
    fn new(snapshot: &Snapshot, written: &Value) -> Self {
        // The names of the objects are not known, so a rule for some names decides nothing.
        let rules = |key: &str| {
            let mut rules = written[key].as_array().cloned().unwrap_or_default();
            rules.retain(|rule| rule["resourceNames"].as_array().is_none_or(Vec::is_empty));
            Value::from(rules)
        };
        let mut fields = written.as_object().cloned().unwrap_or_default();
        fields.insert("rules".into(), rules("resourceRules"));
        let matcher = Matcher::deserialize(json!(fields)).unwrap_or_default();
        Self {
            excluded: Vec::deserialize(rules("excludeResourceRules")).unwrap_or_default(),
            has_rules: written["resourceRules"].as_array().is_some_and(|rules| !rules.is_empty()),
            selects_any: selects_any(snapshot, &matcher.namespace_selector),
            matcher,
        }
    }

    fn matches(&self, snapshot: &Snapshot, Write { request, labels, .. }: &Write) -> bool {
        let is_among = |rules: &[OperationRule]| rules.iter().any(|rule| request.matches(rule));
        (!self.has_rules || is_among(&self.matcher.rules))
            && !is_among(&self.excluded)
            && self.matcher.object_selector.matches(labels)
            && selects_namespace(
                snapshot,
                (&self.matcher.namespace_selector, self.selects_any),
                request,
            )
    }
}
