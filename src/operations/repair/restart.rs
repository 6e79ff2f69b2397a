//! Replaces one pod that serves a stale certificate.

use std::time::Duration;

use kube::api::{DeleteParams, Preconditions};
use tokio::time::{Instant, sleep};

use super::{Error, Repair, Step};
use crate::admission::message;
use crate::analysis::Commands;
use crate::analysis::repair::{self, Restart, Served};
use crate::k8s::{api, snapshot, within};
use crate::model::{Endpoint, Place, ServiceBackend, ServiceRef};
use crate::operations::dry_runs;

/// For a pod's replacement to be ready.
const PATIENCE: Duration = Duration::from_secs(180);

/// The ready endpoints, each with its pod's UID. A StatefulSet's pod comes back under its old name.
type Ready = Vec<(String, Endpoint)>;

impl Repair {
    /// Why the pod's replacement might not be admitted.
    pub(super) async fn refusal(&self, restart: &Restart) -> Option<String> {
        let trying = async {
            let pod = dry_runs::pod_of(&self.client, &restart.owner).await?;
            dry_runs::admit(&self.client, &restart.creation, &pod).await
        };
        let error = trying.await.err().map(|error| error.quoted());
        obstacle(restart, error.as_deref(), &self.name, &self.criteria.commands)
    }

    /// Returns once the replacement serves a certificate that is trusted, or is the Secret's.
    pub(super) async fn restart(
        &self,
        restart: &Restart,
        notify: &mut impl FnMut(Step<'_>),
    ) -> Result<(), Error> {
        let Restart { service, pod, .. } = restart;
        if let Some(why) = self.refusal(restart).await {
            return Err(Error::Stopped(why));
        }
        let look = async || ready(&snapshot::backend(&self.client, service).await?, service);
        let before =
            look().await.ok_or(Error::Failed("its Service could not be read again".into()))?;
        let pods = api::of_resource(&self.client, "pods", &pod.namespace);
        let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let params = DeleteParams::default().preconditions(same_pod);
        within(api::LONG_CALL, pods.delete(&pod.name, &params)).await?;
        notify(Step::Deleted(pod));

        let deadline = Instant::now() + PATIENCE;
        let new = loop {
            match replacement(&pod.uid, &before, look().await.unwrap_or_default()) {
                Some(endpoint) => break Place::Endpoint(endpoint),
                None if Instant::now() > deadline => {
                    let why =
                        format!("no replacement was ready within {PATIENCE:?}; see its events");
                    return Err(Error::Stopped(why));
                }
                None => sleep(Duration::from_millis(500)).await,
            }
        };
        // With no readiness probe, a pod is ready before it listens.
        loop {
            let snapshot = self.look().await?;
            let mut callers = repair::callers(&snapshot, &self.name).into_iter();
            let why = match callers
                .find_map(|targets| repair::served(&snapshot, &targets).remove(&new))
            {
                Some(Served { leaf, problem: Some((why, _)) }) if leaf != restart.expected => {
                    format!("is not trusted either: {why}")
                }
                Some(_) => return Ok(()),
                None if Instant::now() > deadline => "shows no certificate".into(),
                None => {
                    sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            return Err(Error::Stopped(format!("its replacement, {new}, {why}")));
        }
    }
}

/// `error` is how the dry run of the replacement ended.
fn obstacle(
    restart: &Restart,
    error: Option<&str>,
    name: &str,
    commands: &Commands,
) -> Option<String> {
    let gate = restart.last_of.as_deref();
    let rescue = commands.rescue([gate.unwrap_or(name)], &Default::default());
    let why = match (error, gate) {
        (None, None) => return None,
        // That dry run was answered by the very pod that would be deleted.
        (None, Some(gate)) => format!(
            "it is the last that answers for {gate}, which would then refuse its replacement. Let that through first, and run this again:\n  {rescue}"
        ),
        (Some(error), _) if message::is_failed_call(error) => format!(
            "a dry run of its replacement failed: {error}. Let it through first, and run this again:\n  {rescue}"
        ),
        (Some(error), _) => format!("a dry run of its replacement failed: {error}"),
    };
    Some(format!("pod {} is stale, but {why}", restart.pod.path()))
}

fn ready(backend: &ServiceBackend, service: &ServiceRef) -> Option<Ready> {
    let with_uid = |endpoint: Endpoint| {
        let (_, name) = endpoint.pod.as_ref()?;
        let pod = backend.pods.iter().flatten().find(|pod| pod.metadata.name == *name)?;
        Some((pod.metadata.uid.clone(), endpoint))
    };
    Some(backend.ready_endpoints(service)?.into_iter().filter_map(with_uid).collect())
}

/// A new endpoint, once the deleted pod is no longer one.
fn replacement(deleted: &str, before: &Ready, mut now: Ready) -> Option<Endpoint> {
    if now.iter().any(|(uid, _)| uid == deleted) {
        return None;
    }
    now.retain(|(uid, _)| before.iter().all(|(old, _)| old != uid));
    now.pop().map(|(_, endpoint)| endpoint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replacement_is_a_new_pod_and_counts_only_once_the_old_one_has_gone() {
        let ready = |uids: &[&str]| -> Ready {
            let endpoint = |uid: &str| Endpoint {
                address: ([10, 0, 0, 1], 443).into(),
                pod: Some(("hooks".into(), uid.into())),
            };
            uids.iter().map(|uid| ((*uid).into(), endpoint(uid))).collect()
        };
        let found = |now| {
            replacement("a", &ready(&["a", "b"]), ready(now))
                .map(|endpoint| endpoint.pod.unwrap().1)
        };
        let seen = [&["a", "b", "c"][..], &["b"], &["c", "b"]].map(found);
        assert_eq!(seen, [None, None, Some("c".into())]);
    }
}
