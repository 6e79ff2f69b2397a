//! Gathers the evidence on each configuration, and keeps a witness for each webhook that is in doubt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::Inputs;
use super::evidence::{self, Evidence, Failing, Sources, WitnessState};
use super::selection::Choices;
use crate::admission::{Phase, message};
use crate::backend::Sight;
use crate::controller::status::{ApiserverView, View};
use crate::controller::witness::Summons;
use crate::model::annotations::Unreadable;
use crate::model::record::Mode;
use crate::model::standby::Witnesses;
use crate::model::{Configuration, Entry, Key};
use crate::plan::witness::{self, Witness};
use crate::plan::{Access, Health, Write};
use crate::telemetry::Reason;

#[derive(Default)]
pub struct WitnessMemory {
    /// By route.
    failing: BTreeMap<String, Failing>,
    /// Why the last write was refused, and when to try again.
    refused: BTreeMap<Phase, (String, Instant)>,
    /// By witness: the epoch that was last found stale, and when.
    refreshed: BTreeMap<String, (u8, Instant)>,
}

#[derive(Default)]
pub struct Hearing {
    /// By configuration and entry.
    pub evidence: BTreeMap<Key, BTreeMap<String, Evidence>>,
    pub views: Vec<ApiserverView>,
    pub writes: Vec<Write>,
    /// By witness.
    pub summons: BTreeMap<String, Summons>,
    /// Of every webhook, with or without a witness now.
    pub ids: BTreeSet<String>,
    pub unavailable: Option<String>,
}

/// How long a witness stays after a replica last asked for it. Each asks again at half of that.
const STAY_SECONDS: i64 = 40;
const RETRY: Duration = Duration::from_secs(60);
const REFRESH_GAP: Duration = Duration::from_secs(2);
/// Longer than a hung call and a scrape together, so that a lasting fault shows without a gap.
const FAILING_SHOWN: Duration = Duration::from_secs(60);

/// What is the same for every entry.
struct Context<'a> {
    inputs: &'a Inputs<'a>,
    /// When each server was last suspected.
    suspected: BTreeMap<String, Instant>,
}

/// One phase's witnesses, as they are stored and as they should be.
struct Panel {
    stored_epochs: BTreeMap<String, u8>,
    stored_until: BTreeMap<String, i64>,
    /// By the apiserver's clock, in Unix time.
    now: i64,
    next: BTreeMap<String, Witness>,
}

