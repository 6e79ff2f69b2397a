//! `status`: asks a running guard's admin port, or reads what its replicas have stored.

mod stored;
mod text;

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use tokio::net::TcpStream;

use super::CommandResult;
use super::guard_args::GuardArgs;
use super::http::exchange;
use super::output::{Format, say, say_json};
use crate::k8s::Access;
use crate::text::{causes, excerpt};

/// Show a running guard's routes, certificates, protection and recent bypasses, with cures
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The guard's admin port, which shows its state to loopback peers, unless the guard has a socket
    /// [default: the socket in $WEBHOOK_GUARD_SOCKET, or http://127.0.0.1:10690]
    #[arg(long, value_name = "URL", env = "WEBHOOK_GUARD_ADMIN")]
    admin: Option<String>,
    /// For a kubelet: only ask whether the guard is ready or live. Exit 1 if it says no, 2 if none answers
    #[arg(long, value_name = "CHECK", conflicts_with_all = ["output", "Access", "GuardArgs"])]
    probe: Option<Probe>,
    /// Read every replica's status through the apiserver, even while the guard is dead.
    /// --kubeconfig, --context, --guard and --namespace imply this
    #[arg(long, conflicts_with = "probe")]
    cluster: bool,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    which: GuardArgs,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Probe {
    Ready,
    Live,
}

enum Admin {
    Port(String),
    #[cfg(unix)]
    Socket(std::path::PathBuf),
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard status
  webhook-guard status --cluster
  webhook-guard status --context prod -o json
  kubectl -n kube-system exec deploy/webhook-guard -- webhook-guard status";

pub async fn run(args: Args) -> CommandResult {
    let Args { access, which, .. } = &args;
    if args.cluster
        || !access.flags().is_empty()
        || which.guard.is_some()
        || which.namespace.is_some()
    {
        return stored::run(access, which, args.output).await;
    }
    let admin = match args.admin {
        #[cfg(unix)]
        None if let Some(path) = crate::app::socket::path() => Admin::Socket(path),
        url => Admin::Port(url.unwrap_or_else(|| "http://127.0.0.1:10690".into())),
    };
    if let Some(probe) = args.probe {
        let path = match probe {
            Probe::Ready => "/readyz",
            Probe::Live => "/livez",
        };
        let (is_ok, body) = admin.get(path).await?;
        say(&excerpt(String::from_utf8_lossy(&body).trim(), 200));
        return Ok(is_ok);
    }
    let mut status = admin.json("/status").await?;
    let bypasses = admin.json("/bypasses").await?;
    let unreadable = |error| {
        format!("{admin}: this is not the admin port of this release of the guard: {error}")
    };
    let typed = serde_json::from_value(status.clone()).map_err(unreadable)?;
    let ledger = serde_json::from_value(bypasses.clone()).map_err(unreadable)?;
    let text = text::render(&typed, &ledger, &text::problems(&typed));
    status["ledger"] = bypasses;
    match args.output {
        Format::Json => say_json(&status)?,
        Format::Text => say(&text),
    }
    Ok(true)
}

impl Admin {
    async fn json(&self, path: &str) -> Result<Value, String> {
        let (is_ok, body) = self.get(path).await?;
        let body: Value = serde_json::from_slice(&body).map_err(|error| self.blame(error))?;
        if is_ok {
            Ok(body)
        } else {
            Err(self.blame(body["message"].as_str().unwrap_or("it refused")))
        }
    }

    /// Whether the answer was a success, and its body.
    async fn get(&self, path: &str) -> Result<(bool, Bytes), String> {
        let request = |host: &str| http::Request::get(path).header("host", host).body("".into());
        let asking = async {
            match self {
                Self::Port(url) => {
                    let address = url.trim_start_matches("http://").trim_end_matches('/');
                    exchange(TcpStream::connect(address).await?, request(address)?).await
                }
                #[cfg(unix)]
                Self::Socket(file) => {
                    exchange(tokio::net::UnixStream::connect(file).await?, request("localhost")?)
                        .await
                }
            }
        };
        match tokio::time::timeout(Duration::from_secs(10), asking).await {
            Ok(Ok((status, body))) => Ok((status.is_success(), body)),
            Ok(Err(error)) => Err(self.blame(causes(&*error))),
            Err(_) => Err(self.blame("no answer within 10s")),
        }
    }

    fn blame(&self, why: impl fmt::Display) -> String {
        format!(
            "{self}: {why}; give a running guard's admin port with --admin, or read a cluster's guard with --cluster"
        )
    }
}

impl fmt::Display for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(url) => url.fmt(f),
            #[cfg(unix)]
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}
