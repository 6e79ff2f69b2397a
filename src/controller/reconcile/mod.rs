//! Everything that the controller decides, as one function. No I/O, and no clock but the inputs'.

mod canary;
mod desired;
mod evidence;
mod findings;
mod gaps;
mod hand_over;
mod readiness;
mod report;
mod reverts;
mod revision;
mod routes;
mod selection;
mod shared;
mod signer;
mod specs;
mod survey;
#[cfg(test)]
mod tests;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use self::desired::{Decisions, DesiredMemory};
use self::evidence::Evidence;
use self::gaps::Gaps;
use self::hand_over::HandOver;
use self::readiness::ReadinessMemory;
use self::revision::Revision;
use self::routes::LingeringRoutes;
use self::shared::Findings;
use self::shared::{SharedMemory, Stored};
use self::signer::Signer;
pub use self::signer::Signing;
use self::witnesses::WitnessMemory;
use super::tasks::CanaryUrgency;
use super::tasks::holder::Hold;
use super::tasks::waker::Wake;
use super::tasks::{Published, Requests};
use super::writer::WriteResults;
use super::{ClusterStatus, ControllerConfig};
use crate::backend::Reachability;
use crate::k8s::{ApiError, ServiceName, Services, Wanted, Watched};
use crate::model::annotations::Canary;
use crate::model::stage::Stage;
use crate::model::twin_state::{TwinState, TwinStates};
use crate::model::{Configurations, Key, Route, conditions};
use crate::plan::{self, Action, Desired, Health, Planned, State, Write};
use crate::route_name::RouteName;
use crate::trust::Expectation;

pub struct Inputs<'a> {
    pub config: &'a ControllerConfig,
    pub configurations: Configurations,
    /// The configurations have been listed at least once.
    pub is_synced: bool,
    /// Their last list failed.
    pub is_stale: bool,
    pub cache_error: Option<ApiError>,
    pub services: Services,
    pub watched: Watched,
    /// The guard's own view of each route's webhook.
    pub reachabilities: BTreeMap<RouteName, Reachability>,
    pub published: Published,
    pub writes: WriteResults,
    /// This replica is about to exit.
    pub is_stopping: bool,
    /// Random, for new tokens and as this replica's ID.
    pub seed: &'a str,
    pub now: Instant,
    pub wall_clock: Timestamp,
}

impl Inputs<'_> {
    /// Whether some admission policy is asked about writes of webhook configurations.
    fn is_policed(&self) -> bool {
        self.watched.policies.iter().any(|(_, policy)| policy.judges_configurations())
    }
}

/// What one pass leaves for the next. A restart loses it safely.
#[derive(Default)]
pub struct Memory {
    revision: Revision,
    shared: SharedMemory,
    signer: Signer,
    lingering: LingeringRoutes,
    witnesses: WitnessMemory,
    desired: DesiredMemory,
    gaps: Gaps,
    readiness: ReadinessMemory,
    hand_over: HandOver,
}

#[derive(Default)]
pub struct Outputs {
    pub routes: Vec<Route>,
    /// The most urgent first, each by its original's key or the canary's.
    pub writes: Vec<(Key, Write)>,
    pub status: ClusterStatus,
    pub is_ready: bool,
    /// Time alone may soon change the outputs.
    pub is_under_way: bool,
    pub callers: Vec<Expectation>,
    /// What the serving certificate should be made from, where the guard keeps its own CA.
    pub signing: Option<Signing>,
    pub services: BTreeSet<ServiceName>,
    pub wanted: Wanted,
    /// It is stopping, and no twin on standby leads to it any more.
    pub may_exit: bool,
    pub requests: Requests,
    /// Those whose condition someone else has just removed.
    pub reverted: Vec<Key>,
}

const SUPERSEDED: &str = "another replica has loaded a newer config, which is in force; restart this one if that is wrong";

