//! What a route is, whether a file or a cluster described it. No I/O.

use std::sync::Arc;
use std::time::Duration;

use super::{SideEffects, Target};
use crate::admission::Phase;
use crate::policy::Rules;
use crate::policy::waits::Waits;
use crate::route_name::RouteName;
use crate::trust::{Bundle, Identity, Problem};

/// One webhook, and the paths on the guard's port that lead to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub name: RouteName,
    /// Empty where the webhook is only observed.
    pub mounts: Vec<Mount>,
    pub webhook: Webhook,
    pub phase: Option<Phase>,
    pub waits: Waits,
    pub side_effects: SideEffects,
    pub probe: Probe,
}

/// A path prefix on the guard's port, and what is critical behind it.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// Without a trailing slash, so the root is empty.
    pub prefix: String,
    pub rules: Arc<Rules>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Webhook {
    pub target: Target,
    /// For the Host header.
    pub authority: String,
    pub path: String,
    pub server_name: String,
    pub bundle: Result<Bundle, Problem>,
    pub identity: Option<Identity>,
    pub offer_http2: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub interval: Duration,
    pub path: Option<String>,
    /// Also finds out, at an unused path, whether the webhook wants credentials that the guard lacks.
    pub checks_auth: bool,
}

impl Default for Probe {
    fn default() -> Self {
        Self { interval: Duration::from_secs(2), path: None, checks_auth: false }
    }
}
