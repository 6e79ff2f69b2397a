//! Standby keeps only a lifeline until a webhook breaks, and goes back to that once it works again.

mod apiservers;
mod direct;
mod discovery;
mod fallbacks;
mod lifeline;
mod policies;
mod rescue;

use serde_json::{Value, json};

use super::outages::await_enforcement;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::audit_log::is_at_rest;
use crate::support::guard::{Guard, Setup};
use crate::support::pki::Ca;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, under_traffic, wait_until};

fn setup(cluster: &Cluster, mode: &str, calm: &str) -> Setup {
    Setup::protecting(cluster, &["hook"], mode)
        .with(json!({"reusePort": true, "cluster": {"disengageAfter": calm}}))
}

fn on_standby(more: &Value, calm: &str) -> (Cluster, Webhook, Guard) {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, more);
    let guard = setup(&cluster, "standby", calm).start();
    guard.await_state("protected");
    wait_until("it rests", || {
        is_at_rest(&cluster, std::slice::from_ref(&guard))
            && guard.metric("certificate_trusted", &[("side", "backend")]).is_some()
    });
    (cluster, webhook, guard)
}

#[track_caller]
fn await_view(guard: &Guard, state: &str) {
    wait_until(&format!("the apiserver's view is {state}"), || {
        guard
            .metric("apiserver_view", &[("state", state)])
            .is_some_and(|it| Some(it) == guard.metric("apiserver_view", &[]))
    });
}

#[track_caller]
fn await_rest(cluster: &Cluster) {
    wait_until("it has stepped back", || {
        [MUTATING, VALIDATING]
            .iter()
            .all(|kind| cluster.stage(kind, "hook").is_none_or(|it| it == "resting"))
    });
}

/// The vendor's configurations and their twins, without what every write changes.
fn shape(cluster: &Cluster) -> Vec<Option<Value>> {
    let one = |kind, name| {
        let it = cluster.configuration(kind, name)?;
        Some(json!([it["webhooks"], it["metadata"]["annotations"], it["metadata"]["labels"]]))
    };
    [MUTATING, VALIDATING]
        .into_iter()
        .flat_map(|kind| ["hook", "hook--guard"].map(|name| one(kind, name)))
        .collect()
}

