//! The review that benchmarks send.

use serde_json::json;

/// Every review has this uid, so that the backend need not read them.
pub const UID: &str = "705ab4f5-6393-11e8-b7cc-42010a800002";

/// A pod's creation with every field that the apiserver sends, in its order, grown by environment variables.
pub fn pod(namespace: &str, bytes: usize) -> String {
    let variable = |at| json!({"name": format!("SETTING_{at:06}"), "value": "a \"quoted\" value of usual length"});
    let count = bytes.saturating_sub(900) / (variable(0).to_string().len() + 1);
    let container = json!({"name": "web", "image": "web:1", "env": (0..count).map(variable).collect::<Vec<_>>()});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "namespace": namespace}, "spec": {"containers": [container]}});
    let (kind, resource) = (
        r#"{"group":"","version":"v1","kind":"Pod"}"#,
        r#"{"group":"","version":"v1","resource":"pods"}"#,
    );
    let user = r#"{"username":"system:serviceaccount:kube-system:replicaset-controller","uid":"0b0c5a3e-61f4-4b0f-9f0e-7c1f0a6b2d11","groups":["system:serviceaccounts","system:serviceaccounts:kube-system","system:authenticated"]}"#;
    format!(
        r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{{"uid":"{UID}","kind":{kind},"resource":{resource},"requestKind":{kind},"requestResource":{resource},"name":"web","namespace":"{namespace}","operation":"CREATE","userInfo":{user},"object":{pod},"oldObject":null,"dryRun":false,"options":{{"kind":"CreateOptions","apiVersion":"meta.k8s.io/v1"}}}}}}"#
    ) + "\n"
}
