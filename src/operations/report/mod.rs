//! What `report` asks the cluster beyond the record.

mod flagged;
pub mod gaps;
mod recheck;

pub use flagged::{FlaggedObject, flagged_objects};
pub use recheck::Rechecker;
