//! Where a permanent split would do harm or cannot hold.

use serde_json::{Value, json};
use webhook_guard::trust::Bundle;
use webhook_guard::trust::tls::ClientAuth;

use super::{await_bypass, await_enforcement, await_rest, await_view, setup};
use crate::support::apiserver::{Cluster, VALIDATING, entry, flags_presenting, pod};
use crate::support::client::Reply;
use crate::support::guard::{Guard, Setup};
use crate::support::kopf::Kopf;
use crate::support::pki::{Ca, base64};
use crate::support::protecting::REPLICA_SET_CONTROLLER;
use crate::support::webhook::{Answer, Fault, Webhook, by_name};
use crate::support::{assert_has, under_traffic, wait_until};

const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";

pub fn presenting(user: Value) -> Cluster {
    Cluster::with("kube-apiserver", |folder| flags_presenting(&user, folder))
}

#[track_caller]
fn await_fallback(guard: &Guard, reason: &str, count: f64) {
    wait_until(&format!("it falls back for {reason}"), || {
        guard.metric("fallback", &[("reason", reason)]) == Some(count)
    });
}

fn only_the_apiserver_can_call(
    cluster: &Cluster,
    webhook: &mut Webhook,
    mend: impl Fn(&mut Webhook),
    open_up: impl Fn(&mut Webhook),
) {
    mend(webhook);
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", webhook, &json!({}));
    await_enforcement(cluster, "kube-system");
    let guard = setup(cluster, "split", "2s").start();
    under_traffic(
        || assert!(cluster.try_pod("kube-system", "deny-me").is_denial()),
        || {
            await_fallback(&guard, "cannot-call", 2.0);
            await_view(&guard, "alone");
            guard.await_state("protected");
            assert_has(
                &guard.status_text(),
                &["fallen back to standby", "only the apiserver can call it"],
            );
            cluster.forge_failed_call("kube-system", "hook.example.com");
            await_view(&guard, "failing");
            cluster.await_admission();
        },
    );

    webhook.inject(Fault::Refused);
    wait_until("a critical pod is admitted", || cluster.try_pod("kube-system", "cni").is_ok());
    assert!(!cluster.is_proxied(VALIDATING, "hook", "") && !cluster.try_pod("shop", "web").is_ok());
    mend(webhook);
    assert!(cluster.try_pod("kube-system", "deny-me").is_denial());

    open_up(webhook);
    wait_until("it is split", || {
        guard.metric("fallback", &[]).is_none() && cluster.is_proxied(VALIDATING, "hook", "")
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_webhook_that_demands_the_apiservers_certificate_keeps_its_say_and_is_covered_when_it_dies() {
    let (clients, mut webhook) = (Ca::new("clients"), Webhook::start());
    let issued = clients.client("apiserver");
    let cluster = presenting(
        json!({"client-certificate-data": base64(issued.certificate), "client-key-data": base64(issued.key)}),
    );
    let demand = |webhook: &mut Webhook, is_demanded: bool| {
        let bundle = Bundle::from_ca_bundle(clients.pem().as_bytes()).unwrap();
        webhook.listener.clients = is_demanded.then(|| ClientAuth { bundle, names: Vec::new() });
        webhook.cure();
    };
    only_the_apiserver_can_call(
        &cluster,
        &mut webhook,
        |it| demand(it, true),
        |it| demand(it, false),
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn so_does_one_that_demands_its_token() {
    let (cluster, mut webhook) = (presenting(json!({"token": "secret"})), Webhook::start());
    webhook.serve_any_path();
    let demand = |webhook: &mut Webhook| {
        webhook.cure();
        webhook.answer(|it| {
            if it.headers.contains_key("authorization") {
                by_name(it)
            } else {
                Answer::body(401, "")
            }
        });
    };
    only_the_apiserver_can_call(&cluster, &mut webhook, demand, Webhook::cure);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_webhook_in_a_crash_loop_is_not_taken_for_one_that_only_the_apiserver_can_call() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", webhook.client_config("/"), json!({}))]);
    // Probes are rarer than the witness's calls, so they tend to miss a moment of health.
    let rare_probes = json!({"cluster": {"protect": [{"probe": {"interval": "5s"}}]}});
    let guard = setup(&cluster, "split", "10m").with(rare_probes).start();
    guard.await_state("protected");
    let is_unreachable = || guard.metric("apiserver_view", &[("state", "unreachable")]).is_some();
    let has_fallback = || guard.metric("fallback", &[("reason", "cannot-call")]).is_some();
    webhook.inject(Fault::Refused);
    await_view(&guard, "unreachable");
    let is_misled = (0..10).any(|_| {
        webhook.cure();
        wait_until("the witness succeeds", || !is_unreachable());
        webhook.inject(Fault::Refused);
        wait_until("the guard sees the crash", || has_fallback() || is_unreachable());
        has_fallback()
    });
    assert!(is_misled, "a probe saw every moment of health");

    wait_until("no fallback is left", || {
        cluster.try_pod("kube-system", "cni").is_ok() && !has_fallback()
    });
    // Only a request that goes through the guard gets the warning of a bypass.
    await_bypass(&cluster);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_policy_that_copies_the_condition_stays_in_force_and_doctor_names_one_that_keeps_a_copy() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("hook.example.com", webhook.client_config("/"), json!({}))],
    );
    let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]);
    let spec = json!({"matchConstraints": {"resourceRules": rules}, "validations": [{"expression": "object.metadata.name != 'against-policy'"}]});
    cluster.create(POLICIES, &json!({"metadata": {"name": "copier"}, "spec": spec}));
    let binding = json!({"metadata": {"name": "copier"}, "spec": {"policyName": "copier", "validationActions": ["Deny"]}});
    cluster.create(&POLICIES.replace("policies", "policybindings"), &binding);
    // As Gatekeeper does.
    let copy = || {
        let conditions =
            cluster.configuration(VALIDATING, "hook").unwrap()["webhooks"][0]["matchConditions"]
                .take();
        cluster.patch(
            &format!("{POLICIES}/copier"),
            &json!({"spec": {"matchConditions": conditions}}),
        );
    };
    let doctor = || cluster.run("admin", &["doctor", "--via", "none"]).stdout;

    let is_judged = |reply: Reply| reply.message().contains("copier");
    let gaps = || {
        let all = cluster.report(&[])["gaps"].take();
        Vec::from_iter(
            all.as_array()
                .unwrap()
                .iter()
                .filter(|gap| gap["kind"] == "policy-copy")
                .map(|gap| gap["to"].is_null()),
        )
    };
    let has_lifeline_without_pods = || {
        cluster
            .condition(VALIDATING, "hook")
            .is_some_and(|it| it.ends_with("Git.") && it.contains("\"UPDATE\""))
    };

    let first = setup(&cluster, "split", "1h").start();
    first.await_state("protected");
    copy();
    await_fallback(&first, "condition-copied", 1.0);
    first.await_reason("partial", &["way open for the pods", "NotIn"]);
    wait_until("it has narrowed the condition", has_lifeline_without_pods);
    assert_has(&doctor(), &["ERROR condition-copied: ValidatingAdmissionPolicy copier"]);
    wait_until("the copy is a gap in the record", || gaps() == [true]);
    copy();
    assert!(!doctor().contains("condition-copied"));
    wait_until("the gap has ended", || gaps() == [false]);

    let guard = setup(&cluster, "split", "1h").replica_of(&first).start();
    drop(first);
    await_fallback(&guard, "condition-copied", 1.0);
    wait_until("a forged Event is seen", || {
        cluster.forge_failed_call("kube-system", "hook.example.com");
        guard.metric("apiserver_view", &[("state", "failing")]).is_some()
    });
    wait_until("the policy is in force", || {
        is_judged(cluster.try_controllers_pod("kube-system", "against-policy"))
    });
    assert!(has_lifeline_without_pods());

    // On proof it engages, and only for the control plane.
    webhook.inject(Fault::Refused);
    wait_until("a controller's pod is bypassed", || {
        cluster.try_controllers_pod("kube-system", "cni").is_bypass()
    });
    copy();
    let pods = "/api/v1/namespaces/kube-system/pods";
    wait_until("the copy lets a pod in", || {
        cluster
            .request(Some((REPLICA_SET_CONTROLLER, &[])), "POST", pods, &pod("against-policy"))
            .is_ok()
    });
    assert!(
        is_judged(cluster.try_pod("kube-system", "against-policy"))
            && !cluster.try_pod("kube-system", "p").is_ok()
    );
    webhook.cure();
    await_rest(&cluster);
    let result = |flags: &[&str]| {
        let all = cluster.report(flags)["bypasses"].take();
        all.as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == "against-policy")
            .map(|it| it["recheck"]["result"].clone())
    };
    wait_until("its recheck does not say allowed", || result(&[]) == Some(json!("unknown")));
    assert_eq!(result(&["--recheck"]), Some(json!("denied")));
    assert_eq!(gaps().last(), Some(&true), "the copy has outlived the outage");
}

