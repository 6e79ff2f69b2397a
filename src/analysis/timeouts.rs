//! `slow-on-leases` and `timeouts-add-up`: hangs that outlast a caller, whatever the failurePolicy.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::hook::{self, Hook};
use super::requests::{Kind, Request, is_cluster_scoped};
use super::start::{self, Write};
use super::{Code, Context, Diagnosis, Finding, Severity, agents, objects, scope};
use crate::admission::Operation;
use crate::model::selector::Labels;
use crate::model::timeouts::{self, LEASES, Wait};

pub fn on_leases(context: &Context<'_>) -> Option<Finding> {
    let user = "system:kube-controller-manager";
    let leases = "leases.coordination.k8s.io";
    let renewal = Request::new(user, Operation::Update, leases, "kube-system");
    let is_called = |hook: &&Hook| {
        (!hook.is_twin || timeouts::is_entry_for(&hook.entry, LEASES))
            && hook.gates(context.snapshot, &renewal, &Labels::new())
    };
    let mut called: Vec<_> = context.hooks.iter().filter(is_called).collect();
    let wait = hook::wait(called.iter().copied());
    let Wait { mutating, validating } = wait;
    let budget = timeouts::budget(LEASES);
    if wait.total() <= budget {
        return None;
    }
    called.sort_by_key(|hook| (hook.is_twin, Reverse(hook.entry.timeout())));
    let summary = format!(
        "Hung webhooks would hold each renewal of a lease in kube-system for {}s, even with Ignore.",
        wait.total()
    );
    let finding = Finding::new(Code::SlowOnLeases, Severity::Warning, summary)
        .about(objects(called.iter().copied()))
        .evidence([format!(
            "{mutating}s for the mutating entries, in turn, and {validating}s for the slowest validating one"
        )])
        .evidence(called.iter().copied().map(line))
        .consequences([format!(
            "past {budget}s, the scheduler and the controller-manager lose their elections and exit"
        )])
        .undecided(called.iter().flat_map(|hook| hook.undecided()))
        .cure(format!("Take leases out of these rules, or lower timeoutSeconds to {budget}s in all."), []);
    called.retain(|hook| !hook.is_twin);
    Some(if called.is_empty() {
        finding
    } else {
        scope::protect(context, finding, called.into_iter())
    })
}

/// Those of `hooks` that fail open and are called for `write`, where together they outlast its caller.
pub fn stalling<'a>(
    context: &Context<'_>,
    hooks: impl Iterator<Item = &'a Hook>,
    write: &Write,
) -> Option<Vec<&'a Hook>> {
    let is_called = |hook: &&Hook| {
        !hook.fails_closed()
            && !hook.is_twin
            && hook.gates(context.snapshot, &write.request, &write.labels)
    };
    let called = Vec::from_iter(hooks.filter(is_called));
    let (group, resource, _) = write.request.parts();
    (hook::wait(called.iter().copied()).total() >= timeouts::deadline((group, resource)))
        .then_some(called)
}

pub fn hung<'a>(context: &'a Context<'_>, diagnoses: &[Diagnosis]) -> Vec<&'a Hook> {
    context
        .hooks
        .iter()
        .filter(|hook| diagnoses.iter().any(|diagnosis| diagnosis.hangs && diagnosis.is_of(hook)))
        .collect()
}

/// A write of each kind that this entry is called for.
fn writes_to(hook: &Hook) -> Vec<Write> {
    let mut writes = Vec::new();
    for rule in &hook.matcher.rules {
        for (resource, operation) in rule.spelled_out().1.iter().cartesian_product(Operation::ALL) {
            let resource = resource.replace(".*", "").replace("/*", "").replace('*', "pods");
            let anywhere = Request::anywhere("anyone", operation, &resource);
            let cluster_scoped = Request::new("anyone", operation, &resource, "");
            let request = if is_cluster_scoped(&resource) { cluster_scoped } else { anywhere };
            writes.push(Request { kind: Kind::Configured, ..request }.into());
        }
    }
    writes
}

/// Reports the first write that times out now behind entries that fail open, or else the first
/// critical write that could.
pub fn add_up(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Option<Finding> {
    let namespaces = context.critical_namespaces.iter();
    let pods =
        namespaces.map(|namespace| Write::pod_creation("DaemonSet", namespace, &Labels::new()));
    let nodes = start::node(context.snapshot)
        .into_iter()
        .filter(|write| write.request.parts().1 == "nodes");
    let writes = Vec::from_iter(pods.chain(nodes));
    let hung = hung(context, diagnoses);
    let mut others = Vec::from_iter(hung.iter().flat_map(|hook| writes_to(hook)));
    others.splice(..0, context.requests.iter().cloned().map(Write::from));
    let all = writes.iter().chain(&others);
    let stalled = Vec::from_iter(
        all.filter_map(|write| Some((write, stalling(context, hung.iter().copied(), write)?))),
    );
    let culprits = Vec::from_iter(
        stalled.iter().flat_map(|(_, called)| called).copied().unique_by(|hook| &hook.object),
    );
    let now = stalled.into_iter().next();
    let is_now = now.is_some();
    let at_risk = |write| {
        Some((
            write,
            stalling(context, context.hooks.iter(), write).filter(|called| called.len() > 1)?,
        ))
    };
    let (write, called) = now.or_else(|| writes.iter().find_map(at_risk))?;

    let (group, resource, _) = write.request.parts();
    let total = hook::wait(called.iter().copied()).total();
    let deadline = timeouts::deadline((group, resource));
    let (severity, summary) = if is_now {
        (
            Severity::Error,
            format!(
                "They hang for {total}s in all, so the apiserver refuses all {resource} that match, even with Ignore."
            ),
        )
    } else {
        (
            Severity::Warning,
            format!(
                "If they hang, their timeouts add up to {total}s, and the apiserver refuses all {resource} that match, even with Ignore."
            ),
        )
    };
    let finding = Finding::new(Code::TimeoutsAddUp, severity, summary)
        .about(objects(called.iter().copied()))
        .evidence([format!("{} is given up after {deadline}s", write.request.shown())])
        .evidence(called.iter().copied().map(line))
        .undecided(called.iter().flat_map(|hook| hook.undecided()));
    let finding = if is_now {
        let also =
            BTreeSet::from_iter(culprits.iter().flat_map(|hook| agents::gated(context, hook)));
        let caution = if also.is_empty() { "" } else { " Drop any --also in which tenants write." };
        let prose = format!(
            "First let critical requests through.{caution} For other requests, add --allow RULE or --everyone:"
        );
        finding.rescue(context, &prose, objects(culprits), &also)
    } else {
        finding
    };
    let finding = finding.cure(
        format!("Lower timeoutSeconds to {}s in all.", timeouts::budget((group, resource))),
        [],
    );
    Some(scope::protect(context, finding, called.into_iter()))
}

fn line(hook: &Hook) -> String {
    let policy = if hook.fails_closed() { "Fail" } else { "Ignore" };
    let twice = if hook.entry.calls() > 1 { " twice, under IfNeeded" } else { "" };
    format!("{}s{twice}: {} of {} ({policy})", hook.entry.timeout(), hook.shown(), hook.object.name)
}
