//! Runs the plan's writes beside the loop: one at a time for each configuration, and never a storm.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::Client;
use tokio::sync::{Notify, mpsc};

use crate::k8s::ApiError;
use crate::k8s::write::{Effect, apply, may_update};
use crate::model::{Configuration, Configurations, Key, annotations};
use crate::plan::{Action, Write};
use crate::task::supervised;
use crate::telemetry::Throttle;

pub struct Writer {
    client: Client,
    changed: Arc<Notify>,
    /// By the original's key, or the canary's.
    slots: BTreeMap<Key, Slot>,
    results: (mpsc::UnboundedSender<Finished>, mpsc::UnboundedReceiver<Finished>),
}

/// What has become of earlier writes, by the original's key or the canary's.
#[derive(Default)]
pub struct WriteResults {
    pub in_flight: BTreeSet<Key>,
    pub errors: BTreeMap<Key, String>,
    /// The writes that were refused for good since the last pass.
    pub refusals: BTreeMap<Key, String>,
    /// What was written since the last pass.
    pub written: Vec<Configuration>,
}

struct Slot {
    is_busy: bool,
    /// The last write, which is not repeated before this time: the watch may just be late.
    last: Option<(Write, Instant)>,
    error: Option<ApiError>,
    /// A write that [uncovers](Write::uncovers), and since when it has been the plan.
    uncovering: Option<(Write, Instant)>,
    throttle: Throttle,
}

type Finished = (Key, Write, Result<(), ApiError>);

const MAX_IN_FLIGHT: usize = 8;
/// Another replica may be putting the condition back just now. Its twin must be there when it does.
const TWIN_GRACE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);
const RETRY_REFUSED: Duration = Duration::from_secs(3);

/// The text that is logged and stored.
fn describe(error: &ApiError) -> String {
    error.policy_denial().unwrap_or_else(|| error.to_string())
}

impl Writer {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        Self { client, changed, slots: BTreeMap::new(), results: mpsc::unbounded_channel() }
    }

    pub fn collect(&mut self, now: Instant) -> WriteResults {
        let mut results = WriteResults::default();
        while let Ok((key, write, result)) = self.results.1.try_recv() {
            if let Err(error @ (ApiError::Forbidden(_) | ApiError::Refused(_))) = &result {
                results.refusals.insert(key.clone(), describe(error));
            }
            let slot = self.slots.entry(key).or_default();
            if result.is_ok() {
                tracing::info!(object = %write.object.key, action = ?write.action, what = write.summary, "changed the cluster");
                results.written.push(write.object.clone());
            }
            // A lost race is no error: the next plan starts from what the other writer left.
            slot.error = result
                .err()
                .filter(|error| !matches!(error, ApiError::Conflict(_) | ApiError::NotFound(_)));
            let is_refused = slot.error.iter().any(|error| !matches!(error, ApiError::Away(_)));
            slot.last = Some((write, now + if is_refused { RETRY_REFUSED } else { RETRY }));
            slot.is_busy = false;
        }
        for (key, slot) in &self.slots {
            results.in_flight.extend(slot.is_busy.then(|| key.clone()));
            results.errors.extend(slot.error.iter().map(|error| (key.clone(), describe(error))));
        }
        results
    }

    /// Starts those of `writes` that are due, in their order.
    pub fn submit(&mut self, writes: Vec<(Key, Write)>, cluster: &Configurations, now: Instant) {
        self.slots.retain(|key, slot| {
            slot.uncovering
                .take_if(|(uncovering, _)| writes.iter().all(|(_, write)| write != uncovering));
            slot.is_busy
                || cluster.contains_key(key)
                || cluster.contains_key(&annotations::twin_key(key))
                || slot.last.as_ref().is_some_and(|(_, until)| now < *until + RETRY_REFUSED)
        });
        for (key, write) in writes {
            if self.slots.values().filter(|slot| slot.is_busy).count() >= MAX_IN_FLIGHT {
                return;
            }
            let slot = self.slots.entry(key.clone()).or_default();
            let is_repeat =
                slot.last.as_ref().is_some_and(|(last, until)| now < *until && *last == write);
            let is_early = write.uncovers()
                && now < slot.uncovering.get_or_insert_with(|| (write.clone(), now)).1 + TWIN_GRACE;
            if slot.is_busy || is_repeat || is_early || !slot.throttle.allows(now) {
                continue;
            }
            slot.is_busy = true;
            let client = self.client.clone();
            let results = self.results.0.clone();
            let changed = self.changed.clone();
            tokio::spawn(supervised("write", async move {
                let result = perform(&client, &write).await;
                let _ = results.send((key, write, result));
                changed.notify_one();
            }));
        }
    }
}

/// Tries first what could make the write useless, so that a refusal leaves the cluster as it was.
async fn perform(client: &Client, write: &Write) -> Result<(), ApiError> {
    match (write.action, annotations::original_key(&write.object)) {
        (Action::Create, Some(original)) => may_update(client, &original).await?,
        (Action::Create, None) => apply(client, write, Effect::DryRun).await?,
        _ => {}
    }
    apply(client, write, Effect::Real).await
}

impl Default for Slot {
    fn default() -> Self {
        // If something else keeps editing a twin or the canary, correct it only once a second.
        let throttle = Throttle::new(20, Duration::from_secs(1));
        Self { is_busy: false, last: None, error: None, uncovering: None, throttle }
    }
}
