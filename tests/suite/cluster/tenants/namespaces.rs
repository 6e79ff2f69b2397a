//! A namespace is critical only on an administrator's evidence.

use serde_json::json;

use crate::cluster::doctor::{Report, routing_cluster, service_config};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::protecting::BINDINGS;
use crate::support::wait_until;
use crate::support::webhook::{Answer, Fault, Webhook, by_name};

const OPERATOR: &str = "system:serviceaccount:tigera-operator:tigera-operator";
/// Each is a name that some preset knows.
const SQUATTED: [&str; 5] =
    ["calico-apiserver", "kube-flannel", "openshift-multus", "openshift-dns", "karpenter"];

/// Calico runs here, and tenants hold the other names, each with a binding of their own.
fn calico_and_squatters() -> (Cluster, Webhook) {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    for (namespace, account) in
        [("tigera-operator", "tigera-operator"), ("calico-system", "calico-node")]
    {
        cluster.namespace(namespace);
        cluster.bind_account(namespace, account);
    }
    for namespace in SQUATTED {
        cluster.namespace(namespace);
        cluster.bind_account(namespace, "default");
    }
    cluster.install("hook", &webhook, &json!({}));
    (cluster, webhook)
}

#[track_caller]
fn assert_only_calico_passes(cluster: &Cluster) {
    wait_until("Calico's pod passes", || cluster.try_pod("calico-system", "cni").is_ok());
    for namespace in SQUATTED {
        let passes = [cluster.try_pod(namespace, "p"), cluster.try_controllers_pod(namespace, "p")];
        assert!(passes.iter().all(|reply| !reply.is_ok()), "{namespace}");
    }
    let flannel = Some(("system:serviceaccount:kube-flannel:flannel", &[][..]));
    let path = "/api/v1/namespaces/shop/pods?dryRun=All";
    assert!(!cluster.request(flannel, "POST", path, &crate::support::apiserver::pod("p")).is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_guard_trusts_a_cnis_namespace_from_when_its_binding_appears_until_it_goes() {
    let (cluster, mut webhook) = calico_and_squatters();
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    webhook.inject(Fault::Refused);
    assert_only_calico_passes(&cluster);

    cluster.bind_account("kube-flannel", "flannel");
    wait_until("Flannel's pod passes", || cluster.try_pod("kube-flannel", "cni").is_ok());
    cluster.delete(&format!("{BINDINGS}/kube-flannel.flannel"));
    wait_until("it no longer does", || !cluster.try_pod("kube-flannel", "cni").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn rescue_doctor_and_drill_go_by_the_same_evidence() {
    let (cluster, mut webhook) = calico_and_squatters();
    for namespace in ["calico-system", "calico-apiserver"] {
        cluster.plant_workload("DaemonSet", namespace, "agent", true);
    }
    webhook.inject(Fault::Refused);
    cluster.await_admission();
    let said = || {
        let doctor = Report::of(&cluster, "admin", &[]).json.to_string();
        [doctor, cluster.run("admin", &["drill", "-o", "json"]).stdout]
    };
    assert!(said().iter().all(|text| text.contains("calico-system")));
    cluster.run("admin", &["rescue", "hook"]).success();
    assert_only_calico_passes(&cluster);
    for text in said() {
        assert!(SQUATTED.iter().all(|namespace| !text.contains(namespace)), "{text}");
    }

    cluster.bind_account("kube-flannel", "flannel");
    cluster.run("admin", &["rescue", "hook"]).success();
    wait_until("a second run finds Flannel", || cluster.try_pod("kube-flannel", "cni").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn calicos_operator_installs_it_past_a_dead_webhook_with_no_ready_node() {
    for has_guard in [true, false] {
        let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
        let setup = cluster.default_guard();
        cluster.namespace("tigera-operator");
        cluster.bind_account("tigera-operator", "tigera-operator");
        cluster.install("hook", &webhook, &everything());
        cluster.await_admission();
        webhook.inject(Fault::Refused);
        let guard = has_guard.then(|| setup.start());
        if guard.is_none() {
            cluster.run("admin", &["rescue", "hook"]).success();
        }
        let as_operator =
            |path, object| cluster.request(Some((OPERATOR, &[])), "POST", path, object);
        let namespace = json!({"metadata": {"name": "calico-system"}});
        wait_until("it makes the namespace", || {
            as_operator("/api/v1/namespaces", &namespace).is_ok()
        });
        assert!(!cluster.try_controllers_pod("calico-system", "early").is_ok(), "{has_guard}");

        let subject =
            json!({"kind": "ServiceAccount", "namespace": "calico-system", "name": "calico-node"});
        let role = json!({"kind": "ClusterRole", "name": "system:node"});
        let binding =
            json!({"metadata": {"name": "calico-node"}, "roleRef": role, "subjects": [subject]});
        as_operator(BINDINGS, &binding).ok();
        wait_until("its pod passes", || {
            cluster.try_controllers_pod("calico-system", "cni").is_ok()
        });
        assert!(!cluster.try_controllers_pod("shop", "web").is_ok());

        webhook.cure();
        wait_until("its denials stand", || cluster.try_pod("calico-system", "deny").is_denial());
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_tenant_beside_a_discovered_webhook_gets_nothing_past_it_by_making_it_fail() {
    let cluster = routing_cluster();
    let webhook = cluster.plant_server("hook");
    webhook.answer(|seen| match &*seen.name() {
        "error" => Answer::body(500, "boom"),
        "hang" => Answer::Hang,
        "reset" => Answer::Abort,
        _ => by_name(seen),
    });
    let config = service_config("hook", &webhook);
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", config, json!({"timeoutSeconds": 1}))]);
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    let assert_refused = || {
        for name in ["error", "hang", "reset"] {
            let replies =
                [cluster.try_pod("hooks", name), cluster.try_controllers_pod("hooks", name)];
            assert!(replies.iter().all(|reply| !reply.is_ok()), "{name}");
        }
    };
    wait_until("those failures have made it engage", || {
        assert_refused();
        cluster.is_proxied(VALIDATING, "hook", "a.b.c")
    });
    cluster.await_admission();
    assert_refused();
    assert!(guard.bypasses().is_empty() && cluster.report(&[])["outages"] == json!([]));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn rescue_broken_opens_no_broken_webhooks_namespace_at_another() {
    let (cluster, mut policy) = (routing_cluster(), Webhook::start());
    policy.inject(Fault::Refused);
    cluster.configure(
        VALIDATING,
        "policy",
        &[entry("p.b.c", policy.client_config("/"), json!({}))],
    );
    cluster.plant_service("hook", 1.into());
    cluster.plant_workload("Deployment", "hooks", "hook", false);
    let on_nodes = json!({"rules": [{"resources": ["nodes"]}]});
    let config = json!({"service": {"namespace": "hooks", "name": "hook"}});
    cluster.configure(MUTATING, "labeller", &[entry("l.b.c", config, on_nodes)]);
    cluster.await_admission();
    cluster.run("admin", &["rescue", "--broken"]);
    assert!(cluster.condition(MUTATING, "labeller").is_some());
    wait_until("it is rescued", || cluster.try_pod("kube-system", "cni").is_ok());
    assert!(
        !cluster.try_pod("hooks", "p").is_ok()
            && !cluster.try_controllers_pod("hooks", "p").is_ok()
    );
}