pub fn hear(
    inputs: &Inputs<'_>,
    chosen: &[&Configuration],
    choices: &Choices,
    memory: &mut WitnessMemory,
) -> Hearing {
    let cluster = &inputs.config.cluster;
    let now = inputs.now;
    let mut hearing = Hearing::default();
    let context = Context { inputs, suspected: suspected_servers(inputs, chosen) };
    let mut was_failing = std::mem::take(&mut memory.failing);
    memory.refreshed.retain(|_, (_, at)| now < *at + REFRESH_GAP);
    for phase in Phase::BOTH {
        let key = Witnesses::key(&cluster.name, phase);
        let live = inputs.configurations.get(&key).map(|live| &**live);
        let stored = live.map(Witnesses::read);
        let obstacle = obstacle(inputs, &key, stored.as_ref(), memory);
        let (stored_epochs, stored_until) =
            stored.and_then(Result::ok).map(|it| (it.epochs, it.wanted_until)).unwrap_or_default();
        let mut panel = Panel {
            stored_epochs,
            stored_until,
            now: inputs.wall_clock.as_second(),
            next: BTreeMap::new(),
        };
        for original in chosen.iter().filter(|it| it.key.phase == phase) {
            let mode = choices.get(&original.key).map(|choice| choice.mode).unwrap_or_default();
            let mut all = BTreeMap::new();
            for entry in &original.entries {
                let route = original.key.route_name(&entry.name);
                let witness = Witness::of(phase, entry)
                    .inspect(|it| panel.add(it))
                    .filter(|_| obstacle.is_none());
                let label = witness.as_ref().and_then(|it| panel.label(&it.id));
                let state =
                    witness.as_ref().map(|it| context.state(it, label.as_deref(), original));
                let mut failing = was_failing.remove(&route);
                let evidence = context.weigh(&route, entry, mode, state, &mut failing);
                memory.failing.extend(failing.map(|it| (route.clone(), it)));
                let suspected_at = inputs.published.suspicions.at(phase, &entry.name);
                let is_failing = suspected_at.is_some_and(|at| now < at + FAILING_SHOWN);
                let has_answered =
                    inputs.published.suspicions.answered.contains(&(phase, entry.name.clone()));
                hearing.views.push(view(
                    route.clone(),
                    &evidence,
                    state,
                    (is_failing, has_answered),
                ));
                hearing.ids.extend(witness.as_ref().map(|it| it.id.clone()));

                if let Some(Witness { id, .. }) = witness.filter(|_| is_in_doubt(&evidence)) {
                    panel.want(&id);
                    if evidence.wants_refresh {
                        panel.refresh(&id, memory, now);
                    }
                    // Each try at a bad certificate is an error in the webhook's log, and probes will show its recovery.
                    let is_agreed = matches!(
                        inputs.sights.get(&route),
                        Some(Sight::Fails { reason: Reason::Certificate, .. })
                    ) && matches!(evidence.health, Health::Failing(_));
                    if let Some(label) = label {
                        let summons = hearing
                            .summons
                            .entry(id)
                            .or_insert(Summons { label, is_urgent: false });
                        summons.is_urgent |= mode != Mode::Observe && !is_agreed;
                    }
                }
                all.insert(entry.name.clone(), evidence);
            }
            hearing.evidence.insert(original.key.clone(), all);
        }
        let is_retry = memory.refused.get(&phase).is_some_and(|(_, retry)| now >= *retry);
        // Even an empty one shows whether the guard has the right.
        let is_of_use = live.is_some() || !panel.next.is_empty();
        panel.next.retain(|_, witness| witness.wanted_until > panel.now);
        if is_of_use && (obstacle.is_none() || is_retry) {
            let write =
                witness::write((&cluster.name, &cluster.namespace), phase, &panel.next, live);
            memory.refused.retain(|it, _| *it != phase || write.is_some());
            hearing.writes.extend(write);
        }
        hearing.unavailable = hearing.unavailable.or(obstacle.filter(|_| !chosen.is_empty()));
    }
    hearing
}

impl Context<'_> {
    fn state<'a>(
        &'a self,
        witness: &Witness,
        label: Option<&'a str>,
        original: &Configuration,
    ) -> WitnessState<'a> {
        let testimony = self.inputs.published.testimony.get(&witness.id);
        let obscured = testimony.and_then(|it| it.obscured.as_ref());
        WitnessState {
            label,
            can_refresh: witness.can_refresh(),
            heard: testimony.and_then(|it| it.heard.as_ref()),
            obscured: obscured.map(|(why, _)| why.as_str()),
            has_own_failure: obscured.is_some_and(|(why, _)| names_an_entry(why, original)),
        }
    }

    fn weigh(
        &self,
        route: &str,
        entry: &Entry,
        mode: Mode,
        witness: Option<WitnessState<'_>>,
        failing: &mut Option<Failing>,
    ) -> Evidence {
        let sight = self.inputs.sights.get(route).unwrap_or(&Sight::Unprobed);
        let suspected_at = entry.server().and_then(|it| self.suspected.get(&it).copied());
        let calm = self.inputs.config.cluster.disengage_after.0;
        let is_split = mode != Mode::Standby;
        evidence::weigh(
            &Sources { sight, witness, suspected_at, calm, is_split, now: self.inputs.now },
            failing,
        )
    }
}

impl Panel {
    fn add(&mut self, new: &Witness) {
        // By the time, so that a new witness shares no connection with the last one.
        let fresh = (self.now / 2).rem_euclid(witness::EPOCHS.into()) as u8;
        let epoch = self.stored_epochs.get(&new.id).copied().unwrap_or(fresh);
        let wanted_until = self.stored_until.get(&new.id).copied().unwrap_or_default();
        let kept = self.next.entry(new.id.clone()).or_insert(Witness {
            epoch,
            wanted_until,
            ..new.clone()
        });
        kept.timeout = kept.timeout.max(new.timeout);
    }

