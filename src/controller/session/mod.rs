//! `rescue`, `release` and `render`: the same plan, run to its end with no guard in the cluster.

mod release;
mod request;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use kube::Client;

pub use self::request::{Request, RequestKind};
use super::random_seed;
use crate::k8s::write::{Effect, apply};
use crate::k8s::{ApiError, list_configurations};
use crate::model::annotations::{self, CANARY, Canary, TWIN_STATE};
use crate::model::twin_entry::original_name;
use crate::model::twin_state::TwinState;
use crate::model::{Configuration, Configurations, Key, conditions, inline};
use crate::plan::{self, Desired, Intent, MAX_ROUNDS, Planned, State, Write};
use crate::text::{nearest, printable};

pub struct Session {
    pub client: Client,
    pub cluster: Configurations,
    pub is_dry_run: bool,
    seed: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(#[from] ApiError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("there is no webhook configuration named \"{name}\"; {hint}")]
    Unknown { name: String, hint: String },
    #[error("{key}: {why}. Nothing was changed")]
    Refused { key: Key, why: String },
    #[error(
        "{0}: its owner keeps undoing the change. Stop the owner and run this again, or have it ship what `webhook-guard render` prints"
    )]
    Contested(Key),
}

/// Time for running guards to see a change, and for an owner to revert it if it is going to.
const REACTION: Duration = Duration::from_secs(1);

impl Session {
    pub async fn open(client: Client, is_dry_run: bool) -> Result<Self, Error> {
        let cluster = list_configurations(&client).await?;
        Ok(Self { client, cluster, is_dry_run, seed: random_seed()? })
    }

    /// The configurations of these names, and the originals of any twins left behind under them.
    pub fn find(&self, names: &[String]) -> Result<Vec<Key>, Error> {
        let mut keys = Vec::new();
        for name in names {
            let has_twin = |key: &Key| annotations::twinned(&self.cluster).contains(key);
            let mut found = Key::both(name).to_vec();
            found.retain(|key| self.cluster.contains_key(key) || has_twin(key));
            if found.is_empty() {
                return Err(self.unknown(name));
            }
            keys.extend(found);
        }
        Ok(keys)
    }

    /// Forgets the canaries of all other guards, so that their addresses and rules play no part.
    pub fn see_only_guard(&mut self, guard: &str) {
        let own = Canary::key(guard);
        self.cluster.retain(|key, live| *key == own || annotations::role(live) != Some(CANARY));
    }

    /// The twin and the original as a rendered change leaves them, whatever is in the cluster now.
    pub fn render(&self, desired: &Desired) -> Result<Vec<(Configuration, Configuration)>, Error> {
        let mut clean = self.cluster.clone();
        for key in desired.intents.keys() {
            let (Some(live), twin_state) = (self.cluster.get(key), self.twin_state(key)) else {
                continue;
            };
            let mut original = inline::restore(live, twin_state.as_ref()).original;
            original.entries.iter_mut().for_each(conditions::remove_conditions);
            original.foreign_conditions.clear();
            clean.insert(key.clone(), Arc::new(original));
            if let (Some(twin_state), Intent::Protect(spec)) = (twin_state, &desired.intents[key]) {
                // Only the token is kept, so that rendering again gives the same text.
                let mut seed = Configuration::new(annotations::twin_key(key));
                annotations::write(&mut seed, TWIN_STATE, &spec.twin_state(twin_state.token));
                clean.insert(seed.key.clone(), Arc::new(seed));
            }
        }
        let (_, after, steps) = plan::simulate(&clean, desired);
        check(&steps)?;
        let pair = |key: &Key| {
            Some(((**after.get(&annotations::twin_key(key))?).clone(), (**after.get(key)?).clone()))
        };
        Ok(desired.intents.keys().filter_map(pair).collect())
    }

