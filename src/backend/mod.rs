//! One webhook: connections, probes and health.

mod call;
mod connection;
mod dial;
mod failure;
mod handshake;
mod health;
mod http1;
mod http2;
mod limits;
mod link;
mod pool;
mod probe;
mod webhook;

pub use call::{Answer, Call};
pub use failure::Failure;
pub use handshake::handshake;
pub use http1::HeadReader;
pub use limits::Capacity;
pub use webhook::{Backend, BackendStatus};
