//! The two ConfigMaps in which a guard keeps its record and its replicas' status.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use jiff::Timestamp;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::record::RescueInvocation;
use super::record::{MAX_BYTES, Record};
use crate::admission::Envelope;
use crate::clock;
use crate::k8s::api::{self, LONG_CALL};
use crate::k8s::write::IF_ABSENT;
use crate::k8s::{ApiError, within};
use crate::model::Key;
use crate::model::annotations::{self, Unreadable};
use crate::model::stage::Stage;
use crate::model::{self, Configurations, FIELD_MANAGER};
use crate::text::printable;

/// A guard's `cluster.name` and `cluster.namespace`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuardId {
    pub guard: String,
    pub namespace: String,
}

/// One of the two ConfigMaps, as it was read.
#[derive(Clone)]
pub struct Stored {
    pub name: String,
    namespace: String,
    /// `None` where it does not exist.
    version: Option<String>,
    pub data: BTreeMap<String, String>,
}

/// The guard's writes to them, and its dry runs for the canary and the witnesses.
pub struct OwnWrites {
    pub guard_id: GuardId,
    /// `None` until the apiserver has said who the guard is.
    pub user: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(#[from] ApiError),
    #[error(
        "a later release wrote it, so it is left as it is; use that release, or save and delete the ConfigMap"
    )]
    Newer,
    #[error(
        "it is not a record that can be read; a running guard starts a new one, and keeps the text under the key `damaged`"
    )]
    Damaged,
    #[error("other keys fill the ConfigMap; remove them")]
    Full,
}

const RECORD: &str = "record.json";
const DAMAGED: &str = "damaged";
const CONFIG_MAP_BYTES: usize = 1000 << 10;
const MIN_ROOM: usize = 32 << 10;
/// A conflict means that another writer has succeeded, and each writes seldom.
const ATTEMPTS: usize = 8;

impl GuardId {
    pub fn record_name(&self) -> String {
        format!("{}-record", self.guard)
    }

    pub fn status_name(&self) -> String {
        format!("{}-status", self.guard)
    }

    /// As a message names the ConfigMap `name`.
    pub fn shown(&self, name: &str) -> String {
        printable(&format!("configmap/{name} in {}", self.namespace)).into_owned()
    }

    pub async fn read(&self, client: &Client, name: String) -> Result<Stored, ApiError> {
        let object = match within(LONG_CALL, config_maps(client, &self.namespace).get(&name)).await
        {
            Err(ApiError::NotFound(_)) => None,
            result => Some(result?),
        };
        Ok(self.stored(name, object))
    }

    /// Sets or removes these keys of the status. It can conflict with another replica's write only
    /// if `unchanged` is given.
    pub async fn patch_status(
        &self,
        client: &Client,
        data: Value,
        unchanged: Option<&Stored>,
    ) -> Result<Stored, ApiError> {
        let mut patch = json!({"data": data});
        if let Some(stored) = unchanged {
            patch["metadata"] = json!({"resourceVersion": stored.version});
        }
        let name = self.status_name();
        let api = config_maps(client, &self.namespace);
        let object =
            within(LONG_CALL, api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)))
                .await?;
        Ok(self.stored(name, Some(object)))
    }

    fn stored(&self, name: String, object: Option<DynamicObject>) -> Stored {
        let namespace = self.namespace.clone();
        let Some(mut object) = object else {
            return Stored { name, namespace, version: None, data: BTreeMap::new() };
        };
        let data = serde_json::from_value(object.data["data"].take()).unwrap_or_default();
        Stored { name, namespace, version: object.metadata.resource_version, data }
    }

    pub async fn read_record(&self, client: &Client) -> Result<Option<Record>, Error> {
        let stored = self.read(client, self.record_name()).await?;
        stored.data.get(RECORD).map(|text| Record::parse(text).map_err(Error::from)).transpose()
    }

    /// Lets `change` edit the latest record, and writes the result if `change` returns true.
    pub async fn update_record(
        &self,
        client: &Client,
        change: impl Fn(&mut Record) -> bool,
    ) -> Result<Record, Error> {
        let mut attempts = 1..=ATTEMPTS;
        loop {
            let mut stored = self.read(client, self.record_name()).await?;
            let mut record = stored.take_record()?;
            let room = stored.room().min(MAX_BYTES);
            if room < MIN_ROOM {
                return Err(Error::Full);
            }
            if !change(&mut record) {
                return Ok(record);
            }
            record.trim(room);
            stored.data.insert(RECORD.into(), serde_json::to_string(&record).unwrap_or_default());
            match stored.write(client).await {
                Err(ApiError::Conflict(_)) if attempts.next().is_some() => {}
                result => return Ok(result.map(|()| record)?),
            }
        }
    }

    /// Opens a span for each rescue that began at `from`, and closes those that are over.
    /// `request` is what a person has just asked for these configurations.
    pub async fn note_rescues(
        &self,
        client: &Client,
        cluster: &Configurations,
        from: Timestamp,
        request: Option<(&RescueInvocation, &[Key])>,
    ) -> Result<(), Error> {
        let change = |record: &mut Record| {
            let before = record.rescues.clone();
            let now = clock::now();
            record.note_rescues(rescued(cluster), from, now);
            let (asked, keys) = request.unzip();
            for (key, asked) in keys.into_iter().flatten().cartesian_product(asked) {
                let twin = model::twin_state::TwinState::of(cluster, key);
                let allowed = twin.map(|twin| twin.settings.scope.allowed).unwrap_or_default();
                record.note_request(&key.name, (asked, &allowed), (from, now));
            }
            record.rescues != before
        };
        self.update_record(client, change).await.map(drop)
    }
}

