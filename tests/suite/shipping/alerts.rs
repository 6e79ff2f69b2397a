//! The alerts and the dashboard, judged by Prometheus itself.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::prometheus::Prometheus;
use super::{read_yaml, repository, run};
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::{Guard, Setup};
use crate::support::pki::days;
use crate::support::replicas::Replicas;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

const CASES: [&str; 2] =
    ["tests/suite/shipping/alert_cases.yaml", "tests/suite/shipping/blocked_cases.yaml"];

fn rules() -> Vec<Value> {
    let file = read_yaml("charts/webhook-guard/files/alerts.yaml");
    file[0]["groups"][0]["rules"].as_array().unwrap().clone()
}

/// Time passes `speed` times as fast for each alert's wait, and each fault is as long as ever.
pub fn hurried_prometheus(cluster: &Cluster, guards: &[&Guard], speed: i64) -> Prometheus {
    let mut rules = rules();
    for rule in rules.iter_mut().filter(|rule| rule["for"].is_string()) {
        let wait: jiff::SignedDuration = rule["for"].as_str().unwrap().parse().unwrap();
        rule["for"] = json!(format!("{}s", wait.as_secs() / speed));
    }
    let rules = json!({"groups": [{"name": "faster", "rules": rules}]}).to_string();
    Prometheus::with_rules(&jobs(cluster, guards), &cluster.folder.write("rules.json", rules))
}

#[test]
#[ignore = "needs promtool: run `make test`"]
fn each_alert_fires_and_stays_quiet_as_its_cases_say() {
    for cases in CASES {
        assert_has(&run("promtool", &["test", "rules", &repository(cases)]), &["SUCCESS"]);
    }
}

#[test]
fn each_alert_has_both_kinds_of_case_and_a_whole_entry_in_the_runbook() {
    let cases = CASES.map(|path| read_yaml(path).remove(0));
    let tests = cases.iter().flat_map(|file| file["tests"].as_array().unwrap());
    let checks: Vec<_> =
        tests.filter_map(|test| test["promql_expr_test"].as_array()).flatten().collect();
    let runbook = std::fs::read_to_string(repository("docs/runbook.md")).unwrap();
    let rules = rules();
    let names = Vec::from_iter(rules.iter().filter_map(|rule| rule["alert"].as_str()));
    assert_eq!(runbook.matches("\n## WebhookGuard").count(), names.len());
    for name in names {
        let its = checks
            .iter()
            .filter(|check| check["expr"].as_str().unwrap().contains(&format!("\"{name}\"")));
        let fires: BTreeSet<_> = its.map(|check| check["exp_samples"].is_array()).collect();
        assert_eq!(fires, [false, true].into(), "{name}");
        let entry = runbook.split("\n## ").find(|entry| entry.starts_with(&format!("{name}\n")));
        let parts = ["### Meaning", "### Impact", "### Diagnosis", "### Mitigation", "```sh"];
        assert_has(entry.expect(name), &parts);
    }
}

