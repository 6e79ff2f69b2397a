//! What the guard's own requests come to at the apiserver, by its audit log and its counters.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use webhook_guard::trust::Bundle;
use webhook_guard::trust::tls::ClientAuth;

use super::apiserver::{Cluster, MUTATING, VALIDATING, flags_presenting};
use super::guard::Guard;
use super::pki::{Ca, base64};
use super::webhook::Webhook;

const ACCOUNT: &str = "system:serviceaccount:kube-system:webhook-guard";

/// The requests since it was made.
pub struct AuditLog<'a> {
    cluster: &'a Cluster,
    skipped: usize,
    rejections: u64,
}

pub struct Request {
    /// Its verb and its resource.
    pub what: String,
    pub uri: String,
    pub code: u64,
}

impl Cluster {
    /// `more_flags` are the apiserver's.
    pub fn audited(more_flags: impl FnOnce(&super::Folder) -> Vec<String>) -> Self {
        Self::with("kube-apiserver", |folder| {
            let rules = json!([{"level": "Metadata", "users": [ACCOUNT]}]);
            let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules});
            let mut flags = more_flags(folder);
            flags.push(format!(
                "--audit-policy-file={}",
                folder.write("policy", policy.to_string())
            ));
            flags.push(format!("--audit-log-path={}", folder.path("audit.log")));
            flags
        })
    }
}

impl<'a> AuditLog<'a> {
    pub fn from_now(cluster: &'a Cluster) -> Self {
        let mut log = Self { cluster, skipped: 0, rejections: 0 };
        (log.skipped, log.rejections) = (log.requests().len(), log.rejections());
        log
    }

    /// A watch counts as it starts, and any other request as it ends.
    pub fn requests(&self) -> Vec<Request> {
        let request = |event: Value| {
            let (verb, uri) = (event["verb"].as_str()?, event["requestURI"].as_str()?);
            let resource = event["objectRef"]["resource"].as_str().unwrap_or(uri);
            ((verb == "watch") == (event["stage"] == "ResponseStarted")).then(|| Request {
                what: format!("{verb} {resource}"),
                uri: uri.to_owned(),
                code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
            })
        };
        let text = self.cluster.folder.read("audit.log");
        let events = text.lines().filter_map(|line| serde_json::from_str(line).ok());
        events.filter_map(request).skip(self.skipped).collect()
    }

    pub fn counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for request in self.requests() {
            *counts.entry(request.what).or_default() += 1;
        }
        counts
    }

    /// The code and the path of each request that failed.
    pub fn errors(&self) -> Vec<(u64, String)> {
        let failed = self.requests().into_iter().filter(|request| request.code >= 400);
        failed.map(|request| (request.code, request.uri)).collect()
    }

    pub fn rejections(&self) -> u64 {
        self.cluster.counter(&["apiserver_admission_webhook_rejection_count{"]) - self.rejections
    }
}

/// An audited cluster, and a webhook that demands a client certificate which only its apiserver has.
pub fn cluster_with_a_private_webhook() -> (Cluster, Webhook) {
    let (clients, mut webhook) = (Ca::new("clients"), Webhook::start());
    let issued = clients.client("apiserver");
    let user = json!({"client-certificate-data": base64(issued.certificate), "client-key-data": base64(issued.key)});
    let bundle = Bundle::from_ca_bundle(clients.pem().as_bytes()).unwrap();
    webhook.listener.clients = Some(ClientAuth { bundle, names: Vec::new() });
    webhook.restart();
    (Cluster::audited(|folder| flags_presenting(&user, folder)), webhook)
}

/// Whether each replica has settled and has stored its status, and no witness is left.
pub fn is_at_rest(cluster: &Cluster, guards: &[Guard]) -> bool {
    let has_no_witness = |kind| {
        let witnesses = cluster.configuration(kind, "0--webhook-guard-witness");
        witnesses.is_none_or(|it| it["webhooks"].is_null())
    };
    let has_settled = |guard: &Guard| {
        guard.metric("reachable", &[]) == Some(1.0)
            && guard.metric("protected", &[]).is_some()
            && guard.metric("protected", &[("state", "pending")]).is_none()
            && guard.status()["record"]["savedAt"].is_string()
    };
    let stored =
        cluster.get("/api/v1/namespaces/kube-system/configmaps/webhook-guard-status").json();
    stored["data"].as_object().is_some_and(|statuses| statuses.len() >= guards.len())
        && guards.iter().all(has_settled)
        && [MUTATING, VALIDATING].into_iter().all(has_no_witness)
}
