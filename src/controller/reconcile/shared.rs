//! What replicas remember together, in annotations on the canary. No webhook can block a write to that.

use super::Inputs;
use super::revision::Revision;
use crate::controller::tasks::Published;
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
    pub installed: Installed,
    shared: Option<Shared>,
}

/// What the cluster holds.
pub struct Stored<'a> {
    pub live: Option<&'a Configuration>,
    pub claim: Option<Canary>,
    /// By someone else, or by a newer release.
    pub is_taken: bool,
    pub shared: Shared,
}

/// What this replica makes of that.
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
    pub wants_cnis: bool,
    pub wants_platforms: bool,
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
        if let Some(claim) = &claim {
            let installed = &mut memory.installed;
            installed.cnis = claim.cnis.clone().or(installed.cnis.take());
            let known = std::mem::replace(&mut installed.platforms, claim.platforms.clone());
            installed.platforms.add(&known);
        }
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
        installed: &Installed,
    ) -> Agreement {
        let Some(address) = address else {
            return Agreement { stamp_in_force: Some(revision.stamp), ..Agreement::default() };
        };
        let (published, coverage) = (&inputs.published, inputs.config.coverage());
        let wants_cnis = installed.cnis.is_none() && coverage.any_critical(Critical::detects_cnis);
        let wants_platforms = coverage.any_critical(Critical::detects_platforms);
        let claim = revision.claim(
            inputs,
            address,
            self.claim.as_ref(),
            with_detected(installed, published),
        );
        let is_superseded = claim.fingerprint != revision.fingerprint;
        let is_in_force = |stored: &&Canary| {
            stored.fingerprint == revision.fingerprint
                && (&stored.cnis, &stored.platforms) == (&claim.cnis, &claim.platforms)
        };
        let stored = self.live.map(|live| annotations::read::<Coverage>(live, COVERAGE));
        let is_news = !is_superseded
            && match &stored {
                Some(Ok(stored)) => *stored != coverage,
                other => *other != Some(Err(Unreadable::Newer)),
            };
        // Only a first install waits for these. Later, the canary and the twins hold the answers.
        let is_early = !matches!(stored, Some(Ok(_)))
            && (published.installation.is_none()
                || wants_platforms && published.platforms.is_none());
        let hold = match &published.cnis {
            Some(Err(error)) if wants_cnis => Some(
                State::Refused
                    .because(format!("the guard cannot tell which CNI is installed: {error}")),
            ),
            None if wants_cnis => {
                Some(State::Pending.because("the guard is finding out which CNI is installed"))
            }
            _ => is_news.then(|| State::Pending.because("the guard is recording what it covers")),
        };
        Agreement {
            stamp_in_force: self.claim.as_ref().filter(is_in_force).map(|stored| stored.stamp),
            claim: Some(claim),
            is_superseded,
            coverage: (is_news && !is_early).then_some(coverage),
            hold,
            wants_cnis,
            wants_platforms,
        }
    }

    /// Only the config in force changes the fallbacks and the installation.
    pub fn write_into(
        &self,
        canary: &mut Configuration,
        inputs: &Inputs<'_>,
        agreement: &Agreement,
        fallbacks: Vec<Fallback>,
    ) {
        let mut shared = self.shared.clone();
        if agreement.stamp_in_force.is_some() {
            shared.fallbacks = fallbacks;
            if let Some(own) = &inputs.published.installation {
                shared.installation = own.in_force().cloned();
            }
        }
        // An owner's sync would have removed both annotations.
        for live in marked_as_released(inputs).filter(|it| !it.annotations.contains_key(SKIP)) {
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

fn with_detected(recorded: &Installed, published: &Published) -> Installed {
    let mut all = recorded.clone();
    all.cnis = all.cnis.or(published.cnis.clone().and_then(Result::ok).flatten());
    published.platforms.iter().for_each(|found| all.platforms.add(&found.platforms));
    all
}
