//! What one original and its twin should look like next.

use super::{Basis, Claim, Intent, Skip, State, Wanted};
use crate::config::Mode;
use crate::k8s::{Configuration, Entry, Key, Snapshot};
use crate::policy::cel;
use crate::protect::inline::{self, Restored};
use crate::protect::marks::{
    self, AKS_OPT_OUT, CONDITION, FORMAT, Maker, RECORD, Record, SKIP, Scope, Settings, Unreadable,
};
use crate::protect::twin;
use crate::text::{digest, shell_word};

pub struct Target {
    pub key: Key,
    /// None where there should be no twin.
    pub twin: Option<Configuration>,
    pub original: Option<Configuration>,
    /// Nothing may be written, whatever `twin` and `original` say.
    pub is_frozen: bool,
    pub state: State,
    pub why: String,
    pub warnings: Vec<String>,
}

/// What to do with the conditions that are the guard's own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Conditions {
    Add,
    Leave,
    Remove,
}

struct Pair<'a> {
    live: &'a Configuration,
    twin: Option<&'a Configuration>,
    stored: Option<Record>,
    restored: Restored,
    wanted: &'a Wanted,
}

const UNLISTED: &str = "the newest config does not protect it";

impl Target {
    pub fn new(cluster: &Snapshot, intent: &Intent, key: Key, wanted: &Wanted) -> Self {
        let twin = cluster.get(&marks::twin_key(&key)).map(|twin| &**twin);
        let stored = twin.map(|twin| marks::read::<Record>(twin, RECORD));
        let is_release = matches!(intent, Intent::Release(_));
        let Some(live) = cluster.get(&key) else {
            // Git may apply a rendered twin before its original.
            let is_orphan = matches!(&stored, Some(Ok(record)) if record.made_by != Maker::Render);
            return Self {
                is_frozen: !is_orphan,
                ..Self::frozen(key, State::Missing, "it does not exist")
            };
        };
        let twin_name = shell_word(&marks::twin_key(&key).name);
        let (twin, stored) = match (twin, stored) {
            _ if marks::is_ours(live) => {
                return Self::frozen(
                    key,
                    State::Refused,
                    "it is one of the guard's own twins or canaries; name the original",
                );
            }
            (_, None) => (None, None),
            (twin, Some(Ok(record))) => (twin, Some(record)),
            // It is replaced or deleted like any twin; only its record is lost.
            (twin, Some(Err(Unreadable::Damaged))) => (twin, None),
            (_, Some(Err(Unreadable::Foreign))) if is_release => (None, None),
            (_, Some(Err(Unreadable::Foreign))) => {
                return Self::frozen(
                    key,
                    State::Refused,
                    format!(
                        "its twin's name, {twin_name}, is taken by someone else's configuration; rename or delete that one"
                    ),
                );
            }
            (_, Some(Err(Unreadable::Newer))) => {
                return Self::frozen(
                    key,
                    State::Refused,
                    format!(
                        "its twin, {twin_name}, was written by a newer webhook-guard; use that release"
                    ),
                );
            }
        };
        Pair { restored: inline::restore(live, stored.as_ref()), live, twin, stored, wanted }
            .target(intent)
    }

    fn frozen(key: Key, state: State, why: impl Into<String>) -> Self {
        Self {
            key,
            twin: None,
            original: None,
            is_frozen: true,
            state,
            why: why.into(),
            warnings: Vec::new(),
        }
    }
}

