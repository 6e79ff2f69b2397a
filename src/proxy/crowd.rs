//! Bounds what callers can hold open before the guard knows whether they are critical.
//!
//! Refusing newcomers would let any pod lock the apiserver out with idle connections. So when the
//! room is full, the least deserving connection is closed instead.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::sync::Lock;

pub(super) struct Crowd {
    /// The oldest first.
    seats: Mutex<BTreeMap<u64, Arc<Seat>>>,
    next_number: AtomicU64,
    /// Bodies that are still arriving.
    arriving: AtomicUsize,
    /// Connections with a request at work, which its lane bounds.
    working: AtomicUsize,
    max_connections: usize,
}

/// One connection, and what it is doing.
#[derive(Default)]
pub(super) struct Seat {
    pub evicted: Notify,
    /// Bytes have come since the last answer, and have not made a request yet.
    pub has_stray_bytes: Arc<AtomicBool>,
    had_request: AtomicBool,
    has_sent_a_review: AtomicBool,
    arriving: AtomicUsize,
    at_work: AtomicUsize,
}

/// Gives the seat up when dropped.
pub(super) struct Seated {
    crowd: Arc<Crowd>,
    number: u64,
    pub seat: Arc<Seat>,
}

/// One request on a connection, from its head to its answer.
pub struct Turn {
    crowd: Arc<Crowd>,
    seat: Arc<Seat>,
    has_arrived: bool,
}

/// Of idle connections, and of arriving bodies. One of each costs up to about 70 KiB.
const MAX_LOAD: usize = 1400;
/// On one connection: more half-sent bodies than an apiserver has writes in flight.
const HOARDED_BODIES: usize = 256;
/// For probes, the admin port, watches and files.
const SPARE_DESCRIPTORS: usize = 64;

impl Crowd {
    pub fn new(descriptors: usize) -> Arc<Self> {
        // Each caller's connection may need one to the webhook.
        let max_connections = (descriptors.saturating_sub(SPARE_DESCRIPTORS) / 2).max(8);
        Arc::new(Self {
            seats: Mutex::default(),
            next_number: 0.into(),
            arriving: 0.into(),
            working: 0.into(),
            max_connections,
        })
    }

    pub fn enter(self: &Arc<Self>) -> Seated {
        let (number, seat) = (self.next_number.fetch_add(1, Relaxed), Arc::new(Seat::default()));
        self.make_room();
        self.seats.locked().insert(number, seat.clone());
        Seated { crowd: self.clone(), number, seat }
    }

    /// Closes the one with the most half-sent bodies, or else the oldest that never sent a review.
    /// A connection with a request at work goes last, unless it hoards.
    fn make_room(&self) {
        let mut seats = self.seats.locked();
        let load =
            seats.len().saturating_sub(self.working.load(Relaxed)).max(self.arriving.load(Relaxed));
        if load < MAX_LOAD && seats.len() <= self.max_connections {
            return;
        }
        let is_about_bodies = self.arriving.load(Relaxed) >= MAX_LOAD;
        let bodies = |seat: &Seat| if is_about_bodies { seat.arriving.load(Relaxed) } else { 0 };
        let is_at_work = |seat: &Seat| seat.at_work.load(Relaxed) > 0;
        let in_the_way = seats
            .iter()
            .filter(|(_, seat)| if is_about_bodies { bodies(seat) > 0 } else { !is_at_work(seat) });
        let claim_to_stay = |seat: &Seat| {
            (
                bodies(seat) < HOARDED_BODIES,
                is_at_work(seat),
                Reverse(bodies(seat)),
                seat.has_sent_a_review.load(Relaxed),
            )
        };
        let least =
            in_the_way.min_by_key(|(_, seat)| claim_to_stay(seat)).map(|(number, _)| *number);
        if let Some(seat) = least.and_then(|number| seats.remove(&number)) {
            seat.evicted.notify_one();
        }
    }
}

impl Seat {
    /// Whether it has had no request since the last call.
    pub fn take_quiet(&self) -> bool {
        !self.had_request.swap(false, Relaxed)
            && self.arriving.load(Relaxed) + self.at_work.load(Relaxed) == 0
    }
}

impl Seated {
    pub fn begin_request(&self) -> Turn {
        self.seat.arriving.fetch_add(1, Relaxed);
        if self.crowd.arriving.fetch_add(1, Relaxed) >= MAX_LOAD {
            self.crowd.make_room();
        }
        Turn { crowd: self.crowd.clone(), seat: self.seat.clone(), has_arrived: false }
    }
}

impl Turn {
    /// From here on the request's lane bounds it.
    pub fn arrived(&mut self) {
        self.has_arrived = true;
        self.seat.has_sent_a_review.store(true, Relaxed);
        self.seat.arriving.fetch_sub(1, Relaxed);
        self.crowd.arriving.fetch_sub(1, Relaxed);
        if self.seat.at_work.fetch_add(1, Relaxed) == 0 {
            self.crowd.working.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.seat.had_request.store(true, Relaxed);
        self.seat.has_stray_bytes.store(false, Relaxed);
        if !self.has_arrived {
            self.seat.arriving.fetch_sub(1, Relaxed);
            self.crowd.arriving.fetch_sub(1, Relaxed);
        } else if self.seat.at_work.fetch_sub(1, Relaxed) == 1 {
            self.crowd.working.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Seated {
    fn drop(&mut self) {
        self.crowd.seats.locked().remove(&self.number);
    }
}
