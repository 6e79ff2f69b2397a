//! `rescue`, `release` and `render`: the same plan, run to its end with no guard in the cluster.

mod release;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use kube::Client;

use super::random_seed;
use crate::config::File;
use crate::k8s::detect::{self, Detection};
use crate::k8s::write::{Effect, apply};
use crate::k8s::{ApiError, list_configurations};
use crate::model::annotations::{self, Canary, Maker, Mode, RECORD, Record, Scope, Settings};
use crate::model::coverage::{Coverage, is_rescued};
use crate::model::standby::Shared;
use crate::model::{Configuration, Configurations, Key, conditions, inline};
use crate::plan::{self, Action, Desired, Intent, MAX_ROUNDS, State, Step, TwinSpec, Write};
use crate::policy::Installed;
use crate::policy::presets::Critical;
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

/// For running guards to see a change, and for an owner that reverts at once to do so.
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

    /// `file` is `None` where the user gave no config: a twin that exists then keeps its rules.
    /// `also` holds more namespaces to make critical. With the result comes what could not be read.
    pub async fn protection(
        &self,
        keys: &[Key],
        made_by: Maker,
        file: Option<&File>,
        also: &BTreeSet<String>,
    ) -> Result<(Desired, Option<ApiError>), Error> {
        let canary = Canary::all(&self.cluster).map(|(canary, _)| canary).next();
        let placed = file.map(|file| file.placed_like(canary.as_ref()));
        let file = placed.as_ref();
        let cluster = file.and_then(|it| it.cluster.clone()).unwrap_or_default();
        let stored = Coverage::stored(&self.cluster).map(|(coverage, _)| coverage);
        let coverage = file.map(File::coverage).or(stored).unwrap_or_default();
        let (installed, mut unread) = self.installed(&coverage, canary.as_ref()).await?;

        let is_rescued = |it: &Configuration| {
            made_by == Maker::Rescue && (keys.contains(&it.key) || is_rescued(&self.cluster, it))
        };
        let restored =
            |it: &Configuration| inline::restore(it, self.record(&it.key).as_ref()).original;
        let originals = Vec::from_iter(annotations::originals(&self.cluster).map(restored));
        let homes = coverage.homes(&originals, is_rescued);
        let existing =
            detect::namespaces(&self.client, homes.namespaces().map(String::as_str).collect())
                .await;
        let existing = existing.map_err(|error| unread = Some(error)).unwrap_or_default();

        let mut intents = BTreeMap::new();
        // Those that were rescued earlier may gate the pods of these.
        for key in keys
            .iter()
            .chain(originals.iter().filter(|it| is_rescued(it)).map(|it| &it.key))
            .unique()
        {
            let live = self.cluster.get(key).ok_or_else(|| self.unknown(&key.name))?;
            let is_given = keys.contains(key);
            let peers = &homes.gated_by(live) & &existing;
            let rendered = if made_by == Maker::Render { peers.clone() } else { BTreeSet::new() };
            let scope =
                Scope { per_entry: true, ..coverage.scope(&key.name, &installed, &rendered) };
            let stored = self
                .record(key)
                .filter(|_| file.is_none() || !is_given)
                .map(|record| record.settings);
            let mut settings = Settings {
                mode: Mode::Split,
                ..stored.unwrap_or(cluster.settings(&key.name, scope))
            };
            let wanted = peers
                .iter()
                .chain(also.iter().filter(|_| is_given))
                .filter(|_| made_by == Maker::Rescue);
            let new = Vec::from_iter(wanted.filter(|it| !settings.scope.covers(it)).cloned());
            if new.is_empty() && !is_given {
                continue;
            }
            settings.scope.rescued.extend(new);
            // What an owner ships must hold for whatever rules it gives the entry later.
            settings.scope.per_entry &= made_by != Maker::Render;
            let shared = Shared::all(&self.cluster).next().filter(|_| made_by == Maker::Render);
            settings.scope.installation = shared.and_then(|it| it.installation);
            let address = settings.address.or(canary.as_ref().map(|canary| canary.address.clone()));
            settings.address = address.filter(|_| made_by == Maker::Render);
            let spec = TwinSpec { made_by, guard: None, stamp: 0, settings, standby: None };
            intents.insert(key.clone(), Intent::Protect(Arc::new(spec)));
        }
        Ok((Desired { intents, seed: self.seed.clone(), ..Desired::default() }, unread))
    }

    /// As a guard recorded it, or else as the cluster shows it now.
    async fn installed(
        &self,
        coverage: &Coverage,
        canary: Option<&Canary>,
    ) -> Result<(Installed, Option<ApiError>), ApiError> {
        let cnis = match canary.and_then(|canary| canary.cnis.clone()) {
            None if coverage.any_critical(Critical::detects_cnis) => {
                detect::cnis(&self.client).await?
            }
            recorded => recorded,
        };
        let mut platforms = canary.map(|it| it.platforms.clone()).unwrap_or_default();
        let mut found = Detection::default();
        if coverage.any_critical(Critical::detects_platforms) {
            found = detect::platforms(&self.client).await;
        }
        platforms.add(&found.platforms);
        Ok((Installed { cnis, platforms }, found.error))
    }

    /// The twin and the original as a rendered change leaves them, whatever is in the cluster now.
    pub fn render(&self, desired: &Desired) -> Result<Vec<(Configuration, Configuration)>, Error> {
        let mut clean = self.cluster.clone();
        for key in desired.intents.keys() {
            let (Some(live), record) = (self.cluster.get(key), self.record(key)) else { continue };
            let mut original = inline::restore(live, record.as_ref()).original;
            original.entries.iter_mut().for_each(conditions::remove_conditions);
            original.foreign_conditions.clear();
            clean.insert(key.clone(), Arc::new(original));
            if let (Some(record), Intent::Protect(spec)) = (record, &desired.intents[key]) {
                // Only the token is kept, so that rendering again gives the same text.
                let mut seed = Configuration::new(annotations::twin_key(key));
                annotations::write(&mut seed, RECORD, &spec.record(record.token));
                clean.insert(seed.key.clone(), Arc::new(seed));
            }
        }
        let (_, after, steps) = plan::rehearse(&clean, desired);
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
    ) -> Result<Vec<Step>, Error> {
        let (writes, after, steps) = plan::rehearse(&self.cluster, desired);
        check(&steps)?;
        if self.is_dry_run {
            writes.iter().for_each(done);
            self.cluster = after;
            return Ok(steps);
        }
        let mut has_paused = writes.is_empty();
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
                    Ok(()) => done(write),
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
        let (writes, _, steps) = plan::rehearse(&self.cluster, desired);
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

    /// Takes the check for an installed guard out of these twins' records, once. A running guard puts it back.
    pub async fn drop_installations(&mut self, keys: &[Key]) -> Result<(), Error> {
        let unchecked = |twin: &Configuration| {
            annotations::original_key(twin).filter(|key| keys.contains(key))?;
            let mut record = annotations::read::<Record>(twin, RECORD).ok()?;
            record.settings.scope.installation.take()?;
            let mut object = twin.clone();
            annotations::write(&mut object, RECORD, &record);
            Some(Write { action: Action::Update, object, summary: "the twin's record" })
        };
        self.change_each(unchecked).await.map(drop)
    }

    pub fn record(&self, key: &Key) -> Option<Record> {
        annotations::record(&self.cluster, key)
    }

    /// Makes the write that `change` gives for each configuration, and tries again after a conflict.
    async fn change_each(
        &mut self,
        change: impl Fn(&Configuration) -> Option<Write>,
    ) -> Result<Vec<Write>, Error> {
        let effect = if self.is_dry_run { Effect::DryRun } else { Effect::Real };
        let mut made = Vec::<Write>::new();
        for _ in 0..MAX_ROUNDS {
            let is_new = |it: &Write| made.iter().all(|done| done.object.key != it.object.key);
            let writes =
                Vec::from_iter(self.cluster.values().filter_map(|it| change(it)).filter(is_new));
            if writes.is_empty() {
                return Ok(made);
            }
            for write in writes {
                match apply(&self.client, &write, effect).await {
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
        Err(ApiError::Conflict("the guard's objects keep changing; stop the guards first".into())
            .into())
    }

    fn unknown(&self, name: &str) -> Error {
        Error::unknown(&self.cluster, name)
    }
}

impl Error {
    /// With the names that may have been meant.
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

fn check(steps: &[Step]) -> Result<(), Error> {
    let first = steps.iter().find(|step| step.status.state == State::Refused);
    first.map_or(Ok(()), |step| Err(refused(&step.key, &step.status.why)))
}

fn refused(key: &Key, why: impl ToString) -> Error {
    Error::Refused { key: key.clone(), why: why.to_string() }
}
