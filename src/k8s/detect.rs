//! Finds which CNIs and platforms a cluster has, so that nobody can claim the names of the others.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kube::Client;
use kube::api::ListParams;
use serde::de::IgnoredAny;

use super::api::{CLUSTER_ROLE_BINDING, Kind, NAMESPACE, NODE, Partial, api};
use super::{ApiError, within};
use crate::model::objects::Node;
use crate::policy::platforms::{self, Platforms, Signs};
use crate::policy::presets::{self, InstalledCnis};

/// What was found, and why there may be more.
#[derive(Clone, Default, PartialEq)]
pub struct Detection {
    pub platforms: Platforms,
    pub error: Option<ApiError>,
}

pub const UNSEEN: &str = "some of the signs of a platform, whose preset then has to be named";

/// `None` until a node is Ready: before that, the CNI may be yet to be installed.
pub async fn cnis(client: &Client) -> Result<Option<InstalledCnis>, ApiError> {
    if !is_any_node_ready(client).await? {
        return Ok(None);
    }
    let existing = namespaces(client, presets::cni_namespaces()).await?;
    Ok(Some(presets::installed_cnis(|name| existing.contains(name))))
}

/// A sign that cannot be read adds nothing.
pub async fn platforms(client: &Client) -> Detection {
    let bindings = platforms::ALL.iter().flat_map(|it| &it.detect.cluster_role_bindings);
    let (version, groups, bindings) = tokio::join!(
        within(10, client.apiserver_version()),
        within(10, client.list_api_groups()),
        existing(client, CLUSTER_ROLE_BINDING, bindings.map(String::as_str).collect()),
    );
    let error = [version.as_ref().err(), groups.as_ref().err(), bindings.as_ref().err()];
    let mut found =
        Detection { error: error.into_iter().flatten().next().cloned(), ..Detection::default() };
    let seen = Signs {
        versions: version.into_iter().map(|it| it.git_version).collect(),
        api_groups: groups.into_iter().flat_map(|it| it.groups).map(|it| it.name).collect(),
        cluster_role_bindings: bindings.into_iter().flatten().collect(),
    };
    for platform in platforms::ALL.iter().filter(|it| it.is_shown_by(&seen)) {
        match namespaces(client, platform.namespaces().collect()).await {
            Ok(namespaces) => found
                .platforms
                .add(&Platforms { names: [platform.name.clone()].into(), namespaces }),
            Err(error) => found.error = Some(error),
        }
    }
    found
}

/// Those of `names` that exist.
pub async fn namespaces(
    client: &Client,
    names: BTreeSet<&str>,
) -> Result<BTreeSet<String>, ApiError> {
    existing(client, NAMESPACE, names).await
}

async fn existing(
    client: &Client,
    kind: Kind<'_>,
    names: BTreeSet<&str>,
) -> Result<BTreeSet<String>, ApiError> {
    let api = api::<Partial<IgnoredAny>>(client, kind, "");
    let found =
        join_all(Vec::from_iter(names.iter().map(|name| within(10, api.get_opt(name))))).await;
    let named = names.iter().zip(found).map(|(name, it)| Ok(it?.map(|_| (*name).to_owned())));
    named.filter_map(Result::transpose).collect()
}

async fn is_any_node_ready(client: &Client) -> Result<bool, ApiError> {
    let nodes = api::<Partial<Node>>(client, NODE, "");
    let mut page = ListParams::default().limit(50);
    loop {
        let listed = within(10, nodes.list(&page)).await?;
        if listed.iter().any(|node| node.object.is_ready()) {
            return Ok(true);
        }
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(false);
        }
    }
}
