//! Bounds on requests and bytes in flight, kept apart so that tenants cannot use up the cluster's.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::policy::Criticality;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Ordinary,
    /// Critical, but about an object that a tenant wrote, such as its pod's status.
    TenantCritical,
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

impl Lane {
    pub fn of(criticality: Option<Criticality>) -> Self {
        match criticality {
            None => Self::Ordinary,
            Some(Criticality { beyond_tenants: false, .. }) => Self::TenantCritical,
            Some(Criticality { beyond_tenants: true, .. }) => Self::Core,
        }
    }
}

impl<T> Lanes<T> {
    pub fn new(make: impl FnMut(Lane) -> T) -> Self {
        Self([Lane::Ordinary, Lane::TenantCritical, Lane::Core].map(make))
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
        let mut lease = self.open();
        lease.grow_to(amount).then_some(lease)
    }

    /// A lease of nothing yet.
    pub fn open(&self) -> Lease {
        Lease { budget: self.clone(), amount: 0 }
    }
}

impl Lease {
    pub fn grow_to(&mut self, amount: usize) -> bool {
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
