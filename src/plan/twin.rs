//! A twin's entries, and what keeps an original from having one.

use itertools::Itertools;

use crate::model::Entry;
use crate::model::annotations::{
    self, Address, ENTRY_PREFIX, LEASE_ENTRY_PREFIX, PathKind, Record,
};
use crate::model::conditions::{RENDERED, has_condition, remove_conditions, set_condition};
use crate::model::timeouts::SET_APART;
use crate::policy::waits::{MAX_TIMEOUT, Timeout};

const MAX_CONDITIONS: usize = 64;
const MAX_NAME: usize = 253;

/// The twin's entries for one of the original's, covering each expression in `covered`.
pub fn entries(
    original: &Entry,
    covered: &[String],
    record: &Record,
    ca_bundle: Option<&str>,
) -> Vec<Entry> {
    let covered = match covered {
        [] => return Vec::new(),
        [one] => one.clone(),
        many => many.iter().map(|expression| format!("({expression})")).join(" ||\n"),
    };
    // A new configuration must promise to act on no dry run. One from before Kubernetes 1.22 need
    // not, so its twin keeps dry runs from the webhook, as the apiserver does.
    let is_legacy =
        original.rest.contains_key("sideEffects") && !original.side_effects().allow_dry_runs();
    let covered = if is_legacy {
        format!("!(has(request.dryRun) && request.dryRun) && ({covered})")
    } else {
        covered
    };
    let path = annotations::path(PathKind::Twin, &record.token, &original.name);
    let (client_config, timeout) = match &record.settings.address {
        Some(address) => {
            let own = Timeout::of_seconds(original.timeout()).whole();
            let wait = own.min(record.settings.max_wait().unwrap_or(MAX_TIMEOUT));
            (address.client_config(&path, ca_bundle), Timeout::seconds_for(wait))
        }
        None => (Address::nowhere().client_config(&path, None), 1),
    };
    let entry = |prefix: &str, expression: String| {
        let mut entry = Entry {
            name: format!("{prefix}{}", original.name),
            client_config: client_config.clone(),
            failure_policy: Some("Ignore".into()),
            timeout_seconds: Some(timeout),
            ..original.clone()
        };
        entry.rest.extend(is_legacy.then(|| ("sideEffects".into(), "NoneOnDryRun".into())));
        if entry.condition(RENDERED).is_some() {
            remove_conditions(&mut entry);
        }
        set_condition(&mut entry, Some(expression));
        entry
    };
    let matcher = original.matcher();
    let mut others = Vec::new();
    let mut apart = Vec::new();
    for ((group, resource), prefix) in SET_APART.into_iter().filter(|(it, _)| matcher.covers(*it)) {
        let is_it = format!(
            r#"request.resource.group == "{group}" && request.resource.resource == "{resource}""#
        );
        let mut own = entry(prefix, format!("{is_it} && ({covered})"));
        // The apiserver then evaluates its condition for no other request.
        own.rest.insert("rules".into(), original.rules_on((group, resource)));
        apart.push(own);
        others.push(format!("!({is_it}) && "));
    }
    let rest = if others.is_empty() { covered } else { format!("{}({covered})", others.concat()) };
    [entry(ENTRY_PREFIX, rest)].into_iter().chain(apart).collect()
}

/// Why an entry cannot be split, with the cure.
pub fn obstacle(entry: &Entry) -> Option<String> {
    let name = &entry.name;
    if !has_condition(entry) && entry.match_conditions.len() >= MAX_CONDITIONS {
        Some(format!(
            "its entry {name} is at the limit of {MAX_CONDITIONS} matchConditions; merge two of them to make room for one more"
        ))
    } else if name.len() + LEASE_ENTRY_PREFIX.len() > MAX_NAME {
        Some(format!(
            "the name of its entry {name} is too long for a twin's; shorten it to {} characters",
            MAX_NAME - LEASE_ENTRY_PREFIX.len()
        ))
    } else {
        None
    }
}

pub fn name_obstacle(name: &str) -> Option<String> {
    let limit = MAX_NAME - annotations::TWIN_SUFFIX.len();
    (name.len() > limit).then(|| format!("its name is too long for a twin's; shorten it to {limit} characters, or use a static route"))
}
