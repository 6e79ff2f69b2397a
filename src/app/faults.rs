//! What counts as an outage in the record, from the guard's view and the apiserver's. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use crate::audit::outages::Fault;
use crate::audit::record::{earlier, later};
use crate::audit::webhook_of;
use crate::controller::{ClusterStatus, View};

pub struct FaultWatch {
    started: Timestamp,
    was_reached: bool,
}

/// A route, why it fails, and since when.
pub type Down = (String, String, Timestamp);

/// How late a lost canary can show that the apiserver does not reach the guard.
const CANARY_LAG: Duration = Duration::from_secs(15);

impl FaultWatch {
    pub fn new(started: Timestamp) -> Self {
        Self { started, was_reached: false }
    }

    /// By webhook, given the routes that the guard itself finds `down`. The apiserver's count of failed
    /// calls is no outage, since a tenant can raise it.
    pub fn webhooks(
        mut down: Vec<Down>,
        cluster: &ClusterStatus,
        now: Timestamp,
    ) -> BTreeMap<String, Fault> {
        let seen_as = |state| {
            let views = cluster.apiserver.iter().filter(move |it| it.state == state);
            views.map(move |it| (it.route.clone(), it.cause.clone().unwrap_or_default(), now))
        };
        let is_engaged = |route: &str| {
            cluster.protection.iter().any(|it| it.engaged && it.configuration == webhook_of(route))
        };
        // A webhook that only the apiserver can call is working.
        down.retain(|it| seen_as(View::Alone).all(|alone| alone.0 != it.0));
        down.extend(seen_as(View::Unreachable));
        let mut faults = BTreeMap::new();
        for (route, why, since) in down {
            let fault = Fault { since, why, is_engaged: is_engaged(&route) };
            faults.entry(webhook_of(&route).into()).or_insert(fault);
        }
        faults
    }

    /// That of the path from the apiserver to the guard.
    pub fn unreached(&mut self, cluster: &ClusterStatus, now: Timestamp) -> Option<Fault> {
        self.was_reached |= cluster.reachable == Some(true);
        let since = if self.was_reached {
            earlier(now, CANARY_LAG)
        } else {
            // Every replica starts unreached, until its first canary is back.
            Some(self.started).filter(|it| now > later(*it, 2 * CANARY_LAG))?
        };
        let is_lost = cluster.reachable == Some(false) && !cluster.released;
        is_lost.then_some(Fault { since, why: String::new(), is_engaged: false })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn cluster(view: &str, engaged: bool, reachable: bool) -> ClusterStatus {
        let protection = json!({"configuration": "hook", "state": "protected", "why": "", "warnings": [], "engaged": engaged});
        let apiserver = json!({"route": "hook/validating/e", "state": view});
        serde_json::from_value(json!({"reachable": reachable, "problems": [], "protection": [protection], "apiserver": [apiserver]})).unwrap()
    }

    #[test]
    fn failed_calls_are_no_outage_even_once_engaged_and_nor_is_a_webhook_that_only_the_apiserver_can_call()
     {
        for (is_down, view, engaged, is_outage) in [
            (true, "alone", false, false),
            (false, "failing", true, false),
            (true, "failing", true, true),
            (false, "unreachable", false, true),
        ] {
            let down = Vec::from_iter(
                is_down.then(|| ("hook/validating/e".into(), "refused".into(), at(1))),
            );
            let faults = FaultWatch::webhooks(down, &cluster(view, engaged, true), at(2));
            assert_eq!(faults.contains_key("hook"), is_outage, "{is_down} {view} {engaged}");
        }
    }

    #[test]
    fn a_start_is_no_loss_of_reach_unless_it_lasts() {
        let mut watch = FaultWatch::new(at(0));
        let mut since = |reachable, now| {
            watch.unreached(&cluster("reaches", false, reachable), at(now)).map(|it| it.since)
        };
        let seen = [since(false, 3), since(false, 31), since(true, 40), since(false, 100)];
        assert_eq!(seen, [None, Some(at(0)), None, Some(at(85))]);
    }
}
