//! When a rescued webhook counts as recovered. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::admission::message;
use crate::controller::temporary::COPY;
use crate::model::twin_entry::original_name;
use crate::model::{Configuration, Key};

/// Several good rounds are needed, so that one good replica among bad ones is not taken for a
/// recovery.
const GOOD_ROUNDS: u32 = 3;

#[derive(Default)]
pub struct Progress {
    good_rounds: BTreeMap<Key, u32>,
    told: BTreeSet<Key>,
}

#[derive(Debug, PartialEq)]
pub enum RecoveryUpdate {
    Nothing,
    StillFailing,
    Recovered,
}

impl Progress {
    pub fn after_round(&mut self, key: &Key, is_good: bool) -> RecoveryUpdate {
        let rounds = self.good_rounds.entry(key.clone()).or_default();
        *rounds = if is_good { *rounds + 1 } else { 0 };
        if *rounds >= GOOD_ROUNDS {
            RecoveryUpdate::Recovered
        } else if !is_good && self.told.insert(key.clone()) {
            RecoveryUpdate::StillFailing
        } else {
            RecoveryUpdate::Nothing
        }
    }
}

/// What one dry run says of one webhook.
#[derive(Debug, PartialEq)]
pub enum DryRunAnswer {
    Verdict,
    Refusal(String),
    /// The dry run failed for another reason, so it says nothing about this webhook.
    Nothing(String),
}

impl DryRunAnswer {
    /// Each entry has a fail-closed copy, so a dry run that is admitted has had a verdict.
    pub fn of(refusal: Option<String>, original: &Configuration, denial_counts: bool) -> Self {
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
pub fn why_not_recovered(answers: Vec<DryRunAnswer>) -> Option<String> {
    let mut problem = (!answers.contains(&DryRunAnswer::Verdict))
        .then(|| "no dry run could be sent to it".to_owned());
    for answer in answers {
        match answer {
            DryRunAnswer::Refusal(why) => return Some(format!("it still refuses {why}")),
            DryRunAnswer::Nothing(why) if problem.is_some() => {
                problem = Some(format!("it has given no verdict on {why}"))
            }
            DryRunAnswer::Nothing(_) | DryRunAnswer::Verdict => {}
        }
    }
    problem
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Entry;

    #[test]
    fn recovery_takes_three_good_rounds_in_a_row_and_a_failure_is_told_once() {
        let key = Key::both("a")[0].clone();
        let mut progress = Progress::default();
        let rounds = [true, true, false, true, false, true, true, true];
        let updates = rounds.map(|is_good| progress.after_round(&key, is_good));
        use RecoveryUpdate::{Nothing, Recovered, StillFailing};
        assert_eq!(
            updates,
            [Nothing, Nothing, StillFailing, Nothing, Nothing, Nothing, Nothing, Recovered]
        );
    }

    #[test]
    fn only_a_verdict_is_recovery() {
        let entries = vec![Entry { name: "a.b.c".into(), ..Entry::default() }];
        let original = Configuration { entries, ..Configuration::new(Key::both("a")[0].clone()) };
        let has_recovered = |refusals: &[Option<&str>], denial_counts| {
            let answer = |refusal: &Option<&str>| {
                DryRunAnswer::of(refusal.map(Into::into), &original, denial_counts)
            };
            why_not_recovered(refusals.iter().map(answer).collect()).is_none()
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
