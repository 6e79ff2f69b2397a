//! What the apiserver itself shows of its calls to webhooks.

use std::collections::BTreeMap;

use super::DialResult;
use crate::admission::Phase;

#[derive(Default)]
pub struct ApiserverEvidence {
    /// By phase and entry name: the calls since the apiserver started, and those while `doctor`
    /// ran.
    pub calls: BTreeMap<(Phase, String), (Calls, Calls)>,
    /// By a policy's name and its binding's: the requests that it has denied since the apiserver started.
    pub policy_denials: BTreeMap<(String, String), u64>,
    /// By a Service's host and port: how the apiserver's proxy fared, or `None` where it got an answer.
    pub proxied: BTreeMap<String, Option<DialResult>>,
    /// Doctor's own dials take the apiserver's path.
    pub shares_path: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calls {
    pub made: u64,
    pub failed: u64,
    /// A denial with the code 429 asks the caller to try later, and is not counted.
    pub denied: u64,
    /// An HTTP error with which the webhook itself answered.
    pub http_error: Option<u16>,
}

impl Calls {
    pub fn have_all_failed(&self) -> bool {
        self.failed > 0 && self.failed >= self.made
    }
}
