//! The manual's recipes, run by real Helm, kubectl and kustomize.

use serde_json::{Value, json};

use super::{HOOK, SPLIT, Site};
use crate::support::apiserver::{VALIDATING, entry, everything};
use crate::support::guard::Setup;
use crate::support::pki::base64;
use crate::support::replicas::Replicas;
use crate::support::webhook::Fault;
use crate::support::{assert_has, wait_until};

impl Site {
    fn render(&self, part: &str) -> String {
        self.cluster.run("admin", &["render", "hook", "--only", part]).success().stdout
    }

    /// Installs or upgrades a chart that holds only this manifest.
    fn vendors_helm(&self, manifest: &Value, flags: &[&str]) {
        let folder = &self.cluster.folder;
        std::fs::create_dir_all(folder.path("vendor/templates")).unwrap();
        folder.write("vendor/Chart.yaml", "{apiVersion: v2, name: vendor, version: 1.0.0}");
        folder.write("vendor/templates/hook.yaml", serde_saphyr::to_string(manifest).unwrap());
        let chart = folder.path("vendor");
        self.cluster
            .tool(
                "helm",
                &[&["upgrade", "--install", "vendor", &chart, "--take-ownership"], flags].concat(),
            )
            .success();
    }

    fn condition_names(&self) -> Vec<String> {
        let all = self.cluster.get(HOOK).json()["webhooks"][0]["matchConditions"].take();
        all.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
    }
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn a_condition_that_kustomize_ships_keeps_the_vendors_own_and_lapses_with_the_guard() {
    let theirs = json!({"matchConditions": [{"name": "theirs", "expression": "object.metadata.name != 'deny-me-not'"}]});
    let mut site = Site::new(theirs.clone());
    let manifests = site.sync(SPLIT);
    let guard = site.protected_by(site.start_guard());
    let folder = &site.cluster.folder;
    folder.write("vendor.yaml", site.vendors(theirs).to_string());
    folder.write("twin.yaml", site.render("twin"));
    folder.write("patch.yaml", site.render("patch"));
    folder.write(
        "kustomization.yaml",
        "resources: [twin.yaml, vendor.yaml]\npatches: [{path: patch.yaml}]",
    );
    site.cluster.tool("kubectl", &["apply", "--kustomize", &folder.path("")]).success();
    wait_until("ours has given way", || {
        site.condition_names() == ["theirs", "webhook-guard-rendered"]
    });
    let guard = site.protected_by(guard);
    wait_until("the twin is served", || site.is_asked());
    assert!(
        guard.count("denied") > 0.0 && site.cluster.try_pod("kube-system", "deny-me-not").is_ok()
    );
    site.webhook.inject(Fault::Refused);
    assert!(site.cluster.try_pod("kube-system", "cni").is_bypass());
    site.webhook.cure();

    drop(guard);
    site.kubectl("delete", &manifests).success();
    wait_until("the webhook is asked again", || site.is_asked());
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn release_names_a_condition_that_any_kind_of_apply_ships_and_keeps_its_twin() {
    let site = Site::new(json!({}));
    site.sync(SPLIT);
    for tool in [
        "helm --server-side=false",
        "helm --server-side=true --force-conflicts",
        "apply",
        "apply --server-side --force-conflicts",
        "replace",
    ] {
        site.cluster.delete(HOOK);
        let apply = |more: Value| match tool.strip_prefix("helm ") {
            Some(flags) => {
                site.vendors_helm(&site.vendors(more), &Vec::from_iter(flags.split(' ')))
            }
            None => drop(site.kubectl(tool, &site.vendors(more)).success()),
        };
        site.kubectl("create", &site.vendors(json!({}))).success();
        apply(json!({}));
        let guard = site.protected_by(site.start_guard());
        apply(serde_saphyr::from_str(&site.render("values")).unwrap());
        wait_until("ours has given way", || site.condition_names() == ["webhook-guard-rendered"]);
        let _guard = site.protected_by(guard);

        let said = site.cluster.run("admin", &["release", "--all"]).success().stdout;
        assert_has(&said, &["ships the guard's match condition", "webhook-guard-rendered"]);
        assert!(site.cluster.configuration(VALIDATING, "hook--guard").is_some(), "{tool}");
        apply(json!({}));
        site.cluster.run("admin", &["release", "--all"]).success();
        site.assert_clean();
    }
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn what_164ce1d_rendered_is_left_to_the_owner_that_ships_it() {
    let site = Site::new(json!({}));
    site.sync(SPLIT);
    let guard = site.protected_by(site.start_guard());
    let rendered =
        serde_saphyr::from_multiple::<Value>(include_str!("../../released/164ce1d/rendered.yaml"))
            .unwrap();
    let conditions = &rendered[1]["webhooks"][0]["matchConditions"];
    site.vendors_helm(
        &site.vendors(json!({"matchConditions": conditions})),
        &["--server-side=false"],
    );
    wait_until("the twin outlives its original", || {
        site.cluster.get(&format!("{HOOK}--guard")).json()["metadata"]["ownerReferences"].is_null()
    });
    let _guard = site.protected_by(guard);
    assert!(site.is_asked());
    assert_has(
        &site.cluster.run("admin", &["release", "--all"]).success().stdout,
        &["ships the guard's match condition"],
    );
    assert_eq!(site.cluster.get(HOOK).json()["webhooks"][0]["matchConditions"], *conditions);
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn where_inline_would_break_the_vendors_upgrade_or_not_fit_split_takes_its_place() {
    let site = Site::new(json!({}));
    site.cluster.delete(HOOK);
    let replicas = Replicas::start(&site.cluster, "hook", 1);
    let by_service = |timeout: u32| {
        let mut manifest = site.vendors(json!({"timeoutSeconds": timeout}));
        manifest["webhooks"][0]["clientConfig"] = replicas.client_config("/validate");
        manifest
    };
    site.vendors_helm(&by_service(5), &[]);
    let pem = site.webhook.ca.pem();
    let mut config = site.webhook.client_config("/validate");
    config["caBundle"] = base64(pem.repeat(19_000 / pem.len() + 1)).into();
    let entries = Vec::from_iter(
        (0..12).map(|at| entry(&format!("e{at}.example.com"), config.clone(), json!({}))),
    );
    site.cluster.configure(VALIDATING, "large", &entries);
    site.cluster.grant_documented_rbac(&["hook", "large"]);
    let guard = Setup::protecting(&site.cluster, &["hook", "large"], "inline").start();
    guard.await_state("protected");
    assert_has(
        &guard.status()["cluster"]["protection"].to_string(),
        &["would set both", "too large"],
    );
    site.vendors_helm(&by_service(6), &[]);
    assert!(
        ["hook", "large"].iter().all(|name| site.cluster.condition(VALIDATING, name).is_some())
    );
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn a_rule_can_be_added_while_a_webhook_on_everything_is_dead() {
    let mut site = Site::new(everything());
    site.cluster.namespace("storage");
    site.helm("install", &["--set", SPLIT]).success();
    let mut guard = site.protected_by(site.start_guard());
    site.webhook.inject(Fault::Refused);
    assert!(!site.cluster.try_pod("storage", "csi").is_ok());

    let values = format!("{SPLIT},critical.rules[0].namespaces[0]=storage");
    assert_has(
        &site.helm("upgrade", &["--set", &values]).stderr,
        &["UPGRADE FAILED", "ClusterRole"],
    );
    assert_has(
        include_str!("../../../../docs/how-to/install.md"),
        &["--values my-values.yaml --server-side=false"],
    );
    site.helm("upgrade", &["--set", &values, "--server-side=false"]).success();
    // In the kubelet's place.
    guard.reconfigure(|config| config["critical"] = site.installed_config()["critical"].take());
    wait_until("the rule is in force", || site.cluster.try_pod("storage", "csi").is_bypass());
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn a_rendered_condition_is_served_even_where_the_config_would_only_observe() {
    let site = Site::new(json!({}));
    site.sync("discover.exclude[0]=hook");
    let guard = site.start_guard();
    wait_until("the guard has said which it is", || site.render("patch").contains("authorizer"));
    let patch = site.cluster.folder.write("patch.yaml", site.render("patch"));
    site.cluster
        .tool(
            "kubectl",
            &["patch", "validatingwebhookconfiguration", "hook", "--patch-file", &patch],
        )
        .success();
    guard.await_reason("protected", &["relies on this guard"]);
    site.cluster.delete(&format!("{HOOK}--guard"));
    site.cluster.await_admission();
    wait_until("the twin is back, and is served", || {
        site.is_asked() && guard.count("denied") > 0.0
    });
}
