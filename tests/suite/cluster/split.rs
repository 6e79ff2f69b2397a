//! `split` and `observe`: twins, routes from live configurations, and the canary.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::client::Client;
use crate::support::guard::Setup;
use crate::support::protecting::{CANARY, protected};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, free_address, review, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn critical_requests_pass_a_dead_webhook_with_or_without_the_guard_and_tenants_never_do() {
    let (cluster, mut webhook, guard) = protected("split", &everything());
    assert_eq!(guard.metric("reachable", &[]), Some(1.0));
    assert_eq!(
        guard.metric("protected", &[("configuration", "hook"), ("state", "protected")]),
        Some(2.0)
    );
    assert!(cluster.try_pod("kube-system", "deny-me").is_denial());

    webhook.inject(Fault::Refused);
    assert!(cluster.create_pod("kube-system", "cni").is_bypass());
    assert_has(
        &cluster.create_pod("shop", "web").message(),
        &["failed calling webhook \"hook.example.com\""],
    );

    drop(guard);
    cluster.create_pod("kube-system", "cni-2").ok();
    cluster.as_kubelet("POST", "/api/v1/nodes", &json!({"metadata": {"name": "n1"}})).ok();
    assert!(!cluster.create_pod("shop", "web").is_ok());
    assert!(
        !cluster
            .request(None, "POST", "/api/v1/nodes", &json!({"metadata": {"name": "n2"}}))
            .is_ok()
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_request_reaches_each_webhook_once_and_mutations_keep_their_order() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    webhook.answer(|seen| {
        let so_far = seen.review()["request"]["object"]["metadata"]["annotations"]["order"].as_str().unwrap_or_default().to_owned();
        seen.patch(json!([{"op": "add", "path": "/metadata/annotations", "value": {"order": so_far + seen.uri.path()}}]))
    });
    cluster.grant_documented_rbac(&["b"]);
    let entries = |paths: &[&str]| {
        paths
            .iter()
            .map(|path| {
                entry(
                    &format!("{path}.example.com"),
                    webhook.client_config(&format!("/{path}")),
                    json!({}),
                )
            })
            .collect::<Vec<_>>()
    };
    cluster.configure(MUTATING, "a", &entries(&["a"]));
    let metadata = json!({"name": "b", "labels": {"vendor": "x"}, "annotations": {"cert-manager.io/inject-ca-from": "a/b"}});
    let original = cluster
        .create(MUTATING, &json!({"metadata": metadata, "webhooks": entries(&["b2", "b1"])}));
    cluster.configure(MUTATING, "b-c", &entries(&["c"]));
    let guard = Setup::protecting(&cluster, &["b"], "split").start();
    guard.await_state("protected");
    cluster.await_admission();

    for namespace in ["shop", "kube-system"] {
        assert_eq!(
            cluster.create_pod(namespace, "p").ok().json()["metadata"]["annotations"]["order"],
            "/a/b2/b1/c"
        );
    }
    assert_eq!(guard.metric("requests_total", &[("class", "critical")]), Some(2.0));
    assert_eq!(guard.metric("requests_total", &[("class", "ordinary")]), Some(0.0));

    let twin = cluster.configuration(MUTATING, "b--guard").unwrap();
    assert_eq!(twin["metadata"]["ownerReferences"][0]["uid"], original["metadata"]["uid"]);
    assert!(
        twin["metadata"]["labels"]["vendor"].is_null()
            && twin["metadata"]["annotations"]["cert-manager.io/inject-ca-from"].is_null()
    );
    let (copy, source) = (&twin["webhooks"][0], original["webhooks"][0].as_object().unwrap());
    let differing: Vec<_> = source.keys().filter(|key| copy[*key] != source[*key]).collect();
    assert_eq!(differing, ["clientConfig", "failurePolicy", "name", "timeoutSeconds"]);
    assert_eq!((&copy["failurePolicy"], &copy["timeoutSeconds"]), (&json!("Ignore"), &json!(12)));

    wait_until("an Event tells of it", || {
        cluster
            .get("/api/v1/namespaces/kube-system/events")
            .text()
            .contains("webhook-guard: protected")
    });
}

/// A Service whose ClusterIP is a loopback address.
fn service(cluster: &Cluster, namespace: &str, name: &str, ip: &str, port: u16) {
    let spec = json!({"clusterIP": ip, "ports": [{"name": "https", "port": port}]});
    cluster.create(
        &format!("/api/v1/namespaces/{namespace}/services"),
        &json!({"metadata": {"name": name}, "spec": spec}),
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn services_are_reached_as_the_apiserver_would_and_a_webhooks_own_namespace_is_critical() {
    let (cluster, port) = (Cluster::start(), free_address().port());
    let mut webhook = Webhook::at(SocketAddr::from(([127, 77, 1, 1], port)), &["hook.vendor.svc"]);
    cluster.namespace("vendor");
    service(&cluster, "vendor", "hook", "127.77.1.1", port);
    service(&cluster, "kube-system", "guard", "127.77.1.2", port);
    cluster.grant_documented_rbac(&["hook"]);
    let client_config = json!({"service": {"namespace": "vendor", "name": "hook", "port": port, "path": "/v1/check"}, "caBundle": webhook.ca.base64()});
    cluster.configure(VALIDATING, "hook", &[entry("hook.example.com", client_config, json!({}))]);
    let mut setup = Setup::protecting(&cluster, &["hook"], "split");
    setup.config["cluster"]["advertise"] = json!({"service": "guard", "port": port});
    let guard = setup.with(json!({"listen": format!("127.77.1.2:{port}")})).start();
    guard.await_state("protected");
    cluster.await_admission();

    assert!(cluster.try_pod("vendor", "deny-me").is_denial());
    let seen = webhook.seen_for("deny-me").pop().unwrap();
    assert_eq!(
        (seen.uri.path(), seen.headers["host"].to_str().unwrap()),
        ("/v1/check", &*format!("hook.vendor.svc:{port}"))
    );
    assert_eq!(guard.count("denied"), 1.0);

    webhook.inject(Fault::Refused);
    assert!(
        cluster.try_pod("vendor", "hook").is_bypass() && !cluster.try_pod("default", "web").is_ok()
    );
    cluster.delete("/api/v1/namespaces/vendor/services/hook");
    wait_until("the cause is the Service", || {
        guard.status_text().contains("vendor/hook does not exist")
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn it_follows_the_owner_from_before_the_configuration_exists_until_after() {
    let (cluster, mut webhook, other) = (Cluster::start(), Webhook::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let guard = Setup::protecting(&cluster, &["hook"], "split").start();
    guard.await_state("missing");
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("one.example.com", webhook.client_config("/one"), json!({}))],
    );
    guard.await_state("protected");

    let path = format!("{VALIDATING}/hook");
    let on_maps = json!({"rules": [{"resources": ["configmaps"]}]});
    cluster.patch(&path, &json!([{"op": "add", "path": "/webhooks/-", "value": entry("two.example.com", other.client_config("/two"), on_maps)}]));
    cluster.patch(
        &path,
        &json!([{"op": "add", "path": "/webhooks/0/rules/0/resources/-", "value": "secrets"}]),
    );
    let try_create = |resource: &str| {
        cluster.request(
            None,
            "POST",
            &format!("/api/v1/namespaces/kube-system/{resource}?dryRun=All"),
            &json!({"metadata": {"name": "deny-me"}}),
        )
    };
    for (resource, route) in [
        ("configmaps", "hook/validating/two.example.com"),
        ("secrets", "hook/validating/one.example.com"),
    ] {
        wait_until("it goes through the guard", || {
            try_create(resource).is_denial()
                && guard.metric("requests_total", &[("route", route)]) > Some(0.0)
        });
    }

    webhook.ca = crate::support::pki::Ca::new("renewed");
    webhook.cure();
    guard.await_health(false);
    cluster.patch(&path, &json!([{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": webhook.ca.base64()}]));
    guard.await_health(true);

    cluster.delete(&path);
    wait_until("the twin is gone", || cluster.configuration(VALIDATING, "hook--guard").is_none());
    guard.await_state("missing");
    assert_eq!(guard.metric("backend_healthy", &[]), None);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn observe_probes_and_changes_nothing_and_leaving_split_releases() {
    let (cluster, mut webhook, mut guard) = protected("split", &json!({}));
    guard.reconfigure(|config| config["cluster"]["protect"][0]["mode"] = "observe".into());
    guard.await_state("observed");
    assert_eq!(
        (cluster.condition(VALIDATING, "hook"), cluster.configuration(VALIDATING, "hook--guard")),
        (None, None)
    );
    drop(guard);
    cluster.run("admin", &["release", "--all"]).success();

    let before = cluster.versions();
    let mut setup = Setup::protecting(&cluster, &["hook"], "observe");
    setup.config["cluster"]["advertise"] = Value::Null;
    let guard = setup.start();
    wait_until("its chain is seen", || {
        guard.metric("certificate_trusted", &[("side", "backend")]) == Some(2.0)
    });
    webhook.inject(Fault::RegeneratedCa);
    wait_until("the mismatch is seen", || {
        guard.metric("certificate_trusted", &[("side", "backend")]) == Some(0.0)
    });
    assert_eq!(cluster.versions(), before);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn nothing_is_split_until_the_canary_has_come_back_and_a_later_loss_withdraws_nothing() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &json!({}));
    let nowhere = json!({"cluster": {"advertise": {"url": format!("https://{}", free_address())}}});
    let mut guard = Setup::protecting(&cluster, &["hook"], "split").with(nowhere.clone()).start();
    guard.await_reason("never-reached", &["cluster.advertise"]);
    wait_until("it has a lifeline", || guard.metric("lifeline", &[]) == Some(2.0));
    assert_eq!(
        (guard.metric("reachable", &[]), cluster.is_proxied(VALIDATING, "hook", "")),
        (Some(0.0), false)
    );

    let url = format!("https://{}", guard.listen);
    guard.reconfigure(|config| config["cluster"]["advertise"]["url"] = url.clone().into());
    guard.await_state("protected");

    guard.reconfigure(|config| crate::support::guard::merge(config, nowhere));
    wait_until("reach is lost", || guard.metric("reachable", &[]) == Some(0.0));
    guard.await_state("protected");
    assert_has(&cluster.configuration(VALIDATING, "hook--guard").unwrap()["webhooks"][0]["clientConfig"]["url"].to_string(), &[&url]);
    // The canary matches nothing real, even with its label.
    let labelled =
        json!({"metadata": {"name": "real", "labels": {"webhook-guard/canary": "webhook-guard"}}});
    cluster.create("/api/v1/namespaces/kube-system/configmaps", &labelled);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn made_up_reviews_change_neither_health_nor_the_bypass_count() {
    let (cluster, webhook, guard) = protected("split", &json!({}));
    webhook.answer(|_| crate::support::webhook::Answer::body(500, "crash"));
    let config =
        cluster.configuration(MUTATING, CANARY).unwrap()["webhooks"][0]["clientConfig"].take();
    let pem = base64::Engine::decode(
        &base64::prelude::BASE64_STANDARD,
        config["caBundle"].as_str().unwrap(),
    )
    .unwrap();
    let client = Client::tls(guard.listen, &String::from_utf8(pem).unwrap());
    let url = cluster.configuration(VALIDATING, "hook--guard").unwrap()["webhooks"][0]["clientConfig"]["url"].take();
    let parts: Vec<_> = url.as_str().unwrap().split('/').skip(3).collect();

    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, parts[1].as_bytes());
    let inline = format!(
        "/inline/{}/{}",
        hash.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
        parts[2]
    );
    assert_eq!(client.post(&inline, review::critical()).status, 503);
    let guessed = format!("/twin/{}/{}", "0".repeat(32), parts[2]);
    let paths = ["/", "/validate", "/twin", "/hook", &guessed, &inline, "/canary/webhook-guard"];
    for path in paths.repeat(4) {
        let reply = client.post(path, review::critical());
        assert!(!reply.is_ok() || reply.is_denial(), "{path}: {}", reply.text());
    }
    assert!(guard.is_healthy() && guard.count("bypassed") == 0.0 && guard.bypasses().is_empty());
    assert!(client.post(&format!("/{}", parts.join("/")), review::critical()).is_bypass());
    assert!(!guard.traces().contains(parts[1]), "the token leaked");
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn where_the_cluster_ip_is_not_routed_the_guard_goes_through_ready_endpoints() {
    let cluster = Cluster::start();
    let (ready, unready) = (Webhook::at(free_address(), &["hook.shop.svc"]), Webhook::start());
    // Nothing answers on the ClusterIP, as on a node without kube-proxy.
    let mut unrouted =
        Webhook::at(SocketAddr::from(([127, 77, 1, 3], free_address().port())), &["hook.shop.svc"]);
    unrouted.inject(Fault::BlackHoled);
    service(&cluster, "shop", "hook", "127.77.1.3", unrouted.address.port());
    // Validation refuses loopback endpoints, so they go straight into etcd.
    let put_slice = |name: &str, webhook: &Webhook, is_ready: bool, labels: Value| {
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": name, "namespace": "shop", "labels": labels},
            "ports": [{"name": "metrics", "port": unready.address.port()}, {"name": "https", "port": webhook.address.port()}],
            "endpoints": [{"addresses": ["127.0.0.1"], "conditions": {"ready": is_ready}}],
        });
        cluster.put_in_etcd(&format!("/registry/endpointslices/shop/{name}"), &slice);
    };
    put_slice("a", &unready, false, json!({"kubernetes.io/service-name": "hook"}));
    put_slice("b", &ready, true, json!({"kubernetes.io/service-name": "hook"}));
    cluster.grant_documented_rbac(&["hook"]);
    let config = json!({"service": {"namespace": "shop", "name": "hook", "port": unrouted.address.port()}, "caBundle": ready.ca.base64()});
    cluster.configure(VALIDATING, "hook", &[entry("hook.example.com", config, json!({}))]);
    let guard = Setup::protecting(&cluster, &["hook"], "split").start();
    guard.await_state("protected");
    cluster.await_admission();
    assert!((0..5).all(|_| cluster.try_pod("kube-system", "deny-me").is_denial()));
    assert_eq!(guard.metric("backend_failures_total", &[]), Some(0.0));

    // A slice that leaves the Service is no longer dialled.
    put_slice("b", &ready, true, json!({}));
    guard.await_health(false);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_guards_own_namespace_is_critical_on_a_static_route_too() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    let setup = Setup::before(&webhook).kubeconfig(&cluster.kubeconfig("admin"));
    let guard = setup.with(json!({"cluster": {"namespace": "guard"}})).start();
    webhook.inject(Fault::Refused);
    assert!(guard.post(review::pod("guard", "p")).is_bypass());
    assert_eq!(guard.post(review::ordinary()).status, 503);
}
