//! The stored record, and the commands that read it.

mod faults;
mod keeping;
mod report;
mod status;

use serde_json::{Value, json};

use crate::support::apiserver::Cluster;
use crate::support::guard::{Guard, Setup};
use crate::support::wait_until;

const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
const RECORD: &str = "/api/v1/namespaces/kube-system/configmaps/webhook-guard-record";
const STATUS: &str = "/api/v1/namespaces/kube-system/configmaps/webhook-guard-status";

impl Cluster {
    pub fn report(&self, args: &[&str]) -> Value {
        serde_json::from_str(
            &self.run("admin", &[&["report", "-o", "json"], args].concat()).success().stdout,
        )
        .unwrap()
    }

    /// Empty while there is none.
    fn stored(&self, path: &str) -> String {
        Some(self.get(path))
            .filter(|it| it.is_ok())
            .map_or_else(String::new, |it| it.json()["data"].to_string())
    }

    #[track_caller]
    fn await_recorded(&self, name: &str) {
        wait_until(&format!("the record has {name}"), || {
            self.stored(RECORD).contains(&format!("\\\"{name}\\\""))
        });
    }

    #[track_caller]
    fn create_as_alice(&self, resource: &str, object: &Value) {
        let path = format!("/api/v1/namespaces/kube-system/{resource}");
        assert!(self.request(Some(("alice", &[])), "POST", &path, object).is_bypass());
    }
}

fn config_map(name: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"key": "SECRET-BODY"}})
}

fn on(resources: &[&str]) -> Value {
    json!({"rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": resources, "operations": ["CREATE", "UPDATE"]}]})
}

fn replica(cluster: &Cluster, first: &Guard, pod: &str) -> Setup {
    let mut setup = Setup::protecting(cluster, &["hook"], "split").replica_of(first);
    setup.prelude = format!("export POD_NAME={pod}");
    setup
}

fn items<'a>(report: &'a Value, list: &str, key: &str, value: &str) -> Vec<&'a Value> {
    report[list].as_array().unwrap().iter().filter(|it| it[key] == value).collect()
}

fn stop(guard: &Guard) {
    guard.process.signal("TERM");
    guard.await_line("\"stopped\"");
}
