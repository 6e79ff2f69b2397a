//! Bounds on requests and bytes in flight, kept apart so that tenants cannot use up the cluster's.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};

use crate::policy::Criticality;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Ordinary,
    /// Critical, but about an object that a tenant wrote, such as its pod's status.
    Critical,
    /// Critical, and beyond any tenant's reach.
    Core,
}

/// One value for each lane.
#[derive(Default)]
pub struct Lanes<T>([T; 3]);

/// A number of requests or bytes that can be lent out.
#[derive(Clone)]
pub struct Budget(Arc<AtomicUsize>);

/// Part of a budget, returned on drop.
pub struct Lease {
    budget: Budget,
    amount: usize,
}

#[derive(Debug)]
pub enum Unread {
    TooLarge,
    /// With the rest of the body, and how much of it was read.
    OverBudget(Incoming, usize),
    Broken(hyper::Error),
}

impl Lane {
    pub fn of(criticality: Option<Criticality>) -> Self {
        match criticality {
            None => Self::Ordinary,
            Some(Criticality { beyond_tenants: false, .. }) => Self::Critical,
            Some(Criticality { beyond_tenants: true, .. }) => Self::Core,
        }
    }
}

impl<T> Lanes<T> {
    pub fn new(make: impl FnMut(Lane) -> T) -> Self {
        Self([Lane::Ordinary, Lane::Critical, Lane::Core].map(make))
    }

    /// The most critical first.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().rev()
    }
}

impl<T> std::ops::Index<Lane> for Lanes<T> {
    type Output = T;

    fn index(&self, lane: Lane) -> &T {
        &self.0[lane as usize]
    }
}

impl<T> std::ops::IndexMut<Lane> for Lanes<T> {
    fn index_mut(&mut self, lane: Lane) -> &mut T {
        &mut self.0[lane as usize]
    }
}

impl Budget {
    pub fn new(amount: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(amount)))
    }

    pub fn lease(&self, amount: usize) -> Option<Lease> {
        let mut lease = Lease { budget: self.clone(), amount: 0 };
        lease.grow_to(amount).then_some(lease)
    }
}

impl Lease {
    fn grow_to(&mut self, amount: usize) -> bool {
        let more = amount.saturating_sub(self.amount);
        let granted =
            self.budget.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more)).is_ok();
        self.amount += if granted { more } else { 0 };
        granted
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.amount, Relaxed);
    }
}

/// Reads a body into one buffer, paying for bytes as they arrive: a declared length reserves nothing.
///
/// A small body is free. Once one outgrows that, `payer` sees its start and names the budget, which
/// stays charged for as long as the returned bytes live.
pub async fn collect<'a>(
    mut body: Incoming,
    limit: usize,
    payer: impl Fn(&[u8]) -> &'a Budget,
) -> Result<Bytes, Unread> {
    let declared =
        body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if declared.is_some_and(|length| length > limit) {
        return Err(Unread::TooLarge);
    }
    let mut buffer = Vec::new();
    let mut lease: Option<Lease> = None;
    while let Some(frame) = body.frame().await {
        let Ok(chunk) = frame.map_err(Unread::Broken)?.into_data() else { continue };
        let length = buffer.len() + chunk.len();
        if length > limit {
            return Err(Unread::TooLarge);
        }
        if buffer.is_empty() && declared == Some(length) && length <= FREE_BYTES {
            return Ok(chunk);
        }
        if length > buffer.capacity() {
            // Pages that nothing was written to cost no memory, so growing in big steps is safe.
            buffer.reserve_exact(
                length.saturating_mul(8).min(declared.unwrap_or(limit)).max(length) - buffer.len(),
            );
        }
        buffer.extend_from_slice(&chunk);
        if length > FREE_BYTES {
            let lease =
                lease.get_or_insert_with(|| Lease { budget: payer(&buffer).clone(), amount: 0 });
            if !lease.grow_to(length - FREE_BYTES) {
                return Err(Unread::OverBudget(body, length));
            }
        }
    }
    Ok(match lease {
        Some(lease) => Bytes::from_owner(Leased { buffer, _lease: lease }),
        None => buffer.into(),
    })
}

/// Reads the rest of a body without keeping it, to learn whether it ends within `limit`.
pub async fn discard(mut body: Incoming, mut length: usize, limit: usize) -> Result<(), Unread> {
    while let Some(frame) = body.frame().await {
        length += frame.map_err(Unread::Broken)?.data_ref().map_or(0, Bytes::len);
        if length > limit {
            return Err(Unread::TooLarge);
        }
    }
    Ok(())
}

pub const FREE_BYTES: usize = 16 * 1024;

struct Leased {
    buffer: Vec<u8>,
    _lease: Lease,
}

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}
