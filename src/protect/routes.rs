//! Routes from live configurations: each entry's `clientConfig` says where its webhook is. No I/O.

use std::sync::Arc;
use std::time::Duration;

use super::marks::{self, Record};
use super::wanted::Goal;
use crate::k8s::{Configuration, Entry, ServiceRef};
use crate::policy::Rules;
use crate::route::{DEFAULT_MAX_WAIT, Door, Route, Target, Webhook};

/// `original` is as its owner means it. Without a `record` the webhook is only probed.
pub fn of(
    original: &Configuration,
    record: Option<&Record>,
    goal: &Goal,
    resolve: impl Fn(&ServiceRef) -> Target,
) -> Vec<Route> {
    let (key, protect) = (&original.key, goal.listed(&original.key.name));
    let max_wait = record
        .map(|record| Duration::from_millis(record.settings.max_wait_ms))
        .or(protect.map(|protect| protect.max_wait.0));
    let route = |entry: &Entry| {
        let config = &entry.client_config;
        let destination = config.destination();
        let target = match (&config.service, &destination) {
            (Some(service), _) => resolve(service),
            (None, Ok(url)) => Target::Host(url.host.clone(), url.port),
            (None, Err(why)) => Target::Nowhere(why.clone()),
        };
        let destination = destination.unwrap_or_default();
        Route {
            name: format!("{}/{}/{}", key.name, key.phase.as_str(), entry.name),
            doors: record.map(|record| doors(entry, record)).unwrap_or_default(),
            webhook: Webhook {
                target,
                // As the apiserver does, so that a Service's pods share the load.
                offer_http2: config.service.is_none() && destination.is_loopback(),
                authority: destination.authority,
                path: destination.path,
                server_name: destination.host,
                bundle: config.bundle(),
                identity: goal.identities.get(&key.name).cloned(),
            },
            phase: Some(key.phase),
            max_wait: max_wait.unwrap_or(DEFAULT_MAX_WAIT),
            probe: protect.map(|protect| (&protect.probe).into()).unwrap_or_default(),
        }
    };
    original.entries.iter().map(route).collect()
}

/// The inline door is open in every mode, so that no replica is surprised when another switches.
fn doors(entry: &Entry, record: &Record) -> Vec<Door> {
    let scopes = [&record.settings.scope].into_iter().chain(&record.retiring);
    let critical =
        Rules(scopes.flat_map(|scope| scope.rules_for(&entry.client_config).0).collect());
    let door = |door, rules| Door {
        prefix: marks::path(door, &record.token, &entry.name),
        rules: Arc::new(rules),
    };
    vec![door(marks::DoorKind::Twin, critical), door(marks::DoorKind::Inline, Rules::default())]
}
