//! `doctor`. Each cluster gets many faults and near misses, and the findings must be exactly those.

mod apiserver;
mod backends;
mod hardships;
mod incidents;
mod manifests;
mod protection;
mod scope;

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, entry};
use crate::support::guard::Output;
use crate::support::webhook::Webhook;
use crate::support::{free_address, wait_until};

const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// What `doctor -o json` printed.
pub struct Report {
    pub code: i32,
    pub json: Value,
}

impl Report {
    #[track_caller]
    pub fn read(output: &Output) -> Self {
        let json = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        Self { code: output.code, json }
    }

    #[track_caller]
    pub fn of(cluster: &Cluster, user: &str, flags: &[&str]) -> Self {
        // Long, so that a busy machine makes no webhook look hung.
        let timeout: &[_] = if flags.contains(&"--timeout") { &[] } else { &["--timeout", "30s"] };
        Self::read(&cluster.run(user, &[&["doctor", "-o", "json"], timeout, flags].concat()))
    }

    pub fn findings(&self) -> impl Iterator<Item = &Value> {
        self.json["findings"].as_array().unwrap().iter()
    }

    /// Each is `severity code name`.
    #[track_caller]
    pub fn assert_is(&self, expected: &[&str]) {
        let line =
            |f: &Value| ["severity", "code", "name"].map(|k| f[k].as_str().unwrap()).join(" ");
        let (mut found, mut expected) =
            (Vec::from_iter(self.findings().map(line)), expected.to_vec());
        found.sort();
        expected.sort();
        assert_eq!(found, expected, "{:#}", self.json);
    }

    #[track_caller]
    pub fn finding(&self, code: &str, name: &str) -> &Value {
        let found = self.findings().find(|f| f["code"] == code && f["name"] == name);
        found.unwrap_or_else(|| panic!("no {code} for {name} in {:#}", self.json))
    }

    #[track_caller]
    pub fn assert_says(&self, code: &str, name: &str, parts: &[&str]) {
        crate::support::assert_has(&self.finding(code, name).to_string(), parts);
    }

    pub fn unchecked(&self) -> String {
        self.json["unchecked"].to_string()
    }
}

/// It dials endpoints itself, so it judges the same servers that doctor does.
pub fn routing_cluster() -> Cluster {
    let cluster = Cluster::start_with_flags(&["--enable-aggregator-routing"]);
    cluster.namespace("hooks");
    cluster
}

pub fn rule(group: &str, resource: &str, operation: &str) -> Value {
    json!({"rules": [{"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": [operation]}]})
}

/// An entry on something that no cluster needs, so that only its server can be at fault.
pub fn harmless(client_config: Value) -> Value {
    entry("hook.example.com", client_config, rule("example.com", "widgets", "CREATE"))
}

pub fn service_config(name: &str, webhook: &Webhook) -> Value {
    json!({"service": {"namespace": "hooks", "name": name}, "caBundle": webhook.ca.base64()})
}

/// For the Service `name` in `hooks`.
pub fn server(name: &str) -> Webhook {
    Webhook::at(free_address(), &[&format!("{name}.hooks.svc")])
}

/// The commands in a finding's cure.
pub fn commands(finding: &Value) -> Vec<String> {
    let lines = finding["cure"].as_str().unwrap().lines();
    lines.filter_map(|line| line.strip_prefix("  ")).map(str::to_owned).collect()
}

/// Without its line breaks.
pub use crate::support::flowed;

impl Cluster {
    /// In `hooks`, on port 443, for pods labelled `app: NAME`.
    pub fn plant_service(&self, name: &str, target_port: Value) {
        let spec =
            json!({"selector": {"app": name}, "ports": [{"port": 443, "targetPort": target_port}]});
        self.create(
            "/api/v1/namespaces/hooks/services",
            &json!({"metadata": {"name": name}, "spec": spec}),
        );
    }

    pub fn plant_pod(&self, service: &str, name: &str, ports: Value) {
        let spec = json!({"containers": [{"name": "c", "image": "SECRET-BODY", "ports": ports}]});
        let pod = json!({"metadata": {"name": name, "labels": {"app": service}}, "spec": spec});
        self.create("/api/v1/namespaces/hooks/pods", &pod);
    }

