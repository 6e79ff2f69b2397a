//! The ways in which a webhook fails a request.

use std::error::Error;
use std::io;
use std::time::Duration;

use http::StatusCode;
use rustls::AlertDescription;

use super::body::Excess;
use crate::admission::CallError;
use crate::telemetry::Reason;
use crate::trust::Problem;

/// Its text goes to logs and endpoints, so it holds nothing that the webhook sent.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot connect: {0}")]
    Connect(String),
    /// This is the guard's fault and not the webhook's, so it never causes a bypass.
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
    /// Separate from `Handshake`, because the apiserver's handshake might still succeed.
    #[error(
        "the TLS handshake failed: {0}; it may want a client certificate, or offer only CBC ciphers, which the guard's TLS library lacks though the apiserver may accept them"
    )]
    NothingInCommon(String),
    #[error(
        "it demands a client certificate, and the guard has none that it accepts ({0}); set clientCert and clientKey"
    )]
    ClientCertificate(String),
    /// `said` is the webhook's text. Only the client gets it, as it would without the guard.
    #[error("it answered HTTP {}", status.as_u16())]
    Status { status: StatusCode, said: String },
    #[error("it {what} the probe's GET {path}; check probe.path")]
    Probe { what: String, path: String },
    #[error("its answer is invalid: {0}")]
    Answer(#[from] CallError),
    #[error("its answer is too large")]
    TooLarge,
}

/// The alerts with which a server refuses a client's certificate. In TLS 1.3 they arrive after
/// the handshake seems to be over.
const CERTIFICATE_ALERTS: [AlertDescription; 4] = [
    AlertDescription::CertificateRequired,
    AlertDescription::BadCertificate,
    AlertDescription::UnknownCA,
    AlertDescription::CertificateExpired,
];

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

    /// For an error on an open connection.
    pub(super) fn from_transport(error: &(dyn Error + 'static)) -> Self {
        let text = crate::text::causes(error);
        match received_alert(error) {
            Some(alert) if CERTIFICATE_ALERTS.contains(&alert) => Self::ClientCertificate(text),
            Some(_) => Self::reset_by_alert(&text),
            None => Self::Reset(text),
        }
    }

    /// Once a connection is open, h2 keeps only the kind and the text of an I/O error. The
    /// `rustls::Error` is lost, so over HTTP/2 an alert has to be recognised by its text.
    pub(super) fn from_http2(error: &(dyn Error + 'static)) -> Self {
        if received_alert(error).is_some() {
            return Self::from_transport(error);
        }
        let text = crate::text::causes(error);
        let is_named = |alert| text.ends_with(&rustls::Error::AlertReceived(alert).to_string());
        if CERTIFICATE_ALERTS.into_iter().any(is_named) {
            Self::ClientCertificate(text)
        } else if text.contains("fatal alert") {
            Self::reset_by_alert(&text)
        } else {
            Self::Reset(text)
        }
    }

    fn reset_by_alert(text: &str) -> Self {
        let cure = "if it wants a client certificate, set clientCert and clientKey";
        Self::Reset(format!("{text}; {cure}"))
    }
}

/// The TLS alert from the peer that caused `error`, if there was one.
fn received_alert(error: &(dyn Error + 'static)) -> Option<AlertDescription> {
    if let Some(rustls::Error::AlertReceived(alert)) = error.downcast_ref() {
        return Some(*alert);
    }
    // The `source` of an `io::Error` skips the error that it wraps.
    match error.downcast_ref::<io::Error>() {
        Some(error) => received_alert(error.get_ref()?),
        None => received_alert(error.source()?),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("connection error")]
    struct Wrapped(#[source] io::Error);

    fn typed(alert: AlertDescription) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, rustls::Error::AlertReceived(alert))
    }

    /// What h2 makes of the same error.
    fn flattened(alert: AlertDescription) -> Wrapped {
        Wrapped(io::Error::new(io::ErrorKind::InvalidData, typed(alert).to_string()))
    }

    fn on_each_path(alert: AlertDescription) -> [Failure; 3] {
        [
            Failure::from_transport(&typed(alert)),
            Failure::from_http2(&Wrapped(typed(alert))),
            Failure::from_http2(&flattened(alert)),
        ]
    }

    #[test]
    fn a_refused_client_certificate_is_recognised_on_each_path() {
        for failure in CERTIFICATE_ALERTS.into_iter().flat_map(on_each_path) {
            assert!(matches!(failure, Failure::ClientCertificate(_)), "{failure:?}");
        }
    }

    #[test]
    fn any_other_alert_is_a_reset_with_a_hint() {
        for failure in on_each_path(AlertDescription::BadCertificateStatusResponse) {
            assert!(matches!(&failure, Failure::Reset(text) if text.ends_with("and clientKey")));
        }
    }

    #[test]
    fn outside_http2_the_text_of_an_alert_is_not_enough() {
        let failure = Failure::from_transport(&flattened(AlertDescription::UnknownCA));
        assert!(matches!(&failure, Failure::Reset(text) if text.ends_with("UnknownCA")));
    }
}
