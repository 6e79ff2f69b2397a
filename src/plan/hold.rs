//! The mutating admission policy that keeps the guard's condition through an owner's rewrites.
//!
//! It only carries over a condition that is there already, and only to an entry that matches the same
//! requests and makes the same call as before. So the twin still covers all that the condition excludes.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::admission::Phase;
use crate::model::annotations::TWIN_SUFFIX;
use crate::model::conditions::CONDITION;
use crate::model::{FIELD_MANAGER, MANAGED_BY, kind};

const COPIED_TO_THE_TWIN: [&str; 7] = [
    "clientConfig",
    "rules",
    "namespaceSelector",
    "objectSelector",
    "matchPolicy",
    "timeoutSeconds",
    "admissionReviewVersions",
];

/// The name of both the policy and its binding.
pub fn name(guard: &str, phase: Phase) -> String {
    format!("{guard}-hold-{}", phase.as_str())
}

/// The `spec` of the policy for these configurations, and that of its binding.
pub fn specs(guard: &str, phase: Phase, configurations: &BTreeSet<String>) -> [Value; 2] {
    let mutating = (phase == Phase::Mutating).then_some("reinvocationPolicy");
    let fields = COPIED_TO_THE_TWIN.into_iter().chain(mutating);
    let is_same = fields.map(|field| format!("now.?{field} == was.?{field}")).join(" && ");
    let dropped = format!(
        r#"oldObject.?webhooks.orValue([]).filter(was,
  was.?matchConditions.orValue([]).exists(c, c.name == "{CONDITION}") &&
  object.?webhooks.orValue([]).exists(now, now.name == was.name && {is_same} &&
    now.?matchConditions.orValue([]) == was.matchConditions.filter(c, c.name != "{CONDITION}")))"#
    );
    let restore = format!(
        r#"Object{{webhooks: {dropped}.map(was, Object.webhooks{{name: was.name,
  matchConditions: was.matchConditions.filter(c, c.name == "{CONDITION}").map(c,
    Object.webhooks.matchConditions{{name: c.name, expression: c.expression}})}})}}"#
    );
    let rule = json!({
        "apiGroups": ["admissionregistration.k8s.io"],
        "apiVersions": ["v1"],
        "resources": [format!("{}s", kind(phase).to_lowercase())],
        "resourceNames": configurations,
        // Not CREATE, because the twin may not cover a configuration that is made anew.
        "operations": ["UPDATE"],
    });
    let policy = json!({
        "paramKind": {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind(phase)},
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [
            {"name": "has-a-twin", "expression": format!(r#"params.metadata.name == object.metadata.name + "{TWIN_SUFFIX}""#)},
            {"name": "by-its-owner", "expression": format!(r#"request.options.?fieldManager.orValue("") != "{FIELD_MANAGER}""#)},
            {"name": "drops-the-condition", "expression": format!("size({dropped}) > 0")},
        ],
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": restore}}],
        "failurePolicy": "Ignore",
        "reinvocationPolicy": "Never",
    });
    let twins = json!({"selector": {"matchLabels": {MANAGED_BY: FIELD_MANAGER}}, "parameterNotFoundAction": "Allow"});
    [policy, json!({"policyName": name(guard, phase), "paramRef": twins})]
}
