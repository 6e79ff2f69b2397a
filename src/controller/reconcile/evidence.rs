//! What the guard's own view, a witness and a suspicion say about one entry, taken together.

use std::time::{Duration, Instant};

use crate::backend::{Sight, TurnedAway};
use crate::controller::witness::{Heard, Outcome};
use crate::telemetry::Reason;

pub struct Sources<'a> {
    pub sight: &'a Sight,
    /// `None` where the guard can have no witness.
    pub witness: Option<WitnessState<'a>>,
    /// When a counter or an Event last told of a failed call.
    pub suspected_at: Option<Instant>,
    pub now: Instant,
}

#[derive(Clone, Copy)]
pub struct WitnessState<'a> {
    /// Of its epoch in the cluster, once it is there.
    pub label: Option<&'a str>,
    pub can_refresh: bool,
    pub heard: Option<&'a Heard>,
    /// Why the last try told nothing.
    pub obscured: Option<&'a str>,
    /// The last try ended at one of the configuration's own entries, and began then.
    pub own_failure: Option<Instant>,
}

/// About one entry, or about all of a configuration's.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub guard_can_call: bool,
    /// That is known from a verdict, and not from probes alone.
    pub has_had_verdict: bool,
    /// Only real requests show that the guard is turned away.
    pub is_hidden_from_probes: bool,
    /// The guard fails, and the apiserver does not.
    pub only_apiserver_can: Option<String>,
    /// The guard's own call through the apiserver failed. With it comes when that began.
    pub failure: Option<(String, Instant)>,
    /// When the last such call began, where it succeeded and counts.
    pub success: Option<Instant>,
    /// Grounds to engage where that does no harm.
    pub suspicion: Option<String>,
    /// Why nothing can be said yet.
    pub unknown: Option<String>,
    /// The witness should shake hands anew.
    pub wants_refresh: bool,
}

/// A run of the guard's own failures.
pub struct Failing {
    since: Instant,
    reason: Reason,
    /// The witness's label at that time, whose connections may be older than the fault.
    stale_label: Option<String>,
    /// When the first fresh success began.
    witnessed: Option<Instant>,
}

/// How long a webhook that the guard has lost may wait for a witness.
const PATIENCE: Duration = Duration::from_secs(3);
/// A suspicion is a moment. It must outlast the pass that acts on it.
const SUSPICION_LIFE: Duration = Duration::from_secs(2);
/// However often tenants cause a suspicion, it costs one write in this time.
const REFRESH_GAP: Duration = Duration::from_secs(10);

