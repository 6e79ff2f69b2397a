//! The time that all twins together may cost a caller while the guard hangs.
//!
//! A request waits for each mutating entry in turn, then for the slowest validating one.

use std::collections::BTreeSet;

use super::marks::LEASE_ENTRY_PREFIX;
use super::twin::{LEASES, covers};
use crate::admission::Phase;
use crate::k8s::{Configuration, Key};

/// At 5s the scheduler and the controller-manager lose their elections.
const LEASE_SECONDS: u32 = 4;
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
