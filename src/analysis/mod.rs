//! `doctor`'s checks, with one file for each family, the drill, and what `rescue` tries. No I/O.

mod agents;
mod aggregated;
mod apiserver;
mod broken;
mod certificates;
mod commands;
mod conditions;
mod context;
mod cycles;
pub mod drill;
pub mod dry_runs;
pub mod exemptions;
mod gates;
mod hook;
mod maintenance;
pub mod ordinary;
mod policies;
mod protection;
pub mod repair;
mod report;
mod requests;
mod restorers;
pub mod rings;
mod scope;
mod service;
mod start;
mod survey;
mod terminating;
#[cfg(test)]
mod tests;
mod timeouts;
mod unclaimed;
pub mod values;
mod workloads;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use self::apiserver::ApiserverDiagnosis;
pub use self::commands::{Commands, named};
use self::context::Context;
pub use self::context::Criteria;
pub use self::cycles::{Cycle, cycles_left};
use self::hook::Hook;
use self::policies::Policies;
use self::report::Counts;
pub use self::report::{Code, Digest, Finding, Report, Severity};
pub use self::requests::{implied_groups, is_cluster_scoped, known_resources};
pub use self::survey::Survey;
use crate::model::objects::Workload;
use crate::model::{CallTarget, Gap, Object, Role, Snapshot, Unchecked};

/// A server that the apiserver calls, and what is wrong with it.
struct Diagnosis {
    target: CallTarget,
    /// These name no object yet, so that findings with the same cause compare equal and can be
    /// merged.
    faults: Vec<Finding>,
    /// No call can succeed.
    is_dead: bool,
    /// Each call fails only when its timeout expires.
    hangs: bool,
}

impl Diagnosis {
    fn is_of(&self, hook: &Hook) -> bool {
        hook.is(&self.target)
    }
}

pub fn check(snapshot: &Snapshot, criteria: &Criteria) -> Report {
    let context = Context::new(snapshot, criteria);
    let mut unchecked = snapshot.unchecked.clone();
    let targets = snapshot.call_targets().into_iter();
    let diagnoses: Vec<_> =
        targets.map(|target| diagnose(&context, target, &mut unchecked)).collect();

    let mut findings = broken::webhooks(&context, &diagnoses);
    findings.extend(workloads::blocked(&context, &diagnoses));
    findings.extend(broken::conversions(&context, &diagnoses));
    findings.extend(aggregated::apis(&context, &diagnoses));
    findings.extend(scope::blocks_critical(&context));
    findings.extend(scope::blocks_itself(&context));
    findings.extend(cycles::findings(&context, &diagnoses));
    findings.extend(agents::uncovered(&context));
    findings.extend(terminating::namespaces(&context, &diagnoses));
    findings.extend(timeouts::on_leases(&context));
    findings.extend(timeouts::add_up(&context, &diagnoses));
    findings.extend(protection::pairs(&context, &diagnoses, &mut unchecked));
    findings.extend(unclaimed::namespaces(&context));
    findings.extend(maintenance::blocked_in_an_outage(&context));
    findings.extend(maintenance::denied_evictions(&context));
    findings.extend(apiserver::unregistered(&context, &mut unchecked));
    findings.extend(policies::copies(&context));
    let mut policies = Policies::new(&context);
    findings.extend(policies.findings());
    unchecked.extend(policies.unchecked());
    unchecked.sort();
    unchecked.dedup();

    let count = |is_it: fn(Role) -> bool| diagnoses.iter().filter(|d| is_it(d.target.role)).count();
    Report {
        findings: worst_first(findings),
        ignored: Vec::new(),
        complete: unchecked.is_empty(),
        unchecked,
        checked: Counts {
            webhooks: count(|role| role == Role::Admission),
            api_services: count(|role| matches!(role, Role::Aggregated { .. })),
            conversions: count(|role| role == Role::Conversion),
        },
        checked_at: Some(snapshot.now),
    }
}

