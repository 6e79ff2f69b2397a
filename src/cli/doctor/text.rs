//! A report for a terminal.

use crate::cli::output::{WIDTH, labelled};
use crate::doctor::{Finding, Gap, Object, Report, Severity};

/// How many objects or gaps one line names. JSON has them all.
const NAMED: usize = 6;

pub fn report(report: &Report) -> String {
    // Siblings, such as APIServices of one origin, are told once.
    let is_sibling = |a: &Finding, b: &Finding| {
        a.object.kind == "APIService"
            && (a.code, &a.summary, &a.cure) == (b.code, &b.summary, &b.cure)
    };
    let mut blocks: Vec<_> = report.findings.chunk_by(is_sibling).map(block).collect();
    blocks.extend(unchecked(report));
    blocks.push(labelled("", &verdict(report)));
    blocks.join("\n\n")
}

fn block(siblings: &[Finding]) -> String {
    let Some(first) = siblings.first() else { return String::new() };
    let shown = |object: &Object| format!("{} {}", object.kind, object.name);
    let (severity, code) = (first.severity.label().to_uppercase(), first.code.label());
    let (indent, heading) = match first.caused_by {
        Some(cause) => {
            ("      ", format!("    {severity} {code}, caused by the {} above", cause.label()))
        }
        None => ("  ", wrapped("", &format!("{severity} {code}: {}", shown(&first.object)))),
    };
    let mut lines = vec![heading, wrapped(indent, &first.summary)];
    let mut section = |label: &str, items: Vec<&String>| {
        let mut told = Vec::new();
        for item in items {
            if !told.contains(&item) {
                let label = if told.is_empty() { label } else { "" };
                lines.push(wrapped(&format!("{indent}{label:7}- "), item));
                told.push(item);
            }
        }
    };
    let others: Vec<_> = siblings.iter().flat_map(Finding::objects).skip(1).map(shown).collect();
    section("Also:", Vec::from_iter(Some(&few(&others)).filter(|_| !others.is_empty())));
    section("Seen:", siblings.iter().flat_map(|finding| &finding.evidence).collect());
    section("So:", first.consequences.iter().collect());
    section("Open:", first.undecided.iter().collect());
    lines.push(wrapped(&format!("{indent}Cure:  "), &first.cure));
    lines.join("\n")
}

fn unchecked(report: &Report) -> Option<String> {
    let mut by_why: Vec<(&str, Vec<String>)> = Vec::new();
    for gap in &report.unchecked {
        match by_why.iter_mut().find(|(why, _)| *why == gap.why) {
            Some((_, whats)) => whats.push(gap.what.clone()),
            None => by_why.push((&gap.why, vec![gap.what.clone()])),
        }
    }
    let lines =
        by_why.iter().map(|(why, whats)| wrapped("  - ", &format!("{}: {why}", few(whats))));
    (!by_why.is_empty())
        .then(|| format!("Could not check:\n{}", lines.collect::<Vec<_>>().join("\n")))
}

fn verdict(report: &Report) -> String {
    let of = |severity| report.findings.iter().filter(|f| f.severity == severity).count();
    let counted =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let scope = format!(
        "{}, {} and {}",
        counted(report.checked.webhooks, "admission webhook"),
        counted(report.checked.conversions, "conversion webhook"),
        counted(report.checked.api_services, "aggregated API"),
    );
    let found = format!(
        "{} and {} in {scope}.",
        counted(of(Severity::Error), "error"),
        counted(of(Severity::Warning), "warning")
    );
    match report.unchecked.iter().all(|gap| gap.reason == Gap::NeedsCluster) {
        _ if report.complete && report.findings.is_empty() => format!("No findings in {scope}."),
        true if report.complete => found,
        true => format!("{found} That is as far as manifests show."),
        false => format!("Incomplete: {found} More may hide in what could not be checked."),
    }
}

fn few(items: &[String]) -> String {
    match items.len().saturating_sub(NAMED) {
        0 => items.join(", "),
        more => format!("{} and {more} more", items[..NAMED].join(", ")),
    }
}

/// Breaks words that are longer than a line too. Commands stay whole, so that they can be pasted.
fn wrapped(label: &str, text: &str) -> String {
    let room = WIDTH - label.len();
    let broken = |word: &str| {
        let chars: Vec<_> = word.chars().collect();
        chars.chunks(room).map(String::from_iter).collect::<Vec<_>>().join(" ")
    };
    let line = |line: &str| match line.starts_with("  ") && label.contains("Cure") {
        true => line.to_owned(),
        false => line.split_whitespace().map(broken).collect::<Vec<_>>().join(" "),
    };
    labelled(label, &text.lines().map(line).collect::<Vec<_>>().join("\n"))
}
