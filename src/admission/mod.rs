//! The wire format between the apiserver and a webhook. No I/O.

mod compact;
mod envelope;
mod go_json;
mod naming;
pub mod replay;
pub mod reply;
mod verdict;

pub use envelope::{Envelope, NotAReview, Operation, Version};
pub use naming::ObjectName;
pub use verdict::{CallError, Denial, Phase, Verdict};
