//! What the guard's own view, a witness and a suspicion say about one entry, taken together.

use std::time::{Duration, Instant};

use crate::backend::{AuthRejection, Reachability};
use crate::controller::tasks::witness::{WitnessOutcome, WitnessResult};
use crate::plan::{Access, Health};
use crate::telemetry::Reason;

pub struct Sources<'a> {
    pub reachability: &'a Reachability,
    /// `None` where the guard can have no witness.
    pub witness: Option<WitnessInput<'a>>,
    /// When a counter or an Event last told of a failed call.
    pub suspected_at: Option<Instant>,
    /// How long a suspicion lasts where no verdict ends it.
    pub calm: Duration,
    /// In a permanent split with no witness, the guard's own failed calls are proof enough.
    pub is_split: bool,
    pub now: Instant,
}

#[derive(Clone, Copy)]
pub struct WitnessInput<'a> {
    /// The label on the stored witness, once that has been written.
    pub label: Option<&'a str>,
    pub can_refresh: bool,
    pub last_result: Option<&'a WitnessResult>,
    /// Why the last test call gave no clear result.
    pub inconclusive: Option<&'a str>,
    /// The last try ended at one of the configuration's own entries.
    pub has_own_failure: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub health: Health,
    /// Never `OnlyApiserver`, which all replicas have to agree on.
    pub access: Access,
    pub guard_only_failure: Option<GuardOnlyFailure>,
    /// The witness has succeeded, and nothing since casts doubt on that.
    pub is_witnessed: bool,
    /// When the first of the guard's probes that still fail began.
    pub probes_fail_since: Option<Instant>,
    /// The next test call should use a new TLS connection.
    pub wants_refresh: bool,
}

/// The apiserver can call the webhook, and this replica cannot.
#[derive(Clone, Debug, PartialEq)]
pub struct GuardOnlyFailure {
    pub why: String,
    /// Only real requests show it.
    pub is_hidden_from_probes: bool,
    /// A crash loop is ruled out: the witness succeeded again after the guard's probe had failed, or
    /// the webhook demands a credential.
    pub is_confirmed: bool,
}

/// A run of the guard's own failures.
pub struct FailureStreak {
    since: Instant,
    first_probe: Instant,
    reason: Reason,
    /// The witness's label at that time, whose connections may be older than the fault.
    stale_label: Option<String>,
    /// When the first fresh success began.
    witnessed: Option<Instant>,
    /// When the guard's first failed probe after that success began.
    failed_again: Option<Instant>,
}

/// How long a webhook that the guard has lost may wait for a witness.
const PATIENCE: Duration = Duration::from_secs(3);
/// A suspicion must outlast the pass that acts on it.
const MIN_SUSPICION: Duration = Duration::from_secs(2);
/// A verdict ends a suspicion only after this long, so that tenants cannot cause many writes.
const SUSPICION_GAP: Duration = Duration::from_secs(10);

