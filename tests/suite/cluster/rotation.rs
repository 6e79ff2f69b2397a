//! The guard's own chain against a live `caBundle`.

use serde_json::json;

use super::outages::await_enforcement;
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::{Guard, Setup};
use crate::support::pki::{Ca, base64};
use crate::support::webhook::Webhook;
use crate::support::{assert_has, review, under_traffic, wait_until};

fn watching(cluster: &Cluster, webhook: &Webhook) -> Guard {
    let guard = Setup::before(webhook)
        .kubeconfig(&cluster.kubeconfig("guard"))
        .with(json!({"tls": {"webhookConfigs": ["hook"]}}))
        .start();
    // The second entry is another webhook's, with another CA.
    let elsewhere = json!({"url": "https://127.0.0.1:1", "caBundle": Ca::new("other").base64()});
    let entries = [
        entry("hook.example.com", guard.client_config("/validate"), json!({})),
        entry("other.example.com", elsewhere, json!({"rules": [{"resources": ["secrets"]}]})),
    ];
    cluster.configure(VALIDATING, "hook", &entries);
    await_enforcement(cluster, "shop");
    guard
}

fn allow_the_watch(cluster: &Cluster) {
    let resources = ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"];
    let rule = json!({"apiGroups": ["admissionregistration.k8s.io"], "resources": resources, "resourceNames": ["hook"], "verbs": ["list", "watch"]});
    cluster.grant(
        "guard",
        &json!({"kind": "ClusterRole", "metadata": {"name": "watch"}, "rules": [rule]}),
    );
}

fn set(cluster: &Cluster, field: &str, value: String) {
    cluster.patch(&format!("{VALIDATING}/hook"), &json!([{"op": "replace", "path": format!("/webhooks/0/clientConfig/{field}"), "value": value}]));
}

#[track_caller]
fn await_trusted(guard: &Guard, expected: Option<f64>) {
    wait_until(&format!("trusted is {expected:?}"), || {
        guard.metric("certificate_trusted", &[("route", "hook"), ("side", "guard")]) == expected
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_mismatch_shows_and_without_the_apiserver_the_guard_serves_on_and_does_not_know() {
    let (mut cluster, webhook) = (Cluster::start(), Webhook::start());
    let guard = watching(&cluster, &webhook);
    wait_until("it says why", || {
        guard.status()["certificate"]["unknown"].to_string().contains("forbidden")
    });
    await_trusted(&guard, None);
    allow_the_watch(&cluster);
    await_trusted(&guard, Some(1.0));

    set(&cluster, "caBundle", Ca::new("guard-ca").base64());
    await_trusted(&guard, Some(0.0));
    assert_has(
        &guard.await_line("certificate mismatch").to_string(),
        &["hook.example.com", "different key"],
    );
    wait_until("the apiserver agrees", || {
        cluster.try_pod("shop", "p").text().contains("unknown authority")
    });
    assert_eq!(guard.admin.get("/readyz").status, 200);

    set(&cluster, "caBundle", guard.ca.base64());
    set(&cluster, "url", format!("https://127.0.0.2:{}/validate", guard.listen.port()));
    wait_until("the name is wrong", || {
        guard.status()["certificate"]["problem"]["code"] == "wrong-name"
    });

    cluster.stop();
    await_trusted(&guard, None);
    assert_has(&guard.status_text(), &["unknown (the apiserver cannot be reached"]);
    guard.post(review::ordinary()).ok();
    cluster.resume();
    await_trusted(&guard, Some(0.0));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_certificate_and_its_ca_rotate_in_either_order_with_no_failed_request() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    allow_the_watch(&cluster);
    let guard = watching(&cluster, &webhook);
    await_trusted(&guard, Some(1.0));
    let (second, third) = (Ca::new("second"), Ca::new("third"));
    let install = |ca: &Ca| {
        let issued = ca.loopback();
        guard.folder.write("guard.key", issued.key);
        guard.folder.write("guard.crt", issued.certificate);
    };
    let serves =
        |ca: &str| guard.status()["certificate"]["chain"][0]["issuer"] == format!("CN={ca}");
    // A changed bundle makes the apiserver shake hands anew, so each step is put to the test.
    let set_bundle = |cas: &[&Ca]| {
        set(&cluster, "caBundle", base64(cas.iter().map(|ca| ca.pem()).collect::<String>()));
        cluster.await_admission();
        cluster.try_pod("shop", "p").ok();
    };

    under_traffic(
        || drop(cluster.try_pod("shop", "p").ok()),
        || {
            install(&second);
            wait_until("it is held back", || {
                guard.metric("certificate_held_back", &[]) == Some(1.0)
            });
            set_bundle(&[&guard.ca, &Ca::new("unrelated")]);
            assert!(serves("guard-ca"));
            set_bundle(&[&guard.ca, &second]);
            wait_until("the bundle's catching up releases it", || serves("second"));
            set_bundle(&[&second]);

            set_bundle(&[&second, &third]);
            install(&third);
            wait_until("it is served", || serves("third"));
            set_bundle(&[&third]);
        },
    );
    assert_eq!(guard.lines("certificate mismatch").len(), 0);
}
