//! Whether a rescue worked, and what to do next. No I/O.

use std::collections::BTreeSet;

use super::Flags;
use crate::analysis::trials::{Outcome, Trial, Why};
use crate::analysis::{Finding, Severity};

#[derive(Default)]
pub struct Verdict {
    pub tried: Vec<(Trial, Outcome)>,
    /// What was not even looked for.
    pub unread: Vec<String>,
    /// Each woken workload, and whether it has its pods by now.
    pub woken: Vec<(String, bool)>,
    /// As `doctor` has them.
    pub policies: Vec<Finding>,
}

/// A step towards freeing what is still blocked.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    /// With more names, or more namespaces.
    RescueAgain { names: BTreeSet<String>, also: BTreeSet<String> },
    /// This namespace is among those, and may be a tenant's.
    CheckNamespace(String),
    /// A webhook that was not given hangs.
    FindHung,
    /// The condition on this configuration is not in force.
    PauseOwner(String),
    /// This configuration answers, and denies.
    SkipDespiteDenials(String),
    /// No namespace can be opened for it. This is the rule for `--allow`.
    Allow(String),
}

impl Verdict {
    /// The configurations that failed a call, and are not rescued.
    pub fn failing(&self) -> BTreeSet<String> {
        let fails = |(_, outcome): &(Trial, Outcome)| match outcome {
            Outcome::Blocked { by, why: Why::Fails } => Some(by.clone()),
            _ => None,
        };
        self.tried.iter().filter_map(fails).collect()
    }

    /// The findings on the policies that refused a dry run, or that refuse critical requests for certain.
    pub fn blocking_policies(&self) -> impl Iterator<Item = &Finding> {
        self.policies.iter().filter(|finding| {
            let refusal = Outcome::Policy(finding.object.name.clone());
            finding.severity == Severity::Error
                || self.tried.iter().any(|(_, outcome)| *outcome == refusal)
        })
    }

    pub fn is_blocked_by_a_policy(&self) -> bool {
        self.tried.iter().any(|(_, outcome)| matches!(outcome, Outcome::Policy(_)))
    }

    /// Whether none of these configurations still blocks a request that was tried.
    pub fn is_free_of(&self, names: &BTreeSet<String>) -> bool {
        let is_held = |(trial, outcome): &(Trial, Outcome)| match outcome {
            Outcome::Blocked { by, .. } => names.contains(by),
            Outcome::TimedOut => names.iter().any(|name| trial.waits_for(name)),
            Outcome::Free | Outcome::Policy(_) | Outcome::SampleDenied(_) | Outcome::Untried(_) => {
                false
            }
        };
        !self.tried.iter().any(is_held)
    }

    pub fn next(&self, rescued: &BTreeSet<String>, flags: &Flags) -> BTreeSet<Next> {
        let (mut names, mut also) = (rescued.clone(), flags.also.clone());
        let (mut steps, mut needs_names) = (BTreeSet::new(), false);
        for (trial, outcome) in &self.tried {
            let namespace = &trial.request.namespace;
            let step = match outcome {
                Outcome::Free
                | Outcome::Policy(_)
                | Outcome::SampleDenied(_)
                | Outcome::Untried(_) => continue,
                Outcome::TimedOut if !rescued.iter().any(|name| trial.waits_for(name)) => {
                    Next::FindHung
                }
                Outcome::Blocked { by, why: Why::Fails | Why::Denies } if !rescued.contains(by) => {
                    names.insert(by.clone());
                    continue;
                }
                Outcome::Blocked { by, why: Why::Fails | Why::Denies | Why::Lags } => {
                    Next::PauseOwner(by.clone())
                }
                Outcome::Blocked { by, why: Why::Relayed } => Next::SkipDespiteDenials(by.clone()),
                _ if namespace.is_empty() => {
                    Next::Allow(format!("resource={}", trial.request.resource))
                }
                _ if namespace == "default" || flags.also.contains(namespace) => {
                    Next::Allow(format!("namespace={namespace}"))
                }
                // Only a name opens a webhook's own namespace.
                _ if !trial.serves.is_subset(rescued)
                    || flags.broken && !trial.serves.is_empty() =>
                {
                    needs_names = true;
                    names.extend(trial.serves.iter().cloned());
                    continue;
                }
                _ => {
                    also.insert(namespace.clone());
                    Next::CheckNamespace(namespace.clone())
                }
            };
            steps.insert(step);
        }
        if needs_names || names != *rescued || also != flags.also {
            steps.insert(Next::RescueAgain { names, also });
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

    fn blocked(namespace: &str, by: &str, why: Why) -> Verdict {
        let outcome = Outcome::Blocked { by: by.into(), why };
        Verdict { tried: vec![(Trial::of_a_pod_in(namespace), outcome)], ..Verdict::default() }
    }

    #[test]
    fn each_way_of_being_blocked_has_its_next_step() {
        let again = |names, also| Next::RescueAgain { names: set(names), also: set(also) };
        for (verdict, is_free, steps) in [
            (blocked("kube-system", "b", Why::Fails), true, vec![again(&["a", "b"], &[])]),
            (blocked("kube-system", "a", Why::Lags), false, vec![Next::PauseOwner("a".into())]),
            (
                blocked("kube-system", "a", Why::Relayed),
                false,
                vec![Next::SkipDespiteDenials("a".into())],
            ),
            (
                blocked("default", "a", Why::NotCritical),
                false,
                vec![Next::Allow("namespace=default".into())],
            ),
            (
                blocked("net", "a", Why::NotCritical),
                false,
                vec![again(&["a"], &["net"]), Next::CheckNamespace("net".into())],
            ),
        ] {
            assert_eq!(verdict.is_free_of(&set(&["a"])), is_free, "{steps:?}");
            assert_eq!(Vec::from_iter(verdict.next(&set(&["a"]), &Flags::default())), steps);
        }
    }

    #[test]
    fn a_webhook_that_denies_is_never_picked_as_failing() {
        assert_eq!(blocked("kube-system", "b", Why::Fails).failing(), set(&["b"]));
        assert_eq!(blocked("kube-system", "b", Why::Denies).failing(), set(&[]));
    }
}
