//! From a config's `critical` section and what a cluster has installed, to the rules in force.

use serde::{Deserialize, Serialize};

use super::builtin::{self, CNIS, GENERAL, NODE_MAINTENANCE, PLATFORMS, Preset};
use super::{Installed, Pattern, Patterns, Rule, Rules};

/// The `critical` section of a config file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct Critical {
    pub presets: Vec<PresetName>,
    pub rules: Vec<Rule>,
    /// What these match is ordinary, whatever else matches.
    pub except: Vec<Rule>,
    /// Where false, rules that name no user or group match machines only.
    pub people: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("enum" = preset_names())))]
#[serde(try_from = "String")]
pub struct PresetName(String);

/// All that a config makes critical.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub critical: Critical,
    /// The guard's own namespace, if it runs in a cluster and that namespace is to be critical.
    pub guard_namespace: Option<String>,
}

/// Rules for a CNI that its operator has yet to install. They hold once the apiserver finds that this
/// account may patch the status of nodes, which takes a ClusterRoleBinding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Awaited {
    pub namespace: String,
    pub account: String,
    pub rules: Rules,
}

/// Kubernetes' own users. `system:admin` is a person, so the prefix alone would not do.
const MACHINES: [&str; 9] = [
    "system:serviceaccount:*",
    "system:node:*",
    "system:bootstrap:*",
    "system:apiserver",
    "system:kube-controller-manager",
    "system:kube-scheduler",
    "system:kube-proxy",
    "system:cloud-controller-manager",
    "system:addon-manager",
];

impl Policy {
    pub fn rules(&self, installed: &Installed) -> Rules {
        let mut rules = self.critical.rules(installed);
        let own = self.guard_namespace.iter();
        rules
            .list
            .extend(own.filter_map(|namespace| Rule::for_namespace("guard-namespace", namespace)));
        rules
    }

    /// The rules for a CNI that is not installed yet. `rescue` needs them, because it exits before
    /// the operator's bindings appear.
    pub fn awaited(&self, installed: &Installed) -> Option<Awaited> {
        let mut operators = CNIS.iter().flat_map(|cni| &cni.operator);
        let operator =
            operators.find(|operator| installed.namespaces.contains(&operator.namespace))?;
        let mut later = installed.clone();
        later.namespaces.insert(operator.installs.clone());
        let now = self.rules(installed);
        let mut rules = self.rules(&later);
        rules.list.retain(|rule| !now.list.contains(rule));
        let namespace = operator.installs.clone();
        let account = operator.account.clone();
        (!rules.list.is_empty()).then_some(Awaited { namespace, account, rules })
    }
}

impl Critical {
    /// Whether the rules depend on what a cluster has installed.
    pub fn detects(&self) -> bool {
        self.names("cni") || self.names("platforms")
    }

    /// A CNI or platform that the config names is always included. Any other must be found in the
    /// cluster.
    pub(super) fn preset_rules(&self, installed: &Installed) -> Vec<Rule> {
        let is_found = |platform: &Preset| installed.platforms.contains(&platform.name);
        let mut list = Vec::new();
        for preset in GENERAL.iter().filter(|preset| self.names(&preset.name)) {
            list.extend(installed.narrowed(preset));
        }
        let cnis = CNIS.iter().map(|cni| (cni, self.names("cni")));
        let platforms = PLATFORMS
            .iter()
            .map(|platform| (platform, self.names("platforms") && is_found(platform)));
        for (preset, is_implied) in cnis.chain(platforms) {
            if self.names(&preset.name) {
                list.extend(preset.named_rules());
            } else if is_implied {
                list.extend(installed.narrowed(preset));
            }
        }
        list.retain(|rule| self.people || rule.name != NODE_MAINTENANCE);
        list
    }

    pub fn rules(&self, installed: &Installed) -> Rules {
        let mut list = self.preset_rules(installed);
        let machines = if self.people { None } else { machines(&list) };
        list.extend(named("rules", &self.rules));
        Rules { list, except: named("except", &self.except).collect(), machines, within: None }
    }

    fn names(&self, preset: &str) -> bool {
        self.presets.iter().any(|name| name.0 == preset)
    }
}

impl Default for Critical {
    fn default() -> Self {
        let presets = ["core", "cni", "platforms"].map(|name| PresetName(name.into())).into();
        Self { presets, rules: Vec::new(), except: Vec::new(), people: true }
    }
}

fn named<'a>(key: &'a str, rules: &'a [Rule]) -> impl Iterator<Item = Rule> {
    rules.iter().enumerate().map(move |(at, rule)| {
        if rule.name.is_empty() {
            Rule { name: format!("{key}[{at}]"), ..rule.clone() }
        } else {
            rule.clone()
        }
    })
}

/// Kubernetes' own users, and those of the presets in force.
pub(super) fn machines(presets: &[Rule]) -> Option<Patterns> {
    let mut all =
        Vec::from_iter(MACHINES.iter().flat_map(|user| Pattern::try_from(user.to_string())));
    for user in presets.iter().flat_map(|rule| &rule.users).flat_map(Patterns::iter) {
        if !all.iter().any(|known| known.matches(user.as_str())) {
            all.push(user.clone());
        }
    }
    all.try_into().ok()
}

fn preset_names() -> Vec<&'static str> {
    ["cni", "platforms"]
        .into_iter()
        .chain(builtin::all().map(|preset| preset.name.as_str()))
        .collect()
}

