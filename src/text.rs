//! Text from outside, made safe for wherever it goes next.

use std::borrow::Cow;
use std::error::Error;
use std::fmt::Display;

use aws_lc_rs::digest::SHA256;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use jiff::Timestamp;

/// Every message of the guard's own starts with this.
pub const PREFIX: &str = "webhook-guard:";

/// As lenient as Go's, which takes stray bits in the last character.
pub const GO_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);

/// Escapes whatever could move a terminal's cursor, forge a log line or reorder what is shown.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unprintable(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    Cow::Owned(shown)
}

/// Printable, and at most `limit` bytes before the ellipsis.
pub fn excerpt(text: &str, limit: usize) -> String {
    let head = &text[..text.floor_char_boundary(limit)];
    let shown = printable(head);
    let end = shown.floor_char_boundary(limit);
    let whole = head.len() == text.len() && end == shown.len();
    format!("{}{}", &shown[..end], if whole { "" } else { "…" })
}

/// A file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one. True where some
/// bytes were neither, and were replaced.
pub fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (text, has_errors)
}

pub fn decode_strictly(bytes: &[u8]) -> Result<Cow<'_, str>, &'static str> {
    match decode(bytes) {
        (text, false) => Ok(text),
        (_, true) => Err("this is not text; save it as UTF-8"),
    }
}

/// YAML that is compiled in. It goes through a `Value`, since the parser's code is repeated for each type.
pub fn embedded<T: serde::de::DeserializeOwned>(yaml: &str) -> T {
    let value = serde_saphyr::from_str_with_options(yaml, serde_saphyr::Options::default());
    value
        .ok()
        .and_then(|value| serde_json::from_value(value).ok())
        .expect("it is compiled in, and tested")
}

/// The first `limit` items, and how many more there are.
pub fn first_few<T: AsRef<str>>(items: impl IntoIterator<Item = T>, limit: usize) -> String {
    let items: Vec<_> = items.into_iter().collect();
    let shown: Vec<_> = items.iter().take(limit).map(AsRef::as_ref).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// As in "1 pod" and "2 pods".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// With a full stop, unless it ends in a mark of its own.
pub fn sentence(text: &str) -> String {
    format!("{text}{}", if text.ends_with(['.', ':']) { "" } else { "." })
}

/// In the largest unit that gives two or more, as kubectl shows an age.
pub fn elapsed(from: Timestamp, to: Timestamp) -> String {
    match to.duration_since(from).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn ago(time: Timestamp, now: Timestamp) -> String {
    format!("{} ago", elapsed(time, now))
}

/// The candidates that look most like a mistyped `name`, best first.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let likeness = |candidate: &str| {
        if candidate.contains(name) { 1.0 } else { strsim::jaro_winkler(name, candidate) }
    };
    let mut scored: Vec<_> = candidates.into_iter().map(|c| (likeness(c), c)).collect();
    scored.retain(|(score, _)| *score > 0.75);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().take(5).map(|(_, candidate)| candidate).collect()
}

/// An error with its causes, each said once.
pub fn causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&e| e.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// A stable stand-in for `text`, of at most 64 hex digits.
pub fn digest(text: &str, digits: usize) -> String {
    let mut digest = hex::encode(aws_lc_rs::digest::digest(&SHA256, text.as_bytes()));
    digest.truncate(digits);
    digest
}

fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200E}'..='\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_line_breaks_become_text() {
        assert_eq!(printable("a\x1b[2J\nb\u{202E}"), r"a\u{1b}[2J\nb\u{202e}");
    }

    #[test]
    fn an_excerpt_is_bounded_even_when_escaping_grows_it() {
        assert_eq!(excerpt("short", 10), "short");
        assert_eq!(excerpt("ééé", 3), "é…");
        assert!(excerpt(&"\x1b".repeat(100), 20).len() <= 20 + '…'.len_utf8());
    }

    #[test]
    fn files_decode_with_any_bom() {
        assert_eq!(decode_strictly(b"\xEF\xBB\xBFa").unwrap(), "a");
        assert_eq!(decode_strictly(b"\xFF\xFEa\0").unwrap(), "a");
        assert_eq!(decode_strictly(b"\xFE\xFF\0a").unwrap(), "a");
        assert!(decode_strictly(b"\xC3").is_err() && decode_strictly(b"\xFF\xFEa").is_err());
    }
}
