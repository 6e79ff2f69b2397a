//! What got in unchecked, what the webhook later made of it, and who is being denied in a loop.

mod bypasses;
mod cures;
pub mod flags;
pub mod incidents;
mod ledger;
pub mod live_recheck;
mod log;
mod loops;
pub mod outages;
mod recheck;
pub mod record;
pub mod report;
pub mod store;
mod subject;

pub use bypasses::{BypassEvent, BypassId, BypassReason, Bypasses};
pub use ledger::{Class, Dropped, Entry, Listing, Recheck};
pub use loops::{DenialLoop, Loops};
pub use subject::{AuditedRequest, Subject};
