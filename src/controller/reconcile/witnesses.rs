//! Gathers the evidence on each configuration, and keeps a witness for each webhook that may be failing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::Inputs;
use super::evidence::{self, Evidence, FailureStreak, Sources, WitnessInput};
use super::selection::Choices;
use crate::admission::{Phase, message};
use crate::backend::Reachability;
use crate::controller::status::{ApiserverView, View};
use crate::controller::tasks::witness::WitnessRequest;
use crate::model::annotations::Unreadable;
use crate::model::standby::Witnesses;
use crate::model::twin_state::Mode;
use crate::model::{Configuration, Entry, Key};
use crate::plan::witness::{self, Witness};
use crate::plan::{Access, Health, Write};
use crate::route_name::RouteName;
use crate::telemetry::Reason;

#[derive(Default)]
pub struct WitnessMemory {
    /// By route.
    failing: BTreeMap<RouteName, FailureStreak>,
    /// Why the last write was refused, and when to try again.
    refused: BTreeMap<Phase, (String, Instant)>,
    /// By witness: the epoch that was last found stale, and when.
    refreshed: BTreeMap<String, (u8, Instant)>,
}

#[derive(Default)]
pub struct WitnessRound {
    /// By configuration and entry.
    pub evidence: BTreeMap<Key, BTreeMap<String, Evidence>>,
    pub views: Vec<ApiserverView>,
    pub writes: Vec<Write>,
    /// By witness.
    pub witness_requests: BTreeMap<String, WitnessRequest>,
    /// The witness ID of every webhook, whether or not its witness exists now.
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
struct PhaseWitnesses {
    stored_epochs: BTreeMap<String, u8>,
    stored_until: BTreeMap<String, i64>,
    /// By the apiserver's clock, in Unix time.
    now: i64,
    next: BTreeMap<String, Witness>,
}

pub fn evaluate(
    inputs: &Inputs<'_>,
    chosen: &[&Configuration],
    choices: &Choices,
    memory: &mut WitnessMemory,
) -> WitnessRound {
    let cluster = &inputs.config.cluster;
    let now = inputs.now;
    let mut round = WitnessRound::default();
    let context = Context { inputs, suspected: suspected_servers(inputs, chosen) };
    let mut was_failing = std::mem::take(&mut memory.failing);
    memory.refreshed.retain(|_, (_, at)| now < *at + REFRESH_GAP);
    for phase in Phase::BOTH {
        let key = Witnesses::key(&cluster.name, phase);
        let live = inputs.configurations.get(&key).map(|live| &**live);
        let stored = live.map(Witnesses::read);
        let obstacle = obstacle(inputs, &key, stored.as_ref(), memory);
        let (stored_epochs, stored_until) = stored
            .and_then(Result::ok)
            .map(|stored| (stored.epochs, stored.wanted_until))
            .unwrap_or_default();
        let mut witnesses = PhaseWitnesses {
            stored_epochs,
            stored_until,
            now: inputs.wall_clock.as_second(),
            next: BTreeMap::new(),
        };
        for original in chosen.iter().filter(|original| original.key.phase == phase) {
            let mode = choices.get(&original.key).map(|choice| choice.mode).unwrap_or_default();
            let mut all = BTreeMap::new();
            for entry in &original.entries {
                let route = original.key.route_name(&entry.name);
                let witness = Witness::of(phase, entry);
                if let Some(witness) = &witness {
                    witnesses.add(witness);
                }
                let witness = if obstacle.is_none() { witness } else { None };
                let label = witness.as_ref().and_then(|witness| witnesses.label(&witness.id));
                let input = witness
                    .as_ref()
                    .map(|witness| context.input(witness, label.as_deref(), original));
                let mut failing = was_failing.remove(&route);
                let evidence = context.evidence(&route, entry, mode, input, &mut failing);
                memory.failing.extend(failing.map(|streak| (route.clone(), streak)));
                let suspected_at = inputs.published.suspicions.at(phase, &entry.name);
                let is_failing = suspected_at.is_some_and(|at| now < at + FAILING_SHOWN);
                let has_answered =
                    inputs.published.suspicions.answered.contains(&(phase, entry.name.clone()));
                round.views.push(view(route.clone(), &evidence, input, (is_failing, has_answered)));
                round.ids.extend(witness.as_ref().map(|witness| witness.id.clone()));

                if let Some(Witness { id, .. }) = witness
                    && needs_witness(&evidence)
                {
                    witnesses.want(&id);
                    if evidence.wants_refresh {
                        witnesses.refresh(&id, memory, now);
                    }
                    // Do not hurry if the certificate is known to be bad. Each call logs an error
                    // at the webhook, and probes will show the recovery.
                    let is_agreed = matches!(
                        inputs.reachabilities.get(&route),
                        Some(Reachability::Fails { reason: Reason::Certificate, .. })
                    ) && matches!(evidence.health, Health::Failing(_));
                    if let Some(label) = label {
                        let request = round
                            .witness_requests
                            .entry(id)
                            .or_insert(WitnessRequest { label, is_urgent: false });
                        request.is_urgent |= mode != Mode::Observe && !is_agreed;
                    }
                }
                all.insert(entry.name.clone(), evidence);
            }
            round.evidence.insert(original.key.clone(), all);
        }
        let is_retry = memory.refused.get(&phase).is_some_and(|(_, retry)| now >= *retry);
        // Write the configuration even with no entries, to learn early whether the guard may write
        // it.
        let is_of_use = live.is_some() || !witnesses.next.is_empty();
        witnesses.next.retain(|_, witness| witness.wanted_until > witnesses.now);
        if is_of_use && (obstacle.is_none() || is_retry) {
            let write =
                witness::write((&cluster.name, &cluster.namespace), phase, &witnesses.next, live);
            memory.refused.retain(|refused, _| *refused != phase || write.is_some());
            round.writes.extend(write);
        }
        if !chosen.is_empty() {
            round.unavailable = round.unavailable.or(obstacle);
        }
    }
    round
}

impl Context<'_> {
    fn input<'a>(
        &'a self,
        witness: &Witness,
        label: Option<&'a str>,
        original: &Configuration,
    ) -> WitnessInput<'a> {
        let status = self.inputs.published.witness_statuses.get(&witness.id);
        let inconclusive = status.and_then(|status| status.inconclusive.as_ref());
        WitnessInput {
            label,
            can_refresh: witness.can_refresh(),
            last_result: status.and_then(|status| status.last_result.as_ref()),
            inconclusive: inconclusive.map(|(why, _)| why.as_str()),
            has_own_failure: inconclusive.is_some_and(|(why, _)| names_an_entry(why, original)),
        }
    }

    fn evidence(
        &self,
        route: &RouteName,
        entry: &Entry,
        mode: Mode,
        witness: Option<WitnessInput<'_>>,
        failing: &mut Option<FailureStreak>,
    ) -> Evidence {
        let reachability = self.inputs.reachabilities.get(route).unwrap_or(&Reachability::Unprobed);
        let suspected_at = entry.server().and_then(|server| self.suspected.get(&server).copied());
        let calm = self.inputs.config.cluster.disengage_after.0;
        let is_split = mode != Mode::Standby;
        evidence::combine(
            &Sources { reachability, witness, suspected_at, calm, is_split, now: self.inputs.now },
            failing,
        )
    }
}

