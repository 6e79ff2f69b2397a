//! Each replica's status as it is stored, and what several of them disagree on. No I/O.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Status;
use crate::audit::DenialLoop;
use crate::audit::record::{Liveness, earlier, is_silent};
use crate::plan::State;

/// One key of the status ConfigMap, which is its run's id.
#[derive(Serialize, Deserialize)]
pub struct Replica {
    #[serde(flatten)]
    pub heartbeat: Liveness,
    /// As `/status` has it. It stays JSON, since replicas of two releases share the ConfigMap.
    pub status: serde_json::Value,
    /// Routes and configurations with nothing wrong were left out, for lack of room.
    #[serde(default)]
    pub abridged: bool,
    /// The whole status in gzip and base64, where it fits only so. A release that does not know this reads the abridged one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    packed: Option<String>,
}

/// Leaves room for two old replicas and two new ones.
const MAX_BYTES: usize = 240 << 10;
const MAX_UNPACKED_BYTES: u64 = 64 << 20;
/// How long a silent replica's last heartbeat is kept, for the record to take it in.
const KEPT: Duration = Duration::from_mins(10);

impl Replica {
    /// Its text, in at most `room` bytes if that can be done.
    pub fn encode(heartbeat: &Liveness, mut status: Status, room: usize) -> String {
        let text = |status: Option<&Status>, abridged, packed| {
            let status = serde_json::to_value(status).unwrap_or_default();
            serde_json::to_string(&Self { heartbeat: heartbeat.clone(), status, abridged, packed })
                .unwrap_or_default()
        };
        let fits = |text: &String| text.len() <= room.min(MAX_BYTES);
        status.denial_loops.iter_mut().for_each(DenialLoop::forget_text);
        status.routes.iter_mut().for_each(|route| route.certificate.chain.clear());
        if let Some(whole) = Some(text(Some(&status), false, None)).filter(fits) {
            return whole;
        }
        let packed = pack(&status);
        status.routes.retain(|route| !route.healthy || route.certificate.problem.is_some());
        status.denial_loops.truncate(10);
        if let Some(cluster) = &mut status.cluster {
            cluster.apiserver.retain(|view| view.cause.is_some());
            cluster.protection.retain(|protection| {
                !protection.is_fine()
                    || protection.engaged
                    || protection.lifeline == Some(false)
                    || !protection.warnings.is_empty()
            });
        }
        let forms = [(Some(&status), packed.clone()), (None, packed), (Some(&status), None)];
        let mut texts = forms.into_iter().map(|(status, packed)| text(status, true, packed));
        texts.find(fits).unwrap_or_else(|| text(None, true, None))
    }

    pub fn all(data: &BTreeMap<String, String>) -> BTreeMap<String, Self> {
        data.iter()
            .filter_map(|(id, text)| Some((id.clone(), serde_json::from_str(text).ok()?)))
            .collect()
    }

    /// With its whole status, where that was packed.
    pub fn unpacked(self) -> Self {
        match self.packed.as_deref().and_then(unpack) {
            Some(status) => Self { status, abridged: false, packed: None, ..self },
            None => self,
        }
    }

    /// Makes room for the living. Returns each silent one's last heartbeat.
    pub fn prune(
        data: &mut BTreeMap<String, String>,
        now: Timestamp,
    ) -> BTreeMap<String, Liveness> {
        let mut silent = BTreeMap::new();
        for (id, replica) in
            Self::all(data).into_iter().filter(|(_, it)| is_silent(it.heartbeat.seen, now))
        {
            silent.insert(id.clone(), replica.heartbeat.clone());
            data.remove(&id);
            let brief = Self { status: serde_json::Value::Null, packed: None, ..replica };
            if brief.heartbeat.seen >= earlier(now, KEPT) {
                data.extend(serde_json::to_string(&brief).map(|text| (id, text)));
            }
        }
        silent
    }
}

fn pack(status: &Status) -> Option<String> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(&serde_json::to_vec(status).ok()?).ok()?;
    Some(BASE64_STANDARD.encode(gzip.finish().ok()?))
}

fn unpack(packed: &str) -> Option<serde_json::Value> {
    let gzip = BASE64_STANDARD.decode(packed).ok()?;
    let mut text = Vec::new();
    GzDecoder::new(&gzip[..]).take(MAX_UNPACKED_BYTES).read_to_end(&mut text).ok()?;
    serde_json::from_slice(&text).ok()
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
        views.into_iter().filter(|(_, views)| !views.iter().map(|(view, _)| view).all_equal());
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
    let overrides = status.overrides.iter().map(|lifting| &lifting.name).join(", ");
    let mut facts = vec![
        ("the version".into(), status.version.clone()),
        ("the config".into(), either(status.config_problems.is_empty(), "in force", "not usable")),
        ("the overrides".into(), either(overrides.is_empty(), "none", &overrides)),
    ];
    facts.extend(
        status
            .routes
            .iter()
            .map(|route| (route.name.to_string(), either(route.healthy, "up", "DOWN"))),
    );
    if let Some(cluster) = &status.cluster {
        facts.extend(cluster.reachable.map(|arrives| {
            ("the apiserver's calls to the guard".into(), either(arrives, "arrive", "FAIL"))
        }));
        // Replicas pass through `pending` at different moments.
        let settled =
            cluster.protection.iter().filter(|protection| protection.state != State::Pending);
        facts.extend(settled.map(|protection| {
            let kind = protection.kind.map_or("missing", |kind| kind.as_str());
            (format!("{} ({kind})", protection.configuration), protection.state.as_ref().into())
        }));
    }
    facts
}
