//! What the canary should be, and what it shows: whose config is in force, and whether the guard is reached.

use super::revision::Revision;
use super::{Inputs, Memory, Records, Signing, signer};
use crate::config::Cluster;
use crate::controller::tasks::{Published, Requests};
use crate::model::annotations::{
    self, Address, CANARY, COVERAGE, Canary, FORMAT, RELEASED, SHARED, SKIP, Unreadable,
};
use crate::model::coverage::Coverage;
use crate::model::standby::{Fallback, Shared};
use crate::model::{ClientConfig, Configuration};
use crate::plan::{self, Action, State, Status, Write};
use crate::policy::Installed;
use crate::policy::presets::Critical;
use crate::trust::Expectation;

#[derive(Default)]
pub struct CanaryPlan {
    /// `None` while another replica's config is in force.
    pub stamp_in_force: Option<i64>,
    pub write: Option<Write>,
    /// From the canary as it is stored, so that replicas give their twins the same bytes.
    pub ca_bundle: Option<String>,
    /// Why nothing new may be protected.
    pub hold: Option<Status>,
    pub problems: Vec<String>,
    pub is_reachable: bool,
    pub has_certificate: bool,
    pub callers: Vec<Expectation>,
    pub signing: Option<Signing>,
    pub requests: Requests,
    /// As it is stored.
    pub shared: Shared,
    /// The canary is there, and this replica may write it.
    is_writable: bool,
    /// What the canary should say that the guard covers, where it does not yet.
    coverage: Option<Coverage>,
}

const NAME_TAKEN: &str = "the canary's name is taken by someone else, or by a newer release; choose another cluster.name";
const SUPERSEDED: &str = "another replica has loaded a newer config, which is in force; restart this one if that is wrong";

pub fn plan(inputs: &Inputs<'_>, records: &Records, memory: &mut Memory) -> CanaryPlan {
    let Inputs { config, published, .. } = inputs;
    let Memory { revision, installed, signer, shared, .. } = memory;
    let key = Canary::key(&config.cluster.name);
    let live = inputs.configurations.get(&key).map(|live| &**live);
    let stored = live.map(|live| annotations::read::<Canary>(live, CANARY));
    let is_taken = matches!(stored, Some(Err(Unreadable::Foreign | Unreadable::Newer)));
    let stored = stored.and_then(Result::ok);
    revision.advance(inputs, stored.as_ref(), records);
    *shared = live.and_then(|live| annotations::read(live, SHARED).ok()).or(shared.take());
    let shared = shared.clone().unwrap_or_else(|| first_shared(inputs));
    // A guard that only observes is never called, so it needs no canary and no certificate.
    let Some(address) = config.cluster.address() else {
        return CanaryPlan {
            stamp_in_force: Some(revision.stamp),
            has_certificate: true,
            shared,
            ..CanaryPlan::default()
        };
    };

    let callers = signer::callers(live, &inputs.configurations, records);
    let (signing, bundle) = signer.plan(inputs, &address, &callers, live);
    let writable = bundle.as_ref().filter(|_| !is_taken && !revision.is_released());
    if let Some(stored) = &stored {
        installed.cnis = stored.cnis.clone().or(installed.cnis.take());
        let known = std::mem::replace(&mut installed.platforms, stored.platforms.clone());
        installed.platforms.add(&known);
    }
    let coverage = config.coverage();
    let wants_cnis = installed.cnis.is_none() && coverage.any_critical(Critical::detects_cnis);
    let wants_platforms = coverage.any_critical(Critical::detects_platforms);
    let next = next(
        &config.cluster,
        &address,
        revision,
        stored.as_ref(),
        with_detected(installed, published),
    );
    let is_own = next.fingerprint == revision.fingerprint;
    let is_reached = published.reach.reached.as_ref() == Some(&address);
    let coverage =
        Some(coverage).filter(|it| writable.is_some() && is_own && is_reached && is_news(it, live));
    let write = writable
        .and_then(|it| plan::canary::write(&next, live, Some(&ClientConfig::encode_bundle(it))));
    let write_error =
        inputs.writes.errors.get(&key).filter(|_| write.is_some() || coverage.is_some());
    let canary_address = writable.and(stored.as_ref()).map(|stored| stored.address.clone());
    let reach = published.reach.last.as_ref().filter(|_| canary_address.is_some());

    let partial = reach.and_then(|_| published.reach.partial_loss());

    let problems = [
        partial.clone(),
        reach.and_then(|reach| reach.clone().err()).filter(|_| partial.is_none()),
        published.authorities.as_ref().and_then(|authorities| authorities.unsaved.clone()),
        (!is_own).then(|| SUPERSEDED.into()),
        write_error.map(|error| format!("the canary cannot be written: {error}")),
    ];
    let refusal = write_error.map(String::as_str).or(is_taken.then_some(NAME_TAKEN));
    let is_in_force = |it: &&Canary| {
        it.fingerprint == revision.fingerprint
            && (&it.cnis, &it.platforms) == (&next.cnis, &next.platforms)
    };
    let is_early = coverage.is_some()
        || published.installation.is_none()
        || wants_platforms && published.platforms.is_none();
    let keeps_ca = config.ca_bundle.is_none() && !revision.is_released();
    CanaryPlan {
        stamp_in_force: stored.as_ref().filter(is_in_force).map(|stored| stored.stamp),
        write,
        ca_bundle: stored.and(live).and_then(|live| live.ca_bundle().map(str::to_owned)),
        hold: refusal
            .map(|why| State::Refused.because(why))
            .or(hold(published, is_reached, wants_cnis))
            .or(is_early.then(|| State::Pending.because("the guard is recording what it covers"))),
        coverage,
        problems: problems.into_iter().flatten().collect(),
        is_reachable: reach == Some(&Ok(())) && partial.is_none(),
        is_writable: canary_address.is_some(),
        shared,
        has_certificate: bundle.is_some(),
        callers,
        signing,
        requests: Requests {
            ca_validity: keeps_ca.then_some(config.cluster.ca_validity.0),
            canary_address,
            wants_cnis,
            wants_platforms,
            wants_installation: true,
            ..Requests::default()
        },
    }
}