pub fn reconcile(inputs: &Inputs<'_>, mut memory: Memory) -> (Outputs, Memory) {
    let Inputs { config, configurations: cluster, .. } = inputs;
    let mut outputs = Outputs::default();
    let address = config.cluster.address();
    let problems = &mut outputs.status.problems;
    let unwatched = [
        ("webhook configurations", &inputs.cache_error),
        ("Services", &inputs.services.watch_error),
    ];
    problems.extend(unwatched.iter().filter_map(|(what, error)| {
        Some(format!("{what} cannot be watched: {}", error.as_ref()?))
    }));
    outputs.status.reachable = address.as_ref().map(|_| false);
    if !inputs.is_synced {
        return (Outputs { may_exit: inputs.is_stopping, ..outputs }, memory);
    }

    // What to protect, and by whose config.
    let stored = Stored::read(inputs, &mut memory.shared);
    let installed = &stored.shared.installed.clone().unwrap_or_default();
    // Parsing is costly, so the steps below share this result.
    let all_twin_states = TwinState::all(cluster);
    let originals = selection::originals(cluster, &all_twin_states);
    let (wanted, next_survey) = survey::next(inputs, &originals, installed);
    let surveyed = &*inputs.published.surveyed;
    let choices = selection::choose(inputs, &originals, &all_twin_states, surveyed);
    let own_twin_states = selection::own_twin_states(inputs, &choices, &all_twin_states);
    let last_stamp = memory.revision.stamp;
    memory.revision.advance(inputs, stored.claim.as_ref(), &own_twin_states);
    if memory.revision.stamp != last_stamp {
        // With a new config, try again to split a configuration whose owner kept removing the
        // condition.
        memory.desired.reverts.clear();
    }
    let is_released = memory.revision.is_released();
    let agreement = stored.agree(inputs, address.as_ref(), &memory.revision, &mut memory.shared);
    let stamp = agreement.stamp_in_force;
    let canary = canary::plan(
        inputs,
        (&stored, agreement.claim.as_ref()),
        &own_twin_states,
        is_released,
        &mut memory.signer,
    );
    let specs = specs::of(
        inputs,
        &originals,
        (&choices, &own_twin_states),
        &all_twin_states,
        installed,
        stamp,
    );
    let seed = &stored.shared.seed;
    let sources = routes::Sources {
        originals: &originals,
        choices: &choices,
        twin_states: &own_twin_states,
        specs: &specs,
        seed,
    };
    let routing = routes::build(inputs, &sources, &mut memory.lingering);

    // The facts, and each configuration's step.
    let chosen: Vec<_> = choices.keys().filter_map(|key| Some(&**originals.get(key)?)).collect();
    let witness_round = witnesses::evaluate(inputs, &chosen, &choices, &mut memory.witnesses);
    let healths =
        || witness_round.evidence.values().flat_map(BTreeMap::values).map(|entry| &entry.health);
    memory.revision.is_needed = healths().any(Health::is_faulty);
    outputs.reverted =
        reverts::observe(&mut memory.desired.reverts, inputs, &all_twin_states, specs.keys());
    let write_error = inputs.writes.errors.get(&Canary::key(&config.cluster.name));
    let is_unsettled = stamp.is_none() || agreement.hold.is_some();
    let refusal =
        if is_unsettled { write_error.map(|why| State::Refused.because(why)) } else { None };
    let sources = desired::Sources {
        choices: &choices,
        twin_states: &own_twin_states,
        all_twin_states: &all_twin_states,
        surveyed,
        evidence: &witness_round.evidence,
        shared: &stored.shared,
        stamp,
        fingerprint: &memory.revision.fingerprint,
        hold: refusal.as_ref().or(canary.refusal.as_ref()).or(agreement.hold.as_ref()),
        route_holds: &routing.holds,
    };
    let mut decisions = desired::decide(inputs, &sources, specs, &mut memory.desired);
    let may_exit = memory.hand_over.plan(inputs, &own_twin_states, &mut decisions.desired.intents)
        || is_released && inputs.is_stopping;

    // The writes.
    let desired = Desired {
        ca_bundle: canary.ca_bundle,
        seed: seed.clone(),
        write_errors: inputs.writes.errors.clone(),
        is_released,
        ..std::mem::take(&mut decisions.desired)
    };
    let mut planned = plan::plan(cluster, &desired);
    let gaps =
        memory.gaps.observe(inputs, &own_twin_states, &witness_round.evidence, &routing.routes);
    let is_any_engaged = decisions.stages.values().any(|stage| stage.is_engaged());
    let is_under_way = is_any_engaged
        || inputs.is_stopping
        || planned.iter().any(|step| step.write.is_some())
        || routing.is_lingering
        || memory.revision.has_rival()
        || !gaps.failed_open.is_empty()
        || decisions.to_store.iter().any(|fallback| fallback.doubted)
        || healths().any(|health| matches!(health, Health::Unknown(_)));
    let reverts = (&memory.desired.reverts, &outputs.reverted[..]);
    let (held, hold) = memory.readiness.hold(inputs, &stored.shared, &decisions, reverts);
    let refused = memory.readiness.refused(inputs, &stored.shared, &decisions);
    let canary_write = canary.object.and_then(|mut object| {
        let findings = Findings { fallbacks: decisions.to_store.clone(), held, refused };
        stored.write_into(&mut object, inputs, &agreement, findings);
        plan::canary::write(object, stored.live)
    });
    let write_error = if canary_write.is_some() { write_error } else { None };
    let witnesses = if stamp.is_some() && !is_released { witness_round.writes } else { Vec::new() };
    let mut writes = in_order(canary_write.into_iter().chain(witnesses), &mut planned, cluster);
    writes.retain(|(key, write)| is_due(inputs, &decisions, &memory.desired, key, write));

    let wake = wake(inputs, &planned, &decisions, &witness_round.evidence, &own_twin_states);
    let status = &mut outputs.status;
    status.protection = report::protection(
        inputs,
        planned,
        (&originals, &all_twin_states),
        &choices,
        (&decisions, &surveyed.survey),
    );
    status.unseen = report::unseen(inputs, witness_round.unavailable);
    status.apiserver = [witness_round.views, routing.views].concat();
    status.cycles = surveyed.cycles.clone();
    status.released = is_released;
    status.has_twins = !own_twin_states.is_empty();
    status.gaps = gaps;
    status.discovery_off = config.cluster.discover.is_none();
    if !status.discovery_off {
        let excluded = originals.keys().filter(|key| !choices.contains_key(key));
        status.excluded = excluded.map(|key| key.name.clone()).collect();
    }
    status.stale = inputs.cache_error.is_some() || inputs.services.watch_error.is_some();
    status.problems.extend(canary.problems);
    status.problems.extend(agreement.is_superseded.then(|| SUPERSEDED.into()));
    status
        .problems
        .extend(write_error.map(|error| format!("the guard cannot write the webhook configuration in which its replicas share their state: {error}")));
    status.problems.extend(surveyed.cycles.iter().map(ToString::to_string));
    status.reachable = address.as_ref().map(|_| canary.is_reachable);
    let is_looking_up = routing.holds.values().any(|hold| hold.state == State::Pending);
    status.problems.extend(agreement.blindness);
    let keeps_ca = address.is_some() && config.ca_bundle.is_none() && !is_released;
    let outputs = Outputs {
        routes: routing.routes,
        services: routing.services,
        wanted,
        is_ready: canary.has_certificate && !is_looking_up,
        is_under_way: is_under_way || !writes.is_empty(),
        may_exit,
        writes,
        callers: canary.callers,
        signing: canary.signing,
        requests: Requests {
            ca_validity: keeps_ca.then_some(config.cluster.ca_validity.0),
            canary_urgency: canary_urgency(&decisions, &witness_round.evidence, &own_twin_states),
            binding_count: inputs
                .watched
                .bindings
                .as_ref()
                .map_or(0, |found| found.evidence.signs.cluster_role_bindings.len()),
            is_denied: matches!(inputs.cache_error, Some(ApiError::Forbidden(_))),
            hold: if is_released { Hold { configurations: BTreeMap::new(), ..hold } } else { hold },
            preflights: Arc::new(readiness::preflights(inputs, &decisions, &desired)),
            ca_bundle: desired.ca_bundle,
            canary_address: canary.address,
            witness_ids: witness_round.ids,
            wants_platforms: agreement.wants_platforms,
            wants_installation: address.is_some(),
            witness_requests: if is_released {
                BTreeMap::new()
            } else {
                witness_round.witness_requests
            },
            entry_names: chosen
                .iter()
                .flat_map(|original| &original.entries)
                .map(|entry| entry.name.clone())
                .collect(),
            event_namespaces: surveyed
                .survey
                .critical_namespaces
                .iter()
                .cloned()
                .chain(["kube-system".into()])
                .collect(),
            survey: next_survey.map(Arc::new),
            is_any_engaged,
            wake,
        },
        ..outputs
    };
    (outputs, memory)
}

