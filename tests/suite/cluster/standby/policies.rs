//! Admission policies on webhook configurations: the guard's own, and one that refuses its writes.

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, MUTATING_POLICIES, VALIDATING, entry, pod};
use crate::support::guard::merge;
use crate::support::kopf::Kopf;
use crate::support::wait_until;
use crate::support::webhook::{Fault, Webhook};

fn policies(cluster: &Cluster) -> usize {
    cluster.get(MUTATING_POLICIES).ok().json()["items"].as_array().unwrap().len()
}

#[test]
#[ignore = "needs helm, kube-apiserver and kopf: run `make test`"]
fn kopf_alive_with_a_wrong_ca_blocks_no_critical_pod_however_often_it_rewrites() {
    let Some(cluster) = Cluster::with_mutating_policies() else { return };
    let guard = cluster.default_guard().start();
    let mut kopf = Kopf::new(&cluster).with_a_wrong_ca();
    let _running = kopf.run();
    let rewrite = || {
        let applied = |line: &str| line.contains("Reconfiguring the validating webhook");
        let before = kopf.log().lines().filter(|line| applied(line)).count();
        Kopf::provoke(&cluster);
        wait_until("kopf rewrites", || {
            kopf.log().lines().filter(|line| applied(line)).count() > before
        });
    };
    wait_until("it is engaged", || guard.metric("engaged", &[]) >= Some(1.0));
    let started = std::time::Instant::now();
    wait_until("a rewrite leaves the condition", || {
        let generation = || {
            cluster.configuration(VALIDATING, Kopf::NAME).unwrap()["metadata"]["generation"].take()
        };
        let before = generation();
        cluster.condition(VALIDATING, Kopf::NAME).is_some() && {
            rewrite();
            cluster.await_admission();
            policies(&cluster) > 0 && generation() == before
        }
    });
    eprintln!("the condition held after {:.1?}", started.elapsed());
    for _ in 0..30 {
        rewrite();
        cluster.try_pod("kube-system", "cni").ok();
        cluster.try_controllers_pod("kube-system", "cni").ok();
        assert!(!cluster.try_pod("shop", "web").is_ok());
    }
}

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn with_the_guard_dead_its_policy_keeps_a_condition_only_on_an_entry_that_is_as_it_was() {
    let Some(cluster) = Cluster::with_mutating_policies() else { return };
    let (mut webhook, other) = (Webhook::start(), Webhook::start());
    let vendors = entry("a.b.c", webhook.client_config("/"), json!({}));
    for kind in [MUTATING, VALIDATING] {
        cluster.configure(kind, "hook", std::slice::from_ref(&vendors));
    }
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    assert_eq!(policies(&cluster), 0);
    [MUTATING, VALIDATING].iter().for_each(|kind| cluster.contest(kind, "hook"));
    drop(guard);

    let path = format!("{VALIDATING}/hook");
    let keeps_it = |change: Value| {
        let mut changed = vendors.clone();
        merge(&mut changed, change);
        let written = cluster.patch(&format!("{path}?dryRun=All"), &json!({"webhooks": [changed]}));
        written["webhooks"].to_string().contains("webhook-guard")
    };
    assert!(keeps_it(json!({})) && keeps_it(json!({"sideEffects": "NoneOnDryRun"})));
    let selector = json!({"matchLabels": {"a": "b"}});
    for change in [
        json!({"rules": [{"resources": ["*"]}]}),
        json!({"rules": [{"operations": ["*"]}]}),
        json!({"clientConfig": other.client_config("/")}),
        json!({"clientConfig": {"caBundle": other.ca.base64()}}),
        json!({"namespaceSelector": selector}),
        json!({"objectSelector": selector}),
        json!({"matchPolicy": "Exact"}),
        json!({"timeoutSeconds": 30}),
        json!({"admissionReviewVersions": ["v1beta1"]}),
        json!({"matchConditions": [{"name": "theirs", "expression": "true"}]}),
        json!({"name": "d.e.f"}),
    ] {
        assert!(!keeps_it(change.clone()), "{change}");
    }

    // The lifeline holds with no guard, and leaves the webhook its say.
    cluster.strip_conditions(VALIDATING, "hook");
    cluster.await_admission();
    assert!(cluster.try_controllers_pod("kube-system", "deny-me").is_denial());
    webhook.inject(Fault::Refused);
    cluster.try_controllers_pod("kube-system", "cni").ok();

    cluster.delete(&format!("{path}--guard"));
    wait_until("without a twin it keeps nothing", || !keeps_it(json!({})));
    cluster.run("admin", &["release", "--all"]).success();
    assert_eq!((policies(&cluster), cluster.condition(VALIDATING, "hook")), (0, None));
}

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn a_policy_that_would_refuse_the_engagement_is_named_before_any_outage() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let entries = [entry("a.b.c", webhook.client_config("/"), json!({}))];
    cluster.configure(VALIDATING, "hook", &entries);
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod("p")["spec"]});
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
    cluster.create(
        "/apis/apps/v1/namespaces/kube-system/daemonsets",
        &json!({"metadata": {"name": "kube-proxy"}, "spec": spec}),
    );
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    cluster.run("admin", &["drill"]).success();

    let path = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic";
    for frozen in ["hook", "hook--guard"] {
        let rules = json!([{"apiGroups": ["admissionregistration.k8s.io"], "apiVersions": ["*"], "resources": ["validatingwebhookconfigurations"], "operations": ["UPDATE"], "resourceNames": [frozen]}]);
        let spec = json!({"matchConstraints": {"resourceRules": rules}, "validations": [{"expression": "false", "message": "PRIVATE"}]});
        cluster
            .create(&format!("{path}ies"), &json!({"metadata": {"name": "frozen"}, "spec": spec}));
        let spec = json!({"policyName": "frozen", "validationActions": ["Deny"]});
        cluster.create(
            &format!("{path}ybindings"),
            &json!({"metadata": {"name": "frozen"}, "spec": spec}),
        );
        guard.await_reason("refused", &["could not engage", "'frozen'"]);
        wait_until("drill names it", || {
            cluster.run("admin", &["drill"]).stdout.contains("'frozen'")
        });
        assert!(!cluster.get(MUTATING).text().contains("PRIVATE"));
        // Only the lifeline, which is older than the policy, lets that cluster recover.
        if frozen == "hook" {
            let anew = json!({"metadata": {"name": "hook"}, "webhooks": entries});
            cluster.delete(&format!("{VALIDATING}/hook"));
            cluster.create(VALIDATING, &anew);
            wait_until("drill fails, and names it", || {
                let drill = cluster.run("admin", &["drill"]);
                drill.code == 1 && drill.stdout.contains("'frozen'")
            });
        }
        assert!(!guard.traces().contains("PRIVATE"));
        cluster.delete(&format!("{path}ybindings/frozen"));
        cluster.delete(&format!("{path}ies/frozen"));
        guard.await_state("protected");
    }
}
