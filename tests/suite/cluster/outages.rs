//! A static route, and every way in which a webhook breaks.

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::guard::{Guard, Setup};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_for, wait_until};

/// Waits until the apiserver enforces the webhook, by a pod that it denies.
pub fn await_enforcement(cluster: &Cluster, namespace: &str) {
    wait_until("the webhook is enforced", || cluster.try_pod(namespace, "deny-me").is_denial());
}

fn guarded(more: Value) -> (Cluster, Webhook, Guard) {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let guard = Setup::before(&webhook).start();
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("hook.example.com", guard.client_config("/validate"), more)],
    );
    await_enforcement(&cluster, "shop");
    (cluster, webhook, guard)
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_regenerated_ca_blocks_the_cni_without_the_guard_and_only_tenants_with_it() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    webhook.inject(Fault::RegeneratedCa);
    cluster.configure(
        VALIDATING,
        "gmsa",
        &[entry("gmsa.example.com", webhook.client_config("/validate"), json!({}))],
    );
    let refused = wait_for("the webhook blocks", || {
        Some(cluster.try_pod("kube-system", "antrea")).filter(|reply| !reply.is_ok())
    });
    assert_has(&refused.message(), &["x509: certificate signed by unknown authority"]);

    let guard = Setup::before(&webhook).start();
    cluster.patch(&format!("{VALIDATING}/gmsa"), &json!([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": guard.client_config("/validate")}]));
    wait_until("the guard is called", || cluster.try_pod("kube-system", "antrea").is_ok());
    assert!(cluster.create_pod("kube-system", "antrea").is_bypass());

    let mut forged = pod("antrea");
    forged["metadata"]["labels"] =
        json!({"app": "antrea", "component": "antrea-agent", "k8s-app": "cilium"});
    forged["spec"]["priorityClassName"] = "system-node-critical".into();
    forged["spec"]["hostNetwork"] = true.into();
    let as_controller =
        Some((crate::support::review::CONTROLLER, &["system:serviceaccounts:kube-system"][..]));
    let refused = cluster.request(as_controller, "POST", "/api/v1/namespaces/shop/pods", &forged);
    assert_has(
        &refused.message(),
        &["failed calling webhook", "webhook-guard:", "same name", "different key", "caBundle"],
    );
}

fn each_fault_from_the_first_request(timeout: u32) {
    let (cluster, mut webhook, guard) = guarded(json!({"timeoutSeconds": timeout}));
    for (fault, cause) in [
        (Fault::Refused, "refused"),
        (Fault::Reset, "reset"),
        (Fault::BlackHoled, "timed out"),
        (Fault::Hung, "timed out"),
        (Fault::Dripping, "timed out"),
        (Fault::Http500, "HTTP 500: boom"),
        (Fault::Html, "not an AdmissionReview"),
        (Fault::WrongUid, "uid"),
        (Fault::Expired, "expired"),
        (Fault::WrongName, "wrong name"),
    ] {
        webhook.inject(fault);
        let tenant = std::thread::scope(|scope| {
            let tenant = scope.spawn(|| cluster.try_pod("shop", "web"));
            for attempt in 0..4 {
                let reply = cluster.try_pod("kube-system", "cni");
                assert!(reply.is_bypass(), "{fault:?}, attempt {attempt}: {}", reply.text());
                if !guard.is_healthy() {
                    break;
                }
            }
            tenant.join().unwrap()
        });
        assert!(!tenant.is_ok(), "{fault:?}");
        // With a second or two, a busy machine may let the apiserver's own timeout speak first.
        if timeout > 2 || cause != "timed out" {
            assert_has(&tenant.message(), &["webhook-guard:", cause]);
        }
        assert!(!guard.is_healthy(), "{fault:?}");
        assert!(cluster.try_pod("kube-system", "cni").is_bypass());

        // With no traffic to help it.
        webhook.cure();
        guard.await_health(true);
        await_enforcement(&cluster, "kube-system");
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_with_a_timeout_of_1s() {
    each_fault_from_the_first_request(1);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_with_a_timeout_of_2s() {
    each_fault_from_the_first_request(2);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_with_a_timeout_of_10s() {
    each_fault_from_the_first_request(10);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_healthy_webhook_decides_everywhere_in_both_review_versions_and_ignore_keeps_its_meaning() {
    let (cluster, mut webhook, guard) = guarded(json!({"failurePolicy": "Ignore"}));
    let old_version = json!({"admissionReviewVersions": ["v1beta1"], "failurePolicy": "Ignore"});
    cluster.configure(
        MUTATING,
        "hook",
        &[entry("hook.example.com", guard.client_config("/mutate"), old_version)],
    );
    for namespace in ["shop", "kube-system"] {
        wait_until("the patch applies", || {
            cluster.try_pod(namespace, "mutate-me").json()["metadata"]["labels"]["mutated"] == "yes"
        });
        assert_has(
            &cluster.try_pod(namespace, "deny-me").message(),
            &["denied the request: the policy says no"],
        );
    }
    assert_eq!(guard.count("bypassed"), 0.0);

    webhook.inject(Fault::Refused);
    let tenant = cluster.try_pod("shop", "deny-me");
    assert!(tenant.is_ok() && !tenant.is_bypass());
    assert!(cluster.try_pod("kube-system", "cni").is_bypass());
    assert_eq!((guard.count("bypassed"), guard.count("failed")), (2.0, 2.0));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn past_a_dead_webhook_a_kubelet_updates_its_node_and_nobody_does_anything_dangerous() {
    let (cluster, mut webhook, _guard) = guarded(crate::support::apiserver::everything());
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    cluster.create_pod("kube-system", "cni").ok();
    webhook.inject(Fault::Refused);

    let label = json!({"metadata": {"annotations": {"a": "b"}}});
    assert!(cluster.as_kubelet("PATCH", "/api/v1/nodes/n1", &label).is_bypass());
    assert!(
        cluster
            .as_kubelet(
                "PATCH",
                "/api/v1/nodes/n1/status",
                &json!({"status": {"phase": "Running"}})
            )
            .is_bypass()
    );

    let cordon = json!({"spec": {"unschedulable": true}});
    assert_has(
        &cluster.request(Some(("ann", &[])), "PATCH", "/api/v1/nodes/n1", &cordon).message(),
        &["not critical"],
    );
    let debugger = json!({"spec": {"ephemeralContainers": [{"name": "d", "image": "i"}]}});
    for (method, path, body) in [
        ("POST", "/api/v1/namespaces", &json!({"metadata": {"name": "calico-system"}})),
        ("PATCH", "/api/v1/namespaces/kube-system", &label),
        ("DELETE", "/api/v1/namespaces/kube-node-lease", &Value::Null),
        (
            "POST",
            "/api/v1/namespaces/kube-system/pods/cni/exec?command=sh&stdout=true",
            &Value::Null,
        ),
        ("PATCH", "/api/v1/namespaces/kube-system/pods/cni/ephemeralcontainers", &debugger),
    ] {
        assert_has(
            &cluster.request(None, method, path, body).message(),
            &["webhook-guard:", "not critical"],
        );
    }
}
