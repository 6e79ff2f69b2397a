//! The handshakes that show whether the apiserver can call a server, and their results.

use std::fmt;
use std::net::SocketAddr;

use super::Endpoint;
use crate::trust::Assessment;

/// One handshake. Entries that share a server and a bundle share their dials.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dial {
    pub place: Place,
    pub server_name: String,
    pub ca_bundle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Host(String, u16),
    ClusterIp(SocketAddr),
    Endpoint(Endpoint),
}

#[derive(Clone, Debug)]
pub enum DialResult {
    Served(Assessment),
    /// The apiserver's call would fail too.
    Down(String),
    /// The apiserver's call would fail too, and only at its timeout.
    Hung(String),
    /// It was refused, but the apiserver may go another way.
    Refused(String),
    /// Nothing that happened here says what the apiserver would see.
    Unknown(String),
}

impl Place {
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Host(host, _) => super::is_loopback(host),
            Self::ClusterIp(address) | Self::Endpoint(Endpoint { address, .. }) => {
                address.ip().is_loopback()
            }
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::ClusterIp(address) => write!(f, "ClusterIP {address}"),
            Self::Endpoint(Endpoint { address, pod: Some((_, pod)) }) => {
                write!(f, "pod {pod} ({address})")
            }
            Self::Endpoint(Endpoint { address, .. }) => write!(f, "endpoint {address}"),
        }
    }
}
