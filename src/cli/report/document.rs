//! A report for a person: one outline, written as plain text or as Markdown.

use itertools::Itertools;
use jiff::Timestamp;

use crate::audit::record::RescueInvocation;
use crate::audit::report::{Gap, GapObject, Incident, Report, Totals, UNSAVED};
use crate::audit::{Class, Entry};
use crate::cli::bypasses::{recheck, verdict, webhook};
use crate::cli::output::{columns, labelled};
use crate::text::printable;

pub enum Block {
    Title(String),
    Heading(String),
    Paragraph(String),
    /// The first row holds the titles.
    Table(Vec<Vec<String>>),
}

/// Beyond this many in one table, leases and the like would hide what matters.
const ROUTINE_ROWS: usize = 10;

pub fn of(report: &Report) -> Vec<Block> {
    let mut blocks = vec![
        Block::Title(format!("Bypasses from {} to {}", time(report.since), time(report.until))),
        Block::Paragraph(summary(report)),
    ];
    for Incident { outage, bypasses, spanning, .. } in &report.outages {
        blocks.push(Block::Heading(format!(
            "Outage of {}, {}",
            outage.webhook,
            span(outage.from, outage.to)
        )));
        let engaged = outage.engaged_at.map(|it| format!(" The guard engaged at {}.", time(it)));
        let none = if bypasses.is_empty() { " The record lists no bypass in it." } else { "" };
        blocks.push(Block::Paragraph(format!(
            "Cause: {}.{}{none}",
            outage.why,
            engaged.unwrap_or_default()
        )));
        blocks.extend(admitted(bypasses));
        let repeated =
            format!("Listed under other outages, and perhaps repeated in this one: {spanning}.");
        blocks.extend((*spanning > 0).then_some(Block::Paragraph(repeated)));
    }
    if !report.stray.is_empty() {
        blocks.push(Block::Heading("Outside any outage".into()));
        blocks.push(Block::Paragraph(
            "Overrides, and failures too brief to count as an outage.".into(),
        ));
        blocks.extend(admitted(&report.stray));
    }
    blocks.extend(report.gaps.iter().flat_map(gap));
    blocks.push(Block::Heading("Limits of this report".into()));
    blocks.extend(limits(report).into_iter().map(Block::Paragraph));
    blocks
}

fn summary(report: &Report) -> String {
    let Report { outages, listing, gaps, .. } = report;
    let Totals { made_in_gaps, denied, mutated, not_known, .. } = report.totals();
    let unlisted = gaps.iter().flat_map(|gap| &gap.unlisted).unique().count();
    let more = match (listing.dropped.count, unlisted) {
        (0, 0) => "",
        _ => " More were not listed, and so not checked; see below.",
    };
    format!(
        "Outages: {}. Requests admitted without a webhook's consent: {}, listed in {} entries. Spans with no record: {}, in which {made_in_gaps} objects were made. Of all those, denied on recheck: {denied}; mutated: {mutated}; not known: {not_known}.{more}",
        outages.len(),
        listing.bypasses.iter().fold(listing.dropped.count, |sum, it| sum.saturating_add(it.count)),
        listing.bypasses.len(),
        gaps.len(),
    )
}

/// The most urgent come first.
fn admitted(entries: &[Entry]) -> Vec<Block> {
    let routine =
        entries.iter().filter(|it| it.class == Class::Routine && !it.is_flagged()).count();
    let hidden = routine.saturating_sub(ROUTINE_ROWS);
    let row = |it: &Entry| {
        vec![
            it.subject.to_string(),
            it.subject.user.clone(),
            webhook(it),
            time(it.first),
            it.count.to_string(),
            verdict(it),
        ]
    };
    let rows = entries[..entries.len() - hidden].iter().map(row);
    let more =
        format!("And {hidden} more of leases, statuses and the like, which the JSON output lists.");
    let table = table(
        &["ADMITTED UNCHECKED", "BY", "WEBHOOK", "FIRST", "TIMES", "RECHECK"],
        rows.collect(),
    );
    table.into_iter().chain((hidden > 0).then_some(Block::Paragraph(more))).collect()
}

