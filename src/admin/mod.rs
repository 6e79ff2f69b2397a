//! The admin port: metrics, probes, and the guard's state. Plain HTTP, off the traffic port.

mod gauges;
mod idle_overrides;
pub mod impact;
pub mod replicas;
mod server;
mod status;

pub use server::serve_port;
#[cfg(unix)]
pub use server::serve_socket;
pub use status::{Guard, OverrideStatus, RecordStatus, Status};
