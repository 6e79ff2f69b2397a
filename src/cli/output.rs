//! Reading what people hand to a command, and writing for a terminal.

use std::io::{IsTerminal, Write};
use std::path::Path;

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use textwrap::Options;
use textwrap::WordSplitter::NoHyphenation;

use crate::analysis::Severity;
use crate::config::{ConfigError, File, Source, read_file};
use crate::operations::Notice;
use crate::plan::{self, Action};
use crate::shell::with_program;
use crate::text::{PREFIX, printable};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// From which severity up a command exits with 1.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Threshold {
    Warning,
    Error,
    Never,
}

/// For prose.
const WIDTH: usize = 100;
/// For tables. Only a line that must be pasted is ever longer.
pub const MAX_WIDTH: usize = 120;

pub const GOOD: &str = "√";
pub const WARNING: &str = "‼";
pub const BAD: &str = "×";
pub const UNKNOWN: &str = "?";

/// A line that starts with one of these words has that word in colour.
const COLOURS: [(AnsiColor, &[&str]); 3] = [
    (AnsiColor::Green, &[GOOD, "Free:"]),
    (AnsiColor::Yellow, &[WARNING, UNKNOWN, "WARNING", "warning:", "Next:"]),
    (AnsiColor::Red, &[BAD, "ERROR", "Blocked:"]),
];

impl Threshold {
    pub fn passes(self, worst: Option<Severity>) -> bool {
        match self {
            Self::Warning => worst.is_none(),
            Self::Error => worst != Some(Severity::Error),
            Self::Never => true,
        }
    }
}

pub fn mark(severity: Option<Severity>) -> &'static str {
    match severity {
        None => GOOD,
        Some(Severity::Warning) => WARNING,
        Some(Severity::Error) => BAD,
    }
}

/// Prints lines of text, whoever wrote them. A closed pipe, as under `| head`, is no error.
///
/// anstream drops the colours unless the output is a terminal, and under `NO_COLOR`.
pub fn say(text: &str) {
    let _ = writeln!(anstream::stdout(), "{}", lines(text).split('\n').map(coloured).join("\n"));
}

fn coloured(line: &str) -> String {
    let (word, rest) = line.split_once(' ').unwrap_or_default();
    match COLOURS.iter().find(|(_, words)| words.contains(&word)) {
        Some((colour, _)) => {
            let style = Style::new().bold().fg_color(Some((*colour).into()));
            format!("{style}{word}{style:#} {rest}")
        }
        None => line.to_owned(),
    }
}

