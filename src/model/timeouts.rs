//! How long hung entries can hold a request, and how long its caller can wait.

use std::fmt;
use std::time::Duration;

use super::stage::{Path, Stage};
use super::twin_entry::Part;
use super::twin_state::TwinState;
use super::{Configuration, Entry};
use crate::admission::Phase;
use crate::policy::waits::{PartWaits, Timeout, TwinWaits};
use crate::text::first_few;

pub const LEASES: (&str, &str) = ("coordination.k8s.io", "leases");
pub const NODES: (&str, &str) = ("", "nodes");

/// The resources that have twin entries of their own, so that their budgets shorten nothing else.
pub const SET_APART: [((&str, &str), Part); 2] = [(LEASES, Part::Leases), (NODES, Part::Nodes)];

/// Time left for the guard's answer to reach the apiserver before the twin's own timeout.
const ANSWER_TIME: Duration = Duration::from_millis(250);

/// Entries whose critical requests wait less than the entries' own timeout.
#[derive(Debug, PartialEq, Eq)]
pub struct ShortenedTimeout {
    pub entries: Vec<String>,
    part: Part,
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
    /// The total wait at these entries, with each timeout limited to `cap`.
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

/// Whether a twin's entry is among those that take this resource, if its rules cover it at all.
pub fn is_entry_for(twin_entry: &Entry, resource: (&str, &str)) -> bool {
    let part = Part::of(&twin_entry.name).map(|(part, _)| part);
    let own = SET_APART.iter().find(|(_, apart)| Some(*apart) == part);
    own == SET_APART.iter().find(|(apart, _)| *apart == resource)
}

/// How long this part of a twin lets a working webhook take, before any `maxWait`.
fn wait(
    original: &Entry,
    twin: &Configuration,
    twin_state: &TwinState,
    part: Part,
) -> Option<Duration> {
    let timeout = Timeout::of_seconds(part.find(twin, &original.name)?.timeout());
    match twin_state.path(&original.name) {
        Path::Nowhere => None,
        Path::Direct => Some(timeout.whole()),
        Path::Guard if twin_state.position.stage == Stage::Split => Some(timeout.less_margin()),
        // Allow nearly the whole timeout, so that a webhook that is only suspected loses no time.
        Path::Guard => {
            let own = Timeout::of_seconds(original.timeout()).whole();
            Some(timeout.whole().saturating_sub(ANSWER_TIME).min(own.max(timeout.less_margin())))
        }
    }
}

/// The waits for the route of `original`. Until the twin calls the guard, each request gets the
/// entry's own timeout.
pub fn twin_waits(
    original: &Entry,
    twin: Option<&Configuration>,
    twin_state: &TwinState,
) -> TwinWaits {
    let twin = if twin_state.path(&original.name) == Path::Guard { twin } else { None };
    let wait = |part| wait(original, twin?, twin_state, part);
    let main = wait(Part::Main).unwrap_or(Timeout::of_seconds(original.timeout()).whole());
    let [leases, nodes, rest] =
        [Part::Leases, Part::Nodes, Part::Lifeline].map(|part| wait(part).unwrap_or(main));
    let for_lifeline = PartWaits { leases, nodes, rest };
    // Only a split sets apart the leases and nodes of those who are not in the lifeline.
    let is_split = twin_state.position.stage == Stage::Split;
    let for_others =
        if is_split { for_lifeline } else { PartWaits { leases: main, nodes: main, rest: main } };
    TwinWaits { lifeline: twin_state.settings.lifeline.rules.clone(), for_lifeline, for_others }
}

/// Where a twin gives a working webhook less time than its original does.
pub fn cuts(
    original: &Configuration,
    twin: &Configuration,
    twin_state: &TwinState,
) -> Vec<ShortenedTimeout> {
    let mut cuts: Vec<ShortenedTimeout> = Vec::new();
    for entry in &original.entries {
        let is_proxied = twin_state.path(&entry.name) == Path::Guard;
        for part in Part::ALL {
            let Some(allowed) = wait(entry, twin, twin_state, part) else { continue };
            let max_wait =
                twin_state.settings.max_wait().filter(|wait| is_proxied && *wait <= allowed);
            let wait = max_wait.unwrap_or(allowed);
            let own = Timeout::of_seconds(entry.timeout()).whole();
            let is_same =
                |cut: &&mut ShortenedTimeout| (cut.part, cut.wait, cut.own) == (part, wait, own);
            match cuts.iter_mut().find(is_same) {
                _ if wait >= own => {}
                Some(cut) => cut.entries.push(entry.name.clone()),
                None => {
                    let entries = vec![entry.name.clone()];
                    cuts.push(ShortenedTimeout {
                        entries,
                        part,
                        wait,
                        own,
                        is_by_max_wait: max_wait.is_some(),
                    })
                }
            }
        }
    }
    cuts
}

impl fmt::Display for ShortenedTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { entries, part, wait, own, is_by_max_wait } = self;
        let (what, resource) = match part {
            Part::Main => ("critical requests", Default::default()),
            Part::Lifeline => ("the requests of a cold start", Default::default()),
            Part::Leases => ("writes of leases", LEASES),
            Part::Nodes => ("writes of nodes", NODES),
        };
        let why = match is_by_max_wait {
            true => "maxWait".into(),
            false => format!("the time budget of {}s", budget(resource)),
        };
        let entries = first_few(entries, 3);
        write!(
            f,
            "{what} wait {wait:?} for {entries}, not its own {own:?}, because of {why}; a slower verdict is bypassed"
        )
    }
}
