//! Changing a cluster safely: crashes, replicas, and owners who write too.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::guard::{Guard, Setup};
use crate::support::pki::Ca;
use crate::support::protecting::protected;
use crate::support::valve::Valve;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, under_traffic, wait_for, wait_until};

const KINDS: [&str; 2] = [MUTATING, VALIDATING];

fn with_rule(namespace: &str) -> Value {
    json!({"critical": {"rules": [{"namespaces": [namespace]}]}})
}

fn await_condition(cluster: &Cluster, text: &str) {
    wait_until(&format!("the condition has {text}"), || {
        KINDS.iter().all(|kind| {
            cluster.condition(kind, "hook").is_some_and(|condition| condition.contains(text))
        })
    });
}

/// Fails if a configuration is written before `count` more canaries have come back. Each replica
/// sends one every 3s while a twin calls the guard, and every 30s otherwise.
fn assert_steady(cluster: &Cluster, count: u64) {
    // The guard removes an old witness in its own time, and replicas check on each other through the canary.
    let versions = || {
        Vec::from_iter(cluster.versions().into_iter().filter(|version| !version.starts_with("0--")))
    };
    let before = versions();
    let canaries = || cluster.counter(&["apiserver_admission_webhook_request_total", "canary"]);
    let start = canaries();
    wait_until("more canaries have come back", || canaries() >= start + count);
    assert_eq!(versions(), before);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn stopping_after_any_write_leaves_no_request_that_skips_both_and_the_next_run_finishes() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    ["old", "new"].iter().for_each(|name| cluster.namespace(name));
    cluster.grant_documented_rbac(&["hook"]);
    let original = cluster.configure(
        VALIDATING,
        "hook",
        &[entry("hook.example.com", webhook.client_config("/validate"), json!({}))],
    );
    let valve = Valve::before(&cluster, "/hook");
    let address = crate::support::free_address();
    let advertise = json!({"url": format!("https://{address}")});
    let start = |rule: &str| {
        let mut setup = Setup::protecting(&cluster, &["hook"], "split")
            .with(with_rule(rule))
            .with(json!({"listen": address, "cluster": {"advertise": advertise}}));
        setup.args = vec!["--kubeconfig".into(), valve.kubeconfig(&cluster, "guard")];
        setup.start()
    };
    let nothing_skips_both = || {
        cluster.await_admission();
        for namespace in ["kube-system", "old", "new", "shop"] {
            assert!(cluster.try_pod(namespace, "deny-me").is_denial(), "{namespace} skipped both");
        }
    };

    // Each guard gets one write, and is killed. The next one starts from there.
    let mut guard: Option<Guard> = None;
    for (rule, writes) in [("old", 2), ("new", 3)] {
        for _ in 0..writes {
            drop(guard.take());
            guard = Some(start(rule));
            valve.pass_one();
            nothing_skips_both();
        }
        guard.as_ref().unwrap().await_state("protected");
        assert_has(&cluster.condition(VALIDATING, "hook").unwrap(), &[&format!("\"{rule}\"")]);
    }
    assert!(
        !cluster.configuration(VALIDATING, "hook--guard").unwrap()["webhooks"]
            .to_string()
            .contains("old\\\"")
    );

    for is_last in [false, true] {
        valve.allow(1);
        let output = crate::support::guard::run(&[
            "release",
            "hook",
            "--kubeconfig",
            &valve.kubeconfig(&cluster, "admin"),
        ]);
        assert_eq!(output.code == 0, is_last, "{output:?}");
        nothing_skips_both();
    }
    assert_eq!(
        cluster.configuration(VALIDATING, "hook").unwrap()["webhooks"],
        original["webhooks"]
    );
    assert_eq!(cluster.configuration(VALIDATING, "hook--guard"), None);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn of_two_replicas_the_newest_wins_under_traffic_and_then_nobody_writes() {
    let (cluster, _webhook, mut older) = protected("split", &json!({}));
    ["old", "new"].iter().for_each(|name| cluster.namespace(name));
    older.reconfigure(|config| crate::support::guard::merge(config, with_rule("old")));
    await_condition(&cluster, "\"old\"");
    let denied_everywhere = || {
        ["old", "new", "kube-system"].iter().for_each(|namespace| {
            assert!(cluster.try_pod(namespace, "deny-me").is_denial(), "{namespace}")
        })
    };
    let mut newer = None;
    under_traffic(denied_everywhere, || {
        newer = Some(
            Setup::protecting(&cluster, &["hook"], "split")
                .replica_of(&older)
                .with(with_rule("new"))
                .start(),
        );
        await_condition(&cluster, "\"new\"");
        [&older, newer.as_ref().unwrap()]
            .iter()
            .for_each(|guard| drop(guard.await_state("protected")));
    });
    assert_steady(&cluster, 3);
    assert_has(&older.status_text(), &["newer config"]);

    // The older one still repairs, by the newer one's rules.
    drop(newer);
    cluster.patch(
        &format!("{VALIDATING}/hook"),
        &json!([{"op": "remove", "path": "/webhooks/0/matchConditions"}]),
    );
    await_condition(&cluster, "\"new\"");
    cluster.delete(&format!("{VALIDATING}/hook--guard"));
    wait_until("the twin is made again", || {
        cluster.configuration(VALIDATING, "hook--guard").is_some()
    });
    wait_until("it is served", || cluster.try_pod("kube-system", "deny-me").is_denial());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_rollout_that_drops_a_name_releases_it_though_the_old_replica_still_lists_it() {
    let (cluster, _webhook, older) = protected("split", &json!({}));
    let denied = || assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
    under_traffic(denied, || {
        let _newer = Setup::protecting(&cluster, &[], "split").replica_of(&older).start();
        wait_until("the twins are gone", || {
            KINDS.iter().all(|kind| cluster.configuration(kind, "hook--guard").is_none())
        });
        assert_steady(&cluster, 2);
    });
    assert!(KINDS.iter().all(|kind| cluster.condition(kind, "hook").is_none()));
}

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn protection_survives_helm_an_overwrite_an_injector_and_an_apiserver_restart() {
    let (mut cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let manifest = |kind: &str, webhook: &Webhook, timeout: u32| {
        let entry = entry(
            "hook.example.com",
            webhook.client_config("/validate"),
            json!({"timeoutSeconds": timeout}),
        );
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "hook"}, "webhooks": [entry]})
    };
    std::fs::create_dir_all(cluster.folder.path("vendor/templates")).unwrap();
    cluster.folder.write("vendor/Chart.yaml", "{apiVersion: v2, name: vendor, version: 1.0.0}");
    let helm = |cluster: &Cluster, webhook: &Webhook, timeout, flag| {
        cluster.folder.write(
            "vendor/templates/hook.yaml",
            serde_saphyr::to_string(&manifest("ValidatingWebhookConfiguration", webhook, timeout))
                .unwrap(),
        );
        cluster
            .tool("helm", &["upgrade", "--install", "vendor", &cluster.folder.path("vendor"), flag])
            .success();
    };
    helm(&cluster, &webhook, 10, "--server-side=true");
    let guard = Setup::protecting(&cluster, &["hook"], "split").start();
    let holds = |cluster: &Cluster, webhook: &mut Webhook, timeout: u32| {
        wait_until("the twin follows", || {
            cluster
                .configuration(VALIDATING, "hook--guard")
                .is_some_and(|twin| twin["webhooks"][0]["timeoutSeconds"] == timeout + 2)
        });
        wait_until("the condition is there", || cluster.condition(VALIDATING, "hook").is_some());
        guard.await_state("protected");
        guard.await_health(true);
        cluster.await_admission();
        assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
        webhook.inject(Fault::Refused);
        assert!(
            cluster.try_pod("kube-system", "cni").is_bypass()
                && !cluster.try_pod("shop", "web").is_ok()
        );
        webhook.cure();
    };
    holds(&cluster, &mut webhook, 10);
    for (timeout, flag) in [(4, "--server-side=true"), (3, "--server-side=false")] {
        helm(&cluster, &webhook, timeout, flag);
        holds(&cluster, &mut webhook, timeout);
    }
    cluster.patch(
        &format!("{VALIDATING}/hook"),
        &json!({"webhooks": manifest("", &webhook, 4)["webhooks"]}),
    );
    holds(&cluster, &mut webhook, 4);

    cluster.stop();
    wait_until("it says so", || {
        guard.status()["cluster"]["problems"].to_string().contains("cannot be reached")
    });
    assert_eq!(guard.admin.get("/readyz").status, 200);
    cluster.resume();
    webhook.ca = Ca::new("injected");
    webhook.cure();
    guard.await_health(false);
    cluster.patch(&format!("{VALIDATING}/hook"), &json!([{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": webhook.ca.base64()}]));
    holds(&cluster, &mut webhook, 4);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn what_is_removed_edited_or_deleted_is_put_back() {
    let (cluster, _webhook, _guard) = protected("split", &json!({}));
    let (path, condition) = (format!("{VALIDATING}/hook"), cluster.condition(VALIDATING, "hook"));
    for undo in [
        json!({"op": "remove", "path": "/webhooks/0/matchConditions"}),
        json!({"op": "replace", "path": "/webhooks/0/matchConditions/0/expression", "value": "true"}),
    ] {
        cluster.patch(&path, &json!([undo]));
        wait_until("it is back", || cluster.condition(VALIDATING, "hook") == condition);
    }
    let twin = wait_for("the twin is narrow again", || {
        cluster
            .configuration(VALIDATING, "hook--guard")
            .filter(|twin| !twin.to_string().contains("!(true"))
    });
    cluster.patch(
        &format!("{path}--guard"),
        &json!([{"op": "replace", "path": "/webhooks/0/failurePolicy", "value": "Fail"}]),
    );
    wait_until("the edit is undone", || {
        cluster.configuration(VALIDATING, "hook--guard").unwrap()["webhooks"] == twin["webhooks"]
    });
    for gone in
        [format!("{path}--guard"), format!("{MUTATING}/{}", crate::support::protecting::CANARY)]
    {
        cluster.delete(&gone);
        wait_until("it is made again", || cluster.get(&gone).is_ok());
    }
    wait_until("it is served", || cluster.try_pod("kube-system", "deny-me").is_denial());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_owner_that_fights_makes_it_contested_and_render_is_the_cure() {
    let (cluster, _webhook, guard) = protected("split", &json!({}));
    let second = Setup::protecting(&cluster, &["hook"], "split").replica_of(&guard).start();
    cluster.delete(&format!("{VALIDATING}/hook"));
    let (path, removals) = (format!("{MUTATING}/hook"), AtomicUsize::new(0));
    let owner = || {
        let removal = json!([{"op": "remove", "path": "/webhooks/0/matchConditions"}]);
        // The guard may take it away first, as it falls back.
        if cluster.condition(MUTATING, "hook").is_some()
            && cluster.request(None, "PATCH", &path, &removal).is_ok()
        {
            removals.fetch_add(1, Ordering::Relaxed);
        }
    };
    under_traffic(owner, || {
        guard.await_reason("contested", &["webhook-guard render hook"]);
        wait_until("it stands by", || {
            cluster.stage(MUTATING, "hook").as_deref() == Some("resting")
        });
    });
    assert!((5..=16).contains(&removals.load(Ordering::Relaxed)), "{removals:?}");
    assert_eq!(guard.metric("protected", &[("state", "contested")]), Some(1.0));
    assert_has(&cluster.get("/api/v1/namespaces/kube-system/events").text(), &["Contested"]);
    assert!(cluster.try_pod("kube-system", "deny-me").is_denial());

    let values: Value = serde_saphyr::from_str(
        &cluster.run("admin", &["render", "hook", "--only", "values"]).success().stdout,
    )
    .unwrap();
    cluster.patch(&path, &json!([{"op": "add", "path": "/webhooks/0/matchConditions", "value": values["matchConditions"]}]));
    guard.await_state("protected");
    wait_until("the guard serves a new twin", || {
        cluster.try_pod("kube-system", "deny-me").is_denial()
            && guard.count("denied") + second.count("denied") > 0.0
    });
    assert!(
        cluster.configuration(MUTATING, "hook--guard").unwrap()["metadata"]["ownerReferences"]
            .is_null()
    );
    assert_has(
        &cluster.run("admin", &["release", "--all"]).success().stdout,
        &["ships the guard's match condition"],
    );
    assert!(cluster.configuration(MUTATING, "hook--guard").is_some());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn inline_takes_every_request_and_falls_back_to_split_for_an_injector() {
    let (cluster, mut webhook, guard) = protected("inline", &everything());
    assert!(cluster.try_pod("shop", "deny-me").is_denial());
    assert_eq!(
        guard.metric("requests_total", &[("class", "ordinary"), ("outcome", "denied")]),
        Some(1.0)
    );
    cluster.create_pod("shop", "once").ok();
    assert_eq!(webhook.seen_for("once").len(), 2);
    webhook.inject(Fault::Refused);
    assert_has(&cluster.try_pod("shop", "web").message(), &["webhook-guard:", "refused"]);
    assert!(cluster.try_pod("kube-system", "cni").is_bypass());
    webhook.cure();

    let url = |name| {
        cluster.configuration(VALIDATING, name).unwrap()["webhooks"][0]["clientConfig"]["url"]
            .take()
            .to_string()
    };
    assert!(
        !url("hook").contains(url("hook--guard").split('/').nth(4).unwrap()),
        "tenants could learn the twin's token"
    );

    // One injector replaces the bundle, and the other adds to what it finds.
    let injected = Ca::new("injected");
    let ours =
        cluster.configuration(MUTATING, "hook").unwrap()["webhooks"][0]["clientConfig"]["caBundle"]
            .take();
    let ours = String::from_utf8(
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, ours.as_str().unwrap()).unwrap(),
    )
    .unwrap();
    let both = crate::support::pki::base64(webhook.ca.pem() + &injected.pem());
    for (kind, written, url) in [
        (VALIDATING, both.clone(), "/validate"),
        (MUTATING, crate::support::pki::base64(ours + &injected.pem()), "/mutate"),
    ] {
        cluster.patch(&format!("{kind}/hook"), &json!([{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": written}]));
        let theirs = json!({"url": webhook.url() + url, "caBundle": both});
        wait_until("their values are back", || {
            cluster.configuration(kind, "hook").unwrap()["webhooks"][0]["clientConfig"] == theirs
        });
    }
    guard.await_reason("protected", &["split, since someone else"]);
    assert_steady(&cluster, 3);
    drop(guard);
    assert!(cluster.try_pod("shop", "deny-me").is_denial());
}
