//! Gathers a body into one buffer, paying for bytes as they arrive: a declared length reserves nothing.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use crate::capacity::{Budget, Lease};
use crate::sync::Lock;

/// A body that is still arriving.
///
/// A small one is free. Once it outgrows that, `payer` sees its start and names the budget, which
/// stays charged for as long as the finished bytes live.
pub struct Gathering<'a, P> {
    buffer: Buffer,
    length: usize,
    declared: Option<usize>,
    limit: usize,
    spares: &'a Arc<Spares>,
    payer: P,
    lease: Option<Lease>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Excess {
    /// Over the limit on one body.
    Size,
    /// Over what its lane has left.
    Budget,
}

#[derive(Debug)]
pub enum Unread {
    Excess(Excess),
    Broken,
}

/// Large buffers, kept for the next body: faulting fresh pages in costs as much as decrypting them.
pub struct Spares {
    idle: Mutex<Vec<Buffer>>,
    /// Charged while a spare is on loan too, since a half-sent body pins all of its pages.
    room: Budget,
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    /// Where it is a spare.
    room: Option<Lease>,
}

struct Finished {
    buffer: Buffer,
    spares: Arc<Spares>,
    _lease: Lease,
}

/// Reads a request's body, and gives up at the first excess.
pub async fn read<'a>(
    mut body: Incoming,
    limit: usize,
    spares: &'a Arc<Spares>,
    payer: impl Fn(&[u8]) -> &'a Budget,
) -> Result<Bytes, Unread> {
    let mut gathering = Gathering::new(body.size_hint().exact(), limit, spares, payer)?;
    while let Some(frame) = body.frame().await {
        let Ok(chunk) = frame.map_err(|_| Unread::Broken)?.into_data() else { continue };
        if gathering.is_whole_and_free(&chunk) {
            return Ok(chunk);
        }
        gathering.push(&chunk)?;
    }
    Ok(gathering.finish()?)
}

impl<'a, P: Fn(&[u8]) -> &'a Budget> Gathering<'a, P> {
    pub fn new(
        declared: Option<u64>,
        limit: usize,
        spares: &'a Arc<Spares>,
        payer: P,
    ) -> Result<Self, Excess> {
        let declared = declared.map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        if declared.is_some_and(|length| length > limit) {
            return Err(Excess::Size);
        }
        let buffer = Buffer::default();
        Ok(Self { buffer, length: 0, declared, limit, spares, payer, lease: None })
    }

    /// Once over its budget it keeps nothing, but still counts, so a caller may go on to learn
    /// whether the body ends within the limit.
    pub fn push(&mut self, chunk: &[u8]) -> Result<(), Excess> {
        let is_kept = self.is_kept();
        self.length = self.length.saturating_add(chunk.len());
        if self.length > self.limit {
            return Err(Excess::Size);
        }
        if !is_kept {
            return Err(Excess::Budget);
        }
        if self.length > self.buffer.bytes.capacity() {
            self.grow();
        }
        self.buffer.bytes.extend_from_slice(chunk);
        if self.length > FREE_BYTES {
            let lease = self.lease.get_or_insert_with(|| (self.payer)(&self.buffer.bytes).open());
            if !lease.grow_to(self.length - FREE_BYTES) {
                (self.buffer, self.lease) = Default::default();
                return Err(Excess::Budget);
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Bytes, Excess> {
        if !self.is_kept() {
            return Err(Excess::Budget);
        }
        let Self { buffer, spares, lease, .. } = self;
        Ok(match lease {
            Some(_lease) => Bytes::from_owner(Finished { buffer, spares: spares.clone(), _lease }),
            None => buffer.bytes.into(),
        })
    }

    /// A body that went over its budget has lost bytes, and never catches up.
    fn is_kept(&self) -> bool {
        self.buffer.bytes.len() == self.length
    }

    fn is_whole_and_free(&self, chunk: &[u8]) -> bool {
        self.length == 0 && self.declared == Some(chunk.len()) && chunk.len() <= FREE_BYTES
    }

    fn grow(&mut self) {
        let expected = self.declared.unwrap_or(self.length).max(self.length);
        let at_most = self.declared.unwrap_or(self.limit);
        let step = self.length.saturating_mul(GROWTH).min(at_most).max(self.length);
        if expected <= FREE_BYTES {
            return self.buffer.reserve(step);
        }
        match self.spares.take(expected.max(step)) {
            Some(mut spare) => {
                spare.bytes.extend_from_slice(&self.buffer.bytes);
                self.buffer = spare;
            }
            // Pages that nothing was written to cost no memory, so growing in big steps is safe.
            // Round sizes fit more of the bodies that come later.
            None => self.buffer.reserve(step.checked_next_power_of_two().unwrap_or(step)),
        }
    }
}

impl Spares {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { idle: Mutex::default(), room: Budget::new(SPARE_BYTES) })
    }

    /// Gives the idle ones back, so that a burst is not paid for ever after.
    pub fn release(&self) {
        drop(std::mem::take(&mut *self.idle.locked()));
    }

    /// The one used last, whose pages are likeliest to be in a cache.
    fn take(&self, length: usize) -> Option<Buffer> {
        let mut idle = self.idle.locked();
        let fitting = length..=length.saturating_mul(MAX_SLACK);
        let at = idle.iter().rposition(|spare| fitting.contains(&spare.bytes.capacity()))?;
        Some(idle.remove(at))
    }

    fn keep(&self, Buffer { mut bytes, room }: Buffer) {
        if let Some(room) = room.or_else(|| self.room.lease(bytes.capacity())) {
            bytes.clear();
            self.idle.locked().push(Buffer { bytes, room: Some(room) });
        }
    }
}

