//! An answer's status and headers. It reads what Go's client reads, and a little more.

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::line::Line;
use super::{BodyReader, Malformed};
use crate::backend::call::RelayedHeaders;

#[derive(Debug, PartialEq)]
pub struct Head {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: BodyReader,
    pub keeps_alive: bool,
}

#[derive(Default)]
pub struct HeadReader {
    line: Line,
    /// Whether the spaces that begin a folded line are still to be passed over.
    is_in_fold: bool,
    /// `None` until the status line has been read.
    fields: Option<Fields>,
    /// The bytes read so far, including any 1xx heads before the real one.
    bytes: usize,
}

struct Fields {
    status: StatusCode,
    is_http_1_1: bool,
    headers: RelayedHeaders,
    length: Length,
    is_chunked: bool,
    says_close: bool,
    says_keep_alive: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Length {
    Unstated,
    Stated(u64),
    /// No number, or two that differ.
    Invalid,
}

/// Go's limit.
pub const MAX_HEAD: usize = 10 << 20;

impl HeadReader {
    /// Takes the head off the front of `input`, or all of `input` where the head goes on.
    pub fn read(&mut self, input: &mut &[u8]) -> Result<Option<Head>, Malformed> {
        while let Some((next, rest)) = input.split_first() {
            let is_space = matches!(next, b' ' | b'\t');
            // Only the next byte tells whether a header is over.
            if self.line.has_ended()
                && let Some(fields) = &mut self.fields
            {
                if is_space {
                    self.line.unfold();
                } else {
                    self.line.whole().map_or(Ok(()), |line| fields.add(line))?;
                    self.line.clear();
                }
                self.is_in_fold = is_space;
            }
            self.is_in_fold &= is_space;
            if self.is_in_fold {
                *input = rest;
                self.bytes += 1;
            } else {
                self.bytes += self.line.read(input);
            }
            if self.bytes > MAX_HEAD {
                return Err(Malformed);
            }
            if let Some(head) = self.after_line()? {
                return Ok(Some(head));
            }
        }
        Ok(None)
    }

    fn after_line(&mut self) -> Result<Option<Head>, Malformed> {
        if let Some(fields) = self.fields.take_if(|_| self.line.is_blank()) {
            self.line.clear();
            let is_interim = fields.status.is_informational()
                && fields.status != StatusCode::SWITCHING_PROTOCOLS;
            return (!is_interim).then(|| fields.finish()).transpose();
        }
        if self.fields.is_none() {
            // Fail early: a server that speaks another protocol may never send a line break.
            if !self.line.start().iter().zip(b"HTTP/").all(|(byte, wanted)| byte == wanted) {
                return Err(Malformed);
            }
            if self.line.has_ended() {
                self.fields = Some(Fields::after(self.line.start()).ok_or(Malformed)?);
                self.line.clear();
            }
        }
        Ok(None)
    }
}

impl Fields {
    fn after(status_line: &[u8]) -> Option<Self> {
        let mut words = status_line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let version @ [b'0'..=b'9', b'.', b'0'..=b'9'] = words.next()?.strip_prefix(b"HTTP/")?
        else {
            return None;
        };
        Some(Self {
            status: StatusCode::from_bytes(words.next()?).ok()?,
            // Go takes 0.0 for a version that was never set.
            is_http_1_1: version >= &b"1.1"[..] || version == b"0.0",
            headers: RelayedHeaders::default(),
            length: Length::Unstated,
            is_chunked: false,
            says_close: false,
            says_keep_alive: false,
        })
    }

    /// A header that cannot be relayed is no reason to lose a verdict, so it is left out.
    fn add(&mut self, line: &[u8]) -> Result<(), Malformed> {
        // To Go, `Content-Length : 1` is some other header.
        let Some((name, value)) = name_and_value(line) else { return Ok(()) };
        match name {
            CONTENT_LENGTH if !value.is_empty() => self.length = self.length.restated(value),
            TRANSFER_ENCODING if self.is_http_1_1 => {
                if value.eq_ignore_ascii_case(b"chunked") {
                    self.is_chunked = true
                } else {
                    return Err(Malformed);
                }
            }
            CONNECTION => {
                for word in value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
                    self.says_close |= word.eq_ignore_ascii_case(b"close");
                    self.says_keep_alive |= word.eq_ignore_ascii_case(b"keep-alive");
                }
            }
            _ => {
                if let Ok(value) = HeaderValue::from_bytes(value) {
                    self.headers.add(name, value);
                }
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Head, Malformed> {
        let body = match self.length {
            _ if matches!(self.status.as_u16(), 100..200 | 204 | 304) => BodyReader::exactly(0),
            _ if self.is_chunked => BodyReader::chunked(),
            Length::Stated(length) => BodyReader::exactly(length),
            Length::Unstated => BodyReader::until_close(),
            Length::Invalid => return Err(Malformed),
        };
        let keeps_alive = (self.is_http_1_1 || self.says_keep_alive)
            && !self.says_close
            && !body.ends_at_close()
            && !self.status.is_informational();
        Ok(Head { status: self.status, headers: self.headers.kept, body, keeps_alive })
    }
}

impl Length {
    fn restated(self, value: &[u8]) -> Self {
        let number = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
        let stated = number.map_or(Self::Invalid, Self::Stated);
        if self == Self::Unstated || self == stated { stated } else { Self::Invalid }
    }
}

fn name_and_value(line: &[u8]) -> Option<(HeaderName, &[u8])> {
    let colon = line.iter().position(|byte| *byte == b':')?;
    Some((HeaderName::from_bytes(&line[..colon]).ok()?, line[colon + 1..].trim_ascii()))
}
