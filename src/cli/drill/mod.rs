//! `drill`: plays a cold start, and says whether the cluster comes back.

mod dot;
mod text;

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::fleet::{Checked, Fleet};
use super::output::{self, read_config, say, say_json, show_progress};
use super::{CommandResult, files};
use crate::analysis::Severity;
use crate::analysis::drill::{Drill, drill};
use crate::config::File;
use crate::controller::session::Error;
use crate::k8s::Access;
use crate::k8s::snapshot::{self, Progress, Purpose};
use crate::model::{Gap, Snapshot};
use crate::operations::doctor;

/// If these webhooks die, does the cluster recover? (exit 0 it does, 1 it does not or that is not known)
///
/// It only reads. It plays a cold start of nodes, the CNI, DNS, the guard and the dead webhooks' pods, and prints
/// the order of recovery, or the cycle and the smallest change that breaks it.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The webhook configurations that die [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Keep the guard dead. Without this it starts dead like all else, and has to come back
    #[arg(long)]
    guard_down: bool,
    /// Drill manifests instead of a cluster: a file, a folder, or - for standard input. May be repeated
    #[arg(short, long, value_name = "PATH", conflicts_with = "all_contexts")]
    filename: Vec<PathBuf>,
    /// Play it as if a guard with this config were installed
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    fleet: Fleet,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// A graph, for Graphviz
    Dot,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard drill
  webhook-guard drill --context staging --context prod
  webhook-guard drill gatekeeper-validating-webhook-configuration --guard-down
  helm template ./chart | webhook-guard drill -f - --config guard.yaml
  webhook-guard drill -o dot | dot -Tsvg > drill.svg";

pub async fn run(args: Args) -> CommandResult {
    let config = read_config(args.config.as_deref())?;
    let play = async |access: &Access, progress: Progress<'_>| {
        args.play(config.as_ref(), access, progress).await
    };
    if args.fleet.is_several() && args.filename.is_empty() {
        let format = match args.output {
            Format::Text => output::Format::Text,
            Format::Json => output::Format::Json,
            Format::Dot => return Err("-o dot draws one cluster; give one --context".into()),
        };
        return args.fleet.run(format, async |access| {
            let drill = play(access, &|_| {}).await?;
            Ok(Checked {
                is_blocked: false,
                passes: drill.recovers,
                worst: (!drill.recovers).then_some(Severity::Error),
                summary: text::verdict(&drill).into(),
                text: text::drill(&drill),
                json: serde_json::json!(drill),
            })
        });
    }
    let drill = play(&args.fleet.access, &show_progress).await;
    show_progress("");
    let drill = drill?;
    match args.output {
        Format::Text => say(&text::drill(&drill)),
        Format::Json => say_json(&drill)?,
        Format::Dot => say(&dot::graph(&drill)),
    }
    Ok(drill.recovers)
}

impl Args {
    async fn play(
        &self,
        config: Option<&File>,
        access: &Access,
        progress: Progress<'_>,
    ) -> Result<Drill, Box<dyn std::error::Error>> {
        let criteria = doctor::criteria(config, Duration::ZERO, access);
        let snapshot = if self.filename.is_empty() {
            snapshot::load(&access.connect().await?, &criteria.policy, Purpose::Drill, progress)
                .await?
        } else {
            let snapshot = Snapshot::from_files(files::read(&self.filename), Timestamp::now());
            files::require_readable(&snapshot.unchecked)?;
            snapshot
        };
        // A name cannot be called unknown if some objects could not be read.
        let is_whole = snapshot.unchecked.iter().all(|gap| gap.reason != Gap::Unreadable);
        let is_unknown = |name: &&String| {
            is_whole && snapshot.originals().all(|original| original.key.name != **name)
        };
        match self.names.iter().find(is_unknown) {
            Some(name) => Err(Error::unknown(&snapshot.configurations, name).into()),
            None => Ok(drill(&snapshot, &criteria, &self.names, self.guard_down)),
        }
    }
}
