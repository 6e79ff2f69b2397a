//! Fail-closed entries that reach too far: `blocks-critical` and `blocks-itself`.

use itertools::Itertools;

use super::gates::{first_gate, workload_gate};
use super::hook::Hook;
use super::requests::Request;
use super::start;
use super::{Code, Context, Finding, Severity, agents, grouped, objects};
use crate::model::ServiceRef;
use crate::model::annotations::Canary;
use crate::model::objects::{Pod, Workload};
use crate::model::selector::Labels;
use crate::text::first_few;

/// A line for each purpose that `hook` stands in the way of, with the requests.
pub fn gated(context: &Context<'_>, hook: &Hook) -> Vec<String> {
    let hits = context.requests.iter().filter(|request| hook.covers(context.snapshot, request));
    let hits = hits.filter_map(|request| Some((request, labelled(context, hook, request)?)));
    let line = |(why, hits): (&String, Vec<(&Request, Vec<String>)>)| {
        let by_resource = grouped(hits.iter().map(|(request, _)| {
            let (_, resource, subresource) = request.parts();
            let name = format!("{resource}/{subresource}").trim_end_matches('/').to_owned();
            (name, request.envelope.operation.as_str())
        }));
        let resources = by_resource.into_iter().map(|(resource, operations)| {
            format!("{} {resource}", operations.iter().unique().join("/"))
        });
        let namespaces = hits.iter().map(|(request, _)| {
            if request.is_anywhere {
                "any namespace that it selects"
            } else {
                request.envelope.namespace.as_str()
            }
        });
        let namespaces = namespaces.filter(|name| !name.is_empty()).unique().collect_vec();
        let carriers = hits.iter().flat_map(|(_, carriers)| carriers).unique().collect_vec();
        let mut line = first_few(resources, 4);
        if !namespaces.is_empty() {
            line += &format!(" in {}", first_few(namespaces, 4));
        }
        if !carriers.is_empty() {
            line += &format!(" (by the labels of {})", first_few(carriers, 3));
        }
        format!("{line}, needed to {why}")
    };
    grouped(hits.map(|hit| (&hit.0.why, hit))).into_iter().map(line).collect()
}

/// `None` unless the objectSelector matches. Where it is opt-in, says which objects have opted in.
pub fn labelled(context: &Context<'_>, hook: &Hook, request: &Request) -> Option<Vec<String>> {
    let snapshot = context.snapshot;
    let selector = &hook.matcher.object_selector;
    if selector.matches(&Labels::new()) {
        return Some(Vec::new());
    }
    let nearby =
        snapshot.workloads.iter().filter(|w| w.metadata.namespace == request.envelope.namespace);
    let carriers: Vec<_> = match (request.parts(), &request.namespace_object) {
        (_, Some(name)) => Vec::from_iter(
            selector.matches(&snapshot.labels_of(name)).then(|| format!("Namespace {name}")),
        ),
        ((_, "nodes", _), _) => {
            let nodes =
                snapshot.nodes.iter().filter(|node| selector.matches(&node.metadata.labels));
            nodes.map(|node| format!("Node {}", node.metadata.name)).collect()
        }
        // A Binding or an Eviction has none of its pod's labels.
        ((_, "pods", "" | "status"), _) if !request.is_anywhere => nearby
            .filter(|workload| selector.matches(&workload.spec.template.metadata.labels))
            .map(Workload::shown)
            .collect(),
        (("apps", resource, _), _) => nearby
            .filter(|workload| resource.strip_suffix('s') == Some(&workload.kind.to_lowercase()))
            .filter(|workload| selector.matches(&workload.metadata.labels))
            .map(Workload::shown)
            .collect(),
        _ => Vec::new(),
    };
    (!carriers.is_empty()).then_some(carriers)
}

pub fn blocks_critical(context: &Context<'_>) -> Vec<Finding> {
    let finding = |hits: Vec<(&Hook, Vec<String>)>| {
        let hooks = || hits.iter().map(|(hook, _)| *hook);
        let verb = if hooks().all(|hook| !hook.undecided().is_empty()) { "may" } else { "would" };
        let summary =
            format!("It fails closed, so an outage {verb} stop the cluster from healing.");
        let finding = Finding::new(Code::BlocksCritical, Severity::Warning, summary)
            .about(objects(hooks()))
            .evidence(evidence(&hits))
            .undecided(hooks().flat_map(Hook::undecided));
        protect(context, finding, hooks())
    };
    by_name(context, |hook| gated(context, hook)).into_iter().map(finding).collect()
}

pub fn blocks_itself(context: &Context<'_>) -> Vec<Finding> {
    let finding = |hits: Vec<(&Hook, Vec<String>)>| {
        let hooks = || hits.iter().map(|(hook, _)| *hook);
        let summary = "It gates what its own pods need, so once they are all gone none can start.";
        let finding = Finding::new(Code::BlocksItself, Severity::Warning, summary)
            .about(objects(hooks()))
            .evidence(evidence(&hits))
            .undecided(hooks().flat_map(Hook::undecided));
        let is_in_default = |hook: &Hook| hook.service().is_some_and(|s| s.namespace == "default");
        if hooks().any(is_in_default) {
            finding.cure(
            "Move the webhook to a namespace of its own and exempt that one. `default` is everybody's, so the guard never calls it critical.",
            [],
        )
        } else {
            protect(context, finding, hooks())
        }
    };
    by_name(context, |hook| own_needs(context, hook)).into_iter().map(finding).collect()
}

