//! `workload-blocked`: critical pods that a webhook is refusing now, and the nodes that wait.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::core::{Expression, SelectorExt};

use super::commands::named;
use super::hook::Hook;
use super::start::Write;
use super::{Code, Context, Diagnosis, Finding, Severity, agents, grouped, timeouts};
use crate::admission::message;
use crate::model::annotations::WOKEN;
use crate::model::objects::{Node, NodeTerm, Pod, Taint, Workload, condition};
use crate::model::selector::{Labels, Selector};
use crate::model::{Object, Snapshot};
use crate::text::{excerpt, first_few};

/// An older event is stale, because a controller that is still refused retries within 1,000 s and
/// reports it again.
const STALE: SignedDuration = SignedDuration::from_mins(30);

struct Blocked<'a> {
    workload: &'a Workload,
    hook: &'a Hook,
    /// The error that its controller reported. It may be missing, because a webhook on everything
    /// blocks that event too.
    said: Option<&'a str>,
    is_denial: bool,
    cause: Option<Code>,
}

pub fn blocked(context: &Context<'_>, diagnoses: &[Diagnosis]) -> Vec<Finding> {
    let workloads =
        context.snapshot.workloads.iter().filter(|w| context.snapshot.is_live && w.lacks_pods());
    let blocked = workloads.filter_map(|workload| culprit(context, diagnoses, workload));
    let by_webhook = grouped(blocked.map(|blocked| (blocked.hook.original(), blocked)));
    by_webhook.into_iter().map(|(object, blocked)| finding(context, object, &blocked)).collect()
}

fn culprit<'a>(
    context: &'a Context<'_>,
    diagnoses: &[Diagnosis],
    workload: &'a Workload,
) -> Option<Blocked<'a>> {
    let snapshot = context.snapshot;
    let namespace = &workload.metadata.namespace;
    let labels = &workload.spec.template.metadata.labels;
    let creation = Write::pod_creation(&workload.kind, namespace, labels);
    let is_its_own = |hook: &Hook| {
        let service = hook.service().filter(|s| s.namespace == *namespace);
        let service = service.and_then(|service| snapshot.backend(service)?.service.as_ref());
        service.is_some_and(|service| service.selects(labels))
    };
    if !context.critical_namespaces.contains(namespace)
        && !context.hooks.iter().any(is_its_own)
        && !agents::is_uncovered(context, workload)
    {
        return None;
    }
    let diagnosis = |hook: &Hook| diagnoses.iter().find(|diagnosis| diagnosis.is_of(hook));
    let blame = |hook: &'a Hook, said: Option<&'a str>| {
        let diagnosis = if hook.is_twin { None } else { diagnosis(hook) };
        let faults = diagnosis.into_iter().flat_map(|diagnosis| &diagnosis.faults);
        let cause =
            faults.filter(|fault| fault.severity == Severity::Error).map(|fault| fault.code).next();
        let is_denial = said.is_some_and(|said| !message::is_failed_call(said));
        Blocked { workload, hook, said, is_denial, cause: if is_denial { None } else { cause } }
    };
    // An entry that no longer matches, as after a rescue, is not refusing it now.
    let mut called =
        context.hooks.iter().filter(|hook| hook.gates(snapshot, &creation.request, labels));
    let named = complaint(snapshot, workload).and_then(|said| {
        let is_named = |hook: &&Hook| {
            let name = &hook.entry.name;
            message::is_denial_by(said, name)
                || hook.fails_closed() && message::failure_of(said, name).is_some()
        };
        Some(blame(called.clone().find(is_named)?, Some(said)))
    });
    let is_sure = |hook: &&Hook| {
        hook.fails_closed()
            && hook.undecided().is_empty()
            && diagnosis(hook).is_some_and(|d| d.is_dead)
    };
    let stalled = || {
        // The apiserver's timeout names no webhook.
        let said = complaint(snapshot, workload).filter(|said| message::is_timeout(said));
        let suspects = if said.is_some() {
            context.hooks.iter().collect()
        } else {
            timeouts::hung(context, diagnoses)
        };
        let hook = *timeouts::stalling(context, suspects.into_iter(), &creation)?.first()?;
        Some(Blocked { workload, hook, said, is_denial: false, cause: None })
    };
    named.or_else(|| Some(blame(called.find(is_sure)?, None))).or_else(stalled)
}

/// Why its controller last failed to create a pod.
pub fn complaint<'a>(snapshot: &'a Snapshot, workload: &'a Workload) -> Option<&'a str> {
    let meta = &workload.metadata;
    let events = snapshot.refusals.iter().filter(|event| {
        let about = &event.involved_object;
        (&about.kind, &about.namespace, &about.name)
            == (&workload.kind, &meta.namespace, &meta.name)
            && (about.uid.is_empty() || about.uid == meta.uid)
            && event.time().is_none_or(|time| snapshot.now.duration_since(time) < STALE)
    });
    let failure =
        condition(&workload.status.conditions, "ReplicaFailure").filter(|c| c.status == "True");
    let latest = events.max_by_key(|event| event.time()).map(|event| event.message.as_str());
    latest.or(failure.map(|failure| failure.message.as_str()))
}