#[test]
#[ignore = "needs prometheus and kube-apiserver: run `make test`"]
fn every_dashboard_query_and_every_metric_of_an_alert_has_data_in_a_real_outage() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &json!({}));
    cluster.grant("guard", &read_yaml("docs/doctor-rbac.yaml")[0]);
    let mut guard = Setup::protecting(&cluster, &["hook"], "split").start();
    guard.await_state("protected");
    cluster.await_admission();
    webhook.inject(Fault::RegeneratedCa);
    // A rescued twin leads nowhere, so the apiserver fails open on it.
    cluster.install("other", &webhook, &json!({}));
    cluster.run("admin", &["rescue", "other"]).success();
    guard.reconfigure(|config| config["doctor"] = json!({"interval": "10m"}));

    let prometheus = Prometheus::start(&jobs(&cluster, &[&guard]));
    let queries: BTreeSet<_> = dashboard_queries().into_iter().chain(alert_metrics()).collect();
    assert!(queries.len() > 25, "{queries:?}");
    for query in queries {
        wait_until(&format!("{query} has data"), || {
            cluster.try_pod("kube-system", "critical");
            cluster.try_pod("shop", "refused");
            prometheus.query(&query).iter().any(|series| series["value"][1] != "NaN")
        });
    }
    assert_eq!(prometheus.query(r#"{__name__=~"webhook_guard_.+",exported_pod!=""} or {exported_endpoint!=""} or {__name__=~"webhook_guard_.+",exported_namespace!=""}"#), [] as [Value; 0]);
    wait_until("the bypasses are told", || {
        cluster.try_pod("kube-system", "critical");
        !prometheus.firing("WebhookGuardBypassing").is_empty()
    });
}

#[test]
#[ignore = "needs helm, kubectl, prometheus and kube-apiserver: run `make test`"]
fn rollouts_rotations_and_restarts_of_the_apiserver_fire_no_alert() {
    let mut cluster = Cluster::with("kube-apiserver", |_| Vec::new());
    let mut server = Replicas::start(&cluster, "hook", 2);
    let entries = [entry("a.b.c", server.client_config("/"), json!({}))];
    cluster.configure(VALIDATING, "hook", &entries);
    let guards = cluster.default_install();
    guards[0].await_state("protected");
    let prometheus = hurried_prometheus(&cluster, &guards.each_ref(), 10);
    let await_scrapes = || {
        let scrapes = || {
            prometheus
                .query("min(count_over_time(webhook_guard_build_info[1h]))")
                .first()
                .and_then(|it| it["value"][1].as_str()?.parse::<u32>().ok())
        };
        let before = scrapes().unwrap_or_default();
        wait_until("Prometheus has looked again", || scrapes() > Some(before));
    };
    let endpoints_up =
        dashboard_queries().into_iter().find(|it| it.contains("endpoint_healthy")).unwrap();
    let await_endpoints = |count: &str| {
        wait_until(&format!("the dashboard shows {count}"), || {
            prometheus.query(&endpoints_up).first().is_some_and(|it| it["value"][1] == count)
        });
    };
    for round in 0..4 {
        await_endpoints("2");
        for at in 0..2 {
            server.set_ready(&cluster, at, false);
            await_endpoints("1");
            // A new process, with a new certificate.
            server.pods[at].cure();
            server.set_ready(&cluster, at, true);
            await_endpoints("2");
        }
        for pod in &server.pods {
            let week = pod.ca.0.issue(&["hook.shop.svc"], days(-6, 1)).unwrap();
            pod.swap_certificate(&week);
        }
        if round % 2 == 0 {
            cluster.stop();
            await_scrapes();
            cluster.resume();
        }
        assert!(cluster.try_controllers_pod("kube-system", "deny-me").is_denial());
        await_scrapes();
    }
    assert_eq!(
        prometheus.query(r#"last_over_time(ALERTS{alertstate="firing"}[1h])"#),
        [] as [Value; 0]
    );
    assert_eq!(
        prometheus.query(r#"ALERTS{alertname="WebhookGuardCertificateExpiring"}"#),
        [] as [Value; 0]
    );

    server.pods.iter_mut().for_each(|pod| pod.inject(Fault::RegeneratedCa));
    wait_until("a real fault fires", || {
        !prometheus.firing("WebhookGuardCertificateMismatch").is_empty()
    });
}

/// The guard's targets have the labels that Prometheus Operator gives them.
fn jobs(cluster: &Cluster, guards: &[&Guard]) -> Value {
    let target = |guard: &&Guard| {
        let pod = format!("guard-{}", guard.admin.address.port());
        let labels = json!({"cluster": "test", "namespace": "kube-system", "pod": pod, "endpoint": "metrics", "container": "guard", "service": "webhook-guard"});
        json!({"targets": [guard.admin.address], "labels": labels})
    };
    json!([
        {"job_name": "guard", "static_configs": Vec::from_iter(guards.iter().map(target))},
        {
            "job_name": "apiserver",
            "scheme": "https",
            "authorization": {"credentials": "admin"},
            "tls_config": {"ca_file": cluster.folder.write("scrape-ca.crt", cluster.ca.pem())},
            "static_configs": [{"targets": [cluster.address], "labels": {"cluster": "test"}}],
        },
    ])
}

/// With Grafana's variables filled in as for "All".
pub fn dashboard_queries() -> Vec<String> {
    let dashboard = read_yaml("charts/webhook-guard/files/dashboard.json").remove(0);
    let list = |value: &Value| value.as_array().unwrap().clone();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let targets = targets.chain(list(&dashboard["annotations"]["list"]));
    let panels = targets.map(|target| target["expr"].as_str().unwrap().to_owned());
    let variables = list(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?;
        let (series, label) = arguments.strip_suffix(')')?.rsplit_once(", ")?;
        Some(format!("{series} unless on ({label}) vector(1)"))
    });
    let fill = |query: String| {
        query
            .replace("$cluster", ".*")
            .replace("$job", ".*")
            .replace("$route", ".*")
            .replace("$__rate_interval", "1m")
    };
    panels.chain(variables).map(fill).collect()
}

fn alert_metrics() -> Vec<String> {
    let text: String =
        rules().iter().map(|rule| format!("{} ", rule["expr"].as_str().unwrap())).collect();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':');
    let is_metric =
        |word: &&str| word.starts_with("webhook_guard_") || word.starts_with("apiserver_");
    // This has series only in a cycle, which incidents.rs brings about.
    words
        .filter(is_metric)
        .filter(|name| *name != "webhook_guard_cycle")
        .map(str::to_owned)
        .collect()
}
