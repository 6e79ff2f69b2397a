//! Finds the webhooks that gate each other's pods, for the drill and for `doctor`.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::deadlocks::{Deadlock, deadlocks};
use super::graph::DependencyGraph;
use super::guard::Guard;
use super::links::{Link, cycle_links};
use super::units::{self, Role, Unit};
use crate::analysis::Context;
use crate::analysis::hook::Hook;
use crate::analysis::values::Addition;

/// The entries in a cycle, and the shortest path around it.
pub type FoundCycle<'a> = (Vec<&'a Hook>, Vec<Link>);

pub fn cure(found: &[FoundCycle<'_>]) -> Addition {
    Addition {
        names: found.iter().flat_map(|(hooks, _)| names(hooks)).collect(),
        ..Addition::default()
    }
}

pub fn names(hooks: &[&Hook]) -> BTreeSet<String> {
    hooks.iter().map(|hook| hook.object.name.clone()).collect()
}

/// Other people's conditions are taken to match.
pub fn find<'a>(context: &'a Context<'_>, units: &'a [Unit], guard: &Guard) -> Vec<FoundCycle<'a>> {
    // A webhook that blocks itself has a finding of its own, and so do timeouts that add up.
    let is_called =
        |hook: &Hook, unit: &Unit, _: &_| hook.fails_closed() && !unit.is_server_of(hook);
    let graph = DependencyGraph::new(context, units, guard, |_| true, is_called);
    let mut state = graph.initial_state();
    graph.bring_up(&mut state, &[]);
    let dead = graph.dead(&state);
    let of = |deadlock: Deadlock| {
        let blocks = deadlock.members.iter().flat_map(|unit| graph.blocks(*unit, &dead));
        let gates =
            blocks.flat_map(|block| block.gates).sorted().dedup().map(|at| &graph.gates[at]);
        let inside = gates
            .filter(|gate| gate.servers.iter().any(|server| deadlock.members.contains(server)));
        (inside.map(|gate| gate.hook).collect(), cycle_links(&graph, &state, &deadlock.cycle))
    };
    deadlocks(&graph.waits(&state)).into_iter().map(of).collect()
}

pub fn webhooks(context: &Context<'_>) -> Vec<Unit> {
    units::all(context).into_iter().filter(|unit| unit.role == Role::Webhook).collect()
}
