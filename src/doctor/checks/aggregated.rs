//! `apiservice-unavailable`: an aggregated API that breaks discovery for every client.

use super::restorers::{self, Restorer};
use super::{Context, Diagnosis, grouped, some};
use crate::doctor::callee::Role;
use crate::doctor::objects::condition;
use crate::doctor::report::Code;
use crate::doctor::{Finding, Severity};
use crate::text::excerpt;

pub fn apis(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let (mut stale, mut others) = (Vec::new(), Vec::new());
    for diagnosis in diagnoses.iter().filter(|d| matches!(d.callee.role, Role::Aggregated { .. })) {
        let callee = &diagnosis.callee;
        let api = context.facts.api_services.iter().find(|a| a.metadata.name == callee.object.name);
        match api.and_then(|api| Some((api, api.outage()?))) {
            Some((api, outage)) => {
                let restorers = restorers::of(context, &api.metadata);
                stale.push(((callee.target(), restorers), (diagnosis, outage)));
            }
            // The apiserver's own probe outranks ours on whether a call arrives.
            None => {
                let is_probed = api.is_some_and(|api| !api.status.conditions.is_empty());
                let arrival = [
                    Code::ServiceMissing,
                    Code::PortMismatch,
                    Code::NoEndpoints,
                    Code::Unreachable,
                ];
                let faults =
                    diagnosis.faults.iter().filter(|f| !(is_probed && arrival.contains(&f.code)));
                others.extend(faults.map(|fault| (fault, callee.object.clone())));
            }
        }
    }
    let mut findings: Vec<_> =
        grouped(others).into_iter().map(|(fault, apis)| fault.clone().about(apis)).collect();
    // Each is an object to delete, and so a finding. Those of one origin share their cure.
    for ((target, restorers), siblings) in grouped(stale) {
        for (diagnosis, outage) in &siblings {
            let summary = format!(
                "An aggregated API behind {target} is unavailable, which breaks discovery."
            );
            let name = &diagnosis.callee.object.name;
            let mut finding = Finding::new(Code::ApiserviceUnavailable, Severity::Error, summary)
                .about([diagnosis.callee.object.clone()])
                .seen([format!("{name}: {}: {}", outage.reason, excerpt(&outage.message, 300))])
                .so(consequences(context));
            let faults = || diagnosis.faults.iter().filter(|f| f.severity == Severity::Error);
            for fault in faults() {
                finding = finding.seen([fault.summary.clone()]).seen(fault.evidence.clone());
            }
            if outage.message.ends_with(": 404") {
                finding = finding.seen(["its server answers 404, so it no longer serves this API: the APIService is obsolete".into()]);
            }
            finding = finding.cure("If the API is still wanted, mend its server.", []);
            for fault in faults().filter(|fault| !fault.cure.is_empty()) {
                finding.cure += &format!("\n{}", fault.cure);
            }
            let deletions = siblings.iter().map(|(d, _)| context.commands.delete(&d.callee.object));
            findings.push(removal(finding, &restorers, deletions));
        }
    }
    findings
}

fn consequences(context: &Context<'_>) -> Vec<String> {
    let stuck = context.facts.namespaces.values().filter(|namespace| {
        condition(&namespace.status.conditions, "NamespaceDeletionDiscoveryFailure")
            .is_some_and(|failure| failure.status == "True")
    });
    let stuck: Vec<_> = stuck.map(|namespace| &namespace.metadata.name).collect();
    vec![
        "clients that need all of discovery fail, such as add-on managers that install the CNI"
            .into(),
        match stuck.is_empty() {
            true => "a deleted namespace stays Terminating".into(),
            false => format!("these namespaces are stuck in Terminating: {}", some(stuck, 5)),
        },
    ]
}

fn removal(
    mut finding: Finding,
    restorers: &[Restorer],
    deletions: impl Iterator<Item = String>,
) -> Finding {
    if restorers.is_empty() {
        return finding.cure("If it is obsolete, delete it. Nothing here marks it as managed, but a ClusterResourceSet on a management cluster leaves no mark: if it comes back, look there.", deletions);
    }
    for restorer in restorers {
        let verb = if restorer.is_certain { "will" } else { "may" };
        finding = finding
            .so([format!("if it is only deleted, {} {verb} restore it", restorer.who)])
            .cure(
                format!("If it is obsolete, first {}", restorer.advice),
                restorer.commands.clone(),
            );
    }
    finding.cure("Then delete it:", deletions)
}