impl PhaseWitnesses {
    fn add(&mut self, new: &Witness) {
        // Derive the epoch from the time, so that a new witness does not reuse the last one's
        // connection.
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
        if let Some(witness) = self
            .next
            .get_mut(id)
            .filter(|witness| witness.wanted_until < self.now + STAY_SECONDS / 2)
        {
            witness.wanted_until = self.now + STAY_SECONDS;
        }
    }

    fn label(&self, id: &str) -> Option<String> {
        Some(witness::label(id, *self.stored_epochs.get(id)?))
    }

    /// Forces a new connection, once for each stored epoch and at most every `REFRESH_GAP`.
    fn refresh(&mut self, id: &str, memory: &mut WitnessMemory, now: Instant) {
        if let (Some(witness), Some(&stored)) = (self.next.get_mut(id), self.stored_epochs.get(id))
            && memory.refreshed.entry(id.into()).or_insert((stored, now)).0 == stored
            && witness.epoch == stored
        {
            witness.refresh();
        }
    }
}

/// A webhook that only the apiserver can call needs none, once a witness has shown that.
fn needs_witness(evidence: &Evidence) -> bool {
    let awaits_witness =
        matches!(evidence.health, Health::Unknown(_)) && evidence.access != Access::Untried;
    let awaits_confirmation = evidence.guard_only_failure.iter().any(|found| !found.is_confirmed);
    evidence.health.is_faulty() || awaits_witness || awaits_confirmation
}

/// When a call to each server last failed. All of a server's entries are suspected together,
/// because a request stops at the first one that fails.
fn suspected_servers(inputs: &Inputs<'_>, chosen: &[&Configuration]) -> BTreeMap<String, Instant> {
    let entries = chosen
        .iter()
        .flat_map(|original| original.entries.iter().map(|entry| (original.key.phase, entry)));
    let suspected = |(phase, entry): (_, &Entry)| {
        Some((inputs.published.suspicions.at(phase, &entry.name)?, entry.server()?))
    };
    entries.filter_map(suspected).sorted().map(|(at, server)| (server, at)).collect()
}

/// Whether the test call failed at one of the webhook's real entries. That can happen every time,
/// for example if the entry has a shorter timeout than the witness.
fn names_an_entry(error: &str, original: &Configuration) -> bool {
    original.entries.iter().any(|entry| {
        message::failure_of(error, &entry.name).is_some()
            && entry.server().is_some_and(|server| error.contains(&format!("\"https://{server}")))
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
    } else if writes.written.iter().any(|written| written.key == *key) {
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
    route: RouteName,
    evidence: &Evidence,
    witness: Option<WitnessInput<'_>>,
    (is_failing, has_answered): (bool, bool),
) -> ApiserverView {
    let (result, inconclusive) =
        witness.map_or((None, None), |input| (input.last_result, input.inconclusive));
    let (state, cause) = match (result, &evidence.guard_only_failure) {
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
        (_, Some(guard_only_failure)) => (View::Alone, Some(guard_only_failure.why.as_str())),
        (Some(_), _) if inconclusive.is_none() && evidence.is_witnessed => (View::Reaches, None),
        _ if has_answered && evidence.health == Health::Working => (View::Reaches, None),
        _ => (View::Unknown, inconclusive),
    };
    ApiserverView { route, state, cause: cause.map(str::to_owned) }
}
