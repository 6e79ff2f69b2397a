//! Reads a cluster into [`Facts`]. Whatever cannot be read is noted, and the rest goes on.
//!
//! Every path is spelled out, since discovery is one of the things that may be broken.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::form_urlencoded::byte_serialize;

use super::dial::{Dialer, Vantage, Via};
use super::facts::{Backend, Facts};
use super::objects::{ConfigMap, Crd, Namespace, Pod, Service, Workload};
use super::{Criteria, Gap, Unchecked, selector};
use crate::admission::Phase;
use crate::k8s::{self, Configuration, Trouble, within};
use crate::sync::Lock;

/// How to look.
pub struct Survey<'a> {
    pub via: Via,
    /// For a connection, and again for its handshake.
    pub patience: Duration,
    /// Keep to docs/doctor-rbac.yaml: no port-forward, and no ConfigMap.
    pub is_unattended: bool,
    /// Told what is under way.
    pub progress: &'a dyn Fn(&str),
}

const CALL_SECONDS: u64 = 10;
/// After a call has hung, later ones get this long in all, so that hangs do not add up.
const GRACE: Duration = Duration::from_secs(15);
const READS_AT_ONCE: usize = 16;
/// Within the 256 descriptors that some systems give a process.
const DIALS_AT_ONCE: usize = 200;
const PAGE: usize = 500;
/// One CRD can be a megabyte, and the guard's memory is small.
const CRD_PAGE: usize = 20;
const RESOURCE_SETS: &str = "clusterresourcesets.addons.cluster.x-k8s.io";

/// Fails only where nothing at all can be read.
pub async fn gather(
    client: &Client,
    criteria: &Criteria,
    survey: &Survey<'_>,
) -> Result<Facts, Trouble> {
    let reader = Reader { client, gaps: Mutex::default(), first_hang: Mutex::default() };
    let mut facts = Facts { is_live: true, ..Facts::default() };
    (survey.progress)("reading the cluster");
    let (vantage, resource_sets) =
        tokio::join!(reader.vantage(survey), reader.cluster_wide(&mut facts));
    let resource_sets = resource_sets?;
    reader.backends(&mut facts, survey).await;
    (survey.progress)("reading critical workloads");
    reader.workloads(&mut facts, criteria).await;
    if let Some(version) = resource_sets {
        reader.resource_sets(&mut facts, &version, survey).await;
    }

    let dialer = Dialer {
        client: client.clone(),
        via: survey.via,
        vantage,
        may_forward: !survey.is_unattended,
        patience: survey.patience,
    };
    let dials: BTreeSet<_> = facts.callees().iter().flat_map(|c| facts.dials_for(c)).collect();
    let outcomes = each("dialling", &dials, DIALS_AT_ONCE, survey, |dial| dialer.dial(dial)).await;
    facts.dials = outcomes.into_iter().map(|(dial, outcome)| (dial.clone(), outcome)).collect();
    facts.unchecked = reader.gaps.locked().iter().map(unchecked).collect();
    facts.now = Timestamp::now();
    Ok(facts)
}

struct Reader<'a> {
    client: &'a Client,
    gaps: Mutex<Vec<(String, Trouble)>>,
    first_hang: Mutex<Option<Instant>>,
}

