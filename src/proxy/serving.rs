//! Which certificate the guard serves, and whether the apiserver will trust it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::sync::Lock;
use crate::trust::tls::{self, ClientAuth};
use crate::trust::{
    Assessment, Bundle, Explanation, Identity, Problem, Purpose, Summary, TrustStatus, assess,
};

#[derive(Default)]
pub struct Serving {
    active: ArcSwapOption<ServerConfig>,
    state: Mutex<State>,
    /// True while a live bundle is all that a held-back certificate waits for.
    is_about_to_rotate: watch::Sender<bool>,
}

/// What the config asks the guard to serve.
#[derive(Clone, Default)]
pub struct Offer {
    pub identity: Option<Identity>,
    pub clients: Option<ClientAuth>,
    pub expectations: Vec<Expectation>,
}

/// One bundle and name that the apiserver will hold the guard's chain against.
#[derive(Clone, Debug, PartialEq)]
pub struct Expectation {
    /// Where it comes from, for people.
    pub source: String,
    /// Every route, where `None`.
    pub route: Option<String>,
    pub name: Option<String>,
    pub bundle: Result<Bundle, Problem>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveBundles {
    /// The last known, which still hold back a certificate while the apiserver is away.
    pub expectations: Vec<Expectation>,
    /// Why they may be out of date.
    pub unknown: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServingStatus {
    #[serde(flatten)]
    pub overall: TrustStatus,
    pub checks: Vec<Check>,
    pub held_back: Option<HeldBack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub source: String,
    pub route: Option<String>,
    pub name: Option<String>,
    pub trusted: Option<bool>,
    pub problem: Option<Explanation>,
    pub expires: Option<Timestamp>,
}

/// A new certificate that is not served yet, because that would break what works.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldBack {
    pub certificate: Summary,
    pub source: String,
    pub problem: Explanation,
}

#[derive(Default)]
struct State {
    offer: Offer,
    /// From the guard's own CA, for where the config has none.
    minted: Option<Identity>,
    live: std::collections::BTreeMap<&'static str, LiveBundles>,
    served: Option<(Identity, Option<ClientAuth>)>,
    status: ServingStatus,
}

/// The apiserver and the guard learn of a new bundle at the same moment, and it dials at once.
const WATCH_LAG: Duration = Duration::from_millis(100);

impl Serving {
    pub fn offer(&self, offer: Offer) {
        self.update(|state| state.offer = offer);
    }

    pub fn offer_minted(&self, identity: Identity) {
        self.update(|state| state.minted = Some(identity));
    }

    /// Replaces what `watcher` reported before.
    pub fn set_live_bundles(&self, watcher: &'static str, live: LiveBundles) {
        if self.state.locked().live.get(watcher) != Some(&live) {
            self.update(|state| drop(state.live.insert(watcher, live)));
        }
    }

    /// Time alone can end a certificate, or begin one.
    pub fn reassess(&self) {
        self.update(|_| {});
    }

    pub fn status(&self) -> ServingStatus {
        self.state.locked().status.clone()
    }

    /// The certificates that are served or waiting to be.
    pub fn identities(&self) -> Vec<Identity> {
        let state = self.state.locked();
        state
            .served
            .iter()
            .map(|(identity, _)| identity)
            .chain(&state.offer.identity)
            .cloned()
            .collect()
    }

