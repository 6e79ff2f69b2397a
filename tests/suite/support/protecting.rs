//! A guard with a `cluster` section, running with the documented RBAC and nothing more.

use serde_json::{Value, json};

use super::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use super::client::Reply;
use super::guard::{Guard, Setup};
use super::webhook::Webhook;
use super::{wait_for, wait_until};

pub const REPLICA_SET_CONTROLLER: &str = "system:serviceaccount:kube-system:replicaset-controller";
pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
pub const CANARY: &str = "0--webhook-guard-canary";

impl Cluster {
    /// Grants the user `guard` what docs/rbac.yaml lists, for these configurations.
    pub fn grant_documented_rbac(&self, names: &[&str]) {
        let list = |suffix: &str| {
            json!(names.iter().map(|name| format!("{name}{suffix}")).collect::<Vec<_>>())
                .to_string()
        };
        let text = include_str!("../../../docs/rbac.yaml")
            .replace("[my-webhook]", &list(""))
            .replace("[my-webhook--guard]", &list("--guard"));
        for role in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
            self.grant("guard", &role);
        }
    }

    /// Grants the user `guard` what the chart would with these values, and returns the chart's config.
    pub fn grant_chart_rbac(&self, set: &str) -> Value {
        let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/webhook-guard");
        let args =
            ["template", "webhook-guard", chart, "-n", "kube-system", "--no-hooks", "--set", set];
        let all = serde_saphyr::from_multiple::<Value>(&self.tool("helm", &args).success().stdout)
            .unwrap();
        let roles = all.iter().filter(|it| it["kind"] == "Role" || it["kind"] == "ClusterRole");
        roles.for_each(|role| self.grant("guard", role));
        serde_saphyr::from_str(
            all.iter().find_map(|it| it["data"]["config.yaml"].as_str()).unwrap(),
        )
        .unwrap()
    }

    /// Creates a Role or ClusterRole, and binds `user` to it.
    pub fn grant(&self, user: &str, role: &Value) {
        let (kind, metadata) = (role["kind"].as_str().unwrap(), &role["metadata"]);
        let place = metadata["namespace"]
            .as_str()
            .map(|namespace| format!("/namespaces/{namespace}"))
            .unwrap_or_default();
        let path = format!("/apis/rbac.authorization.k8s.io/v1{place}/{}", kind.to_lowercase());
        self.create(&format!("{path}s"), role);
        let binding = json!({"metadata": metadata, "roleRef": {"kind": kind, "name": metadata["name"]}, "subjects": [{"kind": "User", "name": user}]});
        self.create(&format!("{path}bindings"), &binding);
    }

    /// A ClusterRoleBinding for this service account, as a CNI's manifest has one.
    pub fn bind_account(&self, namespace: &str, account: &str) {
        let role = json!({"kind": "ClusterRole", "name": "system:node"});
        let subject = json!({"kind": "ServiceAccount", "namespace": namespace, "name": account});
        let binding = json!({"metadata": {"name": format!("{namespace}.{account}")}, "roleRef": role, "subjects": [subject]});
        self.create(BINDINGS, &binding);
    }

    /// With the chart's default values and rights.
    pub fn default_guard(&self) -> Setup {
        Setup::from_chart(self, &self.grant_chart_rbac("logLevel=info"))
    }

    /// Applies the chart with its defaults, and starts its two replicas as its service account, on loopback.
    pub fn default_install(&self) -> [Guard; 2] {
        let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/webhook-guard");
        let args = ["template", "webhook-guard", chart, "-n", "kube-system", "--no-hooks"];
        let manifests = self.folder.write("chart.yaml", self.tool("helm", &args).success().stdout);
        self.tool("kubectl", &["apply", "-f", &manifests]).success();
        let map = self.get("/api/v1/namespaces/kube-system/configmaps/webhook-guard").ok().json();
        let config: Value =
            serde_saphyr::from_str(map["data"]["config.yaml"].as_str().unwrap()).unwrap();
        let setup = || {
            let mut setup = Setup::from_chart(self, &config);
            setup.args[1] = self.kubeconfig_of_account("webhook-guard");
            setup.log_level = "info";
            setup
        };
        let first = setup().start();
        let second = setup().replica_of(&first).start();
        [first, second]
    }

    /// Removes every match condition, as an owner does that writes its own manifest again.
    pub fn strip_conditions(&self, kind: &str, name: &str) {
        let mut entries = self.configuration(kind, name).unwrap()["webhooks"].take();
        entries
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|entry| entry["matchConditions"] = json!([]));
        self.patch(&format!("{kind}/{name}"), &json!({"webhooks": entries}));
    }

    /// Fights the guard until its policy keeps the condition.
    pub fn contest(&self, kind: &str, name: &str) {
        wait_until("a rewrite changes nothing", || {
            let before = wait_for("the condition is there", || {
                self.configuration(kind, name)
                    .filter(|it| it["webhooks"][0]["matchConditions"].is_array())
            });
            self.strip_conditions(kind, name);
            self.configuration(kind, name).unwrap()["metadata"]["generation"]
                == before["metadata"]["generation"]
        });
    }

    /// A mutating and a validating configuration named `name`, as a vendor would ship them.
    pub fn install(&self, name: &str, webhook: &Webhook, more: &Value) {
        let entry_name = format!("{name}.example.com");
        self.configure(
            MUTATING,
            name,
            &[entry(&entry_name, webhook.client_config("/mutate"), more.clone())],
        );
        self.configure(
            VALIDATING,
            name,
            &[entry(&entry_name, webhook.client_config("/validate"), more.clone())],
        );
    }

    /// An Event such as a controller writes when the apiserver fails to call that entry.
    pub fn forge_failed_call(&self, namespace: &str, entry: &str) {
        let message = format!("Error creating: failed calling webhook \"{entry}\": forged");
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let event = json!({"metadata": {"generateName": "e"}, "involvedObject": {"namespace": namespace}, "reason": "FailedCreate", "message": message, "lastTimestamp": now});
        self.create(&format!("/api/v1/namespaces/{namespace}/events"), &event);
    }

    /// The stage in the stored state of this configuration's twin.
    pub fn stage(&self, kind: &str, name: &str) -> Option<String> {
        let twin = self.configuration(kind, &format!("{name}--guard"))?;
        let record: Value =
            serde_json::from_str(twin["metadata"]["annotations"]["webhook-guard/twin"].as_str()?)
                .ok()?;
        record["stage"].as_str().map(str::to_owned)
    }

    /// Whether its twin calls the guard for this entry.
    pub fn is_proxied(&self, kind: &str, name: &str, entry: &str) -> bool {
        let twin = self.configuration(kind, &format!("{name}--guard")).unwrap_or_default();
        let mut parts = twin["webhooks"].as_array().into_iter().flatten();
        parts.any(|part| {
            part["name"].as_str().unwrap().ends_with(entry)
                && part["clientConfig"].to_string().contains("/twin/")
        })
    }

    /// A dry run by the ReplicaSet controller.
    #[track_caller]
    pub fn try_controllers_pod(&self, namespace: &str, name: &str) -> Reply {
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
        self.request(
            Some((REPLICA_SET_CONTROLLER, &[])),
            "POST",
            &path,
            &super::apiserver::pod(name),
        )
    }

    pub fn configuration(&self, kind: &str, name: &str) -> Option<Value> {
        Some(self.get(&format!("{kind}/{name}")))
            .filter(|reply| reply.status != 404)
            .map(|reply| reply.ok().json())
    }

    /// The guard's condition, or a rendered one, on a configuration's first entry.
    pub fn condition(&self, kind: &str, name: &str) -> Option<String> {
        let conditions = self.configuration(kind, name)?["webhooks"][0]["matchConditions"].take();
        let ours = conditions
            .as_array()?
            .iter()
            .find(|it| it["name"].as_str().unwrap().starts_with("webhook-guard"))?;
        ours["expression"].as_str().map(str::to_owned)
    }

    /// Every webhook configuration's name and version: equal only if nothing was written in between.
    pub fn versions(&self) -> Vec<String> {
        let items = |kind| self.get(kind).ok().json()["items"].as_array().unwrap().clone();
        let version = |item: Value| {
            format!(
                "{}@{}",
                item["metadata"]["name"].as_str().unwrap(),
                item["metadata"]["resourceVersion"].as_str().unwrap()
            )
        };
        [MUTATING, VALIDATING].into_iter().flat_map(items).map(version).collect()
    }

    /// Waits until the apiserver has seen every earlier write of a configuration. Its watch is in
    /// order, so it has once a new one takes effect.
    pub fn await_admission(&self) {
        let rules = json!([{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["podtemplates"], "operations": ["CREATE"]}]);
        let template =
            json!({"metadata": {"name": "marker"}, "template": super::apiserver::pod("marker")});
        for kind in [MUTATING, VALIDATING] {
            // It sorts first, so no dead webhook of its own kind is called ahead of it.
            let name = format!("00-marker-{}", fastrand::u32(..));
            let selector = json!({"matchLabels": {"marker": name}});
            let dead = entry(
                &format!("{name}.webhook-guard.test"),
                json!({"url": "https://127.0.0.1:1"}),
                json!({"rules": rules, "objectSelector": selector}),
            );
            // It poses as another guard's witness. Otherwise the guard under test would discover a
            // dead webhook, and react to it.
            let metadata = json!({"name": name, "annotations": {"webhook-guard/witness": "{}"}});
            self.create(kind, &json!({"metadata": metadata, "webhooks": [dead]}));
            let mut template = template.clone();
            template["metadata"]["labels"] = json!({"marker": name});
            let path = "/api/v1/namespaces/kube-system/podtemplates?dryRun=All";
            wait_until("the apiserver calls the marker", || {
                let refusal = self.request(None, "POST", path, &template).message();
                refusal.contains(&format!("failed calling webhook \"{name}.webhook-guard.test\""))
            });
            self.delete(&format!("{kind}/{name}"));
        }
    }
}

