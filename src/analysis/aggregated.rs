//! `apiservice-unavailable`: an aggregated API that breaks discovery for every client.

use super::apiserver::OPEN_THE_PATH;
use super::restorers::{self, Restorer};
use super::service::Dials;
use super::{Code, Context, Diagnosis, Finding, Severity, grouped};
use crate::model::Role;
use crate::model::objects::condition;
use crate::text::{excerpt, first_few};

const ARRIVAL: [Code; 4] =
    [Code::ServiceMissing, Code::PortMismatch, Code::NoEndpoints, Code::Unreachable];

pub fn apis(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let mut stale = Vec::new();
    let mut others = Vec::new();
    for diagnosis in diagnoses.iter().filter(|d| matches!(d.target.role, Role::Aggregated { .. })) {
        let target = &diagnosis.target;
        let api =
            context.snapshot.api_services.iter().find(|a| a.metadata.name == target.object.name);
        match api.and_then(|api| Some((api, api.outage()?))) {
            Some((api, outage)) => {
                let restorers = restorers::of(context, &api.metadata);
                stale.push(((target.address(), restorers), (diagnosis, outage)));
            }
            // The apiserver's own probe is better evidence than ours of whether a call arrives.
            None => {
                let is_probed = api.is_some_and(|api| !api.status.conditions.is_empty());
                let faults =
                    diagnosis.faults.iter().filter(|f| !(is_probed && ARRIVAL.contains(&f.code)));
                others.extend(faults.map(|fault| (fault, target.object.clone())));
            }
        }
    }
    let mut findings: Vec<_> =
        grouped(others).into_iter().map(|(fault, apis)| fault.clone().about(apis)).collect();
    // Each APIService must be deleted, so each gets a finding. Those from one source share a cure.
    for ((target, restorers), siblings) in grouped(stale) {
        for (diagnosis, outage) in &siblings {
            let summary = format!(
                "An aggregated API behind {target} is unavailable, which breaks discovery."
            );
            let name = &diagnosis.target.object.name;
            let mut finding = Finding::new(Code::ApiserviceUnavailable, Severity::Error, summary)
                .about([diagnosis.target.object.clone()])
                .evidence([format!("{name}: {}: {}", outage.reason, excerpt(&outage.message, 300))])
                .consequences(consequences(context));
            let faults = || diagnosis.faults.iter().filter(|f| f.severity == Severity::Error);
            for fault in faults() {
                finding =
                    finding.evidence([fault.summary.clone()]).evidence(fault.evidence.clone());
            }
            if outage.message.ends_with(": 404") {
                finding = finding.evidence(["its server answers 404, so it no longer serves this API: the APIService is obsolete".into()]);
            }
            finding = if is_cut_off(context, diagnosis, &outage.message) {
                finding
                    .evidence([
                        "its Service has ready pods, but the apiserver gets no connection to them"
                            .into(),
                    ])
                    .cure(OPEN_THE_PATH, [])
            } else {
                finding.cure("If the API is still wanted, mend its server.", [])
            };
            for fault in faults().filter(|fault| !fault.cure.is_empty()) {
                finding.cure += &format!("\n{}", fault.cure);
            }
            let deletions = siblings.iter().map(|(d, _)| context.commands.delete(&d.target.object));
            findings.push(removal(finding, &restorers, deletions));
        }
    }
    findings
}

/// `said` is how the apiserver's own probe ended.
fn is_cut_off(context: &Context<'_>, diagnosis: &Diagnosis, said: &str) -> bool {
    const SILENCE: [&str; 5] =
        ["deadline exceeded", "Timeout", "timeout", "no route to host", "No agent available"];
    let target = &diagnosis.target;
    let snapshot = context.snapshot;
    let has_pods =
        target.config.service.as_ref().is_some_and(|service| !snapshot.has_no_endpoint(service));
    let answers_doctor = Dials::of(snapshot, target).served().next().is_some();
    let is_silent = SILENCE.iter().any(|words| said.contains(words));
    has_pods && (is_silent && !diagnosis.is_dead || answers_doctor && said.contains("dial tcp"))
}

fn consequences(context: &Context<'_>) -> Vec<String> {
    let stuck = context.snapshot.namespaces.values().filter(|namespace| {
        condition(&namespace.status.conditions, "NamespaceDeletionDiscoveryFailure")
            .is_some_and(|failure| failure.status == "True")
    });
    let stuck: Vec<_> = stuck.map(|namespace| &namespace.metadata.name).collect();
    vec![
        "clients that need all of discovery fail, such as add-on managers that install the CNI"
            .into(),
        if stuck.is_empty() {
            "a deleted namespace stays Terminating".into()
        } else {
            format!("these namespaces are stuck in Terminating: {}", first_few(stuck, 5))
        },
    ]
}

fn removal(
    mut finding: Finding,
    restorers: &[Restorer],
    deletions: impl Iterator<Item = String>,
) -> Finding {
    if restorers.is_empty() {
        return finding.cure("If it is obsolete, save and delete it. Nothing here marks it as managed, but a ClusterResourceSet on a management cluster leaves no mark: if it comes back, look there.", deletions);
    }
    for restorer in restorers {
        let verb = if restorer.is_certain { "will" } else { "may" };
        let Restorer { who, advice, command, .. } = restorer;
        finding = finding.consequences([format!("if it is only deleted, {who} {verb} restore it")]);
        finding = finding.cure(format!("If it is obsolete, first {advice}"), command.clone());
    }
    finding.cure("Then save and delete it:", deletions)
}
