//! One test's cluster, and the requests that it sends there.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use super::Folder;
use super::client::{Client, Reply};
use super::control_plane::{ControlPlane, Sibling};
use super::guard::{self, Output, merge};
use super::pki::{Ca, base64};

/// A group that may do anything, and that no rule knows as administrators.
pub const ALL_RIGHTS: &str = "all-rights";
pub const MUTATING_POLICIES: &str =
    "/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicies";
pub const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
pub const VALIDATING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

pub struct Cluster {
    plane: Option<ControlPlane>,
    pub folder: Folder,
    pub address: SocketAddr,
    pub ca: Ca,
    client: Client,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.plane.take().unwrap().give_back();
    }
}

impl Cluster {
    /// With the tenant's namespace `shop`, and nothing else of any test's.
    pub fn start() -> Self {
        Self::start_with_flags(&[])
    }

    /// As [`Self::start`], on an apiserver that tests with the same flags take turns on.
    pub fn start_with_flags(flags: &[&str]) -> Self {
        let (plane, was_used) = ControlPlane::borrow(flags);
        let cluster = Self::on(plane, Folder::new());
        if was_used {
            cluster.await_admission();
            // The last test's guard may have had a write under way when it was killed.
            assert!(cluster.plane.as_ref().unwrap().wipe());
        }
        cluster.furnished()
    }

    /// As [`Self::start`], on an apiserver of its own.
    pub fn with(program: &str, more_flags: impl FnOnce(&Folder) -> Vec<String>) -> Self {
        let folder = Folder::new();
        let cluster = Self::on(ControlPlane::start(program, more_flags(&folder)), folder);
        cluster.furnished()
    }

    /// One that serves MutatingAdmissionPolicy. `None` under `make test-1.30`.
    pub fn with_mutating_policies() -> Option<Self> {
        let version = Output::of(Command::new("kube-apiserver").arg("--version")).stdout;
        let flags = [
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ];
        (!version.contains("v1.30."))
            .then(|| Self::with("kube-apiserver", |_| flags.map(String::from).into()))
    }

