//! `rescue` frees any request, takes an entry's name, and finishes the recovery.

use serde_json::json;

use super::doctor::{flowed, routing_cluster, server};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::protecting::CANARY;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, under_traffic, wait_until};

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_bad_allowance_is_refused_with_the_nearest_match_and_changes_nothing() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.install("hook", &webhook, &json!({}));
    let before = cluster.versions();
    for (allowance, says) in [
        ("drian", "did you mean drain?"),
        ("usr=ann", "did you mean user?"),
        ("operation=creat", "did you mean CREATE?"),
        ("resource=deployments", "Did you mean deployments.apps?"),
        ("resource=pod", "Did you mean pods?"),
    ] {
        cluster.run("admin", &["rescue", "hook", "--allow", allowance]).failure(&[says]);
    }
    assert_eq!(cluster.versions(), before);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn an_entrys_name_that_several_share_selects_those_that_fail() {
    let (cluster, mut dead, well) = (Cluster::start(), Webhook::start(), Webhook::start());
    for (name, webhook) in [("dead", &dead), ("well", &well)] {
        cluster.configure(
            VALIDATING,
            name,
            &[entry("same.example.com", webhook.client_config("/"), json!({}))],
        );
    }
    cluster
        .run("admin", &["rescue", "same.example.com"])
        .failure(&["dead, well each have", "none is seen to fail"]);
    dead.inject(Fault::Refused);
    let said = flowed(&cluster.run("admin", &["rescue", "same.example.com"]).success().stdout);
    assert_has(&said, &["rescues those that are failing: dead"]);
    assert!(
        cluster.try_pod("kube-system", "p").is_ok()
            && cluster.condition(VALIDATING, "well").is_none()
    );
    cluster.run("admin", &["rescue", "same.example.com", "--undo"]).success();
    assert_eq!(cluster.condition(VALIDATING, "dead"), None);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_guard_keeps_an_allowance_until_the_webhook_recovers_and_the_record_says_who_asked() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.install("hook", &webhook, &json!({}));
    let guard = cluster.default_guard().with(json!({"cluster": {"disengageAfter": "1s"}})).start();
    guard.await_state("protected");
    webhook.inject(Fault::Refused);
    wait_until("it engages", || cluster.try_pod("kube-system", "p").is_bypass());
    cluster.run("admin", &["rescue", "hook", "--allow", "namespace=shop"]).success();
    wait_until("the guard admits and records it", || cluster.try_pod("shop", "p").is_bypass());
    assert!(!cluster.try_pod("default", "p").is_ok());
    assert_has(&flowed(&guard.status_text()), &["also lets through namespace=shop"]);
    assert_has(
        &flowed(&cluster.run("admin", &["report", "--all"]).success().stdout),
        &["Asked for by admin: rescue --allow namespace=shop"],
    );

    webhook.cure();
    wait_until("the allowance is gone", || {
        cluster.try_pod("shop", "p");
        [MUTATING, VALIDATING]
            .iter()
            .all(|kind| !cluster.condition(kind, "hook").unwrap().contains("shop"))
    });
    cluster.await_admission();
    webhook.inject(Fault::Refused);
    wait_until("it engages again", || cluster.try_pod("kube-system", "p").is_bypass());
    assert!(!cluster.try_pod("shop", "p").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn what_everyone_let_in_is_listed_and_rechecked() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.install("hook", &webhook, &everything());
    webhook.inject(Fault::Refused);
    cluster.run("admin", &["rescue", "hook", "--allow", "drain"]).success();
    cluster.run("admin", &["rescue", "hook", "--everyone"]).success();
    cluster.create_pod("shop", "deny-me").ok();
    webhook.cure();
    assert!(cluster.try_pod("shop", "deny-too").is_denial());
    cluster.run("admin", &["rescue", "hook", "--undo"]).success();
    cluster.await_admission();
    let report = cluster.report(&["--recheck"]);
    let rescue =
        report["gaps"].as_array().unwrap().iter().find(|gap| gap["kind"] == "rescue").unwrap();
    // The first time, the dead webhook refused the question of who asks.
    let asked = json!([{"by": "the kubeconfig's user admin", "flags": "--allow drain"}, {"by": "admin", "flags": "--everyone"}]);
    assert_eq!(rescue["asked"], asked);
    let made = rescue["objects"].as_array().unwrap().iter().find(|made| made["name"] == "deny-me");
    assert_eq!(made.unwrap()["recheck"]["result"], "denied");
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn an_administrator_can_cordon_and_delete_a_node_by_default_but_not_drain_it() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    cluster.create_pod("shop", "web").ok();
    cluster.install("hook", &webhook, &everything());
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    assert!(
        !cluster.condition(VALIDATING, "hook").unwrap().contains("system:masters"),
        "no person is in the lifeline"
    );
    webhook.inject(Fault::Refused);
    let cordon = json!({"spec": {"unschedulable": true}});
    wait_until("it can be cordoned", || {
        cluster.request(None, "PATCH", "/api/v1/nodes/n1", &cordon).is_ok()
    });
    assert!(!cluster.request(Some(("ann", &[])), "PATCH", "/api/v1/nodes/n1", &cordon).is_ok());
    assert!(!cluster.try_eviction("shop", "web").is_ok());
    cluster.tool("kubectl", &["delete", "node", "n1"]).success();
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_workload_whose_status_counts_pods_that_are_gone_is_woken() {
    let cluster = routing_cluster();
    cluster.plant_service("hook", 8443.into());
    for (namespace, name) in [("hooks", "hook"), ("kube-system", "dns"), ("kube-system", "well")] {
        cluster.plant_workload("ReplicaSet", namespace, name, true);
    }
    for path in ["hooks/pods/hook-own", "kube-system/pods/dns-own"] {
        cluster.delete(&format!("/api/v1/namespaces/{path}"));
    }
    cluster.configure(
        MUTATING,
        "hook",
        &[entry("a.b.c", json!({"service": {"namespace": "hooks", "name": "hook"}}), everything())],
    );
    let said = flowed(&cluster.run("admin", &["rescue", "--broken"]).stdout);
    assert_has(
        &said,
        &[
            "woke replicaset/hook in hooks",
            "woke replicaset/dns in kube-system",
            "not all pods are made yet",
        ],
    );
    assert!(!said.contains("replicaset/well"), "{said}");
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn once_a_webhook_works_again_the_tenants_workloads_that_it_blocked_are_woken() {
    for command in [
        &["repair", "hook", "--yes", "--secret", "hooks/ca"][..],
        &["rescue", "hook", "--until-healthy"],
    ] {
        let (cluster, is_repair) = (routing_cluster(), command[0] == "repair");
        let webhook = cluster.plant_server("hook");
        let secret =
            json!({"metadata": {"name": "ca"}, "stringData": {"ca.crt": webhook.ca.pem()}});
        cluster.create("/api/v1/namespaces/hooks/secrets", &secret);
        cluster.namespace("exempt");
        let workloads =
            [("shop", "blocked", false), ("shop", "whole", true), ("exempt", "other", false)];
        workloads.iter().for_each(|(namespace, name, has_pods)| {
            cluster.plant_workload("ReplicaSet", namespace, name, *has_pods)
        });
        let trusted = if is_repair { server("hook").ca.base64() } else { webhook.ca.base64() };
        let config =
            json!({"service": {"namespace": "hooks", "name": "hook"}, "caBundle": trusted});
        let others = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["exempt"]});
        cluster.configure(
            VALIDATING,
            "hook",
            &[entry("a.b.c", config, json!({"namespaceSelector": {"matchExpressions": [others]}}))],
        );
        let read = || {
            workloads.map(|(namespace, name, _)| {
                cluster
                    .get(&format!("/apis/apps/v1/namespaces/{namespace}/replicasets/{name}"))
                    .json()["metadata"]
                    .take()
            })
        };
        let before = read();
        assert_has(
            &cluster.run("admin", command).success().stdout,
            &["woke ReplicaSet shop/blocked"],
        );
        let after = read();
        assert_eq!(
            [0, 1, 2].map(|at| before[at]["resourceVersion"] != after[at]["resourceVersion"]),
            [true, false, false]
        );
        assert!(after[0]["annotations"].is_null());
    }
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_dry_run_works_while_guards_keep_writing() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.install("hook", &webhook, &json!({}));
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    cluster.run("admin", &["release", "hook"]).success();
    let write = || {
        let touch = json!({"metadata": {"annotations": {"beat": fastrand::u32(..).to_string()}}});
        for path in [format!("{MUTATING}/{CANARY}"), format!("{VALIDATING}/hook")] {
            cluster.request(None, "PATCH", &path, &touch);
        }
    };
    under_traffic(write, || {
        for _ in 0..3 {
            let said = cluster.run("admin", &["rescue", "hook", "--dry-run"]).success().stdout;
            assert_has(&said, &["the list of what is released", "This was a dry run"]);
        }
    });
}
