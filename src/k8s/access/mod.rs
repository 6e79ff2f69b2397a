//! Finds a cluster, and reaches it, as kubectl does.

mod connection;
mod credentials;
mod kubeconfig;
mod kuberc;
mod proxy;
mod retry;
mod transport;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use tokio::sync::OnceCell;

pub use self::connection::Connection;
use self::transport::Server;
use super::ApiError;
use super::deadline::REQUEST_TIMEOUT;
use crate::config::Span;
use crate::shell::shell_word;
use crate::text::{causes, excerpt};

#[derive(Clone, Default, clap::Args)]
pub struct Access {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use. `doctor`, `drill`, `status` and `report` take several
    #[arg(long = "context", value_name = "NAME")]
    pub contexts: Vec<String>,
    /// Impersonate this user
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// And this group. May be repeated
    #[arg(long = "as-group", value_name = "GROUP")]
    as_groups: Vec<String>,
    /// How long to wait for one call to the apiserver, with its retries [default: 5s to 36s, by the call]
    #[arg(long, value_name = "DURATION", value_parser = request_timeout)]
    request_timeout: Option<Duration>,
    /// Shared by every client of one command, so that an exec plugin runs once.
    #[arg(skip)]
    server: Arc<OnceCell<Server>>,
}

impl Access {
    /// Returns a client that retries where kubectl would.
    pub async fn connect(&self) -> Result<Client, ApiError> {
        Ok(retry::retrying(self.server().await?.client()?))
    }

    /// For a process that keeps running, and has its own back-off.
    pub async fn stay_connected(&self) -> Result<Connection, ApiError> {
        Connection::new(self.server().await?.clone())
    }

    /// Connects to one particular apiserver. Its certificate must still have the cluster's name.
    pub async fn connect_at(&self, address: SocketAddr) -> Result<Client, ApiError> {
        self.server().await?.at(address)?.client()
    }

    pub fn all_contexts(&self) -> Result<Vec<String>, ApiError> {
        Ok(kubeconfig::read(self.kubeconfig.as_deref())?
            .contexts
            .into_iter()
            .map(|context| context.name)
            .collect())
    }

    /// Who this is, by the flags and the kubeconfig alone.
    pub fn claimed_user(&self) -> Option<String> {
        if let Some(user) = &self.as_user {
            return Some(user.clone());
        }
        let file = kubeconfig::read(self.kubeconfig.as_deref()).ok()?;
        let name = self.contexts.first().or(file.current_context.as_ref())?;
        let context =
            file.contexts.iter().find(|context| context.name == *name)?.context.as_ref()?;
        Some(format!("the kubeconfig's user {}", context.user.as_ref()?))
    }

    pub fn with_context(&self, context: &str) -> Self {
        Self { contexts: vec![context.into()], server: Arc::default(), ..self.clone() }
    }

    /// The same flags, for a suggested command to reach the same cluster.
    pub fn flags(&self) -> String {
        let timeout =
            self.request_timeout.map(|limit| format!(" --request-timeout {}ms", limit.as_millis()));
        self.flags_named(["--context", "--as", "--as-group"]) + &timeout.unwrap_or_default()
    }

    pub fn helm_flags(&self) -> String {
        self.flags_named(["--kube-context", "--kube-as-user", "--kube-as-group"])
    }

    fn flags_named(&self, [context, user, group]: [&str; 3]) -> String {
        let flags = self.kubeconfig.iter().map(|path| ("--kubeconfig", path.to_string_lossy()));
        flags
            .chain(self.contexts.iter().map(|name| (context, name.into())))
            .chain(self.as_user.iter().map(|name| (user, name.into())))
            .chain(self.as_groups.iter().map(|name| (group, name.into())))
            .map(|(flag, value)| format!(" {flag} {}", shell_word(&value)))
            .collect()
    }

    async fn server(&self) -> Result<&Server, ApiError> {
        self.server.get_or_try_init(|| self.find()).await
    }

    async fn find(&self) -> Result<Server, ApiError> {
        // kube builds its TLS configuration from the process-wide provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        if let Some(limit) = self.request_timeout {
            let _ = REQUEST_TIMEOUT.set(limit);
        }
        let context = match &self.contexts[..] {
            [] | [_] => self.contexts.first().filter(|name| !name.is_empty()),
            _ => return Err(ApiError::SeveralContexts),
        };
        let mut config =
            kubeconfig::select(self.kubeconfig.as_deref(), context.map(String::as_str))?;
        let user = &mut config.auth_info;
        user.impersonate =
            self.as_user.clone().filter(|name| !name.is_empty()).or(user.impersonate.take());
        if !self.as_groups.is_empty() {
            user.impersonate_groups = Some(self.as_groups.clone());
        }
        Server::log_in(config).await
    }
}

/// Reads a timeout as kubectl does: a bare number is seconds, and 0 is no limit.
fn request_timeout(text: &str) -> Result<Duration, String> {
    const DAY: Duration = Duration::from_hours(24);
    let text = if text.parse::<u32>().is_ok() { format!("{text}s") } else { text.into() };
    let Span(limit) = serde_json::Value::from(text).try_into()?;
    Ok(if limit.is_zero() { DAY } else { limit.min(DAY) })
}

fn no_cluster(error: &dyn std::error::Error) -> ApiError {
    ApiError::NoCluster(excerpt(&causes(error), 500))
}
