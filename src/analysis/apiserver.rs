//! `apiserver-cannot-call` and `webhook-unregistered`: failures that only the apiserver's own calls show.

use super::hook::Hook;
use super::{Code, Context, Finding, Severity};
use crate::model::{CallTarget, Calls, DialResult, Gap, Object, Role, Unchecked};

pub const OPEN_THE_PATH: &str = "Open the path from the control plane to the pods' port: a firewall, a security group, a NetworkPolicy or Konnectivity.";

/// What the apiserver's own calls show about a server that doctor could connect to without error.
pub enum ApiserverDiagnosis {
    Nothing,
    Fault { finding: Box<Finding>, hangs: bool },
    Gap(Unchecked),
}

pub fn diagnose(context: &Context<'_>, target: &CallTarget, is_served: bool) -> ApiserverDiagnosis {
    let (Some(evidence), Role::Admission | Role::Conversion) =
        (&context.snapshot.apiserver, target.role)
    else {
        return ApiserverDiagnosis::Nothing;
    };
    let key = |hook: &Hook| (hook.phase, hook.entry.name.clone());
    let hook = context.hook(target);
    let (ever, lately) =
        hook.and_then(|hook| evidence.calls.get(&key(hook))).copied().unwrap_or_default();
    let proxied = target
        .config
        .destination()
        .ok()
        .and_then(|destination| evidence.proxied.get(&destination.authority));
    // The counters know an entry by its name alone.
    let is_shared = hook.is_some_and(|hook| {
        context.hooks.iter().filter(|other| key(other) == key(hook)).count() > 1
    });
    let lately = if is_shared { Calls::default() } else { lately };

    let address = target.address();
    let fault = |severity, seen: String, hangs: bool| {
        let summary = format!("The apiserver's own calls to {address} fail.");
        let finding = Finding::new(Code::ApiserverCannotCall, severity, summary).evidence([seen]);
        let http_error = if hangs || is_shared { None } else { ever.http_error };
        let finding = match http_error {
            Some(code) => finding
                .evidence([format!("the server answers them with HTTP {code}, so the path to it is open")])
                .cure("See its log. A server that no longer has this entry's path, or its version of AdmissionReview, answers so.", []),
            None => finding
                .evidence(is_served.then(|| "it finishes a TLS handshake with doctor".into()))
                .cure(format!("{OPEN_THE_PATH} If that is open, the server hangs or answers with errors: see its log."), []),
        };
        ApiserverDiagnosis::Fault { finding: Box::new(finding), hangs }
    };
    let gap = |why: String| {
        ApiserverDiagnosis::Gap(Unchecked::new(
            Gap::NotSeen,
            format!("the apiserver's own path to {address}"),
            why,
        ))
    };
    let counted = format!(
        "the apiserver's metrics show that {} of {} calls failed while doctor looked",
        lately.failed,
        lately.made.max(lately.failed)
    );
    match proxied {
        // Only a warning: a tenant can fail some calls with a short timeout, but cannot fail them
        // all.
        _ if lately.failed > 0 && lately.made > lately.failed => {
            fault(Severity::Warning, counted, false)
        }
        _ if lately.made > lately.failed => ApiserverDiagnosis::Nothing,
        Some(Some(DialResult::Hung(why))) => {
            fault(Severity::Error, format!("through the apiserver's proxy, {why}"), true)
        }
        Some(Some(DialResult::Down(why))) => {
            fault(Severity::Error, format!("through the apiserver's proxy, {why}"), false)
        }
        _ if lately.failed > 0 => fault(Severity::Error, counted, false),
        _ if ever.have_all_failed() && !is_shared => fault(
            Severity::Error,
            format!(
                "the apiserver's metrics show that all {} of its calls have failed. If that is mended, the next call will show it",
                ever.failed
            ),
            false,
        ),
        _ if ever.failed > 0 && !is_shared => gap(format!(
            "{} of its {} calls there have failed since it started, and it made none while doctor looked",
            ever.failed,
            ever.made.max(ever.failed)
        )),
        Some(None) => ApiserverDiagnosis::Nothing,
        // If doctor's own dial showed nothing either, that gap has already been listed.
        _ if evidence.shares_path || !is_served => ApiserverDiagnosis::Nothing,
        Some(Some(DialResult::Unknown(why))) => {
            gap(format!("it made no call while doctor looked, and {why}"))
        }
        _ => gap("it made no call while doctor looked".into()),
    }
}

/// Entries that fail in the apiserver's metrics, and that no configuration has.
pub fn unregistered(context: &Context<'_>, unchecked: &mut Vec<Unchecked>) -> Vec<Finding> {
    let snapshot = context.snapshot;
    // If some configurations could not be read, the entry may belong to one of them.
    if snapshot.unchecked.iter().any(|gap| gap.what.contains("WebhookConfiguration")) {
        return Vec::new();
    }
    let mut findings = Vec::new();
    for ((phase, name), (ever, lately)) in
        snapshot.apiserver.iter().flat_map(|evidence| &evidence.calls)
    {
        if !snapshot.is_unregistered(name) {
            continue;
        }
        if lately.failed > 0 {
            let summary = "The apiserver fails to call this webhook, and no configuration has it.";
            let finding = Finding::new(Code::WebhookUnregistered, Severity::Error, summary)
                .about([Object { kind: "Webhook", name: name.clone() }])
                .evidence([format!("the apiserver's metrics show {} failed calls to that {} entry while doctor looked", lately.failed, phase.as_str())])
                .cure("Neither `rescue` nor the guard can change it. Look in the manifests that the apiserver's --admission-control-config-file names, or ask whoever runs the control plane. An owner may also be deleting and making its configuration over and over.", []);
            findings.push(finding);
        } else if ever.have_all_failed() {
            let why = "every call has failed, by the apiserver's metrics, and no configuration has it; it was deleted, or the apiserver loads it from a file";
            unchecked.push(Unchecked::new(Gap::NotSeen, format!("the webhook {name}"), why));
        }
    }
    findings
}
