//! Sends the dry runs by which `rescue` and `repair` check their work.

use futures_util::{StreamExt, stream};
use kube::Client;
use serde_json::{Map, Value, json};

use crate::admission::Envelope;
use crate::analysis::drill::Subject;
use crate::analysis::dry_runs::{DryRunRequest, NODE, controller_labels};
use crate::k8s::{ApiError, api, custom_requests, within};

const AT_ONCE: usize = 32;

/// Sends the dry runs, and returns each one's refusal in order. `label` is added to every object.
pub async fn refusals(
    client: &Client,
    dry_runs: &[&DryRunRequest],
    label: Option<(&str, &str)>,
) -> Vec<Option<ApiError>> {
    let attempt = async |dry_run: &&DryRunRequest| {
        let mut object = match &dry_run.workload {
            Some(workload) => pod_of(client, workload).await?,
            None => sample(dry_run),
        };
        if let Some((key, value)) = &label {
            object["metadata"]["labels"][key] = (*value).into();
        }
        admit(client, &dry_run.request, &object).await
    };
    stream::iter(dry_runs).map(attempt).buffered(AT_ONCE).map(Result::err).collect().await
}

pub async fn admit(client: &Client, request: &Envelope, object: &Value) -> Result<(), ApiError> {
    match custom_requests::dry_run_as(client, request, object).await {
        // The apiserver notices a taken name only after admission, so the object was admitted.
        Err(ApiError::Conflict(why)) if why.contains("already exists") => Ok(()),
        result => result,
    }
}

/// Builds a pod as the workload's controller would.
pub async fn pod_of(
    client: &Client,
    Subject { kind, namespace, name }: &Subject,
) -> Result<Value, ApiError> {
    let workloads = api::of_resource(client, &format!("{}s.apps", kind.to_lowercase()), namespace);
    let workload = within(api::LONG_CALL, workloads.get(name)).await?.data;
    let spec = &workload["spec"];
    let template = &spec["template"];
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let claim = |template: Value| json!({"name": template["metadata"]["name"], "persistentVolumeClaim": {"claimName": template["metadata"]["name"]}});
    let claims = items(&spec["volumeClaimTemplates"]).into_iter().map(claim);
    let mut pod = template["spec"].as_object().cloned().unwrap_or_default();
    pod.insert(
        "volumes".into(),
        items(&template["spec"]["volumes"]).into_iter().chain(claims).collect(),
    );
    let mut labels =
        Map::from_iter(controller_labels(kind).map(|(key, value)| (key, value.into())));
    labels.extend(template["metadata"]["labels"].as_object().cloned().unwrap_or_default());
    let metadata = json!({"generateName": format!("{name}-"), "labels": labels, "annotations": template["metadata"]["annotations"]});
    Ok(json!({"metadata": metadata, "spec": pod}))
}

fn sample(dry_run: &DryRunRequest) -> Value {
    let mut object = json!({"metadata": {"name": NODE, "labels": dry_run.labels}});
    if dry_run.request.resource == "pods" {
        // Within the `restricted` Pod Security level.
        let security = json!({
            "allowPrivilegeEscalation": false, "runAsNonRoot": true,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        });
        object["spec"] = json!({"containers": [{"name": "pause", "image": "pause", "securityContext": security}]});
    }
    object
}
