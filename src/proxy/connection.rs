//! One connection from the apiserver: its handshake, and when to give up on it.

use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, interval_at, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tower::ServiceExt;

use super::crowd::{Seat, Seated};
use super::read_ahead::ReadAhead;
use super::{Proxy, stack};
use crate::sync::Lock;
use crate::telemetry::Throttle;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 32 * 1024;
const TICK: Duration = Duration::from_secs(5);
/// For a request's head to arrive once it has begun. hyper's own timer would count idle time too.
const STALLED_TICKS: u32 = 2;
/// Longer than the apiserver's 90 s, so that it closes first: it does not retry if the guard does.
const IDLE_TICKS: u32 = 24;

pub(super) async fn serve(proxy: Arc<Proxy>, stream: TcpStream, closing: watch::Receiver<bool>) {
    let seated = proxy.crowd.enter();
    tokio::select! {
        biased;
        () = converse(&proxy, stream, &seated, closing) => {}
        () = seated.seat.evicted.notified() => {}
    }
}

async fn converse(
    proxy: &Arc<Proxy>,
    stream: TcpStream,
    seated: &Seated,
    mut closing: watch::Receiver<bool>,
) {
    let stream = tokio::select! {
        // Boxed, so that an open connection does not carry a handshake's state.
        shaken = timeout(HANDSHAKE_LIMIT, Box::pin(handshake(proxy, stream))) => shaken,
        () = async { drop(closing.wait_for(|is_closing| *is_closing).await) } => return,
    };
    let Ok(Some(stream)) = stream else { return };

    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().header_read_timeout(None).max_buf_size(MAX_HEAD);
    // More streams than ordinary requests may hold, so that a critical one always finds room.
    let streams = u32::try_from(proxy.capacity.max_in_flight * 4).unwrap_or(u32::MAX).max(256);
    builder.http2().max_concurrent_streams(streams).max_header_list_size(MAX_HEAD as u32);
    let builder = if is_http2 { builder.http2_only() } else { builder.http1_only() };

    let (seat, stack) = (&seated.seat, stack::build(proxy));
    let service = hyper::service::service_fn(|request| {
        stack.clone().oneshot((request, seated.begin_request()))
    });
    let mut connection = pin!(
        builder.serve_connection(TokioIo::new(Watched { stream, seat: seat.clone() }), service)
    );
    let mut ticks = interval_at(Instant::now() + TICK, TICK);
    let (mut idle, mut stalled, mut is_closing) = (0, 0, false);
    loop {
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = closing.changed(), if !is_closing => is_closing = true,
            _ = ticks.tick() => {
                let is_quiet = seat.is_quiet();
                idle = if is_quiet { idle + 1 } else { 0 };
                // HTTP/2 sends pings and settings between requests.
                stalled = if is_quiet && !is_http2 && seat.has_stray_bytes.load(Relaxed) { stalled + 1 } else { 0 };
                if stalled > STALLED_TICKS || idle > IDLE_TICKS {
                    return;
                }
                is_closing |= idle == IDLE_TICKS;
            }
        }
        if is_closing {
            connection.as_mut().graceful_shutdown();
        }
    }
}

async fn handshake(proxy: &Proxy, stream: TcpStream) -> Option<TlsStream<ReadAhead>> {
    static LINES: Mutex<Throttle> = Mutex::new(Throttle::new(2, Duration::from_secs(60)));
    let peer = stream.peer_addr().ok()?;
    stream.set_nodelay(true).ok()?;
    let hello =
        LazyConfigAcceptor::new(rustls::server::Acceptor::default(), ReadAhead::new(stream))
            .await
            .ok()?;
    let shaken = hello.into_stream(proxy.serving.config_for_handshake().await?).await;
    if let Err(error) = &shaken
        && error.kind() == io::ErrorKind::InvalidData
        && LINES.locked().allows(std::time::Instant::now())
    {
        tracing::warn!(%peer, %error, "a TLS handshake failed; BadCertificate means that the caller's caBundle does not trust the guard");
    }
    shaken.ok()
}

struct Watched {
    stream: TlsStream<ReadAhead>,
    seat: Arc<Seat>,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if read.is_ready() {
            self.seat.has_stray_bytes.store(true, Relaxed);
        }
        read
    }
}

crate::delegate_writes!(Watched, stream);
