//! Chooses the config in force: the newest that a running replica has loaded. It also notices `release --all`.

use std::time::{Duration, Instant};

use super::{Inputs, TwinStates};
use crate::model::annotations::{Address, Canary, FORMAT};

/// The config that this replica has loaded.
#[derive(Default)]
pub struct Revision {
    pub fingerprint: String,
    pub stamp: i64,
    lifecycle: Lifecycle,
    /// While another config is in force: whether its claim is challenged, and since when that has been so.
    rival: Option<(bool, Instant)>,
    /// This replica sees a fault, so it cannot wait long for one that may be gone.
    pub is_needed: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Lifecycle {
    /// A `released` canary that is found now is from before this config, and is overwritten.
    #[default]
    Loaded,
    InService,
    Released,
}

/// Time for a replica with the config in force to show that it still runs.
const ANSWER_TIME: Duration = Duration::from_secs(4);
const CHALLENGE_GAP: Duration = Duration::from_secs(60);

impl Revision {
    pub fn advance(
        &mut self,
        inputs: &Inputs<'_>,
        canary: Option<&Canary>,
        twin_states: &TwinStates,
    ) {
        let fingerprint = inputs.config.fingerprint();
        if self.fingerprint != fingerprint {
            // The time of loading, or more than any stamp in the cluster if clocks disagree.
            let stamps = twin_states
                .values()
                .map(|twin_state| twin_state.stamp)
                .chain(canary.map(|canary| canary.stamp));
            let stamp = stamps
                .map(|stamp| stamp.saturating_add(1))
                .fold(inputs.wall_clock.as_millisecond(), i64::max);
            *self = Self { fingerprint, stamp, ..Self::default() };
        }
        self.lifecycle = match (self.lifecycle, canary.map(|canary| canary.released)) {
            (Lifecycle::Loaded, Some(false)) => Lifecycle::InService,
            (Lifecycle::InService, Some(true)) => Lifecycle::Released,
            (lifecycle, _) => lifecycle,
        };
        let rival = canary.filter(|canary| canary.fingerprint != self.fingerprint);
        self.rival = rival.map(|canary| match self.rival {
            Some(seen @ (was_challenged, _)) if was_challenged == canary.challenged => seen,
            _ => (canary.challenged, inputs.now),
        });
    }

    /// Whether `release --all` has told this guard to write nothing more.
    pub fn is_released(&self) -> bool {
        self.lifecycle == Lifecycle::Released
    }

    pub fn has_rival(&self) -> bool {
        self.rival.is_some()
    }

    /// What the canary should say: the stored claim, unless this config is newer, or nobody answers for that one.
    pub fn claim(
        &self,
        inputs: &Inputs<'_>,
        address: &Address,
        stored: Option<&Canary>,
        has_detected_news: bool,
    ) -> Canary {
        let has_lasted = |span| self.rival.is_some_and(|(_, since)| inputs.now >= since + span);
        let mut next = match stored {
            Some(stored) if stored.fingerprint == self.fingerprint => {
                Canary { challenged: false, ..stored.clone() }
            }
            Some(stored)
                if stored.loaded.unwrap_or(stored.stamp) > self.stamp
                    && !(stored.challenged && has_lasted(ANSWER_TIME)) =>
            {
                let is_due = has_lasted(if self.is_needed { ANSWER_TIME } else { CHALLENGE_GAP });
                Canary { challenged: stored.challenged || is_due, ..stored.clone() }
            }
            _ => {
                let cluster = &inputs.config.cluster;
                // Twins obey the greater stamp, so even an older config needs a greater one to take
                // over.
                let stamp = stored
                    .map_or(self.stamp, |stored| self.stamp.max(stored.stamp.saturating_add(1)));
                Canary {
                    format: FORMAT,
                    guard: cluster.name.clone(),
                    namespace: cluster.namespace.clone(),
                    address: address.clone(),
                    stamp,
                    loaded: (stamp != self.stamp).then_some(self.stamp),
                    challenged: false,
                    fingerprint: self.fingerprint.clone(),
                    protects: cluster.protect.iter().map(|protect| protect.name.clone()).collect(),
                    released: false,
                }
            }
        };
        if stored.is_some() && has_detected_news {
            // What was detected changes the rules, so they need a greater stamp to replace the old
            // ones.
            next.stamp = next.stamp.saturating_add(1);
        }
        Canary { released: false, ..next }
    }
}
