//! The critical requests that the control plane needs for a cold start, derived from the rules in force.
//!
//! No person's request is among them, and none in a tenant's namespace.

use super::builtin::{NODE_MAINTENANCE, starts_a_platform};
use super::installed::SYSTEM_NAMESPACES;
use super::presets;
use super::{Installed, Pattern, Patterns, Policy, Rule, Rules, cel};

/// Those who make, place, run and replace a workload's pods.
const CONTROLLERS: [&str; 14] = [
    "system:kube-controller-manager",
    "system:kube-scheduler",
    "system:node:*",
    "system:serviceaccount:kube-system:daemon-set-controller",
    "system:serviceaccount:kube-system:deployment-controller",
    "system:serviceaccount:kube-system:endpoint-controller",
    "system:serviceaccount:kube-system:endpointslice-controller",
    "system:serviceaccount:kube-system:job-controller",
    "system:serviceaccount:kube-system:node-controller",
    "system:serviceaccount:kube-system:pod-garbage-collector",
    "system:serviceaccount:kube-system:replicaset-controller",
    "system:serviceaccount:kube-system:replication-controller",
    "system:serviceaccount:kube-system:statefulset-controller",
    "system:serviceaccount:kube-system:taint-eviction-controller",
];

/// From a pod's creation until its Service leads to it.
const POD_START: [&str; 5] = [
    "pods",
    "pods/binding",
    "pods/status",
    "serviceaccounts/token",
    "endpointslices.discovery.k8s.io",
];

/// What a controller writes before the pods of a changed template.
const ROLLOUT: [&str; 2] = ["replicasets.apps", "controllerrevisions.apps"];

/// What nodes need in order to join and to be replaced, with any subresource.
const NODE_START: [&str; 5] = [
    "nodes",
    "certificatesigningrequests.certificates.k8s.io",
    // The approver of a node's certificate first asks whether the node may have one.
    "subjectaccessreviews.authorization.k8s.io",
    "csinodes.storage.k8s.io",
    "tokenreviews.authentication.k8s.io",
];

const LEASES: &str = "leases.coordination.k8s.io";

impl Policy {
    /// The rules for a cold start. They always match a subset of what [`Self::rules`] matches.
    pub fn lifeline(&self, installed: &Installed) -> Rules {
        let critical = self.rules(installed);
        let presets = self.critical.preset_rules(installed);
        let whole = critical.list.iter().filter(|rule| {
            !rule.names_someone() && rule.resources.is_none() && rule.operations.is_none()
        });
        let namespaces = whole.flat_map(|rule| &rule.namespaces).flat_map(Patterns::iter);
        let namespaces = Patterns::try_from(Vec::from_iter(namespaces.cloned())).ok();

        let mut list = Vec::new();
        let mut within = Patterns::exactly(SYSTEM_NAMESPACES);
        if let (Some(namespaces), Some(within)) = (namespaces, &mut within) {
            within.add(&namespaces);
            list.push(by_controllers("lifeline/pods", namespaces.clone(), &POD_START));
            list.push(Rule {
                name: "lifeline/leases".into(),
                namespaces: Some(namespaces),
                users: presets::machines(&presets),
                resources: Patterns::exactly([LEASES]),
                ..Rule::default()
            });
        }
        // A config's own rules may name people, so only the presets' identities count.
        list.extend(presets.into_iter().filter(Rule::names_someone).filter_map(for_a_cold_start));
        Rules { list, within, ..critical }
    }
}

/// The writes by which controllers start a webhook's pods in these namespaces.
pub fn webhook_start<'a>(namespaces: impl IntoIterator<Item = &'a str>) -> Option<Rule> {
    let namespaces = Rule::for_namespaces("", namespaces)?.namespaces?;
    Some(by_controllers("webhook-start", namespaces, &[&POD_START[..], &ROLLOUT].concat()))
}

/// Leaves out pods, for when an admission policy copies the condition. That policy must still check
/// every pod.
pub fn without_pods(mut lifeline: Rules) -> Rules {
    lifeline.except.push(pod_writes());
    lifeline
}

/// Whether this is the CEL of a lifeline [`without_pods`].
pub fn leaves_out_pods(expression: &str) -> bool {
    cel::is_confined(expression) && expression.contains(&cel::clause(&pod_writes()))
}

fn pod_writes() -> Rule {
    Rule {
        name: "lifeline/copied".into(),
        resources: Patterns::exactly(["pods"]),
        operations: Patterns::exactly(["CREATE", "UPDATE"]),
        ..Rule::default()
    }
}

fn by_controllers(name: &str, namespaces: Patterns, resources: &[&str]) -> Rule {
    let users = CONTROLLERS.iter().flat_map(|user| Pattern::try_from((*user).to_owned()));
    Rule {
        name: name.into(),
        namespaces: Some(namespaces),
        users: Vec::from_iter(users).try_into().ok(),
        resources: Patterns::exactly(resources.iter().copied()),
        ..Rule::default()
    }
}

