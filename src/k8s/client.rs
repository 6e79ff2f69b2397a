//! Finds the cluster as kubectl does, and explains what goes wrong with it.

use std::path::PathBuf;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::text::{causes, excerpt, shell_word};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Access {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

/// A failed call to the apiserver. Its text is printable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trouble {
    #[error("no cluster to talk to: {0}; give --kubeconfig or set KUBECONFIG")]
    NoCluster(String),
    #[error("the apiserver cannot be reached: {0}")]
    Away(String),
    #[error("a permission is missing: {0}; grant it (docs/security.md lists the RBAC)")]
    Forbidden(String),
    #[error("someone else changed it first: {0}")]
    Conflict(String),
    #[error("{0}")]
    NotFound(String),
    #[error("the apiserver refused: {0}")]
    Refused(String),
}

impl Access {
    pub async fn connect(&self) -> Result<Client, Trouble> {
        // kube builds its TLS configuration from the process-wide provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let mut config = self.config().await?;
        // kube would otherwise retry for many minutes, unseen.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        Client::try_from(config).map_err(|error| no_cluster(&error))
    }

    /// The same flags, for a suggested command to reach the same cluster.
    pub fn flags(&self) -> String {
        let kubeconfig = self
            .kubeconfig
            .iter()
            .map(|path| format!(" --kubeconfig {}", shell_word(&path.to_string_lossy())));
        kubeconfig
            .chain(self.context.iter().map(|context| format!(" --context {}", shell_word(context))))
            .collect()
    }

    async fn config(&self) -> Result<Config, Trouble> {
        let file = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        let is_explicit = self.kubeconfig.is_some()
            || self.context.is_some()
            || std::env::var_os("KUBECONFIG").is_some_and(|v| !v.is_empty());
        let options =
            KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        match file {
            Ok(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| no_cluster(&error)),
            Err(_) if !is_explicit && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => {
                Config::incluster().map_err(|error| no_cluster(&error))
            }
            // A YAML error quotes the lines around it, which may hold a token.
            Err(kube::config::KubeconfigError::Parse(_)) => {
                Err(Trouble::NoCluster("the kubeconfig is not valid YAML".into()))
            }
            Err(error) => Err(no_cluster(&error)),
        }
    }
}

/// Every call gets a deadline: a hung webhook or apiserver must not hang the guard.
pub async fn within<T>(
    seconds: u64,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Trouble> {
    match tokio::time::timeout(Duration::from_secs(seconds), call).await {
        Ok(result) => result.map_err(Trouble::from),
        Err(_) => Err(Trouble::Away(format!("no answer within {seconds}s"))),
    }
}

impl From<kube::Error> for Trouble {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(status) = &error else {
            return Self::Away(excerpt(&causes(&error), 500));
        };
        let message = excerpt(&status.message, 500);
        match status.code {
            403 if message.contains(" cannot ") && !message.contains("admission webhook") => {
                Self::Forbidden(message)
            }
            404 => Self::NotFound(message),
            409 => Self::Conflict(message),
            _ => Self::Refused(message),
        }
    }
}

fn no_cluster(error: &dyn std::error::Error) -> Trouble {
    Trouble::NoCluster(excerpt(&causes(error), 500))
}
