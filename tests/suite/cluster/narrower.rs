//! Rules that differ by webhook, by person and by platform.

use serde_json::json;

use super::doctor::{flowed, rule};
use crate::support::apiserver::{Cluster, VALIDATING, entry, everything, pod};
use crate::support::guard::{Setup, run};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{Folder, assert_has, wait_until};

const CONTROLLER: &str = "system:serviceaccount:kube-system:daemon-set-controller";

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn one_webhook_can_be_strict_while_another_is_generous_with_or_without_the_guard() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    webhook.inject(Fault::Refused);
    cluster.grant_documented_rbac(&["gmsa", "gatekeeper"]);
    for name in ["gmsa", "gatekeeper"] {
        let mut more = everything();
        more["objectSelector"] = json!({"matchLabels": {"for": name}});
        cluster.configure(
            VALIDATING,
            name,
            &[entry(&format!("{name}.example.com"), webhook.client_config("/"), more)],
        );
    }
    let mut setup = Setup::protecting(&cluster, &["gmsa", "gatekeeper"], "split")
        .with(json!({"critical": {"rules": [{"namespaces": ["shop"]}]}}));
    setup.config["cluster"]["protect"][1]["critical"] =
        json!({"presets": ["core"], "people": false, "except": [{"resources": ["secrets"]}]});
    let guard = setup.start();
    guard.await_state("protected");
    cluster.await_admission();
    let assert_all = || {
        for (user, namespace, resource, passes_the_strict_one) in [
            (CONTROLLER, "kube-system", "pods", true),
            ("alice", "kube-system", "pods", false),
            ("system:admin", "kube-system", "pods", false),
            (CONTROLLER, "kube-system", "secrets", false),
            (CONTROLLER, "shop", "pods", false),
        ] {
            let passes = |name: &str| {
                let object = json!({"metadata": {"name": "x", "labels": {"for": name}}, "spec": pod("x")["spec"]});
                let path = format!("/api/v1/namespaces/{namespace}/{resource}?dryRun=All");
                cluster.request(Some((user, &[])), "POST", &path, &object).is_ok()
            };
            assert_eq!(
                [passes("gmsa"), passes("gatekeeper")],
                [true, passes_the_strict_one],
                "{user} {namespace} {resource}"
            );
        }
    };
    assert_all();
    drop(guard);
    assert_all();
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_platform_is_found_by_what_no_tenant_can_write_and_a_missing_right_adds_nothing() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    webhook.inject(Fault::Refused);
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("hook.example.com", webhook.client_config("/"), rule("", "nodes", "UPDATE"))],
    );
    let passes = |user| {
        cluster
            .request(
                Some((user, &[])),
                "PATCH",
                "/api/v1/nodes/n1?dryRun=All",
                &json!({"spec": {"unschedulable": true}}),
            )
            .is_ok()
    };
    let (eks, k3s) = ("eks:cloud-controller-manager", "k3s-cloud-controller-manager");
    // A tenant's binding of the same name, and the real one of another platform.
    let binding = |name| json!({"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": "view"}});
    cluster
        .create("/apis/rbac.authorization.k8s.io/v1/namespaces/shop/rolebindings", &binding(k3s));
    cluster.create(
        "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
        &binding("eks:node-manager"),
    );

    cluster.run("admin", &["rescue", "hook"]).success();
    assert!(passes(eks) && !passes(k3s));
    cluster.run("admin", &["release", "--all"]).success();

    let config = cluster.grant_chart_rbac("protect[0].name=hook,protect[0].mode=split");
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/webhook-guard";
    let rules = cluster.get(role).ok().json()["rules"].take();
    let mut fewer = rules.as_array().unwrap().clone();
    fewer.retain(|rule| rule["resources"] != json!(["clusterrolebindings"]));
    cluster.patch(role, &json!({"rules": fewer}));
    let guard = Setup::from_chart(&cluster, &config).start();
    guard.await_state("protected");
    cluster.await_admission();
    wait_until("it says what it cannot tell", || {
        flowed(&guard.status_text()).contains("cannot tell which CNI and platform")
    });
    assert!(!passes(eks));
    drop(guard);

    cluster.patch(role, &json!({"rules": rules}));
    let _guard = Setup::from_chart(&cluster, &config).start();
    wait_until("the platform's controller passes", || passes(eks));
    assert!(!passes(k3s) && !passes("alice"));
}

#[test]
fn explain_takes_a_request_as_flags() {
    let critical =
        json!({"people": false, "except": [{"name": "no-secrets", "resources": ["secrets"]}]});
    let config = json!({"cluster": {"advertise": {"service": "g"}, "protect": [{"name": "gate*", "critical": critical}]}});
    let folder = Folder::new();
    let strict =
        format!("--config {} --webhook gatekeeper", folder.write("guard.json", config.to_string()));
    for (flags, code, says) in [
        (
            "--user alice --verb create --resource pods -n kube-system".to_owned(),
            0,
            "core/system-namespaces",
        ),
        (
            "--user alice --verb CREATE --resource Pod -n shop".into(),
            1,
            "no rule matches: CREATE pods, in shop",
        ),
        ("--user system:node:n --verb patch --resource nodes/status".into(), 0, "core/kubelets"),
        (
            "--user x --group system:nodes --verb create --resource csinodes".into(),
            0,
            "csinodes.storage.k8s.io",
        ),
        ("--user alice --verb connect --resource pods/exec -n kube-system".into(), 1, "no rule"),
        ("--user alice --verb create --resource pods/exec -n kube-system".into(), 1, "CONNECT"),
        ("--user alice --verb create --resource nodes -n kube-system".into(), 1, "cluster-scoped"),
        (
            "--user alice --verb update --resource namespaces -n kube-system".into(),
            1,
            "cluster-scoped",
        ),
        (
            format!("--user alice --verb create --resource pods -n kube-system {strict}"),
            1,
            "no machine",
        ),
        (
            format!("--user {CONTROLLER} --verb create --resource secrets -n kube-system {strict}"),
            1,
            "exception no-secrets",
        ),
        ("--user alice --verb get --resource pods".into(), 2, "possible values"),
        ("--user alice".into(), 2, "--verb"),
    ] {
        let output = run(&Vec::from_iter(["explain"].into_iter().chain(flags.split(' '))));
        assert_eq!(output.code, code, "{flags}: {output:?}");
        assert_has(&flowed(&(output.stdout + &output.stderr)), &[says]);
    }
}
