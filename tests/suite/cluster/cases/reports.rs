//! Public outage reports, rebuilt. Each is freed by a command that `doctor` or `rescue` prints.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::cluster::doctor::{CRDS, Report, commands, crd, rule};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::guard::merge;
use crate::support::pki::Ca;
use crate::support::{assert_has, wait_until};

impl Cluster {
    /// Its Service is in `hooks`, and has no pod. `has_service` false leaves that out too.
    fn plant_dead(&self, name: &str, more: Value, has_service: bool) {
        self.namespace("hooks");
        if has_service {
            self.plant_service("hook", 8443.into());
            self.plant_workload("ReplicaSet", "hooks", "hook", false);
        }
        let config = json!({"service": {"namespace": "hooks", "name": "hook"}, "caBundle": Ca::new("ca").base64()});
        self.configure(VALIDATING, name, &[entry(&format!("{name}.example.com"), config, more)]);
        self.await_admission();
    }
}

/// Azure/azure-container-networking, pull request 1914.
#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn the_networks_controller_can_register_its_crd() {
    let cluster = Cluster::start();
    cluster.plant_dead(
        "policy",
        rule("apiextensions.k8s.io", "customresourcedefinitions", "*"),
        true,
    );
    let definition = crd("nodenetworkconfigs", "acn.example.com", &["v1"], None);
    let registers = |user| {
        cluster
            .request(Some((user, &[])), "POST", &format!("{CRDS}?dryRun=All"), &definition)
            .is_ok()
    };
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_says(
        "no-endpoints",
        "policy",
        &["--allow resource=customresourcedefinitions.apiextensions.k8s.io"],
    );
    report.assert_says("blocks-critical", "policy", &["customresourcedefinitions"]);
    cluster.run("admin", &["rescue", "--broken"]).success();
    assert!(registers("system:serviceaccount:kube-system:cilium-operator") && !registers("dnc"));
    cluster.run("admin", &["rescue", "--broken", "--allow", "user=dnc"]).success();
    assert!(registers("dnc") && !registers("ann"));
}

/// SlinkyProject/slurm-operator, issue 189.
#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn pods_are_scheduled_past_a_dead_webhook_on_bindings() {
    let cluster = Cluster::start();
    let mut more = rule("", "pods/binding", "CREATE");
    let others = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system"]});
    merge(&mut more, json!({"namespaceSelector": {"matchExpressions": [others]}}));
    cluster.plant_dead("topology", more, true);
    let binds = |namespace: &str| {
        cluster.create_pod(namespace, "p");
        let binding = json!({"metadata": {"name": "p"}, "target": {"name": "n1"}});
        let path = format!("/api/v1/namespaces/{namespace}/pods/p/binding?dryRun=All");
        cluster.request(Some(("system:kube-scheduler", &[])), "POST", &path, &binding).is_ok()
    };
    let report = Report::of(&cluster, "admin", &[]);
    cluster.run("admin", &["rescue", "--broken"]).success();
    assert!(binds("hooks") && !binds("shop"));
    cluster.paste(&commands(report.finding("blocks-maintenance", "topology"))[0]);
    assert!(binds("shop"));
}

