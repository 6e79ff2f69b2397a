//! Gauges, read off the status at each scrape. What is not known has no series.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use prometheus::proto::MetricFamily;
use prometheus::{IntGaugeVec, Opts, Registry, register_int_gauge_vec_with_registry};

use super::Status;
use super::impact::{ColdStart, cold_start, impacts};
use crate::backend::BackendStatus;
use crate::controller::View;
use crate::trust::TrustStatus;

pub fn gather(status: &Status) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = Registry::new();
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let opts = Opts::new(name, help).namespace("webhook_guard");
        register_int_gauge_vec_with_registry!(opts, labels, registry)
    };
    let single = |name: &str, help: &str, value: Option<i64>| {
        gauge(name, help, &[]).map(|gauge| set(&gauge, &[], value))
    };

    let healthy = gauge("backend_healthy", "1 while the webhook is up.", &["route"])?;
    // Prometheus Operator gives every target the labels `endpoint` and `pod`.
    let labels = ["route", "address", "webhook_pod"];
    let endpoint_healthy = gauge("endpoint_healthy", "1 while this address is up.", &labels)?;
    let help = "1 when the apiserver's rules accept the chain.";
    let trusted = gauge("certificate_trusted", help, &["route", "side"])?;
    let help = "The earliest end in the chain, root included.";
    let expiry = gauge("certificate_expiry_timestamp_seconds", help, &["route", "side"])?;
    let help = "From when the first certificate to end counts as expiring.";
    let renewal = gauge("certificate_renewal_timestamp_seconds", help, &["route", "side"])?;
    let loops =
        gauge("denial_loops", "Controllers that keep getting the same denial.", &["route"])?;
    for BackendStatus { name, healthy: is_healthy, certificate, endpoints, .. } in &status.routes {
        for it in endpoints {
            let labels = [name.as_str(), &it.address, it.pod.as_deref().unwrap_or_default()];
            set(&endpoint_healthy, &labels, Some(it.healthy));
        }
        set(&healthy, &[name], Some(*is_healthy));
        set(&loops, &[name], Some(0));
        let backend_side = (certificate.trusted, certificate.clone());
        for (side, (is_trusted, dates)) in
            [("backend", backend_side), ("guard", guard_side(status, name))]
        {
            set(&trusted, &[name, side], is_trusted);
            set(&expiry, &[name, side], dates.expires.map(Timestamp::as_second));
            set(&renewal, &[name, side], dates.renewal_due().map(Timestamp::as_second));
        }
    }
    status
        .denial_loops
        .iter()
        .for_each(|found| loops.with_label_values(&[&found.subject.route]).inc());
    // `name` is as in the apiserver's own metrics, so that an alert can join the two.
    let help = "1 while the webhook is down and fails closed.";
    let refusing = gauge("refusing", help, &["route", "name"])?;
    let help = "1 where critical requests get past the webhook if it fails.";
    let covered = gauge("covered", help, &["route", "name"])?;
    for impact in impacts(status) {
        let labels = [impact.route.name.as_str(), impact.route.name.entry()];
        set(&refusing, &labels, Some(impact.is_refusing()));
        set(&covered, &labels, Some(impact.is_covered));
    }
    let recovers = match cold_start(status) {
        ColdStart::Recovers => Some(1),
        ColdStart::Blocked(_) => Some(0),
        ColdStart::Unknown => None,
    };
    single("cold_start_recovers", "1 where no webhook would stop a cold start.", recovers)?;
    let help = "1 while a new certificate waits for the bundle to trust it.";
    single("certificate_held_back", help, Some(status.certificate.held_back.is_some().into()))?;
    let help = "0 while the config or a file that it names cannot be used.";
    single("config_valid", help, Some(status.config_problems.is_empty().into()))?;
    let overrides =
        gauge("override_expiry_timestamp_seconds", "When each override lapses.", &["name"])?;
    for it in &status.overrides {
        set(&overrides, &[&it.name], Some(it.expires.as_second()));
    }

    if let Some(cluster) = &status.cluster {
        let help = "1 when the apiserver's own call reaches the guard.";
        single("reachable", help, cluster.reachable.map(i64::from))?;
        let help = "1 for the state that each configuration is in.";
        let protected = gauge("protected", help, &["kind", "configuration", "state"])?;
        let help = "1 where a lifeline is in place, and 0 where one is needed and missing.";
        let lifeline = gauge("lifeline", help, &["kind", "configuration"])?;
        let help = "1 while all critical requests go to the twin, for an outage.";
        let engaged = gauge("engaged", help, &["kind", "configuration"])?;
        let help = "1 while a configuration is on standby for this reason.";
        let fallback = gauge("fallback", help, &["kind", "configuration", "reason"])?;
        let help = "1 for how the apiserver's own calls to the webhook fare.";
        let view = gauge("apiserver_view", help, &["route", "state"])?;
        for it in &cluster.apiserver {
            set(&view, &[&it.route, it.state.as_ref()], Some(1));
        }
        let help =
            "1 for a webhook that gates others which gate it, where the guard would not free them.";
        let cycle = gauge("cycle", help, &["configuration"])?;
        for name in cluster.cycles.iter().flat_map(|ring| &ring.configurations) {
            set(&cycle, &[name], Some(1));
        }
        let help = "How many things the guard would look at, and cannot.";
        single("unseen", help, cluster.unseen.len().try_into().ok())?;
        for protection in &cluster.protection {
            let kind = protection.kind.map_or("none", |phase| phase.as_str());
            set(&protected, &[kind, &protection.configuration, protection.state.as_ref()], Some(1));
            let name = &protection.configuration;
            set(&engaged, &[kind, name], protection.kind.map(|_| protection.engaged));
            set(&lifeline, &[kind, name], protection.lifeline);
            for it in &protection.fallbacks {
                set(&fallback, &[kind, name, it.as_ref()], Some(1));
            }
        }
    }
    let help =
        "1 for a route whose fault is that of an earlier route, so that one alert serves both.";
    let same_cause = gauge("same_cause", help, &["route", "side"])?;
    echoes(status).for_each(|(route, side)| set(&same_cause, &[route, side], Some(1)));
    if let Some(record) = &status.record {
        single(
            "record_saved",
            "0 while the stored record cannot be written.",
            Some(record.problem.is_none().into()),
        )?;
        let help = "Bypasses whose replica stopped before it could recheck them.";
        single("rechecks_lost", help, record.lost_rechecks.try_into().ok())?;
    }
    if let Some(doctor) = &status.doctor {
        let labels = ["code", "severity", "kind", "name"];
        let findings = gauge("findings", "What doctor found in its last run.", &labels)?;
        for found in &doctor.findings {
            let values = [&found.code, found.severity.as_ref(), &found.kind, &found.name];
            findings.with_label_values(&values).inc();
        }
        let help = "What doctor could not read or dial in its last run.";
        single("doctor_unchecked", help, doctor.unchecked.len().try_into().ok())?;
        let help = "When doctor last read the cluster.";
        let time = doctor.checked_at;
        single("doctor_last_run_timestamp_seconds", help, time.map(Timestamp::as_second))?;
    }
    Ok(registry.gather())
}

