//! Missing rights, a missing apiserver and hostile text; and the timer, which must shrug them off.

use serde_json::{Value, json};

use super::{CRDS, Report, crd, flowed, harmless, plant_api, routing_cluster, service_config};
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::{Setup, run};
use crate::support::webhook::{Answer, Fault, Webhook};
use crate::support::{Folder, assert_has, wait_until};

pub fn documented_role() -> Value {
    serde_saphyr::from_str(include_str!("../../../../docs/doctor-rbac.yaml")).unwrap()
}

/// Faults that take every read to find. The webhook is the broken one.
fn plant_everything(cluster: &Cluster, denial: &str) -> (Webhook, Webhook) {
    let (mut hook, policy) = (cluster.plant_server("hook"), Webhook::start());
    hook.inject(Fault::Expired);
    cluster.configure(VALIDATING, "hook", &[harmless(service_config("hook", &hook))]);
    cluster.configure(
        VALIDATING,
        "policy",
        &[entry(
            "policy.example.com",
            policy.client_config("/"),
            json!({"failurePolicy": "Ignore"}),
        )],
    );
    cluster.plant_workload("DaemonSet", "kube-system", "cni", false);
    let said = format!("admission webhook \"policy.example.com\" denied the request: {denial}");
    cluster.plant_refusal("DaemonSet", "kube-system", "cni", &said, jiff::Timestamp::now());
    cluster
        .create(CRDS, &crd("clusterresourcesets", "addons.cluster.x-k8s.io", &["v1beta1"], None));
    wait_until("the CRD is served", || {
        cluster.get("/apis/addons.cluster.x-k8s.io/v1beta1/clusterresourcesets").is_ok()
    });
    let hostile = json!({"annotations": {"meta.helm.sh/release-name": "x'; touch pwned; '$(touch pwned)\n  touch pwned\x1b[2J"}});
    plant_api(cluster, "v1.stale.test", "gone", hostile, "ServiceNotFound");
    (hook, policy)
}

