//! The entries that a twin has for one entry of its original. Each takes other requests, so that
//! one time budget shortens nothing else.

use super::{Configuration, Entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Whatever no other part takes.
    Main,
    /// The lifeline's requests, but for leases and nodes.
    Lifeline,
    Leases,
    Nodes,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Main, Self::Lifeline, Self::Leases, Self::Nodes];

    pub fn prefix(self) -> &'static str {
        match self {
            Self::Main => "webhook-guard.",
            Self::Lifeline => "webhook-guard-start.",
            Self::Leases => "webhook-guard-leases.",
            Self::Nodes => "webhook-guard-nodes.",
        }
    }

    /// The part that a twin's entry of this name is, and the name of the original's entry.
    pub fn of(name: &str) -> Option<(Self, &str)> {
        Self::ALL.into_iter().find_map(|part| Some((part, name.strip_prefix(part.prefix())?)))
    }

    /// This part of the entry `original`, where the twin has it.
    pub fn find<'a>(self, twin: &'a Configuration, original: &str) -> Option<&'a Entry> {
        twin.entries.iter().find(|entry| Self::of(&entry.name) == Some((self, original)))
    }
}

/// The name of the original's entry, given that or the name of any of its parts.
pub fn original_name(name: &str) -> &str {
    Part::of(name).map_or(name, |(_, original)| original)
}
