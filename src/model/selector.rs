//! Label selectors. kube evaluates them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{self, SelectorExt};
use serde::Deserialize;

pub type Labels = BTreeMap<String, String>;

/// An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "LabelSelector")]
pub struct Selector(pub core::Selector);

impl Selector {
    /// A Service's `selector`, or a pod's `nodeSelector`.
    pub fn of(labels: &Labels) -> Self {
        Self(labels.clone().into_iter().collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.matches(labels)
    }
}

/// An item of a `namespaceSelector`'s `matchExpressions` that leaves these out.
pub fn not_named(namespaces: &BTreeSet<String>) -> serde_json::Value {
    serde_json::json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": namespaces})
}

impl TryFrom<LabelSelector> for Selector {
    type Error = String;

    fn try_from(selector: LabelSelector) -> Result<Self, Self::Error> {
        if selector.match_expressions.iter().flatten().any(|expression| expression.key.is_empty()) {
            return Err("one of its matchExpressions has no `key`".into());
        }
        let cure = "use In or NotIn with values, or Exists or DoesNotExist without";
        selector.try_into().map(Self).map_err(|why| format!("{why}; {cure}"))
    }
}
