//! One connection from the apiserver: its handshake, and when to give up on it.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, Interval, interval_at, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::io::InspectReader;
use tower::ServiceExt;

use super::limiter::Activity;
use super::poll_on_wake::poll_on_wake;
use super::read_ahead::ReadAhead;
use super::{Proxy, stack};
use crate::telemetry::Throttle;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 32 * 1024;
const TICK: Duration = Duration::from_secs(5);
/// How long a request's head may take once it has begun. hyper's own timer would count idle time
/// too.
const STALLED_TICKS: u32 = 2;
/// Longer than the apiserver's 90 s, so that the apiserver closes first. It does not retry a call
/// on a connection that the guard closes.
const IDLE_TICKS: u32 = 24;

pub(super) async fn serve(
    proxy: Arc<Proxy>,
    mut stream: TcpStream,
    mut closing: watch::Receiver<bool>,
) {
    let (Ok(peer), Ok(())) = (stream.peer_addr(), stream.set_nodelay(true)) else { return };
    let permit = proxy.limiter.admit();
    let (reader, writer) = stream.split();
    let stream = tokio::io::join(ReadAhead::new(reader), writer);
    // Activity is tracked below TLS, so that half a TLS record counts too.
    let stream =
        InspectReader::new(stream, |_| permit.activity.has_stray_bytes.store(true, Relaxed));
    let handshaken = tokio::select! {
        // Boxed, so that an open connection does not carry a handshake's state.
        handshaken = timeout(HANDSHAKE_LIMIT, Box::pin(handshake(&proxy, stream, peer))) => handshaken,
        () = async { drop(closing.wait_for(|is_closing| *is_closing).await) } => return,
        () = permit.activity.evicted.notified() => return,
    };
    let Ok(Some(stream)) = handshaken else { return };

    let stack = stack::build(&proxy);
    let service = hyper::service::service_fn(|request| {
        stack.clone().oneshot((request, permit.begin_request()))
    });
    let (_, tls) = stream.get_ref();
    // A head may have begun in the handshake's last packet.
    permit.activity.has_stray_bytes.store(!tls.wants_read(), Relaxed);
    let is_http2 = tls.alpn_protocol() == Some(b"h2");
    let watchdog = Watchdog::new(&permit.activity, closing, is_http2);
    if is_http2 {
        // More streams than ordinary requests may hold, so that a critical one always finds room.
        let streams = u32::try_from(proxy.capacity.max_in_flight * 4).unwrap_or(u32::MAX).max(256);
        let connection = http2::Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .max_concurrent_streams(streams)
            .max_header_list_size(MAX_HEAD as u32)
            .serve_connection(TokioIo::new(stream), service);
        Box::pin(watchdog.watch(connection, |open| open.graceful_shutdown())).await;
    } else {
        let connection = http1::Builder::new()
            .auto_date_header(false)
            .header_read_timeout(None)
            .max_buf_size(MAX_HEAD)
            .serve_connection(TokioIo::new(stream), service);
        Box::pin(watchdog.watch(connection, |open| open.graceful_shutdown())).await;
    }
}

/// Decides when a connection has to end.
struct Watchdog<'a> {
    activity: &'a Activity,
    closing: watch::Receiver<bool>,
    /// HTTP/2 sends pings and settings between requests, so bytes outside a request do not mean a
    /// stall.
    is_http2: bool,
    ticks: Interval,
    idle_ticks: u32,
    stalled_ticks: u32,
    is_finishing: bool,
}

enum Shutdown {
    /// Answer what has been asked, then close.
    Graceful,
    Abort,
}

impl<'a> Watchdog<'a> {
    fn new(activity: &'a Activity, closing: watch::Receiver<bool>, is_http2: bool) -> Self {
        let ticks = interval_at(Instant::now() + TICK, TICK);
        Self {
            activity,
            closing,
            is_http2,
            ticks,
            idle_ticks: 0,
            stalled_ticks: 0,
            is_finishing: false,
        }
    }

    async fn watch<C: Future>(mut self, connection: C, finish: fn(Pin<&mut C>)) {
        let mut connection = pin!(connection);
        loop {
            let shutdown = pin!(self.next_shutdown());
            let shutdown = tokio::select! {
                biased;
                shutdown = poll_on_wake(shutdown) => shutdown,
                _ = poll_on_wake(connection.as_mut()) => return,
            };
            match shutdown {
                Shutdown::Graceful => finish(connection.as_mut()),
                Shutdown::Abort => return,
            }
        }
    }

    async fn next_shutdown(&mut self) -> Shutdown {
        loop {
            tokio::select! {
                () = self.activity.evicted.notified() => return Shutdown::Abort,
                _ = self.closing.changed(), if !self.is_finishing => break,
                _ = self.ticks.tick() => {}
            }
            let is_quiet = self.activity.take_quiet();
            let is_stalled =
                is_quiet && !self.is_http2 && self.activity.has_stray_bytes.load(Relaxed);
            self.idle_ticks = if is_quiet { self.idle_ticks + 1 } else { 0 };
            self.stalled_ticks = if is_stalled { self.stalled_ticks + 1 } else { 0 };
            if self.stalled_ticks > STALLED_TICKS || self.idle_ticks > IDLE_TICKS {
                return Shutdown::Abort;
            }
            if self.idle_ticks == IDLE_TICKS {
                break;
            }
        }
        self.is_finishing = true;
        Shutdown::Graceful
    }
}

async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
    proxy: &Proxy,
    stream: S,
    peer: SocketAddr,
) -> Option<TlsStream<S>> {
    static LINES: Mutex<Throttle> = Mutex::new(Throttle::new(2, Duration::from_secs(60)));
    let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await.ok()?;
    let handshaken = hello.into_stream(proxy.serving.config_for_handshake().await?).await;
    if let Err(error) = &handshaken
        && error.kind() == io::ErrorKind::InvalidData
        && LINES.lock().allows(std::time::Instant::now())
    {
        tracing::warn!(%peer, %error, "a TLS handshake failed; BadCertificate means that the caller's caBundle does not trust the guard");
    }
    handshaken.ok()
}
