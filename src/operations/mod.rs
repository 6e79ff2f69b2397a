//! What the commands do to a cluster. Each returns values, and prints nothing.

pub mod doctor;
pub mod dry_runs;
pub mod guards;
mod notice;
pub mod release;
pub mod repair;
pub mod report;
pub mod rescue;
pub mod status;
mod wake;

pub use notice::{Notice, Notifier};
