//! A config file or flags, turned into valid types before any port is bound.

mod cluster;
mod file;
mod load;
mod rules;
mod units;

pub use cluster::{Cluster, Mode, Protect};
pub use file::{DenialLoops, Doctor, File, Limits, Rechecks};
pub use load::{Config, Loader, Source};
pub use rules::rules_in_force;
pub use units::Span;

/// Names the file, the key and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// What is wrong with one key, before it is known where the key came from.
#[derive(Debug)]
struct Flaw {
    key: String,
    why: String,
}

impl Flaw {
    fn new(key: impl Into<String>, why: impl ToString) -> Self {
        Self { key: key.into(), why: why.to_string() }
    }
}
