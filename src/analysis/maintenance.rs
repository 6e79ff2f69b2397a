//! `blocks-maintenance` and `denies-evictions`: webhooks that keep nodes from being drained, or pods from being scheduled.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::hook::Hook;
use super::requests::Request;
use super::{Code, Context, Finding, Severity, grouped, objects};
use crate::admission::Operation::Create;
use crate::model::Calls;
use crate::model::selector::Labels;

/// What stops, the request that shows it, and what `rescue --allow` takes to free that.
type Task = (&'static str, Request, &'static str);

fn tasks() -> [Task; 2] {
    let scheduling = Request::anywhere("system:kube-scheduler", Create, "pods/binding");
    [
        ("drains and node upgrades stop", eviction(), "drain"),
        ("no pod is scheduled", scheduling, "user=system:kube-scheduler,resource=pods/binding"),
    ]
}

fn eviction() -> Request {
    let mut request = Request::anywhere("an administrator", Create, "pods/eviction");
    request.envelope.groups.push("system:masters".into());
    request
}

pub fn blocked_in_an_outage(context: &Context<'_>) -> Vec<Finding> {
    // Requests that a rule makes critical are left out, because other findings report them.
    let tasks = Vec::from_iter(
        tasks()
            .into_iter()
            .filter(|(_, request, _)| context.rules.classify(&request.envelope).is_none()),
    );
    let hooks = context
        .hooks
        .iter()
        .filter(|hook| hook.fails_closed() && !hook.is_twin && !hook.is_platforms_own);
    let hits = hooks
        .cartesian_product(&tasks)
        .filter(|(hook, (_, request, _))| hook.gates(context.snapshot, request, &Labels::new()));
    let finding = |(name, hits): (&String, Vec<(&Hook, &Task)>)| {
        let hooks = || hits.iter().map(|(hook, _)| *hook);
        let effects = hits.iter().map(|(_, (effect, ..))| effect).unique().join(", and ");
        let flags =
            hits.iter().map(|(_, (.., allow))| format!("--allow {allow}")).unique().join(" ");
        let rescue = context.commands.rescue_with(&flags, name, &BTreeSet::new());
        Finding::new(Code::BlocksMaintenance, Severity::Warning, format!("While it is down, {effects}."))
            .about(objects(hooks()))
            .evidence(hits.iter().map(|(hook, (_, request, _))| format!("{}: {} that it selects", hook.shown(), request.shown())))
            .undecided(hooks().flat_map(Hook::undecided))
            .cure("Take those requests out of its rules, or have it fail open. In an outage, this frees them, though a webhook on pods may then refuse an evicted pod's replacement:", [rescue])
    };
    grouped(hits.map(|hit| (&hit.0.object.name, hit))).into_iter().map(finding).collect()
}

/// The apiserver's counters do not say what was denied, so only an entry that names evictions is blamed.
pub fn denied_evictions(context: &Context<'_>) -> Vec<Finding> {
    let finding = |hook: &Hook| {
        let evidence = context.snapshot.apiserver.as_ref()?;
        let (Calls { made, denied, .. }, _) =
            *evidence.calls.get(&(hook.phase, hook.entry.name.clone()))?;
        let resources =
            Vec::from_iter(hook.matcher.rules.iter().flat_map(|rule| rule.spelled_out().1));
        let is_eviction =
            |resource: &String| resource.starts_with("pods") && resource.ends_with("/eviction");
        if denied == 0 || !resources.iter().any(is_eviction) || hook.excludes(&eviction()) {
            return None;
        }
        let (severity, summary) = if denied >= made && resources.iter().all(is_eviction) {
            (
                Severity::Error,
                "It has denied every eviction, so no node with such a pod can be drained.",
            )
        } else {
            (
                Severity::Warning,
                "It judges evictions and has denied requests, so it may be what holds up a drain.",
            )
        };
        let rescue = context.commands.rescue_with(
            "--despite-denials --allow drain",
            &hook.object.name,
            &BTreeSet::new(),
        );
        let finding = Finding::new(Code::DeniesEvictions, severity, summary)
            .about(objects([hook]))
            .evidence([format!("{}: the apiserver's metrics count {denied} denials among {made} calls", hook.shown())])
            .consequences((!hook.fails_closed()).then(|| "failurePolicy: Ignore does not help, since a denial is no failure".into()))
            .cure("`kubectl drain` shows its reason. If that is a fault of its own, this takes it out of a drain's way until you undo that:", [rescue]);
        Some(finding)
    };
    context.hooks.iter().filter(|hook| !hook.is_twin).filter_map(finding).collect()
}
