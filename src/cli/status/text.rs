//! A guard's state, for a person.

use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::Timestamp;

use crate::admin::{OverrideStatus, Status};
use crate::analysis::Severity;
use crate::audit::{Entry, Listing};
use crate::backend::{BackendStatus, CutShort};
use crate::cli::bypasses::{verdict, webhook};
use crate::cli::output::{labelled, titled};
use crate::clock;
use crate::controller::{ApiserverView, View};
use crate::route_name::RouteName;
use crate::shell::program;
use crate::trust::{Explanation, TrustStatus};

const RECENT_BYPASSES: usize = 15;

const DISCOVERY_OFF: &str =
    "Discovery is off, so a webhook that is not listed here is not protected.";

pub fn render(status: &Status, ledger: &Listing, problems: &[String]) -> String {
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
    let views = status.cluster.as_ref().map_or(&[][..], |cluster| &cluster.apiserver);
    let route = |route: &BackendStatus| {
        let up = route.endpoints.iter().filter(|it| it.healthy).count();
        let all = route.endpoints.len();
        let view = views.iter().find(|it| it.route == route.name).map(|it| it.state);
        let mut health = match route.healthy {
            _ if view == Some(View::Alone) => "only the apiserver can call it".into(),
            true if up < all => format!("{up} of {all} up"),
            true => "up".into(),
            false => "DOWN".into(),
        };
        health.extend(route.max_wait_seconds.map(|seconds| format!(" (maxWait {seconds}s)")));
        health += match view {
            Some(View::Reaches) => "; the apiserver reaches it",
            Some(View::Failing) => "; the apiserver's calls FAIL",
            Some(View::Unreachable) => "; the apiserver CANNOT call it",
            Some(View::Alone | View::Unknown) | None => "",
        };
        [route.name.to_string(), health, ago(route.since), trust(&route.certificate)]
    };
    let protections = status.cluster.iter().flat_map(|cluster| &cluster.protection);
    let protection = |p: &crate::controller::Protection| {
        let why = if p.is_fine() { p.why.clone() } else { String::new() };
        let kind = p.kind.map_or("-", |kind| kind.as_str());
        [p.configuration.clone(), kind.into(), p.state.as_ref().into(), why]
    };
    let overrides = status.overrides.iter().map(|it| {
        [it.name.clone(), format!("{}{}", it.expires, if it.expired { " (expired)" } else { "" })]
    });
    let problems = problems.iter().map(|problem| labelled("- ", problem)).join("\n");
    let unseen = status.cluster.iter().flat_map(|cluster| &cluster.unseen);
    let unseen = unseen.map(|what| labelled("- ", what)).join("\n");
    let sections = [
        heading,
        titled(["ROUTE", "WEBHOOK", "SINCE", "CERTIFICATE"], status.routes.iter().map(route)),
        titled(["CONFIGURATION", "KIND", "STATE", ""], protections.map(protection)),
        if status.cluster.iter().any(|cluster| cluster.discovery_off) {
            DISCOVERY_OFF.into()
        } else {
            String::new()
        },
        titled(["OVERRIDE", "EXPIRES"], overrides),
        bypasses(ledger),
        if unseen.is_empty() { unseen } else { format!("The guard cannot see:\n{unseen}") },
        if problems.is_empty() { "No problems.".into() } else { format!("Problems:\n{problems}") },
    ];
    sections.into_iter().filter(|section| !section.is_empty()).join("\n\n")
}

fn bypasses(ledger: &Listing) -> String {
    let entries = Vec::from_iter(ledger.bypasses.iter().sorted_by_key(|entry| entry.urgency()));
    let row = |entry: &&Entry| {
        let Entry { subject, last, count, .. } = entry;
        [
            subject.to_string(),
            subject.user.clone(),
            webhook(entry),
            ago(*last),
            count.to_string(),
            verdict(entry),
        ]
    };
    let mut text = titled(
        ["ADMITTED UNCHECKED", "BY", "WEBHOOK", "LAST", "TIMES", "RECHECK"],
        entries.iter().take(RECENT_BYPASSES).map(row),
    );
    if entries.len() > RECENT_BYPASSES {
        text += &format!("\n… and {} more; `-o json` lists them", entries.len() - RECENT_BYPASSES);
    }
    if ledger.dropped.count > 0 {
        text += &format!(
            "\n{} earlier ones were dropped; the guard's log and the audit log have them",
            ledger.dropped.count
        );
    }
    text
}

