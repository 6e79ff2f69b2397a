//! The chart's defaults, on a cluster with a policy on everything, an injector, and two webhooks that
//! gate each other. Each exempts only its own namespace.

use serde_json::{Value, json};

use super::lab::{Lab, SWITCH, repository, scenario};
use crate::support::apiserver::{MUTATING, VALIDATING, entry, everything};
use crate::support::assert_has;
use crate::support::webhook::Webhook;

const WEBHOOKS: [(&str, &str); 4] =
    [("injector", MUTATING), ("mesh", MUTATING), ("quota", VALIDATING), ("policy", VALIDATING)];

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn it_loses_every_node_whose_endpoints_then_hang_and_comes_back() {
    scenario(|lab| {
        let _webhook = build(lab, || {});
        lab.run("drill", 0);
        lose_everything(lab, true);
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn so_it_does_where_they_refuse_and_without_the_lifeline_drill_says_that_it_would_not() {
    scenario(|lab| {
        let _webhook = build(lab, || {});
        lab.run("drill", 0);
        lose_everything(lab, false);

        lab.helm("upgrade", &["--set", "lifeline=false,disengageAfter=5s"]);
        lab.wait("the lifelines are gone", || {
            !json!(lab.configurations()).to_string().contains("--guard")
        });
        assert_has(&lab.run("drill", 1), &["does not recover", r#""lifeline":true"#]);
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn it_survives_the_drain_of_a_node_with_three_of_them_and_a_frozen_policy_ends_no_election() {
    scenario(|lab| {
        let webhook = build(lab, || {
            lab.join(3);
            lab.await_schedulable(3);
            lab.kubectl("cordon node-2");
        });
        lab.kubectl("drain node-2 --ignore-daemonsets --timeout 5m");
        await_recovery(lab, 3);

        lab.take_cpu_priority();
        let leaders = lab.leaders();
        webhook.freeze(true);
        lab.await_renewals("with the guard running");
        lab.kubectl("-n kube-system scale deployment/webhook-guard --replicas 0");
        lab.wait("the guard is dead", || lab.guard_processes().is_empty());
        lab.await_renewals("with the guard dead");
        assert_eq!(lab.leaders(), leaders);
    });
}

/// All runs on node 2, but for what `before_the_policy` brings about.
fn build(lab: &Lab, before_the_policy: impl Fn()) -> Webhook {
    lab.retire_first_kubelet();
    lab.apply(&repository("tests/suite/nodes/manifests/cni.yaml"), Some("kube-system"));
    lab.join(2);
    lab.await_ready(2);
    let names = WEBHOOKS.map(|(name, _)| format!("hook.{name}.svc"));
    let webhook = Webhook::at(
        format!("{SWITCH}:8443").parse().unwrap(),
        &names.each_ref().map(String::as_str),
    );
    deploy(lab, "shop");
    for (name, _) in WEBHOOKS {
        if name == "policy" {
            ["shop", "injector", "mesh", "quota"].iter().for_each(|name| await_pod(lab, name, 2));
            before_the_policy();
        }
        lab.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        let spec =
            json!({"selector": {"app": "hook"}, "ports": [{"port": 443, "targetPort": 8443}]});
        lab.create(
            &format!("/api/v1/namespaces/{name}/services"),
            &json!({"metadata": {"name": "hook"}, "spec": spec}),
        );
        deploy(lab, name);
    }
    // As every real policy engine has.
    lab.kubectl(
        "create clusterrolebinding policy --clusterrole view --serviceaccount policy:default",
    );
    lab.kubectl("-n policy rollout status deployment/hook --timeout 5m");
    for (name, kind) in WEBHOOKS {
        let mut more = if name == "policy" { everything() } else { json!({}) };
        more["namespaceSelector"] = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [name]}]});
        let config = json!({"service": {"namespace": name, "name": "hook"}, "caBundle": webhook.ca.base64()});
        lab.create(kind, &json!({"metadata": {"name": name}, "webhooks": [entry(&format!("{name}.example.com"), config, more)]}));
    }
    lab.await_enforcement();
    lab.helm("install", &[]);
    lab.await_protected();
    webhook
}

fn deploy(lab: &Lab, namespace: &str) {
    let container = json!({"name": "hook", "image": "gmsa-webhook:1", "readinessProbe": {"tcpSocket": {"port": 8443}, "periodSeconds": 1}});
    let template = json!({"metadata": {"labels": {"app": "hook"}}, "spec": {"containers": [container], "terminationGracePeriodSeconds": 1}});
    let spec = json!({"selector": {"matchLabels": {"app": "hook"}}, "template": template});
    lab.create(
        &format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
        &json!({"metadata": {"name": "hook"}, "spec": spec}),
    );
}

fn lose_everything(lab: &Lab, hangs: bool) {
    lab.lose(2, hangs);
    lab.note("every node and every pod is lost");
    lab.restart_control_plane();
    lab.join(3);
    await_recovery(lab, 3);
}

fn await_recovery(lab: &Lab, node: u8) {
    WEBHOOKS.iter().for_each(|(name, _)| await_pod(lab, name, node));
    await_pod(lab, "shop", node);
    lab.await_enforcement();
}

fn await_pod(lab: &Lab, namespace: &str, node: u8) {
    let is_ready_there = |pod: &Value| {
        pod["spec"]["nodeName"] == format!("node-{node}")
            && pod["status"]["containerStatuses"][0]["ready"] == true
    };
    lab.wait(&format!("{namespace} runs on node-{node}"), || {
        let pods = lab.get(&format!("/api/v1/namespaces/{namespace}/pods"));
        pods["items"].as_array().into_iter().flatten().any(is_ready_there)
    });
}
