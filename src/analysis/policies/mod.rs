//! `policy-blocks`: admission policies that refuse critical requests now, or would at a cold start.

mod bound;
mod copies;
mod patch;

use itertools::Itertools;

use self::bound::{BoundPolicy, Cause, PolicyDecision};
pub use self::copies::copies;
use super::conditions::Conditions;
use super::start::{self, Write};
use super::{Code, Context, Finding, Severity, workloads};
use crate::admission::message;
use crate::model::objects::Workload;
use crate::model::selector::Labels;
use crate::model::{Gap, Unchecked};
use crate::text::{excerpt, first_few};

pub struct Policies<'a> {
    context: &'a Context<'a>,
    all: Vec<BoundPolicy<'a>>,
    conditions: Conditions,
}

/// A critical write, with the workload whose pod it makes.
type Sample<'a> = (Write, Option<&'a Workload>);

impl<'a> Policies<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        Self { context, all: BoundPolicy::all(context.snapshot), conditions: Conditions::default() }
    }

    pub fn is_any_asked(&self, write: &Write) -> bool {
        self.all
            .iter()
            .any(|bound| bound.matches(write) || bound.defect() == Some(Cause::NoSuchKind))
    }

    /// Describes the first policy that refuses the write. `workload` is the owner of the pod that
    /// it creates.
    pub fn refusal(&mut self, write: &Write, workload: Option<&Workload>) -> Option<String> {
        let count = self.all.len();
        let refuses =
            |at: &usize| matches!(self.evaluate(*at, write, workload), PolicyDecision::Refuses(_));
        let at = (0..count).find(refuses)?;
        let object = self.all[at].object();
        Some(format!("{} is refused by {} {}", write.request.shown(), object.kind, object.name))
    }

    pub fn findings(&mut self) -> Vec<Finding> {
        let samples = self.samples();
        let mut findings = Vec::new();
        for at in 0..self.all.len() {
            let mut refused = Vec::new();
            for sample @ (write, workload) in &samples {
                if let PolicyDecision::Refuses(cause) = self.evaluate(at, write, *workload) {
                    refused.push((sample, cause));
                }
            }
            if !refused.is_empty() || self.all[at].defect().is_some() {
                findings.push(finding(self.context, &self.all[at], &refused));
            }
        }
        findings
    }

    /// Each policy that may or may not block a cold start, with one write that could not be
    /// decided.
    pub fn undecided(&mut self) -> Vec<(String, String)> {
        let mut samples = self.pods();
        if samples.is_empty() {
            samples.push((
                Write::pod_creation("DaemonSet", "kube-system", &Labels::new()).guessed(),
                None,
            ));
        }
        let others = start::node(self.context.snapshot).into_iter().chain(start::elections());
        samples.extend(others.map(|write| (write, None)));
        let mut undecided = Vec::new();
        for at in 0..self.all.len() {
            let open = samples.iter().find(|(write, workload)| {
                self.evaluate(at, write, *workload) == PolicyDecision::Undecided
            });
            let object = self.all[at].object();
            undecided.extend(
                open.map(|sample| (format!("{} {}", object.kind, object.name), shown(sample))),
            );
        }
        undecided.into_iter().unique().collect()
    }

    /// Denying requests is a policy's job, so its denials are listed but are not findings.
    pub fn unchecked(&mut self) -> Vec<Unchecked> {
        let undecided = |(policy, write)| {
            let why = "its expressions read more than doctor knows";
            Unchecked::new(Gap::NotSeen, format!("whether {policy} admits {write}"), why)
        };
        let mut unchecked = Vec::from_iter(self.undecided().into_iter().map(undecided));
        let counted =
            self.context.snapshot.apiserver.as_ref().map(|evidence| &evidence.policy_denials);
        for bound in self.all.iter().filter(|bound| bound.defect().is_none()) {
            let policy = bound.object();
            let binding = bound.binding_object();
            let Some(count) = counted
                .and_then(|denials| denials.get(&(policy.name.clone(), binding.name.clone())))
            else {
                continue;
            };
            let why = format!(
                "the apiserver's metrics count {count} denials, and do not say of what. If the cluster needs those requests, change validationActions in the binding {} from Deny to Warn",
                binding.name
            );
            unchecked.push(Unchecked::new(
                Gap::NotSeen,
                format!("what {} {} is denying", policy.kind, policy.name),
                why,
            ));
        }
        unchecked
    }

    fn evaluate(
        &mut self,
        at: usize,
        write: &Write,
        workload: Option<&Workload>,
    ) -> PolicyDecision {
        let snapshot = self.context.snapshot;
        let bound = &self.all[at];
        let pod_spec = workload.and_then(|workload| snapshot.pod_specs.get(&workload.shown()));
        let decision = bound.evaluate(&mut self.conditions, write, pod_spec);
        let stuck = workload.filter(|workload| snapshot.is_live && workload.lacks_pods());
        match stuck.and_then(|workload| workloads::complaint(snapshot, workload)) {
            Some(said)
                if decision == PolicyDecision::Undecided
                    && message::denying_policy(said) == Some(&bound.policy.metadata.name) =>
            {
                PolicyDecision::Refuses(Cause::Reported(said.into()))
            }
            _ => decision,
        }
    }

    fn samples(&self) -> Vec<Sample<'a>> {
        let listed = self
            .context
            .requests
            .iter()
            .map(|request| (Write::from(request.clone()).guessed(), None));
        self.pods().into_iter().chain(listed).collect()
    }

    fn pods(&self) -> Vec<Sample<'a>> {
        let creation = |workload: &'a Workload| {
            let is_agent = workload.spec.template.is_node_agent();
            // A chart's output may leave the namespace to the installer.
            let namespace = match workload.metadata.namespace.as_str() {
                "" if is_agent => "kube-system",
                namespace => namespace,
            };
            let is_needed = self.context.critical_namespaces.contains(namespace)
                && workload.spec.replicas != Some(0);
            let writes = is_needed
                .then(|| start::pod(&workload.kind, namespace, &workload.spec.template))?;
            Some((writes.into_iter().next()?, Some(workload)))
        };
        self.context.snapshot.workloads.iter().filter_map(creation).collect()
    }
}

