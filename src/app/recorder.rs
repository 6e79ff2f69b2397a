//! Copies this replica's ledger, outages and status into the cluster, off the request path.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::faults::{Down, FaultWatch};
use crate::admin::replicas::Replica;
use crate::admin::{Guard, RecordStatus};
use crate::audit::Listing;
use crate::audit::outages::Fault;
use crate::audit::record::{LIVENESS_INTERVAL, Liveness, Record, Run, earlier};
use crate::audit::store::Stored;
use crate::audit::store::{self, GuardId, OwnWrites};
use crate::clock;
use crate::config::{Cluster, Recording};
use crate::k8s::{ApiError, api, events, list_configurations};
use crate::task::{self, Task};

pub struct Recorder {
    pub settings: Mutex<Recording>,
    guard: Arc<Guard>,
    client: Client,
    guard_id: GuardId,
    /// This process's part of the record, except for its bypasses, which are in the ledger.
    run: Mutex<Run>,
    /// The last liveness update of each replica that has gone silent.
    silent: Mutex<BTreeMap<String, Liveness>>,
    /// The earliest start of the next write, to either ConfigMap.
    next_turn: Mutex<Instant>,
    has_news: Notify,
}

const PACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(500);
/// The time allowed for the last write. It must fit in the pod's grace period.
const LAST_WRITE: Duration = Duration::from_secs(12);

impl Recorder {
    pub fn new(guard: Arc<Guard>, client: Client, cluster: &Cluster, id: String) -> Self {
        let guard_id =
            GuardId { guard: cluster.name.clone(), namespace: cluster.namespace.clone() };
        guard
            .proxy
            .bypasses
            .own_writes
            .store(Some(Arc::new(OwnWrites { guard_id: guard_id.clone(), user: None })));
        let run = Run { id, pod: events::instance(), ..Run::default() }.into();
        let next_turn = Instant::now().into();
        Self {
            settings: cluster.record.into(),
            guard,
            client,
            guard_id,
            run,
            silent: Mutex::default(),
            next_turn,
            has_news: Notify::new(),
        }
    }

    /// Starts a task for each job, so that a write which hangs in admission delays no other.
    pub fn start(self: &Arc<Self>) -> [Task; 5] {
        [
            task::spawn("outages", self.clone().watch_outages()),
            task::spawn("record", self.clone().keep_record()),
            task::spawn("stored status", self.clone().keep_status()),
            task::spawn("Events on rechecks", self.clone().raise_flags()),
            task::spawn("own user", self.clone().learn_user()),
        ]
    }

    /// Makes the last write. Call it after the last request has been answered and the tasks have
    /// been dropped.
    pub async fn finish(&self) {
        if !self.is_on() {
            return;
        }
        self.run.lock().ended = true;
        // The dropped tasks may have booked turns that they will not take.
        let booked = *self.next_turn.lock();
        *self.next_turn.lock() = booked.min(Instant::now() + PACE);
        let saving = async {
            self.take_turn().await;
            self.save().await.map_err(|error| error.to_string())
        };
        if let Err(error) =
            timeout(LAST_WRITE, saving).await.unwrap_or(Err("the apiserver did not answer".into()))
        {
            tracing::error!(
                error,
                "the record may lack this replica's last bypasses; this log has them"
            );
        }
    }

    fn is_on(&self) -> bool {
        self.settings.lock().enabled && self.run.lock().started != Timestamp::default()
    }

    fn revision(&self) -> u64 {
        self.run.lock().revision + self.guard.proxy.bypasses.changes()
    }

    async fn take_turn(&self) {
        let turn = {
            let mut next = self.next_turn.lock();
            let turn = Instant::now().max(*next);
            *next = turn + PACE;
            turn
        };
        sleep_until(turn).await;
    }

    async fn watch_outages(self: Arc<Self>) -> Infallible {
        while !self.guard.is_ready() {
            sleep(TICK / 10).await;
        }
        let started = clock::now();
        self.run.lock().started = started;
        let mut watch = FaultWatch::new(started);
        loop {
            if self.observe(&mut watch) {
                self.has_news.notify_one();
            }
            sleep(2 * TICK).await;
        }
    }

