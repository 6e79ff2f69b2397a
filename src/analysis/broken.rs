//! Makes one finding for each fault of a server, and lists under it everything that the fault
//! affects.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::hook::Hook;
use super::ordinary::Ordinary;
use super::service::Dials;
use super::{
    Code, Context, Diagnosis, Finding, Severity, agents, grouped, repair, scope, timeouts,
};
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
        let is_dead = affected.iter().all(|diagnosis| diagnosis.is_dead);
        if fault.severity == Severity::Error {
            finding = consequences(context, diagnoses, finding, &hooks, is_dead);
            finding = first_cure(context, diagnoses, finding, &hooks);
        }
        let has_rescue = !finding.cure.is_empty();
        finding.cure = [finding.cure.as_str(), &fault.cure].join("\n").trim().to_owned();
        finding = further_cures(context, finding, &affected);
        if fault.severity == Severity::Error {
            let hooks = Vec::from_iter(hooks.iter().map(|(hook, _)| *hook));
            finding = way_out(context, diagnoses, finding, &hooks, has_rescue);
        }
        // If `repair` can mend the certificate, the server is still in use, so do not suggest
        // deleting it.
        if is_dead && !affected.iter().any(|diagnosis| can_repair(context, &diagnosis.target)) {
            let prose = if fault.code == Code::ServiceMissing {
                "Install the webhook again. If it was removed on purpose, save and delete what it left behind:"
            } else {
                "If it is a leftover of something that was removed or upgraded, save and delete it:"
            };
            let deletions =
                affected.iter().map(|diagnosis| context.commands.delete(&diagnosis.target.object));
            finding = finding.cure(prose, deletions.unique());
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
        let sum = timeouts::add_up(context, diagnoses)
            .filter(|finding| finding.severity == Severity::Error);
        sum.is_some_and(|finding| {
            hooks.iter().any(|(hook, _)| finding.broken.contains(&hook.object.name))
        })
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

/// Suggests `rescue` for the webhooks that block critical requests, a node agent, or the start of a
/// dead webhook.
fn first_cure(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    finding: Finding,
    hooks: &[(&Hook, Vec<String>)],
) -> Finding {
    let dead = diagnoses
        .iter()
        .filter(|diagnosis| diagnosis.is_dead && diagnosis.target.role == Role::Admission);
    let blocks_a_start =
        |hook: &Hook| dead.clone().any(|diagnosis| blocks_start_of(context, hook, diagnosis));
    let mut names = BTreeSet::new();
    let mut also = BTreeSet::new();
    let mut may_be_a_tenants = false;
    for (hook, gated) in hooks.iter().filter(|(hook, _)| hook.fails_closed()) {
        let agents = agents::gated(context, hook);
        let blocked = dead.clone().filter(|diagnosis| blocks_start_of(context, hook, diagnosis));
        let (own, others): (Vec<_>, Vec<_>) =
            blocked.partition(|diagnosis| shares_namespace(hook, diagnosis));
        let blocks_others = !gated.is_empty() || !others.is_empty();
        if blocks_others || !own.is_empty() || !agents.is_empty() {
            names.insert(hook.object.name.as_str());
            // It may be a tenant's webhook if it blocks only itself, or only a pod that looks like
            // a node agent.
            may_be_a_tenants |= !blocks_others && is_gated_by_another(context, diagnoses, hook);
        }
        for other in others {
            if context.hook(&other.target).is_some_and(blocks_a_start) {
                names.insert(other.target.object.name.as_str());
                may_be_a_tenants = true;
            }
        }
        also.extend(agents);
    }
    if names.is_empty() {
        return finding;
    }
    let prose = if also.is_empty() && !may_be_a_tenants {
        "First let critical requests through; tenants stay blocked:"
    } else {
        "First let critical requests through. That opens each named webhook's namespace and each --also, so drop any in which tenants write:"
    };
    finding.cure(prose, [context.commands.rescue(names, &also)])
}

/// Makes sure that a failing webhook gets a `rescue` command, whatever it blocks.
fn way_out(
    context: &Context<'_>,
    diagnoses: &[Diagnosis],
    mut finding: Finding,
    hooks: &[&Hook],
    has_rescue: bool,
) -> Finding {
    let Some(Ordinary { requests, example }) = Ordinary::at(hooks.iter().map(|hook| &hook.entry))
    else {
        return finding;
    };
    let refusing =
        Vec::from_iter(hooks.iter().filter(|hook| hook.fails_closed() && hook.has_rules()));
    let names = || refusing.iter().map(|hook| hook.object.name.as_str());
    finding.broken.extend(names().map(str::to_owned));
    let rescue = context.commands.rescue(names(), &BTreeSet::new());
    let flags = format!("{example} for one kind of request, or --everyone");
    if !has_rescue && refusing.iter().all(|hook| hook.is_protected()) {
        return finding.cure(format!("Critical requests pass already, and the rest stays blocked: {requests}. To free that until the webhook answers, run `{rescue}` with {flags}."), []);
    }
    if !has_rescue {
        let is_shared = refusing.iter().any(|hook| is_gated_by_another(context, diagnoses, hook));
        let caution = if is_shared {
            " It opens that namespace at other failing webhooks too, so do it only if no tenant writes there."
        } else {
            ""
        };
        finding = finding.cure(format!("Until it is mended, a rescue frees critical requests and those in the webhook's own namespace.{caution}"), [rescue]);
    }
    finding.cure(format!("The rescue leaves the rest blocked: {requests}. To free that until the webhook answers, add {flags}."), [])
}

/// Whether `repair` is likely to help, as far as can be told without reading a Secret.
fn can_repair(context: &Context<'_>, target: &CallTarget) -> bool {
    let targets = std::slice::from_ref(target);
    let has_source = target
        .injector
        .as_ref()
        .is_some_and(|injector| injector.starts_with("cert-manager.io/inject-ca-from"));
    let dials = Dials::of(context.snapshot, target);
    dials.served().any(|(place, seen)| {
        let mounts_a_secret = !repair::mounted_at(context.snapshot, targets, place).is_empty();
        seen.problem
            .as_ref()
            .is_some_and(|problem| mounts_a_secret || has_source && problem.lacks_ca())
    })
}

fn blocks_start_of(context: &Context<'_>, hook: &Hook, server: &Diagnosis) -> bool {
    let Some(service) = &server.target.config.service else { return false };
    let may_exist =
        context.snapshot.backend(service).is_none_or(|backend| backend.service.is_some());
    hook.fails_closed()
        && service.namespace != "default"
        && may_exist
        && scope::service_gate(context, hook, service).is_some()
}

fn shares_namespace(hook: &Hook, server: &Diagnosis) -> bool {
    let theirs = server.target.config.service.as_ref();
    theirs.map(|service| &service.namespace) == hook.service().map(|service| &service.namespace)
}

/// Whether another configuration can block the start of a server in its namespace.
fn is_gated_by_another(context: &Context<'_>, diagnoses: &[Diagnosis], hook: &Hook) -> bool {
    let others = context.hooks.iter().filter(|other| other.object.name != hook.object.name);
    let beside = diagnoses.iter().filter(|diagnosis| shares_namespace(hook, diagnosis));
    others.cartesian_product(beside).any(|(other, server)| blocks_start_of(context, other, server))
}

fn further_cures(context: &Context<'_>, finding: Finding, affected: &[&Diagnosis]) -> Finding {
    let targets = || affected.iter().map(|diagnosis| &diagnosis.target);
    let service = targets()
        .find_map(|target| target.config.service.as_ref())
        .and_then(|service| context.snapshot.backend(service));
    match (finding.code, service.map(|backend| &backend.elsewhere[..])) {
        (Code::ServiceMissing, Some([namespace])) => {
            let patch = |target: &CallTarget| {
                context.commands.patch(
                    &target.object,
                    &target.patch("service/namespace", Some(namespace)).into(),
                )
            };
            finding.cure(
                "If that Service is this webhook's, correct the namespace in the source, and here:",
                targets().map(patch),
            )
        }
        (Code::CertificateUntrusted | Code::BundleInvalid, _)
            if let Some(target) = targets().find(|target| can_repair(context, target)) =>
        {
            finding.cure(
                "Or have it mended from its own Secret. This shows the change, and asks:",
                [context.commands.guard("repair", [&target.object])],
            )
        }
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
        let code = fault.code.as_ref();
        let summary = &fault.summary;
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

/// Groups by fault and server. One URL host may serve unrelated webhooks, so those are also grouped
/// by name.
fn by_cause(diagnoses: &[Diagnosis], role: Role) -> Vec<(&Finding, Vec<&Diagnosis>)> {
    let faults = diagnoses.iter().filter(|d| d.target.role == role).flat_map(|diagnosis| {
        let target = &diagnosis.target;
        let name = target.config.service.is_none().then_some(&target.object.name);
        diagnosis.faults.iter().map(move |fault| ((name, fault), diagnosis))
    });
    grouped(faults).into_iter().map(|((_, fault), affected)| (fault, affected)).collect()
}
