//! The graph of units and the entries that gate them, and the simulation of a cold start on it.

use std::collections::{BTreeMap, BTreeSet};

use super::guard::Guard;
use super::units::{Role, Unit};
use crate::analysis::Context;
use crate::analysis::hook::{self, Hook};
use crate::analysis::start::Write;
use crate::model::stage::{Path, Stage};
use crate::model::timeouts::{self, SET_APART};
use crate::model::twin_entry::Part;
use crate::model::twin_state::TwinState;
use crate::policy::Rules;

/// Units and gates are identified by their indices in these lists.
pub struct DependencyGraph<'a> {
    pub units: &'a [Unit],
    pub gates: Vec<Gate<'a>>,
    /// For each unit and each of its writes, the gates that are called and may be dead.
    calls: Vec<Vec<Vec<usize>>>,
    needs: Vec<Vec<usize>>,
    /// The units that an admission policy keeps down, each with the reason.
    pub held: BTreeMap<usize, String>,
}

/// A webhook entry that can block writes. An entry may have two gates: one for the writes that it
/// always blocks, and one for those that it blocks only until the guard is up.
#[derive(Clone)]
pub struct Gate<'a> {
    pub hook: &'a Hook,
    pub starts_dead: bool,
    /// The webhook works again once any of these units is up.
    pub servers: Vec<usize>,
}

/// Which units are up.
pub type State = Vec<bool>;

/// A write of a unit, and the gates that keep it from succeeding.
pub struct Block<'a> {
    pub write: &'a Write,
    pub gates: Vec<usize>,
}

impl<'a> DependencyGraph<'a> {
    /// `is_called` makes the final decision on a request that an entry's rules and selectors match.
    pub fn new(
        context: &'a Context<'_>,
        units: &'a [Unit],
        guard: &Guard,
        starts_dead: impl Fn(&Hook) -> bool,
        mut is_called: impl FnMut(&Hook, &Unit, &Write) -> bool,
    ) -> Self {
        let snapshot = context.snapshot;
        // A guard that has no unit and is not down is assumed to run throughout.
        let guard_unit = if guard.is_down {
            None
        } else {
            units.iter().position(|unit| unit.role == Role::Guard)
        };
        let mut gates = Vec::new();
        let mut calls =
            Vec::from_iter(units.iter().map(|unit| vec![Vec::new(); unit.writes.len()]));
        for hook in context.hooks.iter().filter(|hook| !hook.is_twin) {
            let own = if guard.cuts_off(snapshot, hook) {
                Gate { hook, starts_dead: true, servers: Vec::new() }
            } else {
                let servers = (0..units.len()).filter(|at| units[*at].is_server_of(hook)).collect();
                Gate { hook, starts_dead: starts_dead(hook), servers }
            };
            let until_guard = Gate {
                starts_dead: own.starts_dead && (guard.is_down || guard_unit.is_some()),
                servers: own.servers.iter().copied().chain(guard_unit).collect(),
                hook,
            };
            let twin_state = snapshot.twin_state(&hook.key());
            let twins = twin_gates(context, twin_state.as_ref(), &until_guard, (guard, guard_unit));
            let own_at = gates.len();
            let until_guard_at = gates.len() + 1;
            let twins_at = gates.len() + 2;
            gates.extend([own, until_guard].into_iter().chain(twins));
            if gates[own_at..].iter().all(|gate| !gate.starts_dead) {
                continue;
            }
            let at_rest = guard.at_rest(hook);
            let in_an_outage = guard.in_an_outage(hook);
            for (unit, calls) in units.iter().zip(&mut calls) {
                for (write, calls) in unit.writes.iter().zip(calls) {
                    if !hook.meets(snapshot, write) {
                        continue;
                    }
                    let covers = |rules: &Option<Rules>| {
                        rules
                            .as_ref()
                            .is_some_and(|rules| rules.classify(&write.request.envelope).is_some())
                    };
                    let called = match &twin_state {
                        // A twin that is only planned cannot hang yet, and the plan would give it
                        // safe timeouts.
                        _ if covers(&at_rest) => None,
                        // The rules in `--config` replace any condition that is there now.
                        twin_state if at_rest.is_none() && hook.excludes(&write.request) => {
                            twin_state.as_ref().and_then(|twin_state| {
                                Some(twins_at + twin_part(&gates[twins_at..], twin_state, write)?)
                            })
                        }
                        _ if covers(&in_an_outage) => Some(until_guard_at),
                        _ => Some(own_at),
                    };
                    calls.extend(
                        called.filter(|at| gates[*at].starts_dead && is_called(hook, unit, write)),
                    );
                }
            }
        }
        let needs = |unit: &Unit| {
            (0..units.len()).filter(|at| unit.needs.contains(&units[*at].role)).collect()
        };
        Self {
            units,
            gates,
            calls,
            needs: units.iter().map(needs).collect(),
            held: BTreeMap::new(),
        }
    }

    /// The pods of a webhook that does not die count as up from the start.
    pub fn initial_state(&self) -> State {
        let is_dead = |at: usize| {
            self.gates.iter().any(|gate| gate.starts_dead && gate.servers.contains(&at))
        };
        let is_alive = |at: usize| self.units[at].role == Role::Webhook && !is_dead(at);
        (0..self.units.len()).map(is_alive).collect()
    }

