//! `validate`: the checks that `serve` makes of a config, before anything is deployed.

use std::path::PathBuf;

use super::CommandResult;
use super::output::{read_input_up_to, say};
use crate::config::{Kind, MAX_MIB, Source};

/// Check a config, or the chart's values, as the guard would at its start
///
/// It reads no cluster, and no certificate or Secret that the file names. It exits 1 if the file is not valid.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// In YAML or JSON; `-` is standard input
    file: PathBuf,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard validate guard.yaml
  webhook-guard validate my-values.yaml && helm upgrade webhook-guard CHART --values my-values.yaml";

pub fn run(Args { file }: Args) -> CommandResult {
    let verdict = Source::at(&file).validate(&read_input_up_to(&file, MAX_MIB)?);
    say(&match &verdict {
        Ok(Kind::Config) => {
            format!("{} is a valid config. The files that it names were not read.", file.display())
        }
        Ok(Kind::Values) => format!(
            "{} holds valid values for the chart. The Secrets that it names were not read.",
            file.display()
        ),
        Err(error) => error.to_string(),
    });
    Ok(verdict.is_ok())
}
