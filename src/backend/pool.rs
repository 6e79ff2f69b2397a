//! Open connections to one webhook. Nothing ever waits here: with none free, the caller dials.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::{http1, http2};

use super::connect::Sender;
use crate::capacity::{Lane, Lanes};
use crate::sync::Lock;

#[derive(Default)]
pub(super) struct Pool(Mutex<Open>);

pub(super) struct Connection {
    pub sender: Sender,
    /// Shared with the pool for HTTP/2, where its count is the number of streams in use.
    streams: Option<Arc<()>>,
}

#[derive(Default)]
struct Open {
    idle: Vec<(http1::SendRequest<Full<Bytes>>, Instant)>,
    /// By lane, so that tenants' streams and flow control cannot hold up a critical request.
    shared: Lanes<Vec<Shared>>,
}

struct Shared {
    sender: http2::SendRequest<Full<Bytes>>,
    streams: Arc<()>,
    last_used: Instant,
}

const MAX_IDLE: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Under the 100 that RFC 9113 asks servers to allow, beyond which a request would queue.
const MAX_STREAMS: usize = 64;

impl Pool {
    pub fn take(&self, lane: Lane) -> Option<Connection> {
        let mut open = self.0.locked();
        if let Some(shared) = open.shared[lane].iter_mut().find(|shared| shared.has_room()) {
            shared.last_used = Instant::now();
            return Some(Connection {
                sender: Sender::Http2(shared.sender.clone()),
                streams: Some(shared.streams.clone()),
            });
        }
        let ready = open.idle.iter().rposition(|(sender, _)| sender.is_ready())?;
        Some(Connection { sender: Sender::Http1(open.idle.remove(ready).0), streams: None })
    }

    /// Shares a new HTTP/2 connection at once, unless a burst has already opened enough.
    pub fn adopt(&self, lane: Lane, sender: Sender) -> Connection {
        let Sender::Http2(shareable) = &sender else { return Connection { sender, streams: None } };
        let (mut open, streams) = (self.0.locked(), Arc::new(()));
        if !open.shared[lane].iter().any(Shared::has_room) {
            open.shared[lane].push(Shared {
                sender: shareable.clone(),
                streams: streams.clone(),
                last_used: Instant::now(),
            });
        }
        Connection { sender, streams: Some(streams) }
    }

    /// Takes back a connection whose answer was read to its end.
    pub fn give_back(&self, connection: Connection) {
        let mut open = self.0.locked();
        if let (Sender::Http1(sender), true) = (connection.sender, open.idle.len() < MAX_IDLE) {
            open.idle.push((sender, Instant::now()));
        }
    }

    pub fn discard(&self, lane: Lane, connection: Connection) {
        if let Some(streams) = connection.streams {
            self.0.locked().shared[lane].retain(|shared| !Arc::ptr_eq(&shared.streams, &streams));
        }
    }

    pub fn prune(&self) {
        let mut open = self.0.locked();
        open.idle.retain(|(sender, since)| !sender.is_closed() && since.elapsed() < IDLE_TIMEOUT);
        for lane in open.shared.iter_mut() {
            lane.retain(|shared| {
                !shared.sender.is_closed() && shared.last_used.elapsed() < IDLE_TIMEOUT
            });
        }
    }

    /// Requests in flight finish on their connections.
    pub fn clear(&self) {
        *self.0.locked() = Open::default();
    }
}

impl Shared {
    fn has_room(&self) -> bool {
        !self.sender.is_closed() && Arc::strong_count(&self.streams) <= MAX_STREAMS
    }
}