impl Stored {
    pub fn exists(&self) -> bool {
        self.version.is_some()
    }

    /// How many bytes are left for one more key.
    pub fn room(&self) -> usize {
        CONFIG_MAP_BYTES
            .saturating_sub(self.data.iter().map(|(key, text)| key.len() + text.len()).sum())
    }

    /// Fails with a conflict if someone has written it since it was read.
    pub async fn write(&self, client: &Client) -> Result<(), ApiError> {
        let version = self.version.as_deref().unwrap_or(IF_ABSENT);
        let metadata = json!({"name": self.name, "resourceVersion": version, "labels": {"app.kubernetes.io/part-of": FIELD_MANAGER}});
        let mut object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": self.data});
        if self.data.contains_key(RECORD) {
            // A record that a chart once made has its release's labels, by which these tools would prune it.
            object["metadata"]["annotations"] = json!({
                "helm.sh/resource-policy": "keep",
                "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
                "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
            });
        }
        let api = config_maps(client, &self.namespace);
        let params = PatchParams::apply(FIELD_MANAGER).force();
        within(LONG_CALL, api.patch(&self.name, &params, &Patch::Apply(object))).await.map(drop)
    }

    pub async fn delete(&self, client: &Client) -> Result<(), ApiError> {
        let api = config_maps(client, &self.namespace);
        within(LONG_CALL, api.delete(&self.name, &DeleteParams::default())).await.map(drop)
    }

    /// Takes the record out of the data. A damaged record's text is kept under another key, as much
    /// as fits.
    fn take_record(&mut self) -> Result<Record, Error> {
        let new = Record::new(clock::now());
        let Some(mut text) = self.data.remove(RECORD) else { return Ok(new) };
        match Record::parse(&text) {
            Err(Unreadable::Newer) => Err(Error::Newer),
            Err(_) => {
                self.data.remove(DAMAGED);
                text.truncate(text.floor_char_boundary(self.room().saturating_sub(MAX_BYTES / 4)));
                self.data.insert(DAMAGED.into(), text);
                Ok(Record { lost: Some(new.since), ..new })
            }
            Ok(record) => Ok(record),
        }
    }
}

impl OwnWrites {
    pub(super) fn include(&self, request: &Envelope) -> bool {
        let Self { guard_id, user } = self;
        request.resource == "configmaps"
            && request.namespace == guard_id.namespace
            && request.name.strip_prefix(&guard_id.guard).is_some_and(|suffix| {
                ["-record", "-status"].contains(&suffix) || suffix == "-canary" && request.dry_run
            })
            && user.as_ref().is_none_or(|user| *user == request.user)
    }
}

impl From<Unreadable> for Error {
    fn from(why: Unreadable) -> Self {
        if why == Unreadable::Newer { Self::Newer } else { Self::Damaged }
    }
}

fn config_maps(client: &Client, namespace: &str) -> Api<DynamicObject> {
    api::of_resource(client, "configmaps", namespace)
}

/// Each configuration whose twin no guard serves, with the namespaces that `rescue` made critical.
pub fn rescued(cluster: &Configurations) -> BTreeMap<String, BTreeSet<String>> {
    let mut rescued = BTreeMap::<_, BTreeSet<_>>::new();
    for key in annotations::twinned(cluster) {
        if let Some(twin) = model::twin_state::TwinState::of(cluster, &key).filter(|twin| {
            matches!(twin.position.stage, Stage::Rescued | Stage::Skipped) && !twin.calls_guard()
        }) {
            rescued.entry(key.name).or_default().extend(twin.settings.scope.rescued);
        }
    }
    rescued
}
