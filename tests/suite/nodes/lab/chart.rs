//! The chart, used as docs/how-to/install.md says.

use serde_json::Value;

use super::{Lab, repository, run};
use crate::support::apiserver::{MUTATING, VALIDATING};

impl Lab {
    /// `helm install` or `helm upgrade`.
    #[track_caller]
    pub fn helm(&self, verb: &str, args: &[&str]) {
        let chart = repository("charts/webhook-guard");
        let common = [verb, "webhook-guard", &chart, "--namespace", "kube-system", "--wait"];
        run("helm", &[&common, args].concat());
        self.note(&format!("helm {verb} is done"));
    }

    #[track_caller]
    pub fn uninstall(&self, args: &[&str]) -> String {
        let said = run(
            "helm",
            &[&["uninstall", "webhook-guard", "--namespace", "kube-system"], args].concat(),
        );
        self.note("helm uninstall is done");
        said
    }

    pub fn guard_pods(&self) -> Vec<Value> {
        let selector = "labelSelector=app.kubernetes.io/name=webhook-guard";
        self.list(&format!("/api/v1/namespaces/kube-system/pods?{selector}"))
    }

    /// What `status` prints in each of the guard's pods.
    pub fn statuses(&self, format: &str) -> Vec<String> {
        let status = |pod: &Value| {
            let name = pod["metadata"]["name"].as_str().unwrap();
            self.kubectl(&format!(
                "-n kube-system exec {name} -- webhook-guard status -v -o {format}"
            ))
        };
        self.guard_pods().iter().map(status).collect()
    }

    #[track_caller]
    pub fn await_protected(&self) {
        self.wait("every guard says protected", || {
            let statuses = self.statuses("json");
            assert!(!statuses.is_empty(), "no guard runs");
            statuses.iter().all(|status| {
                let cluster = serde_json::from_str::<Value>(status).unwrap()["cluster"].take();
                let all = cluster["protection"].as_array().unwrap();
                cluster["reachable"] == true
                    && !all.is_empty()
                    && all.iter().all(|one| one["state"] == "protected")
            })
        });
    }

    /// Every webhook configuration, without what the apiserver changes on each write.
    pub fn configurations(&self) -> Vec<Value> {
        [self.list(MUTATING), self.list(VALIDATING)]
            .concat()
            .into_iter()
            .map(without_versions)
            .collect()
    }

    #[track_caller]
    pub fn assert_only_the_record_is_left(&self, configurations_before: &[Value]) {
        assert_eq!(self.configurations(), configurations_before);
        let kinds = "secrets,configmaps,serviceaccounts,services,deployments,daemonsets,\
                     roles,rolebindings,clusterroles,clusterrolebindings";
        let left = self.kubectl(&format!("get {kinds} --all-namespaces --output name"));
        let ours = Vec::from_iter(left.lines().filter(|name| name.contains("webhook-guard")));
        assert_eq!(ours, ["configmap/webhook-guard-record"]);
    }
}

pub fn without_versions(mut object: Value) -> Value {
    let metadata = object["metadata"].as_object_mut().unwrap();
    metadata.retain(|key, _| {
        !["generation", "managedFields", "resourceVersion"].contains(&key.as_str())
    });
    serde_json::json!({"metadata": object["metadata"], "webhooks": object["webhooks"]})
}
