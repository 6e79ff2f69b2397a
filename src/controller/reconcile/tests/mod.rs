//! Replicas against a cluster in memory, in which every write lands at once.

mod cannot_call;
mod detection;
mod passes;
mod replicas;
mod rings;
mod standby;
mod witnesses;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::admission::Phase;
use crate::config::Source;
use crate::controller::Protection;
use crate::controller::authority::Authorities;
use crate::controller::tasks::surveyor::{SurveyInput, SurveyResult};
use crate::k8s::Namespaces;
use crate::k8s::detect::Detection;
use crate::model::annotations::{self, CANARY, Canary};
use crate::model::conditions::CONDITION;
use crate::model::standby::Witnesses;
use crate::model::{Configuration, Target};
use crate::trust::mint::Authority;

struct Replica {
    config: ControllerConfig,
    memory: Memory,
    published: Published,
    service_lookup: Option<Result<(), ApiError>>,
    cache_error: Option<(ApiError, bool)>,
    write_errors: BTreeMap<Key, String>,
    now: Instant,
    wall_clock: Timestamp,
    reachability: Reachability,
    watched: fn() -> Watched,
    /// Under each name, with no endpoint.
    service: Option<Arc<crate::model::objects::Service>>,
    /// What the last pass asked for.
    namespaces: Option<Namespaces>,
    is_survey_stuck: bool,
    seed: String,
    is_stopping: bool,
    written: Vec<Configuration>,
    may_have_witnesses: bool,
}

const WAY_IN: [&str; 3] = ["Create 0--webhook-guard-canary", "Create hook--guard", "Update hook"];

fn key(name: &str) -> Key {
    Key { phase: Phase::Validating, name: name.into() }
}

fn cluster(names: &[&str]) -> Configurations {
    let original = |name: &&str| {
        let config =
            json!({"service": {"namespace": "vendor", "name": "hook"}, "caBundle": "eA=="});
        let entries =
            vec![serde_json::from_value(json!({"name": "e", "clientConfig": config, "rules": [{"apiGroups": [""], "apiVersions": ["*"], "resources": ["pods"], "operations": ["*"]}]})).unwrap()];
        (key(name), Arc::new(Configuration { entries, ..Configuration::new(key(name)) }))
    };
    names.iter().map(original).collect()
}

fn edit(cluster: &mut Configurations, key: &Key, change: impl FnOnce(&mut Configuration)) {
    change(Arc::make_mut(cluster.get_mut(key).unwrap()));
}

fn revert(cluster: &mut Configurations) {
    edit(cluster, &key("hook"), |live| conditions::set_condition(&mut live.entries[0], None));
}

fn condition(cluster: &Configurations) -> &str {
    cluster[&key("hook")].entries[0].condition(CONDITION).unwrap()
}

fn names(writes: &[(Key, Write)]) -> Vec<String> {
    writes
        .iter()
        .map(|(_, write)| format!("{:?} {}", write.action, write.object.key.name))
        .collect()
}

fn states(outputs: &Outputs) -> Vec<String> {
    let line = |protection: &Protection| {
        format!("{} {}: {}", protection.configuration, protection.state.as_ref(), protection.why)
    };
    outputs.status.protection.iter().map(line).collect()
}

fn reaches(trouble: Option<&str>) -> Reachability {
    Reachability::Reaches {
        trouble: trouble.map(Into::into),
        is_down: false,
        verdict_at: None,
        has_failed_calls: false,
    }
}

fn listed() -> Watched {
    let namespaces = Some((Namespaces::All, BTreeMap::new()));
    Watched { namespaces, bindings: Some(Detection::default()), ..Watched::default() }
}

/// A ClusterRoleBinding names this account.
fn with_binding(namespace: &str, account: &str) -> Watched {
    let mut found = Detection::default();
    found.evidence.bound_accounts.insert((namespace.into(), account.into()));
    Watched { bindings: Some(found), ..listed() }
}

/// An item with no mode gets `split`.
fn protecting(mut protect: Value, rules: Value) -> ControllerConfig {
    for item in protect.as_array_mut().unwrap() {
        item.as_object_mut().unwrap().entry("mode").or_insert("split".into());
    }
    let cluster = json!({"advertise": {"url": "https://guard"}, "protect": protect});
    let file = json!({"cluster": cluster, "critical": {"rules": rules}}).to_string();
    let file = Source::default().read_from(file.as_bytes()).unwrap();
    ControllerConfig { policy: file.policy(), cluster: file.cluster.unwrap(), ..Default::default() }
}

