//! Has the apiserver try each webhook, by a dry run that only that webhook's witness matches.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kube::Client;

use super::{Context, Requests};
use crate::admission::message;
use crate::config::Cluster;
use crate::controller::dry_run::DryRun;
use crate::k8s::ApiError;
use crate::model::annotations::WITNESS;
use crate::plan::witness::{SENTINEL, SENTINEL_LABEL, entry_name};
use crate::text::excerpt;

#[derive(Clone, Debug, PartialEq)]
pub struct WitnessRequest {
    pub label: String,
    pub is_urgent: bool,
}

#[derive(Clone, Default)]
pub struct WitnessStatus {
    /// The latest test call that gave a clear result.
    pub last_result: Option<WitnessResult>,
    /// Why a later call gave no clear result, and when that call began.
    pub inconclusive: Option<(String, Instant)>,
}

#[derive(Clone, Debug)]
pub struct WitnessResult {
    pub label: String,
    pub started: Instant,
    pub outcome: WitnessOutcome,
}

/// Any answer proves that the apiserver reaches and trusts the webhook, and nothing about its verdicts.
#[derive(Clone, Debug, PartialEq)]
pub enum WitnessOutcome {
    /// The webhook accepted the apiserver's credentials, or asks for none.
    Routed,
    Unauthorized,
    /// The webhook answered, but perhaps with a 403.
    Answered,
    Failed(String),
}

/// One witness's tries.
struct Schedule {
    label: String,
    first: Instant,
    last: Option<Instant>,
    running: usize,
    is_in_force: bool,
}

pub const NOT_IN_FORCE: &str = "the apiserver has not loaded the guard's test entry yet";
const ROUTINE: Duration = Duration::from_secs(20);
const URGENT: Duration = Duration::from_millis(1500);
/// The apiserver learns of a new witness a moment after it is written.
const SOON: Duration = Duration::from_millis(100);
const SETTLING: Duration = Duration::from_secs(3);
/// The most routine calls that run at once. Urgent calls to one webhook may overlap, so that a hung
/// call does not hide its recovery.
const MAX_RUNNING: usize = 16;
const MAX_OVERLAP: usize = 8;
/// The apiserver ends a write at 34s.
const SECONDS: u64 = 36;

impl Context {
    pub(super) async fn call_witnesses(mut self) -> Infallible {
        let caller = self.clone();
        let mut schedules = BTreeMap::<String, Schedule>::new();
        let mut running = FuturesUnordered::new();
        loop {
            let Requests { witness_requests: all, witness_ids, .. } =
                self.requests.borrow_and_update().clone();
            let now = Instant::now();
            schedules.retain(|id, schedule| {
                all.get(id).is_some_and(|request| request.label == schedule.label)
            });
            self.published.send_if_modified(|published| {
                // Keep a success after its witness is removed. Otherwise a webhook that only the
                // apiserver can call would be tested for ever.
                published.witness_statuses.retain(|id, _| witness_ids.contains(id));
                let idle =
                    published.witness_statuses.iter_mut().filter(|(id, _)| !all.contains_key(*id));
                for (_, status) in idle {
                    status.inconclusive = None;
                    // An old failure would count as proof when the witness is next needed.
                    status
                        .last_result
                        .take_if(|result| matches!(result.outcome, WitnessOutcome::Failed(_)));
                }
                false
            });
            let mut next = now + ROUTINE;
            for (id, WitnessRequest { label, is_urgent }) in all {
                let fresh = || Schedule {
                    label: label.clone(),
                    first: now,
                    last: None,
                    running: 0,
                    is_in_force: false,
                };
                let schedule = schedules.entry(id.clone()).or_insert_with(fresh);
                let is_settling = !schedule.is_in_force
                    && schedule.running == 0
                    && now < schedule.first + SETTLING;
                let gap = if is_settling {
                    SOON
                } else if is_urgent {
                    URGENT
                } else {
                    ROUTINE
                };
                let has_room = if is_urgent && schedule.last.is_some() {
                    schedule.running < MAX_OVERLAP
                } else {
                    schedule.running == 0
                        && running.len() < MAX_RUNNING * (1 + usize::from(is_urgent))
                };
                let due = schedule.last.map_or(now, |last| last + gap);
                if has_room && due <= now {
                    schedule.last = Some(now);
                    schedule.running += 1;
                    running.push(caller.call_witness(id, label, schedule.is_in_force, now));
                }
                next = next.min(if due > now { due } else { now + gap });
            }
            tokio::select! {
                () = tokio::time::sleep_until(next.into()) => {}
                Ok(()) = self.requests.changed() => {}
                Some((id, label, attempt)) = running.next() => {
                    if let Some(schedule) = schedules.get_mut(&id).filter(|schedule| schedule.label == label) {
                        schedule.running = schedule.running.saturating_sub(1);
                        schedule.is_in_force |= attempt.is_ok();
                        // The apiserver needs a moment to load a new witness, so do not report that
                        // yet.
                        let is_early = attempt.as_ref().is_err_and(|(why, at)| why == NOT_IN_FORCE && *at < schedule.first + SETTLING);
                        self.published.send_if_modified(|all| !is_early && all.witness_statuses.entry(id).or_default().add(attempt));
                    }
                }
            }
        }
    }

