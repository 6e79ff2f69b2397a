//! A Go webhook that nobody here wrote, on a static route and under `split`.

use serde_json::{Value, json};

use super::outages::await_enforcement;
use crate::support::apiserver::{Cluster, MUTATING, entry};
use crate::support::guard::{Guard, Setup};
use crate::support::opa::Opa;
use crate::support::pki::Ca;
use crate::support::{assert_has, wait_until};

/// `client` is the CA of the guard's client certificate, if it has one.
fn guard(cluster: &Cluster, opa: &Opa, mode: &str, client: Option<&Ca>) -> Guard {
    let setup =
        if mode == "static" { Setup::new() } else { Setup::protecting(cluster, &["opa"], mode) };
    let identity = client.map(|ca| ca.client("guard")).map_or(json!({}), |it| {
        let (cert, key) =
            (setup.folder.write("c.crt", it.certificate), setup.folder.write("c.key", it.key));
        json!({"clientCert": cert, "clientKey": key})
    });
    if mode != "static" {
        return setup.with(json!({"cluster": {"protect": [identity]}})).start();
    }
    let backend = json!({"url": opa.url(), "ca": setup.folder.write("opa.crt", opa.ca.pem())});
    let route = json!({"name": "opa", "backend": backend, "probe": {"interval": "300ms"}});
    let setup =
        setup.with(json!({"tls": {"cert": "guard.crt", "key": "guard.key"}, "routes": [route]}));
    setup.with(json!({"routes": [{"backend": identity}]})).start()
}

fn configure(cluster: &Cluster, client_config: Value) {
    let entry = entry("opa.example.com", client_config, json!({"timeoutSeconds": 4}));
    cluster.configure(MUTATING, "opa", &[entry]);
}

fn guarded(mode: &str, demands_certificate: bool) -> (Cluster, Opa, Guard) {
    let (cluster, opa) = (Cluster::start(), Opa::start(demands_certificate));
    cluster.grant_documented_rbac(&["opa"]);
    let guard = guard(&cluster, &opa, mode, Some(&opa.ca).filter(|_| demands_certificate));
    if mode == "static" {
        configure(&cluster, guard.client_config("/"));
    } else {
        configure(&cluster, opa.client_config());
        guard.await_state("protected");
    }
    cluster.await_admission();
    (cluster, opa, guard)
}

#[track_caller]
fn assert_decides(cluster: &Cluster, namespace: &str) {
    assert!(!cluster.try_pod(namespace, "fine").ok().is_bypass());
    assert_has(
        &cluster.try_pod(namespace, "deny-me").message(),
        &["denied the request: the policy says no"],
    );
    assert_eq!(
        cluster.try_pod(namespace, "mutate-me").json()["metadata"]["labels"]["mutated"],
        "yes"
    );
}

fn verdicts_errors_a_kill_and_a_hang(mode: &str) {
    let (cluster, mut opa, guard) = guarded(mode, false);
    ["shop", "kube-system"].iter().for_each(|namespace| assert_decides(&cluster, namespace));

    assert!(!cluster.try_pod("shop", "error").is_ok());
    for _ in 0..3 {
        (0..5).for_each(|_| assert!(cluster.try_pod("kube-system", "error").is_bypass()));
        assert_decides(&cluster, "kube-system");
    }
    wait_until("errors take it down", || {
        cluster.try_pod("kube-system", "error").is_bypass() && !guard.is_healthy()
    });
    // With no traffic, and only the bad review to replay.
    guard.await_health(true);

    for is_killed in [true, false] {
        if is_killed {
            opa.kill()
        } else {
            opa.process.signal("STOP")
        }
        assert!(cluster.try_pod("kube-system", "deny-me").is_bypass());
        assert!(!cluster.try_pod("shop", "fine").is_ok());
        guard.await_health(false);
        if is_killed {
            opa.resume()
        } else {
            opa.process.signal("CONT")
        }
        guard.await_health(true);
        await_enforcement(&cluster, "shop");
        assert_decides(&cluster, "kube-system");
    }
}

#[test]
#[ignore = "needs kube-apiserver and OPA: run `make test`"]
fn on_a_static_route() {
    verdicts_errors_a_kill_and_a_hang("static");
}

#[test]
#[ignore = "needs kube-apiserver and OPA: run `make test`"]
fn under_split() {
    verdicts_errors_a_kill_and_a_hang("split");
}

#[test]
#[ignore = "needs kube-apiserver and OPA: run `make test`"]
fn with_the_client_certificate_that_it_demands() {
    for mode in ["static", "split"] {
        let (cluster, _opa, guard) = guarded(mode, true);
        assert_decides(&cluster, "kube-system");
        assert_eq!(guard.metric("backend_failures_total", &[]), Some(0.0), "{mode}");
    }
}

#[test]
#[ignore = "needs kube-apiserver and OPA: run `make test`"]
fn probes_alone_show_that_the_guard_lacks_that_certificate() {
    let (cluster, opa, stranger) = (Cluster::start(), Opa::start(true), Ca::new("stranger"));
    cluster.grant_documented_rbac(&["opa"]);
    configure(&cluster, opa.client_config());
    for (mode, client) in [("static", None), ("observe", None), ("observe", Some(&stranger))] {
        let guard = guard(&cluster, &opa, mode, client);
        guard.await_health(false);
        assert_has(&guard.status_text(), &["demands a client certificate", "clientCert"]);
    }
}

#[test]
#[ignore = "needs kube-apiserver and OPA: run `make test`"]
fn an_untrusted_webhook_logs_the_same_alert_from_the_guard_as_from_the_apiserver() {
    let (cluster, mut opa) = (Cluster::start(), Opa::start(false));
    let alerts = |opa: &Opa| -> Vec<String> {
        let alert = |line: &str| Some(line.split_once("remote error: ")?.1.to_owned());
        opa.process.log().lines().filter_map(alert).collect()
    };
    opa.ca = Ca::new("another");
    configure(&cluster, opa.client_config());
    wait_until("the apiserver's alert is logged", || {
        !cluster.try_pod("shop", "web").is_ok() && !alerts(&opa).is_empty()
    });
    let guard = guard(&cluster, &opa, "static", None);
    let before = alerts(&opa).len();
    // Only a real call breaks the handshake off. A probe finishes it.
    wait_until("the guard's are too", || {
        guard.post(crate::support::review::pod("shop", "web"));
        alerts(&opa).len() > before + 2
    });
    let all = alerts(&opa);
    assert!(all.iter().all(|alert| *alert == all[0]), "{all:?}");
}
