//! What every check is given: the snapshot, the criteria, and what follows from the two.

use std::collections::BTreeSet;
use std::time::Duration;

use super::commands::Commands;
use super::hook::Hook;
use super::requests::{self, Request};
use crate::model::coverage::Coverage;
use crate::model::{CallTarget, Snapshot};
use crate::policy::{Policy, Rules};

/// The settings that the checks use, besides the snapshot.
#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub policy: Policy,
    /// The policy is from a guard's config, and not merely the default.
    pub has_config: bool,
    /// What that config protects. The checks assume that it is in force.
    pub coverage: Option<Coverage>,
    pub expiry_window: Duration,
    pub commands: Commands,
}

pub struct Context<'a> {
    pub snapshot: &'a Snapshot,
    pub criteria: &'a Criteria,
    pub rules: Rules,
    pub critical_namespaces: BTreeSet<String>,
    pub requests: Vec<Request>,
    pub hooks: Vec<Hook>,
    pub commands: &'a Commands,
}

impl<'a> Context<'a> {
    pub fn new(snapshot: &'a Snapshot, criteria: &'a Criteria) -> Self {
        let rules = snapshot.rules(&criteria.policy);
        let critical_namespaces = snapshot.critical_namespaces(&rules);
        Self {
            snapshot,
            criteria,
            requests: requests::critical(snapshot, &rules, &critical_namespaces),
            hooks: Hook::all(snapshot, &criteria.policy),
            commands: &criteria.commands,
            critical_namespaces,
            rules,
        }
    }

    pub fn hook(&self, target: &CallTarget) -> Option<&Hook> {
        self.hooks.iter().find(|hook| hook.is(target))
    }
}
