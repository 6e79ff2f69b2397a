//! `status` through the apiserver: every replica's stored status, and the record's bypasses.

use std::cmp::Reverse;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::text::{self, ago};
use crate::admin::Status;
use crate::admin::replicas::{Replica, disagreements};
use crate::audit::record::{Liveness, Record, is_silent};
use crate::audit::{Listing, report};
use crate::cli::CommandResult;
use crate::cli::guard_args::GuardArgs;
use crate::cli::output::{Format, labelled, say, say_json, titled};
use crate::clock;
use crate::k8s::Access;
use crate::operations::guards::{self, StoredState};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Shown {
    pod: String,
    state: State,
    seen: Timestamp,
    age_seconds: i64,
    abridged: bool,
    status: Option<Status>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::AsRefStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum State {
    Running,
    Silent,
    Stopped,
}

pub async fn run(access: &Access, which: &GuardArgs, format: Format) -> CommandResult {
    let client = access.connect().await?;
    let home = which.resolve(&client).await?;
    let StoredState { record, replicas } = guards::read(&client, &home).await?;
    let now = clock::now();
    let stored = record.as_ref().ok().and_then(Option::as_ref);
    let mut replicas =
        Vec::from_iter(replicas.into_iter().map(|(id, it)| Shown::of(&id, it, stored, now)));
    replicas.sort_by_key(|it| (it.state, Reverse(it.seen)));
    let is_alive = replicas.iter().any(|it| it.state == State::Running);
    replicas.retain(|it| !is_alive || it.state != State::Stopped);
    let speaking = replicas.iter().filter(|it| !is_alive || it.state == State::Running);
    let views =
        Vec::from_iter(speaking.filter_map(|it| Some((it.pod.as_str(), it.status.as_ref()?))));
    let Some((_, latest)) = views.first() else {
        let shown = home.shown(&home.status_name());
        if stored.is_some() {
            return Err(format!("{shown} holds no status, as after `release --all`; `webhook-guard report` still reads the record").into());
        }
        return Err(format!("{shown} holds no status that this release can read; if a guard runs under another name or namespace, give --guard and --namespace, and if it keeps no record, use `kubectl exec … -- webhook-guard status`").into());
    };

    let mut problems = Vec::from_iter((!is_alive).then(|| {
        format!("NO replica of the guard is running, and all of the above is from {}. Meanwhile, critical requests skip any webhook that has a twin, and standby does not engage.\nCure: look at the guard's pods in {}", ago(replicas[0].seen), home.namespace)
    }));
    problems.extend(views.iter().flat_map(|(_, it)| text::problems(it)).unique());
    problems.extend(record.as_ref().err().map(|error| {
        format!(
            "No bypass is shown, since {} cannot be read: {error}",
            home.shown(&home.record_name())
        )
    }));
    let mute = replicas
        .iter()
        .filter(|it| it.state == State::Running && (it.abridged || it.status.is_none()));
    problems.extend(mute.map(|it| format!("The status of {} is too large to store whole, or is of another release.\nCure: run `kubectl exec … -- webhook-guard status` for that pod", it.pod)));
    let differences = disagreements(&views);
    let ledger =
        stored.map_or_else(Listing::default, |it| report::listing(it, Timestamp::MIN, now));

    if format == Format::Json {
        let mut json = serde_json::to_value(latest)?;
        json["ledger"] = serde_json::to_value(&ledger)?;
        json["replicas"] = serde_json::to_value(&replicas)?;
        (json["disagreements"], json["problems"]) = (differences.into(), problems.into());
        say_json(&json)?;
        return Ok(true);
    }
    let row = |it: &Shown| [it.pod.clone(), it.state.as_ref().into(), ago(it.seen)];
    say(&format!("{}\n", titled(["REPLICA", "STATE", "FACTS FROM"], replicas.iter().map(row))));
    if !differences.is_empty() {
        let lines = differences.iter().map(|it| labelled("- ", it)).join("\n");
        say(&format!(
            "The replicas disagree, and the tables show the view of {}:\n{lines}\n",
            views[0].0
        ));
    }
    say(&text::render(latest, &ledger, &problems));
    Ok(true)
}

impl Shown {
    fn of(
        id: &str,
        Replica { heartbeat: Liveness { pod, seen, .. }, status, abridged, .. }: Replica,
        record: Option<&Record>,
        now: Timestamp,
    ) -> Self {
        let run = record.iter().flat_map(|it| &it.runs).find(|run| run.id == id);
        let state = match is_silent(run.map_or(seen, |run| run.seen), now) {
            _ if run.is_some_and(|run| run.ended) => State::Stopped,
            true => State::Silent,
            false => State::Running,
        };
        Self {
            pod,
            state,
            seen,
            age_seconds: now.duration_since(seen).as_secs(),
            abridged,
            status: Status::deserialize(status).ok(),
        }
    }
}
