//! The narrowest patch after which a policy lets some writes through, and its undo.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use super::bound::{BoundPolicy, Cause};
use crate::analysis::start::Write;
use crate::model::Object;
use crate::model::selector::not_named;
use crate::policy::cel::quote;

/// Both are merge patches of `object`.
pub struct Patch {
    pub object: Object,
    pub apply: Value,
    pub undo: Value,
}

const CONDITION: &str = "exempt-system-pods";

pub fn freeing(bound: &BoundPolicy<'_>, refused: &[(&Write, &Cause)]) -> Patch {
    let is_judged_pod = |(write, cause): &(&Write, &Cause)| {
        !write.is_guess && matches!(cause, Cause::Validation(_) | Cause::Reported(_))
    };
    let writes = Vec::from_iter(refused.iter().map(|(write, _)| *write));
    if refused.iter().all(is_judged_pod) {
        by_condition(bound, &writes)
    } else if bound.defect() == Some(Cause::NoSuchKind) {
        // The apiserver never gets as far as the binding.
        by_selectors(
            bound.object(),
            ("matchConstraints", &bound.policy.spec.match_constraints),
            &writes,
        )
    } else {
        // The apiserver looks up the parameter before it evaluates any condition.
        by_selectors(
            bound.binding_object(),
            ("matchResources", &bound.binding.spec.match_resources),
            &writes,
        )
    }
}

/// Exempts only the pods that controllers create, so that a person's pods are still checked.
fn by_condition(bound: &BoundPolicy<'_>, writes: &[&Write]) -> Patch {
    let envelopes = || writes.iter().map(|write| &write.request.envelope);
    let namespaces = envelopes().map(|envelope| quote(&envelope.namespace)).unique().join(", ");
    // The controllers have accounts of their own only with --use-service-account-credentials.
    let users =
        envelopes().map(|envelope| &*envelope.user).chain(["system:kube-controller-manager"]);
    let users = users.map(quote).unique().join(", ");
    let expression = format!(
        "!(has(request.namespace) && request.namespace in [{namespaces}] && request.userInfo.username in [{users}])"
    );

    let before = &bound.policy.spec.match_conditions;
    let is_free = |name: &String| before.iter().all(|condition| condition.name != *name);
    let name = (1..).map(|count| format!("{CONDITION}-{count}")).find(is_free);
    let after = appended(&json!(before), [json!({"name": name, "expression": expression})]);
    let patch = |conditions: Value| json!({"spec": {"matchConditions": conditions}});
    Patch { object: bound.object(), apply: patch(after), undo: patch(json!(before)) }
}

fn by_selectors(object: Object, (field, before): (&str, &Value), writes: &[&Write]) -> Patch {
    let mut namespaces = BTreeSet::new();
    let mut excluded = Vec::new();
    for Write { request, .. } in writes {
        let (group, resource, subresource) = request.parts();
        if request.is_anywhere || ["", "default"].contains(&&*request.envelope.namespace) {
            let resource = format!("{resource}/{subresource}");
            let operations = [request.envelope.operation];
            excluded.push(json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource.trim_end_matches('/')], "operations": operations}));
        } else {
            namespaces.insert(request.envelope.namespace.clone());
        }
    }
    let mut apply = json!({});
    let mut undo = json!({});
    if !namespaces.is_empty() {
        let expressions = &before["namespaceSelector"]["matchExpressions"];
        apply["namespaceSelector"] =
            json!({"matchExpressions": appended(expressions, [not_named(&namespaces)])});
        undo["namespaceSelector"] = json!({"matchExpressions": expressions});
    }
    if !excluded.is_empty() {
        let rules = &before["excludeResourceRules"];
        apply["excludeResourceRules"] = appended(rules, excluded.into_iter().unique());
        undo["excludeResourceRules"] = rules.clone();
    }
    if before.is_null() {
        undo = Value::Null;
    }
    Patch { object, apply: json!({"spec": {field: apply}}), undo: json!({"spec": {field: undo}}) }
}

fn appended(list: &Value, more: impl IntoIterator<Item = Value>) -> Value {
    list.as_array().into_iter().flatten().cloned().chain(more).collect()
}