fn finding(context: &Context<'_>, object: Object, blocked: &[Blocked<'_>]) -> Finding {
    let names = first_few(blocked.iter().map(|blocked| blocked.workload.shown()), 3);
    let summary = format!("It is refusing the pods of {names}.");
    let mut finding =
        Finding::new(Code::WorkloadBlocked, Severity::Error, summary).about([object.clone()]);
    finding.caused_by = blocked.iter().find_map(|blocked| blocked.cause);
    for Blocked { workload, hook, said, .. } in blocked {
        let why = match said {
            Some(said) => format!("was told: {}", excerpt(said, 400)),
            None => format!("lacks pods, and each needs the {}, which is down", hook.shown()),
        };
        finding = finding
            .evidence([format!("{} {why}", workload.shown())])
            .consequences(waiting(context.snapshot, workload));
    }
    let agents = blocked
        .iter()
        .map(|blocked| blocked.workload)
        .filter(|workload| agents::is_uncovered(context, workload));
    let also = BTreeSet::from_iter(
        agents
            .map(|agent| agent.metadata.namespace.clone())
            .filter(|namespace| namespace != "default"),
    );
    if blocked.iter().any(|blocked| blocked.is_denial) {
        finding = finding.cure("The webhook answers, and denies them: change the pods or its policy, or give the guard an override.", []);
        let prose = "If it denies by a fault of its own, this lets critical requests skip it until you undo that:";
        finding =
            finding.cure(prose, [context.commands.rescue_despite_denials(&object.name, &also)]);
    } else if finding.caused_by.is_none() {
        finding = finding.rescue(
            context,
            "Let critical requests through, which also wakes these:",
            [object],
            &also,
        );
    }
    for namespace in also {
        let rule = serde_json::json!({"namespaces": [namespace]});
        finding = finding.cure(format!("No rule covers {namespace}. If that is a real node agent, add {rule} under critical.rules."), []);
    }
    let wake = |Blocked { workload, .. }: &Blocked<'_>| {
        let target = named(&workload.kind, &workload.metadata.name);
        let now = context.snapshot.now;
        let words = format!("annotate --overwrite {target} {WOKEN}={}", now.as_second());
        context.commands.kubectl(&workload.metadata.namespace, &words)
    };
    finding.cure(
        "Controllers back off for minutes. If you mend the webhook without `rescue`, wake them:",
        blocked.iter().map(wake),
    )
}

/// The nodes that should have one of a DaemonSet's pods, and have none.
fn waiting(snapshot: &Snapshot, workload: &Workload) -> Vec<String> {
    if workload.kind != "DaemonSet" {
        return Vec::new();
    }
    let Some(pods) = snapshot.pods.get(&workload.metadata.namespace) else { return Vec::new() };
    let own = pods
        .iter()
        .filter(|pod| !pod.is_over() && workload.spec.selector.matches(&pod.metadata.labels));
    let served: BTreeSet<_> = own.map(|pod| &pod.spec.node_name).collect();
    let nodes = snapshot.nodes.iter().filter(|node| {
        !served.contains(&node.metadata.name) && belongs_on(&workload.spec.template, node)
    });
    let state = |node: &Node| match condition(&node.status.conditions, "Ready") {
        _ if node.is_ready() => "Ready".into(),
        Some(ready) => format!("NotReady: {}", excerpt(&ready.message, 250)),
        None => "NotReady".into(),
    };
    let line = |(state, names)| {
        format!("waiting for {}: node {} ({state})", workload.metadata.name, first_few(names, 8))
    };
    grouped(nodes.map(|node| (state(node), &node.metadata.name))).into_iter().map(line).collect()
}

fn belongs_on(pod: &Pod, node: &Node) -> bool {
    let labels = &node.metadata.labels;
    let terms = &pod.spec.affinity.node_affinity.required.node_selector_terms;
    let is_tolerated = |taint: &Taint| {
        // The DaemonSet controller adds tolerations for most `node.kubernetes.io` taints.
        taint.effect == "PreferNoSchedule"
            || taint.key.starts_with("node.kubernetes.io/")
            || pod.tolerates(taint)
    };
    let is_met = |term: &NodeTerm| {
        term.match_expressions.iter().all(|requirement| holds(requirement, labels))
    };
    Selector::of(&pod.spec.node_selector).matches(labels)
        && (terms.is_empty() || terms.iter().any(is_met))
        && node.spec.taints.iter().all(is_tolerated)
}

/// A node affinity has `Gt` and `Lt` beside a label selector's operators.
fn holds(requirement: &LabelSelectorRequirement, labels: &Labels) -> bool {
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let bound = number(requirement.values.iter().flatten().next());
    match (requirement.operator.as_str(), number(labels.get(&requirement.key)).zip(bound)) {
        ("Gt", Some((value, bound))) => value > bound,
        ("Lt", Some((value, bound))) => value < bound,
        _ => Expression::try_from(requirement.clone())
            .is_ok_and(|expression| expression.matches(labels)),
    }
}
