//! Which requests are critical, and what becomes of each request. No I/O.

pub mod cel;
pub mod decision;
pub mod lifeline;
mod overrides;
mod pattern;
pub mod platforms;
pub mod presets;
mod rule;
pub mod waits;

pub use overrides::Override;
pub use pattern::{Pattern, Patterns};
pub use presets::{Installed, Policy};
pub use rule::{Criticality, Rule, Rules};
