//! Writes a `caBundle`, and leaves nobody the owner of that field.
//!
//! Helm 4 and other users of server-side apply refuse to change a field that someone else owns.

use kube::Client;
use serde_json::{Value, json};

use crate::analysis::repair::Addition;
use crate::k8s::custom_requests::json_patch;
use crate::k8s::{ApiError, api, within};
use crate::model::{FIELD_MANAGER, Object};

const ATTEMPTS: usize = 5;

pub async fn add(client: &Client, addition: &Addition) -> Result<(), ApiError> {
    let Object { kind, name } = &addition.object;
    let api = api::of_resource(client, &resource_of(kind), "");
    let mut live = json_patch(&api, name, addition.patch.clone()).await?;
    let mut attempts = 1..ATTEMPTS;
    loop {
        let metadata = &live["metadata"];
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata["resourceVersion"]},
            {"op": "add", "path": "/metadata/managedFields", "value": disowned(&metadata["managedFields"])},
        ]);
        match json_patch(&api, name, patch).await {
            Err(ApiError::Conflict(_)) if attempts.next().is_some() => {
                live = json!(within(api::LONG_CALL, api.get(name)).await?)
            }
            result => return result.map(drop),
        }
    }
}

fn resource_of(kind: &str) -> String {
    let group = match kind {
        "CustomResourceDefinition" => "apiextensions",
        "APIService" => "apiregistration",
        _ => "admissionregistration",
    };
    format!("{}s.{group}.k8s.io", kind.to_lowercase())
}

/// `managedFields`, with no `caBundle` under our name.
fn disowned(managers: &Value) -> Value {
    let mut managers = managers.as_array().cloned().unwrap_or_default();
    managers.retain_mut(|manager| {
        manager["manager"] != FIELD_MANAGER || !remove_bundles(&mut manager["fieldsV1"])
    });
    // The apiserver takes an empty list to mean "no change".
    if managers.is_empty() { json!([{}]) } else { managers.into() }
}

/// Says whether that has emptied `fields`. An empty map would claim the whole field, so it must go too.
fn remove_bundles(fields: &mut Value) -> bool {
    let Some(fields) = fields.as_object_mut().filter(|fields| !fields.is_empty()) else {
        return false;
    };
    fields.retain(|key, inner| key != "f:caBundle" && !remove_bundles(inner));
    fields.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_claim_on_bundles_goes() {
        let bundle = json!({"f:clientConfig": {"f:caBundle": {}}});
        let manager = |name, entry: &Value| json!({"manager": name, "fieldsV1": {"k:a": entry}});
        let mut both = bundle.clone();
        let condition = json!({"f:matchConditions": {}});
        both["f:matchConditions"] = json!({});
        let after = disowned(&json!([manager("helm", &bundle), manager(FIELD_MANAGER, &both)]));
        assert_eq!(after, json!([manager("helm", &bundle), manager(FIELD_MANAGER, &condition)]));
        assert_eq!(disowned(&json!([manager(FIELD_MANAGER, &bundle)])), json!([{}]));
    }
}
