//! Twins, conditions, and the namespaces that their rules trust.

use serde_json::json;

use super::{Report, commands};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::assert_has;
use crate::support::guard::{Setup, run_with_input};
use crate::support::webhook::{Fault, Webhook};

/// With it, `cni` narrows to the CNIs that the cluster has.
fn plant_ready_node(cluster: &Cluster) {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}, "status": status}));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_protected_webhook_is_clean_while_its_guard_runs() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    plant_ready_node(&cluster);
    cluster.grant_documented_rbac(&["split", "inline"]);
    cluster.install("split", &webhook, &everything());
    cluster.install("inline", &webhook, &json!({}));
    Report::of(&cluster, "admin", &[]).assert_is(&[
        "warning blocks-critical inline",
        "warning blocks-critical split",
        "warning blocks-maintenance split",
        "warning slow-on-leases split",
    ]);

    let modes = json!({"cluster": {"protect": [{}, {"mode": "inline"}]}});
    let guard = Setup::protecting(&cluster, &["split", "inline"], "split").with(modes).start();
    guard.await_state("protected");
    // Between them, their timeouts are over the time budget.
    let cuts = [
        "warning wait-shortened inline",
        "warning wait-shortened split",
        "warning blocks-maintenance split",
    ];
    Report::of(&cluster, "admin", &[]).assert_is(&cuts);
    let exported = cluster
        .tool(
            "kubectl",
            &["get", "mutatingwebhookconfigurations,validatingwebhookconfigurations", "-o", "yaml"],
        )
        .success();
    Report::read(&run_with_input(&["doctor", "-o", "json", "-f", "-"], exported.stdout.as_bytes()))
        .assert_is(&cuts);

    // Under inline the live clientConfig is the guard's, which must not hide the webhook behind it.
    webhook.inject(Fault::Expired);
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(
        &[&["error certificate-untrusted inline", "error certificate-untrusted split"][..], &cuts]
            .concat(),
    );
    assert_has(&report.json.to_string(), &["Critical requests pass already", "--everyone"]);
    webhook.cure();

    drop(guard);
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[&["error twin-stale inline", "error twin-stale split"][..], &cuts].concat());
    report.assert_says("twin-stale", "inline", &["refused", "under inline"]);
    assert!(!report.json.to_string().contains("/twin/"), "a twin's token is shown");
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn half_a_protection_is_found_and_its_cure_mends_it() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    plant_ready_node(&cluster);
    let names = ["whole", "no-twin", "no-condition", "no-original", "lagging", "damaged"];
    for name in names.iter().chain(&["trusting"]) {
        cluster.configure(
            MUTATING,
            name,
            // All seven fit the time budget.
            &[entry("hook.example.com", webhook.client_config("/"), json!({"timeoutSeconds": 3}))],
        );
    }
    // Only its name is like a twin's.
    cluster.configure(VALIDATING, "someone--guard", &[super::harmless(webhook.client_config("/"))]);
    cluster.run("admin", &[&["rescue"], names.as_slice()].concat()).success();
    let config = cluster.folder.write(
        "rules.yaml",
        "critical: {rules: [{name: storage, namespaces: [longhorn-system, shop]}]}",
    );
    cluster.run("admin", &["rescue", "trusting", "--config", &config]).success();

    let path = |name: &str| format!("{MUTATING}/{name}");
    cluster.delete(&path("no-twin--guard"));
    cluster.delete(&path("no-original"));
    cluster.patch(
        &path("no-condition"),
        &json!([{"op": "remove", "path": "/webhooks/0/matchConditions"}]),
    );
    cluster.patch(
        &path("lagging"),
        &json!([{"op": "add", "path": "/webhooks/0/rules/0/operations/-", "value": "UPDATE"}]),
    );
    cluster.patch(
        &path("damaged--guard"),
        &json!({"metadata": {"annotations": {"webhook-guard/twin": "{"}}}),
    );

    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "error protection-incomplete no-twin",
        "warning protection-incomplete no-condition",
        "warning blocks-critical no-condition",
        "warning protection-incomplete no-original--guard",
        "warning twin-stale whole",
        "warning twin-stale trusting",
        "warning twin-stale damaged",
        "warning twin-stale lagging",
        "warning twin-stale lagging",
        "warning unclaimed-namespace trusting",
    ]);
    report.assert_says("twin-stale", "whole", &["No guard serves", "`rescue` made"]);
    report.assert_says("unclaimed-namespace", "trusting", &["the rule storage: longhorn-system\""]);
    let lag =
        report.findings().find(|f| f["evidence"].to_string().contains("differs in rules")).unwrap();
    assert_eq!(lag["name"], "lagging");

    let incomplete = report.findings().filter(|f| f["code"] == "protection-incomplete");
    let others = [
        lag,
        report.finding("twin-stale", "damaged"),
        report.finding("unclaimed-namespace", "trusting"),
    ];
    incomplete.chain(others).for_each(|finding| cluster.paste(&commands(finding)[0]));
    let report = Report::of(&cluster, "admin", &[]);
    assert!(
        report.findings().all(|f| f["summary"] == "No guard serves its twin."),
        "{:#}",
        report.json
    );
    assert_eq!(report.findings().count(), 6);

    // A CNI that came after the rules were narrowed is not covered by our condition.
    cluster.namespace("kube-flannel");
    cluster.bind_account("kube-flannel", "flannel");
    Report::of(&cluster, "admin", &[]).assert_says(
        "blocks-critical",
        "whole",
        &["CREATE pods in kube-flannel,", "It is protected, but"],
    );
}
