//! The objects that OLM would make from a ClusterServiceVersion.

use serde_json::{Value, json};

/// A bundle leaves the namespace to its installer.
const NAMESPACE: &str = "operators";

pub const CAVEAT: &str =
    "OLM chooses their namespace and selectors; they were taken to watch every namespace";

/// Its Deployments, and a configuration and a Service for each admission webhook.
pub fn objects(csv: &Value) -> Vec<Value> {
    let items = |list: &'_ Value| list.as_array().cloned().unwrap_or_default().into_iter();
    let namespace = csv["metadata"]["namespace"].as_str().filter(|name| *name != "placeholder");
    let namespace = namespace.unwrap_or(NAMESPACE);
    let deployments = Vec::from_iter(items(&csv["spec"]["install"]["spec"]["deployments"]));
    let deployment = |deployment: &Value| json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": namespace, "name": deployment["name"]}, "spec": deployment["spec"]});
    let mut objects = Vec::from_iter(deployments.iter().map(deployment));
    for mut entry in items(&csv["spec"]["webhookdefinitions"]).filter(Value::is_object) {
        let kind = match entry["type"].as_str() {
            Some("MutatingAdmissionWebhook") => "MutatingWebhookConfiguration",
            Some("ValidatingAdmissionWebhook") => "ValidatingWebhookConfiguration",
            _ => continue,
        };
        let service = format!("{}-service", entry["deploymentName"].as_str().unwrap_or_default());
        if let Some(own) =
            deployments.iter().find(|deployment| deployment["name"] == entry["deploymentName"])
        {
            let target = entry.get("targetPort").or(entry.get("containerPort"));
            let spec = json!({"selector": own["spec"]["selector"]["matchLabels"], "ports": [{"port": 443, "targetPort": target}]});
            objects.push(json!({"kind": "Service", "metadata": {"namespace": namespace, "name": service}, "spec": spec}));
        }
        entry["name"] = entry["generateName"].clone();
        entry["clientConfig"] = json!({"service": {"namespace": namespace, "name": service}});
        objects
            .push(json!({"kind": kind, "metadata": {"name": entry["name"]}, "webhooks": [entry]}));
    }
    objects
}
