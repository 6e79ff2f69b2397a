//! Checks a rescue by dry runs, and by the pods of the workloads that it woke.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{Rescue, Verification};
use crate::analysis::dry_runs::{BlockReason, DryRunOutcome, DryRunRequest, dry_runs};
use crate::analysis::{self, Criteria};
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{ApiError, workloads};
use crate::model::Key;
use crate::model::objects::Workload;
use crate::operations::dry_runs::refusals;
use crate::policy::Rule;

/// The time allowed for every apiserver to see the new condition, and for a controller to act.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);

impl Rescue<'_> {
    pub(super) fn criteria_with_also(&self) -> Criteria {
        let mut criteria = self.criteria.clone();
        let also = Rule::for_namespaces("also", self.flags.also.iter().map(String::as_str));
        criteria.policy.critical.rules.extend(also);
        criteria
    }

    pub(super) async fn verify(&self, keys: &[Key], woken: &[Workload]) -> Verification {
        let client = &self.session.client;
        let criteria = self.criteria_with_also();
        let mut verification = Verification::default();
        let mut all = Vec::new();
        match snapshot::load(client, &criteria.policy, Purpose::Drill, &|_| {}).await {
            Ok(snapshot) => {
                all = dry_runs(&snapshot, &criteria, keys, !self.flags.broken);
                verification.unread.extend(
                    snapshot.unchecked.iter().map(|gap| format!("{}: {}", gap.what, gap.why)),
                );
                verification.policies = analysis::check_policies(&snapshot, &criteria);
            }
            Err(error) => verification.unread.push(error.to_string()),
        }
        let deadline = Instant::now() + PATIENCE;
        let watch = async |workload: &Workload| loop {
            let has_pods = workloads::has_its_pods(client, workload).await.unwrap_or(false);
            if has_pods || Instant::now() > deadline {
                return (workload.shown(), has_pods);
            }
            sleep(POLL).await;
        };
        let (outcomes, woken) =
            tokio::join!(self.outcomes(&all, deadline), join_all(woken.iter().map(watch)));
        Verification { tried: all.into_iter().zip(outcomes).collect(), woken, ..verification }
    }

    async fn outcomes(&self, dry_runs: &[DryRunRequest], deadline: Instant) -> Vec<DryRunOutcome> {
        let mut outcomes = vec![None; dry_runs.len()];
        loop {
            let is_open = |at: &usize| {
                matches!(
                    outcomes[*at],
                    None | Some(DryRunOutcome::Blocked { why: BlockReason::Lags, .. })
                )
            };
            let open = Vec::from_iter((0..dry_runs.len()).filter(is_open));
            let sent = Vec::from_iter(open.iter().map(|at| &dry_runs[*at]));
            for (at, refusal) in open.iter().zip(refusals(&self.session.client, &sent, None).await)
            {
                outcomes[*at] = Some(dry_runs[*at].complete(interpret(&dry_runs[*at], refusal)));
            }
            if open.is_empty() || Instant::now() > deadline {
                return outcomes.into_iter().flatten().collect();
            }
            sleep(POLL).await;
        }
    }
}

fn interpret(dry_run: &DryRunRequest, refusal: Option<ApiError>) -> DryRunOutcome {
    match refusal {
        None => DryRunOutcome::Free,
        Some(ApiError::Forbidden(why)) if why.contains("cannot impersonate") => {
            DryRunOutcome::Untried(
                "that takes the right to impersonate users, groups and service accounts".into(),
            )
        }
        Some(error) => dry_run.interpret(&error.quoted()),
    }
}
