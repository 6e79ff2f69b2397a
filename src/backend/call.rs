//! What goes to a webhook, and what comes back.

use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST,
    LOCATION, PROXY_AUTHORIZATION, RETRY_AFTER, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response};

use crate::admission::Envelope;
use crate::policy::waits::Timeout;

#[derive(Clone, Default)]
pub struct Call {
    pub method: Method,
    /// The path on the webhook, with the query.
    pub path: String,
    /// As the caller sent them.
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// A call, with what the guard has read of it.
pub struct Payload {
    pub call: Call,
    /// None for a ConversionReview, which may share the webhook's Service and is only relayed.
    pub envelope: Option<Envelope>,
    pub timeout: Timeout,
}

/// Ready to relay: nothing in it belongs to the webhook's connection.
pub type Answer = Response<Bytes>;

/// An answer's headers, without the hop-by-hop ones. Memory is bounded however many there are.
#[derive(Default)]
pub(super) struct RelayedHeaders {
    pub kept: HeaderMap,
    bytes: usize,
}

const MAX_HEADERS: usize = 1024;
const MAX_HEADER_BYTES: usize = 64 * 1024;

impl Call {
    /// Without `Accept-Encoding`, the webhook answers in a form that the guard can read.
    pub fn onward_headers(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.headers.iter().filter(|(name, _)| {
            !is_hop_by_hop(name) && !matches!(**name, HOST | EXPECT | ACCEPT_ENCODING)
        })
    }

    /// A copy for keeping. Header values point into the connection's buffer, and would pin it.
    pub fn detached(&self, body: Bytes) -> Self {
        let copy = |(name, value): (&HeaderName, &HeaderValue)| {
            Some((name.clone(), HeaderValue::from_bytes(value.as_bytes()).ok()?))
        };
        let headers = self.onward_headers().filter_map(copy).collect();
        Self { method: self.method.clone(), path: self.path.clone(), headers, body }
    }
}

impl RelayedHeaders {
    pub fn add(&mut self, name: HeaderName, value: HeaderValue) {
        if is_hop_by_hop(&name) {
            return;
        }
        let bytes = self.bytes + name.as_str().len() + value.len();
        let has_room = self.kept.len() < MAX_HEADERS && bytes <= MAX_HEADER_BYTES;
        // The first of each of these changes how the apiserver reads the answer.
        let decides = || {
            matches!(name, CONTENT_TYPE | CONTENT_ENCODING | LOCATION | RETRY_AFTER)
                && !self.kept.contains_key(&name)
        };
        if has_room || decides() {
            self.kept.append(name, value);
            self.bytes = bytes;
        }
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    let is_framing = matches!(*name, CONTENT_LENGTH | TE | TRAILER | TRANSFER_ENCODING);
    is_framing
        || matches!(*name, CONNECTION | UPGRADE | PROXY_AUTHORIZATION)
        || name == "keep-alive"
}
