//! Tells a missing right from one that a starting apiserver has not loaded yet. No I/O.
//!
//! An apiserver that has just started denies everything until it has read its roles.

use std::time::{Duration, Instant};

use super::ApiError;

/// Tracks how long the apiserver has been denying one call.
pub struct Denials {
    grace: Duration,
    has_worked: bool,
    since: Option<Instant>,
}

const GRACE: Duration = Duration::from_secs(15);
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);

impl Default for Denials {
    fn default() -> Self {
        Self::with_grace(GRACE)
    }
}

impl Denials {
    pub fn with_grace(grace: Duration) -> Self {
        Self { grace, has_worked: false, since: None }
    }

    /// Notes an error. Returns true if the call used to work and its denials began only just now,
    /// so that they are not worth reporting yet.
    pub fn is_passing(&mut self, error: &ApiError, now: Instant) -> bool {
        if !matches!(error, ApiError::Forbidden(_) | ApiError::NotFound(_)) {
            self.since = None;
            return false;
        }
        self.is_within_grace(now)
    }

    /// Notes a denial. True while it is too young to report, if the call used to work.
    pub fn is_within_grace(&mut self, now: Instant) -> bool {
        let since = *self.since.get_or_insert(now);
        self.has_worked && now < since + self.grace
    }

    /// Part of the call has worked, such as the list before a watch.
    pub fn note_success(&mut self) {
        self.has_worked = true;
    }

    pub fn end(&mut self) {
        self.has_worked = true;
        self.since = None;
    }

    /// How long to wait before the next try. It grows as the denials go on, and is `None` while
    /// there are none.
    pub fn pause(&self, now: Instant) -> Option<Duration> {
        Some((now.saturating_duration_since(self.since?) / 2).clamp(MIN_PAUSE, MAX_PAUSE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_right_that_worked_is_missed_only_once_its_denials_last() {
        let mut denials = Denials::default();
        let start = Instant::now();
        let denied = ApiError::Forbidden(String::new());
        assert!(!denials.is_passing(&denied, start));
        denials.end();
        assert_eq!(denials.pause(start), None);
        assert!(denials.is_passing(&denied, start));
        assert_eq!(denials.pause(start), Some(MIN_PAUSE));
        assert!(!denials.is_passing(&denied, start + GRACE));
        assert_eq!(denials.pause(start + 10 * MAX_PAUSE), Some(MAX_PAUSE));
        assert!(!denials.is_passing(&ApiError::Away(String::new()), start));
    }
}