impl Setup {
    /// Protects each of `names` in `mode`, and is reached on loopback.
    pub fn protecting(cluster: &Cluster, names: &[&str], mode: &str) -> Self {
        let setup = Self::new().kubeconfig(&cluster.kubeconfig("guard"));
        let protect: Vec<_> = names
            .iter()
            .map(|name| json!({"name": name, "mode": mode, "probe": {"interval": "300ms"}}))
            .collect();
        let advertise = json!({"url": format!("https://{}", setup.listen)});
        setup.with(json!({"cluster": {"namespace": "kube-system", "advertise": advertise, "protect": protect}}))
    }

    /// With the chart's `cluster` section, reached on loopback.
    pub fn from_chart(cluster: &Cluster, config: &Value) -> Self {
        let mut setup = Self::new().kubeconfig(&cluster.kubeconfig("guard"));
        setup.config["cluster"] = config["cluster"].clone();
        if let Some(advertise) = setup.config["cluster"].get_mut("advertise") {
            *advertise = json!({"url": format!("https://{}", setup.listen)});
        }
        setup.with(json!({"reusePort": true}))
    }

    /// Reached as the chart's guard is. `inline` needs that where the webhook has a Service.
    pub fn behind_a_service(mut self, cluster: &Cluster) -> Self {
        let port = self.listen.port();
        let service =
            json!({"metadata": {"name": "webhook-guard"}, "spec": {"ports": [{"port": port}]}});
        let service = cluster.create("/api/v1/namespaces/kube-system/services", &service);
        self.listen.set_ip(service["spec"]["clusterIP"].as_str().unwrap().parse().unwrap());
        self.config["listen"] = json!(self.listen);
        self.config["cluster"]["advertise"] = json!({"service": "webhook-guard", "port": port});
        self
    }