pub fn weigh(sources: &Sources<'_>, failing: &mut Option<Failing>) -> Evidence {
    let &Sources { sight, witness, suspected_at, now } = sources;
    let heard = witness.and_then(|it| it.heard);
    let (failure, success) = match heard {
        _ if let Some(started) = witness.and_then(|it| it.own_failure) => {
            (Some(("it failed the guard's own dry run".into(), started)), None)
        }
        // A healthy server may hang up on a path that it does not serve.
        Some(Heard { outcome: Outcome::Failed(why), .. })
            if matches!(sight, Sight::Reaches { trouble: None, .. })
                && (why.ends_with("EOF") || why.starts_with("stream error")) =>
        {
            (None, None)
        }
        Some(Heard { outcome: Outcome::Failed(why), started, .. }) => {
            (Some((format!("the apiserver cannot call it: {why}"), *started)), None)
        }
        other => (None, other),
    };
    let is_suspected = suspected_at.is_some_and(|at| now < at + SUSPICION_LIFE);
    let mut evidence = Evidence {
        guard_can_call: false,
        failure,
        success: success.map(|it| it.started).or(witness.is_none().then_some(now)),
        suspicion: is_suspected.then(|| "the apiserver reports failed calls".into()),
        ..Evidence::none(now)
    };
    let undecided = |why: &str| {
        let cause =
            witness.and_then(|it| it.obscured).unwrap_or("the witness has not answered yet");
        Some(format!(
            "the guard cannot call it ({why}), and does not know whether the apiserver can: {cause}"
        ))
    };
    failing.take_if(|it| match sight {
        Sight::Fails { reason, .. } => {
            it.reason != *reason || suspected_at.is_some_and(|at| at > it.since + REFRESH_GAP)
        }
        Sight::Unprobed => false,
        _ => true,
    });
    match (sight, witness) {
        (Sight::Unprobed, _) => {
            (evidence.unknown, evidence.success) =
                (Some("the guard has not probed it yet".into()), None)
        }
        (Sight::TurnedAway(refusal), Some(_))
            if success.is_some_and(|it| fares_better(&it.outcome, *refusal)) =>
        {
            evidence.only_apiserver_can = Some(format!("it gets HTTP {}", refusal.status));
            evidence.is_hidden_from_probes = refusal.is_real;
        }
        (Sight::TurnedAway(refusal), Some(_)) if heard.is_none() => {
            evidence.unknown = undecided(&format!("it gets HTTP {}", refusal.status))
        }
        // The apiserver fares no better at the unused path, so that says nothing.
        (Sight::TurnedAway(_), _) => evidence.guard_can_call = true,
        (Sight::Reaches { trouble, has_had_verdict }, _) => {
            (evidence.guard_can_call, evidence.has_had_verdict) = (true, *has_had_verdict);
            evidence.suspicion = trouble.clone().or(evidence.suspicion);
        }
        (Sight::Fails { why, .. }, None) => {
            (evidence.failure, evidence.success) = (Some((why.clone(), now)), None)
        }
        (Sight::Fails { why, reason, since, has_ever_reached }, Some(witness)) => {
            let stale_label = witness.label.map(str::to_owned);
            let run = failing.get_or_insert(Failing {
                since: now,
                reason: *reason,
                stale_label,
                witnessed: None,
            });
            let is_fresh = |heard: &&Heard| {
                if witness.can_refresh {
                    run.stale_label.as_ref() != Some(&heard.label)
                } else {
                    *reason != Reason::Certificate
                }
            };
            evidence.success =
                success.filter(is_fresh).map(|it| it.started).filter(|it| *it >= run.since);
            evidence.wants_refresh = witness.can_refresh
                && evidence.failure.is_none()
                && witness.label.is_some_and(|label| run.stale_label.as_deref() == Some(label));
            run.witnessed = evidence.success.map(|started| run.witnessed.unwrap_or(started));
            // Without the guard's own path, a tenant's doing must not count.
            evidence.suspicion = None;
            match run.witnessed {
                // The guard failed before and after, so the webhook has not just come back.
                Some(witnessed) if *since > witnessed => {
                    evidence.only_apiserver_can = Some(why.clone())
                }
                None if evidence.failure.is_some() => {}
                None if *has_ever_reached && now >= run.since + PATIENCE => {
                    evidence.suspicion = Some(why.clone())
                }
                _ => evidence.unknown = undecided(why),
            }
        }
    }
    evidence
}

/// The apiserver's error does not tell a 403 from an answer with some other text.
fn fares_better(witness: &Outcome, guard: TurnedAway) -> bool {
    *witness == Outcome::Routed
        || *witness == Outcome::Answered && (guard.is_real || guard.status == 401)
}

impl Evidence {
    /// Of a configuration with no entries.
    pub fn none(now: Instant) -> Self {
        Self {
            guard_can_call: true,
            has_had_verdict: false,
            is_hidden_from_probes: false,
            only_apiserver_can: None,
            failure: None,
            success: Some(now),
            suspicion: None,
            unknown: None,
            wants_refresh: false,
        }
    }

    pub fn is_faulty(&self) -> bool {
        self.failure.is_some() || self.suspicion.is_some()
    }

    pub fn is_well(&self) -> bool {
        self.guard_can_call && !self.is_faulty()
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            guard_can_call: self.guard_can_call && other.guard_can_call,
            has_had_verdict: self.has_had_verdict || other.has_had_verdict,
            is_hidden_from_probes: self.is_hidden_from_probes || other.is_hidden_from_probes,
            only_apiserver_can: self.only_apiserver_can.or(other.only_apiserver_can),
            failure: self.failure.into_iter().chain(other.failure).max_by_key(|(_, at)| *at),
            success: self.success.min(other.success),
            suspicion: self.suspicion.or(other.suspicion),
            unknown: self.unknown.or(other.unknown),
            wants_refresh: self.wants_refresh || other.wants_refresh,
        }
    }
}
