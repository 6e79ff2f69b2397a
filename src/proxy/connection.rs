//! One connection from the apiserver: its handshake, and when to give up on it.

use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, Interval, interval_at, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tower::ServiceExt;

use super::crowd::Seat;
use super::woken::when_woken;
use super::{Proxy, stack};
use crate::socket::Socket;
use crate::sync::Lock;
use crate::telemetry::Throttle;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 32 * 1024;
const TICK: Duration = Duration::from_secs(5);
/// For a request's head to arrive once it has begun. hyper's own timer would count idle time too.
const STALLED_TICKS: u32 = 2;
/// Longer than the apiserver's 90 s, so that it closes first: it does not retry if the guard does.
const IDLE_TICKS: u32 = 24;

pub(super) async fn serve(
    proxy: Arc<Proxy>,
    stream: TcpStream,
    mut closing: watch::Receiver<bool>,
) {
    let seated = proxy.crowd.enter();
    let shaken = tokio::select! {
        // Boxed, so that an open connection does not carry a handshake's state.
        shaken = timeout(HANDSHAKE_LIMIT, Box::pin(handshake(&proxy, stream))) => shaken,
        () = async { drop(closing.wait_for(|is_closing| *is_closing).await) } => return,
        () = seated.seat.evicted.notified() => return,
    };
    let Ok(Some(mut stream)) = shaken else { return };

    let stack = stack::build(&proxy);
    let service = hyper::service::service_fn(|request| {
        stack.clone().oneshot((request, seated.begin_request()))
    });
    let watchdog = Watchdog::new(&seated.seat, closing);
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        // More streams than ordinary requests may hold, so that a critical one always finds room.
        let streams = u32::try_from(proxy.capacity.max_in_flight * 4).unwrap_or(u32::MAX).max(256);
        let connection = http2::Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .max_concurrent_streams(streams)
            .max_header_list_size(MAX_HEAD as u32)
            .serve_connection(TokioIo::new(stream), service);
        Box::pin(watchdog.oversee(connection, |open| open.graceful_shutdown())).await;
    } else {
        // Not for HTTP/2, which sends pings and settings between requests.
        let (socket, tls) = stream.get_mut();
        // A head may have begun in the handshake's last packet.
        seated.seat.has_stray_bytes.store(!tls.wants_read(), Relaxed);
        socket.report_to(seated.seat.has_stray_bytes.clone());
        let connection = http1::Builder::new()
            .auto_date_header(false)
            .header_read_timeout(None)
            .max_buf_size(MAX_HEAD)
            .serve_connection(TokioIo::new(stream), service);
        Box::pin(watchdog.oversee(connection, |open| open.graceful_shutdown())).await;
    }
}

/// Decides when a connection has to end.
struct Watchdog<'a> {
    seat: &'a Seat,
    closing: watch::Receiver<bool>,
    ticks: Interval,
    idle_ticks: u32,
    stalled_ticks: u32,
    is_finishing: bool,
}

enum Order {
    /// Answer what has been asked, then close.
    Finish,
    Drop,
}

impl<'a> Watchdog<'a> {
    fn new(seat: &'a Seat, closing: watch::Receiver<bool>) -> Self {
        let ticks = interval_at(Instant::now() + TICK, TICK);
        Self { seat, closing, ticks, idle_ticks: 0, stalled_ticks: 0, is_finishing: false }
    }

    async fn oversee<C: Future>(mut self, connection: C, finish: fn(Pin<&mut C>)) {
        let mut connection = pin!(connection);
        loop {
            let order = pin!(self.next_order());
            let order = tokio::select! {
                biased;
                order = when_woken(order) => order,
                _ = when_woken(connection.as_mut()) => return,
            };
            match order {
                Order::Finish => finish(connection.as_mut()),
                Order::Drop => return,
            }
        }
    }

    async fn next_order(&mut self) -> Order {
        loop {
            tokio::select! {
                () = self.seat.evicted.notified() => return Order::Drop,
                _ = self.closing.changed(), if !self.is_finishing => break,
                _ = self.ticks.tick() => {}
            }
            let is_quiet = self.seat.take_quiet();
            let is_stalled = is_quiet && self.seat.has_stray_bytes.load(Relaxed);
            self.idle_ticks = if is_quiet { self.idle_ticks + 1 } else { 0 };
            self.stalled_ticks = if is_stalled { self.stalled_ticks + 1 } else { 0 };
            if self.stalled_ticks > STALLED_TICKS || self.idle_ticks > IDLE_TICKS {
                return Order::Drop;
            }
            if self.idle_ticks == IDLE_TICKS {
                break;
            }
        }
        self.is_finishing = true;
        Order::Finish
    }
}

async fn handshake(proxy: &Proxy, stream: TcpStream) -> Option<TlsStream<Socket>> {
    static LINES: Mutex<Throttle> = Mutex::new(Throttle::new(2, Duration::from_secs(60)));
    let peer = stream.peer_addr().ok()?;
    stream.set_nodelay(true).ok()?;
    let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), Socket::new(stream))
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
