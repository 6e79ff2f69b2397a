//! Whether a rescue worked, and what to do next. No I/O.

use std::collections::BTreeSet;

use super::Flags;
use crate::analysis::dry_runs::{BlockReason, DryRunOutcome, DryRunRequest};
use crate::analysis::{Finding, Severity};

#[derive(Default)]
pub struct Verification {
    pub tried: Vec<(DryRunRequest, DryRunOutcome)>,
    /// What could not be read, and so was not checked.
    pub unread: Vec<String>,
    /// Each woken workload, and whether it has its pods by now.
    pub woken: Vec<(String, bool)>,
    /// `doctor`'s findings on admission policies.
    pub policies: Vec<Finding>,
}

/// A step towards freeing what is still blocked.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NextStep {
    /// Run `rescue` again, with more names or more namespaces.
    RescueAgain { names: BTreeSet<String>, also: BTreeSet<String> },
    /// A suggested namespace may be a tenant's, so the person should check it first.
    CheckNamespace(String),
    /// A webhook that was not given hangs.
    FindHung,
    /// The condition on this configuration is not in force.
    PauseOwner(String),
    /// This configuration answers, and denies.
    SkipDespiteDenials(String),
    /// `--also` cannot free this request. The text is the rule to give to `--allow`.
    Allow(String),
}

impl Verification {
    /// The configurations that failed a call, and are not rescued.
    pub fn failing(&self) -> BTreeSet<String> {
        let fails = |(_, outcome): &(DryRunRequest, DryRunOutcome)| match outcome {
            DryRunOutcome::Blocked { by, why: BlockReason::Fails } => Some(by.clone()),
            _ => None,
        };
        self.tried.iter().filter_map(fails).collect()
    }

    /// The findings on the policies that refused a dry run, or that refuse critical requests for certain.
    pub fn blocking_policies(&self) -> impl Iterator<Item = &Finding> {
        self.policies.iter().filter(|finding| {
            let refusal = DryRunOutcome::Policy(finding.object.name.clone());
            finding.severity == Severity::Error
                || self.tried.iter().any(|(_, outcome)| *outcome == refusal)
        })
    }

    pub fn is_blocked_by_a_policy(&self) -> bool {
        self.tried.iter().any(|(_, outcome)| matches!(outcome, DryRunOutcome::Policy(_)))
    }

    /// Whether none of these configurations still blocks a request that was tried.
    pub fn is_free_of(&self, names: &BTreeSet<String>) -> bool {
        let is_held = |(dry_run, outcome): &(DryRunRequest, DryRunOutcome)| match outcome {
            DryRunOutcome::Blocked { by, .. } => names.contains(by),
            DryRunOutcome::TimedOut => names.iter().any(|name| dry_run.waits_for(name)),
            DryRunOutcome::Free
            | DryRunOutcome::Policy(_)
            | DryRunOutcome::SampleDenied(_)
            | DryRunOutcome::Untried(_) => false,
        };
        !self.tried.iter().any(is_held)
    }

    pub fn next(&self, rescued: &BTreeSet<String>, flags: &Flags) -> BTreeSet<NextStep> {
        let mut names = rescued.clone();
        let mut also = flags.also.clone();
        let mut steps = BTreeSet::new();
        let mut needs_names = false;
        for (dry_run, outcome) in &self.tried {
            let namespace = &dry_run.request.namespace;
            let step = match outcome {
                DryRunOutcome::Free
                | DryRunOutcome::Policy(_)
                | DryRunOutcome::SampleDenied(_)
                | DryRunOutcome::Untried(_) => continue,
                DryRunOutcome::TimedOut if !rescued.iter().any(|name| dry_run.waits_for(name)) => {
                    NextStep::FindHung
                }
                DryRunOutcome::Blocked { by, why: BlockReason::Fails | BlockReason::Denies }
                    if !rescued.contains(by) =>
                {
                    names.insert(by.clone());
                    continue;
                }
                DryRunOutcome::Blocked {
                    by,
                    why: BlockReason::Fails | BlockReason::Denies | BlockReason::Lags,
                } => NextStep::PauseOwner(by.clone()),
                DryRunOutcome::Blocked { by, why: BlockReason::Relayed } => {
                    NextStep::SkipDespiteDenials(by.clone())
                }
                _ if namespace.is_empty() => {
                    NextStep::Allow(format!("resource={}", dry_run.request.resource))
                }
                _ if namespace == "default" || flags.also.contains(namespace) => {
                    NextStep::Allow(format!("namespace={namespace}"))
                }
                // A webhook's own namespace is let through only if a person names that webhook.
                _ if !dry_run.serves.is_subset(rescued)
                    || flags.broken && !dry_run.serves.is_empty() =>
                {
                    needs_names = true;
                    names.extend(dry_run.serves.iter().cloned());
                    continue;
                }
                _ => {
                    also.insert(namespace.clone());
                    NextStep::CheckNamespace(namespace.clone())
                }
            };
            steps.insert(step);
        }
        if needs_names || names != *rescued || also != flags.also {
            steps.insert(NextStep::RescueAgain { names, also });
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(names: &[&str]) -> BTreeSet<String> {
        names.iter().map(|name| name.to_string()).collect()
    }

    fn blocked(namespace: &str, by: &str, why: BlockReason) -> Verification {
        let outcome = DryRunOutcome::Blocked { by: by.into(), why };
        Verification {
            tried: vec![(DryRunRequest::of_a_pod_in(namespace), outcome)],
            ..Verification::default()
        }
    }

    #[test]
    fn each_way_of_being_blocked_has_its_next_step() {
        let again = |names, also| NextStep::RescueAgain { names: set(names), also: set(also) };
        for (verification, is_free, steps) in [
            (blocked("kube-system", "b", BlockReason::Fails), true, vec![again(&["a", "b"], &[])]),
            (
                blocked("kube-system", "a", BlockReason::Lags),
                false,
                vec![NextStep::PauseOwner("a".into())],
            ),
            (
                blocked("kube-system", "a", BlockReason::Relayed),
                false,
                vec![NextStep::SkipDespiteDenials("a".into())],
            ),
            (
                blocked("default", "a", BlockReason::NotCritical),
                false,
                vec![NextStep::Allow("namespace=default".into())],
            ),
            (
                blocked("net", "a", BlockReason::NotCritical),
                false,
                vec![again(&["a"], &["net"]), NextStep::CheckNamespace("net".into())],
            ),
        ] {
            assert_eq!(verification.is_free_of(&set(&["a"])), is_free, "{steps:?}");
            assert_eq!(Vec::from_iter(verification.next(&set(&["a"]), &Flags::default())), steps);
        }
    }

    #[test]
    fn a_webhook_that_denies_is_never_picked_as_failing() {
        assert_eq!(blocked("kube-system", "b", BlockReason::Fails).failing(), set(&["b"]));
        assert_eq!(blocked("kube-system", "b", BlockReason::Denies).failing(), set(&[]));
    }
}
