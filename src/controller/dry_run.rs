//! The guard's own write through admission. It stores nothing, and its label picks who is called.

use http::HeaderValue;
use http::header::CONNECTION;
use kube::Client;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::core::Request;
use serde_json::json;

use crate::config::Cluster;
use crate::k8s::{ApiError, within};
use crate::model::FIELD_MANAGER;

pub struct DryRun<'a> {
    pub label: (&'a str, &'a str),
    pub seconds: u64,
    /// So that the next call may meet another apiserver behind a balancer.
    pub closes_connection: bool,
}

impl DryRun<'_> {
    /// `None` where it was admitted.
    pub async fn refusal(&self, client: &Client, cluster: &Cluster) -> Option<ApiError> {
        let name = format!("{}-canary", cluster.name);
        let (key, value) = self.label;
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {key: value}}});
        let sending = async {
            let mut request =
                Request::new(format!("/api/v1/namespaces/{}/configmaps", cluster.namespace))
                    .patch(
                        &name,
                        &PatchParams::apply(FIELD_MANAGER).dry_run(),
                        &Patch::Apply(object),
                    )
                    .map_err(kube::Error::BuildRequest)?;
            let close =
                self.closes_connection.then_some((CONNECTION, HeaderValue::from_static("close")));
            request.headers_mut().extend(close);
            client.request::<DynamicObject>(request).await
        };
        within(self.seconds, sending).await.err()
    }
}
