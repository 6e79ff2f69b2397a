//! What `report` asks the cluster beyond the record.

pub mod gaps;
mod recheck;

pub use recheck::Rechecker;
