//! The request path, top to bottom.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{ALLOW, CONNECTION};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use tower::{BoxError, Service, ServiceBuilder};

use super::intake::Accepted;
use super::refusal::Refusal;
use super::{Proxy, handler, intake};
use crate::admission::reply;

pub type Reply = Response<Full<Bytes>>;

/// tower's layers can fail to get ready, in principle. None of these does.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Unanswered(#[from] BoxError);

pub fn build(
    proxy: &Arc<Proxy>,
) -> impl Service<Accepted, Response = Reply, Error = Unanswered, Future: Send> + Clone + Send + use<>
{
    let answering = proxy.clone();
    let reading = proxy.clone();
    ServiceBuilder::new()
        // Outermost, so that whatever goes wrong below leaves as a Status that the apiserver shows.
        .map_result(move |result| Ok(finish(&answering, result)))
        .filter(require_post)
        // Capacity is taken after this step, because only the parsed review shows whether a request
        // is critical.
        .filter_async(move |request| intake::read(reading.clone(), request))
        .service_fn(handler::handle)
}

fn require_post((request, permit): Accepted) -> Result<Accepted, Refusal> {
    match request.method() {
        &Method::POST => Ok((request, permit)),
        other => Err(Refusal::Method(other.clone())),
    }
}

fn finish(proxy: &Proxy, result: Result<Response<Bytes>, BoxError>) -> Reply {
    let mut response = result.unwrap_or_else(|error| {
        let status = error.downcast_ref().map_or(StatusCode::SERVICE_UNAVAILABLE, Refusal::status);
        if status.is_client_error() {
            proxy.metrics.count_malformed();
        }
        let mut response = reply::response(status, reply::status(status, &error.to_string()));
        if status == StatusCode::METHOD_NOT_ALLOWED {
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
        }
        response
    });
    // Tell the apiserver to close the connection, because it does not retry a POST on one that
    // closes unexpectedly.
    if proxy.is_draining.load(Relaxed) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response.map(Full::new)
}
