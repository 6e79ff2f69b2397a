//! What an operation tells its caller while it runs.

use crate::plan::{Planned, Write};

/// In a dry run, each change is one that would be made.
pub enum Notice<'a> {
    Wrote(&'a Write),
    Deleted(&'a str),
    Woke(&'a str),
    /// Something that was found or decided.
    Found(&'a str),
    /// Something could not be done, and nothing depends on it.
    Note(&'a str),
    Warning(&'a str),
}

pub type Notifier<'a> = &'a dyn Fn(Notice<'_>);

pub fn notify_warnings(steps: &[Planned], notify: Notifier<'_>) {
    for step in steps {
        for warning in &step.warnings {
            notify(Notice::Warning(&format!("{}: {warning}", step.key)));
        }
        for wait in &step.waits {
            notify(Notice::Note(&format!("{}: {wait}", step.key)));
        }
    }
}