/// Groups the lines by the entries that they are about, and names those entries once for each group.
fn evidence(hits: &[(&Hook, Vec<String>)]) -> Vec<String> {
    let lines = hits.iter().flat_map(|(hook, lines)| lines.iter().map(|line| (line, hook.shown())));
    let by_entries = grouped(grouped(lines).into_iter().map(|(line, entries)| (entries, line)));
    let told = by_entries.into_iter().flat_map(|(entries, lines)| {
        lines.into_iter().enumerate().map(move |(at, line)| match at {
            0 => format!("{}: {line}", first_few(&entries, 3)),
            _ => format!("also {line}"),
        })
    });
    told.collect()
}

/// The first thing that `hook` gates and that the pods behind a webhook's Service need.
pub fn service_gate(context: &Context<'_>, hook: &Hook, reference: &ServiceRef) -> Option<String> {
    let pods = pods_of(context, reference)?;
    pods.iter()
        .find_map(|pod| first_gate(context, hook, &start::any_webhook(&reference.namespace, pod)))
}

/// At least one pod behind the Service, or `None` if it is not served by pods.
fn pods_of(context: &Context<'_>, reference: &ServiceRef) -> Option<Vec<Pod>> {
    let backend = context.snapshot.backend(reference);
    let service = backend.and_then(|backend| backend.service.as_ref());
    if service.is_some_and(|service| service.is_external()) {
        return None;
    }
    // With no pod left, a ReplicaSet's template still shows the labels, or else the selector does.
    let nearby =
        context.snapshot.workloads.iter().filter(|w| w.metadata.namespace == reference.namespace);
    let templates = nearby
        .map(|workload| &workload.spec.template)
        .filter(|pod| service.is_some_and(|service| service.selects(&pod.metadata.labels)));
    let known = backend.and_then(|backend| backend.pods.as_ref()).into_iter().flatten();
    let mut pods = Vec::from_iter(known.chain(templates).cloned());
    if pods.is_empty() {
        pods.push(Pod::default());
        pods[0].metadata.labels =
            service.map(|service| service.spec.selector.clone()).unwrap_or_default();
    }
    Some(pods)
}

/// The requests that `hook` can block and that its own pods need.
pub fn own_needs(context: &Context<'_>, hook: &Hook) -> Vec<String> {
    let Some(reference @ ServiceRef { namespace, name, .. }) = hook.service() else {
        return Vec::new();
    };
    let mut lines = Vec::from_iter(service_gate(context, hook, reference).map(|step| {
        format!("{step} in {namespace}, where the pods of its Service {namespace}/{name} run")
    }));
    if pods_of(context, reference).iter().flatten().any(|pod| !pod.spec.host_network) {
        for cni in
            context.snapshot.workloads.iter().filter(|workload| agents::is_cni(context, workload))
        {
            let line = |step| {
                format!(
                    "{step} for the CNI, {}, without which its pods get no network",
                    cni.shown()
                )
            };
            lines.extend(workload_gate(context, hook, cni).map(line));
        }
    }
    lines
}

/// The fail-closed entries that have any lines, by name. A mutating and a validating configuration
/// of one name count as one webhook.
fn by_name<'a>(
    context: &'a Context<'_>,
    lines: impl Fn(&Hook) -> Vec<String>,
) -> Vec<Vec<(&'a Hook, Vec<String>)>> {
    let hooks = context
        .hooks
        .iter()
        .filter(|hook| hook.fails_closed() && !hook.is_twin && !hook.is_platforms_own);
    let hits = hooks.map(|hook| (hook, lines(hook))).filter(|(_, lines)| !lines.is_empty());
    grouped(hits.map(|hit| (&hit.0.object.name, hit))).into_iter().map(|(_, hits)| hits).collect()
}

pub fn protect<'a>(
    context: &Context<'_>,
    finding: Finding,
    hooks: impl Iterator<Item = &'a Hook>,
) -> Finding {
    let hooks: Vec<_> = hooks.collect();
    if hooks.iter().all(|hook| hook.is_protected()) {
        return finding.cure("It is protected, but by rules that leave these out. Add the preset or a rule under `critical` in the guard's config, or set ownNamespace: true.", []);
    }
    let names = first_few(hooks.iter().map(|hook| &hook.object.name).unique(), 5);
    let when = if context.snapshot.is_live { "" } else { "once it is installed, " };
    // Standby may leave no mark on a configuration, so only the guard can tell.
    let standby = match Canary::all(&context.snapshot.configurations).next() {
        Some(_) => {
            "If `webhook-guard status` has it on standby, the guard covers it, and `drill` says whether a cold start would get past it. "
        }
        None => "",
    };
    let cure = format!(
        "{standby}Narrow its rules or selectors, or list {names} under the guard's cluster.protect. To ship the same protection from Git, {when}print it:"
    );
    finding.cure(
        cure,
        hooks.iter().map(|hook| context.commands.guard("render", [&hook.object])).unique(),
    )
}