fn canary_urgency(
    decisions: &Decisions,
    evidence: &BTreeMap<Key, BTreeMap<String, Evidence>>,
    twin_states: &TwinStates,
) -> CanaryUrgency {
    let mut entries =
        decisions.stages.keys().filter_map(|key| evidence.get(key)).flat_map(BTreeMap::values);
    if entries.any(|entry| entry.health.is_faulty()) {
        CanaryUrgency::Outage
    } else if decisions.stages.values().any(|stage| *stage != Stage::Resting)
        || twin_states.values().any(TwinState::calls_guard)
    {
        CanaryUrgency::InPath
    } else {
        CanaryUrgency::Idle
    }
}

fn is_due(
    inputs: &Inputs<'_>,
    decisions: &Decisions,
    memory: &DesiredMemory,
    key: &Key,
    write: &Write,
) -> bool {
    let is_too_soon = match (decisions.stages.get(key), memory.reverts.get(key)) {
        (Some(Stage::Split) | None, _) | (_, None) => false,
        (Some(stage), Some(reverts)) => {
            write.object.key == *key && reverts.is_too_soon(stage.is_engaged(), inputs.now)
        }
    };
    // Without a watch, a condition that has just come back may be unseen, and it needs its twin.
    !inputs.is_stale
        && (write.action != Action::Delete || inputs.cache_error.is_none())
        && !is_too_soon
}

