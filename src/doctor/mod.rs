//! Finds what will deadlock a cluster: pure checks over one snapshot of it.
//!
//! `gather` and `dial` fill the snapshot from a cluster, `manifests` from files, and `checks` turns
//! it into a report.

mod callee;
mod checks;
mod dial;
mod documents;
mod facts;
mod gather;
mod manifests;
mod objects;
mod report;
mod selector;

use std::time::Duration;

pub use checks::check;
pub use dial::Via;
pub use facts::Facts;
pub use gather::{Survey, gather};
pub use report::{Digest, Finding, Gap, Object, Report, Severity, Unchecked};

use crate::config::File;

/// What the checks go by, besides the snapshot.
#[derive(Clone, Debug)]
pub struct Criteria {
    /// A guard's config, for its rules. Without one, the default presets apply.
    pub config: Option<File>,
    pub expiry_window: Duration,
    /// Make a suggested command reach the same cluster.
    pub access: crate::k8s::Access,
}