/// Narrows a rule to what a cold start needs. A rule with no resources belongs to the apiserver or
/// a CNI and is kept whole, as is one that starts a platform.
fn for_a_cold_start(rule: Rule) -> Option<Rule> {
    if rule.name == NODE_MAINTENANCE {
        return None;
    }
    let (Some(resources), false) = (&rule.resources, starts_a_platform(&rule)) else {
        return Some(rule);
    };
    let is_needed = |resource: &Pattern| {
        resource.as_str().split('/').next().is_some_and(|whole| NODE_START.contains(&whole))
    };
    Some(Rule { resources: Some(resources.keep(is_needed)?), ..rule })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admission::{Envelope, Operation};

    const REPLICA_SETS: &str = "system:serviceaccount:kube-system:replicaset-controller";
    const CILIUM: &str = "system:serviceaccount:kube-system:cilium";

    fn policy(critical: serde_json::Value) -> Policy {
        let critical = serde_json::from_value(critical).unwrap();
        Policy { critical, guard_namespace: Some("guard".into()) }
    }

    fn request(user: &str, resource: &str, namespace: &str) -> Envelope {
        let groups =
            Vec::from_iter(user.starts_with("system:node:").then(|| "system:nodes".into()));
        Envelope { groups, ..Envelope::sample(user, Operation::Create, resource, namespace) }
    }

    #[test]
    fn it_holds_a_cold_start_and_nothing_of_a_person_or_a_tenant() {
        let rules = json!([{"namespaces": ["net"]}, {"users": ["ann"], "resources": ["nodes"]}]);
        let lifeline =
            policy(json!({"rules": rules})).lifeline(&crate::policy::Installed::everything());
        for (user, resource, namespace, is_in) in [
            ("system:apiserver", "clusterroles.rbac.authorization.k8s.io", "", true),
            ("system:apiserver", "endpoints", "default", true),
            ("system:kube-scheduler", LEASES, "kube-system", true),
            ("system:serviceaccount:certs:manager", LEASES, "kube-system", true),
            ("system:node:n", LEASES, "kube-node-lease", true),
            ("system:node:n", "nodes/status", "", true),
            ("system:konnectivity-server", "tokenreviews.authentication.k8s.io", "", true),
            ("system:kube-scheduler", "pods/binding", "guard", true),
            (REPLICA_SETS, "pods", "kube-flannel", true),
            (REPLICA_SETS, "pods", "net", true),
            (CILIUM, "ciliumnodes.cilium.io", "", true),
            (CILIUM, "ciliumendpoints.cilium.io", "shop", false),
            (REPLICA_SETS, "pods", "shop", false),
            (REPLICA_SETS, "pods", "default", false),
            (REPLICA_SETS, "replicasets.apps", "kube-system", false),
            ("system:node:n", "pods/status", "shop", false),
            ("system:node:n", "events", "kube-system", false),
            ("system:serviceaccount:kube-system:helm", "pods", "kube-system", false),
            ("system:admin", "pods", "kube-system", false),
            ("ann", LEASES, "kube-system", false),
            ("ann", "nodes", "", false),
        ] {
            let request = request(user, resource, namespace);
            assert_eq!(lifeline.classify(&request).is_some(), is_in, "{request:?}");
        }
    }

    #[test]
    fn it_is_a_part_of_the_critical_rules_however_narrow_those_are() {
        let pod = request(REPLICA_SETS, "pods", "kube-system");
        for critical in [
            json!({"presets": ["cilium"]}),
            json!({"except": [{"resources": ["pods"]}]}),
            json!({"presets": [], "rules": [{"namespaces": ["kube-system"], "resources": ["secrets"]}]}),
            json!({"presets": [], "rules": [{"namespaces": ["kube-system"], "operations": ["DELETE"]}]}),
        ] {
            assert_eq!(
                policy(critical).lifeline(&crate::policy::Installed::everything()).classify(&pod),
                None
            );
        }
    }

    #[test]
    fn of_namespace_objects_only_its_own_are_in_it() {
        let lifeline = policy(json!({})).lifeline(&crate::policy::Installed::everything());
        let operator = "system:serviceaccount:tigera-operator:tigera-operator";
        let is_in = |name: &str| {
            let request = Envelope { name: name.into(), ..request(operator, "namespaces", "") };
            lifeline.classify(&request).is_some()
        };
        assert_eq!(["calico-system", "shop", ""].map(is_in), [true, false, false]);
    }

    #[test]
    fn a_copied_one_leaves_pods_to_the_policy_and_a_webhooks_start_is_the_controllers_alone() {
        let mut rules =
            without_pods(policy(json!({})).lifeline(&crate::policy::Installed::everything()));
        let is_in = |rules: &Rules, user, resource, namespace| {
            rules.classify(&request(user, resource, namespace)).is_some()
        };
        assert!(!is_in(&rules, REPLICA_SETS, "pods", "kube-system"));
        assert!(is_in(&rules, "system:kube-scheduler", "pods/binding", "kube-system"));

        rules.add(webhook_start(["mesh", "default"]).unwrap());
        assert!(is_in(&rules, REPLICA_SETS, "replicasets.apps", "mesh"));
        assert!(!is_in(&rules, REPLICA_SETS, "replicasets.apps", "default"));
        assert!(!is_in(&rules, "ann", "replicasets.apps", "mesh"));
    }
}