impl Pair<'_> {
    fn target(&self, intent: &Intent) -> Target {
        let key = self.live.key.clone();
        let claim = if let Intent::Protect(claim) = intent { Some(&**claim) } else { None };
        let is_rescue = claim.is_some_and(|claim| claim.made_by != Maker::Guard);
        let name = shell_word(&key.name);
        match intent {
            Intent::Release(skip) => return self.release(*skip, "it was released"),
            _ if self.is_withdrawn(claim) => return self.release(Skip::Leave, UNLISTED),
            Intent::Withdraw(stamp) => return self.announce_withdrawal(*stamp),
            _ if self.live.annotations.contains_key(SKIP) && !is_rescue => {
                return self.release(Skip::Leave, &format!("it has the annotation {SKIP}; remove that, or run `webhook-guard rescue {name}`"));
            }
            Intent::BackOff(basis) => return self.back_off(basis),
            Intent::Cover(claim) if let Some(stopgap) = self.stopgap(claim) => {
                let why = "its twin was missing".into();
                return self.shape(Some(stopgap), Conditions::Leave, State::Pending, why);
            }
            Intent::Protect(_) | Intent::Keep | Intent::Cover(_) => {}
        }
        let record = match (self.record(claim), claim.and_then(|_| twin::name_obstacle(&key.name)))
        {
            (Err(why), _) | (_, Some(why)) => return Target::frozen(key, State::Refused, why),
            (Ok(None), None) => return Target::frozen(key, State::Pending, "no twin exists yet"),
            (Ok(Some(record)), None) => record,
        };
        if let Some(why) = self.live.entries.iter().find_map(twin::obstacle) {
            // Half of a mutating configuration in the twin would run out of order.
            let keeps_the_rest =
                self.twin.is_some() && key.phase == crate::admission::Phase::Validating;
            return self.shape(
                Some(record),
                if keeps_the_rest { Conditions::Add } else { Conditions::Remove },
                State::Refused,
                why,
            );
        }
        let why = match (
            record.settings.address.is_some(),
            record.settings.mode,
            record.inline_abandoned || self.restored.is_tampered,
        ) {
            (false, ..) => "critical requests skip the webhook: no guard serves the twin",
            (true, Mode::Inline, false) => "inline: every request goes through the guard",
            (true, Mode::Inline, true) => {
                "split, since someone else changed the clientConfig that inline had written"
            }
            (true, ..) => "split: critical requests go through the guard",
        };
        let mut target = self.shape(Some(record), Conditions::Add, State::Protected, why.into());
        if let Some(original) = target.original.as_mut().filter(|_| is_rescue) {
            original.annotations.remove(SKIP);
        }
        target
    }

    fn is_withdrawn(&self, claim: Option<&Claim>) -> bool {
        let outranks = |stored: &Record| {
            claim.is_some_and(|claim| claim.made_by != Maker::Guard || claim.stamp > stored.stamp)
        };
        self.stored.as_ref().is_some_and(|stored| stored.withdrawn && !outranks(stored))
    }

    /// A replica that took the condition's removal for a revert would put it back with no twin.
    fn announce_withdrawal(&self, stamp: i64) -> Target {
        let mut target = Target::frozen(self.live.key.clone(), State::Released, UNLISTED);
        if let (Some(mut twin), Some(stored)) = (self.twin.cloned(), self.stored.clone()) {
            marks::write(&mut twin, RECORD, &Record { withdrawn: true, stamp, ..stored });
            (target.twin, target.is_frozen) = (Some(twin), false);
        }
        target
    }

    /// The record for a condition that has no twin, from a claim that may change no twin.
    fn stopgap(&self, claim: &Claim) -> Option<Record> {
        let has_condition = self.live.entries.iter().any(marks::has_condition);
        // The oldest of claims, so that any other replaces it, and the mildest of modes.
        let settings = Settings { mode: Mode::Split, ..claim.settings.clone() };
        (self.stored.is_none() && has_condition)
            .then(|| self.first_record(&Claim { stamp: 0, settings, ..claim.clone() }))
    }

    fn back_off(&self, basis: &Basis) -> Target {
        let claimed = match basis {
            Basis::Claim(claim) => self.record(Some(claim)).ok().flatten(),
            Basis::Stopgap(claim) => self.stopgap(claim),
            Basis::Record => None,
        };
        let record = claimed.or_else(|| self.stored.clone());
        let is_cured =
            record.is_some() && self.live.entries.iter().all(|entry| self.is_shipped(entry, None));
        let name = shell_word(&self.live.key.name);
        let (state, why) = match is_cured {
            true => (State::Protected, "split: its owner ships the condition".into()),
            false => (
                State::Contested,
                format!(
                    "its owner keeps removing the condition; have the owner ship what `webhook-guard render {name}` prints"
                ),
            ),
        };
        self.shape(record, Conditions::Leave, state, why)
    }

    fn release(&self, skip: Skip, why: &str) -> Target {
        let mut target =
            self.shape(self.stored.clone(), Conditions::Remove, State::Released, why.into());
        if self.live.entries.iter().any(|entry| self.is_shipped(entry, None)) {
            target.warnings.push("its owner ships the condition, so it and the twin stay, and critical requests skip the webhook whenever no guard is running; remove the match condition webhook-guard from the owner's source (or with `kubectl edit`), then release it again".into());
        }
        match (target.original.as_mut(), skip) {
            (Some(original), Skip::Set) => {
                original.annotations.entry(SKIP.into()).or_insert("true".into());
            }
            (Some(original), Skip::Clear) => drop(original.annotations.remove(SKIP)),
            _ => {}
        }
        target
    }

    /// Whose settings hold. The error says why the twin is not this claim's to change.
    fn record(&self, claim: Option<&Claim>) -> Result<Option<Record>, String> {
        let (Some(claim), stored) = (claim, self.stored.clone()) else {
            return Ok(self.stored.clone());
        };
        let claimed = |earlier: Record| Record {
            made_by: claim.made_by,
            guard: claim.guard.clone(),
            stamp: claim.stamp,
            settings: claim.settings.clone(),
            withdrawn: false,
            ..earlier
        };
        let Some(stored) = stored else { return Ok(Some(self.first_record(claim))) };
        let takes_over = match (claim.made_by, stored.made_by) {
            _ if stored.withdrawn => !self.is_withdrawn(Some(claim)),
            (Maker::Guard, Maker::Guard) if stored.guard != claim.guard => {
                return Err(format!(
                    "another guard, {}, holds its twin; remove it from that guard's list, or run `webhook-guard release`",
                    stored.guard.unwrap_or_default()
                ));
            }
            (Maker::Guard, Maker::Guard) | (Maker::Rescue, Maker::Rescue) => {
                claim.stamp >= stored.stamp && claim.settings != stored.settings
            }
            (Maker::Guard, Maker::Rescue) => true,
            // Git owns a rendered twin's rules; the guard only fills in where it is.
            (Maker::Guard, Maker::Render) => {
                return Ok(Some(Record {
                    settings: Settings {
                        address: claim.settings.address.clone(),
                        ..stored.settings.clone()
                    },
                    ..stored
                }));
            }
            _ => false,
        };
        if !takes_over {
            return Ok(Some(stored));
        }
        let (earlier, mut record) = (stored.settings.scope.clone(), claimed(stored));
        record.retiring.push(earlier);
        record.retiring.retain(|scope| *scope != record.settings.scope);
        Ok(Some(record))
    }

    fn first_record(&self, claim: &Claim) -> Record {
        let fresh_token = || digest(&format!("{} {}", self.wanted.seed, self.live.key), 32);
        Record {
            format: FORMAT,
            made_by: claim.made_by,
            guard: claim.guard.clone(),
            stamp: claim.stamp,
            token: self.restored.was.as_ref().map_or_else(fresh_token, |was| was.token.clone()),
            settings: claim.settings.clone(),
            retiring: Vec::new(),
            inlined: None,
            inline_abandoned: false,
            withdrawn: false,
        }
    }

    /// Whether the owner's source holds this entry's condition, so that it is not ours to change.
    fn is_shipped(&self, entry: &Entry, ours: Option<&str>) -> bool {
        let is_foreign =
            self.live.foreign_conditions.contains(&(entry.name.clone(), CONDITION.into()));
        // Under a twin that we added, other text in our condition is an edit to undo.
        let is_edit = self.twin.is_some_and(|twin| twin.owner.is_some())
            && ours.is_some_and(|ours| entry.condition(CONDITION) != Some(ours));
        marks::has_condition(entry) && is_foreign && !is_edit
    }

    fn shape(
        &self,
        record: Option<Record>,
        conditions: Conditions,
        state: State,
        why: String,
    ) -> Target {
        let mut original = self.restored.original.clone();
        let adding = record.as_ref().filter(|_| conditions == Conditions::Add);
        let (mut covered, is_any_shipped) = self.set_conditions(&mut original, conditions, adding);
        let is_settled = original
            .entries
            .iter()
            .zip(&self.live.entries)
            .all(|(next, live)| next.match_conditions == live.match_conditions);
        let mut target = Target {
            key: original.key.clone(),
            twin: None,
            original: None,
            is_frozen: false,
            state,
            why,
            warnings: Vec::new(),
        };

        match record {
            // On the way out the twin stays as it is, until the original has changed.
            _ if adding.is_none() && (!is_settled || original.entries != self.live.entries) => {
                target.twin = self.twin.cloned()
            }
            _ if adding.is_none() && covered.iter().all(Vec::is_empty) => {}
            None => target.twin = self.twin.cloned(),
            Some(mut record) => {
                // Narrowing waits for a write to the original, which stops any planner that still
                // holds the old rules from adding a condition that the twin no longer covers.
                if is_settled {
                    record.retiring.clear();
                }
                cover_retiring(&mut covered, &original, &record);
                let is_inline =
                    conditions == Conditions::Add && record.settings.mode == Mode::Inline;
                record.inline_abandoned = record.settings.mode == Mode::Inline
                    && (record.inline_abandoned || self.restored.is_tampered);
                record.inlined =
                    self.restored.was.clone().filter(|_| self.restored.original != *self.live);
                target.twin = Some(self.twin_for(&record, &covered, is_any_shipped));
                if let Some(address) = record
                    .settings
                    .address
                    .as_ref()
                    .filter(|_| is_inline && !record.inline_abandoned)
                {
                    inline::insert(&mut original, &record.token, address, self.ca_bundle());
                }
            }
        }
        Target { original: Some(original), ..target }
    }

    /// Returns, for each entry, what the twin must cover: what is excluded now, and what will be.
    /// With it comes whether the owner ships any of the conditions.
    fn set_conditions(
        &self,
        original: &mut Configuration,
        conditions: Conditions,
        adding: Option<&Record>,
    ) -> (Vec<Vec<String>>, bool) {
        let (mut covered, mut is_any_shipped) = (Vec::new(), false);
        for entry in &mut original.entries {
            let wanted = adding
                .filter(|_| twin::obstacle(entry).is_none())
                .map(|record| cel_for(&record.settings.scope, entry));
            let condition = wanted.as_deref().map(marks::excluding);
            let mut expressions = Vec::from_iter(marks::excluded_by(entry));
            if self.is_shipped(entry, condition.as_deref()) {
                is_any_shipped = true;
            } else if conditions != Conditions::Leave {
                expressions.extend(wanted);
                twin::set_condition(entry, condition);
            }
            covered.push(expressions);
        }
        (covered, is_any_shipped)
    }

    fn twin_for(
        &self,
        record: &Record,
        covered: &[Vec<String>],
        is_shipped: bool,
    ) -> Configuration {
        let mut next = self
            .twin
            .cloned()
            .unwrap_or_else(|| Configuration::new(marks::twin_key(&self.live.key)));
        let wiring = twin::Wiring {
            settings: &record.settings,
            token: &record.token,
            ca_bundle: self.ca_bundle(),
        };
        next.entries = self
            .restored
            .original
            .entries
            .iter()
            .zip(covered)
            .flat_map(|(entry, covered)| twin::entries(entry, covered, &wiring))
            .collect();
        // Garbage collection may take a twin only where its condition goes with the original.
        next.owner = (!is_shipped && record.made_by != Maker::Render)
            .then(|| (self.live.key.name.clone(), self.live.uid.clone()));
        if !self
            .stored
            .as_ref()
            .is_some_and(|stored| stored == record || stored.made_by == Maker::Render)
        {
            marks::write(&mut next, RECORD, record);
        }
        next.annotations.insert(AKS_OPT_OUT.into(), "true".into());
        next
    }

    fn ca_bundle(&self) -> Option<&str> {
        self.wanted
            .ca_bundle
            .as_deref()
            .or_else(|| self.twin?.entries.first()?.client_config.ca_bundle.as_deref())
    }
}

/// Widens the twin to the rules that are on their way out.
fn cover_retiring(covered: &mut [Vec<String>], original: &Configuration, record: &Record) {
    let entries = original.entries.iter().zip(covered);
    for (entry, expressions) in entries.filter(|(_, expressions)| !expressions.is_empty()) {
        expressions.extend(record.retiring.iter().map(|scope| cel_for(scope, entry)));
        expressions.sort();
        expressions.dedup();
    }
}

fn cel_for(scope: &Scope, entry: &Entry) -> String {
    cel::critical(&scope.rules_for(&entry.client_config))
}
