//! What got in unchecked, what the webhook later made of it, and who is being denied in a loop.

mod bypasses;
mod cures;
mod journal;
mod loops;
pub mod recheck;
mod subject;

pub use bypasses::{Admission, Entry, Ledger, Listing, Ticket};
pub use loops::{DenialLoop, Loops};
pub use subject::{Review, Subject};
