//! Gathers a body into one buffer. Bytes count against the memory budget as they arrive, so a
//! declared length reserves nothing.
//!
//! Streaming it would save a copy, but a retry and a bypass both need the whole body.

use std::sync::Arc;

use bytes::Bytes;

use super::buffer_pool::{Buffer, BufferPool};
use super::{Capacity, Lane, Permit};

/// A body that is still arriving.
///
/// A small body is not counted. A larger one counts against its lane's budget until it is dropped.
pub struct BodyBuffer<'a> {
    capacity: &'a Capacity,
    buffer: Buffer,
    length: usize,
    declared: Option<usize>,
    /// `None` while the body is too small to be counted.
    pub lane: Option<Lane>,
    permit: Option<Permit>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Excess {
    /// Over the limit on one body.
    Size,
    /// Over what its lane has left.
    Budget,
}

struct Finished(
    Buffer,
    Arc<BufferPool>,
    #[expect(dead_code, reason = "held until the drop")] Permit,
);

pub const FREE_BYTES: usize = 16 * 1024;
/// A full buffer grows to this many times what has arrived.
const GROWTH: usize = 8;

impl<'a> BodyBuffer<'a> {
    pub fn new(declared: Option<u64>, capacity: &'a Capacity) -> Result<Self, Excess> {
        let declared = declared.map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let body = Self {
            capacity,
            buffer: Buffer::default(),
            length: 0,
            declared,
            lane: None,
            permit: None,
        };
        if declared > Some(capacity.max_body) { Err(Excess::Size) } else { Ok(body) }
    }

    /// `lane_of` is called once, with the start of the body. Over budget, the buffer drops the
    /// bytes but still counts them, so the caller can learn whether the body is within the size
    /// limit.
    pub fn push(&mut self, chunk: &[u8], lane_of: impl Fn(&[u8]) -> Lane) -> Result<(), Excess> {
        let was_whole = self.is_whole();
        self.length = self.length.saturating_add(chunk.len());
        if self.length > self.capacity.max_body {
            return Err(Excess::Size);
        }
        if was_whole {
            self.grow();
            self.buffer.bytes.extend_from_slice(chunk);
            if self.length > FREE_BYTES && self.charge(lane_of).is_none() {
                self.buffer = Default::default();
                self.permit = None;
            }
        }
        if self.is_whole() { Ok(()) } else { Err(Excess::Budget) }
    }

    pub fn finish(self) -> Result<Bytes, Excess> {
        match (self.is_whole(), self.permit) {
            (false, _) => Err(Excess::Budget),
            (true, None) => Ok(self.buffer.bytes.into()),
            (true, Some(permit)) => {
                Ok(Bytes::from_owner(Finished(self.buffer, self.capacity.buffers.clone(), permit)))
            }
        }
    }

    /// Whether `chunk` is all of a small body, which then needs no copy.
    pub fn is_complete_with(&self, chunk: &[u8]) -> bool {
        self.length == 0 && self.declared == Some(chunk.len()) && chunk.len() <= FREE_BYTES
    }

    /// A body that went over its budget has lost bytes, and never catches up.
    fn is_whole(&self) -> bool {
        self.buffer.bytes.len() == self.length
    }

    fn charge(&mut self, lane_of: impl Fn(&[u8]) -> Lane) -> Option<()> {
        let lane = *self.lane.get_or_insert_with(|| lane_of(&self.buffer.bytes));
        let paid = self.permit.as_ref().map_or(0, Permit::num_permits);
        let mut permit = self.capacity.bytes[lane].acquire(self.length - FREE_BYTES - paid)?;
        self.permit.take().into_iter().for_each(|earlier| permit.merge(earlier));
        self.permit = Some(permit);
        Some(())
    }

