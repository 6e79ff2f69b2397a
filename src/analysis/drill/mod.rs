//! `drill`: if these webhooks die, does the cluster recover?
//!
//! Every node, every system pod and the guard start anew, against dead webhooks that hang, until nothing more
//! comes up.

mod change;
pub(super) mod deadlocks;
mod graph;
pub(super) mod guard;
mod links;
pub(super) mod units;
pub(super) mod webhook_cycles;

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::Serialize;

pub use self::change::Change;
use self::deadlocks::deadlocks;
use self::graph::{DependencyGraph, State, stuck};
use self::guard::Guard;
pub use self::links::Link;
use self::links::{cycle_links, links};
pub use self::units::Subject;
use self::units::{Role, Unit};
use super::conditions::Conditions;
use super::hook::Hook;
use super::policies::Policies;
use super::start::Write;
use super::{Context, Criteria, Finding, maintenance};
use crate::model::annotations::Canary;
use crate::model::coverage::Coverage;
use crate::model::{Gap, Snapshot, Unchecked};
use crate::text::first_few;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Drill {
    /// Nothing is stuck, and nothing was unreadable.
    pub recovers: bool,
    /// The configurations that start dead.
    pub dead: BTreeSet<String>,
    /// What comes up, round by round.
    pub order: Vec<Vec<Subject>>,
    pub stuck: Vec<Stuck>,
    /// Each link ends where the next starts, and the last where the first does.
    pub cycles: Vec<Vec<Link>>,
    /// What frees all that webhooks block.
    pub change: Option<Change>,
    /// The findings of `doctor` on admission policies that block a start, and on webhooks that
    /// would stop drains or scheduling.
    pub findings: Vec<Finding>,
    /// The match conditions that could not be evaluated, and were assumed to match.
    pub undecided: BTreeSet<String>,
    /// The cluster would recover if none of those conditions matched.
    pub hinges_on_undecided: bool,
    pub assumed: Vec<String>,
    pub unchecked: Vec<Unchecked>,
    /// What each unit waits for at the start.
    #[serde(skip)]
    pub links: Vec<Link>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stuck {
    #[serde(flatten)]
    pub subject: Subject,
    /// The configurations that block it, or anything that it needs.
    pub blocked_by: BTreeSet<String>,
    pub reasons: Vec<String>,
}

/// With no `names`, every webhook starts dead. So does any that has no ready endpoint now.
pub fn drill(
    snapshot: &Snapshot,
    criteria: &Criteria,
    names: &[String],
    is_guard_down: bool,
) -> Drill {
    let context = Context::new(snapshot, criteria);
    let mut units = units::all(&context);
    let mut guard = Guard::new(snapshot, criteria.coverage.as_ref());
    guard.is_down |= is_guard_down;
    if guard.protects_any() && !guard.is_down {
        let namespace = guard.coverage.policy.guard_namespace.as_deref();
        let canary_namespace =
            Canary::all(&snapshot.configurations).map(|(canary, _)| canary.namespace).next();
        units::add_guard(
            &mut units,
            snapshot,
            namespace.or(canary_namespace.as_deref()).unwrap_or("kube-system"),
        );
    }
    let mut policies = Policies::new(&context);
    units::add_rules(&mut units, &context, |write| {
        write.request.is_from_a_rule && context.hooks.iter().any(|hook| hook.meets(snapshot, write))
            || policies.refusal(&write.clone().guessed(), None).is_some()
    });
    // Entries that share a Service share its pods, and so die together.
    let named =
        Vec::from_iter(context.hooks.iter().filter(|hook| names.contains(&hook.object.name)));
    let starts_dead = |hook: &Hook| {
        let shares = |other: &&Hook| {
            other
                .service()
                .zip(hook.service())
                .is_some_and(|(a, b)| (&a.namespace, &a.name) == (&b.namespace, &b.name))
        };
        names.is_empty() && !hook.is_platforms_own
            || names.contains(&hook.object.name)
            || named.iter().any(shares)
            || hook
                .service()
                .is_some_and(|service| snapshot.is_live && snapshot.has_no_endpoint(service))
    };
    let mut conditions = Conditions::default();
    let mut undecided = BTreeSet::new();
    let mut graph_where = |undecided_matches: bool| {
        let is_called = |hook: &Hook, _: &Unit, write: &Write| {
            let results = Vec::from_iter(
                hook.foreign_conditions()
                    .map(|condition| (condition, conditions.holds(&condition.expression, write))),
            );
            let is_exempt = results.iter().any(|(_, holds)| *holds == Some(false));
            let open =
                Vec::from_iter(results.iter().filter(|(_, holds)| holds.is_none() && !is_exempt));
            undecided.extend(open.iter().map(|(condition, _)| hook.undecided_note(condition)));
            !is_exempt && (undecided_matches || open.is_empty())
        };
        let graph = DependencyGraph::new(&context, &units, &guard, starts_dead, is_called);
        let mut state = graph.initial_state();
        graph.bring_up(&mut state, &[]);
        (graph, state, !undecided.is_empty())
    };
    let (mut graph, state, has_undecided) = graph_where(true);
    let is_blocked = stuck(&state).next().is_some();
    let change = is_blocked.then(|| change::smallest(&context, &graph, &guard, &state));
    let is_moot = is_blocked && has_undecided && stuck(&graph_where(false).1).next().is_none();

    // Policies join the simulation only now, because no change to a webhook or a guard gets a
    // request past one.
    graph.held = held_by_policies(snapshot, &mut policies, &units);
    let mut state = graph.initial_state();
    let rounds = graph.bring_up(&mut state, &[]);
    let is_stuck = stuck(&state).next().is_some();
    let hinges_on_undecided = is_moot && graph.held.is_empty();
    let mut findings = policies.findings();
    let mut warnings = maintenance::blocked_in_an_outage(&context);
    warnings.retain(|finding| names.is_empty() || names.contains(&finding.object.name));
    findings.extend(warnings);
    let mut assumed = assumptions(snapshot, &graph, &guard, &state);
    let admits = |(policy, write)| {
        format!("{policy} admits {write}, though its expressions read more than is known")
    };
    assumed.extend(policies.undecided().into_iter().map(admits));

    let subjects =
        |round: Vec<usize>| round.into_iter().map(|at| units[at].subject.clone()).collect();
    let unchecked = Vec::from_iter(snapshot.unchecked.iter().cloned().sorted().dedup());
    let dead = graph.gates.iter().filter(|gate| gate.starts_dead && !gate.hook.is_twin);
    let start = graph.initial_state();
    let dead_at_last = graph.dead(&state);
    let dead_at_first = graph.dead(&start);
    Drill {
        recovers: !is_stuck && unchecked.iter().all(|gap| gap.reason == Gap::NeedsCluster),
        dead: dead.map(|gate| gate.hook.object.name.clone()).collect(),
        order: rounds.into_iter().map(subjects).collect(),
        stuck: stuck(&state).map(|at| explain(&graph, &state, &dead_at_last, at)).collect(),
        cycles: cycles(&graph, &state),
        change,
        findings,
        assumed,
        links: stuck(&start).flat_map(|at| links(&graph, &start, &dead_at_first, at)).collect(),
        undecided,
        hinges_on_undecided,
        unchecked,
    }
}

fn held_by_policies(
    snapshot: &Snapshot,
    policies: &mut Policies<'_>,
    units: &[Unit],
) -> BTreeMap<usize, String> {
    let refusal = |(at, unit): (usize, &Unit)| {
        // The first write of a workload makes its pod.
        let mut workload = unit.workload.map(|at| &snapshot.workloads[at]);
        Some((at, unit.writes.iter().find_map(|write| policies.refusal(write, workload.take()))?))
    };
    units.iter().enumerate().filter_map(refusal).collect()
}

fn explain(graph: &DependencyGraph<'_>, state: &State, dead: &[bool], unit: usize) -> Stuck {
    let names = |gates: &[usize]| {
        BTreeSet::from_iter(gates.iter().map(|at| graph.gates[*at].hook.original().name))
    };
    let reason = |block: &graph::Block<'_>| {
        let request = block.write.request.shown();
        let names = first_few(names(&block.gates), 4);
        if block.gates.iter().all(|at| !graph.gates[*at].hook.fails_closed()) {
            format!("{request} times out, although these fail open: {names}")
        } else {
            format!("{request} is refused by {names}")
        }
    };
    let mut reasons = Vec::from_iter(graph.blocks(unit, dead).iter().map(reason).unique());
    reasons.extend(graph.held.get(&unit).cloned());
    let missing =
        Vec::from_iter(graph.missing(state, unit).map(|at| graph.units[at].subject.to_string()));
    reasons.extend((!missing.is_empty()).then(|| format!("it needs {}", first_few(missing, 4))));
    // Look one level further, because a unit that it needs may need the CNI even if it does not.
    let below = graph.missing(state, unit).flat_map(|at| graph.missing(state, at).chain([at]));
    let blocks = below.chain([unit]).unique().flat_map(|at| graph.blocks(at, dead));
    let blocked_by = names(&Vec::from_iter(blocks.flat_map(|block| block.gates).unique()));
    Stuck { subject: graph.units[unit].subject.clone(), blocked_by, reasons }
}

