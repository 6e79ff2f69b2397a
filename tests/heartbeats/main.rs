//! A webhook stalls under a large cluster's lease renewals. The limit and the rate are a tenth of
//! the real ones, which `benches/outage.rs` runs.
//!
//! A paced load needs the machine to itself. Cargo runs one test program at a time, so these have their own.

#![allow(clippy::unwrap_used, clippy::panic)]

mod load;
#[allow(dead_code)]
#[path = "../suite/support/mod.rs"]
mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::load::Heartbeats;
use crate::support::guard::Setup;
use crate::support::webhook::{Answer, Webhook, by_name};
use crate::support::{review, wait_until};

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stall_and_resume(set_stalled: impl Fn(&Webhook, bool)) {
    let _turn = take_turn();
    let mut webhook = Webhook::start();
    webhook.listener.accept_time = Duration::from_millis(50);
    webhook.restart();
    let config = json!({"limits": {"maxInFlight": 50}, "routes": [{"probe": {"interval": "2s"}}]});
    let guard = Setup::before(&webhook).with(config).start();
    let load = Heartbeats::start(guard.client.clone().http2(), 100);
    wait_until("it gives verdicts", || load.tally().streak > 50);

    let (before, stalled) = (webhook.accepted(), Instant::now());
    set_stalled(&webhook, true);
    wait_until("the lane has filled several times over", || load.tally().bypassed > 600);
    set_stalled(&webhook, false);
    wait_until("it gives verdicts again, under the load", || load.tally().streak > 100);
    // A lane's worth as it stalls and another as it resumes. In between there are only trials.
    let allowed = 2 * 50 + 10 * stalled.elapsed().as_secs() as usize;
    assert!(webhook.accepted() - before <= allowed, "{} connections", webhook.accepted() - before);
    assert_eq!(load.finish().refused, 0);
    assert_eq!(guard.metric("shed_requests_total", &[]), Some(0.0));
}

#[test]
fn a_frozen_webhook_costs_no_renewal_and_comes_back() {
    stall_and_resume(Webhook::freeze);
}

#[test]
fn a_webhook_that_drops_its_calls_costs_no_renewal_and_comes_back() {
    stall_and_resume(|webhook, is_stalled| {
        webhook.answer(move |seen| if is_stalled { Answer::Hang } else { by_name(seen) })
    });
}

#[test]
fn a_webhook_that_hangs_on_leases_alone_costs_no_renewal_while_it_answers_tenants() {
    let _turn = take_turn();
    let webhook = Webhook::start();
    webhook.answer(|it| if it.name() == "web" { it.allow() } else { Answer::Hang });
    let guard = Setup::before(&webhook).with(json!({"limits": {"maxInFlight": 10}})).start();
    let load = Heartbeats::start(guard.client.clone().http2(), 20);
    wait_until("the lane has filled twice", || {
        guard.post(review::ordinary()).is_ok() && load.tally().sent > 70
    });
    assert_eq!(load.finish().refused, 0);
}