impl Replica {
    /// It protects `hook`, and each of its tasks has good news.
    fn new() -> Self {
        let config = protecting(json!([{"name": "hook"}]), json!([]));
        let now = Instant::now();
        let time = Timestamp::now();
        let all = vec![Authority::new("ca", time..time + Duration::from_hours(24)).unwrap()];
        let mut published = Published {
            authorities: Some(Authorities { all, unsaved: None, clock: (time, now) }),
            platforms: Some(Default::default()),
            installation: Some(crate::k8s::installation::OwnInstallation::Unsuited),
            ..Published::default()
        };
        published.reach.record(&config.cluster.address().unwrap(), Ok(()));
        let memory = Default::default();
        let write_errors = Default::default();
        Self {
            config,
            memory,
            published,
            service_lookup: Some(Ok(())),
            cache_error: None,
            write_errors,
            now,
            wall_clock: Timestamp::UNIX_EPOCH,
            reachability: reaches(None),
            watched: listed,
            service: None,
            namespaces: None,
            is_survey_stuck: false,
            seed: "seed".into(),
            is_stopping: false,
            written: Vec::new(),
            may_have_witnesses: false,
        }
    }

    /// The same CA, and a config that is loaded later.
    fn successor(&self, protect: Value, rules: Value) -> Self {
        Self {
            config: protecting(protect, rules),
            published: self.published.clone(),
            ..Self::new()
        }
    }

    /// With whatever watch or survey the pass needs done at once.
    fn pass(&mut self, cluster: &Configurations) -> Outputs {
        loop {
            let (wanted, input) = self.with_inputs(cluster, |inputs| {
                let shared = crate::model::standby::Shared::installed(cluster);
                survey::next(
                    inputs,
                    &selection::originals(cluster, &TwinState::all(cluster)),
                    &shared,
                )
            });
            let is_new = |input: &SurveyInput| *input != *self.published.surveyed.of;
            match input.filter(is_new) {
                _ if wanted.namespaces != self.namespaces => self.namespaces = wanted.namespaces,
                Some(input) if !self.is_survey_stuck => {
                    self.published.surveyed = Arc::new(SurveyResult::new(Arc::new(input)))
                }
                _ => break,
            }
        }
        let before = std::mem::take(&mut self.memory);
        let (outputs, after) = self.with_inputs(cluster, |inputs| reconcile(inputs, before));
        self.memory = after;
        self.written.clear();
        outputs
    }

    fn with_inputs<T>(&self, cluster: &Configurations, work: impl FnOnce(&Inputs<'_>) -> T) -> T {
        let services = cluster
            .values()
            .flat_map(|live| &live.entries)
            .flat_map(|entry| &entry.client_config.service);
        let lookup = services.filter_map(|service| {
            let listed = self.service_lookup.clone()?;
            Some((service.key(), listed.map(|()| (self.service.clone(), Vec::new()))))
        });
        let witnesses = Witnesses::key("webhook-guard", Phase::Validating);
        let refusals = (!self.may_have_witnesses).then(|| (witnesses, "forbidden".into()));
        let reachability =
            |key: &Key| (format!("{}/validating/e", key.name).into(), self.reachability.clone());
        let mut watched = (self.watched)();
        watched.namespaces =
            self.namespaces.clone().zip(watched.namespaces.map(|(_, listed)| listed));
        work(&Inputs {
            watched,
            reachabilities: cluster.keys().map(reachability).collect(),
            config: &self.config,
            configurations: cluster.clone(),
            is_synced: !cluster.is_empty(),
            is_stale: matches!(self.cache_error, Some((_, true))),
            cache_error: self.cache_error.clone().map(|(error, _)| error),
            services: Services { all: lookup.collect(), watch_error: None },
            published: self.published.clone(),
            writes: WriteResults {
                errors: self.write_errors.clone(),
                refusals: refusals.into_iter().collect(),
                written: self.written.clone(),
                ..WriteResults::default()
            },
            is_stopping: self.is_stopping,
            seed: &self.seed,
            now: self.now,
            wall_clock: self.wall_clock,
        })
    }

    /// Passes until nothing is left to write. Returns the writes, less those that only add or drop
    /// a witness, and the last pass's outputs.
    fn settle(&mut self, cluster: &mut Configurations) -> (Vec<String>, Outputs) {
        let mut made = Vec::new();
        let mut passes = 0;
        loop {
            let outputs = self.pass(cluster);
            if outputs.writes.is_empty() {
                return (made, outputs);
            }
            passes += 1;
            assert!(passes < 20, "it never ends: {made:?}");
            for (key, write) in outputs.writes {
                if !adds_or_drops_witnesses(&write, cluster) {
                    made.extend(names(&[(key, write.clone())]));
                }
                write.pretend(cluster);
                self.written.extend(annotations::is_ours(&write.object).then_some(write.object));
            }
        }
    }
}

fn adds_or_drops_witnesses(write: &Write, cluster: &Configurations) -> bool {
    let epochs = |live: &Configuration| Witnesses::read(live).ok().map(|stored| stored.epochs);
    let before = cluster.get(&write.object.key).and_then(|live| epochs(live)).unwrap_or_default();
    epochs(&write.object).is_some_and(|after| {
        after.iter().all(|(id, epoch)| before.get(id).is_none_or(|was| was == epoch))
    })
}

fn protected() -> (Replica, Configurations) {
    let mut replica = Replica::new();
    let mut cluster = cluster(&["hook"]);
    assert_eq!(replica.settle(&mut cluster).0, WAY_IN);
    (replica, cluster)
}
