//! Puts a config into effect, at the start and whenever its files change.

mod checkups;

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::watch;
use tokio::time::sleep;

use self::checkups::Checkups;
use super::{StartError, live_bundles};
use crate::admin::Guard;
use crate::config::{Config, File, Loader};
use crate::k8s::{Access, Trouble};
use crate::protect::{self, Goal};
use crate::proxy::{Expectation, LiveBundles, Offer, Origin};
use crate::sync::{Lock, Task};

pub struct Reloader {
    guard: Arc<Guard>,
    loader: Loader,
    /// As it was at the start, for the keys that only a restart changes.
    first: File,
    access: Access,
    client: Option<Client>,
    goals: Option<(watch::Sender<Arc<Goal>>, Task)>,
    live_bundles: Option<(watch::Sender<Arc<Config>>, Vec<String>, Task)>,
    checkups: Option<Checkups>,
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
    ) -> Result<Self, StartError> {
        let mut reloader = Self {
            guard,
            loader,
            first: config.file.clone(),
            access,
            client: None,
            goals: None,
            live_bundles: None,
            checkups: None,
        };
        if let (Some(goal), Some(shared)) = (Goal::of(&config), reloader.guard.cluster.clone()) {
            let (goals, receiver) = watch::channel(Arc::new(goal));
            let running = protect::start(
                reloader.client().await?,
                receiver,
                reloader.guard.proxy.clone(),
                shared,
            )?;
            reloader.goals = Some((goals, running));
        }
        reloader.apply(config).await?;
        Ok(reloader)
    }

    pub async fn run(mut self) {
        loop {
            sleep(POLL).await;
            if !self.loader.is_stale() {
                continue;
            }
            loop {
                self.loader.look();
                sleep(QUIET).await;
                if !self.loader.is_stale() {
                    break;
                }
            }
            let problems = match self.loader.load() {
                Ok((config, problems)) => {
                    let mut problems: Vec<_> = problems
                        .iter()
                        .map(ToString::to_string)
                        .chain(self.needs_restart(&config.file))
                        .collect();
                    problems
                        .extend(self.apply(config).await.err().map(|trouble| trouble.to_string()));
                    problems
                }
                Err(problem) => vec![problem.to_string()],
            };
            if problems.is_empty() {
                tracing::info!("reloaded the config and its files");
            }
            for problem in &problems {
                tracing::error!(
                    problem,
                    "cannot use a changed file; its last good contents stay in force"
                );
            }
            *self.guard.config_problems.locked() = problems;
        }
    }

    async fn apply(&mut self, config: Config) -> Result<(), Trouble> {
        let (config, proxy) = (Arc::new(config), self.guard.proxy.clone());
        proxy.router.publish(Origin::File, config.routes.clone());
        proxy.overrides.store(Arc::new(config.file.overrides.clone()));
        if let (Some(goal), Some((goals, _)), true) =
            (Goal::of(&config), &self.goals, identity(&self.first) == identity(&config.file))
        {
            goals.send_replace(Arc::new(goal));
        }
        self.schedule_checkups(&config.file);
        let watching = self.watch_callers(&config).await;
        proxy.serving.offer(Offer {
            identity: config.tls.identity.clone(),
            clients: config.tls.clients.clone(),
            expectations: from_file(&config),
        });
        watching
    }

    /// The guard goes on without them where they cannot start.
    fn schedule_checkups(&mut self, file: &File) {
        match &self.checkups {
            Some(checkups) => checkups.reconfigure(file),
            None if file.doctor.is_none() => {}
            None => {
                self.checkups =
                    Checkups::start(self.guard.clone(), file.clone(), self.access.clone())
                        .inspect_err(|error| tracing::error!(%error, "cannot start doctor's timer"))
                        .ok();
            }
        }
    }

    async fn watch_callers(&mut self, config: &Arc<Config>) -> Result<(), Trouble> {
        let names = &config.file.tls.webhook_configs;
        match &self.live_bundles {
            Some((configs, watched, _)) if watched == names => {
                drop(configs.send_replace(config.clone()))
            }
            _ if names.is_empty() => {
                self.live_bundles = None;
                self.guard
                    .proxy
                    .serving
                    .set_live_bundles(live_bundles::WATCHER, LiveBundles::default());
            }
            _ => {
                let (configs, receiver) = watch::channel(config.clone());
                let task = live_bundles::start(&self.client().await?, receiver, self.guard.clone());
                self.live_bundles = Some((configs, names.clone(), task));
            }
        }
        Ok(())
    }

    /// Made only when a config asks for the apiserver.
    async fn client(&mut self) -> Result<Client, Trouble> {
        match &self.client {
            Some(client) => Ok(client.clone()),
            None => Ok(self.client.insert(self.access.connect().await?).clone()),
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
        let changed = changes.into_iter().filter(|(_, has_changed)| *has_changed);
        changed.map(|(key, _)| {
            self.loader
                .source()
                .error(key, "this change takes effect only at a start; restart the guard")
                .to_string()
        })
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
        Some(Expectation {
            source: "tls.caBundle".into(),
            route: None,
            name,
            bundle: Ok(config.tls.ca_bundle.clone()?),
        })
    };
    names.filter_map(expectation).collect()
}
