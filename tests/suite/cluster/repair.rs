//! `repair`. Real pods are restarted in `nodes/repair.rs`.

use serde_json::{Value, json};

use super::doctor::{CRDS, crd, flowed, routing_cluster, server};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::pki::{Ca, Issued, base64, days};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

const PODS: &str = "/api/v1/namespaces/hooks/pods";
const NAME: [&str; 1] = ["hook.hooks.svc"];

impl Cluster {
    /// Both kinds of configuration trust `ca`, for the pods of `namespace`.
    fn plant_callers(&self, port: u16, ca: &Ca, namespace: &str) -> Value {
        self.plant_service("hook", port.into());
        self.plant_workload("ReplicaSet", "hooks", "hook", true);
        let config =
            json!({"service": {"namespace": "hooks", "name": "hook"}, "caBundle": ca.base64()});
        let more = json!({"namespaceSelector": {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["shop", namespace]}]}});
        for kind in [MUTATING, VALIDATING] {
            self.configure(
                kind,
                "hook",
                &["a", "b"]
                    .map(|it| entry(&format!("{it}.example.com"), config.clone(), more.clone())),
            );
        }
        config
    }

    fn plant_replica(&self, name: &str, webhook: &Webhook, has_owner: bool) {
        self.plant_pod_with_secret(name, "tls", has_owner);
        self.plant_endpoint("hook", name, webhook.address, true);
    }

    fn plant_pod_with_secret(&self, name: &str, secret: &str, has_owner: bool) {
        let owners = Vec::from_iter(has_owner.then(|| json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "hook", "uid": "u", "controller": true})));
        let spec = json!({"containers": [{"name": "c", "image": "i"}], "volumes": [{"name": "tls", "secret": {"secretName": secret}}]});
        self.create(PODS, &json!({"metadata": {"name": name, "labels": {"app": "hook"}, "ownerReferences": owners}, "spec": spec}));
    }

    fn set_secret(&self, issued: &Issued, ca: Option<&Ca>) {
        self.set_named_secret("tls", issued, ca);
    }

    fn set_named_secret(&self, name: &str, issued: &Issued, ca: Option<&Ca>) {
        let path = "/api/v1/namespaces/hooks/secrets";
        self.request(None, "DELETE", &format!("{path}/{name}"), &Value::Null);
        let data = json!({"tls.crt": issued.certificate, "tls.key": issued.key, "ca.crt": ca.map(Ca::pem).unwrap_or_default()});
        self.create(path, &json!({"metadata": {"name": name}, "stringData": data}));
    }

    #[track_caller]
    fn repair(&self, flags: &[&str], code: i32, parts: &[&str]) -> String {
        let output = self.run("admin", &[&["repair", "hook"], flags].concat());
        assert_eq!(output.code, code, "{output:?}");
        assert_has(&flowed(&format!("{}{}", output.stdout, output.stderr)), parts);
        output.stdout
    }

    fn has_pod(&self, name: &str) -> bool {
        self.get(&format!("{PODS}/{name}")).is_ok()
    }
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_stale_bundle_gets_the_secrets_ca_everywhere_and_never_a_certificate_that_was_only_served() {
    let (cluster, webhook, old) = (routing_cluster(), server("hook"), Ca::new("old"));
    cluster.plant_replica("hook-0", &webhook, true);
    let config = cluster.plant_callers(webhook.address.port(), &old, "shop");
    cluster.create(CRDS, &crd("widgets", "example.com", &["v1"], Some(config.clone())));
    let api = json!({"group": "a.example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "service": config["service"], "caBundle": config["caBundle"]});
    cluster.create(
        "/apis/apiregistration.k8s.io/v1/apiservices",
        &json!({"metadata": {"name": "v1.a.example.com"}, "spec": api}),
    );
    cluster.patch(&format!("{VALIDATING}/hook"), &json!({"metadata": {"annotations": {"meta.helm.sh/release-name": "vendor", "cert-manager.io/inject-ca-from": "a/b"}}}));
    cluster.await_admission();
    let (before, served) = (cluster.versions(), &webhook.listener.certificate);

    cluster.repair(&["--yes"], 1, &["never trusted because it was served"]);
    let (other, expired) = (Ca::new("other"), old.0.issue(&NAME, days(-9, -1)).unwrap());
    for (issued, ca) in [(served, None), (served, Some(&other)), (&expired, Some(&old))] {
        cluster.set_secret(issued, ca);
        cluster.repair(&["--yes"], 1, &["no CA in the Secret tls"]);
    }
    cluster.set_secret(served, Some(&webhook.ca));
    cluster.repair(
        &["--dry-run"],
        0,
        &[
            "add the CA",
            "Helm release default/vendor would revert",
            "inject-ca-from=a/b would revert",
        ],
    );
    cluster.repair(&[], 2, &["no terminal", "--yes"]);
    cluster.run("admin", &["repair", "hok"]).failure(&["did you mean hook?"]);
    assert!(
        cluster.versions() == before
            && cluster.has_pod("hook-0")
            && !cluster.try_pod("shop", "p").is_ok()
    );

    let said = cluster.repair(&["--yes"], 0, &["Mended: the apiserver reaches and trusts"]);
    let key = served.key.lines().nth(1).unwrap();
    assert!(!said.contains(key) && !said.contains(&base64(&served.key)[40..80]));
    assert!(cluster.try_pod("shop", "p").is_ok() && cluster.has_pod("hook-0"));
    let bundles = || {
        let objects = "mutatingwebhookconfiguration/hook validatingwebhookconfiguration/hook crd/widgets.example.com apiservice/v1.a.example.com";
        let words = Vec::from_iter(
            ["get", "-o", "jsonpath={..caBundle}"].into_iter().chain(objects.split(' ')),
        );
        cluster.tool("kubectl", &words).success().stdout
    };
    assert_eq!(bundles(), vec![base64(old.pem() + &webhook.ca.pem()); 6].join(" "));
    assert_eq!(cluster.versions().len(), before.len());
    cluster.repair(&[], 0, &["Sound"]);

    said.lines()
        .map(str::trim)
        .filter(|it| it.starts_with("kubectl "))
        .for_each(|undo| cluster.paste(undo));
    assert_eq!(bundles(), vec![old.base64(); 6].join(" "));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn stale_pods_go_one_at_a_time_and_only_where_they_would_be_replaced() {
    let (cluster, ca, stale) =
        (routing_cluster(), Ca::new("new"), [(); 4].map(|()| server("hook")));
    for (at, webhook) in stale[..3].iter().enumerate() {
        cluster.plant_replica(&format!("hook-{at}"), webhook, at < 2);
    }
    let issued = ca.issue(&NAME);
    cluster.set_secret(&issued, Some(&ca));
    cluster.plant_callers(1, &ca, "hooks");
    cluster.await_admission();
    let left = || [0, 1, 2].map(|at| cluster.has_pod(&format!("hook-{at}")));
    cluster.repair(
        &["--yes"],
        1,
        &["a dry run of its replacement failed", "webhook-guard rescue hook", "it has no owner"],
    );
    assert_eq!(left(), [true; 3]);
    cluster.run("admin", &["rescue", "hook"]).success();

    // As a controller and a kubelet would, once that pod is gone.
    let replace = |pod: usize, name: &str, webhook: &Webhook| {
        let before = left();
        wait_until("a pod is deleted", || left() != before);
        assert_eq!(left().iter().filter(|it| **it).count(), 2 - pod);
        let gone = (0..3).find(|at| left()[*at] != before[*at]).unwrap();
        cluster.delete(&format!(
            "/apis/discovery.k8s.io/v1/namespaces/hooks/endpointslices/hook-{gone}"
        ));
        cluster.plant_replica(name, webhook, name == "good");
    };
    let good = server("hook");
    good.swap_certificate(&issued);
    for (at, (name, webhook, says)) in
        [("bad", &stale[3], "is not trusted either"), ("good", &good, "it has no owner")]
            .into_iter()
            .enumerate()
    {
        std::thread::scope(|scope| {
            scope.spawn(|| replace(at, name, webhook));
            cluster.repair(&["--yes"], 1, &[says]);
        });
    }
    assert_eq!(left(), [false, false, true]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_last_pod_is_kept_where_it_alone_admits_its_replacement() {
    let (cluster, mut stale, new) = (routing_cluster(), server("hook"), Ca::new("new"));
    cluster.plant_replica("hook-0", &stale, true);
    cluster.set_secret(&new.issue(&NAME), Some(&new));
    let mut config = cluster.plant_callers(stale.address.port(), &stale.ca, "hooks");
    config["caBundle"] = new.base64().into();
    cluster.create(CRDS, &crd("widgets", "example.com", &["v1"], Some(config)));
    cluster.await_admission();
    wait_until("the stale pod answers", || cluster.try_pod("hooks", "p").is_ok());
    cluster.repair(&["--yes"], 1, &["the last that answers for hook", "webhook-guard rescue hook"]);
    assert!(cluster.has_pod("hook-0"));
    stale.inject(Fault::Refused);
    cluster.repair(&["--dry-run"], 1, &["no endpoint showed a certificate"]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn no_pod_that_merely_has_the_services_labels_gets_its_ca_trusted() {
    let (cluster, webhook, intruder) = (routing_cluster(), server("hook"), server("hook"));
    cluster.plant_replica("hook-0", &webhook, true);
    cluster.plant_callers(webhook.address.port(), &webhook.ca, "shop");
    cluster.plant_pod_with_secret("pending", "theirs", true);
    cluster.set_named_secret("theirs", &intruder.listener.certificate, Some(&intruder.ca));
    cluster.await_admission();
    let before = cluster.versions();
    cluster.repair(&["--yes"], 0, &["Sound"]);

    // Nor does a newer certificate in its own Secret change a webhook that works.
    let next = Ca::new("next");
    cluster.set_secret(&next.issue(&NAME), Some(&next));
    cluster.repair(&["--yes"], 0, &["Sound"]);

    // Even once it serves, it is not believed beside a trusted pod that mounts another Secret.
    cluster.plant_endpoint("hook", "pending", intruder.address, true);
    cluster.repair(&["--yes"], 1, &["never trusted because it was served", "--secret"]);
    assert!(
        cluster.versions() == before && cluster.has_pod("hook-0") && cluster.has_pod("pending")
    );

    cluster
        .run("admin", &["repair", "hook", "--secret", "theirs"])
        .failure(&["namespace and name"]);
    cluster.repair(&["--secret", "hooks/absent"], 2, &["absent", "not found"]);
    cluster.repair(&["--yes", "--secret", "hooks/theirs"], 0, &["Mended"]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_pending_pods_secret_is_not_believed_while_the_webhook_is_broken_either() {
    let (cluster, webhook) = (routing_cluster(), server("hook"));
    cluster.plant_replica("hook-0", &webhook, true);
    cluster.plant_callers(webhook.address.port(), &Ca::new("old"), "shop");
    cluster.plant_pod_with_secret("pending", "theirs", true);
    cluster.set_named_secret("theirs", &webhook.listener.certificate, Some(&webhook.ca));
    let before = cluster.versions();
    cluster.repair(&["--yes"], 1, &["never trusted because it was served"]);
    assert_eq!(cluster.versions(), before);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_ca_that_no_pod_uses_yet_is_added_only_once_a_restarted_pod_does() {
    let (cluster, stale, fresh) = (routing_cluster(), server("hook"), server("hook"));
    cluster.plant_replica("hook-0", &stale, true);
    cluster.plant_callers(1, &Ca::new("older"), "shop");
    cluster.set_secret(&fresh.listener.certificate, Some(&fresh.ca));
    cluster.await_admission();
    let before = cluster.versions();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the pod is deleted", || !cluster.has_pod("hook-0"));
            assert_eq!(cluster.versions(), before);
            cluster.delete("/apis/discovery.k8s.io/v1/namespaces/hooks/endpointslices/hook-0");
            cluster.plant_replica("hook-1", &fresh, true);
        });
        cluster.repair(&["--yes"], 0, &["once a new pod serves what it signed", "Mended"]);
    });
    assert!(cluster.try_pod("shop", "p").is_ok());
}

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn the_vendors_next_upgrade_by_server_side_apply_works_and_each_write_has_our_name() {
    let (cluster, webhook) = (routing_cluster(), server("hook"));
    cluster.plant_service("hook", webhook.address.port().into());
    cluster.plant_replica("hook-0", &webhook, true);
    cluster.set_secret(&webhook.listener.certificate, Some(&webhook.ca));
    let upgrade = |ca: &Ca| {
        let config =
            json!({"service": {"namespace": "hooks", "name": "hook"}, "caBundle": ca.base64()});
        let mut conversion = crd("widgets", "example.com", &["v1"], Some(config.clone()));
        conversion["apiVersion"] = "apiextensions.k8s.io/v1".into();
        conversion["kind"] = "CustomResourceDefinition".into();
        let webhooks = [entry("a.b.c", config, json!({}))];
        let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "hook"}, "webhooks": webhooks});
        std::fs::create_dir_all(cluster.folder.path("vendor/templates")).unwrap();
        cluster.folder.write("vendor/Chart.yaml", "{apiVersion: v2, name: vendor, version: 1.0.0}");
        cluster.folder.write("vendor/templates/hook.yaml", object.to_string());
        cluster.folder.write("vendor/templates/crd.yaml", conversion.to_string());
        cluster
            .tool("helm", &["upgrade", "--install", "vendor", &cluster.folder.path("vendor")])
            .success();
    };
    upgrade(&Ca::new("old"));
    cluster.run("admin", &["rescue", "hook"]).success();
    cluster.repair(&["--yes"], 0, &["Mended"]);
    for path in [VALIDATING, CRDS, "/api/v1/namespaces/kube-system/configmaps"] {
        assert!(!cluster.get(path).text().contains(r#""manager":"unknown""#), "{path}");
    }
    let next = Ca::new("next");
    upgrade(&next);
    let live = cluster.configuration(VALIDATING, "hook").unwrap();
    assert_eq!(live["webhooks"][0]["clientConfig"]["caBundle"], next.base64());
}
