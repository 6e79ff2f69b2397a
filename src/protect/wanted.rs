//! From a guard's config to what it wants of each configuration. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::marks::{self, Address, Maker, RECORD, Record, Scope, Settings};
use super::plan::{Claim, Intent};
use crate::config::{Cluster, Config, Mode, Protect, rules_in_force};
use crate::k8s::{Key, Snapshot};
use crate::policy::Rules;
use crate::policy::presets::{Critical, InstalledCnis};
use crate::route::DEFAULT_MAX_WAIT;
use crate::text::digest;
use crate::trust::{Bundle, Identity};

/// The part of a config that concerns the cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Goal {
    pub cluster: Cluster,
    pub critical: Critical,
    /// The CA of `tls.cert`; `None` where the guard keeps its own.
    pub ca_bundle: Option<Bundle>,
    /// More names for the certificate that the guard makes.
    pub names: Vec<String>,
    pub identities: BTreeMap<String, Identity>,
}

impl Goal {
    pub fn of(config: &Config) -> Option<Self> {
        Some(Self {
            cluster: config.file.cluster.clone()?,
            critical: config.file.critical.clone(),
            ca_bundle: config.tls.ca_bundle.clone().filter(|_| config.tls.identity.is_some()),
            names: config.file.tls.names.clone(),
            identities: config.protect_identities.clone(),
        })
    }

    pub fn address(&self) -> Option<Address> {
        address(&self.cluster)
    }

    pub fn listed(&self, name: &str) -> Option<&Protect> {
        self.cluster.protect.iter().find(|protect| protect.name == name)
    }

    /// Equal for replicas that would write the same, and so need not tell which is newer.
    pub(super) fn fingerprint(&self) -> String {
        let settings: Vec<_> = self
            .cluster
            .protect
            .iter()
            .map(|p| (&p.name, p.mode, p.max_wait.0, p.own_namespace))
            .collect();
        let written = (
            rules_in_force(&self.critical, Some(&self.cluster), None),
            self.cluster.own_namespace,
            self.address(),
            settings,
        );
        digest(&serde_json::to_string(&written).unwrap_or_default(), 16)
    }

    /// The twins that this guard answers for, by their originals' keys.
    pub(super) fn records(&self, cluster: &Snapshot) -> BTreeMap<Key, Record> {
        let twins = cluster.values().filter_map(|twin| {
            Some((marks::original_key(twin)?, marks::read::<Record>(twin, RECORD).ok()?))
        });
        let is_mine = |(key, record): &(Key, Record)| match record.made_by {
            Maker::Guard => record.guard.as_ref() == Some(&self.cluster.name),
            Maker::Rescue | Maker::Render => {
                self.listed(&key.name).is_some_and(|protect| protect.mode != Mode::Observe)
            }
        };
        twins.filter(is_mine).collect()
    }

    /// `stamp` is `None` where a newer config is in force, or none yet: then twins are only repaired.
    pub(super) fn intents(
        &self,
        records: &BTreeMap<Key, Record>,
        stamp: Option<i64>,
        cnis: Option<&InstalledCnis>,
    ) -> BTreeMap<Key, Intent> {
        let unlisted = |record: &Record| match stamp {
            Some(stamp) if stamp >= record.stamp => Intent::Withdraw(stamp),
            _ => Intent::Keep,
        };
        let mut intents: BTreeMap<_, _> =
            records.iter().map(|(key, record)| (key.clone(), unlisted(record))).collect();
        let rules = rules_in_force(&self.critical, Some(&self.cluster), cnis);
        for protect in self.cluster.protect.iter().filter(|protect| protect.mode != Mode::Observe) {
            let claim = |stamp| Claim {
                made_by: Maker::Guard,
                guard: Some(self.cluster.name.clone()),
                stamp,
                settings: settings(Some(&self.cluster), &protect.name, rules.clone()),
            };
            let intent = stamp.map_or_else(
                || Intent::Cover(Arc::new(claim(0))),
                |stamp| Intent::Protect(Arc::new(claim(stamp))),
            );
            intents.extend(Key::both(&protect.name).map(|key| (key, intent.clone())));
        }
        intents
    }
}

/// What a config asks for the configuration `name`; the defaults, where it does not list it.
pub(super) fn settings(cluster: Option<&Cluster>, name: &str, rules: Rules) -> Settings {
    let protect =
        cluster.and_then(|cluster| cluster.protect.iter().find(|protect| protect.name == name));
    let own_namespace = protect
        .and_then(|protect| protect.own_namespace)
        .or(cluster.map(|cluster| cluster.own_namespace));
    let max_wait = protect.map_or(DEFAULT_MAX_WAIT, |protect| protect.max_wait.0);
    Settings {
        mode: protect.map_or(Mode::Split, |protect| protect.mode),
        max_wait_ms: u64::try_from(max_wait.as_millis()).unwrap_or(u64::MAX),
        address: cluster.and_then(address),
        scope: Scope { own_namespace: own_namespace.unwrap_or(true), rules },
    }
}

fn address(cluster: &Cluster) -> Option<Address> {
    let advertise = cluster.advertise.as_ref()?;
    let service = |name: &String| Address::Service {
        namespace: cluster.namespace.clone(),
        name: name.clone(),
        port: advertise.port.unwrap_or(443),
    };
    advertise
        .url
        .as_ref()
        .map(|url| Address::Url(format!("https://{}", url.authority)))
        .or(advertise.service.as_ref().map(service))
}

/// For new tokens.
pub(super) fn random_seed() -> std::io::Result<String> {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| std::io::Error::other("the system gives no random numbers"))?;
    Ok(crate::text::hex(&bytes))
}
