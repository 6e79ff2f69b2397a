//! Three real outages. Each must be clear from the text alone, and its cure must work as pasted.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    API_SERVICES, CRDS, Report, commands, crd, flowed, plant_api, routing_cluster, rule, server,
    service_config,
};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::webhook::{Answer, Fault, Webhook};
use crate::support::{assert_has, free_address, wait_for, wait_until};

fn text(cluster: &Cluster) -> String {
    let output = cluster.run("admin", &["doctor", "--timeout", "30s"]);
    assert_eq!(output.code, 1, "{output:?}");
    let is_command = |line: &str| line.contains(" --kubeconfig ");
    assert!(
        output.stdout.lines().all(|l| l.chars().count() <= 100 || is_command(l)),
        "{}",
        output.stdout
    );
    output.stdout
}

fn refusal(cluster: &Cluster, namespace: &str, pod: &str, part: &str) -> String {
    wait_for("the pod is refused", || {
        Some(cluster.try_pod(namespace, pod))
            .filter(|r| !r.is_ok())
            .map(|r| r.message())
            .filter(|m| m.contains(part))
    })
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn gmsa_a_regenerated_ca_keeps_the_cni_off_a_new_node() {
    const NAME: &str = "windows-gmsa-webhook";
    let cluster = routing_cluster();
    let mut webhook = cluster.plant_server("gmsa");
    webhook.inject(Fault::RegeneratedCa);
    for (name, taints) in [
        ("new-1", json!([])),
        ("old-1", json!([])),
        ("windows-1", json!([{"key": "os", "effect": "NoSchedule"}])),
    ] {
        let ready =
            json!({"type": "Ready", "status": "False", "message": "cni plugin not initialized"});
        let node = json!({"metadata": {"name": name}, "spec": {"taints": taints}, "status": {"conditions": [ready]}});
        cluster.create("/api/v1/nodes", &node);
    }
    let agent = json!({"metadata": {"name": "agent", "labels": {"app": "antrea-agent"}}, "spec": {"nodeName": "old-1", "containers": [{"name": "c", "image": "i"}]}});
    cluster.create("/api/v1/namespaces/kube-system/pods", &agent);
    cluster.plant_workload("DaemonSet", "kube-system", "antrea-agent", false);
    cluster.plant_workload("DaemonSet", "kube-system", "kube-proxy", true);
    cluster.plant_workload("ReplicaSet", "shop", "tenant", false);
    for kind in [MUTATING, VALIDATING] {
        let config = service_config("gmsa", &webhook);
        cluster.configure(
            kind,
            NAME,
            &[entry("admission-webhook.windows-gmsa.sigs.k8s.io", config, json!({}))],
        );
    }
    let said = refusal(&cluster, "kube-system", "p", "unknown authority");

    // A webhook on everything blocks events too, so none is needed.
    Report::of(&cluster, "admin", &[]).assert_says(
        "workload-blocked",
        NAME,
        &["antrea-agent lacks pods"],
    );
    for (kind, namespace, name) in [
        ("DaemonSet", "kube-system", "antrea-agent"),
        ("DaemonSet", "kube-system", "kube-proxy"),
        ("ReplicaSet", "shop", "tenant"),
    ] {
        cluster.plant_refusal(kind, namespace, name, &said, Timestamp::now());
    }
    let text = flowed(&text(&cluster));
    assert!(
        text.starts_with(&format!(
            "ERROR certificate-untrusted: MutatingWebhookConfiguration {NAME}"
        ))
    );
    assert_has(
        &text,
        &[
            "a CA of the same name",
            "but with a different key",
            "workload-blocked, caused by the certificate-untrusted above",
            "refusing the pods of DaemonSet kube-system/antrea-agent.",
            "node new-1 (NotReady: cni plugin not initialized)",
        ],
    );
    assert!(
        ["kube-proxy", "shop/tenant", "old-1", "windows-1"].iter().all(|miss| !text.contains(miss))
    );

    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "error certificate-untrusted windows-gmsa-webhook",
        "error workload-blocked windows-gmsa-webhook",
        "warning blocks-itself windows-gmsa-webhook",
        "warning blocks-critical windows-gmsa-webhook",
    ]);
    cluster.paste(&commands(report.finding("workload-blocked", NAME))[0]);
    cluster.paste(&commands(report.finding("certificate-untrusted", NAME))[0]);
    wait_until("the CNI's pod is admitted", || cluster.try_pod("kube-system", "p").is_ok());
    assert!(!cluster.try_pod("shop", "p").is_ok());
    Report::of(&cluster, "admin", &[]).assert_is(&[
        "error certificate-untrusted windows-gmsa-webhook",
        "warning twin-stale windows-gmsa-webhook",
    ]);

    // A healthy webhook blocks too, by denying. An old complaint, or one about a quota, is no sign of that.
    let policy = Webhook::start();
    cluster.configure(
        VALIDATING,
        "policy",
        &[entry(
            "policy.example.com",
            policy.client_config("/"),
            json!({"failurePolicy": "Ignore"}),
        )],
    );
    let denial = refusal(&cluster, "kube-system", "deny", "denied the request");
    let long_ago = Timestamp::now() - SignedDuration::from_mins(50);
    for (name, said, at) in [
        ("coredns", &*denial, Timestamp::now()),
        ("earlier", &denial, long_ago),
        ("over-quota", "exceeded quota", Timestamp::now()),
    ] {
        cluster.plant_workload("ReplicaSet", "kube-system", name, false);
        cluster.plant_refusal("ReplicaSet", "kube-system", name, said, at);
    }
    Report::of(&cluster, "admin", &[]).assert_says(
        "workload-blocked",
        "policy",
        &["pods of ReplicaSet kube-system/coredns.", "the policy says no"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn openshift_a_target_port_misses_the_container() {
    let (cluster, webhook) = (routing_cluster(), server("nodes"));
    cluster.plant_service("nodes", 8444.into());
    cluster.plant_pod("nodes", "nodes-0", json!([{"containerPort": 8443}]));
    cluster.plant_endpoint("nodes", "nodes-0", free_address(), true);
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    let on_nodes =
        entry("nodes.example.com", service_config("nodes", &webhook), rule("", "nodes", "UPDATE"));
    cluster.configure(VALIDATING, "node-validation", &[on_nodes]);
    wait_until("node updates are refused", || {
        let reply = cluster.as_kubelet(
            "PATCH",
            "/api/v1/nodes/n1?dryRun=All",
            &json!({"metadata": {"labels": {"a": "b"}}}),
        );
        reply.text().contains("connection refused")
    });

    let text = flowed(&text(&cluster));
    assert!(
        text.starts_with("ERROR port-mismatch: ValidatingWebhookConfiguration node-validation")
    );
    assert_has(&text, &["to targetPort 8444, but its pods declare 8443", "such as UPDATE nodes"]);
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_is(&[
        "error port-mismatch node-validation",
        "warning blocks-critical node-validation",
    ]);
    cluster.paste(&commands(report.finding("port-mismatch", "node-validation"))[1]);
    assert_eq!(
        cluster.get("/api/v1/namespaces/hooks/services/nodes").json()["spec"]["ports"][0]["targetPort"],
        8443
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn antrea_obsolete_apis_break_discovery_and_come_back_when_deleted() {
    const OBSOLETE: [&str; 2] =
        ["v1beta1.system.antrea.tanzu.vmware.com", "v1alpha1.stats.antrea.tanzu.vmware.com"];
    const SETS: &str = "/apis/addons.cluster.x-k8s.io/v1beta1/namespaces/shop/clusterresourcesets";
    let cluster = routing_cluster();
    let antrea = cluster.plant_server("antrea");
    antrea.answer(|seen| {
        Answer::body(if seen.uri.path().contains("antrea.io") { 200 } else { 404 }, "{}")
    });
    cluster
        .create(CRDS, &crd("clusterresourcesets", "addons.cluster.x-k8s.io", &["v1beta1"], None));
    wait_until("the CRD is served", || cluster.get(SETS).is_ok());
    let plant_set = |name: &str, kind: &str| {
        let spec = json!({"resources": [{"kind": kind, "name": name}]});
        cluster.create(SETS, &json!({"apiVersion": "addons.cluster.x-k8s.io/v1beta1", "kind": "ClusterResourceSet", "metadata": {"name": name}, "spec": spec}));
    };
    plant_api(&cluster, "v1beta1.system.antrea.io", "antrea", json!({}), "Passed");
    Report::of(&cluster, "admin", &[]).assert_is(&[]);

    let label = |key: &str, value: &str| json!({"labels": {key: value}});
    let owner = json!({"ownerReferences": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": "adapter", "uid": "1"}]});
    let managed: [(&str, Value, &str); 6] = [
        ("v1.kapp.test", label("kapp.k14s.io/app", "1650"), "kapp (app label 1650) will restore"),
        (
            "v1.helm.test",
            json!({"annotations": {"meta.helm.sh/release-name": "metrics", "meta.helm.sh/release-namespace": "ops"}}),
            "Helm release ops/metrics will restore",
        ),
        (
            "v1.argo.test",
            json!({"annotations": {"argocd.argoproj.io/tracking-id": "addons:apiregistration.k8s.io/APIService:/x"}}),
            "Argo CD application addons will restore",
        ),
        ("v1.flux.test", label("kustomize.toolkit.fluxcd.io/name", "infra"), "Flux Kustomization"),
        ("v1.owned.test", owner, "Deployment adapter, will restore"),
        ("v1.plain.test", json!({}), "Nothing here marks it as managed"),
    ];
    managed.iter().for_each(|(name, metadata, _)| {
        plant_api(&cluster, name, "gone", metadata.clone(), "ServiceNotFound")
    });
    let report = Report::of(&cluster, "admin", &[]);
    for (name, _, restorer) in &managed {
        report.assert_says(
            "apiservice-unavailable",
            name,
            &[restorer, "hooks/gone does not exist", "APIService"],
        );
        cluster.delete(&format!("{API_SERVICES}/{name}"));
    }

    OBSOLETE
        .iter()
        .for_each(|name| plant_api(&cluster, name, "antrea", json!({}), "FailedDiscoveryCheck"));
    wait_until("the apiserver has seen the 404s", || {
        cluster.get(API_SERVICES).text().matches(": 404\"").count() == 2
    });
    plant_set("storage", "Secret");
    plant_set("antrea-old", "Secret");
    let report = Report::of(&cluster, "admin", &[]);
    report.assert_says(
        "apiservice-unavailable",
        OBSOLETE[0],
        &["ClusterResourceSet shop/antrea-old may restore", "Secret antrea-old"],
    );
    assert!(!report.json.to_string().contains("storage"));

    plant_set("addons", "ConfigMap");
    let data =
        OBSOLETE.map(|name| format!("kind: APIService\nmetadata:\n  name: {name}\n")).join("---\n");
    cluster.create(
        "/api/v1/namespaces/shop/configmaps",
        &json!({"metadata": {"name": "addons"}, "data": {"a.yaml": data}}),
    );
    let text = flowed(&text(&cluster));
    assert_has(
        &text,
        &[
            OBSOLETE[0],
            OBSOLETE[1],
            "breaks discovery",
            "is obsolete",
            "ClusterResourceSet shop/addons will restore it",
        ],
    );
    assert_eq!(text.matches("ERROR").count(), 1);

    let report = Report::of(&cluster, "admin", &[]);
    commands(report.finding("apiservice-unavailable", OBSOLETE[0]))
        .iter()
        .for_each(|command| cluster.paste(command));
    assert_eq!(cluster.get(&format!("{SETS}/addons")).status, 404);
    Report::of(&cluster, "admin", &[]).assert_is(&[]);
}
