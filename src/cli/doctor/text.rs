//! A report for a terminal.

use crate::analysis::{Finding, Report, Severity};
use crate::cli::output::{labelled, wrap};
use crate::model::{Gap, Object, Unchecked};
use crate::text::{counted, first_few};

/// How many objects or gaps one line names. JSON has them all.
const NAMED: usize = 6;

pub fn report(report: &Report) -> String {
    // Similar findings, such as those on APIServices from one source, are printed once.
    let is_sibling = |a: &Finding, b: &Finding| {
        a.object.kind == "APIService"
            && (a.code, &a.summary, &a.cure) == (b.code, &b.summary, &b.cure)
    };
    let mut blocks: Vec<_> = report.findings.chunk_by(is_sibling).map(block).collect();
    blocks.extend(could_not_check(&report.unchecked));
    let ignored = Vec::from_iter(
        report
            .ignored
            .iter()
            .map(|finding| format!("{}:{}", finding.code.as_ref(), finding.object.name)),
    );
    blocks.extend((!ignored.is_empty()).then(|| wrapped("Ignored: ", &first_few(&ignored, NAMED))));
    blocks.push(labelled("", &verdict(report)));
    blocks.join("\n\n")
}

pub fn block(siblings: &[Finding]) -> String {
    let Some(first) = siblings.first() else { return String::new() };
    let shown = |object: &Object| format!("{} {}", object.kind, object.name);
    let severity = first.severity.as_ref().to_uppercase();
    let code = first.code.as_ref();
    let (indent, heading) = match first.caused_by {
        Some(cause) => {
            ("      ", format!("    {severity} {code}, caused by the {} above", cause.as_ref()))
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
    if !others.is_empty() {
        section("Also:", vec![&first_few(&others, NAMED)]);
    }
    section("Seen:", siblings.iter().flat_map(|finding| &finding.evidence).collect());
    section("So:", first.consequences.iter().collect());
    section("Open:", first.undecided.iter().collect());
    lines.push(wrapped(&format!("{indent}Cure:  "), &first.cure));
    lines.join("\n")
}

pub fn could_not_check(gaps: &[Unchecked]) -> Option<String> {
    let mut by_why: Vec<(&str, Vec<String>)> = Vec::new();
    for gap in gaps {
        match by_why.iter_mut().find(|(why, _)| *why == gap.why) {
            Some((_, whats)) => whats.push(gap.what.clone()),
            None => by_why.push((&gap.why, vec![gap.what.clone()])),
        }
    }
    let lines = by_why
        .iter()
        .map(|(why, whats)| wrapped("  - ", &format!("{}: {why}", first_few(whats, NAMED))));
    (!by_why.is_empty())
        .then(|| format!("Could not check:\n{}", lines.collect::<Vec<_>>().join("\n")))
}

pub fn verdict(report: &Report) -> String {
    let of = |severity| report.findings.iter().filter(|f| f.severity == severity).count();
    let webhooks = counted(report.checked.webhooks, "admission webhook");
    let conversions = counted(report.checked.conversions, "conversion webhook");
    let apis = counted(report.checked.api_services, "aggregated API");
    let scope = format!("{webhooks}, {conversions} and {apis}");
    let errors = counted(of(Severity::Error), "error");
    let found = format!("{errors} and {} in {scope}.", counted(of(Severity::Warning), "warning"));
    match report.unchecked.iter().all(|gap| gap.reason == Gap::NeedsCluster) {
        _ if report.complete && report.findings.is_empty() && report.ignored.is_empty() => {
            format!("No findings in {scope}.")
        }
        true if report.complete => found,
        true => format!("{found} That is as far as manifests show."),
        false => format!("Incomplete: {found} More may hide in what could not be checked."),
    }
}

/// Breaks words that are longer than a line too. A cure's commands stay whole, so that they can be pasted.
fn wrapped(label: &str, text: &str) -> String {
    wrap(label, if label.contains("Cure") { text } else { text.trim_start() }, true)
}
