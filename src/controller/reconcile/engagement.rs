//! When standby engages, and when it steps back.
//!
//! Any replica may engage. They share one fact, the twin's [`Engagement`], and none steps back until
//! that has been still for the calm period and it has seen no fault itself.

use std::time::{Duration, Instant};

use super::evidence::Evidence;
use crate::model::annotations::{Maker, Record};
use crate::model::standby::Engagement;
use crate::text::excerpt;

#[derive(Default)]
pub struct Standby {
    /// The twin's mark, if it was engaged, at the last pass.
    seen: Option<Option<Engagement>>,
    changed_at: Option<Instant>,
    /// When it last engaged or stepped back. Older testimony has been acted on.
    turned_at: Option<Instant>,
    last_fault: Option<(String, Instant)>,
}

#[derive(Debug, PartialEq)]
pub enum Move {
    Engage(Engagement),
    StandBy,
    /// Leave the twin as it is.
    Wait,
}

const MAX_BEAT_GAP: Duration = Duration::from_secs(15);

impl Standby {
    /// `does_harm` is whether engaging would cost a working webhook or a policy its say.
    pub fn decide(
        &mut self,
        twin: Option<&Record>,
        evidence: &Evidence,
        does_harm: bool,
        calm: Duration,
        now: Instant,
    ) -> Move {
        let twin = twin.filter(|it| it.standby != Some(Engagement::SteppingBack));
        let seen = twin.map(|it| it.standby.clone());
        if seen.is_some() != self.seen.is_some() {
            self.turned_at = Some(now);
            self.last_fault.take_if(|_| seen.is_none());
        }
        if std::mem::replace(&mut self.seen, seen.clone()) != seen {
            self.changed_at = Some(now);
        }
        let is_news = |at: Instant| self.turned_at.is_none_or(|turned| at >= turned);
        let failure = evidence.failure.clone().filter(|(_, at)| twin.is_some() || is_news(*at));
        let fault =
            failure.map(|(why, _)| why).or(evidence.suspicion.clone().filter(|_| !does_harm));
        let has_succeeded = evidence.success.is_some_and(is_news);
        match fault {
            Some(why) => self.last_fault = Some((excerpt(&why, 300), now)),
            None if does_harm => self.last_fault = None,
            None => drop(self.last_fault.take_if(|(_, at)| now >= *at + calm)),
        }

        let changed_at = self.changed_at.unwrap_or(now);
        let is_rescued = twin.is_some_and(|it| it.made_by == Maker::Rescue);
        let engaged = |beat, why: &str| Move::Engage(Engagement::Engaged { beat, why: why.into() });
        match (seen, &self.last_fault) {
            (Some(Some(Engagement::Engaged { beat, why })), fault) => {
                let is_due = now >= changed_at + (calm / 4).min(MAX_BEAT_GAP);
                let is_calm = now >= changed_at + calm && evidence.unknown.is_none();
                let may_step_back = if does_harm { has_succeeded } else { is_calm };
                match fault {
                    Some((latest, at)) if *at > changed_at && is_due => {
                        engaged(beat.wrapping_add(1), latest)
                    }
                    None if may_step_back => Move::StandBy,
                    _ => engaged(beat, &why),
                }
            }
            (_, Some((why, _))) => engaged(0, why),
            (None, None) => Move::StandBy,
            // A person may know of a fault that no witness shows.
            (Some(_), None) if is_rescued && (does_harm || evidence.unknown.is_some()) => {
                Move::Wait
            }
            (Some(_), None) if is_rescued => engaged(0, "someone ran `rescue`"),
            (Some(_), None) if evidence.unknown.is_some() => Move::Wait,
            (Some(_), None) => Move::StandBy,
        }
    }
}
