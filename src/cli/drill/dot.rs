//! A drill as a graph. An arrow points at what is waited for.

use crate::analysis::drill::{Drill, Link, Subject};
use crate::text::printable;

pub fn graph(drill: &Drill) -> String {
    let mut lines = vec!["digraph drill {".to_owned(), "  rankdir=LR; node [shape=box];".into()];
    for (round, subjects) in drill.order.iter().enumerate() {
        lines.extend(subjects.iter().map(|subject| {
            format!("  {} [xlabel={}, color=darkgreen];", node(subject), round + 1)
        }));
    }
    lines.extend(
        drill
            .stuck
            .iter()
            .map(|stuck| format!("  {} [color=red, style=bold];", node(&stuck.subject))),
    );
    let is_in_cycle = |link: &Link| {
        drill.cycles.iter().flatten().any(|step| (&step.from, &step.to) == (&link.from, &link.to))
    };
    for link in &drill.links {
        let style = match link.configuration.as_ref().zip(link.request.as_ref()) {
            Some((name, request)) => format!("label={}", quoted(&format!("{name}: {request}"))),
            None => "style=dashed".into(),
        };
        let color = if is_in_cycle(link) { "red" } else { "gray40" };
        lines.push(format!(
            "  {} -> {} [{style}, color={color}];",
            node(&link.from),
            node(&link.to)
        ));
    }
    lines.join("\n") + "\n}"
}

fn node(subject: &Subject) -> String {
    quoted(&subject.to_string())
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('\\', "\\\\").replace('"', "\\\""))
}
