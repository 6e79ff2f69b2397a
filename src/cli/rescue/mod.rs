//! `rescue`: its flags, and the order in which it tells what it did.

mod text;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use super::doctor::text::block;
use super::output::{labelled, read_config, say, say_notice, show_progress};
use super::serve::stop_signal;
use super::{CommandResult, release};
use crate::analysis::{Code, Report, Severity};
use crate::controller::session::Session;
use crate::k8s::Access;
use crate::operations::Notice;
use crate::operations::release::Release;
use crate::operations::rescue::{Flags, Rescue, Verification};
use crate::policy::allowance::Allowance;
use crate::shell::program;

/// Free a stuck cluster now: let critical requests past a failing webhook, while tenants stay blocked
///
/// It needs no guard in the cluster. It makes a twin of each configuration, adds one match condition
/// to the original, and wakes the critical DaemonSets and ReplicaSets that are backing off. Then
/// it tries the blocked requests as dry runs, and exits 1 if a webhook that it was given still blocks one.
/// The twin calls the webhook itself, so its verdicts stand again as soon as it answers.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The name of a webhook configuration, or of an entry as the apiserver's error gives it
    #[arg(value_name = "NAME", required_unless_present = "broken", conflicts_with = "broken")]
    names: Vec<String>,
    /// Find the names: every webhook that is failing requests now
    #[arg(long)]
    broken: bool,
    /// Make this namespace critical too, such as a CNI's that the presets do not know
    #[arg(long, value_name = "NAMESPACE")]
    also: Vec<String>,
    /// Let these through too: a preset such as drain, or user=U,group=G,resource=R,operation=O,namespace=N
    #[arg(long, value_name = "RULE")]
    allow: Vec<Allowance>,
    /// Let every request through, tenants' too, while the webhook gives no verdict
    #[arg(long, conflicts_with = "allow")]
    everyone: bool,
    /// Skip the webhook even when it answers, for one that denies what the cluster needs
    #[arg(long, conflicts_with = "broken")]
    despite_denials: bool,
    /// Take back the rescue of these names. Any guard goes on protecting them
    #[arg(long, conflicts_with_all = ["broken", "also", "allow", "everyone", "despite_denials", "until_healthy", "config"])]
    undo: bool,
    /// Stay, and undo each rescue once its webhook gives verdicts again
    #[arg(long, conflicts_with = "dry_run")]
    until_healthy: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Use this config's rules instead of the default presets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard rescue windows-gmsa-webhook --dry-run
  webhook-guard rescue windows-gmsa-webhook
  webhook-guard rescue evictions.example.com --allow drain
  webhook-guard rescue policy --allow user=ann,resource=deployments.apps,namespace=shop
  webhook-guard rescue --broken --until-healthy
  webhook-guard rescue windows-gmsa-webhook --undo";

pub async fn run(args: Args) -> CommandResult {
    // A safe change takes several writes to one object, and one line says all that matters of them.
    let told = RefCell::new(BTreeSet::new());
    let notify = |notice: Notice<'_>| match notice {
        Notice::Wrote(write)
            if !told.borrow_mut().insert((write.object.key.clone(), write.summary)) => {}
        notice => say_notice(notice, args.dry_run),
    };
    if args.undo {
        let session = Session::open(args.access.connect().await?, args.dry_run).await?;
        let mut release = Release::new(session, &notify);
        release.undo_rescue(&args.names).await?;
        return Ok(release::finish(&release));
    }
    let flags = Flags {
        broken: args.broken,
        also: args.also.iter().cloned().collect(),
        allowances: args
            .allow
            .iter()
            .cloned()
            .chain(args.everyone.then_some(Allowance::Everyone))
            .collect(),
        despite_denials: args.despite_denials,
        dry_run: args.dry_run,
    };
    let file = read_config(args.config.as_deref())?;
    let mut rescue = Rescue::open(&args.access, (flags, file), &notify, &show_progress).await?;
    if args.broken {
        let (report, tried) = rescue.pick_broken().await?;
        if rescue.names.is_empty() {
            return Ok(say_none_fails(&rescue, &report, &tried));
        }
    } else {
        rescue.pick(&args.names).await?;
    }
    let verification = rescue.run().await?;

    let keys = rescue.keys()?;
    if !args.dry_run && !verification.is_free_of(&rescue.names) {
        say(
            "\nNot finished: some of what the cluster needs is still blocked. The last lines say what to run.",
        );
    }
    say(&format!("\n{}", labelled("", &text::effect(&rescue.effect(&keys), &rescue.flags))));
    let objects = Vec::from_iter(keys.iter().map(Into::into));
    say(&format!("To undo: {}", rescue.criteria.commands.guard("rescue --undo", &objects)));
    if !args.dry_run {
        say(&text::verification(&verification, &rescue));
    }
    if args.until_healthy {
        let stop = stop_signal()?;
        say("\nWaiting for recovery. Ctrl-C stops that, and leaves the rescue in place.");
        return Ok(rescue.until_healthy(stop).await?);
    }
    Ok(verification.is_free_of(&rescue.names))
}

/// Returns whether nothing else is seen to block the cluster either.
fn say_none_fails(rescue: &Rescue<'_>, report: &Report, tried: &Verification) -> bool {
    say("Found no webhook that is failing requests. Nothing was changed.");
    say(&text::verification(tried, rescue));
    let blocks = |code| {
        matches!(code, Code::WebhookUnregistered | Code::DeniesEvictions | Code::WorkloadBlocked)
    };
    let others = Vec::from_iter(
        report
            .findings
            .iter()
            .filter(|found| found.severity == Severity::Error && blocks(found.code)),
    );
    others.iter().for_each(|finding| say(&format!("\n{}", block(std::slice::from_ref(finding)))));
    if !report.complete || !report.findings.is_empty() {
        let flags = &rescue.criteria.commands.flags;
        say(&format!(
            "For what else was found, or could not be checked: {} doctor{flags}",
            program()
        ));
    }
    others.is_empty()
        && !tried.is_blocked_by_a_policy()
        && tried.blocking_policies().next().is_none()
}
