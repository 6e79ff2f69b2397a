//! The plain proxy, put in front of the webhook by its operator.

use serde_json::{Value, json};

use super::lab::{GMSA, Lab, Vendor, scenario};
use crate::shipping::{repository, run};
use crate::support::assert_has;
use crate::support::pki::Ca;
use crate::support::webhook::Fault;

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn by_hand_it_admits_the_cni_past_a_dead_webhook() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        let ca = Ca::new("guard-ca");
        let issued = ca.issue(&["webhook-guard.kube-system.svc"]);
        lab.create_tls_secret(
            "kube-system",
            "guard-tls",
            [&issued.certificate, &issued.key, &ca.pem()],
        );
        let backend = json!({"url": format!("https://{}", cluster_ip(lab)), "serverName": "gmsa.gmsa.svc", "ca": vendor.webhook.ca.pem()});
        let values = json!({
            "routes": [{"name": "gmsa", "prefix": "/gmsa", "backend": backend}],
            "tls": {"secretName": "guard-tls", "webhookConfigs": [GMSA]},
        });
        lab.helm("install", &["--values", &lab.write("values.json", values.to_string())]);
        repoint(lab, |path| {
            let service =
                json!({"namespace": "kube-system", "name": "webhook-guard", "path": path});
            json!({"service": service, "caBundle": ca.base64()})
        });
        lab.wait("the guard finds itself trusted by the live caBundle", || {
            lab.statuses("text").iter().all(|status| status.contains("Its certificate: trusted"))
        });
        vendor.break_with(lab, Fault::Refused);
        assert_only_the_cni_gets_through(lab);
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn as_a_sidecar_it_admits_the_cni_past_a_dead_webhook() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        let apply = ["apply", "--kustomize", &repository("docs/examples/sidecar")];
        run("kubectl", &[&apply[..], &["--selector", "webhook-guard/step!=last"]].concat());
        lab.kubectl("-n gmsa rollout status deployment/gmsa --timeout 5m");
        run("kubectl", &apply);
        let pods = || lab.list("/api/v1/namespaces/gmsa/pods");
        lab.wait("only the patched pod is left", || pods().len() == 1);
        // Connections to the old port outlive the Service's change, but not the webhook's restart.
        vendor.webhook.restart();
        lab.await_enforcement();

        // The container stays down, so the whole pod is not ready.
        let name = pods()[0]["metadata"]["name"].as_str().unwrap().to_owned();
        lab.kubectl(&format!("-n gmsa set image pod/{name} webhook=toolbox:1"));
        lab.wait("the webhook's pod is not ready, and the webhook is gone", || {
            let conditions = pods()[0]["status"]["conditions"].as_array().unwrap().clone();
            conditions.iter().any(|one| one["type"] == "Ready" && one["status"] == "False")
                && !lab.try_pod("shop", "tenant").is_ok()
        });
        assert_only_the_cni_gets_through(lab);
        let status = lab.kubectl(&format!(
            "-n gmsa exec {name} -c webhook-guard -- webhook-guard status --verbose"
        ));
        assert_has(&status, &["Its certificate: trusted", "cni-agent"]);
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn as_a_static_pod_it_starts_and_admits_the_cni_past_a_dead_webhook() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        vendor.break_with(lab, Fault::Refused);
        let example =
            |name| std::fs::read_to_string(repository(&format!("docs/examples/{name}"))).unwrap();
        let ca = Ca::new("guard-ca");
        let issued = ca.loopback();
        for (name, contents) in [
            (
                "webhook-guard/config.yaml",
                example("static-pod-config.yaml").replace("10.96.0.20", &cluster_ip(lab)),
            ),
            ("webhook-guard/tls.crt", issued.certificate),
            ("webhook-guard/tls.key", issued.key),
            ("webhook-guard/ca.crt", ca.pem()),
            ("webhook-guard/webhook-ca.crt", vendor.webhook.ca.pem()),
            ("manifests/webhook-guard.yaml", example("static-pod.yaml")),
        ] {
            lab.write(&format!("node-1/kubernetes/{name}"), contents);
        }
        repoint(
            lab,
            |path| json!({"url": format!("https://127.0.0.1:10643{path}"), "caBundle": ca.base64()}),
        );
        assert_only_the_cni_gets_through(lab);
        vendor.webhook.cure();
        lab.await_enforcement();
    });
}

fn assert_only_the_cni_gets_through(lab: &Lab) {
    lab.await_bypass();
    lab.join(2);
    lab.await_ready(2);
    assert_has(&lab.try_pod("shop", "tenant").message(), &["failed calling", "webhook-guard:"]);
}

fn cluster_ip(lab: &Lab) -> String {
    lab.get("/api/v1/namespaces/gmsa/services/gmsa")["spec"]["clusterIP"].as_str().unwrap().into()
}

fn repoint(lab: &Lab, client_config: impl Fn(&str) -> Value) {
    for (kind, path) in [("mutating", "/gmsa/mutate"), ("validating", "/gmsa/validate")] {
        let patch = json!([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": client_config(path)}]);
        lab.kubectl(&format!(
            "patch {kind}webhookconfiguration {GMSA} --type json --patch {patch}"
        ));
    }
}
