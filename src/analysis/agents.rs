//! `agent-uncovered`: a CNI or a volume plugin outside the critical namespaces.
//!
//! Such a pod is reported but never trusted, because any tenant can make a pod that looks like one.

use std::collections::BTreeSet;

use super::gates::workload_gate;
use super::hook::Hook;
use super::{Code, Context, Finding, Severity, objects};
use crate::admission::{Envelope, Operation};
use crate::model::objects::Workload;

/// True if it runs as an account that a CNI preset names, or mounts the kubelet's network config.
pub fn is_cni(context: &Context<'_>, workload: &Workload) -> bool {
    let namespace = &workload.metadata.namespace;
    let pod = &workload.spec.template;
    let has_cni_account = |account: &str| {
        let user = format!("system:serviceaccount:{namespace}:{account}");
        let anywhere = Envelope::sample(&user, Operation::Update, "pods", "any-tenant");
        context.rules.classify(&anywhere).is_some()
    };
    workload.kind == "DaemonSet"
        && (has_cni_account(&pod.spec.service_account_name)
            || has_cni_account(&workload.metadata.name)
            || pod.installs_network())
}

pub fn is_uncovered(context: &Context<'_>, workload: &Workload) -> bool {
    let namespace = &workload.metadata.namespace;
    workload.kind == "DaemonSet"
        && workload.spec.template.is_node_agent()
        && !namespace.is_empty()
        && !context.critical_namespaces.contains(namespace)
}

/// The namespaces of the node agents whose pods `hook` can block.
pub fn gated(context: &Context<'_>, hook: &Hook) -> BTreeSet<String> {
    let agents =
        context.snapshot.workloads.iter().filter(|workload| is_uncovered(context, workload));
    let gated = agents.filter(|workload| workload_gate(context, hook, workload).is_some());
    gated
        .map(|agent| agent.metadata.namespace.clone())
        .filter(|namespace| namespace != "default")
        .collect()
}

pub fn uncovered(context: &Context<'_>) -> Vec<Finding> {
    let finding = |agent: &Workload| {
        let hooks = context.hooks.iter().filter(|hook| hook.fails_closed());
        let hits = Vec::from_iter(
            hooks.filter_map(|hook| Some((hook, workload_gate(context, hook, agent)?))),
        );
        let hooks = || hits.iter().map(|(hook, _)| *hook);
        let namespace = &agent.metadata.namespace;
        let summary = format!(
            "It gates {}, which looks like a node agent and is outside the critical namespaces.",
            agent.shown()
        );
        let finding = Finding::new(Code::AgentUncovered, Severity::Warning, summary)
            .about(objects(hooks()))
            .evidence(
                hits.iter().map(|(hook, step)| format!("{}: {step} in {namespace}", hook.shown())),
            )
            .consequences([
                "while the webhook is down, new nodes lack that agent, even with the guard".into(),
            ])
            .undecided(hooks().flat_map(Hook::undecided));
        let rule = serde_json::json!({"namespaces": [namespace]});
        let rescue = context
            .commands
            .rescue(hooks().map(|hook| &*hook.object.name), &[namespace.clone()].into());
        let finding = if namespace == "default" {
            finding.cure("Move the agent to a namespace of its own. `default` is everybody's.", [])
        } else {
            finding.cure(format!("If it is one, and no tenant writes in {namespace}, add {rule} under critical.rules. In an outage:"), [rescue])
        };
        (!hits.is_empty()).then_some(finding)
    };
    context
        .snapshot
        .workloads
        .iter()
        .filter(|workload| is_uncovered(context, workload))
        .filter_map(finding)
        .collect()
}
