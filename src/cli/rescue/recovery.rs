//! `--until-healthy`: releases each webhook once the apiserver gets verdicts from it again.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::time::Duration;

use super::Rescue;
use crate::admission::message;
use crate::analysis::trials::Trial;
use crate::app::trials::refusals;
use crate::cli::Outcome;
use crate::cli::home::note_rescues;
use crate::cli::output::{labelled, say, say_write};
use crate::cli::serve::stop_signal;
use crate::controller::session;
use crate::controller::temporary::{COPY, Temporary};
use crate::k8s::{ApiError, list_configurations};
use crate::model::annotations::{Maker, WITNESS};
use crate::model::{Configuration, Key};
use crate::plan::Skip;

const PAUSE: Duration = Duration::from_secs(2);
/// So that one good replica among bad ones is not taken for a recovery.
const GOOD_ROUNDS: u32 = 3;

/// What is known of the webhooks that are still rescued.
#[derive(Default)]
struct Waiting {
    /// As the witnesses were made for them.
    originals: Vec<Configuration>,
    trials: Vec<Trial>,
    good_rounds: BTreeMap<Key, u32>,
    told: BTreeSet<Key>,
}

impl Rescue {
    pub(super) async fn until_healthy(&mut self, keys: Vec<Key>) -> Outcome {
        let stop = stop_signal()?;
        let mut witnesses = Temporary::new(&self.session.client)?;
        say("\nWaiting for recovery. Ctrl-C stops that, and leaves the rescue in place.");
        let outcome = tokio::select! {
            released = self.wait(&keys, &mut witnesses) => released.map(|()| true),
            () = stop => Ok(true),
        };
        witnesses.remove().await.map_err(|error| {
            format!("a witness is left, which `release --all` removes: {error}")
        })?;
        outcome
    }

    async fn wait(
        &mut self,
        keys: &[Key],
        witnesses: &mut Temporary,
    ) -> Result<(), Box<dyn Error>> {
        let mut waiting = Waiting::default();
        loop {
            match self.round(keys, witnesses, &mut waiting).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(session::Error::Cluster(
                    error @ (ApiError::Away(_) | ApiError::Unavailable(..)),
                )) => {
                    say(&format!("warning: {error}"));
                    waiting.originals.clear();
                }
                Err(error) => return Err(format!("{error}. The rescue stays in place").into()),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Returns whether none is left.
    async fn round(
        &mut self,
        keys: &[Key],
        witnesses: &mut Temporary,
        waiting: &mut Waiting,
    ) -> Result<bool, session::Error> {
        self.session.cluster = list_configurations(&self.session.client).await?;
        let is_ours =
            |key: &&Key| self.session.record(key).is_some_and(|it| it.made_by == Maker::Rescue);
        let lives = keys.iter().filter(is_ours).filter_map(|key| self.session.cluster.get(key));
        let originals = Vec::from_iter(lives.map(|it| Configuration {
            entries: it.entries.clone(),
            ..Configuration::new(it.key.clone())
        }));
        if originals.is_empty() {
            say("Nothing is left to release. Where a guard holds the twin, the guard decides.");
            return Ok(true);
        }
        // A new caBundle may be the very cure.
        if originals != waiting.originals {
            witnesses.remove().await?;
            witnesses.install(&originals).await?;
            (waiting.originals, waiting.trials) = (originals, self.trials(keys).await.0);
        }
        let failures = self.failures(witnesses, waiting).await;
        let mut recovered = Vec::new();
        for Configuration { key, .. } in &waiting.originals {
            let rounds = waiting.good_rounds.entry(key.clone()).or_default();
            *rounds = if failures.contains_key(key) { 0 } else { *rounds + 1 };
            recovered.extend((*rounds >= GOOD_ROUNDS).then(|| key.clone()));
            if let Some(why) = failures.get(key).filter(|_| waiting.told.insert(key.clone())) {
                say(&labelled("", &format!("{key} has not recovered: {why}")));
            }
        }
        recovered.iter().for_each(|key| say(&format!("{key} has recovered")));
        let is_any = !recovered.is_empty();
        let is_last = recovered.len() == waiting.originals.len();
        let release = self.session.release(recovered, Skip::Leave);
        self.session.preflight(&release).await?;
        self.session.converge(&release, |write| say_write(write, false)).await?;
        if is_any {
            note_rescues(&self.session, self.started).await;
        }
        Ok(is_last)
    }

    /// A witness shows that the apiserver reaches a webhook, and a copy of its entry that it answers.
    async fn failures(&self, witnesses: &Temporary, waiting: &Waiting) -> BTreeMap<Key, String> {
        let mut failures = witnesses.failures().await;
        // A tenant could otherwise keep the rescue in place, with a pod that the webhook rightly denies.
        let trials = Vec::from_iter(
            waiting.trials.iter().filter(|it| it.is_critical || it.workload.is_none()),
        );
        for Configuration { key, .. } in &waiting.originals {
            if failures.contains_key(key) {
                continue;
            }
            let refusals =
                refusals(&self.session.client, &trials, Some((WITNESS, &witnesses.label(key))))
                    .await;
            let mut refused = trials
                .iter()
                .zip(refusals)
                .filter_map(|(trial, it)| Some((trial, it?.to_string())));
            // A working webhook may well deny a made-up object.
            let first = refused.find(|(trial, why)| {
                why.contains(COPY) && (trial.workload.is_some() || message::is_failed_call(why))
            });
            failures.extend(first.map(|(trial, why)| {
                (key.clone(), format!("it still refuses {}: {why}", trial.what))
            }));
        }
        failures
    }
}
