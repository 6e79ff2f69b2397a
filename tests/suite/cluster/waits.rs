//! A slow webhook gets the time that the apiserver would have given it, or the cut is reported.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::guard::{Guard, Setup};
use crate::support::protecting::protected;
use crate::support::webhook::{Webhook, by_name};
use crate::support::{assert_has, wait_until};

/// It takes `deny-N` and `mutate-N` N milliseconds to get their verdicts.
fn slow_down(webhook: &Webhook) {
    webhook.answer(|seen| {
        let millis = seen.name().rsplit('-').next().and_then(|it| it.parse().ok());
        by_name(seen).after(Duration::from_millis(millis.unwrap_or(0)))
    });
}

fn protect(cluster: &Cluster, names: &[&str], each: &Value) -> Guard {
    cluster.grant_documented_rbac(names);
    let config = json!({"cluster": {"protect": vec![each; names.len()]}});
    let guard = Setup::protecting(cluster, names, "split").with(config).start();
    guard.await_state("protected");
    cluster.await_admission();
    guard
}

fn doctor(cluster: &Cluster) -> String {
    cluster.run("admin", &["doctor", "--via", "none", "-o", "json"]).stdout
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_verdict_within_the_webhooks_own_timeout_stands() {
    for (mode, timeout, millis) in [("split", 10, 4000), ("inline", 3, 2100), ("split", 1, 800)] {
        let (cluster, webhook, guard) = protected(mode, &json!({"timeoutSeconds": timeout}));
        slow_down(&webhook);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    assert!(cluster.try_pod("kube-system", &format!("deny-{millis}")).is_denial())
                });
            }
            let mutated = cluster.try_pod("kube-system", &format!("mutate-{millis}")).ok();
            assert_eq!(mutated.json()["metadata"]["labels"]["mutated"], "yes");
        });
        assert_eq!(guard.count("bypassed"), 0.0);
        assert!(guard.is_healthy() && !doctor(&cluster).contains("wait-shortened"));
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_static_route_waits_for_what_the_timeout_allows_and_reports_a_verdict_that_it_missed() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let guard = Setup::before(&webhook).start();
    slow_down(&webhook);
    let entry = entry("a.b.c", guard.client_config("/validate"), json!({"timeoutSeconds": 6}));
    cluster.configure(VALIDATING, "hook", &[entry]);
    cluster.await_admission();
    assert!(cluster.try_pod("kube-system", "deny-3500").is_denial());
    assert_has(&guard.status_text(), &["No problems"]);
    assert!(cluster.try_pod("kube-system", "deny-5200").is_bypass());
    wait_until("it is reported", || guard.status_text().contains("bypassed after 4.75s"));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_budgets_of_leases_and_nodes_shorten_nothing_else_and_every_cut_is_reported() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    slow_down(&webhook);
    for (kind, name) in [(MUTATING, "a"), (MUTATING, "b"), (VALIDATING, "c")] {
        let entry = entry(&format!("{name}.b.c"), webhook.client_config("/"), everything());
        cluster.configure(kind, name, &[entry]);
    }
    let guard = protect(&cluster, &["a", "b", "c"], &json!({"maxWait": "20s"}));
    for name in ["deny-1000", "deny-4000"] {
        assert!(cluster.try_pod("kube-system", name).is_denial(), "{name}");
    }
    let cuts = [
        "critical requests wait 6.75s for a.b.c, not its own 10s, because of the time budget of 25s",
        "writes of nodes wait 750ms for b.b.c",
        "writes of leases wait 500ms for c.b.c",
    ];
    assert_has(&guard.status().to_string(), &cuts);
    assert_has(&doctor(&cluster), &cuts);
    assert_has(&crate::support::flowed(&guard.status_text()), &cuts);
    // The twins' narrowed rules still cover what the conditions exclude.
    let node = json!({"metadata": {"name": "deny-0"}});
    assert!(cluster.as_kubelet("POST", "/api/v1/nodes", &node).is_denial());
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
    assert!(cluster.as_kubelet("POST", leases, &node).is_denial());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_explicit_max_wait_bounds_the_wait_and_is_reported() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    slow_down(&webhook);
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", webhook.client_config("/"), json!({}))]);
    let guard = protect(&cluster, &["hook"], &json!({"maxWait": "1s"}));
    assert!(cluster.try_pod("kube-system", "deny-3000").is_bypass());
    for report in [guard.status().to_string(), doctor(&cluster)] {
        assert_has(&report, &["wait 1s for a.b.c, not its own 10s, because of maxWait"]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_hung_guard_before_reinvoked_webhooks_stays_within_the_budget() {
    let (cluster, webhook, other) = (Cluster::start(), Webhook::start(), Webhook::start());
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    let mut more = json!({"timeoutSeconds": 30, "reinvocationPolicy": "IfNeeded"});
    more["rules"] = everything()["rules"].take();
    for name in ["a", "b"] {
        let entry = entry(&format!("{name}.b.c"), webhook.client_config("/"), more.clone());
        cluster.configure(MUTATING, name, &[entry]);
    }
    let guard = protect(&cluster, &["a", "b"], &json!({}));
    // A later change of the object is what makes the apiserver call them again.
    other.answer(|seen| {
        seen.patch(json!([{"op": "add", "path": "/metadata/labels", "value": {"a": "b"}}]))
    });
    let rules = json!({"rules": [{"resources": ["pods", "nodes"], "operations": ["*"]}]});
    cluster.configure(MUTATING, "z", &[entry("z.b.c", other.client_config("/"), rules)]);
    cluster.await_admission();

    let skips = || {
        let metrics = cluster.get("/metrics").text();
        let series =
            "apiserver_admission_webhook_fail_open_count{name=\"webhook-guard-nodes.a.b.c\"";
        let line = metrics.lines().find(|line| line.starts_with(series));
        line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    };
    let before: u32 = skips();
    guard.process.signal("STOP");
    std::thread::scope(|scope| {
        // The apiserver's own deadline is 34s, and the kubelet's 10s.
        scope.spawn(|| cluster.try_pod("kube-system", "cni").ok());
        let change = json!({"metadata": {"annotations": {"a": "b"}}});
        cluster.as_kubelet("PATCH", "/api/v1/nodes/n1?timeout=10s", &change).ok();
    });
    assert_eq!(skips() - before, 2);
}
