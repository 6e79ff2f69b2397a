//! Whether the rescue worked: what is free, what is not, and the next command.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Rescue;
use crate::analysis::Criteria;
use crate::analysis::trials::{Outcome, Trial, Why, trials};
use crate::cli::output::{labelled, say};
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{ApiError, workloads};
use crate::model::Key;
use crate::model::objects::Workload;
use crate::operations::trials::refusals;
use crate::policy::Rule;
use crate::shell::program;
use crate::text::first_few;

#[derive(Default)]
pub struct Verdict {
    tried: Vec<(Trial, Outcome)>,
    /// What was not even looked for.
    unread: Vec<String>,
    /// Each woken workload, and whether it has its pods by now.
    woken: Vec<(String, bool)>,
}

/// For every apiserver to see the condition, and for a controller to act.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);

impl Rescue {
    pub(super) fn criteria_with_also(&self) -> Criteria {
        let mut criteria = self.criteria.clone();
        let also = Rule::for_namespaces("also", self.args.also.iter().map(String::as_str));
        criteria.policy.critical.rules.extend(also);
        criteria
    }

    /// With them comes what could not be read.
    async fn trials(&self, keys: &[Key]) -> (Vec<Trial>, Vec<String>) {
        let criteria = self.criteria_with_also();
        match snapshot::load(&self.session.client, &criteria.policy, Purpose::Drill, &|_| {}).await
        {
            Ok(it) => (
                trials(&it, &criteria, keys, !self.args.broken),
                it.unchecked.iter().map(|gap| format!("{}: {}", gap.what, gap.why)).collect(),
            ),
            Err(error) => (Vec::new(), vec![error.to_string()]),
        }
    }

    pub(super) async fn verify(&self, keys: &[Key], woken: &[Workload]) -> Verdict {
        let client = &self.session.client;
        let (trials, unread) = self.trials(keys).await;
        let mut outcomes = vec![None; trials.len()];
        let deadline = Instant::now() + PATIENCE;
        let trying = async {
            loop {
                let is_open = |at: &usize| {
                    matches!(outcomes[*at], None | Some(Outcome::Blocked { why: Why::Lags, .. }))
                };
                let open = Vec::from_iter((0..trials.len()).filter(is_open));
                let refusals =
                    refusals(client, &Vec::from_iter(open.iter().map(|at| &trials[*at])), None)
                        .await;
                for (at, refusal) in open.iter().zip(refusals) {
                    outcomes[*at] = Some(trials[*at].complete(judge(&trials[*at], refusal)));
                }
                if open.is_empty() || Instant::now() > deadline {
                    return;
                }
                sleep(POLL).await;
            }
        };
        let watch = async |workload: &Workload| loop {
            let has_pods =
                workloads::refreshed(client, workload).await.is_ok_and(|it| !it.lacks_pods());
            if has_pods || Instant::now() > deadline {
                return (workload.shown(), has_pods);
            }
            sleep(POLL).await;
        };
        let ((), woken) = tokio::join!(trying, join_all(woken.iter().map(watch)));
        Verdict {
            tried: trials.into_iter().zip(outcomes.into_iter().flatten()).collect(),
            unread,
            woken,
        }
    }
}

fn judge(trial: &Trial, refusal: Option<ApiError>) -> Outcome {
    match refusal {
        None => Outcome::Free,
        Some(ApiError::Forbidden(why)) if why.contains("cannot impersonate") => Outcome::Untried(
            "that takes the right to impersonate users, groups and service accounts".into(),
        ),
        Some(error) => trial.judge(&error.quoted()),
    }
}

impl Verdict {
    /// The configurations that failed a call, and are not rescued.
    pub fn failing(&self) -> BTreeSet<String> {
        let fails = |(trial, outcome): &(Trial, Outcome)| match outcome {
            Outcome::Blocked { by, why: Why::Fails } if trial.justifies(by) => Some(by.clone()),
            _ => None,
        };
        self.tried.iter().filter_map(fails).collect()
    }

    pub fn has_failure(&self) -> bool {
        self.tried.iter().any(|(_, it)| matches!(it, Outcome::Blocked { why: Why::Fails, .. }))
    }

