//! Webhooks that gate each other's pods.

use serde_json::{Value, json};

use super::doctor::Report;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::guard::{Guard, Setup};
use crate::support::wait_until;

/// Each is dead, and gates the next one's namespace and the tenant's.
pub fn ring(length: usize, kinds: [&str; 2]) -> (Cluster, Vec<String>) {
    let (cluster, names) =
        (Cluster::start(), Vec::from_iter((0..length).map(|at| format!("ring-{at}"))));
    for (at, name) in names.iter().enumerate() {
        cluster.namespace(name);
        let spec = json!({"selector": {"app": "hook"}, "ports": [{"port": 1}]});
        cluster.create(
            &format!("/api/v1/namespaces/{name}/services"),
            &json!({"metadata": {"name": "hook"}, "spec": spec}),
        );
        let gated = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": [names[(at + 1) % length], "shop"]});
        let config = json!({"service": {"namespace": name, "name": "hook", "port": 1}});
        let entry = entry(
            &format!("{name}.example.com"),
            config,
            json!({"namespaceSelector": {"matchExpressions": [gated]}}),
        );
        cluster.configure(kinds[at % 2], name, &[entry]);
    }
    cluster.await_admission();
    assert!(names.iter().all(|name| !cluster.try_pod(name, "p").is_ok()));
    (cluster, names)
}

#[track_caller]
fn await_free(cluster: &Cluster, names: &[String]) {
    wait_until("every webhook's pods are admitted", || {
        names.iter().all(|name| cluster.try_pod(name, "p").is_ok())
    });
    assert!(!cluster.try_pod("shop", "tenant").is_ok());
}

fn drill(cluster: &Cluster, flags: &[&str]) -> Value {
    Report::read(&cluster.run("admin", &[&["drill", "-o", "json"], flags].concat())).json
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_ring_of_any_length_heals_under_rescue_and_under_a_guard_in_each_mode() {
    for (length, mode) in [(2, "inline"), (3, "standby"), (5, "split")] {
        let (cluster, names) = ring(length, [MUTATING, VALIDATING]);
        let words = Vec::from_iter(names.iter().map(String::as_str));
        assert_eq!(drill(&cluster, &[])["cycles"][0].as_array().unwrap().len(), length);
        let before = Report::of(&cluster, "admin", &[]);
        assert_eq!(
            before.finding("webhook-cycle", "ring-0")["also"].as_array().unwrap().len(),
            length - 1
        );

        cluster.run("admin", &[&["rescue"], &words[..]].concat()).success();
        await_free(&cluster, &names);
        cluster.run("admin", &["release", "--all"]).success();
        wait_until("it is stuck again", || !cluster.try_pod("ring-0", "p").is_ok());

        cluster.grant_documented_rbac(&words);
        let _guard = Setup::protecting(&cluster, &words, mode).behind_a_service(&cluster).start();
        await_free(&cluster, &names);
        assert_eq!(drill(&cluster, &[])["recovers"], true);
    }
}

/// Whether controllers get their pods into each namespace. Nobody else ever does.
fn starts(cluster: &Cluster) -> [bool; 2] {
    assert!(!cluster.try_controllers_pod("shop", "p").is_ok());
    ["ring-0", "ring-1"].map(|name| {
        assert!(!cluster.try_pod(name, "p").is_ok());
        cluster.try_controllers_pod(name, "p").is_ok()
    })
}

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn a_member_that_can_mutate_the_others_pods_starts_past_it_by_default_and_under_rescue_broken() {
    let (cluster, _) = ring(2, [MUTATING, VALIDATING]);
    let said = cluster.run("admin", &["rescue", "--broken"]).stdout;
    assert_eq!(starts(&cluster), [true, false], "{said}");
    cluster.run("admin", &["release", "--all"]).success();
    wait_until("it is stuck again", || starts(&cluster) == [false; 2]);

    let guard = Setup::from_chart(&cluster, &cluster.grant_chart_rbac("lifeline=true")).start();
    wait_until("the first can start", || starts(&cluster) == [true, false]);
    guard.await_state("protected");
    assert_eq!(drill(&cluster, &[])["recovers"], true);
}

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn two_policies_need_a_binding_to_the_account_of_ones_pods() {
    let (cluster, _) = ring(2, [VALIDATING; 2]);
    let mut template = crate::support::apiserver::pod("p");
    (template["metadata"], template["spec"]["serviceAccountName"]) =
        (json!({"labels": {"app": "hook"}}), json!("hook"));
    let template = json!({"metadata": template["metadata"], "spec": template["spec"]});
    let spec = json!({"selector": {"matchLabels": {"app": "hook"}}, "template": template});
    cluster.create(
        "/apis/apps/v1/namespaces/ring-1/deployments",
        &json!({"metadata": {"name": "hook"}, "spec": spec}),
    );
    let bind = |account: &str| {
        let subjects = json!([{"kind": "ServiceAccount", "namespace": "ring-1", "name": account}]);
        let binding = json!({"metadata": {"name": account}, "roleRef": {"kind": "ClusterRole", "name": "view"}, "subjects": subjects});
        cluster.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding);
    };
    bind("another");
    let guard = Setup::from_chart(&cluster, &cluster.grant_chart_rbac("lifeline=true")).start();
    wait_until("both have engaged", || guard.metric("engaged", &[]) == Some(2.0));
    guard.await_state("partial");
    assert_eq!((starts(&cluster), &drill(&cluster, &[])["recovers"]), ([false; 2], &json!(false)));

    bind("hook");
    wait_until("the second can start", || starts(&cluster) == [false, true]);
    guard.await_state("protected");
    assert_eq!(
        (guard.metric("cycle", &[]), &drill(&cluster, &[])["recovers"]),
        (None, &json!(true))
    );
}

