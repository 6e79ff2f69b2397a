//! `slow-on-leases`: timeouts that add up to a lost leader election, whatever the failurePolicy.

use std::cmp::Reverse;

use super::hook::Hook;
use super::requests::Request;
use super::{Context, objects, scope};
use crate::admission::{Operation, Phase};
use crate::doctor::report::Code;
use crate::doctor::selector::Labels;
use crate::doctor::{Finding, Severity};
use crate::protect::LEASE_SECONDS;
use crate::protect::marks::LEASE_ENTRY_PREFIX;

pub fn slow(context: &Context<'_>) -> Option<Finding> {
    let (user, leases) = ("system:kube-controller-manager", "leases.coordination.k8s.io");
    let renewal = Request::new(user, Operation::Update, leases, "kube-system");
    let is_called = |hook: &&Hook| {
        (!hook.is_twin || hook.entry.name.starts_with(LEASE_ENTRY_PREFIX))
            && hook.gates(context.facts, &renewal, &Labels::new())
    };
    let mut called: Vec<_> = context.hooks.iter().filter(is_called).collect();
    let timeouts = |phase| {
        called.iter().filter(move |hook| hook.phase == phase).map(|hook| hook.entry.timeout())
    };
    let in_turn: u32 = timeouts(Phase::Mutating).sum();
    let in_parallel = timeouts(Phase::Validating).max().unwrap_or(0);
    if in_turn + in_parallel <= LEASE_SECONDS {
        return None;
    }
    called.sort_by_key(|hook| (hook.is_twin, Reverse(hook.entry.timeout())));
    let line = |hook: &&Hook| {
        let policy = if hook.fails_closed() { "Fail" } else { "Ignore" };
        format!("{}s: {} of {} ({policy})", hook.entry.timeout(), hook.shown(), hook.object.name)
    };
    let summary = format!(
        "Hung webhooks would hold each renewal of a lease in kube-system for {}s, even with Ignore.",
        in_turn + in_parallel
    );
    let finding = Finding::new(Code::SlowOnLeases, Severity::Warning, summary)
        .about(objects(called.iter().copied()))
        .seen([format!(
            "{in_turn}s for the mutating entries, in turn, and {in_parallel}s for the slowest validating one"
        )])
        .seen(called.iter().map(line))
        .so([format!(
            "past {LEASE_SECONDS}s, the scheduler and the controller-manager lose their elections and exit"
        )])
        .unless(called.iter().flat_map(|hook| hook.undecided()))
        .cure(format!("Take leases out of these rules, or lower timeoutSeconds to {LEASE_SECONDS}s in all."), []);
    called.retain(|hook| !hook.is_twin);
    Some(if called.is_empty() {
        finding
    } else {
        scope::protect(context, finding, called.into_iter())
    })
}
