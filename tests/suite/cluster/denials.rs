//! A healthy webhook that says no, and what got in while it could not.

use std::process::Command;

use serde_json::{Value, json};

use super::outages::await_enforcement;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::guard::{Guard, Setup};
use crate::support::protecting::protected;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_for, wait_until};

/// Has promtool evaluate the shipped rule over an hour of the values that the guard exports now.
fn alert_fires(guard: &Guard, alert: &str) -> bool {
    let metrics = guard.admin.get("/metrics").text();
    let series = metrics
        .lines()
        .filter(|line| line.starts_with("webhook_guard_"))
        .filter_map(|line| line.rsplit_once(' '));
    let series: Vec<_> = series
        .map(|(series, value)| json!({"series": series, "values": format!("0 0 {value}+0x60")}))
        .collect();
    let query = format!(
        "count(count_over_time(ALERTS{{alertname=\"{alert}\",alertstate=\"firing\"}}[1h])) > bool 0 or vector(0)"
    );
    let expecting = |value: u8| {
        let check = json!({"expr": query, "eval_time": "1h", "exp_samples": [{"labels": "{}", "value": value}]});
        let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/webhook-guard/files/alerts.yaml");
        assert!(std::fs::read_to_string(rules).unwrap().contains(alert));
        let test = json!({"rule_files": [rules], "tests": [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]});
        Command::new("promtool")
            .args(["test", "rules", &guard.folder.write("alert.json", test.to_string())])
            .output()
            .unwrap()
            .status
            .success()
    };
    let (fires, is_quiet) = (expecting(1), expecting(0));
    assert_ne!(fires, is_quiet, "promtool could not evaluate {alert}");
    fires
}

#[test]
#[ignore = "needs kube-apiserver and promtool: run `make test`"]
fn cluster_apis_loop_shows_with_its_cause_and_is_never_bypassed() {
    let rules = json!({"rules": [{"apiGroups": ["controlplane.cluster.x-k8s.io"], "apiVersions": ["*"], "resources": ["kubeadmcontrolplanes"], "operations": ["UPDATE"]}]});
    let (cluster, webhook, guard) = protected("inline", &rules);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &json!({
        "metadata": {"name": "kubeadmcontrolplanes.controlplane.cluster.x-k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": "controlplane.cluster.x-k8s.io", "scope": "Namespaced",
            "names": {"plural": "kubeadmcontrolplanes", "kind": "KubeadmControlPlane"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
        },
    }));
    let path = "/apis/controlplane.cluster.x-k8s.io/v1beta1/namespaces/shop/kubeadmcontrolplanes";
    let object = json!({"apiVersion": "controlplane.cluster.x-k8s.io/v1beta1", "kind": "KubeadmControlPlane", "metadata": {"name": "prod"}});
    wait_until("the resource is served", || cluster.request(None, "POST", path, &object).is_ok());
    webhook.answer(|seen| {
        if seen.uri.path() == "/validate"
            && seen.review()["request"]["object"]["spec"]["dns"] == "1.8.6"
        {
            seen.deny(&format!(
                "cannot migrate CoreDNS up to '1.8.6' from '1.8.4' (trace {})",
                seen.review()["request"]["uid"]
            ))
        } else {
            seen.allow()
        }
    });
    let upgrade = |to: &str| {
        cluster.request(
            Some(("system:serviceaccount:capi-system:capi-manager", &[])),
            "PATCH",
            &format!("{path}/prod"),
            &json!({"spec": {"dns": to}}),
        )
    };

    for attempt in 1..=15 {
        assert!(upgrade("1.8.6").is_denial());
        assert_eq!(guard.metric("denial_loops", &[]), Some(f64::from(attempt >= 10)));
    }
    let status = guard.status_text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(
        &status,
        &["capi-manager", "shop/prod", "15 times since", "cannot migrate CoreDNS", "skip-coredns"],
    );
    assert!(alert_fires(&guard, "WebhookGuardDenialLoop"));
    upgrade("1.8.5").ok();
    assert!(!alert_fires(&guard, "WebhookGuardDenialLoop"));
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn ranchers_denial_gets_its_cure_and_an_override_lifts_that_one_denial_until_it_expires() {
    const OPERATOR: &str = "system:serviceaccount:tigera-operator:tigera-operator";
    let (cluster, webhook, mut guard) =
        protected("inline", &json!({"rules": [{"resources": ["namespaces"]}]}));
    webhook.answer(|seen| match (seen.uri.path(), seen.name().as_str()) {
        ("/mutate", _) => seen.allow(),
        (_, "reserved") => seen.deny("that name is reserved"),
        _ => seen.respond(json!({"allowed": false, "status": {"status": "Failure", "reason": "Unauthorized", "code": 403}})),
    });
    let create = |user: &str, name: &str| {
        let namespace = json!({"metadata": {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}});
        cluster.request(Some((user, &[])), "POST", "/api/v1/namespaces", &namespace)
    };
    (0..10).for_each(|_| {
        assert!(
            create(OPERATOR, "calico-system")
                .message()
                .ends_with("denied the request: Unauthorized")
        )
    });

    // The cure is pasted as it is printed, and the apiserver says whether it grants the verb.
    let status = guard.status_text();
    let commands: Vec<_> =
        status.lines().filter(|line| line.trim_start().starts_with("kubectl")).collect();
    let review = json!({"spec": {"user": OPERATOR, "resourceAttributes": {"verb": "updatepsa", "group": "management.cattle.io", "resource": "projects"}}});
    let may_update_psa = || {
        cluster.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)["status"]["allowed"]
            == true
    };
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let spec = json!({"group": "management.cattle.io", "scope": "Namespaced", "names": {"plural": "projects", "kind": "Project"}, "versions": [{"name": "v3", "served": true, "storage": true, "schema": schema}]});
    cluster.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &json!({"metadata": {"name": "projects.management.cattle.io"}, "spec": spec}),
    );
    wait_until("projects are served", || cluster.get("/apis/management.cattle.io/v3").is_ok());
    assert!(!may_update_psa());
    cluster.tool("sh", &["-ec", &commands.join("\n")]).success();
    wait_until("the cure grants the verb", may_update_psa);

    let expires = jiff::Timestamp::now() + std::time::Duration::from_secs(15);
    let override_ = json!({"name": "calico-namespace", "match": {"users": [OPERATOR], "resources": ["namespaces"]}, "denial": "Unauthorized", "expires": expires});
    guard.reconfigure(|config| config["overrides"] = json!([override_]));
    wait_until("the override is loaded", || guard.status()["overrides"][0]["expired"] == false);
    assert!(create(OPERATOR, "calico-system").is_bypass());
    assert!(
        create("system:serviceaccount:shop:default", "other").is_denial()
            && create(OPERATOR, "reserved").is_denial()
    );
    assert_eq!((guard.count("overridden"), guard.metric("denial_loops", &[])), (1.0, Some(0.0)));
    assert_has(
        &guard.bypasses()[0].to_string(),
        &["overridden", "calico-namespace", "calico-system", "answered with code 403"],
    );
    assert_eq!(guard.await_line("without the webhook's consent")["outcome"], "overridden");

    guard.await_line("override has expired");
    assert!(create(OPERATOR, "calico-apiserver").is_denial());
}