    /// Says whether an outage has begun, changed or ended, or the run has ended.
    fn observe(&self, watch: &mut FaultWatch) -> bool {
        let backends = self.guard.proxy.router.backends();
        let now = clock::now();
        let down = backends.iter().filter_map(|backend| {
            let (failure, since) = backend.fault()?;
            Some(Down { route: backend.route().name.clone(), failure, since })
        });
        let routes = backends.iter().map(|backend| backend.route());
        let servers =
            routes.map(|route| (route.name.clone(), route.webhook.authority.clone())).collect();
        let down = down.collect();
        let cluster = self.guard.cluster.lock();
        let Some(cluster) = &*cluster else { return false };
        let unreached = watch.unreached(cluster, now).map(|since| Fault::span("", since));
        let gap = |name: &String, since| Fault::span(name, since);
        let failed_open = cluster.gaps.failed_open.iter().map(|(name, since)| gap(name, *since));
        let copied = cluster.gaps.copied.iter().map(|policy| gap(policy, earlier(now, 2 * TICK)));
        // An uninstall takes away the right to write before it stops the replica. So the run ends
        // as soon as `release --all` has left it nothing to bypass.
        let mut routes = backends.iter().map(|backend| backend.route());
        let has_static_route =
            routes.any(|route| route.name.phase().is_none() && !route.mounts.is_empty());
        let has_ended = cluster.released && !cluster.has_twins && !has_static_route;
        let mut run = self.run.lock();
        let has_changed =
            run.outages.observe(FaultWatch::webhooks(down, &servers, cluster, now), now)
                | run.unreached.observe(unreached.into_iter().collect(), now)
                | run.failed_open.observe(failed_open.collect(), now)
                | run.copied.observe(copied.collect(), now)
                | (run.ended != has_ended);
        run.ended = has_ended;
        run.revision += u64::from(has_changed);
        has_changed
    }

    async fn keep_record(self: Arc<Self>) -> Infallible {
        // What the record is known to hold, and when that was seen.
        let mut saved = None;
        loop {
            sleep(TICK).await;
            if !self.is_on() {
                *self.guard.record.lock() = None;
                saved = None;
                continue;
            }
            let is_same = saved.is_some_and(|(held, _)| held == self.revision());
            // Looking again shows whether someone has deleted or damaged it.
            let gap = if self.silent.lock().is_empty() {
                2 * LIVENESS_INTERVAL
            } else {
                LIVENESS_INTERVAL
            };
            if is_same && saved.is_some_and(|(_, at): (u64, Instant)| at.elapsed() < gap) {
                continue;
            }
            self.take_turn().await;
            let held = self.revision();
            let result = self.save().await;
            saved = result.is_ok().then(|| (held, Instant::now()));
            self.publish(result);
        }
    }

    async fn save(&self) -> Result<Record, store::Error> {
        // Read the revision before the ledger, so that a change in between is saved again later.
        let revision = self.revision();
        let Listing { bypasses, dropped } = self.guard.proxy.bypasses.list();
        let now = clock::now();
        let silent = self.silent.lock().clone();
        let own = Run { seen: now, revision, bypasses, dropped, ..self.run.lock().clone() };
        let cutoff = earlier(now, self.settings.lock().retention.0);
        let was_saved = self.guard.record.lock().iter().any(|status| status.saved_at.is_some());
        let refresh = |record: &mut Record| {
            if was_saved && record.runs.iter().all(|run| run.id != own.id) {
                record.lost = Some(now);
            }
            record.refresh(own.clone(), &silent, cutoff)
        };
        let record = self.guard_id.update_record(&self.client, refresh).await?;
        // A guard that takes a twin over ends its rescue.
        if record.rescues.iter().any(|rescue| rescue.to.is_none()) && !own.ended {
            let cluster = list_configurations(&self.client).await?;
            if record.rescues.iter().any(|rescue| {
                rescue.to.is_none() && !store::rescued(&cluster).contains_key(&rescue.webhook)
            }) {
                self.take_turn().await;
                self.guard_id.note_rescues(&self.client, &cluster, now, None).await?;
            }
        }
        Ok(record)
    }

