//! The things that must come up after a cold start, and what each needs.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::analysis::hook::Hook;
use crate::analysis::requests::{self, Request};
use crate::analysis::start::{self, Write};
use crate::analysis::{Context, agents};
use crate::model::objects::{Pod, Taint, Workload};
use crate::model::{ServiceRef, Snapshot};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Subject {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

/// A role depends only on the roles listed before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    ControlPlane,
    Nodes,
    Cni,
    /// kube-proxy or Konnectivity, through which the apiserver reaches a Service.
    Routing,
    Guard,
    Dns,
    Webhook,
    Other,
}

pub struct Unit {
    pub subject: Subject,
    pub role: Role,
    pub writes: Vec<Write>,
    /// Every unit of these roles must be up first.
    pub needs: Vec<Role>,
    /// The namespace and name of each webhook's Service that selects it.
    pub serves: BTreeSet<(String, String)>,
    /// The index of its workload, or `None` if the unit is a placeholder for an unknown workload.
    pub workload: Option<usize>,
    /// The objects that it needs and that are not known to exist, so they must be created.
    pub unseen: Vec<String>,
}

pub fn all(context: &Context<'_>) -> Vec<Unit> {
    let snapshot = context.snapshot;
    let mut units = vec![
        Unit::new(
            Subject::new("Lease", "kube-system", "kube-controller-manager"),
            Role::ControlPlane,
            start::elections(),
        ),
        Unit::new(Subject::new("Node", "", "*"), Role::Nodes, start::node(snapshot)),
    ];
    let services =
        context.hooks.iter().filter(|hook| !hook.is_twin).filter_map(|hook| hook.service());
    let services =
        Vec::from_iter(services.unique_by(|service| (&service.namespace, &service.name)));
    units
        .extend((0..snapshot.workloads.len()).filter_map(|at| of_workload(context, at, &services)));
    for service in services {
        let key = (service.namespace.clone(), service.name.clone());
        if units.iter().all(|unit| !unit.serves.contains(&key)) {
            units.extend(
                stand_in(snapshot, service).map(|unit| Unit { serves: [key].into(), ..unit }),
            );
        }
    }
    // A workload that is scaled to zero serves nothing, and gets no placeholder.
    units.retain(|unit| {
        unit.workload.is_none_or(|at| snapshot.workloads[at].spec.replicas != Some(0))
    });
    if !snapshot.is_live && units.iter().all(|unit| unit.role != Role::Cni) {
        let subject = Subject::new("DaemonSet", "kube-system", "(any CNI)");
        units.push(Unit::of_pod(snapshot, subject, Role::Cni, &Pod::default()).guessed());
    }
    units.sort_by(|a, b| (a.role, &a.subject).cmp(&(b.role, &b.subject)));
    units
}

/// Adds the start of each platform's server, and the requests that only a rule names.
/// Only the writes for which `is_in_the_way` is true are added, since nothing would judge the
/// others.
pub fn add_rules(
    units: &mut Vec<Unit>,
    context: &Context<'_>,
    mut is_in_the_way: impl FnMut(&Write) -> bool,
) {
    let mut unit = |subject, role, requests: Vec<Request>| {
        let writes = Vec::from_iter(
            requests.into_iter().map(Write::from).filter(|write| is_in_the_way(write)),
        );
        (!writes.is_empty()).then(|| Unit::new(subject, role, writes))
    };
    for (platform, requests) in requests::starts_of_platforms(&context.rules) {
        units.splice(
            ..0,
            unit(Subject::new("Platform", "", platform), Role::ControlPlane, requests),
        );
    }
    units.extend(unit(Subject::new("Rule", "", "*"), Role::Other, context.requests.clone()));
}

/// Marks the guard's workload as the guard, or adds a placeholder that is like the chart's.
pub fn add_guard(units: &mut Vec<Unit>, snapshot: &Snapshot, namespace: &str) {
    let is_guard = |unit: &Unit| {
        let labels = unit.workload.map(|at| &snapshot.workloads[at].spec.template.metadata.labels);
        let name = labels.and_then(|labels| labels.get("app.kubernetes.io/name"));
        unit.subject.namespace == namespace && name.is_some_and(|name| name == "webhook-guard")
    };
    let mut unit = match units.iter().position(is_guard) {
        Some(at) => units.remove(at),
        None => {
            let mut pod = Pod::default();
            pod.spec.host_network = true;
            pod.spec.tolerations.push(Taint { operator: "Exists".into(), ..Taint::default() });
            let subject = Subject::new("Deployment", namespace, "webhook-guard");
            Unit::of_pod(snapshot, subject, Role::Guard, &pod)
        }
    };
    unit.role = Role::Guard;
    // It reaches the apiserver through a Service.
    unit.needs.push(Role::Routing);
    units.insert(units.partition_point(|other| other.role < Role::Guard), unit);
}

