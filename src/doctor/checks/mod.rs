//! From a snapshot to a report: one file a family of checks. No I/O.

mod aggregated;
mod broken;
mod certificates;
mod commands;
mod hook;
mod leases;
mod protection;
mod requests;
mod restorers;
mod scope;
mod service;
mod workloads;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use self::commands::Commands;
use self::hook::Hook;
pub(super) use self::hook::Matcher;
use self::requests::Request;
use super::callee::{Callee, Role};
use super::report::{Code, Counts};
use super::{Criteria, Facts, Finding, Gap, Object, Report, Severity, Unchecked};
use crate::policy::Rules;

/// What every check is given.
struct Context<'a> {
    facts: &'a Facts,
    criteria: &'a Criteria,
    rules: Rules,
    critical_namespaces: BTreeSet<String>,
    requests: Vec<Request>,
    hooks: Vec<Hook>,
    commands: Commands,
}

/// A callee, and what is wrong with it.
struct Diagnosis {
    callee: Callee,
    /// They name no object, so that one cause reads the same whoever suffers from it.
    faults: Vec<Finding>,
    /// No call can succeed.
    is_dead: bool,
}

pub fn check(facts: &Facts, criteria: &Criteria) -> Report {
    let rules = facts.rules(criteria);
    let critical_namespaces = facts.critical_namespaces(&rules);
    let context = Context {
        facts,
        criteria,
        requests: requests::critical(&rules, &critical_namespaces, criteria),
        hooks: Hook::all(facts, criteria),
        commands: Commands::new(&criteria.access),
        critical_namespaces,
        rules,
    };
    let mut unchecked = facts.unchecked.clone();
    let diagnose = |callee| diagnose(&context, callee, &mut unchecked);
    let diagnoses: Vec<_> = facts.callees().into_iter().map(diagnose).collect();

    let mut findings = broken::webhooks(&context, &diagnoses);
    findings.extend(workloads::blocked(&context, &diagnoses));
    findings.extend(broken::conversions(&context, &diagnoses));
    findings.extend(aggregated::apis(&context, &diagnoses));
    findings.extend(scope::blocks_critical(&context));
    findings.extend(scope::blocks_itself(&context));
    findings.extend(leases::slow(&context));
    findings.extend(protection::pairs(&context, &diagnoses, &mut unchecked));
    findings.extend(protection::unclaimed(&context));
    unchecked.sort();
    unchecked.dedup();

    let count = |is_it: fn(Role) -> bool| diagnoses.iter().filter(|d| is_it(d.callee.role)).count();
    Report {
        findings: worst_first(findings),
        complete: unchecked.is_empty(),
        unchecked,
        checked: Counts {
            webhooks: count(|role| role == Role::Admission),
            api_services: count(|role| matches!(role, Role::Aggregated { .. })),
            conversions: count(|role| role == Role::Conversion),
        },
        checked_at: Some(facts.now),
    }
}

fn diagnose(context: &Context<'_>, callee: Callee, unchecked: &mut Vec<Unchecked>) -> Diagnosis {
    let dials = service::Dials::of(context.facts, &callee);
    let mut faults = Vec::from_iter(service::fault(context, &callee, &dials));
    let is_unreachable = faults.iter().any(|fault| fault.severity == Severity::Error);
    if faults.iter().all(|fault| fault.code != Code::ServiceMissing) {
        faults.extend(certificates::fault(context, &callee, &dials, is_unreachable));
    }
    if faults.iter().all(|fault| fault.severity != Severity::Error) {
        faults.extend(service::self_reported(&callee, &dials));
    }
    let is_broken = faults.iter().any(|fault| fault.severity == Severity::Error);
    if !is_broken {
        let gap = |(place, why)| {
            let what = format!("{} at {place}", callee.target());
            Unchecked::new(Gap::NotDialled, what, format!("could not try: {why}"))
        };
        unchecked.extend(dials.untried().map(gap));
    }
    let is_any_trusted = dials.served().any(|(_, assessment)| assessment.problem.is_none());
    Diagnosis { callee, faults, is_dead: is_broken && !is_any_trusted }
}

/// A cause ranks as its worst consequence does, and the consequence follows it.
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

impl Context<'_> {
    fn hook(&self, callee: &Callee) -> Option<&Hook> {
        let is_it = |hook: &&Hook| hook.entry.name == callee.entry && hook.object == callee.object;
        self.hooks.iter().find(is_it)
    }
}

/// The first few, and how many more.
fn some<T: AsRef<str>>(items: impl IntoIterator<Item = T>, limit: usize) -> String {
    let items: Vec<_> = items.into_iter().collect();
    let shown: Vec<_> = items.iter().take(limit).map(AsRef::as_ref).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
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
