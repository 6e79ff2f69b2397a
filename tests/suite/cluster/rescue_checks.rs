//! `rescue` checks its work, finds the names, and waits for recovery.

use serde_json::json;

use super::doctor::flowed;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::guard::command;
use crate::support::webhook::{Answer, Fault, Webhook, by_name};
use crate::support::{Process, assert_has, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn it_names_the_next_webhook_in_the_way_and_broken_finds_those_that_no_dial_shows() {
    let (cluster, failing, healthy) = (Cluster::start(), Webhook::start(), Webhook::start());
    cluster.plant_workload("DaemonSet", "kube-system", "cni", true);
    failing.answer(|_| Answer::body(500, "no"));
    for (name, webhook) in [("a", &failing), ("b", &failing), ("c", &failing), ("well", &healthy)] {
        cluster.configure(
            MUTATING,
            name,
            &[entry(&format!("{name}.checks.example.com"), webhook.client_config("/"), json!({}))],
        );
    }
    cluster.await_admission();

    let first = flowed(&cluster.run("admin", &["rescue", "a"]).success().stdout);
    assert_has(
        &first,
        &[
            "Blocked: the pods of DaemonSet kube-system/cni; by b, which fails",
            "webhook-guard rescue a b",
        ],
    );
    let rest = flowed(&cluster.run("admin", &["rescue", "--broken"]).success().stdout);
    assert_has(&rest, &["Free: the pods of DaemonSet kube-system/cni"]);
    assert!(cluster.try_pod("kube-system", "p").is_ok() && !cluster.try_pod("shop", "p").is_ok());
    assert_eq!(cluster.condition(MUTATING, "well"), None);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn broken_does_not_open_a_tenants_namespace_for_a_dead_webhook_that_lives_there() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    webhook.inject(Fault::Refused);
    cluster.configure(
        VALIDATING,
        "policy",
        &[entry("policy.example.com", webhook.client_config("/"), json!({}))],
    );
    cluster.create("/api/v1/namespaces/shop/services", &json!({"metadata": {"name": "hook"}, "spec": {"selector": {"app": "hook"}, "ports": [{"port": 1}]}}));
    cluster.plant_workload("Deployment", "shop", "hook", false);
    let own =
        json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}});
    cluster.configure(
        MUTATING,
        "tenants",
        &[entry(
            "tenants.example.com",
            json!({"service": {"namespace": "shop", "name": "hook", "port": 1}}),
            own,
        )],
    );
    cluster.plant_agent("shop");
    cluster.await_admission();
    assert_has(
        &flowed(&cluster.run("admin", &["rescue", "--broken"]).stdout),
        &["tenants is failing requests", "rescue policy tenants"],
    );
    assert!(!cluster.condition(VALIDATING, "policy").unwrap().contains("shop"));
    assert!(!cluster.try_controllers_pod("shop", "p").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn it_rescues_without_the_right_to_impersonate_and_with_an_old_side_effects_value() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    webhook.inject(Fault::Refused);
    // Only an object from before Kubernetes 1.22 can have that value.
    let old = entry(
        "old.example.com",
        webhook.client_config("/"),
        json!({"sideEffects": "Unknown", "admissionReviewVersions": ["v1beta1"]}),
    );
    let stored = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "old", "uid": "u"}, "webhooks": [old]});
    cluster.put_in_etcd("/registry/validatingwebhookconfigurations/old", &stored);
    cluster.await_admission();
    assert!(!cluster.create_pod("kube-system", "first").is_ok());
    let rules = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "create", "patch"]}]);
    cluster.grant(
        "operator",
        &json!({"kind": "ClusterRole", "metadata": {"name": "operator"}, "rules": rules}),
    );

    let said = flowed(&cluster.run("operator", &["rescue", "old"]).success().stdout);
    assert_has(&said, &["Not tried: a pod in kube-system; that takes the right to impersonate"]);
    assert!(!said.contains("Free:"), "{said}");
    assert!(
        cluster.create_pod("kube-system", "first").is_ok()
            && !cluster.create_pod("shop", "p").is_ok()
    );
    assert_has(
        &flowed(&cluster.run("admin", &["rescue", "old"]).success().stdout),
        &["Free: a pod in kube-system"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn until_healthy_releases_each_webhook_when_it_gives_verdicts_and_leaves_nothing() {
    let (cluster, mut first, second) = (Cluster::start(), Webhook::start(), Webhook::start());
    first.inject(Fault::RegeneratedCa);
    second.answer(|_| Answer::body(500, "no"));
    cluster.install("first", &first, &everything());
    cluster.configure(
        VALIDATING,
        "second",
        &[entry("second.example.com", second.client_config("/"), json!({}))],
    );
    let names = || {
        Vec::from_iter(cluster.versions().iter().map(|it| it.split('@').next().unwrap().to_owned()))
    };
    let before = names();
    let start = |log: &str| {
        let kubeconfig = cluster.kubeconfig("admin");
        Process::spawn(
            command().args([
                "rescue",
                "first",
                "second",
                "--until-healthy",
                "--kubeconfig",
                &kubeconfig,
            ]),
            cluster.folder.path(log),
        )
    };
    let says =
        |process: &Process, text: &str| wait_until(text, || flowed(&process.log()).contains(text));

    let mut stopped = start("stopped.log");
    says(&stopped, "second has not recovered: it still refuses");
    stopped.signal("INT");
    assert!(stopped.child.wait().unwrap().success() && !names().concat().contains("witness"));
    assert!(cluster.try_pod("kube-system", "p").is_ok());

    let mut rescue = start("rescue.log");
    says(&rescue, "first has not recovered");
    first.cure();
    wait_until("the first is released", || !names().contains(&"first--guard".into()));
    assert!(
        cluster.condition(VALIDATING, "second").is_some()
            && cluster.try_pod("kube-system", "p").is_ok()
    );
    second.answer(by_name);
    wait_until("it ends", || rescue.child.try_wait().unwrap().is_some());
    assert!(rescue.child.wait().unwrap().success());
    assert_eq!(names(), before);
    assert!(cluster.configuration(MUTATING, "first").unwrap()["metadata"]["annotations"].is_null());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_step_that_no_dry_run_can_try_is_judged_by_the_webhooks_rules() {
    let cluster = Cluster::start();
    cluster.namespace("network");
    cluster.plant_agent("network");
    let rules = json!({"rules": [super::doctor::rule("", "pods/binding", "CREATE")]});
    cluster.configure(
        VALIDATING,
        "binder",
        &[entry("binder.example.com", json!({"url": "https://127.0.0.1:1"}), rules)],
    );
    let blocked = cluster.run("admin", &["rescue", "binder"]);
    assert_eq!(blocked.code, 1, "{blocked:?}");
    assert_has(&flowed(&blocked.stdout), &["rescue binder --also network"]);
    cluster.run("admin", &["rescue", "binder", "--also", "network"]).success();
}

impl Cluster {
    /// What any tenant can make look like a CNI.
    fn plant_agent(&self, namespace: &str) {
        self.plant_workload("DaemonSet", namespace, "agent", true);
        let volumes = json!([{"name": "cni", "hostPath": {"path": "/etc/cni/net.d"}}]);
        let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/agent");
        self.patch(&path, &json!({"spec": {"template": {"spec": {"volumes": volumes}}}}));
    }
}