    /// Starts every unit that can start, and lets those in `freed` skip all gates. Returns the
    /// units of each round.
    pub fn bring_up(&self, state: &mut State, freed: &[usize]) -> Vec<Vec<usize>> {
        let mut rounds = Vec::new();
        loop {
            let dead = self.dead(state);
            let is_free = |at: &usize| {
                let mut writes = self.units[*at].writes.iter().zip(&self.calls[*at]);
                freed.contains(at)
                    || !self.held.contains_key(at)
                        && !writes.any(|(write, calls)| self.refuses(write, calls, &dead))
            };
            let round = Vec::from_iter(self.frontier(state).filter(is_free));
            if round.is_empty() {
                return rounds;
            }
            round.iter().for_each(|at| state[*at] = true);
            rounds.push(round);
        }
    }

    /// The units that are blocked by gates and nothing else.
    pub fn frontier(&self, state: &State) -> impl Iterator<Item = usize> {
        stuck(state).filter(|at| self.missing(state, *at).next().is_none())
    }

    /// The units that `unit` needs and that are down.
    pub fn missing(&self, state: &State, unit: usize) -> impl Iterator<Item = usize> {
        self.needs[unit].iter().copied().filter(|needed| !state[*needed])
    }

    pub fn dead(&self, state: &State) -> Vec<bool> {
        self.gates
            .iter()
            .map(|gate| gate.starts_dead && gate.servers.iter().all(|at| !state[*at]))
            .collect()
    }

    pub fn blocks(&self, unit: usize, dead: &[bool]) -> Vec<Block<'a>> {
        let block = |(write, calls): (&'a Write, &Vec<usize>)| {
            let stalls = self.stalls(write, calls, dead);
            let blocks = |at: &usize| dead[*at] && (stalls || self.gates[*at].hook.fails_closed());
            Block { write, gates: calls.iter().copied().filter(blocks).collect() }
        };
        let all = self.units[unit].writes.iter().zip(&self.calls[unit]);
        all.map(block).filter(|block| !block.gates.is_empty()).collect()
    }

    fn refuses(&self, write: &Write, calls: &[usize], dead: &[bool]) -> bool {
        calls.iter().any(|at| dead[*at] && self.gates[*at].hook.fails_closed())
            || self.stalls(write, calls, dead)
    }

    /// Whether the caller would time out if the entries that fail open were to hang.
    fn stalls(&self, write: &Write, calls: &[usize], dead: &[bool]) -> bool {
        let hung = calls.iter().filter(|at| dead[**at]).map(|at| self.gates[*at].hook);
        let (group, resource, _) = write.request.parts();
        hook::wait(hung.filter(|hook| !hook.fails_closed())).total()
            >= timeouts::deadline((group, resource))
    }

    /// For each unit that is stuck, the stuck units that it waits for.
    pub fn waits(&self, state: &State) -> Vec<BTreeSet<usize>> {
        let dead = self.dead(state);
        let of = |unit: usize| {
            let gates = self.blocks(unit, &dead).into_iter().flat_map(|block| block.gates);
            gates
                .flat_map(|at| &self.gates[at].servers)
                .copied()
                .chain(self.missing(state, unit))
                .collect()
        };
        (0..state.len()).map(|at| if state[at] { BTreeSet::new() } else { of(at) }).collect()
    }
}

pub fn stuck(state: &State) -> impl Iterator<Item = usize> {
    (0..state.len()).filter(|at| !state[*at])
}

/// The gates for the entries of the original's twin. Each hangs while the server that it calls is
/// down.
fn twin_gates<'a>(
    context: &'a Context<'_>,
    twin_state: Option<&TwinState>,
    original: &Gate<'a>,
    (guard, guard_unit): (&Guard, Option<usize>),
) -> Vec<Gate<'a>> {
    let name = &original.hook.entry.name;
    let is_part = |hook: &&Hook| {
        hook.is_twin
            && Part::of(&hook.entry.name).is_some_and(|(_, of)| of == name)
            && hook.original() == original.hook.object
    };
    let gate = |hook| match twin_state?.path(name) {
        Path::Direct => Some(Gate { hook, ..original.clone() }),
        Path::Guard => {
            let starts_dead = guard.is_down || guard_unit.is_some();
            Some(Gate { hook, starts_dead, servers: Vec::from_iter(guard_unit) })
        }
        // The connection is refused at once, so nothing hangs.
        Path::Nowhere => None,
    };
    context.hooks.iter().filter(is_part).filter_map(gate).collect()
}

/// Which of one entry's parts takes this write.
fn twin_part(parts: &[Gate<'_>], twin_state: &TwinState, write: &Write) -> Option<usize> {
    let (group, resource, _) = write.request.parts();
    let is_set_apart = twin_state.position.stage == Stage::Split
        || twin_state.settings.lifeline.rules.classify(&write.request.envelope).is_some();
    let apart = SET_APART.iter().find(|(apart, _)| *apart == (group, resource));
    let own = is_set_apart.then(|| apart.map_or(Part::Lifeline, |(_, part)| *part));
    let find = |part| {
        parts.iter().position(|gate| {
            Part::of(&gate.hook.entry.name).is_some_and(|(found, _)| found == part)
        })
    };
    own.and_then(find).or_else(|| find(Part::Main))
}