const EVERYTHING: [&str; 3] = [
    "error certificate-untrusted hook",
    "error workload-blocked policy",
    "error apiservice-unavailable v1.stale.test",
];

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_missing_right_is_named_and_never_called_clean() {
    let cluster = routing_cluster();
    let nobody = cluster.run("nobody", &["doctor"]);
    assert_eq!(nobody.code, 1, "{nobody:?}");
    assert_has(
        &flowed(&nobody.stdout),
        &["Could not check:", "MutatingWebhookConfigurations: forbidden", "Incomplete:"],
    );
    assert!(!nobody.stdout.contains("No findings"));

    let _webhooks = plant_everything(&cluster, "no\x1b[2J\u{9b}\u{202e}\n  rm -rf x");
    cluster.grant("operator", &documented_role());
    let as_operator = || Report::of(&cluster, "operator", &[]);
    let unread = |report: &Report| {
        let gaps = report.json["unchecked"].as_array().unwrap().iter();
        String::from_iter(gaps.filter(|it| it["reason"] != "not-seen").map(Value::to_string))
    };
    wait_until("the role is enough", || unread(&as_operator()).is_empty());
    as_operator().assert_is(&EVERYTHING);

    let rules = documented_role()["rules"].as_array().unwrap().clone();
    let resources = rules.iter().flat_map(|rule| rule["resources"].as_array().unwrap());
    // Bindings are read only where there is a policy, and this cluster serves no mutating policies.
    let is_read =
        |name: &str| !name.ends_with("policybindings") && name != "mutatingadmissionpolicies";
    for resource in resources.filter(|it| is_read(it.as_str().unwrap())) {
        let mut fewer = rules.clone();
        fewer
            .iter_mut()
            .for_each(|rule| rule["resources"].as_array_mut().unwrap().retain(|r| r != resource));
        fewer.retain(|rule| rule["resources"] != json!([]));
        cluster.patch(
            "/apis/rbac.authorization.k8s.io/v1/clusterroles/webhook-guard-doctor",
            &json!({"rules": fewer}),
        );
        let named = format!("resource \\\"{}\\\"", resource.as_str().unwrap());
        let report = crate::support::wait_for(&format!("doctor misses {resource}"), || {
            Some(as_operator()).filter(|report| report.unchecked().contains(&named))
        });
        assert_eq!(report.json["complete"], false);
        // What cannot be read is not taken for absent.
        let is_planted =
            |f: &Value| EVERYTHING.iter().any(|line| line.contains(f["code"].as_str().unwrap()));
        assert!(report.findings().all(is_planted), "without {resource}: {:#}", report.json);
    }

    for format in ["text", "json"] {
        let shown = cluster.run("admin", &["doctor", "-o", format]).stdout;
        assert!(
            !shown.contains(['\x1b', '\u{9b}', '\u{202e}']) && shown.contains("u{1b}[2J"),
            "{shown}"
        );
        assert!(!shown.lines().any(|line| line.trim() == "rm -rf x"));
    }
    let report = Report::of(&cluster, "admin", &[]);
    let script =
        super::commands(report.finding("apiservice-unavailable", "v1.stale.test")).join("\n");
    let script = format!("cd; helm() {{ echo $#; }}; kubectl() {{ :; }}\n{script}");
    assert_eq!(cluster.tool("sh", &["-c", &script]).success().stdout, "8\n");
    assert!(!cluster.folder.root().join("pwned").exists());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_timer_exports_findings_and_never_touches_readiness() {
    let mut cluster = routing_cluster();
    let (mut hook, policy) = plant_everything(&cluster, "SECRET-BODY is not allowed");
    cluster.grant("guard", &documented_role());
    let setup = Setup::before(&policy).kubeconfig(&cluster.kubeconfig("guard"));
    let mut guard = setup.with(json!({"critical": {"presets": ["core"]}})).start();
    assert_eq!(guard.status()["doctor"], Value::Null);

    guard.reconfigure(|config| config["doctor"] = json!({"interval": "300ms", "timeout": "30s"}));
    let untrusted = [
        ("code", "certificate-untrusted"),
        ("severity", "error"),
        ("kind", "ValidatingWebhookConfiguration"),
        ("name", "hook"),
    ];
    wait_until("all is found", || {
        guard.metric("findings", &[]) == Some(3.0)
            && guard.metric("doctor_unchecked", &[]) == Some(0.0)
    });
    assert_eq!(guard.metric("findings", &untrusted), Some(1.0));
    assert_eq!(guard.await_line("certificate-untrusted")["name"], "hook");
    assert!(guard.status_text().contains("certificate-untrusted"));
    assert!(!guard.traces().contains("SECRET-BODY"));
    guard.admin.get("/readyz").ok();

    hook.cure();
    wait_until("the finding goes", || guard.metric("findings", &[("name", "hook")]).is_none());

    cluster.stop();
    wait_until("the gap shows", || guard.status()["doctor"]["unchecked"] == json!(["the cluster"]));
    assert!(guard.metric("doctor_last_run_timestamp_seconds", &[]).is_some());
    guard.admin.get("/readyz").ok();
    cluster.run("admin", &["doctor"]).failure(&["the apiserver cannot be reached"]);

    guard.reconfigure(|config| config["doctor"] = Value::Null);
    wait_until("the timer is off", || guard.metric("doctor_unchecked", &[]).is_none());
}

#[test]
fn without_a_cluster_the_command_fails_and_the_guard_serves() {
    run(&["doctor"]).failure(&["no cluster to talk to", "--kubeconfig"]);
    run(&["doctor", "--timeout", "5"]).failure(&["write it with a unit"]);

    let webhook = Webhook::start();
    let guard = Setup::before(&webhook).with(json!({"doctor": {"interval": "10m"}})).start();
    assert_has(&guard.await_line("doctor could not check").to_string(), &["no cluster to talk to"]);
    wait_until("the gap shows", || guard.metric("doctor_unchecked", &[]) == Some(1.0));
    guard.admin.get("/readyz").ok();

    let config = guard.folder.write("bad.yaml", "doctor: {interval: 0s}");
    run(&["doctor", "--config", &config]).failure(&["doctor.interval", "out of range"]);
}

#[test]
fn a_list_that_hangs_or_is_garbage_costs_only_itself() {
    let apiserver = Webhook::start();
    let orphan = json!({"metadata": {"name": "orphan"}, "webhooks": [harmless(service_config("gone", &apiserver))]});
    apiserver.answer(move |seen| match seen.uri.path().rsplit('/').next().unwrap() {
        "apiservices" => Answer::Hang,
        "nodes" => Answer::body(200, r#"{"metadata": {}, "items": "SECRET-BODY"}"#),
        "customresourcedefinitions" => Answer::body(503, "overloaded\x1b[2J"),
        "gone" => Answer::body(404, ""),
        "validatingwebhookconfigurations" => {
            Answer::body(200, json!({"metadata": {}, "items": [orphan]}).to_string())
        }
        _ => Answer::body(200, r#"{"metadata": {}, "items": null}"#),
    });
    let kubeconfig = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": apiserver.url(), "certificate-authority-data": apiserver.ca.base64()}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    });
    let folder = Folder::new();
    let path = folder.write("kubeconfig", kubeconfig.to_string());
    let output = run(&["doctor", "-o", "json", "--kubeconfig", &path]);
    let report = Report::read(&output);
    report.assert_is(&["error service-missing orphan"]);
    assert_has(
        &report.unchecked(),
        &["APIServices", "no answer within 10s", "nodes", "overloaded"],
    );
    assert!(!output.stdout.contains("SECRET-BODY") && !output.stdout.contains("\\u001b"));
    assert!(
        apiserver
            .seen()
            .iter()
            .all(|seen| seen.method == "GET" && !seen.uri.path().contains("secret"))
    );
}
