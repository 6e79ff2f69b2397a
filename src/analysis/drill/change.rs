//! The smallest change after which a cluster recovers, and how to make it.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::Serialize;

use super::graph::{DependencyGraph, State, stuck};
use super::guard::Guard;
use super::units::Role;
use super::webhook_cycles;
use crate::analysis::Context;
use crate::analysis::hook::Hook;
use crate::analysis::start::Write;
use crate::analysis::values::Addition;
use crate::model::Key;
use crate::model::standby::is_released;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    /// By configuration, the requests that it must let through while it is down.
    pub exempt: BTreeMap<String, BTreeSet<String>>,
    /// The names to list under the guard's `protect`, so that the guard lets those requests
    /// through.
    pub protect: BTreeSet<String>,
    /// The namespaces that also need a rule under `critical`.
    pub namespaces: BTreeSet<String>,
    /// All of that as values for the chart, where the guard's settings need a change.
    pub values: Option<String>,
    /// The requests that those values would leave blocked. Only the webhook's owner can exempt
    /// them.
    pub beyond_the_guard: BTreeSet<String>,
    /// What else it takes before that config has any effect.
    pub notes: Vec<String>,
    /// For a cluster that is stuck now.
    pub rescue: String,
}

/// `state` is what has come up once the cluster can get no further by itself.
pub fn smallest(
    context: &Context<'_>,
    graph: &DependencyGraph<'_>,
    guard: &Guard,
    state: &State,
) -> Change {
    let mut exempt = Vec::new();
    let mut freed = to_free(graph, state);
    let mut state = state.clone();
    // Free a unit only when nothing else can start, because the fewest webhooks are down by then.
    loop {
        let frontier = Vec::from_iter(graph.frontier(&state));
        let Some(at) = freed.iter().position(|unit| frontier.contains(unit)) else { break };
        let unit = freed.remove(at);
        for block in graph.blocks(unit, &graph.dead(&state)) {
            exempt.extend(block.gates.iter().map(|at| (graph.gates[*at].hook, unit, block.write)));
        }
        graph.bring_up(&mut state, &[unit]);
    }
    describe(context, graph, guard, &exempt)
}

/// The units that must skip their webhooks for the cluster to recover. This is a single unit if one
/// is enough, and otherwise a set with no unit to spare.
fn to_free(graph: &DependencyGraph<'_>, from: &State) -> Vec<usize> {
    let recovers = |freed: &[usize]| {
        let mut state = from.clone();
        graph.bring_up(&mut state, freed);
        stuck(&state).next().is_none()
    };
    let blockers = |unit: usize, dead: &[bool]| {
        let gates = graph.blocks(unit, dead).into_iter().flat_map(|block| block.gates);
        BTreeSet::from_iter(gates.map(|at| &graph.gates[at].hook.object.name))
    };
    let dead = graph.dead(from);
    let enough = graph.frontier(from).filter(|unit| recovers(&[*unit]));
    if let Some(unit) = enough.min_by_key(|unit| blockers(*unit, &dead).len()) {
        return vec![unit];
    }
    let mut state = from.clone();
    let mut freed = Vec::new();
    let mut changed = BTreeSet::new();
    loop {
        let dead = graph.dead(&state);
        let cost = |unit: &usize| {
            (
                graph.units[*unit].role == Role::Other,
                blockers(*unit, &dead).difference(&changed).count(),
            )
        };
        let Some(unit) = graph.frontier(&state).min_by_key(cost) else { break };
        changed.extend(blockers(unit, &dead));
        freed.push(unit);
        graph.bring_up(&mut state, &[unit]);
    }
    for unit in freed.clone() {
        let without = Vec::from_iter(freed.iter().copied().filter(|other| *other != unit));
        if recovers(&without) {
            freed = without;
        }
    }
    freed
}

