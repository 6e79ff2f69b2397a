//! Ends the back-off of workloads whose pods can get through now.
//!
//! One that cannot be woken still retries by itself, so each failure is only a warning.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use kube::Client;

use super::{Notice, Notifier};
use crate::analysis::{self, Criteria};
use crate::controller::session::Session;
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{ApiError, workloads};
use crate::model::Key;
use crate::model::objects::Workload;
use crate::text::first_few;

const AT_ONCE: usize = 8;

/// Wakes the workloads whose pods a rescue of `keys` lets through. Returns all that needed waking.
pub async fn critical(session: &Session, keys: &[Key], notify: Notifier<'_>) -> Vec<Workload> {
    let token = workloads::wake_token(&session.cluster, keys);
    let mut asleep = candidates(session, keys).await.unwrap_or_else(|error| {
        notify(Notice::Warning(&format!("no workload was woken: {error}")));
        Vec::new()
    });
    asleep.retain(|workload| workloads::needs_waking(workload, &token));
    for workload @ Workload { kind, metadata, .. } in &asleep {
        let shown = format!("{}/{} in {}", kind.to_lowercase(), metadata.name, metadata.namespace);
        let woken = if session.is_dry_run {
            Ok(())
        } else {
            workloads::annotate(&session.client, workload, Some(&token)).await
        };
        match woken {
            Ok(()) => notify(Notice::Woke(&shown)),
            Err(error) => notify(Notice::Warning(&format!(
                "{shown} was not woken; if another webhook is in the way, rescue that too: {error}"
            ))),
        }
    }
    asleep
}

/// The critical workloads, and those of the rescued webhooks, which another of them may have held up.
pub async fn candidates(
    Session { client, cluster, .. }: &Session,
    keys: &[Key],
) -> Result<Vec<Workload>, ApiError> {
    let mut all = workloads::critical(client, cluster, keys).await?;
    let entries = keys.iter().filter_map(|key| cluster.get(key)).flat_map(|live| &live.entries);
    let webhook_namespaces =
        entries.filter_map(|entry| Some(&entry.client_config.service.as_ref()?.namespace));
    for namespace in webhook_namespaces.unique() {
        all.extend(workloads::by_pods(client, &["DaemonSet", "ReplicaSet"], namespace).await?);
    }
    Ok(all.into_iter().unique_by(Workload::shown).collect())
}

/// Wakes every workload that lacks pods and whose pods go through these configurations. Call it
/// once those webhooks work again.
pub async fn held_up(
    client: &Client,
    criteria: &Criteria,
    names: &BTreeSet<String>,
    notify: Notifier<'_>,
) {
    let finding = async {
        let snapshot = snapshot::load(client, &criteria.policy, Purpose::Repair, &|_| {}).await?;
        let all =
            workloads::by_pods(client, &["DaemonSet", "ReplicaSet", "StatefulSet"], "").await?;
        Ok::<_, ApiError>(analysis::held_up(&snapshot, criteria, names, all))
    };
    let asleep = match finding.await {
        Ok(asleep) => asleep,
        Err(error) => {
            return notify(Notice::Warning(&format!(
                "no workload was woken, so some may back off for up to 17 minutes: {error}"
            )));
        }
    };
    // Remove the annotation at once, so that nothing of ours stays on a tenant's workload.
    let wake = async |workload: &Workload| {
        let woken = workloads::annotate(client, workload, Some("now")).await;
        (workload.shown(), woken.and(workloads::annotate(client, workload, None).await))
    };
    let results: Vec<_> = stream::iter(&asleep).map(wake).buffered(AT_ONCE).collect().await;
    let (woken, failed): (Vec<_>, Vec<_>) = results.iter().partition(|(_, result)| result.is_ok());
    if !woken.is_empty() {
        notify(Notice::Woke(&first_few(woken.iter().map(|(name, _)| name), 8)));
    }
    if let Some((_, Err(error))) = failed.first() {
        let names = first_few(failed.iter().map(|(name, _)| name), 8);
        notify(Notice::Warning(&format!("could not wake {names}: {error}")));
    }
}
