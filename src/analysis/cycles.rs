//! `webhook-cycle`: webhooks that gate each other's pods, so that none can start while all are down.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::drill::board::Board;
use super::drill::deadlocks::{Deadlock, deadlocks};
use super::drill::guard::Guard;
use super::drill::units::{self, Role, Unit};
use super::drill::{Link, cycle_links};
use super::hook::Hook;
use super::{Code, Context, Diagnosis, Finding, Severity, objects};
use crate::text::first_few;

/// As `status` has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cycle {
    pub configurations: BTreeSet<String>,
}

/// Each one's entries, and its shortest way round. Other people's conditions are taken to match.
pub fn find<'a>(context: &'a Context<'_>, units: &'a [Unit]) -> Vec<(Vec<&'a Hook>, Vec<Link>)> {
    let guard = Guard::new(context.snapshot, context.criteria.coverage.as_ref(), false);
    // One that gates itself is a finding of its own, and so is a sum of timeouts.
    let is_called =
        |hook: &Hook, unit: &Unit, _: &_| hook.fails_closed() && !unit.is_server_of(hook);
    let board = Board::new(context, units, &guard, |_| true, is_called);
    let mut state = board.start();
    board.play(&mut state, &[]);
    let dead = board.dead(&state);
    let of = |deadlock: Deadlock| {
        let blocks = deadlock.members.iter().flat_map(|unit| board.blocks(*unit, &dead));
        let gates =
            blocks.flat_map(|block| block.gates).sorted().dedup().map(|at| &board.gates[at]);
        let inside =
            gates.filter(|gate| gate.servers.iter().any(|it| deadlock.members.contains(it)));
        (inside.map(|gate| gate.hook).collect(), cycle_links(&board, &state, &deadlock.cycle))
    };
    deadlocks(&board.waits(&state)).into_iter().map(of).collect()
}

pub fn webhooks(context: &Context<'_>) -> Vec<Unit> {
    units::all(context).into_iter().filter(|unit| unit.role == Role::Webhook).collect()
}

pub fn findings(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let finding = |(hooks, links): (Vec<&Hook>, Vec<Link>)| {
        let is_dead = |hook: &&Hook| hook.is_dead(diagnoses);
        let (severity, summary) = if hooks.iter().all(is_dead) {
            (
                Severity::Error,
                "These webhooks are down and gate each other's pods, so none can start.",
            )
        } else {
            (
                Severity::Warning,
                "These webhooks gate each other's pods, so once all are down none can start.",
            )
        };
        let line = |Link { from, configuration, request, .. }: Link| {
            format!(
                "{} gates {}, for {from}",
                configuration.unwrap_or_default(),
                request.unwrap_or_default()
            )
        };
        let finding = Finding::new(Code::WebhookCycle, severity, summary)
            .about(objects(hooks.iter().copied()))
            .evidence(links.into_iter().map(line))
            .undecided(hooks.iter().flat_map(|hook| hook.undecided()));
        let finding = match severity {
            Severity::Error => finding.rescue(
                context,
                "First let their pods through; tenants stay blocked:",
                objects(hooks.iter().copied()),
                &BTreeSet::new(),
            ),
            Severity::Warning => finding,
        };
        finding.cure(
            format!("Have one exempt the next one's namespace, or {}", Cycle::of(&hooks).cure()),
            [],
        )
    };
    find(context, &webhooks(context)).into_iter().map(finding).collect()
}

impl Cycle {
    pub(super) fn of(hooks: &[&Hook]) -> Self {
        Self { configurations: hooks.iter().map(|hook| hook.object.name.clone()).collect() }
    }

    fn cure(&self) -> String {
        let items = self
            .configurations
            .iter()
            .map(|name| serde_json::json!({"name": name, "mode": "standby"}));
        format!(
            "name them all, with ownNamespace on, under the guard's protect: [{}]",
            items.format(", ")
        )
    }
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = first_few(&self.configurations, 6);
        write!(
            f,
            "{names} gate each other's pods, so the guard would not bring them back; {}",
            self.cure()
        )
    }
}