/// The findings on admission policies alone.
pub fn check_policies(snapshot: &Snapshot, criteria: &Criteria) -> Vec<Finding> {
    Policies::new(&Context::new(snapshot, criteria)).findings()
}

/// Those of `workloads` that lack pods, and whose pods one of these configurations is called for.
pub fn held_up(
    snapshot: &Snapshot,
    criteria: &Criteria,
    names: &BTreeSet<String>,
    mut workloads: Vec<Workload>,
) -> Vec<Workload> {
    let mut hooks = Hook::all(snapshot, &criteria.policy);
    hooks.retain(|hook| names.contains(&hook.object.name));
    workloads.retain(|workload @ Workload { kind, metadata, spec, .. }| {
        let creation = start::pod(kind, &metadata.namespace, &spec.template).swap_remove(0);
        workload.lacks_pods() && hooks.iter().any(|hook| hook.meets(snapshot, &creation))
    });
    workloads
}

fn diagnose(
    context: &Context<'_>,
    target: CallTarget,
    unchecked: &mut Vec<Unchecked>,
) -> Diagnosis {
    let dials = service::Dials::of(context.snapshot, &target);
    let mut faults = Vec::from_iter(service::fault(context, &target, &dials));
    let is_unreachable = faults.iter().any(|fault| fault.severity == Severity::Error);
    if faults.iter().all(|fault| fault.code != Code::ServiceMissing) {
        faults.extend(certificates::fault(context, &target, &dials, is_unreachable));
    }
    if faults.iter().all(|fault| fault.severity != Severity::Error) {
        faults.extend(service::self_reported(&target, &dials));
    }
    let is_broken = faults.iter().any(|fault| fault.severity == Severity::Error);
    let is_any_trusted = dials.served().any(|(_, assessment)| assessment.problem.is_none());
    if is_broken {
        let is_dead = !is_any_trusted;
        let hangs = !is_any_trusted && dials.is_any_hung();
        return Diagnosis { target, faults, is_dead, hangs };
    }
    let gap = |(place, why)| {
        let what = format!("{} at {place}", target.address());
        Unchecked::new(Gap::NotDialled, what, format!("could not try: {why}"))
    };
    unchecked.extend(dials.untried().map(gap));
    let mut is_dead = false;
    let mut hangs = false;
    match apiserver::diagnose(context, &target, is_any_trusted) {
        ApiserverDiagnosis::Nothing => {}
        ApiserverDiagnosis::Gap(gap) => unchecked.push(gap),
        ApiserverDiagnosis::Fault { finding, hangs: is_hung } => {
            is_dead = finding.severity == Severity::Error;
            hangs = is_hung;
            faults.push(*finding);
        }
    }
    Diagnosis { target, faults, is_dead, hangs }
}

/// Sorts by severity, except that a finding which causes another comes right before it.
fn worst_first(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|a, b| {
        let key = |f: &Finding| (Reverse(f.severity), f.code, f.object.name.clone(), f.object.kind);
        key(a).cmp(&key(b))
    });
    let (effects, mut rest): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.caused_by.is_some());
    let mut ordered: Vec<Finding> = Vec::new();
    for effect in effects {
        let explains = |cause: &Finding| {
            Some(cause.code) == effect.caused_by && cause.objects().any(|o| *o == effect.object)
        };
        if let Some(at) = rest.iter().position(explains) {
            ordered.push(rest.remove(at));
        }
        let after = ordered.iter().position(explains).map_or(ordered.len(), |at| at + 1);
        ordered.insert(after, effect);
    }
    ordered.extend(rest);
    ordered
}

/// Keeps the order of first appearance.
fn grouped<K: PartialEq, V>(items: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in items {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

fn objects<'a>(hooks: impl IntoIterator<Item = &'a Hook>) -> impl Iterator<Item = Object> {
    hooks.into_iter().map(|hook| hook.object.clone())
}
