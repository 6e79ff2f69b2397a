//! Given a twin's state: the conditions that the original gets, and the twin that covers them.

use super::{Desired, twin};
use crate::model::annotations::{self, AKS_OPT_OUT, CA_INJECTION, GARDENER_OPT_OUT, TWIN_STATE};
use crate::model::conditions::{self, RENDERED};
use crate::model::inline::{self, Restored};
use crate::model::installation::Installation;
use crate::model::ownership::Ownership;
use crate::model::stage::{Path, Stage};
use crate::model::twin_entry::original_name;
use crate::model::twin_state::{Maker, Mode, Scope, TwinState};
use crate::model::{Configuration, Entry};

pub struct LivePair<'a> {
    pub live: &'a Configuration,
    pub twin: Option<&'a Configuration>,
    pub stored: Option<TwinState>,
    pub restored: Restored,
    pub ownership: Ownership<'a>,
    pub desired: &'a Desired,
}

/// What to do with the conditions that are the guard's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Conditions {
    Add,
    Leave,
    Remove,
}

pub struct Shape {
    pub twin: Option<Configuration>,
    pub original: Configuration,
}

impl LivePair<'_> {
    /// Someone else has changed a `clientConfig` that `inline` wrote, now or as `twin_state` remembers.
    pub fn is_inline_abandoned(&self, twin_state: Option<&TwinState>) -> bool {
        self.restored.is_tampered || twin_state.is_some_and(|state| state.inline_abandoned)
    }

    pub fn shape(&self, twin_state: Option<TwinState>, conditions: Conditions) -> Shape {
        let mut original = self.restored.original.clone();
        let adding = if conditions == Conditions::Add { twin_state.as_ref() } else { None };
        let (mut covered, is_any_shipped) = self.set_conditions(&mut original, conditions, adding);
        let mut pairs = original.entries.iter().zip(&self.live.entries);
        let is_settled = pairs.all(|(next, live)| next.match_conditions == live.match_conditions);
        let mut twin = None;

        match twin_state {
            // On the way out the twin stays as it is, until the original has changed.
            _ if adding.is_none() && (!is_settled || original.entries != self.live.entries) => {
                twin = self.twin.cloned()
            }
            _ if adding.is_none() && covered.iter().all(Vec::is_empty) => {}
            None => twin = self.twin.cloned(),
            Some(mut twin_state) => {
                // Narrow the twin only after the original has the new rules. That write changed its
                // resourceVersion, so no planner with the old rules can still write their condition.
                // On a step back the original may need no write, so the writer waits between the two.
                let stored_stage = self.stored.as_ref().map(|stored| stored.position.stage);
                if is_settled && stored_stage == Some(twin_state.position.stage) {
                    twin_state.retiring.clear();
                }
                cover_retiring(&mut covered, &original, &twin_state);
                let is_inline = conditions == Conditions::Add
                    && twin_state.settings.mode == Mode::Inline
                    && twin_state.position.stage == Stage::Split;
                twin_state.inline_abandoned = twin_state.settings.mode == Mode::Inline
                    && self.is_inline_abandoned(Some(&twin_state));
                let is_inlined_now = self.restored.original != *self.live;
                twin_state.inlined = if is_inlined_now { self.restored.was.clone() } else { None };
                twin = Some(self.twin_for(&twin_state, &covered, is_any_shipped));
                if let Some(address) = &twin_state.settings.address
                    && is_inline
                    && !twin_state.inline_abandoned
                {
                    inline::insert(&mut original, &twin_state.token, address, self.ca_bundle());
                }
            }
        }
        Shape { twin, original }
    }

    /// Returns, for each entry, what the twin must cover: what is excluded now, and what will be.
    /// With it comes whether the owner ships any of the conditions.
    fn set_conditions(
        &self,
        original: &mut Configuration,
        conditions: Conditions,
        adding: Option<&TwinState>,
    ) -> (Vec<Vec<String>>, bool) {
        let mut covered = Vec::new();
        let mut is_any_shipped = false;
        let scope = adding.map(TwinState::in_force);
        for entry in &mut original.entries {
            let rendered = entry.condition(RENDERED);
            // One that asks about another installation may have lapsed, so ours goes beside it.
            let needs_ours = |scope: &&Scope| {
                let ours = scope.installation.as_ref();
                rendered.is_none_or(|text| {
                    Installation::named_in(text).is_some_and(|named| Some(&named) != ours)
                })
            };
            let desired = scope
                .as_ref()
                .filter(|scope| scope.is_for(entry) && twin::obstacle(entry).is_none())
                .filter(needs_ours)
                .map(|scope| scope.cel_for(entry));
            let mut expressions =
                Vec::from_iter(conditions::guard_conditions(entry).map(conditions::excluded_by));
            is_any_shipped |= self.ownership.ships(entry);
            if !self.ownership.holds_our_name(entry) && conditions != Conditions::Leave {
                let ours = desired
                    .as_deref()
                    .map(|covered| conditions::signed(&conditions::excluding(covered)));
                conditions::set_condition(entry, ours);
                expressions.extend(desired);
            }
            covered.push(expressions);
        }
        (covered, is_any_shipped)
    }

    fn twin_for(
        &self,
        twin_state: &TwinState,
        covered: &[Vec<String>],
        is_shipped: bool,
    ) -> Configuration {
        let fresh = || Configuration::new(annotations::twin_key(&self.live.key));
        let mut next = self.twin.cloned().unwrap_or_else(fresh);
        let entries = self.restored.original.entries.iter().zip(covered);
        let copy = |(entry, covered): (_, &Vec<_>)| {
            twin::entries(entry, covered, twin_state, self.ca_bundle())
        };
        next.entries = entries.flat_map(copy).collect();
        next.undecodable = None;
        // Garbage collection may take a twin only where its condition goes with the original.
        next.owner = (!is_shipped && twin_state.made_by != Maker::Render)
            .then(|| (self.live.key.name.clone(), self.live.uid.clone()));
        // Git owns a rendered twin's state, so that is rewritten only when the installation
        // changes.
        let is_due = |stored: &TwinState| match stored.made_by {
            Maker::Render => {
                stored.settings.scope.installation != twin_state.settings.scope.installation
            }
            Maker::Guard | Maker::Rescue => stored != twin_state || TwinState::is_outdated(&next),
        };
        if self.stored.as_ref().is_none_or(is_due) {
            annotations::write(&mut next, TWIN_STATE, twin_state);
        }
        // A CA injector overwrites every entry's bundle, so it is allowed only if no entry calls
        // the guard.
        let is_direct = |entry: &Entry| twin_state.path(original_name(&entry.name)) == Path::Direct;
        let is_all_direct = next.entries.iter().all(is_direct);
        for name in CA_INJECTION {
            match self.live.annotations.get(name) {
                Some(value) if is_all_direct => next.annotations.insert(name.into(), value.clone()),
                _ => next.annotations.remove(name),
            };
        }
        next.annotations.insert(AKS_OPT_OUT.into(), "true".into());
        next.labels.insert(GARDENER_OPT_OUT.into(), "true".into());
        next
    }

    fn ca_bundle(&self) -> Option<&str> {
        let stored = || {
            let twin_state = self.stored.as_ref()?;
            let calls_guard =
                |entry: &&Entry| twin_state.path(original_name(&entry.name)) == Path::Guard;
            self.twin?.entries.iter().find(calls_guard)?.client_config.ca_bundle.as_deref()
        };
        self.desired.ca_bundle.as_deref().or_else(stored)
    }
}

/// Widens the twin to the rules that are on their way out.
fn cover_retiring(covered: &mut [Vec<String>], original: &Configuration, twin_state: &TwinState) {
    let entries = original.entries.iter().zip(covered);
    for (entry, expressions) in entries.filter(|(_, expressions)| !expressions.is_empty()) {
        let retiring = twin_state.retiring.iter().filter(|scope| scope.is_for(entry));
        expressions.extend(retiring.map(|scope| scope.cel_for(entry)));
        expressions.sort();
        expressions.dedup();
    }
}
