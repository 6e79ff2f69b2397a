//! What `report --all` adds: each outage with every request that got in, and each span with no record.

use jiff::Timestamp;

use super::document::{Block, table, time};
use crate::audit::Entry;
use crate::audit::record::RescueInvocation;
use crate::audit::report::{Gap, GapObject, OutageReport, Report};
use crate::cli::bypasses::{recheck, verdict, webhook};

pub fn of(report: &Report) -> Vec<Block> {
    let mut blocks = Vec::new();
    for OutageReport { outage, bypasses, spanning, .. } in &report.outages {
        blocks.push(Block::Heading(format!(
            "Outage of {}, {}",
            outage.webhook,
            span(outage.from, outage.to)
        )));
        let engaged = outage.engaged_at.map(|at| format!(" The guard stepped in at {}.", time(at)));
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
    blocks
}

/// The most urgent come first.
fn admitted(entries: &[Entry]) -> Option<Block> {
    let row = |entry: &Entry| {
        vec![
            entry.subject.to_string(),
            entry.subject.user.clone(),
            webhook(entry),
            time(entry.first),
            entry.count.to_string(),
            verdict(entry),
        ]
    };
    let titles = ["ADMITTED UNCHECKED", "BY", "WEBHOOK", "FIRST", "TIMES", "RECHECK"];
    table(&titles, entries.iter().map(row).collect())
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
        gap.unlisted.iter().take(3).map(|what| Block::Paragraph(format!("Did not list {what}"))),
    );
    blocks.extend(
        (gap.unlisted.len() > 3).then(|| {
            Block::Paragraph(format!("And {} more lists failed.", gap.unlisted.len() - 3))
        }),
    );
    blocks
}

fn span(from: Timestamp, to: Option<Timestamp>) -> String {
    to.map_or_else(
        || format!("since {}", time(from)),
        |to| format!("from {} to {}", time(from), time(to)),
    )
}
