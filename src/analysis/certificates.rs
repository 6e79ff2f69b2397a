//! Whether a call would be trusted: `bundle-invalid`, `certificate-untrusted`, `certificate-expiring`.

use itertools::Itertools;
use jiff::Timestamp;

use super::commands::named;
use super::service::Dials;
use super::{Code, Context, Finding, Severity, grouped, repair};
use crate::model::{CallTarget, Endpoint, Place, Role};
use crate::text::{excerpt, first_few};
use crate::trust::{Bundle, Problem, Summary};

pub fn fault(
    context: &Context<'_>,
    target: &CallTarget,
    dials: &Dials<'_>,
    is_unreachable: bool,
) -> Option<Finding> {
    if target.role == (Role::Aggregated { verifies: false }) {
        return None;
    }
    let is_absent = target.config.ca_bundle.as_deref().is_none_or(str::is_empty);
    let is_trusted = dials.served().any(|(_, assessment)| assessment.problem.is_none());
    let bundle = match target.config.bundle() {
        Err(_)
            if !target.is_installed
                && (target.config.has_placeholder() || target.injector.is_some()) =>
        {
            return None;
        }
        Err(problem) => return Some(invalid(target, problem.cause(), &problem.cure())),
        // Many webhooks write their own caBundle when they start, so it is empty while they are
        // down.
        Ok(_) if is_absent && target.config.service.is_some() && !is_trusted => {
            let why = "it is absent, so the apiserver trusts only public CAs, and none signs for a Service";
            return (target.is_installed && !is_unreachable)
                .then(|| invalid(target, why.into(), &Problem::EmptyBundle.cure()));
        }
        Ok(bundle) => bundle,
    };
    match dials.served().next() {
        Some(_) => untrusted(context, target, dials, is_absent)
            .or_else(|| expiring(context, target, dials)),
        None if is_absent => None,
        None => bundle_dates(context, target, &bundle),
    }
}

fn invalid(target: &CallTarget, why: String, cure: &str) -> Finding {
    let summary = format!("Its caBundle cannot verify {}.", target.address());
    let fault = Finding::new(Code::BundleInvalid, Severity::Error, summary).evidence([why]);
    blame_injector(fault.cure(cure, []), target)
}

fn blame_injector(fault: Finding, target: &CallTarget) -> Finding {
    let Some(annotation) = &target.injector else { return fault };
    let annotation = excerpt(annotation, 200);
    fault.cure(format!("The annotation {annotation} asks a CA injector to keep the caBundle current, and the injector is not doing its job. Check that it runs, and that its source exists and has the right CA."), [])
}

fn untrusted(
    context: &Context<'_>,
    target: &CallTarget,
    dials: &Dials<'_>,
    has_no_bundle: bool,
) -> Option<Finding> {
    let refused = dials.served().filter_map(|(place, seen)| Some((seen.problem.as_ref()?, place)));
    let problems = grouped(refused);
    let (first, _) = problems.first()?;
    let caveat = match first {
        Problem::Unsupported { .. } => Some("the apiserver may accept what doctor cannot verify"),
        Problem::UnknownIssuer { .. } | Problem::MissingIntermediate { .. } if has_no_bundle => {
            Some(
                "it has no caBundle, and the apiserver's host may trust other CAs than this one does",
            )
        }
        _ => None,
    };
    let good = dials.served().filter(|(_, seen)| seen.problem.is_none());
    let good: Vec<_> = good.map(|(place, _)| place.to_string()).collect();
    let whose = if good.is_empty() { "" } else { "some endpoints of " };
    let address = target.address();
    let code = first.code();
    let summary =
        format!("The apiserver does not trust the certificate of {whose}{address} ({code}).");
    let severity = if caveat.is_some() { Severity::Warning } else { Severity::Error };
    let mut fault = Finding::new(Code::CertificateUntrusted, severity, summary);
    for (problem, places) in &problems {
        fault = fault.evidence([format!("{}: {}", listed(places), problem.cause())]);
    }
    for cure in problems.iter().map(|(problem, _)| problem.cure()).unique() {
        fault = fault.cure(cure, []);
    }
    let fault = fault
        .evidence((!good.is_empty()).then(|| format!("trusted: {}", first_few(&good, 5))))
        .undecided(caveat.map(String::from));
    if target.injector.is_some()
        && good.is_empty()
        && problems.iter().all(|(problem, _)| problem.lacks_ca())
    {
        let places = problems.iter().flat_map(|(_, places)| places.iter().copied());
        let places = places.filter(|place| mounts_a_secret(context, target, place));
        return Some(restart(context, blame_injector(fault, target), places));
    }
    Some(restart(context, fault, problems.iter().flat_map(|(_, places)| places.iter().copied())))
}

