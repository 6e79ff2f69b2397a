//! Where an answer's body ends, and which of its bytes are data.

use super::Malformed;
use super::line::Line;

#[derive(Debug, PartialEq)]
pub struct BodyReader {
    framing: Framing,
    line: Line,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Framing {
    /// Holds the number of bytes still to come. The body is done at 0.
    Exactly(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    AfterChunk,
    /// Holds the number of trailer bytes read so far.
    Trailers(usize),
}

/// For a chunk's line, and for all trailers. Go's limit is 4 KiB.
pub const MAX_FRAMING: usize = 32 * 1024;

impl BodyReader {
    pub(super) fn exactly(length: u64) -> Self {
        Self { framing: Framing::Exactly(length), line: Line::default() }
    }

    pub(super) fn chunked() -> Self {
        Self { framing: Framing::ChunkSize, line: Line::default() }
    }

    pub(super) fn until_close() -> Self {
        Self { framing: Framing::UntilClose, line: Line::default() }
    }

    pub fn remaining(&self) -> Option<u64> {
        if let Framing::Exactly(length) = self.framing { Some(length) } else { None }
    }

    pub fn is_done(&self) -> bool {
        self.remaining() == Some(0)
    }

    pub fn ends_at_close(&self) -> bool {
        self.framing == Framing::UntilClose
    }

    /// The next data off the front of `input`. `None` once `input` is empty or the body is done.
    pub fn read<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Malformed> {
        while !input.is_empty() && !self.is_done() {
            match &mut self.framing {
                Framing::UntilClose => return Ok(Some(std::mem::take(input))),
                Framing::Exactly(left) | Framing::Chunk(left) => {
                    let length = usize::try_from(*left).unwrap_or(usize::MAX).min(input.len());
                    *left -= length as u64;
                    if self.framing == Framing::Chunk(0) {
                        self.framing = Framing::AfterChunk;
                    }
                    return Ok(input.split_off(..length));
                }
                Framing::ChunkSize | Framing::AfterChunk | Framing::Trailers(_) => {
                    self.read_line(input)?
                }
            }
        }
        Ok(None)
    }

    fn read_line(&mut self, input: &mut &[u8]) -> Result<(), Malformed> {
        self.line.read(input);
        let before = if let Framing::Trailers(before) = self.framing { before } else { 0 };
        let length = before + self.line.start().len();
        if length > MAX_FRAMING {
            return Err(Malformed);
        }
        if !self.line.has_ended() {
            return Ok(());
        }
        self.framing = match self.framing {
            Framing::ChunkSize => match chunk_size(self.line.start()).ok_or(Malformed)? {
                0 => Framing::Trailers(0),
                size => Framing::Chunk(size),
            },
            Framing::Trailers(_) if self.line.is_blank() => Framing::Exactly(0),
            Framing::Trailers(_) => Framing::Trailers(length),
            _ if self.line.is_blank() => Framing::ChunkSize,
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
