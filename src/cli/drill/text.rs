//! A drill for a terminal.

use itertools::Itertools;

use crate::analysis::drill::{Change, Drill, Link};
use crate::analysis::values::HOW_TO_APPLY;
use crate::cli::doctor::text::{block, could_not_check};
use crate::cli::output::{labelled, wrap};
use crate::text::{first_few, printable};

/// The most branches in a tree, and the most names on a line. The JSON output has them all.
const BRANCHES: usize = 20;
const NAMED: usize = 6;

pub fn drill(drill: &Drill) -> String {
    let dead =
        if drill.dead.is_empty() { "no webhook".into() } else { first_few(&drill.dead, NAMED) };
    let mut blocks = vec![line("Dead at the start: ", &dead)];
    let rounds = drill
        .order
        .iter()
        .map(|round| (first_few(round.iter().map(ToString::to_string), NAMED), Vec::new()));
    blocks.extend(tree("Comes up, in this order:", rounds));
    for cycle in drill.cycles.iter().take(NAMED) {
        let back = cycle.first().map(|link| (format!("{}, again", link.from), Vec::new()));
        blocks.extend(tree(
            "A cycle:",
            cycle.iter().map(|link| (link.from.to_string(), vec![wait(link)])).chain(back),
        ));
    }
    blocks.extend(tree(
        "Stuck:",
        drill.stuck.iter().map(|stuck| (stuck.subject.to_string(), stuck.reasons.clone())),
    ));
    blocks.extend(drill.change.as_ref().map(change));
    blocks.extend(drill.findings.chunks(1).map(block));
    blocks.extend(list("Undecided, and taken to match:", drill.undecided.iter()));
    blocks.extend(list("Assumed:", drill.assumed.iter()));
    blocks.extend(could_not_check(&drill.unchecked));
    blocks.push(labelled("", verdict(drill)));
    blocks.join("\n\n")
}

pub fn verdict(drill: &Drill) -> &'static str {
    match (drill.recovers, drill.stuck.is_empty(), drill.hinges_on_undecided) {
        (true, ..) if drill.unchecked.is_empty() => "The cluster recovers.",
        (true, ..) => "The cluster recovers, as far as manifests show.",
        (false, true, _) => {
            "Cannot tell: nothing that was read is stuck, but not all could be read."
        }
        (false, false, true) => {
            "The cluster does not recover, unless the undecided conditions exempt these requests."
        }
        (false, false, false) => "The cluster does not recover.",
    }
}

fn wait(link: &Link) -> String {
    match link.configuration.as_ref().zip(link.request.as_ref()) {
        Some((name, request)) => format!("{request} waits for {name}, which is served by"),
        None => "needs".into(),
    }
}

fn change(change: &Change) -> String {
    let exempt = |(name, requests)| {
        (
            format!("{name} must let these through while it is down"),
            vec![first_few(requests, NAMED)],
        )
    };
    let mut lines = Vec::from_iter(tree("The smallest change:", change.exempt.iter().map(exempt)));
    match &change.values {
        Some(values) => {
            lines.push(line(
                "",
                &format!(
                    "Exempt them by selectors, or change the guard's settings. {HOW_TO_APPLY}"
                ),
            ));
            lines.push(format!("  {}", printable(values)));
        }
        None => lines.push("Exempt them by selectors.".into()),
    }
    if !change.protect.is_empty() || !change.namespaces.is_empty() {
        lines.push(line("", "That makes the namespaces of these webhooks, and any in `critical`, critical. Do it only if no tenant writes there."));
    }
    lines.extend(change.notes.iter().map(|note| line("", note)));
    if !change.beyond_the_guard.is_empty() {
        lines.push(line(
            "",
            &format!(
                "The guard would still not cover: {}.",
                first_few(&change.beyond_the_guard, NAMED)
            ),
        ));
    }
    lines.push(format!("If it is stuck now:\n  {}", change.rescue));
    lines.join("\n")
}

/// Two levels, so that its width does not grow with the length of a chain.
fn tree(title: &str, branches: impl Iterator<Item = (String, Vec<String>)>) -> Option<String> {
    let mut branches = Vec::from_iter(branches);
    if branches.len() > BRANCHES {
        let more = branches.drain(BRANCHES - 2..branches.len() - 1).count();
        branches.insert(BRANCHES - 2, (format!("… and {more} more"), Vec::new()));
    }
    let last = branches.len().checked_sub(1)?;
    let branch = |(at, (head, leaves)): (usize, &(String, Vec<String>))| {
        let (fork, stem) = if at == last { ("└─ ", "\n ") } else { ("├─ ", "\n│") };
        let leaves = leaves.iter().map(|leaf| line("     ", leaf));
        [line(fork, head)].into_iter().chain(leaves).join("\n").replace("\n ", stem)
    };
    Some(format!("{title}\n{}", branches.iter().enumerate().map(branch).join("\n")))
}

fn list<'a>(title: &str, items: impl Iterator<Item = &'a String>) -> Option<String> {
    tree(title, items.map(|item| (item.clone(), Vec::new())))
}

fn line(label: &str, text: &str) -> String {
    wrap(label, printable(text).trim_start(), true)
}
