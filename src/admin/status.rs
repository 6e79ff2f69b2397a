//! The guard's whole state at one moment: the body of `/status`, and the source of every gauge.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::idle_overrides;
use crate::analysis::{Digest, Report};
use crate::audit::DenialLoop;
use crate::backend::BackendStatus;
use crate::clock;
use crate::controller::ClusterStatus;
use crate::policy::Override;
use crate::proxy::{Proxy, ServingStatus};

/// The parts of a running guard.
pub struct Guard {
    pub proxy: Arc<Proxy>,
    pub listen: SocketAddr,
    pub is_listening: AtomicBool,
    pub config_problems: Mutex<Vec<String>>,
    pub cluster: Mutex<Option<ClusterStatus>>,
    pub findings: Mutex<Option<Report>>,
    pub record: Mutex<Option<RecordStatus>>,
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
    pub doctor: Option<Digest>,
    /// `null` where none is kept.
    #[serde(default)]
    pub record: Option<RecordStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordStatus {
    /// When the record was last known to hold all of this replica's ledger.
    pub saved_at: Option<Timestamp>,
    /// Why the last attempt failed.
    pub problem: Option<String>,
    /// Why the last Event about a recheck was not raised.
    pub event_problem: Option<String>,
    /// Pending when their replica stopped.
    pub lost_rechecks: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverrideStatus {
    pub name: String,
    pub expires: Timestamp,
    pub expired: bool,
    /// Why no request that it covers ever comes to the guard.
    #[serde(default)]
    pub idle: Option<String>,
}

impl Guard {
    /// Under `cluster`, false until the first sync. It never depends on a webhook or a certificate.
    pub fn is_ready(&self) -> bool {
        self.is_listening.load(Relaxed) && !self.proxy.is_draining.load(Relaxed)
    }

    pub fn status(&self) -> Status {
        let proxy = &self.proxy;
        let now = clock::now();
        let overrides = proxy.overrides.load();
        let backends = proxy.router.backends();
        let cluster = self.cluster.lock().clone();
        let routes = Vec::from_iter(backends.iter().map(|backend| backend.route()));
        let override_status = |it: &Override| OverrideStatus {
            name: it.name.clone(),
            expires: it.expires,
            expired: it.is_expired(now),
            idle: idle_overrides::why(it, &routes, cluster.as_ref()),
        };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            listen: self.listen,
            ready: self.is_ready(),
            config_problems: self.config_problems.lock().clone(),
            certificate: proxy.serving.status(),
            routes: backends.iter().map(|backend| backend.status()).collect(),
            doctor: self.findings.lock().as_ref().map(Report::digest),
            denial_loops: proxy.loops.list(Instant::now()),
            overrides: overrides.iter().map(override_status).collect(),
            record: self.record.lock().clone(),
            cluster,
        }
    }
}