    fn furnished(self) -> Self {
        // doctor reads these counters, and they know an entry only by its name.
        self.request(None, "DELETE", "/metrics", &Value::Null).ok();
        self.namespace("shop");
        let name = format!("{ALL_RIGHTS}-{}", fastrand::u32(..));
        let role = json!({"kind": "ClusterRole", "name": "cluster-admin"});
        let subjects = json!([{"kind": "Group", "name": ALL_RIGHTS}]);
        let binding = json!({"metadata": {"name": name}, "roleRef": role, "subjects": subjects});
        self.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding);
        let review = json!({"spec": {"groups": [ALL_RIGHTS], "resourceAttributes": {"verb": "x"}}});
        super::wait_until("that binding is in force", || {
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            self.request(None, "POST", path, &review).text().contains(&name)
        });
        self
    }

    fn on(plane: ControlPlane, folder: Folder) -> Self {
        let (address, ca) = (plane.address, plane.ca.clone());
        Self { plane: Some(plane), folder, address, client: Client::tls(address, &ca.pem()), ca }
    }

    pub fn second_apiserver(&self, flags: &[&str], lag: std::time::Duration) -> Sibling {
        self.plane.as_ref().unwrap().sibling(flags, lag)
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn cpu_time(&self) -> std::time::Duration {
        self.plane.as_ref().unwrap().apiserver.as_ref().unwrap().cpu_time()
    }

    pub fn stop(&mut self) {
        self.plane.as_mut().unwrap().stop();
    }

    pub fn resume(&mut self) {
        self.plane.as_mut().unwrap().resume();
        self.client = Client::tls(self.address, &self.ca.pem());
    }

    /// `STOP` or `CONT`.
    pub fn signal(&self, name: &str) {
        self.plane.as_ref().unwrap().apiserver.as_ref().unwrap().signal(name);
    }

    /// The path of a kubeconfig for this service account in kube-system.
    pub fn kubeconfig_of_account(&self, account: &str) -> String {
        let path = format!("/api/v1/namespaces/kube-system/serviceaccounts/{account}/token");
        self.kubeconfig(
            self.create(&path, &json!({"spec": {}}))["status"]["token"].as_str().unwrap(),
        )
    }

    /// The path of a kubeconfig for `admin`, `guard`, `operator` or `nobody`.
    pub fn kubeconfig(&self, user: &str) -> String {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{}", self.address), "certificate-authority-data": base64(self.ca.pem())}}],
            "users": [{"name": user, "user": {"token": user}}],
        });
        self.folder
            .write(&format!("{user:.10}-{}.kubeconfig", fastrand::u32(..)), config.to_string())
    }

    /// Runs one of the guard's commands against this cluster.
    pub fn run(&self, user: &str, args: &[&str]) -> Output {
        guard::run(&[args, &["--kubeconfig", &self.kubeconfig(user)]].concat())
    }

    /// Runs kubectl or helm as the administrator.
    pub fn tool(&self, program: &str, args: &[&str]) -> Output {
        let mut command = Command::new(program);
        Output::of(
            command
                .args(args)
                .current_dir(self.folder.root())
                .env("KUBECONFIG", self.kubeconfig("admin"))
                .env("HOME", self.folder.root()),
        )
    }

    /// As `user` in `groups`, who may then do anything, or else as the administrator.
    #[track_caller]
    pub fn request(
        &self,
        user: Option<(&str, &[&str])>,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Reply {
        let content_type = match method {
            "PATCH" if body.is_array() => "application/json-patch+json",
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let mut headers = vec![("authorization", "Bearer admin"), ("content-type", content_type)];
        if let Some((user, groups)) = user {
            headers.push(("impersonate-user", user));
            headers.extend(
                groups.iter().chain(&[ALL_RIGHTS]).map(|group| ("impersonate-group", *group)),
            );
        }
        self.client
            .send(
                method,
                path,
                &headers,
                if body.is_null() { String::new() } else { body.to_string() },
            )
            .unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.request(None, "GET", path, &Value::Null)
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.request(None, "POST", path, object).ok().json()
    }

    /// A merge patch, or a JSON patch where it is a list.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.request(None, "PATCH", path, patch).ok().json()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request(None, "DELETE", path, &Value::Null).ok();
    }

    /// For what validation would refuse or rewrite, such as an endpoint on loopback.
    #[track_caller]
    pub fn put_in_etcd(&self, key: &str, object: &Value) {
        let put = json!({"key": base64(key), "value": base64(object.to_string())});
        self.plane.as_ref().unwrap().etcd("put", put);
    }

    /// How many it has stored by server-side apply, by its own count.
    pub fn applies_of_config_maps(&self) -> u64 {
        self.counter(&[
            "apiserver_request_total{code=\"20",
            "dry_run=\"\"",
            "\"configmaps\"",
            "\"APPLY\"",
        ])
    }

    /// The sum of the apiserver's series that have all of these parts.
    pub fn counter(&self, parts: &[&str]) -> u64 {
        let metrics = self.get("/metrics").text();
        let series = metrics.lines().filter(|it| parts.iter().all(|part| it.contains(part)));
        series.map(|it| it.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// Under `make test-1.30`.
    pub fn is_1_30(&self) -> bool {
        self.get("/version").json()["minor"] == "30"
    }

    pub fn namespace(&self, name: &str) {
        self.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    }

    /// Creates a webhook configuration. The apiserver learns of it a moment later.
    #[track_caller]
    pub fn configure(&self, kind: &str, name: &str, entries: &[Value]) -> Value {
        self.create(kind, &json!({"metadata": {"name": name}, "webhooks": entries}))
    }

    /// A dry run, which passes through admission like any other write.
    #[track_caller]
    pub fn try_pod(&self, namespace: &str, name: &str) -> Reply {
        self.request(
            None,
            "POST",
            &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"),
            &pod(name),
        )
    }

    #[track_caller]
    /// A dry run, as an administrator's `kubectl drain` makes it.
    pub fn try_eviction(&self, namespace: &str, name: &str) -> Reply {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction?dryRun=All");
        self.request(None, "POST", &path, &eviction)
    }

    pub fn create_pod(&self, namespace: &str, name: &str) -> Reply {
        self.request(None, "POST", &format!("/api/v1/namespaces/{namespace}/pods"), &pod(name))
    }

    #[track_caller]
    pub fn as_kubelet(&self, method: &str, path: &str, body: &Value) -> Reply {
        self.request(Some(("system:node:n1", &["system:nodes"])), method, path, body)
    }
}

/// With these, the apiserver presents that user's credentials to every webhook.
pub fn flags_presenting(user: &Value, folder: &Folder) -> Vec<String> {
    let kubeconfig =
        json!({"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]});
    let configuration = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "WebhookAdmissionConfiguration", "kubeConfigFile": folder.write("users", kubeconfig.to_string())});
    let plugins = ["MutatingAdmissionWebhook", "ValidatingAdmissionWebhook"]
        .map(|name| json!({"name": name, "configuration": configuration}));
    let file = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
    vec![format!("--admission-control-config-file={}", folder.write("admission", file.to_string()))]
}

/// A fail-closed entry on the creation of pods, with `more` merged over it.
pub fn entry(name: &str, client_config: Value, more: Value) -> Value {
    let mut entry = json!({
        "name": name,
        "clientConfig": client_config,
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    merge(&mut entry, more);
    entry
}

/// For [`entry`]: every write of everything.
pub fn everything() -> Value {
    json!({"rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"], "operations": ["*"]}]})
}

/// It holds `SECRET-BODY`, which no trace may show.
pub fn pod(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [{"name": "c", "image": "SECRET-BODY"}]}})
}
