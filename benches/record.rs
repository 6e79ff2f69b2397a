//! The stored record under 1,000 bypasses a second: its size, its writes, and how soon it has a pod.

#![allow(clippy::unwrap_used, clippy::panic, dead_code)]

#[path = "../tests/heartbeats/load.rs"]
mod load;
#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use load::Heartbeats;
use serde_json::json;
use support::apiserver::Cluster;
use support::guard::Setup;
use support::webhook::{Fault, Webhook};
use support::{review, wait_for};

const RECORD: &str = "/api/v1/namespaces/kube-system/configmaps/webhook-guard-record";

fn main() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    // A static route takes a rate that this apiserver could not.
    let mut setup = Setup::before(&webhook)
        .kubeconfig(&cluster.kubeconfig("admin"))
        .with(json!({"cluster": {}}));
    setup.log_level = "info";
    let guard = setup.start();
    webhook.inject(Fault::Refused);
    (0..1000).for_each(|n| {
        assert!(guard.post(review::pod("kube-system", &format!("earlier-{n}"))).is_ok())
    });

    let (load, started) = (Heartbeats::start(guard.client.clone(), 1000), Instant::now());
    let (writes, cpu, mut lags, mut size) =
        (cluster.applies_of_config_maps(), guard.process.cpu_time(), Vec::new(), 0);
    while started.elapsed() < Duration::from_secs(60) {
        let (name, sent) = (format!("pod-{}-", lags.len()), Instant::now());
        guard.post(review::pod("kube-system", &name)).ok();
        let record = wait_for("the record has the pod", || {
            std::thread::sleep(Duration::from_millis(100));
            cluster.get(RECORD).json()["data"]["record.json"]
                .as_str()
                .filter(|it| it.contains(&name))
                .map(str::len)
        });
        lags.push(sent.elapsed());
        size = size.max(record);
    }
    let writes = cluster.applies_of_config_maps() - writes;
    let (took, tally) = (started.elapsed(), load.finish());
    lags.sort();
    println!("{} bypassed and {} refused in {took:.1?}", tally.bypassed, tally.refused);
    println!("the record: {} KiB at most, in {writes} writes", size >> 10);
    println!(
        "a pod is in it after {:.1?}, and at worst {:.1?}, of {}",
        lags[lags.len() / 2],
        lags[lags.len() - 1],
        lags.len()
    );
    println!(
        "the guard: {:.1} MiB, {:.0}% of a core",
        guard.process.peak_mib(),
        100.0 * (guard.process.cpu_time() - cpu).div_duration_f64(took)
    );
}
