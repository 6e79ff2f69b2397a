//! Kubernetes Events from the guard.

use kube::Client;
use serde_json::Value;

use super::{ApiError, api};
use crate::clock;
use crate::model::FIELD_MANAGER;

/// Creates an Event. Replicas choose the same `id` for the same news, so it usually appears only
/// once.
pub async fn create(client: &Client, id: &str, mut event: Value) -> Result<(), ApiError> {
    event["eventTime"] = format!("{:.6}", clock::now()).into();
    event["reportingComponent"] = FIELD_MANAGER.into();
    event["reportingInstance"] = instance().into();
    // An Event about a cluster-scoped object goes in kube-system, where a dead webhook cannot block
    // it.
    let namespace =
        event["involvedObject"]["namespace"].as_str().filter(|namespace| !namespace.is_empty());
    let events = api::of_resource(client, "events", namespace.unwrap_or("kube-system"));
    match api::create(&events, Some(format!("webhook-guard.{id}")), event).await {
        Ok(_) | Err(ApiError::Conflict(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// This pod's name. On the host's network, `HOSTNAME` is the node's.
pub fn instance() -> String {
    let named =
        ["POD_NAME", "HOSTNAME"].into_iter().find_map(|variable| std::env::var(variable).ok());
    crate::text::excerpt(named.as_deref().unwrap_or(FIELD_MANAGER), 120)
}
