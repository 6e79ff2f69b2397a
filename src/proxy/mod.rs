//! The request path: the listener, the serving certificate, the tower stack and the handler.

mod connection;
mod handler;
mod intake;
mod limiter;
mod listener;
mod poll_on_wake;
mod read_ahead;
mod refusal;
mod router;
mod serving;
mod stack;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
pub use listener::{bind, serve};
pub use router::{Origin, Router};
pub use serving::{LiveBundles, Serving, ServingConfig, ServingStatus};

use self::limiter::ConnectionLimiter;
use crate::audit::{Bypasses, Loops};
use crate::backend::Capacity;
use crate::config::File;
use crate::model::annotations::Canary;
use crate::policy::Override;
use crate::telemetry::Metrics;

/// What requests read. Nothing in it ever waits on a file or on the Kubernetes API.
pub struct Proxy {
    pub router: Router,
    pub serving: Serving,
    pub overrides: ArcSwap<Vec<Override>>,
    pub bypasses: Bypasses,
    pub loops: Loops,
    pub metrics: Metrics,
    pub is_draining: AtomicBool,
    pub capacity: Arc<Capacity>,
    limiter: Arc<ConnectionLimiter>,
    /// Every review sent here is denied, which shows the apiserver's client that the guard is reached.
    canary_path: Option<String>,
}

impl Proxy {
    pub fn new(file: &File, metrics: Metrics) -> Self {
        let capacity = Arc::new(Capacity::new(file.limits));
        Self {
            router: Router::new(capacity.clone(), metrics.clone()),
            serving: Serving::default(),
            overrides: ArcSwap::default(),
            bypasses: Bypasses::new(file.rechecks),
            loops: Loops::new(file.denial_loops),
            metrics,
            is_draining: AtomicBool::new(false),
            capacity,
            limiter: ConnectionLimiter::new(raise_descriptor_limit()),
            canary_path: file.cluster.as_ref().map(|cluster| Canary::path(&cluster.name)),
        }
    }
}

/// Raises the limit on open files as far as it may go.
#[cfg(unix)]
fn raise_descriptor_limit() -> usize {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let raised = getrlimit(Resource::Nofile).current;
    raised.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX)
}

#[cfg(not(unix))]
fn raise_descriptor_limit() -> usize {
    usize::MAX
}
