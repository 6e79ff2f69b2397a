//! What a config makes critical.

use super::{Cluster, File};
use crate::policy::presets::{Critical, InstalledCnis};
use crate::policy::{Rule, Rules};

impl File {
    pub fn rules(&self, cnis: Option<&InstalledCnis>) -> Rules {
        rules_in_force(&self.critical, self.cluster.as_ref(), cnis)
    }
}

/// The guard's own namespace is included where it runs in a cluster.
pub fn rules_in_force(
    critical: &Critical,
    cluster: Option<&Cluster>,
    cnis: Option<&InstalledCnis>,
) -> Rules {
    let mut rules = critical.rules(cnis);
    let own = cluster.filter(|cluster| cluster.own_namespace);
    rules
        .0
        .extend(own.and_then(|cluster| Rule::for_namespace("guard-namespace", &cluster.namespace)));
    rules
}
