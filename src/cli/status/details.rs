//! What `status --verbose` adds: replicas, routes, certificates, waits and recent bypasses.

use itertools::Itertools;
use jiff::Timestamp;

use crate::admin::Status;
use crate::audit::{Entry, Listing};
use crate::backend::BackendStatus;
use crate::cli::bypasses::{verdict, webhook};
use crate::cli::output::{bullet, labelled, paragraphs, section, titled};
use crate::controller::{Protection, View};
use crate::operations::status::stored::{ReplicaStatus, Stored};
use crate::text::ago;
use crate::trust::TrustStatus;

const RECENT_BYPASSES: usize = 15;

pub fn of_cluster(stored: &Stored) -> String {
    let now = stored.now;
    let row = |replica: &ReplicaStatus| {
        [replica.pod.clone(), replica.state.as_ref().into(), ago(replica.seen, now)]
    };
    let replicas = titled(["REPLICA", "STATE", "LAST HEARD FROM"], stored.replicas.iter().map(row));
    let Some((pod, status)) = stored.views().first().copied() else { return replicas };
    let source = if stored.is_alive() {
        format!("What follows is the view of {pod}.")
    } else {
        format!("What follows is OLD. It is what {pod} last stored, and may no longer hold.")
    };
    paragraphs([replicas, labelled("", &source), of_replica(status, &stored.ledger, now)])
}

pub fn of_replica(status: &Status, ledger: &Listing, now: Timestamp) -> String {
    let reach = match status.cluster.as_ref().and_then(|cluster| cluster.reachable) {
        Some(true) => ", reached by the apiserver",
        Some(false) => ", NOT reached by the apiserver",
        None => "",
    };
    let heading = format!(
        "webhook-guard {} on {}{reach}\nIts certificate: {}",
        status.version,
        status.listen,
        trust(&status.certificate.overall)
    );
    let protections = || status.cluster.iter().flat_map(|cluster| &cluster.protection);
    let protection = |Protection { configuration, kind, state, why, .. }: &Protection| {
        let kind = kind.map_or("-", |kind| kind.as_str());
        [configuration.clone(), kind.into(), state.as_ref().into(), why.clone()]
    };
    let waits = protections().flat_map(|Protection { configuration, waits, .. }| {
        waits.iter().map(move |wait| bullet(&format!("{configuration}: {wait}")))
    });
    let own = status.certificate.checks.iter().map(|check| (check.source.as_str(), &check.problem));
    let certificates =
        status.routes.iter().map(|route| (route.name.as_str(), &route.certificate.problem));
    let certificates = certificates.chain(own).filter_map(|(name, problem)| {
        Some(bullet(&format!("{name}: {}", problem.as_ref()?.cause)))
    });
    let overrides = status.overrides.iter().map(|lifting| {
        [
            lifting.name.clone(),
            format!("{}{}", lifting.expires, if lifting.expired { " (expired)" } else { "" }),
        ]
    });
    paragraphs([
        labelled("", &heading),
        routes(status, now),
        section("Certificates that are not trusted:", certificates),
        titled(["CONFIGURATION", "KIND", "STATE", "DETAIL"], protections().map(protection)),
        section("Shortened waits:", waits),
        titled(["OVERRIDE", "EXPIRES"], overrides),
        bypasses(ledger, now),
    ])
}

fn routes(status: &Status, now: Timestamp) -> String {
    let views = status.cluster.as_ref().map_or(&[][..], |cluster| &cluster.apiserver);
    let row = |route: &BackendStatus| {
        let up = route.endpoints.iter().filter(|endpoint| endpoint.healthy).count();
        let all = route.endpoints.len();
        let view = views.iter().find(|view| view.route == route.name).map(|view| view.state);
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
        [route.name.to_string(), health, ago(route.since, now), trust(&route.certificate)]
    };
    titled(["ROUTE", "HEALTH", "SINCE", "CERTIFICATE"], status.routes.iter().map(row))
}

fn bypasses(ledger: &Listing, now: Timestamp) -> String {
    let entries = Vec::from_iter(ledger.bypasses.iter().sorted_by_key(|entry| entry.urgency()));
    let row = |entry: &&Entry| {
        let Entry { subject, last, count, .. } = entry;
        [
            subject.to_string(),
            subject.user.clone(),
            webhook(entry),
            ago(*last, now),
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

fn trust(status: &TrustStatus) -> String {
    let until = status.expires.map(|end| format!(", until {}", end.strftime("%Y-%m-%d")));
    match (&status.problem, status.trusted) {
        (Some(problem), _) => format!("NOT trusted ({})", problem.code),
        (None, Some(_)) => format!("trusted{}", until.unwrap_or_default()),
        (None, None) => format!("unknown ({})", status.unknown.as_deref().unwrap_or_default()),
    }
}
