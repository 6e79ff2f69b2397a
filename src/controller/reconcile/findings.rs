//! Three facts that replicas store, because acting on one makes its symptoms disappear: the owner
//! keeps removing the condition, a policy copies the condition, or only the apiserver can call an
//! entry.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Inputs;
use super::evidence::Evidence;
use crate::model::Configuration;
use crate::model::standby::{Fallback, FallbackReason as Reason};
use crate::plan::{Access, Health};

/// This replica's part in dropping a `cannot-call`, which another replica may have found.
#[derive(Default)]
pub struct FallbackRemoval {
    /// Whether some replica has proposed to drop the stored one (its `doubted` key), and since when that has been so.
    seen: Option<(bool, Instant)>,
    was_vetoed: bool,
    /// This replica stored the fallback, and has not yet ruled out a crash loop.
    is_provisional: bool,
}

pub struct Case<'a> {
    pub live: &'a Configuration,
    pub stored: Vec<&'a Fallback>,
    /// By entry.
    pub evidence: &'a BTreeMap<String, Evidence>,
    pub is_shipped: bool,
    /// Its owner is undoing a permanent split again and again.
    pub is_contested: bool,
    pub fingerprint: &'a str,
}

/// Time for a replica that still cannot call the webhook to object to the removal.
const VETO_TIME: Duration = Duration::from_secs(5);
const PROPOSE_AGAIN: Duration = Duration::from_secs(60);

/// The fallbacks to store. `Contested` and `ConditionCopied` last until the config or the UID
/// changes.
pub fn next(
    inputs: &Inputs<'_>,
    case: &Case<'_>,
    removals: &mut BTreeMap<String, FallbackRemoval>,
) -> Vec<Fallback> {
    let Case { live, fingerprint, .. } = *case;
    let is_current =
        |fallback: &Fallback| fallback.uid == live.uid && fallback.fingerprint == fingerprint;
    let held = |reason| {
        case.stored
            .iter()
            .copied()
            .find(|fallback| fallback.reason == reason && is_current(fallback))
            .cloned()
    };
    let new = |reason, detail: String| Fallback {
        kind: live.key.phase,
        configuration: live.key.name.clone(),
        reason,
        detail,
        uid: live.uid.clone(),
        fingerprint: fingerprint.into(),
        hidden_from_probes: false,
        entry: None,
        doubted: false,
    };

    let contested = held(Reason::Contested)
        .or(case.is_contested.then(|| new(Reason::Contested, String::new())));
    let copied = held(Reason::ConditionCopied).or_else(|| {
        let mut policies = inputs.watched.policies.iter();
        let (kind, policy) = policies.find(|(_, policy)| policy.follows(live))?;
        Some(new(Reason::ConditionCopied, format!("{kind} {}", policy.metadata.name)))
    });
    let mut earlier = std::mem::take(removals);
    let cannot_call = |(name, evidence): (&String, &Evidence)| {
        let is_about_entry = |fallback: &&Fallback| {
            fallback.reason == Reason::CannotCall
                && fallback.entry.iter().all(|entry| entry == name)
                && (!fallback.hidden_from_probes || is_current(fallback))
        };
        let found = match case.stored.iter().copied().find(is_about_entry) {
            Some(stored) => {
                let removal = removals
                    .entry(name.clone())
                    .or_insert(earlier.remove(name).unwrap_or_default());
                removal.advance(stored, evidence, inputs.now)?
            }
            None => {
                let guard_only_failure = evidence.guard_only_failure.as_ref()?;
                // Store it without waiting for confirmation, or requests would skip a working webhook.
                let is_provisional = !guard_only_failure.is_confirmed;
                removals
                    .insert(name.clone(), FallbackRemoval { is_provisional, ..Default::default() });
                let hidden_from_probes = guard_only_failure.is_hidden_from_probes;
                Fallback {
                    hidden_from_probes,
                    ..new(Reason::CannotCall, guard_only_failure.why.clone())
                }
            }
        };
        Some(Fallback { entry: Some(name.clone()), ..found })
    };
    let contested = if case.is_shipped { None } else { contested };
    contested
        .into_iter()
        .chain(case.evidence.iter().filter_map(cannot_call))
        .chain(copied)
        .collect()
}

impl FallbackRemoval {
    fn advance(
        &mut self,
        stored: &Fallback,
        evidence: &Evidence,
        now: Instant,
    ) -> Option<Fallback> {
        self.is_provisional &= !evidence.guard_only_failure.iter().any(|found| found.is_confirmed);
        // The webhook was up only for a moment. Only the replica that stored the fallback can tell,
        // because another replica's failure may date from before that moment.
        if self.is_provisional && matches!(evidence.health, Health::Failing(_)) {
            return None;
        }
        if let Some((was_doubted, _)) = self.seen.take_if(|(was, _)| *was != stored.doubted) {
            self.was_vetoed = was_doubted;
        }
        let since = self.seen.get_or_insert((stored.doubted, now)).1;
        let can_call = match evidence.access {
            Access::GetsVerdicts(_) => true,
            Access::Connects | Access::GetsErrors => !stored.hidden_from_probes,
            Access::Untried | Access::Fails | Access::OnlyApiserver => false,
        };
        let doubted = match (can_call, stored.doubted) {
            (true, true) if now >= since + VETO_TIME => return None,
            (true, false) => !self.was_vetoed || now >= since + PROPOSE_AGAIN,
            _ => stored.doubted && evidence.guard_only_failure.is_none(),
        };
        self.was_vetoed &= can_call;
        Some(Fallback { doubted, ..stored.clone() })
    }
}
