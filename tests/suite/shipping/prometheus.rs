//! A real Prometheus, with the chart's rules as they are shipped.

use std::process::Command;

use serde_json::{Value, json};

use super::repository;
use crate::support::client::Client;
use crate::support::{Folder, Process, free_address, wait_until};

pub struct Prometheus {
    _process: Process,
    _folder: Folder,
    client: Client,
}

impl Prometheus {
    pub fn start(scrape_configs: &Value) -> Self {
        Self::with_rules(scrape_configs, &repository("charts/webhook-guard/files/alerts.yaml"))
    }

    pub fn with_rules(scrape_configs: &Value, rule_file: &str) -> Self {
        let (folder, address) = (Folder::new(), free_address());
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [rule_file],
            "scrape_configs": scrape_configs,
        });
        let mut command = Command::new("prometheus");
        command.args(["--config.file", &folder.write("prometheus.yaml", config.to_string())]);
        command.args(["--storage.tsdb.path", &folder.path("data")]);
        command.args(["--web.listen-address", &address.to_string()]);
        let process = Process::spawn(&mut command, folder.path("prometheus.log"));
        let client = Client::plain(address);
        wait_until("Prometheus is ready", || {
            client.send("GET", "/-/ready", &[], "").is_ok_and(|reply| reply.is_ok())
        });
        Self { _process: process, _folder: folder, client }
    }

    #[track_caller]
    pub fn query(&self, expression: &str) -> Vec<Value> {
        let encoded: String = url::form_urlencoded::byte_serialize(expression.as_bytes()).collect();
        let reply = self.client.get(&format!("/api/v1/query?query={encoded}")).ok().json();
        reply["data"]["result"].as_array().unwrap().clone()
    }

    pub fn firing(&self, name: &str) -> Vec<Value> {
        let reply = self.client.get("/api/v1/alerts").ok().json();
        let all = reply["data"]["alerts"].as_array().unwrap().iter();
        all.filter(|alert| alert["labels"]["alertname"] == name && alert["state"] == "firing")
            .cloned()
            .collect()
    }
}
