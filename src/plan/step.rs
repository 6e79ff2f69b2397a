//! The state machine of one configuration. The controller, `drill` and `rescue` all call [`step`].
//!
//! ```text
//! Resting <-> Overriding      an override can apply, or no longer can
//! Resting  -> Engaged         an entry is suspected or fails; where a policy copies, only if it fails
//! Engaged  -> Resting         no replica has seen a fault for the calm period
//! any      -> Rescued         `rescue`; it ends as Engaged does, or by `rescue --undo`
//! any      -> Skipped         `rescue --despite-denials`; only `rescue --undo` ends it
//! any      -> Split           the mode asks for it, and the guard can take every call
//! ```

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::facts::{Access, Actor, EntryFacts, Facts, Health, Reach};
use crate::model::stage::{Mark, Path, Position, Reason, Stage};
use crate::model::twin_state::{Mode, TwinState};
use crate::text::excerpt;

/// A configuration's stored position, and since when one replica has seen each part of it.
#[derive(Clone, Debug)]
pub struct Current {
    position: Position,
    /// `rescue` has made more namespaces critical.
    is_widened: bool,
    /// When each mark last changed.
    marked_at: BTreeMap<String, Instant>,
    /// When the stage last changed, or any replica last saw a fault.
    calm_since: Instant,
    rescued_at: Instant,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Next {
    pub position: Position,
    /// The namespaces that `rescue` made critical are no longer needed.
    pub ends_rescue: bool,
}

const MAX_BEAT_GAP: Duration = Duration::from_secs(15);

pub fn step(current: &Current, facts: &Facts, now: Instant) -> Next {
    let stage = current.position.stage;
    let unmarked = |stage: Stage| Next { position: stage.into(), ends_rescue: false };
    let replica = match &facts.actor {
        Actor::Rescue { despite_denials: true } => return unmarked(Stage::Skipped),
        Actor::Rescue { despite_denials: false } => return unmarked(Stage::Rescued),
        Actor::UndoRescue => {
            // Do this even in mode `split`, because the guard may be gone. A running guard will
            // split it again.
            let is_rescued = matches!(stage, Stage::Rescued | Stage::Skipped);
            let position =
                if is_rescued { Stage::Resting.into() } else { current.position.clone() };
            return Next { position, ends_rescue: true };
        }
        Actor::Replica(replica) if stage != Stage::Skipped => replica,
        // Without marks every entry is direct. Any replica that is left marks them again.
        Actor::StoppingReplica | Actor::Replica(_) => return unmarked(stage),
    };

    let mark = |(name, entry): (&String, &EntryFacts)| {
        Some((name.clone(), next_mark(current, facts, (name, entry), replica, now)?))
    };
    let mut position = Position { stage, marks: facts.entries.iter().filter_map(mark).collect() };
    let fault = position.fault().map(|mark| mark.reason);
    let is_calm =
        fault.is_none() && facts.unknown().is_none() && now >= current.calm_since + facts.calm;
    let has_recovered = fault.is_none() && has_had_verdict(current, facts, is_calm);
    let is_overridden = facts.entries.values().any(|entry| entry.has_override);
    let at_rest = if is_overridden { Stage::Overriding } else { Stage::Resting };

    position.stage = match stage {
        _ if facts.is_permanent() && (stage == Stage::Split || may_split(facts)) => Stage::Split,
        Stage::Rescued if is_calm && (has_recovered || !current.is_widened) => at_rest,
        Stage::Rescued => Stage::Rescued,
        // Engaging also switches off the policy that copies the condition, so it lasts only while a
        // failure is proven.
        _ if facts.is_copied && fault == Some(Reason::Failing) => Stage::Engaged,
        _ if facts.is_copied => at_rest,
        _ if fault.is_some() => Stage::Engaged,
        Stage::Engaged if !is_calm || current.is_widened && !has_recovered => Stage::Engaged,
        // A split may be hiding an outage that probes miss, so stay engaged until the calm period
        // has passed.
        Stage::Split if facts.mode == Mode::Standby => Stage::Engaged,
        _ => at_rest,
    };
    let ends_rescue = match position.stage {
        Stage::Split => has_recovered,
        stage => !stage.is_engaged(),
    };
    if position.stage == Stage::Split {
        position.marks.clear();
    }
    Next { position, ends_rescue }
}

/// A split would skip a working webhook, unless the guard is reached and can call all that the apiserver can.
fn may_split(facts: &Facts) -> bool {
    let is_ready = |entry: &EntryFacts| path(entry, Reach::Reached) == Some(Path::Guard);
    facts.is_shipped || facts.reach == Reach::Reached && facts.entries.values().all(is_ready)
}

/// A webhook has recovered once it has answered a real request and no entry's last call has failed.
/// If no request can pass through the guard, a calm period is enough.
fn has_had_verdict(current: &Current, facts: &Facts, is_calm: bool) -> bool {
    let shows_recovery = |entry: &EntryFacts| match entry.access {
        Access::GetsVerdicts(at) if at > current.rescued_at => true,
        _ => is_calm && path(entry, facts.reach) == Some(Path::Direct),
    };
    let entries = || facts.entries.values();
    entries().any(shows_recovery) && entries().all(|entry| entry.access != Access::GetsErrors)
}

/// The path that this replica would choose for a marked entry, or `None` where it cannot tell yet.
fn path(entry: &EntryFacts, reach: Reach) -> Option<Path> {
    match (reach, entry.access, &entry.health) {
        (Reach::Lost | Reach::NeverReached, ..) | (_, Access::OnlyApiserver, _) => {
            Some(Path::Direct)
        }
        (Reach::Untried, ..) => None,
        (_, Access::Connects | Access::GetsVerdicts(_) | Access::GetsErrors, _)
        | (.., Health::Failing(_)) => Some(Path::Guard),
        // The fault may be in the guard's own path alone.
        (_, Access::Fails, _) => Some(Path::Direct),
        (_, Access::Untried, _) => None,
    }
}

fn next_mark(
    current: &Current,
    facts: &Facts,
    (name, entry): (&String, &EntryFacts),
    replica: &str,
    now: Instant,
) -> Option<Mark> {
    let stored = current.position.marks.get(name);
    let marked_at = current.marked_at.get(name).copied().unwrap_or(now);
    let awaits_verdict = current.position.stage == Stage::Rescued || current.is_widened;
    let has_verdict = matches!(entry.access, Access::GetsVerdicts(at) if at > current.rescued_at);
    let finding = match &entry.health {
        Health::Failing(why) => Some((Reason::Failing, why.as_str(), now)),
        Health::Suspected(why, at) => Some((Reason::Suspected, why.as_str(), *at)),
        _ if entry.access == Access::OnlyApiserver => None,
        // Only a request through the guard can show the verdict that ends a rescue.
        _ if awaits_verdict && !has_verdict => Some((Reason::Watched, "someone ran `rescue`", now)),
        _ if entry.has_override => Some((Reason::Watched, "an override may apply", now)),
        _ => None,
    };
    let path = path(entry, facts.reach).or(stored.map(|mark| mark.path)).unwrap_or(Path::Direct);
    let own = finding.map(|(reason, why, _)| Mark {
        reason,
        path,
        why: excerpt(why, 300),
        by: replica.into(),
        beat: stored.map_or(0, |mark| mark.beat.wrapping_add(1)),
    });
    let Some(stored) = stored else { return own };

    let rank = |mark: &Mark| (mark.reason, mark.path);
    let may_lower = stored.by == replica || now >= marked_at + facts.calm;
    // Keep the mark while a probe has failed and the test call through the apiserver is still
    // running.
    let is_decided = !matches!(entry.health, Health::Unknown(_));
    let is_beat_due = now >= marked_at + (facts.calm / 4).min(MAX_BEAT_GAP)
        && finding.is_some_and(|(.., seen_at)| seen_at > marked_at)
        && rank(stored) != (Reason::Watched, Path::Guard);
    let replaces = match own.as_ref().map(rank).cmp(&Some(rank(stored))) {
        std::cmp::Ordering::Greater => true,
        std::cmp::Ordering::Equal => is_beat_due,
        std::cmp::Ordering::Less => is_decided && may_lower,
    };
    if replaces { own } else { Some(stored.clone()) }
}

impl Current {
    /// Starts all timers now. A configuration with no twin is resting.
    pub fn new(twin_state: Option<&TwinState>, now: Instant) -> Self {
        let position = twin_state.map(|twin_state| twin_state.position.clone()).unwrap_or_default();
        let marked_at = position.marks.keys().map(|name| (name.clone(), now)).collect();
        let is_widened =
            twin_state.is_some_and(|twin_state| twin_state.settings.scope.is_widened());
        Self { position, is_widened, marked_at, calm_since: now, rescued_at: now }
    }

