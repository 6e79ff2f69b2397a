//! A guard's state, for a person.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::admin::Status;
use crate::backend::BackendStatus;
use crate::cli::output::{labelled, table};
use crate::doctor::Severity;
use crate::ledger::{Entry, Listing};
use crate::protect::plan::State;
use crate::telemetry::RecheckResult;
use crate::trust::TrustStatus;

const RECENT_BYPASSES: usize = 15;

pub fn render(status: &Status, ledger: &Listing) -> String {
    let reach = match status.cluster.as_ref().and_then(|cluster| cluster.reachable) {
        Some(true) => ", reached by the apiserver",
        Some(false) => ", NOT reached by the apiserver",
        None => "",
    };
    let readiness = if status.ready { "ready" } else { "not ready" };
    let heading = format!(
        "webhook-guard {} on {}: {readiness}{reach}\nIts certificate: {}",
        status.version,
        status.listen,
        trust(&status.certificate.overall)
    );
    let route = |route: &BackendStatus| {
        [
            route.name.clone(),
            if route.healthy { "up" } else { "DOWN" }.into(),
            ago(route.since),
            trust(&route.certificate),
        ]
    };
    let protections = status.cluster.iter().flat_map(|cluster| &cluster.protection);
    let protection = |p: &crate::protect::Protection| {
        let why = if p.state == State::Protected { p.why.clone() } else { String::new() };
        [
            p.configuration.clone(),
            p.kind.map_or("-", |kind| kind.as_str()).into(),
            p.state.label().into(),
            why,
        ]
    };
    let overrides = status.overrides.iter().map(|lift| {
        [
            lift.name.clone(),
            format!("{}{}", lift.expires, if lift.expired { " (expired)" } else { "" }),
        ]
    });
    let problems: Vec<_> = problems(status).iter().map(|problem| labelled("- ", problem)).collect();
    let sections = [
        heading,
        titled(["ROUTE", "WEBHOOK", "SINCE", "CERTIFICATE"], status.routes.iter().map(route)),
        titled(["CONFIGURATION", "KIND", "STATE", ""], protections.map(protection)),
        titled(["OVERRIDE", "EXPIRES"], overrides),
        bypasses(ledger),
        if problems.is_empty() {
            "No problems.".into()
        } else {
            format!("Problems:\n{}", problems.join("\n"))
        },
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Those that need a person come first, then pods, so that leases do not hide them.
fn bypasses(ledger: &Listing) -> String {
    let result = |entry: &Entry| entry.recheck.as_ref().and_then(|recheck| recheck.result);
    let mut entries: Vec<_> = ledger.bypasses.iter().collect();
    entries.sort_by_key(|entry| {
        (
            result(entry) != Some(RecheckResult::Denied),
            result(entry) != Some(RecheckResult::Mutated),
            entry.subject.resource != "pods",
        )
    });
    let row = |entry: &&Entry| {
        let recheck = match (&entry.recheck, result(entry)) {
            (None, _) if entry.dry_run => "- (a dry run)".into(),
            (None, _) => format!("- ({})", entry.outcome.label()),
            (Some(_), None) => "pending".into(),
            (Some(recheck), Some(RecheckResult::Denied)) => {
                format!("denied: {}", recheck.detail.as_deref().unwrap_or_default())
            }
            (Some(_), Some(RecheckResult::Mutated)) => {
                "mutated: it lacks the webhook's changes".into()
            }
            (Some(_), Some(result)) => result.label().into(),
        };
        [
            entry.subject.to_string(),
            entry.subject.user.clone(),
            ago(entry.last),
            entry.count.to_string(),
            recheck,
        ]
    };
    let mut text = titled(
        ["ADMITTED UNCHECKED", "BY", "LAST", "TIMES", "RECHECK"],
        entries.iter().take(RECENT_BYPASSES).map(row),
    );
    if entries.len() > RECENT_BYPASSES {
        text += &format!("\n… and {} more; `-o json` lists them", entries.len() - RECENT_BYPASSES);
    }
    if ledger.dropped > 0 {
        text += &format!("\n{} earlier ones were dropped; the audit log has them", ledger.dropped);
    }
    text
}

fn problems(status: &Status) -> Vec<String> {
    let mut problems = status.config_problems.clone();
    for check in &status.certificate.checks {
        problems.extend(check.problem.iter().map(|p| {
            format!(
                "The guard's certificate, against {}: {}.\nCure: {}",
                check.source, p.cause, p.cure
            )
        }));
    }
    problems.extend(status.certificate.held_back.iter().map(|held| {
        format!(
            "A new certificate is held back until {} trusts it: {}.\nCure: {}",
            held.source, held.problem.cause, held.problem.cure
        )
    }));
    problems.extend(route_problems(&status.routes));
    if let Some(cluster) = &status.cluster {
        problems.extend(cluster.problems.iter().cloned());
        for protection in &cluster.protection {
            let is_fine = matches!(protection.state, State::Protected | State::Observed);
            let texts = protection.warnings.iter().chain((!is_fine).then_some(&protection.why));
            problems.extend(texts.map(|text| {
                format!("{} ({}): {text}", protection.configuration, protection.state.label())
            }));
        }
    }
    for found in &status.denial_loops {
        let cure =
            found.cure.as_deref().unwrap_or("Fix the object or the policy that the denial names.");
        let (subject, since) = (&found.subject, found.since.strftime("%Y-%m-%dT%H:%M:%SZ"));
        problems.push(format!(
            "Denial loop on {}: {} was denied {subject} {} times since {since}.\nDenial:\n  {}\nCure: {cure}",
            subject.route, subject.user, found.count, found.denial
        ));
    }
    problems.extend(
        status.overrides.iter().filter(|lift| lift.expired).map(|lift| {
            format!("The override {} has expired; remove it from the config.", lift.name)
        }),
    );
    let findings = status.doctor.iter().flat_map(|digest| &digest.findings);
    problems.extend(findings.filter(|found| found.severity == Severity::Error).map(|found| {
        format!(
            "{} on {} {}: {}\nCure: `webhook-guard doctor` prints it",
            found.code, found.kind, found.name, found.summary
        )
    }));
    problems.dedup();
    problems
}

/// A webhook's entries mostly fail together, so routes with the same problem share one text.
fn route_problems(routes: &[BackendStatus]) -> Vec<String> {
    let mut sharing = BTreeMap::<String, Vec<&str>>::new();
    for route in routes {
        let problem = match (&route.certificate.problem, &route.cause) {
            (Some(problem), _) => format!(": {}.\nCure: {}", problem.cause, problem.cure),
            (None, Some(cause)) => format!(
                " is down: {cause}.\nCure: look at the pods, logs and Service behind {}",
                route.webhook
            ),
            (None, None) => continue,
        };
        sharing.entry(problem).or_default().push(&route.name);
    }
    sharing.into_iter().map(|(problem, names)| names.join(", ") + &problem).collect()
}

fn titled<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [titles.map(str::to_owned)].into_iter().chain(rows).collect();
    if rows.len() > 1 { table(&rows) } else { String::new() }
}

fn trust(status: &TrustStatus) -> String {
    let until = status
        .expires
        .map(|expires| format!(", until {}", expires.strftime("%Y-%m-%d")))
        .unwrap_or_default();
    match (&status.problem, status.trusted) {
        (Some(problem), _) => format!("NOT trusted ({})", problem.code),
        (None, Some(_)) => format!("trusted{until}"),
        (None, None) => format!("unknown ({})", status.unknown.as_deref().unwrap_or_default()),
    }
}

fn ago(time: Timestamp) -> String {
    match Timestamp::now().duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s ago"),
        seconds @ ..7200 => format!("{}m ago", seconds / 60),
        seconds @ ..172_800 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}
