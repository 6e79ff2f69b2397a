//! One line of a head or of a body's framing, in bounded memory however long it is.

#[derive(Debug, Default, PartialEq)]
pub(super) struct Line {
    start: Vec<u8>,
    is_cut: bool,
    has_ended: bool,
}

/// No line that decides how an answer is read comes near this.
const MAX_KEPT: usize = 64 * 1024;

impl Line {
    /// Takes bytes off the front of `input` up to the line's end, and says how many.
    pub fn read(&mut self, input: &mut &[u8]) -> usize {
        let end = memchr::memchr(b'\n', input);
        let (taken, rest) = input.split_at(end.map_or(input.len(), |at| at + 1));
        let room = MAX_KEPT.saturating_sub(self.start.len());
        self.start.extend_from_slice(&taken[..taken.len().min(room)]);
        self.is_cut |= taken.len() > room;
        *input = rest;
        self.has_ended = end.is_some();
        taken.len()
    }

    /// Continues a folded header, with one space in place of the line break.
    pub fn unfold(&mut self) {
        self.start.truncate(self.start.trim_ascii_end().len());
        self.start.push(b' ');
        self.has_ended = false;
    }

    pub fn clear(&mut self) {
        self.start.clear();
        self.is_cut = false;
        self.has_ended = false;
    }

    pub fn start(&self) -> &[u8] {
        &self.start
    }

    /// `None` where it was too long to keep.
    pub fn whole(&self) -> Option<&[u8]> {
        (!self.is_cut).then_some(&self.start)
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn is_blank(&self) -> bool {
        matches!(self.start[..], [b'\n'] | [b'\r', b'\n'])
    }
}
