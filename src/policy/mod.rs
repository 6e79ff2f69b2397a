//! Which requests are critical, and what becomes of each request. No I/O.

pub mod allowance;
pub mod builtin;
pub mod cel;
pub mod decision;
pub mod installed;
pub mod lifeline;
mod overrides;
mod pattern;
pub mod presets;
mod rule;
pub mod waits;

pub use installed::Installed;
pub use overrides::Override;
pub use pattern::{Pattern, Patterns};
pub use presets::Policy;
pub use rule::{Criticality, Rule, Rules};
