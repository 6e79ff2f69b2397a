//! The built-in presets, which are data in `presets.yaml`, `cnis.yaml` and `platforms.yaml`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Pattern, Rule};
use crate::text::embedded;

const PRESETS_YAML: &str = include_str!("presets.yaml");
const CNIS_YAML: &str = include_str!("cnis.yaml");
const PLATFORMS_YAML: &str = include_str!("platforms.yaml");

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Preset {
    pub name: String,
    #[serde(default)]
    pub detect: Signs,
    /// The namespaces that this platform lets no tenant create.
    pub reserves: Option<Pattern>,
    /// The platform's accounts that no rule names. A ClusterRoleBinding to one shows that its
    /// namespace can be trusted.
    #[serde(default)]
    pub other_accounts: Vec<Pattern>,
    pub operator: Option<Operator>,
    /// The names of the rules without which the platform's server does not start.
    #[serde(default)]
    pub starts_with: Vec<String>,
    pub rules: Vec<Rule>,
}

/// The signs that a platform is installed. Any one is enough.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Signs {
    pub versions: BTreeSet<String>,
    pub api_groups: BTreeSet<String>,
    pub cluster_role_bindings: BTreeSet<String>,
}

/// An operator that installs its CNI in another namespace.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operator {
    pub namespace: String,
    pub installs: String,
    /// The account there that may patch the status of nodes.
    pub account: String,
}

/// The presets that are in force only if the config names them.
pub static GENERAL: LazyLock<Vec<Preset>> = LazyLock::new(|| embedded(PRESETS_YAML));
pub static CNIS: LazyLock<Vec<Preset>> = LazyLock::new(|| embedded(CNIS_YAML));
pub static PLATFORMS: LazyLock<Vec<Preset>> = LazyLock::new(|| embedded(PLATFORMS_YAML));

pub fn all() -> impl Iterator<Item = &'static Preset> {
    GENERAL.iter().chain(CNIS.iter()).chain(PLATFORMS.iter())
}

/// The one rule of `core` that is for people.
pub const NODE_MAINTENANCE: &str = "core/node-maintenance";

pub fn is_preset(rule: &Rule) -> bool {
    rule.name.split_once('/').is_some_and(|(name, _)| all().any(|preset| preset.name == name))
}

/// Whether a platform's server exits where this rule's requests are refused.
pub fn starts_a_platform(rule: &Rule) -> bool {
    let Some((preset, name)) = rule.name.split_once('/') else { return false };
    let mut platforms = PLATFORMS.iter().filter(|platform| platform.name == preset);
    platforms.any(|platform| platform.starts_with.iter().any(|needed| needed == name))
}

impl Preset {
    /// Its rules, each named `preset/rule`.
    pub fn named_rules(&self) -> impl Iterator<Item = Rule> {
        let named =
            |rule: &Rule| Rule { name: format!("{}/{}", self.name, rule.name), ..rule.clone() };
        self.rules.iter().map(named)
    }
}

/// The presets, with the reason for each rule.
pub fn source() -> String {
    [PRESETS_YAML, CNIS_YAML, PLATFORMS_YAML].join("\n")
}

impl Signs {
    pub(super) fn meets(&self, seen: &Self) -> bool {
        self.versions.iter().any(|part| seen.versions.iter().any(|version| version.contains(part)))
            || !self.api_groups.is_disjoint(&seen.api_groups)
            || !self.cluster_role_bindings.is_disjoint(&seen.cluster_role_bindings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::{Envelope, Operation};
    use crate::policy::Installed;
    use crate::policy::presets::Critical;

    #[test]
    fn no_platform_makes_critical_what_a_tenant_does_or_a_controller_does_for_one() {
        let names = Vec::from_iter(PLATFORMS.iter().map(|platform| platform.name.as_str()));
        let all: Critical = serde_json::from_value(serde_json::json!({"presets": names})).unwrap();
        let rules = all.rules(&Installed::default());
        let named = PLATFORMS
            .iter()
            .flat_map(|platform| &platform.rules)
            .flat_map(|rule| rule.resources.iter());
        let resources = named.flat_map(|patterns| patterns.iter().map(Pattern::as_str));
        let controllers = ["replicaset", "daemon-set", "job", "statefulset"]
            .map(|kind| format!("system:serviceaccount:kube-system:{kind}-controller"));
        let workloads = ["pods", "secrets", "persistentvolumeclaims"];
        for (resource, operation) in
            itertools::iproduct!(resources.chain(workloads), Operation::ALL)
        {
            let tenants = ["ann", "system:serviceaccount:shop:karpenter", "eks:ann", "kubelet-x"];
            let acting = if workloads.contains(&resource) { &controllers[..] } else { &[] };
            for user in tenants.into_iter().chain(acting.iter().map(String::as_str)) {
                for namespace in ["", "shop", "default", "openshift-shop"] {
                    let mut request = Envelope::sample(user, operation, resource, namespace);
                    request.groups =
                        vec!["system:authenticated".into(), "system:serviceaccounts".into()];
                    assert_eq!(rules.classify(&request), None, "{request:?}");
                }
            }
        }
        for rule in PLATFORMS.iter().flat_map(|platform| &platform.rules) {
            let is_bounded = rule.resources.is_some() || rule.users.is_none();
            assert!(is_bounded && rule.groups.is_none(), "{}", rule.name);
        }
    }

    #[test]
    fn each_rule_cites_its_source() {
        let mut comment = String::new();
        for line in PLATFORMS_YAML.lines() {
            if line.starts_with("    - name:") {
                assert!(
                    comment.contains("Source: ") || comment.contains("Second-hand: "),
                    "{line}"
                );
            }
            comment = if line.trim().starts_with('#') { comment + line } else { String::new() };
        }
    }
}
