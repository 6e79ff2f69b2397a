//! Which guard's record a command means, and what it finds there.

use std::collections::BTreeMap;
use std::time::Duration;

use http::HeaderValue;
use http::header::DATE;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use tokio::time::{Instant, sleep};

use super::{Notice, Notifier};
use crate::admin::replicas::Replica;
use crate::audit::record::{Liveness, Record, RescueInvocation};
use crate::audit::store::{self, GuardId};
use crate::clock;
use crate::config::Cluster;
use crate::controller::session::Session;
use crate::k8s::{ApiError, list_configurations, within};
use crate::model::annotations::Canary;
use crate::model::installation::Installation;
use crate::model::{Configurations, Key};

pub struct StoredState {
    /// With the replicas' latest liveness.
    pub record: Result<Option<Record>, store::Error>,
    /// By run.
    pub replicas: BTreeMap<String, Replica>,
    /// The status ConfigMap exists, as it does from the moment that Helm installs the guard.
    pub has_status_map: bool,
    /// By this cluster's apiserver.
    pub now: Timestamp,
}

impl StoredState {
    /// Whether the record has a run that is still going on.
    pub fn has_live_run(&self) -> bool {
        let mut runs = self.record.iter().flatten().flat_map(|record| &record.runs);
        runs.any(|run| run.is_alive(self.now))
    }
}

/// A dead webhook that was not rescued may hang the write, and `rescue` must not wait for that.
const NOTE_LIMIT: Duration = Duration::from_secs(5);
/// How long to wait for a running replica's next write.
const REPLICA_WRITE_LIMIT: Duration = Duration::from_secs(10);

/// Finds the guard that is meant. It goes by the guard's own webhook configuration, which only an
/// administrator can write; anyone could label a ConfigMap.
pub async fn resolve(
    client: &Client,
    guard: Option<&str>,
    namespace: Option<&str>,
) -> Result<GuardId, String> {
    let cluster = match list_configurations(client).await {
        Err(ApiError::Forbidden(_)) => Configurations::new(),
        result => result.map_err(|error| error.to_string())?,
    };
    match &guard_ids(&cluster, guard, namespace)[..] {
        [guard_id] => Ok(guard_id.clone()),
        all => Err(several_guards(all.iter().map(|guard_id| &guard_id.guard))),
    }
}

pub fn several_guards<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names = names.into_iter().join(", ");
    format!("this cluster has several guards; choose one with --guard: {names}")
}

/// The guards in the cluster that match. If there are none, it returns the default name and
/// namespace.
pub fn guard_ids(
    cluster: &Configurations,
    guard: Option<&str>,
    namespace: Option<&str>,
) -> Vec<GuardId> {
    let all = Canary::all(cluster)
        .map(|(canary, _)| GuardId { guard: canary.guard, namespace: canary.namespace });
    // Where the canary was deleted, a condition may still name the guard.
    let asked = cluster.values().flat_map(|live| &live.entries).flat_map(Installation::all_in);
    let all = all.chain(asked.map(|installation| GuardId {
        guard: installation.guard,
        namespace: installation.namespace,
    }));
    let mut guard_ids = Vec::from_iter(all.unique_by(|id| id.guard.clone()).filter(|id| {
        guard.is_none_or(|guard| guard == id.guard)
            && namespace.is_none_or(|namespace| namespace == id.namespace)
    }));
    if guard_ids.is_empty() {
        let default = Cluster::default();
        guard_ids.push(GuardId {
            guard: guard.map_or(default.name, Into::into),
            namespace: namespace.map_or(default.namespace, Into::into),
        });
    }
    guard_ids
}

pub async fn read(client: &Client, guard_id: &GuardId) -> Result<StoredState, ApiError> {
    let (mut record, status, now) = tokio::join!(
        guard_id.read_record(client),
        guard_id.read(client, guard_id.status_name()),
        apiserver_time(client)
    );
    let status = status?;
    let stored = Replica::all(&status.data).into_iter();
    let replicas = BTreeMap::from_iter(stored.map(|(id, replica)| (id, replica.unpacked())));
    if let Ok(Some(record)) = &mut record {
        record.note_seen(&liveness(&replicas));
    }
    Ok(StoredState { record, replicas, has_status_map: status.exists(), now })
}

/// Waits for something that a running replica is about to write. If none does, this returns the
/// state as it is.
pub async fn read_until(
    client: &Client,
    guard_id: &GuardId,
    is_written: impl Fn(&StoredState) -> bool,
) -> Result<StoredState, ApiError> {
    let deadline = Instant::now() + REPLICA_WRITE_LIMIT;
    loop {
        let stored = read(client, guard_id).await?;
        if is_written(&stored) || Instant::now() >= deadline {
            return Ok(stored);
        }
        sleep(Duration::from_millis(250)).await;
    }
}

/// Whether this guard has started, and `release --all` has not stopped it since.
pub async fn has_started(client: &Client, guard_id: &GuardId) -> bool {
    let cluster = list_configurations(client).await.unwrap_or_default();
    Canary::all(&cluster).any(|(canary, _)| canary.guard == guard_id.guard && !canary.released)
}

fn liveness(replicas: &BTreeMap<String, Replica>) -> BTreeMap<String, Liveness> {
    replicas.iter().map(|(id, replica)| (id.clone(), replica.heartbeat.clone())).collect()
}

/// Notes `release --all` in the record.
pub async fn note_release(
    client: &Client,
    guard_id: &GuardId,
    found_canary: bool,
) -> Result<(), store::Error> {
    let status = guard_id.read(client, guard_id.status_name()).await;
    let replicas = status.map(|status| Replica::all(&status.data)).unwrap_or_default();
    let change = |record: &mut Record| {
        record.note_release(&liveness(&replicas), found_canary, clock::now());
        !record.runs.is_empty()
    };
    guard_id.update_record(client, change).await.map(drop)
}

/// Asks this cluster for its time. `clock::now` follows whichever apiserver answered last, which
/// may be another cluster's.
async fn apiserver_time(client: &Client) -> Timestamp {
    let answer = within(10, async {
        let request = http::Request::get("/version").body(Vec::new().into());
        client.send(request.map_err(kube::Error::HttpError)?).await
    });
    let date = answer.await.ok().and_then(|answer| answer.headers().get(DATE).cloned());
    clock::by_header(date.as_ref().map(HeaderValue::as_bytes))
}

/// Notes in the record which rescues are in force, so that `report` can name their spans.
pub async fn note_rescues(
    session: &Session,
    from: Timestamp,
    request: Option<(&RescueInvocation, &[Key])>,
    notify: Notifier<'_>,
) {
    if session.is_dry_run {
        return;
    }
    for guard_id in &guard_ids(&session.cluster, None, None) {
        let noting = tokio::time::timeout(
            NOTE_LIMIT,
            guard_id.note_rescues(&session.client, &session.cluster, from, request),
        );
        let why = match noting.await {
            Ok(Ok(())) => continue,
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {NOTE_LIMIT:?}"),
        };
        let shown = guard_id.shown(&guard_id.record_name());
        notify(Notice::Note(&format!(
            "`report` will not know when a rescue began or ended, since {shown} cannot be written: {why}"
        )));
    }
}