    /// Makes the plan's writes, telling `done` of each. Call [`Self::preflight`] before any change.
    pub async fn converge(
        &mut self,
        desired: &Desired,
        mut done: impl FnMut(&Write),
    ) -> Result<Vec<Planned>, Error> {
        let (writes, after, steps) = plan::simulate(&self.cluster, desired);
        check(&steps)?;
        if self.is_dry_run {
            writes.iter().for_each(done);
            self.cluster = after;
            return Ok(steps);
        }
        let mut has_paused = writes.is_empty();
        let desired = &mut desired.clone();
        for _ in 0..MAX_ROUNDS {
            let steps = plan::plan(&self.cluster, desired);
            let writes: Vec<_> = steps.iter().filter_map(|step| step.write.as_ref()).collect();
            if writes.is_empty() && has_paused {
                return Ok(steps);
            }
            has_paused = writes.is_empty();
            if has_paused {
                tokio::time::sleep(REACTION).await;
            }
            for write in writes {
                match apply(&self.client, write, Effect::Real).await {
                    Ok(()) => {
                        done(write);
                        desired.note_written(&write.object);
                    }
                    Err(ApiError::Conflict(_) | ApiError::NotFound(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            self.cluster = list_configurations(&self.client).await?;
        }
        let steps = plan::plan(&self.cluster, desired);
        match steps.iter().find(|step| step.write.is_some()) {
            Some(step) => Err(Error::Contested(step.key.clone())),
            None => Ok(steps),
        }
    }

    /// Has the apiserver dry-run the first write to each object, so that a refusal changes nothing.
    pub async fn preflight(&self, desired: &Desired) -> Result<(), Error> {
        let (writes, _, steps) = plan::simulate(&self.cluster, desired);
        check(&steps)?;
        let mut tried = BTreeSet::new();
        for write in writes.iter().filter(|write| tried.insert(&write.object.key)) {
            match apply(&self.client, write, Effect::DryRun).await {
                Ok(()) | Err(ApiError::Conflict(_) | ApiError::NotFound(_)) => {}
                Err(error) => return Err(refused(&write.object.key, error)),
            }
        }
        Ok(())
    }

    /// The configurations with an entry of this name, which is all that the apiserver's errors show.
    pub fn holders_of_entry(&self, entry: &str) -> BTreeSet<String> {
        let has_entry = |live: &&Configuration| {
            live.entries.iter().any(|known| known.name == original_name(entry))
        };
        annotations::originals(&self.cluster)
            .filter(has_entry)
            .map(|live| live.key.name.clone())
            .collect()
    }

    pub fn twin_state(&self, key: &Key) -> Option<TwinState> {
        TwinState::of(&self.cluster, key)
    }

    /// Makes the write that `change` gives for each configuration, and tries again after a conflict.
    async fn change_each(
        &mut self,
        change: impl Fn(&Configuration) -> Option<Write>,
    ) -> Result<Vec<Write>, Error> {
        let effect = if self.is_dry_run { Effect::DryRun } else { Effect::Real };
        let mut made = Vec::<Write>::new();
        for _ in 0..MAX_ROUNDS {
            let is_new =
                |write: &Write| made.iter().all(|done| done.object.key != write.object.key);
            let writes = Vec::from_iter(
                self.cluster.values().filter_map(|live| change(live)).filter(is_new),
            );
            if writes.is_empty() {
                return Ok(made);
            }
            for write in writes {
                match apply(&self.client, &write, effect).await {
                    // A real run would try again.
                    Err(ApiError::Conflict(_)) if self.is_dry_run => made.push(write),
                    Err(ApiError::Conflict(_) | ApiError::NotFound(_)) => {}
                    result => made.push(result.map(|()| write)?),
                }
            }
            if self.is_dry_run {
                made.iter().for_each(|write| write.pretend(&mut self.cluster))
            } else {
                self.cluster = list_configurations(&self.client).await?
            }
        }
        Err(ApiError::Conflict("the guard's objects keep changing; run this again".into()).into())
    }

    fn unknown(&self, name: &str) -> Error {
        Error::unknown(&self.cluster, name)
    }
}

impl Error {
    /// The error for an unknown name, with suggestions.
    pub fn unknown(cluster: &Configurations, name: &str) -> Self {
        let originals = || annotations::originals(cluster);
        let names = || originals().map(|live| live.key.name.as_str());
        // An apiserver's error names the entry, not the configuration.
        let has_entry = |live: &&Configuration| live.entries.iter().any(|entry| entry.name == name);
        let by_entry = originals().filter(has_entry).map(|live| live.key.name.as_str());
        let near = by_entry.chain(nearest(name, names())).sorted().dedup().take(20).join(", ");
        let hint = match names().sorted().dedup().take(20).join(", ") {
            _ if !near.is_empty() => format!("did you mean {near}?"),
            all if all.is_empty() => "this cluster has none; check --context".into(),
            all => format!("this cluster has {all}"),
        };
        Error::Unknown { name: printable(name).into_owned(), hint }
    }
}

fn check(steps: &[Planned]) -> Result<(), Error> {
    let first = steps.iter().find(|step| step.status.state == State::Refused);
    first.map_or(Ok(()), |step| Err(refused(&step.key, &step.status.why)))
}

fn refused(key: &Key, why: impl ToString) -> Error {
    Error::Refused { key: key.clone(), why: why.to_string() }
}
