//! Connects the controller to the proxy and the admin port, none of which knows the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::admin::Guard;
use crate::backend::Reachability;
use crate::controller::{self, Update};
use crate::model::standby::FallbackReason;
use crate::proxy::{LiveBundles, Origin};
use crate::route_name::RouteName;

pub struct Wiring {
    guard: Arc<Guard>,
    /// Every route is known, and there is a certificate to serve.
    has_routes: watch::Sender<bool>,
    is_stopping: AtomicBool,
    may_exit: watch::Sender<bool>,
}

/// This, the drain and the record's last write must together fit in the pod's grace period.
const HAND_OVER_LIMIT: Duration = Duration::from_secs(5);

impl Wiring {
    pub fn new(guard: Arc<Guard>, has_controller: bool) -> Self {
        let has_routes = watch::Sender::new(!has_controller);
        let may_exit = watch::Sender::new(!has_controller);
        Self { guard, has_routes, is_stopping: false.into(), may_exit }
    }

    pub async fn routes_are_known(&self) {
        let _ = self.has_routes.subscribe().wait_for(|has_routes| *has_routes).await;
    }

    /// Returns once no twin on standby leads to this replica.
    pub async fn hand_over(&self) {
        self.is_stopping.store(true, Relaxed);
        self.guard.proxy.router.reachability_changed().notify_one();
        let mut may_exit = self.may_exit.subscribe();
        if tokio::time::timeout(HAND_OVER_LIMIT, may_exit.wait_for(|may| *may)).await.is_err() {
            tracing::warn!(
                "stopping while still in some requests' path; with no other replica, critical requests may skip a healthy webhook"
            );
        }
    }
}

impl controller::Host for Arc<Wiring> {
    fn publish(&self, update: Update) {
        let guard = &self.guard;
        let serving = &guard.proxy.serving;
        guard.proxy.router.publish(Origin::Cluster, update.routes);
        serving.set_live_bundles(
            "cluster",
            LiveBundles { expectations: update.callers, unknown: None },
        );
        if let Some(identity) = update.identity {
            serving.offer_minted(identity);
        }
        let copied =
            update.status.protection.iter().filter(|protection| {
                protection.fallbacks.contains(&FallbackReason::ConditionCopied)
            });
        *guard.proxy.bypasses.copied.lock() =
            copied.map(|protection| protection.configuration.clone()).collect();
        *guard.cluster.lock() = Some(update.status);
        self.has_routes.send_modify(|has_routes| *has_routes |= update.is_ready);
        self.may_exit.send_replace(update.may_exit);
    }

    fn reachabilities(&self) -> BTreeMap<RouteName, Reachability> {
        let backends = self.guard.proxy.router.backends();
        backends
            .iter()
            .map(|backend| (backend.route().name.clone(), backend.reachability()))
            .collect()
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    fn changed(&self) -> Arc<Notify> {
        self.guard.proxy.router.reachability_changed()
    }
}
