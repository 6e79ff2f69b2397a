//! A local copy of some objects, kept current by a list and a watch.
//!
//! kube's `watcher` is not used: it restarts a watch that hangs or ends at once with no pause and
//! no error, so a cache could be stale for ever and nobody would know.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::TryStreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::Denials;
use super::{ApiError, Connection, api, within};
use crate::admission::Phase;
use crate::model::{Configuration, Configurations};
use crate::task::{self, Task};

pub struct Cache<T> {
    contents: watch::Receiver<Contents<T>>,
    _task: Task,
}

pub struct Contents<T> {
    /// The objects, by name. The cluster really had this state, though perhaps some time ago.
    pub objects: BTreeMap<String, Arc<T>>,
    pub is_synced: bool,
    /// The last list failed, so the objects may be of any age.
    pub list_error: Option<ApiError>,
    /// Watches fail, so changes show only at the next list, which is a few seconds away.
    pub watch_error: Option<ApiError>,
}

/// Both kinds of webhook configuration.
pub struct ConfigurationCache(Vec<Cache<Configuration>>);

/// Decides what to keep of an object. It also gets what was kept of it before.
type Read<K, T> = Box<dyn Fn(K, Option<&T>) -> Option<T> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Query {
    pub fields: Option<String>,
    pub labels: Option<String>,
    /// The most objects to keep. Set it wherever tenants can add objects.
    pub room: Option<usize>,
    /// The size of a page, which is 500 by default.
    pub page: Option<u32>,
    /// The guard works without it, so a missing right or kind is tried again only now and then.
    pub is_optional: bool,
    /// How long each watch lasts. A watch that has died in silence is noticed only after that.
    pub watch_seconds: Option<u32>,
    /// Set this where only changes matter. A filtered list might make the apiserver read every
    /// object from etcd.
    pub skips_list: bool,
    /// Called when a watch has gone silent.
    pub on_silence: Option<Arc<dyn Fn() + Send + Sync>>,
}

pub trait Kind: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static {}
impl<K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Kind for K {}

struct Reflector<K, T> {
    api: Api<K>,
    query: Query,
    read: Read<K, T>,
    contents: watch::Sender<Contents<T>>,
    changed: Arc<Notify>,
}

const CALL_SECONDS: u64 = 15;
/// Some load balancers silently drop a connection after four idle minutes, so a watch ends sooner.
const WATCH_SECONDS: u32 = 200;
/// The lengths of the two configuration watches. One short watch is enough to notice a frozen
/// apiserver.
fn configuration_watch_seconds(phase: Phase) -> u32 {
    match phase {
        Phase::Mutating => 10,
        Phase::Validating => 60,
    }
}

/// The apiserver ends a watch on time, so one that is silent for this much longer is dead.
const LATENESS: Duration = Duration::from_secs(3);
/// A watch that has been open for this long works.
const WATCH_PROOF: Duration = Duration::from_secs(3);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    /// Keeps what `read` makes of each object, and notifies `changed` when that changes.
    pub fn start<K: Kind>(
        api: Api<K>,
        query: Query,
        changed: &Arc<Notify>,
        read: Read<K, T>,
    ) -> Self {
        let empty = Contents {
            objects: BTreeMap::new(),
            is_synced: false,
            list_error: None,
            watch_error: None,
        };
        let (sender, contents) = watch::channel(empty);
        let reflector = Reflector { api, query, read, contents: sender, changed: changed.clone() };
        Self { contents, _task: task::spawn("cache", reflector.run()) }
    }

    pub fn contents(&self) -> watch::Ref<'_, Contents<T>> {
        self.contents.borrow()
    }
}

