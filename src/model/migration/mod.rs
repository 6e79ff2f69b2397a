//! All that the code knows about the forms that earlier releases stored.
//!
//! A twin's state is migrated from format 1 whenever it is read. Everything else opens as it is,
//! since each key that was added later has a default.

#[cfg(test)]
mod tests;

use serde_json::{Map, Value};

use super::annotations::Unreadable;
use super::conditions;

/// Takes the JSON of a twin's state in format 1, and returns the same state in format 2.
///
/// Format 1 had no stage, and stored the mode `standby` as `split`. A guard's twin that was there
/// only for an outage had a key `standby` instead.
pub fn twin_state_from_format_1(text: &str) -> Result<String, Unreadable> {
    let mut state: Map<String, Value> =
        serde_json::from_str(text).map_err(|_| Unreadable::Damaged)?;
    let standby = state.remove("standby").unwrap_or_default();
    let stage = match state.get("madeBy").and_then(Value::as_str) {
        _ if standby == "steppingBack" => "resting",
        Some("rescue") => "rescued",
        Some("guard") if standby.is_object() => "engaged",
        _ => "split",
    };
    if stage != "split" && state.get("mode").is_some_and(|mode| mode == "split") {
        state.insert("mode".into(), "standby".into());
    }
    state.insert("stage".into(), stage.into());
    state.insert("format".into(), 2.into());
    Ok(Value::Object(state).to_string())
}

/// Whether an unsigned condition has the form that `render` printed in release 164ce1d.
///
/// That release gave it the same name as a guard's own. It cannot be migrated, because owners keep
/// it in Git.
pub fn is_old_rendering(condition: &str) -> bool {
    const OPENING: &str = r#"[request.resource.resource + (request.resource.group == "" ? "" : "." + request.resource.group) + (has(request.subResource) && request.subResource != "" ? "/" + request.subResource : "")].exists(resource,
[has(request.namespace) && !(request.resource.group == "" && request.resource.resource == "namespaces") ? request.namespace : ""].exists(ns,"#;
    conditions::excluded_by(condition).starts_with(OPENING)
}
