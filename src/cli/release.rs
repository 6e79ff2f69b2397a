//! `release`: undoes the guard's changes to other people's configurations.

use super::CommandResult;
use super::output::{labelled, say, say_notice};
use crate::audit::store::GuardId;
use crate::controller::session::Session;
use crate::k8s::Access;
use crate::model::annotations::SKIP;
use crate::operations::Notice;
use crate::operations::release::{Release, Uninstall};
use crate::shell::{program, shell_word};

/// Restore the original configuration, and keep guards away from it
///
/// It exits 1 if something is left, other than a condition that the owner ships.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("which").required(true))]
pub struct Args {
    /// Release these, and mark them so that guards leave them alone. A twin from `rescue` is only removed
    #[arg(value_name = "NAME", group = "which")]
    names: Vec<String>,
    /// For uninstalling: leave no twin, canary, witness, CA Secret or mark. Running guards stand down
    #[arg(long, group = "which")]
    all: bool,
    /// With --all: only what belongs to the guard with this cluster.name
    #[arg(long, value_name = "NAME", conflicts_with = "names")]
    guard: Option<String>,
    /// With --all: also delete the record of outages and bypasses, which is otherwise kept
    #[arg(long, conflicts_with = "names")]
    delete_record: bool,
    /// With --all: the guard's namespace [default: the one that its canary names, or kube-system]
    #[arg(short, long, value_name = "NAMESPACE", conflicts_with = "names")]
    namespace: Option<String>,
    /// Take back the release of these names, so that guards protect them again
    #[arg(long, conflicts_with = "all")]
    undo: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard release windows-gmsa-webhook
  webhook-guard release windows-gmsa-webhook --undo
  webhook-guard release --all --dry-run";

pub async fn run(args: Args) -> CommandResult {
    let session = Session::open(args.access.connect().await?, args.dry_run).await?;
    let notify = |notice: Notice<'_>| say_notice(notice, args.dry_run);
    let mut release = Release::new(session, &notify);
    if args.all {
        let guard = args.guard.as_deref();
        let namespace = args.namespace.as_deref();
        release.all(Uninstall { guard, namespace, deletes_record: args.delete_record }).await?;
    } else if args.undo {
        release.undo(&args.names).await?;
    } else if release.named(&args.names).await? && release.changes > 0 && !args.dry_run {
        let text = format!(
            "Guards leave this alone until you run `release NAME --undo` or `rescue`, or remove the annotation {SKIP}."
        );
        say(&labelled("", &text));
    }
    release.kept_records.iter().for_each(|guard_id| say(&kept(guard_id, &args.access)));
    Ok(finish(&release))
}

/// Returns whether nothing is left.
pub fn finish(release: &Release<'_>) -> bool {
    if release.changes == 0 && !release.is_anything_left {
        say("Nothing to change.");
    }
    !release.is_anything_left
}

fn kept(guard_id: &GuardId, access: &Access) -> String {
    let [guard, namespace, name] = [&guard_id.guard, &guard_id.namespace, &guard_id.record_name()]
        .map(|word| shell_word(word));
    format!(
        "kept {2}: the record of outages and bypasses\n  To read it:   {1} report --guard {guard} --namespace {namespace}{0}\n  To delete it: kubectl delete configmap {name} --namespace {namespace}{0}",
        access.flags(),
        program(),
        guard_id.shown(&guard_id.record_name()),
    )
}
