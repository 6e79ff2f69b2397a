//! Finds an override that can never apply, since the denials that it names do not pass the guard.

use std::sync::Arc;

use crate::controller::ClusterStatus;
use crate::model::Route;
use crate::model::stage::Stage;
use crate::model::standby::FallbackReason;
use crate::model::twin_state::Mode;
use crate::policy::Override;

pub fn why(
    it: &Override,
    routes: &[Arc<Route>],
    cluster: Option<&ClusterStatus>,
) -> Option<String> {
    let mut why = if it.routes.is_empty() {
        "the guard has no route"
    } else {
        "none of its routes exists; `status` lists those that do"
    };
    for route in routes.iter().filter(|route| it.is_for_route(&route.name)) {
        // A static route sees every request.
        let phase = route.name.phase();
        if phase.is_none() && !route.mounts.is_empty() {
            return None;
        }
        let mut all = cluster.iter().flat_map(|cluster| &cluster.protection);
        let protection = all.find(|listed| {
            listed.configuration == route.name.configuration() && listed.kind == phase
        });
        let is_inline = protection.is_some_and(|listed| {
            listed.mode == Some(Mode::Inline) && listed.stage == Some(Stage::Split)
        });
        why = match protection {
            _ if protection
                .and_then(|listed| listed.mode)
                .is_none_or(|mode| mode == Mode::Observe) =>
            {
                "the webhook is only observed, so no request passes the guard; name it under `protect`"
            }
            Some(it) if it.fallbacks.contains(&FallbackReason::CannotCall) => {
                "the guard cannot call the webhook, so its denials do not pass the guard"
            }
            _ if !is_inline && !route.mounts.iter().any(|mount| it.overlaps(&mount.rules)) => {
                "only critical requests pass the guard, and it matches none; add a critical rule for them, or set the mode to inline"
            }
            _ => return None,
        };
    }
    Some(why.into())
}
