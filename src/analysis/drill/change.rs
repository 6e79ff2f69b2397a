//! The smallest change after which a cluster recovers, and how to make it.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::Serialize;

use super::board::{Board, State, stuck};
use super::guard::Guard;
use super::units::Role;
use crate::analysis::Context;
use crate::analysis::hook::Hook;
use crate::analysis::start::Write;
use crate::model::Key;
use crate::model::annotations::Mode;
use crate::model::coverage::{Coverage, Named};
use crate::model::standby::is_released;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    /// By configuration, the requests that it must let through while it is down.
    pub exempt: BTreeMap<String, BTreeSet<String>>,
    /// To the same end, the names to list under the guard's `protect`.
    pub protect: BTreeSet<String>,
    /// And the namespaces that need a rule under `critical`.
    pub namespaces: BTreeSet<String>,
    /// What those would still leave blocked, so that only the webhook's owner can exempt it.
    pub beyond_the_guard: BTreeSet<String>,
    /// What else it takes before that config has any effect.
    pub notes: Vec<String>,
    /// For a cluster that is stuck now.
    pub rescue: String,
}

/// `state` is as far as the cluster gets by itself.
pub fn smallest(
    context: &Context<'_>,
    board: &Board<'_>,
    guard: &Guard<'_>,
    state: &State,
) -> Change {
    let mut exempt = Vec::new();
    let (mut freed, mut state) = (to_free(board, state), state.clone());
    // Each is freed only once nothing else moves, when the fewest gates are still dead.
    loop {
        let frontier = Vec::from_iter(board.frontier(&state));
        let Some(at) = freed.iter().position(|it| frontier.contains(it)) else { break };
        let unit = freed.remove(at);
        for block in board.blocks(unit, &board.dead(&state)) {
            exempt.extend(block.gates.iter().map(|at| (board.gates[*at].hook, unit, block.write)));
        }
        board.play(&mut state, &[unit]);
    }
    describe(context, board, guard, &exempt)
}

/// Units past whose gates the cluster recovers. One, if one is enough; otherwise none can be left out.
fn to_free(board: &Board<'_>, from: &State) -> Vec<usize> {
    let recovers = |freed: &[usize]| {
        let mut state = from.clone();
        board.play(&mut state, freed);
        stuck(&state).next().is_none()
    };
    let blockers = |unit: usize, dead: &[bool]| {
        let gates = board.blocks(unit, dead).into_iter().flat_map(|block| block.gates);
        BTreeSet::from_iter(gates.map(|at| &board.gates[at].hook.object.name))
    };
    let dead = board.dead(from);
    let enough = board.frontier(from).filter(|unit| recovers(&[*unit]));
    if let Some(unit) = enough.min_by_key(|unit| blockers(*unit, &dead).len()) {
        return vec![unit];
    }
    let mut state = from.clone();
    let mut freed = Vec::new();
    let mut changed = BTreeSet::new();
    loop {
        let dead = board.dead(&state);
        let cost = |unit: &usize| {
            (
                board.units[*unit].role == Role::Other,
                blockers(*unit, &dead).difference(&changed).count(),
            )
        };
        let Some(unit) = board.frontier(&state).min_by_key(cost) else { break };
        changed.extend(blockers(unit, &dead));
        freed.push(unit);
        board.play(&mut state, &[unit]);
    }
    for unit in freed.clone() {
        let without = Vec::from_iter(freed.iter().copied().filter(|it| *it != unit));
        if recovers(&without) {
            freed = without;
        }
    }
    freed
}

fn describe(
    context: &Context<'_>,
    board: &Board<'_>,
    guard: &Guard<'_>,
    exempt: &[(&Hook, usize, &Write)],
) -> Change {
    let mut change = Change::default();
    for (hook, _, write) in exempt {
        change.exempt.entry(hook.original().name).or_default().insert(write.request.shown());
    }
    // Naming a webhook makes its namespace critical for the others.
    let freed = Vec::from_iter(exempt.iter().map(|(_, unit, _)| *unit).unique());
    let is_served = |servers: &[usize]| {
        servers.iter().any(|it| freed.contains(it) && board.units[*it].role == Role::Webhook)
    };
    let served = board.gates.iter().filter(|gate| is_served(&gate.servers));
    change.protect = change
        .exempt
        .keys()
        .cloned()
        .chain(served.map(|gate| gate.hook.object.name.clone()))
        .collect();

    let mut coverage: Coverage = guard.coverage.clone();
    for name in &change.protect {
        let fresh = Named {
            name: name.clone(),
            mode: Mode::Split,
            own_namespace: coverage.own_namespace,
            critical: None,
        };
        let named = coverage.named(name).map_or(fresh, |it| Named {
            name: name.clone(),
            mode: Mode::Split,
            ..it.clone()
        });
        coverage.named.push(named);
    }
    let after = Guard::new(context.snapshot, Some(&coverage), false);
    for same in
        exempt.iter().into_group_map_by(|(hook, ..)| (&hook.object, &hook.entry.name)).into_values()
    {
        let hook = same[0].0;
        let live = context.snapshot.configurations.get(&hook.key()).filter(|_| !hook.is_twin);
        let rules = live.map(|live| after.rules_if_protected(live, hook)).unwrap_or_default();
        for (.., Write { request, .. }) in
            same.into_iter().filter(|it| rules.classify(&it.2.request.envelope).is_none())
        {
            let namespace = &request.envelope.namespace;
            if ["", "default"].contains(&&**namespace)
                || hook.is_twin
                || rules.exception(&request.envelope).is_some()
            {
                change.beyond_the_guard.insert(format!(
                    "{}, at {}",
                    request.shown(),
                    hook.object.name
                ))
            } else {
                change.namespaces.insert(namespace.clone())
            };
        }
    }
    for name in &change.protect {
        if !change.namespaces.is_empty()
            && guard.coverage.named(name).is_some_and(|it| it.critical.is_some())
        {
            change.notes.push(format!("{name} has a `critical` of its own under cluster.protect, so the rule has to go there."));
        }
        let mut lives =
            Key::both(name).into_iter().filter_map(|key| context.snapshot.configurations.get(&key));
        if lives.any(|it| is_released(&context.snapshot.configurations, it)) {
            change.notes.push(format!(
                "Guards leave {name} alone until `release --undo` takes back its release."
            ));
        }
    }
    change.rescue =
        context.commands.rescue(change.protect.iter().map(String::as_str), &change.namespaces);
    change
}
