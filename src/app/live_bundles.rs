//! `tls.webhookConfigs`: learns from the live configurations whom the apiserver trusts.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::admin::Guard;
use crate::config::Config;
use crate::k8s::{ConfigurationCache, Connection};
use crate::model::{Configuration, Entry, HttpsUrl, Target};
use crate::proxy::LiveBundles;
use crate::route_name::RouteName;
use crate::task::{self, Task};
use crate::trust::Expectation;

pub const WATCHER: &str = "tls.webhookConfigs";

pub fn start(
    connection: &Connection,
    mut configs: watch::Receiver<Arc<Config>>,
    guard: Arc<Guard>,
) -> Task {
    let changed = Arc::new(Notify::new());
    let config = configs.borrow().clone();
    let names = config.file.tls.webhook_configs.iter().map(|name| Some(name.as_str()));
    let watched = ConfigurationCache::start(connection, names, &changed);
    let unknown = Some(NOT_YET.into());
    guard
        .proxy
        .serving
        .set_live_bundles(WATCHER, LiveBundles { expectations: Vec::new(), unknown });
    task::spawn(WATCHER, async move {
        loop {
            let config = configs.borrow_and_update().clone();
            let lives = watched.get();
            let expectations: Vec<_> =
                lives.values().flat_map(|live| expectations(live, &config, &guard)).collect();
            let unknown = match watched.error() {
                Some(error) => Some(error.to_string()),
                None if !watched.is_synced() => Some(NOT_YET.into()),
                None => expectations.is_empty().then(|| "no entry of tls.webhookConfigs points at the guard; check the names, and each clientConfig's path".into()),
            };
            guard.proxy.serving.set_live_bundles(WATCHER, LiveBundles { expectations, unknown });
            tokio::select! {
                () = changed.notified() => {}
                Ok(()) = configs.changed() => {}
                // Which entries are the guard's also depends on the certificate in service.
                () = tokio::time::sleep(Duration::from_secs(2)) => {}
            }
        }
    })
}

const NOT_YET: &str = "the apiserver has not answered yet";

/// Guesses which entries call the guard. No entry says so, and one configuration may serve several
/// webhooks.
///
/// An entry counts if its path has a route and it uses the guard's port or one of its names. If
/// none does, every entry with a route counts, so that a wrong name is reported.
fn expectations<'a>(live: &'a Configuration, config: &Config, guard: &Guard) -> Vec<Expectation> {
    let is_a_backend = |to: &HttpsUrl| {
        let target = Target::Host(to.host.clone(), to.port);
        config.routes.iter().any(|route| route.webhook.target == target)
    };
    let routed = |entry: &'a Entry| {
        let to = entry.client_config.destination().ok().filter(|to| !is_a_backend(to))?;
        let (matched, _) = guard.proxy.router.find(&to.path)?;
        Some((entry, to, matched.route.name.clone()))
    };
    let mut entries: Vec<(&Entry, HttpsUrl, RouteName)> =
        live.entries.iter().filter_map(routed).collect();

    let identities = guard.proxy.serving.identities();
    let is_ours = |(entry, to, _): &(&Entry, HttpsUrl, RouteName)| {
        let has_name = config.file.tls.names.contains(&to.host)
            || identities.iter().any(|identity| identity.leaf().covers(&to.host));
        entry.client_config.service.is_none() && to.port == guard.listen.port()
            || has_name && !to.is_loopback()
    };
    if entries.iter().any(is_ours) {
        entries.retain(is_ours);
    }
    let expectation = |(entry, to, route): (&Entry, HttpsUrl, RouteName)| Expectation {
        source: format!("{}, entry {}", live.key, entry.name),
        route: Some(route),
        name: Some(to.host),
        bundle: entry.client_config.bundle(),
    };
    entries.into_iter().map(expectation).collect()
}
