//! This replica's standing: whether its config is the newest, and whether it is trusted and reached.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use jiff::Timestamp;

use super::helpers::{Found, Helpers};
use crate::k8s::{ClientConfig, Configuration, Key, Snapshot};
use crate::policy::presets::InstalledCnis;
use crate::protect::marks::{self, Address, CANARY, DoorKind, FORMAT, Maker, Record, Unreadable};
use crate::protect::plan::{State, Write};
use crate::protect::signer::Signer;
use crate::protect::wanted::Goal;
use crate::protect::{Canary, ClusterStatus};
use crate::proxy::{Expectation, LiveBundles, Serving};
use crate::trust::Bundle;

#[derive(Default)]
pub struct Standing {
    /// The config's fingerprint, and its stamp.
    loaded: Option<(String, i64)>,
    /// Whether the canary has been seen without the mark of `release --all`, since this config was loaded.
    has_been_in_service: bool,
    is_standing_down: bool,
    /// So that a canary that was deleted comes back with them.
    cnis: Option<InstalledCnis>,
    signer: Signer,
}

#[derive(Default)]
pub struct Position {
    /// `None` while another config is in force.
    pub stamp: Option<i64>,
    pub cnis: Option<InstalledCnis>,
    pub ca_bundle: Option<String>,
    pub canary_write: Option<Write>,
    /// Why nothing new may be protected.
    pub hold: Option<(State, String)>,
    pub has_certificate: bool,
    pub is_standing_down: bool,
}

impl Standing {
    pub fn advance(
        &mut self,
        goal: &Goal,
        cluster: &Snapshot,
        records: &BTreeMap<Key, Record>,
        helpers: &Helpers,
        serving: &Serving,
        status: &mut ClusterStatus,
    ) -> Position {
        let live = cluster.get(&Canary::key(&goal.cluster.name)).map(|live| &**live);
        let stored = live.map(|live| marks::read::<Canary>(live, CANARY));
        let is_unusable = matches!(stored, Some(Err(Unreadable::Foreign | Unreadable::Newer)));
        let stored = stored.and_then(Result::ok);
        let (fingerprint, stamp) = self.load(goal, stored.as_ref(), records);
        let is_released = stored.as_ref().is_some_and(|stored| stored.released);
        self.is_standing_down |= is_released && self.has_been_in_service;
        self.has_been_in_service |= stored.is_some() && !is_released;
        helpers.is_paused.store(self.is_standing_down, Relaxed);

        let Some(address) = goal.address() else {
            return Position { stamp: Some(stamp), has_certificate: true, ..Position::default() };
        };
        let found = helpers.found().clone();
        let callers = callers(live, cluster, records);
        let bundle = self.certify(goal, &address, &callers, live, &found, serving);
        self.cnis = stored.as_ref().and_then(|stored| stored.cnis.clone()).or(self.cnis.take());
        helpers.wants_cnis.store(self.cnis.is_none() && goal.critical.narrows(), Relaxed);

        let cnis = self.cnis.clone().or(found.cnis.clone().and_then(Result::ok).flatten());
        let next = next_canary(goal, &address, (&fingerprint, stamp), stored.as_ref(), cnis);
        let in_force = stored
            .as_ref()
            .filter(|stored| stored.fingerprint == fingerprint && stored.cnis == next.cnis);
        let may_write = bundle.is_some() && !is_unusable && !self.is_standing_down;
        let listening_at =
            stored.as_ref().filter(|_| may_write).map(|stored| stored.address.clone());
        helpers.canary_address.send_if_modified(|current| {
            std::mem::replace(current, listening_at.clone()) != listening_at
        });

        report_reach(status, &found, listening_at.is_some());
        if next.fingerprint != fingerprint {
            status.problems.push("another replica has loaded a newer config, which is in force; restart this one if that is wrong".into());
        }
        let taken = is_unusable.then(|| (State::Refused, "the canary's name is taken by someone else, or by a newer release; choose another cluster.name".into()));
        Position {
            stamp: in_force.map(|canary| canary.stamp),
            cnis: self.cnis.clone(),
            // From the canary as it is stored, so that replicas give their twins the same bytes.
            ca_bundle: live
                .filter(|_| stored.is_some())
                .and_then(|live| live.entries.first()?.client_config.ca_bundle.clone()),
            canary_write: bundle
                .as_ref()
                .filter(|_| may_write)
                .and_then(|bundle| next.write(live, Some(&ClientConfig::encode_bundle(bundle)))),
            hold: taken.or_else(|| self.hold(goal, &address, &found)),
            has_certificate: bundle.is_some(),
            is_standing_down: self.is_standing_down,
        }
    }

    /// Stamps a config with the time at which it is first seen, or later than any stamp in the
    /// cluster if clocks disagree.
    fn load(
        &mut self,
        goal: &Goal,
        canary: Option<&Canary>,
        records: &BTreeMap<Key, Record>,
    ) -> (String, i64) {
        let fingerprint = goal.fingerprint();
        self.loaded.take_if(|(loaded, _)| *loaded != fingerprint);
        let stamp_it = || {
            (self.has_been_in_service, self.is_standing_down) = (false, false);
            let stamps = records
                .values()
                .map(|record| record.stamp)
                .chain(canary.map(|canary| canary.stamp));
            (
                fingerprint,
                stamps
                    .map(|stamp| stamp.saturating_add(1))
                    .fold(Timestamp::now().as_millisecond(), i64::max),
            )
        };
        self.loaded.get_or_insert_with(stamp_it).clone()
    }

