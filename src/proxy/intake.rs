//! From an HTTP request to a review that knows its route, its class and its deadline.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, EXPECT, HOST, PROXY_AUTHORIZATION, TE, TRAILER,
    TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, Method, Request};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

use super::Proxy;
use super::crowd::Turn;
use super::refusal::Refusal;
use super::router::Way;
use super::waits::Timeout;
use crate::admission::{Envelope, NotAReview};
use crate::backend::Call;
use crate::capacity::{self, Lane, Lease, Unread};
use crate::policy::Criticality;
use crate::telemetry::Outcome;

pub type Arrival = (Request<Incoming>, Turn);

pub struct Routed {
    turn: Turn,
    proxy: Arc<Proxy>,
    /// None for the canary.
    way: Option<Way>,
    call: Call,
    body: Incoming,
    timeout: Timeout,
    started: Instant,
}

pub enum Job {
    Review(Box<Pending>),
    Canary(Envelope),
}

/// A request that is waiting for its answer. It is counted when dropped, so a cancelled one counts too.
pub struct Pending {
    pub proxy: Arc<Proxy>,
    pub way: Way,
    pub call: Call,
    /// None for a ConversionReview, which may share the webhook's Service and is only relayed.
    pub envelope: Option<Envelope>,
    pub criticality: Option<Criticality>,
    pub timeout: Timeout,
    pub started: Instant,
    pub outcome: Outcome,
    slot: Option<Lease>,
    _turn: Turn,
}

pub fn route(proxy: &Arc<Proxy>, (request, turn): Arrival) -> Result<Routed, Refusal> {
    let (mut head, body) = request.into_parts();
    let (path, query) = (head.uri.path(), head.uri.query());
    let is_canary = proxy.canary_path.load().as_deref().is_some_and(|canary| canary == path);
    let found = if is_canary {
        None
    } else {
        Some(proxy.router.find(path).ok_or_else(|| Refusal::NoRoute(path.to_owned()))?)
    };

    // A clientConfig with no path sends `/`, which must not turn the webhook's /validate into /validate/.
    let join = |(way, rest): &(Way, &str)| {
        [way.route.webhook.path.as_str(), if *rest == "/" { "" } else { rest }].concat()
    };
    let mut onward = found.as_ref().map(join).unwrap_or_default();
    if onward.is_empty() {
        onward.push('/');
    }
    onward.extend(query.into_iter().flat_map(|query| ["?", query]));
    remove_hop_by_hop(&mut head.headers);
    // Without Accept-Encoding the webhook answers in a form that the guard can read.
    for name in [HOST, EXPECT, ACCEPT_ENCODING] {
        head.headers.remove(name);
    }
    Ok(Routed {
        turn,
        proxy: proxy.clone(),
        way: found.map(|(way, _)| way),
        call: Call {
            method: Method::POST,
            path: onward,
            headers: head.headers,
            body: Bytes::new(),
        },
        body,
        timeout: Timeout::from_query(query),
        started: Instant::now(),
    })
}

pub async fn read(routed: Routed) -> Result<Job, Refusal> {
    let Routed { mut turn, proxy, way, mut call, body, timeout, started } = routed;
    let capacity = &proxy.capacity;
    let classify = |envelope: &Envelope| way.as_ref()?.rules.classify(envelope);
    let payer = |start: &[u8]| {
        &capacity.bytes[Lane::of(Envelope::peek(start).and_then(|envelope| classify(&envelope)))]
    };
    call.body = match timeout_at(
        started + timeout.whole(),
        capacity::collect(body, capacity.max_body, payer),
    )
    .await
    {
        Ok(Ok(body)) => body,
        Ok(Err(Unread::TooLarge)) => return Err(Refusal::TooLarge(capacity.max_body)),
        Ok(Err(Unread::Broken(_))) => return Err(Refusal::Broken),
        Ok(Err(Unread::OverBudget(..))) => {
            way.inspect(|way| {
                way.backend.metrics.count_request(false, Outcome::Failed, started.elapsed())
            });
            return Err(Refusal::Overloaded);
        }
        Err(_) => return Err(Refusal::Stalled(timeout.whole())),
    };
    let Some(way) = way else { return Ok(Job::Canary(Envelope::read(&call.body)?)) };
    let envelope = match Envelope::read(&call.body) {
        Err(NotAReview::Conversion) => None,
        read => Some(read?),
    };
    let criticality = envelope.as_ref().and_then(|envelope| way.rules.classify(envelope));
    turn.arrived();
    Ok(Job::Review(Box::new(Pending {
        proxy,
        way,
        call,
        envelope,
        criticality,
        timeout,
        started,
        outcome: Outcome::Failed,
        slot: None,
        _turn: turn,
    })))
}

/// Sheds at once rather than queueing. Being busy is not the webhook's failure, so it bypasses nothing.
pub fn reserve(mut job: Job) -> Result<Job, Refusal> {
    if let Job::Review(pending) = &mut job {
        let backend = &pending.way.backend;
        pending.slot = backend.reserve(Lane::of(pending.criticality));
        let is_answered_at_once = || pending.criticality.is_some() && backend.outage().is_some();
        if pending.slot.is_none() && !is_answered_at_once() {
            return Err(Refusal::Overloaded);
        }
    }
    Ok(job)
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    for name in
        [CONNECTION, CONTENT_LENGTH, TE, TRAILER, TRANSFER_ENCODING, UPGRADE, PROXY_AUTHORIZATION]
    {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.way.backend.metrics.count_request(
            self.criticality.is_some(),
            self.outcome,
            self.started.elapsed(),
        );
    }
}