    /// Straight into etcd, since validation refuses an endpoint on loopback.
    pub fn plant_endpoint(&self, service: &str, pod: &str, address: SocketAddr, is_ready: bool) {
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"namespace": "hooks", "name": pod, "uid": pod, "labels": {"kubernetes.io/service-name": service}},
            "ports": [{"name": "", "port": address.port(), "protocol": "TCP"}],
            "endpoints": [{"addresses": [address.ip()], "conditions": {"ready": is_ready}, "targetRef": {"kind": "Pod", "namespace": "hooks", "name": pod}}],
        });
        self.put_in_etcd(&format!("/registry/endpointslices/hooks/{pod}"), &slice);
        let path = "/apis/discovery.k8s.io/v1/namespaces/hooks/endpointslices";
        wait_until("the endpoint is listed", || {
            self.get(path).text().contains(&format!("\"{pod}\""))
        });
        // Kubernetes 1.30 routes by these.
        let slices =
            self.get(&format!("{path}?labelSelector=kubernetes.io/service-name={service}")).json();
        let subset = |slice: &Value| {
            let endpoint = &slice["endpoints"][0];
            let key = if endpoint["conditions"]["ready"] == true {
                "addresses"
            } else {
                "notReadyAddresses"
            };
            json!({key: [{"ip": endpoint["addresses"][0]}], "ports": slice["ports"]})
        };
        let subsets = Vec::from_iter(slices["items"].as_array().unwrap().iter().map(subset));
        let metadata = json!({"namespace": "hooks", "name": service, "uid": service});
        let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets});
        self.put_in_etcd(&format!("/registry/services/endpoints/hooks/{service}"), &endpoints);
    }

    /// A Service with one ready pod, `NAME-0`.
    pub fn plant_server(&self, name: &str) -> Webhook {
        let (webhook, pod) = (server(name), format!("{name}-0"));
        self.plant_service(name, webhook.address.port().into());
        self.plant_pod(name, &pod, json!([{"containerPort": webhook.address.port()}]));
        self.plant_endpoint(name, &pod, webhook.address, true);
        webhook
    }

    /// With one pod too few, unless it `has_pods`.
    pub fn plant_workload(&self, kind: &str, namespace: &str, name: &str, has_pods: bool) {
        let labels = json!({"app": name});
        let spec = json!({"serviceAccountName": name, "containers": [{"name": "c", "image": "SECRET-BODY"}]});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
        let path = format!("/apis/apps/v1/namespaces/{namespace}/{}s", kind.to_lowercase());
        self.create(&path, &json!({"metadata": {"name": name}, "spec": spec}));
        let pods = u8::from(has_pods);
        let status = match kind {
            "DaemonSet" => {
                json!({"observedGeneration": 1, "desiredNumberScheduled": 1, "currentNumberScheduled": pods})
            }
            _ => json!({"observedGeneration": 1, "replicas": pods}),
        };
        self.patch(&format!("{path}/{name}/status"), &json!({"status": status}));
        let selected = format!("/api/v1/namespaces/{namespace}/pods?labelSelector=app={name}");
        if has_pods && self.get(&selected).json()["items"] == json!([]) {
            // Past any webhook.
            let metadata = json!({"namespace": namespace, "name": format!("{name}-own"), "uid": name, "labels": labels});
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec["template"]["spec"]});
            self.put_in_etcd(&format!("/registry/pods/{namespace}/{name}-own"), &pod);
        }
    }

    /// As a controller reports the apiserver's `message`.
    pub fn plant_refusal(
        &self,
        kind: &str,
        namespace: &str,
        name: &str,
        message: &str,
        at: jiff::Timestamp,
    ) {
        let event = json!({
            "metadata": {"generateName": name}, "reason": "FailedCreate", "type": "Warning", "lastTimestamp": at,
            "involvedObject": {"kind": kind, "namespace": namespace, "name": name},
            "message": format!("Error creating: {message}"),
        });
        self.create(&format!("/api/v1/namespaces/{namespace}/events"), &event);
    }

    /// Runs a command from a cure, as its reader would.
    #[track_caller]
    pub fn paste(&self, command: &str) {
        let command =
            command.replacen("webhook-guard ", &format!("'{}' ", crate::support::guard::BINARY), 1);
        self.tool("sh", &["-c", &command]).success();
    }
}

pub fn crd(plural: &str, group: &str, versions: &[&str], conversion: Option<Value>) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name| json!({"name": name, "served": true, "storage": name == &versions[0], "schema": schema});
    let conversion = conversion.map(|config| {
        json!({"strategy": "Webhook", "webhook": {"clientConfig": config, "conversionReviewVersions": ["v1"]}})
    });
    let kind = match plural {
        "clusterresourcesets" => "ClusterResourceSet".to_owned(),
        plural => format!("K{plural}"),
    };
    json!({
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
            "versions": versions.iter().map(version).collect::<Vec<_>>(), "conversion": conversion,
        },
    })
}

/// Returns once the apiserver has probed it.
fn plant_api(cluster: &Cluster, name: &str, service: &str, mut metadata: Value, reason: &str) {
    let (version, group) = name.split_once('.').unwrap();
    metadata["name"] = name.into();
    let spec = json!({
        "group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": "hooks", "name": service}, "insecureSkipTLSVerify": true,
    });
    cluster.create(API_SERVICES, &json!({"metadata": metadata, "spec": spec}));
    wait_until(&format!("{name} is {reason}"), || {
        cluster.get(&format!("{API_SERVICES}/{name}")).json()["status"]["conditions"][0]["reason"]
            == reason
    });
}
