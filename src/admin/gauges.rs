//! Gauges, read off the status at each scrape. What is not known has no series.

use jiff::Timestamp;
use prometheus::proto::MetricFamily;
use prometheus::{IntGaugeVec, Opts, Registry};

use super::Status;

pub fn gather(status: &Status) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = Registry::new();
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = IntGaugeVec::new(Opts::new(name, help).namespace("webhook_guard"), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let flag = |name: &str, help: &str, value: bool| {
        gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value.into()))
    };

    let healthy = gauge("backend_healthy", "1 while the webhook is up.", &["route"])?;
    let trusted = gauge(
        "certificate_trusted",
        "1 when the apiserver's rules accept the chain.",
        &["route", "side"],
    )?;
    let expiry = gauge(
        "certificate_expiry_timestamp_seconds",
        "The earliest end in the chain, root included.",
        &["route", "side"],
    )?;
    let loops =
        gauge("denial_loops", "Controllers that keep getting the same denial.", &["route"])?;
    for route in &status.routes {
        let name = route.name.as_str();
        healthy.with_label_values(&[name]).set(route.healthy.into());
        loops.with_label_values(&[name]).add(0);
        for (side, (is_trusted, expires)) in [
            ("backend", (route.certificate.trusted, route.certificate.expires)),
            ("guard", guard_side(status, name)),
        ] {
            is_trusted.inspect(|is_trusted| {
                trusted.with_label_values(&[name, side]).set((*is_trusted).into())
            });
            expires.inspect(|expires| {
                expiry.with_label_values(&[name, side]).set(expires.as_second())
            });
        }
    }
    for found in &status.denial_loops {
        loops.with_label_values(&[&found.subject.route]).inc();
    }
    flag(
        "certificate_held_back",
        "1 while a new certificate waits for the bundle to trust it.",
        status.certificate.held_back.is_some(),
    )?;
    flag(
        "config_valid",
        "0 while the config or a file that it names cannot be used.",
        status.config_problems.is_empty(),
    )?;
    let overrides =
        gauge("override_expiry_timestamp_seconds", "When each override lapses.", &["name"])?;
    for lift in &status.overrides {
        overrides.with_label_values(&[&lift.name]).set(lift.expires.as_second());
    }

    if let Some(cluster) = &status.cluster {
        if let Some(is_reachable) = cluster.reachable {
            flag("reachable", "1 when the apiserver's own call reaches the guard.", is_reachable)?;
        }
        let protected = gauge(
            "protected",
            "1 for the state that each configuration is in.",
            &["kind", "configuration", "state"],
        )?;
        for protection in &cluster.protection {
            let kind = protection.kind.map_or("none", |phase| phase.as_str());
            protected
                .with_label_values(&[kind, &protection.configuration, protection.state.label()])
                .set(1);
        }
    }
    if let Some(doctor) = &status.doctor {
        let labels = ["code", "severity", "kind", "name"];
        let findings = gauge("findings", "What doctor found in its last run.", &labels)?;
        for found in &doctor.findings {
            let values = [&found.code, found.severity.label(), &found.kind, &found.name];
            findings.with_label_values(&values).inc();
        }
        let single = |name, help, value| {
            gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
        };
        let unchecked = doctor.unchecked.len().try_into().unwrap_or(i64::MAX);
        single(
            "doctor_unchecked",
            "What doctor could not read or dial in its last run.",
            unchecked,
        )?;
        if let Some(at) = doctor.checked_at {
            single(
                "doctor_last_run_timestamp_seconds",
                "When doctor last read the cluster.",
                at.as_second(),
            )?;
        }
    }
    Ok(registry.gather())
}

/// By the bundles that lead to this route, or by all of them where none is known to.
fn guard_side(status: &Status, route: &str) -> (Option<bool>, Option<Timestamp>) {
    let overall = &status.certificate.overall;
    let checks: Vec<_> = status
        .certificate
        .checks
        .iter()
        .filter(|check| check.route.as_deref().is_none_or(|its| its == route))
        .collect();
    if checks.is_empty() {
        return (overall.trusted, overall.expires);
    }
    let is_mismatched = checks.iter().any(|check| check.trusted == Some(false));
    let trusted =
        if is_mismatched { Some(false) } else { overall.unknown.is_none().then_some(true) };
    (trusted, checks.iter().filter_map(|check| check.expires).min())
}
