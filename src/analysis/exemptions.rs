//! `doctor -o patch`: the selectors and conditions that make a cluster safe with no guard.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::drill::guard::Guard;
use super::drill::webhook_cycles;
use super::hook::{self, EXEMPTION, Hook};
use super::requests::Request;
use super::{Context, Criteria, Survey, scope};
use crate::model::coverage::Coverage;
use crate::model::selector::not_named;
use crate::model::{Key, Snapshot, kind};

/// A strategic merge patch for each configuration that needs one.
pub fn patches(snapshot: &Snapshot, criteria: &Criteria) -> BTreeMap<Key, Value> {
    let context = Context::new(snapshot, criteria);
    let coverage = Coverage { policy: criteria.policy.clone(), ..Coverage::default() };
    let risky = Survey::of(snapshot, &coverage).risky;
    let webhooks = webhook_cycles::webhooks(&context);
    let rings = webhook_cycles::find(&context, &webhooks, &Guard::new(snapshot, Some(&coverage)));

    let mut entries = BTreeMap::<Key, Vec<Value>>::new();
    for hook in context.hooks.iter().filter(|hook| !hook.is_twin && !hook.is_platforms_own) {
        let is_member = |member: &&Hook| std::ptr::eq(*member, hook);
        let peers = rings.iter().filter(|(members, _)| members.iter().any(is_member));
        let peers = Vec::from_iter(peers.flat_map(|(members, _)| members).copied());
        // An entry that fails open needs a patch only if the timeouts add up to more than a caller
        // waits.
        if hook.fails_closed() || risky.contains(&hook.key()) {
            let patch = entry_patch(&context, hook, &peers);
            entries.entry(hook.key()).or_default().extend(patch);
        }
    }
    entries.retain(|_, entries| !entries.is_empty());
    let patch = |(key, entries): (Key, Vec<Value>)| {
        let patch = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind(key.phase),
            "metadata": {"name": key.name},
            "webhooks": entries,
        });
        (key, patch)
    };
    entries.into_iter().map(patch).collect()
}

/// `peers` are the webhooks with which it forms a cycle, each blocking another's pods.
fn entry_patch(context: &Context<'_>, hook: &Hook, peers: &[&Hook]) -> Option<Value> {
    // Only the selectors count, because the guard's condition is removed along with the guard.
    let is_gated = |request: &&Request| {
        hook.selects(context.snapshot, request) && scope::labelled(context, hook, request).is_some()
    };
    let has_own_namespace = |request: &&Request| {
        !request.is_anywhere && !["", "default"].contains(&&*request.envelope.namespace)
    };
    let (namespaced, others): (Vec<_>, Vec<_>) =
        context.requests.iter().filter(is_gated).partition(has_own_namespace);

    let mut namespaces =
        BTreeSet::from_iter(namespaced.iter().map(|request| request.envelope.namespace.clone()));
    let services = peers.iter().copied().chain([hook]).filter_map(Hook::service);
    let gated = services.filter(|service| {
        hook.fails_closed() && scope::service_gate(context, hook, service).is_some()
    });
    namespaces
        .extend(gated.map(|service| service.namespace.clone()).filter(|name| name != "default"));

    let mut patch = json!({"name": hook.entry.name});
    if !namespaces.is_empty() {
        // A patch replaces the whole selector, so start from the current one.
        let mut selector = hook.entry.rest.get("namespaceSelector").cloned().unwrap_or(json!({}));
        let mut expressions = selector["matchExpressions"].as_array().cloned().unwrap_or_default();
        expressions.push(not_named(&namespaces));
        selector["matchExpressions"] = expressions.into();
        patch["namespaceSelector"] = selector;
    }
    let expression = hook::exemption_for(&hook.entry, &context.rules);
    let needs_condition =
        !others.is_empty() && hook.entry.condition(EXEMPTION) != Some(&expression);
    if needs_condition {
        patch["matchConditions"] = json!([{"name": EXEMPTION, "expression": expression}]);
    }
    (needs_condition || !namespaces.is_empty()).then_some(patch)
}
