//! Keeps asking a webhook whether it is there, with or without traffic.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::Backend;

/// However many failures ask for a probe, a struggling webhook gets no more than one in this time.
const MIN_GAP: Duration = Duration::from_millis(500);

/// Ends when the backend is dropped.
pub(super) async fn run(backend: Weak<Backend>, wanted: Arc<Notify>) {
    while let Some(backend) = backend.upgrade() {
        let started = Instant::now();
        backend.probe().await;
        let interval = backend.route().probe.interval;
        drop(backend);
        tokio::select! {
            () = sleep_until(started + interval) => {}
            () = wanted.notified() => sleep_until(started + MIN_GAP.min(interval)).await,
        }
    }
}
