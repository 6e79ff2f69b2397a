//! The units against the entries that gate them, and the play of a cold start.

use std::collections::BTreeSet;

use super::guard::Guard;
use super::units::{Role, Unit};
use crate::analysis::Context;
use crate::analysis::hook::{self, Hook};
use crate::analysis::start::Write;
use crate::model::timeouts;

/// Units and gates are known by their places in these lists.
pub struct Board<'a> {
    pub units: &'a [Unit],
    pub gates: Vec<Gate<'a>>,
    /// For each unit and each of its writes, the gates that are called and may be dead.
    calls: Vec<Vec<Vec<usize>>>,
    needs: Vec<Vec<usize>>,
}

pub struct Gate<'a> {
    pub hook: &'a Hook,
    pub starts_dead: bool,
    /// Any of these units brings it back.
    pub servers: Vec<usize>,
}

/// Which units are up.
pub type State = Vec<bool>;

/// A write of a unit, and the gates that keep it from succeeding.
pub struct Block<'a> {
    pub write: &'a Write,
    pub gates: Vec<usize>,
}

impl<'a> Board<'a> {
    /// `is_called` has the last word on a request that an entry's rules and selectors match.
    pub fn new(
        context: &'a Context<'_>,
        units: &'a [Unit],
        guard: &Guard<'_>,
        starts_dead: impl Fn(&Hook) -> bool,
        mut is_called: impl FnMut(&Hook, &Unit, &Write) -> bool,
    ) -> Self {
        let gate = |hook: &'a Hook| {
            let serves = |at: &usize| units[*at].is_server_of(hook);
            if hook.is_twin || guard.cuts_off(hook) {
                Gate { hook, starts_dead: guard.is_down, servers: Vec::new() }
            } else {
                Gate {
                    hook,
                    starts_dead: starts_dead(hook),
                    servers: (0..units.len()).filter(serves).collect(),
                }
            }
        };
        let gates = Vec::from_iter(context.hooks.iter().map(gate));
        let mut calls =
            Vec::from_iter(units.iter().map(|unit| vec![Vec::new(); unit.writes.len()]));
        for (at, Gate { hook, starts_dead, .. }) in
            gates.iter().enumerate().filter(|(_, it)| !it.hook.is_twin)
        {
            let (planned, twins) = (guard.rules(hook), twins(&gates, hook));
            for (unit, calls) in units.iter().zip(&mut calls) {
                for (write, calls) in unit.writes.iter().zip(calls) {
                    if !*starts_dead && twins.is_empty() || !hook.meets(context.snapshot, write) {
                        continue;
                    }
                    let (group, resource, _) = write.request.parts();
                    let is_planned =
                        planned.as_ref().map(|it| it.classify(&write.request.envelope).is_some());
                    // Which gate that may be dead gets this write: the entry's own, its twin's, or none.
                    let called = match is_planned {
                        // A running guard admits what its rules call critical.
                        Some(true) if !guard.is_down => None,
                        // The rules in `--config` replace any condition that is there now.
                        Some(false) if guard.is_given => starts_dead.then_some(at),
                        // A live condition leaves it to the twin, which hangs where the guard is down.
                        _ if hook.excludes(&write.request) => twins.iter().copied().find(|it| {
                            timeouts::is_entry_for(&gates[*it].hook.entry, (group, resource))
                        }),
                        // A split that is only planned has no twin here to hang.
                        Some(true) => None,
                        _ => starts_dead.then_some(at),
                    };
                    calls.extend(called.filter(|_| is_called(hook, unit, write)));
                }
            }
        }
        let needs = |unit: &Unit| {
            (0..units.len()).filter(|at| unit.needs.contains(&units[*at].role)).collect()
        };
        Self { units, gates, calls, needs: units.iter().map(needs).collect() }
    }

    /// The pods of a webhook that stays alive need no start.
    pub fn start(&self) -> State {
        let is_dead =
            |at: usize| self.gates.iter().any(|it| it.starts_dead && it.servers.contains(&at));
        let is_alive = |at: usize| self.units[at].role == Role::Webhook && !is_dead(at);
        (0..self.units.len()).map(is_alive).collect()
    }

    /// Brings up all that can come up, with no gate holding back those in `freed`. Returns each round's units.
    pub fn play(&self, state: &mut State, freed: &[usize]) -> Vec<Vec<usize>> {
        let mut rounds = Vec::new();
        loop {
            let dead = self.dead(state);
            let is_free = |at: &usize| {
                let mut writes = self.units[*at].writes.iter().zip(&self.calls[*at]);
                freed.contains(at)
                    || !writes.any(|(write, calls)| self.refuses(write, calls, &dead))
            };
            let round = Vec::from_iter(self.frontier(state).filter(is_free));
            if round.is_empty() {
                return rounds;
            }
            round.iter().for_each(|at| state[*at] = true);
            rounds.push(round);
        }
    }

    /// Those that wait for gates alone.
    pub fn frontier(&self, state: &State) -> impl Iterator<Item = usize> {
        stuck(state).filter(|at| self.missing(state, *at).next().is_none())
    }

    /// The units that it needs, and that are down.
    pub fn missing(&self, state: &State, unit: usize) -> impl Iterator<Item = usize> {
        self.needs[unit].iter().copied().filter(|it| !state[*it])
    }

    pub fn dead(&self, state: &State) -> Vec<bool> {
        self.gates
            .iter()
            .map(|it| it.starts_dead && it.servers.iter().all(|at| !state[*at]))
            .collect()
    }

    pub fn blocks(&self, unit: usize, dead: &[bool]) -> Vec<Block<'a>> {
        let block = |(write, calls): (&'a Write, &Vec<usize>)| {
            let stalls = self.stalls(write, calls, dead);
            let blocks = |at: &usize| dead[*at] && (stalls || self.gates[*at].hook.fails_closed());
            Block { write, gates: calls.iter().copied().filter(blocks).collect() }
        };
        let all = self.units[unit].writes.iter().zip(&self.calls[unit]);
        all.map(block).filter(|it| !it.gates.is_empty()).collect()
    }

    fn refuses(&self, write: &Write, calls: &[usize], dead: &[bool]) -> bool {
        calls.iter().any(|at| dead[*at] && self.gates[*at].hook.fails_closed())
            || self.stalls(write, calls, dead)
    }

    /// Whether entries that fail open would outlast the caller, were they to hang.
    fn stalls(&self, write: &Write, calls: &[usize], dead: &[bool]) -> bool {
        let hung = calls.iter().filter(|at| dead[**at]).map(|at| self.gates[*at].hook);
        let (group, resource, _) = write.request.parts();
        hook::wait(hung.filter(|it| !it.fails_closed())).total()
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

/// The entries of its twin, where a guard that is down would leave them hanging.
fn twins(gates: &[Gate<'_>], original: &Hook) -> Vec<usize> {
    let is_copy = |Gate { hook, starts_dead, .. }: &Gate<'_>| {
        let copied = hook.entry.name.split_once('.').map(|it| it.1);
        hook.is_twin && *starts_dead && copied == Some(&original.entry.name) && hook.original() == original.object
            // One that no guard serves is refused at once.
            && hook.entry.client_config.ca_bundle.is_some()
    };
    (0..gates.len()).filter(|at| is_copy(&gates[*at])).collect()
}