fn set(gauge: &IntGaugeVec, labels: &[&str], value: Option<impl Into<i64>>) {
    if let Some(value) = value {
        gauge.with_label_values(labels).set(value.into());
    }
}

/// A server often has several entries and two configurations, and the guard has one certificate for all.
fn echoes(status: &Status) -> impl Iterator<Item = (&str, &str)> {
    let views = status.cluster.iter().flat_map(|cluster| &cluster.apiserver);
    let views = HashMap::<_, _>::from_iter(views.map(|view| (&view.route, view.state)));
    let faults = status.routes.iter().flat_map(move |route| {
        let server = route.webhook.split('/').nth(2).unwrap_or_default();
        let backend = match views.get(&route.name) {
            _ if route.certificate.trusted == Some(false) => Some("certificate"),
            Some(View::Alone) => None,
            _ if !route.healthy => Some("down"),
            Some(View::Unreachable) => Some("unreachable"),
            Some(View::Failing) => Some("failing"),
            _ => None,
        };
        let guard = (guard_side(status, &route.name).0 == Some(false)).then_some((
            "guard",
            "",
            "certificate",
        ));
        backend
            .map(|fault| ("backend", server, fault))
            .into_iter()
            .chain(guard)
            .map(|cause| (route.name.as_str(), cause))
    });
    let mut seen = HashSet::new();
    faults.filter(move |(_, cause)| !seen.insert(*cause)).map(|(route, (side, ..))| (route, side))
}

/// By the bundles that lead to this route, or by all of them where none is known to.
fn guard_side(status: &Status, route: &str) -> (Option<bool>, TrustStatus) {
    let overall = &status.certificate.overall;
    let mut checks = Vec::from_iter(&status.certificate.checks);
    checks.retain(|check| check.route.as_deref().is_none_or(|its| its == route));
    if checks.is_empty() {
        return (overall.trusted, overall.clone());
    }
    let is_mismatched = checks.iter().any(|check| check.trusted == Some(false));
    let trusted =
        if is_mismatched { Some(false) } else { overall.unknown.is_none().then_some(true) };
    let expires = checks.iter().filter_map(|check| check.expires).min();
    (trusted, TrustStatus { expires, ..overall.clone() })
}
