//! A local copy of some objects, kept current by a watch.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::{Configuration, Snapshot, Trouble, api};
use crate::admission::Phase;
use crate::sync::{Lock, Task};

pub struct Mirror<T> {
    view: Arc<Mutex<View<T>>>,
    _watch: Task,
}

pub struct View<T> {
    /// By name. Always a state that the cluster really had, though perhaps an old one.
    pub objects: BTreeMap<String, Arc<T>>,
    pub is_synced: bool,
    /// Why it may be out of date.
    pub trouble: Option<Trouble>,
}

/// Mirrors of both kinds of webhook configuration.
pub struct Configurations(Vec<Mirror<Configuration>>);

/// The apiserver ends a watch after this long, so one that is silent for longer is dead.
const WATCH_SECONDS: u32 = 30;
const MAX_BACKOFF: Duration = Duration::from_secs(2);

impl<T: Send + Sync + 'static> Mirror<T> {
    /// Keeps what `read` makes of each object, and wakes `changed` after each change.
    pub fn start<K>(
        api: Api<K>,
        only: Option<&str>,
        changed: Arc<Notify>,
        read: impl Fn(K) -> Option<T> + Send + Sync + 'static,
    ) -> Self
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let view = Arc::new(Mutex::new(View {
            objects: BTreeMap::new(),
            is_synced: false,
            trouble: None,
        }));
        let mut config = watcher::Config::default().timeout(WATCH_SECONDS);
        config.field_selector = only.map(|name| format!("metadata.name={name}"));
        let shared = view.clone();
        let watch = Task::spawn(async move {
            let mut failures = 0;
            // A fresh list after every error: it is the only sign that the apiserver is back.
            loop {
                let (trouble, had_synced) =
                    follow(api.clone(), config.clone(), &shared, &changed, &read).await;
                failures = if had_synced && !matches!(trouble, Trouble::Forbidden(_)) {
                    0
                } else {
                    failures + 1
                };
                if failures > 0 {
                    shared.locked().trouble = Some(trouble);
                    changed.notify_one();
                }
                tokio::time::sleep(
                    (Duration::from_millis(100) * (1 << failures.min(8))).min(MAX_BACKOFF),
                )
                .await;
            }
        });
        Self { view, _watch: watch }
    }

    pub fn view(&self) -> MutexGuard<'_, View<T>> {
        self.view.locked()
    }
}

async fn follow<K, T>(
    api: Api<K>,
    config: watcher::Config,
    view: &Mutex<View<T>>,
    changed: &Notify,
    read: &impl Fn(K) -> Option<T>,
) -> (Trouble, bool)
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = pin!(watcher::watcher(api, config));
    let (mut listed, mut has_synced) = (BTreeMap::new(), false);
    let entry = |object: K| Some((object.name_any(), Arc::new(read(object)?)));
    loop {
        let next = match has_synced {
            true => Ok(events.next().await),
            false => tokio::time::timeout(Duration::from_secs(15), events.next()).await,
        };
        match next {
            Ok(Some(Ok(Event::Init))) => listed.clear(),
            Ok(Some(Ok(Event::InitApply(object)))) => listed.extend(entry(object)),
            Ok(Some(Ok(Event::InitDone))) => {
                has_synced = true;
                *view.locked() =
                    View { objects: std::mem::take(&mut listed), is_synced: true, trouble: None };
            }
            Ok(Some(Ok(Event::Apply(object)))) => {
                let (name, entry) = (object.name_any(), entry(object));
                let objects = &mut view.locked().objects;
                // `read` may have no use for it any more.
                objects.remove(&name);
                objects.extend(entry);
            }
            Ok(Some(Ok(Event::Delete(object)))) => {
                drop(view.locked().objects.remove(&object.name_any()))
            }
            Ok(Some(Err(error))) => return (explain(error), has_synced),
            Ok(None) | Err(_) => return (Trouble::Away("it does not answer".into()), has_synced),
        }
        if has_synced {
            changed.notify_one();
        }
    }
}

fn explain(error: watcher::Error) -> Trouble {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error.into(),
        other => Trouble::Away(crate::text::excerpt(&other.to_string(), 500)),
    }
}

impl Configurations {
    pub fn all(client: &Client, changed: &Arc<Notify>) -> Self {
        Self::start(client, &[None], changed)
    }

    /// One watch for each name, which RBAC can then limit by name.
    pub fn named(client: &Client, names: &[String], changed: &Arc<Notify>) -> Self {
        Self::start(
            client,
            &names.iter().map(|name| Some(name.as_str())).collect::<Vec<_>>(),
            changed,
        )
    }

    fn start(client: &Client, names: &[Option<&str>], changed: &Arc<Notify>) -> Self {
        let mirror = |phase, name| {
            Mirror::start(api(client, phase), name, changed.clone(), move |object| {
                Configuration::from_object(phase, object).ok()
            })
        };
        Self(names.iter().flat_map(|name| Phase::BOTH.map(|phase| mirror(phase, *name))).collect())
    }

    pub fn is_synced(&self) -> bool {
        self.0.iter().all(|mirror| mirror.view().is_synced)
    }

    pub fn trouble(&self) -> Option<Trouble> {
        self.0.iter().find_map(|mirror| mirror.view().trouble.clone())
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot::new();
        for mirror in &self.0 {
            snapshot.extend(
                mirror
                    .view()
                    .objects
                    .values()
                    .map(|configuration| (configuration.key.clone(), configuration.clone())),
            );
        }
        snapshot
    }
}
