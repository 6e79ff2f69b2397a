//! What each webhook's health means for the cluster. `status` and the gauges both go by this. No I/O.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use super::Status;
use crate::backend::BackendStatus;
use crate::controller::{ApiserverView, Protection, View};
use crate::model::stage::Stage;
use crate::plan::State;

pub struct Impact<'a> {
    pub route: &'a BackendStatus,
    pub apiserver: Option<&'a ApiserverView>,
    /// `None` for a static route, a conversion webhook and an aggregated API.
    pub protection: Option<&'a Protection>,
    /// The apiserver's calls fail, by proof that a tenant cannot forge.
    pub is_down: bool,
    /// It is an admission webhook with `failurePolicy: Fail`, as far as the guard knows.
    pub fails_closed: bool,
    /// Critical requests get past it if it fails, or it matches none.
    pub is_covered: bool,
}

/// Whether the webhooks would let the cluster start again after it has lost every pod.
#[derive(Debug, PartialEq)]
pub enum ColdStart<'a> {
    Recovers,
    /// These configurations would stop it.
    Blocked(BTreeSet<&'a str>),
    /// The guard has not read the cluster, or some webhook is not protected. `drill` can tell.
    Unknown,
}

pub fn impacts(status: &Status) -> Vec<Impact<'_>> {
    let views = status.cluster.iter().flat_map(|cluster| &cluster.apiserver);
    let views = HashMap::<_, _>::from_iter(views.map(|view| (&view.route, view)));
    let protections = status.cluster.iter().flat_map(|cluster| &cluster.protection);
    let protections = protections.filter(|protection| protection.kind.is_some());
    let protections = HashMap::<_, _>::from_iter(
        protections
            .map(|protection| ((protection.configuration.as_str(), protection.kind), protection)),
    );
    let mut impacts = Vec::from_iter(status.routes.iter().map(|route| {
        let protection =
            protections.get(&(route.name.configuration(), route.name.phase())).copied();
        Impact::of(route, views.get(&route.name).copied(), protection)
    }));

    // The members of a ring that are all down keep each other's pods out, whatever the guard does,
    // until `rescue` makes one's namespace critical at another.
    for ring in status.cluster.iter().flat_map(|cluster| &cluster.cycles) {
        let is_member = |impact: &Impact<'_>| ring.configurations.contains(impact.name());
        let down = Vec::from_iter(
            impacts.iter().filter(|impact| impact.is_refusing() && is_member(impact)),
        );
        let is_freed = down.iter().cartesian_product(&down).any(|(gate, member)| {
            let mut opened = gate.protection.iter().flat_map(|protection| &protection.rescued);
            gate.name() != member.name()
                && opened.any(|namespace| Some(&**namespace) == member.namespace())
        });
        if !is_freed
            && down.iter().unique_by(|impact| impact.name()).count() == ring.configurations.len()
        {
            for impact in impacts.iter_mut().filter(|impact| is_member(impact)) {
                impact.is_covered = false;
            }
        }
    }
    impacts
}

impl<'a> Impact<'a> {
    fn of(
        route: &'a BackendStatus,
        apiserver: Option<&'a ApiserverView>,
        protection: Option<&'a Protection>,
    ) -> Self {
        let is_down = match apiserver.map(|view| view.state) {
            Some(View::Alone) => false,
            Some(View::Unreachable) => true,
            _ => !route.healthy,
        };
        let entry = route.name.entry();
        let fails_open =
            protection.is_some_and(|listed| listed.fail_open.iter().any(|name| name == entry));
        let fails_closed = !fails_open && (route.name.is_static() || route.name.phase().is_some());
        let is_covered = protection.is_none_or(|protection| {
            let is_in_path = protection.engaged
                || matches!(protection.stage, Some(Stage::Split | Stage::Overriding));
            fails_open
                || protection.harmless
                || protection.engaged && protection.state != State::Refused
                || is_protected(protection) && (is_in_path || !is_down)
        });
        Self { route, apiserver, protection, is_down, fails_closed, is_covered }
    }

    /// Its configuration's name, or a static route's.
    pub fn name(&self) -> &'a str {
        self.route.name.configuration()
    }

    /// That of its Service. The apiserver calls one as `https://NAME.NAMESPACE.svc:PORT`.
    pub fn namespace(&self) -> Option<&'a str> {
        let host = self.route.webhook.strip_prefix("https://")?.split([':', '/']).next()?;
        Some(host.strip_suffix(".svc")?.split_once('.')?.1)
    }

    /// It is down, and the apiserver refuses the requests that it matches.
    pub fn is_refusing(&self) -> bool {
        self.is_down && self.fails_closed
    }

    /// The cluster cannot heal by itself.
    pub fn is_blocking(&self) -> bool {
        self.is_refusing() && !self.is_covered
    }
}

fn is_protected(protection: &Protection) -> bool {
    !matches!(protection.state, State::Observed | State::Released | State::Refused | State::Missing)
}

pub fn cold_start(status: &Status) -> ColdStart<'_> {
    let (Some(cluster), true) = (&status.cluster, status.ready) else { return ColdStart::Unknown };
    let names = |holds: fn(&Protection) -> bool| {
        let matching = cluster.protection.iter().filter(|protection| holds(protection));
        BTreeSet::from_iter(matching.map(|protection| protection.configuration.as_str()))
    };
    let mut blocking = names(|protection| protection.lifeline == Some(false));
    blocking
        .extend(cluster.cycles.iter().flat_map(|ring| &ring.configurations).map(String::as_str));
    let unprotected = names(|protection| {
        let is_undecided = protection.state == State::Pending && protection.lifeline.is_none();
        protection.kind.is_some()
            && !protection.harmless
            && (is_undecided || !is_protected(protection))
    });
    if !blocking.is_empty() {
        ColdStart::Blocked(blocking)
    } else if cluster.stale || !unprotected.is_empty() {
        ColdStart::Unknown
    } else {
        ColdStart::Recovers
    }
}