    fn grow(&mut self) {
        if self.length <= self.buffer.bytes.capacity() {
            return;
        }
        let expected = self.declared.unwrap_or(self.length).max(self.length);
        let at_most = self.declared.unwrap_or(self.capacity.max_body);
        let step = self.length.saturating_mul(GROWTH).min(at_most).max(self.length);
        if expected <= FREE_BYTES {
            self.buffer.reserve(step);
        } else if let Some(mut pooled) = self.capacity.buffers.take(expected.max(step)) {
            pooled.bytes.extend_from_slice(&self.buffer.bytes);
            self.buffer = pooled;
        } else {
            // Pages that nothing was written to cost no memory, so growing in big steps is safe.
            // Round sizes fit more of the bodies that come later.
            self.buffer.reserve(step.checked_next_power_of_two().unwrap_or(step));
        }
    }
}

impl AsRef<[u8]> for Finished {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Drop for Finished {
    fn drop(&mut self) {
        self.1.keep(std::mem::take(&mut self.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::buffer_pool::POOL_BYTES;
    use crate::backend::{Budget, Lanes};
    use crate::config::Limits;

    const LARGE: usize = 1 << 20;

    fn capacity(max_body: usize, budget: usize) -> Capacity {
        let bytes = Lanes::from_fn(|_| Budget::new(budget));
        Capacity { max_body, bytes, ..Capacity::new(Limits::default()) }
    }

    fn push(body: &mut BodyBuffer<'_>, chunk: &[u8]) -> Result<(), Excess> {
        body.push(chunk, |_| Lane::Core)
    }

    fn gather(capacity: &Capacity, byte: u8) -> Result<Bytes, Excess> {
        let mut body = BodyBuffer::new(Some(LARGE as u64), capacity)?;
        (0..LARGE / 4096).try_for_each(|_| push(&mut body, &[byte; 4096]))?;
        body.finish()
    }

    #[test]
    fn a_budget_is_charged_for_as_long_as_the_bytes_live() {
        let capacity = capacity(LARGE, LARGE - FREE_BYTES);
        let first = gather(&capacity, 1).unwrap();
        assert_eq!(gather(&capacity, 2), Err(Excess::Budget));
        drop(first);
        assert!(gather(&capacity, 3).is_ok());
    }

    #[test]
    fn a_body_that_lost_a_chunk_is_never_handed_out_and_still_meets_its_limit() {
        let capacity = capacity(FREE_BYTES + 2, 0);
        let over_budget = || {
            let mut body = BodyBuffer::new(None, &capacity).unwrap();
            assert_eq!(push(&mut body, &[0; FREE_BYTES]), Ok(()));
            assert_eq!(
                [push(&mut body, &[0]), push(&mut body, &[0])],
                [Err(Excess::Budget), Err(Excess::Budget)]
            );
            body
        };
        assert_eq!(over_budget().finish(), Err(Excess::Budget));
        assert_eq!(push(&mut over_budget(), &[0]), Err(Excess::Size));
    }

    #[test]
    fn a_pooled_buffer_is_reused_and_shows_nothing_of_its_last_body() {
        let capacity = capacity(LARGE, LARGE);
        drop(gather(&capacity, 1));
        assert_eq!(capacity.buffers.idle.lock().len(), 1);
        let second = gather(&capacity, 2).unwrap();
        assert!(capacity.buffers.idle.lock().is_empty() && second == vec![2; LARGE]);
    }

    #[test]
    fn pooled_buffers_stay_within_their_room_even_while_half_sent_bodies_hold_them() {
        let capacity = capacity(LARGE, usize::MAX);
        let burst = || drop(Vec::from_iter((0..40).map(|_| gather(&capacity, 1))));
        burst();
        assert_eq!(capacity.buffers.idle.lock().len(), POOL_BYTES / LARGE);
        let begin = |_| {
            let mut body = BodyBuffer::new(Some(LARGE as u64), &capacity).unwrap();
            push(&mut body, &[0]).map(|()| body)
        };
        let half_sent = Vec::from_iter((0..40).map(begin));
        burst();
        assert!(capacity.buffers.idle.lock().is_empty());
        drop(half_sent);
        burst();
        capacity.buffers.release();
        assert!(capacity.buffers.room.acquire(POOL_BYTES).is_some());
    }
}