    async fn call_witness(
        &self,
        id: String,
        label: String,
        is_in_force: bool,
        started: Instant,
    ) -> (String, String, Result<WitnessResult, (String, Instant)>) {
        let attempt = ask(&self.client, &self.cluster, (&id, &label), is_in_force).await;
        let attempt =
            attempt.map(|outcome| WitnessResult { label: label.clone(), started, outcome });
        let attempt = attempt.map_err(|why| (why, started));
        (id, label, attempt)
    }
}

/// Makes one test call. The error says why it gave no clear result.
pub async fn ask(
    client: &Client,
    cluster: &Cluster,
    (id, label): (&str, &str),
    is_in_force: bool,
) -> Result<WitnessOutcome, String> {
    let send = async |key| {
        DryRun { labels: &[(key, label)], seconds: SECONDS, closes_connection: false }
            .refusal(client, cluster)
            .await
    };
    let mut refusal = send(WITNESS).await;
    if refusal.is_none() && !is_in_force {
        let sentinel = send(SENTINEL_LABEL).await;
        if !sentinel.is_some_and(|error| error.to_string().contains(&format!("\"{SENTINEL}\""))) {
            return Err(NOT_IN_FORCE.into());
        }
        refusal = send(WITNESS).await;
    }
    interpret(refusal, &entry_name(id))
}

impl WitnessStatus {
    /// Returns whether the loop should be woken for it.
    fn add(&mut self, attempt: Result<WitnessResult, (String, Instant)>) -> bool {
        let gist = |result: &WitnessResult| {
            (result.label.clone(), std::mem::discriminant(&result.outcome))
        };
        let before = (self.last_result.as_ref().map(gist), self.inconclusive.is_some());
        match attempt {
            Ok(result)
                if self.last_result.as_ref().is_some_and(|last| last.started > result.started) => {}
            Ok(result) => *self = Self { last_result: Some(result), inconclusive: None },
            Err((_, started))
                if self.last_result.as_ref().is_some_and(|last| last.started > started) => {}
            Err(why) => self.inconclusive = Some(why),
        }
        before != (self.last_result.as_ref().map(gist), self.inconclusive.is_some())
    }
}

/// Only an error that names the witness counts.
fn interpret(refusal: Option<ApiError>, name: &str) -> Result<WitnessOutcome, String> {
    let Some(refusal) = refusal else { return Ok(WitnessOutcome::Routed) };
    // The webhook's own words tell how far the call got. They are not kept.
    let message = refusal.quoted();
    let kept = refusal.to_string();
    let Some(cause) = message::failure_of(&message, name) else {
        let is_denial = message::is_denial_by(&message, name);
        let why = format!("its dry run ended elsewhere: {}", excerpt(&kept, 400));
        return if is_denial { Ok(WitnessOutcome::Routed) } else { Err(why) };
    };
    let cause = cause.strip_prefix("failed to call webhook: ").unwrap_or(cause);
    let kept = message::failure_of(&kept, name).unwrap_or_default();
    let is_any = |starts: &[&str]| starts.iter().any(|start| cause.starts_with(start));
    // Go's HTTP client puts the method and the URL before each of its own errors.
    if let Some((_, why)) = kept.strip_prefix("Post \"").and_then(|rest| rest.split_once("\": ")) {
        Ok(WitnessOutcome::Failed(excerpt(why, 300)))
    } else if is_any(&["could not get REST client", "context deadline exceeded"]) {
        Ok(WitnessOutcome::Failed(excerpt(kept, 300)))
    } else if is_any(&[
        "the server could not find",
        "the server rejected",
        "the server does not allow",
        "received invalid",
        "an error on the server",
    ]) {
        Ok(WitnessOutcome::Routed)
    } else if cause.starts_with("the server has asked for the client to provide credentials") {
        Ok(WitnessOutcome::Unauthorized)
    } else {
        Ok(WitnessOutcome::Answered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // The apiserver's real words are in tests/suite/cluster/standby.

    #[test]
    fn only_an_error_that_names_the_witness_counts() {
        let interpreted = |text: &str| interpret(Some(ApiError::Webhook(text.into())), "w");
        let failed = |cause| {
            interpreted(&format!("failed calling webhook \"w\": failed to call webhook: {cause}"))
        };
        assert_eq!(failed("Post \"https://a/b\": EOF"), Ok(WitnessOutcome::Failed("EOF".into())));
        assert_eq!(
            failed("the server could not find the requested resource"),
            Ok(WitnessOutcome::Routed)
        );
        assert_eq!(
            failed("the server has asked for the client to provide credentials"),
            Ok(WitnessOutcome::Unauthorized)
        );
        assert_eq!(
            interpreted("admission webhook \"w\" denied the request"),
            Ok(WitnessOutcome::Routed)
        );
        assert!(interpreted("failed calling webhook \"dead\": Post \"https://a\": EOF").is_err());
        assert!(interpret(Some(ApiError::Away("timeout".into())), "w").is_err());
    }

    #[test]
    fn a_late_failure_of_an_earlier_try_and_a_try_that_tells_nothing_change_nothing() {
        let mut status = WitnessStatus::default();
        let earlier = Instant::now();
        let result = |started, outcome| Ok(WitnessResult { label: "l".into(), started, outcome });
        assert!(status.add(result(earlier + URGENT, WitnessOutcome::Routed)));
        assert!(!status.add(result(earlier, WitnessOutcome::Failed("timeout".into()))));
        status.add(Err(("elsewhere".into(), earlier + ROUTINE)));
        assert_eq!(status.last_result.unwrap().outcome, WitnessOutcome::Routed);
    }
}
