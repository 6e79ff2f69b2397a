//! The match condition that keeps critical requests from an original, and whose it is.

pub use super::configuration::CONDITION;
use super::{Condition, Entry};
use crate::policy::cel;

/// The condition's name when `render` prints it for an owner to ship.
pub const RENDERED: &str = "webhook-guard-rendered";

/// Ends each condition that we add. Unlike `managedFields`, it survives a backup and a restore.
const SIGNATURE: &str = "\n// Added by webhook-guard, which also removes it. Keep it out of Git.";

pub fn is_guards(name: &str) -> bool {
    [CONDITION, RENDERED].contains(&name)
}

/// The expressions of the conditions that have either of the guard's names, whoever wrote them.
pub fn guard_conditions(entry: &Entry) -> impl Iterator<Item = &str> {
    let ours = entry.match_conditions.iter().filter(|condition| is_guards(&condition.name));
    ours.map(|condition| condition.expression.as_str())
}

pub fn has_condition(entry: &Entry) -> bool {
    guard_conditions(entry).next().is_some()
}

/// Adds, replaces or removes the one named [`CONDITION`].
pub fn set_condition(entry: &mut Entry, expression: Option<String>) {
    let conditions = &mut entry.match_conditions;
    match (conditions.iter().position(|condition| condition.name == CONDITION), expression) {
        (Some(at), Some(expression)) => conditions[at].expression = expression,
        (Some(at), None) => drop(conditions.remove(at)),
        (None, Some(expression)) => conditions.push(Condition::new(CONDITION, expression)),
        (None, None) => {}
    }
}

/// Leaves only the owner's own conditions.
pub fn remove_conditions(entry: &mut Entry) {
    entry.match_conditions.retain(|condition| !is_guards(&condition.name));
}

/// The condition that keeps the requests in `covered` away from the original.
pub fn excluding(covered: &str) -> String {
    format!("!({covered})")
}

/// What a condition keeps away from its entry, whoever wrote it.
pub fn excluded_by(condition: &str) -> String {
    let condition = unsigned(condition);
    let inner = condition.strip_prefix("!(").and_then(|rest| rest.strip_suffix(')'));
    let inner = inner.filter(|inner| cel::is_balanced(inner));
    // The line break keeps a trailing `//` comment in the CEL from swallowing the parenthesis.
    inner.map_or_else(|| format!("!({condition}\n)"), str::to_owned)
}

pub fn signed(condition: &str) -> String {
    format!("{}{SIGNATURE}", unsigned(condition))
}

pub fn unsigned(condition: &str) -> &str {
    let condition = condition.trim();
    condition.strip_suffix(SIGNATURE).unwrap_or(condition)
}

/// The one named [`CONDITION`], unless it says that we added it.
pub fn unsigned_condition(entry: &Entry) -> Option<&str> {
    entry.condition(CONDITION).filter(|text| !text.trim_end().ends_with(SIGNATURE))
}

/// Whether a policy's condition is a copy of one that a guard or `render` wrote.
pub fn is_copy(Condition { name, expression, .. }: &Condition) -> bool {
    is_guards(name) || expression.contains(SIGNATURE.trim_start())
}
