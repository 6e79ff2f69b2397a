//! What standby and `split` cost the apiserver, how soon standby engages, and what an idle guard costs.
//!
//! It runs real apiservers, which `make bench` obtains. Arguments pick from quiet, cpu, engage, churn, scale and idle.

#![allow(clippy::unwrap_used, clippy::panic, dead_code)]

#[path = "../tests/suite/support/mod.rs"]
mod support;

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use support::audit_log::{AuditLog, cluster_with_a_private_webhook, is_at_rest};
use support::guard::{Guard, Setup};
use support::replicas::Replicas;
use support::webhook::{Fault, Webhook};
use support::{under_traffic, wait_until};

fn main() {
    if std::process::Command::new("kube-apiserver").arg("--version").output().is_err() {
        return println!("standby: left out, since it needs kube-apiserver; run `make bench`");
    }
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let sections: [(&str, fn()); 6] = [
        ("quiet", quiet),
        ("cpu", cpu),
        ("engage", engage),
        ("churn", churn),
        ("scale", scale),
        ("idle", idle),
    ];
    for (name, section) in sections {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            section();
        }
    }
}

/// As the chart installs it with these values.
fn discovering(cluster: &Cluster, set: &str) -> Guard {
    let mut setup = Setup::from_chart(cluster, &cluster.grant_chart_rbac(set));
    setup.log_level = "info";
    setup.start()
}

fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    format!("{:.2} ({:.2}-{:.2})", values[values.len() / 2], values[0], values[values.len() - 1])
}

/// One apiserver for each case, in turns. The guard's own calls count, since it runs meanwhile.
fn cpu() {
    const PODS: u32 = 300;
    let webhook = Webhook::start();
    let exempt = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system"]});
    // Its name, the chart's values, and how many of the six do not exempt kube-system.
    let cases = [
        ("no guard", None, 0),
        ("no lifeline", Some("lifeline=true"), 0),
        ("one lifeline", Some("lifeline=true"), 1),
        ("six lifelines", Some("lifeline=true"), 6),
        ("split", Some("discover.mode=split"), 6),
    ];
    let beds = cases.map(|(_, values, gating)| {
        let cluster = Cluster::start();
        for at in 0..6 {
            let more = if at < gating {
                json!({})
            } else {
                json!({"namespaceSelector": {"matchExpressions": [exempt]}})
            };
            let entries = [entry(&format!("e{at}.b.c"), webhook.client_config("/"), more)];
            cluster.configure([MUTATING, VALIDATING][at % 2], &format!("hook-{at}"), &entries);
        }
        let guard = values.map(|values| discovering(&cluster, values));
        if let Some(guard) = &guard {
            wait_until("it has settled", || {
                guard.metric("protected", &[("state", "pending")]).is_none()
                    && guard.metric("protected", &[]) == Some(6.0)
                    && guard.metric("lifeline", &[]).unwrap_or_default() == gating as f64
            });
        }
        cluster.await_admission();
        (cluster, guard)
    });
    let round = |_| {
        webhook.take_seen();
        beds.each_ref().map(|(cluster, _)| {
            let before = cluster.cpu_time();
            (0..PODS).for_each(|_| drop(cluster.try_pod("shop", "web").ok()));
            ((cluster.cpu_time() - before) / PODS).as_secs_f64() * 1e3
        })
    };
    let rounds: Vec<_> = (0..42).map(round).skip(1).collect();
    let alone = summary(rounds.iter().map(|round| round[0]).collect());
    println!("the apiserver's CPU for a tenant's pod past six webhooks: {alone} ms with no guard");
    for (at, (name, ..)) in cases.iter().enumerate().skip(1) {
        println!(
            "  {name}: {}x",
            summary(rounds.iter().map(|round| round[at] / round[0]).collect())
        );
    }
}

