//! What a cluster has installed, by evidence that only an administrator can write.
//!
//! A namespace is never trusted for its name alone, since a tenant may be able to create it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::builtin::{CNIS, PLATFORMS, Preset, Signs};
use super::{Pattern, Patterns, Rule};

/// Every cluster has these.
pub const SYSTEM_NAMESPACES: [&str; 4] =
    ["kube-system", "kube-node-lease", "kube-public", "default"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Installed {
    pub platforms: BTreeSet<String>,
    /// The namespaces that presets name, and that an administrator has shown to be trusted.
    pub namespaces: BTreeSet<String>,
    /// From Kubernetes 1.37 on, no token or access review goes to a webhook.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_reviews_from_webhooks: bool,
}

/// What was read in a cluster, or in manifests.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evidence {
    pub signs: Signs,
    /// The namespace and name of each service account that a ClusterRoleBinding names.
    pub bound_accounts: BTreeSet<(String, String)>,
}

impl Installed {
    /// As if a cluster had every CNI and every platform.
    pub fn everything() -> Self {
        Self {
            platforms: PLATFORMS.iter().map(|platform| platform.name.clone()).collect(),
            namespaces: presets().flat_map(namespaces_of).map(str::to_owned).collect(),
            keeps_reviews_from_webhooks: false,
        }
    }

    /// What `evidence` shows. A platform stays once it is known, since replicas notice it at different times.
    pub fn after(&self, evidence: &Evidence) -> Self {
        let mut platforms = self.platforms.clone();
        let shown = PLATFORMS.iter().filter(|platform| platform.detect.meets(&evidence.signs));
        platforms.extend(shown.map(|platform| platform.name.clone()));
        let is_new = evidence.signs.versions.iter().any(|version| minor(version) >= Some(37));
        let keeps_reviews_from_webhooks = self.keeps_reviews_from_webhooks || is_new;
        let mut found =
            Self { platforms, namespaces: BTreeSet::new(), keeps_reviews_from_webhooks };

        let is_bound = |(namespace, name): &(&str, &str)| {
            evidence.bound_accounts.contains(&((*namespace).into(), (*name).into()))
        };
        let bound = presets().flat_map(accounts_of).filter(is_bound).map(|account| account.0);
        let reserved = presets().flat_map(namespaces_of).filter(|name| found.reserves(name));
        found.namespaces = bound.chain(reserved).map(str::to_owned).collect();
        found
    }

    /// Like [`Self::after`], for when some evidence could not be read. It only adds to what is
    /// known.
    pub fn after_some(&self, evidence: &Evidence) -> Self {
        let mut found = self.after(evidence);
        found.namespaces.extend(self.namespaces.iter().cloned());
        found
    }

    /// Whether a platform keeps tenants from creating this namespace.
    pub fn reserves(&self, namespace: &str) -> bool {
        let found = PLATFORMS.iter().filter(|platform| self.platforms.contains(&platform.name));
        found.flat_map(|platform| &platform.reserves).any(|names| names.matches(namespace))
    }

    /// The preset's rules, without the namespaces and accounts that a tenant could create.
    pub(super) fn narrowed(&self, preset: &Preset) -> impl Iterator<Item = Rule> {
        preset.named_rules().filter_map(|rule| self.narrowed_rule(rule))
    }

    fn narrowed_rule(&self, mut rule: Rule) -> Option<Rule> {
        let is_safe =
            |namespace: Option<&str>| namespace.is_none_or(|name| self.namespaces.contains(name));
        if let Some(list) = &mut rule.namespaces {
            *list = list.keep(|name| is_safe(unless_built_in(name.as_str())))?;
        }
        if let Some(list) = &mut rule.users {
            *list = list.keep(|user| is_safe(account(user).map(|account| account.0)))?;
        }
        Some(rule)
    }
}

/// The namespaces that a rule trusts, but that Kubernetes does not make itself.
pub fn claimable(rule: &Rule) -> impl Iterator<Item = &str> {
    let names = rule.namespaces.iter().flat_map(Patterns::iter);
    let exact = names.filter(|name| name.prefix().is_none());
    let of_accounts = rule.users.iter().flat_map(Patterns::iter).filter_map(account);
    exact
        .filter_map(|name| unless_built_in(name.as_str()))
        .chain(of_accounts.map(|account| account.0))
}

pub fn namespaces_of(preset: &Preset) -> impl Iterator<Item = &str> {
    preset.rules.iter().flat_map(claimable)
}

/// The minor number of a version such as `v1.34.3-eks-1`.
fn minor(version: &str) -> Option<u32> {
    version.strip_prefix("v1.")?.split('.').next()?.parse().ok()
}

fn presets() -> impl Iterator<Item = &'static Preset> {
    CNIS.iter().chain(PLATFORMS.iter())
}

