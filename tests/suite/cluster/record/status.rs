//! `status` through the apiserver.

use serde_json::{Value, json};

use super::{CONFIG_MAPS, on, replica, stop};
use crate::support::apiserver::{Cluster, MUTATING, pod};
use crate::support::guard::Setup;
use crate::support::protecting::protected;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_for, wait_until};

fn await_status(cluster: &Cluster, text: &str) -> String {
    let status = || {
        cluster
            .run("nobody", &["status", "-v"])
            .stdout
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    wait_for(&format!("status says {text:?}"), || Some(status()).filter(|it| it.contains(text)))
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn it_merges_the_replicas_shows_where_they_disagree_and_works_once_they_are_dead() {
    let (cluster, mut webhook, first) = protected("split", &on(&["pods"]));
    cluster.run("nobody", &["status"]).failure(&["a permission is missing"]);
    let reader =
        serde_saphyr::from_multiple::<Value>(include_str!("../../../../docs/report-rbac.yaml"))
            .unwrap();
    reader.iter().for_each(|role| cluster.grant("nobody", role));
    cluster
        .run("admin", &["status", "--guard", "other"])
        .failure(&["configmap/other-status", "--namespace"]);
    await_status(&cluster, "No problems");

    webhook.inject(Fault::Refused);
    cluster.create_as_alice("pods", &pod("past-the-first"));
    let mut second = replica(&cluster, &first, "second").start();
    second.reconfigure(|config| config["unknownKey"] = 1.into());
    assert_has(
        &await_status(&cluster, "not usable for second"),
        &["The replicas disagree", "unknownKey", "second running"],
    );
    // Two routes to one server are one cause.
    first.await_health(false);
    wait_until("one of them is an echo", || {
        first.metric("same_cause", &[("side", "backend")]) == Some(1.0)
    });

    stop(&first);
    wait_until("the second replica is called", || {
        cluster.try_pod("kube-system", "past-the-second").is_bypass()
    });
    let merged = await_status(&cluster, "past-the-second");
    assert_has(&merged, &["CREATE pods kube-system/past-the-first", "alice", "hook (validating)"]);
    assert!(!merged.contains("disagree"));

    second.process.signal("KILL");
    assert_has(
        &await_status(&cluster, "No replica of the guard is running"),
        &["second silent", "s ago", "past-the-first", "is OLD", "webhook-guard doctor"],
    );
    let json: Value =
        serde_json::from_str(&cluster.run("nobody", &["status", "-o", "json"]).success().stdout)
            .unwrap();
    assert!(
        json["replicas"][0]["ageSeconds"].as_i64().unwrap() >= 30
            && json["ready"] == false
            && json["routes"].is_array()
            && json["ledger"]["dropped"] == 0
    );
    let report = cluster.run("nobody", &["report"]).success().stdout;
    assert!(
        report.contains("no guard was running") && !report.contains("Could not list"),
        "{report}"
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_override_that_can_never_apply_in_its_mode_is_reported() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &json!({}));
    let lifting = |name: &str, namespace: &str| {
        let rule = json!({"namespaces": [namespace], "users": ["system:serviceaccount:shop:operator"], "resources": ["pods"]});
        json!({"name": name, "match": rule, "denial": "no", "expires": "2999-01-01T00:00:00Z"})
    };
    let overrides = json!({"overrides": [lifting("system", "kube-*"), lifting("tenant", "shop")]});
    let mut guard = Setup::protecting(&cluster, &["hook"], "observe").with(overrides).start();
    for (mode, reasons) in [
        ("observe", ["only observed", "only observed"]),
        ("standby", ["null", "matches none"]),
        ("split", ["null", "matches none"]),
        ("inline", ["null", "null"]),
    ] {
        guard.reconfigure(|config| config["cluster"]["protect"][0]["mode"] = mode.into());
        wait_until(&format!("the overrides are judged under {mode}"), || {
            let status = guard.status();
            let is_reported = guard.status_text().contains("The override tenant can never apply");
            status["cluster"]["protection"][0]["mode"] == mode
                && (0..2)
                    .all(|at| status["overrides"][at]["idle"].to_string().contains(reasons[at]))
                && is_reported == (mode != "inline")
        });
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn it_waits_for_the_first_status_of_a_new_guard() {
    for is_from_helm in [true, false] {
        let (cluster, webhook) = (Cluster::start(), Webhook::start());
        cluster.install("hook", &webhook, &on(&["pods"]));
        if is_from_helm {
            cluster.create(CONFIG_MAPS, &json!({"metadata": {"name": "webhook-guard-status"}}));
        }
        let _guard = cluster.default_guard().start();
        wait_until("something shows that it is installed", || {
            is_from_helm || cluster.configuration(MUTATING, "0--webhook-guard-canary").is_some()
        });
        assert_has(&cluster.run("admin", &["status"]).success().stdout, &["1 replica running"]);
    }
}
