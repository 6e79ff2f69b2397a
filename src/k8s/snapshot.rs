//! Reads a cluster into a [`Snapshot`]. Whatever cannot be read is noted, and the rest goes on.

mod policies;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use kube::api::{DynamicObject, ListParams};
use parking_lot::Mutex;

use super::api::{
    self, API_SERVICE, CRD, ENDPOINT_SLICE, Kind, NAMESPACE, NODE, Partial, SERVICE, SERVICE_NAME,
    SMALL_PAGE, View,
};
use super::{ApiError, detect, installation, within};
use crate::admission::Phase;
use crate::model::annotations::Canary;
use crate::model::installation::Installation;
use crate::model::objects::{ConfigMap, Crd, Namespace, Pod, Service};
use crate::model::selector::Selector;
use crate::model::standby::Shared;
use crate::model::{Configuration, Gap, ServiceBackend, ServiceRef, Snapshot, Unchecked};
use crate::policy::Policy;

/// A callback for progress messages.
pub type Progress<'a> = &'a dyn Fn(&str);

struct Loader<'a> {
    client: &'a Client,
    purpose: Purpose,
    progress: Progress<'a>,
    gaps: Mutex<Vec<(Gap, String, ApiError)>>,
    first_hang: Mutex<Option<Instant>>,
}

const CALL_SECONDS: u64 = 10;
/// After a call has hung, later ones get this long in all, so that hangs do not add up.
const GRACE: Duration = Duration::from_secs(15);
const READS_AT_ONCE: usize = 16;
const RESOURCE_SETS: &str = "clusterresourcesets.addons.cluster.x-k8s.io";
const POD: Kind<'_> = ("", "v1", "Pod");

/// Who the snapshot is for. Each command reads only what it needs, so it needs no more rights than
/// that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Doctor,
    /// Doctor's timer inside the guard, which has only the rights in docs/doctor-rbac.yaml.
    Timer,
    Drill,
    Repair,
}

/// Fails only where nothing at all can be read.
pub async fn load(
    client: &Client,
    policy: &Policy,
    purpose: Purpose,
    progress: Progress<'_>,
) -> Result<Snapshot, ApiError> {
    let loader = Loader::new(client, purpose, progress);
    let mut snapshot = Snapshot { is_live: true, ..Snapshot::default() };
    progress("reading the cluster");
    let resource_sets = loader.cluster_wide(&mut snapshot).await?;
    loader.backends(&mut snapshot).await;
    if purpose != Purpose::Repair {
        progress("reading critical workloads");
        loader.installations(&mut snapshot).await;
        loader.installed(&mut snapshot).await;
        loader.workloads(&mut snapshot, policy).await;
        loader.policies(&mut snapshot, policy).await;
    }
    match purpose {
        Purpose::Drill => loader.needs(&mut snapshot).await,
        Purpose::Doctor | Purpose::Timer => {
            if let Some(version) = resource_sets {
                loader.resource_sets(&mut snapshot, &version).await;
            }
        }
        Purpose::Repair => {}
    }
    snapshot.unchecked = loader.gaps.lock().iter().map(|gap| unchecked(gap, purpose)).collect();
    snapshot.now = Timestamp::now();
    Ok(snapshot)
}

/// One Service as it is now; `None` where it cannot be read.
pub async fn backend(client: &Client, service: &ServiceRef) -> Option<ServiceBackend> {
    Loader::new(client, Purpose::Repair, &|_| {}).backend(&service.namespace, &service.name).await
}

impl<'a> Loader<'a> {
    fn new(client: &'a Client, purpose: Purpose, progress: Progress<'a>) -> Self {
        Self { client, purpose, progress, gaps: Mutex::default(), first_hang: Mutex::default() }
    }

