//! Commands, flags, exit codes, config keys, chart values, metrics and JSON keys.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{assert_still_offers, releases};
use crate::shipping::chart::Rendered;
use crate::shipping::repository;
use crate::support::apiserver::Cluster;
use crate::support::guard::{Guard, Setup, run};
use crate::support::pki::Ca;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{Folder, review, wait_until};

#[test]
fn commands_flags_and_exit_codes() {
    let mut offered = BTreeSet::new();
    let help = run(&["--help"]).success().stdout;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands =
        listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    for command in commands.filter_map(|line| line.split_whitespace().next()) {
        offered.insert(command.to_owned());
        if command != "help" {
            offered.extend(flags(command));
        }
    }

    let folder = Folder::new();
    let ca = Ca::new("ca");
    folder.write("critical.json", review::critical());
    folder.write("ordinary.json", review::ordinary());
    folder.write("ca.crt", ca.pem());
    folder.write("tls.crt", ca.issue(&["hook"]).certificate);
    folder.write("chart.yaml", include_str!("../cluster/doctor/chart.yaml"));
    for line in [
        "explain ./critical.json",
        "explain ./ordinary.json",
        "explain ./absent.json",
        "check --ca-bundle ./ca.crt --cert ./tls.crt --name hook",
        "check --ca-bundle ./ca.crt --cert ./tls.crt --name other",
        "doctor -f ./chart.yaml --fail-on warning",
        "doctor -f ./chart.yaml --fail-on never",
        "doctor",
        "rescue hook",
        "serve --config ./absent.yaml",
        "status --probe live --admin http://127.0.0.1:1",
    ] {
        let words = line.replace("./", &folder.path(""));
        let code = run(&words.split(' ').collect::<Vec<_>>()).code;
        offered.insert(format!("{line}: exit {code}"));
    }
    assert_still_offers("commands.txt", &offered);
}

/// Each spelling of each flag, and each value that its help lists.
fn flags(command: &str) -> Vec<String> {
    let help = run(&[command, "-h"]).success().stdout;
    let options = help.split("\nExample").next().unwrap().split("\n  ").map(str::trim_start);
    let mut lines = Vec::new();
    let mut texts = Vec::<String>::new();
    for line in options {
        match texts.last_mut() {
            Some(text) if !line.starts_with('-') => *text += &format!(" {line}"),
            _ => texts.push(line.into()),
        }
    }
    for text in texts.iter().filter(|text| text.starts_with('-')) {
        let words = text.split([' ', ',']).filter(|word| !word.is_empty());
        let names: Vec<_> = words.take_while(|word| word.starts_with('-')).collect();
        let values =
            text.split_once("[possible values: ").and_then(|(_, rest)| rest.split_once(']'));
        for name in names {
            lines.push(format!("{command} {name}"));
            let values = values.iter().flat_map(|(list, _)| list.split(", "));
            lines.extend(values.map(|value| format!("{command} {name} {value}")));
        }
    }
    lines
}

#[test]
fn config_keys_and_presets() {
    for release in releases() {
        let config = release.join("every-key.yaml");
        run(&["explain", "--cel", "--config", config.to_str().unwrap()]).success();
    }
    let presets = run(&["explain", "--presets"]).success().stdout;
    let presets: Vec<Value> = serde_saphyr::from_str(&presets).unwrap();
    let names = presets.iter().map(|preset| preset["name"].as_str().unwrap().to_owned());
    assert_still_offers("presets.txt", &names.collect());
}

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn chart_values() {
    let chart = repository("charts/webhook-guard");
    let cluster = Cluster::start();
    let schema = std::fs::read(format!("{chart}/values.schema.json")).unwrap();
    let (schema, mut offered): (Value, _) =
        (serde_json::from_slice(&schema).unwrap(), BTreeSet::new());
    schema_paths(&schema, &schema, "", &mut offered);
    for release in releases() {
        // Someone's values file may be a copy of that release's defaults.
        let [defaults, every] = ["default-values.yaml", "every-value.yaml"]
            .map(|file| release.join(file).to_str().unwrap().to_owned());
        // The hook needs a cluster, and this one lacks Prometheus Operator's kinds.
        let files = ["-f", &defaults, "-f", &every];
        let no_operator = ["--set", "serviceMonitor.enabled=false,prometheusRule.enabled=false"];
        let live = Rendered::against(&cluster, &[&files[..], &no_operator].concat());
        let objects = [Rendered::with(&files).0, live.0].concat();
        offered.extend(objects.iter().map(|object| {
            format!("renders {} {}", object["kind"], object["metadata"]["name"]).replace('"', "")
        }));
    }
    // The guard makes it under the same name, so that no Helm operation can empty it.
    offered.insert("renders ConfigMap webhook-guard-record".into());
    assert_still_offers("chart.txt", &offered);
}

