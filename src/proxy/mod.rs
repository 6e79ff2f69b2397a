//! The request path: listener, serving certificate, the tower stack and the decision.

mod connection;
mod crowd;
mod decide;
mod intake;
mod listener;
mod refusal;
mod router;
mod serving;
mod stack;
mod waits;
mod woken;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
pub use listener::{bind, serve};
pub use router::{Origin, Router};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use serving::{Expectation, LiveBundles, Offer, Serving, ServingStatus};

use crate::backend::Capacity;
use crate::config::File;
use crate::ledger::{Ledger, Loops};
use crate::policy::Override;
use crate::telemetry::Metrics;

/// What requests read. Nothing in it ever waits on a file or on the Kubernetes API.
pub struct Proxy {
    pub router: Router,
    pub serving: Serving,
    pub overrides: ArcSwap<Vec<Override>>,
    pub ledger: Ledger,
    pub loops: Loops,
    pub metrics: Metrics,
    pub is_draining: AtomicBool,
    capacity: Arc<Capacity>,
    crowd: Arc<crowd::Crowd>,
    canary_path: arc_swap::ArcSwapOption<String>,
}

impl Proxy {
    pub fn new(file: &File, metrics: Metrics) -> Self {
        let capacity = Arc::new(Capacity::new(file.limits));
        Self {
            router: Router::new(capacity.clone(), metrics.clone()),
            serving: Serving::default(),
            overrides: ArcSwap::default(),
            ledger: Ledger::new(file.rechecks),
            loops: Loops::new(file.denial_loops),
            metrics,
            is_draining: AtomicBool::new(false),
            capacity,
            crowd: crowd::Crowd::new(raise_descriptor_limit()),
            canary_path: arc_swap::ArcSwapOption::empty(),
        }
    }

    /// Gives back the memory that a burst of large bodies left behind.
    pub fn release_spares(&self) {
        self.capacity.spares.release();
    }

    /// From now on, every review sent to `path` is denied with [`CANARY_DENIAL`].
    pub fn answer_canary_at(&self, path: String) {
        self.canary_path.store(Some(Arc::new(path)));
    }
}

/// Raises the limit on open files as far as it may go.
fn raise_descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    getrlimit(Resource::Nofile)
        .current
        .and_then(|limit| usize::try_from(limit).ok())
        .unwrap_or(usize::MAX)
}

pub const CANARY_DENIAL: &str = "the canary reached the guard";
