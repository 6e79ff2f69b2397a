//! The built-in rules, which are data in `presets.yaml`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::platforms::{self, Platforms};
use super::{Pattern, Patterns, Rule, Rules};
use crate::text::embedded;

const SOURCE: &str = include_str!("presets.yaml");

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
    /// Where the guard runs in a cluster, and its own namespace counts.
    pub guard_namespace: Option<String>,
}

/// The CNI presets whose namespaces a cluster has.
pub type InstalledCnis = BTreeSet<String>;

/// What was found in a cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Installed {
    /// `None` until a node is Ready: any CNI may be yet to come.
    pub cnis: Option<InstalledCnis>,
    pub platforms: Platforms,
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

/// Every cluster has these.
pub const SYSTEM_NAMESPACES: [&str; 4] =
    ["kube-system", "kube-node-lease", "kube-public", "default"];

impl Policy {
    pub fn rules(&self, installed: Option<&Installed>) -> Rules {
        let mut rules = self.critical.rules(installed);
        let own = self.guard_namespace.iter();
        rules
            .list
            .extend(own.filter_map(|namespace| Rule::for_namespace("guard-namespace", namespace)));
        rules
    }
}

impl Critical {
    /// Whether the rules depend on which CNIs a cluster has.
    pub fn detects_cnis(&self) -> bool {
        self.names("cni")
    }

    pub fn detects_platforms(&self) -> bool {
        self.names("platforms")
    }

    /// With `installed`, `cni` loses the rules that a tenant could step into by making a namespace,
    /// and `platforms` stands for those that were found.
    pub(super) fn preset_rules(&self, installed: Option<&Installed>) -> Vec<Rule> {
        let of = |preset: &str, rule: &Rule| Rule {
            name: format!("{preset}/{}", rule.name),
            ..rule.clone()
        };
        let cnis = installed.and_then(|it| it.cnis.as_ref());
        let mut list = Vec::new();
        for Preset { name, rules } in PRESETS.iter() {
            let is_cni = name != "core";
            if self.names(name) || (is_cni && self.detects_cnis()) {
                let whole = self.names(name) || cnis.is_none_or(|cnis| cnis.contains(name));
                let kept = rules.iter().filter(|rule| whole || claimable(rule).next().is_none());
                list.extend(kept.map(|rule| of(name, rule)));
            }
        }
        let found = installed.map(|it| &it.platforms).filter(|_| self.detects_platforms());
        for platform in platforms::ALL.iter() {
            let rules = platform.rules.iter().map(|rule| of(&platform.name, rule));
            if self.names(&platform.name) {
                list.extend(rules);
            } else if let Some(found) = found.filter(|it| it.names.contains(&platform.name)) {
                list.extend(rules.filter_map(|rule| found.narrowed(&rule)));
            }
        }
        list
    }

    pub fn rules(&self, installed: Option<&Installed>) -> Rules {
        let mut list = self.preset_rules(installed);
        let machines = if self.people { None } else { machines(&list) };
        list.extend(named("rules", &self.rules));
        Rules { list, except: named("except", &self.except).collect(), machines, within: None }
    }

    fn names(&self, preset: &str) -> bool {
        self.presets.iter().any(|it| it.0 == preset)
    }
}

impl Default for Critical {
    fn default() -> Self {
        let presets = ["core", "cni", "platforms"].map(|name| PresetName(name.into())).into();
        Self { presets, rules: Vec::new(), except: Vec::new(), people: true }
    }
}

/// The presets, with the reason for each rule.
pub fn source() -> String {
    format!("{SOURCE}\n{}", platforms::SOURCE)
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
    let mut all = Vec::from_iter(MACHINES.iter().flat_map(|it| Pattern::try_from(it.to_string())));
    for user in presets.iter().flat_map(|rule| &rule.users).flat_map(Patterns::iter) {
        if !all.iter().any(|known| known.matches(user.as_str())) {
            all.push(user.clone());
        }
    }
    all.try_into().ok()
}

/// Every namespace whose existence shows that some CNI is installed.
pub fn cni_namespaces() -> BTreeSet<&'static str> {
    PRESETS.iter().flat_map(|preset| &preset.rules).flat_map(claimable).collect()
}

/// A CNI counts as installed if any one of its namespaces exists, so that its operator can create
/// the others again.
pub fn installed_cnis(exists: impl Fn(&str) -> bool) -> InstalledCnis {
    let installed =
        PRESETS.iter().filter(|preset| preset.rules.iter().flat_map(claimable).any(&exists));
    installed.map(|preset| preset.name.clone()).collect()
}

/// The namespaces that a rule trusts, but that Kubernetes does not make itself.
pub fn claimable(rule: &Rule) -> impl Iterator<Item = &str> {
    let exact = rule.namespaces.iter().flat_map(Patterns::iter).filter(|p| p.prefix().is_none());
    let of_accounts = rule.users.iter().flat_map(Patterns::iter).filter_map(claimed_by);
    exact.filter_map(|it| unless_built_in(it.as_str())).chain(of_accounts)
}

/// The namespace that one would make in order to become this user.
pub(super) fn claimed_by(user: &Pattern) -> Option<&str> {
    unless_built_in(user.as_str().strip_prefix("system:serviceaccount:")?.split_once(':')?.0)
}

pub(super) fn unless_built_in(namespace: &str) -> Option<&str> {
    Some(namespace).filter(|it| !SYSTEM_NAMESPACES.contains(it))
}

fn preset_names() -> Vec<&'static str> {
    let names = PRESETS.iter().map(|it| &it.name).chain(platforms::ALL.iter().map(|it| &it.name));
    ["cni", "platforms"].into_iter().chain(names.map(String::as_str)).collect()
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Preset {
    name: String,
    rules: Vec<Rule>,
}

static PRESETS: LazyLock<Vec<Preset>> = LazyLock::new(|| embedded(SOURCE));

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
        let rules = Critical::default().rules(None);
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
        let rules = Critical::default().rules(None);
        for (user, operation, resource, namespace) in [
            ("SYSTEM:daemon-set-controller", Create, "pods", "shop"),
            ("SYSTEM:replicaset-controller", Delete, "pods", "shop"),
            ("system:kube-controller-manager", Create, "pods", "shop"),
            ("system:kube-scheduler", Create, "pods/binding", "shop"),
            ("system:node:n1", Create, "pods", "shop"),
            ("SYSTEM:endpoint-controller", Create, "endpoints", "shop"),
            ("admin", Update, "nodes", ""),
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
        let rules = serde_saphyr::from_str::<Critical>(critical).unwrap().rules(None);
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
    fn cni_narrows_to_what_is_installed_and_a_named_preset_does_not() {
        let cnis = Some(installed_cnis(|namespace| namespace == "tigera-operator"));
        let installed = Installed { cnis, ..Installed::default() };
        let narrowed = Critical::default().rules(Some(&installed));
        assert!(is_critical(&narrowed, "ann", Create, "pods", "calico-system"));
        assert!(is_critical(&narrowed, "SYSTEM:cilium", Update, "pods", "shop"));
        assert!(!is_critical(&narrowed, "ann", Create, "pods", "kube-flannel"));
        assert!(!is_critical(
            &narrowed,
            "system:serviceaccount:kube-flannel:flannel",
            Create,
            "pods",
            "shop"
        ));

        let named: Critical = serde_saphyr::from_str("presets: [flannel]").unwrap();
        assert!(is_critical(&named.rules(Some(&installed)), "ann", Create, "pods", "kube-flannel"));
        assert!(!is_critical(&named.rules(None), "ann", Create, "pods", "kube-system"));
    }
}
