//! Finds what will deadlock a cluster: pure checks over one snapshot of it.

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Report {}
