//! Replays bypassed requests as dry runs once the webhook is back. It is advice only.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Ledger;
use crate::admission::Verdict;
use crate::admission::replay::{self, Objects};
use crate::backend::{Backend, Failure};
use crate::capacity::Lane;
use crate::telemetry::RecheckResult;

/// One at a time with this pause between, after this much calm: a webhook that has just come back
/// has a backlog of real work.
const PAUSE: Duration = Duration::from_millis(250);
const CALM: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(ledger: &Ledger, backend_of: impl Fn(&str) -> Option<Arc<Backend>>) {
    loop {
        sleep(PAUSE).await;
        let is_ready =
            |route: &str| backend_of(route).is_some_and(|backend| backend.has_been_up_for(CALM));
        let Some((ticket, kept)) = ledger.next_recheck(std::time::Instant::now(), is_ready) else {
            continue;
        };
        let Some(backend) = backend_of(ticket.route()) else { continue };
        let verdict = match replay::dry_run(&kept.envelope, &kept.call.body, Objects::Whole) {
            None => Ok(Verdict::Unread),
            Some(replay) => {
                let call = kept.call.detached(replay.body);
                let asked = timeout(
                    TIMEOUT,
                    backend.ask(&call, Some(&replay.envelope), Lane::Ordinary, Instant::now()),
                )
                .await;
                asked.unwrap_or(Err(Failure::Timeout(TIMEOUT))).map(|(_, verdict)| verdict)
            }
        };
        let result = match verdict {
            Ok(verdict) => ledger.settle(&ticket, &verdict),
            Err(failure) => ledger
                .postpone(&ticket, &failure, std::time::Instant::now())
                .then_some(RecheckResult::Unknown),
        };
        if let Some(result) = result {
            backend.metrics.count_recheck(result);
        }
    }
}