/// deckhouse/deckhouse, issue 2886.
#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_cni_in_its_own_namespace_gets_past_two_hung_webhooks_that_fail_open() {
    let (cluster, silent) = (Cluster::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    cluster.namespace("network");
    cluster.plant_workload("DaemonSet", "network", "agent", false);
    let volumes = json!([{"name": "cni", "hostPath": {"path": "/etc/cni/net.d"}}]);
    cluster.patch(
        "/apis/apps/v1/namespaces/network/daemonsets/agent",
        &json!({"spec": {"template": {"spec": {"volumes": volumes}}}}),
    );
    let config = json!({"url": format!("https://{}", silent.local_addr().unwrap()), "caBundle": Ca::new("ca").base64()});
    let others = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system"]});
    let more = json!({"failurePolicy": "Ignore", "timeoutSeconds": 30, "namespaceSelector": {"matchExpressions": [others]}});
    for (kind, name) in [(MUTATING, "sizer"), (VALIDATING, "policy")] {
        cluster.configure(
            kind,
            name,
            &[entry(&format!("{name}.example.com"), config.clone(), more.clone())],
        );
    }
    let report = Report::of(&cluster, "admin", &["--timeout", "1s"]);
    let finding = report
        .findings()
        .find(|it| it["code"] == "timeouts-add-up")
        .unwrap_or_else(|| panic!("{:#}", report.json));
    assert_eq!(finding["severity"], "error");
    let command = &commands(finding)[0];
    assert_has(command, &["rescue policy sizer --also network"]);
    drop(silent);
    cluster.paste(command);
    let twins = [(MUTATING, "sizer--guard"), (VALIDATING, "policy--guard")];
    let longest = |(kind, name)| {
        let twin = cluster.configuration(kind, name).unwrap();
        twin["webhooks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["timeoutSeconds"].as_u64().unwrap())
            .max()
            .unwrap()
    };
    assert!(twins.map(longest).iter().sum::<u64>() < 34);
    assert_has(&cluster.condition(MUTATING, "sizer").unwrap(), &["network"]);
}

/// VictoriaMetrics/helm-charts, issue 2726.
#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_finalizer_can_be_removed_after_its_operator_was_uninstalled() {
    let cluster = Cluster::start();
    cluster.create(CRDS, &crd("agents", "example.com", &["v1"], None));
    let path = "/apis/example.com/v1/namespaces/hooks/agents";
    cluster.plant_dead("operator", rule("example.com", "agents", "UPDATE"), false);
    let agent = json!({"apiVersion": "example.com/v1", "kind": "Kagents", "metadata": {"name": "a", "finalizers": ["example.com/f"]}});
    wait_until("the kind is served", || cluster.request(None, "POST", path, &agent).is_ok());
    cluster.delete(&format!("{path}/a"));
    cluster.delete("/api/v1/namespaces/hooks");
    let removal = json!({"metadata": {"finalizers": null}});
    let removes =
        || cluster.request(None, "PATCH", &format!("{path}/a?dryRun=All"), &removal).is_ok();
    assert!(!removes());
    let offered =
        commands(Report::of(&cluster, "admin", &[]).finding("service-missing", "operator"));
    cluster.paste(offered.iter().find(|it| it.contains("rescue")).unwrap());
    assert!(removes());
}

/// GoogleCloudPlatform/k8s-config-connector, issue 202.
#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn crds_can_be_deleted_by_the_name_in_the_apiservers_error() {
    let cluster = Cluster::start();
    cluster.create(CRDS, &crd("widgets", "example.com", &["v1"], None));
    cluster.plant_dead(
        "abandon",
        rule("apiextensions.k8s.io", "customresourcedefinitions", "DELETE"),
        false,
    );
    let delete = || {
        cluster.request(
            None,
            "DELETE",
            &format!("{CRDS}/widgets.example.com?dryRun=All"),
            &Value::Null,
        )
    };
    let entry = delete().message().split('"').nth(1).unwrap().to_owned();
    let (_, said) = cluster.said(&["rescue", &entry]);
    assert!(!delete().is_ok());
    let rule = said.split("add --allow ").nth(1).unwrap().split(' ').next().unwrap();
    cluster.run("admin", &["rescue", &entry, "--allow", rule]).success();
    delete().ok();
}

/// clastix/kamaji, issue 800.
#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn an_operator_gets_the_cluster_scoped_object_without_which_its_webhook_does_not_start() {
    let cluster = Cluster::start();
    let mut definition = crd("stores", "example.com", &["v1"], None);
    definition["spec"]["scope"] = "Cluster".into();
    cluster.create(CRDS, &definition);
    cluster.plant_dead("stores", rule("example.com", "stores", "CREATE"), true);
    let store =
        json!({"apiVersion": "example.com/v1", "kind": "Kstores", "metadata": {"name": "default"}});
    let sync = || {
        cluster.request(
            Some(("argocd", &[])),
            "POST",
            "/apis/example.com/v1/stores?dryRun=All",
            &store,
        )
    };
    wait_until("it is refused", || sync().message().contains("failed calling webhook"));
    let (_, said) = cluster.said(&["rescue", "--broken"]);
    assert_has(
        &said,
        &[
            "stay blocked while it is down: CREATE stores.example.com",
            "--allow resource=stores.example.com",
        ],
    );
    cluster
        .run("admin", &["rescue", "--broken", "--allow", "resource=stores.example.com"])
        .success();
    sync().ok();
}
