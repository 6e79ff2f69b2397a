//! Keeps an outage from becoming a flood of log lines.

use std::time::{Duration, Instant};

/// Lets `burst` through at once, then one for each `period`.
pub struct Throttle {
    burst: u32,
    period: Duration,
    full_at: Option<Instant>,
}

impl Throttle {
    pub const fn new(burst: u32, period: Duration) -> Self {
        Self { burst, period, full_at: None }
    }

    pub fn allows(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.unwrap_or(now).max(now) + self.period;
        let allowed = full_at <= now + self.period * self.burst;
        if allowed {
            self.full_at = Some(full_at);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_one_a_period() {
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let mut throttle = Throttle::new(3, second);
        let mut passed = |at| (0..10).filter(|_| throttle.allows(at)).count();
        assert_eq!([passed(start), passed(start + second), passed(start + 60 * second)], [3, 1, 3]);
    }
}
