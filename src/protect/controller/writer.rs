//! Runs the plan's writes beside the loop: one at a time for each configuration, and never a storm.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::Client;
use tokio::sync::{Notify, mpsc};

use crate::k8s::{Configuration, Key, Snapshot, Trouble};
use crate::protect::apply::{Effect, apply, may_update};
use crate::protect::marks;
use crate::protect::plan::{Action, Step, Write};
use crate::protect::reverts::Reverts;
use crate::telemetry::Throttle;

pub struct Writer {
    client: Client,
    changed: Arc<Notify>,
    /// By the original's key, or the canary's.
    slots: HashMap<Key, Slot>,
    results: (mpsc::UnboundedSender<Finished>, mpsc::UnboundedReceiver<Finished>),
}

struct Slot {
    is_busy: bool,
    /// The last write, which is not repeated before this time: the watch may just be late.
    last: Option<(Write, Instant)>,
    trouble: Option<Trouble>,
    /// Our last write to the original, until the watch shows something later.
    unseen: Option<Configuration>,
    /// A deletion, and since when it has been the plan.
    doomed: Option<(Write, Instant)>,
    writes: Throttle,
    reverts: Reverts,
}

type Finished = (Key, Write, Result<(), Trouble>);

const MAX_IN_FLIGHT: usize = 8;
/// Another replica may be putting the condition back just now. Its twin must be there when it does.
const TWIN_GRACE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);
const RETRY_REFUSED: Duration = Duration::from_secs(3);

impl Writer {
    pub fn new(client: Client, changed: Arc<Notify>) -> Self {
        Self { client, changed, slots: HashMap::new(), results: mpsc::unbounded_channel() }
    }

    /// Takes in the writes that have ended. Call it before reading the cluster's state.
    pub fn collect(&mut self, now: Instant) {
        while let Ok((key, write, result)) = self.results.1.try_recv() {
            let is_original = write.object.key == key;
            let slot = self.slots.entry(key).or_default();
            if result.is_ok() {
                slot.unseen = is_original.then(|| write.object.clone()).or(slot.unseen.take());
                tracing::info!(object = %write.object.key, action = ?write.action, what = write.summary, "changed the cluster");
            }
            // The next plan starts from what the other writer left.
            slot.trouble = result
                .err()
                .filter(|trouble| !matches!(trouble, Trouble::Conflict(_) | Trouble::NotFound(_)));
            let is_refused =
                matches!(slot.trouble, Some(Trouble::Forbidden(_) | Trouble::Refused(_)));
            (slot.is_busy, slot.last) =
                (false, Some((write, now + if is_refused { RETRY_REFUSED } else { RETRY })));
        }
    }

    pub fn trouble(&self, key: &Key) -> Option<String> {
        self.slots.get(key)?.trouble.as_ref().map(Trouble::to_string)
    }

    /// Counts a revert if `live` shows one, and says whether the configuration is contested.
    pub fn observe_reverts(
        &mut self,
        key: &Key,
        live: Option<&Configuration>,
        now: Instant,
    ) -> bool {
        let Some(live) = live else { return false };
        let slot = self.slots.entry(key.clone()).or_default();
        // The watch may show our write and its undoing as one change.
        if let Some(written) =
            slot.unseen.take_if(|written| written.resource_version != live.resource_version)
        {
            slot.reverts.note_own_write(&written);
        }
        if !slot.is_busy && slot.reverts.observe(live, now) {
            tracing::warn!(configuration = %key, "someone removed or changed the guard's match condition");
        }
        slot.reverts.is_contested(now)
    }

    pub fn submit(
        &mut self,
        canary: Option<Write>,
        steps: &[Step],
        cluster: &Snapshot,
        now: Instant,
    ) {
        for step in steps.iter().filter(|step| step.write.is_none()) {
            self.slots.entry(step.key.clone()).and_modify(|slot| slot.doomed = None);
        }
        self.slots.retain(|key, slot| {
            slot.is_busy
                || cluster.contains_key(key)
                || cluster.contains_key(&marks::twin_key(key))
                || slot.last.as_ref().is_some_and(|(_, until)| now < *until + RETRY_REFUSED)
        });
        let mut writes: Vec<_> = steps
            .iter()
            .filter_map(|step| Some((step.key.clone(), step.write.as_ref()?)))
            .collect();
        // Repairs go before new protection.
        writes.sort_by_key(|(key, write)| {
            write.action == Action::Create
                && !cluster
                    .get(key)
                    .is_some_and(|live| live.entries.iter().any(marks::has_condition))
        });
        for (key, write) in
            canary.iter().map(|write| (write.object.key.clone(), write)).chain(writes)
        {
            if self.slots.values().filter(|slot| slot.is_busy).count() >= MAX_IN_FLIGHT {
                return;
            }
            let slot = self.slots.entry(key.clone()).or_default();
            let is_repeat =
                slot.last.as_ref().is_some_and(|(last, until)| now < *until && last == write);
            let is_deletion = write.action == Action::Delete;
            slot.doomed.take_if(|(doomed, _)| doomed != write);
            let is_early = is_deletion
                && now < slot.doomed.get_or_insert_with(|| (write.clone(), now)).1 + TWIN_GRACE;
            if slot.is_busy || is_repeat || is_early || !slot.writes.allows(now) {
                continue;
            }
            slot.is_busy = true;
            let (client, write, results, changed) =
                (self.client.clone(), write.clone(), self.results.0.clone(), self.changed.clone());
            tokio::spawn(async move {
                let result = perform(&client, &write).await;
                let _ = results.send((key, write, result));
                changed.notify_one();
            });
        }
    }
}

/// Tries first what could make the write useless, so that a refusal leaves the cluster as it was.
async fn perform(client: &Client, write: &Write) -> Result<(), Trouble> {
    match (write.action, marks::original_key(&write.object)) {
        (Action::Create, Some(original)) => may_update(client, &original).await?,
        (Action::Create, None) => apply(client, write, Effect::DryRun).await?,
        _ => {}
    }
    apply(client, write, Effect::Real).await
}

impl Default for Slot {
    fn default() -> Self {
        // Whoever else edits a twin or the canary in a loop gets one answer a second.
        Self {
            is_busy: false,
            last: None,
            trouble: None,
            unseen: None,
            doomed: None,
            writes: Throttle::new(20, Duration::from_secs(1)),
            reverts: Reverts::default(),
        }
    }
}