fn of_workload(context: &Context<'_>, at: usize, services: &[&ServiceRef]) -> Option<Unit> {
    let snapshot = context.snapshot;
    let workload = &snapshot.workloads[at];
    let Workload { kind, metadata, spec, .. } = workload;
    // A chart's output may leave the namespace to the installer.
    let selects = |reference: &&&ServiceRef| {
        let service = snapshot.backend(reference).and_then(|backend| backend.service.as_ref());
        ["", &reference.namespace].contains(&&*metadata.namespace)
            && service.is_some_and(|service| service.selects(&spec.template.metadata.labels))
    };
    let serves: BTreeSet<_> = services
        .iter()
        .filter(selects)
        .map(|service| (service.namespace.clone(), service.name.clone()))
        .collect();
    let is_agent = kind == "DaemonSet" && spec.template.is_node_agent();
    let namespace = match (&*metadata.namespace, serves.first()) {
        ("", Some((namespace, _))) => namespace,
        ("", None) if is_agent => "kube-system",
        (namespace, _) => namespace,
    };
    let is_system = context.critical_namespaces.contains(namespace) && spec.replicas != Some(0);
    let role_by_name = if is_system { system_role(workload) } else { None };
    let role = match role_by_name {
        _ if is_owned_by_another(snapshot, workload) => return None,
        _ if agents::is_cni(context, workload) => Role::Cni,
        Some(role) => role,
        None if !serves.is_empty() => Role::Webhook,
        None if is_system || is_agent => Role::Other,
        None => return None,
    };
    let unit =
        Unit::of_pod(snapshot, Subject::new(kind, namespace, &metadata.name), role, &spec.template);
    Some(Unit { serves, workload: Some(at), ..unit })
}

/// Goes by the workload's name, which is safe because only an administrator can choose it in a
/// critical namespace.
fn system_role(workload: &Workload) -> Option<Role> {
    let name = &workload.metadata.name;
    let is_any = |names: &[&str]| {
        names.iter().any(|part| name.contains(part)) && !name.contains("autoscaler")
    };
    let routing = is_any(&["kube-proxy", "konnectivity-agent"]).then_some(Role::Routing);
    routing.or(is_any(&["coredns", "kube-dns", "dns-default"]).then_some(Role::Dns))
}

fn is_owned_by_another(snapshot: &Snapshot, workload: &Workload) -> bool {
    workload.metadata.controller().is_some_and(|owner| {
        snapshot.workloads.iter().any(|other| {
            (&other.kind, &other.metadata.namespace, &other.metadata.name)
                == (&owner.kind, &workload.metadata.namespace, &owner.name)
        })
    })
}

/// A placeholder for a Service whose workload is not known. `None` if no pod in the cluster could
/// serve it.
fn stand_in(snapshot: &Snapshot, service: &ServiceRef) -> Option<Unit> {
    let mut pod = Pod::default();
    if let Some(backend) = snapshot.backend(service) {
        pod.metadata.labels = Some(backend.service.as_ref()?.spec.selector.clone())
            .filter(|selector| !selector.is_empty())?;
        pod = backend.pods.iter().flatten().next().cloned().unwrap_or(pod);
    }
    let subject = Subject::new("Service", &service.namespace, &service.name);
    Some(Unit::of_pod(snapshot, subject, Role::Webhook, &pod).guessed())
}

impl Unit {
    pub fn is_server_of(&self, hook: &Hook) -> bool {
        let service = hook.service();
        service.is_some_and(|service| {
            self.serves.contains(&(service.namespace.clone(), service.name.clone()))
        })
    }

    fn new(subject: Subject, role: Role, writes: Vec<Write>) -> Self {
        Self {
            subject,
            role,
            writes,
            needs: Vec::new(),
            serves: BTreeSet::new(),
            workload: None,
            unseen: Vec::new(),
        }
    }

    fn of_pod(snapshot: &Snapshot, subject: Subject, role: Role, pod: &Pod) -> Self {
        let namespace = &subject.namespace;
        let mut writes = start::pod(&subject.kind, namespace, pod);
        let mut unseen = Vec::new();
        for (resource, name) in pod.needs() {
            let exists = |namespace: &str| {
                snapshot.existing.contains(&(resource, namespace.into(), name.into()))
            };
            if !exists(namespace) && !exists("") {
                writes.push(Write::creation(resource, namespace));
                unseen.push(format!("{resource}/{name} in {namespace}"));
            }
        }
        writes
            .extend(matches!(role, Role::Webhook | Role::Dns).then(|| Write::endpoints(namespace)));

        let not_ready = Taint {
            key: "node.kubernetes.io/not-ready".into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        };
        let uses_dns = match &*pod.spec.dns_policy {
            "" | "ClusterFirst" => !pod.spec.host_network,
            policy => policy == "ClusterFirstWithHostNet",
        };
        let needs = [
            (Role::ControlPlane, true),
            (Role::Nodes, true),
            (Role::Cni, !pod.spec.host_network || !pod.tolerates(&not_ready)),
            (Role::Routing, role == Role::Webhook),
            (Role::Dns, role == Role::Webhook && uses_dns),
        ];
        let needs = needs
            .into_iter()
            .filter(|(needed, is_needed)| *is_needed && *needed < role)
            .map(|(needed, _)| needed)
            .collect();
        Self { needs, unseen, ..Self::new(subject, role, writes) }
    }

    fn guessed(mut self) -> Self {
        self.writes.iter_mut().for_each(|write| write.is_guess = true);
        self
    }
}

impl Subject {
    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        Self { kind: kind.into(), namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.kind, &*self.namespace, &self.name) {
            ("Lease", ..) => f.write_str("the control plane's elections"),
            ("Node", ..) => f.write_str("new nodes"),
            ("Platform", _, name) => write!(f, "the start of {name}'s server"),
            ("Rule", ..) => f.write_str("other critical requests"),
            ("Service", namespace, name) => write!(f, "the pods of Service {namespace}/{name}"),
            (kind, "", name) => write!(f, "{kind} {name}"),
            (kind, namespace, name) => write!(f, "{kind} {namespace}/{name}"),
        }
    }
}
