//! A route's webhook, as `/status` shows it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Failure;
use super::endpoint::Endpoint;
use super::health::Rank;
use crate::model::Place;
use crate::route_name::RouteName;
use crate::text::printable;
use crate::trust::TrustStatus;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackendStatus {
    pub name: RouteName,
    pub webhook: String,
    pub healthy: bool,
    pub since: Timestamp,
    /// Why it is down.
    pub cause: Option<String>,
    pub certificate: TrustStatus,
    #[serde(default)]
    pub endpoints: Vec<EndpointStatus>,
    /// `null` where no `maxWait` is set.
    pub max_wait_seconds: Option<f64>,
    /// The last such case, if it was within the past hour.
    pub cut_short: Option<CutShort>,
}

/// A request was bypassed, and the webhook then gave its verdict within its own timeout.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CutShort {
    pub at: Timestamp,
    pub waited_seconds: f64,
    pub took_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointStatus {
    pub address: String,
    pub pod: Option<String>,
    pub healthy: bool,
    /// Why it is down.
    pub cause: Option<String>,
}

impl From<&Endpoint> for EndpointStatus {
    fn from(endpoint: &Endpoint) -> Self {
        let (address, pod) = match &endpoint.peer().place {
            Ok(Place::Endpoint(ready)) => (ready.address.to_string(), ready.pod.as_ref()),
            Ok(Place::ClusterIp(address)) => (address.to_string(), None),
            Ok(host) => (printable(&host.to_string()).into_owned(), None),
            Err(_) => ("none".into(), None),
        };
        let healthy = endpoint.rank() != Rank::Down;
        let cause =
            if healthy { None } else { endpoint.cause.lock().as_ref().map(Failure::to_string) };
        Self { address, pod: pod.map(|(_, name)| printable(name).into_owned()), healthy, cause }
    }
}
