//! What platforms write as they start, and webhooks that manifests do not show.

use serde_json::{Value, json};

use super::{applied, case, doctor, text};
use crate::cluster::doctor::{Report, commands, flowed};
use crate::support::apiserver::{Cluster, VALIDATING, pod};
use crate::support::guard::run;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

type Write = (&'static str, &'static str, &'static str, Value);

fn platforms() -> [(&'static str, &'static str, Write); 2] {
    let (new, annotated) = (
        json!({"metadata": {"name": "kube-system"}}),
        json!({"metadata": {"annotations": {"a": "b"}}}),
    );
    [
        (
            "k3s-namespace-create.yaml",
            "k3s",
            ("k3s-cloud-controller-manager", "POST", "/api/v1/namespaces", new),
        ),
        (
            "rke2-namespace-update.yaml",
            "rke2",
            ("system:rke2-supervisor", "PATCH", "/api/v1/namespaces/kube-system", annotated),
        ),
    ]
}

fn is_admitted(cluster: &Cluster, (user, method, path, body): &Write) -> bool {
    !cluster
        .request(Some((user, &[])), method, &format!("{path}?dryRun=All"), body)
        .message()
        .contains("failed calling")
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_platforms_own_rule_counts_for_doctor_drill_and_broken() {
    for (name, platform, write) in platforms() {
        doctor(&text(name)).assert_says(
            "blocks-critical",
            "labels",
            &["namespaces", &format!("the rule {platform}/")],
        );
        let drill = run(&["drill", "-f", &case(name)]);
        assert_eq!(drill.code, 1, "{drill:?}");
        assert_has(
            &flowed(&drill.stdout),
            &[&format!("the start of {platform}'s server"), "namespaces is refused by labels"],
        );

        let cluster = applied(name);
        assert!(!is_admitted(&cluster, &write));
        Report::of(&cluster, "admin", &[]).assert_says(
            "no-endpoints",
            "labels",
            &["critical requests are among them"],
        );
        cluster.run("admin", &["rescue", "--broken"]).success();
        assert!(is_admitted(&cluster, &write));
        assert!(!is_admitted(&cluster, &("ann", write.1, write.2, write.3.clone())));
    }
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn the_default_guard_gives_a_platforms_start_a_lifeline() {
    for (name, _, write) in platforms() {
        let cluster = applied(name);
        let guard = cluster.default_guard().start();
        wait_until("the platform's write passes", || is_admitted(&cluster, &write));
        guard.await_state("protected");
        let is_in_lifeline = || {
            cluster
                .configuration(VALIDATING, "labels--guard")
                .unwrap()
                .to_string()
                .contains("webhook-guard-start.labels")
        };
        assert!(is_in_lifeline() || guard.metric("lifeline", &[]) == Some(1.0));
        cluster.run("admin", &["drill"]).success();
    }
}

#[test]
fn a_users_rule_counts_in_a_drill() {
    let folder = crate::support::Folder::new();
    let config = folder.write(
        "rules.yaml",
        "critical: {rules: [{name: restore, resources: [rules.monitoring.example.com]}]}",
    );
    let input = text("restored-before-its-service.yaml").replace(
        "service: {namespace: monitoring, name: operator, port: 443}",
        "url: https://gone.example.com",
    );
    let input = folder.write("input.yaml", input);
    run(&["drill", "-f", &input]).success();
    let drill = run(&["drill", "-f", &input, "--config", &config]);
    assert_eq!(drill.code, 1);
    assert_has(
        &flowed(&drill.stdout),
        &["CREATE rules.monitoring.example.com is refused by rules"],
    );
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn microshift_can_apply_its_deployments_after_a_rescue() {
    let cluster = applied("microshift-deployments.yaml");
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod("p")["spec"]});
    let deployment = json!({"metadata": {"name": "d"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
    let applies = |namespace: &str| {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/deployments?dryRun=All");
        cluster
            .request(Some(("system:admin", &["system:masters"])), "POST", &path, &deployment)
            .is_ok()
    };
    let own = ["openshift-service-ca", "openshift-ingress", "openshift-storage"];
    assert_eq!(own.map(applies), [false; 3]);
    cluster.run("admin", &["rescue", "queue"]).success();
    assert_eq!((own.map(applies), applies("shop")), ([true; 3], false));
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_node_registers_with_the_guard_and_the_webhook_both_gone() {
    let (cluster, mut webhook) = (applied("standby-with-no-nodes.yaml"), Webhook::start());
    let live = json!([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": webhook.client_config("/")}]);
    cluster.patch(&format!("{VALIDATING}/policy"), &live);
    let guard = cluster.default_guard().start();
    guard.await_state("protected");
    wait_until("it rests", || cluster.stage(VALIDATING, "policy").as_deref() == Some("resting"));
    assert_has(
        &flowed(&cluster.run("admin", &["drill"]).success().stdout),
        &["the guard starts dead too"],
    );
    cluster.await_admission();
    drop(guard);
    webhook.inject(Fault::Refused);
    cluster.as_kubelet("POST", "/api/v1/nodes", &json!({"metadata": {"name": "n1"}})).ok();
}

#[test]
fn webhooks_that_an_operator_makes_as_it_starts_are_listed_as_unchecked() {
    let (name, vendor) = ("webhooks-made-at-start.yaml", text("two-webhooks.yaml"));
    let expected = ["ClusterRole policy registers", "the entry builds.example.com of"];
    assert_has(&doctor(&format!("{}---\n{vendor}", text(name))).unchecked(), &expected);
    assert_has(
        &flowed(&run(&["drill", "-f", &case(name)]).stdout),
        &[&["Could not check"], &expected[..]].concat(),
    );
    let reads = text(name).replace("[create, update]", "[get, update]");
    assert!(!doctor(&reads).unchecked().contains("registers"));
}

#[test]
fn a_namesake_that_the_same_vendor_calls_shows_the_wrong_namespace() {
    let input = text("namesake-in-use.yaml");
    let report = doctor(&input);
    report.assert_is(&["error conversion-broken claims.example.com"]);
    assert_has(
        &commands(report.finding("conversion-broken", "claims.example.com"))[0],
        &["namespace", "scaler"],
    );
    doctor(&input.replace("apiGroups: [example.com]", "apiGroups: [other.org]")).assert_is(&[]);
}
