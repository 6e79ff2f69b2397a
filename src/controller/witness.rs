//! Has the apiserver try each webhook, by a dry run that only that webhook's witness matches.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kube::Client;

use super::dry_run::DryRun;
use super::tasks::{Context, Requests};
use crate::admission::message;
use crate::config::Cluster;
use crate::k8s::ApiError;
use crate::model::annotations::WITNESS;
use crate::plan::witness::{SENTINEL, SENTINEL_LABEL, entry_name};
use crate::text::excerpt;

#[derive(Clone, Debug, PartialEq)]
pub struct Summons {
    pub label: String,
    pub is_urgent: bool,
}

#[derive(Clone, Default)]
pub struct Testimony {
    /// The latest try that told something.
    pub heard: Option<Heard>,
    /// Why a later one told nothing, and when it began.
    pub obscured: Option<(String, Instant)>,
}

#[derive(Clone, Debug)]
pub struct Heard {
    pub label: String,
    pub started: Instant,
    pub outcome: Outcome,
}

/// Any answer proves that the apiserver reaches and trusts the webhook, and nothing about its verdicts.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The answer came from past any check of credentials.
    Routed,
    Unauthorized,
    /// It may have been a 403.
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
/// Routine tries wait beyond this. Urgent ones overlap, so that one that hangs hides no recovery.
const MAX_RUNNING: usize = 16;
const MAX_OVERLAP: usize = 8;
/// The apiserver ends a write at 34s.
const SECONDS: u64 = 36;

impl Context {
    pub(super) async fn hear_witnesses(mut self) -> Infallible {
        let caller = self.clone();
        let mut schedules = BTreeMap::<String, Schedule>::new();
        let mut running = FuturesUnordered::new();
        loop {
            let Requests { summons: all, witness_ids, .. } =
                self.requests.borrow_and_update().clone();
            let now = Instant::now();
            schedules.retain(|id, it| all.get(id).is_some_and(|summons| summons.label == it.label));
            self.published.send_if_modified(|it| {
                // What was heard outlives the doubt, or a webhook that only the apiserver can call would be asked for ever.
                it.testimony.retain(|id, _| witness_ids.contains(id));
                let idle = it.testimony.iter_mut().filter(|(id, _)| !all.contains_key(*id));
                for (_, testimony) in idle {
                    testimony.obscured = None;
                    // An old failure would count as proof in the next doubt.
                    testimony.heard.take_if(|heard| matches!(heard.outcome, Outcome::Failed(_)));
                }
                false
            });
            let mut next = now + ROUTINE;
            for (id, Summons { label, is_urgent }) in all {
                let fresh = || Schedule {
                    label: label.clone(),
                    first: now,
                    last: None,
                    running: 0,
                    is_in_force: false,
                };
                let it = schedules.entry(id.clone()).or_insert_with(fresh);
                let is_settling = !it.is_in_force && it.running == 0 && now < it.first + SETTLING;
                let gap = if is_settling {
                    SOON
                } else if is_urgent {
                    URGENT
                } else {
                    ROUTINE
                };
                let has_room = if is_urgent && it.last.is_some() {
                    it.running < MAX_OVERLAP
                } else {
                    it.running == 0 && running.len() < MAX_RUNNING * (1 + usize::from(is_urgent))
                };
                let due = it.last.map_or(now, |last| last + gap);
                if has_room && due <= now {
                    (it.last, it.running) = (Some(now), it.running + 1);
                    running.push(caller.summon(id, label, it.is_in_force, now));
                }
                next = next.min(if due > now { due } else { now + gap });
            }
            tokio::select! {
                () = tokio::time::sleep_until(next.into()) => {}
                Ok(()) = self.requests.changed() => {}
                Some((id, label, result)) = running.next() => {
                    if let Some(it) = schedules.get_mut(&id).filter(|it| it.label == label) {
                        it.running = it.running.saturating_sub(1);
                        it.is_in_force |= result.is_ok();
                        // A new witness takes a moment, which is no news.
                        let is_early = result.as_ref().is_err_and(|(why, at)| why == NOT_IN_FORCE && *at < it.first + SETTLING);
                        self.published.send_if_modified(|all| !is_early && all.testimony.entry(id).or_default().add(result));
                    }
                }
            }
        }
    }

    async fn summon(
        &self,
        id: String,
        label: String,
        is_in_force: bool,
        started: Instant,
    ) -> (String, String, Result<Heard, (String, Instant)>) {
        let result = ask(&self.client, &self.cluster, (&id, &label), is_in_force).await;
        let result = result.map(|outcome| Heard { label: label.clone(), started, outcome });
        let result = result.map_err(|why| (why, started));
        (id, label, result)
    }
}

