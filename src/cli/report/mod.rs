//! `report`: what got in while webhooks were down, from the stored record.

mod details;
mod document;
mod summary;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use self::document::Block;
use self::summary::Summary;
use super::CommandResult;
use super::fleet::{Checked, Fleet, Results};
use super::guard_args::GuardArgs;
use super::output::{Threshold, complain, paragraphs, say, say_json, show_progress};
use crate::analysis::Commands;
use crate::audit::incidents::incidents;
use crate::audit::record::{Record, earlier};
use crate::audit::report::Report;
use crate::audit::store;
use crate::config::Span;
use crate::k8s::snapshot::Progress;
use crate::k8s::{Access, list_configurations};
use crate::operations::guards::{self, StoredState};
use crate::operations::report::{Rechecker, flagged_objects, gaps};
use crate::shell::program;

/// What got in while a webhook was down, and which of it needs a person?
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
    /// Also list each outage with every request that got in; in a fleet, every cluster
    #[arg(long)]
    all: bool,
    /// Exit 1 from this severity up. An object that a webhook denies is an error, and one that it
    /// would change or has not judged is a warning
    #[arg(long, value_name = "SEVERITY", default_value = "never")]
    fail_on: Threshold,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    fleet: Fleet,
    #[command(flatten)]
    guard_args: GuardArgs,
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
  webhook-guard report --all-contexts --fail-on error
  webhook-guard report --since 7d -o markdown > incident.md";

pub async fn run(args: Args) -> CommandResult {
    let access = &args.fleet.access;
    if args.fleet.is_several() {
        let check = async |access: &Access| args.check(access, &|_| {}).await;
        let results = args.fleet.check_all(check, |_, _| {})?;
        match args.output {
            Format::Json => say_json(&results.json())?,
            Format::Text => say(&results.overview(access, &args.command(), ("--all", args.all))),
            Format::Markdown => say(&fleet_markdown(&results)),
        }
        return results.command_result();
    }
    let checked = args.check(access, &show_progress).await;
    show_progress("");
    let checked = checked?;
    match args.output {
        Format::Json => say_json(&checked.json)?,
        Format::Text | Format::Markdown => say(&checked.text),
    }
    Ok(checked.passes)
}

impl Args {
    /// This command for the same span and guard, without the flags that choose a cluster.
    fn command(&self) -> String {
        let since = match self.since {
            Since::Ago(span) if span == Duration::from_hours(24) => String::new(),
            Since::Ago(span) => format!(" --since {}s", span.as_secs()),
            Since::Time(time) => format!(" --since {time}"),
        };
        format!("report{since}{}", self.guard_args.flags())
    }

    async fn check(
        &self,
        access: &Access,
        progress: Progress<'_>,
    ) -> Result<Checked, Box<dyn Error>> {
        let client = access.connect().await?;
        let report = self.read(access, &client, progress).await?;
        let commands = Commands { flags: access.flags(), helm_flags: access.helm_flags() };
        let flagged = flagged_objects(&client, &report, &commands).await;
        let incidents = incidents(&report);
        let recheck = || format!("{} {} --recheck{}", program(), self.command(), commands.flags);
        let summary = Summary {
            report: &report,
            flagged: &flagged,
            incidents: &incidents,
            recheck_command: (!self.recheck).then(recheck),
            shows_all: self.all,
            commands: &commands,
        };
        let mut blocks = summary.blocks();
        if self.all {
            blocks.extend(details::of(&report));
        }
        if let (true, [context], Some(Block::Title(title))) =
            (self.fleet.is_several(), &access.contexts[..], blocks.first_mut())
        {
            *title = format!("{title}, in {context}");
        }
        let text = match self.output {
            Format::Markdown => document::markdown(&blocks),
            Format::Text | Format::Json => document::text(&blocks),
        };
        let mut json = json!(report);
        json["totals"] = json!(report.totals());
        json["flagged"] = json!(flagged);
        json["incidents"] = json!(incidents);
        let worst = summary.worst();
        Ok(Checked {
            is_blocked: false,
            passes: self.fail_on.passes(worst),
            worst,
            summary: summary.headline(),
            text,
            json,
        })
    }

    async fn read(
        &self,
        access: &Access,
        client: &kube::Client,
        progress: Progress<'_>,
    ) -> Result<Report, Box<dyn Error>> {
        let warn = |text: &str| match (self.fleet.is_several(), &access.contexts[..]) {
            (true, [context]) => complain(&format!("{context}: {text}")),
            _ => complain(text),
        };
        let guard_id = self.guard_args.resolve(client).await?;
        let StoredState { record, replicas, now, .. } = guards::read(client, &guard_id).await?;
        let shown = guard_id.shown(&guard_id.record_name());
        let record = record.map_err(|error| format!("{shown}: {error}"))?;
        let cluster = list_configurations(client).await?;
        let rescued = store::rescued(&cluster);
        if record.is_none() && rescued.is_empty() {
            return Err(format!("there is no record in {shown}; if the guard has another name or namespace, give --guard and --namespace. A guard with no `cluster` section, or with the record off, has only its log").into());
        }
        let mut record = record.unwrap_or(Record::new(now));
        let since = match self.since {
            Since::Ago(span) => earlier(now, span),
            Since::Time(time) => time,
        };
        // The start of a rescue that was not noted is unknown.
        record.note_rescues(rescued, since, now);
        let mut rechecker = None;
        if self.recheck {
            let asking = Rechecker::new(client, &cluster, &replicas, &record, progress).await;
            if let Err(error) =
                rechecker.insert(asking).bypasses(&guard_id, &mut record, since).await
            {
                warn(&format!("the verdicts are not stored in {shown}: {error}"));
            }
        }
        let mut report = Report::of(&record, since, now);
        gaps::list_objects(client, &cluster, &mut report.gaps).await;
        if let Some(mut rechecker) = rechecker {
            rechecker.made_in(&mut report.gaps).await;
            progress("");
            rechecker.shortfalls().iter().for_each(|line| warn(line));
        }
        Ok(report)
    }
}

/// A table of all clusters, and then the report of each that needs a person.
fn fleet_markdown(results: &Results) -> String {
    let row = |(context, result): &(String, Result<Checked, String>)| match result {
        Ok(checked) => vec![context.clone(), checked.summary.clone()],
        Err(why) => vec![context.clone(), format!("Not checked: {why}")],
    };
    let mut blocks = vec![
        Block::Title("Webhook incidents by cluster".into()),
        Block::Paragraph(results.totals()),
    ];
    blocks
        .extend(document::table(&["CONTEXT", "SUMMARY"], results.worst_first().map(row).collect()));
    let checked = results.worst_first().filter_map(|(_, result)| result.as_ref().ok());
    let reports =
        checked.filter(|checked| checked.worst.is_some()).map(|checked| checked.text.clone());
    paragraphs([document::markdown(&blocks)].into_iter().chain(reports))
}

fn start(text: &str) -> Result<Since, &'static str> {
    let days = text.strip_suffix('d').and_then(|days| days.parse::<u16>().ok());
    let span = days
        .map(|days| Span::seconds(u64::from(days) * 86_400))
        .or(Span::try_from(Value::from(text)).ok());
    let time = text.parse().ok().filter(|time| *time <= Timestamp::now());
    (span.map(|span| Since::Ago(span.0)).or(time.map(Since::Time)))
        .ok_or("give a span such as 90m, 24h or 7d, or a past time such as 2020-01-31T00:00:00Z")
}
