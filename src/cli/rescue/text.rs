//! A rescue's effect and its checks, for a terminal.

use itertools::Itertools;
use serde_json::json;

use crate::analysis::dry_runs::{BlockReason, DryRunOutcome, DryRunRequest};
use crate::analysis::ordinary::Ordinary;
use crate::cli::doctor::text::block;
use crate::cli::output::labelled;
use crate::operations::rescue::{Effect, Flags, NextStep, Rescue, Verification};
use crate::policy::allowance::as_argument;
use crate::shell::program;
use crate::text::first_few;

pub fn effect(effect: &Effect, flags: &Flags) -> String {
    let subject = match (effect.is_for_everyone, flags.dry_run) {
        (true, true) => "This was a dry run. Without --dry-run, all requests, tenants' too, would",
        (true, false) => "All requests, tenants' too, now",
        (false, true) => {
            "This was a dry run. Without --dry-run, critical requests (kube-system, CNI, nodes) would"
        }
        (false, false) => "Critical requests (kube-system, CNI, nodes) now",
    };
    let fate = if effect.is_rendered {
        "go to the fail-open copy that `render` made. That calls only the guard, so while no guard runs they skip this webhook even when it answers"
    } else if flags.despite_denials {
        "skip this webhook, even when it answers, until the rescue is undone"
    } else {
        "pass whenever this webhook fails to answer. Once it answers again, its decisions stand"
    };
    let mut sentences = vec![format!("{subject} {fate}.")];
    if !effect.is_for_everyone {
        for (start, names) in [
            ("Requests in", first_few(&effect.namespaces, 30)),
            ("For this platform, requests in", first_few(&effect.platform_namespaces, 30)),
            ("The requests of", first_few(&effect.allowed, 30)),
        ] {
            sentences.extend(
                (!names.is_empty()).then(|| format!("{start} {names} count as critical too.")),
            );
        }
        if !effect.starting.is_empty() {
            let namespaces = first_few(&effect.starting, 30);
            sentences.push(format!("So that the webhooks can start, the pods that controllers create in {namespaces} pass too."));
        }
        sentences.push(match &effect.ordinary {
            Some(Ordinary { requests, example }) => format!(
                "All other requests still need it, and stay blocked while it is down: {requests}. To free them, add {example} for one kind, or --everyone."
            ),
            None => "All other requests still need it.".into(),
        });
    }
    sentences.push("Helm, Argo CD or an operator may revert this change; unless a guard runs, pause that tool.".into());
    sentences.join(" ")
}

pub fn verification(verification: &Verification, rescue: &Rescue<'_>) -> String {
    let mut lines = vec![String::new()];
    let mut line = |label: &str, text: String| lines.push(labelled(&format!("{label:11}"), &text));
    let label = |(_, outcome): &&(DryRunRequest, DryRunOutcome)| describe(outcome);
    let groups = verification.tried.iter().into_group_map_by(label).into_iter();
    for ((label, why), same) in groups.sorted_by(|a, b| a.0.cmp(&b.0)) {
        line(
            label,
            format!("{}{why}", first_few(same.iter().map(|(dry_run, _)| &dry_run.what), 8)),
        );
    }
    if verification.tried.is_empty() {
        let why = "no webhook matches the creation of a pod, a node or a lease that the cluster needs, and no other write can be tried";
        line("Not tried:", why.into());
    }
    if !verification.unread.is_empty() {
        line("Not read:", first_few(verification.unread.iter().unique(), 2));
    }
    let late = "not all pods are made yet; a controller that lost its election takes a minute";
    for (has_pods, text) in [(true, "each has its pods"), (false, late)] {
        let names = Vec::from_iter(
            verification
                .woken
                .iter()
                .filter(|(_, is_full)| *is_full == has_pods)
                .map(|(name, _)| name),
        );
        if !names.is_empty() {
            line("Woken:", format!("{}: {text}", first_few(names, 8)));
        }
    }
    for step in verification.next(&rescue.names, &rescue.flags) {
        line("Next:", next(&step, rescue));
    }
    for finding in verification.blocking_policies() {
        lines.push(format!("\n{}", block(std::slice::from_ref(finding))));
    }
    lines.join("\n")
}

fn next(step: &NextStep, rescue: &Rescue<'_>) -> String {
    let commands = &rescue.criteria.commands;
    match step {
        NextStep::RescueAgain { names, also } => {
            format!(
                "This frees them too. With several names, every request in one's own namespace gets past the others:\n  {}",
                commands.rescue(names.iter().map(String::as_str), also)
            )
        }
        NextStep::CheckNamespace(namespace) => {
            let rule = json!({"namespaces": [namespace]});
            format!(
                "Add --also {namespace} only if no tenant writes there. For a guard, the rule is {rule}."
            )
        }
        NextStep::FindHung => format!(
            "Other webhooks hang. This finds them:\n  {} rescue --broken{}",
            program(),
            commands.flags
        ),
        NextStep::PauseOwner(name) => {
            format!(
                "The condition on {name} is not in force. If its owner removed it, pause the owner. Then run this again."
            )
        }
        NextStep::SkipDespiteDenials(name) => format!(
            "{name} answers, and its denials stand. Mend what it denies, or skip it even when it answers:\n  {}",
            commands.rescue_despite_denials(name, &rescue.flags.also)
        ),
        NextStep::Allow(rule) => format!(
            "No rule makes that critical. Add --allow {}, which frees tenants' such requests too. Where an `except` holds it back, add --everyone.",
            as_argument(rule)
        ),
    }
}

/// A label, and what follows the requests' names.
fn describe(outcome: &DryRunOutcome) -> (&'static str, String) {
    match outcome {
        DryRunOutcome::Free => ("Free:", String::new()),
        DryRunOutcome::SampleDenied(by) => {
            ("Not tried:", format!("; {by} answers, and denies the sample"))
        }
        DryRunOutcome::Policy(name) => (
            "Blocked:",
            format!(
                "; by the admission policy {name}, which no rescue can pass. `doctor` prints the patch that frees them"
            ),
        ),
        DryRunOutcome::Untried(why) => ("Not tried:", format!("; {why}")),
        DryRunOutcome::TimedOut => ("Blocked:", "; the dry run timed out".into()),
        DryRunOutcome::Blocked { by, why } => {
            let why = match why {
                BlockReason::Fails | BlockReason::Lags => "which fails",
                BlockReason::Denies | BlockReason::Relayed => "which denies them",
                BlockReason::NotCritical => "since no rule makes them critical",
                BlockReason::StillCovers => {
                    "whose rules cover a step of their start that no rule makes critical"
                }
            };
            ("Blocked:", format!("; by {by}, {why}"))
        }
    }
}