impl TryFrom<String> for PresetName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = preset_names();
        if known.contains(&name.as_str()) {
            Ok(Self(name))
        } else {
            Err(format!("there is no preset {name:?}; choose from {}", known.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Envelope;
    use crate::admission::Operation::{self, Connect, Create, Delete, Update};

    const SYSTEM: &str = "system:serviceaccount:kube-system";

    fn is_critical(
        rules: &Rules,
        user: &str,
        operation: Operation,
        resource: &str,
        namespace: &str,
    ) -> bool {
        let mut request =
            Envelope::sample(&user.replace("SYSTEM", SYSTEM), operation, resource, namespace);
        request.groups = match user {
            "system:node:n1" => vec!["system:nodes".into()],
            "system:bootstrap:abc" => {
                vec!["system:bootstrappers:kubeadm:default-node-token".into()]
            }
            "admin" => vec!["system:masters".into()],
            _ => vec!["system:serviceaccounts:kube-system".into()],
        };
        rules.classify(&request).is_some()
    }

    #[test]
    fn what_a_cluster_needs_to_heal_is_critical() {
        let rules = Critical::default().rules(&Installed::everything());
        for (user, operation, resource, namespace) in [
            ("SYSTEM:daemon-set-controller", Create, "pods", "kube-system"),
            ("SYSTEM:daemon-set-controller", Create, "pods", "kube-flannel"),
            ("system:kube-scheduler", Create, "pods/binding", "calico-system"),
            ("system:apiserver", Create, "servicecidrs.networking.k8s.io", ""),
            ("system:node:n1", Update, "nodes/status", ""),
            ("system:node:n1", Delete, "pods", "shop"),
            ("system:bootstrap:abc", Create, "certificatesigningrequests.certificates.k8s.io", ""),
            ("SYSTEM:metrics-server", Create, "subjectaccessreviews.authorization.k8s.io", ""),
            ("system:kube-scheduler", Delete, "pods", "shop"),
            ("SYSTEM:endpointslice-controller", Update, "endpointslices.discovery.k8s.io", "shop"),
            ("SYSTEM:cilium", Create, "ciliumendpoints.cilium.io", "shop"),
            ("system:serviceaccount:tigera-operator:tigera-operator", Create, "namespaces", ""),
            ("system:ovn-node:n1", Update, "pods/status", "shop"),
        ] {
            assert!(is_critical(&rules, user, operation, resource, namespace), "{user} {resource}");
        }
    }

    #[test]
    fn tenants_and_those_who_act_for_them_are_not() {
        let rules = Critical::default().rules(&Installed::everything());
        for (user, operation, resource, namespace) in [
            ("SYSTEM:daemon-set-controller", Create, "pods", "shop"),
            ("SYSTEM:replicaset-controller", Delete, "pods", "shop"),
            ("system:kube-controller-manager", Create, "pods", "shop"),
            ("system:kube-scheduler", Create, "pods/binding", "shop"),
            ("system:node:n1", Create, "pods", "shop"),
            ("SYSTEM:endpoint-controller", Create, "endpoints", "shop"),
            ("ann", Update, "nodes", ""),
            ("admin", Connect, "pods/exec", "kube-system"),
            ("admin", Update, "pods/ephemeralcontainers", "kube-system"),
            ("system:serviceaccount:tigera-operator:tigera-operator", Delete, "namespaces", ""),
            ("system:serviceaccount:shop:cilium", Create, "pods", "shop"),
            ("ann", Create, "pods", "kube-system-2"),
        ] {
            assert!(
                !is_critical(&rules, user, operation, resource, namespace),
                "{user} {resource}"
            );
        }
    }

    #[test]
    fn an_exception_wins_and_without_people_only_rules_that_name_them_let_them_in() {
        let critical = "{presets: [core, k3s], people: false, except: [{resources: [secrets]}], rules: [{groups: ['system:masters'], resources: [nodes]}]}";
        let rules =
            serde_saphyr::from_str::<Critical>(critical).unwrap().rules(&Installed::default());
        for (user, resource, expected) in [
            ("SYSTEM:daemon-set-controller", "pods", true),
            ("system:node:n1", "pods", true),
            ("k3s-cloud-controller-manager", "leases.coordination.k8s.io", true),
            ("system:apiserver", "secrets", false),
            ("ann", "pods", false),
            ("system:admin", "pods", false),
            ("system:anonymous", "pods", false),
            ("admin", "pods", false),
            ("admin", "nodes", true),
        ] {
            assert_eq!(
                is_critical(&rules, user, Create, resource, "kube-system"),
                expected,
                "{user}"
            );
        }
    }

    #[test]
    fn a_cni_is_awaited_only_while_its_operator_is_vouched_for_and_it_is_not() {
        let awaited = |namespaces: &[&str]| {
            let namespaces = namespaces.iter().map(|name| (*name).into()).collect();
            Policy::default().awaited(&Installed { namespaces, ..Installed::default() })
        };
        assert_eq!((awaited(&[]), awaited(&["tigera-operator", "calico-system"])), (None, None));
        let rules = awaited(&["tigera-operator"]).unwrap().rules;
        assert!(is_critical(&rules, "ann", Create, "pods", "calico-system"));
        assert!(!is_critical(&rules, "ann", Create, "pods", "calico-apiserver"));
    }
}
