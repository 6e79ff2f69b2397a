//! `rescue`, `release` and `render`: the same plan, run to its end with no guard in the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::api::DeleteParams;
use kube::{Api, Client};

use super::apply::{Effect, apply};
use super::marks::{self, INLINED, Maker, RECORD, Record, SKIP, Settings};
use super::plan::{self, Action, Claim, Intent, MAX_ROUNDS, Skip, State, Step, Wanted, Write};
use super::{Canary, authority, cni, inline, twin, wanted};
use crate::config::{File, Mode};
use crate::k8s::{Configuration, Key, Snapshot, Trouble, within};
use crate::text::{nearest, printable};

pub struct Session {
    pub client: Client,
    pub cluster: Snapshot,
    pub is_dry_run: bool,
    seed: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(#[from] Trouble),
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

/// For running guards to see a mark, and for an owner that reverts at once to do so.
const REACTION: Duration = Duration::from_secs(1);

impl Session {
    pub async fn open(client: Client, is_dry_run: bool) -> Result<Self, Error> {
        Ok(Self {
            cluster: Configuration::list(&client).await?,
            client,
            is_dry_run,
            seed: wanted::random_seed()?,
        })
    }

    /// The configurations of these names, and the originals of any twins left behind under them.
    pub fn find(&self, names: &[String]) -> Result<Vec<Key>, Error> {
        let mut keys = Vec::new();
        for name in names {
            let has_twin = |key: &Key| {
                self.cluster.get(&marks::twin_key(key)).is_some_and(|twin| marks::is_ours(twin))
            };
            let found: Vec<_> = Key::both(name)
                .into_iter()
                .filter(|key| self.cluster.contains_key(key) || has_twin(key))
                .collect();
            if found.is_empty() {
                return Err(self.unknown(name));
            }
            keys.extend(found);
        }
        Ok(keys)
    }

    /// `file` is `None` where the user gave no config: a twin that exists then keeps its rules.
    pub async fn protection(
        &self,
        keys: &[Key],
        made_by: Maker,
        file: Option<&File>,
    ) -> Result<Wanted, Error> {
        let default = File::default();
        let (is_given, file) = (file.is_some(), file.unwrap_or(&default));
        let canary = Canary::all(&self.cluster).map(|(canary, _)| canary).next();
        let cnis = match canary.as_ref().and_then(|canary| canary.cnis.clone()) {
            None if file.critical.narrows() => cni::detect(&self.client).await?,
            recorded => recorded,
        };
        let mut intents = BTreeMap::new();
        for key in keys {
            if !self.cluster.contains_key(key) {
                return Err(self.unknown(&key.name));
            }
            let asked =
                wanted::settings(file.cluster.as_ref(), &key.name, file.rules(cnis.as_ref()));
            let stored = self.record(key).filter(|_| !is_given).map(|record| record.settings);
            let mut settings = Settings { mode: Mode::Split, ..stored.unwrap_or(asked) };
            settings.address = settings
                .address
                .or(canary.as_ref().map(|canary| canary.address.clone()))
                .filter(|_| made_by == Maker::Render);
            intents.insert(
                key.clone(),
                Intent::Protect(Arc::new(Claim { made_by, guard: None, stamp: 0, settings })),
            );
        }
        Ok(Wanted { intents, ca_bundle: None, seed: self.seed.clone() })
    }

    /// The twin and the original as a rendered change leaves them, whatever is in the cluster now.
    pub fn render(&self, wanted: &Wanted) -> Result<Vec<(Configuration, Configuration)>, Error> {
        let mut clean = self.cluster.clone();
        for key in wanted.intents.keys() {
            let (Some(live), record) = (self.cluster.get(key), self.record(key)) else { continue };
            let mut original = inline::restore(live, record.as_ref()).original;
            original.entries.iter_mut().for_each(|entry| twin::set_condition(entry, None));
            original.foreign_conditions.clear();
            clean.insert(key.clone(), Arc::new(original));
            if let (Some(record), Intent::Protect(claim)) = (record, &wanted.intents[key]) {
                // Only the token is kept, so that rendering again gives the same text.
                let mut seed = Configuration::new(marks::twin_key(key));
                let fresh = Record {
                    made_by: Maker::Render,
                    guard: None,
                    stamp: 0,
                    settings: claim.settings.clone(),
                    retiring: Vec::new(),
                    inlined: None,
                    inline_abandoned: false,
                    withdrawn: false,
                    ..record
                };
                marks::write(&mut seed, RECORD, &fresh);
                clean.insert(seed.key.clone(), Arc::new(seed));
            }
        }
        let (_, after, steps) = plan::rehearse(&clean, wanted);
        check(&steps)?;
        let pair = |key: &Key| {
            Some(((**after.get(&marks::twin_key(key))?).clone(), (**after.get(key)?).clone()))
        };
        Ok(wanted.intents.keys().filter_map(pair).collect())
    }

    /// Makes the plan's writes, telling `done` of each. Nothing is written unless all of it can be.
    pub async fn converge(
        &mut self,
        wanted: &Wanted,
        mut done: impl FnMut(&Write),
    ) -> Result<Vec<Step>, Error> {
        let (writes, after, steps) = self.preflight(wanted).await?;
        if self.is_dry_run {
            writes.iter().for_each(done);
            self.cluster = after;
            return Ok(steps);
        }
        let mut has_paused = writes.is_empty();
        for _ in 0..MAX_ROUNDS {
            let steps = plan::plan(&self.cluster, wanted);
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
                    Err(Trouble::Conflict(_) | Trouble::NotFound(_)) => {}
                    Err(trouble) => return Err(trouble.into()),
                }
            }
            self.cluster = Configuration::list(&self.client).await?;
        }
        let steps = plan::plan(&self.cluster, wanted);
        match steps.iter().find(|step| step.write.is_some()) {
            Some(step) => Err(Error::Contested(step.key.clone())),
            None => Ok(steps),
        }
    }

