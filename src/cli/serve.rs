//! `serve`: the proxy's flags, signals and threads.

use std::path::PathBuf;

use serde_json::json;

use super::CommandResult;
use crate::app::App;
use crate::config::Source;
use crate::k8s::Access;
use crate::telemetry::logs;

/// Run the guard, from a config file or, for one route, from flags
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The config file, in YAML or JSON; it is reloaded when it changes
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "backend",
        conflicts_with = "Route"
    )]
    config: Option<PathBuf>,
    /// Where the apiserver's calls arrive [default: 0.0.0.0:10643]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Where metrics, probes and status are served [default: 0.0.0.0:10690]
    #[arg(long, value_name = "ADDR")]
    admin: Option<String>,
    /// The form of log lines; RUST_LOG=debug adds detail
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    log_format: logs::Format,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    route: Route,
}

#[derive(clap::Args)]
#[command(next_help_heading = "One route, named \"default\", without a config file")]
struct Route {
    /// The webhook's URL
    #[arg(long, value_name = "URL", requires_all = ["backend_ca", "tls_cert", "tls_key"])]
    backend: Option<String>,
    /// The CA that the webhook's certificate must chain to
    #[arg(long, value_name = "FILE")]
    backend_ca: Option<String>,
    /// The name that the webhook's certificate must have [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    backend_server_name: Option<String>,
    /// A client certificate to present to the webhook
    #[arg(long = "backend-client-cert", value_name = "FILE")]
    client_cert: Option<String>,
    /// Its key
    #[arg(long = "backend-client-key", value_name = "FILE")]
    client_key: Option<String>,
    /// The guard's certificate, with any intermediates
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<String>,
    /// Check the guard's certificate against this copy of the apiserver's caBundle
    #[arg(long, value_name = "FILE", conflicts_with = "webhook_config")]
    ca_bundle: Option<String>,
    /// Check it against the live caBundle of this webhook configuration
    #[arg(long, value_name = "NAME")]
    webhook_config: Vec<String>,
    /// Require of callers a client certificate from this CA
    #[arg(long, value_name = "FILE")]
    client_ca: Option<String>,
    /// The longest that a critical request waits for the webhook [default: what its timeout allows]
    #[arg(long, value_name = "DURATION")]
    max_wait: Option<String>,
    /// A path for probes to GET, beside their handshake
    #[arg(long, value_name = "PATH")]
    probe_path: Option<String>,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard serve --config guard.yaml
  webhook-guard serve --tls-cert guard.crt --tls-key guard.key \\
      --backend https://127.0.0.1:8443 --backend-ca ca.crt";

pub async fn run(args: Args) -> CommandResult {
    if cfg!(not(unix)) {
        return Err("`serve` runs on Unix only; install the chart, or run the image. Every other command works here".into());
    }
    let _flush_on_exit = logs::init(args.log_format);
    let stop = stop_signal()?;
    let app = App::start(args.source(), args.access).await?;
    // Requests get a thread to themselves. They then wake no other thread, which would cost more
    // than the rest of their work, and never wait behind a watch, a plan or a scrape.
    let requests = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    app.guard.proxy.metrics.count_tasks_of(requests.handle().clone());
    tokio::task::spawn_blocking(move || {
        let served = requests.block_on(app.run(stop));
        requests.shutdown_background();
        served
    })
    .await??;
    Ok(true)
}

/// Listens from the moment of the call, so that a signal during the start is not fatal.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let (mut terminate, mut interrupt) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
    };
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_break()?;
    #[cfg(windows)]
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

impl Args {
    /// Flags become the config's keys, so that one set of checks serves both.
    fn source(&self) -> Source {
        let Route { backend: url, backend_ca: ca, backend_server_name: name, .. } = &self.route;
        let route = &self.route;
        let configs = Some(&self.route.webhook_config);
        let flags = [
            ("listen", "--listen", json!(self.listen)),
            ("admin", "--admin", json!(self.admin)),
            ("tls.cert", "--tls-cert", json!(route.tls_cert)),
            ("tls.key", "--tls-key", json!(route.tls_key)),
            ("tls.caBundle", "--ca-bundle", json!(route.ca_bundle)),
            (
                "tls.webhookConfigs",
                "--webhook-config",
                json!(configs.filter(|names| !names.is_empty())),
            ),
            ("tls.clientCa", "--client-ca", json!(route.client_ca)),
            ("routes[0].name", "--backend", json!(url.as_ref().map(|_| "default"))),
            ("routes[0].maxWait", "--max-wait", json!(route.max_wait)),
            ("routes[0].probe.path", "--probe-path", json!(route.probe_path)),
            ("routes[0].backend.url", "--backend", json!(url)),
            ("routes[0].backend.ca", "--backend-ca", json!(ca)),
            ("routes[0].backend.serverName", "--backend-server-name", json!(name)),
            ("routes[0].backend.clientCert", "--backend-client-cert", json!(route.client_cert)),
            ("routes[0].backend.clientKey", "--backend-client-key", json!(route.client_key)),
        ];
        let mut keys = json!({});
        for (key, _, value) in flags.iter().filter(|(.., value)| !value.is_null()) {
            *key.split('.').fold(&mut keys, |map, part| &mut map[part]) = value.clone();
        }
        let mut keys = keys.as_object().cloned().unwrap_or_default();
        if let Some(route) = keys.remove("routes[0]") {
            keys.insert("routes".into(), json!([route]));
        }
        let flag_names = flags.iter().map(|(key, flag, _)| (*key, *flag)).collect();
        Source { path: self.config.clone(), flags: keys, flag_names }
    }
}
