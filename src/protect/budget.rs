//! The time that all twins together may cost a caller while the guard hangs.
//!
//! A request waits for each mutating entry in turn, then for the slowest validating one.

use std::collections::BTreeSet;

use super::marks::LEASE_ENTRY_PREFIX;
use super::twin::{LEASES, covers};
use crate::admission::Phase;
use crate::k8s::{Configuration, Key};

/// At 5s the scheduler and the controller-manager lose their elections.
pub const LEASE_SECONDS: u32 = 4;
/// At 10s a kubelet gives up, and a new node never becomes Ready.
const NODE_SECONDS: u32 = 8;
/// The apiserver ends any write at 34s.
const OTHER_SECONDS: u32 = 25;

/// Twins that go over a budget even at one second each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overrun {
    pub twins: BTreeSet<Key>,
    pub text: String,
}

/// Shortens timeouts until each resource's budget holds. The result does not depend on their order.
pub fn fit(twins: &mut [&mut Configuration]) -> Vec<Overrun> {
    let entries = || {
        twins.iter().enumerate().flat_map(|(t, twin)| {
            twin.entries.iter().enumerate().map(move |(e, entry)| (t, e, entry))
        })
    };
    let named: BTreeSet<_> = entries()
        .flat_map(|(.., entry)| entry.resources())
        .chain([LEASES, ("", "nodes")])
        .collect();
    let (mut caps, mut overruns) = (Vec::new(), Vec::new());
    for resource in named {
        let budget = match resource {
            LEASES => LEASE_SECONDS,
            ("", "nodes") => NODE_SECONDS,
            _ => OTHER_SECONDS,
        };
        let called: Vec<_> = entries()
            .filter(|(.., entry)| {
                entry.name.starts_with(LEASE_ENTRY_PREFIX) == (resource == LEASES)
                    && covers(entry, resource)
            })
            .collect();
        let phases: Vec<_> =
            called.iter().map(|(t, _, entry)| (twins[*t].key.phase, entry.timeout())).collect();
        let total = |cap: u32| {
            let of = |phase| {
                phases
                    .iter()
                    .filter(move |(its, _)| *its == phase)
                    .map(move |(_, timeout)| cap.min(*timeout))
            };
            of(Phase::Mutating).sum::<u32>() + of(Phase::Validating).max().unwrap_or(0)
        };
        let cap = (1..=30).rev().find(|cap| total(*cap) <= budget).unwrap_or(1);
        caps.extend(called.iter().map(|(t, e, _)| (*t, *e, cap)));
        if total(cap) > budget {
            overruns.push(Overrun {
                twins: called.iter().map(|(t, ..)| twins[*t].key.clone()).collect(),
                text: format!(
                    "a hung guard would hold each write of {} for {}s, over the time budget of {budget}s, even at 1s a twin; narrow these webhooks' rules, or protect fewer mutating ones",
                    resource.1,
                    total(cap)
                ),
            });
        }
    }
    for (t, e, cap) in caps {
        let entry = &mut twins[t].entries[e];
        entry.timeout_seconds = Some(entry.timeout().min(cap));
    }
    overruns
}

#[cfg(test)]
mod tests {
    use Phase::{Mutating, Validating};
    use serde_json::json;

    use super::*;

    /// Twins that each ask for 30s on one resource: the timeouts that they get, and the overruns.
    fn fitted((group, resource): (&str, &str), phases: &[Phase]) -> (Vec<u32>, Vec<Overrun>) {
        let name = if (group, resource) == LEASES { LEASE_ENTRY_PREFIX } else { "e" };
        let entry = json!({"name": name, "timeoutSeconds": 30, "rules": [{"apiGroups": [group], "resources": [resource]}]});
        let twin = |(at, phase): (usize, &Phase)| Configuration {
            entries: vec![serde_json::from_value(entry.clone()).unwrap()],
            ..Configuration::new(Key { phase: *phase, name: at.to_string() })
        };
        let mut twins: Vec<_> = phases.iter().enumerate().map(twin).collect();
        let overruns = fit(&mut twins.iter_mut().collect::<Vec<_>>());
        (twins.iter().map(|twin| twin.entries[0].timeout()).collect(), overruns)
    }

    #[test]
    fn leases_get_4_seconds_nodes_8_and_the_rest_25() {
        for (resource, seconds) in [(LEASES, 4), (("", "nodes"), 8), (("", "pods"), 25)] {
            assert_eq!(fitted(resource, &[Mutating]), (vec![seconds], Vec::new()));
        }
    }

    #[test]
    fn mutating_twins_add_up_and_validating_ones_run_together() {
        assert_eq!(fitted(("", "nodes"), &[Validating; 3]).0, [8; 3]);
        assert_eq!(fitted(("", "nodes"), &[Mutating; 3]).0, [2; 3]);
        assert_eq!(fitted(("", "nodes"), &[Mutating, Validating, Validating]).0, [4; 3]);
    }

    #[test]
    fn an_overrun_is_reported_only_where_a_second_each_does_not_fit() {
        assert_eq!(fitted(LEASES, &[Mutating; 4]), (vec![1; 4], Vec::new()));
        let (timeouts, overruns) = fitted(LEASES, &[Mutating; 5]);
        assert_eq!((timeouts, overruns.len(), overruns[0].twins.len()), (vec![1; 5], 1, 5));
    }
}
