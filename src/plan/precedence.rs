//! Whose settings a twin gets, where a guard, `rescue` or `render` finds one that is there already.

use super::TwinSpec;
use crate::model::Configuration;
use crate::model::conditions::RENDERED;
use crate::model::installation::Installation;
use crate::model::twin_state::{Maker, TwinState};

/// The error says why this spec may not change the twin. A withdrawn twin gets here only once the spec outranks it.
pub fn merged(
    spec: &TwinSpec,
    stored: &TwinState,
    live: &Configuration,
) -> Result<TwinState, String> {
    let replaced = || TwinState {
        inlined: stored.inlined.clone(),
        inline_abandoned: stored.inline_abandoned,
        ..spec.twin_state(stored.token.clone())
    };
    let moved = || TwinState { position: spec.position.clone(), ..stored.clone() };
    let mut next = match (spec.made_by, stored.made_by) {
        _ if stored.withdrawn => replaced(),
        (Maker::Guard, Maker::Guard) if stored.guard != spec.guard => {
            return Err(format!(
                "another guard, {}, protects it; remove it from that guard's list, or run `webhook-guard release`",
                stored.guard.as_deref().unwrap_or_default()
            ));
        }
        (Maker::Guard, Maker::Guard) | (Maker::Rescue, Maker::Rescue) => {
            let is_newer = spec.stamp >= stored.stamp && spec.settings != stored.settings;
            if is_newer { replaced() } else { moved() }
        }
        (Maker::Guard, Maker::Rescue) => replaced(),
        // A guard keeps its twin and its rules, and takes on what `rescue` adds to them.
        (Maker::Rescue, Maker::Guard) => {
            let mut next = moved();
            let asked = &spec.settings.scope;
            let scope = &mut next.settings.scope;
            scope.rescued = asked.rescued.clone();
            scope.starting = asked.starting.clone();
            scope.allowed = asked.allowed.clone();
            scope.installation = asked.installation.clone();
            next
        }
        // Git owns a rendered twin's rules and stage. The guard only fills in its own address and
        // installation.
        (Maker::Guard, Maker::Render) => {
            let mut next = stored.clone();
            next.settings.address = spec.settings.address.clone();
            let mut rendered = live.entries.iter().filter_map(|entry| entry.condition(RENDERED));
            if rendered.any(|condition| Installation::named_in(condition).is_some()) {
                next.settings.scope.installation = spec.settings.scope.installation.clone();
            }
            return Ok(next);
        }
        // The rendered condition stops working if its guard is uninstalled, so `rescue` adds one
        // without that check.
        (Maker::Rescue, Maker::Render) => {
            let mut next = stored.clone();
            next.settings.scope.installation = None;
            return Ok(next);
        }
        (Maker::Render, _) => return Ok(stored.clone()),
    };
    let in_force = next.in_force();
    next.retiring = stored.retiring.iter().cloned().chain([stored.in_force()]).collect();
    next.retiring.retain(|scope| *scope != in_force);
    Ok(next)
}
