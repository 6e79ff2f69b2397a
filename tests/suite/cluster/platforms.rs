//! What managed platforms make of the default install, and it of their own webhooks.

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::audit_log::{cluster_with_a_private_webhook, is_at_rest};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

/// Gardener reads neither match conditions nor object selectors. Every entry of ours is on what a shoot needs.
fn stops_a_gardener_shoot(entry: &Value) -> bool {
    let limit = if entry["rules"].to_string().contains("leases") { 3 } else { 15 };
    entry["failurePolicy"] != "Ignore" || entry["timeoutSeconds"].as_u64() > Some(limit)
}

/// On one node, where DigitalOcean's check is strictest.
fn stops_a_digitalocean_upgrade(entry: &Value) -> bool {
    let needs_a_pod =
        entry["failurePolicy"] != "Ignore" && entry["clientConfig"]["service"].is_object();
    needs_a_pod || !(1..30).contains(&entry["timeoutSeconds"].as_u64().unwrap())
}

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn no_entry_of_the_guards_at_rest_fails_gardeners_or_digitaloceans_check_even_after_an_outage() {
    let cluster = Cluster::start();
    let mut server = crate::support::replicas::Replicas::start(&cluster, "hook", 1);
    for kind in [MUTATING, VALIDATING] {
        cluster.configure(kind, "hook", &[entry("a.b.c", server.client_config("/"), json!({}))]);
    }
    let config = cluster.grant_chart_rbac("disengageAfter=1s");
    let guards = [crate::support::guard::Setup::from_chart(&cluster, &config).start()];
    let entries = |is_ours: bool| {
        let all = [MUTATING, VALIDATING].map(|kind| cluster.get(kind).json()["items"].take());
        let all = all.iter().flat_map(|items| items.as_array().unwrap());
        let chosen = all.filter(|it| (it["metadata"]["name"] != "hook") == is_ours);
        Vec::from_iter(chosen.flat_map(|it| it["webhooks"].as_array().cloned().unwrap_or_default()))
    };
    let fails =
        |entry: &Value| stops_a_gardener_shoot(entry) || stops_a_digitalocean_upgrade(entry);
    assert!(
        entries(false)
            .iter()
            .all(|it| stops_a_gardener_shoot(it) && stops_a_digitalocean_upgrade(it))
    );

    wait_until("it rests", || is_at_rest(&cluster, &guards));
    assert!(entries(true).len() >= 3, "the canary and two lifelines");
    assert_eq!(entries(true).into_iter().find(fails), None);

    server.pods[0].inject(Fault::RegeneratedCa);
    wait_until("there is a witness", || entries(true).iter().any(fails));
    server.pods[0].cure();
    wait_until("it has gone again", || !entries(true).iter().any(fails));
}

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn a_platforms_own_webhook_is_observed_raises_nothing_and_stays_alive_in_a_drill() {
    let (cluster, platforms) = cluster_with_a_private_webhook();
    let on_nodes = json!({"rules": [{"resources": ["nodes"], "operations": ["CREATE", "UPDATE"]}]});
    let metadata = json!({"name": "aks-node-mutating-webhook", "labels": {"kubernetes.azure.com/controlPlaneWebhook": "true"}});
    let entries = [entry(
        "aks-node-mutating-webhook.azmk8s.io",
        platforms.client_config("/"),
        on_nodes.clone(),
    )];
    cluster.create(MUTATING, &json!({"metadata": metadata, "webhooks": entries}));
    let guard = cluster.default_guard().start();
    guard.await_reason("observed", &["the platform runs it"]);
    wait_until("the apiserver's view excuses the guard's", || {
        guard.metric("apiserver_view", &[("state", "alone")]) == Some(1.0)
    });
    assert_eq!(guard.metric("fallback", &[]), None);
    assert_has(
        &cluster.run("admin", &["drill"]).success().stdout,
        &["stay up, since the platform runs them"],
    );

    let vendors = Webhook::start();
    cluster.configure(MUTATING, "vendors", &[entry("a.b.c", vendors.client_config("/"), on_nodes)]);
    wait_until("the same from a vendor is protected", || {
        guard.metric("protected", &[("configuration", "vendors"), ("state", "protected")]).is_some()
    });
}