/// Wrapped for a person, and on one line for a log or a script.
pub fn complain(text: &str) {
    let text = format!("{PREFIX} {}", lines(text));
    let text = if std::io::stderr().is_terminal() { labelled("", &text) } else { text };
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Padded rather than erased, so that it needs no escape sequence.
pub fn show_progress(doing: &str) {
    if std::io::stderr().is_terminal() {
        let _ = write!(std::io::stderr(), "\r{doing:50}\r");
    }
}

pub fn say_json(value: &impl serde::Serialize) -> serde_json::Result<()> {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

pub fn say_write(write: &plan::Write, is_dry_run: bool) {
    let verb = match write.action {
        Action::Create => "create",
        Action::Update => "update",
        Action::Delete => "delete",
    };
    let verb = if is_dry_run { format!("would {verb}") } else { format!("{verb}d") };
    say(&wrap_wide(&format!("{verb} {}: {}", write.object.key, write.summary)));
}

pub fn say_notice(notice: Notice<'_>, is_dry_run: bool) {
    let verb = |done, would| if is_dry_run { would } else { done };
    match notice {
        Notice::Wrote(write) => say_write(write, is_dry_run),
        Notice::Deleted(what) => say(&format!("{} {what}", verb("deleted", "would delete"))),
        Notice::Woke(what) => say(&labelled(verb("woke ", "would wake "), what)),
        Notice::Found(text) => say(&labelled("", text)),
        Notice::Note(text) => say(&labelled("note: ", text)),
        Notice::Warning(text) => say(&labelled("warning: ", text)),
    }
}

/// `label`, then `text` wrapped beside it. An indented line is a command or YAML, and stays whole.
pub fn labelled(label: &str, text: &str) -> String {
    wrap(label, text, false)
}

/// For a message that is one line as a rule.
fn wrap_wide(text: &str) -> String {
    let options = Options::new(MAX_WIDTH).subsequent_indent("  ");
    textwrap::fill(text, options.word_splitter(NoHyphenation).break_words(false))
}

/// Blocks of lines, with a blank line between those that are not empty.
pub fn paragraphs(blocks: impl IntoIterator<Item = String>) -> String {
    blocks.into_iter().filter(|block| !block.is_empty()).join("\n\n")
}

/// A title above its items. Empty where there are none.
pub fn section(title: &str, items: impl Iterator<Item = String>) -> String {
    let items = items.unique().join("\n");
    if items.is_empty() { items } else { format!("{title}\n{items}") }
}

pub fn bullet(text: &str) -> String {
    labelled("- ", text)
}

pub fn wrap(label: &str, text: &str, breaks_words: bool) -> String {
    let indent = label.chars().count();
    let text = with_program(text);
    let options = Options::new(WIDTH.saturating_sub(indent))
        .word_splitter(NoHyphenation)
        .break_words(breaks_words);
    let lines = text.lines().flat_map(|line| {
        if line.starts_with(' ') { vec![line.into()] } else { textwrap::wrap(line, &options) }
    });
    format!("{label}{}", lines.collect::<Vec<_>>().join(&format!("\n{:indent$}", "")))
}

/// Columns as wide as their widest cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    columns(&Vec::from_iter(
        rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell).into_owned()))),
    ))
}

pub fn columns(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell}{}  ", " ".repeat(width - cell.chars().count())));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A table whose first row holds the titles. Where that would be too wide, each row becomes an item of a list.
pub fn table_or_list(rows: &[Vec<String>]) -> String {
    let shown =
        |row: &Vec<String>| Vec::from_iter(row.iter().map(|cell| printable(cell).into_owned()));
    let rows = Vec::from_iter(rows.iter().map(shown));
    let table = columns(&rows);
    let Some((titles, items)) = rows.split_first() else { return table };
    if table.lines().all(|line| line.chars().count() <= MAX_WIDTH) {
        return table;
    }
    let item = |row: &Vec<String>| {
        let cells = titles.iter().zip(row).skip(1).filter(|(_, cell)| !cell.is_empty());
        let cells = cells.map(|(title, cell)| format!("{}: {cell}", title.to_lowercase()));
        wrap("- ", row.iter().take(1).cloned().chain(cells).join("; ").trim_start(), true)
    };
    format!("{}\n{}", titles[0], items.iter().map(item).join("\n"))
}

/// Empty where there are no rows.
pub fn titled<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter([titles.map(str::to_owned)].into_iter().chain(rows).map(Vec::from));
    if rows.len() > 1 { table_or_list(&rows) } else { String::new() }
}

/// A file, or standard input for `-`.
pub fn read_input(path: &Path) -> Result<Vec<u8>, String> {
    read_input_up_to(path, 256)
}

pub fn read_input_up_to(path: &Path, limit_mib: usize) -> Result<Vec<u8>, String> {
    match path.to_str() {
        Some("-") => read_file(path, Ok(std::io::stdin()), limit_mib),
        _ => read_file(path, std::fs::File::open(path), limit_mib),
    }
}

fn lines(text: &str) -> String {
    with_program(text).split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

/// For commands that need a config's rules, but none of its certificates.
pub fn read_config(path: Option<&Path>) -> Result<Option<File>, ConfigError> {
    path.map(|path| Source::at(path).read()).transpose()
}
