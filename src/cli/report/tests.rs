//! The morning after a night of several incidents. `INSTA_UPDATE=always` rewrites the snapshots.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::summary::Summary;
use super::{details, document};
use crate::admission::Operation;
use crate::analysis::{Commands, Severity};
use crate::audit::incidents::incidents;
use crate::audit::outages::Outage;
use crate::audit::report::{Gap, GapKind, OutageReport, Report};
use crate::audit::{Entry, Listing};
use crate::cli::output::MAX_WIDTH;
use crate::operations::report::FlaggedObject;
use crate::telemetry::RecheckResult;

const CONTROLLER: &str = "system:serviceaccount:kube-system:daemon-set-controller";

fn at(minute: i64) -> Timestamp {
    "2030-01-31T03:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_mins(minute)
}

fn bypass(resource: &str, name: &str, class: &str, result: Option<&str>, count: u64) -> Entry {
    serde_json::from_value(json!({
        "route": "gatekeeper/validating/validation.gatekeeper.sh", "path": "/", "user": CONTROLLER,
        "operation": "CREATE", "resource": resource, "namespace": "kube-system", "name": name,
        "outcome": "bypassed", "dryRun": name == "dry", "first": at(1), "last": at(2), "count": count,
        "rule": "core", "cause": "", "recheck": {"result": result}, "class": class,
    }))
    .unwrap()
}

fn outage(webhook: &str, reason: &str, from: i64, to: i64) -> OutageReport {
    let outage = Outage {
        webhook: webhook.into(),
        from: at(from),
        to: Some(at(to)),
        why: "it failed".into(),
        reason: Some(reason.into()),
        engaged_at: None,
    };
    OutageReport { outage, admitted: 40, spanning: 0, bypasses: Vec::new() }
}

fn gap(kind: GapKind, webhook: Option<&str>, from: i64, to: i64) -> Gap {
    Gap {
        webhook: webhook.map(Into::into),
        ..Gap::new(kind, (at(from), Some(at(to))), "why".into())
    }
}

/// A wrong CA, a drain that begins as it is mended, and a power loss with a rescue.
fn night() -> Report {
    let mut bypasses = Vec::from_iter(
        (0..150).map(|n| bypass("configmaps", &format!("map-{n}"), "other", Some("allowed"), 1)),
    );
    bypasses.extend([
        bypass("pods", "debug-shell", "pod", Some("denied"), 1),
        bypass("pods", "antrea-agent-*", "pod", Some("mutated"), 1),
        bypass("secrets", "token", "other", Some("unknown"), 1),
        bypass("leases.coordination.k8s.io", "kube-scheduler", "routine", None, 2400),
        bypass("pods", "dry", "pod", None, 12),
    ]);
    let mut outages = vec![
        outage("windows-gmsa-webhook", "certificate", 0, 9),
        outage("windows-gmsa-webhook", "connect", 9, 12),
        outage("gatekeeper", "connect", 10, 12),
        outage("gatekeeper", "connect", 31, 33),
        outage("a-webhook-with-a-name-that-goes-on-and-on", "connect", 31, 34),
    ];
    outages[0].bypasses = bypasses.clone();
    Report {
        since: at(-600),
        until: at(300),
        outages,
        listing: Listing { bypasses, ..Listing::default() },
        dropped_outages: 0,
        gaps: vec![
            gap(GapKind::FailedOpen, Some("windows-gmsa-webhook"), 0, 1),
            gap(GapKind::ReplicaLost, None, 24, 25),
            gap(GapKind::GuardDown, None, 24, 31),
            gap(GapKind::Rescue, Some("gatekeeper"), 30, 32),
        ],
        running: vec!["webhook-guard-a".into()],
        stray: Vec::new(),
    }
}

fn flagged(name: &str, result: RecheckResult, detail: Option<&str>) -> FlaggedObject {
    FlaggedObject {
        resource: "pods".into(),
        namespace: "kube-system".into(),
        name: name.into(),
        webhook: "gatekeeper".into(),
        result,
        detail: detail.map(Into::into),
        user: Some(if detail.is_some() { "alice" } else { CONTROLLER }.into()),
        operation: Operation::Create,
        time: at(1),
        unconfirmed: None,
        command: format!("kubectl -n kube-system delete pods/{name}"),
    }
}

#[test]
fn the_morning_after() {
    let report = night();
    let summary = Summary {
        report: &report,
        flagged: &[
            flagged(
                "debug-shell",
                RecheckResult::Denied,
                Some("validation.gatekeeper.sh answered with code 403"),
            ),
            flagged("antrea-agent-x7k2p", RecheckResult::Mutated, None),
        ],
        incidents: &incidents(&report),
        recheck_command: Some("webhook-guard report --recheck".into()),
        shows_all: false,
        commands: &Commands::default(),
    };
    let text = document::text(&summary.blocks());
    assert!(text.lines().count() <= 40, "{text}");
    let all = document::text(&details::of(&report));
    assert!(all.contains("map-149") && all.contains("kube-scheduler"), "{all}");
    assert_eq!(text.lines().chain(all.lines()).find(|line| line.chars().count() > MAX_WIDTH), None);
    assert_eq!(summary.worst(), Some(Severity::Error));
    insta::assert_snapshot!("text", text);
    insta::assert_snapshot!("markdown", document::markdown(&summary.blocks()));
}

#[test]
fn a_long_outage_or_a_long_gap_swallows_no_unrelated_outage() {
    let outages = vec![
        outage("abandoned", "connect", 0, 900),
        outage("a", "connect", 100, 101),
        outage("a", "connect", 200, 201),
    ];
    let gaps = vec![gap(GapKind::GuardUnreached, None, 99, 400)];
    let found = incidents(&Report { outages, gaps, ..night() });
    let found = Vec::from_iter(found.iter().map(|incident| (incident.from, incident.gaps.len())));
    assert_eq!(found, [(at(0), 0), (at(99), 1), (at(200), 0)]);
}