pub fn combine(sources: &Sources<'_>, failing: &mut Option<FailureStreak>) -> Evidence {
    let &Sources { reachability, witness, suspected_at, now, .. } = sources;
    failing.take_if(|run| match reachability {
        Reachability::Fails { reason, .. } => {
            run.reason != *reason || suspected_at.is_some_and(|at| at > run.since + SUSPICION_GAP)
        }
        Reachability::Unprobed => false,
        _ => true,
    });
    let (failure, success) = failure_or_success(sources);
    let mut evidence = Evidence {
        health: Health::Working,
        access: Access::Fails,
        guard_only_failure: None,
        is_witnessed: success.is_some(),
        probes_fail_since: None,
        wants_refresh: false,
    };
    match (reachability, witness) {
        (Reachability::Unprobed, _) => {
            evidence.health = Health::Unknown("the guard has not probed it yet".into());
            evidence.access = Access::Untried;
            evidence.is_witnessed = false;
        }
        (Reachability::Rejected(refusal), Some(_))
            if success.is_some_and(|result| fares_better(&result.outcome, *refusal)) =>
        {
            let why = format!("it gets HTTP {}", refusal.status);
            evidence.guard_only_failure = Some(GuardOnlyFailure {
                why,
                is_hidden_from_probes: refusal.is_real,
                is_confirmed: true,
            });
        }
        (Reachability::Rejected(refusal), Some(witness)) if witness.last_result.is_none() => {
            evidence.health = undecided(witness, &format!("it gets HTTP {}", refusal.status));
        }
        // The apiserver is rejected at the unused path too, so the rejection is no sign of a fault.
        (Reachability::Rejected(_), _) => evidence.access = Access::Connects,
        (Reachability::Reaches { trouble, is_down, verdict_at, has_failed_calls }, _) => {
            let without_verdict =
                if *has_failed_calls { Access::GetsErrors } else { Access::Connects };
            evidence.access = verdict_at.map_or(without_verdict, Access::GetsVerdicts);
            evidence.health = match trouble.clone() {
                Some(why) if *is_down => Health::Failing(why),
                Some(why) => Health::Suspected(why, now),
                None => Health::Working,
            };
        }
        (Reachability::Fails { why, since, has_ever_reached, .. }, None) => {
            evidence.probes_fail_since = Some(*since);
            evidence.health = if *has_ever_reached || sources.is_split {
                Health::Failing(why.clone())
            } else {
                Health::Suspected(why.clone(), now)
            };
        }
        (
            Reachability::Fails { why, reason, since, has_ever_reached, wants_certificate },
            Some(witness),
        ) => {
            let run = failing.get_or_insert(FailureStreak {
                since: now,
                first_probe: *since,
                reason: *reason,
                stale_label: witness.label.map(str::to_owned),
                witnessed: None,
                failed_again: None,
            });
            let started =
                success.filter(|result| run.is_fresh(result, witness)).map(|result| result.started);
            run.witnessed = started.map(|started| run.witnessed.unwrap_or(started));
            run.failed_again = match run.witnessed {
                Some(witnessed) if *since > witnessed => run.failed_again.or(Some(*since)),
                _ => None,
            };
            evidence.is_witnessed = started.is_some();
            evidence.probes_fail_since = Some(run.first_probe);
            evidence.wants_refresh = witness.can_refresh
                && failure.is_none()
                && witness.label.is_some_and(|label| run.stale_label.as_deref() == Some(label));
            match run.witnessed {
                // The guard failed both before and after the apiserver succeeded, so only the
                // guard's path is broken, unless the webhook is in a crash loop. If the webhook
                // demands a client certificate, do not wait for the next probe, which may be an
                // hour away.
                Some(_) if run.failed_again.is_some() || *wants_certificate => {
                    evidence.guard_only_failure = Some(GuardOnlyFailure {
                        why: why.clone(),
                        is_hidden_from_probes: false,
                        is_confirmed: *wants_certificate || started > run.failed_again,
                    })
                }
                None if *has_ever_reached && now >= run.since + PATIENCE => {
                    evidence.health = Health::Suspected(why.clone(), now)
                }
                _ => evidence.health = undecided(witness, why),
            }
        }
    }
    if let Some(why) = failure {
        evidence.health = Health::Failing(why);
    } else if let Some(at) = suspicion(sources, evidence.access)
        && !evidence.health.is_faulty()
    {
        evidence.health = Health::Suspected("the apiserver reports failed calls".into(), at);
    }
    evidence
}

/// Why the guard's own call through the apiserver failed, or else its success.
fn failure_or_success<'a>(
    &Sources { reachability, witness, .. }: &Sources<'a>,
) -> (Option<String>, Option<&'a WitnessResult>) {
    match witness.and_then(|witness| witness.last_result) {
        _ if witness.is_some_and(|witness| witness.has_own_failure) => {
            (Some("it failed the guard's own dry run".into()), None)
        }
        // A healthy server may hang up on a path that it does not serve.
        Some(WitnessResult { outcome: WitnessOutcome::Failed(why), .. })
            if matches!(reachability, Reachability::Reaches { trouble: None, .. })
                && (why.ends_with("EOF") || why.starts_with("stream error")) =>
        {
            (None, None)
        }
        Some(WitnessResult { outcome: WitnessOutcome::Failed(why), .. }) => {
            (Some(format!("the apiserver cannot call it: {why}")), None)
        }
        success => (None, success),
    }
}

/// The time of a suspicion that still holds. It ends with a later verdict or, with no traffic,
/// after the calm period.
fn suspicion(
    &Sources { suspected_at, calm, now, .. }: &Sources<'_>,
    access: Access,
) -> Option<Instant> {
    let at = suspected_at?;
    let is_refuted = matches!(access, Access::GetsVerdicts(verdict) if verdict > at)
        && now >= at + SUSPICION_GAP;
    (now < at + calm.max(MIN_SUSPICION) && !is_refuted).then_some(at)
}

fn undecided(witness: WitnessInput<'_>, why: &str) -> Health {
    let cause =
        witness.inconclusive.unwrap_or("the test call through the apiserver has not ended yet");
    Health::Unknown(format!(
        "the guard cannot call it ({why}), and does not know whether the apiserver can: {cause}"
    ))
}

impl FailureStreak {
    /// Whether this success came over a connection that is newer than the fault.
    fn is_fresh(&self, result: &WitnessResult, witness: WitnessInput<'_>) -> bool {
        let is_new_client = if witness.can_refresh {
            self.stale_label.as_ref() != Some(&result.label)
        } else {
            self.reason != Reason::Certificate
        };
        is_new_client && result.started >= self.since
    }
}

/// The apiserver's error does not tell a 403 from an answer with some other text.
fn fares_better(witness: &WitnessOutcome, guard: AuthRejection) -> bool {
    *witness == WitnessOutcome::Routed
        || *witness == WitnessOutcome::Answered && (guard.is_real || guard.status == 401)
}
