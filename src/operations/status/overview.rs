//! The answers that `status` leads with, from what the running replicas see. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::problems::{self, Problem, Suggestions};
use crate::admin::Status;
use crate::admin::impact::{self, Impact, impacts};
use crate::analysis::Severity;
use crate::audit::Listing;
use crate::controller::{Protection, View};
use crate::model::stage::Stage;
use crate::plan::State;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub blocked: Blocked,
    pub cold_start: ColdStart,
    /// The worst first.
    #[serde(skip)]
    pub webhooks: Vec<Webhook>,
    /// The worst first.
    pub problems: Vec<Problem>,
    /// Worth knowing, and no reason to act.
    pub notes: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case", tag = "answer", content = "webhooks")]
pub enum Blocked {
    No,
    /// Some calls to these fail, which a tenant can cause too.
    Perhaps(BTreeSet<String>),
    /// These are down, and only critical requests get past them.
    Partly(BTreeSet<String>),
    /// These are down, and the guard does not get critical requests past them.
    Yes(BTreeSet<String>),
    Unknown,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case", tag = "answer", content = "webhooks")]
pub enum ColdStart {
    Recovers,
    /// No webhook that the guard looks at would stop it, but it does not look at everything.
    RecoversAsFarAsSeen,
    Blocked(BTreeSet<String>),
    Unknown,
}

/// A mutating and a validating configuration of one name, or a static route.
pub struct Webhook {
    pub name: String,
    pub health: WebhookHealth,
    pub protection: &'static str,
    /// Its protection is less than was asked for.
    pub falls_short: bool,
}

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WebhookHealth {
    /// Nothing of that name is called.
    Unknown,
    Up,
    SomePodsDown {
        down: usize,
        all: usize,
    },
    SomeCallsFail,
    /// Since when, where the guard's own calls fail too.
    Down(Option<Reverse<Timestamp>>),
}

/// What `doctor`'s checks find now.
pub struct LiveCheck {
    pub failing: BTreeSet<String>,
    /// The configurations whose twins take all critical requests, as after `rescue`.
    pub bypassed: BTreeSet<String>,
    pub is_complete: bool,
}

const BYPASSED: &str = "critical requests bypass it while it fails";

impl Overview {
    /// Where the replicas disagree, the worse view counts.
    pub fn of(
        statuses: &[&Status],
        ledger: &Listing,
        suggestions: &Suggestions,
        now: Timestamp,
    ) -> Self {
        let impacts = Vec::from_iter(statuses.iter().flat_map(|status| impacts(status)));
        let names = |holds: &dyn Fn(&Impact<'_>) -> bool| {
            let matching = impacts.iter().filter(|impact| holds(impact));
            BTreeSet::from_iter(matching.map(|impact| impact.name().to_owned()))
        };
        let blocking = names(&|impact| impact.is_blocking());
        let refusing = names(&|impact| impact.is_refusing());
        let faulty = names(&|impact| {
            impact.fails_closed && impact.apiserver.is_some_and(|view| view.state == View::Failing)
        });
        let sees_all =
            |status: &&Status| status.ready && status.cluster.iter().all(|cluster| !cluster.stale);
        let mut problems = Vec::new();
        let blocked = if !blocking.is_empty() {
            problems.push(problems::blocked(&blocking, suggestions));
            Blocked::Yes(blocking)
        } else if !refusing.is_empty() {
            Blocked::Partly(refusing)
        } else if !faulty.is_empty() {
            Blocked::Perhaps(faulty)
        } else if statuses.iter().any(sees_all) {
            Blocked::No
        } else {
            Blocked::Unknown
        };
        problems.extend(problems::of_webhooks(&impacts, suggestions, now));
        problems.extend(statuses.iter().flat_map(|status| problems::of_guard(status, suggestions)));
        let mut problems = Vec::from_iter(problems.into_iter().unique_by(Problem::to_string));
        problems.sort_by_key(|problem| Reverse(problem.severity));
        Self {
            blocked,
            cold_start: cold_start(statuses),
            webhooks: webhooks(statuses, &impacts),
            problems,
            notes: problems::notes(statuses, ledger),
        }
    }

