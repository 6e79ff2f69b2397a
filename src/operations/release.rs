//! `release`: undoes the guard's changes to other people's configurations.

use super::guards::{guard_ids, note_release, note_rescues, read_until};
use super::notice::notify_warnings;
use super::{Notice, Notifier, wake};
use crate::admission::Phase;
use crate::audit::store::{self, GuardId};
use crate::clock;
use crate::controller::secret_name;
use crate::controller::session::{self, Session};
use crate::k8s::{ApiError, policies, workloads};
use crate::model::Key;
use crate::model::annotations::{Canary, SKIP, WOKEN};
use crate::model::objects::Workload;
use crate::model::standby::Shared;
use crate::model::twin_state::Maker;
use crate::plan::{Desired, Intent, Skip, Write, hold};

/// One run of the command.
pub struct Release<'a> {
    session: Session,
    notify: Notifier<'a>,
    pub changes: usize,
    pub is_anything_left: bool,
    /// The guards whose records stay.
    pub kept_records: Vec<GuardId>,
}

/// The options of `release --all`.
pub struct Uninstall<'a> {
    pub guard: Option<&'a str>,
    pub namespace: Option<&'a str>,
    pub deletes_record: bool,
}

impl<'a> Release<'a> {
    pub fn new(session: Session, notify: Notifier<'a>) -> Self {
        Self { session, notify, changes: 0, is_anything_left: false, kept_records: Vec::new() }
    }

    /// Each name is a configuration's, or an entry's.
    pub async fn undo_rescue(&mut self, names: &[String]) -> Result<(), session::Error> {
        let mut keys = Vec::new();
        for name in names {
            let holders = Vec::from_iter(self.session.holders_of_entry(name));
            keys.extend(match self.session.find(std::slice::from_ref(name)) {
                Err(_) if !holders.is_empty() => self.session.find(&holders)?,
                found => found?,
            });
        }
        self.restore(&self.session.undo_rescue(keys)).await
    }

    async fn restore(&mut self, desired: &Desired) -> Result<(), session::Error> {
        self.session.preflight(desired).await?;
        let keys = Vec::from_iter(desired.intents.keys().cloned());
        if keys.iter().any(|key| self.session.is_rescued(key)) {
            let listed = wake::candidates(&self.session, &keys).await;
            self.clear_wake_annotations(listed).await;
        }
        self.note_end_of_rescues(desired).await;
        self.converge(desired).await
    }

    /// Returns whether guards now leave any of them alone.
    pub async fn named(&mut self, names: &[String]) -> Result<bool, session::Error> {
        // Undoing a rescue must not keep a guard away, now or later.
        let is_rescued = |key: &Key| {
            self.session.twin_state(key).is_some_and(|twin| twin.made_by == Maker::Rescue)
        };
        let (rescued, keys): (Vec<_>, Vec<_>) =
            self.session.find(names)?.into_iter().partition(is_rescued);
        let mut desired = self.session.release(keys.clone(), Skip::Set);
        desired.intents.extend(self.session.release(rescued, Skip::Leave).intents);
        self.restore(&desired).await?;
        match self.session.note_released(&keys, true).await {
            Ok(writes) => writes.iter().for_each(|write| self.tell_wrote(write)),
            Err(error) => (self.notify)(Notice::Warning(&format!(
                "the release ends if its owner removes the annotation {SKIP}, since the guard's own configuration, the canary, cannot be written: {error}"
            ))),
        }
        Ok(!keys.is_empty())
    }

    pub async fn undo(&mut self, names: &[String]) -> Result<(), session::Error> {
        let keys = self.session.find(names)?;
        let intents = keys.iter().map(|key| (key.clone(), Intent::Unmark)).collect();
        let desired = Desired { intents, ..Desired::default() };
        self.session.preflight(&desired).await?;
        for write in self.session.note_released(&keys, false).await? {
            self.tell_wrote(&write);
        }
        self.converge(&desired).await
    }

    pub async fn all(
        &mut self,
        Uninstall { guard, namespace, deletes_record }: Uninstall<'_>,
    ) -> Result<(), session::Error> {
        let guard_ids = guard_ids(&self.session.cluster, guard, namespace);
        let mut desired = self.session.release(self.session.touched(guard), Skip::Clear);
        self.session.preflight(&desired).await?;
        self.session.stop_guards(guard).await?;
        for guard_id in &guard_ids {
            self.delete_policies(guard_id).await;
        }
        // A guard on standby may have engaged before it stopped.
        desired
            .intents
            .extend(self.session.release(self.session.touched(guard), Skip::Clear).intents);
        // Make these writes first, while the twins still let them past a dead webhook.
        let Session { client, cluster, .. } = &self.session;
        let keys = Vec::from_iter(desired.intents.keys().cloned());
        // After standby has stepped back, no twin says which workloads were critical.
        let listed = match workloads::all(client).await {
            Err(ApiError::Forbidden(_)) => workloads::critical(client, cluster, &keys).await,
            all => all,
        };
        self.clear_wake_annotations(listed).await;
        if !deletes_record {
            self.note_end_of_rescues(&desired).await;
        }
        for guard_id in &guard_ids {
            self.delete_ca(guard_id).await;
            self.settle_record(guard_id, deletes_record).await;
        }
        self.converge(&desired).await?;
        if !self.session.is_dry_run {
            self.await_last_writes().await;
        }
        self.session.delete_canaries(guard).await?.iter().for_each(|write| self.tell_wrote(write));
        for key in self.session.leftovers(&desired, guard) {
            self.left(&format!("{key} has come back; stop the guard, and run this again"));
        }
        Ok(())
    }