    /// Keeps a trusted certificate in service, and returns what the canary should trust.
    fn certify(
        &mut self,
        goal: &Goal,
        address: &Address,
        callers: &[Expectation],
        live: Option<&Configuration>,
        found: &Found,
        serving: &Serving,
    ) -> Option<Bundle> {
        serving.set_live_bundles(
            "cluster",
            LiveBundles { expectations: callers.to_vec(), unknown: None },
        );
        if goal.ca_bundle.is_some() {
            return goal.ca_bundle.clone();
        }
        let now = Instant::now();
        let own_name =
            address.client_config("", None).destination().ok().map(|destination| destination.host);
        let names: BTreeSet<_> = callers
            .iter()
            .filter_map(|caller| caller.name.clone())
            .chain(own_name)
            .chain(goal.names.clone())
            .collect();
        let bundles: Vec<_> =
            callers.iter().map(|caller| caller.bundle.clone().unwrap_or_default()).collect();
        if let Some(identity) = self.signer.next_identity(&found.held, &bundles, names, now) {
            serving.offer_minted(identity);
        }
        let trusted = live
            .and_then(|live| live.entries.first())
            .filter(|entry| entry.client_config.ca_bundle.is_some());
        let trusted =
            trusted.and_then(|entry| entry.client_config.bundle().ok()).unwrap_or_default();
        (!found.held.authorities.is_empty()).then(|| self.signer.bundle(&trusted, &found.held, now))
    }

    fn hold(&self, goal: &Goal, address: &Address, found: &Found) -> Option<(State, String)> {
        match (&found.reach, &found.cnis) {
            (Some(Err(why)), _) if found.reached.as_ref() != Some(address) => {
                Some((State::NeverReached, why.clone()))
            }
            _ if found.reached.as_ref() != Some(address) => {
                Some((State::Pending, "the canary has not come back yet".into()))
            }
            _ if self.cnis.is_some() || !goal.critical.narrows() => None,
            (_, Some(Ok(_))) => None,
            (_, Some(Err(trouble))) => Some((
                State::Refused,
                format!("the guard cannot tell which CNI is installed: {trouble}"),
            )),
            (_, None) => {
                Some((State::Pending, "the guard is finding out which CNI is installed".into()))
            }
        }
    }
}

/// The stored canary, unless this replica's config is newer than the one that it names.
fn next_canary(
    goal: &Goal,
    address: &Address,
    (fingerprint, stamp): (&str, i64),
    stored: Option<&Canary>,
    cnis: Option<InstalledCnis>,
) -> Canary {
    let mine = || Canary {
        format: FORMAT,
        guard: goal.cluster.name.clone(),
        namespace: goal.cluster.namespace.clone(),
        address: address.clone(),
        stamp,
        fingerprint: fingerprint.to_owned(),
        protects: goal.cluster.protect.iter().map(|protect| protect.name.clone()).collect(),
        cnis: None,
        released: false,
    };
    let mut next = stored
        .filter(|stored| stored.fingerprint == fingerprint || stored.stamp > stamp)
        .map_or_else(mine, Canary::clone);
    if stored.is_some_and(|stored| stored.cnis != cnis) {
        // Narrower rules must outrank the same config's wider ones.
        next.stamp += 1;
    }
    Canary { cnis, released: false, ..next }
}

fn report_reach(status: &mut ClusterStatus, found: &Found, has_canary: bool) {
    status.reachable = Some(found.reach == Some(Ok(())) && has_canary);
    status.problems.extend(found.reach.clone().and_then(Result::err).filter(|_| has_canary));
    status.problems.extend(found.held.unsaved.clone());
}

/// Each distinct bundle and name with which the apiserver calls this guard.
fn callers(
    canary: Option<&Configuration>,
    cluster: &Snapshot,
    records: &BTreeMap<Key, Record>,
) -> Vec<Expectation> {
    let mut configs: Vec<(&Key, &ClientConfig)> = canary
        .iter()
        .flat_map(|c| c.entries.iter().map(|entry| (&c.key, &entry.client_config)))
        .collect();
    for (key, record) in records.iter().filter(|(_, record)| record.made_by != Maker::Rescue) {
        let entries = [key.clone(), marks::twin_key(key)]
            .into_iter()
            .filter_map(|key| cluster.get(&key))
            .flat_map(|c| c.entries.iter().map(|entry| (&c.key, &entry.client_config)));
        let tokens = [DoorKind::Twin, DoorKind::Inline].map(|door| door.token(&record.token));
        let carries_token = |config: &ClientConfig| {
            config.destination().is_ok_and(|to| tokens.iter().any(|token| to.path.contains(token)))
        };
        configs.extend(
            entries.filter(|(_, config)| config.ca_bundle.is_some() && carries_token(config)),
        );
    }
    let mut seen = BTreeSet::new();
    let expectation = |(key, config): (&Key, &ClientConfig)| {
        let name = config.destination().ok()?.host;
        seen.insert((name.clone(), config.ca_bundle.clone())).then(|| Expectation {
            source: key.to_string(),
            route: None,
            name: Some(name),
            bundle: config.bundle(),
        })
    };
    configs.into_iter().filter_map(expectation).collect()
}