fn cycles(graph: &DependencyGraph<'_>, state: &State) -> Vec<Vec<Link>> {
    deadlocks(&graph.waits(state))
        .iter()
        .map(|deadlock| cycle_links(graph, state, &deadlock.cycle))
        .collect()
}

fn assumptions(
    snapshot: &Snapshot,
    graph: &DependencyGraph<'_>,
    guard: &Guard,
    state: &State,
) -> Vec<String> {
    let mut lines = Vec::new();
    let mut say = |text: &str, items: Vec<String>| {
        lines.extend(
            (!items.is_empty()).then(|| format!("{text}: {}", first_few(items.iter().unique(), 6))),
        );
    };
    let gone = graph
        .gates
        .iter()
        .filter(|gate| gate.starts_dead && gate.servers.is_empty() && !gate.hook.is_twin);
    say(
        "these stay down, since no pod here brings them back",
        gone.map(|gate| gate.hook.object.name.clone()).collect(),
    );
    let platforms =
        graph.gates.iter().filter(|gate| gate.hook.is_platforms_own && !gate.starts_dead);
    say(
        "these stay up, since the platform runs them",
        platforms.map(|gate| gate.hook.object.name.clone()).collect(),
    );
    let refused = guard.refused.iter().map(|(key, why)| format!("{key} ({why})"));
    say("the guard cannot engage on these", refused.collect());
    let unknown =
        graph.units.iter().filter(|unit| unit.role == Role::Webhook && unit.workload.is_none());
    say(
        "something starts these, though no workload was found",
        unknown.map(|unit| unit.subject.to_string()).collect(),
    );
    let dead = graph.dead(state);
    let is_held = |at: &usize| graph.blocks(*at, &dead).iter().any(|block| block.write.is_guess);
    let unseen = stuck(state).filter(is_held).flat_map(|at| graph.units[at].unseen.clone());
    say("these have to be made first, since nothing shows that they exist", unseen.collect());
    let guards = Vec::from_iter(
        Coverage::all_stored(&snapshot.configurations).map(|(_, canary)| canary.guard),
    );
    if let ([first, _, ..], false) = (&guards[..], guard.is_given) {
        lines.push(format!(
            "of several guards, only {first} engages; give another's config with --config"
        ));
    }
    match (guard.is_down, Guard::has_no_pod(snapshot) && !guard.is_given) {
        (true, true) => lines.push("the guard stays down, since it has no ready pod now".into()),
        (true, false) => lines.push("the guard stays down, and hangs".into()),
        (false, _) => lines.extend(guard.protects_any().then(|| {
            "the guard starts dead too, and works once its pods are up; --guard-down keeps it dead".into()
        })),
    }
    lines
}