impl<K: Kind, T: PartialEq> Reflector<K, T> {
    async fn run(self) -> Infallible {
        let mut backoff = BACKOFF.build();
        let mut denials = Denials::default();
        loop {
            match self.list().await {
                Err(error) if self.may_stay_quiet(&mut denials, &error) => {}
                Err(error) => self.publish(|contents| contents.list_error = Some(error)),
                Ok(version) => {
                    denials.note_success();
                    let mut has_worked = false;
                    let Err(error) = self.watch(version, &mut has_worked).await;
                    if has_worked {
                        denials.end();
                    }
                    // Reconnect only if an earlier watch worked. Otherwise a slow apiserver would
                    // never get time to answer.
                    if has_worked && error == ApiError::SilentWatch {
                        self.query.on_silence.iter().for_each(|reconnect| reconnect());
                    }
                    if has_worked && error != ApiError::SilentWatch {
                        // Watches that work end too, with 410 Gone. The next list shows a real fault.
                        backoff = BACKOFF.build()
                    } else if !self.may_stay_quiet(&mut denials, &error) {
                        self.publish(|contents| contents.watch_error = Some(error))
                    }
                }
            }
            let pause = if self.query.is_optional { denials.pause(Instant::now()) } else { None };
            sleep(pause.or(backoff.next()).unwrap_or_default()).await;
        }
    }

    /// Whether a brief denial may go unreported. A cache that the guard needs must show that it is
    /// stale, so it stays quiet only if it shows an error already.
    fn may_stay_quiet(&self, denials: &mut Denials, error: &ApiError) -> bool {
        denials.is_passing(error, Instant::now())
            && (self.query.is_optional || self.contents.borrow().error().is_some())
    }

    /// Returns the version to watch from.
    async fn list(&self) -> Result<String, ApiError> {
        if self.query.skips_list {
            let first = ListParams::default().limit(1);
            let (_, metadata) = within(CALL_SECONDS, api::list_page(&self.api, &first)).await?;
            self.publish(|contents| {
                contents.is_synced = true;
                contents.list_error = None;
            });
            return Ok(metadata.resource_version.unwrap_or_default());
        }
        let mut params = ListParams::default().limit(self.query.page.unwrap_or(500));
        params.field_selector = self.query.fields.clone();
        params.label_selector = self.query.labels.clone();
        let mut objects = BTreeMap::new();
        loop {
            let (items, metadata) =
                within(CALL_SECONDS, api::list_page(&self.api, &params)).await?;
            let room = self.room() - objects.len();
            objects.extend(items.into_iter().filter_map(|object| self.read(object)).take(room));
            params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.publish(|contents| {
                    contents.objects = objects;
                    contents.is_synced = true;
                    contents.list_error = None;
                });
                return Ok(metadata.resource_version.unwrap_or_default());
            }
        }
    }

    async fn watch(
        &self,
        mut version: String,
        has_worked: &mut bool,
    ) -> Result<Infallible, ApiError> {
        let params = WatchParams {
            field_selector: self.query.fields.clone(),
            label_selector: self.query.labels.clone(),
            ..WatchParams::default()
        };
        let seconds = self.query.watch_seconds.unwrap_or(WATCH_SECONDS);
        let params = params.timeout(seconds);
        let silence = Duration::from_secs(seconds.into()) + LATENESS;
        let silent = |_| ApiError::SilentWatch;
        loop {
            let opening = within(CALL_SECONDS, self.api.watch(&params, &version));
            let patience = if *has_worked { silence } else { Duration::MAX };
            let mut events = pin!(timeout(patience, opening).await.map_err(silent)??);
            let mut following = pin!(async {
                while let Some(event) =
                    timeout(silence, events.try_next()).await.map_err(silent)??
                {
                    version = self.apply(event)?;
                }
                Ok::<_, ApiError>(())
            });
            if let Ok(ended) = timeout(WATCH_PROOF, &mut following).await {
                ended?;
                return Err(ApiError::Away(
                    "each watch ends at once; check any proxy in front of the apiserver".into(),
                ));
            }
            *has_worked = true;
            // A silent watch also stays open, so that error is cleared only once a watch has ended
            // on time.
            self.clear_watch_error(|error| *error != ApiError::SilentWatch);
            following.await?;
            self.clear_watch_error(|_| true);
        }
    }

    /// Returns the event's version.
    fn apply(&self, event: WatchEvent<K>) -> Result<String, ApiError> {
        let (object, exists) = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
            WatchEvent::Deleted(object) => (object, false),
            WatchEvent::Bookmark(bookmark) => return Ok(bookmark.metadata.resource_version),
            WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
        };
        let name = object.name_any();
        let version = object.resource_version();
        // A deleted object is read too, since `read` may act on what it sees.
        let read = self.read(object);
        let kept = if exists { read } else { None };
        let is_news = {
            let objects = &self.contents.borrow().objects;
            match objects.get(&name) {
                Some(before) => kept.as_ref().is_none_or(|(_, now)| now != before),
                None => kept.is_some() && objects.len() < self.room(),
            }
        };
        if is_news {
            self.publish(|contents| {
                contents.objects.remove(&name);
                contents.objects.extend(kept);
            });
        }
        Ok(version.unwrap_or_default())
    }

    fn room(&self) -> usize {
        self.query.room.unwrap_or(usize::MAX)
    }

    fn read(&self, object: K) -> Option<(String, Arc<T>)> {
        let name = object.name_any();
        let before = self.contents.borrow().objects.get(&name).cloned();
        Some((name, Arc::new((self.read)(object, before.as_deref())?)))
    }

    fn clear_watch_error(&self, is_disproved: impl Fn(&ApiError) -> bool) {
        if self.contents.borrow().watch_error.as_ref().is_some_and(is_disproved) {
            self.publish(|contents| contents.watch_error = None);
        }
    }

    fn publish(&self, change: impl FnOnce(&mut Contents<T>)) {
        self.contents.send_modify(change);
        self.changed.notify_one();
    }
}

