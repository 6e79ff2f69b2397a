//! The wire format between the apiserver and a webhook. No I/O.

mod envelope;
mod go_json;
pub mod message;
mod naming;
pub mod replay;
pub mod reply;
mod verdict;

pub use envelope::{Envelope, NotAReview, Operation, Version};
pub use naming::ObjectName;
pub use verdict::{CallError, Denial, Phase, Verdict};

/// A review that was saved on Windows and sent with curl starts with a byte order mark.
pub fn parse_review<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> serde_json::Result<T> {
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
}
