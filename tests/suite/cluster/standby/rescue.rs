//! `rescue` beside a guard, and after one.

use serde_json::json;

use super::{await_bypass, await_rest, on_standby, setup};
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, under_traffic, wait_until};

fn is_judged(cluster: &Cluster) -> bool {
    cluster.try_pod("kube-system", "deny-me").is_denial()
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_rescued_webhook_has_its_say_at_once_and_no_way_of_undoing_that_keeps_a_guard_away() {
    for undo in [&["rescue", "--undo", "hook"][..], &["release", "hook"]] {
        let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
        cluster.grant_documented_rbac(&["hook"]);
        cluster.install("hook", &webhook, &json!({}));
        webhook.inject(Fault::Refused);
        assert_has(
            &cluster.run("admin", &["rescue", "hook"]).success().stdout,
            &["To undo: webhook-guard rescue --undo hook"],
        );
        assert!(cluster.try_pod("kube-system", "deny-me").is_ok());
        webhook.cure();
        assert!(is_judged(&cluster));

        cluster.run("admin", undo).success();
        assert!(cluster.versions().len() == 2 && cluster.condition(VALIDATING, "hook").is_none());
        setup(&cluster, "standby", "1h").start().await_state("protected");
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn after_a_guard_is_killed_in_an_outage_rescue_makes_its_twin_direct_and_the_undo_leaves_its_lifeline()
 {
    let (cluster, mut webhook, guard) = on_standby(&json!({}), "1h");
    let lifeline = cluster.condition(VALIDATING, "hook");
    webhook.inject(Fault::Refused);
    await_bypass(&cluster);
    drop(guard);
    cluster.run("admin", &["rescue", "hook"]).success();
    webhook.cure();
    assert!(is_judged(&cluster));
    cluster.run("admin", &["rescue", "hook", "--until-healthy"]).success();
    assert_eq!(cluster.condition(VALIDATING, "hook"), lifeline);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn until_healthy_leaves_in_place_the_rescue_of_an_entry_that_no_dry_run_can_ask() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let on = |resource: &str| {
        let more = json!({"rules": [{"resources": [resource]}]});
        entry(&format!("{}.a.b", resource.replace('/', "-")), webhook.client_config("/"), more)
    };
    cluster.configure(VALIDATING, "hook", &[on("pods"), on("pods/binding")]);
    let said = cluster.run("admin", &["rescue", "hook", "--until-healthy"]);
    assert_has(&said.stdout, &["No dry run is sure to reach"]);
    assert_eq!((said.code, cluster.stage(VALIDATING, "hook").as_deref()), (1, Some("rescued")));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn only_despite_denials_skips_a_webhook_that_answers_and_a_guard_honours_that_until_it_is_undone() {
    let (cluster, _webhook, guard) = on_standby(&json!({}), "1s");
    cluster.run("admin", &["rescue", "hook"]).success();
    assert!(is_judged(&cluster));
    cluster.run("admin", &["rescue", "hook", "--despite-denials"]).success();
    guard.await_reason("partial", &["even when it answers", "--undo"]);
    assert!(!is_judged(&cluster) && cluster.try_pod("shop", "deny-me").is_denial());
    cluster.run("admin", &["rescue", "hook", "--undo"]).success();
    await_rest(&cluster);
    wait_until("its decisions stand", || is_judged(&cluster));
    guard.await_state("protected");
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_guard_keeps_what_also_added_while_the_webhook_answers_500_and_drops_it_on_a_verdict() {
    for mode in ["split", "standby"] {
        let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
        cluster.grant_documented_rbac(&["hook"]);
        cluster.namespace("net");
        cluster.install("hook", &webhook, &json!({}));
        webhook.inject(Fault::Http500);
        cluster.run("admin", &["rescue", "hook", "--also", "net"]).success();
        let has_it =
            || cluster.condition(VALIDATING, "hook").is_some_and(|it| it.contains("\"net\""));
        let guard = setup(&cluster, mode, "1s").start();
        under_traffic(
            || assert!(has_it()),
            || {
                guard.await_state("protected");
                // Probes and witnesses pass all this while, for longer than the calm period.
                let probes = webhook.accepted();
                wait_until("it has been probed often", || webhook.accepted() > probes + 20);
                assert!(cluster.try_pod("net", "agent").is_bypass());
            },
        );
        webhook.cure();
        wait_until("it is dropped", || cluster.try_pod("net", "agent").is_ok() && !has_it());
    }
}