#[test]
#[ignore = "needs kube-apiserver and helm: run `make test`"]
fn without_evidence_three_commands_print_the_same_values_which_heal_it_and_lower_nothing() {
    let (cluster, names) = ring(2, [VALIDATING; 2]);
    let set = "discover.mode=split,discover.exclude={x*},protect[0].name=other,protect[0].mode=inline,protect[0].maxWait=2s,protect[0].probe.path=/ok";
    let before = cluster.grant_chart_rbac(set);
    let mut guard = Setup::from_chart(&cluster, &before).start();
    let in_cycle = |guard: &Guard| guard.metric("cycle", &[("configuration", "ring-1")]);
    wait_until("both are split", || {
        guard.metric("protected", &[("state", "partial")]) == Some(2.0)
    });
    assert_eq!((in_cycle(&guard), starts(&cluster)), (Some(1.0), [false; 2]));

    let values = |text: String| {
        text.lines().map(str::trim).find(|line| line.starts_with('{')).unwrap().to_owned()
    };
    let printed =
        ["doctor", "drill"].map(|command| values(cluster.run("admin", &[command]).stdout));
    assert_eq!(printed, [(); 2].map(|()| values(guard.status_text())));
    let file = cluster.folder.write("values.yaml", &printed[0]);
    let chart = crate::shipping::repository("charts/webhook-guard");
    let rendered = cluster
        .tool("helm", &["template", "webhook-guard", &chart, "-n", "kube-system", "-f", &file])
        .success()
        .stdout;
    let all = serde_saphyr::from_multiple::<Value>(&rendered).unwrap();
    let after: Value = serde_saphyr::from_str(
        all.iter().find_map(|it| it["data"]["config.yaml"].as_str()).unwrap(),
    )
    .unwrap();
    assert_eq!(after["cluster"]["discover"], before["cluster"]["discover"]);
    let kept = json!({"name": "other", "mode": "inline", "maxWait": "2000ms", "probe": {"interval": "2000ms", "path": "/ok"}});
    assert_eq!(
        after["cluster"]["protect"],
        json!([kept, {"name": "ring-0", "mode": "split"}, {"name": "ring-1", "mode": "split"}])
    );

    guard.reconfigure(|config| config["cluster"]["protect"] = after["cluster"]["protect"].clone());
    await_free(&cluster, &names);
    wait_until("the cycle is gone", || in_cycle(&guard).is_none());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_namespace_that_is_opted_out_or_absent_or_default_is_never_opened() {
    let (cluster, _) = ring(2, [MUTATING, VALIDATING]);
    for namespace in ["default", "absent"] {
        let config = json!({"service": {"namespace": namespace, "name": "hook"}});
        cluster.configure(
            VALIDATING,
            namespace,
            &[entry("e.example.com", config, json!({"rules": []}))],
        );
    }
    let names = ["ring-0", "ring-1", "default", "absent"];
    cluster.grant_documented_rbac(&names);
    let mut setup = Setup::protecting(&cluster, &names, "split");
    setup.config["cluster"]["protect"][1]["ownNamespace"] = false.into();
    let _guard = setup.start();
    wait_until("one's pods are admitted", || {
        cluster.try_pod("ring-0", "p").is_ok() && cluster.condition(MUTATING, "ring-0").is_some()
    });
    let condition = cluster.condition(MUTATING, "ring-0").unwrap();
    assert!(
        ["\"ring-1\"", "\"default\"", "\"absent\""].iter().all(|it| !condition.contains(it)),
        "{condition}"
    );
    assert!(!cluster.try_pod("ring-1", "p").is_ok());
}