/// The default install in four clusters at once, for as long as its longest watch lasts.
fn quiet() {
    const WINDOW: Duration = Duration::from_secs(200);
    let measure = |name: &str,
                   cluster: &Cluster,
                   webhooks: &mut [&mut Webhook],
                   fault: Option<Fault>| {
        let guards = cluster.default_install();
        // Past its start, and the time for which it keeps a witness.
        sleep(Duration::from_secs(45));
        wait_until("it rests", || is_at_rest(cluster, &guards));
        fault.into_iter().for_each(|fault| webhooks[0].inject(fault));
        let lines = || webhooks.iter().map(|it| it.complaints() + it.seen().len()).sum::<usize>();
        let (log, lines_before) = (AuditLog::from_now(cluster), lines());
        sleep(WINDOW);
        let rate = |count: usize| count as f64 * 60.0 / WINDOW.as_secs_f64();
        let (ours, others): (Vec<_>, Vec<_>) =
            log.errors().into_iter().partition(|(code, _)| *code >= 500);
        let kinds =
            log.counts().into_iter().map(|(what, count)| format!("{what} {:.1}", rate(count)));
        println!(
            "{name}, in a minute: {:.0} requests, {:.1} HTTP 5xx, {:.1} other errors, {:.1} rejections, {:.1} lines in webhooks' logs\n  {}",
            rate(log.requests().len()),
            rate(ours.len()),
            rate(others.len()),
            rate(log.rejections() as usize),
            rate(lines() - lines_before),
            Vec::from_iter(kinds).join(", "),
        );
    };
    let beside_services = |name, count, fault| {
        let cluster = Cluster::audited(|_| Vec::new());
        let start = |at| {
            let name = format!("hook-{at}");
            let replicas = Replicas::start(&cluster, &name, 1);
            cluster.configure(
                VALIDATING,
                &name,
                &[entry("a.b.c", replicas.client_config("/"), json!({}))],
            );
            replicas
        };
        let mut servers = Vec::from_iter((0..count).map(start));
        let mut webhooks = Vec::from_iter(servers.iter_mut().flat_map(|it| &mut it.pods));
        measure(name, &cluster, &mut webhooks, fault);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| beside_services("one webhook", 1, None));
        scope.spawn(|| beside_services("50 webhooks", 50, None));
        scope.spawn(|| beside_services("one with a wrong CA", 1, Some(Fault::RegeneratedCa)));
        let (cluster, mut webhook) = cluster_with_a_private_webhook();
        cluster.configure(
            VALIDATING,
            "hook",
            &[entry("a.b.c", webhook.client_config("/"), json!({}))],
        );
        measure("one that only the apiserver can call", &cluster, &mut [&mut webhook], None);
    });
}

fn engage() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.install("hook", &webhook, &json!({"timeoutSeconds": 3}));
    let guard = discovering(&cluster, "disengageAfter=4s");
    for fault in [Fault::Refused, Fault::RegeneratedCa, Fault::Hung] {
        let mut first_tries = 0;
        let once = |_| {
            webhook.cure();
            wait_until("it stands by", || {
                guard.await_state("protected").contains("lifeline")
                    && guard.metric("engaged", &[]) == Some(0.0)
            });
            // So that the fault falls anywhere between two probes or scrapes.
            sleep(Duration::from_millis(fastrand::u64(
                ..if fault == Fault::Hung { 10_000 } else { 2000 },
            )));
            webhook.inject(fault);
            if fault == Fault::Hung {
                assert!(!cluster.try_pod("shop", "web").is_ok());
            }
            let (failed, mut took) = (Instant::now(), Duration::ZERO);
            first_tries += usize::from(
                fault != Fault::Hung && cluster.try_controllers_pod("kube-system", "cni").is_ok(),
            );
            let tenant =
                || (sleep(Duration::from_millis(50)), drop(cluster.try_pod("shop", "web"))).1;
            under_traffic(tenant, || {
                match fault {
                    Fault::Hung => {
                        wait_until("it engages", || guard.metric("engaged", &[]) == Some(2.0))
                    }
                    _ => wait_until("a critical pod is admitted", || {
                        cluster.try_pod("kube-system", "cni").is_ok()
                    }),
                }
                took = failed.elapsed();
            });
            took.as_secs_f64()
        };
        let until = if fault == Fault::Hung {
            "the first failure until it has engaged"
        } else {
            "the fault until a person's pod in kube-system is admitted"
        };
        println!("{fault:?}, from {until}: {} s", summary((0..5).map(once).collect()));
        if fault != Fault::Hung {
            println!("  a controller's pod was admitted at the first try {first_tries} times of 5");
        }
    }
}

