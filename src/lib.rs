//! Keeps a broken Kubernetes admission webhook from deadlocking the cluster.
//!
//! The product is the `webhook-guard` binary. This library has no public interface: what is visible
//! exists for the binary, its tests and its benchmarks, and may change in any release.

// Each module uses only those listed above it. docs/architecture.md says what each is for.
mod socket;
mod sync;
mod text;

#[doc(hidden)]
pub mod admission;

#[doc(hidden)]
pub mod policy;
#[doc(hidden)]
pub mod trust;

mod body;
mod capacity;
mod route;

#[doc(hidden)]
pub mod config;
mod telemetry;

mod backend;
#[doc(hidden)]
pub use backend::HeadReader;

mod ledger;

mod k8s;
mod proxy;

mod protect;

mod doctor;

mod admin;

mod app;

#[doc(hidden)]
pub mod cli;
