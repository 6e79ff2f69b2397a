//! The guard's own write through admission. It stores nothing, and its labels pick who is called.

use http::HeaderValue;
use http::header::{CONNECTION, WARNING};
use kube::Client;
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::core::Request;
use serde_json::{Map, json};

use crate::config::Cluster;
use crate::k8s::{ApiError, within};
use crate::model::FIELD_MANAGER;

pub struct DryRun<'a> {
    pub labels: &'a [(&'a str, &'a str)],
    pub seconds: u64,
    /// Closing the connection lets the next call reach another apiserver behind a load balancer.
    pub closes_connection: bool,
}

impl DryRun<'_> {
    /// `None` where it was admitted.
    pub async fn refusal(&self, client: &Client, cluster: &Cluster) -> Option<ApiError> {
        let sending = async { client.request::<DynamicObject>(self.request(cluster)?).await };
        within(self.seconds, sending).await.err()
    }

    /// Whether its answer has this warning, whatever else it says.
    pub async fn is_warned(&self, client: &Client, cluster: &Cluster, warning: &str) -> bool {
        let sending = async { client.send(self.request(cluster)?.map(Into::into)).await };
        let has_warning =
            |header: &HeaderValue| header.to_str().is_ok_and(|text| text.contains(warning));
        within(self.seconds, sending)
            .await
            .is_ok_and(|answer| answer.headers().get_all(WARNING).iter().any(has_warning))
    }

    fn request(&self, cluster: &Cluster) -> kube::Result<http::Request<Vec<u8>>> {
        let name = format!("{}-canary", cluster.name);
        let labels =
            Map::from_iter(self.labels.iter().map(|(key, value)| ((*key).into(), json!(value))));
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": labels}});
        let mut request =
            Request::new(format!("/api/v1/namespaces/{}/configmaps", cluster.namespace))
                .patch(&name, &PatchParams::apply(FIELD_MANAGER).dry_run(), &Patch::Apply(object))
                .map_err(kube::Error::BuildRequest)?;
        let close =
            self.closes_connection.then_some((CONNECTION, HeaderValue::from_static("close")));
        request.headers_mut().extend(close);
        Ok(request)
    }
}
