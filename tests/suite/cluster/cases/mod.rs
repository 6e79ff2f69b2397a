//! Small inputs in the shapes of public outage reports and vendors' files.

mod cures;
mod policies;
mod reports;
mod startup;

use std::net::TcpListener;

use serde_json::{Value, json};

use super::doctor::{Report, commands, flowed, routing_cluster, server};
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::{run, run_with_input};
use crate::support::pki::{Ca, base64};
use crate::support::webhook::Webhook;
use crate::support::{Folder, assert_has, wait_until};

fn case(name: &str) -> String {
    format!("{}/tests/suite/cluster/cases/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn text(name: &str) -> String {
    std::fs::read_to_string(case(name)).unwrap()
}

fn doctor(input: &str) -> Report {
    Report::read(&run_with_input(&["doctor", "-o", "json", "-f", "-"], input.as_bytes()))
}

pub fn applied(name: &str) -> Cluster {
    let cluster = Cluster::start();
    cluster.tool("kubectl", &["apply", "--validate=false", "-f", &case(name)]).success();
    cluster.await_admission();
    cluster
}

/// With a ready pod behind the case's Service in `hooks`, whose CA no caller trusts yet.
fn served(name: &str, service: &str) -> (Cluster, Webhook) {
    let (cluster, webhook) = (routing_cluster(), server(service));
    cluster.plant_pod(service, "server-0", json!([{"containerPort": 8443}]));
    cluster.tool("kubectl", &["apply", "--validate=false", "-f", &case(name)]).success();
    cluster.plant_endpoint(service, "server-0", webhook.address, true);
    (cluster, webhook)
}

impl Cluster {
    fn set_bundle(&self, kind: &str, name: &str, ca: &Ca) {
        let patch = json!([{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": ca.base64()}]);
        self.patch(&format!("{kind}/{name}"), &patch);
        self.await_admission();
    }

    /// What it printed, whatever its exit code.
    fn said(&self, args: &[&str]) -> (i32, String) {
        let output = self.run("admin", args);
        (output.code, flowed(&(output.stdout + &output.stderr)))
    }
}

#[test]
fn each_manifest_gives_its_findings_and_its_drill() {
    let both =
        |name| [format!("warning blocks-itself {name}"), format!("warning blocks-critical {name}")];
    let (olm, helm) = (both("pods.example.com"), both("all-pods"));
    for (name, findings, stuck) in [
        ("two-webhooks", vec!["warning webhook-cycle mesh"], 2),
        (
            "cni-in-own-namespace",
            vec!["warning blocks-itself labeller", "warning agent-uncovered labeller"],
            2,
        ),
        ("ignore-adds-up", vec!["warning timeouts-add-up apm"], 1),
        ("own-configmap", vec!["warning blocks-itself settings"], 0),
        ("conversion-wrong-namespace", vec!["error conversion-broken claims.example.com"], 0),
        ("olm-bundle", vec![&olm[0], &olm[1]], 2),
        ("helm-dry-run", vec![&helm[0], &helm[1]], 2),
        ("placeholder-bundle", vec![], 0),
    ] {
        let name = format!("{name}.yaml");
        doctor(&text(&name)).assert_is(&findings);
        let drill = Report::read(&run(&["drill", "-o", "json", "-f", &case(&name)]));
        assert_eq!(
            (drill.json["stuck"].as_array().unwrap().len(), drill.code),
            (stuck, i32::from(stuck > 0)),
            "{name}"
        );
    }
    assert_has(&doctor(&text("olm-bundle.yaml")).unchecked(), &["webhookdefinitions"]);
    doctor(&text("own-configmap.yaml").replace("[configmaps]", "[secrets]"))
        .assert_is(&["warning blocks-itself settings"]);
    doctor(&text("ignore-adds-up.yaml").replace("timeoutSeconds: 10", "timeoutSeconds: 8"))
        .assert_is(&[]);
    doctor(&text("ignore-adds-up.yaml").replace("Mutating", "Validating")).assert_is(&[]);
    for placeholder in ["XG4=", "${CA_BUNDLE}", "<ca>", "IA=="] {
        doctor(&text("placeholder-bundle.yaml").replace("Cg==", placeholder)).assert_is(&[]);
    }
    let installed =
        text("placeholder-bundle.yaml").replace("{name: widgets}", "{name: widgets, uid: u}");
    doctor(&installed).assert_is(&["error bundle-invalid widgets"]);
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn what_helm_prints_on_a_dry_run_is_read_whatever_its_notes_hold() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("templates")).unwrap();
    folder.write("Chart.yaml", "{apiVersion: v2, name: demo, version: 1.0.0}");
    folder.write("templates/NOTES.txt", "See: the: manual\n---\n\t- [more\n...\nThe end");
    folder.write("templates/hooks.yaml", text("two-webhooks.yaml"));
    let printed =
        crate::shipping::run("helm", &["install", "demo", &folder.path(""), "--dry-run=client"]);
    for input in [
        printed.clone(),
        format!("Release \"demo\" has been upgraded. Happy Helming!\n{printed}{printed}"),
    ] {
        let report = doctor(&input);
        report.assert_is(&["warning webhook-cycle mesh"]);
        assert_eq!(report.code, 0, "{:#}", report.json);
    }
}

#[test]
fn aliases_have_one_budget_for_the_whole_input() {
    let level =
        |at: usize| format!("a{at}: &a{at} [{}]\n", vec![format!("*a{}", at - 1); 9].join(", "));
    let nested = format!("a0: &a0 {{k: v}}\n{}", String::from_iter((1..6).map(level)));
    let long = format!("a: &a {}\nb: [{}]\n", "x".repeat(20_000), ["*a"; 90].join(", "));
    for document in [nested, long] {
        let input = vec![format!("kind: Other\n{document}"); 20].join("---\n");
        let output = run_with_input(&["doctor", "-f", "-"], input.as_bytes())
            .failure(&["aliases expand to over 8 MiB"]);
        assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);
    }
    let modest = text("two-webhooks.yaml")
        .replace("matchLabels: {app: hook}", "matchLabels: &l {app: hook}")
        .replace("labels: {app: hook}", "labels: *l");
    doctor(&modest).assert_is(&["warning webhook-cycle mesh"]);
}

#[test]
fn a_known_finding_can_be_accepted_and_hides_no_other() {
    let path = case("two-webhooks.yaml");
    let with = |flags: &[&str]| {
        run(&[&["doctor", "--fail-on", "warning", "-o", "json", "-f", &path], flags].concat())
    };
    for (flags, code) in [
        (&["--ignore", "webhook-cycle"][..], 0),
        (&["--ignore", "webhook-cycle:mesh", "--ignore", "webhook-cycle:pol*"], 0),
        (&["--ignore", "webhook-cycle:mesh"], 1),
        (&["--ignore", "blocks-itself"], 1),
    ] {
        let report = Report::read(&with(flags));
        assert_eq!(
            (report.code, report.json["ignored"].as_array().unwrap().is_empty()),
            (code, code == 1),
            "{flags:?}"
        );
    }
    with(&["--ignore", "cycle"]).failure(&["no such code", "webhook-cycle"]);
}

#[test]
fn a_platforms_own_writes_are_critical_under_its_preset_alone() {
    let folder = Folder::new();
    for (name, preset) in [
        ("eks-ccm-node", "eks"),
        ("k3s-ccm-node", "k3s"),
        ("k3s-ccm-namespace", "k3s"),
        ("openshift-node-csr", "openshift"),
    ] {
        let (review, config) = (
            case(&format!("{name}.json")),
            folder.write("c.yaml", format!("critical: {{presets: [core, {preset}]}}")),
        );
        assert_has(
            &run(&["explain", &review, "--config", &config]).success().stdout,
            &[&format!("by the rule {preset}/")],
        );
        let plain = run(&["explain", &review]);
        assert_eq!(plain.code, 1);
        assert_has(&flowed(&plain.stdout), &["where that CNI or platform is found"]);
    }
}

#[test]
fn check_takes_the_bundle_out_of_a_whole_object() {
    let (folder, ca, other) = (Folder::new(), Ca::new("ca"), Ca::new("other"));
    let certificate = ca.issue(&["hook.hooks.svc"]).certificate;
    let of = |name: &str, ca: &Ca| json!({"clientConfig": {"service": {"namespace": "hooks", "name": name}, "caBundle": ca.base64()}});
    let configuration =
        |entries: &[Value]| json!({"kind": "ValidatingWebhookConfiguration", "webhooks": entries});
    let secret =
        json!({"kind": "Secret", "data": {"tls.crt": base64(&certificate), "ca.crt": ca.base64()}});
    let check = |object: &Value| {
        let (bundle, cert) = (
            serde_saphyr::to_string(object).unwrap(),
            folder.write("secret.json", secret.to_string()),
        );
        run(&[
            "check",
            "--ca-bundle",
            &folder.write("object.yaml", bundle),
            "--cert",
            &cert,
            "--name",
            "hook.hooks.svc",
        ])
    };
    let mixed = configuration(&[of("other", &other), of("hook", &ca)]);
    for sound in [&secret, &mixed, &json!({"kind": "List", "items": [mixed]})] {
        check(sound).success();
    }
    assert_eq!(check(&configuration(&[of("hook", &other)])).code, 1);
    check(&configuration(&[of("hook", &other), of("hook", &ca)]))
        .failure(&["whole Kubernetes object", "several"]);
    check(&configuration(&[])).failure(&["whole Kubernetes object", "no caBundle"]);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn two_dead_webhooks_are_offered_one_rescue_that_frees_both() {
    let cluster = applied("two-webhooks.yaml");
    let report = Report::of(&cluster, "admin", &[]);
    for name in ["mesh", "policy"] {
        assert_has(&commands(report.finding("no-endpoints", name))[0], &["rescue mesh policy"]);
    }
    let half = cluster.run("admin", &["rescue", "mesh"]);
    assert_eq!(half.code, 1, "{half:?}");
    assert_has(
        &flowed(&half.stdout),
        &[
            "Deployment policy/hook; by mesh",
            "Deployment mesh/hook; by policy",
            "webhook-guard rescue mesh policy",
        ],
    );
    // The first one's rules then take in the second one's namespace.
    let rest = cluster.run("admin", &["rescue", "policy"]).success();
    assert_has(
        &flowed(&rest.stdout),
        &["Free: the pods of Deployment mesh/hook, the pods of Deployment policy/hook"],
    );
    assert!(
        ["mesh", "policy"].iter().all(|it| cluster.try_pod(it, "p").is_ok())
            && !cluster.try_pod("shop", "p").is_ok()
    );
    cluster.run("admin", &["drill"]).success();
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_cni_in_its_own_namespace_is_named_and_never_trusted_by_its_looks() {
    let cluster = applied("cni-in-own-namespace.yaml");
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_says(
        "workload-blocked",
        "labeller",
        &["DaemonSet net-cilium/cilium", "critical.rules"],
    );
    assert_has(&cluster.run("admin", &["drill"]).stdout, &["--also net-cilium"]);
    let before = cluster.versions();
    cluster.run("admin", &["rescue", "labeller", "--also", "default"]).failure(&["everybody"]);
    cluster.run("admin", &["rescue", "labeller", "--also", "net-*"]).failure(&["no namespace"]);
    assert_eq!(cluster.versions(), before);

    let short = cluster.run("admin", &["rescue", "--broken"]);
    assert!(short.code == 1 && !cluster.try_pod("net-cilium", "p").is_ok(), "{short:?}");
    cluster.paste(
        short
            .stdout
            .lines()
            .find(|it| it.contains("webhook-guard rescue labeller --also net-cilium"))
            .unwrap()
            .trim(),
    );
    assert!(cluster.try_pod("net-cilium", "p").is_ok() && !cluster.try_pod("shop", "p").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_webhook_on_its_own_configmap_is_offered_rescue_and_a_misplaced_service_a_patch() {
    let cluster = applied("own-configmap.yaml");
    cluster
        .tool(
            "kubectl",
            &["apply", "--validate=false", "-f", &case("conversion-wrong-namespace.yaml")],
        )
        .success();
    let report = Report::of(&cluster, "admin", &[]);
    assert_has(&commands(report.finding("no-endpoints", "settings"))[0], &["rescue settings"]);
    // Unless it is named, only controllers get past it in its own namespace.
    let unnamed = cluster.run("admin", &["rescue", "--broken"]);
    assert_eq!(unnamed.code, 1);
    assert_has(&flowed(&unnamed.stdout), &["Blocked: a ConfigMap in events", "rescue settings"]);
    assert_has(
        &flowed(&cluster.run("admin", &["rescue", "settings"]).success().stdout),
        &["Free: a ConfigMap in events"],
    );

    report.assert_says(
        "conversion-broken",
        "claims.example.com",
        &["a Service scaler exists in the namespace scaler"],
    );
    cluster.paste(&commands(report.finding("conversion-broken", "claims.example.com"))[0]);
    Report::of(&cluster, "admin", &[]).assert_says(
        "conversion-broken",
        "claims.example.com",
        &["no-endpoints", "scaler/scaler"],
    );
    cluster.delete(&format!("{}/claims.example.com", super::doctor::CRDS));
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn entries_that_fail_open_but_hang_too_long_refuse_pods_and_are_offered_rescue() {
    let (cluster, mute) = (Cluster::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let manifest = text("ignore-adds-up.yaml")
        .replace("127.0.0.1:19443", &mute.local_addr().unwrap().to_string());
    cluster
        .tool(
            "kubectl",
            &["apply", "--validate=false", "-f", &cluster.folder.write("m.yaml", manifest)],
        )
        .success();
    let report = Report::of(&cluster, "admin", &["--timeout", "1s"]);
    report.assert_is(&[
        "error unreachable apm",
        "error timeouts-add-up apm",
        "error workload-blocked apm",
    ]);
    report.assert_says("timeouts-add-up", "apm", &["refuses all pods", "rescue apm"]);
    assert!(!report.json.to_string().contains("go unchecked"));
    cluster.paste(&commands(report.finding("workload-blocked", "apm"))[0]);
    assert!(cluster.try_pod("kube-system", "p").is_ok());

    // A refusal costs no time, so it is the risk again.
    drop(mute);
    cluster.run("admin", &["release", "apm"]).success();
    Report::of(&cluster, "admin", &[])
        .assert_is(&["error unreachable apm", "warning timeouts-add-up apm"]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_webhook_that_denies_everything_is_offered_rescue_despite_denials() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    webhook.answer(|seen| seen.deny("internal error"));
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("denies.example.com", webhook.client_config("/"), json!({}))],
    );
    cluster.plant_workload("DaemonSet", "kube-system", "cni", false);
    wait_until("it denies", || cluster.try_pod("kube-system", "p").is_denial());
    cluster.plant_refusal(
        "DaemonSet",
        "kube-system",
        "cni",
        &cluster.try_pod("kube-system", "p").message(),
        jiff::Timestamp::now(),
    );
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_says("workload-blocked", "hook", &["rescue --despite-denials hook"]);
    // A denial is a denial, until a person names the webhook.
    let (code, said) = cluster.said(&["rescue", "--broken"]);
    assert!(code == 1 && said.contains("Nothing was changed"), "{said}");
    cluster.paste(&commands(report.finding("workload-blocked", "hook"))[0]);
    assert!(cluster.try_pod("kube-system", "p").is_ok());
    Report::of(&cluster, "admin", &[]).assert_says(
        "twin-stale",
        "hook",
        &["despite its denials", "rescue --undo hook"],
    );
}

#[test]
fn a_drill_knows_controllers_labels_and_a_webhook_scaled_to_nothing_and_its_advice_works() {
    let drill = |input: &str, flags: &[&str]| {
        run_with_input(&[&["drill", "-f", "-"], flags].concat(), input.as_bytes())
    };
    let ring = text("two-webhooks.yaml");
    let selector = "objectSelector: {matchExpressions: [{key: pod-template-hash, operator: Exists}]}\n  sideEffects:";
    let by_hash = ring.replace("sideEffects:", selector);
    assert_has(&drill(&by_hash, &[]).stdout, &["A cycle:"]);

    let advice = drill(&ring, &[]).stdout;
    let values = advice.lines().find_map(|it| it.strip_prefix("  {")).unwrap();
    let folder = Folder::new();
    let config =
        folder.write("guard.yaml", format!("cluster: {{advertise: {{service: guard}}, {values}"));
    assert_eq!(drill(&ring, &["--config", &config]).code, 0);

    let idle = ring.replace("\n  template:", "\n  replicas: 0\n  template:");
    assert_has(
        &flowed(&drill(&idle, &[]).stdout),
        &["these stay down, since no pod here brings them back: mesh, policy"],
    );
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_webhook_that_has_no_pod_now_is_dead_in_a_drill_of_another() {
    let drill = applied("two-webhooks.yaml").run("admin", &["drill", "mesh"]);
    assert_has(&drill.stdout, &["Dead at the start: mesh, policy", "does not recover"]);
}
