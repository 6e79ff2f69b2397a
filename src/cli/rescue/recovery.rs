//! `--until-healthy`: undoes each rescue once the apiserver gets verdicts from it again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Rescue;
use crate::admission::message;
use crate::analysis::trials::{Trial, trials, unasked};
use crate::cli::Outcome;
use crate::cli::home::note_rescues;
use crate::cli::output::{labelled, say, say_write};
use crate::cli::serve::stop_signal;
use crate::controller::session;
use crate::controller::temporary::{COPY, Temporary};
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{ApiError, list_configurations};
use crate::model::annotations::WITNESS;
use crate::model::twin_entry::original_name;
use crate::model::{Configuration, Key};
use crate::operations::trials::refusals;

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
    /// Those that no dry run can ask, and that stay rescued.
    untestable: BTreeSet<Key>,
}

impl Rescue {
    pub(super) async fn until_healthy(&mut self, keys: Vec<Key>) -> Outcome {
        let stop = stop_signal()?;
        let mut witnesses = Temporary::new(&self.session.client)?;
        say("\nWaiting for recovery. Ctrl-C stops that, and leaves the rescue in place.");
        let outcome = tokio::select! {
            has_recovered = self.wait(&keys, &mut witnesses) => has_recovered,
            () = stop => Ok(true),
        };
        witnesses.remove().await.map_err(|error| {
            format!("a witness is left, which `release --all` removes: {error}")
        })?;
        outcome
    }

    async fn wait(&mut self, keys: &[Key], witnesses: &mut Temporary) -> Outcome {
        let mut waiting = Waiting::default();
        loop {
            match self.round(keys, witnesses, &mut waiting).await {
                Ok(true) => return Ok(waiting.untestable.is_empty()),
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
            |key: &&Key| self.session.is_rescued(key) && !waiting.untestable.contains(key);
        let lives = keys.iter().filter(is_ours).filter_map(|key| self.session.cluster.get(key));
        let originals = Vec::from_iter(lives.map(|it| Configuration {
            entries: it.entries.clone(),
            ..Configuration::new(it.key.clone())
        }));
        if originals.is_empty() {
            say("Nothing is left to wait for. Where a guard has taken over, the guard decides.");
            return Ok(true);
        }
        // A new caBundle may be the very cure.
        if originals != waiting.originals {
            witnesses.remove().await?;
            witnesses.install(&originals).await?;
            let criteria = self.criteria_with_also();
            let snapshot =
                snapshot::load(&self.session.client, &criteria.policy, Purpose::Drill, &|_| {})
                    .await?;
            let keys = Vec::from_iter(originals.iter().map(|original| original.key.clone()));
            let mut trials = trials(&snapshot, &criteria, &keys, !self.args.broken);
            // A tenant could otherwise keep the rescue in place, with a pod on which the webhook fails.
            trials.retain(|trial| trial.is_critical || trial.workload.is_none());
            for key in unasked(&snapshot, &criteria, &keys, &trials) {
                say(&labelled(
                    "",
                    &format!(
                        "No dry run is sure to reach all that matters of {key}, so nothing can show that it has recovered. Its rescue stays until you undo it."
                    ),
                ));
                waiting.untestable.insert(key);
            }
            (waiting.originals, waiting.trials) = (originals, trials);
        }
        let failures = self.failures(witnesses, waiting).await;
        let mut recovered = Vec::new();
        for Configuration { key, .. } in
            waiting.originals.iter().filter(|it| !waiting.untestable.contains(&it.key))
        {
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
        let release = self.session.undo_rescue(recovered);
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
        for original in waiting
            .originals
            .iter()
            .filter(|it| !failures.contains_key(&it.key))
            .collect::<Vec<_>>()
        {
            let trials =
                Vec::from_iter(waiting.trials.iter().filter(|trial| trial.asks(&original.key)));
            let label = witnesses.label(&original.key);
            let refusals = refusals(&self.session.client, &trials, Some((WITNESS, &label))).await;
            let heard = |(trial, refusal): (&&Trial, Option<ApiError>)| {
                // It was skipped for its denials, so one of a real pod is no recovery.
                let denial_counts = !self.args.despite_denials || trial.workload.is_none();
                let refusal = refusal.map(|error| format!("{}: {}", trial.what, error.quoted()));
                Heard::of(refusal, original, denial_counts)
            };
            let doubt = doubt(trials.iter().zip(refusals).map(heard).collect());
            failures.extend(doubt.map(|why| (original.key.clone(), why)));
        }
        failures
    }
}

/// What one dry run says of one webhook.
#[derive(Debug, PartialEq)]
enum Heard {
    Verdict,
    Refusal(String),
    /// It ended elsewhere.
    Nothing(String),
}

impl Heard {
    /// Each entry has a fail-closed copy, so a dry run that is admitted has had a verdict.
    fn of(refusal: Option<String>, original: &Configuration, denial_counts: bool) -> Self {
        let Some(why) = refusal else { return Self::Verdict };
        let is_own = |name: &str| {
            name.ends_with(COPY)
                || original.entries.iter().any(|entry| entry.name == original_name(name))
        };
        match (message::failed_entry(&why), message::denial(&why)) {
            (Some(entry), _) if is_own(entry) => Self::Refusal(why),
            (None, Some((entry, _))) if is_own(entry) && denial_counts => Self::Verdict,
            (None, Some((entry, _))) if is_own(entry) => Self::Refusal(why),
            _ => Self::Nothing(why),
        }
    }
}

/// Only a verdict is recovery, and only where no other dry run contradicts it.
fn doubt(heard: Vec<Heard>) -> Option<String> {
    let mut doubt =
        (!heard.contains(&Heard::Verdict)).then(|| "no dry run could be sent to it".to_owned());
    for one in heard {
        match one {
            Heard::Refusal(why) => return Some(format!("it still refuses {why}")),
            Heard::Nothing(why) if doubt.is_some() => {
                doubt = Some(format!("it has given no verdict on {why}"))
            }
            Heard::Nothing(_) | Heard::Verdict => {}
        }
    }
    doubt
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Entry;

    #[test]
    fn only_a_verdict_is_recovery() {
        let entries = vec![Entry { name: "a.b.c".into(), ..Entry::default() }];
        let original = Configuration { entries, ..Configuration::new(Key::both("a")[0].clone()) };
        let has_recovered = |refusals: &[Option<&str>], denial_counts| {
            let heard = |refusal: &Option<&str>| {
                Heard::of(refusal.map(Into::into), &original, denial_counts)
            };
            doubt(refusals.iter().map(heard).collect()).is_none()
        };
        let denial = Some("admission webhook \"webhook-guard.a.b.c\" denied the request: no");
        assert!(
            has_recovered(&[None], true)
                && has_recovered(&[denial, Some("too many requests")], true)
        );
        assert!(!has_recovered(&[], true) && !has_recovered(&[None, denial], false));
        for refusal in [
            "cannot impersonate",
            "Timeout: request did not complete within 34s",
            "failed calling webhook \"other\": EOF",
            "admission webhook \"other\" denied the request",
        ] {
            assert!(!has_recovered(&[Some(refusal)], true), "{refusal}");
        }
        assert!(!has_recovered(
            &[None, Some("failed calling webhook \"1.copy.webhook-guard\": EOF")],
            true
        ));
    }
}
