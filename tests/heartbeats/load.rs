//! Lease renewals at a steady rate, which like a cluster's nodes do not wait for one another.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;

use crate::support::client::Client;
use crate::support::{RUNTIME, review};

pub struct Heartbeats {
    tally: Arc<Mutex<Tally>>,
    task: JoinHandle<()>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent: usize,
    pub allowed: usize,
    pub bypassed: usize,
    pub refused: usize,
    /// Verdicts since the last answer that was not one.
    pub streak: usize,
}

impl Heartbeats {
    /// Each has the timeout that the time budget leaves a twin for leases.
    pub fn start(client: Client, per_second: u32) -> Self {
        let tally = Arc::<Mutex<Tally>>::default();
        let shared = tally.clone();
        let task = RUNTIME.spawn(async move {
            let mut ticks = tokio::time::interval(Duration::from_secs(1) / per_second);
            for node in (0..5000).cycle() {
                // Other tests may hold up this runtime. Catching up would be a burst that no cluster sends.
                if ticks.tick().await.elapsed() > Duration::from_millis(200) {
                    ticks.reset();
                }
                shared.lock().unwrap().sent += 1;
                let reply = client.spawn_post("/?timeout=4s", review::lease(&format!("n{node}")));
                let tally = shared.clone();
                tokio::spawn(async move {
                    let (reply, mut tally) = (reply.await.unwrap(), tally.lock().unwrap());
                    let streak = std::mem::take(&mut tally.streak);
                    match reply {
                        Ok(reply) if reply.is_bypass() => tally.bypassed += 1,
                        Ok(reply) if reply.is_ok() => {
                            (tally.allowed, tally.streak) = (tally.allowed + 1, streak + 1)
                        }
                        _ => tally.refused += 1,
                    }
                });
            }
        });
        Self { tally, task }
    }

    pub fn tally(&self) -> Tally {
        *self.tally.lock().unwrap()
    }

    /// Waits for every answer.
    pub fn finish(self) -> Tally {
        self.task.abort();
        crate::support::wait_for("all are answered", || {
            Some(self.tally()).filter(|it| it.sent == it.allowed + it.bypassed + it.refused)
        })
    }
}

impl Drop for Heartbeats {
    fn drop(&mut self) {
        self.task.abort();
    }
}
