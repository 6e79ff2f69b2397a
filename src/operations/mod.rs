//! What the commands do to a cluster. Each returns values, and prints nothing.

pub mod doctor;
pub mod repair;
pub mod report;
pub mod trials;