    /// Nothing that a dead replica stored is used, since it may no longer hold.
    pub fn without_guard(check: Option<&LiveCheck>, suggestions: &Suggestions) -> Self {
        let failing = check.map(|check| check.failing.clone()).unwrap_or_default();
        let is_bypassed = |name: &String| check.is_some_and(|check| check.bypassed.contains(name));
        let blocking =
            BTreeSet::from_iter(failing.iter().filter(|name| !is_bypassed(name)).cloned());
        let is_freed = !failing.is_empty() && blocking.is_empty();
        let row = |name: &String| Webhook {
            name: name.clone(),
            health: WebhookHealth::Down(None),
            protection: if is_bypassed(name) { BYPASSED } else { "no guard is running" },
            falls_short: true,
        };
        Self {
            webhooks: failing.iter().map(row).collect(),
            blocked: match check {
                _ if !blocking.is_empty() => Blocked::Yes(blocking),
                _ if is_freed => Blocked::Partly(failing),
                Some(check) if check.is_complete => Blocked::No,
                _ => Blocked::Unknown,
            },
            cold_start: ColdStart::Unknown,
            problems: vec![problems::no_guard(is_freed, suggestions)],
            notes: Vec::new(),
        }
    }

    pub fn worst(&self) -> Option<Severity> {
        self.problems.iter().map(|problem| problem.severity).max()
    }
}

fn cold_start(statuses: &[&Status]) -> ColdStart {
    let mut blocking = BTreeSet::new();
    let ready = Vec::from_iter(statuses.iter().filter(|status| status.ready));
    let mut is_known = !ready.is_empty();
    for status in ready {
        match impact::cold_start(status) {
            impact::ColdStart::Recovers => {}
            impact::ColdStart::Blocked(names) => blocking.extend(names.into_iter().map(Into::into)),
            impact::ColdStart::Unknown => is_known = false,
        }
    }
    let mut clusters = statuses.iter().flat_map(|status| &status.cluster);
    if !blocking.is_empty() {
        ColdStart::Blocked(blocking)
    } else if !is_known {
        ColdStart::Unknown
    } else if clusters.any(|cluster| {
        cluster.discovery_off || !cluster.excluded.is_empty() || !cluster.unseen.is_empty()
    }) {
        ColdStart::RecoversAsFarAsSeen
    } else {
        ColdStart::Recovers
    }
}

fn webhooks(statuses: &[&Status], impacts: &[Impact<'_>]) -> Vec<Webhook> {
    let called = impacts.iter().map(|impact| {
        let (protection, falls_short) = match impact.protection {
            _ if impact.is_blocking() => ("critical requests are NOT getting past it", true),
            Some(protection) => describe(protection),
            None if impact.route.name.is_static() => ("protected by a static route", false),
            None => ("watched only", false),
        };
        Webhook { name: impact.name().into(), health: health(impact), protection, falls_short }
    });
    let protections =
        statuses.iter().flat_map(|status| &status.cluster).flat_map(|cluster| &cluster.protection);
    let listed = protections.map(|listed| {
        let (protection, falls_short) = describe(listed);
        Webhook {
            name: listed.configuration.clone(),
            health: WebhookHealth::Unknown,
            protection,
            falls_short,
        }
    });
    let mut rows = Vec::from_iter(called.chain(listed));
    let rank = |row: &Webhook| (row.health.max(WebhookHealth::Up), row.falls_short, row.health);
    rows.sort_by(|a, b| rank(b).cmp(&rank(a)).then(a.name.cmp(&b.name)));
    rows.into_iter().unique_by(|row| row.name.clone()).collect()
}

fn health(impact: &Impact<'_>) -> WebhookHealth {
    let route = impact.route;
    let down = route.endpoints.iter().filter(|endpoint| !endpoint.healthy).count();
    match impact.apiserver.map(|view| view.state) {
        _ if impact.is_down && route.healthy => WebhookHealth::Down(None),
        _ if impact.is_down => WebhookHealth::Down(Some(Reverse(route.since))),
        Some(View::Failing) => WebhookHealth::SomeCallsFail,
        _ if route.healthy && down > 0 => {
            WebhookHealth::SomePodsDown { down, all: route.endpoints.len() }
        }
        _ => WebhookHealth::Up,
    }
}

/// In a few words, and whether that is less than was asked for.
fn describe(protection: &Protection) -> (&'static str, bool) {
    match protection.state {
        State::Missing => ("it does not exist", true),
        State::Released | State::Refused => ("NOT protected", true),
        _ if protection.stage == Some(Stage::Skipped) => {
            ("critical requests skip it, even when it answers", true)
        }
        state if protection.engaged => (BYPASSED, state != State::Protected),
        State::Protected => ("protected", false),
        State::Partial => ("protected, but not in a cold start", true),
        State::Pending => ("being set up", false),
        State::NeverReached => ("the apiserver cannot call the guard for it", true),
        State::Contested => ("its owner keeps removing the protection", true),
        State::Observed if protection.harmless => {
            ("watched; it cannot block critical requests", false)
        }
        State::Observed => ("watched only", false),
    }
}
