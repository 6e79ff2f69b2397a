//! Each way in which the guard's objects go, or come back changed.

use serde_json::{Value, json};

use super::{HOOK, SPLIT, Site};
use crate::support::apiserver::{MUTATING, VALIDATING};
use crate::support::protecting::CANARY;
use crate::support::webhook::Fault;
use crate::support::{assert_has, guard, wait_until};

const BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/webhook-guard";

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn a_prune_gives_every_request_back_and_rescue_still_works_after_it() {
    let mut site = Site::new(json!({}));
    let manifests = site.sync(SPLIT);
    assert!(!manifests.contains("kind: Pod\n") && !manifests.contains("helm.sh/hook"));
    let guard = site.protected_by(site.start_guard());
    assert!(site.is_asked() && guard.count("denied") == 1.0);

    site.cluster.delete(BINDING);
    guard.await_reason("refused", &["binding is gone"]);
    assert!(site.is_asked() && guard.count("denied") == 1.0);
    site.sync(SPLIT);
    guard.await_state("protected");
    assert!(site.is_asked() && guard.count("denied") == 2.0);

    drop(guard);
    assert!(!site.is_asked(), "a guard that is only down still lets critical requests through");
    site.kubectl("delete", &manifests).success();
    wait_until("the webhook is asked again", || site.is_asked());
    let report = site.cluster.run("admin", &["doctor"]).stdout;
    assert_has(&report, &["was uninstalled", "release --all", "blocks-critical"]);

    site.webhook.inject(Fault::Refused);
    assert!(!site.cluster.try_pod("kube-system", "cni").is_ok());
    site.cluster.run("admin", &["rescue", "hook"]).success();
    assert!(site.cluster.try_pod("kube-system", "cni").is_ok());
    site.cluster.run("admin", &["release", "--all"]).success();
    site.assert_clean();
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn the_condition_asks_about_the_installation_only_where_that_proves_something() {
    let site = Site::new(json!({}));
    site.sync(SPLIT);
    let asks = || site.cluster.condition(VALIDATING, "hook").unwrap().contains("authorizer");
    let guard = site.protected_by(site.start_guard());
    assert!(asks());

    let role = BINDING.replace("bindings", "s");
    let mut rules = site.cluster.get(&role).json()["rules"].take();
    rules.as_array_mut().unwrap().retain(|rule| rule["resources"] != json!(["installations"]));
    site.cluster.patch(&role, &json!({"rules": rules}));
    wait_until("it protects without the right", || !asks());
    assert_has(&guard.status()["cluster"]["unseen"].to_string(), &["installations.webhook-guard"]);

    drop(guard);
    site.sync(SPLIT);
    let words =
        "create clusterrolebinding all --clusterrole cluster-admin --group system:serviceaccounts";
    site.cluster.tool("kubectl", &Vec::from_iter(words.split(' '))).success();
    site.protected_by(site.start_guard());
    assert!(!asks());
}

#[test]
#[ignore = "needs kube-apiserver, kube-controller-manager, helm and kubectl: run `make test`"]
fn after_a_restore_the_condition_is_still_ours() {
    let site = Site::new(json!({}));
    let _collector = site.garbage_collector();
    site.sync(SPLIT);
    drop(site.protected_by(site.start_guard()));
    let backup = site.backup();
    let restore = || {
        site.restore(&backup);
        site.await_collection();
        assert_eq!(site.cluster.configuration(VALIDATING, "hook--guard"), None);
    };

    restore();
    site.sync(&format!("{SPLIT},critical.rules[0].namespaces[0]=storage"));
    let guard = site.protected_by(site.start_guard());
    assert_has(&site.cluster.condition(VALIDATING, "hook").unwrap(), &["\"storage\""]);
    assert!(site.is_asked());

    // The backup is older than the config that dropped the name.
    drop(guard);
    restore();
    site.sync("discover.exclude[0]=hook");
    let guard = site.start_guard();
    wait_until("the condition is gone", || site.cluster.condition(VALIDATING, "hook").is_none());

    drop(guard);
    restore();
    site.cluster.run("admin", &["release", "--all", "--guard", "webhook-guard"]).success();
    site.assert_clean();
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn objects_that_lose_their_annotations_are_repaired_or_released() {
    let site = Site::new(json!({}));
    site.sync(&format!("{SPLIT},witness=true"));
    let guard = site.protected_by(site.start_guard());
    let secret = "/api/v1/namespaces/kube-system/secrets/webhook-guard-ca";
    let ours = [
        format!("{HOOK}--guard"),
        format!("{MUTATING}/{CANARY}"),
        format!("{VALIDATING}/0--webhook-guard-witness"),
    ];
    let bare = json!({"metadata": {"annotations": null, "labels": null}});
    for path in &ours {
        site.cluster.patch(path, &bare);
        wait_until("it is repaired", || site.cluster.get(path).text().contains("\"format\\\":"));
    }
    drop(site.protected_by(guard));
    let twin = site.cluster.get(&ours[0]).json();
    assert_eq!(
        twin["metadata"]["labels"]["remediation.webhook.shoot.gardener.cloud/exclude"],
        "true"
    );

    site.cluster.patch(&ours[0], &bare);
    site.cluster.run("admin", &["rescue", "hook"]).success();
    ours.iter().for_each(|path| drop(site.cluster.patch(path, &bare)));
    site.cluster.patch(secret, &json!({"metadata": {"annotations": null}}));
    site.cluster.run("admin", &["release", "--all"]).success();
    site.assert_clean();
    assert_eq!(site.cluster.get(secret).status, 404);
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn a_release_holds_through_an_owners_sync_until_someone_takes_it_back() {
    let site = Site::new(json!({}));
    site.sync(SPLIT);
    let mut guard = site.protected_by(site.start_guard());
    let overwrite = || drop(site.kubectl("replace", &site.vendors(json!({}))).success());
    for take_back in ["release hook --undo", "rescue hook", "annotate"] {
        site.cluster.run("admin", &["release", "hook"]).success();
        if take_back == "annotate" {
            site.cluster
                .patch(HOOK, &json!({"metadata": {"annotations": {"webhook-guard/skip": null}}}));
        } else {
            overwrite();
            drop(guard);
            guard = site.start_guard();
            guard.await_reason("released", &["release hook --undo"]);
            assert_eq!(site.cluster.condition(VALIDATING, "hook"), None);
            site.cluster.run("admin", &Vec::from_iter(take_back.split(' '))).success();
        }
        guard.await_state("protected");
        overwrite();
        wait_until("it is protected again", || {
            site.cluster.condition(VALIDATING, "hook").is_some()
        });
    }
}

#[test]
#[ignore = "needs kube-apiserver, helm and kubectl: run `make test`"]
fn the_hook_leaves_nothing_and_release_exits_1_where_it_must_leave_something() {
    let site = Site::new(json!({}));
    site.helm("install", &["--set", SPLIT]).success();
    let _guard = site.protected_by(site.start_guard());
    let labels = json!({"app": "cni"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
    let metadata = json!({"name": "cni", "annotations": {"webhook-guard/woken": "1"}});
    let daemon_sets = "/apis/apps/v1/namespaces/kube-system/daemonsets";
    site.cluster.create(daemon_sets, &json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}}));

    let rules = json!([{"apiGroups": ["admissionregistration.k8s.io"], "resources": ["*"], "verbs": ["*"]}]);
    site.cluster.grant(
        "operator",
        &json!({"kind": "ClusterRole", "metadata": {"name": "operator"}, "rules": rules}),
    );
    let partly = site.cluster.run("operator", &["release", "--all", "--dry-run"]);
    assert_eq!(partly.code, 1, "{partly:?}");
    assert_has(&partly.stdout, &["secret/webhook-guard-ca", "webhook-guard/woken is left"]);

    let hooks = site
        .cluster
        .tool("helm", &["get", "hooks", "webhook-guard", "-n", "kube-system"])
        .success()
        .stdout;
    site.kubectl("apply", &hooks).success();
    let all = serde_saphyr::from_multiple::<Value>(&hooks).unwrap();
    let pod = &all.iter().find(|it| it["kind"] == "Pod").unwrap()["spec"];
    let kubeconfig =
        site.cluster.kubeconfig_of_account(pod["serviceAccountName"].as_str().unwrap());
    let args =
        pod["containers"][0]["args"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    guard::run(&Vec::from_iter(args.chain(["--kubeconfig", &kubeconfig]))).success();
    site.assert_clean();
    assert!(site.cluster.get(&format!("{daemon_sets}/cni")).json()["metadata"]["annotations"]["webhook-guard/woken"].is_null());
}
