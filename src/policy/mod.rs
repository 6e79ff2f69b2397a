//! Which requests are critical, and which denials may be overridden. No I/O.

pub mod cel;
mod overrides;
mod pattern;
pub mod presets;
mod rule;

pub use overrides::Override;
pub use pattern::{Pattern, Patterns};
pub use rule::{Criticality, Rule, Rules};