    /// Returns the API version of ClusterResourceSets, where the cluster has them.
    async fn cluster_wide(&self, snapshot: &mut Snapshot) -> Result<Option<String>, ApiError> {
        let configurations = async |phase| {
            let kind @ (.., name) = api::configuration_kind(phase);
            let read = |object: DynamicObject| {
                let metadata =
                    serde_json::to_value(&object.metadata).and_then(serde_json::from_value);
                let live = Configuration::from_object(phase, object);
                if let Some(why) = &live.undecodable {
                    self.noted::<()>(
                        &live.key.to_string(),
                        Err(ApiError::Refused(format!("it cannot be decoded: {why}"))),
                    );
                }
                Some((live, metadata.unwrap_or_default()))
            };
            self.noted(&format!("{name}s"), self.pages(kind, "", page(), read).await)
        };
        let has_targets = self.purpose != Purpose::Drill;
        let has_nodes = matches!(self.purpose, Purpose::Doctor | Purpose::Timer);
        let crds = async {
            let is_wanted = |crd: &Crd| crd.converts() || crd.metadata.name == RESOURCE_SETS;
            let listed =
                self.pages(CRD, "", page().limit(SMALL_PAGE), |crd| Some(crd).filter(is_wanted));
            self.noted("CustomResourceDefinitions, for their conversion webhooks", listed.await)
        };
        let (mutating, validating, api_services, crds, nodes) = tokio::join!(
            configurations(Phase::Mutating),
            configurations(Phase::Validating),
            only_if(has_targets, self.list("APIServices", API_SERVICE, "", page())),
            only_if(has_targets, crds),
            only_if(has_nodes, self.list("nodes", NODE, "", page())),
        );
        if mutating.is_none() && validating.is_none() && api_services.is_none() && crds.is_none() {
            // A user without rights is told what they lack; a cluster that is not there is an error.
            let is_fatal =
                |(.., error): &&(_, _, ApiError)| !matches!(error, ApiError::Forbidden(_));
            if let Some((.., error)) = self.gaps.lock().iter().find(is_fatal) {
                return Err(error.clone());
            }
        }
        for (live, metadata) in mutating.into_iter().chain(validating).flatten() {
            snapshot
                .metadata
                .extend((self.purpose == Purpose::Repair).then(|| ((&live.key).into(), metadata)));
            snapshot.configurations.insert(live.key.clone(), Arc::new(live));
        }
        self.namespaces(snapshot).await;
        snapshot.api_services = api_services.unwrap_or_default();
        snapshot.nodes = nodes.unwrap_or_default();
        snapshot.crds = crds.unwrap_or_default();
        let sets = snapshot.crds.iter().find(|crd| crd.metadata.name == RESOURCE_SETS);
        // Reading the stored version does not call a conversion webhook.
        let stored = sets.and_then(|crd| crd.spec.versions.iter().find(|version| version.storage));
        let version = stored.map(|version| version.name.clone());
        snapshot.crds.retain(Crd::converts);
        Ok(version)
    }

    /// Tenants may write these, so only what a check reads is kept.
    async fn namespaces(&self, snapshot: &mut Snapshot) {
        let entries = snapshot.configurations.values().flat_map(|live| &live.entries);
        let selectors = entries.flat_map(|entry| {
            ["namespaceSelector", "objectSelector"].map(|key| entry.rest.get(key))
        });
        let selectors = selectors.flatten().join(" ");
        let lean = |mut namespace: Namespace| {
            namespace.metadata.annotations.clear();
            if self.purpose == Purpose::Timer {
                namespace
                    .metadata
                    .labels
                    .retain(|key, _| selectors.contains(&format!("\"{key}\"")));
            }
            Some((namespace.metadata.name.clone(), namespace))
        };
        let listed = self.pages(NAMESPACE, "", page(), lean).await;
        let listed = self.noted("namespaces, so selectors saw only names", listed);
        snapshot.has_all_namespaces = listed.is_some();
        snapshot.namespaces = listed.into_iter().flatten().collect();
    }

    /// A failed check is not noted here, because each finding that depends on it says so.
    async fn installations(&self, snapshot: &mut Snapshot) {
        let entries = snapshot.configurations.values().flat_map(|live| &live.entries);
        let all: BTreeSet<_> = entries.flat_map(Installation::all_in).collect();
        for named in all {
            let holds = installation::holds(self.client, &named).await;
            snapshot.installations.extend(holds.map(|holds| (named, holds)));
        }
    }

    async fn backends(&self, snapshot: &mut Snapshot) {
        let services =
            snapshot.call_targets().into_iter().filter_map(|target| target.config.service);
        let mut services = Vec::from_iter(services);
        if self.purpose == Purpose::Drill {
            let guards = Canary::all(&snapshot.configurations);
            services.extend(
                guards.filter_map(|(canary, _)| canary.address.client_config("", None).service),
            );
        }
        let names = services.into_iter().map(|service| (service.namespace, service.name)).collect();
        let read = async |(namespace, name): &(String, String)| self.backend(namespace, name).await;
        snapshot.backends =
            each("reading Services", names, READS_AT_ONCE, self.progress, read).await;
    }