/// Asks to wake the workloads that were blocked by a webhook which is now being bypassed.
fn wake(
    inputs: &Inputs<'_>,
    planned: &[Planned],
    decisions: &Decisions,
    evidence: &BTreeMap<Key, BTreeMap<String, Evidence>>,
    twin_states: &TwinStates,
) -> Option<Wake> {
    if !inputs.config.cluster.wake_workloads {
        return None;
    }
    let is_outage = |Planned { key, status, .. }: &&Planned| {
        let mut entries = evidence.get(key).into_iter().flat_map(BTreeMap::values);
        matches!(status.state, State::Protected | State::Partial | State::Contested)
            && twin_states.contains_key(key)
            && (decisions.stages.get(key).is_some_and(|stage| stage.is_engaged())
                || entries.any(|entry| entry.health.is_faulty()))
    };
    let outages = planned.iter().filter(is_outage).map(|step| step.key.clone());
    Wake::of(&inputs.configurations, outages)
}

/// The canary and the witnesses, then repairs, then new protection.
fn in_order(
    own: impl Iterator<Item = Write>,
    steps: &mut [Planned],
    cluster: &Configurations,
) -> Vec<(Key, Write)> {
    let taken = steps.iter_mut().filter_map(|step| Some((step.key.clone(), step.write.take()?)));
    let mut writes: Vec<_> = taken.collect();
    writes.sort_by_key(|(key, write)| {
        let mut entries = cluster.get(key).into_iter().flat_map(|live| &live.entries);
        write.action == Action::Create && !entries.any(conditions::has_condition)
    });
    own.map(|write| (write.object.key.clone(), write)).chain(writes).collect()
}
