//! Reading what people hand to a command, and writing for a terminal.

use std::io::{Read, Write};
use std::path::Path;

use crate::config::{ConfigError, File, Source};
use crate::protect::plan::{Action, Step};
use crate::text::{PREFIX, printable};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub const WIDTH: usize = 100;

/// Prints lines of text, whoever wrote them. A closed pipe, as under `| head`, is no error.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stdout(), "{}", lines(text));
}

pub fn complain(text: &str) {
    let _ = writeln!(std::io::stderr(), "{PREFIX} {}", lines(text));
}

pub fn say_json(value: &impl serde::Serialize) -> serde_json::Result<()> {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

pub fn say_write(write: &crate::protect::plan::Write, is_dry_run: bool) {
    let verb = match write.action {
        Action::Create => "create",
        Action::Update => "update",
        Action::Delete => "delete",
    };
    let verb = if is_dry_run { format!("would {verb}") } else { format!("{verb}d") };
    say(&format!("{verb} {}: {}", write.object.key, write.summary));
}

pub fn say_warnings(steps: &[Step]) {
    for step in steps {
        step.warnings
            .iter()
            .for_each(|warning| say(&labelled("warning: ", &format!("{}: {warning}", step.key))));
    }
}

/// `label`, then `text` wrapped beside it. An indented line is a command or YAML, and stays whole.
pub fn labelled(label: &str, text: &str) -> String {
    let (indent, mut wrapped) = (label.chars().count(), Vec::<String>::new());
    for line in text.lines() {
        let start = wrapped.len();
        for word in if line.starts_with(' ') { vec![line] } else { line.split(' ').collect() } {
            match wrapped[start..].last_mut() {
                Some(last) if indent + last.chars().count() + 1 + word.chars().count() <= WIDTH => {
                    *last = format!("{last} {word}")
                }
                _ => wrapped.push(word.to_owned()),
            }
        }
    }
    format!("{label}{}", wrapped.join(&format!("\n{:indent$}", "")))
}

/// Columns as wide as their widest cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A file, or standard input for `-`.
pub fn read_input(path: &Path) -> Result<Vec<u8>, String> {
    const LIMIT: u64 = 256 << 20;
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().take(LIMIT).read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|file| file.take(LIMIT).read_to_end(&mut bytes)),
    };
    match read {
        Ok(length) if (length as u64) < LIMIT => Ok(bytes),
        Ok(_) => Err(format!("{} is over 256 MiB; check the path", path.display())),
        Err(error) => Err(format!(
            "cannot read {}: {error}; check the path and its permissions",
            path.display()
        )),
    }
}

fn lines(text: &str) -> String {
    text.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

/// For commands that need a config's rules, but none of its certificates.
pub fn read_config(path: Option<&Path>) -> Result<Option<File>, ConfigError> {
    path.map(|path| Source::at(path).read()).transpose()
}
