//! The part of a guard's config that concerns the cluster. No I/O.

use std::collections::BTreeMap;

use crate::config::{Cluster, Config};
use crate::model::coverage::Coverage;
use crate::policy::{Installed, Override, Policy};
use crate::text::digest;
use crate::trust::{Bundle, Identity};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ControllerConfig {
    pub cluster: Cluster,
    pub policy: Policy,
    pub overrides: Vec<Override>,
    /// The CA of `tls.cert`; `None` where the guard keeps its own.
    pub ca_bundle: Option<Bundle>,
    /// More names for the certificate that the guard makes.
    pub names: Vec<String>,
    /// Client certificates, by the name of the configuration whose webhook wants one.
    pub identities: BTreeMap<String, Identity>,
}

impl ControllerConfig {
    pub fn of(config: &Config) -> Option<Self> {
        Some(Self {
            cluster: config.file.cluster.clone()?,
            policy: config.file.policy(),
            overrides: config.file.overrides.clone(),
            ca_bundle: if config.tls.identity.is_some() {
                config.tls.ca_bundle.clone()
            } else {
                None
            },
            names: config.file.tls.names.clone(),
            identities: config.protect_identities.clone(),
        })
    }

    pub(super) fn coverage(&self) -> Coverage {
        self.cluster.coverage(self.policy.clone())
    }

    /// A digest of the config. It is equal for replicas that would write the same, so they need not
    /// decide which is newer.
    pub(super) fn fingerprint(&self) -> String {
        // Include the rules themselves, because another release's presets may differ.
        let written = (
            self.policy.rules(&Installed::everything()),
            self.coverage(),
            self.cluster.address(),
            &self.overrides,
        );
        digest(&serde_json::to_string(&written).unwrap_or_default(), 16)
    }
}
