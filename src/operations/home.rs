//! Which guard's record a command means, and what it finds there.

use std::collections::BTreeMap;
use std::time::Duration;

use http::HeaderValue;
use http::header::DATE;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;

use super::{Notice, Tell};
use crate::admin::replicas::Replica;
use crate::audit::record::{Asked, Record};
use crate::audit::store::{self, Home};
use crate::clock;
use crate::config::Cluster;
use crate::controller::session::Session;
use crate::k8s::{ApiError, list_configurations, within};
use crate::model::annotations::Canary;
use crate::model::installation::Installation;
use crate::model::{Configurations, Key};

pub struct Found {
    /// With the replicas' latest heartbeats.
    pub record: Result<Option<Record>, store::Error>,
    /// By run.
    pub replicas: BTreeMap<String, Replica>,
    /// By this cluster's apiserver.
    pub now: Timestamp,
}

/// A dead webhook that was not rescued may hang the write, and `rescue` must not wait for that.
const NOTE_LIMIT: Duration = Duration::from_secs(5);

/// A canary names its guard, and only an administrator can write one. Anyone could label a ConfigMap.
pub async fn resolve(
    client: &Client,
    guard: Option<&str>,
    namespace: Option<&str>,
) -> Result<Home, String> {
    let cluster = match list_configurations(client).await {
        Err(ApiError::Forbidden(_)) => Configurations::new(),
        result => result.map_err(|error| error.to_string())?,
    };
    match &homes(&cluster, guard, namespace)[..] {
        [home] => Ok(home.clone()),
        all => Err(several_guards(all.iter().map(|home| &home.guard))),
    }
}

pub fn several_guards<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names = names.into_iter().join(", ");
    format!("this cluster has several guards; choose one with --guard: {names}")
}

/// Those of the guards in the cluster; where there is none, the one that a guard would have by default.
pub fn homes(cluster: &Configurations, guard: Option<&str>, namespace: Option<&str>) -> Vec<Home> {
    let all = Canary::all(cluster).map(|(it, _)| Home { guard: it.guard, namespace: it.namespace });
    // Where the canary was deleted, a condition may still name the guard.
    let asked = cluster.values().flat_map(|live| &live.entries).flat_map(Installation::all_in);
    let all = all.chain(asked.map(|it| Home { guard: it.guard, namespace: it.namespace }));
    let mut homes = Vec::from_iter(all.unique_by(|it| it.guard.clone()).filter(|it| {
        guard.is_none_or(|guard| guard == it.guard)
            && namespace.is_none_or(|namespace| namespace == it.namespace)
    }));
    if homes.is_empty() {
        let default = Cluster::default();
        homes.push(Home {
            guard: guard.map_or(default.name, Into::into),
            namespace: namespace.map_or(default.namespace, Into::into),
        });
    }
    homes
}

pub async fn read(client: &Client, home: &Home) -> Result<Found, ApiError> {
    let (mut record, status, now) = tokio::join!(
        home.read_record(client),
        home.read(client, home.status_name()),
        apiserver_time(client)
    );
    let stored = Replica::all(&status?.data).into_iter();
    let replicas = BTreeMap::from_iter(stored.map(|(id, replica)| (id, replica.unpacked())));
    if let Ok(Some(record)) = &mut record {
        record.note_seen(
            &replicas.iter().map(|(id, it)| (id.clone(), it.heartbeat.clone())).collect(),
        );
    }
    Ok(Found { record, replicas, now })
}

/// `clock::now` follows whichever apiserver answered last, and a fleet has many.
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
    request: Option<(&Asked, &[Key])>,
    tell: Tell<'_>,
) {
    for home in homes(&session.cluster, None, None).iter().filter(|_| !session.is_dry_run) {
        let noting = tokio::time::timeout(
            NOTE_LIMIT,
            home.note_rescues(&session.client, &session.cluster, from, request),
        );
        let why = match noting.await {
            Ok(Ok(())) => continue,
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {NOTE_LIMIT:?}"),
        };
        let shown = home.shown(&home.record_name());
        tell(Notice::Note(&format!(
            "`report` will not know when a rescue began or ended, since {shown} cannot be written: {why}"
        )));
    }
}
