//! What the apiserver will trust, by Go's rules, and why not. No I/O.

mod alt_names;
mod bundle;
mod certificate;
mod constraints;
mod expectation;
mod identity;
pub mod import;
pub mod mint;
mod problem;
mod provider;
mod signature;
mod status;
pub mod tls;
mod verify;

pub use bundle::Bundle;
pub use certificate::{Certificate, EXPIRY_WINDOW, Summary};
pub use expectation::Expectation;
pub use identity::Identity;
pub use problem::Problem;
pub use status::{Explanation, TrustStatus};
pub use verify::{Assessment, Purpose, assess};
