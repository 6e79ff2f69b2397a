//! One model of the cluster, for protection and for `doctor`. No I/O.

pub mod admission_policy;
pub mod annotations;
mod call_target;
pub mod conditions;
mod configuration;
pub mod coverage;
mod dial;
pub mod documents;
mod evidence;
mod https_url;
pub mod inline;
pub mod installation;
mod manifests;
pub mod matching;
mod migration;
pub mod objects;
mod olm;
pub mod ownership;
mod route;
pub mod selector;
mod service;
mod snapshot;
pub mod stage;
pub mod standby;
pub mod timeouts;
pub mod twin_entry;
pub mod twin_state;

pub use call_target::{CallTarget, Role};
pub use configuration::{
    ClientConfig, Condition, Configuration, Configurations, Entry, FIELD_MANAGER, Key, MANAGED_BY,
    ServiceRef, SideEffects, kind,
};
pub use dial::{Dial, DialResult, Place};
pub use evidence::{ApiserverEvidence, Calls};
pub use https_url::{HttpsUrl, is_loopback};
pub use objects::Object;
pub use route::{Mount, Probe, Route, Webhook};
pub use service::{Endpoint, Target};
pub use snapshot::{Gap, ServiceBackend, Snapshot, Unchecked};
