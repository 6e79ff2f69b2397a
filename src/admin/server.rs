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
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;

use super::{Guard, gauges};
use crate::admission::reply;
use crate::task;

const HEAD_LIMIT: Duration = Duration::from_secs(5);
const CONNECTION_LIMIT: Duration = Duration::from_secs(60);
/// After a failed accept: out of descriptors, most likely.
const PAUSE: Duration = Duration::from_millis(50);

/// On the host's network, every process on the node is a loopback peer. So a guard that has a socket
/// shows users and objects only there.
pub async fn serve_port(guard: Arc<Guard>, listener: TcpListener, has_socket: bool) -> Infallible {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let is_trusted = !has_socket && peer.ip().to_canonical().is_loopback();
                serve_connection(guard.clone(), stream, is_trusted)
            }
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

/// Whoever may open the socket's file sees everything.
#[cfg(unix)]
pub async fn serve_socket(guard: Arc<Guard>, listener: tokio::net::UnixListener) -> Infallible {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => serve_connection(guard.clone(), stream, true),
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

fn serve_connection(
    guard: Arc<Guard>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_trusted: bool,
) {
    let service = hyper::service::service_fn(move |request| {
        let reply = answer(&guard, request.method(), request.uri().path(), is_trusted);
        std::future::ready(Ok::<_, Infallible>(reply))
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT)
        .keep_alive(false)
        .max_buf_size(16 * 1024);
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    tokio::spawn(tokio::time::timeout(CONNECTION_LIMIT, connection));
}

fn answer(guard: &Guard, method: &Method, path: &str, is_trusted: bool) -> Response<Full<Bytes>> {
    const TEXT: &str = "text/plain; charset=utf-8";
    const JSON: &str = "application/json";
    let refuse = |status, message: &str| (status, JSON, reply::status(status, message));
    let encoded = |content_type, body: Result<String, String>| match body {
        Ok(body) => (StatusCode::OK, content_type, body.into()),
        Err(why) => refuse(StatusCode::INTERNAL_SERVER_ERROR, &why),
    };
    let json =
        |body: serde_json::Result<String>| encoded(JSON, body.map_err(|error| error.to_string()));
    let (status, content_type, body) = match path {
        _ if method != Method::GET && method != Method::HEAD => {
            refuse(StatusCode::METHOD_NOT_ALLOWED, "the admin port answers only GET")
        }
        "/livez" if let Some(death) = task::DEATH.get() => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{death}\n").into())
        }
        "/readyz" if !guard.is_ready() => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, "starting or draining\n".into())
        }
        "/livez" | "/readyz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/metrics" => {
            encoded(prometheus::TEXT_FORMAT, metrics(guard).map_err(|error| error.to_string()))
        }
        // These name users and objects.
        "/status" | "/bypasses" if !is_trusted => refuse(
            StatusCode::FORBIDDEN,
            "this is only for the guard's own socket or, where it has none, for loopback peers; use `webhook-guard status --cluster`, or `kubectl exec … -- webhook-guard status`",
        ),
        "/status" => json(serde_json::to_string(&guard.status())),
        "/bypasses" => json(serde_json::to_string(&guard.proxy.bypasses.list())),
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
    fn only_trusted_peers_see_users_and_objects() {
        let guard = Guard {
            proxy: Arc::new(Proxy::new(&File::default(), Metrics::new().unwrap())),
            listen: File::default().listen.0,
            is_listening: true.into(),
            config_problems: Default::default(),
            findings: Default::default(),
            record: Default::default(),
            cluster: Default::default(),
        };
        let statuses = |is_trusted| {
            ["/status", "/bypasses", "/metrics", "/readyz"]
                .map(|path| answer(&guard, &Method::GET, path, is_trusted).status().as_u16())
        };
        assert_eq!(statuses(true), [200; 4]);
        assert_eq!(statuses(false), [403, 403, 200, 200]);
    }
}
