//! The admin endpoints.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::{Guard, gauges};
use crate::admission::reply;

const HEAD_LIMIT: Duration = Duration::from_secs(5);
const CONNECTION_LIMIT: Duration = Duration::from_secs(60);

pub async fn serve(guard: Arc<Guard>, listener: TcpListener) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let (guard, is_local) = (guard.clone(), peer.ip().to_canonical().is_loopback());
        let service = hyper::service::service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(
                &guard,
                request.method(),
                request.uri().path(),
                is_local,
            )))
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_LIMIT)
            .keep_alive(false)
            .max_buf_size(16 * 1024);
        tokio::spawn(tokio::time::timeout(
            CONNECTION_LIMIT,
            builder.serve_connection(TokioIo::new(stream), service),
        ));
    }
}

fn answer(guard: &Guard, method: &Method, path: &str, is_local: bool) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const JSON: &str = "application/json";
    let refuse = |status, message: &str| (status, JSON, reply::status(status, message));
    let encoded = |content_type, body: Result<String, String>| match body {
        Ok(body) => (StatusCode::OK, content_type, body.into()),
        Err(why) => refuse(StatusCode::INTERNAL_SERVER_ERROR, &why),
    };
    let (status, content_type, body) = match path {
        _ if method != Method::GET && method != Method::HEAD => {
            refuse(StatusCode::METHOD_NOT_ALLOWED, "the admin port answers only GET")
        }
        "/readyz" if !guard.is_ready() => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting or draining\n".into())
        }
        "/livez" | "/readyz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/metrics" => {
            encoded(prometheus::TEXT_FORMAT, metrics(guard).map_err(|error| error.to_string()))
        }
        // These name users and objects.
        "/status" | "/bypasses" if !is_local => refuse(
            StatusCode::FORBIDDEN,
            "this is for loopback peers only; use `kubectl exec … -- webhook-guard status`, or a port-forward",
        ),
        "/status" => {
            encoded(JSON, serde_json::to_string(&guard.status()).map_err(|error| error.to_string()))
        }
        "/bypasses" => encoded(
            JSON,
            serde_json::to_string(&guard.proxy.ledger.list()).map_err(|error| error.to_string()),
        ),
        _ => refuse(
            StatusCode::NOT_FOUND,
            "the admin port has /metrics, /livez, /readyz, /status and /bypasses",
        ),
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn metrics(guard: &Guard) -> prometheus::Result<String> {
    let mut families = guard.proxy.metrics.gather();
    families.extend(gauges::gather(&guard.status())?);
    prometheus::TextEncoder::new().encode_to_string(&families)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::File;
    use crate::proxy::Proxy;
    use crate::telemetry::Metrics;

    #[test]
    fn only_loopback_peers_see_users_and_objects() {
        let guard = Guard {
            proxy: Arc::new(Proxy::new(&File::default(), Metrics::new().unwrap())),
            listen: File::default().listen.0,
            is_listening: true.into(),
            config_problems: Default::default(),
            findings: Default::default(),
            cluster: None,
        };
        let statuses = |is_local| {
            ["/status", "/bypasses", "/metrics", "/readyz"]
                .map(|path| answer(&guard, &Method::GET, path, is_local).status().as_u16())
        };
        assert_eq!(statuses(true), [200; 4]);
        assert_eq!(statuses(false), [403, 403, 200, 200]);
    }
}