    pub(super) async fn config_for_handshake(&self) -> Option<Arc<ServerConfig>> {
        if *self.is_about_to_rotate.borrow() {
            let mut rotation = self.is_about_to_rotate.subscribe();
            let _ =
                tokio::time::timeout(WATCH_LAG, rotation.wait_for(|is_waiting| !is_waiting)).await;
        }
        self.active.load_full()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.locked();
        change(state);
        let Some(wanted) = state.offer.identity.as_ref().or(state.minted.as_ref()) else { return };
        let now = Timestamp::now();
        let live = || state.live.values().flat_map(|live| &live.expectations);
        let all: Vec<_> = state.offer.expectations.iter().chain(live()).collect();
        let current = state.served.as_ref().map(|(identity, _)| identity);
        let held_back = current.and_then(|current| hold_back(current, wanted, &all, now));
        let chosen = (
            current.filter(|_| held_back.is_some()).unwrap_or(wanted).clone(),
            state.offer.clients.clone(),
        );

        if state.served.as_ref() != Some(&chosen) {
            match tls::server_config(&chosen.0, chosen.1.as_ref()) {
                Ok(config) => self.active.store(Some(Arc::new(config))),
                Err(error) => {
                    return tracing::error!(%error, "cannot serve the new certificate; keeping the old one");
                }
            }
            let leaf = chosen.0.leaf().summary();
            tracing::info!(subject = leaf.subject, fingerprint = leaf.fingerprint, expires = %leaf.not_after, "serving a certificate");
        }
        self.is_about_to_rotate.send_replace(held_back.is_some() && live().next().is_some());
        let status = ServingStatus { held_back, ..report(&chosen.0, state, now) };
        log_changes(&state.status, &status);
        (state.served, state.status) = (Some(chosen), status);
    }
}

impl Expectation {
    fn judge(&self, identity: &Identity, now: Timestamp) -> Assessment {
        let purpose =
            self.name.as_deref().map_or(Purpose::AnyServer, |name| Purpose::Server { name });
        match &self.bundle {
            Ok(bundle) => assess(identity.chain(), bundle, purpose, now),
            Err(problem) => Assessment {
                chain: vec![identity.leaf().summary()],
                problem: Some(problem.clone()),
            },
        }
    }
}

/// Holds `wanted` back where some bundle trusts the current certificate and would not trust it.
fn hold_back(
    current: &Identity,
    wanted: &Identity,
    expectations: &[&Expectation],
    now: Timestamp,
) -> Option<HeldBack> {
    expectations.iter().filter(|_| current != wanted).find_map(|expectation| {
        let problem = expectation
            .judge(wanted, now)
            .problem
            .filter(|_| expectation.judge(current, now).problem.is_none())?;
        Some(HeldBack {
            certificate: wanted.leaf().summary(),
            source: expectation.source.clone(),
            problem: (&problem).into(),
        })
    })
}

fn report(served: &Identity, state: &State, now: Timestamp) -> ServingStatus {
    let from_file = state.offer.expectations.iter().map(|expectation| (expectation, true));
    let from_cluster = state.live.values().flat_map(|live| {
        live.expectations.iter().map(|expectation| (expectation, live.unknown.is_none()))
    });
    let as_served = assess(served.chain(), &Bundle::default(), Purpose::AnyServer, now);
    let mut overall = TrustStatus {
        expires: as_served.expiry(),
        chain: as_served.chain,
        ..TrustStatus::default()
    };
    let mut checks = Vec::new();
    for (expectation, is_known) in from_file.chain(from_cluster) {
        let found = TrustStatus::from(&expectation.judge(served, now));
        let Expectation { source, route, name, .. } = expectation.clone();
        let problem = found.problem.filter(|_| is_known);
        checks.push(Check {
            source,
            route,
            name,
            trusted: found.trusted.filter(|_| is_known),
            problem,
            expires: found.expires,
        });
        if found.trusted == Some(true) {
            overall.chain = found.chain;
        }
    }
    overall.expires = checks.iter().filter_map(|check| check.expires).min().or(overall.expires);
    overall.problem = checks.iter().find_map(|check| check.problem.clone());
    let unconfigured = checks
        .is_empty()
        .then(|| "set tls.caBundle or tls.webhookConfigs to have it checked".to_owned());
    overall.unknown = state.live.values().find_map(|live| live.unknown.clone()).or(unconfigured);
    overall.trusted = if overall.problem.is_some() {
        Some(false)
    } else {
        overall.unknown.is_none().then_some(true)
    };
    ServingStatus { overall, checks, held_back: None }
}

fn log_changes(old: &ServingStatus, new: &ServingStatus) {
    if let Some(held) = new.held_back.as_ref().filter(|_| old.held_back != new.held_back) {
        tracing::warn!(
            source = held.source,
            cause = held.problem.cause,
            "the new certificate is held back until the bundle trusts it"
        );
    }
    let summary = |status: &ServingStatus| {
        (status.overall.trusted, status.overall.problem.clone(), status.overall.unknown.is_some())
    };
    if summary(old) == summary(new) {
        return;
    }
    match (
        new.checks.iter().find_map(|check| Some((check, check.problem.as_ref()?))),
        &new.overall.unknown,
    ) {
        (Some((check, problem)), _) => {
            tracing::error!(
                source = check.source,
                cause = problem.cause,
                cure = problem.cure,
                "certificate mismatch: the apiserver does not trust the guard's certificate"
            );
        }
        (None, Some(why)) => tracing::info!(
            why,
            "it is unknown whether the apiserver trusts the guard's certificate"
        ),
        (None, None) => tracing::info!("the apiserver trusts the guard's certificate"),
    }
}