    fn publish(&self, result: Result<Record, store::Error>) {
        let mut status = self.guard.record.lock();
        let now = clock::now();
        let status: &mut RecordStatus = status.get_or_insert_default();
        let shown = self.guard_id.shown(&self.guard_id.record_name());
        let problem = result
            .as_ref()
            .err()
            .map(|error| format!("the record, {shown}, cannot be written: {error}"));
        if problem.is_some() && status.problem.is_none() {
            tracing::warn!(problem, "bypasses stay in memory and in this log until it can");
            self.has_news.notify_one();
        }
        status.problem = problem;
        if let Ok(record) = result {
            status.saved_at = Some(now);
            status.lost_rechecks = record.lost_rechecks(now);
        }
    }

    async fn keep_status(self: Arc<Self>) -> Infallible {
        let mut room = None;
        loop {
            sleep(TICK).await;
            // After `release --all`, a new status would be left behind in the cluster.
            if !self.is_on() || self.guard.cluster.lock().iter().any(|cluster| cluster.released) {
                continue;
            }
            // Wait one more tick, so that the record gets its turn first.
            sleep(TICK).await;
            self.take_turn().await;
            let began = Instant::now();
            match self.save_status(room.take()).await {
                Err(ApiError::Conflict(_) | ApiError::NotFound(_)) => continue,
                Err(error) => tracing::debug!(%error, "the status was not stored"),
                Ok(left) => room = Some(left),
            }
            let _ = timeout(
                (LIVENESS_INTERVAL - 2 * PACE).saturating_sub(began.elapsed()),
                self.has_news.notified(),
            )
            .await;
        }
    }

    /// `room` is what the last write left for this replica's status.
    async fn save_status(&self, room: Option<usize>) -> Result<usize, ApiError> {
        let Run { id, pod, started, .. } = self.run.lock().clone();
        let (room, absent) = match room {
            Some(room) => (room, None),
            None => {
                let stored = self.guard_id.read(&self.client, self.guard_id.status_name()).await?;
                let absent = (!stored.exists()).then(|| stored.clone());
                (self.prune(stored, &id).await?, absent)
            }
        };
        let status = self.guard.status();
        let unsaved = status
            .record
            .as_ref()
            .filter(|record| record.problem.is_some())
            .map(|record| record.saved_at.unwrap_or(started));
        let text = Replica::encode(&Liveness { pod, seen: clock::now(), unsaved }, status, room);
        if let Some(mut stored) = absent {
            stored.data.insert(id, text);
            return stored.write(&self.client).await.map(|()| room);
        }
        let stored = self.guard_id.patch_status(&self.client, json!({&id: text}), None).await?;
        self.prune(stored, &id).await
    }

    /// Prunes the status of silent replicas, and returns how many bytes are left for this one.
    async fn prune(&self, mut stored: Stored, own_id: &str) -> Result<usize, ApiError> {
        stored.data.remove(own_id);
        let before = stored.data.clone();
        *self.silent.lock() = Replica::prune(&mut stored.data, clock::now());
        let changed = before.iter().filter(|(id, text)| stored.data.get(*id) != Some(text));
        let changes = BTreeMap::from_iter(changed.map(|(id, _)| (id, stored.data.get(id))));
        if !changes.is_empty() {
            self.guard_id.patch_status(&self.client, json!(changes), Some(&stored)).await?;
        }
        Ok(stored.room())
    }

    async fn raise_flags(self: Arc<Self>) -> Infallible {
        loop {
            sleep(2 * TICK).await;
            for flag in self.guard.proxy.bypasses.flags.take() {
                let problem = flag
                    .raise(&self.client)
                    .await
                    .err()
                    .map(|error| format!("an Event about a recheck was not raised: {error}"));
                if let Some(problem) = &problem {
                    tracing::warn!(
                        problem,
                        "`webhook-guard report` still shows the webhook's answer"
                    );
                }
                if let Some(status) = &mut *self.guard.record.lock() {
                    status.event_problem = problem.clone();
                }
            }
        }
    }

    /// Learns the guard's own user name, so that anyone else's write to the record is traced.
    async fn learn_user(self: Arc<Self>) -> Infallible {
        loop {
            if let Some(user) = api::own_user(&self.client).await {
                let own = OwnWrites { guard_id: self.guard_id.clone(), user: Some(user) };
                self.guard.proxy.bypasses.own_writes.store(Some(Arc::new(own)));
                return std::future::pending().await;
            }
            sleep(LIVENESS_INTERVAL).await;
        }
    }
}
