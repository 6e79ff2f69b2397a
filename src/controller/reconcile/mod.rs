//! Everything that the controller decides, as one function. No I/O, and no clock but the inputs'.

mod canary;
mod engagement;
mod evidence;
mod fallbacks;
mod intents;
mod protection;
mod report;
mod reverts;
mod revision;
mod routes;
mod scopes;
mod selection;
mod signer;
#[cfg(test)]
mod tests;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use jiff::Timestamp;

use self::evidence::Evidence;
use self::protection::{Decided, ProtectionMemory};
use self::revision::Revision;
use self::routes::Lingering;
use self::selection::Risks;
use self::signer::Signer;
pub use self::signer::Signing;
use self::witnesses::{Urgency, WitnessMemory};
use super::tasks::{Published, Requests};
use super::waker::Wake;
use super::writer::WriteResults;
use super::{ClusterStatus, ControllerConfig};
use crate::backend::Sight;
use crate::k8s::{ApiError, Services, Watched};
use crate::model::annotations::Record;
use crate::model::conditions;
use crate::model::standby::{FallbackReason, Shared};
use crate::model::{Configurations, Key, Route};
use crate::plan::{self, Action, Desired, State, Step, Write};
use crate::policy::Installed;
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
    pub sights: BTreeMap<String, Sight>,
    pub published: Published,
    pub writes: WriteResults,
    /// Random, for new tokens.
    pub seed: &'a str,
    pub now: Instant,
    pub wall_clock: Timestamp,
}

/// What one pass leaves for the next. A restart loses it safely.
#[derive(Default)]
pub struct Memory {
    revision: Revision,
    /// So that a canary that was deleted comes back with them.
    installed: Installed,
    shared: Option<Shared>,
    signer: Signer,
    risks: Risks,
    lingering: Lingering,
    witnesses: WitnessMemory,
    protection: ProtectionMemory,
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
    pub service_namespaces: BTreeSet<String>,
    pub requests: Requests,
    /// Those whose condition someone else has just removed.
    pub reverted: Vec<Key>,
}

