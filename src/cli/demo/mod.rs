//! The gMSA incident on loopback: a small webhook, the real guard, and a caller in the apiserver's role.

mod caller;
mod webhook;

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use self::caller::{Caller, Pod};
use self::webhook::Webhook;
use super::CommandResult;
use super::output::{labelled, say, table};
use crate::admin::Guard;
use crate::app::App;
use crate::config::Source;
use crate::k8s::Access;
use crate::shell::{program, shell_word};
use crate::trust::mint::{Authority, MintError};

/// Show the incident and its cure on loopback, with nothing installed
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  webhook-guard demo\n  webhook-guard demo --keep")]
pub struct Args {
    /// Leave it running with the webhook broken, and print curl lines to try
    #[arg(long)]
    keep: bool,
    /// Only be the tutorial's webhook, which denies privileged pods. It serves port 8443 with this folder's tls.crt and tls.key
    #[arg(long, value_name = "FOLDER", conflicts_with = "keep")]
    webhook: Option<PathBuf>,
}

const PODS: [Pod; 2] = [
    Pod { namespace: "kube-system", name: "antrea-agent" },
    Pod { namespace: "shop", name: "web" },
];
const HOUR: Duration = Duration::from_secs(3600);

pub async fn run(args: Args) -> CommandResult {
    if let Some(folder) = &args.webhook {
        let stop = super::serve::stop_signal()?;
        let webhook = Webhook::start_in_pod(folder).await?;
        say(&format!("The example webhook listens on {}.", webhook.address));
        stop.await;
        return Ok(true);
    }
    let folder = tempfile::Builder::new().prefix("webhook-guard-demo").tempdir()?;
    let webhook_ca = authority("gmsa-webhook-ca", 24 * HOUR)?;
    let guard_ca = authority("guard-ca", HOUR)?;
    let regenerated_ca = authority("gmsa-webhook-ca", HOUR)?;
    let webhook = Webhook::start(&webhook_ca).await?;
    let source = write_files(folder.path(), &webhook, &webhook_ca, &guard_ca)?;
    let app = App::start(source, Access::default()).await?;
    let guard = app.guard.clone();
    let admin = app.admin;
    tokio::spawn(app.run(std::future::pending()));
    let callers = [Caller::new(webhook.address, &webhook_ca), Caller::new(guard.listen, &guard_ca)];

    say(&labelled(
        "",
        "A fail-closed webhook checks every new pod. Then its CA is regenerated under the same name, and the caBundle is not updated. Each cell is a real AdmissionReview over TLS on loopback.\n",
    ));
    let mut rows =
        vec![["WEBHOOK", "POD", "WITHOUT THE GUARD", "WITH THE GUARD"].map(str::to_owned)];
    let mut cause = None;
    for (stage, signer) in
        [("healthy", &webhook_ca), ("broken", &regenerated_ca), ("mended", &webhook_ca)]
    {
        webhook.restart_under(signer)?;
        await_health(&guard, signer == &webhook_ca).await?;
        for (pod, label) in PODS.iter().zip(["CNI (kube-system)", "tenant (shop)"]) {
            let direct = callers[0].create(pod).await;
            let guarded = callers[1].create(pod).await;
            rows.push([stage.into(), label.into(), direct, guarded]);
        }
        cause = cause.or(guard.status().routes.pop().and_then(|route| route.certificate.problem));
    }
    say(&format!("\n{}\n", table(&rows)));
    if let Some(problem) = cause {
        let cause = problem.summary().split(". ").next().unwrap_or_default();
        say(&labelled("Cause: ", &format!("{cause}.")));
    }
    say(&format!("\nNext, on a real cluster:\n{}", next_commands()));

    if args.keep {
        let stop = super::serve::stop_signal()?;
        webhook.restart_under(&regenerated_ca)?;
        let file = |mark: &str, name: &str| {
            shell_word(&format!("{mark}{}", folder.path().join(name).display()))
        };
        say(
            "\nThe webhook is broken again, and the guard is still running. Try these, then press Ctrl-C:\n",
        );
        for pod in &PODS {
            std::fs::write(folder.path().join(format!("{}.json", pod.name)), pod.review())?;
            let review = file("@", &format!("{}.json", pod.name));
            say(&format!(
                "curl -sS --cacert {} -H 'Content-Type: application/json' --data-binary {review} https://{}/validate",
                file("", "guard-ca.crt"),
                guard.listen
            ));
        }
        say(&format!(
            "curl -sS http://{admin}/metrics\n{} status --admin http://{admin}",
            program()
        ));
        stop.await;
    }
    Ok(true)
}

fn next_commands() -> String {
    let steps = [
        ("doctor", "finds the webhooks that could deadlock it, and only reads"),
        ("rescue --broken", "lets critical requests past a webhook that is failing now"),
        ("repair NAME", "mends a certificate like this one, so that tenants work again too"),
    ];
    table(
        &steps.map(|(words, purpose)| [format!("  {} {words}", program()), format!("# {purpose}")]),
    )
}

fn authority(name: &str, age: Duration) -> Result<Authority, MintError> {
    Authority::new(name, Timestamp::now() - age..Timestamp::now() + 24 * 30 * HOUR)
}

fn write_files(
    folder: &Path,
    webhook: &Webhook,
    webhook_ca: &Authority,
    guard_ca: &Authority,
) -> Result<Source, Box<dyn std::error::Error>> {
    let issued = guard_ca.issue(&["localhost", "127.0.0.1"], guard_ca.validity())?;
    let config = json!({
        "listen": "127.0.0.1:0",
        "admin": "127.0.0.1:0",
        "tls": {"cert": "guard.crt", "key": "guard.key", "caBundle": "guard-ca.crt"},
        "routes": [{"name": "gmsa", "backend": {"url": format!("https://{}", webhook.address), "ca": "webhook-ca.crt"}, "probe": {"interval": "200ms"}}],
    });
    let files = [
        ("guard.crt", issued.certificate),
        ("guard.key", issued.key),
        ("guard-ca.crt", guard_ca.certificate.pem()),
        ("webhook-ca.crt", webhook_ca.certificate.pem()),
        ("config.json", config.to_string()),
    ];
    files
        .into_iter()
        .try_for_each(|(name, contents)| std::fs::write(folder.join(name), contents))?;
    Ok(Source::at(&folder.join("config.json")))
}

async fn await_health(guard: &Guard, is_healthy: bool) -> Result<(), &'static str> {
    for _ in 0..500 {
        if guard.is_ready() && guard.status().routes.iter().all(|route| route.healthy == is_healthy)
        {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err("the guard did not notice the webhook's change within 10s")
}