    /// Another replica behind the same address.
    pub fn replica_of(self, first: &Guard) -> Self {
        let mut replica = self.with(json!({"listen": first.listen, "reusePort": true}));
        replica.config["cluster"]["advertise"] = first.config["cluster"]["advertise"].clone();
        replica.listen = first.listen;
        replica
    }
}

impl Guard {
    /// A state can come before its final reason, as when the guard takes over a rescue.
    #[track_caller]
    pub fn await_reason(&self, state: &str, parts: &[&str]) {
        wait_until(&format!("it is {state}, with {parts:?} in the reason"), || {
            let why = self.await_state(state);
            parts.iter().all(|part| why.contains(part))
        });
    }

    /// Waits until every listed configuration that has entries is in `state`, and returns why the first is.
    #[track_caller]
    pub fn await_state(&self, state: &str) -> String {
        wait_for(&format!("the state is {state}"), || {
            let all =
                self.admin.send("GET", "/status", &[], "").ok()?.json()["cluster"]["protection"]
                    .take();
            let has_entries = |it: &&Value| !it["why"].to_string().contains("no entries");
            let all = Vec::from_iter(all.as_array()?.iter().filter(has_entries));
            let why = all.first()?["why"].as_str().map(str::to_owned);
            why.filter(|_| all.iter().all(|protection| protection["state"] == state))
        })
    }
}

/// A cluster whose `hook` is protected in `mode`.
pub fn protected(mode: &str, more: &Value) -> (Cluster, Webhook, Guard) {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, more);
    let guard =
        Setup::protecting(&cluster, &["hook"], mode).with(json!({"reusePort": true})).start();
    guard.await_state("protected");
    cluster.await_admission();
    (cluster, webhook, guard)
}
