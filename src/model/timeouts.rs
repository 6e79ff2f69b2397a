//! How long hung entries can hold a request, and how long its caller can wait.

use std::fmt;
use std::time::Duration;

use super::annotations::{ENTRY_PREFIX, LEASE_ENTRY_PREFIX, NODE_ENTRY_PREFIX, Settings};
use super::{Configuration, Entry};
use crate::admission::Phase;
use crate::policy::waits::Timeout;
use crate::text::first_few;

pub const LEASES: (&str, &str) = ("coordination.k8s.io", "leases");
pub const NODES: (&str, &str) = ("", "nodes");

/// The resources that have twin entries of their own, so that their budgets shorten nothing else.
pub const SET_APART: [((&str, &str), &str); 2] =
    [(LEASES, LEASE_ENTRY_PREFIX), (NODES, NODE_ENTRY_PREFIX)];

/// Entries whose critical requests wait less than the entries' own timeout.
#[derive(Debug, PartialEq, Eq)]
pub struct Cut {
    pub entries: Vec<String>,
    /// `None` for every resource that is not set apart.
    resource: Option<(&'static str, &'static str)>,
    wait: Duration,
    own: Duration,
    pub is_by_max_wait: bool,
}

/// In seconds. The apiserver calls mutating entries in turn, and then validating ones together.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    pub mutating: u32,
    pub validating: u32,
}

impl Wait {
    /// Of the entries that a request meets, were none to have a timeout over `cap`.
    pub fn of<'a>(entries: impl IntoIterator<Item = (Phase, &'a Entry)>, cap: u32) -> Self {
        entries.into_iter().fold(Self::default(), |wait, (phase, entry)| {
            let seconds = entry.timeout().min(cap).saturating_mul(entry.calls());
            match phase {
                Phase::Mutating => Self { mutating: wait.mutating.saturating_add(seconds), ..wait },
                Phase::Validating => Self { validating: wait.validating.max(seconds), ..wait },
            }
        })
    }

    pub fn total(self) -> u32 {
        self.mutating.saturating_add(self.validating)
    }
}

/// The seconds that a write of this API group and resource may wait in all.
pub fn budget(resource: (&str, &str)) -> u32 {
    match resource {
        // At 5s the scheduler and the controller-manager lose their elections.
        LEASES => 4,
        // At 10s a kubelet gives up, and a new node never becomes Ready.
        NODES => 8,
        // The apiserver ends any write at 34s.
        _ => 25,
    }
}

/// The seconds after which the caller of such a write has given up.
pub fn deadline(resource: (&str, &str)) -> u32 {
    match resource {
        LEASES => 5,
        NODES => 10,
        _ => 34,
    }
}

/// Whether a twin's entry is the one that takes this resource, if its rules cover it at all.
pub fn is_entry_for(twin_entry: &Entry, resource: (&str, &str)) -> bool {
    let own = SET_APART.iter().find(|(_, prefix)| twin_entry.name.starts_with(prefix));
    own == SET_APART.iter().find(|(apart, _)| *apart == resource)
}

/// Where a twin gives a working webhook less time than its original does.
pub fn cuts(original: &Configuration, twin: &Configuration, settings: &Settings) -> Vec<Cut> {
    let prefixes = SET_APART.map(|(resource, prefix)| (Some(resource), prefix));
    let mut cuts: Vec<Cut> = Vec::new();
    for entry in original.entries.iter().filter(|_| settings.address.is_some()) {
        for (resource, prefix) in [(None, ENTRY_PREFIX)].into_iter().chain(prefixes) {
            let is_copy = |it: &&Entry| it.name.strip_prefix(prefix) == Some(&entry.name);
            let Some(copy) = twin.entries.iter().find(is_copy) else { continue };
            let allowed = Timeout::of_seconds(copy.timeout()).less_margin();
            let max_wait = settings.max_wait().filter(|it| *it <= allowed);
            let wait = max_wait.unwrap_or(allowed);
            let own = Timeout::of_seconds(entry.timeout()).whole();
            let is_same = |it: &&mut Cut| (it.resource, it.wait, it.own) == (resource, wait, own);
            match cuts.iter_mut().find(is_same) {
                _ if wait >= own => {}
                Some(cut) => cut.entries.push(entry.name.clone()),
                None => {
                    let entries = vec![entry.name.clone()];
                    let is_by_max_wait = max_wait.is_some();
                    cuts.push(Cut { entries, resource, wait, own, is_by_max_wait })
                }
            }
        }
    }
    cuts
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { entries, resource, wait, own, is_by_max_wait } = self;
        let what = resource.map_or("critical requests".into(), |(_, it)| format!("writes of {it}"));
        let why = match is_by_max_wait {
            true => "maxWait".into(),
            false => format!("the time budget of {}s", budget(resource.unwrap_or_default())),
        };
        let entries = first_few(entries, 3);
        write!(
            f,
            "{what} wait {wait:?} for {entries}, not its own {own:?}, because of {why}; a slower verdict is bypassed"
        )
    }
}
