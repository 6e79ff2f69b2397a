//! The Kubernetes client, caches, writes, and loading a snapshot.

mod access;
pub mod api;
pub mod apiservers;
mod cache;
pub mod custom_requests;
mod deadline;
mod denials;
pub mod detect;
mod error;
pub mod events;
pub mod failed_calls;
pub mod installation;
pub mod policies;
mod services;
pub mod snapshot;
mod watches;
pub mod workloads;
pub mod write;

pub use access::{Access, Connection};
pub use api::list_configurations;
pub use cache::ConfigurationCache;
pub use deadline::within;
pub use denials::Denials;
pub use error::ApiError;
pub use services::{ServiceCache, ServiceName, Services};
pub use watches::{Namespaces, Wanted, Watched, Watches};