/// The error says why the try told nothing.
pub async fn ask(
    client: &Client,
    cluster: &Cluster,
    (id, label): (&str, &str),
    is_in_force: bool,
) -> Result<Outcome, String> {
    let send = async |key| {
        DryRun { labels: &[(key, label)], seconds: SECONDS, closes_connection: false }
            .refusal(client, cluster)
            .await
    };
    let mut refusal = send(WITNESS).await;
    if refusal.is_none() && !is_in_force {
        let sentinel = send(SENTINEL_LABEL).await;
        if !sentinel.is_some_and(|it| it.to_string().contains(&format!("\"{SENTINEL}\""))) {
            return Err(NOT_IN_FORCE.into());
        }
        refusal = send(WITNESS).await;
    }
    judge(refusal, &entry_name(id))
}

impl Testimony {
    /// Returns whether the loop should hear of it at once.
    fn add(&mut self, result: Result<Heard, (String, Instant)>) -> bool {
        let gist = |it: &Heard| (it.label.clone(), std::mem::discriminant(&it.outcome));
        let before = (self.heard.as_ref().map(gist), self.obscured.is_some());
        match result {
            Ok(heard) if self.heard.as_ref().is_some_and(|it| it.started > heard.started) => {}
            Ok(heard) => *self = Self { heard: Some(heard), obscured: None },
            Err((_, started)) if self.heard.as_ref().is_some_and(|it| it.started > started) => {}
            Err(why) => self.obscured = Some(why),
        }
        before != (self.heard.as_ref().map(gist), self.obscured.is_some())
    }
}

/// Only an error that names the witness counts.
fn judge(refusal: Option<ApiError>, name: &str) -> Result<Outcome, String> {
    let Some(refusal) = refusal else { return Ok(Outcome::Routed) };
    // The webhook's own words tell how far the call got. They are not kept.
    let (message, kept) = (refusal.quoted(), refusal.to_string());
    let Some(cause) = message::failure_of(&message, name) else {
        let is_denial = message::is_denial_by(&message, name);
        let why = format!("its dry run ended elsewhere: {}", excerpt(&kept, 400));
        return if is_denial { Ok(Outcome::Routed) } else { Err(why) };
    };
    let cause = cause.strip_prefix("failed to call webhook: ").unwrap_or(cause);
    let kept = message::failure_of(&kept, name).unwrap_or_default();
    let is_any = |starts: &[&str]| starts.iter().any(|start| cause.starts_with(start));
    // Go's HTTP client puts the method and the URL before each of its own errors.
    if let Some((_, why)) = kept.strip_prefix("Post \"").and_then(|rest| rest.split_once("\": ")) {
        Ok(Outcome::Failed(excerpt(why, 300)))
    } else if is_any(&["could not get REST client", "context deadline exceeded"]) {
        Ok(Outcome::Failed(excerpt(kept, 300)))
    } else if is_any(&[
        "the server could not find",
        "the server rejected",
        "the server does not allow",
        "received invalid",
        "an error on the server",
    ]) {
        Ok(Outcome::Routed)
    } else if cause.starts_with("the server has asked for the client to provide credentials") {
        Ok(Outcome::Unauthorized)
    } else {
        Ok(Outcome::Answered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // The apiserver's real words are in tests/suite/cluster/standby.

    #[test]
    fn only_an_error_that_names_the_witness_counts() {
        let judged = |text: &str| judge(Some(ApiError::Webhook(text.into())), "w");
        let failed = |cause| {
            judged(&format!("failed calling webhook \"w\": failed to call webhook: {cause}"))
        };
        assert_eq!(failed("Post \"https://a/b\": EOF"), Ok(Outcome::Failed("EOF".into())));
        assert_eq!(failed("the server could not find the requested resource"), Ok(Outcome::Routed));
        assert_eq!(
            failed("the server has asked for the client to provide credentials"),
            Ok(Outcome::Unauthorized)
        );
        assert_eq!(judged("admission webhook \"w\" denied the request"), Ok(Outcome::Routed));
        assert!(judged("failed calling webhook \"dead\": Post \"https://a\": EOF").is_err());
        assert!(judge(Some(ApiError::Away("timeout".into())), "w").is_err());
    }

    #[test]
    fn a_late_failure_of_an_earlier_try_and_a_try_that_tells_nothing_change_nothing() {
        let (mut testimony, earlier) = (Testimony::default(), Instant::now());
        let heard = |started, outcome| Ok(Heard { label: "l".into(), started, outcome });
        assert!(testimony.add(heard(earlier + URGENT, Outcome::Routed)));
        assert!(!testimony.add(heard(earlier, Outcome::Failed("timeout".into()))));
        testimony.add(Err(("elsewhere".into(), earlier + ROUTINE)));
        assert_eq!(testimony.heard.unwrap().outcome, Outcome::Routed);
    }
}
