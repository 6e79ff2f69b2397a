//! The config's limits, as budgets.

use std::sync::Arc;

use crate::body::Spares;
use crate::capacity::{Budget, Lane, Lanes};
use crate::config::Limits;

/// The bounds that all routes share.
pub struct Capacity {
    pub max_body: usize,
    pub max_in_flight: usize,
    pub bytes: Lanes<Budget>,
    pub spares: Arc<Spares>,
    /// For the bodies of calls whose requests are already answered.
    pub(super) unattended: Budget,
}

impl Capacity {
    pub fn new(limits: Limits) -> Self {
        let max_body = limits.max_body.0;
        // A low limit on one body should not become a limit on how many are in flight.
        let unit = max_body.max(16 << 20);
        let bytes =
            Lanes::new(|lane| Budget::new(if lane == Lane::Ordinary { 2 * unit } else { unit }));
        Self {
            max_body,
            max_in_flight: limits.max_in_flight,
            bytes,
            spares: Spares::new(),
            unattended: Budget::new(unit / 4),
        }
    }
}
