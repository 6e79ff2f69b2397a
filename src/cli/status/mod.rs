//! `status`: asks a running guard's admin port, or reads what its replicas have stored.

mod admin;
mod details;
#[cfg(test)]
mod tests;
mod text;

use std::error::Error;

use serde_json::{Value, json};

use self::admin::Admin;
use super::CommandResult;
use super::fleet::{Checked, Fleet};
use super::guard_args::GuardArgs;
use super::output::{Format, Threshold, paragraphs, say, say_json, show_progress};
use crate::admin::Status;
use crate::admin::replicas::disagreements;
use crate::analysis::Commands;
use crate::clock;
use crate::k8s::Access;
use crate::k8s::snapshot::Progress;
use crate::operations::status::overview::{Blocked, Overview};
use crate::operations::status::problems::Suggestions;
use crate::operations::status::stored::Stored;
use crate::shell::program;
use crate::text::excerpt;

/// Is the cluster blocked, would it recover from a cold start, and what needs doing?
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Read every replica's status through the apiserver, even while the guard is dead.
    /// --kubeconfig, --context, --all-contexts, --guard and --namespace imply this
    #[arg(long)]
    cluster: bool,
    /// Exit 1 for a problem from this severity up. An error is broken now, and a warning is a risk
    #[arg(long, value_name = "SEVERITY", default_value = "never")]
    fail_on: Threshold,
    /// Also show replicas, routes, certificates, waits and recent bypasses; in a fleet, every cluster
    #[arg(short, long)]
    verbose: bool,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// The guard's admin port, which shows its state to loopback peers, unless the guard has a socket
    /// [default: the socket in $WEBHOOK_GUARD_SOCKET, or http://127.0.0.1:10690]
    #[arg(long, value_name = "URL", env = "WEBHOOK_GUARD_ADMIN")]
    admin: Option<String>,
    /// For a kubelet: only ask whether the guard is ready or live. Exit 1 if it says no, 2 if none answers
    #[arg(long, value_name = "CHECK", conflicts_with_all = NOT_FOR_A_PROBE)]
    probe: Option<Probe>,
    #[command(flatten)]
    fleet: Fleet,
    #[command(flatten)]
    guard_args: GuardArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Probe {
    Ready,
    Live,
}

const NOT_FOR_A_PROBE: [&str; 7] =
    ["cluster", "fail_on", "verbose", "output", "all_contexts", "Access", "GuardArgs"];

const EXAMPLES: &str = "\
Examples:
  webhook-guard status --cluster
  webhook-guard status --all-contexts --fail-on error
  webhook-guard status --context prod -o json
  kubectl -n kube-system exec deploy/webhook-guard -- webhook-guard status";

pub async fn run(args: Args) -> CommandResult {
    let Args { fleet, guard_args, .. } = &args;
    if fleet.is_several() {
        let check = async |access: &Access| args.check_cluster(access, &|_| {}).await;
        let results = fleet.check_all(check, |_, _| {})?;
        match args.output {
            Format::Json => say_json(&results.json())?,
            Format::Text => {
                let command = format!("status{}", guard_args.flags());
                say(&results.overview(&fleet.access, &command, ("--verbose", args.verbose)))
            }
        }
        return results.command_result();
    }
    let admin = Admin::at(args.admin.clone());
    if let Some(probe) = args.probe {
        let path = match probe {
            Probe::Ready => "/readyz",
            Probe::Live => "/livez",
        };
        let (is_ok, body) = admin.get(path).await?;
        say(&excerpt(String::from_utf8_lossy(&body).trim(), 200));
        return Ok(is_ok);
    }
    let checked =
        if args.cluster || !fleet.access.flags().is_empty() || !guard_args.flags().is_empty() {
            let checked = args.check_cluster(&fleet.access, &show_progress).await;
            show_progress("");
            checked?
        } else {
            args.check_replica(&admin).await?
        };
    match args.output {
        Format::Json => say_json(&checked.json)?,
        Format::Text => say(&checked.text),
    }
    Ok(checked.passes)
}

impl Args {
    async fn check_cluster(
        &self,
        access: &Access,
        progress: Progress<'_>,
    ) -> Result<Checked, Box<dyn Error>> {
        let GuardArgs { guard, namespace } = &self.guard_args;
        let stored = Stored::read(access, guard.as_deref(), namespace.as_deref(), progress).await?;
        let views = stored.views();
        let mut json = json!(views.first().map(|(_, latest)| latest));
        json["ledger"] = json!(stored.ledger);
        json["replicas"] = json!(stored.replicas);
        json["disagreements"] = json!(disagreements(&views));
        if !stored.is_alive() {
            json["ready"] = false.into();
        }
        let overview = stored.overview();
        let mut text = text::of_cluster(&stored, &overview, self.verbose);
        if self.verbose {
            text = paragraphs([text, details::of_cluster(&stored)]);
        }
        Ok(self.judge(&overview, text, json))
    }

    async fn check_replica(&self, admin: &Admin) -> Result<Checked, Box<dyn Error>> {
        let mut json = admin.json("/status").await?;
        let bypasses = admin.json("/bypasses").await?;
        let unreadable = |error| {
            format!("{admin}: this is not the admin port of this release of the guard: {error}")
        };
        let status: Status = serde_json::from_value(json.clone()).map_err(unreadable)?;
        let ledger = serde_json::from_value(bypasses.clone()).map_err(unreadable)?;
        json["ledger"] = bypasses;

        let verbose = format!("{} status --verbose{}", program(), admin.flag());
        let suggestions = Suggestions {
            commands: Commands::default(),
            list_guards: verbose.clone(),
            inspect_guard: verbose,
        };
        let now = clock::now();
        let overview = Overview::of(&[&status], &ledger, &suggestions, now);
        let mut text = text::of_replica(&status, &overview, self.verbose, now);
        if self.verbose {
            text = paragraphs([text, details::of_replica(&status, &ledger, now)]);
        }
        Ok(self.judge(&overview, text, json))
    }

    fn judge(&self, overview: &Overview, text: String, mut json: Value) -> Checked {
        if let (Value::Object(keys), Value::Object(answers)) = (&mut json, json!(overview)) {
            keys.extend(answers);
        }
        let worst = overview.worst();
        Checked {
            is_blocked: matches!(overview.blocked, Blocked::Yes(_)),
            passes: self.fail_on.passes(worst),
            worst,
            summary: text::summary(overview),
            text,
            json,
        }
    }
}
