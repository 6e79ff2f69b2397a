//! `release`: takes the guard's marks off other people's configurations.

use super::Outcome;
use super::output::{labelled, say, say_warnings, say_write};
use crate::k8s::{Access, Key};
use crate::protect::marks::SKIP;
use crate::protect::plan::Skip;
use crate::protect::session::Session;
use crate::protect::wake;

/// Undo `rescue` or a guard's protection, and restore the original configuration
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("which").required(true))]
pub struct Args {
    /// Release these, and mark them so that running guards leave them alone
    #[arg(value_name = "NAME", group = "which")]
    names: Vec<String>,
    /// For uninstalling: leave no twin, canary, CA Secret or mark. Running guards stand down
    #[arg(long, group = "which")]
    all: bool,
    /// With --all: only what belongs to the guard with this cluster.name
    #[arg(long, value_name = "NAME", conflicts_with = "names")]
    guard: Option<String>,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard release windows-gmsa-webhook
  webhook-guard release --all --dry-run";

pub async fn run(args: Args) -> Outcome {
    let mut session = Session::open(args.access.connect().await?, args.dry_run).await?;
    let guard = args.guard.as_deref();
    let keys: Vec<Key> = if args.all {
        session.marked(guard).into_iter().collect()
    } else {
        session.find(&args.names)?
    };
    let wanted = session.release(keys.clone(), if args.all { Skip::Clear } else { Skip::Set });
    let mut changes = 0;
    if args.all {
        session.preflight(&wanted).await?;
        let lines = session.stand_down(guard).await?;
        lines.iter().for_each(|line| say(line));
        changes += lines.len();
        unmark_workloads(&session, &keys).await;
    }
    let mut tell = |write: &_| {
        changes += 1;
        say_write(write, args.dry_run);
    };
    say_warnings(&session.converge(&wanted, &mut tell).await?);
    if args.all {
        session.delete_canaries(guard).await?.iter().for_each(tell);
    }
    if changes == 0 {
        say("Nothing to change.");
    } else if !args.all && !args.dry_run {
        say(&labelled(
            "",
            &format!(
                "Guards leave this alone while it has the annotation {SKIP}. `rescue` clears that, and so does `release --all`."
            ),
        ));
    }
    Ok(true)
}

/// While the twins still let that past a dead webhook. The mark does nothing, so a failure is no loss.
async fn unmark_workloads(session: &Session, keys: &[Key]) {
    let workloads =
        wake::critical_workloads(&session.client, &session.cluster, keys).await.unwrap_or_default();
    for workload in workloads.iter().filter(|workload| workload.is_marked() && !session.is_dry_run)
    {
        let _ = workload.mark(&session.client, None).await;
    }
}
