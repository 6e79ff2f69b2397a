//! Every replica's status, as it is stored in the cluster.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::error::Error;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::overview::{LiveCheck, Overview};
use super::problems::{Problem, Suggestions};
use crate::admin::Status;
use crate::admin::replicas::{Replica, disagreements};
use crate::audit::record::{Record, is_silent};
use crate::audit::{Listing, report};
use crate::config::Doctor;
use crate::k8s::snapshot::{Progress, Purpose};
use crate::k8s::{Access, list_configurations};
use crate::model::conditions::has_condition;
use crate::model::stage::Stage;
use crate::model::twin_state::TwinState;
use crate::model::{Configuration, Configurations, annotations};
use crate::operations::doctor::{self, Options, Via};
use crate::operations::guards::{self, StoredState};

pub struct Stored {
    /// Those that run come first, and then the one that was heard from last.
    pub replicas: Vec<ReplicaStatus>,
    pub ledger: Listing,
    /// Why the record cannot be read.
    pub record_error: Option<String>,
    /// Made only where no replica runs, since the stored facts are then old.
    pub live_check: Option<LiveCheck>,
    pub suggestions: Suggestions,
    pub now: Timestamp,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    pub pod: String,
    pub state: ReplicaState,
    pub seen: Timestamp,
    pub age_seconds: i64,
    pub abridged: bool,
    pub status: Option<Status>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::AsRefStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ReplicaState {
    Running,
    Silent,
    Stopped,
}

impl Stored {
    pub async fn read(
        access: &Access,
        guard: Option<&str>,
        namespace: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<Self, Box<dyn Error>> {
        let client = access.connect().await?;
        let guard_id = guards::resolve(&client, guard, namespace).await?;
        let has_status = |state: &StoredState| !state.replicas.is_empty();
        let mut state = guards::read(&client, &guard_id).await?;
        // A replica is ready, and `helm install --wait` returns, before its first status is stored.
        if !has_status(&state)
            && (state.has_status_map || guards::has_started(&client, &guard_id).await)
        {
            progress("waiting for the guard's first status");
            state = guards::read_until(&client, &guard_id, has_status).await?;
        }
        let StoredState { record, replicas, now, .. } = state;
        let record_error = record.as_ref().err().map(|error| {
            format!("{} cannot be read: {error}", guard_id.shown(&guard_id.record_name()))
        });
        let record = record.ok().flatten();
        let replicas = replicas.into_iter();
        let mut replicas = Vec::from_iter(
            replicas.map(|(id, replica)| ReplicaStatus::of(&id, replica, record.as_ref(), now)),
        );
        replicas.sort_by_key(|replica| (replica.state, Reverse(replica.seen)));
        let is_alive = replicas.iter().any(ReplicaStatus::is_running);
        replicas.retain(|replica| !is_alive || replica.state != ReplicaState::Stopped);

        let defaults = Doctor::default();
        let criteria = doctor::criteria(None, defaults.expiry_window.0, access);
        let pods = "-l app.kubernetes.io/name=webhook-guard";
        let kubectl = |words: String| criteria.commands.kubectl(&guard_id.namespace, &words);
        let suggestions = Suggestions {
            list_guards: kubectl(format!("get pods {pods}")),
            inspect_guard: kubectl(format!("logs {pods} --prefix")),
            commands: criteria.commands.clone(),
        };
        let ledger = record.as_ref().map(|record| report::listing(record, Timestamp::MIN, now));
        let ledger = ledger.unwrap_or_default();
        let mut stored =
            Self { replicas, ledger, record_error, live_check: None, suggestions, now };
        if stored.views().is_empty() {
            let shown = guard_id.shown(&guard_id.status_name());
            return Err(if record.is_some() {
                format!("{shown} holds no status. Either `release --all` removed it, or the guard's pods have not started yet. `webhook-guard report` still shows past outages")
            } else {
                format!("{shown} holds no status that this release can read; if a guard runs under another name or namespace, give --guard and --namespace, and if it keeps no record, use `kubectl exec … -- webhook-guard status`. With no guard installed, use `webhook-guard doctor`")
            }
            .into());
        }
        if !is_alive {
            let timeout = defaults.timeout.0;
            let options = Options { via: Via::Auto, timeout, purpose: Purpose::Doctor, progress };
            let report = doctor::check_cluster(access, &criteria, &options).await.ok();
            let bypassed = bypassed(&list_configurations(&client).await.unwrap_or_default());
            stored.live_check = report.map(|report| LiveCheck {
                failing: report.broken(),
                bypassed,
                is_complete: report.complete,
            });
        }
        Ok(stored)
    }

    pub fn running(&self) -> impl Iterator<Item = &ReplicaStatus> {
        self.replicas.iter().filter(|replica| replica.is_running())
    }

    pub fn is_alive(&self) -> bool {
        self.running().next().is_some()
    }

    /// By pod: the status of each replica that runs or, where none does, the last that each stored.
    pub fn views(&self) -> Vec<(&str, &Status)> {
        let is_alive = self.is_alive();
        let replicas = self.replicas.iter().filter(|replica| !is_alive || replica.is_running());
        replicas
            .filter_map(|replica| Some((replica.pod.as_str(), replica.status.as_ref()?)))
            .collect()
    }

    pub fn overview(&self) -> Overview {
        let suggestions = &self.suggestions;
        if !self.is_alive() {
            return Overview::without_guard(self.live_check.as_ref(), suggestions);
        }
        let views = self.views();
        let statuses = Vec::from_iter(views.iter().map(|(_, status)| *status));
        let mut overview = Overview::of(&statuses, &self.ledger, suggestions, self.now);
        overview.problems.extend(self.record_error.iter().map(|error| {
            Problem::warning(
                format!("No bypass is shown, since {error}"),
                &suggestions.inspect_guard,
            )
        }));
        let unread = self.running().filter(|replica| replica.abridged || replica.status.is_none());
        overview.problems.extend(unread.map(|ReplicaStatus { pod, .. }| {
            let text = format!("The status of {pod} is too large to store whole, or is of another release. Run `kubectl exec` on that pod, with `webhook-guard status`.");
            Problem::warning(text, &suggestions.list_guards)
        }));
        let differences = disagreements(&views).into_iter();
        overview.notes.extend(differences.map(|line| format!("The replicas disagree on {line}.")));
        overview
    }
}

/// The names whose mutating and validating configurations both send all critical requests to a twin.
fn bypassed(cluster: &Configurations) -> BTreeSet<String> {
    let is_bypassed = |live: &Configuration| {
        live.entries.iter().any(has_condition)
            && TwinState::of(cluster, &live.key)
                .is_some_and(|twin| twin.position.stage != Stage::Resting)
    };
    let by_name = annotations::originals(cluster).into_group_map_by(|live| live.key.name.clone());
    let bypassed =
        by_name.into_iter().filter(|(_, both)| both.iter().all(|live| is_bypassed(live)));
    bypassed.map(|(name, _)| name).collect()
}

impl ReplicaStatus {
    fn of(id: &str, replica: Replica, record: Option<&Record>, now: Timestamp) -> Self {
        let run = record.iter().flat_map(|record| &record.runs).find(|run| run.id == id);
        let seen = replica.heartbeat.seen;
        let state = if run.is_some_and(|run| run.ended) {
            ReplicaState::Stopped
        } else if is_silent(run.map_or(seen, |run| run.seen), now) {
            ReplicaState::Silent
        } else {
            ReplicaState::Running
        };
        Self {
            pod: replica.heartbeat.pod,
            state,
            seen,
            age_seconds: now.duration_since(seen).as_secs(),
            abridged: replica.abridged,
            status: Status::deserialize(replica.status).ok(),
        }
    }

    fn is_running(&self) -> bool {
        self.state == ReplicaState::Running
    }
}
