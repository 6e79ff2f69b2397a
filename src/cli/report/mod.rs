//! `report`: what got in while webhooks were down, from the stored record.

mod document;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::CommandResult;
use super::guard_args::GuardArgs;
use super::output::{complain, say, say_json, show_progress};
use crate::audit::record::{Record, earlier};
use crate::audit::report::Report;
use crate::audit::store;
use crate::clock;
use crate::config::Span;
use crate::k8s::{Access, list_configurations};
use crate::operations::guards::{self, StoredState};
use crate::operations::report::{Rechecker, gaps};

/// List each outage, what got in during it, by whom, and what the webhook makes of it now
///
/// It reads the record that the guard keeps in the cluster, and works while the guard is dead. It
/// also names the spans of which there is no record, and the critical objects that were made in them.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How far back to go, such as 90m, 24h or 7d, or a time such as 2030-01-31T00:00:00Z
    #[arg(long, value_name = "WHEN", default_value = "24h", value_parser = start)]
    since: Since,
    /// Ask the webhooks about the live objects, by dry runs under your own name. It stores the verdicts, and no denial's text
    #[arg(long)]
    recheck: bool,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    which: GuardArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
}

#[derive(Clone, Copy)]
enum Since {
    /// It is counted back once the apiserver has said what time it is.
    Ago(Duration),
    Time(Timestamp),
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard report
  webhook-guard report --recheck
  webhook-guard report --since 7d -o markdown > bypasses.md";

pub async fn run(args: Args) -> CommandResult {
    let client = args.access.connect().await?;
    let home = args.which.resolve(&client).await?;
    let StoredState { record, replicas } = guards::read(&client, &home).await?;
    let shown = home.shown(&home.record_name());
    let record = record.map_err(|error| format!("{shown}: {error}"))?;
    let cluster = list_configurations(&client).await?;
    let now = clock::now();
    let rescued = store::rescued(&cluster);
    if record.is_none() && rescued.is_empty() {
        return Err(format!("there is no record in {shown}; if the guard has another name or namespace, give --guard and --namespace. A guard with no `cluster` section, or with the record off, has only its log").into());
    }
    let mut record = record.unwrap_or(Record::new(now));
    let since = match args.since {
        Since::Ago(span) => earlier(now, span),
        Since::Time(time) => time,
    };
    // The start of a rescue that was not noted is unknown.
    record.note_rescues(rescued, since, now);
    let mut rechecker = None;
    if args.recheck {
        let asking = Rechecker::new(&client, &cluster, &replicas, &record, &show_progress).await;
        let stored = rechecker.insert(asking).bypasses(&home, &mut record, since).await;
        if let Err(error) = stored {
            complain(&format!("the verdicts are not stored in {shown}: {error}"));
        }
    }
    let mut report = Report::of(&record, since, now);
    gaps::list_objects(&client, &cluster, &mut report.gaps).await;
    if let Some(mut rechecker) = rechecker {
        rechecker.made_in(&mut report.gaps).await;
        show_progress("");
        rechecker.shortfalls().iter().for_each(|line| complain(line));
    }
    match args.output {
        Format::Json => {
            let mut json = serde_json::to_value(&report)?;
            json["totals"] = serde_json::to_value(report.totals())?;
            say_json(&json)?
        }
        Format::Text => say(&document::text(&document::of(&report))),
        Format::Markdown => say(&document::markdown(&document::of(&report))),
    }
    Ok(true)
}

fn start(text: &str) -> Result<Since, &'static str> {
    let days = text.strip_suffix('d').and_then(|it| it.parse::<u16>().ok());
    let span = days
        .map(|it| Span::seconds(u64::from(it) * 86_400))
        .or(Span::try_from(Value::from(text)).ok());
    let time = text.parse().ok().filter(|time| *time <= Timestamp::now());
    (span.map(|span| Since::Ago(span.0)).or(time.map(Since::Time)))
        .ok_or("give a span such as 90m, 24h or 7d, or a past time such as 2020-01-31T00:00:00Z")
}