/// The twins that this guard answers for, by their originals' keys.
type Records = BTreeMap<Key, Record>;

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
        return (outputs, memory);
    }

    let originals = selection::originals(cluster);
    let choices = selection::choose(inputs, &originals, &mut memory.risks);
    let records = intents::own_records(config, cluster, &choices);
    let last_stamp = memory.revision.stamp;
    let canary = canary::plan(inputs, &records, &mut memory);
    if memory.revision.stamp != last_stamp {
        // A new config is a new try at a contested split.
        memory.protection.reverts.clear();
    }
    let is_released = memory.revision.is_released();
    let seed = canary.shared.seed.clone();
    let scopes = scopes::of(inputs, &originals, (&choices, &records), &memory.installed);
    let specs = intents::specs(config, scopes.all, canary.stamp_in_force);
    let sources = routes::Sources {
        originals: &originals,
        choices: &choices,
        records: &records,
        specs: &specs,
        seed: &seed,
    };
    let routing = routes::build(inputs, &sources, &mut memory.lingering);

    let chosen: Vec<_> = choices.keys().filter_map(|key| Some(&**originals.get(key)?)).collect();
    let urgency = |key: &Key| {
        let mut own = canary.shared.fallbacks.iter().filter(|it| it.is_for(key));
        match records.contains_key(key) && own.any(|it| it.reason != FallbackReason::Contested) {
            true => Urgency::Always,
            false if specs.contains_key(key) => Urgency::OnFault,
            false => Urgency::Never,
        }
    };
    let hearing =
        witnesses::hear(inputs, &chosen, canary.is_reachable, urgency, &mut memory.witnesses);
    outputs.reverted = reverts::observe(&mut memory.protection.reverts, inputs, specs.keys());
    let sources = protection::Sources {
        choices: &choices,
        records: &records,
        specs,
        evidence: &hearing.evidence,
        canary: &canary,
        route_holds: &routing.holds,
        fingerprint: &memory.revision.fingerprint,
    };
    let Decided { desired, to_store, in_force } =
        protection::decide(inputs, sources, &mut memory.protection);
    let ca_bundle = canary.ca_bundle.clone();
    let write_errors = inputs.writes.errors.clone();
    let desired = Desired { ca_bundle, seed, write_errors, is_released, ..desired };
    let mut steps = plan::plan(cluster, &desired);

    let is_any_engaged = steps.iter().any(|step| desired.is_engaged(&step.key));
    outputs.is_under_way = is_any_engaged
        || steps.iter().any(|step| step.write.is_some())
        || routing.is_lingering
        || to_store.iter().any(|it| it.doubted)
        || hearing.evidence.values().any(|it| it.unknown.is_some());
    let may_write_witnesses = canary.stamp_in_force.is_some() && !is_released;
    let witnesses = hearing.writes.into_iter().filter(|_| may_write_witnesses);
    let own = canary.write_with(inputs, to_store).into_iter().chain(witnesses);
    let mut writes = in_order(own, &mut steps, cluster);
    writes.retain(|(key, write)| is_due(inputs, &desired, &memory.protection, key, write));

    let wake = wake(inputs, &steps, &desired, &hearing.evidence, &records);
    outputs.status.protection = report::protection(inputs, steps, &originals, &choices, &in_force);
    outputs.status.unseen = report::unseen(inputs, hearing.unavailable);
    outputs.status.apiserver = [hearing.views, routing.views].concat();
    outputs.status.cycles = memory.risks.cycles.clone();
    outputs.status.released = is_released;
    let cycles = memory.risks.cycles.iter().map(ToString::to_string);
    outputs.status.problems.extend(canary.problems.into_iter().chain(cycles));
    outputs.status.reachable = address.map(|_| canary.is_reachable);
    let is_looking_up = routing.holds.values().any(|hold| hold.state == State::Pending);
    let outputs = Outputs {
        routes: routing.routes,
        service_namespaces: &routing.service_namespaces | &scopes.homes,
        is_ready: canary.has_certificate && !is_looking_up,
        is_under_way: outputs.is_under_way || !writes.is_empty(),
        writes,
        callers: canary.callers,
        signing: canary.signing,
        requests: Requests {
            summons: if is_released { BTreeMap::new() } else { hearing.summons },
            entry_names: chosen
                .iter()
                .flat_map(|it| &it.entries)
                .map(|it| it.name.clone())
                .collect(),
            doubtful_namespaces: scopes.doubtful,
            is_any_engaged,
            wake,
            ..canary.requests
        },
        ..outputs
    };
    (outputs, memory)
}

fn is_due(
    inputs: &Inputs<'_>,
    desired: &Desired,
    memory: &ProtectionMemory,
    key: &Key,
    write: &Write,
) -> bool {
    let reverts =
        memory.reverts.get(key).filter(|_| desired.is_engaged(key) && write.object.key == *key);
    // Without a watch, a condition that has just come back may be unseen, and it needs its twin.
    !inputs.is_stale
        && (write.action != Action::Delete || inputs.cache_error.is_none())
        && !reverts.is_some_and(|it| it.is_too_soon(inputs.now))
}

/// For the webhooks that are failing behind their twins.
fn wake(
    inputs: &Inputs<'_>,
    steps: &[Step],
    desired: &Desired,
    evidence: &BTreeMap<Key, Evidence>,
    records: &Records,
) -> Option<Wake> {
    let is_outage = |Step { key, status, .. }: &&Step| {
        matches!(status.state, State::Protected | State::Contested)
            && records.contains_key(key)
            && (desired.is_engaged(key) || evidence.get(key).is_some_and(Evidence::is_faulty))
    };
    let outages = steps.iter().filter(is_outage).map(|step| step.key.clone());
    Wake::of(&inputs.configurations, outages.filter(|_| inputs.config.cluster.wake_workloads))
}

/// The canary and the witnesses, then repairs, then new protection.
fn in_order(
    own: impl Iterator<Item = Write>,
    steps: &mut [Step],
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