fn schema_paths(root: &Value, schema: &Value, path: &str, found: &mut BTreeSet<String>) {
    if let Some(pointer) = schema["$ref"].as_str() {
        return schema_paths(root, root.pointer(&pointer[1..]).unwrap(), path, found);
    }
    found.extend((!path.is_empty()).then(|| path.to_owned()));
    let choices = schema["enum"].as_array().into_iter().flatten();
    found.extend(choices.map(|choice| format!("{path} = {choice}")));
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        schema_paths(root, property, &format!("{path}.{key}"), found);
    }
    if schema["items"].is_object() {
        schema_paths(root, &schema["items"], &format!("{path}[]"), found);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn metrics_and_json_keys() {
    let cluster = Cluster::start();
    let mut webhook = Webhook::start();
    cluster.install("hook", &webhook, &json!({}));
    let guard = guard_with_every_feature(&cluster, &webhook);
    let mut answers = vec![("override", guard.post(review::pod("shop", "deny-me")).json())];
    (0..10).for_each(|_| drop(guard.post(review::pod("kube-system", "deny-me"))));
    webhook.inject(Fault::Refused);
    answers.push(("bypass", guard.post(review::pod("kube-system", "deny-later")).json()));
    answers.push(("failure", guard.post(review::ordinary()).json()));
    webhook.cure();
    wait_until("it is rechecked", || guard.metric("rechecks_total", &[]) == Some(1.0));
    webhook.inject(Fault::Expired);
    let stranger = Ca::new("stranger").loopback();
    guard.folder.write("guard.key", stranger.key);
    guard.folder.write("guard.crt", stranger.certificate);
    wait_until("every part of the status has something to say", || {
        let status = guard.status();
        let is_down = |route: &Value| route["healthy"] == false;
        status["routes"].as_array().unwrap().iter().all(is_down)
            && status["cluster"]["apiserver"][0]["cause"].is_string()
            && status["certificate"]["heldBack"].is_object()
            && status["doctor"]["findings"][0].is_object()
    });

    let admin = guard.admin.address;
    let bundle = guard.folder.path("webhook-ca.crt");
    let printed = |line: String| {
        let output = run(&line.split(' ').chain(["-o", "json"]).collect::<Vec<_>>());
        serde_json::from_str::<Value>(&output.stdout).unwrap()
    };
    let check =
        format!("check --name 127.0.0.1 --ca-bundle {bundle} --connect {}", webhook.address);
    answers.extend([
        ("/status", guard.status()),
        ("/bypasses", guard.admin.get("/bypasses").json()),
        ("status", printed(format!("status --admin http://{admin}"))),
        ("check", printed(check)),
        ("doctor", printed(format!("doctor --kubeconfig {}", cluster.kubeconfig("admin")))),
        ("doctor", printed(format!("doctor -f {}", repository("tests/suite/cluster/doctor")))),
        ("log", guard.await_line("without the webhook's consent")),
    ]);
    let mut keys = BTreeSet::new();
    answers.iter().for_each(|(source, value)| json_paths(value, &format!("{source} "), &mut keys));
    assert_still_offers("json.txt", &keys);
    assert_still_offers("metrics.txt", &series(&guard.admin.get("/metrics").text()));
}

fn guard_with_every_feature(cluster: &Cluster, webhook: &Webhook) -> Guard {
    let setup = Setup::before(webhook).kubeconfig(&cluster.kubeconfig("admin"));
    let advertise = json!({"url": format!("https://{}", setup.listen)});
    let protect = json!([{"name": "hook", "probe": {"interval": "200ms"}}]);
    let expires = "2999-01-01T00:00:00Z";
    let guard = setup
        .with(json!({
            "tls": {"caBundle": "guard-ca.crt"},
            "cluster": {"advertise": advertise, "protect": protect},
            "overrides": [{"name": "o", "match": {"namespaces": ["shop"]}, "denial": "no", "expires": expires}],
            "doctor": {"interval": "1s"},
        }))
        .start();
    guard.await_state("protected");
    guard
}

/// Each key, and the type of each value that is not `null`.
fn json_paths(value: &Value, path: &str, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(map) => {
            for (key, value) in map {
                found.insert(format!("{path}.{key}"));
                json_paths(value, &format!("{path}.{key}"), found);
            }
            return;
        }
        Value::Array(items) => {
            return items.iter().for_each(|item| json_paths(item, &format!("{path}[]"), found));
        }
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    found.insert(format!("{path}: {kind}"));
}

/// Each metric's type and labels, and the values of those labels that do not name an object.
fn series(metrics: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for line in metrics.lines().filter(|line| line.contains("webhook_guard_")) {
        found.extend(line.strip_prefix("# TYPE ").map(str::to_owned));
        if line.starts_with('#') {
            continue;
        }
        let Some((name, labels)) = line.split_once('{') else { continue };
        for (label, value) in labels.split([',', '}']).filter_map(|pair| pair.split_once('=')) {
            let is_fixed = ["class", "outcome", "reason", "result", "side", "le"].contains(&label);
            found.insert(format!("{name} {label}{}", if is_fixed { value } else { "" }));
        }
    }
    found
}
