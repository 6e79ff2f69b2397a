//! A twin's entries, and what keeps an original from having one.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::model::annotations::{self, Address, PathKind};
use crate::model::conditions::{RENDERED, has_condition, remove_conditions, set_condition};
use crate::model::stage::{Path, Stage};
use crate::model::timeouts::SET_APART;
use crate::model::twin_entry::Part;
use crate::model::twin_state::{Scope, TwinState};
use crate::model::{ClientConfig, Entry};
use crate::policy::waits::{MAX_TIMEOUT, Timeout};
use crate::policy::{Pattern, Patterns};

const MAX_CONDITIONS: usize = 64;
const MAX_NAME: usize = 253;

/// The twin's entries for one of the original's, covering each expression in `covered`.
pub fn entries(
    original: &Entry,
    covered: &[String],
    twin_state: &TwinState,
    ca_bundle: Option<&str>,
) -> Vec<Entry> {
    let covered = match covered {
        [] => return Vec::new(),
        [one] => one.clone(),
        many => many.iter().map(|expression| format!("({expression})")).join(" ||\n"),
    };
    // The apiserver sends no dry run to an entry that may have side effects, so the twin must not
    // either.
    let covered = if is_legacy(original) {
        format!("!(has(request.dryRun) && request.dryRun) && ({covered})")
    } else {
        covered
    };
    let (client_config, timeout) = destination(original, twin_state, ca_bundle);
    let template = Entry {
        client_config,
        failure_policy: Some("Ignore".into()),
        timeout_seconds: Some(timeout),
        ..original.clone()
    };
    // Where no rule picks out a cold start's requests, all requests share one time budget, as in a split.
    let lifeline = &twin_state.settings.lifeline;
    if twin_state.position.stage == Stage::Split || lifeline.rules.list.is_empty() {
        return by_resource(&template, Part::Main, &covered);
    }
    let scope = twin_state.in_force();
    let is_lifeline_alone = scope.is_lifeline() && covered == scope.cel_for(original);
    let in_lifeline = Scope { rules: lifeline.rules.clone(), per_entry: true, ..Scope::default() }
        .cel_for(original);
    let is_budgeted =
        lifeline.entries.contains(&original.name) || twin_state.is_budgeted(&original.name);
    if !is_budgeted || in_lifeline == "false" {
        return vec![part(&template, Part::Main, covered)];
    }
    let confined = confined(template.clone(), lifeline.rules.within.as_ref());
    if is_lifeline_alone {
        return by_resource(&confined, Part::Lifeline, &covered);
    }
    let main = part(&template, Part::Main, format!("!({in_lifeline}) &&\n({covered})"));
    let rest = by_resource(&confined, Part::Lifeline, &format!("({in_lifeline}) &&\n({covered})"));
    [main].into_iter().chain(rest).collect()
}

/// Whom the twin calls for this entry, and its timeout before the time budget.
fn destination(
    original: &Entry,
    twin_state: &TwinState,
    ca_bundle: Option<&str>,
) -> (ClientConfig, u32) {
    let path = annotations::path(PathKind::Twin, &twin_state.token, &original.name);
    match (twin_state.path(&original.name), &twin_state.settings.address) {
        (Path::Direct, _) => (original.client_config.clone(), original.timeout()),
        (Path::Guard, Some(address)) => {
            let own = Timeout::of_seconds(original.timeout()).whole();
            let wait = own.min(twin_state.settings.max_wait().unwrap_or(MAX_TIMEOUT));
            (address.client_config(&path, ca_bundle), Timeout::seconds_for(wait))
        }
        (Path::Guard | Path::Nowhere, _) => (Address::nowhere().client_config(&path, None), 1),
    }
}

/// The entry `rest`, and one each for the leases and the nodes that `covered` holds.
fn by_resource(template: &Entry, rest: Part, covered: &str) -> Vec<Entry> {
    let matcher = template.matcher();
    let mut others = String::new();
    let mut apart = Vec::new();
    for ((group, resource), kind) in
        SET_APART.into_iter().filter(|(resource, _)| matcher.covers(*resource))
    {
        let is_resource = format!(
            r#"request.resource.group == "{group}" && request.resource.resource == "{resource}""#
        );
        let mut own = part(template, kind, format!("{is_resource} && ({covered})"));
        // The apiserver then evaluates its condition for no other request.
        own.rest.insert("rules".into(), template.rules_on((group, resource)));
        apart.push(own);
        others += &format!("!({is_resource}) && ");
    }
    let expression =
        if others.is_empty() { covered.to_owned() } else { format!("{others}({covered})") };
    [part(template, rest, expression)].into_iter().chain(apart).collect()
}

fn part(template: &Entry, part: Part, expression: String) -> Entry {
    let mut entry =
        Entry { name: format!("{}{}", part.prefix(), template.name), ..template.clone() };
    if is_legacy(template) {
        entry.rest.insert("sideEffects".into(), "NoneOnDryRun".into());
    }
    if entry.condition(RENDERED).is_some() {
        remove_conditions(&mut entry);
    }
    set_condition(&mut entry, Some(expression));
    entry
}

/// With a selector, the apiserver evaluates this entry's condition for no tenant's request.
fn confined(mut entry: Entry, within: Option<&Patterns>) -> Entry {
    let is_exact = |within: &&Patterns| within.iter().all(|name| name.prefix().is_none());
    if let Some(within) = within.filter(is_exact) {
        let names = Vec::from_iter(within.iter().map(Pattern::as_str));
        let own = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": names});
        let selector = entry.rest.get("namespaceSelector").and_then(Value::as_object);
        let mut selector = selector.cloned().unwrap_or_default();
        let theirs =
            selector.get("matchExpressions").and_then(Value::as_array).into_iter().flatten();
        let all = theirs.cloned().chain([own]).collect();
        selector.insert("matchExpressions".into(), all);
        entry.rest.insert("namespaceSelector".into(), selector.into());
    }
    entry
}

/// Whether the entry may act on a dry run. Only one from before Kubernetes 1.22 can say so, and a
/// twin cannot copy that.
fn is_legacy(original: &Entry) -> bool {
    original.rest.contains_key("sideEffects") && !original.side_effects().allow_dry_runs()
}

/// Why an entry cannot be split, with the cure.
pub fn obstacle(entry: &Entry) -> Option<String> {
    let name = &entry.name;
    if !has_condition(entry) && entry.match_conditions.len() >= MAX_CONDITIONS {
        Some(format!(
            "its entry {name} is at the limit of {MAX_CONDITIONS} matchConditions; merge two of them to make room for one more"
        ))
    } else if name.len() + Part::Leases.prefix().len() > MAX_NAME {
        Some(format!(
            "the name of its entry {name} is too long for the guard's fail-open copy; shorten it to {} characters",
            MAX_NAME - Part::Leases.prefix().len()
        ))
    } else {
        None
    }
}

pub fn name_obstacle(name: &str) -> Option<String> {
    let limit = MAX_NAME - annotations::TWIN_SUFFIX.len();
    (name.len() > limit).then(|| format!("its name is too long for the guard's fail-open copy; shorten it to {limit} characters, or use a static route"))
}
