//! The requests that a rescue leaves blocked, and the flags that would free them.

use itertools::Itertools;

use crate::model::Entry;
use crate::model::matching::OperationRule;
use crate::policy::allowance::as_argument;
use crate::text::first_few;

pub struct Ordinary {
    /// Such as `CREATE/UPDATE pods, deployments.apps`.
    pub requests: String,
    /// Such as `--allow drain`.
    pub example: String,
}

impl Ordinary {
    /// `None` where none of these can refuse a request.
    pub fn at<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Option<Self> {
        let closed = entries.into_iter().filter(|entry| !entry.fails_open());
        let rules = Vec::from_iter(closed.flat_map(|entry| entry.matcher().rules));
        let spelled = Vec::from_iter(rules.iter().map(OperationRule::spelled_out));
        let line = |(operations, resources): &(&[String], Vec<String>)| {
            let operations = if operations.iter().any(|operation| operation == "*") {
                "any write of".into()
            } else {
                operations.join("/")
            };
            let is_everything =
                resources.iter().any(|resource| ["*.*", "*.*/*"].contains(&&**resource));
            format!(
                "{operations} {}",
                if is_everything { "any resource".into() } else { first_few(resources, 3) }
            )
        };
        let lines = Vec::from_iter(spelled.iter().map(line).unique());
        let exact = spelled
            .iter()
            .flat_map(|(_, resources)| resources)
            .filter(|resource| !resource.contains('*'));
        let example = match exact.min_by_key(|resource| *resource != "pods/eviction") {
            Some(resource) if resource == "pods/eviction" => "drain".into(),
            Some(resource) => as_argument(&format!("resource={resource}")),
            None => "user=NAME,namespace=NAME".into(),
        };
        let more = if lines.len() > 3 { "; and more" } else { "" };
        let requests = lines.iter().take(3).join("; ") + more;
        (!lines.is_empty()).then(|| Self { requests, example: format!("--allow {example}") })
    }
}