    async fn converge(&mut self, desired: &Desired) -> Result<(), session::Error> {
        let Self { session, changes, notify, .. } = self;
        let wrote = |write: &_| {
            *changes += 1;
            notify(Notice::Wrote(write));
        };
        notify_warnings(&session.converge(desired, wrote).await?, self.notify);
        Ok(())
    }

    /// With its twins gone, a replica ends its run in the record. An uninstall takes away its right
    /// to do so as soon as this command returns.
    async fn await_last_writes(&self) {
        for guard_id in self.kept_records.iter().filter(|guard_id| self.has_canary(guard_id)) {
            // If this fails, `report` may say that a replica was killed.
            let _ = read_until(&self.session.client, guard_id, |state| !state.has_live_run()).await;
        }
    }

    fn has_canary(&self, guard_id: &GuardId) -> bool {
        self.session.cluster.contains_key(&Canary::key(&guard_id.guard))
    }

    async fn note_end_of_rescues(&mut self, desired: &Desired) {
        let Self { session, notify, .. } = self;
        if !store::rescued(&session.cluster).is_empty() && !session.is_dry_run {
            let (_, after, _) = crate::plan::simulate(&session.cluster, desired);
            let before = std::mem::replace(&mut session.cluster, after);
            note_rescues(session, clock::now(), None, *notify).await;
            session.cluster = before;
        }
    }

    async fn delete_policies(&mut self, guard_id: &GuardId) {
        let client = self.session.client.clone();
        for phase in Phase::BOTH {
            let name = hold::name(&guard_id.guard, phase);
            let deleting = async {
                let Some(version) = policies::mutating_version(&client).await? else {
                    return Ok(false);
                };
                policies::delete(&client, (version, &name), self.session.is_dry_run).await
            };
            let deleted = match deleting.await {
                // A guard that held nothing has made none, and may never have had the right.
                Err(ApiError::Forbidden(_))
                    if Shared::all(&self.session.cluster).all(|shared| shared.held.is_empty()) =>
                {
                    Ok(false)
                }
                deleted => deleted,
            };
            self.note_deletion(
                guard_id,
                &format!("mutatingadmissionpolicy/{name} and its binding"),
                deleted,
            );
        }
    }

    async fn delete_ca(&mut self, guard_id: &GuardId) {
        let what = format!(
            "secret/{} in {}: the guard's CA",
            secret_name(&guard_id.guard),
            guard_id.namespace
        );
        let deleted = self.session.delete_ca(&guard_id.namespace, &guard_id.guard).await;
        self.note_deletion(guard_id, &what, deleted);
    }

    /// Deletes the stored status, and the record if that is wanted.
    async fn settle_record(&mut self, guard_id: &GuardId, deletes_record: bool) {
        if !self.session.is_dry_run && !deletes_record {
            // If this fails, `report` only shows a longer gap than there was.
            let _ = note_release(&self.session.client, guard_id, self.has_canary(guard_id)).await;
        }
        let record = format!(
            "{}: the record of outages and bypasses",
            guard_id.shown(&guard_id.record_name())
        );
        let status = format!("{}: the replicas' status", guard_id.shown(&guard_id.status_name()));
        let deleted = self.delete_stored(guard_id, guard_id.status_name()).await;
        self.note_deletion(guard_id, &status, deleted);
        if deletes_record {
            let deleted = self.delete_stored(guard_id, guard_id.record_name()).await;
            return self.note_deletion(guard_id, &record, deleted);
        }
        let stored = guard_id.read(&self.session.client, guard_id.record_name()).await;
        if stored.is_ok_and(|stored| stored.exists()) {
            self.kept_records.push(guard_id.clone());
        }
    }

    async fn delete_stored(&self, guard_id: &GuardId, name: String) -> Result<bool, ApiError> {
        let stored = guard_id.read(&self.session.client, name).await?;
        if stored.exists() && !self.session.is_dry_run {
            stored.delete(&self.session.client).await?;
        }
        Ok(stored.exists())
    }

    async fn clear_wake_annotations(&mut self, listed: Result<Vec<Workload>, ApiError>) {
        let listed = listed.unwrap_or_else(|error| {
            self.left(&format!(
                "any annotation {WOKEN} is left, since workloads cannot be listed: {error}"
            ));
            Vec::new()
        });
        for workload in
            listed.iter().filter(|workload| workload.metadata.annotations.contains_key(WOKEN))
        {
            let what = format!("the annotation {WOKEN} of {}", workload.shown());
            let cleared = if self.session.is_dry_run {
                Ok(())
            } else {
                workloads::annotate(&self.session.client, workload, None).await
            };
            match cleared {
                Ok(()) | Err(ApiError::NotFound(_)) => self.tell_deleted(&what),
                Err(error) => self.left(&format!("{what} is left: {error}")),
            }
        }
    }

    fn note_deletion(&mut self, guard_id: &GuardId, what: &str, existed: Result<bool, ApiError>) {
        let was_there = self.has_canary(guard_id);
        match existed {
            Ok(false) => {}
            Ok(true) => self.tell_deleted(what),
            // Nothing shows that a guard was ever here, and whoever ran `rescue` needs no such right.
            Err(error @ ApiError::Forbidden(_)) if !was_there => {
                (self.notify)(Notice::Note(&format!("{what}, is left if it exists: {error}")))
            }
            Err(error) => self.left(&format!("{what}, is left if it exists: {error}")),
        }
    }

    fn tell_wrote(&mut self, write: &Write) {
        self.changes += 1;
        (self.notify)(Notice::Wrote(write));
    }

    fn tell_deleted(&mut self, what: &str) {
        self.changes += 1;
        (self.notify)(Notice::Deleted(what));
    }

    fn left(&mut self, why: &str) {
        self.is_anything_left = true;
        (self.notify)(Notice::Warning(why));
    }
}
