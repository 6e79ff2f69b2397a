//! What to do about a denial loop. The known cases are data, in `cures.yaml`.

use std::sync::LazyLock;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::json;

use super::Subject;
use crate::admission::Denial;
use crate::policy::Patterns;
use crate::shell::shell_word;
use crate::text::{digest, embedded, printable};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KnownDenial {
    resources: Option<Patterns>,
    denial: String,
    advice: String,
}

static KNOWN: LazyLock<Vec<KnownDenial>> = LazyLock::new(|| embedded(include_str!("cures.yaml")));

pub(super) fn known(resource: &str, denial: &Denial) -> Option<&'static KnownDenial> {
    KNOWN.iter().find(|known| {
        known.resources.as_ref().is_none_or(|resources| resources.matches(resource))
            && denial.contains(&known.denial)
    })
}

impl KnownDenial {
    pub fn advice(&self, subject: &Subject) -> String {
        let flag = match subject.user.strip_prefix("system:serviceaccount:") {
            Some(account) => format!("--serviceaccount={account}"),
            None => format!("--user={}", subject.user),
        };
        let advice = self.advice.trim_end().replace("{id}", &id(subject));
        advice.replace("{subject}", &shell_word(&flag))
    }
}

/// Suggests an override that matches only this loop. `steady` is text that all of its denials
/// contain.
pub(super) fn ready_override(subject: &Subject, steady: &str, now: Timestamp) -> Option<String> {
    let mut rule = json!({
        "users": Patterns::exactly([&*subject.user])?,
        "resources": Patterns::exactly([&*subject.resource])?,
        "operations": [subject.operation],
    });
    if !subject.namespace.is_empty() {
        rule["namespaces"] = json!(Patterns::exactly([&*subject.namespace])?);
    }
    if steady.trim().len() < 4 || printable(steady) != steady {
        return None;
    }
    let tomorrow = now.checked_add(SignedDuration::from_hours(24)).ok()?;
    // JSON is YAML too, and keeps every name and text a string.
    Some(format!(
        "Warning: an override admits what the webhook refuses. Find out why it does; if the denial is wrong, add this to the config, and it will lapse in a day:\n  overrides:\n    - name: loop-{}\n      routes: {}\n      match: {rule}\n      denial: {}\n      expires: \"{}\"",
        id(subject),
        json!([subject.route]),
        json!(steady),
        tomorrow.strftime("%Y-%m-%dT%H:00:00Z"),
    ))
}

fn id(subject: &Subject) -> String {
    digest(&format!("{} {}", subject.user, subject.resource), 6)
}