#[track_caller]
fn await_bypass(cluster: &Cluster) {
    wait_until("a critical pod is admitted", || cluster.try_pod("kube-system", "cni").is_bypass());
    assert!(!cluster.try_pod("shop", "web").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_fault_engages_it_and_afterwards_the_configuration_is_as_it_was() {
    let (cluster, mut webhook, guard) = on_standby(&json!({"timeoutSeconds": 2}), "1s");
    let before = shape(&cluster);
    assert_eq!(
        [guard.metric("lifeline", &[]), guard.metric("engaged", &[])],
        [Some(2.0), Some(0.0)]
    );
    assert!(webhook.seen().is_empty());
    for fault in [Fault::Refused, Fault::RegeneratedCa, Fault::BlackHoled] {
        webhook.inject(fault);
        // With no request to show it.
        wait_until(&format!("{fault:?} engages it"), || guard.metric("engaged", &[]) == Some(2.0));
        await_view(&guard, "unreachable");
        await_bypass(&cluster);
        assert_has(&guard.status_text(), &["standby, engaged", "CANNOT call"]);
        webhook.cure();
        wait_until("it has stepped back", || shape(&cluster) == before);
        await_enforcement(&cluster, "kube-system");
    }
    assert_has(&cluster.get("/api/v1/namespaces/kube-system/events").text(), &["Engaged"]);
    assert!(guard.lines("someone removed").is_empty());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_dead_webhook_on_everything_is_covered_by_a_guard_that_starts_late_and_across_a_restart() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    webhook.inject(Fault::Expired);
    cluster.install("hook", &webhook, &everything());
    let first = setup(&cluster, "standby", "2s").start();
    await_bypass(&cluster);
    let (engaged, next) = (
        cluster.condition(VALIDATING, "hook"),
        setup(&cluster, "standby", "2s").replica_of(&first),
    );
    let second = next.start();
    drop(first);
    under_traffic(
        || assert_eq!(cluster.condition(VALIDATING, "hook"), engaged),
        || {
            await_view(&second, "unreachable");
            await_bypass(&cluster);
        },
    );
    webhook.cure();
    await_rest(&cluster);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_certificate_that_goes_bad_behind_open_connections_engages_it() {
    let (cluster, webhook, guard) = on_standby(&json!({}), "1m");
    await_enforcement(&cluster, "shop");
    webhook.swap_certificate(&Ca::new("another").loopback());
    await_view(&guard, "unreachable");
    wait_until("it engages", || guard.metric("engaged", &[]) == Some(2.0));
    assert_eq!(guard.metric("fallback", &[]), None);
    assert!(
        cluster.try_pod("shop", "deny-me").is_denial(),
        "the apiserver's connections were closed"
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_hang_or_an_error_after_the_handshake_shows_though_only_tenants_requests_fail() {
    for (fault, policy) in [(Fault::Hung, "Fail"), (Fault::Http500, "Ignore")] {
        let (cluster, mut webhook, guard) =
            on_standby(&json!({"timeoutSeconds": 1, "failurePolicy": policy}), "1m");
        webhook.inject(fault);
        wait_until(&format!("{fault:?} is noticed"), || {
            cluster.try_pod("shop", "web");
            guard.metric("apiserver_view", &[("state", "failing")]).is_some()
        });
        assert!(guard.is_healthy());
        assert_has(&guard.status_text(), &["calls FAIL", "Problems:"]);
        wait_until("a critical pod is bypassed", || {
            cluster.try_pod("kube-system", "cni").is_bypass()
        });
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_hint_that_makes_it_engage_and_step_back_gets_nothing_skipped() {
    let (cluster, webhook, guard) = on_standby(&json!({}), "1s");
    let second = setup(&cluster, "standby", "1s").replica_of(&guard).start();
    let before = shape(&cluster);
    cluster.await_admission();
    let denied = || {
        assert!(["kube-system", "shop"].iter().all(|it| cluster.try_pod(it, "deny-me").is_denial()))
    };
    under_traffic(denied, || {
        for _ in 0..3 {
            wait_until("it engages", || {
                cluster.forge_failed_call("kube-system", "hook.example.com");
                cluster.is_proxied(VALIDATING, "hook", "")
            });
            wait_until("it has stepped back", || shape(&cluster) == before);
        }
    });
    assert!(guard.is_healthy() && guard.count("denied") + second.count("denied") > 0.0);
    assert!(webhook.seen().iter().all(|it| it.name() == "deny-me"));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn under_the_last_releases_rights_it_works_and_says_what_it_cannot_see() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    let config =
        cluster.grant_chart_rbac("protect[0].name=hook,protect[0].mode=standby,witness=false");
    cluster.install("hook", &webhook, &json!({}));
    let guard = Setup::from_chart(&cluster, &config).start();
    guard.await_state("protected");
    wait_until("it has tried everything", || guard.metric("unseen", &[]) == Some(4.0));
    assert_has(
        &guard.status_text(),
        &["cannot see", "no witness", "metrics", "Events", "policies", "No problems"],
    );
    webhook.inject(Fault::Refused);
    await_bypass(&cluster);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_dead_webhook_in_front_of_a_witness_tells_nothing_and_a_webhook_that_allows_any_path_is_reached()
 {
    let (cluster, mut webhook, mut other) = (Cluster::start(), Webhook::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", webhook.client_config("/"), json!({}))]);
    cluster.configure(
        MUTATING,
        "other",
        &[entry(
            "d.e.f",
            other.client_config("/"),
            json!({"rules": [{"resources": ["configmaps"]}]}),
        )],
    );
    webhook.serve_any_path();
    [&mut webhook, &mut other].into_iter().for_each(|it| it.inject(Fault::Refused));
    cluster.await_admission();
    let guard = setup(&cluster, "split", "1s").start();
    wait_until("it says why it waits", || guard.await_state("pending").contains("d.e.f"));
    assert_eq!(cluster.condition(VALIDATING, "hook"), None);
    other.cure();
    await_bypass(&cluster);
    webhook.cure();
    wait_until("the witness has a result", || {
        guard.metric("apiserver_view", &[("state", "unreachable")]).is_none()
    });
    assert!(webhook.seen().iter().all(|it| it.review()["request"]["dryRun"] == true));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn it_wakes_a_workload_that_backs_off_where_it_may() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    let config = cluster.grant_chart_rbac("wakeWorkloads=true,disengageAfter=1s");
    cluster.install("hook", &webhook, &json!({}));
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": crate::support::apiserver::pod("p")["spec"]});
    let set = json!({"metadata": {"name": "r"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
    let path = |namespace| format!("/apis/apps/v1/namespaces/{namespace}/replicasets");
    ["shop", "kube-system"].iter().for_each(|it| drop(cluster.create(&path(it), &set)));
    let is_woken = |namespace| cluster.get(&path(namespace)).text().contains("webhook-guard/woken");
    let guard = Setup::from_chart(&cluster, &config).start();
    guard.await_state("protected");
    assert!(!is_woken(&"kube-system"));
    webhook.inject(Fault::Refused);
    wait_until("it is woken", || is_woken(&"kube-system"));
    assert!(!is_woken(&"shop"));
    webhook.cure();
    wait_until("it has stepped back", || guard.metric("engaged", &[]) == Some(0.0));
    cluster.run("admin", &["release", "--all"]).success();
    assert!(!is_woken(&"kube-system"));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_frozen_webhook_whose_own_error_always_comes_before_its_witnesss_is_covered() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let quick = json!({"timeoutSeconds": 1, "rules": [{"resources": ["configmaps"]}]});
    let entries = [("quick.b.c", quick), ("slow.b.c", json!({"timeoutSeconds": 3}))];
    cluster.configure(
        VALIDATING,
        "hook",
        &entries.map(|(name, more)| entry(name, webhook.client_config("/"), more)),
    );
    webhook.freeze(true);
    let _guard = setup(&cluster, "standby", "1m").start();
    await_bypass(&cluster);
}
