//! The command line: one file a command.

mod bypasses;
mod check;
mod command_result;
mod demo;
mod doctor;
mod drill;
mod explain;
mod files;
mod fleet;
mod guard_args;
mod http;
mod output;
mod release;
mod render;
mod repair;
mod report;
mod rescue;
mod serve;
mod status;
mod validate;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::command_result::CommandResult;
use crate::shell;

/// Keeps a broken Kubernetes admission webhook from deadlocking the cluster.
///
/// While a webhook works, its verdicts stand. While it is broken, the guard admits the requests
/// that a cluster needs to start and heal, and nothing else.
#[derive(Parser)]
#[command(name = "webhook-guard", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Serve(Box<serve::Args>),
    Validate(validate::Args),
    Explain(explain::Args),
    Check(check::Args),
    Doctor(doctor::Args),
    Drill(drill::Args),
    Rescue(rescue::Args),
    Repair(repair::Args),
    Release(release::Args),
    Render(render::Args),
    Status(status::Args),
    Report(report::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(webhook-guard completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command into a folder
    #[command(hide = true)]
    Man {
        folder: std::path::PathBuf,
    },
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard demo                        see the incident and its cure
  webhook-guard doctor                      find what will deadlock this cluster
  webhook-guard drill                       if its webhooks die, does it come back?
  webhook-guard rescue my-webhook           free a cluster that is stuck now
  webhook-guard repair my-webhook           mend its certificate, for tenants too
  webhook-guard serve --config guard.yaml   run the guard
  webhook-guard status --cluster            is this cluster blocked, and what should I do?
  webhook-guard report                      what got in while a webhook was down?
  webhook-guard explain review.json         is this request critical?

Exit codes: 0 yes or done, 1 no, 2 the command could not do its job.";

pub fn main() -> ExitCode {
    // Windows gives the main thread a stack of only 1 MiB.
    let thread = std::thread::Builder::new().stack_size(8 << 20).spawn(|| {
        let matches = as_typed(Cli::command().bin_name(shell::program())).get_matches();
        let result =
            run(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command);
        if let Some(warning) = &shell::warning() {
            output::complain(warning);
        }
        result
            .inspect_err(|error| output::complain(&error.to_string()))
            .map_or(2, |is_yes| u8::from(!is_yes))
    });
    ExitCode::from(thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(2))
}

/// Rewrites the help's examples to name the program as the user typed it, except those that run
/// inside a pod.
fn as_typed(command: clap::Command) -> clap::Command {
    let program = shell::program();
    let command = match command.get_after_help().map(ToString::to_string) {
        Some(examples) => command.after_help(
            examples
                .replace("  webhook-guard ", &format!("  {program} "))
                .replace("| webhook-guard ", &format!("| {program} ")),
        ),
        None => command,
    };
    command.mut_subcommands(as_typed)
}

fn run(command: Command) -> CommandResult {
    // For watches, plans and the admin port. `serve` gives requests a thread of their own.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Serve(args) => serve::run(*args).await,
            Command::Validate(args) => validate::run(args),
            Command::Explain(args) => explain::run(args),
            Command::Check(args) => check::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Drill(args) => drill::run(args).await,
            Command::Repair(args) => repair::run(args).await,
            Command::Rescue(args) => rescue::run(args).await,
            Command::Release(args) => release::run(args).await,
            Command::Render(args) => render::run(args).await,
            Command::Status(args) => status::run(args).await,
            Command::Report(args) => report::run(args).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "webhook-guard", &mut script);
                output::say(String::from_utf8_lossy(&script).trim_end());
                Ok(true)
            }
            Command::Man { folder } => {
                Ok(clap_mangen::generate_to(Cli::command(), folder).map(|()| true)?)
            }
        }
    });
    // A DNS look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