    /// Prints it, and returns whether none of the rescued webhooks still blocks a request.
    pub fn tell(&self, rescue: &Rescue) -> bool {
        let line = |label: &str, text: String| say(&labelled(&format!("{label:11}"), &text));
        say("");
        let label = |(_, outcome): &&(Trial, Outcome)| describe(outcome);
        for ((label, why), same) in
            self.tried.iter().into_group_map_by(label).into_iter().sorted_by(|a, b| a.0.cmp(&b.0))
        {
            line(
                label,
                format!("{}{why}", first_few(same.iter().map(|(trial, _)| &trial.what), 8)),
            );
        }
        if self.tried.is_empty() {
            line(
                "Not tried:",
                "no webhook matches the creation of a pod, a node or a lease that the cluster needs, and no other write can be tried".into(),
            );
        }
        if !self.unread.is_empty() {
            line("Not read:", first_few(self.unread.iter().unique(), 2));
        }
        for (has_pods, text) in [
            (true, "each has its pods"),
            (
                false,
                "not all pods are made yet; a controller that lost its election takes a minute",
            ),
        ] {
            let names =
                Vec::from_iter(self.woken.iter().filter(|it| it.1 == has_pods).map(|it| &it.0));
            if !names.is_empty() {
                line("Woken:", format!("{}: {text}", first_few(names, 8)));
            }
        }
        self.next(rescue).into_iter().for_each(|text| line("Next:", text));
        let is_held = |(trial, outcome): &(Trial, Outcome)| match outcome {
            Outcome::Blocked { by, .. } => rescue.names.contains(by),
            Outcome::TimedOut => rescue.names.iter().any(|name| trial.waits_for(name)),
            Outcome::Free | Outcome::SampleDenied(_) | Outcome::Untried(_) => false,
        };
        !self.tried.iter().any(is_held)
    }

    fn next(&self, rescue: &Rescue) -> Vec<String> {
        let mut names = rescue.names.clone();
        let mut also = BTreeSet::from_iter(rescue.args.also.iter().cloned());
        let before = (names.clone(), also.clone());
        let (mut steps, mut needs_names) = (BTreeSet::new(), false);
        let flags = rescue.args.access.flags();
        for (trial, outcome) in &self.tried {
            let namespace = &trial.request.namespace;
            let step = match outcome {
                Outcome::Free | Outcome::SampleDenied(_) | Outcome::Untried(_) => continue,
                Outcome::TimedOut if !rescue.names.iter().any(|name| trial.waits_for(name)) => {
                    format!("Other webhooks hang. This finds them:\n  {} rescue --broken{flags}", program())
                }
                Outcome::Blocked { by, why: Why::Fails | Why::Denies } if !rescue.names.contains(by) => {
                    names.insert(by.clone());
                    continue;
                }
                Outcome::Blocked { by, why: Why::Fails | Why::Denies | Why::Lags } => {
                    format!("The condition on {by} is not in force. If its owner removed it, pause the owner. Then run this again.")
                }
                Outcome::Blocked { by, why: Why::Relayed } => format!(
                    "{by} answers, and its denials stand. Mend what it denies, or skip it even when it answers:\n  {}",
                    rescue.criteria.commands.rescue_despite_denials(by, &before.1)
                ),
                _ if ["", "default"].contains(&&**namespace) || before.1.contains(namespace) => {
                    "No flag makes that critical. Exempt it in the webhook's selectors, or give a --config whose rules cover it.".into()
                }
                // Only a name opens a webhook's own namespace.
                _ if !trial.serves.is_subset(&rescue.names) || rescue.args.broken && !trial.serves.is_empty() => {
                    needs_names = true;
                    names.extend(trial.serves.iter().cloned());
                    continue;
                }
                _ => {
                    also.insert(namespace.clone());
                    format!("Add --also {namespace} only if no tenant writes there. For a guard, the rule is {}.", json!({"namespaces": [namespace]}))
                }
            };
            steps.insert(step);
        }
        let command = rescue.criteria.commands.rescue(names.iter().map(String::as_str), &also);
        let command = (needs_names || before != (names, also))
            .then(|| format!("To free the rest:\n  {command}"));
        command.into_iter().chain(steps).collect()
    }
}

/// A label, and what follows the requests' names.
fn describe(outcome: &Outcome) -> (&'static str, String) {
    match outcome {
        Outcome::Free => ("Free:", String::new()),
        Outcome::SampleDenied(by) => {
            ("Not tried:", format!("; {by} answers, and denies the sample"))
        }
        Outcome::Untried(why) => ("Not tried:", format!("; {why}")),
        Outcome::TimedOut => ("Blocked:", "; the dry run timed out".into()),
        Outcome::Blocked { by, why } => {
            let why = match why {
                Why::Fails | Why::Lags => "which fails",
                Why::Denies | Why::Relayed => "which denies them",
                Why::NotCritical => "since no rule makes them critical",
                Why::StillCovers => {
                    "whose rules cover a step of their start that no rule makes critical"
                }
            };
            ("Blocked:", format!("; by {by}, {why}"))
        }
    }
}
