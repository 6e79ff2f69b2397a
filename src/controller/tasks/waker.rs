//! Wakes the critical workloads that backed off before their pods could get through, as `rescue` does.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Context;
use crate::k8s::{ApiError, workloads};
use crate::model::{Configurations, Key, annotations};

/// The configurations whose webhooks are failing behind their twins.
#[derive(Clone, Debug, PartialEq)]
pub struct Wake {
    keys: Vec<Key>,
    pairs: Configurations,
}

/// Time for every apiserver to see the condition. It also spaces the rounds if an owner keeps
/// removing it.
const SETTLE: Duration = Duration::from_secs(2);
const AGAIN: Duration = Duration::from_secs(60);

impl Wake {
    pub fn of(cluster: &Configurations, keys: impl Iterator<Item = Key>) -> Option<Self> {
        let keys: Vec<_> = keys.collect();
        let both = keys.iter().flat_map(|key| [key.clone(), annotations::twin_key(key)]);
        let pairs =
            both.filter_map(|key| Some((key.clone(), cluster.get(&key)?.clone()))).collect();
        (!keys.is_empty()).then_some(Self { keys, pairs })
    }

    fn token(&self) -> String {
        workloads::wake_token(&self.pairs, &self.keys)
    }
}

impl Context {
    pub(super) async fn wake_workloads(mut self) -> Infallible {
        loop {
            self.wait_for(|requests| requests.wake.clone()).await;
            sleep(SETTLE).await;
            // The outage may be over by now, and the guard released.
            let Some(wake) = self.wait_for(|requests| Some(requests.wake.clone())).await else {
                continue;
            };
            // Each workload's controller still retries by itself, so this is only a warning.
            if let Err(error) = self.wake(&wake).await {
                tracing::warn!(%error, "cannot wake the workloads that are backing off");
            }
            let token = wake.token();
            let _ = timeout(
                AGAIN,
                self.wait_for(|requests| {
                    requests.wake.as_ref().map(Wake::token).filter(|next| *next != token)
                }),
            )
            .await;
        }
    }

    async fn wake(&self, wake: &Wake) -> Result<(), ApiError> {
        let token = wake.token();
        let mut result = Ok(());
        for workload in workloads::critical(&self.client, &wake.pairs, &wake.keys).await? {
            if workloads::needs_waking(&workload, &token) {
                let woken = workloads::annotate(&self.client, &workload, Some(&token)).await;
                result =
                    result.and(woken.inspect(|()| {
                        tracing::info!(workload = workload.shown(), "woke a workload")
                    }));
            }
        }
        result
    }
}
