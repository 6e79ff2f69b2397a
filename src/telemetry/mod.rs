//! Metrics and logs.

pub mod logs;
mod metrics;
mod throttle;

pub use metrics::{Metrics, Outcome, Reason, RecheckResult, RouteMetrics};
pub use throttle::Throttle;
