//! One lane's open connections to one endpoint. With none free, the caller dials.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::connection::Connection;
use super::{http1, http2};

#[derive(Default)]
pub(super) struct Pool {
    open: Mutex<Open>,
    returned: Notify,
}

#[derive(Default)]
struct Open {
    idle: Vec<(Box<http1::Connection>, Instant)>,
    shared: Vec<Shared>,
}

struct Shared {
    connection: http2::Connection,
    streams: Arc<()>,
    last_used: Instant,
}

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Under the 100 that RFC 9113 asks servers to allow, beyond which a request would queue.
const MAX_STREAMS: usize = 64;

impl Pool {
    pub fn take(&self) -> Option<Connection> {
        let mut open = self.open.lock();
        if let Some(shared) = open.shared.iter_mut().find(|shared| shared.has_room()) {
            shared.last_used = Instant::now();
            return Some(Connection::Http2(shared.connection.clone(), shared.streams.clone()));
        }
        std::iter::from_fn(|| open.idle.pop())
            .find_map(|(mut idle, _)| idle.is_quiet().then_some(Connection::Http1(idle)))
    }

    /// Waits for one that another call has finished with.
    pub async fn next_free(&self) -> Connection {
        loop {
            match self.take() {
                Some(connection) => return connection,
                None => self.returned.notified().await,
            }
        }
    }

    /// Shares a new HTTP/2 connection at once, unless a burst has already opened enough.
    pub fn share(&self, connection: &Connection) {
        let Connection::Http2(connection, streams) = connection else { return };
        let connection = connection.clone();
        let streams = streams.clone();
        let shared = &mut self.open.lock().shared;
        if !shared.iter().any(Shared::has_room) {
            shared.push(Shared { connection, streams, last_used: Instant::now() });
        }
    }

    /// Takes back a connection whose answer was read to its end. With a `max_idle` below the
    /// number in flight, a steady load would pay for a handshake on every few requests.
    pub fn give_back(&self, connection: Connection, max_idle: usize) {
        let mut open = self.open.lock();
        if let (Connection::Http1(idle), true) = (connection, open.idle.len() < max_idle) {
            open.idle.push((idle, Instant::now()));
            self.returned.notify_one();
        }
    }

    pub fn discard(&self, connection: Connection) {
        if let Connection::Http2(_, streams) = connection {
            self.open.lock().shared.retain(|shared| !Arc::ptr_eq(&shared.streams, &streams));
        }
    }

    pub fn prune(&self) {
        let mut open = self.open.lock();
        open.idle.retain_mut(|(idle, since)| idle.is_quiet() && since.elapsed() < IDLE_TIMEOUT);
        open.shared.retain(|shared| {
            !shared.connection.is_closed() && shared.last_used.elapsed() < IDLE_TIMEOUT
        });
    }

    pub fn is_empty(&self) -> bool {
        let open = self.open.lock();
        open.idle.is_empty() && !open.shared.iter().any(Shared::has_room)
    }

    /// Requests in flight finish on their connections.
    pub fn clear(&self) {
        *self.open.lock() = Open::default();
    }
}

impl Shared {
    fn has_room(&self) -> bool {
        !self.connection.is_closed() && Arc::strong_count(&self.streams) <= MAX_STREAMS
    }
}
