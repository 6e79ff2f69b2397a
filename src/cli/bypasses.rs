//! A bypass as a row of a table, for `status` and `report`.

use crate::audit::{Entry, Recheck};
use crate::telemetry::RecheckResult;

/// The webhook's verdict on the bypassed request, or why there is none.
pub fn verdict(entry: &Entry) -> String {
    let unasked =
        || format!("- ({})", if entry.dry_run { "a dry run" } else { entry.outcome.as_ref() });
    entry.recheck.as_ref().map_or_else(unasked, recheck)
}

pub fn recheck(Recheck { result, detail, .. }: &Recheck) -> String {
    match (result, detail) {
        (None, _) => "pending".into(),
        (Some(RecheckResult::Mutated), _) => "mutated: it lacks the webhook's changes".into(),
        (Some(result), Some(detail)) => format!("{}: {detail}", result.as_ref()),
        (Some(result), None) => result.as_ref().into(),
    }
}

/// The configuration's name, and whether it is the mutating or the validating one.
pub fn webhook(entry: &Entry) -> String {
    match entry.subject.route.phase() {
        Some(phase) => format!("{} ({})", entry.subject.webhook(), phase.as_str()),
        None => entry.subject.route.to_string(),
    }
}
