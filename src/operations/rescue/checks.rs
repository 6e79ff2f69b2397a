//! Checks a rescue by dry runs, and by the pods of the workloads that it woke.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{Rescue, Verdict};
use crate::analysis::trials::{Outcome, Trial, Why, trials};
use crate::analysis::{self, Criteria};
use crate::k8s::snapshot::{self, Purpose};
use crate::k8s::{ApiError, workloads};
use crate::model::Key;
use crate::model::objects::Workload;
use crate::operations::trials::refusals;
use crate::policy::Rule;

/// For every apiserver to see the condition, and for a controller to act.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);

impl Rescue<'_> {
    pub(super) fn criteria_with_also(&self) -> Criteria {
        let mut criteria = self.criteria.clone();
        let also = Rule::for_namespaces("also", self.flags.also.iter().map(String::as_str));
        criteria.policy.critical.rules.extend(also);
        criteria
    }

    pub(super) async fn verify(&self, keys: &[Key], woken: &[Workload]) -> Verdict {
        let (client, criteria) = (&self.session.client, self.criteria_with_also());
        let (mut verdict, mut all) = (Verdict::default(), Vec::new());
        match snapshot::load(client, &criteria.policy, Purpose::Drill, &|_| {}).await {
            Ok(snapshot) => {
                all = trials(&snapshot, &criteria, keys, !self.flags.broken);
                verdict.unread.extend(
                    snapshot.unchecked.iter().map(|gap| format!("{}: {}", gap.what, gap.why)),
                );
                verdict.policies = analysis::check_policies(&snapshot, &criteria);
            }
            Err(error) => verdict.unread.push(error.to_string()),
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
        Verdict { tried: all.into_iter().zip(outcomes).collect(), woken, ..verdict }
    }

    async fn outcomes(&self, trials: &[Trial], deadline: Instant) -> Vec<Outcome> {
        let mut outcomes = vec![None; trials.len()];
        loop {
            let is_open = |at: &usize| {
                matches!(outcomes[*at], None | Some(Outcome::Blocked { why: Why::Lags, .. }))
            };
            let open = Vec::from_iter((0..trials.len()).filter(is_open));
            let sent = Vec::from_iter(open.iter().map(|at| &trials[*at]));
            for (at, refusal) in open.iter().zip(refusals(&self.session.client, &sent, None).await)
            {
                outcomes[*at] = Some(trials[*at].complete(judge(&trials[*at], refusal)));
            }
            if open.is_empty() || Instant::now() > deadline {
                return outcomes.into_iter().flatten().collect();
            }
            sleep(POLL).await;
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
