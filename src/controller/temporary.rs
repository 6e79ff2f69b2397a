//! Witnesses that last for one check by a command, which has no guard to ask.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use kube::Client;
use kube::api::DeleteParams;
use serde_json::json;

use super::random_seed;
use super::session::Error;
use super::tasks::witness::{NOT_IN_FORCE, WitnessOutcome, ask};
use crate::admission::Phase;
use crate::config::Cluster;
use crate::k8s::write::{Effect, apply};
use crate::k8s::{ApiError, api, within};
use crate::model::annotations::WITNESS;
use crate::model::conditions;
use crate::model::{Configuration, Entry, Key};
use crate::plan::witness::{self, Witness};
use crate::text::digest;

pub struct Temporary {
    client: Client,
    /// Its name is random, and is part of each configuration's.
    cluster: Cluster,
    /// By the configuration that each stands for.
    witnesses: Vec<(Key, Witness)>,
    made: Vec<Key>,
}

/// Ends the name of each copy of an entry.
pub const COPY: &str = ".copy.webhook-guard";

impl Temporary {
    pub fn new(client: &Client) -> std::io::Result<Self> {
        let cluster =
            Cluster { name: format!("webhook-guard-{:.8}", random_seed()?), ..Cluster::default() };
        Ok(Self { client: client.clone(), cluster, witnesses: Vec::new(), made: Vec::new() })
    }

    /// Each entry also gets a copy without the guard's condition, for objects with [`Self::label`] alone.
    pub async fn install(&mut self, originals: &[Configuration]) -> Result<(), Error> {
        // A random epoch changes the `caBundle`, so the apiserver opens a new TLS connection.
        let epoch = u8::from_str_radix(&random_seed()?[..2], 16).unwrap_or_default();
        for phase in Phase::BOTH {
            let own = originals.iter().filter(|original| original.key.phase == phase);
            let entries = own.flat_map(|original| {
                original.entries.iter().map(move |entry| (&original.key, entry))
            });
            let mut witnesses = BTreeMap::new();
            for (key, witness) in entries.clone().filter_map(|(key, entry)| {
                Some((key, Witness { epoch, ..Witness::of(phase, entry)? }))
            }) {
                witnesses.insert(witness.id.clone(), witness.clone());
                self.witnesses.push((key.clone(), witness));
            }
            if witnesses.is_empty() {
                continue;
            }
            let Some(mut write) = witness::write(
                (&self.cluster.name, &self.cluster.namespace),
                phase,
                &witnesses,
                None,
            ) else {
                continue;
            };
            let copies = entries
                .filter(|(_, entry)| entry.side_effects().allow_dry_runs())
                .map(|(key, entry)| self.copy(key, entry));
            write.object.entries.extend(copies);
            self.made.push(write.object.key.clone());
            apply(&self.client, &write, Effect::Real).await?;
        }
        Ok(())
    }

    /// Each configuration has its own label, so that one dead webhook does not hide another.
    pub fn label(&self, key: &Key) -> String {
        digest(&format!("{} {key}", self.cluster.name), 16)
    }

    fn copy(&self, key: &Key, entry: &Entry) -> Entry {
        let name = format!("{}{COPY}", digest(&format!("{key} {}", entry.name), 12));
        let mut copy = Entry { name, failure_policy: Some("Fail".into()), ..entry.clone() };
        conditions::remove_conditions(&mut copy);
        copy.rest.entry("objectSelector").or_insert(json!({}))["matchLabels"][WITNESS] =
            self.label(key).into();
        copy
    }

    /// Why the apiserver fails to call each configuration that it does, or why that cannot be told.
    pub async fn failures(&self) -> BTreeMap<Key, String> {
        let failure_of = async |(key, Witness { id, epoch, .. }): &(Key, Witness)| {
            let label = witness::label(id, *epoch);
            let mut result = ask(&self.client, &self.cluster, (id, &label), false).await;
            for _ in 0..25 {
                if result.as_ref().is_err_and(|why| why == NOT_IN_FORCE) {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    result = ask(&self.client, &self.cluster, (id, &label), false).await;
                }
            }
            match result {
                Ok(WitnessOutcome::Failed(why)) | Err(why) => Some((key.clone(), why)),
                Ok(_) => None,
            }
        };
        join_all(self.witnesses.iter().map(failure_of)).await.into_iter().flatten().collect()
    }

    pub async fn remove(&mut self) -> Result<(), ApiError> {
        self.witnesses.clear();
        for key in std::mem::take(&mut self.made) {
            let configurations = api::configurations(&self.client, key.phase);
            match within(api::LONG_CALL, configurations.delete(&key.name, &DeleteParams::default()))
                .await
            {
                Ok(_) | Err(ApiError::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
