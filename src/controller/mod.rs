//! The loop behind `serve`'s `cluster` section. Every replica runs it; none leads.
//!
//! It gathers inputs, has [`reconcile`] decide, and carries out the outputs. It never waits for a
//! write or a task, so a slow one delays no repair.

mod authority;
mod canary;
mod config;
mod dry_run;
mod events;
mod reconcile;
pub mod session;
mod status;
mod tasks;
pub mod temporary;
mod writer;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

pub use self::authority::secret_name;
pub use self::config::ControllerConfig;
use self::events::Reporter;
use self::reconcile::{Inputs, Memory, Signing, reconcile};
pub use self::status::{ApiserverView, ClusterStatus, Protection, View};
use self::tasks::Tasks;
use self::writer::Writer;
use crate::backend::Reachability;
use crate::clock;
use crate::k8s::{Access, ConfigurationCache, Connection, ServiceCache, Watches};
use crate::model::Route;
use crate::route_name::RouteName;
use crate::trust::{Expectation, Identity};

/// What the rest of the guard needs to know, after each pass.
pub struct Update {
    pub routes: Vec<Route>,
    /// The bundles and names with which the apiserver calls the guard.
    pub callers: Vec<Expectation>,
    /// A new serving certificate, from the guard's own CA.
    pub identity: Option<Identity>,
    pub status: ClusterStatus,
    /// Every route is known, and there is a certificate to serve.
    pub is_ready: bool,
    /// It is stopping, and no twin on standby leads to it any more.
    pub may_exit: bool,
}

/// Changes wake the loop at once; this is for what only time changes.
const TICK: Duration = Duration::from_secs(1);
/// The slower tick, used once nothing has happened for a few ticks. A pass over hundreds of entries
/// takes tens of milliseconds.
const IDLE_TICK: Duration = Duration::from_secs(15);
const TICKS_TO_IDLE: u8 = 3;

/// The rest of the guard, as the controller knows it.
pub trait Host {
    /// This returns before the pass writes anything, so the replica serves each twin by the time it
    /// exists.
    fn publish(&self, update: Update);
    /// By route.
    fn reachabilities(&self) -> BTreeMap<RouteName, Reachability>;
    fn is_stopping(&self) -> bool;
    /// Is notified when `reachabilities` or `is_stopping` changes.
    fn changed(&self) -> Arc<Notify>;
}

pub async fn run(
    (connection, access): (Connection, Access),
    mut configs: watch::Receiver<Arc<ControllerConfig>>,
    seed: String,
    host: impl Host,
) -> Infallible {
    let changed = host.changed();
    let cache = ConfigurationCache::start(&connection, [None], &changed);
    let client = connection.client;
    let mut services = ServiceCache::new(client.clone(), changed.clone());
    let mut tasks = Tasks::start(&client, access, &configs.borrow().cluster);
    let mut watches = Watches::new(client.clone(), changed.clone());
    let mut writer = Writer::new(client.clone(), changed.clone());
    let mut reporter = Reporter::new(client);
    let mut memory = Memory::default();
    let mut minted = None;
    let mut ticks = 0_u8;
    loop {
        let config = configs.borrow_and_update().clone();
        let now = Instant::now();
        let published = tasks.published();
        watches.set(
            config.cluster.advertise.is_some(),
            config.cluster.discover.is_some(),
            published.policy_version,
        );
        // Collect these before reading the cache, so that the cache is at least as new as they are.
        let writes = writer.collect(now);
        let inputs = Inputs {
            config: &config,
            is_synced: cache.is_synced(),
            is_stale: cache.list_error().is_some(),
            cache_error: cache.error(),
            configurations: cache.get(),
            services: services.get(),
            watched: watches.get(),
            reachabilities: host.reachabilities(),
            published,
            writes,
            is_stopping: host.is_stopping(),
            seed: &seed,
            now,
            wall_clock: clock::now(),
        };
        let outputs;
        (outputs, memory) = reconcile(&inputs, memory);

        reporter.report(&outputs.status, &outputs.reverted, &inputs.configurations);
        host.publish(Update {
            routes: outputs.routes,
            callers: outputs.callers,
            identity: mint(outputs.signing, &mut minted),
            status: outputs.status,
            is_ready: outputs.is_ready,
            may_exit: outputs.may_exit,
        });
        services.watch_only(outputs.services);
        watches.want(outputs.wanted);
        tasks.request(outputs.requests);
        writer.submit(outputs.writes, &inputs.configurations, now);
        let tick = if outputs.is_under_way || ticks < TICKS_TO_IDLE { TICK } else { IDLE_TICK };
        ticks = tokio::select! {
            () = changed.notified() => 0,
            () = tasks.changed() => 0,
            Ok(()) = configs.changed() => 0,
            () = tokio::time::sleep(tick) => ticks.saturating_add(1),
        };
    }
}

/// A new certificate, where the CA or the names differ from the last one's.
fn mint(signing: Option<Signing>, last: &mut Option<Signing>) -> Option<Identity> {
    let signing = signing.filter(|signing| last.as_ref() != Some(signing))?;
    let identity = signing.mint().inspect_err(|error| tracing::error!(%error)).ok()?;
    *last = Some(signing);
    Some(identity)
}

/// A random seed, from which new twins' tokens are derived.
pub fn random_seed() -> std::io::Result<String> {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| std::io::Error::other("the system gives no random numbers"))?;
    Ok(hex::encode(bytes))
}
