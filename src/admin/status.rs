//! The guard's whole state at one moment: the body of `/status`, and the source of every gauge.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::backend::BackendStatus;
use crate::doctor;
use crate::ledger::DenialLoop;
use crate::protect::{self, ClusterStatus};
use crate::proxy::{Proxy, ServingStatus};
use crate::sync::Lock;

/// The parts of a running guard.
pub struct Guard {
    pub proxy: Arc<Proxy>,
    pub listen: SocketAddr,
    pub is_listening: AtomicBool,
    pub config_problems: Mutex<Vec<String>>,
    pub cluster: Option<Arc<protect::Shared>>,
    pub findings: Mutex<Option<doctor::Report>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub listen: SocketAddr,
    pub ready: bool,
    /// What the last reload could not use. The last good value of each stays in force.
    pub config_problems: Vec<String>,
    /// The guard's own.
    pub certificate: ServingStatus,
    pub routes: Vec<BackendStatus>,
    pub cluster: Option<ClusterStatus>,
    pub denial_loops: Vec<DenialLoop>,
    pub overrides: Vec<OverrideStatus>,
    /// The timer's last run, where it is on and has run.
    pub doctor: Option<doctor::Digest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverrideStatus {
    pub name: String,
    pub expires: Timestamp,
    pub expired: bool,
}

impl Guard {
    /// Under `cluster`, false until the first sync. It never depends on a webhook or a certificate.
    pub fn is_ready(&self) -> bool {
        self.is_listening.load(Relaxed) && !self.proxy.is_draining.load(Relaxed)
    }

    pub fn status(&self) -> Status {
        let (proxy, now) = (&self.proxy, Timestamp::now());
        let overrides = proxy.overrides.load();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            listen: self.listen,
            ready: self.is_ready(),
            config_problems: self.config_problems.locked().clone(),
            certificate: proxy.serving.status(),
            routes: proxy.router.backends().iter().map(|backend| backend.status()).collect(),
            cluster: self.cluster.as_ref().map(|shared| shared.status.locked().clone()),
            doctor: self.findings.locked().as_ref().map(doctor::Report::digest),
            denial_loops: proxy.loops.list(Instant::now()),
            overrides: overrides
                .iter()
                .map(|lift| OverrideStatus {
                    name: lift.name.clone(),
                    expires: lift.expires,
                    expired: lift.is_expired(now),
                })
                .collect(),
        }
    }
}
