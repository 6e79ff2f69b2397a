//! `status`: is the cluster blocked, would it recover from a cold start, and what needs a person?

pub mod overview;
pub mod problems;
pub mod stored;
