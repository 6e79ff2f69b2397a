//! `report`: what got in while webhooks were down, from the stored record.

mod document;
mod gaps;
mod recheck;

use jiff::Timestamp;
use serde_json::Value;

use super::Outcome;
use super::home::{self, Found, Which};
use super::output::{complain, say, say_json};
use crate::audit::record::{Record, earlier};
use crate::audit::report::Report;
use crate::audit::store;
use crate::config::Span;
use crate::k8s::{Access, list_configurations};

/// List each outage, what got in during it, by whom, and what the webhook makes of it now
///
/// It reads the record that the guard keeps in the cluster, and works while the guard is dead. It
/// also names the spans of which there is no record, and the critical objects that were made in them.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How far back to go, such as 90m, 24h or 7d, or a time such as 2030-01-31T00:00:00Z
    #[arg(long, value_name = "WHEN", default_value = "24h", value_parser = start)]
    since: Timestamp,
    /// Ask the webhooks about the live objects, by dry runs under your own name, and store the verdicts
    #[arg(long)]
    recheck: bool,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    which: Which,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard report
  webhook-guard report --recheck
  webhook-guard report --since 7d -o markdown > bypasses.md";

pub async fn run(args: Args) -> Outcome {
    let client = args.access.connect().await?;
    let home = args.which.resolve(&client).await?;
    let Found { record, replicas } = home::read(&client, &home).await?;
    let shown = home.shown(&home.record_name());
    let record = record.map_err(|error| format!("{shown}: {error}"))?;
    let cluster = list_configurations(&client).await?;
    let now = Timestamp::now();
    let rescued = store::rescued(&cluster);
    if record.is_none() && rescued.is_empty() {
        return Err(format!("there is no record in {shown}; if the guard has another name or namespace, give --guard and --namespace. A guard with no `cluster` section, or with the record off, has only its log").into());
    }
    let mut record = record.unwrap_or(Record::new(now));
    // The start of a rescue that was not noted is unknown.
    record.note_rescues(rescued, args.since, now);
    if args.recheck {
        let rechecked = recheck::run(&client, (&cluster, &replicas), &record, args.since).await;
        let take = |record: &mut Record| {
            for entry in record.entries_mut().filter(|it| recheck::is_due(it, args.since)) {
                if let Some(recheck) = rechecked.get(&entry.subject) {
                    entry.take_live_recheck(recheck.clone());
                }
            }
        };
        take(&mut record);
        let storing = home.update_record(&client, |record| {
            take(record);
            !rechecked.is_empty()
        });
        if let Err(error) = storing.await {
            complain(&format!("the verdicts are not stored in {shown}: {error}"));
        }
    }
    let mut report = Report::of(&record, args.since, now);
    gaps::list_objects(&client, &cluster, &mut report.gaps).await;
    match args.output {
        Format::Json => say_json(&report)?,
        Format::Text => say(&document::text(&document::of(&report))),
        Format::Markdown => say(&document::markdown(&document::of(&report))),
    }
    Ok(true)
}

fn start(text: &str) -> Result<Timestamp, &'static str> {
    let days = text.strip_suffix('d').and_then(|it| it.parse::<u16>().ok());
    let span = days
        .map(|it| Span::seconds(u64::from(it) * 86_400))
        .or(Span::try_from(Value::from(text)).ok());
    let time = span.map(|it| earlier(Timestamp::now(), it.0)).or(text.parse().ok());
    time.filter(|it| *it <= Timestamp::now())
        .ok_or("give a span such as 90m, 24h or 7d, or a past time such as 2020-01-31T00:00:00Z")
}
