//! Whether the guard itself can call a webhook, as the controller needs to know it.

use std::time::Instant;

use super::Failure;
use super::endpoint::Endpoint;
use super::health::Rank;
use super::probe::{AuthRejection, ProbeResult};
use crate::telemetry::Reason;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reachability {
    #[default]
    Unprobed,
    /// A TLS handshake succeeds with at least one endpoint.
    Reaches {
        /// What is wrong even though the handshake succeeds.
        trouble: Option<String>,
        /// Calls that no tenant can make have failed at every endpoint.
        is_down: bool,
        /// When it last gave a verdict, unless such a call has failed since.
        verdict_at: Option<Instant>,
        has_failed_calls: bool,
    },
    Rejected(AuthRejection),
    /// No endpoint gives it a connection and a handshake.
    Fails {
        why: String,
        reason: Reason,
        /// Every endpoint has failed a probe that began then or later.
        since: Instant,
        has_ever_reached: bool,
        /// The webhook is alive, and demands a client certificate.
        wants_certificate: bool,
    },
}

impl Reachability {
    pub(super) fn of(endpoints: &[std::sync::Arc<Endpoint>], has_ever_reached: bool) -> Self {
        let mut reached = Vec::new();
        let mut trouble = None;
        let mut failed = Vec::new();
        for endpoint in endpoints {
            let Some(ProbeResult { failure, started, rejection_status }) =
                endpoint.last_probe.lock().clone()
            else {
                continue;
            };
            let is_down = endpoint.rank() == Rank::Down;
            let cause = failure
                .clone()
                .or_else(|| if is_down { endpoint.cause.lock().clone() } else { None });
            match failure {
                None | Some(Failure::Probe { .. }) => {
                    let real = match &cause {
                        Some(Failure::Status { status, .. }) => AuthRejection::status_in(*status),
                        _ => None,
                    };
                    let is_real = real.is_some() && rejection_status.is_none();
                    reached.push(
                        rejection_status.or(real).map(|status| AuthRejection { status, is_real }),
                    );
                }
                Some(failure) => failed.push((failure, started)),
            }
            trouble = trouble.or(cause);
        }
        match failed.iter().min_by_key(|(_, started)| started) {
            _ if reached.contains(&None) => {
                let verdicts =
                    endpoints.iter().filter_map(|endpoint| endpoint.health.lock().last_verdict());
                Self::Reaches {
                    trouble: trouble.map(|trouble| trouble.to_string()),
                    is_down: endpoints.iter().all(|endpoint| endpoint.rank() == Rank::Down),
                    verdict_at: verdicts.max(),
                    has_failed_calls: endpoints
                        .iter()
                        .any(|endpoint| endpoint.health.lock().has_failed_calls()),
                }
            }
            _ if let Some(Some(refusal)) = reached.first() => Self::Rejected(*refusal),
            Some((_, since)) if failed.len() == endpoints.len() => {
                let why = failed[0].0.to_string();
                let reason = failed[0].0.reason();
                let wants_certificate = failed
                    .iter()
                    .all(|(failure, _)| matches!(failure, Failure::ClientCertificate(_)));
                Self::Fails { why, reason, since: *since, has_ever_reached, wants_certificate }
            }
            _ => Self::Unprobed,
        }
    }
}
