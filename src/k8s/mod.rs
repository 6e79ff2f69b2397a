//! The Kubernetes client, watches, and one view of both kinds of webhook configuration.

mod client;
mod configuration;
mod mirror;
mod services;

pub use client::{Access, Trouble, within};
pub use configuration::{
    ClientConfig, Condition, Configuration, Destination, Entry, FIELD_MANAGER, Key, ServiceRef,
    Snapshot, api, kind,
};
pub use mirror::{Configurations, Mirror};
pub use services::Services;
