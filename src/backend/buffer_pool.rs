//! Large buffers, kept for the next body.
//!
//! Faulting fresh pages in costs as much as decrypting them: without the pool, a 1 MB review over
//! HTTP/2 takes about a quarter more CPU.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Budget, Permit};

pub struct BufferPool {
    pub(super) idle: Mutex<Vec<Buffer>>,
    /// A buffer counts against this while it is in use too, because a half-sent body holds all of
    /// its pages.
    pub(super) room: Budget,
}

#[derive(Default)]
pub(super) struct Buffer {
    pub bytes: Vec<u8>,
    /// Its share of the pool's budget; `None` for one that is not pooled.
    room: Option<Permit>,
}

pub(super) const POOL_BYTES: usize = 32 << 20;
/// A buffer is lent only if it is at most this many times the body's size.
const MAX_SLACK: usize = 4;

impl BufferPool {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { idle: Mutex::default(), room: Budget::new(POOL_BYTES) })
    }

    /// Frees the idle buffers, so that a burst does not hold memory for ever.
    pub fn release(&self) {
        drop(std::mem::take(&mut *self.idle.lock()));
    }

    /// The one used last, whose pages are likeliest to be in a cache.
    pub(super) fn take(&self, length: usize) -> Option<Buffer> {
        let mut idle = self.idle.lock();
        let fitting = length..=length.saturating_mul(MAX_SLACK);
        let at = idle.iter().rposition(|buffer| fitting.contains(&buffer.bytes.capacity()))?;
        Some(idle.remove(at))
    }

    pub(super) fn keep(&self, Buffer { mut bytes, room }: Buffer) {
        if let Some(room) = room.or_else(|| self.room.acquire(bytes.capacity())) {
            bytes.clear();
            self.idle.lock().push(Buffer { bytes, room: Some(room) });
        }
    }
}

impl Buffer {
    /// The buffer leaves the pool, because its share of the budget was for the old size.
    pub fn reserve(&mut self, capacity: usize) {
        self.room = None;
        self.bytes.reserve_exact(capacity - self.bytes.len());
    }
}
