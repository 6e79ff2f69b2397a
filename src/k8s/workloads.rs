//! Wakes workloads whose controllers are backing off.
//!
//! Mending a webhook wakes nothing, and the back-off grows to minutes. Any change to the workload
//! makes its controller try again at once; one outside the pod template restarts no pod.

use std::collections::{BTreeMap, BTreeSet};

use kube::Client;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;

use super::api::{Partial, SMALL_PAGE, api, list_page, namespace_names, of_resource};
use super::{ApiError, custom_requests, within};
use crate::admission::{Envelope, Operation};
use crate::model::annotations::WOKEN;
use crate::model::objects::{Pod, Workload};
use crate::model::twin_state::TwinState;
use crate::model::{Configurations, FIELD_MANAGER, Key};
use crate::policy::Rules;
use crate::text::digest;

const DEPLOYMENT_CONTROLLER: &str = "system:serviceaccount:kube-system:deployment-controller";

/// The DaemonSets and ReplicaSets whose pods the twins of `keys` call critical.
pub async fn critical(
    client: &Client,
    cluster: &Configurations,
    keys: &[Key],
) -> Result<Vec<Workload>, ApiError> {
    let mut rules = Vec::new();
    for key in keys {
        if let (Some(twin_state), Some(original)) = (TwinState::of(cluster, key), cluster.get(key))
        {
            let scope = twin_state.settings.scope;
            rules
                .extend(original.entries.iter().map(|entry| scope.rules_for(&entry.client_config)));
        }
    }
    let mut workloads = Vec::new();
    for namespace in named_by(client, &rules).await? {
        let mut kinds = Vec::new();
        for (kind, controller) in [("DaemonSet", "daemon-set"), ("ReplicaSet", "replicaset")] {
            let user = format!("system:serviceaccount:kube-system:{controller}-controller");
            let pod = Envelope::sample(&user, Operation::Create, "pods", &namespace);
            if rules.iter().any(|rules| rules.classify(&pod).is_some()) {
                kinds.push(kind);
            }
        }
        workloads.extend(by_pods(client, &kinds, &namespace).await?);
    }
    Ok(workloads)
}

/// The namespaces that these rules name. Only a pattern makes it list all that exist.
async fn named_by(client: &Client, rules: &[Rules]) -> Result<BTreeSet<String>, ApiError> {
    if let Some(names) = rules.iter().map(Rules::named_namespaces).collect::<Option<Vec<_>>>() {
        return Ok(names.into_iter().flatten().collect());
    }
    Ok(namespace_names(client).await?.into_iter().collect())
}

pub async fn all(client: &Client) -> Result<Vec<Workload>, ApiError> {
    let mut workloads = list(client, "DaemonSet", "").await?;
    workloads.extend(list(client, "ReplicaSet", "").await?);
    Ok(workloads)
}

/// Lists the workloads of one namespace, or of all. Each one's status is corrected by counting its
/// pods.
pub async fn by_pods(
    client: &Client,
    kinds: &[&str],
    namespace: &str,
) -> Result<Vec<Workload>, ApiError> {
    let mut workloads = Vec::new();
    for kind in kinds {
        workloads.extend(list(client, kind, namespace).await?);
    }
    if workloads.is_empty() {
        return Ok(workloads);
    }
    // A guard has little memory, and a tenant may write pods in a webhook's namespace.
    let limit = if namespace.is_empty() { 500 } else { SMALL_PAGE };
    let counts =
        match count_pods(client, namespace, ListParams::default().limit(limit), &workloads).await {
            // Without the right to list pods, the workload's own status has to do.
            Err(ApiError::Forbidden(_)) => Vec::new(),
            counts => counts?,
        };
    workloads.iter_mut().zip(counts).for_each(|(workload, pods)| workload.correct_status(pods));
    Ok(workloads)
}