    async fn backend(&self, namespace: &str, name: &str) -> Option<ServiceBackend> {
        let shown = format!("Service {namespace}/{name}");
        let Some(service) =
            self.noted(&shown, self.get::<Service>(SERVICE, namespace, name).await)?
        else {
            return Some(ServiceBackend {
                elsewhere: self.namesakes(name).await,
                ..ServiceBackend::default()
            });
        };
        let own = page().labels(&format!("{SERVICE_NAME}={name}"));
        let slices =
            self.list(&format!("the endpoints of {shown}"), ENDPOINT_SLICE, namespace, own).await;
        let mut pods: Option<Vec<Pod>> = None;
        if !service.spec.selector.is_empty() {
            let selected = page().labels_from(&Selector::of(&service.spec.selector).0);
            pods = self.list(&format!("the pods of {shown}"), POD, namespace, selected).await;
            pods.iter_mut().for_each(|pods| pods.retain(|pod| !pod.is_over()));
        }
        Some(ServiceBackend { service: Some(service), slices, pods, elsewhere: Vec::new() })
    }

    /// The namespaces that have a Service of this name.
    async fn namesakes(&self, name: &str) -> Vec<String> {
        if self.purpose != Purpose::Doctor || !name.chars().all(is_in_name) {
            return Vec::new();
        }
        let params = page().fields(&format!("metadata.name={name}"));
        let namespace_of = |service: Service| Some(service.metadata.namespace);
        let listed = self.pages(SERVICE, "", params, namespace_of).await;
        self.further("Services in other namespaces", listed).unwrap_or_default()
    }

    async fn installed(&self, snapshot: &mut Snapshot) {
        let found = detect::everything(self.client).await;
        snapshot.installed = found.installed(&Shared::installed(&snapshot.configurations));
        snapshot.evidence = found.evidence;
        self.further(detect::UNSEEN, found.error.map_or(Ok(()), Err));
    }

    /// A ClusterResourceSet leaves no mark on what it applies, so the sets themselves are searched.
    async fn resource_sets(&self, snapshot: &mut Snapshot, version: &str) {
        let stale: Vec<_> =
            snapshot.api_services.iter().filter(|api| api.outage().is_some()).collect();
        if stale.is_empty() {
            return;
        }
        let kind = ("addons.cluster.x-k8s.io", version, "ClusterResourceSet");
        snapshot.resource_sets =
            self.list("ClusterResourceSets", kind, "", page()).await.unwrap_or_default();
        let mut names = BTreeSet::new();
        if self.purpose == Purpose::Doctor {
            for set in &snapshot.resource_sets {
                let maps = set.spec.resources.iter().filter(|source| source.kind == "ConfigMap");
                names.extend(maps.map(|map| (set.metadata.namespace.clone(), map.name.clone())));
            }
        }
        let search = async |(namespace, name): &(String, String)| {
            // A ConfigMap that cannot be read might still hold the APIService, and the finding says
            // so.
            let map = self.get::<ConfigMap>(("", "v1", "ConfigMap"), namespace, name).await.ok()?;
            let texts = map.iter().flat_map(|map| map.data.values());
            let words: BTreeSet<_> =
                texts.flat_map(|text| text.split(|c| !is_in_name(c))).collect();
            let named = stale.iter().map(|api| api.metadata.name.clone());
            Some(named.filter(|name| words.contains(name.as_str())).collect())
        };
        snapshot.carried =
            each("reading ClusterResourceSets", names, READS_AT_ONCE, self.progress, search).await;
    }

    async fn list<T: View>(
        &self,
        what: &str,
        kind: Kind<'_>,
        namespace: &str,
        params: ListParams,
    ) -> Option<Vec<T>> {
        self.noted(what, self.pages(kind, namespace, params, Some).await)
    }

