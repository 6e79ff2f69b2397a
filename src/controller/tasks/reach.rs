//! The tasks that send canaries: often while something may lead to the guard, and seldom otherwise.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use kube::Client;
use tokio::time::{sleep, timeout};

use super::{CanaryUrgency, Context, Published, Requests};
use crate::controller::canary::{self, IN_A_ROW, Reach};
use crate::k8s::{Access, apiservers};

const SOON: Duration = Duration::from_millis(200);
const AFTER_LOSS: Duration = Duration::from_secs(1);
const OFTEN: Duration = Duration::from_secs(3);
const SELDOM: Duration = Duration::from_secs(30);
const EACH_APISERVER: Duration = Duration::from_secs(10);
const EACH_APISERVER_SELDOM: Duration = Duration::from_secs(120);
/// The apiserver learns of a new canary a moment after it is written.
const SETTLING: Duration = Duration::from_secs(3);

impl Context {
    pub(super) async fn send_canaries(mut self) -> Infallible {
        loop {
            let address = self.wait_for(|requests| requests.canary_address.clone()).await;
            let has_moved =
                |requests: &Requests| requests.canary_address.as_ref() != Some(&address);
            let since = Instant::now();
            let mut pause = SOON;
            let mut last_urgency = CanaryUrgency::Idle;
            let mut last_came_back = false;
            loop {
                let is_idle = |urgency| urgency == CanaryUrgency::Idle;
                let is_news = |requests: &Requests| {
                    has_moved(requests) || is_idle(requests.canary_urgency) != is_idle(last_urgency)
                };
                let _ =
                    timeout(pause, self.wait_for(|requests| is_news(requests).then_some(()))).await;
                let urgency = self.requests.borrow().canary_urgency;
                if has_moved(&self.requests.borrow()) {
                    break;
                }
                let count = if !last_came_back || urgency > last_urgency { IN_A_ROW } else { 1 };
                let is_quiet = urgency != CanaryUrgency::Outage;
                let results = canary::send(&self.client, &self.cluster, count, is_quiet).await;
                let came_back = results.iter().all(Result::is_ok);
                let is_void =
                    has_moved(&self.requests.borrow()) || !came_back && since.elapsed() < SETTLING;
                if is_void {
                    pause = SOON;
                    last_urgency = last_urgency.min(urgency);
                    sleep(SOON).await;
                    continue;
                }
                self.publish_reach(|reach| {
                    results.into_iter().for_each(|result| reach.record(&address, result));
                    reach.is_stale = is_idle(urgency);
                });
                let is_calm = is_idle(urgency) && !self.published.borrow().reach.has_recent_loss();
                pause = if !came_back {
                    AFTER_LOSS
                } else if is_calm {
                    SELDOM
                } else {
                    OFTEN
                };
                last_urgency = urgency;
                last_came_back = came_back;
            }
        }
    }

    /// The guard's own connection leads to one apiserver. Those that it cannot call stay unknown.
    pub(super) async fn try_each_apiserver(mut self, access: Access) -> Infallible {
        let mut clients = BTreeMap::new();
        sleep(EACH_APISERVER).await;
        loop {
            self.wait_for(|requests| requests.canary_address.clone()).await;
            let mut addresses = apiservers::list(&self.client).await.unwrap_or_default();
            // With only one, the ordinary canary has tried it.
            if addresses.len() == 1 {
                addresses.clear();
            }
            clients.retain(|address, _| addresses.contains(address));
            for address in addresses {
                if !clients.contains_key(&address)
                    && let Ok(client) = access.connect_at(address).await
                {
                    clients.insert(address, client);
                }
            }
            let is_quiet = self.requests.borrow().canary_urgency != CanaryUrgency::Outage;
            let send = async |(address, client): (&SocketAddr, &Client)| {
                let results = canary::send(client, &self.cluster, 1, is_quiet).await;
                Some((*address, canary::came_back(results.last()?)?))
            };
            let results = BTreeMap::from_iter(
                join_all(Vec::from_iter(clients.iter().map(send))).await.into_iter().flatten(),
            );
            let has_loss = results.values().any(|came_back| !came_back);
            self.publish_reach(|reach| reach.by_apiserver = results);
            sleep(EACH_APISERVER).await;
            let is_needed = |requests: &Requests| {
                (has_loss || requests.canary_urgency != CanaryUrgency::Idle).then_some(())
            };
            let _ = timeout(EACH_APISERVER_SELDOM, self.wait_for(is_needed)).await;
        }
    }

    /// Applies the change, and wakes the main loop only if the result differs.
    fn publish_reach(&self, change: impl FnOnce(&mut Reach)) {
        let gist = |reach: &Reach| {
            (reach.reached.clone(), reach.last.clone(), reach.partial_loss(), reach.is_stale)
        };
        self.published.send_if_modified(|Published { reach, .. }| {
            let before = gist(reach);
            change(reach);
            before != gist(reach)
        });
    }
}
