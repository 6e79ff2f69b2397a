//! `--until-healthy`: undoes each rescue once the apiserver gets verdicts from it again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::progress::{DryRunAnswer, Progress, RecoveryUpdate, why_not_recovered};
use super::{Error, Rescue};
use crate::analysis::dry_runs::{DryRunRequest, dry_runs, unasked};
use crate::controller::session;
use crate::controller::temporary::Temporary;
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{ApiError, list_configurations};
use crate::model::annotations::WITNESS;
use crate::model::{Configuration, Key};
use crate::operations::dry_runs::refusals;
use crate::operations::guards::note_rescues;
use crate::operations::{Notice, wake};

const PAUSE: Duration = Duration::from_secs(2);

/// What is known of the webhooks that are still rescued.
#[derive(Default)]
struct RecoveryState {
    /// The configurations as they were when their test copies were installed.
    originals: Vec<Configuration>,
    dry_runs: Vec<DryRunRequest>,
    progress: Progress,
    /// Those that no dry run can ask, and that stay rescued.
    untestable: BTreeSet<Key>,
}

impl Rescue<'_> {
    /// Returns false if a rescue stays because nothing could test its webhook. `stop` leaves the
    /// rescue in place.
    pub async fn until_healthy(&mut self, stop: impl Future<Output = ()>) -> Result<bool, Error> {
        let keys = self.keys()?;
        let mut witnesses = Temporary::new(&self.session.client).map_err(session::Error::from)?;
        let outcome = tokio::select! {
            has_recovered = self.wait(&keys, &mut witnesses) => has_recovered,
            () = stop => Ok(true),
        };
        witnesses.remove().await.map_err(|error| {
            Error::Failed(format!(
                "a test configuration is left, which `release --all` removes: {error}"
            ))
        })?;
        outcome
    }

    async fn wait(&mut self, keys: &[Key], witnesses: &mut Temporary) -> Result<bool, Error> {
        let mut waiting = RecoveryState::default();
        loop {
            match self.round(keys, witnesses, &mut waiting).await {
                Ok(true) => return Ok(waiting.untestable.is_empty()),
                Ok(false) => {}
                Err(session::Error::Cluster(
                    error @ (ApiError::Away(_) | ApiError::Unavailable(..)),
                )) => {
                    (self.notify)(Notice::Warning(&error.to_string()));
                    waiting.originals.clear();
                }
                Err(error) => {
                    return Err(Error::Failed(format!("{error}. The rescue stays in place")));
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Tests each webhook once, and returns true when no rescue is left to wait for.
    async fn round(
        &mut self,
        keys: &[Key],
        witnesses: &mut Temporary,
        waiting: &mut RecoveryState,
    ) -> Result<bool, session::Error> {
        let notify = self.notify;
        self.session.cluster = list_configurations(&self.session.client).await?;
        let is_ours =
            |key: &&Key| self.session.is_rescued(key) && !waiting.untestable.contains(key);
        let lives = keys.iter().filter(is_ours).filter_map(|key| self.session.cluster.get(key));
        let originals = Vec::from_iter(lives.map(|live| Configuration {
            entries: live.entries.clone(),
            ..Configuration::new(live.key.clone())
        }));
        if originals.is_empty() {
            notify(Notice::Found(
                "Nothing is left to wait for. Where a guard has taken over, the guard decides.",
            ));
            return Ok(true);
        }
        // Install the test copies again after any change, since a new caBundle may be the fix.
        if originals != waiting.originals {
            witnesses.remove().await?;
            witnesses.install(&originals).await?;
            let criteria = self.criteria_with_also();
            let snapshot =
                snapshot::load(&self.session.client, &criteria.policy, Purpose::Drill, &|_| {})
                    .await?;
            let keys = Vec::from_iter(originals.iter().map(|original| original.key.clone()));
            let mut dry_runs = dry_runs(&snapshot, &criteria, &keys, !self.flags.broken);
            // A tenant could otherwise keep the rescue in place, with a pod on which the webhook fails.
            dry_runs.retain(|dry_run| dry_run.is_critical || dry_run.workload.is_none());
            for key in unasked(&snapshot, &criteria, &keys, &dry_runs) {
                notify(Notice::Found(&format!(
                    "No dry run is sure to reach all that matters of {key}, so nothing can show that it has recovered. Its rescue stays until you undo it."
                )));
                waiting.untestable.insert(key);
            }
            waiting.originals = originals;
            waiting.dry_runs = dry_runs;
        }
        let failures = self.failures(witnesses, waiting).await;
        let mut recovered = Vec::new();
        for Configuration { key, .. } in
            waiting.originals.iter().filter(|original| !waiting.untestable.contains(&original.key))
        {
            match (
                waiting.progress.after_round(key, !failures.contains_key(key)),
                failures.get(key),
            ) {
                (RecoveryUpdate::Recovered, _) => {
                    notify(Notice::Found(&format!("{key} has recovered")));
                    recovered.push(key.clone());
                }
                (RecoveryUpdate::StillFailing, Some(why)) => {
                    notify(Notice::Found(&format!("{key} has not recovered: {why}")))
                }
                _ => {}
            }
        }
        let names = BTreeSet::from_iter(recovered.iter().map(|key| key.name.clone()));
        let is_last = recovered.len() == waiting.originals.len();
        let release = self.session.undo_rescue(recovered);
        self.session.preflight(&release).await?;
        self.session.converge(&release, |write| notify(Notice::Wrote(write))).await?;
        if !names.is_empty() {
            note_rescues(&self.session, self.started, None, notify).await;
            wake::held_up(&self.session.client, &self.criteria, &names, notify).await;
        }
        Ok(is_last)
    }

    /// Finds why each webhook has not recovered. One test shows that the apiserver reaches it, and
    /// then dry runs through a copy of its entry show that it answers.
    async fn failures(
        &self,
        witnesses: &Temporary,
        waiting: &RecoveryState,
    ) -> BTreeMap<Key, String> {
        let mut failures = witnesses.failures().await;
        for original in waiting
            .originals
            .iter()
            .filter(|original| !failures.contains_key(&original.key))
            .collect::<Vec<_>>()
        {
            let dry_runs = Vec::from_iter(
                waiting.dry_runs.iter().filter(|dry_run| dry_run.asks(&original.key)),
            );
            let label = witnesses.label(&original.key);
            let refusals = refusals(&self.session.client, &dry_runs, Some((WITNESS, &label))).await;
            let answer = |(dry_run, refusal): (&&DryRunRequest, Option<ApiError>)| {
                // Under `--despite-denials` the denials were the problem, so denying a real pod is
                // not a recovery.
                let denial_counts = !self.flags.despite_denials || dry_run.workload.is_none();
                let refusal = refusal.map(|error| format!("{}: {}", dry_run.what, error.quoted()));
                DryRunAnswer::of(refusal, original, denial_counts)
            };
            let problem = why_not_recovered(dry_runs.iter().zip(refusals).map(answer).collect());
            failures.extend(problem.map(|why| (original.key.clone(), why)));
        }
        failures
    }
}
