//! The requests that `rescue` tries as dry runs, and what each refusal means.

use std::collections::BTreeSet;

use super::drill::Subject;
use super::drill::units::{self, Role, Unit};
use super::hook::Hook;
use super::policies::Policies;
use super::start::Write;
pub use super::start::{NODE, controller_labels};
use super::{Context, Criteria};
use crate::admission::message;
use crate::admission::{Envelope, Operation};
use crate::model::selector::Labels;
use crate::model::{Key, Snapshot};

#[derive(Clone)]
pub struct DryRunRequest {
    pub what: String,
    /// The workload whose pod it is; `None` for a made-up object.
    pub workload: Option<Subject>,
    pub request: Envelope,
    pub labels: Labels,
    /// The configurations that these pods serve.
    pub serves: BTreeSet<String>,
    /// True if no tenant could have caused this dry run to be included.
    pub is_critical: bool,
    callees: Vec<Callee>,
    /// One of the configurations being rescued whose rules still cover this request.
    gate_now: Option<String>,
    /// One of them whose rules cover a later step of the pod's start.
    gate_later: Option<String>,
}

/// An entry whose rules and selectors match.
#[derive(Clone)]
struct Callee {
    entry: String,
    configuration: String,
    is_twin: bool,
    is_protected: bool,
    is_excluded: bool,
    /// The original configuration, if a dry run is certain to be sent to it.
    is_sure_for: Option<Key>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DryRunOutcome {
    Free,
    Blocked {
        by: String,
        why: BlockReason,
    },
    /// This admission policy refuses it.
    Policy(String),
    /// It got no answer in time, and the apiserver does not say from whom.
    TimedOut,
    /// This configuration or policy denied a made-up object, which a working one may well do.
    SampleDenied(String),
    Untried(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlockReason {
    /// The webhook fails, and does not have the guard's match condition.
    Fails,
    Denies,
    /// The webhook was called through its twin, and denied the request.
    Relayed,
    /// Its rules do not call this request critical.
    NotCritical,
    /// The match condition covers the request, so this apiserver cannot have seen the condition
    /// yet.
    Lags,
    /// Like `NotCritical`, but inferred from the rules, because no dry run could show it.
    StillCovers,
}

/// The dry runs for the cluster's own needs, for the pods of the `given` webhooks, and for those of
/// any webhook that lacks pods. Unless a person named the webhooks, only missing pods count.
pub fn dry_runs(
    snapshot: &Snapshot,
    criteria: &Criteria,
    given: &[Key],
    are_named: bool,
) -> Vec<DryRunRequest> {
    let context = Context::new(snapshot, criteria);
    let units = units::all(&context);
    let mut dry_runs = Vec::new();
    for unit in units.iter().filter(|unit| unit.role > Role::Nodes) {
        dry_runs.extend(for_pods(&context, given, are_named, unit));
    }
    if units.iter().all(|unit| unit.workload.is_none() || unit.subject.namespace != "kube-system") {
        let pod = Write::pod_creation("DaemonSet", "kube-system", &Labels::new());
        dry_runs.extend(DryRunRequest::new(&context, given, "a pod in kube-system", &pod, &[]));
    }
    let joining =
        units.iter().filter(|unit| unit.role == Role::Nodes).flat_map(|unit| &unit.writes);
    for write in joining.filter(|write| write.request.envelope.operation == Operation::Create) {
        let what = match write.request.parts().1 {
            "nodes" => "a new node",
            "leases" => "a node's lease",
            _ => continue,
        };
        dry_runs.extend(DryRunRequest::new(&context, given, what, write, &[]));
    }
    let mut seen = BTreeSet::new();
    dry_runs.retain(|dry_run| seen.insert(dry_run.what.clone()));
    dry_runs
}

/// The configurations in `given` whose recovery these dry runs cannot show. Either no dry run
/// reaches them, or none reaches an entry that can block a critical request.
pub fn unasked(
    snapshot: &Snapshot,
    criteria: &Criteria,
    given: &[Key],
    dry_runs: &[DryRunRequest],
) -> BTreeSet<Key> {
    let context = Context::new(snapshot, criteria);
    let is_missed = |hook: &&Hook| {
        let is_it = |callee: &Callee| {
            callee.is_sure_for == Some(hook.key()) && callee.entry == hook.entry.name
        };
        hook.fails_closed()
            && context.requests.iter().any(|request| hook.meets(snapshot, &request.clone().into()))
            && !dry_runs.iter().flat_map(|dry_run| &dry_run.callees).any(is_it)
    };
    let missed = context
        .hooks
        .iter()
        .filter(|hook| given.contains(&hook.key()))
        .filter(is_missed)
        .map(Hook::key);
    let never_asked = given.iter().filter(|key| !dry_runs.iter().any(|dry_run| dry_run.asks(key)));
    missed.chain(never_asked.cloned()).collect()
}

/// Also includes what a given webhook may write as it starts.
fn for_pods(
    context: &Context<'_>,
    given: &[Key],
    are_named: bool,
    unit: &Unit,
) -> Vec<DryRunRequest> {
    let Unit { subject, writes, .. } = unit;
    let served = Vec::from_iter(context.hooks.iter().filter(|hook| unit.is_server_of(hook)));
    let is_given = served.iter().any(|hook| given.contains(&hook.key()));
    let lacks_pods = unit.workload.is_some_and(|at| context.snapshot.workloads[at].lacks_pods());
    let has_no_pod = served
        .iter()
        .filter_map(|hook| hook.service())
        .any(|service| context.snapshot.has_no_endpoint(service));
    let mut dry_runs = Vec::new();
    if let Some((creation, later)) = writes.split_first()
        && (unit.role != Role::Webhook || is_given && (are_named || has_no_pod) || lacks_pods)
    {
        let what = match unit.workload {
            Some(_) => format!("the pods of {subject}"),
            None => subject.to_string(),
        };
        dry_runs.extend(DryRunRequest::new(context, given, &what, creation, later).map(
            |dry_run| DryRunRequest {
                workload: unit.workload.map(|_| subject.clone()),
                serves: served.iter().map(|hook| hook.object.name.clone()).collect(),
                ..dry_run
            },
        ));
    }
    // If it has no pod although nothing blocks its pods, the obstacle may be what they write as
    // they start.
    if is_given && (are_named || has_no_pod && dry_runs.is_empty()) {
        for (resource, noun) in [("configmaps", "a ConfigMap"), ("secrets", "a Secret")] {
            let what = format!("{noun} in {}", subject.namespace);
            let write = Write::creation(resource, &subject.namespace);
            dry_runs.extend(DryRunRequest::new(context, given, &what, &write, &[]));
        }
    }
    dry_runs
}

/// The first given configuration that would refuse one of these writes.
fn gate(context: &Context<'_>, given: &[Key], writes: &[Write]) -> Option<String> {
    let covers = |hook: &Hook, write: &Write| {
        !write.is_guess && hook.meets(context.snapshot, write) && !hook.excludes(&write.request)
    };
    let is_sure = |hook: &&Hook| {
        given.contains(&hook.key()) && hook.fails_closed() && hook.undecided().is_empty()
    };
    let mut hooks = context.hooks.iter().filter(is_sure);
    hooks
        .find(|hook| writes.iter().any(|write| covers(hook, write)))
        .map(|hook| hook.object.name.clone())
}

impl Callee {
    fn of(hook: &Hook, write: &Write) -> Self {
        Self {
            entry: hook.entry.name.clone(),
            configuration: hook.original().name,
            is_twin: hook.is_twin,
            is_protected: hook.is_protected(),
            is_excluded: hook.excludes(&write.request),
            is_sure_for: (!hook.is_twin
                && hook.undecided().is_empty()
                && hook.entry.side_effects().allow_dry_runs())
            .then(|| hook.key()),
        }
    }
}

impl DryRunRequest {
    #[cfg(test)]
    pub fn of_a_pod_in(namespace: &str) -> Self {
        let request = Write::pod_creation("DaemonSet", namespace, &Labels::new()).request.envelope;
        Self {
            what: Default::default(),
            workload: None,
            request,
            labels: Default::default(),
            serves: BTreeSet::new(),
            is_critical: true,
            callees: Default::default(),
            gate_now: None,
            gate_later: None,
        }
    }

    /// `None` where no webhook or policy is in the way.
    fn new(
        context: &Context<'_>,
        given: &[Key],
        what: &str,
        write: &Write,
        later: &[Write],
    ) -> Option<Self> {
        let hooks = context.hooks.iter().filter(|hook| hook.meets(context.snapshot, write));
        let request = &write.request.envelope;
        let dry_run = Self {
            what: what.into(),
            workload: None,
            request: request.clone(),
            labels: write.labels.clone(),
            serves: BTreeSet::new(),
            is_critical: request.namespace.is_empty() || context.rules.classify(request).is_some(),
            callees: hooks.map(|hook| Callee::of(hook, write)).collect(),
            gate_now: gate(context, given, std::slice::from_ref(write)),
            gate_later: gate(context, given, later),
        };
        let is_judged = dry_run.is_critical && Policies::new(context).is_any_asked(write);
        (!dry_run.callees.is_empty() || dry_run.gate_later.is_some() || is_judged)
            .then_some(dry_run)
    }

    /// Works out the outcome from the apiserver's error message.
    pub fn interpret(&self, refusal: &str) -> DryRunOutcome {
        if let Some(policy) = message::denying_policy(refusal) {
            let is_real = self.workload.is_some() || refusal.contains("failed to configure");
            return if is_real {
                DryRunOutcome::Policy(policy.into())
            } else {
                DryRunOutcome::SampleDenied(policy.into())
            };
        }
        let denies = |callee: &Callee| message::is_denial_by(refusal, &callee.entry);
        let is_named = |callee: &&Callee| {
            denies(callee) || message::failure_of(refusal, &callee.entry).is_some()
        };
        // Several configurations may have an entry of that name.
        let Some(callee) =
            self.callees.iter().filter(is_named).min_by_key(|callee| callee.is_excluded)
        else {
            let is_timeout = message::is_timeout(refusal) || refusal.contains("no answer within");
            return if is_timeout {
                DryRunOutcome::TimedOut
            } else {
                DryRunOutcome::Untried(refusal.into())
            };
        };
        let is_denial = denies(callee);
        if is_denial && self.workload.is_none() && !callee.is_excluded {
            return DryRunOutcome::SampleDenied(callee.configuration.clone());
        }
        let why = match callee {
            Callee { is_twin: true, .. } => BlockReason::Relayed,
            Callee { is_excluded: true, .. } => BlockReason::Lags,
            Callee { is_protected: true, .. } => BlockReason::NotCritical,
            _ if is_denial => BlockReason::Denies,
            _ => BlockReason::Fails,
        };
        DryRunOutcome::Blocked { by: callee.configuration.clone(), why }
    }

    /// Adds what the rules show to what the dry run did.
    pub fn complete(&self, outcome: DryRunOutcome) -> DryRunOutcome {
        let by = match &outcome {
            DryRunOutcome::Untried(_) => self.gate_now.clone().or(self.gate_later.clone()),
            DryRunOutcome::Free => self.gate_later.clone(),
            _ => None,
        };
        by.map_or(outcome, |by| DryRunOutcome::Blocked { by, why: BlockReason::StillCovers })
    }

    /// Whether some entry of this configuration is sure to be asked about it.
    pub fn asks(&self, key: &Key) -> bool {
        self.callees.iter().any(|callee| callee.is_sure_for.as_ref() == Some(key))
    }

    /// Whether it would still wait for an entry of this configuration.
    pub fn waits_for(&self, configuration: &str) -> bool {
        self.callees.iter().any(|callee| {
            callee.configuration == configuration && !callee.is_twin && !callee.is_excluded
        })
    }
}