    /// Rehearses the plan, and has the apiserver dry-run the first write to each object.
    pub async fn preflight(
        &self,
        wanted: &Wanted,
    ) -> Result<(Vec<Write>, Snapshot, Vec<Step>), Error> {
        let (writes, after, steps) = plan::rehearse(&self.cluster, wanted);
        check(&steps)?;
        let mut tried = BTreeSet::new();
        for write in writes.iter().filter(|write| tried.insert(&write.object.key)) {
            match apply(&self.client, write, Effect::DryRun).await {
                Ok(()) | Err(Trouble::Conflict(_) | Trouble::NotFound(_)) => {}
                Err(trouble) => {
                    return Err(Error::Refused {
                        key: write.object.key.clone(),
                        why: trouble.to_string(),
                    });
                }
            }
        }
        Ok((writes, after, steps))
    }

    pub fn release(&self, keys: impl IntoIterator<Item = Key>, skip: Skip) -> Wanted {
        Wanted {
            intents: keys.into_iter().map(|key| (key, Intent::Release(skip))).collect(),
            ..Wanted::default()
        }
    }

    /// Every configuration that has a twin or a mark; with `guard`, only those that are that guard's.
    pub fn marked(&self, guard: Option<&str>) -> BTreeSet<Key> {
        let has_mark = |live: &Configuration| {
            [SKIP, INLINED].iter().any(|mark| live.annotations.contains_key(*mark))
                || live.entries.iter().any(marks::has_condition)
        };
        let marked = self
            .cluster
            .values()
            .filter(|live| !marks::is_ours(live) && has_mark(live))
            .map(|live| live.key.clone());
        let listed: Vec<_> =
            self.canaries(guard).into_iter().flat_map(|(canary, _)| canary.protects).collect();
        let is_its = |key: &Key| {
            guard.is_none()
                || self
                    .record(key)
                    .and_then(|record| record.guard)
                    .map_or(listed.contains(&key.name), |holder| Some(&*holder) == guard)
        };
        marked
            .chain(self.cluster.values().filter_map(|twin| marks::original_key(twin)))
            .filter(is_its)
            .collect()
    }

