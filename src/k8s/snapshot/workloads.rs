//! The workloads that a cluster heals with, and what their pods need.

use std::cell::RefCell;
use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use super::{Loader, POD, Purpose, READS_AT_ONCE, each, page};
use crate::k8s::ApiError;
use crate::k8s::workloads::PodCounts;
use crate::model::Snapshot;
use crate::model::objects::{Event, Pod, Workload};
use crate::policy::Policy;
use crate::text::excerpt;

impl Loader<'_> {
    pub(super) async fn workloads(&self, snapshot: &mut Snapshot, policy: &Policy) {
        let mut namespaces = snapshot.critical_namespaces(&snapshot.rules(policy));
        let existing = snapshot.backends.iter().filter(|(_, backend)| backend.service.is_some());
        namespaces.extend(existing.map(|((namespace, _), _)| namespace.clone()));
        let agents = self.of_kind("DaemonSet", "", &|set| set.spec.template.is_node_agent()).await;
        let agents = self.further("node agents outside the critical namespaces", agents);
        namespaces.extend(agents.into_iter().flatten().map(|agent| agent.metadata.namespace));

        let is_drill = self.purpose == Purpose::Drill;
        let mut kinds = vec!["DaemonSet", "ReplicaSet"];
        if is_drill {
            kinds.extend(["Deployment", "StatefulSet"]);
        }
        // A Deployment leaves its old ReplicaSets behind, scaled to nothing.
        let is_current = |workload: &Workload| {
            workload.spec.replicas != Some(0) || workload.kind != "ReplicaSet"
        };
        let read = async |namespace: String| {
            let mut workloads = Vec::new();
            for kind in &kinds {
                let listed = self.of_kind(kind, &namespace, &is_current).await;
                workloads.extend(
                    self.noted(&format!("{kind}s in {namespace}"), listed).unwrap_or_default(),
                );
            }
            if !workloads.is_empty() {
                let counting = RefCell::new(PodCounts::new(&workloads));
                let count = |pod: Pod| -> Option<()> {
                    counting.borrow_mut().add(&pod);
                    None
                };
                let listed = self.pages(POD, &namespace, page(), count).await;
                if self.noted(&format!("pods in {namespace}"), listed).is_some() {
                    let counts = counting.into_inner().counts;
                    workloads
                        .iter_mut()
                        .zip(counts)
                        .for_each(|(workload, pods)| workload.correct_status(pods));
                }
            }
            let mut events = None;
            let mut pods = None;
            if !is_drill && workloads.iter().any(Workload::lacks_pods) {
                let what = format!("events in {namespace}");
                let refusals = page().fields("reason=FailedCreate");
                let brief =
                    |event: Event| Some(Event { message: excerpt(&event.message, 2000), ..event });
                let listed = self.pages(("", "v1", "Event"), &namespace, refusals, brief).await;
                events = self.noted(&what, listed);
            }
            if !is_drill
                && workloads
                    .iter()
                    .any(|workload| workload.kind == "DaemonSet" && workload.lacks_pods())
            {
                pods = self.list(&format!("pods in {namespace}"), POD, &namespace, page()).await;
            }
            (namespace, workloads, events, pods)
        };
        let mut reads = stream::iter(namespaces).map(read).buffered(READS_AT_ONCE);
        while let Some((namespace, workloads, events, pods)) = reads.next().await {
            snapshot.workloads.extend(workloads);
            snapshot.refusals.extend(events.into_iter().flatten());
            snapshot.pods.extend(pods.map(|pods| (namespace, pods)));
        }
    }

    async fn of_kind(
        &self,
        kind: &str,
        namespace: &str,
        keep: &dyn Fn(&Workload) -> bool,
    ) -> Result<Vec<Workload>, ApiError> {
        let kept = |workload| Some(Workload { kind: kind.into(), ..workload }).filter(keep);
        self.pages(("apps", "v1", kind), namespace, page(), kept).await
    }

    /// Finds which of the objects that pods need exist. Secrets are never read, so one counts as
    /// existing only if a ready pod uses it.
    pub(super) async fn needs(&self, snapshot: &mut Snapshot) {
        let mut unknown = BTreeSet::new();
        for Workload { metadata, spec, status, .. } in &snapshot.workloads {
            let needs =
                spec.template.needs().into_iter().map(|(resource, name)| {
                    (resource, metadata.namespace.clone(), name.to_owned())
                });
            if status.ready_replicas > 0 {
                snapshot.existing.extend(needs);
            } else {
                unknown.extend(needs);
            }
        }
        unknown.retain(|need| need.0 != "secrets" && !snapshot.existing.contains(need));
        // An object that cannot be read counts as missing, so the drill never promises too much.
        let exists = async |(resource, namespace, name): &(&str, String, String)| {
            let kind = if *resource == "configmaps" { "ConfigMap" } else { "ServiceAccount" };
            self.get::<serde::de::IgnoredAny>(("", "v1", kind), namespace, name).await.ok()?
        };
        snapshot.existing.extend(
            each("reading what pods need", unknown, READS_AT_ONCE, self.progress, exists)
                .await
                .into_keys(),
        );
    }
}
