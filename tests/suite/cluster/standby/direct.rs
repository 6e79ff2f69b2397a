//! A working webhook loses nothing when the guard engages, stops, or cannot be reached.

use std::time::Duration;

use serde_json::json;
use webhook_guard::trust::Bundle;
use webhook_guard::trust::tls::ClientAuth;

use super::fallbacks::presenting;
use super::{await_bypass, on_standby, setup};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::guard::Setup;
use crate::support::pki::{Ca, base64};
use crate::support::webhook::{Fault, Webhook, by_name};
use crate::support::{assert_has, free_address, wait_until};

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn hints_on_six_mutating_webhooks_shorten_no_wait_and_are_no_outage() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let names = ["a", "b", "c", "d", "e", "slow"];
    for name in names {
        let more = json!({"reinvocationPolicy": "IfNeeded"});
        cluster.configure(
            MUTATING,
            name,
            &[entry(&format!("{name}.x.y"), webhook.client_config(&format!("/{name}")), more)],
        );
    }
    webhook.answer(|seen| {
        if seen.uri.path().starts_with("/slow") {
            by_name(seen).after(Duration::from_millis(1400))
        } else {
            seen.allow()
        }
    });
    let guard = Setup::from_chart(&cluster, &cluster.grant_chart_rbac("lifeline=true")).start();
    guard.await_state("protected");

    // A later fault shows that the guard has had time to act on the tenant's Events.
    names.iter().for_each(|name| cluster.forge_failed_call("shop", &format!("{name}.x.y")));
    cluster.configure(
        VALIDATING,
        "marker",
        &[entry(
            "marker.x.y",
            json!({"url": format!("https://{}", free_address())}),
            json!({"rules": [{"resources": ["services"]}]}),
        )],
    );
    wait_until("a later fault is seen", || {
        guard.metric("engaged", &[("configuration", "marker")]) == Some(1.0)
    });
    assert_eq!(guard.metric("engaged", &[]), Some(1.0));

    names.iter().for_each(|name| cluster.forge_failed_call("kube-system", &format!("{name}.x.y")));
    wait_until("all six have engaged", || guard.metric("engaged", &[]) == Some(7.0));
    for send in [Cluster::try_pod, Cluster::try_controllers_pod] {
        let before = guard.count("denied");
        wait_until("the guard relays the slow denial", || {
            assert!(send(&cluster, "kube-system", "deny-me").is_denial());
            guard.count("denied") > before
        });
    }
    guard.process.signal("TERM");
    guard.await_line("\"stopped\"");
    let outages = cluster.report(&[])["outages"].take();
    assert!(outages.as_array().unwrap().iter().all(|it| it["webhook"] == "marker"), "{outages}");
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_callers_short_timeout_gets_no_pod_past_a_working_webhook() {
    for mode in ["standby", "split"] {
        let (cluster, webhook) = (Cluster::start(), Webhook::start());
        cluster.grant_documented_rbac(&["hook"]);
        cluster.install("hook", &webhook, &json!({}));
        let guard = setup(&cluster, mode, "1h").start();
        guard.await_state("protected");
        wait_until("it is in the path", || {
            cluster.forge_failed_call("kube-system", "hook.example.com");
            cluster.try_pod("kube-system", "deny-me");
            guard.count("denied") > 0.0
        });
        for (delay, timeout) in [(800, "2s"), (800, "1500ms"), (1500, "1s"), (2500, "2s")] {
            webhook.answer(move |seen| by_name(seen).after(Duration::from_millis(delay)));
            let file = cluster.folder.write("pod.json", pod("deny-me").to_string());
            let create = [
                "create",
                "-n",
                "kube-system",
                "--validate=false",
                "-f",
                &file,
                "--request-timeout",
                timeout,
            ];
            assert_ne!(cluster.tool("kubectl", &create).code, 0, "{mode} {timeout}");
        }
        assert_eq!(cluster.get("/api/v1/namespaces/kube-system/pods/deny-me").status, 404);
        assert_eq!(guard.count("bypassed"), 0.0);
        assert!(webhook.seen().iter().any(|seen| seen.review()["request"]["dryRun"] == false));
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_dead_entrys_neighbour_keeps_its_say_though_only_the_apiserver_can_call_it() {
    let (clients, mut dying, mut neighbour) =
        (Ca::new("clients"), Webhook::start(), Webhook::start());
    let issued = clients.client("apiserver");
    let cluster = presenting(
        json!({"client-certificate-data": base64(issued.certificate), "client-key-data": base64(issued.key)}),
    );
    let bundle = Bundle::from_ca_bundle(clients.pem().as_bytes()).unwrap();
    neighbour.listener.clients = Some(ClientAuth { bundle, names: Vec::new() });
    neighbour.cure();
    cluster.grant_documented_rbac(&["hook"]);
    let entries = [("dying.a.b", &dying), ("neighbour.a.b", &neighbour)]
        .map(|(name, it)| entry(name, it.client_config("/"), json!({})));
    cluster.configure(MUTATING, "hook", &entries);
    let guard = setup(&cluster, "standby", "1h").start();
    guard.await_state("protected");
    dying.inject(Fault::Refused);
    await_bypass(&cluster);
    assert_has(
        &cluster.try_pod("kube-system", "deny-me").message(),
        &["neighbour.a.b", "denied the request"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn replicas_hand_over_as_they_stop_and_a_webhook_that_then_recovers_has_its_say() {
    let (cluster, mut webhook, first) = on_standby(&json!({}), "1h");
    let second = setup(&cluster, "standby", "1h").replica_of(&first).start();
    webhook.inject(Fault::Refused);
    await_bypass(&cluster);
    for (replica, is_any_left) in [(first, true), (second, false)] {
        replica.process.signal("TERM");
        replica.await_line("\"stopped\"");
        wait_until("the twins lead where they should", || {
            [MUTATING, VALIDATING]
                .iter()
                .all(|kind| cluster.is_proxied(kind, "hook", "") == is_any_left)
        });
        assert!(cluster.try_pod("kube-system", "cni").is_ok());
    }
    webhook.cure();
    assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_entry_that_has_recovered_is_direct_long_before_the_step_back() {
    let (cluster, mut webhook, guard) = on_standby(&json!({}), "1h");
    webhook.inject(Fault::Refused);
    await_bypass(&cluster);
    webhook.cure();
    wait_until("it is direct", || {
        cluster.try_pod("kube-system", "cni");
        !cluster.is_proxied(MUTATING, "hook", "")
    });
    assert_eq!(guard.metric("engaged", &[]), Some(2.0));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_guard_that_the_apiserver_never_reaches_still_frees_the_cluster() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &json!({}));
    let nowhere = json!({"cluster": {"advertise": {"url": format!("https://{}", free_address())}}});
    let guard = setup(&cluster, "standby", "1h").with(nowhere).start();
    guard.await_state("protected");
    webhook.inject(Fault::Refused);
    wait_until("a critical pod is admitted", || cluster.try_pod("kube-system", "cni").is_ok());
    assert!(!cluster.try_pod("shop", "web").is_ok());
    webhook.cure();
    assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_others_engage_once_the_replica_with_the_newest_config_is_gone() {
    let (cluster, mut webhook, older) = on_standby(&json!({}), "1h");
    let rules = json!({"critical": {"rules": [{"namespaces": ["net"]}]}});
    let newer = setup(&cluster, "standby", "1h").with(rules).replica_of(&older).start();
    wait_until("the newer config is in force", || older.status_text().contains("newer config"));
    drop(newer);
    webhook.inject(Fault::Refused);
    await_bypass(&cluster);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_override_needs_no_mode() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let namespaces = json!({"rules": [{"resources": ["namespaces"]}]});
    let entries = [("namespaces.a.b", namespaces), ("pods.a.b", json!({}))];
    cluster.configure(
        VALIDATING,
        "hook",
        &entries.map(|(name, more)| entry(name, webhook.client_config("/"), more)),
    );
    webhook.answer(|seen| seen.deny("Unauthorized"));
    let operator = "system:serviceaccount:tigera-operator:tigera-operator";
    cluster.bind_account("tigera-operator", "tigera-operator");
    let lifting = json!({"name": "calico", "match": {"users": [operator], "resources": ["namespaces"]}, "denial": "Unauthorized", "expires": "2999-01-01"});
    let mut setup = setup(&cluster, "standby", "1h").with(json!({"overrides": [lifting]}));
    setup.config["cluster"]["protect"] = json!([{"name": "hook"}]);
    let guard = setup.start();
    let create = |user| {
        cluster.request(
            Some((user, &[])),
            "POST",
            "/api/v1/namespaces?dryRun=All",
            &json!({"metadata": {"name": "calico-system"}}),
        )
    };
    wait_until("the operator gets its namespace", || {
        create(operator).is_ok() && guard.count("overridden") > 0.0
    });
    assert!(create("ann").is_denial() && !cluster.is_proxied(VALIDATING, "hook", "pods.a.b"));
    assert_eq!(guard.metric("engaged", &[]), Some(0.0));
}
