//! One webhook: its endpoints, their connections and their health, and the calls to them.

pub mod body;
mod budget;
mod buffer_pool;
mod call;
mod capacity;
mod connection;
mod connector;
mod dial;
mod dispatch;
mod endpoint;
mod endpoints;
mod failure;
mod handshake;
mod health;
mod heartbeats;
mod http1;
mod http2;
mod pool;
mod probe;
mod reachability;
mod replay;
mod retry;
mod status;
mod webhook;

pub use budget::{Budget, Permit};
pub use call::{Answer, Call, Payload};
pub use capacity::{Capacity, Lane, Lanes};
pub use failure::Failure;
pub use handshake::handshake;
pub use http1::HeadReader;
pub use probe::{AuthRejection, Probers};
pub use reachability::Reachability;
pub use status::{BackendStatus, CutShort};
pub use webhook::{Backend, CallResponse, LaneFull, Unfinished};
