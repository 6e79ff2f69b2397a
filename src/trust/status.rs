//! A verdict on a chain, as `/status` and `check` report it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Assessment, EXPIRY_WINDOW, Problem, Summary};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrustStatus {
    /// `null` where that is not known.
    pub trusted: Option<bool>,
    /// Why it is not known.
    pub unknown: Option<String>,
    pub problem: Option<Explanation>,
    /// The earliest end in the chain, the root included.
    pub expires: Option<Timestamp>,
    pub chain: Vec<Summary>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub code: String,
    pub cause: String,
    pub cure: String,
    /// The cause without fingerprints, where it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    summary: Option<String>,
}

impl Explanation {
    pub fn summary(&self) -> &str {
        self.summary.as_ref().unwrap_or(&self.cause)
    }
}

impl TrustStatus {
    /// When the chain should have been renewed, by `doctor`'s default window.
    pub fn renewal_due(&self) -> Option<Timestamp> {
        let end = self.expires?;
        let first = self.chain.iter().find(|certificate| certificate.not_after == end);
        first
            .map(|certificate| certificate.renewal_due(EXPIRY_WINDOW))
            .or(end.checked_sub(EXPIRY_WINDOW).ok())
    }

    pub fn unknown(why: &str) -> Self {
        Self { unknown: Some(why.to_owned()), ..Self::default() }
    }
}

impl From<&Assessment> for TrustStatus {
    fn from(assessment: &Assessment) -> Self {
        Self {
            trusted: Some(assessment.problem.is_none()),
            unknown: None,
            problem: assessment.problem.as_ref().map(Explanation::from),
            expires: assessment.expiry(),
            chain: assessment.chain.clone(),
        }
    }
}

impl From<&Problem> for Explanation {
    fn from(problem: &Problem) -> Self {
        let cause = problem.cause();
        let summary = Some(problem.summary()).filter(|summary| *summary != cause);
        Self { code: problem.code().into(), cause, cure: problem.cure(), summary }
    }
}
