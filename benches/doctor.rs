//! How long `doctor` takes on a real kube-apiserver with 5,000 namespaces and 200 webhooks, half of
//! which hang. It fails if the findings are wrong, or if a run takes 15 s.

#![allow(dead_code, clippy::unwrap_used, clippy::panic)]

#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::net::TcpListener;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use support::guard::BINARY;
use support::webhook::{Fault, Webhook};

const NAMESPACES: usize = 5000;
const WEBHOOKS: usize = 200;
const RUNS: usize = 3;
const LIMIT: Duration = Duration::from_secs(15);

fn main() {
    let cluster = Cluster::start();
    std::thread::scope(|scope| {
        for first in 0..4 {
            let cluster = &cluster;
            scope.spawn(move || {
                for n in (first..NAMESPACES).step_by(4) {
                    let metadata = json!({"name": format!("tenant-{n}"), "labels": {"team": format!("t{}", n % 100)}});
                    cluster.create("/api/v1/namespaces", &json!({"metadata": metadata}));
                }
            });
        }
    });

    // Each has an address and a CA of its own, so that no two share a dial.
    let (mut servers, mut mutes) = (Vec::new(), Vec::new());
    for n in 0..WEBHOOKS {
        let mut server = Webhook::start();
        let mut config = server.client_config("/");
        match n % 4 {
            0 => server.inject(Fault::BlackHoled),
            1 => {
                let mute = TcpListener::bind("127.0.0.1:0").unwrap();
                config["url"] = format!("https://{}", mute.local_addr().unwrap()).into();
                mutes.push(mute);
            }
            _ => {}
        }
        // `default` does not match, so each selector is tried on every namespace.
        let selector =
            json!({"namespaceSelector": {"matchLabels": {"team": format!("t{}", n % 100)}}});
        let kind = if n < WEBHOOKS / 2 { MUTATING } else { VALIDATING };
        cluster.configure(
            kind,
            &format!("hook-{n}"),
            &[entry("hook.example.com", config, selector)],
        );
        servers.push(server);
    }

    println!("doctor: {WEBHOOKS} webhooks, half of them hanging, and {NAMESPACES} namespaces");
    for run in 1..=RUNS {
        let started = Instant::now();
        let output = cluster.run("admin", &["doctor", "-o", "json"]);
        let took = started.elapsed();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        let findings = report["findings"].as_array().unwrap();
        println!("  run {run}: {took:.2?}, {} findings", findings.len());
        assert!(findings.iter().all(|finding| finding["code"] == "unreachable"));
        assert_eq!((findings.len(), &report["complete"]), (WEBHOOKS / 2, &json!(true)));
        assert!(took < LIMIT);
    }

    // util-linux's `script` lends the command a terminal.
    if cfg!(target_os = "linux") {
        let shown =
            cluster.tool("script", &["-qc", &format!("'{BINARY}' doctor"), "/dev/null"]).stdout;
        let updates = shown.matches("dialling: ").count();
        println!("  on a terminal: {updates} updates of the dials' progress");
        assert!(shown.contains(&format!("dialling: {} of {WEBHOOKS}", WEBHOOKS / 2)));
    }
}