impl Reader<'_> {
    /// Returns the API version of ClusterResourceSets, where the cluster has them.
    async fn cluster_wide(&self, facts: &mut Facts) -> Result<Option<String>, Trouble> {
        let configurations = async |phase| {
            let kind = k8s::kind(phase);
            let path = format!("/apis/admissionregistration.k8s.io/v1/{}s?", kind.to_lowercase());
            let read = |object| match Configuration::from_object(phase, object) {
                Ok(configuration) => Some(configuration),
                Err(error) => self.noted(&format!("a {kind}"), Err(undecodable(&error))),
            };
            self.noted(&format!("{kind}s"), self.pages(&path, PAGE, read).await)
        };
        let crds = async {
            let is_wanted = |crd: &Crd| crd.converts() || crd.metadata.name == RESOURCE_SETS;
            let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions?";
            let listed = self.pages(path, CRD_PAGE, |crd| Some(crd).filter(is_wanted)).await;
            self.noted("CustomResourceDefinitions, for their conversion webhooks", listed)
        };
        let (mutating, validating, namespaces, api_services, crds, nodes) = tokio::join!(
            configurations(Phase::Mutating),
            configurations(Phase::Validating),
            self.list::<Namespace>(
                "namespaces, so selectors saw only names",
                "/api/v1/namespaces?"
            ),
            self.list("APIServices", "/apis/apiregistration.k8s.io/v1/apiservices?"),
            crds,
            self.list("nodes", "/api/v1/nodes?"),
        );
        if mutating.is_none() && validating.is_none() && api_services.is_none() && crds.is_none() {
            // A user without rights is told what they lack; a cluster that is not there is an error.
            let gaps = self.gaps.locked();
            if let Some((_, trouble)) =
                gaps.iter().find(|(_, t)| !matches!(t, Trouble::Forbidden(_)))
            {
                return Err(trouble.clone());
            }
        }
        let configurations = mutating.into_iter().chain(validating).flatten();
        facts.configurations = configurations.map(|c| (c.key.clone(), Arc::new(c))).collect();
        facts.has_all_namespaces = namespaces.is_some();
        facts.namespaces =
            namespaces.into_iter().flatten().map(|ns| (ns.metadata.name.clone(), ns)).collect();
        facts.api_services = api_services.unwrap_or_default();
        facts.nodes = nodes.unwrap_or_default();
        facts.crds = crds.unwrap_or_default();
        let sets = facts.crds.iter().find(|crd| crd.metadata.name == RESOURCE_SETS);
        // The stored version needs no conversion webhook.
        let stored = sets.and_then(|crd| crd.spec.versions.iter().find(|version| version.storage));
        let version = stored.map(|version| version.name.clone());
        facts.crds.retain(Crd::converts);
        Ok(version)
    }

    async fn backends(&self, facts: &mut Facts, survey: &Survey<'_>) {
        let services = facts.callees().into_iter().filter_map(|callee| callee.config.service);
        let names: BTreeSet<_> = services.map(|s| (s.namespace, s.name)).collect();
        let read = each("reading Services", &names, READS_AT_ONCE, survey, |(namespace, name)| {
            self.backend(namespace, name)
        });
        for (name, backend) in read.await {
            facts.backends.extend(backend.map(|backend| (name.clone(), backend)));
        }
    }

    async fn backend(&self, namespace: &str, name: &str) -> Option<Backend> {
        let (shown, ns) = (format!("Service {namespace}/{name}"), escaped(namespace));
        // A configuration may name a Service that no Service could be called.
        let is_label = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if !is_label(namespace) || !is_label(name) {
            return Some(Backend::default());
        }
        let path = format!("/api/v1/namespaces/{ns}/services/{name}");
        let service: Service = match self.get(&path).await {
            Err(Trouble::NotFound(_)) => return Some(Backend::default()),
            result => self.noted(&shown, result)?,
        };
        let own = escaped(&format!("kubernetes.io/service-name={name}"));
        let path = format!(
            "/apis/discovery.k8s.io/v1/namespaces/{ns}/endpointslices?labelSelector={own}&"
        );
        let slices = self.list(&format!("the endpoints of {shown}"), &path).await;
        let mut pods: Option<Vec<Pod>> = None;
        if !service.spec.selector.is_empty() {
            let selected = escaped(&selector::spelled(&service.spec.selector));
            let path = format!("/api/v1/namespaces/{ns}/pods?labelSelector={selected}&");
            pods = self.list(&format!("the pods of {shown}"), &path).await;
            pods.iter_mut().for_each(|pods| pods.retain(|pod| !pod.is_over()));
        }
        Some(Backend { service: Some(service), slices, pods })
    }

    async fn workloads(&self, facts: &mut Facts, criteria: &Criteria) {
        let mut namespaces = facts.critical_namespaces(&facts.rules(criteria));
        let existing = facts.backends.iter().filter(|(_, backend)| backend.service.is_some());
        namespaces.extend(existing.map(|((namespace, _), _)| namespace.clone()));
        let read = async |namespace: String| {
            let (ns, mut workloads) = (escaped(&namespace), Vec::new());
            for kind in ["DaemonSet", "ReplicaSet"] {
                let path = format!("/apis/apps/v1/namespaces/{ns}/{}s?", kind.to_lowercase());
                // A Deployment leaves its old ReplicaSets behind, scaled to nothing.
                let current = |workload: Workload| {
                    (workload.spec.replicas != Some(0))
                        .then(|| Workload { kind: kind.into(), ..workload })
                };
                let listed = self.pages(&path, PAGE, current).await;
                workloads.extend(self.noted(&format!("{kind}s in {namespace}"), listed));
            }
            let workloads: Vec<_> = workloads.into_iter().flatten().collect();
            let (mut events, mut pods) = (None, None);
            if workloads.iter().any(Workload::lacks_pods) {
                let path =
                    format!("/api/v1/namespaces/{ns}/events?fieldSelector=reason%3DFailedCreate&");
                events = self.list(&format!("events in {namespace}"), &path).await;
            }
            if workloads.iter().any(|w| w.kind == "DaemonSet" && w.lacks_pods()) {
                let path = format!("/api/v1/namespaces/{ns}/pods?");
                pods = self.list(&format!("pods in {namespace}"), &path).await;
            }
            (namespace, workloads, events, pods)
        };
        let mut reads = stream::iter(namespaces).map(read).buffered(READS_AT_ONCE);
        while let Some((namespace, workloads, events, pods)) = reads.next().await {
            facts.workloads.extend(workloads);
            facts.refusals.extend(events.into_iter().flatten());
            facts.pods.extend(pods.map(|pods| (namespace, pods)));
        }
    }

    /// A ClusterResourceSet leaves no mark on what it applies, so the sets themselves are searched.
    async fn resource_sets(&self, facts: &mut Facts, version: &str, survey: &Survey<'_>) {
        let stale: Vec<_> =
            facts.api_services.iter().filter(|api| api.outage().is_some()).collect();
        if stale.is_empty() {
            return;
        }
        let path = format!("/apis/addons.cluster.x-k8s.io/{version}/clusterresourcesets?");
        facts.resource_sets = self.list("ClusterResourceSets", &path).await.unwrap_or_default();
        let mut names = BTreeSet::new();
        for set in facts.resource_sets.iter().filter(|_| !survey.is_unattended) {
            let maps = set.spec.resources.iter().filter(|source| source.kind == "ConfigMap");
            names.extend(maps.map(|map| (set.metadata.namespace.clone(), map.name.clone())));
        }
        let search = async |(namespace, name): &(String, String)| {
            let path =
                format!("/api/v1/namespaces/{}/configmaps/{}", escaped(namespace), escaped(name));
            // One that cannot be read stays a suspect, and the finding says so.
            let map: ConfigMap = match self.get(&path).await {
                Err(Trouble::NotFound(_)) => ConfigMap::default(),
                result => result.ok()?,
            };
            let words: BTreeSet<_> = map
                .data
                .values()
                .flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && !".-".contains(c)))
                .collect();
            let named = stale.iter().map(|api| api.metadata.name.clone());
            Some(named.filter(|name| words.contains(name.as_str())).collect())
        };
        let read = each("reading ClusterResourceSets", &names, READS_AT_ONCE, survey, search).await;
        facts.carried =
            read.into_iter().filter_map(|(map, held)| Some((map.clone(), held?))).collect();
    }

    async fn vantage(&self, survey: &Survey<'_>) -> Vantage {
        if survey.via == Via::Direct {
            return Vantage::Vouched;
        }
        // The kubeconfig's address cannot tell: through a tunnel, or to a container, it is loopback.
        let versions: Value = self.get("/api").await.unwrap_or_default();
        let advertised = versions["serverAddressByClientCIDRs"][0]["serverAddress"].as_str();
        let advertised = advertised.and_then(|address| address.parse::<SocketAddr>().ok());
        if advertised.is_some_and(|address| UdpSocket::bind((address.ip(), 0)).is_ok()) {
            return Vantage::ApiserverHost;
        }
        // A pod, such as a CI job's, may be looking at another cluster than its own.
        let Ok(home) = std::env::var("KUBERNETES_SERVICE_HOST") else { return Vantage::Outside };
        // A guard's pod looks at its own cluster, though the chart may give it another address for it.
        if survey.is_unattended {
            return Vantage::Pod;
        }
        match self.get::<Service>("/api/v1/namespaces/default/services/kubernetes").await {
            Ok(service) if service.spec.cluster_ip == home => Vantage::Pod,
            _ => Vantage::Outside,
        }
    }

    async fn list<T: DeserializeOwned>(&self, what: &str, path: &str) -> Option<Vec<T>> {
        self.noted(what, self.pages(path, PAGE, Some).await)
    }

    /// `path` ends in `?` or `&`. Only what `keep` returns outlives its page.
    async fn pages<T: DeserializeOwned, U>(
        &self,
        path: &str,
        size: usize,
        keep: impl Fn(T) -> Option<U>,
    ) -> Result<Vec<U>, Trouble> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: kube::core::ListMeta,
            items: Option<Vec<T>>,
        }
        let (mut kept, mut token) = (Vec::new(), String::new());
        loop {
            let page: Page<T> = self.get(&format!("{path}limit={size}&continue={token}")).await?;
            kept.extend(page.items.into_iter().flatten().filter_map(&keep));
            match page.metadata.continue_.as_deref().map(escaped) {
                Some(next) if !next.is_empty() && next != token => token = next,
                _ => return Ok(kept),
            }
        }
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Trouble> {
        if self.first_hang.locked().is_some_and(|since| since.elapsed() > GRACE) {
            return Err(Trouble::Away("too many calls got no answer".into()));
        }
        let request = http::Request::get(path).body(Vec::new());
        let request = request.map_err(|error| Trouble::Refused(error.to_string()))?;
        let started = Instant::now();
        let text = within(CALL_SECONDS, self.client.request_text(request)).await;
        if text.is_err() && started.elapsed().as_secs() >= CALL_SECONDS {
            self.first_hang.locked().get_or_insert_with(Instant::now);
        }
        serde_json::from_str(&text?).map_err(|error| undecodable(&error))
    }

    fn noted<T>(&self, what: &str, result: Result<T, Trouble>) -> Option<T> {
        result.map_err(|trouble| self.gaps.locked().push((what.to_owned(), trouble))).ok()
    }
}