fn expiring(context: &Context<'_>, target: &CallTarget, dials: &Dials<'_>) -> Option<Finding> {
    let soon = dials.served().filter_map(|(place, seen)| {
        let due = seen.chain.iter().filter(|certificate| is_due(context, certificate));
        Some((due.min_by_key(|certificate| certificate.not_after)?, place))
    });
    let soon = grouped(soon);
    let end = soon.iter().map(|(certificate, _)| certificate.not_after).min()?;
    let line = |(certificate, places): &(&Summary, Vec<&Place>)| {
        format!("{}: {certificate} expires at {}", listed(places), certificate.not_after)
    };
    let fault = lapsing(context, target, end).evidence(soon.iter().map(line));
    let places = soon.iter().flat_map(|(_, places)| places.iter().copied());
    Some(restart(context, fault, places.filter(|place| mounts_a_secret(context, target, place))))
}

/// A restart helps only if the pod would then load a new certificate from a Secret.
fn mounts_a_secret(context: &Context<'_>, target: &CallTarget, place: &Place) -> bool {
    !repair::mounted_at(context.snapshot, std::slice::from_ref(target), place).is_empty()
}

/// If no served chain is known, only the certificate of the bundle that expires last is sure to
/// matter.
fn bundle_dates(context: &Context<'_>, target: &CallTarget, bundle: &Bundle) -> Option<Finding> {
    let last = bundle.certificates().iter().max_by_key(|ca| ca.not_after)?.summary();
    let end = last.not_after;
    if end < context.snapshot.now {
        let why = format!("every certificate in it has expired, the last, {last}, at {end}");
        return Some(invalid(target, why, "Renew the CA, and put it in the caBundle."));
    }
    let seen = format!("the caBundle's longest-lived certificate, {last}, expires at {end}");
    is_due(context, &last).then(|| lapsing(context, target, end).evidence([seen]))
}

fn lapsing(context: &Context<'_>, target: &CallTarget, end: Timestamp) -> Finding {
    let left = match end.duration_since(context.snapshot.now).as_hours() {
        ..2 => "under 2 hours".into(),
        hours @ ..48 => format!("{hours} hours"),
        hours => format!("{} days", hours / 24),
    };
    let summary = format!("The apiserver will stop trusting {} in {left}.", target.address());
    Finding::new(Code::CertificateExpiring, Severity::Warning, summary)
        .cure("Renew that certificate. If it is a CA, put the new one in the caBundle first.", [])
}

fn is_due(context: &Context<'_>, certificate: &Summary) -> bool {
    certificate.renewal_due(context.criteria.expiry_window) < context.snapshot.now
}

/// Many servers read their certificate only at the start.
fn restart<'a>(
    context: &Context<'_>,
    fault: Finding,
    places: impl Iterator<Item = &'a Place>,
) -> Finding {
    let pods = places.filter_map(|place| match place {
        Place::Endpoint(Endpoint { pod: Some((namespace, pod)), .. }) => {
            Some((namespace, named("pod", pod)))
        }
        _ => None,
    });
    let delete = |(namespace, pods): (&String, Vec<String>)| {
        context.commands.kubectl(namespace, &format!("delete {}", pods.join(" ")))
    };
    match grouped(pods).into_iter().map(delete).collect::<Vec<_>>() {
        commands if commands.is_empty() => fault,
        commands => fault.cure(
            "To restart the pods that serve it (if the webhook gates its own pods, rescue it first):",
            commands,
        ),
    }
}

fn listed(places: &[&Place]) -> String {
    first_few(places.iter().map(ToString::to_string), 5)
}
