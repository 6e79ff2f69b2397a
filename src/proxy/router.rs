//! The routes in force, as a snapshot that requests read without a lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use strum::VariantNames;
use tokio::sync::Notify;

use crate::backend::{Backend, Capacity, Lane, Probers};
use crate::model::{Mount, Route};
use crate::policy::Rules;
use crate::route_name::RouteName;
use crate::telemetry::Metrics;

pub struct Router {
    table: ArcSwap<Table>,
    published: Mutex<BTreeMap<Origin, Vec<Route>>>,
    capacity: Arc<Capacity>,
    metrics: Metrics,
    probers: Probers,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    File,
    Cluster,
}

/// The route that a path selects, with the rules that apply at that path.
#[derive(Clone)]
pub struct RouteMatch {
    pub backend: Arc<Backend>,
    pub route: Arc<Route>,
    pub rules: Arc<Rules>,
}

#[derive(Default)]
struct Table {
    by_name: BTreeMap<RouteName, Arc<Backend>>,
    by_prefix: HashMap<String, RouteMatch>,
    longest_prefix: usize,
}

impl Router {
    pub(super) fn new(capacity: Arc<Capacity>, metrics: Metrics) -> Self {
        Self {
            table: Default::default(),
            published: Default::default(),
            capacity,
            metrics,
            probers: Probers::default(),
        }
    }

    /// Replaces one origin's routes. A route that keeps its name keeps its health and its counters.
    pub fn publish(&self, origin: Origin, routes: Vec<Route>) {
        let mut published = self.published.lock();
        if published.get(&origin) == Some(&routes) {
            return;
        }
        published.insert(origin, routes);
        let old = self.table.load_full();
        let mut table = Table::default();
        for route in published.values().flatten() {
            let metrics = || self.metrics.route(&route.name, Lane::VARIANTS);
            let start =
                || Backend::start(route.clone(), self.capacity.clone(), metrics(), &self.probers);
            let backend = old.by_name.get(&route.name).cloned().unwrap_or_else(start);
            backend.update(route.clone(), &self.probers);
            for Mount { prefix, rules } in route.mounts.iter().cloned() {
                let found = RouteMatch { backend: backend.clone(), route: backend.route(), rules };
                table.longest_prefix = table.longest_prefix.max(prefix.len());
                table.by_prefix.insert(prefix, found);
            }
            table.by_name.insert(route.name.clone(), backend);
        }
        for gone in old.by_name.keys().filter(|name| !table.by_name.contains_key(*name)) {
            self.metrics.forget_route(gone, Lane::VARIANTS);
        }
        self.table.store(Arc::new(table));
    }

    /// The longest prefix that ends at a `/` or at the end, and what follows it.
    pub fn find<'a>(&self, path: &'a str) -> Option<(RouteMatch, &'a str)> {
        let table = self.table.load();
        let ends = [path.len()].into_iter().chain(path.rmatch_indices('/').map(|(at, _)| at));
        ends.filter(|end| *end <= table.longest_prefix)
            .find_map(|end| Some((table.by_prefix.get(&path[..end])?.clone(), &path[end..])))
    }

    pub fn backend(&self, name: &RouteName) -> Option<Arc<Backend>> {
        self.table.load().by_name.get(name).cloned()
    }

    /// Notified when what a backend sees may have changed.
    pub fn reachability_changed(&self) -> Arc<Notify> {
        self.probers.changed.clone()
    }

    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.table.load().by_name.values().cloned().collect()
    }
}
