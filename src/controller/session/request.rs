//! What `rescue` and `render` ask of the plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;

use super::{Error, Session};
use crate::config::{Cluster, File};
use crate::k8s::ApiError;
use crate::k8s::detect;
use crate::model::annotations::{self, Canary};
use crate::model::conditions::{CONDITION, RENDERED};
use crate::model::coverage::Coverage;
use crate::model::stage::{Position, Stage};
use crate::model::standby::Shared;
use crate::model::twin_state::{Lifeline, Maker, Mode, Scope, Settings, Starting, TwinState};
use crate::model::{Configuration, Key, inline};
use crate::plan::{self, Actor, Current, Desired, Facts, Intent, Skip, TwinSpec};
use crate::policy::Installed;
use crate::policy::allowance::Allowance;
use crate::policy::presets::Critical;

pub struct Request<'a> {
    pub keys: &'a [Key],
    /// `None` where the user gave no config: a twin that exists then keeps its rules.
    pub file: Option<&'a File>,
    pub kind: RequestKind<'a>,
}

pub enum RequestKind<'a> {
    Render,
    Rescue {
        /// More namespaces to make critical.
        also: &'a BTreeSet<String>,
        allowances: &'a [Allowance],
        despite_denials: bool,
        /// Under `--broken`, which names nobody and so opens no namespace: each one's `Scope::starting`.
        starting: Option<&'a BTreeMap<Key, Starting>>,
    },
}

/// What the twins of one request have in common.
struct Basis {
    cluster: Cluster,
    coverage: Coverage,
    installed: Installed,
    canary: Option<Canary>,
}

impl Session {
    /// Returns what the plan should reach, and an error if part of the cluster could not be read.
    pub async fn protection(
        &self,
        request: &Request<'_>,
    ) -> Result<(Desired, Option<ApiError>), Error> {
        let Request { keys, file, kind } = request;
        let canary = Canary::all(&self.cluster).map(|(canary, _)| canary).next();
        let file = file.map(|file| file.placed_like(canary.as_ref()));
        // If there are several guards, prefer one that covers these configurations.
        let stored = Coverage::all_stored(&self.cluster).map(|(coverage, _)| coverage);
        let stored =
            stored.min_by_key(|coverage| keys.iter().all(|key| coverage.mode(&key.name).is_none()));
        let coverage = file.as_ref().map(File::coverage).or(stored).unwrap_or_default();
        let (installed, mut unread) = self.installed(&coverage).await;
        let has_file = file.is_some();
        let cluster = file.and_then(|file| file.cluster).unwrap_or_default();
        let basis = Basis { cluster, coverage, installed, canary };

        let is_named = |original: &Configuration| match kind {
            RequestKind::Render => false,
            RequestKind::Rescue { starting, .. } => {
                starting.is_none() && keys.contains(&original.key)
                    || self
                        .twin_state(&original.key)
                        .is_some_and(|state| state.is_rescued_by_name())
            }
        };
        let restored = |live: &Configuration| {
            inline::restore(live, self.twin_state(&live.key).as_ref()).original
        };
        let originals = Vec::from_iter(annotations::originals(&self.cluster).map(restored));
        let webhook_namespaces = basis.coverage.webhook_namespaces(&originals, is_named);
        let existing = detect::namespaces(
            &self.client,
            webhook_namespaces.namespaces().map(String::as_str).collect(),
        )
        .await;
        let existing = existing.map_err(|error| unread = Some(error)).unwrap_or_default();

        let mut intents = BTreeMap::new();
        // A webhook that was rescued earlier may block the pods of the ones being rescued now.
        let earlier =
            originals.iter().filter(|original| is_named(original)).map(|original| &original.key);
        for key in keys.iter().chain(earlier).unique() {
            let original = match self.cluster.get(key) {
                Some(live) => restored(live),
                // Only the twin of this kind is left, and the other kind is what was meant.
                None if Key::both(&key.name)
                    .iter()
                    .any(|other| self.cluster.contains_key(other)) =>
                {
                    continue;
                }
                None => return Err(self.unknown(&key.name)),
            };
            let peers = &webhook_namespaces.gated_by(&original) & &existing;
            let stored = self.twin_state(key);
            let spec = match (kind, stored) {
                (RequestKind::Render, stored) => {
                    let stored = if has_file { None } else { stored };
                    self.rendered(&basis, key, stored, &peers)
                }
                (RequestKind::Rescue { .. }, Some(stored)) if !keys.contains(key) => {
                    let mut spec = TwinSpec::moving(stored.clone(), stored.position);
                    if !widen(&mut spec.settings.scope, &peers) {
                        continue;
                    }
                    spec
                }
                (RequestKind::Rescue { also, allowances, despite_denials, starting }, stored) => {
                    let actor = Actor::Rescue { despite_denials: *despite_denials };
                    let position = step(stored.as_ref(), actor);
                    let is_guards = stored
                        .as_ref()
                        .is_some_and(|twin_state| twin_state.made_by == Maker::Guard);
                    let stored = if is_guards || !has_file { stored } else { None };
                    let is_kept =
                        stored.as_ref().is_some_and(|state| !state.settings.scope.is_detected);
                    let mut settings = basis.settings(key, stored, &BTreeSet::new());
                    let scope = &mut settings.scope;
                    if !is_kept {
                        let policy = basis.coverage.policy_for(&key.name);
                        scope.rules = policy.rules(&basis.installed);
                        scope.awaited = policy.awaited(&basis.installed);
                        scope.is_detected = !has_file;
                    }
                    match starting {
                        Some(starting) => {
                            scope.starting.extend(starting.get(key).cloned().unwrap_or_default())
                        }
                        None if !basis.coverage.trusts_namespace_of(&key.name) => {}
                        // A guard goes by its own `ownNamespace`, and keeps this only until the webhook recovers.
                        None if is_guards => {
                            scope.rescued.extend(scope.uncovered_namespaces(&original))
                        }
                        None => scope.own_namespace = true,
                    }
                    widen(scope, &(&peers | also));
                    for rule in
                        allowances.iter().flat_map(|allowance| allowance.rules(&basis.installed))
                    {
                        if !scope.allowed.contains(&rule) {
                            scope.allowed.push(rule);
                        }
                    }
                    // A rescue must hold after its guard is uninstalled.
                    scope.installation = None;
                    let lifeline = Lifeline {
                        rules: basis.coverage.lifeline_rules(&key.name, &basis.installed),
                        ..Lifeline::default()
                    };
                    let settings =
                        Settings { mode: Mode::Standby, address: None, lifeline, ..settings };
                    TwinSpec { made_by: Maker::Rescue, guard: None, stamp: 0, settings, position }
                }
            };
            intents.insert(key.clone(), Intent::Protect(Arc::new(spec)));
        }
        // All that are rescued share one time budget, so each new one changes the others' timeouts.
        let is_rescues = |key: &&Key| {
            self.twin_state(key).is_some_and(|twin_state| twin_state.made_by == Maker::Rescue)
        };
        if matches!(kind, RequestKind::Rescue { .. }) {
            for key in originals.iter().map(|original| &original.key).filter(is_rescues) {
                intents.entry(key.clone()).or_insert(Intent::Keep);
            }
        }
        Ok((Desired { intents, seed: self.seed.clone(), ..Desired::default() }, unread))
    }

