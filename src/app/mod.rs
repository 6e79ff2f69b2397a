//! Wires a guard together, and runs it until it is told to stop.

mod doctor_timer;
mod faults;
mod live_bundles;
mod recorder;
mod reload;
#[cfg(unix)]
pub mod socket;
mod wiring;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};

use self::recorder::Recorder;
use self::reload::Reloader;
use self::wiring::Wiring;
use crate::admin::{self, Guard};
use crate::clock;
use crate::config::{ConfigError, Loader, Source};
use crate::controller::ClusterStatus;
use crate::k8s::{Access, ApiError};
use crate::proxy::{self, Proxy};
use crate::task::{self, Task, TaskDied};
use crate::telemetry::Metrics;

/// A guard whose config is valid and whose ports are claimed.
pub struct App {
    pub guard: Arc<Guard>,
    pub admin: SocketAddr,
    socket: TcpSocket,
    drain_delay: Duration,
    wiring: Arc<Wiring>,
    recorder: Option<(Arc<Recorder>, [Task; 5])>,
    tasks: Vec<Task>,
}

#[derive(Debug, thiserror::Error)]
pub enum AppError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Cluster(#[from] ApiError),
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    TaskDied(#[from] TaskDied),
}

const BACKLOG: u32 = 1024;

impl App {
    pub async fn start(source: Source, access: Access) -> Result<Self, AppError> {
        let mut loader = Loader::new(source);
        let (config, _) = loader.load()?;
        let file = &config.file;
        let unbindable = |key, address: SocketAddr, error: io::Error| {
            loader.source().error(key, format!("cannot listen on {address}: {error}; stop what is using that port, or choose another address"))
        };
        #[cfg(unix)]
        let own_socket = socket::listen()?;
        #[cfg(not(unix))]
        let own_socket = None::<Infallible>;
        // Scrapes of a shared admin port would mix two guards' counters. So if probes can use the
        // socket instead, this guard waits until the port is free.
        let takes_turns = file.reuse_port && own_socket.is_some();
        let admin = match listen(file.admin.0, file.reuse_port && !takes_turns) {
            Err(error) if takes_turns && error.kind() == io::ErrorKind::AddrInUse => None,
            admin => Some(admin.map_err(|error| unbindable("admin", file.admin.0, error))?),
        };
        let socket = proxy::bind(file.listen.0, file.reuse_port)
            .map_err(|error| unbindable("listen", file.listen.0, error))?;

        let guard = Arc::new(Guard {
            proxy: Arc::new(Proxy::new(file, Metrics::new()?)),
            listen: socket.local_addr()?,
            is_listening: false.into(),
            config_problems: Default::default(),
            findings: Default::default(),
            record: Default::default(),
            cluster: file.cluster.as_ref().map(|_| ClusterStatus::default()).into(),
        });
        let drain_delay = file.drain_delay.0;
        let admin_address = admin.as_ref().map_or(Ok(file.admin.0), TcpListener::local_addr)?;
        let wiring = Arc::new(Wiring::new(guard.clone(), file.cluster.is_some()));
        let reloader =
            Reloader::start(guard.clone(), loader, config, access, wiring.clone()).await?;
        let recorder =
            reloader.recorder.as_ref().map(|recorder| (recorder.clone(), recorder.start()));
        let proxy = guard.proxy.clone();
        let rechecks =
            async move { proxy.bypasses.run_rechecks(|route| proxy.router.backend(route)).await };
        let tasks = vec![
            task::spawn(
                "admin port",
                serve_admin(guard.clone(), admin, admin_address, own_socket.is_some()),
            ),
            task::spawn("reload", reloader.run()),
            task::spawn("rechecks", rechecks),
            task::spawn("housekeeping", keep_house(guard.proxy.clone())),
        ];
        #[cfg(unix)]
        let tasks = tasks
            .into_iter()
            .chain(own_socket.map(|listener| socket::serve(guard.clone(), listener)))
            .collect();
        tracing::info!(version = env!("CARGO_PKG_VERSION"), listen = %guard.listen, admin = %admin_address, "starting");
        Ok(Self { guard, admin: admin_address, socket, drain_delay, wiring, recorder, tasks })
    }

    /// Drains and returns at `stop`, or with an error when a background task dies.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), AppError> {
        self.serve(async {
            tokio::select! { () = stop => {}, _ = task::DEATH.wait() => {} }
        })
        .await?;
        task::DEATH.get().map_or(Ok(()), |death| Err((*death).into()))
    }

    async fn serve(self, stop: impl Future<Output = ()>) -> io::Result<()> {
        let guard = &self.guard;
        let mut stop = pin!(stop);
        // Listen only once every route is known. Until then, calls go to a replica that has synced;
        // a 404 from this one would make the twin fail open.
        tokio::select! {
            () = self.wiring.routes_are_known() => {}
            () = &mut stop => return Ok(()),
        }
        let listener = self.socket.listen(BACKLOG).map_err(|error| {
            io::Error::other(format!("cannot listen on {}: {error}", guard.listen))
        })?;
        guard.is_listening.store(true, Relaxed);
        tracing::info!(listen = %guard.listen, "ready");
        let stop = async {
            stop.await;
            self.wiring.hand_over().await;
        };
        proxy::serve(guard.proxy.clone(), listener, stop, self.drain_delay).await;
        guard.proxy.bypasses.summarise();
        if let Some((recorder, its_tasks)) = self.recorder {
            drop((its_tasks, self.tasks));
            recorder.finish().await;
        }
        tracing::info!("stopped");
        Ok(())
    }
}

