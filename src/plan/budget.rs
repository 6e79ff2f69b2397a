//! The time that all twins together may cost a caller while what they call hangs.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::model::timeouts::{self, LEASES, NODES, Wait};
use crate::model::twin_entry::Part;
use crate::model::twin_state::TwinState;
use crate::model::{Configuration, Key};

/// Twins that go over a budget even at one second each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overrun {
    pub twins: BTreeSet<Key>,
    pub text: String,
}

/// The requests that a twin's entry takes. No request meets both of the first two for one original.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Lifeline,
    Others,
    Both,
}

/// Shortens timeouts until each resource's budget holds. The result does not depend on their order.
pub fn fit<'a>(
    twins: impl Iterator<Item = (&'a mut Configuration, Option<&'a TwinState>)>,
) -> Vec<Overrun> {
    let mut entries = Vec::new();
    for (twin, twin_state) in twins {
        let Configuration { key, entries: own, .. } = twin;
        let parts: BTreeSet<_> = own.iter().map(|entry| entry.name.clone()).collect();
        for entry in own {
            let traffic = match Part::of(&entry.name) {
                Some((Part::Main, name))
                    if twin_state.is_some_and(|state| !state.is_budgeted(name)) =>
                {
                    continue;
                }
                Some((Part::Main, name))
                    if parts.contains(&format!("{}{name}", Part::Lifeline.prefix())) =>
                {
                    Traffic::Others
                }
                Some((Part::Lifeline, _)) => Traffic::Lifeline,
                _ => Traffic::Both,
            };
            entries.push((&*key, (entry.matcher(), traffic), entry));
        }
    }
    let named = || entries.iter().flat_map(|(_, (matcher, _), _)| matcher.resources());
    // Two wildcards can overlap on a resource that neither rule names, such as `*`/deployments and
    // apps/`*`.
    let in_any_group: Vec<_> =
        named().filter(|(group, _)| *group == "*").map(|(_, resource)| resource).collect();
    let whole_groups = named().filter(|(_, resource)| *resource == "*").map(|(group, _)| group);
    let named = named().chain(whole_groups.cartesian_product(in_any_group));
    let mut caps = Vec::new();
    let mut overruns = Vec::new();
    let resources = named.chain([LEASES, NODES]).collect::<BTreeSet<_>>();
    for (resource, callers) in
        resources.into_iter().cartesian_product([Traffic::Lifeline, Traffic::Others])
    {
        let is_called = |at: &usize| {
            let (_, (matcher, traffic), entry) = &entries[*at];
            [callers, Traffic::Both].contains(traffic)
                && timeouts::is_entry_for(entry, resource)
                && matcher.covers(resource)
        };
        let called: Vec<_> = (0..entries.len()).filter(is_called).collect();
        let total = |cap: u32| {
            Wait::of(called.iter().map(|at| (entries[*at].0.phase, &*entries[*at].2)), cap).total()
        };
        let budget = timeouts::budget(resource);
        let cap = (1..=30).rev().find(|cap| total(*cap) <= budget).unwrap_or(1);
        caps.extend(called.iter().map(|at| (*at, cap)));
        if total(cap) > budget {
            overruns.push(Overrun {
                twins: called.iter().map(|at| entries[*at].0.clone()).collect(),
                text: format!(
                    "a hang would hold each write of {} for {}s, over the time budget of {budget}s, even at 1s for each webhook; narrow these webhooks' rules, or protect fewer mutating ones",
                    resource.1,
                    total(cap)
                ),
            });
        }
    }
    for (at, cap) in caps {
        let (.., entry) = &mut entries[at];
        entry.timeout_seconds = Some(entry.timeout().min(cap));
    }
    overruns.dedup();
    overruns
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admission::Phase::{self, Mutating, Validating};

    /// Twins that each ask for 30s on one resource: the timeouts that they get, and the overruns.
    fn fitted((group, resource): (&str, &str), phases: &[Phase]) -> (Vec<u32>, Vec<Overrun>) {
        fitted_with("Never", (group, resource), phases)
    }

    fn fitted_with(
        policy: &str,
        (group, resource): (&str, &str),
        phases: &[Phase],
    ) -> (Vec<u32>, Vec<Overrun>) {
        let apart = timeouts::SET_APART.iter().find(|(apart, _)| *apart == (group, resource));
        let name = apart.map_or("e", |(_, part)| part.prefix());
        let entry = json!({"name": name, "reinvocationPolicy": policy, "timeoutSeconds": 30, "rules": [{"apiGroups": [group], "resources": [resource]}]});
        let twin = |(at, phase): (usize, &Phase)| Configuration {
            entries: vec![serde_json::from_value(entry.clone()).unwrap()],
            ..Configuration::new(Key { phase: *phase, name: at.to_string() })
        };
        let mut twins: Vec<_> = phases.iter().enumerate().map(twin).collect();
        let overruns = fit(twins.iter_mut().map(|twin| (twin, None)));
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
    fn an_entry_that_may_be_reinvoked_counts_twice() {
        assert_eq!(fitted_with("IfNeeded", NODES, &[Mutating; 2]).0, [2; 2]);
        assert_eq!(fitted_with("IfNeeded", ("", "pods"), &[Mutating]).0, [12]);
        assert_eq!(fitted_with("IfNeeded", LEASES, &[Mutating; 3]).1.len(), 1);
    }

    #[test]
    fn wildcards_that_overlap_add_up() {
        let mut twins = [("*", "deployments"), ("apps", "*")].map(|(group, resource)| {
            let entry = json!({"timeoutSeconds": 20, "rules": [{"apiGroups": [group], "resources": [resource]}]});
            let key = Key { phase: Mutating, name: group.into() };
            Configuration { entries: vec![serde_json::from_value(entry).unwrap()], ..Configuration::new(key) }
        });
        fit(twins.iter_mut().map(|twin| (twin, None)));
        assert_eq!(twins.map(|twin| twin.entries[0].timeout()), [12, 12]);
    }

    #[test]
    fn an_overrun_is_reported_only_where_a_second_each_does_not_fit() {
        assert_eq!(fitted(LEASES, &[Mutating; 4]), (vec![1; 4], Vec::new()));
        let (timeouts, overruns) = fitted(LEASES, &[Mutating; 5]);
        assert_eq!((timeouts, overruns.len(), overruns[0].twins.len()), (vec![1; 5], 1, 5));
    }
}
