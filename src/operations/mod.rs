//! What the commands do to a cluster. Each returns values, and prints nothing.

pub mod doctor;
pub mod home;
mod notice;
pub mod release;
pub mod repair;
pub mod report;
pub mod rescue;
pub mod status;
pub mod trials;
mod wake;

pub use notice::{Notice, Tell};
