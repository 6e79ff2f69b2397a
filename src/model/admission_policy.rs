//! Admission policies and their bindings, validating or mutating.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::conditions::{guard_conditions, is_copy, unsigned};
use super::matching::Matcher;
use super::objects::{Meta, Reference, or_default, views};
use super::selector::Selector;
use super::{Condition, Configuration, Entry, FIELD_MANAGER, MANAGED_BY};
use crate::policy::{cel, lifeline};

views! {
    AdmissionPolicy { metadata: Meta, spec: PolicySpec }
    PolicySpec {
        /// Kept as raw JSON, because a patch must repeat its lists.
        match_constraints: Value,
        match_conditions: Vec<Condition>,
        param_kind: Option<Reference>,
        failure_policy: String,
        variables: Vec<Expression>,
        validations: Vec<Expression>,
    }
    Expression { name: String, expression: String }

    PolicyBinding { metadata: Meta, spec: BindingSpec }
    BindingSpec {
        policy_name: String,
        match_resources: Value,
        param_ref: Option<ParamRef>,
        validation_actions: Vec<String>,
    }
    ParamRef { name: String, namespace: String, selector: Selector, parameter_not_found_action: String }
}

/// What was found of the parameters that one binding names.
#[derive(Clone, Debug, PartialEq)]
pub enum Parameters {
    /// The apiserver does not serve the policy's `paramKind`.
    NoSuchKind,
    /// Every request uses the same parameters. True if they exist.
    Shared(bool),
    /// Each request uses those of its own namespace. True for a namespace that has them.
    PerNamespace(BTreeMap<String, bool>),
}

impl AdmissionPolicy {
    pub const KINDS: [&str; 2] = ["ValidatingAdmissionPolicy", "MutatingAdmissionPolicy"];

    pub fn fails_closed(&self) -> bool {
        self.spec.failure_policy != "Ignore"
    }

    /// Whether it is asked about writes of webhook configurations, and is not the guard's own.
    pub fn judges_configurations(&self) -> bool {
        let rules = serde_json::json!({"rules": self.spec.match_constraints["resourceRules"]});
        let matcher = Matcher::deserialize(rules).unwrap_or_default();
        let covers = |resource| matcher.covers(("admissionregistration.k8s.io", resource));
        self.metadata.labels.get(MANAGED_BY).is_none_or(|manager| manager != FIELD_MANAGER)
            && (covers("mutatingwebhookconfigurations")
                || covers("validatingwebhookconfigurations"))
    }

    /// Whether one of its conditions holds the guard's condition on `entry`, under any name.
    pub fn copies(&self, entry: &Entry) -> bool {
        guard_conditions(entry)
            .any(|ours| self.spec.match_conditions.iter().any(|theirs| holds(theirs, ours)))
    }

    /// Whether it has a copy of the guard's condition on this configuration, or would take one.
    pub fn follows(&self, live: &Configuration) -> bool {
        let is_template =
            |owner: &Reference| owner.api_version.starts_with("templates.gatekeeper.sh/");
        // Gatekeeper copies this entry's conditions into each policy that it makes from a template.
        let is_gatekeepers = |entry: &Entry| {
            entry.name == "validation.gatekeeper.sh"
                && self.metadata.owner_references.iter().any(is_template)
        };
        live.entries.iter().any(|entry| self.copies(entry) || is_gatekeepers(entry))
    }

    /// Whether it has a copy of a guard's condition that covers pods, and so does not judge those.
    pub fn has_wide_copy(&self) -> bool {
        self.copied_conditions().any(|text| !lifeline::leaves_out_pods(text))
    }

    /// Whether it has a copy that covers people's requests too.
    pub fn has_copy_for_people(&self) -> bool {
        self.copied_conditions().any(|text| !cel::is_confined(text))
    }

    fn copied_conditions(&self) -> impl Iterator<Item = &str> {
        let copies = self.spec.match_conditions.iter().filter(|condition| is_copy(condition));
        copies.map(|condition| condition.expression.as_str())
    }
}

fn holds(theirs: &Condition, ours: &str) -> bool {
    let bare = |text: &str| text.split_whitespace().collect::<String>();
    bare(&theirs.expression).contains(&bare(unsigned(ours)))
}

impl ParamRef {
    pub fn is_required(&self) -> bool {
        self.parameter_not_found_action != "Allow"
    }

    pub fn selects(&self, object: &Meta) -> bool {
        match self.name.as_str() {
            "" => self.selector.matches(&object.labels),
            name => object.name == name,
        }
    }
}