fn gap(gap: &Gap) -> Vec<Block> {
    let row = |it: &GapObject| {
        let verdict = it.recheck.as_ref().map_or("not rechecked".into(), recheck);
        vec![it.resource.clone(), it.namespace.clone(), it.name.clone(), time(it.created), verdict]
    };
    let mut blocks = vec![
        Block::Heading(format!("No record {}", span(gap.from, gap.to))),
        Block::Paragraph(format!("Cause: {}.", gap.why)),
    ];
    let asked = |RescueInvocation { by, flags }: &RescueInvocation| {
        format!("Asked for by {by}: rescue {flags}").trim_end().to_owned()
    };
    blocks.extend(gap.asked.iter().map(asked).map(Block::Paragraph));
    blocks.extend(table(
        &["MADE MEANWHILE", "NAMESPACE", "NAME", "CREATED", "RECHECK"],
        gap.objects.iter().map(row).collect(),
    ));
    blocks.extend(
        gap.unlisted.iter().take(3).map(|it| Block::Paragraph(format!("Did not list {it}"))),
    );
    blocks.extend(
        (gap.unlisted.len() > 3).then(|| {
            Block::Paragraph(format!("And {} more lists failed.", gap.unlisted.len() - 3))
        }),
    );
    blocks
}

fn limits(Report { listing, dropped_outages, gaps, running, .. }: &Report) -> Vec<String> {
    let has = |holds: fn(&Entry) -> bool| listing.bypasses.iter().any(holds);
    let lines = [
        (listing.dropped.count > 0, format!("The record dropped up to {} requests of this span for lack of room. The guard's log and the audit log have them.", listing.dropped.count)),
        (*dropped_outages > 0, format!("It dropped {dropped_outages} outages or spans with no record, for lack of room.")),
        (!running.is_empty(), format!("Still running when last heard from: {}. Their last {UNSAVED:?} may be missing, and more if the apiserver refuses their writes.", running.join(", "))),
        (gaps.len() > 1 || gaps.iter().any(|it| !it.objects.is_empty()), "For a span with no record, only objects that were made in it and still exist are listed, and no Secrets. The audit log has the changes, the deletions and the users.".into()),
        (has(|it| it.recheck.is_some()), "A recheck is a dry run, and some webhooks allow every dry run unread. So \"allowed\" does not prove that the webhook would have let the request in.".into()),
        (true, "A webhook that fails open by its own failurePolicy is skipped with no trace here.".into()),
    ];
    lines.into_iter().filter_map(|(applies, line)| applies.then_some(line)).collect()
}

fn table(titles: &[&str], mut rows: Vec<Vec<String>>) -> Option<Block> {
    rows.insert(0, titles.iter().map(|it| (*it).into()).collect());
    (rows.len() > 1).then_some(Block::Table(rows))
}

fn time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

fn span(from: Timestamp, to: Option<Timestamp>) -> String {
    to.map_or_else(
        || format!("since {}", time(from)),
        |to| format!("from {} to {}", time(from), time(to)),
    )
}

pub fn text(blocks: &[Block]) -> String {
    let block = |block: &Block| match block {
        Block::Title(text) => printable(text).into_owned(),
        Block::Heading(text) => format!("\n{}", printable(text)),
        Block::Paragraph(text) => labelled("  ", &printable(text)),
        Block::Table(rows) => {
            let row = |row: &Vec<String>| {
                Vec::from_iter(row.iter().map(|cell| printable(cell).into_owned()))
            };
            columns(&Vec::from_iter(rows.iter().map(row)))
                .lines()
                .map(|line| format!("  {line}"))
                .join("\n")
        }
    };
    blocks.iter().map(block).join("\n")
}

pub fn markdown(blocks: &[Block]) -> String {
    let row =
        |row: &Vec<String>| format!("| {} |", row.iter().map(|cell| escaped(cell)).join(" | "));
    let block = |block: &Block| match block {
        Block::Title(text) => format!("# {}", escaped(text)),
        Block::Heading(text) => format!("## {}", escaped(text)),
        Block::Paragraph(text) => escaped(text),
        Block::Table(rows) => {
            format!(
                "{}\n|{}\n{}",
                row(&rows[0]),
                "---|".repeat(rows[0].len()),
                rows[1..].iter().map(row).join("\n")
            )
        }
    };
    blocks.iter().map(block).join("\n\n")
}

/// No markup, HTML, entity, formula or link. Every block starts with our own words, so what has a
/// meaning only at the start of a line stays as it is.
fn escaped(text: &str) -> String {
    let text = printable(text).chars().fold(String::new(), |mut text, c| {
        text.extend("\\`*_[]<>|&~$@#".contains(c).then_some('\\').into_iter().chain([c]));
        text
    });
    text.replace("://", "\\://").replace("www.", "www\\.")
}
