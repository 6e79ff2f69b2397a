//! Who did what to which object: all that a trace may say about a request.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::admission::{Envelope, Operation};
use crate::backend::{Call, Lane};
use crate::route_name::RouteName;
use crate::text::excerpt;

/// A request on its way through a route.
#[derive(Clone, Copy)]
pub struct AuditedRequest<'a> {
    pub route: &'a RouteName,
    pub envelope: &'a Envelope,
    pub call: &'a Call,
    pub lane: Lane,
}

/// Every field is printable and bounded.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub route: RouteName,
    /// On the webhook. One static route may lead to a mutating and a validating path.
    pub path: String,
    pub user: String,
    pub operation: Operation,
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

pub(super) const MAX_NAME: usize = 253;
pub(super) const MAX_TEXT: usize = 512;

impl AuditedRequest<'_> {
    pub(super) fn subject(&self, name: &str) -> Subject {
        Subject {
            route: self.route.clone(),
            path: excerpt(self.path(), MAX_NAME),
            user: excerpt(&self.envelope.user, MAX_NAME),
            operation: self.envelope.operation,
            resource: excerpt(&self.envelope.resource, MAX_NAME),
            namespace: excerpt(&self.envelope.namespace, 63),
            name: excerpt(name, MAX_NAME),
        }
    }

    pub(super) fn path(&self) -> &str {
        self.call.path.split('?').next().unwrap_or_default()
    }
}

/// All that a trace says of a denial, whose text may quote the object.
pub(super) fn denial_note(entry: &str, code: i32) -> String {
    // The apiserver raises any lower code to this one.
    format!("{} answered with code {}", excerpt(entry, MAX_NAME), code.max(400))
}

impl Subject {
    pub fn webhook(&self) -> &str {
        self.route.configuration()
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {} {}{slash}{}", self.operation, self.resource, self.namespace, self.name)
    }
}
