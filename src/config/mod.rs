//! A config file or flags, turned into valid types before any port is bound.

mod cluster;
mod file;
mod load;
mod probe;
#[cfg(test)]
mod schema;
mod units;
mod values;

pub use cluster::{Cluster, Protect, Recording};
pub use file::{DenialLoops, Doctor, File, Limits, Rechecks};
pub use load::{Config, Loader, MAX_MIB, Source, read_file};
pub use units::Span;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Config,
    /// The Helm chart's values.
    Values,
}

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

    /// The same flaw, for a key inside `section`.
    fn under(self, section: &str) -> Self {
        Self { key: format!("{section}.{}", self.key), ..self }
    }
}

/// Fails with a flaw in `key` unless the requirement `holds`.
fn require(holds: bool, key: impl Into<String>, why: impl ToString) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(Flaw::new(key, why)) }
}