fn listen(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    proxy::bind(address, reuse_port)?.listen(BACKLOG)
}

async fn serve_admin(
    guard: Arc<Guard>,
    mut listener: Option<TcpListener>,
    address: SocketAddr,
    has_socket: bool,
) -> Infallible {
    if listener.is_none() {
        tracing::info!(admin = %address, "the admin port is in use; waiting to take it over");
    }
    loop {
        if let Some(listener) = listener {
            return admin::serve_port(guard, listener, has_socket).await;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
        listener = listen(address, false).ok();
    }
}

/// Periodic work: reports expired overrides, rechecks the certificate, logs summaries, frees buffers.
async fn keep_house(proxy: Arc<Proxy>) -> Infallible {
    let mut reported = Vec::new();
    let mut seconds = 0_u64;
    loop {
        let mut expired = Vec::clone(&proxy.overrides.load());
        expired.retain(|override_| override_.is_expired(clock::now()));
        for new in expired.iter().filter(|override_| !reported.contains(*override_)) {
            tracing::warn!(name = %crate::text::printable(&new.name), expires = %new.expires, "an override has expired, and admits nothing; remove it from the config");
        }
        reported = expired;
        tokio::time::sleep(Duration::from_secs(1)).await;
        seconds += 1;
        if seconds.is_multiple_of(2) {
            proxy.serving.reassess();
        }
        if seconds.is_multiple_of(10) {
            proxy.bypasses.summarise();
            proxy.capacity.buffers.release();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::trust::mint::Authority;

    #[tokio::test]
    async fn a_background_task_that_dies_ends_the_guard_and_one_that_is_dropped_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let now = jiff::Timestamp::now();
        let ca = Authority::new("ca", now..now + Duration::from_secs(60)).unwrap();
        let issued = ca.issue(&["localhost"], ca.validity()).unwrap();
        let route = json!({"name": "r", "backend": {"url": "https://127.0.0.1:1", "ca": "pem"}});
        let config = json!({"listen": "127.0.0.1:0", "admin": "127.0.0.1:0", "drainDelay": "0s", "tls": {"cert": "pem", "key": "pem"}, "routes": [route]});
        std::fs::write(folder.path().join("pem"), issued.certificate + &issued.key).unwrap();
        std::fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let start = || App::start(Source::at(&folder.path().join("config")), Access::default());

        // Stopping drops every task of the guard's own.
        start().await.unwrap().run(std::future::ready(())).await.unwrap();
        let app = start().await.unwrap();
        let guard = app.guard.clone();
        let _task = task::spawn("doomed", async move {
            while !guard.is_ready() {
                tokio::task::yield_now().await;
            }
            panic!("injected")
        });
        let guard = app.guard.clone();
        let running = app.run(std::future::pending());
        let ended = tokio::time::timeout(Duration::from_secs(60), running).await.unwrap();
        assert!(ended.unwrap_err().to_string().contains("\"doomed\" died") && !guard.is_ready());
    }
}
