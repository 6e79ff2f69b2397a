//! Which entries stand in a cluster's way. The apiserver says which it really calls.

use serde_json::{Value, json};

use super::{Report, harmless, routing_cluster, rule, service_config};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything, pod};
use crate::support::guard::merge;
use crate::support::wait_until;
use crate::support::webhook::Webhook;

fn with(mut base: Value, more: Value) -> Value {
    merge(&mut base, more);
    base
}

fn outside(namespaces: &[&str]) -> Value {
    json!({"namespaceSelector": {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": namespaces}]}})
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn blocks_critical_names_exactly_the_entries_that_the_apiserver_calls() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.patch(
        "/api/v1/namespaces/kube-system",
        &json!({"metadata": {"labels": {"tier": "system"}}}),
    );
    cluster.namespace("kube-flannel");
    cluster.bind_account("kube-flannel", "flannel");
    cluster.plant_workload("ReplicaSet", "kube-system", "coredns", true);
    let system = ["kube-system", "kube-flannel"];
    let scoped = |scope| with(rule("", "nodes", "CREATE"), json!({"rules": [{"scope": scope}]}));
    let cases = [
        ("pods", json!({}), true),
        ("exempt", outside(&system), false),
        ("cni-namespace", outside(&["kube-system"]), true),
        ("live-label", json!({"namespaceSelector": {"matchLabels": {"tier": "system"}}}), true),
        ("opt-in", json!({"namespaceSelector": {"matchLabels": {"tier": "tenant"}}}), false),
        ("nodes", with(rule("", "nodes", "CREATE"), outside(&system)), true),
        ("cluster-scope", scoped("Cluster"), true),
        ("wrong-scope", scoped("Namespaced"), false),
        ("pods-star", rule("", "pods/*", "CREATE"), true),
        ("exec", rule("", "pods/exec", "*"), false),
        ("connect", rule("", "pods", "CONNECT"), false),
        ("other-group", rule("example.com", "*", "*"), false),
        ("old-version", json!({"rules": [{"apiVersions": ["v1beta1"]}]}), false),
        ("opted-in", json!({"objectSelector": {"matchLabels": {"app": "coredns"}}}), true),
        ("nobody-opted-in", json!({"objectSelector": {"matchLabels": {"app": "shop"}}}), false),
        (
            "opt-out",
            json!({"objectSelector": {"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]}}),
            true,
        ),
        (
            "conditional",
            json!({"matchConditions": [{"name": "theirs", "expression": "request.name != 'x'"}]}),
            true,
        ),
    ];
    let install = |name: &str, more: &Value| {
        let config = webhook.client_config(&format!("/{name}"));
        cluster.configure(VALIDATING, name, &[entry("hook.example.com", config, more.clone())]);
    };
    cases.iter().for_each(|(name, more, _)| install(name, more));
    install("ignored", &json!({"failurePolicy": "Ignore"}));
    cluster.await_admission();

    let dns = with(pod("dns"), json!({"metadata": {"labels": {"app": "coredns"}}}));
    for namespace in system {
        cluster
            .request(None, "POST", &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), &dns)
            .ok();
    }
    cluster
        .as_kubelet("POST", "/api/v1/nodes?dryRun=All", &json!({"metadata": {"name": "n1"}}))
        .ok();
    let mut expected = Vec::new();
    for (name, _, is_critical) in &cases {
        let is_called = webhook.seen().iter().any(|seen| seen.uri.path() == format!("/{name}"));
        assert_eq!(is_called, *is_critical, "{name}");
        expected.extend(is_called.then(|| format!("warning blocks-critical {name}")));
    }

    expected.push("warning blocks-maintenance pods-star".into());
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&expected.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(report.finding("blocks-critical", "pods")["kind"], "ValidatingWebhookConfiguration");
    report.assert_says("blocks-critical", "cni-namespace", &["CREATE pods in kube-flannel,"]);
    report.assert_says("blocks-critical", "nodes", &["CREATE nodes"]);
    report.assert_says("blocks-critical", "opted-in", &["ReplicaSet kube-system/coredns"]);
    report.assert_says(
        "blocks-critical",
        "conditional",
        &["could not decide", "theirs", "request.name != 'x'"],
    );
    assert_eq!(report.finding("blocks-critical", "pods")["undecided"], json!([]));
    assert_eq!(
        (report.code, Report::of(&cluster, "admin", &["--fail-on", "warning"]).code),
        (0, 1)
    );

    // A config's own rules widen what is critical.
    let rules = "critical: {rules: [{namespaces: [shop]}, {name: widgets, resources: [widgets.example.com]}]}";
    let report =
        Report::of(&cluster, "admin", &["--config", &cluster.folder.write("rules.yaml", rules)]);
    report.assert_says("blocks-critical", "exempt", &["CREATE pods in shop"]);
    report.assert_says("blocks-critical", "other-group", &["the rule widgets"]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_sound_cluster_is_clean_until_a_webhook_gates_itself_or_leases() {
    let cluster = routing_cluster();
    let (hook, by_url) = (cluster.plant_server("hook"), Webhook::start());
    cluster.plant_workload("DaemonSet", "kube-system", "calico-node", true);
    cluster.plant_workload("DaemonSet", "kube-system", "log-shipper", true);
    let install = |kind, name: &str, more: Value| {
        cluster.configure(
            kind,
            name,
            &[entry("hook.example.com", service_config("hook", &hook), more)],
        );
    };
    let leases = |seconds: u32| {
        let more = json!({"failurePolicy": "Ignore", "timeoutSeconds": seconds});
        with(rule("coordination.k8s.io", "leases", "UPDATE"), more)
    };
    install(MUTATING, "sound", outside(&["kube-system", "hooks"]));
    let spares_itself = json!({"objectSelector": {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["hook"]}]}});
    install(MUTATING, "spares-itself", with(outside(&["kube-system"]), spares_itself));
    cluster.configure(VALIDATING, "by-url", &[harmless(by_url.client_config("/"))]);
    // 1s, then 3s and 3s at once.
    install(MUTATING, "lease-a", leases(1));
    install(VALIDATING, "lease-b", leases(3));
    install(VALIDATING, "lease-c", leases(3));
    install(VALIDATING, "tenant-leases", with(leases(30), outside(&["kube-system"])));
    wait_until("the apiserver calls it", || {
        cluster.try_pod("shop", "fine").is_ok() && !hook.seen_for("fine").is_empty()
    });

    let (before, calls) = (cluster.versions(), by_url.seen().len());
    let report = Report::of(&cluster, "admin", &["--fail-on", "warning"]);
    report.assert_is(&[]);
    assert_eq!((report.code, &report.json["complete"]), (0, &json!(true)), "{:#}", report.json);
    let text = cluster.run("admin", &["doctor", "--timeout", "30s"]).success();
    assert!(
        text.stdout.starts_with("No findings in 7 admission webhooks") && text.stderr.is_empty(),
        "{text:?}"
    );
    assert_eq!((cluster.versions(), by_url.seen().len()), (before, calls));

    install(MUTATING, "lease-d", leases(1));
    install(VALIDATING, "own-pods", outside(&["kube-system"]));
    install(
        VALIDATING,
        "own-binding",
        with(rule("", "pods/binding", "CREATE"), outside(&["kube-system"])),
    );
    install(VALIDATING, "cni", outside(&["hooks"]));
    install(
        VALIDATING,
        "not-the-cni",
        json!({"objectSelector": {"matchLabels": {"app": "log-shipper"}}}),
    );
    install(
        VALIDATING,
        "open",
        with(everything(), with(outside(&["kube-system"]), json!({"failurePolicy": "Ignore"}))),
    );
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "warning blocks-itself own-pods",
        "warning blocks-itself own-binding",
        "warning blocks-maintenance own-binding",
        "warning blocks-itself cni",
        "warning blocks-critical cni",
        "warning blocks-critical not-the-cni",
        "warning slow-on-leases lease-b",
    ]);
    report.assert_says("blocks-itself", "own-pods", &["CREATE pods in hooks"]);
    report.assert_says("blocks-itself", "cni", &["DaemonSet kube-system/calico-node"]);
    report.assert_says("slow-on-leases", "lease-b", &["for 5s", "lease-a", "lease-c", "lease-d"]);
}
