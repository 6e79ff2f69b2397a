//! A webhook that stalls under 1,000 lease renewals a second, and what 200 idle routes cost.

#![allow(clippy::unwrap_used, clippy::panic, dead_code)]

#[path = "../tests/heartbeats/load.rs"]
mod load;
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::thread::sleep;
use std::time::{Duration, Instant};

use load::Heartbeats;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use support::apiserver::{Cluster, VALIDATING, entry};
use support::guard::{Guard, Setup};
use support::replicas::Replicas;
use support::wait_until;
use support::webhook::{Answer, Webhook, by_name};

const RATE: u32 = 1000;

fn main() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    for is_http2 in [false, true] {
        for (is_frozen, seconds) in [(true, 5), (true, 20), (false, 20)] {
            stall(is_http2, is_frozen, Duration::from_secs(seconds));
        }
    }
    idle_static_routes();
    if std::process::Command::new("kube-apiserver").arg("--version").output().is_ok() {
        idle_entries();
    }
}

fn stall(is_http2: bool, is_frozen: bool, span: Duration) {
    let mut webhook = Webhook::start();
    webhook.listener.accept_time = Duration::from_millis(4);
    webhook.restart();
    let mut setup =
        Setup::before(&webhook).with(json!({"routes": [{"probe": {"interval": "2s"}}]}));
    setup.log_level = "info";
    let guard = setup.start();
    let client = if is_http2 { guard.client.clone().http2() } else { guard.client.clone() };
    let load = Heartbeats::start(client, RATE);
    wait_until("it gives verdicts", || load.tally().streak > 2 * RATE as usize);

    let set_stalled = |is_stalled: bool| {
        webhook.freeze(is_stalled && is_frozen);
        webhook.answer(
            move |seen| if is_stalled && !is_frozen { Answer::Hang } else { by_name(seen) },
        );
    };
    let end = Instant::now() + span;
    set_stalled(true);
    guard.await_health(false);
    sleep(Duration::from_secs(1));
    let (down, before) = (Instant::now(), dials_to(&webhook));
    sleep(end - Instant::now());
    let dials = (dials_to(&webhook) - before) as f64 / down.elapsed().as_secs_f64();
    set_stalled(false);

    let (resumed, mut last_bypass, mut bypassed) = (Instant::now(), Duration::ZERO, 0);
    wait_until("it gives verdicts again", || {
        let tally = load.tally();
        if std::mem::replace(&mut bypassed, tally.bypassed) != bypassed {
            last_bypass = resumed.elapsed();
        }
        tally.streak > 4 * RATE as usize
    });
    let tally = load.finish();
    println!(
        "{} for {span:?}, {}: {} of {} refused, {:.1} MiB, {dials:.1} connections a second while down, the last bypass {last_bypass:.1?} after it resumed",
        if is_frozen { "frozen" } else { "hung" },
        if is_http2 { "HTTP/2" } else { "HTTP/1.1" },
        tally.refused,
        tally.sent,
        guard.process.peak_mib(),
    );
}

/// Those that it has accepted, and those in its listening socket's queue.
fn dials_to(webhook: &Webhook) -> usize {
    let listening = format!(":{:04X} 00000000:0000 0A ", webhook.address.port());
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let queues = sockets.split_once(&listening).unwrap().1;
    webhook.accepted() + usize::from_str_radix(&queues[9..17], 16).unwrap()
}

fn idle_static_routes() {
    let webhook = Webhook::start();
    let route = |at| json!({"name": format!("r{at}"), "prefix": format!("/r{at}"), "backend": {"url": format!("{}/{at}", webhook.url()), "ca": "webhook-ca.crt"}});
    let mut setup = Setup::before(&webhook);
    setup.config["routes"] = (0..200).map(route).collect();
    setup.log_level = "info";
    println!("200 idle static routes to one webhook: {}", idle_cost(&setup.start()));
}

fn idle_entries() {
    let cluster = Cluster::start();
    let names: Vec<_> = (0..10).map(|at| format!("hook-{at}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let webhooks: Vec<_> = names.iter().map(|name| Replicas::start(&cluster, name, 2)).collect();
    for (name, replicas) in names.iter().zip(&webhooks) {
        let one =
            |at| entry(&format!("e{at}.b.c"), replicas.client_config(&format!("/{at}")), json!({}));
        cluster.configure(VALIDATING, name, &(0..20).map(one).collect::<Vec<Value>>());
    }
    cluster.grant_documented_rbac(&names);
    let mut setup = Setup::protecting(&cluster, &names, "split");
    setup.config["cluster"]["protect"] = names.iter().map(|name| json!({"name": name})).collect();
    setup.log_level = "info";
    let guard = setup.start();
    guard.await_state("protected");
    println!("200 idle entries of 10 webhooks with 2 pods each: {}", idle_cost(&guard));
}

fn idle_cost(guard: &Guard) -> String {
    sleep(Duration::from_secs(5));
    let (started, before) = (Instant::now(), guard.process.cpu_time());
    sleep(Duration::from_secs(30));
    let share = (guard.process.cpu_time() - before).div_duration_f64(started.elapsed());
    format!("{:.1}% of a core", 100.0 * share)
}
