//! `repair`: shows the plan, asks, and tells what was done.

use std::error::Error;
use std::io::{IsTerminal, Write};

use itertools::Itertools;

use super::CommandResult;
use super::output::{labelled, say, say_notice, say_write, show_progress};
use crate::analysis::repair::{Addition, Plan, Restart, SecretName, shown};
use crate::k8s::Access;
use crate::operations::doctor::Via;
use crate::operations::repair::{self, Checked, Repair, Step};
use crate::shell::program;

/// Mend a webhook's certificate from its own Secret (exit 0 mended or sound, 1 no safe repair)
///
/// Where a caBundle lacks the CA that signed what a pod serves, it adds that CA. It takes one only
/// from that pod's Secret, or from a Secret that you or cert-manager's annotation name. It restarts
/// the pods that serve a stale certificate, one at a time. It shows the change and asks first.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The name of a webhook configuration, or of a CRD or an APIService that calls a Service
    name: String,
    /// Believe the CA in this Secret too. May be repeated
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = secret_name)]
    secret: Vec<SecretName>,
    /// Show the change, and make none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// How to reach the webhook's pods
    #[arg(long, value_name = "WAY", default_value = "auto")]
    via: Via,
    #[command(flatten)]
    access: Access,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard repair windows-gmsa-webhook --dry-run
  webhook-guard repair windows-gmsa-webhook";

pub async fn run(args: Args) -> CommandResult {
    let subject = (args.name.clone(), args.secret.clone());
    let repair = Repair::new(&args.access, subject, args.via, show_progress).await?;
    let plan = repair.plan().await?;
    show(&plan);
    let has_changes = !plan.additions.is_empty() || !plan.restarts.is_empty();
    if args.dry_run {
        say(match (has_changes, plan.saw_certificate) {
            (true, _) => "This was a dry run, so nothing was changed.",
            (false, true) => "No change to make. A dry run does not try the apiserver's own call.",
            (false, false) => {
                "No safe repair: no endpoint showed a certificate. `doctor` says why."
            }
        });
        return Ok(plan.obstacles.is_empty() && (has_changes || plan.saw_certificate));
    }
    if has_changes && !(args.yes || confirm()?) {
        return Err("nothing was changed".into());
    }
    match repair.apply(&plan, notify).await {
        Err(repair::Error::Stopped(why)) => {
            say(&labelled("Stopped: ", &format!("{why}. No other pod was deleted.")));
            return Ok(false);
        }
        applied => applied?,
    }
    if !plan.obstacles.is_empty() {
        return Ok(false);
    }

    let Checked { failures, was_called, rescued } = repair.check().await?;
    if !failures.is_empty() {
        failures.iter().for_each(|why| say(&labelled("Broken:  ", why)));
        let doctor = format!("{} doctor{}", program(), args.access.flags());
        say(&format!("No safe repair is known for that. For the cause: {doctor}"));
        return Ok(false);
    }
    let state = if has_changes { "Mended" } else { "Sound" };
    say(&if was_called {
        format!("{state}: the apiserver reaches and trusts the webhook.")
    } else {
        format!(
            "{state}: each endpoint's certificate is trusted. The apiserver's own call was not tried."
        )
    });
    if has_changes {
        say("A guard's `status` can take up to a minute to show that.");
    }
    if has_changes && was_called {
        repair.wake_workloads(&|notice| say_notice(notice, false)).await?;
    }
    if let Some(key) = &rescued {
        let undo = repair.criteria.commands.guard("rescue --undo", [&key.into()]);
        say(&format!("To end its rescue: {undo}"));
    }
    Ok(true)
}

fn notify(step: Step<'_>) {
    match step {
        Step::Added(Addition { what, undo, .. }) => {
            say(&labelled("Done:    ", &format!("{what}. To undo:\n  {undo}")))
        }
        Step::MendedTwin(write) => say_write(write, false),
        Step::Deleted(pod) => say(&format!(
            "Done:    delete pod {}. That cannot be undone; waiting for its replacement.",
            pod.path()
        )),
    }
}

fn secret_name(text: &str) -> Result<SecretName, &'static str> {
    let parts =
        text.split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
    let (namespace, name) =
        parts.ok_or("give the Secret's namespace and name, like certs/hook-ca")?;
    Ok((namespace.into(), name.into()))
}

fn show(plan: &Plan) {
    plan.seen.iter().unique().for_each(|line| say(&labelled("Seen:    ", line)));
    for Addition { what, owners, .. } in &plan.additions {
        say(&labelled("Change:  ", what));
        let warning = |owner| {
            labelled(
                "         ",
                &format!("{owner} would revert that, unless its source has this CA too"),
            )
        };
        owners.iter().for_each(|owner| say(&warning(owner)));
    }
    for Restart { pod, owner, .. } in &plan.restarts {
        say(&labelled(
            "Change:  ",
            &format!("delete pod {}; a dry run shows that {owner} can replace it", pod.path()),
        ));
    }
    for ca in &plan.later {
        let text = format!(
            "add the CA {} wherever it is missing, once a new pod serves what it signed",
            shown(ca)
        );
        say(&labelled("Change:  ", &text));
    }
    plan.obstacles.iter().for_each(|why| say(&labelled("No safe repair: ", why)));
}

fn confirm() -> Result<bool, Box<dyn Error>> {
    if !std::io::stdin().is_terminal() {
        return Err("nothing was changed, since there is no terminal to ask on; give --yes to make these changes".into());
    }
    write!(std::io::stderr(), "Make these changes? [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}