/// In a large cluster, with and without updates that a tenant can make.
fn churn() {
    let cluster = Cluster::with("kube-apiserver", |_| Vec::new());
    let (steady, mut webhook) = (Webhook::start(), Webhook::start());
    (0..5000).for_each(|at| cluster.namespace(&format!("tenant-{at}")));
    for at in 1..500 {
        let on_widgets =
            json!({"rules": [{"apiGroups": ["example.com"], "resources": ["widgets"]}]});
        let entries = [entry(&format!("e{at}.b.c"), steady.client_config("/"), on_widgets)];
        cluster.configure(VALIDATING, &format!("other-{at}"), &entries);
    }
    cluster.install("hook", &webhook, &json!({}));
    let guard = discovering(&cluster, "disengageAfter=2s");
    for is_churning in [false, true] {
        let update = || {
            sleep(Duration::from_millis(200));
            let mark = json!({"at": fastrand::u32(..).to_string()});
            let patch = json!({"metadata": {"labels": mark, "annotations": mark}});
            if is_churning {
                cluster.patch("/api/v1/namespaces/shop", &patch);
            }
        };
        let mut once = |_| {
            webhook.cure();
            wait_until("it stands by", || {
                cluster.stage(VALIDATING, "hook").as_deref() == Some("resting")
            });
            sleep(Duration::from_millis(fastrand::u64(..2000)));
            webhook.inject(Fault::Refused);
            let failed = Instant::now();
            wait_until("a critical pod is admitted", || {
                cluster.try_pod("kube-system", "cni").is_ok()
            });
            failed.elapsed().as_secs_f64()
        };
        under_traffic(update, || {
            let updates =
                if is_churning { "five updates of a namespace a second" } else { "no updates" };
            let times = summary((0..7).map(&mut once).collect());
            println!("500 configurations, 5,000 namespaces and {updates}: engaged in {times} s");
        });
    }
    println!("  the guard's memory: {:.0} MiB", guard.process.peak_mib());
}

fn scale() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    for name in (0..30).map(|at| format!("hook-{at}")) {
        let one =
            |at| entry(&format!("e{at}.b.c"), webhook.client_config(&format!("/{at}")), json!({}));
        cluster.configure(VALIDATING, &name, &(0..10).map(one).collect::<Vec<Value>>());
    }
    let started = Instant::now();
    discovering(&cluster, "discover.mode=split").await_state("protected");
    println!("from start to 300 entries in 30 configurations split: {:.1?}", started.elapsed());
}

fn idle() {
    let cluster = Cluster::start();
    let webhook = |at| {
        let (name, replicas) =
            (format!("hook-{at}"), Replicas::start(&cluster, &format!("hook-{at}"), 1));
        cluster.configure(
            VALIDATING,
            &name,
            &[entry("a.b.c", replicas.client_config("/"), json!({}))],
        );
        replicas
    };
    let _webhooks: Vec<_> = (0..50).map(webhook).collect();
    let guard = discovering(&cluster, "discover.enabled=true");
    guard.await_state("protected");
    sleep(Duration::from_secs(10));
    let (started, before, versions) =
        (Instant::now(), guard.process.cpu_time(), cluster.versions());
    sleep(Duration::from_secs(60));
    let share = (guard.process.cpu_time() - before).div_duration_f64(started.elapsed());
    let written = cluster.versions().iter().filter(|it| !versions.contains(it)).count();
    println!(
        "idle, with 50 webhooks discovered: {:.1}% of a core, {:.1} MiB, {written} configurations written",
        100.0 * share,
        guard.process.peak_mib()
    );
}
