//! What counts as an outage in the record, from the guard's view and the apiserver's. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

use crate::audit::outages::Fault;
use crate::audit::record::{earlier, later};
use crate::backend::Failure;
use crate::controller::{ClusterStatus, View};
use crate::plan::State;
use crate::route_name::RouteName;
use crate::telemetry::Reason;

pub struct FaultWatch {
    started: Timestamp,
    was_reached: bool,
}

/// A route that the guard itself finds down.
pub struct Down {
    pub route: RouteName,
    pub failure: Failure,
    pub since: Timestamp,
}

/// How long the guard's test call can take to show that the apiserver no longer reaches it.
const CANARY_LAG: Duration = Duration::from_secs(15);

impl FaultWatch {
    pub fn new(started: Timestamp) -> Self {
        Self { started, was_reached: false }
    }

    /// Returns a fault for each webhook and cause. The apiserver's count of failed calls is
    /// ignored, since a tenant can raise it. `servers` has each route's host and port.
    pub fn webhooks(
        down: Vec<Down>,
        servers: &BTreeMap<RouteName, String>,
        cluster: &ClusterStatus,
        now: Timestamp,
    ) -> Vec<Fault> {
        let seen_as = |state| cluster.apiserver.iter().filter(move |view| view.state == state);
        let fault = |route: &RouteName, since, why, reason| {
            let webhook = route.configuration().to_owned();
            let is_engaged = cluster
                .protection
                .iter()
                .any(|protection| protection.engaged && protection.configuration == webhook);
            Fault { webhook, since, why, reason, is_engaged }
        };
        // A webhook that only the apiserver can call is working.
        let down =
            down.iter().filter(|down| seen_as(View::Alone).all(|view| view.route != down.route));
        let mut found = Vec::from_iter(down.map(|Down { route, failure, since }| {
            (route, fault(route, *since, failure.to_string(), Some(kind(failure))))
        }));
        for view in seen_as(View::Unreachable) {
            if found.iter().all(|(_, known)| known.webhook != view.route.configuration()) {
                let why = view.cause.clone().unwrap_or_default();
                found.push((&view.route, fault(&view.route, now, why, None)));
            }
        }
        // One server often has many configurations. Only those that can be bypassed need an outage each.
        let is_protected = |fault: &Fault| {
            let mut own = cluster
                .protection
                .iter()
                .filter(|protection| protection.configuration == fault.webhook);
            own.any(|protection| protection.state != State::Observed)
        };
        found.sort_by_key(|(route, fault)| (!is_protected(fault), *route));
        let mut faults = Vec::new();
        let mut named = BTreeSet::new();
        for (route, fault) in found {
            let server = servers.get(route).map_or(route.as_str(), String::as_str);
            if named.insert(server) || is_protected(&fault) {
                faults.push(fault);
            }
        }
        faults
            .into_iter()
            .unique_by(|fault| (fault.webhook.clone(), fault.reason.clone()))
            .collect()
    }

    /// Since when the apiserver has not reached the guard.
    pub fn unreached(&mut self, cluster: &ClusterStatus, now: Timestamp) -> Option<Timestamp> {
        self.was_reached |= cluster.reachable == Some(true);
        let since = if self.was_reached {
            earlier(now, CANARY_LAG)
        } else {
            // A new replica counts as unreached until its first test call returns, so give it time.
            Some(self.started).filter(|started| now > later(*started, 2 * CANARY_LAG))?
        };
        let is_lost = cluster.reachable == Some(false) && !cluster.released;
        is_lost.then_some(since)
    }
}

fn kind(failure: &Failure) -> String {
    match failure.reason() {
        // A pod that is killed resets its connections, and then refuses new ones.
        Reason::Reset => Reason::Connect,
        reason => reason,
    }
    .as_ref()
    .into()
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
            let down = Vec::from_iter(is_down.then(|| Down {
                route: "hook/validating/e".into(),
                failure: Failure::TooLarge,
                since: at(1),
            }));
            let faults =
                FaultWatch::webhooks(down, &BTreeMap::new(), &cluster(view, engaged, true), at(2));
            assert_eq!(faults.len(), usize::from(is_outage), "{is_down} {view} {engaged}");
        }
    }

    #[test]
    fn a_start_is_no_loss_of_reach_unless_it_lasts() {
        let mut watch = FaultWatch::new(at(0));
        let mut since =
            |reachable, now| watch.unreached(&cluster("reaches", false, reachable), at(now));
        let seen = [since(false, 3), since(false, 31), since(true, 40), since(false, 100)];
        assert_eq!(seen, [None, Some(at(0)), None, Some(at(85))]);
    }
}
