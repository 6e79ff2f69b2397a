//! Finds an override that can never apply, since the denials that it names do not pass the guard.

use std::sync::Arc;

use crate::audit::webhook_of;
use crate::controller::ClusterStatus;
use crate::model::Route;
use crate::model::annotations::Mode;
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
    for route in
        routes.iter().filter(|route| it.routes.is_empty() || it.routes.contains(&route.name))
    {
        // A static route sees every request.
        let phase = route.phase.filter(|_| route.name.contains('/'));
        if phase.is_none() && !route.mounts.is_empty() {
            return None;
        }
        let mut all = cluster.iter().flat_map(|it| &it.protection);
        let protection =
            all.find(|it| it.configuration == webhook_of(&route.name) && it.kind == phase);
        why = match protection
            .and_then(|it| if it.fallbacks.is_empty() { it.mode } else { Some(Mode::Standby) })
        {
            None | Some(Mode::Observe) => {
                "the webhook is only observed, so no request passes the guard; set its mode to split or inline"
            }
            Some(Mode::Standby) => {
                "under standby, a working webhook's denials do not pass the guard; set its mode to split or inline"
            }
            Some(Mode::Split) if !route.mounts.iter().any(|mount| it.overlaps(&mount.rules)) => {
                "under split, only critical requests pass the guard, and it matches none; add a critical rule for them, or set the mode to inline"
            }
            Some(Mode::Split | Mode::Inline) => return None,
        };
    }
    Some(why.into())
}