    /// Takes in what is stored now, and times what has changed since the last look.
    pub fn observe(&mut self, twin_state: Option<&TwinState>, facts: &Facts, now: Instant) {
        let mut next = Self::new(twin_state, now);
        for (name, mark) in &next.position.marks {
            if self.position.marks.get(name) == Some(mark) {
                next.marked_at.extend(self.marked_at.get(name).map(|at| (name.clone(), *at)));
            }
        }
        let is_same_stage = next.position.stage == self.position.stage;
        let stored = next.position.marks.iter().filter_map(|(name, mark)| match mark.reason {
            Reason::Watched => None,
            Reason::Suspected | Reason::Failing => next.marked_at.get(name).copied(),
        });
        let own = facts.entries.values().filter_map(|entry| match entry.health {
            Health::Failing(_) => Some(now),
            Health::Suspected(_, at) => Some(at),
            Health::Unknown(_) | Health::Working => None,
        });
        let calm_since = if is_same_stage { self.calm_since } else { now };
        next.calm_since = stored.chain(own).fold(calm_since, Instant::max);
        let is_new_rescue = next.is_widened && !self.is_widened
            || next.position.stage == Stage::Rescued && !is_same_stage;
        if !is_new_rescue {
            next.rescued_at = self.rescued_at;
        }
        *self = next;
    }
}
