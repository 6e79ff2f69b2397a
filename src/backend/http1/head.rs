//! An answer's status and headers. It reads all that Go's client reads, and a little more.

use std::borrow::Cow;

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::BodyReader;
use crate::backend::call::is_hop_by_hop;

#[derive(Debug, PartialEq)]
pub struct Head {
    pub status: StatusCode,
    /// Without those that belong to the connection.
    pub headers: HeaderMap,
    pub body: BodyReader,
    pub keeps_alive: bool,
}

/// Go's client would not read it either.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

#[derive(Default)]
pub struct HeadReader {
    partial: Vec<u8>,
    /// Of heads with a status of 1xx, which come before the real one.
    skipped: usize,
}

/// For a head, and for trailers.
pub const MAX_HEAD: usize = 1 << 20;

impl HeadReader {
    /// Takes the head off the front of `input`, or all of `input` where the head goes on.
    pub fn read(&mut self, input: &mut &[u8]) -> Result<Option<Head>, Malformed> {
        while !input.is_empty() {
            let before = self.partial.len();
            self.partial.extend_from_slice(input);
            let end = end_of_head(&self.partial, before.saturating_sub(2));
            let length = end.unwrap_or(self.partial.len());
            *input = &input[length - before..];
            let is_http = self.partial.iter().zip(b"HTTP/").all(|(byte, wanted)| byte == wanted);
            if !is_http || self.skipped + length > MAX_HEAD {
                return Err(Malformed);
            }
            if end.is_some() {
                let head = Head::parse(&self.partial[..length])?;
                if !head.status.is_informational() || head.status == StatusCode::SWITCHING_PROTOCOLS
                {
                    return Ok(Some(head));
                }
                self.skipped += length;
                self.partial.clear();
            }
        }
        Ok(None)
    }
}

impl Head {
    fn parse(head: &[u8]) -> Result<Self, Malformed> {
        let mut lines = head.split(|byte| *byte == b'\n').peekable();
        let (is_http_1_1, status) = status_line(lines.next().unwrap_or_default())?;
        let (mut headers, mut length, mut is_chunked) = (HeaderMap::new(), None, false);
        let (mut says_close, mut says_keep_alive) = (false, false);
        while let Some(line) = lines.next() {
            let mut line = Cow::Borrowed(line.trim_ascii_end());
            while let Some(more) = lines.next_if(|next| matches!(next, [b' ' | b'\t', ..])) {
                line.to_mut().push(b' ');
                line.to_mut().extend_from_slice(more.trim_ascii());
            }
            // To Go, `Content-Length : 1` is some other header.
            let Some((name, value)) = field(&line) else { continue };
            match name {
                CONTENT_LENGTH if !value.is_empty() => {
                    let stated = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
                    length = Some(stated.filter(|_| length.is_none_or(|last| last == stated)));
                }
                TRANSFER_ENCODING if is_http_1_1 => {
                    is_chunked =
                        value.eq_ignore_ascii_case(b"chunked").then_some(true).ok_or(Malformed)?;
                }
                CONNECTION => {
                    for word in value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
                        says_close |= word.eq_ignore_ascii_case(b"close");
                        says_keep_alive |= word.eq_ignore_ascii_case(b"keep-alive");
                    }
                }
                _ if is_hop_by_hop(&name) => {}
                // A header that cannot be relayed is no reason to lose a verdict.
                _ => drop(
                    HeaderValue::from_bytes(value).map(|value| headers.try_append(name, value)),
                ),
            }
        }
        let body = match length {
            _ if matches!(status.as_u16(), 100..200 | 204 | 304) => BodyReader::exactly(0),
            _ if is_chunked => BodyReader::chunked(),
            Some(length) => BodyReader::exactly(length.ok_or(Malformed)?),
            None => BodyReader::until_close(),
        };
        let keeps_alive = (is_http_1_1 || says_keep_alive)
            && !says_close
            && !body.ends_at_close()
            && !status.is_informational();
        Ok(Self { status, headers, body, keeps_alive })
    }
}

/// Just past the first empty line.
fn end_of_head(bytes: &[u8], from: usize) -> Option<usize> {
    memchr::memchr_iter(b'\n', &bytes[from..]).find_map(|at| match &bytes[from + at..] {
        [_, b'\n', ..] => Some(from + at + 2),
        [_, b'\r', b'\n', ..] => Some(from + at + 3),
        _ => None,
    })
}

/// Whether the version is 1.1 or later, and the status.
fn status_line(line: &[u8]) -> Result<(bool, StatusCode), Malformed> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let version = words.next().and_then(|word| word.strip_prefix(b"HTTP/"));
    let (Some(version @ [b'0'..=b'9', b'.', b'0'..=b'9']), Some(status)) = (version, words.next())
    else {
        return Err(Malformed);
    };
    // Go takes 0.0 for a version that was never set.
    let is_http_1_1 = version >= &b"1.1"[..] || version == b"0.0";
    Ok((is_http_1_1, StatusCode::from_bytes(status).map_err(|_| Malformed)?))
}

fn field(line: &[u8]) -> Option<(HeaderName, &[u8])> {
    let colon = line.iter().position(|byte| *byte == b':')?;
    Some((HeaderName::from_bytes(&line[..colon]).ok()?, line[colon + 1..].trim_ascii()))
}