fn shown((write, workload): &Sample<'_>) -> String {
    workload.map_or_else(
        || write.request.shown(),
        |workload| format!("the pods of {}", workload.shown()),
    )
}

fn finding(
    context: &Context<'_>,
    bound: &BoundPolicy<'_>,
    refused: &[(&Sample<'_>, Cause)],
) -> Finding {
    let is_live = context.snapshot.is_live;
    let binding = &bound.binding.metadata.name;
    let parameter = bound.parameter();
    let causes = Vec::from_iter(
        bound.defect().into_iter().chain(refused.iter().map(|(_, cause)| cause.clone())),
    );
    let is_broken =
        causes.iter().any(|cause| matches!(cause, Cause::NoSuchKind | Cause::NoParameter));
    let is_stuck = is_live
        && refused.iter().any(|((_, workload), _)| workload.is_none_or(Workload::lacks_pods));
    let (severity, summary) = match (is_broken, is_stuck) {
        (true, _) => (
            Severity::Error,
            "It lacks its parameter, so it refuses every request that it matches.",
        ),
        (false, true) => (Severity::Error, "It denies critical requests."),
        (false, false) => (
            Severity::Warning,
            "It would deny critical requests, so the cluster could not start anew.",
        ),
    };
    let absent = if is_live { "does not exist" } else { "is not among the manifests" };
    let seen = |cause: &Cause| match cause {
        Cause::NoSuchKind => format!(
            "its binding {binding} needs {parameter}, and the apiserver serves no such kind"
        ),
        Cause::NoParameter => format!("its binding {binding} needs {parameter}, which {absent}"),
        Cause::Validation(expression) => format!(
            "under its binding {binding}, this is false: {}",
            excerpt(&expression.split_whitespace().join(" "), 200)
        ),
        Cause::Reported(said) => format!("a controller was told: {}", excerpt(said, 400)),
    };
    let requests = first_few(refused.iter().map(|(sample, _)| shown(sample)).unique(), 5);
    let mut finding = Finding::new(Code::PolicyBlocks, severity, summary)
        .about([bound.object()])
        .evidence(causes.iter().map(seen))
        .consequences(
            (!refused.is_empty())
                .then(|| format!("these critical requests are refused: {requests}")),
        )
        .undecided(
            (is_broken && !is_live).then(|| "the cluster may have that parameter already".into()),
        );
    if is_broken {
        finding = finding
            .cure(format!("Create {parameter}, or delete the binding if it is a leftover."), []);
    }
    if refused.is_empty() {
        return finding;
    }
    let refused = Vec::from_iter(refused.iter().map(|((write, _), cause)| (write, cause)));
    let patch = patch::freeing(bound, &refused);
    finding
        .cure(
            "Neither `rescue` nor the guard can pass a policy. This exempts the critical requests:",
            [context.commands.merge(&patch.object, &patch.apply)],
        )
        .cure("To undo that:", [context.commands.merge(&patch.object, &patch.undo)])
}
