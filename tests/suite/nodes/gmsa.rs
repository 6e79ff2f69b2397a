//! A webhook's CA is made anew under the same name, and a node joins. `too_late` has it without a guard.

use serde_json::json;

use super::lab::{GMSA, Lab, Vendor, scenario};
use crate::shipping::prometheus::Prometheus;
use crate::support::webhook::Fault;
use crate::support::{assert_has, flowed};

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn behind_a_service_the_node_becomes_ready_and_the_mismatch_pages() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        // With two on one node, the scraped one might not be the one that bypasses.
        lab.helm(
            "install",
            &[
                "--set",
                &format!("protect[0].name={GMSA},protect[0].mode=split"),
                "--set",
                "replicas=1",
            ],
        );
        lab.await_protected();
        let prometheus = Prometheus::start(
            &json!([{"job_name": "guard", "static_configs": [{"targets": [metrics_address(lab)]}]}]),
        );
        lab.wait("Prometheus sees both certificates trusted", || {
            prometheus.query("count by (side) (webhook_guard_certificate_trusted == 1)").len() == 2
        });
        let pages = || prometheus.firing("WebhookGuardCertificateMismatch");
        assert!(pages().is_empty());

        vendor.break_with(lab, Fault::RegeneratedCa);
        assert_a_node_can_join(lab);

        lab.wait("the mismatch alert fires", || !pages().is_empty());
        let page = pages().remove(0);
        assert_eq!(page["labels"]["side"], "backend");
        assert_has(&page["annotations"].to_string(), &[GMSA, "webhook-guard repair"]);
        lab.wait("the bypass alert fires", || {
            !prometheus.firing("WebhookGuardBypassing").is_empty()
        });
        vendor.webhook.cure();
        lab.wait("the alert resolves", || pages().is_empty());
        lab.await_enforcement();
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn beside_the_apiserver_the_node_becomes_ready_without_service_routing() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        let protect = format!("protect[0].name={GMSA},protect[0].mode=split");
        lab.helm("install", &["--set", &protect, "--set", "placement=controlPlane"]);
        lab.await_protected();
        vendor.break_with(lab, Fault::RegeneratedCa);
        lab.stop_service_routing(1);
        // A guard that starts now must find the apiserver without kube-proxy too.
        lab.kubectl("-n kube-system rollout restart daemonset/webhook-guard");
        lab.kubectl("-n kube-system rollout status daemonset/webhook-guard --timeout 5m");
        lab.wait("the old guard is gone", || lab.guard_pods().len() == 1);
        assert_a_node_can_join(lab);
    });
}

fn assert_a_node_can_join(lab: &Lab) {
    lab.join(2);
    lab.await_ready(2);
    lab.assert_tenants_are_refused();
    let status = || flowed(&lab.statuses("text").join("\n"));
    lab.wait("status shows both entries down", || status().matches("NOT trusted (").count() == 2);
    let status = status();
    // The ledger shows that the guard admitted the pod, and not a twin that failed open.
    assert_has(&status, &["NOT trusted", "cni-agent", "daemon-set-controller"]);
    // Once, though both of the webhook's entries have the problem.
    assert_eq!(status.matches("Add the CA that signed").count(), 1);
}

/// Where the chart's metrics Service leads.
fn metrics_address(lab: &Lab) -> String {
    let slices = "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices";
    let selector = "labelSelector=kubernetes.io/service-name=webhook-guard-metrics";
    let slice = || lab.get(&format!("{slices}?{selector}"))["items"][0].take();
    lab.wait("the metrics Service has an endpoint", || slice()["endpoints"][0].is_object());
    let slice = slice();
    let address = slice["endpoints"][0]["addresses"][0].as_str().unwrap();
    format!("{address}:{}", slice["ports"][0]["port"])
}
