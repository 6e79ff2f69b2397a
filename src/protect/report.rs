//! Says which state each configuration is in: in `/status`, in the log, and as Kubernetes Events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::api::PostParams;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::plan::{State, Step};
use crate::admission::Phase;
use crate::k8s::{self, FIELD_MANAGER, Key, Snapshot, within};
use crate::telemetry::Throttle;
use crate::text::excerpt;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// Whether the apiserver's own call reaches a guard; `null` where nothing is advertised.
    pub reachable: Option<bool>,
    /// What is wrong beside the configurations, each with its cure.
    pub problems: Vec<String>,
    pub protection: Vec<Protection>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Protection {
    /// `null` where neither kind exists.
    pub kind: Option<Phase>,
    pub configuration: String,
    pub state: State,
    pub why: String,
    pub warnings: Vec<String>,
}

pub(super) struct Reporter {
    client: Client,
    last: HashMap<Key, Protection>,
    events: Throttle,
}

impl Reporter {
    pub fn new(client: Client) -> Self {
        Self { client, last: HashMap::new(), events: Throttle::new(250, Duration::from_secs(2)) }
    }

    /// Announces what has changed since the last call.
    pub fn report(&mut self, steps: &[Step], cluster: &Snapshot) -> Vec<Protection> {
        // A name stands for both kinds, and most vendors have only one.
        let exists =
            |step: &Step| Key::both(&step.key.name).iter().any(|key| cluster.contains_key(key));
        let shown = steps.iter().filter(|step| {
            step.state != State::Missing || !exists(step) && step.key.phase == Phase::Validating
        });
        let (mut listed, mut last) = (Vec::new(), HashMap::new());
        for step in shown {
            let kind = (step.state != State::Missing).then_some(step.key.phase);
            let now = Protection {
                kind,
                configuration: step.key.name.clone(),
                state: step.state,
                why: excerpt(&step.why, 1000),
                warnings: step.warnings.clone(),
            };
            let before = self.last.remove(&step.key);
            let is_passing = now.state == State::Pending;
            if !is_passing && before.as_ref() != Some(&now) {
                // A restart that finds everything in order is no news to the cluster.
                let is_news =
                    before.is_some() || !matches!(now.state, State::Protected | State::Observed);
                self.announce(
                    &step.key,
                    &now,
                    cluster.get(&step.key).filter(|_| is_news).map(|live| live.uid.as_str()),
                );
            }
            last.insert(
                step.key.clone(),
                before.filter(|_| is_passing).unwrap_or_else(|| now.clone()),
            );
            listed.push(now);
        }
        self.last = last;
        listed
    }

    fn announce(&mut self, key: &Key, protection: &Protection, uid: Option<&str>) {
        let state = protection.state.label();
        let why = [protection.why.clone()]
            .into_iter()
            .chain(protection.warnings.clone())
            .collect::<Vec<_>>()
            .join("; ");
        let is_fine =
            matches!(protection.state, State::Protected | State::Observed | State::Released)
                && protection.warnings.is_empty();
        match is_fine {
            true => tracing::info!(configuration = %key, state, why, "protection changed"),
            false => tracing::warn!(configuration = %key, state, why, "protection changed"),
        }
        let Some(uid) = uid.filter(|_| self.events.allows(Instant::now())) else { return };
        let now = Timestamp::now();
        let event = json!({
            // Replicas choose the same name for the same news, so it mostly appears once.
            "metadata": {"name": format!("webhook-guard.{}", crate::text::digest(&format!("{uid} {why} {}", now.as_second() / 30), 20))},
            "involvedObject": {"apiVersion": "admissionregistration.k8s.io/v1", "kind": k8s::kind(key.phase), "name": key.name, "uid": uid},
            "type": if is_fine { "Normal" } else { "Warning" },
            "reason": format!("{:?}", protection.state),
            "message": excerpt(&format!("webhook-guard: {state}: {why}"), 1000),
            "action": "Protect",
            "eventTime": format!("{now:.6}"),
            "reportingComponent": FIELD_MANAGER,
            "reportingInstance": std::env::var("HOSTNAME").unwrap_or_else(|_| FIELD_MANAGER.into()),
        });
        // Events of cluster-scoped objects may go to `default` or here, and here is critical.
        let events = Api::<Event>::namespaced(self.client.clone(), "kube-system");
        let Ok(event) = serde_json::from_value(event) else { return };
        tokio::spawn(async move {
            if let Err(trouble) = within(30, events.create(&PostParams::default(), &event)).await {
                tracing::debug!(%trouble, "an Event was not recorded");
            }
        });
    }
}
