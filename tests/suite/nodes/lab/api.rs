//! What an administrator does and sees.

use std::process::Command;

use serde_json::{Value, json};

use super::{Lab, run};
use crate::support::assert_has;
use crate::support::client::{Error, Reply};
use crate::support::guard::BINARY;

impl Lab {
    pub fn send(&self, method: &str, path: &str, body: &str) -> Result<Reply, Error> {
        let headers = [("authorization", "Bearer admin"), ("content-type", "application/json")];
        self.client.send(method, path, &headers, body.to_owned())
    }

    /// Null where the object is absent, or the apiserver is.
    pub fn get(&self, path: &str) -> Value {
        let reply = self.send("GET", path, "").ok().filter(Reply::is_ok);
        reply.map(|reply| reply.json()).unwrap_or_default()
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.send("GET", path, "").unwrap().ok().json()["items"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.send("POST", path, &object.to_string()).unwrap().ok().json()
    }

    /// No argument may hold a space.
    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        run("kubectl", &words.split(' ').collect::<Vec<_>>())
    }

    /// One of the guard's commands, from outside the cluster. It must exit with `code`.
    #[track_caller]
    pub fn run(&self, words: &str, code: i32) -> String {
        let output = Command::new(BINARY).args(words.split(' ')).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        self.note(&format!("webhook-guard {words}\n{text}"));
        assert_eq!(output.status.code(), Some(code));
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn apply(&self, file: &str, namespace: Option<&str>) {
        let namespace = format!("--namespace={}", namespace.unwrap_or_default());
        run("kubectl", &["apply", "--validate=false", "--filename", file, &namespace]);
    }

    #[track_caller]
    pub fn create_tls_secret(&self, namespace: &str, name: &str, [cert, key, ca]: [&str; 3]) {
        let data = json!({"tls.crt": cert, "tls.key": key, "ca.crt": ca});
        let secret = json!({"metadata": {"name": name}, "stringData": data});
        self.create(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret);
    }

    /// A dry run, which passes through admission like any other write.
    pub fn try_pod(&self, namespace: &str, name: &str) -> Reply {
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
        self.send("POST", &path, &pod(name).to_string()).unwrap()
    }

    #[track_caller]
    pub fn await_running(&self, namespace: &str, name: &str) {
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        self.wait(&format!("{name} runs"), || self.get(&path)["status"]["phase"] == "Running");
    }

    #[track_caller]
    pub fn assert_tenants_are_refused(&self) {
        assert_has(&self.try_pod("shop", "tenant").message(), &["failed calling webhook"]);
    }

    #[track_caller]
    pub fn await_bypass(&self) {
        self.wait("the guard admits critical pods", || {
            self.try_pod("kube-system", "critical").is_bypass()
        });
    }

    /// The vendor's webhook denies a pod by this name.
    #[track_caller]
    pub fn await_enforcement(&self) {
        for namespace in ["shop", "kube-system"] {
            self.wait(&format!("the webhook judges pods in {namespace}"), || {
                self.try_pod(namespace, "deny-me").is_denial()
                    && self.try_pod(namespace, "good").is_ok()
            });
        }
    }
}

pub fn pod(name: &str) -> Value {
    let container = json!({"name": "main", "image": "toolbox:1"});
    json!({"metadata": {"name": name}, "spec": {"containers": [container], "terminationGracePeriodSeconds": 1}})
}