pub fn problems(status: &Status) -> Vec<String> {
    let mut problems = status.config_problems.clone();
    for check in &status.certificate.checks {
        let Some(Explanation { cause, cure, .. }) = &check.problem else { continue };
        let source = &check.source;
        problems.push(format!("The guard's certificate, against {source}: {cause}.\nCure: {cure}"));
    }
    problems.extend(status.certificate.held_back.iter().map(|held| {
        format!(
            "A new certificate is held back until {} trusts it: {}.\nCure: {}",
            held.source, held.problem.cause, held.problem.cure
        )
    }));
    let views = status.cluster.as_ref().map_or(&[][..], |cluster| &cluster.apiserver);
    problems.extend(route_problems(&status.routes, views));
    if let Some(cluster) = &status.cluster {
        problems.extend(cluster.problems.iter().cloned());
        for protection in &cluster.protection {
            let texts = protection
                .warnings
                .iter()
                .chain((!protection.is_fine()).then_some(&protection.why));
            problems.extend(texts.map(|text| {
                format!("{} ({}): {text}", protection.configuration, protection.state.as_ref())
            }));
        }
    }
    for found in &status.denial_loops {
        let cure =
            found.cure.as_deref().unwrap_or("Fix the object or the policy that the denial names.");
        let subject = &found.subject;
        let since = found.since.strftime("%Y-%m-%dT%H:%M:%SZ");
        problems.push(format!(
            "Denial loop on {}: {} was denied {subject} {} times since {since}.\nDenial:\n  {}\nCure: {cure}",
            subject.route, subject.user, found.count, found.denial
        ));
    }
    for OverrideStatus { name, .. } in status.overrides.iter().filter(|it| it.expired) {
        problems.push(format!("The override {name} has expired; remove it from the config."));
    }
    for OverrideStatus { name, idle, .. } in status.overrides.iter().filter(|it| !it.expired) {
        problems.extend(
            idle.as_ref().map(|why| format!("The override {name} can never apply: {why}.")),
        );
    }
    if let Some(record) = &status.record {
        problems.extend(record.problem.iter().chain(&record.event_problem).cloned());
        problems.extend((record.lost_rechecks > 0).then(|| {
            format!("{} bypasses were not rechecked, since their replica stopped first.\nCure: {} report --recheck", record.lost_rechecks, program())
        }));
    }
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
fn route_problems(routes: &[BackendStatus], views: &[ApiserverView]) -> Vec<String> {
    let mut sharing = BTreeMap::<String, Vec<&str>>::new();
    let is_down = |name: &RouteName| routes.iter().any(|it| it.name == *name && !it.healthy);
    for ApiserverView { route, state, cause } in views {
        let cause = cause.as_deref().unwrap_or_default();
        let problem = match state {
            View::Unreachable if !is_down(route) => format!(
                ": {cause}.\nCure: look at its pods, and at the path from the control plane to them"
            ),
            View::Failing if !is_down(route) => format!(
                ": the apiserver does not get every verdict: {cause}.\nCure: look at the webhook's logs; a caller's own short timeout can cause this too"
            ),
            _ => continue,
        };
        sharing.entry(problem).or_default().push(route);
    }
    // A webhook that only the apiserver can call is working.
    let is_alone =
        |name: &RouteName| views.iter().any(|it| it.route == *name && it.state == View::Alone);
    for route in routes.iter().filter(|it| !is_alone(&it.name)) {
        let mut problems = Vec::from_iter(match (&route.certificate.problem, &route.cause) {
            (Some(problem), _) => Some(format!(": {}.\nCure: {}", problem.cause, problem.cure)),
            (None, Some(cause)) => Some(format!(
                " is down: {cause}.\nCure: look at the pods, logs and Service behind {}",
                route.webhook
            )),
            (None, None) => None,
        });
        problems.extend(route.endpoints.iter().filter(|_| route.healthy).filter_map(|it| {
            let (address, cause) = (&it.address, it.cause.as_ref()?);
            let pod = it.pod.as_ref().map(|pod| format!(" (pod {pod})")).unwrap_or_default();
            Some(format!(
                ": the endpoint {address}{pod} is down, and the others take its calls: {cause}.\nCure: restart it; the apiserver's own calls may still go there"
            ))
        }));
        problems.extend(route.cut_short.iter().map(|CutShort { at, waited_seconds, took_seconds }| {
            format!(
                ": {}, a request was bypassed after {waited_seconds}s, and its verdict came after {took_seconds:.1}s, within the webhook's own timeout.\nCure: if it is often that slow, raise or remove maxWait; on a static route, add 2s to timeoutSeconds",
                ago(*at)
            )
        }));
        problems.into_iter().for_each(|it| sharing.entry(it).or_default().push(&route.name));
    }
    sharing.into_iter().map(|(problem, names)| names.join(", ") + &problem).collect()
}

fn trust(status: &TrustStatus) -> String {
    let until = status.expires.map(|it| format!(", until {}", it.strftime("%Y-%m-%d")));
    match (&status.problem, status.trusted) {
        (Some(problem), _) => format!("NOT trusted ({})", problem.code),
        (None, Some(_)) => format!("trusted{}", until.unwrap_or_default()),
        (None, None) => format!("unknown ({})", status.unknown.as_deref().unwrap_or_default()),
    }
}

pub fn ago(time: Timestamp) -> String {
    match clock::now().duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s ago"),
        seconds @ ..7200 => format!("{}m ago", seconds / 60),
        seconds @ ..172_800 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}
