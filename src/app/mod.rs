//! Wires a guard together, and runs it until it is told to stop.

mod live_bundles;
mod reload;

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, UnixListener};

use self::reload::Reloader;
use crate::admin::{self, Guard};
use crate::config::{ConfigError, Loader, Source};
use crate::k8s::{Access, Trouble};
use crate::ledger::recheck;
use crate::proxy::{self, Proxy};
use crate::sync::Task;
use crate::telemetry::Metrics;

/// A guard whose config is valid and whose ports are claimed.
pub struct App {
    pub guard: Arc<Guard>,
    pub admin: SocketAddr,
    socket: TcpSocket,
    drain_delay: Duration,
    _tasks: Vec<Task>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Cluster(#[from] Trouble),
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Names a Unix socket on which this process alone answers as on its admin port. It is a variable
/// so that `status`, run in the same container, finds the socket with no flag.
pub const SOCKET_VARIABLE: &str = "WEBHOOK_GUARD_SOCKET";

const BACKLOG: u32 = 1024;

impl App {
    pub async fn start(source: Source, access: Access) -> Result<Self, StartError> {
        let mut loader = Loader::new(source);
        let (config, _) = loader.load()?;
        let file = &config.file;
        let unbindable = |key, address: SocketAddr, error: io::Error| {
            loader.source().error(key, format!("cannot listen on {address}: {error}; stop what is using that port, or choose another address"))
        };
        let own_socket = socket_path().map(|path| listen_at(&path)).transpose()?;
        // Scrapes of a shared port would mix two guards' counters. A guard that can be probed
        // through its socket therefore waits its turn for the port.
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
            cluster: file.cluster.as_ref().map(|_| Arc::default()),
        });
        let drain_delay = file.drain_delay.0;
        let admin_address = admin.as_ref().map_or(Ok(file.admin.0), TcpListener::local_addr)?;
        let reloader = Reloader::start(guard.clone(), loader, config, access).await?;
        let (rechecking, tidying) = (guard.proxy.clone(), guard.proxy.clone());
        let mut tasks = vec![
            Task::spawn(serve_admin(guard.clone(), admin, admin_address)),
            Task::spawn(reloader.run()),
            Task::spawn(async move {
                recheck::run(&rechecking.ledger, |route| rechecking.router.backend(route)).await
            }),
            Task::spawn(keep_time(tidying)),
        ];
        tasks.extend(own_socket.map(|socket| Task::spawn(admin::serve(guard.clone(), socket))));
        tracing::info!(version = env!("CARGO_PKG_VERSION"), listen = %guard.listen, admin = %admin_address, "starting");
        Ok(Self { guard, admin: admin_address, socket, drain_delay, _tasks: tasks })
    }

    pub async fn run(self, stop: impl Future<Output = ()>) -> io::Result<()> {
        let (guard, mut stop) = (&self.guard, pin!(stop));
        // Listen only once every route is known. Until then, calls go to a replica that has synced;
        // a 404 from this one would make the twin fail open.
        if let Some(cluster) = &guard.cluster {
            let mut is_synced = cluster.is_synced.subscribe();
            tokio::select! {
                () = async { drop(is_synced.wait_for(|is_synced| *is_synced).await) } => {}
                () = &mut stop => return Ok(()),
            }
        }
        let listener = self.socket.listen(BACKLOG).map_err(|error| {
            io::Error::other(format!("cannot listen on {}: {error}", guard.listen))
        })?;
        guard.is_listening.store(true, Relaxed);
        tracing::info!(listen = %guard.listen, "ready");
        proxy::serve(guard.proxy.clone(), listener, stop, self.drain_delay).await;
        guard.proxy.ledger.summarise();
        tracing::info!("stopped");
        Ok(())
    }
}

pub fn socket_path() -> Option<PathBuf> {
    std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn listen(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    proxy::bind(address, reuse_port)?.listen(BACKLOG)
}

fn listen_at(path: &Path) -> io::Result<UnixListener> {
    // A container that restarts finds the socket of its last run.
    let is_stale = path.metadata().is_ok_and(|file| file.file_type().is_socket())
        && std::os::unix::net::UnixStream::connect(path).is_err();
    let cleared = if is_stale { std::fs::remove_file(path) } else { Ok(()) };
    cleared.and_then(|()| UnixListener::bind(path)).map_err(|error| {
        io::Error::other(format!(
            "{SOCKET_VARIABLE}: cannot listen on {}: {error}; name an unused path in a writable folder",
            crate::text::printable(&path.to_string_lossy())
        ))
    })
}

async fn serve_admin(guard: Arc<Guard>, mut listener: Option<TcpListener>, address: SocketAddr) {
    if listener.is_none() {
        tracing::info!(admin = %address, "the admin port is in use; waiting to take it over");
    }
    loop {
        if let Some(listener) = listener {
            return admin::serve(guard, listener).await;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
        listener = listen(address, false).ok();
    }
}

/// Does what time alone calls for.
async fn keep_time(proxy: Arc<Proxy>) {
    let mut reported = Vec::new();
    for second in 1_u64.. {
        let overrides = proxy.overrides.load_full();
        let expired: Vec<_> = overrides
            .iter()
            .filter(|lift| lift.is_expired(jiff::Timestamp::now()))
            .cloned()
            .collect();
        for lift in expired.iter().filter(|lift| !reported.contains(*lift)) {
            tracing::warn!(name = %crate::text::printable(&lift.name), expires = %lift.expires, "an override has expired, and admits nothing; remove it from the config");
        }
        reported = expired;
        tokio::time::sleep(Duration::from_secs(1)).await;
        if second % 2 == 0 {
            proxy.serving.reassess();
        }
        if second % 10 == 0 {
            proxy.ledger.summarise();
            proxy.release_spares();
        }
    }
}
