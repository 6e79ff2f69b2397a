//! From an HTTP request to a review that knows its route, its class and its deadline.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{Method, Request};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

use super::Proxy;
use super::crowd::Turn;
use super::refusal::Refusal;
use super::router::Way;
use super::waits::Timeout;
use crate::admission::{Envelope, NotAReview};
use crate::backend::Call;
use crate::body::{self, Excess, Unread};
use crate::capacity::{Lane, Lease};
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
    /// Shared with a call that outlives this request.
    pub question: Arc<Question>,
    pub criticality: Option<Criticality>,
    pub timeout: Timeout,
    pub started: Instant,
    pub outcome: Outcome,
    slot: Option<Lease>,
    _turn: Turn,
}

pub struct Question {
    pub call: Call,
    /// None for a ConversionReview, which may share the webhook's Service and is only relayed.
    pub envelope: Option<Envelope>,
}

pub fn route(proxy: &Arc<Proxy>, (request, turn): Arrival) -> Result<Routed, Refusal> {
    let (head, body) = request.into_parts();
    let (path, query) = (head.uri.path(), head.uri.query());
    let is_canary = proxy.canary_path.load().as_deref().is_some_and(|canary| canary == path);
    let found = if is_canary {
        None
    } else {
        Some(proxy.router.find(path).ok_or_else(|| Refusal::NoRoute(path.to_owned()))?)
    };

    let onward =
        found.as_ref().map(|(way, rest)| onward_path(&way.route.webhook.path, rest, query));
    Ok(Routed {
        turn,
        proxy: proxy.clone(),
        way: found.map(|(way, _)| way),
        call: Call {
            method: Method::POST,
            path: onward.unwrap_or_default(),
            headers: head.headers,
            body: Bytes::new(),
        },
        body,
        timeout: Timeout::from_query(query),
        started: Instant::now(),
    })
}

fn onward_path(base: &str, rest: &str, query: Option<&str>) -> String {
    let rest = match (base, rest) {
        ("", "") => "/",
        // A clientConfig with no path sends `/`, which must not turn /validate into /validate/.
        (_, "/") if !base.is_empty() => "",
        _ => rest,
    };
    [base, rest, query.map_or("", |_| "?"), query.unwrap_or_default()].concat()
}

pub async fn read(routed: Routed) -> Result<Job, Refusal> {
    let Routed { mut turn, proxy, way, mut call, body, timeout, started } = routed;
    let capacity = &proxy.capacity;
    let classify = |envelope: &Envelope| way.as_ref()?.rules.classify(envelope);
    let seems_critical = AtomicBool::new(false);
    let payer = |start: &[u8]| {
        let criticality = Envelope::peek(start).and_then(|envelope| classify(&envelope));
        seems_critical.store(criticality.is_some(), Relaxed);
        &capacity.bytes[Lane::of(criticality)]
    };
    call.body = match timeout_at(
        started + timeout.whole(),
        body::read(body, capacity.max_body, &capacity.spares, payer),
    )
    .await
    {
        Ok(Ok(body)) => body,
        Ok(Err(Unread::Excess(Excess::Size))) => return Err(Refusal::TooLarge(capacity.max_body)),
        Ok(Err(Unread::Broken)) => return Err(Refusal::Broken),
        Ok(Err(Unread::Excess(Excess::Budget))) => {
            if let Some(way) = way {
                let is_critical = seems_critical.load(Relaxed);
                way.backend.metrics.count_request(is_critical, Outcome::Failed, started.elapsed());
            }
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
        question: Arc::new(Question { call, envelope }),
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

impl Drop for Pending {
    fn drop(&mut self) {
        self.way.backend.metrics.count_request(
            self.criticality.is_some(),
            self.outcome,
            self.started.elapsed(),
        );
    }
}