impl Buffer {
    /// It stops being a spare, since its room was for the old size.
    fn reserve(&mut self, capacity: usize) {
        self.room = None;
        self.bytes.reserve_exact(capacity - self.bytes.len());
    }
}

impl AsRef<[u8]> for Finished {
    fn as_ref(&self) -> &[u8] {
        &self.buffer.bytes
    }
}

impl Drop for Finished {
    fn drop(&mut self) {
        self.spares.keep(std::mem::take(&mut self.buffer));
    }
}

impl From<Excess> for Unread {
    fn from(excess: Excess) -> Self {
        Self::Excess(excess)
    }
}

pub const FREE_BYTES: usize = 16 * 1024;
const SPARE_BYTES: usize = 32 << 20;
/// A full buffer grows to this many times what has arrived.
const GROWTH: usize = 8;
/// A spare is lent to a body of down to this part of its size.
const MAX_SLACK: usize = 4;

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = 1 << 20;

    fn gather(spares: &Arc<Spares>, budget: &Budget, byte: u8) -> Result<Bytes, Excess> {
        let mut body = Gathering::new(Some(LARGE as u64), usize::MAX, spares, |_| budget)?;
        (0..LARGE / 4096).try_for_each(|_| body.push(&[byte; 4096]))?;
        body.finish()
    }

    #[test]
    fn a_budget_is_charged_for_as_long_as_the_bytes_live() {
        let (spares, budget) = (Spares::new(), Budget::new(LARGE - FREE_BYTES));
        let first = gather(&spares, &budget, 1).unwrap();
        assert_eq!(gather(&spares, &budget, 2), Err(Excess::Budget));
        drop(first);
        assert!(gather(&spares, &budget, 3).is_ok());
    }

    #[test]
    fn a_body_that_lost_a_chunk_is_never_handed_out_and_still_meets_its_limit() {
        let (spares, budget) = (Spares::new(), Budget::new(0));
        let over_budget = || {
            let mut body = Gathering::new(None, FREE_BYTES + 2, &spares, |_| &budget).unwrap();
            assert_eq!(body.push(&[0; FREE_BYTES]), Ok(()));
            assert_eq!(
                [body.push(&[0]), body.push(&[0])],
                [Err(Excess::Budget), Err(Excess::Budget)]
            );
            body
        };
        assert_eq!(over_budget().finish(), Err(Excess::Budget));
        assert_eq!(over_budget().push(&[0]), Err(Excess::Size));
    }

    #[test]
    fn a_spare_is_reused_and_shows_nothing_of_its_last_body() {
        let (spares, budget) = (Spares::new(), Budget::new(LARGE));
        drop(gather(&spares, &budget, 1));
        assert_eq!(spares.idle.locked().len(), 1);
        let second = gather(&spares, &budget, 2).unwrap();
        assert!(spares.idle.locked().is_empty() && second == vec![2; LARGE]);
    }

    #[test]
    fn spares_stay_within_their_room_even_while_half_sent_bodies_hold_them() {
        let (spares, budget) = (Spares::new(), Budget::new(usize::MAX));
        let burst = || drop(Vec::from_iter((0..40).map(|_| gather(&spares, &budget, 1))));
        burst();
        assert_eq!(spares.idle.locked().len(), SPARE_BYTES / LARGE);
        let begin = |_| {
            let mut body = Gathering::new(Some(LARGE as u64), LARGE, &spares, |_| &budget).unwrap();
            body.push(&[0]).map(|()| body)
        };
        let half_sent = Vec::from_iter((0..40).map(begin));
        burst();
        assert!(spares.idle.locked().is_empty());
        drop(half_sent);
        burst();
        spares.release();
        assert!(spares.room.lease(SPARE_BYTES).is_some());
    }
}
