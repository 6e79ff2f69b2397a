//! Reads the evidence of which CNIs and platforms a cluster has.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use kube::Client;
use kube::api::ListParams;
use serde::de::IgnoredAny;

use super::api::{self, CLUSTER_ROLE_BINDING, NAMESPACE, Partial};
use super::{ApiError, within};
use crate::model::objects::ClusterRoleBinding;
use crate::policy::Installed;
use crate::policy::installed::Evidence;

/// What was read, and why there may be more.
#[derive(Clone, Default, PartialEq)]
pub struct Detection {
    pub evidence: Evidence,
    pub error: Option<ApiError>,
}

pub const UNSEEN: &str = "which CNI and platform are installed, so critical.presets must name them";

impl Detection {
    /// `recorded` is what a guard found earlier.
    pub fn installed(&self, recorded: &Installed) -> Installed {
        match self.error {
            None => recorded.after(&self.evidence),
            Some(_) => recorded.after_some(&self.evidence),
        }
    }
}

/// Reads all the evidence once, for a command. A guard watches the bindings instead.
pub async fn everything(client: &Client) -> Detection {
    let bindings = api::api::<Partial<ClusterRoleBinding>>(client, CLUSTER_ROLE_BINDING, "");
    let params = ListParams::default();
    let (mut found, listed) = tokio::join!(server(client), within(30, bindings.list(&params)));
    match listed {
        Ok(all) => all.iter().for_each(|binding| binding.object.add_to(&mut found.evidence)),
        Err(error) => found.error = Some(error),
    }
    found
}

/// The apiserver's version and API groups, which anyone may read.
pub async fn server(client: &Client) -> Detection {
    let (version, groups) =
        tokio::join!(within(10, client.apiserver_version()), within(10, client.list_api_groups()));
    let error = version.as_ref().err().or(groups.as_ref().err()).cloned();
    let mut evidence = Evidence::default();
    evidence.signs.versions.extend(version.map(|version| version.git_version));
    let groups = groups.into_iter().flat_map(|list| list.groups);
    evidence.signs.api_groups.extend(groups.map(|group| group.name));
    Detection { evidence, error }
}

/// Those of `names` that exist.
pub async fn namespaces(
    client: &Client,
    names: BTreeSet<&str>,
) -> Result<BTreeSet<String>, ApiError> {
    let api = api::api::<Partial<IgnoredAny>>(client, NAMESPACE, "");
    let found =
        join_all(Vec::from_iter(names.iter().map(|name| within(10, api.get_opt(name))))).await;
    let named = names.iter().zip(found).map(|(name, found)| Ok(found?.map(|_| (*name).to_owned())));
    named.filter_map(Result::transpose).collect()
}
