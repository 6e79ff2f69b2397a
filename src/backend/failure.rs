//! The ways in which a webhook fails a request.

use std::time::Duration;

use http::StatusCode;

use super::body::Excess;
use crate::admission::CallError;
use crate::telemetry::Reason;
use crate::trust::Problem;

/// Its text goes to logs and endpoints, so it holds nothing that the webhook sent.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot connect: {0}")]
    Connect(String),
    /// The guard's own fault, which says nothing of the webhook and so bypasses nothing.
    #[error(
        "the guard is short of file descriptors or memory; try again, and raise its limits if this lasts"
    )]
    Starved,
    #[error("the connection was reset or closed: {0}")]
    Reset(String),
    #[error("timed out after {0:.1?} without an answer")]
    Timeout(Duration),
    #[error("{0}")]
    Certificate(Problem),
    #[error("the TLS handshake failed: {0}")]
    Handshake(String),
    /// Apart from `Handshake`, since the apiserver's own might succeed where the guard's fails.
    #[error(
        "the TLS handshake failed: {0}; it may want a client certificate, or offer only CBC ciphers, which the guard's TLS library lacks though the apiserver may accept them"
    )]
    NothingInCommon(String),
    #[error(
        "it demands a client certificate, and the guard has none that it accepts ({0}); set clientCert and clientKey"
    )]
    ClientCertificate(String),
    /// `said` is for the client alone, who would have seen it without the guard.
    #[error("it answered HTTP {}", status.as_u16())]
    Status { status: StatusCode, said: String },
    #[error("it {what} the probe's GET {path}; check probe.path")]
    Probe { what: String, path: String },
    #[error("its answer is invalid: {0}")]
    Answer(#[from] CallError),
    #[error("its answer is too large")]
    TooLarge,
}

impl Failure {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Connect(_) | Self::Starved => Reason::Connect,
            Self::Reset(_) => Reason::Reset,
            Self::Timeout(_) => Reason::Timeout,
            Self::Certificate(_) => Reason::Certificate,
            Self::Handshake(_) | Self::NothingInCommon(_) | Self::ClientCertificate(_) => {
                Reason::Handshake
            }
            Self::Status { .. } | Self::Probe { .. } => Reason::Status,
            Self::Answer(_) | Self::TooLarge => Reason::Answer,
        }
    }

    /// Whether it came before the webhook could have read a request.
    pub(super) fn is_in_dial(&self) -> bool {
        matches!(self.reason(), Reason::Connect | Reason::Certificate | Reason::Handshake)
    }

    /// Whether a new connection to the same address might fare better.
    pub(super) fn may_be_replica_specific(&self) -> bool {
        !matches!(self, Self::Starved | Self::ClientCertificate(_))
    }

    pub fn for_client(&self) -> String {
        match self {
            Self::Status { said, .. } if !said.is_empty() => format!("{self}: {said}"),
            _ => self.to_string(),
        }
    }

    pub(super) fn from_transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let text = crate::text::causes(error);
        // In TLS 1.3 a server refuses a client's certificate after the handshake seems over.
        let alerts = ["CertificateRequired", "BadCertificate", "UnknownCA", "CertificateExpired"];
        if alerts.iter().any(|alert| text.ends_with(&format!("fatal alert: {alert}"))) {
            return Self::ClientCertificate(text);
        }
        if text.contains("fatal alert") {
            let cure = "if it wants a client certificate, set clientCert and clientKey";
            return Self::Reset(format!("{text}; {cure}"));
        }
        Self::Reset(text)
    }
}

impl From<Excess> for Failure {
    fn from(excess: Excess) -> Self {
        match excess {
            Excess::Size => Self::TooLarge,
            Excess::Budget => Self::Starved,
        }
    }
}
