//! Protects other people's webhooks: a pure plan of changes, and the loop that carries it out.
//!
//! The plan and what it is made of do no I/O: `marks`, `twin`, `inline`, `budget`, `plan`, `routes`.

mod apply;
mod authority;
mod budget;
mod canary;
mod cni;
mod controller;
pub mod inline;
pub mod marks;
pub mod plan;
mod report;
mod reverts;
mod routes;
pub mod session;
mod signer;
mod twin;
pub mod wake;
mod wanted;

pub use apply::manifest;
pub use budget::LEASE_SECONDS;
pub use canary::Canary;
pub use controller::{Shared, start};
pub use report::{ClusterStatus, Protection};
pub use wanted::Goal;