#[test]
#[ignore = "needs kube-apiserver and kopf: run `make test`"]
fn kube_system_recovers_from_kopf_being_killed_at_any_moment() {
    let cluster = Cluster::start();
    cluster.grant_documented_rbac(&[Kopf::NAME]);
    let mut kopf = Kopf::new(&cluster);
    let add_crd = || Kopf::provoke(&cluster);
    let setup = Setup::protecting(&cluster, &[Kopf::NAME], "split");
    let guard = setup.with(json!({"cluster": {"disengageAfter": "2s", "protect": [{"probe": {"interval": "2s"}}]}})).start();
    for moment in ["while split", "in a rewrite", "once contested", "while still engaged"] {
        let running = kopf.run();
        await_enforcement(&cluster, "shop");
        match moment {
            "while split" => drop(guard.await_state("protected")),
            "in a rewrite" => add_crd(),
            "once contested" => {
                wait_until("it is contested", || {
                    cluster.condition(VALIDATING, Kopf::NAME).inspect(|_| add_crd());
                    guard.metric("fallback", &[("reason", "contested")]).is_some()
                });
                wait_until("it stands by", || {
                    cluster.stage(VALIDATING, Kopf::NAME).is_none_or(|it| it == "resting")
                });
                assert!(cluster.try_pod("kube-system", "deny-me").is_denial());
            }
            _ => {}
        }
        drop(running);
        await_bypass(&cluster);
    }
}
