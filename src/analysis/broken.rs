//! One finding for each fault of a server, with all that suffers from it underneath.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::hook::Hook;
use super::{Code, Context, Diagnosis, Finding, Severity, agents, grouped, scope, timeouts};
use crate::model::{CallTarget, Role};
use crate::text::first_few;

pub fn webhooks(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let finding = |(fault, affected): (&Finding, Vec<&Diagnosis>)| {
        let hooks = affected.iter().filter_map(|diagnosis| context.hook(&diagnosis.target));
        let mut hooks: Vec<_> = hooks.map(|hook| (hook, scope::gated(context, hook))).collect();
        // The configuration that does the most harm names the finding.
        hooks.sort_by_key(|(hook, gated)| (!hook.fails_closed(), gated.is_empty()));
        let mut finding = Finding { cure: String::new(), ..fault.clone() };
        finding = finding.about(hooks.iter().map(|(hook, _)| hook.object.clone()));
        if fault.severity == Severity::Error {
            let is_dead = affected.iter().all(|diagnosis| diagnosis.is_dead);
            finding = consequences(context, diagnoses, finding, &hooks, is_dead);
            finding = first_cure(context, diagnoses, finding, &hooks);
        }
        finding.cure = [finding.cure.as_str(), &fault.cure].join("\n").trim().to_owned();
        finding = further_cures(context, finding, &affected);
        if fault.code == Code::ServiceMissing {
            let deletions = affected.iter().map(|it| context.commands.delete(&it.target.object));
            finding = finding.cure(
                "Install the webhook again. If it was removed on purpose, delete what it left behind:",
                deletions.unique(),
            );
        }
        finding
    };
    by_cause(diagnoses, Role::Admission).into_iter().map(finding).collect()
}

fn consequences(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    mut finding: Finding,
    hooks: &[(&Hook, Vec<String>)],
    is_dead: bool,
) -> Finding {
    let share = if is_dead { "all" } else { "some" };
    let is_stalled = || {
        let sum = timeouts::add_up(context, diagnoses).filter(|it| it.severity == Severity::Error);
        sum.is_some_and(|it| hooks.iter().any(|(hook, _)| it.broken.contains(&hook.object.name)))
    };
    let called = hooks.iter().filter(|(hook, _)| hook.has_rules());
    for (fails_closed, entries) in grouped(called.map(|(h, _)| (h.fails_closed(), h.shown()))) {
        let entries = first_few(entries, 4);
        finding = finding.consequences([match fails_closed {
            true => format!("the apiserver refuses {share} requests that match: {entries}"),
            false if is_stalled() => {
                format!("requests that match wait until they are refused: {entries}")
            }
            false => format!(
                "{share} requests go unchecked, perhaps after a wait, that match: {entries}"
            ),
        }]);
    }
    if finding.consequences.is_empty() {
        finding.severity = Severity::Warning;
        return finding
            .consequences(["nothing yet: it has no rules, so it is never called".into()]);
    }
    let blocking = hooks.iter().filter(|(hook, _)| hook.fails_closed());
    let first = blocking.filter_map(|(hook, gated)| Some((hook, gated.first()?))).next();
    finding.consequences(first.map(|(hook, first)| {
        let verb = if hook.undecided().is_empty() { "are" } else { "may be" };
        format!("critical requests {verb} among them, such as {first}")
    }))
}

/// `rescue`, for those that block critical requests, a node agent, or the start of a dead webhook.
fn first_cure(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    mut finding: Finding,
    hooks: &[(&Hook, Vec<String>)],
) -> Finding {
    let dead = diagnoses.iter().filter(|it| it.is_dead && it.target.role == Role::Admission);
    let blocks_a_start = |hook: &Hook| dead.clone().any(|it| blocks_start_of(context, hook, it));
    let (mut names, mut also) = (BTreeSet::new(), BTreeSet::new());
    for (hook, gated) in hooks.iter().filter(|(hook, _)| hook.fails_closed()) {
        let agents = agents::gated(context, hook);
        let blocked = dead.clone().filter(|it| blocks_start_of(context, hook, it));
        let (own, others): (Vec<_>, Vec<_>) = blocked.partition(|it| shares_namespace(hook, it));
        let blocks_others = !gated.is_empty() || !others.is_empty();
        if blocks_others || !own.is_empty() || !agents.is_empty() {
            names.insert(hook.object.name.as_str());
            // One that blocks only itself, or what any tenant can make look like an agent, may be a tenant's.
            // A rescue would open its namespace at every other webhook that gates it. That is for a person to decide.
            if blocks_others || !is_gated_by_another(context, diagnoses, hook) {
                finding.broken.insert(hook.object.name.clone());
            }
        }
        for other in others {
            if context.hook(&other.target).is_some_and(blocks_a_start) {
                names.insert(other.target.object.name.as_str());
            }
        }
        also.extend(agents);
    }
    if names.is_empty() {
        return finding;
    }
    let prose = if also.is_empty() && names.iter().all(|it| finding.broken.contains(*it)) {
        "First let critical requests through; tenants stay blocked:"
    } else {
        "First let critical requests through. That opens each named webhook's namespace and each --also, so drop any in which tenants write:"
    };
    finding.cure(prose, [context.commands.rescue(names, &also)])
}