    pub fn is_rescued(&self, key: &Key) -> bool {
        let has_own_condition = || {
            let mut entries = self.cluster.get(key).into_iter().flat_map(|live| &live.entries);
            entries.any(|entry| {
                entry.condition(CONDITION).is_some() && entry.condition(RENDERED).is_some()
            })
        };
        self.twin_state(key).is_some_and(|twin_state| match twin_state.made_by {
            Maker::Render => has_own_condition(),
            Maker::Guard | Maker::Rescue => {
                matches!(twin_state.position.stage, Stage::Rescued | Stage::Skipped)
            }
        })
    }

    /// Takes back what `rescue` did to these. It leaves no mark, so any guard goes on protecting them.
    pub fn undo_rescue(&self, keys: impl IntoIterator<Item = Key>) -> Desired {
        let undo = |key: Key| {
            let twin_state = self.twin_state(&key)?;
            if twin_state.made_by == Maker::Render {
                // The twin is Git's, so all that `rescue` can have added is a condition.
                return self.is_rescued(&key).then_some((key, Intent::Release(Skip::Leave)));
            }
            let position = step(Some(&twin_state), Actor::UndoRescue);
            let mut spec =
                TwinSpec { made_by: Maker::Rescue, ..TwinSpec::moving(twin_state, position) };
            spec.settings.scope.end_rescue();
            Some((key, Intent::Protect(Arc::new(spec))))
        };
        Desired {
            intents: keys.into_iter().filter_map(undo).collect(),
            seed: self.seed.clone(),
            ..Desired::default()
        }
    }

    fn rendered(
        &self,
        basis: &Basis,
        key: &Key,
        stored: Option<TwinState>,
        peers: &BTreeSet<String>,
    ) -> TwinSpec {
        let mut settings = basis.settings(key, stored, peers);
        settings.scope = Scope {
            own_namespace: settings.scope.own_namespace
                || basis.coverage.trusts_namespace_of(&key.name),
            // What an owner ships must hold for whatever rules it gives the entry later.
            per_entry: false,
            starting: BTreeMap::new(),
            allowed: Vec::new(),
            awaited: None,
            is_detected: false,
            installation: Shared::all(&self.cluster).next().and_then(|shared| shared.installation),
            ..settings.scope
        };
        let address =
            settings.address.or(basis.canary.as_ref().map(|canary| canary.address.clone()));
        let settings =
            Settings { mode: Mode::Split, address, lifeline: Lifeline::default(), ..settings };
        TwinSpec {
            made_by: Maker::Render,
            guard: None,
            stamp: 0,
            settings,
            position: Stage::Split.into(),
        }
    }

    /// Detects the CNIs and platforms. If that fails, it uses what a guard has recorded and also
    /// returns the error.
    async fn installed(&self, coverage: &Coverage) -> (Installed, Option<ApiError>) {
        if !coverage.criticals().any(Critical::detects) {
            return (Installed::default(), None);
        }
        let found = detect::everything(&self.client).await;
        (found.installed(&Shared::installed(&self.cluster)), found.error)
    }
}

impl Basis {
    fn settings(&self, key: &Key, stored: Option<TwinState>, peers: &BTreeSet<String>) -> Settings {
        stored.map(|twin_state| twin_state.settings).unwrap_or_else(|| {
            let scope =
                Scope { per_entry: true, ..self.coverage.scope(&key.name, &self.installed, peers) };
            self.cluster.settings(&key.name, scope, Lifeline::default())
        })
    }
}

fn step(twin_state: Option<&TwinState>, actor: Actor) -> Position {
    let now = Instant::now();
    let facts = Facts { actor, ..Facts::new(Mode::Standby, BTreeMap::new()) };
    plan::step(&Current::new(twin_state, now), &facts, now).position
}

/// Makes these namespaces critical, and returns whether any of them was not yet.
fn widen(scope: &mut Scope, namespaces: &BTreeSet<String>) -> bool {
    let new = Vec::from_iter(
        namespaces
            .iter()
            .filter(|name| !scope.covers(name) && !scope.rescued.contains(*name))
            .cloned(),
    );
    let is_any = !new.is_empty();
    scope.rescued.extend(new);
    is_any
}