#[test]
#[ignore = "needs kube-apiserver, promtool and jq: run `make test`"]
fn after_an_outage_status_tells_the_pods_apart_and_the_audit_log_has_them() {
    let cluster = Cluster::with("kube-apiserver", |folder| {
        let policy = folder.write("audit.yaml", "{\"apiVersion\": \"audit.k8s.io/v1\", \"kind\": \"Policy\", \"rules\": [{\"level\": \"Metadata\"}]}");
        vec![
            format!("--audit-policy-file={policy}"),
            format!("--audit-log-path={}", folder.path("audit.log")),
        ]
    });
    let mut webhook = Webhook::start();
    let override_ = json!({"name": "exception", "match": {"namespaces": ["shop"]}, "denial": "says no", "expires": "2999-01-01T00:00:00Z"});
    let guard = Setup::before(&webhook).with(json!({"overrides": [override_]})).start();
    // One name for both, as gMSA has it, so that their audit annotations share a key.
    for (kind, path) in [(MUTATING, "/mutate"), (VALIDATING, "/validate")] {
        cluster.configure(
            kind,
            "hook",
            &[entry("hook.example.com", guard.client_config(path), json!({}))],
        );
    }
    cluster.await_admission();
    await_enforcement(&cluster, "kube-system");
    assert!(!alert_fires(&guard, "WebhookGuardRecheckDenied"));
    assert!(cluster.create_pod("shop", "deny-excepted").is_bypass());

    webhook.inject(Fault::Refused);
    let pods = ["plain", "deny-me", "mutate-me"];
    for name in pods {
        let path = "/api/v1/namespaces/kube-system/pods";
        assert!(
            cluster
                .request(Some(("alice", &[])), "POST", path, &crate::support::apiserver::pod(name))
                .is_bypass()
        );
    }
    guard.await_health(false);
    let before = cluster.get("/api/v1/namespaces/kube-system/pods").json()["items"].take();
    webhook.cure();
    wait_until("all six are rechecked", || guard.metric("rechecks_total", &[]) == Some(6.0));

    let status = guard.status_text();
    let results = |name: &str| {
        let rows = status.lines().filter(|line| line.contains(&format!("kube-system/{name} ")));
        ["denied: hook answered with code 403", "mutated"]
            .map(|result| rows.clone().any(|row| row.contains(result)))
            .into_iter()
            .chain([rows.count() == 2])
            .collect::<Vec<_>>()
    };
    assert_eq!(
        pods.map(results),
        [[false, false, true], [true, false, true], [false, true, true]],
        "{status}"
    );
    assert_eq!(cluster.get("/api/v1/namespaces/kube-system/pods").json()["items"], before);
    assert!(
        alert_fires(&guard, "WebhookGuardRecheckDenied") && !guard.traces().contains("SECRET-BODY")
    );

    let docs = include_str!("../../../docs/reference/record.md");
    let query = &docs[docs.find("jq -c").unwrap()..];
    let query =
        query[..query.find("```").unwrap()].replace("audit.log", &cluster.folder.path("audit.log"));
    let found = wait_for("the audit log has them", || {
        Some(cluster.tool("sh", &["-c", &query]).stdout).filter(|found| found.lines().count() >= 4)
    });
    let names: Vec<_> = found
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["name"].take())
        .collect();
    assert_eq!(names, ["deny-excepted", "plain", "deny-me", "mutate-me"]);
    assert_has(
        &found,
        &[
            "hook.example.com/webhook-guard.bypassed",
            "core/system-namespaces",
            "exception",
            r#""user":"admin","as":"alice""#,
        ],
    );
}
