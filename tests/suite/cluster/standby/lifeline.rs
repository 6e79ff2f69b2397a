//! What stays in place on standby, with no guard running.

use serde_json::{Value, json};

use super::{on_standby, setup};
use crate::cluster::doctor::Report;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything, pod};
use crate::support::guard::Setup;
use crate::support::opa::Opa;
use crate::support::pki::Ca;
use crate::support::protecting::REPLICA_SET_CONTROLLER;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces";

/// Each write's user, path and object, and whether a cold start needs it.
fn writes() -> Vec<(&'static str, String, Value, bool)> {
    let named = || json!({"metadata": {"name": "deny-me"}});
    let pods = |namespace| format!("/api/v1/namespaces/{namespace}/pods");
    vec![
        (
            "system:apiserver",
            "/apis/rbac.authorization.k8s.io/v1/clusterroles".into(),
            named(),
            true,
        ),
        ("system:kube-scheduler", format!("{LEASES}/kube-system/leases"), named(), true),
        ("system:node:n", format!("{LEASES}/kube-node-lease/leases"), named(), true),
        ("system:node:n", "/api/v1/nodes".into(), named(), true),
        ("system:node:n", "/apis/storage.k8s.io/v1/csinodes".into(), named(), true),
        (REPLICA_SET_CONTROLLER, pods("kube-system"), pod("deny-me"), true),
        (
            "system:apiserver",
            "/api/v1/namespaces".into(),
            json!({"metadata": {"name": "kube-public"}}),
            true,
        ),
        (
            "system:apiserver",
            "/api/v1/namespaces".into(),
            json!({"metadata": {"generateName": "deny-"}}),
            false,
        ),
        ("system:apiserver", "/api/v1/namespaces".into(), named(), false),
        (REPLICA_SET_CONTROLLER, pods("shop"), pod("deny-me"), false),
        (REPLICA_SET_CONTROLLER, pods("default"), pod("deny-me"), false),
        ("ann", pods("kube-system"), pod("deny-me"), false),
        ("ann", format!("{LEASES}/kube-system/leases"), named(), false),
    ]
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn with_the_guard_dead_a_webhook_is_asked_once_about_all_and_a_dead_one_blocks_all_but_a_cold_start()
 {
    let (cluster, mut webhook, guard) = on_standby(&everything(), "1m");
    cluster.await_admission();
    drop(guard);
    let send = |(user, path, object, _): &(&str, String, Value, bool)| {
        let groups: &[&str] =
            if user.starts_with("system:node:") { &["system:nodes"] } else { &[] };
        cluster.request(Some((user, groups)), "POST", &format!("{path}?dryRun=All"), object)
    };
    webhook.answer(|seen| seen.deny("no"));
    for write in writes() {
        webhook.take_seen();
        assert!(send(&write).is_denial() && webhook.seen().len() == 1, "{write:?}");
    }
    for fault in [Fault::Refused, Fault::RegeneratedCa, Fault::Http500] {
        webhook.inject(fault);
        writes().iter().for_each(|write| {
            assert_eq!(
                !send(write).message().contains("failed calling"),
                write.3,
                "{fault:?} {write:?}"
            )
        });
    }
}

#[test]
#[ignore = "needs kube-apiserver, helm and opa: run `make test`"]
fn real_opa_judges_a_persons_pod_in_kube_system_with_the_default_guard_dead() {
    let (cluster, opa) = (Cluster::start(), Opa::start(false));
    cluster.configure(
        VALIDATING,
        "opa",
        &[entry("opa.example.com", opa.client_config(), everything())],
    );
    let guard = Setup::from_chart(&cluster, &cluster.grant_chart_rbac("lifeline=true")).start();
    guard.await_reason("protected", &["lifeline"]);
    drop(guard);
    cluster.await_admission();
    assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
    assert!(cluster.try_controllers_pod("kube-system", "deny-me").is_denial());
}

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn only_an_entry_that_could_stop_a_cold_start_is_touched_and_drill_knows_when_one_lacks_its_lifeline()
 {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let exempt = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system"]});
    let leases = |seconds| json!({"failurePolicy": "Ignore", "timeoutSeconds": seconds, "rules": [{"apiGroups": ["*"], "resources": ["leases"], "operations": ["*"]}]});
    let entries = [
        ("pods.a.b", json!({})),
        ("exempt.a.b", json!({"namespaceSelector": {"matchExpressions": [exempt]}})),
        ("secrets.a.b", json!({"rules": [{"resources": ["secrets"]}]})),
        ("lenient.a.b", json!({"failurePolicy": "Ignore"})),
        ("stalls.a.b", leases(10)),
    ];
    let entries = entries.map(|(name, more)| entry(name, webhook.client_config("/"), more));
    cluster.configure(VALIDATING, "hook", &entries);
    cluster.configure(MUTATING, "exempt", &entries[1..3]);
    let mut guard = Setup::from_chart(&cluster, &cluster.grant_chart_rbac("lifeline=true")).start();
    wait_until("it has its lifeline", || guard.metric("lifeline", &[]) == Some(1.0));
    guard.await_state("protected");
    let live = cluster.configuration(VALIDATING, "hook").unwrap();
    let conditioned =
        live["webhooks"].as_array().unwrap().iter().map(|it| it["matchConditions"].is_array());
    assert_eq!(Vec::from_iter(conditioned), [true, false, false, false, true]);
    assert_eq!(cluster.configuration(MUTATING, "exempt").unwrap()["metadata"]["generation"], 1);
    cluster.run("admin", &["drill"]).success();

    guard.reconfigure(|config| config["cluster"]["lifeline"] = false.into());
    wait_until("it is gone", || cluster.configuration(VALIDATING, "hook--guard").is_none());
    let labels = [("kind", "validating"), ("configuration", "hook")];
    assert_eq!(guard.metric("lifeline", &labels), Some(0.0));
    assert_eq!(guard.metric("protected", &[labels[1], ("state", "partial")]), Some(1.0));
    let drill = cluster.run("admin", &["drill"]);
    assert_eq!(drill.code, 1);
    assert_has(&drill.stdout, &["Deployment kube-system/webhook-guard", r#""lifeline":true"#]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_running_guard_keeps_a_direct_entry_current_and_without_one_doctor_calls_a_stale_one_an_error()
{
    let (cluster, mut webhook, guard) = on_standby(&json!({}), "1s");
    let mut rotate = || {
        webhook.ca = Ca::new("next");
        webhook.cure();
        let patch = json!([{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": webhook.ca.base64()}]);
        [MUTATING, VALIDATING]
            .iter()
            .for_each(|kind| drop(cluster.patch(&format!("{kind}/hook"), &patch)));
    };
    let is_asked = || cluster.try_controllers_pod("kube-system", "deny-me").is_denial();
    rotate();
    wait_until("the twins follow", || {
        let config = |kind, name| {
            cluster.configuration(kind, name).unwrap()["webhooks"][0]["clientConfig"].take()
        };
        [MUTATING, VALIDATING]
            .iter()
            .all(|kind| config(kind, "hook") == config(kind, "hook--guard"))
    });
    super::await_rest(&cluster);
    wait_until("the webhook is asked", is_asked);

    drop(guard);
    rotate();
    wait_until("it is skipped", || !is_asked());
    let report = Report::of(&cluster, "admin", &[]);
    assert!(report.findings().any(|it| it["severity"] == "error"
        && it["summary"].as_str().unwrap().contains("another address or CA")));
    let _guard = setup(&cluster, "standby", "1s").start();
    wait_until("a guard mends it", is_asked);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn what_the_lifeline_admits_before_the_guard_is_in_the_path_is_in_a_gap() {
    for fault in [Fault::Refused, Fault::Http500] {
        let (cluster, mut webhook, guard) = on_standby(&json!({}), "1m");
        cluster.await_admission();
        // The guard has then read the apiserver's counters once.
        cluster.try_pod("shop", "web").ok();
        super::await_view(&guard, "reaches");
        webhook.inject(fault);
        let path = "/api/v1/namespaces/kube-system/pods";
        cluster.request(Some((REPLICA_SET_CONTROLLER, &[])), "POST", path, &pod("first")).ok();
        wait_until(&format!("the report lists it after {fault:?}"), || {
            let report = cluster.run("admin", &["report", "-o", "json"]).stdout;
            let report = serde_json::from_str::<Value>(&report).unwrap_or_default();
            let mut gaps = report["gaps"].as_array().into_iter().flatten();
            gaps.any(|gap| {
                gap["kind"] == "failed-open" && gap["objects"].to_string().contains("first")
            })
        });
    }
}