fn describe(
    context: &Context<'_>,
    graph: &DependencyGraph<'_>,
    guard: &Guard,
    exempt: &[(&Hook, usize, &Write)],
) -> Change {
    let mut change = Change::default();
    for (hook, _, write) in exempt {
        change.exempt.entry(hook.original().name).or_default().insert(write.request.shown());
    }
    let mut addition = addition(context, graph, guard, exempt);
    let after = Guard::new(context.snapshot, Some(&addition.applied_to(&guard.coverage)));
    for same in
        exempt.iter().into_group_map_by(|(hook, ..)| (&hook.object, &hook.entry.name)).into_values()
    {
        let hook = same[0].0;
        let rules = after.in_an_outage(hook);
        if is_any_released(context, &hook.object.name) {
            continue;
        }
        for (.., Write { request, .. }) in same {
            let envelope = &request.envelope;
            let namespace = &request.envelope.namespace;
            match &rules {
                Some(rules) if rules.classify(envelope).is_some() => {}
                Some(rules)
                    if !["", "default"].contains(&&**namespace)
                        && rules.exception(envelope).is_none() =>
                {
                    addition.namespaces.insert(namespace.clone());
                }
                _ => {
                    change.beyond_the_guard.insert(format!(
                        "{}, at {}",
                        request.shown(),
                        hook.object.name
                    ));
                }
            }
        }
    }
    change.values = addition.values(&guard.coverage);
    change.protect = addition.names;
    change.namespaces = addition.namespaces;
    let blocks = |key: &Key| change.exempt.contains_key(&key.name);
    let shortfalls = guard.shortfalls.iter().filter(|(key, _)| blocks(key));
    change.notes =
        shortfalls.map(|(key, why)| format!("The guard cannot free {key}: {why}.")).collect();
    for name in &change.protect {
        if !change.namespaces.is_empty()
            && guard.coverage.named(name).is_some_and(|named| named.critical.is_some())
        {
            change.notes.push(format!("{name} has a `critical` of its own under cluster.protect, so the rule has to go there."));
        }
        if is_any_released(context, name) {
            change.notes.push(format!(
                "Guards leave {name} alone until `release --undo` takes back its release."
            ));
        }
    }
    let names = change.protect.iter().chain(change.exempt.keys()).map(String::as_str);
    change.rescue = context.commands.rescue(names, &change.namespaces);
    change
}

/// Everything that must be added to the guard's settings, except critical namespaces.
fn addition(
    context: &Context<'_>,
    graph: &DependencyGraph<'_>,
    guard: &Guard,
    exempt: &[(&Hook, usize, &Write)],
) -> Addition {
    let mut addition = Addition { is_split: guard.is_down, ..Addition::default() };
    for (hook, unit, write) in exempt {
        let name = hook.original().name;
        let rules = if guard.is_down { None } else { guard.in_an_outage(hook) };
        if rules.is_some_and(|rules| rules.classify(&write.request.envelope).is_some()) {
            addition.lifelines.insert(name);
            continue;
        }
        addition.names.insert(name);
        // Naming a webhook makes its namespace critical for the others.
        let unit = &graph.units[*unit];
        let served = context.hooks.iter().filter(|served| {
            !served.is_twin && unit.role == Role::Webhook && unit.is_server_of(served)
        });
        addition.names.extend(served.map(|hook| hook.object.name.clone()));
    }
    // This gives a cycle of webhooks the same cure here as in `status` and `doctor`.
    let webhooks = webhook_cycles::webhooks(context);
    let members = webhook_cycles::cure(&webhook_cycles::find(context, &webhooks, guard)).names;
    if !members.is_disjoint(&addition.names) {
        addition.names.extend(members);
    }
    addition
}

fn is_any_released(context: &Context<'_>, name: &str) -> bool {
    let cluster = &context.snapshot.configurations;
    Key::both(name).iter().filter_map(|key| cluster.get(key)).any(|live| is_released(cluster, live))
}
