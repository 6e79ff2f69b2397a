//! Bounds what callers can hold open before the guard knows whether they are critical.
//!
//! Refusing new connections would let any pod lock the apiserver out with idle ones. So at the
//! limit, an existing connection is closed instead.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct ConnectionLimiter {
    /// Keyed by the order in which they were accepted.
    connections: Mutex<BTreeMap<u64, Arc<Activity>>>,
    /// Counts accepted connections, and serves as the clock.
    accepted: AtomicU64,
    /// Request bodies that are still arriving.
    arriving: AtomicUsize,
    /// Connections with a request in flight. Lanes bound those.
    busy: AtomicUsize,
    max_connections: usize,
}

/// What one connection is doing.
#[derive(Default)]
pub(super) struct Activity {
    pub evicted: Notify,
    /// Bytes have come since the last answer, and have not made a request yet.
    pub has_stray_bytes: AtomicBool,
    had_request: AtomicBool,
    /// When it last sent a whole review; 0 for never.
    last_review: AtomicU64,
    arriving: AtomicUsize,
    in_flight: AtomicUsize,
}

/// Counts a connection until it is dropped.
pub(super) struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    id: u64,
    pub activity: Arc<Activity>,
}

/// Counts a request, from its head to its answer.
pub struct RequestPermit {
    limiter: Arc<ConnectionLimiter>,
    activity: Arc<Activity>,
    has_arrived: bool,
}

/// The limit on idle connections, and also on arriving bodies. One of each costs up to about 70
/// KiB.
const MAX_LOAD: usize = 1400;
/// A connection with this many half-sent bodies is abusive: no apiserver has so many writes in
/// flight.
const ABUSIVE_BODIES: usize = 256;
/// File descriptors kept for probes, the admin port, watches and files.
const SPARE_DESCRIPTORS: usize = 64;

impl ConnectionLimiter {
    pub fn new(descriptors: usize) -> Arc<Self> {
        // Each caller's connection may need one to the webhook.
        let max_connections = (descriptors.saturating_sub(SPARE_DESCRIPTORS) / 2).max(8);
        Arc::new(Self { max_connections, ..Self::default() })
    }

    pub fn admit(self: &Arc<Self>) -> ConnectionPermit {
        let id = self.accepted.fetch_add(1, Relaxed);
        let activity = Arc::<Activity>::default();
        self.make_room();
        self.connections.lock().insert(id, activity.clone());
        ConnectionPermit { limiter: self.clone(), id, activity }
    }

    fn make_room(&self) {
        let mut connections = self.connections.lock();
        let idle = connections.len().saturating_sub(self.busy.load(Relaxed));
        let victim = if self.arriving.load(Relaxed) >= MAX_LOAD {
            with_most_bodies(&connections)
        } else if idle >= MAX_LOAD || connections.len() > self.max_connections {
            idlest(&connections)
        } else {
            None
        };
        if let Some(activity) = victim.and_then(|id| connections.remove(&id)) {
            activity.evicted.notify_one();
        }
    }
}

/// The one with the most half-sent bodies. One with a request in flight goes last, unless it is abusive.
fn with_most_bodies(connections: &BTreeMap<u64, Arc<Activity>>) -> Option<u64> {
    let rank = |(id, activity): (&u64, &Arc<Activity>)| {
        let bodies = activity.arriving.load(Relaxed);
        let has_reviewed = activity.last_review.load(Relaxed) > 0;
        let priority = (bodies < ABUSIVE_BODIES, activity.is_busy(), Reverse(bodies), has_reviewed);
        (bodies > 0).then_some((priority, *id))
    };
    connections.iter().filter_map(rank).min().map(|(.., id)| id)
}

