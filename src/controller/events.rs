//! Announces each change of the controller's status, in the log and as a Kubernetes Event.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kube::Client;
use serde_json::json;

use super::{ClusterStatus, Protection};
use crate::clock;
use crate::k8s::events;
use crate::model::{Configurations, Key, kind};
use crate::plan::State;
use crate::telemetry::Throttle;
use crate::text::{digest, excerpt};

pub struct Reporter {
    client: Client,
    problems: Vec<String>,
    unseen: Vec<String>,
    last: HashMap<Key, Protection>,
    events: Throttle,
}

impl Reporter {
    pub fn new(client: Client) -> Self {
        let events = Throttle::new(250, Duration::from_secs(2));
        Self { client, problems: Vec::new(), unseen: Vec::new(), last: HashMap::new(), events }
    }

    pub fn report(&mut self, status: &ClusterStatus, reverted: &[Key], cluster: &Configurations) {
        for problem in status.problems.iter().filter(|problem| !self.problems.contains(problem)) {
            tracing::warn!(problem, "the guard has a problem in the cluster");
        }
        self.problems = status.problems.clone();
        for what in status.unseen.iter().filter(|what| !self.unseen.contains(what)) {
            tracing::info!(what, "the guard works without something that it cannot see");
        }
        self.unseen = status.unseen.clone();
        for key in reverted {
            tracing::warn!(configuration = %key, "someone removed or changed the guard's match condition");
        }
        let mut earlier = std::mem::take(&mut self.last);
        for now in &status.protection {
            let key = now.key();
            let before = earlier.remove(&key);
            let is_pending = now.state == State::Pending;
            if !is_pending && before.as_ref() != Some(now) {
                // A restart that finds everything in order is no news to the cluster.
                let is_news = before.is_some() || !now.is_fine() || now.engaged;
                let uid =
                    if is_news { cluster.get(&key).map(|live| live.uid.as_str()) } else { None };
                self.announce(&key, now, uid);
            }
            let last = match before {
                Some(before) if is_pending => before,
                _ => now.clone(),
            };
            self.last.insert(key, last);
        }
    }

    fn announce(&mut self, key: &Key, protection: &Protection, uid: Option<&str>) {
        let state = protection.state.as_ref();
        let why = [std::slice::from_ref(&protection.why), &protection.warnings].concat().join("; ");
        let is_fine = (protection.is_fine() || protection.state == State::Released)
            && protection.warnings.is_empty()
            && !protection.engaged;
        if is_fine {
            tracing::info!(configuration = %key, state, why, "protection changed")
        } else {
            tracing::warn!(configuration = %key, state, why, "protection changed")
        }
        let Some(uid) = uid else { return };
        if !self.events.allows(Instant::now()) {
            return;
        }
        let id = digest(&format!("{uid} {why} {}", clock::now().as_second() / 30), 20);
        let event = json!({
            "involvedObject": {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind(key.phase), "name": key.name, "uid": uid},
            "type": if is_fine { "Normal" } else { "Warning" },
            "reason": if protection.engaged { "Engaged".into() } else { format!("{:?}", protection.state) },
            "message": excerpt(&format!("webhook-guard: {state}: {why}"), 1000),
            "action": "Protect",
        });
        let client = self.client.clone();
        tokio::spawn(async move {
            if let Err(error) = events::create(&client, &id, event).await {
                tracing::debug!(%error, "an Event was not recorded");
            }
        });
    }
}
