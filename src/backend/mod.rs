//! One webhook: connections, probes and health.

mod connect;
mod dial;
mod failure;
mod health;
mod link;
mod pool;
mod probe;
mod webhook;

pub use connect::handshake;
pub use failure::Failure;
pub use link::{Answer, Call};
pub use webhook::{Backend, BackendStatus, Capacity};
