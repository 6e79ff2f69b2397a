//! From an HTTP request to a review that knows its route, its class and its deadline.

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout_at};

use super::Proxy;
use super::limiter::RequestPermit;
use super::refusal::Refusal;
use super::router::RouteMatch;
use crate::admission::reply;
use crate::admission::{Envelope, NotAReview};
use crate::backend::body::{BodyBuffer, Excess};
use crate::backend::{Call, Lane, Payload};
use crate::policy::Criticality;
use crate::policy::waits::Timeout;
use crate::telemetry::Outcome;

pub type Accepted = (Request<Incoming>, RequestPermit);

pub enum Job {
    Webhook(Box<Pending>),
    /// A test request that shows that the guard is reached. Holds the answer to send.
    Canary(Bytes),
}

/// A request that is waiting for its answer. It is counted when dropped, so a cancelled one counts too.
pub struct Pending {
    pub proxy: Arc<Proxy>,
    pub matched: RouteMatch,
    /// Shared with a call that outlives this request.
    pub payload: Arc<Payload>,
    pub criticality: Option<Criticality>,
    pub started: Instant,
    pub outcome: Outcome,
    _permit: RequestPermit,
}

pub async fn read(proxy: Arc<Proxy>, (request, mut permit): Accepted) -> Result<Job, Refusal> {
    let (head, body) = request.into_parts();
    let started = Instant::now();
    let path = head.uri.path();
    let timeout = Timeout::from_query(head.uri.query());
    if proxy.canary_path.as_deref() == Some(path) {
        let body = read_body(&proxy, body, None, started, timeout).await?;
        return Ok(Job::Canary(reply::canary(&Envelope::read(&body)?, &body)));
    }
    // Find the route before reading the body, so that a wrong path costs nothing.
    let (matched, rest) = proxy.router.find(path).ok_or_else(|| Refusal::NoRoute(path.into()))?;
    let path = onward_path(&matched.route.webhook.path, rest, head.uri.query());
    let body = read_body(&proxy, body, Some(&matched), started, timeout).await?;
    let envelope = match Envelope::read(&body) {
        Err(NotAReview::Conversion) => None,
        read => Some(read?),
    };
    permit.arrived();
    let call = Call { method: head.method, path, headers: head.headers, body };
    Ok(Job::Webhook(Box::new(Pending {
        criticality: envelope.as_ref().and_then(|envelope| matched.rules.classify(envelope)),
        proxy,
        matched,
        payload: Arc::new(Payload { call, envelope, timeout }),
        started,
        outcome: Outcome::Failed,
        _permit: permit,
    })))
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

/// A large body is charged to the lane that its first bytes suggest.
async fn read_body(
    proxy: &Proxy,
    mut body: Incoming,
    matched: Option<&RouteMatch>,
    started: Instant,
    timeout: Timeout,
) -> Result<Bytes, Refusal> {
    let too_large = || Refusal::TooLarge(proxy.capacity.max_body);
    let lane_of = |start: &[u8]| {
        Lane::of(Envelope::peek(start).and_then(|envelope| matched?.rules.classify(&envelope)))
    };
    let mut buffer =
        BodyBuffer::new(body.size_hint().exact(), &proxy.capacity).map_err(|_| too_large())?;
    let reading = async {
        while let Some(frame) = body.frame().await {
            let Ok(chunk) = frame.map_err(|_| Refusal::Broken)?.into_data() else { continue };
            if buffer.is_complete_with(&chunk) {
                return Ok(chunk);
            }
            match buffer.push(&chunk, lane_of) {
                Ok(()) => {}
                Err(Excess::Size) => return Err(too_large()),
                Err(Excess::Budget) => break,
            }
        }
        let lane = buffer.lane.unwrap_or(Lane::Ordinary);
        buffer.finish().map_err(|_| {
            if let Some(RouteMatch { backend, .. }) = matched {
                let is_critical = lane != Lane::Ordinary;
                backend.metrics().count_request(is_critical, Outcome::Failed, started.elapsed());
                backend.record_shed(lane);
            }
            Refusal::Overloaded
        })
    };
    timeout_at(started + timeout.whole(), reading)
        .await
        .unwrap_or(Err(Refusal::Stalled(timeout.whole())))
}

impl Drop for Pending {
    fn drop(&mut self) {
        // The guard's own writes to the record would otherwise keep the alert on bypasses firing.
        if self
            .payload
            .envelope
            .as_ref()
            .is_some_and(|envelope| self.proxy.bypasses.is_own_write(envelope))
        {
            return;
        }
        let is_critical = self.criticality.is_some();
        let took = self.started.elapsed();
        self.matched.backend.metrics().count_request(is_critical, self.outcome, took);
    }
}