fn blocks_start_of(context: &Context<'_>, hook: &Hook, server: &Diagnosis) -> bool {
    let Some(service) = &server.target.config.service else { return false };
    let may_exist = context.snapshot.backend(service).is_none_or(|it| it.service.is_some());
    hook.fails_closed()
        && service.namespace != "default"
        && may_exist
        && scope::service_gate(context, hook, service).is_some()
}

fn shares_namespace(hook: &Hook, server: &Diagnosis) -> bool {
    let theirs = server.target.config.service.as_ref();
    theirs.map(|it| &it.namespace) == hook.service().map(|it| &it.namespace)
}

/// Whether another configuration can block the start of a server in its namespace.
fn is_gated_by_another(context: &Context<'_>, diagnoses: &[Diagnosis], hook: &Hook) -> bool {
    let others = context.hooks.iter().filter(|it| it.object.name != hook.object.name);
    let beside = diagnoses.iter().filter(|it| shares_namespace(hook, it));
    others.cartesian_product(beside).any(|(other, server)| blocks_start_of(context, other, server))
}

fn further_cures(context: &Context<'_>, finding: Finding, affected: &[&Diagnosis]) -> Finding {
    let targets = || affected.iter().map(|it| &it.target);
    let service = targets()
        .find_map(|it| it.config.service.as_ref())
        .and_then(|it| context.snapshot.backend(it));
    match (finding.code, service.map(|it| &it.elsewhere[..])) {
        (Code::ServiceMissing, Some([namespace])) => {
            let patch = |it: &CallTarget| context.commands.patch(&it.object, &it.patch("service/namespace", Some(namespace)).into());
            finding.cure("If that Service is this webhook's, correct the namespace in the source, and here:", targets().map(patch))
        }
        (Code::CertificateUntrusted | Code::BundleInvalid, Some(_)) if context.snapshot.is_live => finding.cure(
            "Or have it mended from the Secret that its pods mount. This shows the change, and asks:",
            targets().take(1).map(|it| context.commands.guard("repair", [&it.object])),
        ),
        _ => finding,
    }
}

pub fn conversions(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let finding = |(fault, affected): (&Finding, Vec<&Diagnosis>)| {
        let finding = fault.clone().about(affected.iter().map(|s| s.target.object.clone()));
        let finding = further_cures(context, finding, &affected);
        if fault.code == Code::CertificateExpiring {
            return finding;
        }
        let crds = context.snapshot.crds.iter();
        let crds =
            crds.filter(|crd| affected.iter().any(|s| s.target.object.name == crd.metadata.name));
        let effects = grouped(crds.map(|crd| {
            let served = crd.spec.versions.iter().filter(|version| version.served || version.storage);
            let names = served.map(|version| &version.name).chain(&crd.status.stored_versions);
            let versions = names.collect::<BTreeSet<_>>().len();
            let effect = match (versions, crd.status.stored_versions.len()) {
                (..2, _) => "nothing yet, with one version in use",
                (_, ..2) => "requests in any version but the stored one fail, which can stall garbage collection and the deletion of namespaces",
                _ => "objects are stored in several versions, so even a list can fail, which stalls garbage collection and the deletion of namespaces",
            };
            (effect, &crd.metadata.name)
        }));
        let (code, summary) = (fault.code.as_ref(), &fault.summary);
        let summary = format!("Its conversion webhook is broken ({code}). {summary}");
        let finding = Finding { code: Code::ConversionBroken, summary, ..finding }.consequences(
            effects.into_iter().map(|(effect, crds)| format!("{}: {effect}", first_few(crds, 3))),
        );
        match fault.code {
            Code::ServiceMissing if finding.cure.is_empty() => finding.cure("Install its operator again. A conversion cannot be bypassed, and deleting the CRD deletes all its objects.", []),
            _ => finding,
        }
    };
    by_cause(diagnoses, Role::Conversion).into_iter().map(finding).collect()
}

/// A Service is one server. A URL's host may front unrelated webhooks, so there the name counts too.
fn by_cause(diagnoses: &[Diagnosis], role: Role) -> Vec<(&Finding, Vec<&Diagnosis>)> {
    let faults = diagnoses.iter().filter(|d| d.target.role == role).flat_map(|diagnosis| {
        let target = &diagnosis.target;
        let name = target.config.service.is_none().then_some(&target.object.name);
        diagnosis.faults.iter().map(move |fault| ((name, fault), diagnosis))
    });
    grouped(faults).into_iter().map(|((_, fault), affected)| (fault, affected)).collect()
}
