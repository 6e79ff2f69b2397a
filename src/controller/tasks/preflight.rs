//! Tries the writes of an engagement as dry runs, so that a refusal is known before an outage.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio::time::timeout;

use super::Context;
use crate::k8s::ApiError;
use crate::k8s::write::{Effect, apply};
use crate::model::stage::{Mark, Path, Position, Reason, Stage};
use crate::model::{Configurations, Key, annotations};
use crate::plan::{self, Desired, Intent, TwinSpec, Write};

/// What to try. Each is tried once, and again when its `version` changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preflights {
    pub all: BTreeMap<Key, Preflight>,
    /// Repeat the dry runs on a timer, because an admission policy applies and its bindings and
    /// parameters are not watched.
    pub repeats: bool,
    pub ca_bundle: Option<String>,
    pub seed: String,
}

#[derive(Clone, Debug)]
pub struct Preflight {
    /// Changes whenever something changes that could affect the result.
    pub version: String,
    /// The original, and its twin if there is one.
    pub pair: Configurations,
    pub spec: Arc<TwinSpec>,
}

/// By configuration: why the apiserver would refuse to engage, or `None` where it would not.
pub type Refusals = BTreeMap<Key, Option<String>>;

const AGAIN: Duration = Duration::from_secs(30);

impl PartialEq for Preflight {
    fn eq(&self, other: &Self) -> bool {
        self.version == other.version
    }
}

impl Context {
    pub(super) async fn preflight_engagements(mut self) -> Infallible {
        // The version that was tried, when, and whether the result can change by itself.
        let mut tried = BTreeMap::<Key, (String, Instant, bool)>::new();
        loop {
            let wanted = self.requests.borrow().preflights.clone();
            tried.retain(|key, _| wanted.all.contains_key(key));
            let is_due = |(key, preflight): &(&Key, &Preflight)| {
                tried.get(key).is_none_or(|(version, at, repeats)| {
                    *version != preflight.version || *repeats && at.elapsed() >= AGAIN
                })
            };
            let Some((key, preflight)) = wanted.all.iter().find(is_due) else {
                let change =
                    self.wait_for(|requests| (requests.preflights != wanted).then_some(()));
                let _ = timeout(AGAIN / 6, change).await;
                continue;
            };
            let result = self.try_writes(&first_writes(key, preflight, &wanted)).await;
            let repeats = wanted.repeats || result.is_err();
            tried.insert(key.clone(), (preflight.version.clone(), Instant::now(), repeats));
            let refusal = match result {
                Ok(()) => None,
                Err(
                    error @ (ApiError::Forbidden(_) | ApiError::Refused(_) | ApiError::Webhook(_)),
                ) => Some(describe(&error)),
                Err(_) => continue,
            };
            self.published.send_if_modified(|published| {
                let before = published.refusals.insert(key.clone(), refusal.clone());
                // Hundreds of first results need not each wake the loop.
                before.as_ref() != Some(&refusal) && (wanted.repeats || before.flatten() != refusal)
            });
        }
    }

    async fn try_writes(&self, writes: &[Write]) -> Result<(), ApiError> {
        for write in writes {
            apply(&self.client, write, Effect::DryRun).await?;
        }
        Ok(())
    }
}

/// The text that is stored. It quotes nothing, since any admission plugin may repeat the object.
fn describe(error: &ApiError) -> String {
    error.policy_denial().unwrap_or_else(|| match error {
        ApiError::Forbidden(_) => "the write is forbidden; check the guard's RBAC".into(),
        _ => "the apiserver refuses the write".into(),
    })
}

/// The first writes to the twin and to the original that the guard would make if every entry
/// failed.
fn first_writes(
    key: &Key,
    Preflight { pair, spec, .. }: &Preflight,
    all: &Preflights,
) -> Vec<Write> {
    let failing = Mark {
        reason: Reason::Failing,
        path: Path::Guard,
        why: "a dry run".into(),
        by: String::new(),
        beat: 0,
    };
    let entries = annotations::originals(pair).flat_map(|live| &live.entries);
    let marks = entries.map(|entry| (entry.name.clone(), failing.clone())).collect();
    let engaged =
        TwinSpec { position: Position { stage: Stage::Engaged, marks }, ..(**spec).clone() };
    let desired = Desired {
        intents: [(key.clone(), Intent::Protect(Arc::new(engaged)))].into(),
        ca_bundle: all.ca_bundle.clone(),
        seed: all.seed.clone(),
        ..Desired::default()
    };
    plan::simulate(pair, &desired)
        .0
        .into_iter()
        .unique_by(|write| write.object.key.clone())
        .collect()
}