    fn want(&mut self, id: &str) {
        if let Some(witness) =
            self.next.get_mut(id).filter(|it| it.wanted_until < self.now + STAY_SECONDS / 2)
        {
            witness.wanted_until = self.now + STAY_SECONDS;
        }
    }

    fn label(&self, id: &str) -> Option<String> {
        Some(witness::label(id, *self.stored_epochs.get(id)?))
    }

    /// Once for each stored epoch, and not again at once.
    fn refresh(&mut self, id: &str, memory: &mut WitnessMemory, now: Instant) {
        if let (Some(witness), Some(&stored)) = (self.next.get_mut(id), self.stored_epochs.get(id))
            && memory.refreshed.entry(id.into()).or_insert((stored, now)).0 == stored
            && witness.epoch == stored
        {
            witness.refresh();
        }
    }
}

/// That only the apiserver can call it is no doubt, once a witness has shown that.
fn is_in_doubt(evidence: &Evidence) -> bool {
    let awaits_witness =
        matches!(evidence.health, Health::Unknown(_)) && evidence.access != Access::Untried;
    evidence.health.is_faulty() || awaits_witness
}

/// A request ends at the first entry that fails it, which hides the server's other entries.
fn suspected_servers(inputs: &Inputs<'_>, chosen: &[&Configuration]) -> BTreeMap<String, Instant> {
    let entries = chosen.iter().flat_map(|it| it.entries.iter().map(|entry| (it.key.phase, entry)));
    let suspected = |(phase, entry): (_, &Entry)| {
        Some((inputs.published.suspicions.at(phase, &entry.name)?, entry.server()?))
    };
    entries.filter_map(suspected).sorted().map(|(at, server)| (server, at)).collect()
}

/// Such a webhook's error may always come before its witness's, as under a shorter timeout.
fn names_an_entry(error: &str, original: &Configuration) -> bool {
    original.entries.iter().any(|entry| {
        message::failure_of(error, &entry.name).is_some()
            && entry.server().is_some_and(|it| error.contains(&format!("\"https://{it}")))
    })
}

/// Why the guard can have no witness in one phase.
fn obstacle(
    Inputs { config, writes, now, .. }: &Inputs<'_>,
    key: &Key,
    stored: Option<&Result<Witnesses, Unreadable>>,
    memory: &mut WitnessMemory,
) -> Option<String> {
    if let Some(why) = writes.refusals.get(key) {
        memory.refused.insert(key.phase, (why.clone(), *now + RETRY));
    } else if writes.written.iter().any(|it| it.key == *key) {
        memory.refused.remove(&key.phase);
    }
    match stored {
        _ if config.cluster.advertise.is_none() => Some(
            "a guard without cluster.advertise writes nothing, so it has no witness (a test entry)"
                .into(),
        ),
        Some(Err(Unreadable::Foreign | Unreadable::Newer)) => {
            Some(format!("{key} is someone else's, or a newer release's"))
        }
        _ => memory
            .refused
            .get(&key.phase)
            .map(|(why, _)| format!("it has no witness (a test entry): {why}")),
    }
}

fn view(
    route: String,
    evidence: &Evidence,
    witness: Option<WitnessState<'_>>,
    (is_failing, has_answered): (bool, bool),
) -> ApiserverView {
    let (heard, obscured) = witness.map_or((None, None), |it| (it.heard, it.obscured));
    let (state, cause) = match (heard, &evidence.lockout) {
        _ if let Health::Failing(why) = &evidence.health
            && witness.is_some()
            && !evidence.is_witnessed =>
        {
            (View::Unreachable, Some(why.as_str()))
        }
        _ if is_failing => (
            View::Failing,
            Some(
                "its counters or a controller's Event told of a failed call within the last minute",
            ),
        ),
        (_, Some(lockout)) => (View::Alone, Some(lockout.why.as_str())),
        (Some(_), _) if obscured.is_none() && evidence.is_witnessed => (View::Reaches, None),
        _ if has_answered && evidence.health == Health::Working => (View::Reaches, None),
        _ => (View::Unknown, obscured),
    };
    ApiserverView { route, state, cause: cause.map(str::to_owned) }
}
