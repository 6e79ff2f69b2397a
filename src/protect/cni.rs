//! Finds which CNIs a cluster has, so that nobody can claim the namespaces of the others.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::api::ListParams;
use kube::{Api, Client};

use crate::k8s::{Trouble, within};
use crate::policy::presets::{self, InstalledCnis};

/// `None` until a node is Ready: before that, the CNI may be yet to be installed.
pub async fn detect(client: &Client) -> Result<Option<InstalledCnis>, Trouble> {
    if !is_any_node_ready(client).await? {
        return Ok(None);
    }
    let (namespaces, mut existing) = (Api::<Namespace>::all(client.clone()), BTreeSet::new());
    for name in presets::cni_namespaces() {
        existing.extend(within(10, namespaces.get_metadata_opt(name)).await?.map(|_| name));
    }
    Ok(Some(presets::installed_cnis(|name| existing.contains(name))))
}

async fn is_any_node_ready(client: &Client) -> Result<bool, Trouble> {
    let (nodes, mut page) = (Api::<Node>::all(client.clone()), ListParams::default().limit(50));
    loop {
        let listed = within(10, nodes.list(&page)).await?;
        let mut conditions = listed
            .items
            .iter()
            .filter_map(|node| node.status.as_ref()?.conditions.as_ref())
            .flatten();
        if conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
            return Ok(true);
        }
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(false);
        }
    }
}
