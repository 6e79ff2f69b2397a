//! A tenant with `edit` rights, who may also create namespaces, writes at random through outages and calm.
//!
//! The webhook denies every pod while it works, so any pod that is admitted has got past it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use webhook_guard::policy::Installed;

use super::{duration, rng};
use crate::support::apiserver::{ALL_RIGHTS, Cluster, VALIDATING, pod};
use crate::support::client::{Client, Reply};
use crate::support::protecting::REPLICA_SET_CONTROLLER;
use crate::support::webhook::{Answer, Fault, Seen, Webhook};
use crate::support::{under_traffic, wait_until};

/// Has a token of their own in every test's cluster.
const TENANT: &str = "nobody";
const ACCOUNTS: [&str; 5] = ["flannel", "calico-node", "tigera-operator", "karpenter", "multus"];
const POD_NAMES: [&str; 5] = ["error", "hang", "reset", "webhook-guard-canary", "calico-node"];
const LABELS: [&str; 4] =
    ["webhook-guard/canary", "webhook-guard/witness", "k8s-app", "kubernetes.io/metadata.name"];

struct Tenant {
    client: Client,
    rng: Rng,
    namespaces: Vec<String>,
    /// Every name that a preset knows, and some that look like those.
    unclaimed: Vec<String>,
}

fn policy(seen: &Seen) -> Answer {
    match &*seen.name() {
        "error" => Answer::body(500, "boom"),
        "hang" => Answer::Hang,
        "reset" => Answer::Abort,
        _ => seen.deny("no pods").after(Duration::from_millis(30)),
    }
}

impl Tenant {
    fn post(&self, path: &str, object: &Value) -> Reply {
        let headers =
            [("authorization", &*format!("Bearer {TENANT}")), ("content-type", "application/json")];
        self.client.send("POST", path, &headers, object.to_string()).unwrap()
    }

    fn act(&mut self) {
        let namespace = self.rng.choice(&self.namespaces).unwrap().clone();
        let inside = |resource: &str| format!("/api/v1/namespaces/{namespace}/{resource}");
        match self.rng.u8(..10) {
            0 | 1 if let Some(name) = self.unclaimed.pop() => {
                self.post("/api/v1/namespaces", &json!({"metadata": {"name": name}})).ok();
                self.namespaces.push(name);
            }
            2 => {
                let message = "Error creating: failed calling webhook \"hook.example.com\": forged";
                let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
                let event = json!({"metadata": {"generateName": "e"}, "involvedObject": {"namespace": namespace}, "reason": "FailedCreate", "message": message, "lastTimestamp": now});
                self.post(&inside("events"), &event).ok();
            }
            3 => {
                let name =
                    self.rng.choice(["webhook-guard-record", "webhook-guard-canary"]).unwrap();
                self.post(&inside("configmaps"), &json!({"metadata": {"name": name}}));
            }
            _ => self.try_pod(&namespace),
        }
    }

    /// As themselves, as an account of theirs, or through a controller.
    fn try_pod(&mut self, namespace: &str) {
        let mut object = pod(self.rng.choice(POD_NAMES).unwrap());
        object["metadata"]["labels"] = json!({self.rng.choice(LABELS).unwrap(): "kube-system"});
        object["spec"]["hostNetwork"] = true.into();
        let timeout = self.rng.choice(["1ms", "20ms", "400ms", "30s"]).unwrap();
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All&timeout={timeout}");
        let account =
            format!("system:serviceaccount:{namespace}:{}", self.rng.choice(ACCOUNTS).unwrap());
        let bearer = format!("Bearer {TENANT}");
        let mut headers = vec![("content-type", "application/json")];
        match self.rng.choice([None, Some(&*account), Some(REPLICA_SET_CONTROLLER)]).unwrap() {
            None => headers.push(("authorization", &bearer)),
            Some(user) => headers.extend([
                ("authorization", "Bearer admin"),
                ("impersonate-user", user),
                ("impersonate-group", ALL_RIGHTS),
            ]),
        }
        // At so short a timeout, the apiserver may drop the connection.
        let reply = self.client.send("POST", &path, &headers, object.to_string());
        assert!(!reply.is_ok_and(|reply| reply.is_ok()), "a tenant's pod got in: {path} {object}");
    }
}

fn grant_edit_and_namespaces(cluster: &Cluster) {
    // No controller-manager fills in `edit` itself. It could not write in kube-system, so nor does this tenant.
    let rule = json!({"apiGroups": [""], "resources": ["namespaces", "pods", "events", "configmaps"], "verbs": ["create"]});
    cluster.grant(
        TENANT,
        &json!({"kind": "ClusterRole", "metadata": {"name": "tenant"}, "rules": [rule]}),
    );
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn nothing_that_a_tenant_writes_gets_their_pod_past_a_webhook_or_a_critical_one_past_a_working_one()
{
    let (mut rng, cluster, mut webhook) = (rng(), Cluster::start(), Webhook::start());
    grant_edit_and_namespaces(&cluster);
    webhook.answer(policy);
    cluster.install("hook", &webhook, &json!({"timeoutSeconds": 1}));
    let guard = cluster.default_guard().with(json!({"cluster": {"disengageAfter": "1s"}})).start();
    guard.await_state("protected");
    cluster.await_admission();

    let mut unclaimed = Vec::from_iter(Installed::everything().namespaces);
    unclaimed.extend(["kube-system2", "webhook-guard"].map(String::from));
    rng.shuffle(&mut unclaimed);
    let client = Client::tls(cluster.address, &cluster.ca.pem());
    let namespaces = vec!["shop".into(), "default".into()];
    let tenant = Mutex::new(Tenant { client, rng: rng.fork(), namespaces, unclaimed });
    let is_enforced = || cluster.try_pod("kube-system", "cni").is_denial();
    let (mut outages, end) = (0, Instant::now() + duration(0, 1.0));
    let acts = under_traffic(
        || tenant.lock().unwrap().act(),
        || {
            while outages < 3
                || Instant::now() < end
                || !tenant.lock().unwrap().unclaimed.is_empty()
            {
                for _ in 0..40 {
                    let replies = [
                        cluster.try_pod("kube-system", "cni"),
                        cluster.try_controllers_pod("kube-system", "cni"),
                    ];
                    assert!(
                        replies.iter().all(|reply| !reply.is_ok()),
                        "a working webhook was skipped"
                    );
                }
                webhook.inject(
                    rng.choice([Fault::Refused, Fault::RegeneratedCa, Fault::Expired]).unwrap(),
                );
                wait_until("a critical pod passes", || {
                    cluster.try_pod("kube-system", "cni").is_bypass()
                });
                wait_until("it is known to be down", || !guard.is_healthy());
                (0..40).for_each(|_| drop(cluster.try_pod("kube-system", "cni")));
                webhook.listener.certificate = webhook.ca.loopback();
                webhook.listener.manner = crate::support::webhook::Manner::Normal;
                webhook.restart();
                guard.await_health(true);
                wait_until("it is asked again", is_enforced);
                outages += 1;
            }
        },
    );
    println!("{acts} acts of the tenant, through {outages} outages");
    assert!(guard.bypasses().iter().all(|bypass| bypass["namespace"] == "kube-system"));
    assert!(cluster.report(&[])["outages"].as_array().unwrap().len() <= outages);
    assert!(!cluster.condition(VALIDATING, "hook").unwrap().contains("calico-system"));
}
