//! Wakes critical workloads whose controllers are backing off.
//!
//! Mending a webhook wakes nothing, and the back-off grows to minutes. Any change to the workload
//! makes its controller try again at once; one outside the pod template restarts no pod.

use std::fmt;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::marks::{self, WOKEN};
use crate::admission::{Envelope, Operation};
use crate::k8s::{FIELD_MANAGER, Key, Snapshot, Trouble, within};
use crate::text::digest;

pub struct Workload {
    kind: &'static str,
    namespace: String,
    name: String,
    may_be_backing_off: bool,
    mark: Option<String>,
}

/// The DaemonSets and ReplicaSets whose pods the twins of `keys` call critical.
pub async fn critical_workloads(
    client: &Client,
    cluster: &Snapshot,
    keys: &[Key],
) -> Result<Vec<Workload>, Trouble> {
    let mut rules = Vec::new();
    for key in keys {
        let record = marks::record(cluster, key);
        if let (Some(record), Some(original)) = (record, cluster.get(key)) {
            rules.extend(
                original
                    .entries
                    .iter()
                    .map(|entry| record.settings.scope.rules_for(&entry.client_config)),
            );
        }
    }
    let mut workloads = Vec::new();
    for namespace in
        within(30, Api::<Namespace>::all(client.clone()).list_metadata(&ListParams::default()))
            .await?
    {
        let namespace = namespace.name_any();
        for (kind, controller) in
            [("DaemonSet", "daemon-set-controller"), ("ReplicaSet", "replicaset-controller")]
        {
            let pod = Envelope::sample(
                &format!("system:serviceaccount:kube-system:{controller}"),
                Operation::Create,
                "pods",
                &namespace,
            );
            if rules.iter().any(|rules| rules.classify(&pod).is_some()) {
                let listed =
                    within(30, api(client, kind, &namespace).list(&ListParams::default())).await?;
                workloads.extend(listed.into_iter().map(|object| Workload {
                    kind,
                    namespace: namespace.clone(),
                    name: object.name_any(),
                    may_be_backing_off: may_be_backing_off(kind, &object),
                    mark: object.annotations().get(WOKEN).cloned(),
                }));
            }
        }
    }
    Ok(workloads)
}

/// The same for as long as these configurations do not change, so that a second rescue wakes nothing.
pub fn occasion(cluster: &Snapshot, keys: &[Key]) -> String {
    let versions: Vec<_> = keys
        .iter()
        .filter_map(|key| cluster.get(key))
        .map(|live| format!("{} {}", live.uid, live.generation))
        .collect();
    digest(&versions.join(" "), 12)
}

impl Workload {
    pub fn needs_waking(&self, occasion: &str) -> bool {
        self.may_be_backing_off && self.mark.as_deref() != Some(occasion)
    }

    pub fn is_marked(&self) -> bool {
        self.mark.is_some()
    }

    /// `None` removes the mark.
    pub async fn mark(&self, client: &Client, occasion: Option<&str>) -> Result<(), Trouble> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {WOKEN: occasion}}}));
        let params =
            PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
        within(35, api(client, self.kind, &self.namespace).patch(&self.name, &params, &patch))
            .await
            .map(drop)
    }
}

/// Unlike in doctor, unready pods count: a needless waking costs nothing.
fn may_be_backing_off(kind: &str, object: &DynamicObject) -> bool {
    let count = |path| object.data.pointer(path).and_then(Value::as_i64).unwrap_or(0);
    match kind {
        // A controller that cannot even write the status leaves an old generation in it.
        "DaemonSet" => {
            count("/status/currentNumberScheduled") < count("/status/desiredNumberScheduled")
                || count("/status/numberUnavailable") > 0
                || count("/status/observedGeneration") < object.metadata.generation.unwrap_or(0)
                    && count("/status/desiredNumberScheduled") == 0
        }
        _ => count("/status/replicas") < count("/spec/replicas"),
    }
}

fn api(client: &Client, kind: &str, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(
        client.clone(),
        namespace,
        &ApiResource::from_gvk(&GroupVersionKind::gvk("apps", "v1", kind)),
    )
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} in {}", self.kind.to_lowercase(), self.name, self.namespace)
    }
}
