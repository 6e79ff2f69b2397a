//! Each replica's status as it is stored, and what several of them disagree on. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Status;
use crate::audit::DenialLoop;
use crate::audit::record::{Heartbeat, earlier, is_silent};

/// One key of the status ConfigMap, which is its run's id.
#[derive(Serialize, Deserialize)]
pub struct Replica {
    #[serde(flatten)]
    pub heartbeat: Heartbeat,
    /// As `/status` has it. It stays JSON, since replicas of two releases share the ConfigMap.
    pub status: serde_json::Value,
    /// Routes and configurations with nothing wrong were left out, for lack of room.
    #[serde(default)]
    pub abridged: bool,
}

/// Leaves room for two old replicas and two new ones.
const MAX_BYTES: usize = 240 << 10;
/// How long a silent replica's last heartbeat is kept, for the record to take it in.
const KEPT: Duration = Duration::from_mins(10);

impl Replica {
    /// Its text, in at most `room` bytes if that can be done.
    pub fn encode(heartbeat: &Heartbeat, mut status: Status, room: usize) -> String {
        let text = |status: Option<&Status>, abridged| {
            let status = serde_json::to_value(status).unwrap_or_default();
            serde_json::to_string(&Self { heartbeat: heartbeat.clone(), status, abridged })
                .unwrap_or_default()
        };
        let fits = |text: &String| text.len() <= room.min(MAX_BYTES);
        status.denial_loops.iter_mut().for_each(DenialLoop::forget_text);
        status.routes.iter_mut().for_each(|route| route.certificate.chain.clear());
        if let Some(whole) = Some(text(Some(&status), false)).filter(fits) {
            return whole;
        }
        status.routes.retain(|it| !it.healthy || it.certificate.problem.is_some());
        status.denial_loops.truncate(10);
        if let Some(cluster) = &mut status.cluster {
            cluster.apiserver.retain(|it| it.cause.is_some());
            cluster.protection.retain(|it| !it.is_fine() || it.engaged || !it.warnings.is_empty());
        }
        Some(text(Some(&status), true)).filter(fits).unwrap_or_else(|| text(None, true))
    }

    pub fn all(data: &BTreeMap<String, String>) -> BTreeMap<String, Self> {
        data.iter()
            .filter_map(|(id, text)| Some((id.clone(), serde_json::from_str(text).ok()?)))
            .collect()
    }

    /// Makes room for the living. Returns each silent one's last heartbeat.
    pub fn prune(
        data: &mut BTreeMap<String, String>,
        now: Timestamp,
    ) -> BTreeMap<String, Heartbeat> {
        let mut silent = BTreeMap::new();
        for (id, replica) in
            Self::all(data).into_iter().filter(|(_, it)| is_silent(it.heartbeat.seen, now))
        {
            silent.insert(id.clone(), replica.heartbeat.clone());
            data.remove(&id);
            let brief = Self { status: serde_json::Value::Null, ..replica };
            data.extend(
                serde_json::to_string(&brief)
                    .ok()
                    .filter(|_| brief.heartbeat.seen >= earlier(now, KEPT))
                    .map(|text| (id, text)),
            );
        }
        silent
    }
}

/// A line for each thing that the replicas, given by name, do not see alike.
pub fn disagreements(replicas: &[(&str, &Status)]) -> Vec<String> {
    let mut views = BTreeMap::<String, Vec<(String, &str)>>::new();
    for (pod, status) in replicas {
        for (what, view) in facts(status) {
            views.entry(what).or_default().push((view, pod));
        }
    }
    let differing =
        views.into_iter().filter(|(_, views)| !views.iter().map(|it| &it.0).all_equal());
    let line = |(what, views): (String, Vec<(String, &str)>)| {
        format!(
            "{what}: {}",
            views.iter().map(|(view, pod)| format!("{view} for {pod}")).join("; ")
        )
    };
    differing.map(line).collect()
}

fn facts(status: &Status) -> Vec<(String, String)> {
    let either = |holds: bool, yes: &str, no: &str| if holds { yes } else { no }.to_owned();
    let overrides = status.overrides.iter().map(|it| &it.name).join(", ");
    let mut facts = vec![
        ("the version".into(), status.version.clone()),
        ("the config".into(), either(status.config_problems.is_empty(), "in force", "not usable")),
        ("the overrides".into(), either(overrides.is_empty(), "none", &overrides)),
    ];
    facts
        .extend(status.routes.iter().map(|it| (it.name.clone(), either(it.healthy, "up", "DOWN"))));
    if let Some(cluster) = &status.cluster {
        facts.extend(
            cluster.reachable.map(|it| ("the canary".into(), either(it, "comes back", "is lost"))),
        );
        facts.extend(cluster.protection.iter().map(|it| {
            let kind = it.kind.map_or("missing", |kind| kind.as_str());
            (format!("{} ({kind})", it.configuration), it.state.as_ref().into())
        }));
    }
    facts
}
