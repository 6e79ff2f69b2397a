//! Limits on requests and bytes in flight. Each class of request has its own, called a lane, so
//! that tenants cannot use up what the cluster needs.

use std::sync::Arc;

use super::Budget;
use super::buffer_pool::BufferPool;
use crate::config::Limits;
use crate::policy::Criticality;

/// The bounds that all routes share.
pub struct Capacity {
    pub max_body: usize,
    pub max_in_flight: usize,
    pub bytes: Lanes<Budget>,
    pub buffers: Arc<BufferPool>,
    /// For the bodies of calls whose requests are already answered.
    pub(super) background: Budget,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, enum_map::Enum, strum::AsRefStr, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Lane {
    Ordinary,
    /// Critical, but about an object that a tenant wrote, such as its pod's status.
    TenantCritical,
    /// Critical, and beyond any tenant's reach.
    Core,
    /// As `Core`, on a lease or a node. A large cluster sends hundreds a second.
    Heartbeat,
}

pub type Lanes<T> = enum_map::EnumMap<Lane, T>;

impl Capacity {
    pub fn new(Limits { max_body, max_in_flight }: Limits) -> Self {
        // A low limit on one body should not become a limit on how many are in flight.
        let unit = max_body.0.max(16 << 20);
        let core = Budget::new(unit);
        let bytes = Lanes::from_fn(|lane| match lane {
            Lane::Ordinary => Budget::new(2 * unit),
            Lane::TenantCritical => Budget::new(unit),
            Lane::Core | Lane::Heartbeat => core.clone(),
        });
        Self {
            max_body: max_body.0,
            max_in_flight,
            bytes,
            buffers: BufferPool::new(),
            background: Budget::new(unit / 4),
        }
    }
}

impl Lane {
    pub fn of(criticality: Option<Criticality>) -> Self {
        match criticality {
            None => Self::Ordinary,
            Some(Criticality { beyond_tenants: false, .. }) => Self::TenantCritical,
            Some(Criticality { is_heartbeat: true, .. }) => Self::Heartbeat,
            Some(_) => Self::Core,
        }
    }

    /// Whether a failure in this lane is evidence against the webhook, because no tenant can have
    /// caused it.
    pub fn is_core(self) -> bool {
        matches!(self, Self::Core | Self::Heartbeat)
    }
}
