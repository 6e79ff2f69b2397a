//! Failing webhooks whose usual cures would not work, and webhooks in the way of a drain.

use std::net::TcpListener;

use serde_json::json;

use super::{applied, case, doctor, served, text};
use crate::cluster::doctor::{Report, commands, flowed, server};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::guard::run;
use crate::support::pki::Ca;
use crate::support::webhook::{Answer, Fault, Webhook};
use crate::support::{assert_has, wait_until};

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_leftover_whose_calls_have_all_failed_is_an_error_with_its_code_and_is_saved_before_it_goes() {
    let (cluster, webhook) = served("path-answers-400.yaml", "karpenter");
    webhook.answer(|_| Answer::body(400, "no such path"));
    cluster.set_bundle(VALIDATING, "claims", &webhook.ca);
    let claim =
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": "c"}});
    let create =
        || cluster.request(None, "POST", "/apis/karpenter.sh/v1/nodeclaims?dryRun=All", &claim);
    wait_until("it is refused", || create().message().contains("failed calling webhook"));

    let report = Report::of(&cluster, "admin", &[]);
    report.assert_says(
        "apiserver-cannot-call",
        "claims",
        &["\"error\"", "HTTP 400", "leftover", "--allow resource=nodeclaims.karpenter.sh"],
    );
    let finding = report.finding("apiserver-cannot-call", "claims");
    assert!(report.code == 1 && !finding.to_string().contains("firewall"));
    assert_has(
        &cluster.said(&["rescue", "--broken", "--dry-run"]).1,
        &["claims is failing requests"],
    );

    cluster.paste(commands(finding).iter().find(|it| it.contains("delete")).unwrap());
    wait_until("it is free", || create().is_ok());
    assert_has(
        &cluster.folder.read("validatingwebhookconfiguration.claims.yaml"),
        &["claims.example.com"],
    );
    let after = Report::of(&cluster, "admin", &[]);
    after.assert_is(&[]);
    assert_has(&after.unchecked(), &["the webhook claims.example.com", "no configuration has it"]);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_ca_that_only_the_annotation_leads_to_is_repaired_and_the_injector_is_blamed() {
    let (cluster, webhook) = served("ca-in-unmounted-secret.yaml", "hook");
    cluster.set_bundle(VALIDATING, "hook", &Ca::new("old"));
    let secret =
        json!({"metadata": {"name": "hook-ca"}, "stringData": {"ca.crt": webhook.ca.pem()}});
    cluster.create("/api/v1/namespaces/hooks/secrets", &secret);
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_says(
        "certificate-untrusted",
        "hook",
        &["the injector is not doing its job", "webhook-guard repair hook"],
    );
    assert!(!report.finding("certificate-untrusted", "hook").to_string().contains("delete pod"));
    let (code, said) = cluster.said(&["repair", "hook", "--yes"]);
    assert_eq!(code, 0, "{said}");
    assert_has(&said, &["the injector is not doing its job", "Mended"]);
    Report::of(&cluster, "admin", &[]).assert_is(&[]);

    // With no annotation and no mounted Secret, there is nothing for `repair` to go by.
    cluster.patch(&format!("{VALIDATING}/hook"), &json!({"metadata": {"annotations": null}}));
    cluster.set_bundle(VALIDATING, "hook", &Ca::new("old"));
    let report = Report::of(&cluster, "admin", &[]);
    assert!(!report.finding("certificate-untrusted", "hook").to_string().contains("repair"));
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn an_aggregated_api_whose_path_is_dropped_gets_a_webhooks_cure() {
    let (cluster, webhook) = (Cluster::start(), server("metrics"));
    let silent = TcpListener::bind("127.77.200.9:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let input = text("apiservice-path-dropped.yaml")
        .replace("port: 443", &format!("port: {port}"))
        .replace(
            "  selector: {app: metrics}",
            "  clusterIP: 127.77.200.9\n  selector: {app: metrics}",
        )
        .replace("service: {namespace", &format!("service: {{port: {port}, namespace"));
    cluster
        .tool(
            "kubectl",
            &["apply", "--validate=false", "-f", &cluster.folder.write("input.yaml", input)],
        )
        .success();
    cluster.plant_endpoint("metrics", "server-0", webhook.address, true);
    let path = "/apis/apiregistration.k8s.io/v1/apiservices/v1.metrics.example.com";
    wait_until("the apiserver's probe has timed out", || {
        cluster.get(path).text().contains("FailedDiscoveryCheck")
    });
    let report = Report::of(&cluster, "admin", &["--timeout", "3s"]);
    report.assert_says(
        "apiservice-unavailable",
        "v1.metrics.example.com",
        &["Open the path from the control plane"],
    );
    cluster.delete(path);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_configuration_that_was_restored_before_its_service_gets_a_rescue() {
    let cluster = applied("restored-before-its-service.yaml");
    let rule = json!({"apiVersion": "monitoring.example.com/v1", "kind": "Rule", "metadata": {"name": "r"}});
    let restore = || {
        cluster.request(
            None,
            "POST",
            "/apis/monitoring.example.com/v1/namespaces/monitoring/rules?dryRun=All",
            &rule,
        )
    };
    wait_until("it is refused", || restore().message().contains("failed calling webhook"));
    let report = Report::of(&cluster, "admin", &[]);
    let offered = commands(report.finding("service-missing", "rules"));
    cluster.paste(offered.iter().find(|it| it.contains("rescue rules")).unwrap());
    restore().ok();
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_dead_gate_on_evictions_is_warned_of_and_the_printed_rescue_frees_a_drain() {
    let name = "eviction-gate.yaml";
    doctor(&text(name)).assert_is(&["warning blocks-maintenance evictions"]);
    assert_has(
        &flowed(&run(&["drill", "-f", &case(name)]).success().stdout),
        &["drains and node upgrades stop"],
    );
    let scheduling = text(name).replace("pods/eviction", "pods/binding");
    doctor(&scheduling).assert_says("blocks-maintenance", "evictions", &["no pod is scheduled"]);

    let cluster = applied(name);
    cluster.create_pod("shop", "web").ok();
    let report = Report::of(&cluster, "admin", &[]);
    let (code, said) = cluster.said(&["rescue", "evictions"]);
    assert_has(&said, &["stay blocked while it is down: CREATE pods/eviction", "--allow drain"]);
    assert!(code == 0 && !cluster.try_eviction("shop", "web").is_ok());
    cluster.paste(&commands(report.finding("blocks-maintenance", "evictions"))[0]);
    cluster.try_eviction("shop", "web").ok();
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "web"}});
    assert!(
        !cluster
            .request(
                Some(("ann", &[])),
                "POST",
                "/api/v1/namespaces/shop/pods/web/eviction",
                &eviction
            )
            .is_ok()
    );
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_working_webhook_that_denies_every_eviction_is_named_with_a_way_past_it() {
    let (cluster, webhook) = served("eviction-denied.yaml", "drainer");
    webhook.answer(|seen| {
        seen.respond(json!({"allowed": false, "status": {"code": 400, "message": "no"}}))
    });
    cluster.set_bundle(MUTATING, "drainer", &webhook.ca);
    cluster.create_pod("shop", "web").ok();
    assert!(cluster.try_eviction("shop", "web").is_denial());
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&["error denies-evictions drainer"]);
    let (code, said) = cluster.said(&["rescue", "--broken"]);
    assert!(
        code == 1
            && said.contains("denies-evictions")
            && cluster.condition(MUTATING, "drainer").is_none(),
        "{said}"
    );
    cluster.paste(&commands(report.finding("denies-evictions", "drainer"))[0]);
    cluster.try_eviction("shop", "web").ok();
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn the_printed_selectors_make_a_cluster_safe_with_no_guard() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    let wide = json!({
        "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["*"]}],
        "namespaceSelector": {"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]},
    });
    cluster.install("wide", &webhook, &wide);
    // One that kubectl applied, with a second entry that needs no patch.
    let entries = [
        entry("pods.example.com", webhook.client_config("/"), json!({})),
        crate::cluster::doctor::harmless(webhook.client_config("/")),
    ];
    let applied = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "applied"}, "webhooks": entries,
    });
    let file = cluster.folder.write("applied.json", applied.to_string());
    cluster.tool("kubectl", &["apply", "--server-side", "-f", &file]).success();
    cluster.configure(
        VALIDATING,
        "narrow",
        &[crate::cluster::doctor::harmless(webhook.client_config("/"))],
    );
    let patch = cluster.run("admin", &["doctor", "-o", "patch"]).success().stdout;
    assert!(!patch.contains("narrow"), "{patch}");
    let comments = patch.lines().filter_map(|line| line.strip_prefix("# "));
    for command in comments.filter(|comment| comment.starts_with("kubectl ")) {
        cluster.paste(command);
    }
    cluster.await_admission();
    Report::of(&cluster, "admin", &["--ignore", "blocks-maintenance"]).assert_is(&[]);
    cluster.run("admin", &["drill"]).success();
    assert_has(
        &cluster.run("admin", &["doctor", "-o", "patch"]).success().stdout,
        &["No webhook needs a patch"],
    );

    webhook.inject(Fault::Refused);
    cluster.try_controllers_pod("kube-system", "cni").ok();
    cluster
        .as_kubelet("POST", "/api/v1/nodes?dryRun=All", &json!({"metadata": {"name": "n1"}}))
        .ok();
    assert!(!cluster.try_pod("shop", "p").is_ok());
    assert_has(&cluster.configuration(MUTATING, "wide").unwrap().to_string(), &["DoesNotExist"]);
    let patched = cluster.configuration(VALIDATING, "applied").unwrap();
    assert_eq!(patched["webhooks"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs kubectl: run `make test`"]
fn kustomize_takes_those_selectors_too() {
    let folder = crate::support::Folder::new();
    let input = folder.write(
        "input.yaml",
        text("two-webhooks.yaml")
            + "---\n"
            + &text("k3s-namespace-create.yaml").replace("policy", "third"),
    );
    folder.write("patch.yaml", run(&["doctor", "-o", "patch", "-f", &input]).success().stdout);
    folder.write("kustomization.yaml", "{resources: [input.yaml], patches: [{path: patch.yaml}]}");
    assert!(doctor(&folder.read("input.yaml")).findings().count() >= 2);
    doctor(&crate::shipping::run("kubectl", &["kustomize", &folder.path("")])).assert_is(&[]);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_webhook_that_fails_and_has_no_configuration_is_named() {
    let cluster = Cluster::start();
    let dead = entry("hidden.example.com", json!({"url": "https://127.0.0.1:1"}), json!({}));
    cluster.configure(VALIDATING, "hidden", &[dead]);
    cluster.await_admission();
    // The list comes back empty, as for a webhook that a newer apiserver loads from a file.
    let valve = crate::support::valve::Valve::before(&cluster, "/none");
    valve.refuse(|uri| uri.contains("validatingwebhookconfigurations").then_some(200));
    let write = || {
        assert!(
            !cluster
                .request(None, "POST", "/api/v1/namespaces/shop/pods?dryRun=All", &pod("p"))
                .is_ok()
        )
    };
    write();
    crate::support::under_traffic(write, || {
        let kubeconfig = valve.kubeconfig(&cluster, "admin");
        let report = Report::read(&run(&["doctor", "-o", "json", "--kubeconfig", &kubeconfig]));
        report.assert_says(
            "webhook-unregistered",
            "hidden.example.com",
            &["admission-control-config-file"],
        );
    });
}