impl<T> Contents<T> {
    pub fn error(&self) -> Option<&ApiError> {
        self.list_error.as_ref().or(self.watch_error.as_ref())
    }
}

impl ConfigurationCache {
    /// One watch for each of `names`, which RBAC can then limit by name. `None` stands for all.
    pub fn start<'a>(
        connection: &Connection,
        names: impl IntoIterator<Item = Option<&'a str>>,
        changed: &Arc<Notify>,
    ) -> Self {
        let cache = |phase: Phase, name: Option<&str>| {
            let read = move |object, before: Option<&Configuration>| {
                let mut live = Configuration::from_object(phase, object);
                // Keep the last entries that could be read. Without them its routes would go, and
                // its twin would fail open.
                if let (Some(_), Some(before)) = (&live.undecodable, before) {
                    live.entries = before.entries.clone();
                }
                Some(live)
            };
            let fields = name.map(|name| format!("metadata.name={name}"));
            let api = api::configurations(&connection.client, phase);
            let connection = connection.clone();
            Cache::start(
                api,
                Query {
                    fields,
                    watch_seconds: Some(configuration_watch_seconds(phase)),
                    on_silence: Some(Arc::new(move || connection.reconnect())),
                    ..Query::default()
                },
                changed,
                Box::new(read),
            )
        };
        let caches = names.into_iter().flat_map(|name| Phase::BOTH.map(|phase| cache(phase, name)));
        Self(caches.collect())
    }

    pub fn is_synced(&self) -> bool {
        self.0.iter().all(|cache| cache.contents().is_synced)
    }

    pub fn list_error(&self) -> Option<ApiError> {
        self.0.iter().find_map(|cache| cache.contents().list_error.clone())
    }

    pub fn error(&self) -> Option<ApiError> {
        self.list_error().or(self.0.iter().find_map(|cache| cache.contents().watch_error.clone()))
    }

    pub fn get(&self) -> Configurations {
        let all = self.0.iter().flat_map(|cache| cache.contents().objects.clone().into_values());
        all.map(|configuration| (configuration.key.clone(), configuration)).collect()
    }
}