/// Runs `work` on every item, so many at a time, and counts them off.
async fn each<'a, T, U, F: Future<Output = U>>(
    doing: &str,
    items: &'a BTreeSet<T>,
    at_once: usize,
    survey: &Survey<'_>,
    work: impl Fn(&'a T) -> F,
) -> Vec<(&'a T, U)> {
    let work = &work;
    let running = stream::iter(items).map(|item| async move { (item, work(item).await) });
    let (mut running, mut done) = (running.buffer_unordered(at_once), Vec::new());
    loop {
        (survey.progress)(&format!("{doing}: {} of {}", done.len(), items.len()));
        match running.next().await {
            Some(result) => done.push(result),
            None => return done,
        }
    }
}

fn unchecked((what, trouble): &(String, Trouble)) -> Unchecked {
    let why = match trouble {
        Trouble::Forbidden(message) => {
            // Without the object's name, so that the lines for one missing right read the same.
            let right = message.split_once("forbidden: ").map_or(&**message, |(_, right)| right);
            let right = right.split(" in the namespace ").next().unwrap_or(right);
            format!("forbidden: {right}; docs/doctor-rbac.yaml lists what to grant")
        }
        other => other.to_string(),
    };
    Unchecked::new(Gap::Unreadable, what, why)
}

/// serde's own message may quote the object.
fn undecodable(error: &serde_json::Error) -> Trouble {
    Trouble::Refused(format!("its answer is not the JSON expected (column {})", error.column()))
}

fn escaped(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}
