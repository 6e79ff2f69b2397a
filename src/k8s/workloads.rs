//! Wakes critical workloads whose controllers are backing off.
//!
//! Mending a webhook wakes nothing, and the back-off grows to minutes. Any change to the workload
//! makes its controller try again at once; one outside the pod template restarts no pod.

use std::collections::BTreeSet;

use kube::Client;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;

use super::api::{Partial, api};
use super::{ApiError, raw, within};
use crate::admission::{Envelope, Operation};
use crate::model::annotations::WOKEN;
use crate::model::objects::Workload;
use crate::model::record::Record;
use crate::model::{Configurations, FIELD_MANAGER, Key};
use crate::policy::Rules;
use crate::text::digest;

/// The DaemonSets and ReplicaSets whose pods the twins of `keys` call critical.
pub async fn critical(
    client: &Client,
    cluster: &Configurations,
    keys: &[Key],
) -> Result<Vec<Workload>, ApiError> {
    let mut rules = Vec::new();
    for key in keys {
        if let (Some(record), Some(original)) = (Record::of(cluster, key), cluster.get(key)) {
            let scope = record.settings.scope;
            rules
                .extend(original.entries.iter().map(|entry| scope.rules_for(&entry.client_config)));
        }
    }
    let mut workloads = Vec::new();
    for namespace in named_by(client, &rules).await? {
        for (kind, controller) in [("DaemonSet", "daemon-set"), ("ReplicaSet", "replicaset")] {
            let user = format!("system:serviceaccount:kube-system:{controller}-controller");
            let pod = Envelope::sample(&user, Operation::Create, "pods", &namespace);
            if rules.iter().any(|rules| rules.classify(&pod).is_some()) {
                workloads.extend(list(client, kind, &namespace).await?);
            }
        }
    }
    Ok(workloads)
}

/// The namespaces that these rules name. Only a pattern makes it list all that exist.
async fn named_by(client: &Client, rules: &[Rules]) -> Result<BTreeSet<String>, ApiError> {
    if let Some(names) = rules.iter().map(Rules::named_namespaces).collect::<Option<Vec<_>>>() {
        return Ok(names.into_iter().flatten().collect());
    }
    let all = raw::list_metadata(client, &raw::collection("namespaces", "")).await?;
    Ok(all.iter().filter_map(|metadata| metadata["name"].as_str()).map(str::to_owned).collect())
}

pub async fn all(client: &Client) -> Result<Vec<Workload>, ApiError> {
    let mut workloads = list(client, "DaemonSet", "").await?;
    workloads.extend(list(client, "ReplicaSet", "").await?);
    Ok(workloads)
}

pub async fn refreshed(client: &Client, workload: &Workload) -> Result<Workload, ApiError> {
    let Workload { kind, metadata, .. } = workload;
    let api = api::<Partial<Workload>>(client, ("apps", "v1", kind), &metadata.namespace);
    Ok(within(10, api.get(&metadata.name)).await?.object)
}

/// The annotation's value. It changes only with these configurations, so that a second `rescue`
/// wakes nothing.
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
    let patch = Patch::Merge(json!({"metadata": {"annotations": {WOKEN: token}}}));
    let params = PatchParams::apply(FIELD_MANAGER);
    within(35, api.patch(&metadata.name, &params, &patch)).await.map(drop)
}

async fn list(client: &Client, kind: &str, namespace: &str) -> Result<Vec<Workload>, ApiError> {
    let api = api::<Partial<Workload>>(client, ("apps", "v1", kind), namespace);
    let listed = within(30, api.list(&ListParams::default())).await?;
    Ok(listed.into_iter().map(|it| Workload { kind: kind.into(), ..it.object }).collect())
}
