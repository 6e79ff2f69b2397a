//! A report's outline, written as plain text or as Markdown.

use itertools::Itertools;
use jiff::Timestamp;

use crate::cli::output::{labelled, paragraphs, table_or_list, wrap};
use crate::text::printable;

pub enum Block {
    Title(String),
    Heading(String),
    Paragraph(String),
    /// A mark for a terminal, a sentence, and the command that goes with it.
    Item(&'static str, String, Option<String>),
    /// The first row holds the titles.
    Table(Vec<Vec<String>>),
}

/// `None` where there are no rows.
pub fn table(titles: &[&str], mut rows: Vec<Vec<String>>) -> Option<Block> {
    rows.insert(0, titles.iter().map(|title| (*title).into()).collect());
    (rows.len() > 1).then_some(Block::Table(rows))
}

pub fn time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

pub fn text(blocks: &[Block]) -> String {
    let block = |block: &Block| match block {
        Block::Title(text) | Block::Paragraph(text) => wrap("", &printable(text), true),
        Block::Heading(text) => labelled("", &format!("{}:", printable(text))),
        Block::Item(mark, text, command) => {
            let command = command.iter().map(|command| format!("\n  {}", printable(command)));
            wrap(&format!("{mark} "), &format!("{}{}", printable(text), command.format("")), true)
        }
        Block::Table(rows) => table_or_list(rows),
    };
    let sections = blocks.chunk_by(|_, next| !matches!(next, Block::Heading(_)));
    paragraphs(sections.map(|section| section.iter().map(block).join("\n")))
}

pub fn markdown(blocks: &[Block]) -> String {
    let row =
        |row: &Vec<String>| format!("| {} |", row.iter().map(|cell| escaped(cell)).join(" | "));
    let block = |block: &Block| match block {
        Block::Title(text) => format!("# {}", escaped(text)),
        Block::Heading(text) => format!("## {}", escaped(text)),
        Block::Paragraph(text) => escaped(text),
        Block::Item(_, text, None) => format!("- {}", escaped(text)),
        // An indented block has no fence that the command could close.
        Block::Item(_, text, Some(command)) => {
            format!("- {}\n\n      {}", escaped(text), printable(command))
        }
        Block::Table(rows) => {
            let rule = "---|".repeat(rows[0].len());
            format!("{}\n|{rule}\n{}", row(&rows[0]), rows[1..].iter().map(row).join("\n"))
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
