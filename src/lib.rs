//! Keeps a broken Kubernetes admission webhook from deadlocking the cluster.
//!
//! The product is the `webhook-guard` binary. This library has no public interface: what is visible
//! exists for the binary, its tests and its benchmarks, and may change in any release.

// Each module uses only those above it, and a test holds that. See docs/architecture.md.
mod task;

mod clock;

mod text;

mod shell;

#[doc(hidden)]
pub mod admission;

mod route_name;

#[doc(hidden)]
pub mod trust;

#[doc(hidden)]
pub mod policy;

mod model;

mod plan;

mod analysis;

#[doc(hidden)]
pub mod config;

mod telemetry;

mod k8s;

mod backend;
#[doc(hidden)]
pub use backend::HeadReader;

mod audit;

mod proxy;

mod controller;

mod admin;

mod operations;

mod app;

#[doc(hidden)]
pub mod cli;
