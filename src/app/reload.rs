//! Puts a config into effect, at the start and whenever its files change.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::doctor_timer::Timer;
use super::recorder::Recorder;
use super::wiring::Wiring;
use super::{AppError, live_bundles};
use crate::admin::Guard;
use crate::config::{Config, ConfigError, File, Loader};
use crate::controller::{self, ControllerConfig};
use crate::k8s::{Access, ApiError, Connection};
use crate::proxy::{LiveBundles, Origin, ServingConfig};
use crate::task::{self, Task};
use crate::trust::Expectation;

pub struct Reloader {
    guard: Arc<Guard>,
    loader: Loader,
    /// As it was at the start, for the keys that only a restart changes.
    first: File,
    access: Access,
    connection: Option<Connection>,
    controller: Option<(watch::Sender<Arc<ControllerConfig>>, Task)>,
    live_bundles: Option<(watch::Sender<Arc<Config>>, Task)>,
    doctor: Option<Timer>,
    pub recorder: Option<Arc<Recorder>>,
}

const POLL: Duration = Duration::from_millis(500);
/// A file that is being written can be valid and incomplete. It counts once it has stopped changing.
const QUIET: Duration = Duration::from_millis(100);

impl Reloader {
    pub async fn start(
        guard: Arc<Guard>,
        loader: Loader,
        config: Config,
        access: Access,
        wiring: Arc<Wiring>,
    ) -> Result<Self, AppError> {
        let first = config.file.clone();
        let mut reloader = Self {
            guard,
            loader,
            first,
            access,
            connection: None,
            controller: None,
            live_bundles: None,
            doctor: None,
            recorder: None,
        };
        if let Some(config) = ControllerConfig::of(&config) {
            let connection = reloader.connection().await?;
            let seed = controller::random_seed()?;
            let guard = reloader.guard.clone();
            let id = format!("{:.12}", controller::random_seed()?);
            reloader.recorder = Some(Arc::new(Recorder::new(
                guard.clone(),
                connection.client.clone(),
                &config.cluster,
                id,
            )));
            let (configs, receiver) = watch::channel(Arc::new(config));
            let cluster = (connection, reloader.access.clone());
            let running =
                task::spawn("controller", controller::run(cluster, receiver, seed, wiring));
            reloader.controller = Some((configs, running));
        }
        reloader.apply(config).await?;
        Ok(reloader)
    }

    pub async fn run(mut self) -> Infallible {
        loop {
            sleep(POLL).await;
            if !self.loader.is_stale() {
                continue;
            }
            loop {
                self.loader.mark_seen();
                sleep(QUIET).await;
                if !self.loader.is_stale() {
                    break;
                }
            }
            let problems = self.reload().await.unwrap_or_else(|problem| vec![problem.to_string()]);
            if problems.is_empty() {
                tracing::info!("reloaded the config and its files");
            }
            for problem in &problems {
                tracing::error!(
                    problem,
                    "cannot use a changed file; its last good contents stay in force"
                );
            }
            *self.guard.config_problems.lock() = problems;
        }
    }

    /// Puts the config into effect, and returns the problems of files whose last good contents it kept.
    async fn reload(&mut self) -> Result<Vec<String>, ConfigError> {
        let (config, problems) = self.loader.load()?;
        let mut problems: Vec<_> = problems.iter().map(ToString::to_string).collect();
        problems.extend(self.needs_restart(&config.file));
        problems.extend(self.apply(config).await.err().map(|error| error.to_string()));
        Ok(problems)
    }

    async fn apply(&mut self, config: Config) -> Result<(), ApiError> {
        let config = Arc::new(config);
        let proxy = self.guard.proxy.clone();
        proxy.router.publish(Origin::File, config.routes.clone());
        proxy.overrides.store(Arc::new(config.file.overrides.clone()));
        if let Some((configs, _)) = &self.controller
            && let Some(next) = ControllerConfig::of(&config)
            && identity(&self.first) == identity(&config.file)
        {
            self.recorder
                .iter()
                .for_each(|recorder| *recorder.settings.lock() = next.cluster.record);
            configs.send_replace(Arc::new(next));
        }
        self.schedule_doctor(&config.file);
        let watching = self.watch_callers(&config).await;
        proxy.serving.offer(ServingConfig {
            identity: config.tls.identity.clone(),
            clients: config.tls.clients.clone(),
            expectations: from_file(&config),
        });
        watching
    }

    /// The guard goes on without the timer where that cannot start.
    fn schedule_doctor(&mut self, file: &File) {
        match &self.doctor {
            Some(timer) => timer.reconfigure(file),
            None if file.doctor.is_none() => {}
            None => match Timer::start(self.guard.clone(), file.clone(), self.access.clone()) {
                Ok(timer) => self.doctor = Some(timer),
                Err(error) => tracing::error!(%error, "cannot start doctor's timer"),
            },
        }
    }

    async fn watch_callers(&mut self, config: &Arc<Config>) -> Result<(), ApiError> {
        let names = &config.file.tls.webhook_configs;
        match &self.live_bundles {
            Some((configs, _)) if configs.borrow().file.tls.webhook_configs == *names => {
                drop(configs.send_replace(config.clone()))
            }
            _ if names.is_empty() => {
                self.live_bundles = None;
                let serving = &self.guard.proxy.serving;
                serving.set_live_bundles(live_bundles::WATCHER, LiveBundles::default());
            }
            _ => {
                let (configs, receiver) = watch::channel(config.clone());
                let task =
                    live_bundles::start(&self.connection().await?, receiver, self.guard.clone());
                self.live_bundles = Some((configs, task));
            }
        }
        Ok(())
    }

    /// Made only when a config asks for the apiserver.
    async fn connection(&mut self) -> Result<Connection, ApiError> {
        match &self.connection {
            Some(connection) => Ok(connection.clone()),
            None => Ok(self.connection.insert(self.access.stay_connected().await?).clone()),
        }
    }

    fn needs_restart(&self, new: &File) -> impl Iterator<Item = String> {
        let old = &self.first;
        let changes = [
            ("listen", old.listen != new.listen),
            ("admin", old.admin != new.admin),
            ("reusePort", old.reuse_port != new.reuse_port),
            ("drainDelay", old.drain_delay != new.drain_delay),
            ("limits", old.limits != new.limits),
            ("denialLoops", old.denial_loops != new.denial_loops),
            ("rechecks", old.rechecks != new.rechecks),
            ("cluster", identity(old) != identity(new)),
        ];
        let why = "this change takes effect only at a start; restart the guard";
        let changed = changes.into_iter().filter(|(_, has_changed)| *has_changed);
        changed.map(move |(key, _)| self.loader.source().error(key, why).to_string())
    }
}

/// Which guard this is, in its cluster.
fn identity(file: &File) -> Option<(&str, &str)> {
    file.cluster.as_ref().map(|cluster| (cluster.name.as_str(), cluster.namespace.as_str()))
}

fn from_file(config: &Config) -> Vec<Expectation> {
    let names = &config.file.tls.names;
    let names = names.iter().cloned().map(Some).chain(names.is_empty().then_some(None));
    let expectation = |name| {
        let source = "tls.caBundle".into();
        let bundle = Ok(config.tls.ca_bundle.clone()?);
        Some(Expectation { source, route: None, name, bundle })
    };
    names.filter_map(expectation).collect()
}