impl CanaryPlan {
    /// Its write, with what replicas share. Only the config in force changes the fallbacks.
    pub fn write_with(&self, inputs: &Inputs<'_>, fallbacks: Vec<Fallback>) -> Option<Write> {
        let live = inputs.configurations.get(&Canary::key(&inputs.config.cluster.name));
        let unchanged = live.filter(|_| self.is_writable).map(|live| Write {
            action: Action::Update,
            object: (**live).clone(),
            summary: "what replicas share",
        });
        let mut write = self.write.clone().or(unchanged)?;
        let fallbacks =
            self.stamp_in_force.map_or_else(|| self.shared.fallbacks.clone(), |_| fallbacks);
        let mut shared = Shared { fallbacks, ..self.shared.clone() };
        // An owner's sync would have removed both annotations.
        for live in marked_as_released(inputs).filter(|it| !it.annotations.contains_key(SKIP)) {
            shared.released.remove(&live.key.to_string());
        }
        if let Some(own) =
            inputs.published.installation.as_ref().filter(|_| self.stamp_in_force.is_some())
        {
            shared.installation = own.in_force().cloned();
        }
        match annotations::read::<Shared>(&write.object, SHARED) {
            Ok(stored) if stored == shared => {}
            Err(Unreadable::Newer) => {}
            _ => annotations::write(&mut write.object, SHARED, &shared),
        }
        self.coverage.iter().for_each(|it| annotations::write(&mut write.object, COVERAGE, it));
        live.is_none_or(|live| **live != write.object).then_some(write)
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

fn is_news(coverage: &Coverage, live: Option<&Configuration>) -> bool {
    match live.map(|live| annotations::read::<Coverage>(live, COVERAGE)) {
        Some(Ok(stored)) => stored != *coverage,
        other => other != Some(Err(Unreadable::Newer)),
    }
}

/// The stored canary, unless this replica's config is newer than the one that it names.
fn next(
    cluster: &Cluster,
    address: &Address,
    own: &Revision,
    stored: Option<&Canary>,
    Installed { cnis, platforms }: Installed,
) -> Canary {
    let mut next = match stored {
        Some(stored) if stored.fingerprint == own.fingerprint || stored.stamp > own.stamp => {
            stored.clone()
        }
        _ => Canary {
            format: FORMAT,
            guard: cluster.name.clone(),
            namespace: cluster.namespace.clone(),
            address: address.clone(),
            stamp: own.stamp,
            fingerprint: own.fingerprint.clone(),
            protects: cluster.protect.iter().map(|protect| protect.name.clone()).collect(),
            cnis: None,
            platforms: platforms.clone(),
            released: false,
        },
    };
    if stored.is_some_and(|stored| stored.cnis != cnis || stored.platforms != platforms) {
        // Detection changes the rules, and those must outrank the same config's earlier ones.
        next.stamp = next.stamp.saturating_add(1);
    }
    Canary { cnis, platforms, released: false, ..next }
}

fn hold(published: &Published, is_reached: bool, wants_cnis: bool) -> Option<Status> {
    Some(match (&published.reach.last, &published.cnis) {
        (Some(Err(why)), _) if !is_reached => State::NeverReached.because(why),
        _ if !is_reached => State::Pending.because("the canary has not come back yet"),
        (_, Some(Err(error))) if wants_cnis => {
            State::Refused.because(format!("the guard cannot tell which CNI is installed: {error}"))
        }
        (_, None) if wants_cnis => {
            State::Pending.because("the guard is finding out which CNI is installed")
        }
        _ => return None,
    })
}
