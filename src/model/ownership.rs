//! Whether a condition is the guard's to change, or comes from the owner's own source.

use super::conditions::{self, RENDERED};
use super::twin_state::{Maker, TwinState};
use super::{Configuration, Configurations, Entry, annotations, migration};

/// The one answer to "does the owner ship this condition?"
pub struct Ownership<'a> {
    live: &'a Configuration,
    has_rendered_twin: bool,
    /// An owner reference on the twin shows that the conditions were ours.
    was_ours: bool,
}

impl<'a> Ownership<'a> {
    /// `twin_state` comes from this configuration's twin, if it has one that can be read.
    pub fn of(
        cluster: &Configurations,
        live: &'a Configuration,
        twin_state: Option<&TwinState>,
    ) -> Self {
        let twin = cluster.get(&annotations::twin_key(&live.key));
        Self {
            live,
            has_rendered_twin: twin_state
                .is_some_and(|twin_state| twin_state.made_by == Maker::Render),
            was_ours: twin.is_some_and(|twin| twin.owner.is_some()),
        }
    }

    /// Whether the owner ships the condition that has the guard's own name.
    ///
    /// Removing such a condition would be unsafe, since the owner would put it back with no twin.
    /// A text that replaces a condition of ours is an edit, which the guard undoes, unless an old
    /// `render` printed it.
    pub fn holds_our_name(&self, entry: &Entry) -> bool {
        let Some(text) = conditions::unsigned_condition(entry) else { return false };
        let is_edit = self.was_ours && !migration::is_old_rendering(text);
        self.has_rendered_twin || self.live.foreign_conditions.contains(&entry.name) && !is_edit
    }

    pub fn ships(&self, entry: &Entry) -> bool {
        self.holds_our_name(entry) || entry.condition(RENDERED).is_some()
    }

    /// Whether the owner ships the twin, or every condition. The split then stays, whatever the
    /// mode.
    pub fn ships_the_split(&self) -> bool {
        let entries = &self.live.entries;
        self.has_rendered_twin
            || !entries.is_empty() && entries.iter().all(|entry| self.ships(entry))
    }
}