/// Whether it has as many pods as it wants by now.
pub async fn has_its_pods(client: &Client, workload: &Workload) -> Result<bool, ApiError> {
    let Workload { kind, metadata, spec, .. } = workload;
    let api = api::<Partial<Workload>>(client, ("apps", "v1", kind), &metadata.namespace);
    let mut now = [within(10, api.get(&metadata.name)).await?.object];
    let selected = ListParams::default().labels_from(&spec.selector.0);
    let pods = count_pods(client, &metadata.namespace, selected, &now).await?[0];
    // Its controller may still be unable to write the status.
    now[0].status.replicas = pods;
    now[0].status.current_number_scheduled = pods;
    Ok(!now[0].lacks_pods())
}

/// How many pods each of some workloads has.
pub(super) struct PodCounts<'a> {
    by_namespace: BTreeMap<&'a str, Vec<(usize, &'a Workload)>>,
    pub counts: Vec<i64>,
}

impl<'a> PodCounts<'a> {
    pub fn new(workloads: &'a [Workload]) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (at, workload) in workloads.iter().enumerate() {
            by_namespace.entry(&*workload.metadata.namespace).or_default().push((at, workload));
        }
        Self { by_namespace, counts: vec![0; workloads.len()] }
    }

    pub fn add(&mut self, pod: &Pod) {
        for (at, workload) in self.by_namespace.get(&*pod.metadata.namespace).into_iter().flatten()
        {
            self.counts[*at] += i64::from(workload.has(pod));
        }
    }
}

async fn count_pods(
    client: &Client,
    namespace: &str,
    mut params: ListParams,
    workloads: &[Workload],
) -> Result<Vec<i64>, ApiError> {
    let pods = api::<Partial<Pod>>(client, ("", "v1", "Pod"), namespace);
    let mut counting = PodCounts::new(workloads);
    loop {
        let (page, metadata) = within(30, list_page(&pods, &params)).await?;
        page.iter().for_each(|pod| counting.add(&pod.object));
        params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(counting.counts);
        }
    }
}

/// The value of the annotation that wakes a workload. It changes only when these configurations do,
/// so running `rescue` twice wakes nothing twice.
pub fn wake_token(cluster: &Configurations, keys: &[Key]) -> String {
    let lives = keys.iter().filter_map(|key| cluster.get(key));
    let versions: Vec<_> = lives.map(|live| format!("{} {}", live.uid, live.generation)).collect();
    digest(&versions.join(" "), 12)
}

/// Unlike in doctor, unready pods count: waking a workload for nothing does no harm.
pub fn needs_waking(workload: &Workload, token: &str) -> bool {
    (workload.lacks_pods() || workload.status.number_unavailable > 0)
        && workload.metadata.annotations.get(WOKEN).is_none_or(|last| last != token)
}

/// `None` removes the annotation.
pub async fn annotate(
    client: &Client,
    workload: &Workload,
    token: Option<&str>,
) -> Result<(), ApiError> {
    let Workload { kind, metadata, .. } = workload;
    let api = api::<Partial<Workload>>(client, ("apps", "v1", kind), &metadata.namespace);
    let patch = json!({"metadata": {"annotations": {WOKEN: token}}});
    let params = PatchParams::apply(FIELD_MANAGER);
    match within(35, api.patch(&metadata.name, &params, &Patch::Merge(&patch))).await {
        // The twin may let only controllers write a webhook's ReplicaSet, so try again as its
        // controller.
        Err(refusal @ ApiError::Webhook(_)) if kind == "ReplicaSet" => {
            let api = of_resource(client, "replicasets.apps", &metadata.namespace);
            custom_requests::merge_patch_as(&api, DEPLOYMENT_CONTROLLER, &metadata.name, patch)
                .await
                .map_err(|_| refusal)
        }
        result => result.map(drop),
    }
}

async fn list(client: &Client, kind: &str, namespace: &str) -> Result<Vec<Workload>, ApiError> {
    let api = api::<Partial<Workload>>(client, ("apps", "v1", kind), namespace);
    let listed = within(30, api.list(&ListParams::default())).await?;
    Ok(listed.into_iter().map(|listed| Workload { kind: kind.into(), ..listed.object }).collect())
}