    /// Tells running guards to stop protecting, and deletes their CA Secrets while twins still let
    /// that past a dead webhook. Returns a line for each Secret.
    pub async fn stand_down(&mut self, guard: Option<&str>) -> Result<Vec<String>, Error> {
        let canaries = self.canaries(guard);
        if !self.is_dry_run && !canaries.is_empty() {
            self.change_canaries(guard, |canary, live| {
                let ca_bundle =
                    live.entries.first().and_then(|entry| entry.client_config.ca_bundle.as_deref());
                Canary { released: true, ..canary }.write(Some(live), ca_bundle)
            })
            .await?;
            tokio::time::sleep(REACTION).await;
        }
        let mut lines = Vec::new();
        for (canary, _) in canaries {
            let (secrets, name) = (
                Api::<Secret>::namespaced(self.client.clone(), &canary.namespace),
                authority::secret_name(&canary.guard),
            );
            let shown = printable(&format!("secret/{name} in {}", canary.namespace)).into_owned();
            let is_ours = within(10, secrets.get_opt(&name))
                .await
                .map(|secret| secret.is_some_and(|secret| authority::is_ours(&secret)));
            let deleted = match is_ours {
                Ok(false) => continue,
                Ok(true) => within(
                    30,
                    secrets.delete(
                        &name,
                        &DeleteParams { dry_run: self.is_dry_run, ..DeleteParams::default() },
                    ),
                )
                .await
                .map(drop),
                Err(trouble) => Err(trouble),
            };
            lines.push(match deleted {
                Ok(()) => format!(
                    "{} {shown}: the guard's CA",
                    if self.is_dry_run { "would delete" } else { "deleted" }
                ),
                Err(trouble) => format!("warning: {shown} is left; delete it by hand: {trouble}"),
            });
        }
        Ok(lines)
    }

    pub async fn delete_canaries(&mut self, guard: Option<&str>) -> Result<Vec<Write>, Error> {
        self.change_canaries(guard, |_, live| {
            Some(Write { action: Action::Delete, object: live.clone(), summary: "the canary" })
        })
        .await
    }

    pub fn record(&self, key: &Key) -> Option<Record> {
        marks::record(&self.cluster, key)
    }

    async fn change_canaries(
        &mut self,
        guard: Option<&str>,
        change: impl Fn(Canary, &Configuration) -> Option<Write>,
    ) -> Result<Vec<Write>, Error> {
        let mut made = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let mut is_done = true;
            for write in
                self.canaries(guard).into_iter().filter_map(|(canary, live)| change(canary, &live))
            {
                match apply(
                    &self.client,
                    &write,
                    if self.is_dry_run { Effect::DryRun } else { Effect::Real },
                )
                .await
                {
                    Err(Trouble::Conflict(_)) => is_done = false,
                    result => made.push(result.map(|()| write)?),
                }
            }
            self.cluster = Configuration::list(&self.client).await?;
            if is_done {
                return Ok(made);
            }
        }
        Err(Trouble::Conflict("the canary keeps changing; stop the guards first".into()).into())
    }

    fn canaries(&self, guard: Option<&str>) -> Vec<(Canary, Configuration)> {
        let chosen = Canary::all(&self.cluster)
            .filter(|(canary, _)| guard.is_none_or(|guard| canary.guard == guard));
        chosen.map(|(canary, live)| (canary, live.clone())).collect()
    }

    fn unknown(&self, name: &str) -> Error {
        let theirs = || self.cluster.values().filter(|live| !marks::is_ours(live));
        // An apiserver's error names the entry, not the configuration.
        let by_entry = theirs()
            .filter(|live| live.entries.iter().any(|entry| entry.name == name))
            .map(|live| live.key.name.as_str());
        let near: BTreeSet<_> =
            by_entry.chain(nearest(name, theirs().map(|live| live.key.name.as_str()))).collect();
        let all: BTreeSet<_> = theirs().map(|live| live.key.name.as_str()).collect();
        let join =
            |names: BTreeSet<&str>| names.into_iter().take(20).collect::<Vec<_>>().join(", ");
        let hint = match (near.is_empty(), all.is_empty()) {
            (false, _) => format!("did you mean {}?", join(near)),
            (true, false) => format!("this cluster has {}", join(all)),
            (true, true) => "this cluster has none; check --context".into(),
        };
        Error::Unknown { name: printable(name).into_owned(), hint }
    }
}

fn check(steps: &[Step]) -> Result<(), Error> {
    let refused = steps.iter().find(|step| step.state == State::Refused);
    refused
        .map_or(Ok(()), |step| Err(Error::Refused { key: step.key.clone(), why: step.why.clone() }))
}
