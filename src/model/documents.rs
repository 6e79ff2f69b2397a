//! Splits a file into its YAML or JSON documents.
//!
//! The YAML library can read a stream, but it stops at the first syntax error. One broken document,
//! or the notes that Helm prints, would then hide all that follow. So each is parsed by itself.

use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DefaultMessageFormatter, Error, MessageFormatter};

use crate::text::excerpt;

/// A line's number, and what is wrong there.
pub type Flaw = (usize, String);

type Document = Result<(usize, Value), Flaw>;

/// Reads any number of files, within one budget for their aliases.
#[derive(Default)]
pub struct Reader {
    /// What aliases have added so far, as [`weight`] counts.
    expanded: usize,
}

const ALIAS_BUDGET: usize = 8 << 20;
const NODE_WEIGHT: usize = 32;

impl Reader {
    /// Each document, with the line that it starts on.
    pub fn documents(&mut self, text: &str) -> Vec<Document> {
        // YAML lets each document start with a byte order mark, as files joined by `cat` do.
        let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
        let mut documents = Vec::new();
        let mut is_in_notes = false;
        for (line, chunk) in chunks(&text).into_iter().filter(|(_, chunk)| !is_helm_header(chunk)) {
            // `helm install --dry-run` ends with the chart's notes, which may be any text.
            is_in_notes &= !chunk.lines().any(|line| line.starts_with("kind:"));
            if is_in_notes {
                continue;
            }
            let (chunk, notes) = chunk
                .split_once("\nNOTES:\n")
                .map_or((chunk, false), |(manifests, _)| (manifests, true));
            is_in_notes = notes;
            let parsed = parse(line, chunk, ALIAS_BUDGET.saturating_sub(self.expanded));
            let Some(parsed) = parsed else {
                self.expanded = ALIAS_BUDGET;
                let why = format!(
                    "the input's YAML aliases expand to over {} MiB, so the rest of this file was not read; write them out",
                    ALIAS_BUDGET >> 20
                );
                documents.push(Err((line, why)));
                break;
            };
            let weight: usize = parsed.iter().flatten().map(|(_, value)| weight(value)).sum();
            // Count only the weight beyond what text of this length could have without aliases.
            self.expanded += weight.saturating_sub(chunk.len() * NODE_WEIGHT / 2);
            documents.extend(parsed);
        }
        documents
    }
}

/// The texts between document markers, each with its first line.
fn chunks(text: &str) -> Vec<(usize, &str)> {
    let mut chunks = Vec::new();
    let mut start = 0;
    let mut first_line = 1;
    let mut at = 0;
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let rest = ["---", "..."].iter().find_map(|marker| line.strip_prefix(marker));
        if let Some(rest) = rest.filter(|rest| rest.chars().next().is_none_or(char::is_whitespace))
        {
            chunks.push((first_line, &text[start..at]));
            start = at + line.len() - rest.len();
            first_line = index + 1;
        }
        at += line.len();
    }
    chunks.push((first_line, &text[start..]));
    chunks
}

fn is_helm_header(chunk: &str) -> bool {
    let has = |start: &str| chunk.lines().any(|line| line.starts_with(start));
    has("NAME: ") && (has("HOOKS:") || has("MANIFEST:"))
}

/// Roughly the bytes that it takes in memory.
fn weight(value: &Value) -> usize {
    NODE_WEIGHT
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(weight).sum(),
            Value::Object(map) => map.iter().map(|(key, field)| key.len() + weight(field)).sum(),
            _ => 0,
        }
}

/// `None` where its aliases add more than `spare`.
fn parse(first_line: usize, chunk: &str, spare: usize) -> Option<Vec<Document>> {
    let is_content = |line: &str| line.trim_start().starts_with(|c| c != '#' && c != '%');
    let Some(skipped) = chunk.lines().position(is_content) else { return Some(Vec::new()) };
    let first_line = first_line + skipped;
    let chunk = &chunk[chunk.split_inclusive('\n').take(skipped).map(str::len).sum()..];

    // JSON may be indented with tabs, or hold one value after another; YAML allows neither.
    let mut values = Vec::new();
    let mut json_error = None;
    if chunk.trim_start().starts_with(['{', '[']) {
        match read_json(first_line, chunk, &mut values) {
            Ok(()) => return Some(values),
            // Without a quoted key, it was more likely meant as YAML in flow style.
            Err(error) if chunk.contains("\":") => json_error = Some(error),
            Err(_) => {}
        }
    }
    let options = serde_saphyr::options! {
        strict_booleans: true,
        // A snippet could show a Secret.
        with_snippet: false,
        // As kubectl reads them; charts do repeat labels.
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        // A whole cluster's `kubectl get -o yaml` is one document.
        budget: serde_saphyr::budget! {
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: 2 * chunk.len() + spare,
            max_depth: 128,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: spare / NODE_WEIGHT },
    };
    let error = match serde_saphyr::from_str_with_options(chunk, options) {
        Ok(value) => return Some(vec![Ok((first_line, value))]),
        Err(error) if is_over_budget(&error) => return None,
        Err(error) => error,
    };
    // Both parsers count lines from the start of the document, so their positions are left out.
    let (line, language, why) = match json_error {
        Some(error) => {
            let position = format!(" at line {} column {}", error.line(), error.column());
            (error.line(), "JSON", error.to_string().replace(&position, ""))
        }
        None => {
            let line = error.location().and_then(|at| usize::try_from(at.line()).ok());
            let why = DefaultMessageFormatter.format_message(cause(&error));
            (line.unwrap_or(1), "YAML", why.into_owned())
        }
    };
    let why = excerpt(&why, 200);
    let cure = if chunk.contains("{{") {
        "if it is a chart's template, pass it through `helm template` first"
    } else {
        "correct it there"
    };
    let why = format!("this is not valid {language} ({why}); {cure}");
    values.push(Err((first_line + line.saturating_sub(1), why)));
    Some(values)
}

/// Adds each JSON value to `documents`, up to the first that is not valid.
fn read_json(
    mut line: usize,
    chunk: &str,
    documents: &mut Vec<Document>,
) -> serde_json::Result<()> {
    let mut stream = serde_json::Deserializer::from_str(chunk).into_iter::<Value>();
    let mut start = 0;
    while let Some(value) = stream.next().transpose()? {
        let text = &chunk[start..stream.byte_offset()];
        let blank = &text[..text.len() - text.trim_start().len()];
        documents.push(Ok((line + blank.matches('\n').count(), value)));
        line += text.matches('\n').count();
        start = stream.byte_offset();
    }
    Ok(())
}

/// The parser wraps an error that it meets while it expands an alias.
fn cause(error: &Error) -> &Error {
    match error {
        Error::AliasError { error, .. } | Error::WithSnippet { error, .. } => cause(error),
        error => error,
    }
}

fn is_over_budget(error: &Error) -> bool {
    matches!(
        cause(error),
        Error::AliasReplayLimitExceeded { .. }
            | Error::AliasReplayCounterOverflow { .. }
            | Error::AliasReplayStackDepthExceeded { .. }
            | Error::Budget { breach: BudgetBreach::ScalarBytes { .. }, .. }
    )
}