    /// Lists page by page. To save memory, it holds on only to what `keep` returns.
    async fn pages<T: View, U>(
        &self,
        kind: Kind<'_>,
        namespace: &str,
        mut params: ListParams,
        keep: impl Fn(T) -> Option<U>,
    ) -> Result<Vec<U>, ApiError> {
        let api = api::api::<Partial<T>>(self.client, kind, namespace);
        let mut kept = Vec::new();
        if self.purpose == Purpose::Timer {
            params.limit = Some(SMALL_PAGE);
        }
        loop {
            let (items, metadata) = self.call(api::list_page(&api, &params)).await?;
            kept.extend(items.into_iter().filter_map(|item| keep(item.object)));
            match metadata.continue_.filter(|next| !next.is_empty()) {
                next @ Some(_) if next != params.continue_token => params.continue_token = next,
                _ => return Ok(kept),
            }
        }
    }

    /// `None` where it does not exist, or where no object could have that name.
    async fn get<T: View>(
        &self,
        kind: Kind<'_>,
        namespace: &str,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        let is_name =
            |text: &str| text.starts_with(char::is_alphanumeric) && text.chars().all(is_in_name);
        if !is_name(namespace) || !is_name(name) {
            return Ok(None);
        }
        match self.call(api::api::<Partial<T>>(self.client, kind, namespace).get(name)).await {
            Err(ApiError::NotFound(_)) => Ok(None),
            found => Ok(Some(found?.object)),
        }
    }

    async fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
        if self.first_hang.lock().is_some_and(|since| since.elapsed() > GRACE) {
            return Err(ApiError::Away("too many calls got no answer".into()));
        }
        let started = Instant::now();
        let result = within(CALL_SECONDS, call).await;
        if result.is_err() && started.elapsed().as_secs() >= CALL_SECONDS {
            self.first_hang.lock().get_or_insert_with(Instant::now);
        }
        result
    }

    fn noted<T>(&self, what: &str, result: Result<T, ApiError>) -> Option<T> {
        result
            .map_err(|error| self.gaps.lock().push((Gap::Unreadable, what.to_owned(), error)))
            .ok()
    }

    /// Like [`Self::noted`], but for an optional read. Its failure is reported as "not seen".
    fn further<T>(&self, what: &str, result: Result<T, ApiError>) -> Option<T> {
        let gap = |error| {
            (self.purpose != Purpose::Timer).then(|| (Gap::NotSeen, what.to_owned(), error))
        };
        result.map_err(|error| self.gaps.lock().extend(gap(error))).ok()
    }
}

async fn only_if<T>(is_wanted: bool, read: impl Future<Output = Option<T>>) -> Option<T> {
    if is_wanted { read.await } else { None }
}

/// Runs `work` on every item, `at_once` at a time, and collects the results that are `Some`.
pub async fn each<T: Ord, U>(
    doing: &str,
    items: BTreeSet<T>,
    at_once: usize,
    progress: Progress<'_>,
    work: impl AsyncFn(&T) -> Option<U>,
) -> BTreeMap<T, U> {
    let count = items.len();
    progress(&format!("{doing}: 0 of {count}"));
    let run = async |item| work(&item).await.map(|result| (item, result));
    let finished = stream::iter(items).map(run).buffer_unordered(at_once).enumerate();
    let counted = finished.filter_map(async |(at, result)| {
        progress(&format!("{doing}: {} of {count}", at + 1));
        result
    });
    counted.collect().await
}

fn page() -> ListParams {
    ListParams::default().limit(500)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || ".-".contains(c)
}

fn unchecked((reason, what, error): &(Gap, String, ApiError), purpose: Purpose) -> Unchecked {
    let is_timers =
        *reason == Gap::Unreadable && matches!(purpose, Purpose::Doctor | Purpose::Timer);
    Unchecked::new(
        *reason,
        what,
        why_unread(error, if is_timers { "docs/doctor-rbac.yaml lists" } else { READER_RBAC }),
    )
}

pub const READER_RBAC: &str = "docs/doctor-rbac.yaml and docs/reader-rbac.yaml list";

/// Says why a read failed. `files_list` names the RBAC files, and is worded to precede "what to
/// grant".
pub fn why_unread(error: &ApiError, files_list: &str) -> String {
    match error {
        ApiError::Forbidden(message) => {
            // Without the object's name, so that the lines for one missing right read the same.
            let right = message.split_once("forbidden: ").map_or(&**message, |(_, right)| right);
            let right = right.split(" in the namespace ").next().unwrap_or(right);
            format!("forbidden: {right}; {files_list} what to grant")
        }
        other => other.to_string(),
    }
}
