//! From the live and the desired state to each configuration's next write, and the state
//! that is reported for it. No I/O.
//!
//! One invariant orders everything: **the twin covers whatever the live condition excludes.** So
//! the twin is written first and deleted last, and is narrowed only once the original has changed.
//! Each write is conditional on the version that was read, and there is one write a configuration,
//! so it is safe to stop after any of them, and for several planners to run at once.

mod budget;
pub mod canary;
mod facts;
pub mod hold;
mod pair;
mod precedence;
mod shape;
mod status;
mod step;
#[cfg(test)]
mod tests;
mod twin;
pub mod witness;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use self::facts::{Access, Actor, EntryFacts, Facts, Health, Reach};
use self::pair::DesiredPair;
pub use self::status::{State, Status};
pub use self::step::{Current, step};
pub use self::write::{Action, Planned, Write};
use crate::model::annotations;
use crate::model::stage::Position;
use crate::model::twin_state::{FORMAT, Maker, Settings, TwinState};
use crate::model::{Configuration, Configurations, Key, timeouts};

#[derive(Clone, Debug, Default)]
pub struct Desired {
    /// By the original's key. Whatever is not listed is left alone.
    pub intents: BTreeMap<Key, Intent>,
    /// The guard's CAs, in base64. Where `None`, a twin keeps those it has.
    pub ca_bundle: Option<String>,
    /// Random. New tokens are derived from it, which keeps the plan pure.
    pub seed: String,
    /// What to report for each configuration that may not be protected yet.
    pub holds: BTreeMap<Key, Status>,
    /// What to report instead of `protected`, for each whose protection falls short.
    pub shortfalls: BTreeMap<Key, Status>,
    /// Those that `release NAME` has released, whatever their annotations say now.
    pub skipped: BTreeSet<Key>,
    /// Why the apiserver refused each configuration's last write.
    pub write_errors: BTreeMap<Key, String>,
    /// `release --all` was run, so nothing is written.
    pub is_released: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    /// Make or update the twin by this spec, and add the condition.
    Protect(Arc<TwinSpec>),
    /// Replaces `Protect` once a command has written the twin. A running guard may have taken the
    /// twin over since then, so only the original is still written.
    Finish(Arc<TwinSpec>),
    /// Repair what exists, by the twin's own state, and protect nothing new.
    Keep,
    /// As `Keep`, but where a condition has lost its twin, make one by this spec.
    Cover(Arc<TwinSpec>),
    /// The config with this stamp no longer lists it. Note that on the twin, so that replicas with
    /// an older config stop repairing it, and then release it.
    Withdraw(i64),
    Release(Skip),
    /// Remove the annotations of a release, and nothing else.
    Unmark,
}

/// Who asks for a twin, and with which settings.
#[derive(Clone, Debug, PartialEq)]
pub struct TwinSpec {
    pub made_by: Maker,
    pub guard: Option<String>,
    pub stamp: i64,
    pub settings: Settings,
    /// From [`step`].
    pub position: Position,
}

/// What becomes of the annotation that keeps guards away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    Set,
    Clear,
    Leave,
}

