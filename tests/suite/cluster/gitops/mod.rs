//! Tools that apply, prune and restore without asking, with the guard as a service account.

mod recipes;
mod seeded;
mod uninstall;

use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use crate::shipping::repository;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry};
use crate::support::guard::{Guard, Output, Setup};
use crate::support::webhook::Webhook;
use crate::support::{Process, free_address, wait_until};

const HOOK: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/hook";
const SPLIT: &str = "protect[0].name=hook,protect[0].mode=split,protect[0].probe.interval=300ms";

/// A cluster with the validating webhook `hook`, which denies pods named `deny-me`.
struct Site {
    cluster: Cluster,
    webhook: Webhook,
    /// Of each guard in turn.
    address: SocketAddr,
}

impl Site {
    fn new(more: Value) -> Self {
        Self::on(Cluster::start(), more)
    }

    fn on(cluster: Cluster, more: Value) -> Self {
        let site = Self { cluster, webhook: Webhook::start(), address: free_address() };
        site.kubectl("apply", &site.vendors(more)).success();
        site
    }

    /// The vendor's manifest.
    fn vendors(&self, more: Value) -> Value {
        let entry = entry("hook.example.com", self.webhook.client_config("/validate"), more);
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "hook"}, "webhooks": [entry]})
    }

    fn kubectl(&self, words: &str, manifest: &impl ToString) -> Output {
        let file = self.cluster.folder.write("manifest.yaml", manifest.to_string());
        self.cluster.tool("kubectl", &Vec::from_iter(words.split(' ').chain(["-f", &file])))
    }

    fn helm(&self, verb: &str, more: &[&str]) -> Output {
        let chart = repository("charts/webhook-guard");
        self.cluster
            .tool("helm", &[&[verb, "webhook-guard", &chart, "-n", "kube-system"], more].concat())
    }

    /// As Argo CD would. Returns what it applied.
    fn sync(&self, set: &str) -> String {
        let manifests = self.helm("template", &["--set", set]).success().stdout;
        self.kubectl("apply", &manifests).success();
        manifests
    }

    fn installed_config(&self) -> Value {
        let map =
            self.cluster.get("/api/v1/namespaces/kube-system/configmaps/webhook-guard").ok().json();
        serde_saphyr::from_str(map["data"]["config.yaml"].as_str().unwrap()).unwrap()
    }

    /// As the chart's pod would run, but on loopback.
    fn start_guard(&self) -> Guard {
        let config = self.installed_config();
        let advertise = json!({"url": format!("https://{}", self.address)});
        let mut setup = Setup::from_chart(&self.cluster, &config)
            .with(json!({"listen": self.address, "critical": config["critical"], "cluster": {"advertise": advertise}}));
        setup.listen = self.address;
        setup.args =
            vec!["--kubeconfig".into(), self.cluster.kubeconfig_of_account("webhook-guard")];
        setup.start()
    }

    fn protected_by(&self, guard: Guard) -> Guard {
        guard.await_state("protected");
        self.cluster.await_admission();
        guard
    }

    fn garbage_collector(&self) -> Process {
        let mut command = Command::new("kube-controller-manager");
        command.args(["--controllers=garbagecollector", "--leader-elect=false", "--secure-port=0"]);
        command.arg(format!("--kubeconfig={}", self.cluster.kubeconfig("admin")));
        Process::spawn(&mut command, self.cluster.folder.path("collector.log"))
    }

    /// Every webhook configuration, with its kind's path, as a backup tool keeps it.
    fn backup(&self) -> Vec<(&'static str, Value)> {
        let of = |kind| {
            let items = self.cluster.get(kind).ok().json()["items"].as_array().unwrap().clone();
            items.into_iter().map(move |mut item| {
                let is_kept =
                    |key: &str| ["name", "labels", "annotations", "ownerReferences"].contains(&key);
                item["metadata"].as_object_mut().unwrap().retain(|key, _| is_kept(key));
                (kind, item)
            })
        };
        [MUTATING, VALIDATING].into_iter().flat_map(of).collect()
    }

    fn restore(&self, backup: &[(&str, Value)]) {
        for kind in [MUTATING, VALIDATING] {
            self.cluster.delete(kind);
        }
        for (kind, object) in backup {
            let reply = self.cluster.request(None, "POST", kind, object);
            // A running guard may have made its own again already.
            assert!(reply.is_ok() || reply.status == 409, "{}", reply.text());
        }
    }

    fn await_collection(&self) {
        wait_until("no twin names an owner that is gone", || {
            let twin = self.cluster.configuration(VALIDATING, "hook--guard").unwrap_or_default();
            let owner = &twin["metadata"]["ownerReferences"][0]["uid"];
            owner.is_null() || *owner == self.cluster.get(HOOK).json()["metadata"]["uid"]
        });
    }

    fn is_asked(&self) -> bool {
        self.cluster.try_pod("kube-system", "deny-me").is_denial()
    }

    /// Nothing of the guard's is left among the webhook configurations.
    #[track_caller]
    fn assert_clean(&self) {
        let left = json!(self.backup()).to_string();
        assert!(self.backup().len() == 1 && !left.contains("webhook-guard"), "{left}");
    }
}