/// The component's own accounts. A binding to any other account in the namespace may be a tenant's.
fn accounts_of(preset: &Preset) -> impl Iterator<Item = (&str, &str)> {
    let users = preset.rules.iter().flat_map(|rule| &rule.users).flat_map(Patterns::iter);
    users.chain(&preset.other_accounts).filter_map(account)
}

/// The namespace and name of a service account, unless Kubernetes makes that namespace itself.
fn account(user: &Pattern) -> Option<(&str, &str)> {
    let (namespace, name) =
        user.as_str().strip_prefix("system:serviceaccount:")?.split_once(':')?;
    Some((unless_built_in(namespace)?, name))
}

fn unless_built_in(namespace: &str) -> Option<&str> {
    (!SYSTEM_NAMESPACES.contains(&namespace)).then_some(namespace)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::{Envelope, Operation};
    use crate::policy::presets::Critical;

    fn binding(namespace: &str, name: &str) -> Evidence {
        Evidence { bound_accounts: [(namespace.into(), name.into())].into(), ..Evidence::default() }
    }

    fn is_critical(
        critical: &Critical,
        installed: &Installed,
        user: &str,
        namespace: &str,
    ) -> bool {
        let request = Envelope::sample(user, Operation::Create, "pods", namespace);
        critical.rules(installed).classify(&request).is_some()
    }

    #[test]
    fn reviews_pass_no_webhook_from_1_37_on() {
        for (version, is_kept) in
            [("v1.36.9", false), ("v1.37.0-eks-1", true), ("v1.100.1+k3s1", true), ("", false)]
        {
            let mut evidence = Evidence::default();
            evidence.signs.versions.extend([version.to_owned()]);
            assert_eq!(
                Installed::default().after(&evidence).keeps_reviews_from_webhooks,
                is_kept,
                "{version}"
            );
        }
    }

    #[test]
    fn no_namespace_of_any_preset_is_trusted_without_a_binding_to_its_own_account() {
        let everything = Installed::everything();
        let mut platforms = everything.platforms.clone();
        platforms.remove("openshift");
        let known = Installed { platforms, ..Installed::default() };
        assert!(everything.namespaces.len() > 25);
        for namespace in &everything.namespaces {
            let installed = known.after(&binding(namespace, "default"));
            let rules = Critical::default().rules(&installed);
            assert_eq!(rules.list.iter().flat_map(claimable).next(), None, "{namespace}");
        }
        for (namespace, name) in presets().flat_map(accounts_of) {
            let installed = known.after(&binding(namespace, name));
            assert_eq!(Vec::from_iter(installed.namespaces), [namespace]);
        }
    }

    #[test]
    fn each_namespace_of_a_cni_can_be_vouched_for_and_vouches_for_no_other() {
        for cni in CNIS.iter() {
            for namespace in namespaces_of(cni) {
                assert!(accounts_of(cni).any(|account| account.0 == namespace), "{namespace}");
            }
        }
        let installed = Installed::default().after(&binding("calico-system", "calico-node"));
        let passes =
            |user, namespace| is_critical(&Critical::default(), &installed, user, namespace);
        assert!(passes("ann", "calico-system") && !passes("ann", "calico-apiserver"));
        assert!(passes("system:serviceaccount:calico-system:calico-typha", "shop"));
        assert!(!passes("system:serviceaccount:tigera-operator:tigera-operator", "shop"));
        assert!(passes("system:serviceaccount:kube-system:cilium", "shop"));
    }

    #[test]
    fn trust_ends_with_its_binding_unless_bindings_cannot_be_read() {
        let installed = Installed::default().after(&binding("kube-flannel", "flannel"));
        assert_eq!(installed.after(&Evidence::default()), Installed::default());
        assert_eq!(installed.after_some(&Evidence::default()), installed);
    }

    #[test]
    fn a_platform_vouches_for_the_names_that_it_reserves_and_a_named_preset_for_its_own() {
        let mut evidence = Evidence::default();
        evidence.signs.api_groups.insert("config.openshift.io".into());
        let openshift = Installed::default().after(&evidence);
        let default = Critical::default();
        for (namespace, expected) in
            [("openshift-etcd", true), ("openshift-multus", true), ("kube-flannel", false)]
        {
            assert_eq!(is_critical(&default, &openshift, "ann", namespace), expected);
        }
        assert_eq!(openshift.after(&Evidence::default()), openshift);

        let named: Critical = serde_saphyr::from_str("presets: [flannel]").unwrap();
        assert!(is_critical(&named, &Installed::default(), "ann", "kube-flannel"));
        assert!(!is_critical(&named, &openshift, "ann", "openshift-etcd"));
    }
}
