//! `doctor`: checks a cluster or manifests, and prints the findings.

pub mod text;

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use strum::VariantNames;

use super::fleet::{Checked, Fleet};
use super::output::{Format, Threshold, read_config, say, say_json, show_progress};
use super::{CommandResult, files};
use crate::analysis::{Code, Criteria, Report, exemptions};
use crate::config::Span;
use crate::k8s::Access;
use crate::k8s::snapshot::{self, Progress, Purpose};
use crate::model::{Gap, Snapshot};
use crate::operations::doctor::{self, Options, Via};

/// Find what will deadlock a cluster, and print the cure (exit 0 no errors, 1 errors found)
///
/// It only reads, reads no Secret, and needs nothing installed in the cluster. A risk is a warning;
/// something that is broken now is an error.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Check manifests instead of a cluster: a file, a folder, or - for standard input
    #[arg(short, long, value_name = "PATH", num_args = 1.., conflicts_with_all = ["via", "timeout", "all_contexts"])]
    filename: Vec<PathBuf>,
    /// Exit 1 from this severity up. What cannot be read counts as an error, and what cannot be
    /// dialled as a warning
    #[arg(long, value_name = "SEVERITY", default_value = "error")]
    fail_on: Threshold,
    /// Accept a known finding, or with NAME only on that object. NAME may end in *. May be repeated
    #[arg(long, value_name = "CODE[:NAME]", value_parser = accepted)]
    ignore: Vec<(Code, String)>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    /// Use this config's rules instead of the default presets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How to reach webhooks
    #[arg(long, value_name = "WAY", default_value = "auto")]
    via: Via,
    /// How long to wait for a connection, and again for its handshake [default: 4s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// Warn of certificates that end within this time [default: 336h, which is 14 days]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    expiry_window: Option<Duration>,
    #[command(flatten)]
    fleet: Fleet,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
    /// The selectors that make the cluster safe with no guard, for kustomize or kubectl
    Patch,
}

const PATCH_NOTE: &str = "\
# What this exempts skips each webhook always, also while that works. Exempt no namespace in which tenants write.
# List it under `patches` in a kustomization, or run the command above each patch.";

const EXAMPLES: &str = "\
Examples:
  webhook-guard doctor
  webhook-guard doctor -o json --fail-on warning
  webhook-guard doctor --all-contexts
  webhook-guard doctor -o patch > exemptions.yaml
  helm template ./chart | webhook-guard doctor -f -";

pub async fn run(args: Args) -> CommandResult {
    let config = read_config(args.config.as_deref())?;
    let settings = config.as_ref().and_then(|file| file.doctor).unwrap_or_default();
    let expiry_window = args.expiry_window.unwrap_or(settings.expiry_window.0);
    let criteria = |access: &Access| doctor::criteria(config.as_ref(), expiry_window, access);
    let timeout = args.timeout.unwrap_or(settings.timeout.0);
    let check = async |access: &Access, progress: Progress<'_>| {
        let options = Options { via: args.via, timeout, purpose: Purpose::Doctor, progress };
        doctor::check_cluster(access, &criteria(access), &options).await
    };
    let access = &args.fleet.access;
    let format = match args.output {
        Output::Text => Format::Text,
        Output::Json => Format::Json,
        Output::Patch => return args.print_patches(&criteria(access)).await,
    };
    let report = if !args.filename.is_empty() {
        let snapshot = Snapshot::from_files(files::read(&args.filename), Timestamp::now());
        doctor::check(&snapshot, &criteria(access))
    } else if args.fleet.is_several() {
        return args
            .fleet
            .run(format, async |access| Ok(args.to_checked(check(access, &|_| {}).await?)));
    } else {
        let checked = check(access, &show_progress).await;
        show_progress("");
        checked?
    };
    let report = args.accepting(report);
    match format {
        Format::Json => say_json(&report)?,
        Format::Text => say(&text::report(&report)),
    }
    if !args.filename.is_empty() {
        files::require_readable(&report.unchecked)?;
    }
    Ok(args.fail_on.passes(report.worst()))
}

impl Args {
    /// Prints no patch if something could not be read, because the patch might then be incomplete.
    async fn print_patches(&self, criteria: &Criteria) -> CommandResult {
        let snapshot = if !self.filename.is_empty() {
            Snapshot::from_files(files::read(&self.filename), Timestamp::now())
        } else if self.fleet.is_several() {
            return Err("-o patch is for one cluster; give one --context".into());
        } else {
            let client = self.fleet.access.connect().await?;
            snapshot::load(&client, &criteria.policy, Purpose::Doctor, &|_| {}).await?
        };
        if let Some(gap) = snapshot.unchecked.iter().find(|gap| gap.reason == Gap::Unreadable) {
            return Err(format!("{}: {}", gap.what, gap.why).into());
        }
        let patches = exemptions::patches(&snapshot, criteria);
        say(if patches.is_empty() { "# No webhook needs a patch." } else { PATCH_NOTE });
        for (key, patch) in patches {
            // Not `kubectl apply`, which would try to remove the fields that a patch leaves out.
            let change = serde_json::json!({"webhooks": patch["webhooks"]});
            let command = criteria.commands.strategic_merge(&(&key).into(), &change);
            say(&format!("---\n# {command}\n{}", serde_saphyr::to_string(&patch)?.trim_end()));
        }
        Ok(true)
    }

    fn accepting(&self, mut report: Report) -> Report {
        report.ignore(&self.ignore);
        report
    }

    fn to_checked(&self, report: Report) -> Checked {
        let report = self.accepting(report);
        Checked {
            is_blocked: false,
            passes: self.fail_on.passes(report.worst()),
            worst: report.worst(),
            summary: text::verdict(&report),
            text: text::report(&report),
            json: serde_json::json!(report),
        }
    }
}

fn accepted(text: &str) -> Result<(Code, String), String> {
    let (code, name) = text.split_once(':').unwrap_or((text, "*"));
    let code = code
        .parse()
        .map_err(|_| format!("there is no such code; choose from {}", Code::VARIANTS.join(", ")))?;
    (!name.is_empty())
        .then(|| (code, name.into()))
        .ok_or("give a name after the colon, or drop it".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    let Span(duration) = serde_json::Value::from(text).try_into()?;
    (!duration.is_zero()).then_some(duration).ok_or("give more than zero, like 3s or 24h".into())
}
