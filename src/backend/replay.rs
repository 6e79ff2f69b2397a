//! Replays a failed review as a dry run, so that an endpoint that failed real requests can recover
//! without new traffic.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::dispatch::Dispatcher;
use super::{Lane, Payload};
use crate::admission::replay::{DryRun, Objects, dry_run};
use crate::model::Route;

/// Two dry runs of a critical review that failed: one with its objects emptied, and one unchanged.
/// They alternate, because the review's content may be what the webhook fails on.
#[derive(Default)]
pub(super) struct Replays(Mutex<Vec<Arc<Payload>>>);

const MAX_BYTES: usize = 256 * 1024;
const MIN_GAP: Duration = Duration::from_millis(500);

impl Replays {
    pub fn keep(&self, Payload { call, envelope, timeout }: &Payload) {
        let mut kept = self.0.lock();
        if !kept.is_empty() {
            return;
        }
        let Some(request) = envelope else { return };
        let is_keepable = !request.is_sensitive() && call.body.len() <= MAX_BYTES;
        let forms = [Objects::Emptied].into_iter().chain(is_keepable.then_some(Objects::Whole));
        let payload = |DryRun { envelope, body }| Payload {
            call: call.detached(body),
            envelope: Some(envelope),
            timeout: *timeout,
        };
        let runs = forms.filter_map(|objects| dry_run(request, &call.body, objects));
        kept.extend(runs.map(payload).map(Arc::new));
    }

    pub async fn run(
        self: Arc<Self>,
        route: Arc<ArcSwap<Route>>,
        dispatcher: Arc<Dispatcher>,
    ) -> Infallible {
        let mut turn = 0_usize;
        loop {
            dispatcher.endpoints.replay_due.notified().await;
            let route = route.load_full();
            let (endpoints, _) = dispatcher.endpoints.in_use();
            let payload = {
                let mut kept = self.0.lock();
                let is_needed =
                    endpoints.iter().any(|endpoint| endpoint.health.lock().has_failed_calls());
                kept.retain(|_| is_needed && route.side_effects.allow_dry_runs());
                kept.get(turn % kept.len().max(1)).cloned()
            };
            let due: Vec<_> = endpoints
                .into_iter()
                .filter(|endpoint| endpoint.health.lock().needs_verdict())
                .collect();
            let payload = if due.is_empty() { None } else { payload };
            let Some(payload) = payload else {
                turn = 0;
                continue;
            };
            let limit = route.waits.for_trial(payload.timeout);
            let deadline = Instant::now() + limit;
            for endpoint in due {
                let mut replay = dispatcher.start(
                    &route,
                    payload.clone(),
                    (Lane::Core, deadline),
                    vec![endpoint],
                );
                // Each replay has its own task, so that one that hangs does not delay the others.
                tokio::spawn(async move {
                    if replay.until(deadline).await.is_none() {
                        replay.time_out(limit);
                    }
                });
            }
            turn = turn.wrapping_add(1);
            sleep(MIN_GAP).await;
        }
    }
}
