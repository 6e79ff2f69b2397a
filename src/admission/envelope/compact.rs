//! A quick walk through JSON as Go writes it, with no whitespace.
//!
//! A full parse of a 1 MB review takes about 1 ms, and this walk about 1 µs.
//! It accepts only valid JSON, and `None` means no more than "ask the full parser".

use std::borrow::Cow;

pub struct Compact<'a> {
    rest: &'a [u8],
}

/// Deeper than any field of an envelope.
const MAX_DEPTH: u8 = 8;

impl<'a> Compact<'a> {
    pub fn new(json: &'a [u8]) -> Self {
        Self { rest: json }
    }

    /// Continues at `rest`, without checking the bytes before it.
    pub fn jump_to(&mut self, rest: &'a [u8]) {
        self.rest = rest;
    }

    /// Calls `member` with each key, to consume that key's value.
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &'a [u8]) -> Option<()>,
    ) -> Option<()> {
        self.sequence(b'{', b'}', |json| {
            let key = json.plain_string()?;
            json.byte(b':')?;
            member(json, key)
        })
    }

    pub fn list(&mut self, item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.sequence(b'[', b']', item)
    }

    pub fn string(&mut self) -> Option<Cow<'a, str>> {
        match self.plain_string() {
            Some(plain) => str::from_utf8(plain).ok().map(Cow::Borrowed),
            None => self.parse::<String>().map(Cow::Owned),
        }
    }

    /// Reads an ASCII string with no escapes. Any other string is left unread.
    pub fn plain_string(&mut self) -> Option<&'a [u8]> {
        let inner = self.rest.strip_prefix(b"\"")?;
        let end = inner.iter().position(|byte| !IS_PLAIN[usize::from(*byte)])?;
        self.rest = inner[end..].strip_prefix(b"\"")?;
        Some(&inner[..end])
    }

    fn word<const N: usize>(&mut self, word: &[u8; N]) -> Option<()> {
        let (start, rest) = self.rest.split_first_chunk()?;
        (start == word).then(|| self.rest = rest)
    }

    pub fn boolean(&mut self) -> Option<bool> {
        self.word(b"false").map(|()| false).or_else(|| self.word(b"true").map(|()| true))
    }

    pub fn skip(&mut self) -> Option<()> {
        self.skip_within(MAX_DEPTH)
    }

    /// Go's encoder ends with a line break.
    pub fn end(self) -> Option<()> {
        matches!(self.rest, [] | [b'\n']).then_some(())
    }

    fn skip_within(&mut self, depth: u8) -> Option<()> {
        let deeper = depth.checked_sub(1)?;
        match self.rest.first()? {
            // The keys of a user's `extra` can be any string, unlike the keys that are looked for.
            b'{' => self.sequence(b'{', b'}', |json| {
                json.plain_string().map(drop).or_else(|| json.string().map(drop))?;
                json.byte(b':')?;
                json.skip_within(deeper)
            }),
            b'[' => self.list(|json| json.skip_within(deeper)),
            _ if self.plain_string().is_some() => Some(()),
            _ => self.parse::<serde::de::IgnoredAny>().map(drop),
        }
    }

    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.byte(open)?;
        if self.byte(close).is_some() {
            return Some(());
        }
        loop {
            item(self)?;
            if self.byte(b',').is_none() {
                return self.byte(close);
            }
        }
    }

    fn byte(&mut self, byte: u8) -> Option<()> {
        self.word(&[byte])
    }

    /// Leaves one value to serde_json.
    fn parse<T: serde::de::DeserializeOwned>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_slice(self.rest).into_iter();
        let value = values.next()?.ok()?;
        self.rest = self.rest.get(values.byte_offset()..)?;
        Some(value)
    }
}

/// Fills a field that must come only once.
pub fn once<T>(field: &mut Option<T>, value: Option<T>) -> Option<()> {
    field.replace(value?).is_none().then_some(())
}

static IS_PLAIN: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = b' ';
    while byte.is_ascii() {
        table[byte as usize] = byte != b'"' && byte != b'\\';
        byte += 1;
    }
    table
};