pub fn plan(cluster: &Configurations, desired: &Desired) -> Vec<Planned> {
    // Twins that are not ours to write share the time budget too.
    let keys: BTreeSet<_> =
        desired.intents.keys().cloned().chain(annotations::twinned(cluster)).collect();
    let pair_for = |key: Key| {
        DesiredPair::new(cluster, desired.intents.get(&key).unwrap_or(&Intent::Keep), key, desired)
    };
    let mut pairs: Vec<_> = keys.into_iter().map(pair_for).collect();
    let state_of = |pair: &DesiredPair| TwinState::read(pair.twin.as_ref()?).ok();
    let desired_states: Vec<_> = pairs.iter().map(state_of).collect();
    let twins = pairs.iter_mut().zip(&desired_states);
    let overruns = budget::fit(
        twins.filter_map(|(pair, twin_state)| Some((pair.twin.as_mut()?, twin_state.as_ref()))),
    );

    for (pair, twin_state) in pairs.iter_mut().zip(&desired_states) {
        let twin = annotations::twin_key(&pair.key);
        let own = overruns.iter().filter(|overrun| overrun.twins.contains(&twin));
        pair.warnings.extend(own.map(|overrun| overrun.text.clone()));
        if let (Some(original), Some(twin), Some(twin_state), State::Protected) =
            (&pair.original, &pair.twin, twin_state, pair.status.state)
        {
            let cuts = timeouts::cuts(original, twin, twin_state);
            pair.waits.extend(cuts.iter().map(ToString::to_string));
        }
    }
    pairs.retain(|pair| desired.intents.contains_key(&pair.key));
    pairs.into_iter().map(|pair| pair.next_step(cluster, desired)).collect()
}

/// Why the plan would refuse to protect this configuration by this spec.
pub fn refusal(cluster: &Configurations, key: &Key, spec: TwinSpec) -> Option<String> {
    let intent = Intent::Protect(Arc::new(spec));
    let Status { state, why } =
        DesiredPair::new(cluster, &intent, key.clone(), &Desired::default()).status;
    (state == State::Refused).then_some(why)
}

/// Each twin that a guard would rewrite by the twin's own state, as the guard would leave it.
pub fn repaired_twins(cluster: &Configurations) -> Configurations {
    let intents = annotations::twinned(cluster).map(|key| (key, Intent::Keep)).collect();
    let steps = plan(cluster, &Desired { intents, ..Desired::default() });
    let written = steps.into_iter().filter_map(|step| Some(step.write?.object));
    written.map(|object| (object.key.clone(), Arc::new(object))).collect()
}

/// Every write that the plan would make if nobody else wrote, the cluster after them, and the last steps.
pub fn simulate(
    cluster: &Configurations,
    desired: &Desired,
) -> (Vec<Write>, Configurations, Vec<Planned>) {
    let mut cluster = cluster.clone();
    let mut writes = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let next: Vec<_> =
            plan(&cluster, desired).into_iter().filter_map(|step| step.write).collect();
        if next.is_empty() {
            break;
        }
        next.iter().for_each(|write| write.pretend(&mut cluster));
        writes.extend(next);
    }
    let steps = plan(&cluster, desired);
    (writes, cluster, steps)
}

/// No change takes more than four writes; the rest is room for conflicts.
pub const MAX_ROUNDS: usize = 12;

impl Desired {
    /// Lets a command write each twin only once, so that it does not fight a guard that takes the
    /// twin over.
    pub fn note_written(&mut self, object: &Configuration) {
        let intent = annotations::original_key(object).and_then(|key| self.intents.get_mut(&key));
        if let Some(intent) = intent
            && let Intent::Protect(spec) = intent
        {
            *intent = Intent::Finish(spec.clone());
        }
    }
}

impl TwinSpec {
    /// A spec that changes nothing but the twin's position.
    pub fn moving(twin_state: TwinState, position: Position) -> Self {
        let TwinState { made_by, guard, stamp, settings, .. } = twin_state;
        Self { made_by, guard, stamp, settings, position }
    }

    /// The state of a twin that has no history.
    pub fn twin_state(&self, token: String) -> TwinState {
        let Self { made_by, guard, stamp, settings, position } = self.clone();
        TwinState {
            format: FORMAT,
            made_by,
            guard,
            stamp,
            token,
            settings,
            retiring: Vec::new(),
            inlined: None,
            inline_abandoned: false,
            withdrawn: false,
            position,
        }
    }
}

impl Intent {
    fn spec(&self) -> Option<&TwinSpec> {
        match self {
            Self::Protect(spec) | Self::Finish(spec) | Self::Cover(spec) => Some(spec),
            _ => None,
        }
    }
}
