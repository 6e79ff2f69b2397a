//! What replicas remember together, in annotations on the canary. No webhook can block a write to that.

use std::collections::{BTreeMap, BTreeSet};

use super::Inputs;
use super::revision::Revision;
use crate::k8s::ApiError;
use crate::k8s::detect::{self, Detection};
use crate::model::Configuration;
use crate::model::annotations::{
    self, Address, CANARY, COVERAGE, Canary, FORMAT, RELEASED, SHARED, SKIP, Unreadable,
};
use crate::model::coverage::Coverage;
use crate::model::standby::{Fallback, Shared};
use crate::plan::{State, Status};
use crate::policy::Installed;
use crate::policy::presets::Critical;

/// This replica's copy, so that a canary that was deleted comes back with it.
#[derive(Default)]
pub struct SharedMemory {
    shared: Option<Shared>,
    /// What this replica has detected has been in force at least once.
    has_detected: bool,
}

/// What the cluster holds.
pub struct Stored<'a> {
    pub live: Option<&'a Configuration>,
    pub claim: Option<Canary>,
    /// The canary's name is in use by someone else, or by a newer release.
    pub is_taken: bool,
    pub shared: Shared,
}

/// What this replica concludes from [`Stored`].
#[derive(Default)]
pub struct Agreement {
    /// `None` for a guard that only observes, which stores nothing.
    pub claim: Option<Canary>,
    /// `None` while another replica's config is in force.
    pub stamp_in_force: Option<i64>,
    pub is_superseded: bool,
    /// What the guard covers, where the canary does not say so yet.
    pub coverage: Option<Coverage>,
    /// Why nothing new may be protected.
    pub hold: Option<Status>,
    /// What is installed, where the canary does not say so yet.
    pub installed: Option<Installed>,
    /// Why the guard cannot detect what is installed.
    pub blindness: Option<String>,
    pub wants_platforms: bool,
}

/// What a pass has found, for the fields of [`Shared`] that have these names.
pub struct Findings {
    pub fallbacks: Vec<Fallback>,
    pub held: BTreeSet<String>,
    pub refused: BTreeMap<String, String>,
}

impl<'a> Stored<'a> {
    pub fn read(inputs: &'a Inputs<'_>, memory: &mut SharedMemory) -> Self {
        let live = inputs
            .configurations
            .get(&Canary::key(&inputs.config.cluster.name))
            .map(|live| &**live);
        let claim = live.map(|live| annotations::read::<Canary>(live, CANARY));
        let is_taken = matches!(claim, Some(Err(Unreadable::Foreign | Unreadable::Newer)));
        let claim = claim.and_then(Result::ok);
        memory.shared =
            live.and_then(|live| annotations::read(live, SHARED).ok()).or(memory.shared.take());
        let shared = memory.shared.clone().unwrap_or_else(|| first_shared(inputs));
        Self { live, claim, is_taken, shared }
    }

    pub fn agree(
        &self,
        inputs: &Inputs<'_>,
        address: Option<&Address>,
        revision: &Revision,
        memory: &mut SharedMemory,
    ) -> Agreement {
        let Some(address) = address else {
            return Agreement { stamp_in_force: Some(revision.stamp), ..Agreement::default() };
        };
        let published = &inputs.published;
        let coverage = inputs.config.coverage();
        let detects = coverage.criticals().any(Critical::detects);
        let found = if detects { detection(inputs) } else { None };
        let recorded = self.shared.installed.as_ref();
        let installed = found
            .as_ref()
            .map(|found| found.installed(recorded.unwrap_or(&Installed::default())))
            .filter(|installed| recorded != Some(installed));
        memory.has_detected |= found.is_some() && installed.is_none();
        let claim = revision.claim(inputs, address, self.claim.as_ref(), installed.is_some());
        let is_superseded = claim.fingerprint != revision.fingerprint;
        let is_in_force = |stored: &&Canary| stored.fingerprint == revision.fingerprint;
        let stored = self.live.map(|live| annotations::read::<Coverage>(live, COVERAGE));
        let is_news = !is_superseded
            && match &stored {
                Some(Ok(stored)) => *stored != coverage,
                other => *other != Some(Err(Unreadable::Newer)),
            };
        // On a first install, wait for the installation check. Later, the canary and the twins hold
        // its result.
        let is_early = !matches!(stored, Some(Ok(_))) && published.installation.is_none();
        let hold = if detects && !memory.has_detected {
            Some(State::Pending.because("the guard is finding out which CNI is installed"))
        } else {
            is_news.then(|| State::Pending.because("the guard is recording what it covers"))
        };
        let refusal = found
            .and_then(|found| found.error)
            .filter(|error| matches!(error, ApiError::Forbidden(_)));
        Agreement {
            stamp_in_force: self.claim.as_ref().filter(is_in_force).map(|stored| stored.stamp),
            claim: Some(claim),
            is_superseded,
            coverage: (is_news && !is_early).then_some(coverage),
            hold,
            installed,
            blindness: refusal
                .map(|why| format!("the guard cannot tell {}: {why}", detect::UNSEEN)),
            wants_platforms: detects,
        }
    }

    /// Only the config in force changes the fallbacks and the installation.
    pub fn write_into(
        &self,
        canary: &mut Configuration,
        inputs: &Inputs<'_>,
        agreement: &Agreement,
        Findings { fallbacks, held, refused }: Findings,
    ) {
        let mut shared = self.shared.clone();
        shared.installed = agreement.installed.clone().or(shared.installed);
        if agreement.stamp_in_force.is_some() {
            shared.fallbacks = fallbacks;
            shared.held = held;
            shared.refused = refused;
            if let Some(own) = &inputs.published.installation {
                shared.installation = own.in_force().cloned();
            }
        }
        // Only one of the two annotations is gone, so a person took the release back. An owner's
        // sync removes both.
        for live in marked_as_released(inputs).filter(|live| !live.annotations.contains_key(SKIP)) {
            shared.released.remove(&live.key.to_string());
        }
        match annotations::read::<Shared>(canary, SHARED) {
            Ok(stored) if stored == shared => {}
            Err(Unreadable::Newer) => {}
            _ => annotations::write(canary, SHARED, &shared),
        }
        agreement
            .coverage
            .iter()
            .for_each(|coverage| annotations::write(canary, COVERAGE, coverage));
    }
}

fn first_shared(inputs: &Inputs<'_>) -> Shared {
    let released = marked_as_released(inputs).map(|live| live.key.to_string()).collect();
    Shared { format: FORMAT, seed: inputs.seed.into(), released, ..Shared::default() }
}

fn marked_as_released<'a>(inputs: &'a Inputs<'_>) -> impl Iterator<Item = &'a Configuration> {
    let all = inputs.configurations.values().map(|live| &**live);
    all.filter(|live| live.annotations.contains_key(RELEASED))
}

/// `None` until both the bindings and the apiserver's own signs have been asked for.
fn detection(inputs: &Inputs<'_>) -> Option<Detection> {
    let server = inputs.published.platforms.as_ref()?;
    let mut found = inputs.watched.bindings.clone()?;
    found.evidence.signs.versions = server.evidence.signs.versions.clone();
    found.evidence.signs.api_groups = server.evidence.signs.api_groups.clone();
    found.error = found.error.or(server.error.clone());
    Some(found)
}
