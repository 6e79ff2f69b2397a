//! Where an answer's body ends, and which of its bytes are data.

use super::Malformed;
use super::line::Line;

#[derive(Debug, PartialEq)]
pub struct BodyReader {
    state: State,
    line: Line,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// With the bytes still to come, so done at 0.
    Exactly(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    AfterChunk,
    /// With the bytes so far.
    Trailers(usize),
}

/// For a chunk's line, and for all trailers. Go's limit is 4 KiB.
pub const MAX_FRAMING: usize = 32 * 1024;

impl BodyReader {
    pub(super) fn exactly(length: u64) -> Self {
        Self { state: State::Exactly(length), line: Line::default() }
    }

    pub(super) fn chunked() -> Self {
        Self { state: State::ChunkSize, line: Line::default() }
    }

    pub(super) fn until_close() -> Self {
        Self { state: State::UntilClose, line: Line::default() }
    }

    pub fn remaining(&self) -> Option<u64> {
        if let State::Exactly(length) = self.state { Some(length) } else { None }
    }

    pub fn is_done(&self) -> bool {
        self.remaining() == Some(0)
    }

    pub fn ends_at_close(&self) -> bool {
        self.state == State::UntilClose
    }

    /// The next data off the front of `input`. `None` once `input` is empty or the body is done.
    pub fn read<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Malformed> {
        while !input.is_empty() && !self.is_done() {
            match &mut self.state {
                State::UntilClose => return Ok(Some(std::mem::take(input))),
                State::Exactly(left) | State::Chunk(left) => {
                    let length = usize::try_from(*left).unwrap_or(usize::MAX).min(input.len());
                    *left -= length as u64;
                    if self.state == State::Chunk(0) {
                        self.state = State::AfterChunk;
                    }
                    return Ok(input.split_off(..length));
                }
                State::ChunkSize | State::AfterChunk | State::Trailers(_) => {
                    self.read_line(input)?
                }
            }
        }
        Ok(None)
    }

    fn read_line(&mut self, input: &mut &[u8]) -> Result<(), Malformed> {
        self.line.read(input);
        let before = if let State::Trailers(before) = self.state { before } else { 0 };
        let length = before + self.line.start().len();
        if length > MAX_FRAMING {
            return Err(Malformed);
        }
        if !self.line.has_ended() {
            return Ok(());
        }
        self.state = match self.state {
            State::ChunkSize => match chunk_size(self.line.start()).ok_or(Malformed)? {
                0 => State::Trailers(0),
                size => State::Chunk(size),
            },
            State::Trailers(_) if self.line.is_blank() => State::Exactly(0),
            State::Trailers(_) => State::Trailers(length),
            _ if self.line.is_blank() => State::ChunkSize,
            _ => return Err(Malformed),
        };
        self.line.clear();
        Ok(())
    }
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    let digits = line.split(|byte| *byte == b';').next()?.trim_ascii();
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