/// The connection that has been idle longest, within the larger of two groups: those that have sent
/// a review, and those that have not. So a flood in one group cannot close the apiserver's
/// connection in the other.
fn idlest(connections: &BTreeMap<u64, Arc<Activity>>) -> Option<u64> {
    let idle = connections.iter().filter(|(_, activity)| !activity.is_busy());
    let ages = idle.map(|(id, activity)| (activity.last_review.load(Relaxed), *id));
    let (unused, used): (Vec<_>, Vec<_>) = ages.partition(|(last_review, _)| *last_review == 0);
    let larger = if used.len() > unused.len() { used } else { unused };
    larger.into_iter().min().map(|(_, id)| id)
}

impl Activity {
    /// Whether it has had no request since the last call.
    pub fn take_quiet(&self) -> bool {
        !self.had_request.swap(false, Relaxed)
            && self.arriving.load(Relaxed) == 0
            && !self.is_busy()
    }

    fn is_busy(&self) -> bool {
        self.in_flight.load(Relaxed) > 0
    }
}

impl ConnectionPermit {
    pub fn begin_request(&self) -> RequestPermit {
        self.activity.arriving.fetch_add(1, Relaxed);
        if self.limiter.arriving.fetch_add(1, Relaxed) >= MAX_LOAD {
            self.limiter.make_room();
        }
        RequestPermit {
            limiter: self.limiter.clone(),
            activity: self.activity.clone(),
            has_arrived: false,
        }
    }
}

impl RequestPermit {
    /// Marks the body as complete. From now on the request counts against its lane's limit instead.
    pub fn arrived(&mut self) {
        self.has_arrived = true;
        self.activity.last_review.store(self.limiter.accepted.load(Relaxed), Relaxed);
        self.activity.arriving.fetch_sub(1, Relaxed);
        self.limiter.arriving.fetch_sub(1, Relaxed);
        if self.activity.in_flight.fetch_add(1, Relaxed) == 0 {
            self.limiter.busy.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        self.activity.had_request.store(true, Relaxed);
        self.activity.has_stray_bytes.store(false, Relaxed);
        if !self.has_arrived {
            self.activity.arriving.fetch_sub(1, Relaxed);
            self.limiter.arriving.fetch_sub(1, Relaxed);
        } else if self.activity.in_flight.fetch_sub(1, Relaxed) == 1 {
            self.limiter.busy.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.limiter.connections.lock().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(
        limiter: &Arc<ConnectionLimiter>,
        count: usize,
        sends_review: bool,
    ) -> Vec<ConnectionPermit> {
        let open_one = |_| {
            let connection = limiter.admit();
            if sends_review {
                connection.begin_request().arrived();
            }
            connection
        };
        (0..count).map(open_one).collect()
    }

    fn is_open(connection: &ConnectionPermit) -> bool {
        connection.limiter.connections.lock().contains_key(&connection.id)
    }

    #[test]
    fn a_handshake_outlasts_hundreds_of_later_connections_whatever_fills_the_limit() {
        for (earlier, later) in [(true, true), (true, false), (false, true), (false, false)] {
            let limiter = ConnectionLimiter::new(usize::MAX);
            let _earlier = open(&limiter, MAX_LOAD, earlier);
            let apiserver = limiter.admit();
            let _later = open(&limiter, MAX_LOAD / 2 - 2, later);
            assert!(is_open(&apiserver), "{earlier}, {later}");
            assert_eq!(limiter.connections.lock().len(), MAX_LOAD);
        }
    }

    #[test]
    fn a_connection_in_use_outlasts_any_flood() {
        for sends_review in [false, true] {
            let limiter = ConnectionLimiter::new(usize::MAX);
            let pooled = limiter.admit();
            let busy = limiter.admit();
            let mut request = busy.begin_request();
            request.arrived();
            let mut flood = Vec::new();
            for _ in 0..4 {
                pooled.begin_request().arrived();
                flood.extend(open(&limiter, MAX_LOAD / 3, sends_review));
            }
            assert!(is_open(&pooled) && is_open(&busy) && !is_open(&flood[0]));
        }
    }
}
