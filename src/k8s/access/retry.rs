//! Tries a call again where kubectl would.
//!
//! kube's `RetryPolicy` would repeat a write after any 503 or 504, and never a read that was cut off.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Method, Request, Response, StatusCode};
use kube::Client;
use kube::client::Body;

use crate::k8s::deadline::back_off;

const RETRIES: usize = 10;
/// The longest that one call may pause in total.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn retrying(client: Client) -> Client {
    let service = tower::service_fn(move |request: Request<Body>| {
        let client = client.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await?;
            let mut pauses = Vec::new();
            loop {
                let result =
                    client.send(Request::from_parts(head.clone(), body.clone().into())).await;
                let is_allowed = |pause: &Duration| {
                    pauses.len() < RETRIES && *pause <= PATIENCE - pauses.iter().sum::<Duration>()
                };
                let Some(pause) = pause(&head.method, &result).filter(is_allowed) else {
                    return result;
                };
                pauses.push(pause);
                back_off(pause).await;
            }
        }
    });
    Client::new(service, "default")
}

fn pause(method: &Method, result: &kube::Result<Response<Body>>) -> Option<Duration> {
    match result {
        Ok(response) => {
            let is_temporary = response.status() == StatusCode::TOO_MANY_REQUESTS
                || response.status().is_server_error();
            if !is_temporary {
                return None;
            }
            let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
            seconds.trim().parse().ok().map(Duration::from_secs)
        }
        // A write may have been made before its connection broke.
        Err(error) => {
            (method == Method::GET && was_cut_off(error)).then_some(Duration::from_secs(1))
        }
    }
}

fn was_cut_off(error: &kube::Error) -> bool {
    use std::error::Error;
    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
    let is_cut = |cause: &(dyn Error + 'static)| {
        cause.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_incomplete_message)
            || cause.downcast_ref::<std::io::Error>().is_some_and(|error| {
                let inner =
                    error.get_ref().and_then(|inner| inner.downcast_ref::<std::io::Error>());
                matches!(inner.unwrap_or(error).kind(), ConnectionReset | UnexpectedEof)
            })
    };
    std::iter::successors(error.source(), |&cause| cause.source()).any(is_cut)
}
