//! How long a guard takes to protect 100 configurations, and to put a removed condition back.
//!
//! It runs a real apiserver, which `make bench` obtains.

#![allow(clippy::unwrap_used, clippy::panic, dead_code)]

#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::json;
use support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use support::guard::Setup;
use support::webhook::{Fault, Webhook};

fn main() {
    if std::process::Command::new("kube-apiserver").arg("--version").output().is_err() {
        return println!("convergence: left out, since it needs kube-apiserver; run `make bench`");
    }
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    let names: Vec<_> = (0..100).map(|at| format!("hook-{at}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    cluster.grant_documented_rbac(&names);
    for (name, kind) in names.iter().zip([VALIDATING, MUTATING].iter().cycle()) {
        cluster.configure(
            kind,
            name,
            &[entry("hook.example.com", webhook.client_config("/"), json!({}))],
        );
    }
    let mut setup = Setup::protecting(&cluster, &names, "split");
    setup.config["cluster"]["protect"] = names.iter().map(|name| json!({"name": name})).collect();

    let started = Instant::now();
    let guard = setup.start();
    guard.await_state("protected");
    println!("from start to 100 configurations protected: {:.1?}", started.elapsed());

    // One removal each, so that none is contested.
    let mut repairs: Vec<Duration> = Vec::new();
    for name in names.iter().step_by(2).take(20) {
        cluster.patch(
            &format!("{VALIDATING}/{name}"),
            &json!([{"op": "remove", "path": "/webhooks/0/matchConditions"}]),
        );
        let removed = Instant::now();
        support::wait_until("it is back", || cluster.condition(VALIDATING, name).is_some());
        repairs.push(removed.elapsed());
    }
    repairs.sort();
    println!(
        "a removed condition is back: median {:.0?}, slowest of 20 {:.0?}",
        repairs[10], repairs[19]
    );
    println!("the guard's peak memory: {:.1} MiB", guard.process.peak_mib());
    drop(guard);

    // At the default probe interval, with no traffic after the cure.
    let mut setup = Setup::before(&webhook);
    setup.config["routes"][0]["probe"] = json!({});
    let guard = setup.start();
    for fault in [Fault::Refused, Fault::BlackHoled, Fault::Hung, Fault::Http500, Fault::Expired] {
        webhook.inject(fault);
        support::wait_until("it is down", || {
            guard.post(support::review::critical()).is_bypass() && !guard.is_healthy()
        });
        webhook.cure();
        let cured = Instant::now();
        guard.await_health(true);
        println!("enforcement returns after {fault:?}: {:.1?}", cured.elapsed());
    }
}
