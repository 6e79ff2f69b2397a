//! Which certificate the guard serves, and whether the apiserver will trust it.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::route_name::RouteName;
use crate::trust::tls::{self, ClientAuth};
use crate::trust::{
    Bundle, Expectation, Explanation, Identity, Purpose, Summary, TrustStatus, assess,
};

#[derive(Default)]
pub struct Serving {
    active: ArcSwapOption<ServerConfig>,
    state: Mutex<Certificates>,
    /// True while a new certificate is held back only until a watched `caBundle` trusts it.
    is_about_to_rotate: watch::Sender<bool>,
}

/// What the config asks the guard to serve.
#[derive(Clone, Default)]
pub struct ServingConfig {
    pub identity: Option<Identity>,
    pub clients: Option<ClientAuth>,
    pub expectations: Vec<Expectation>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveBundles {
    /// The last known bundles. They still hold back a new certificate while the apiserver is
    /// unreachable.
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
    pub route: Option<RouteName>,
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
struct Certificates {
    offer: ServingConfig,
    /// A certificate from the guard's own CA, used if the config has none.
    minted: Option<Identity>,
    live: std::collections::BTreeMap<&'static str, LiveBundles>,
    served: Option<(Identity, Option<ClientAuth>)>,
    status: ServingStatus,
}

/// How long a handshake waits for the guard's watch to catch up, because the apiserver may see a
/// new bundle and dial before the guard does.
const WATCH_LAG: Duration = Duration::from_millis(100);

impl Serving {
    pub fn offer(&self, offer: ServingConfig) {
        self.update(|state| state.offer = offer);
    }

    pub fn offer_minted(&self, identity: Identity) {
        self.update(|state| state.minted = Some(identity));
    }

    /// Replaces what `watcher` reported before.
    pub fn set_live_bundles(&self, watcher: &'static str, live: LiveBundles) {
        if self.state.lock().live.get(watcher) != Some(&live) {
            self.update(|state| drop(state.live.insert(watcher, live)));
        }
    }

    /// Called on a timer, since a certificate expires or becomes valid with no other change.
    pub fn reassess(&self) {
        self.update(|_| {});
    }

    pub fn status(&self) -> ServingStatus {
        self.state.lock().status.clone()
    }

    /// The certificates that are served or waiting to be.
    pub fn identities(&self) -> Vec<Identity> {
        let state = self.state.lock();
        let served = state.served.iter().map(|(identity, _)| identity);
        served.chain(&state.offer.identity).cloned().collect()
    }

    pub(super) async fn config_for_handshake(&self) -> Option<Arc<ServerConfig>> {
        if *self.is_about_to_rotate.borrow() {
            let mut rotation = self.is_about_to_rotate.subscribe();
            let _ =
                tokio::time::timeout(WATCH_LAG, rotation.wait_for(|is_waiting| !is_waiting)).await;
        }
        self.active.load_full()
    }

    fn update(&self, change: impl FnOnce(&mut Certificates)) {
        let state = &mut *self.state.lock();
        change(state);
        let Some(wanted) = state.offer.identity.as_ref().or(state.minted.as_ref()) else { return };
        let now = Timestamp::now();
        let live = || state.live.values().flat_map(|live| &live.expectations);
        let all: Vec<_> = state.offer.expectations.iter().chain(live()).collect();
        let current = state.served.as_ref().map(|(identity, _)| identity);
        let held_back = current.and_then(|current| hold_back(current, wanted, &all, now));
        let identity = if held_back.is_some() { current.unwrap_or(wanted) } else { wanted };
        let chosen = (identity.clone(), state.offer.clients.clone());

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
        state.served = Some(chosen);
        state.status = status;
    }
}

/// Holds `wanted` back where some bundle trusts the current certificate and would not trust it.
fn hold_back(
    current: &Identity,
    wanted: &Identity,
    expectations: &[&Expectation],
    now: Timestamp,
) -> Option<HeldBack> {
    if current == wanted {
        return None;
    }
    expectations.iter().find_map(|expectation| {
        let problem = Explanation::from(&expectation.assess(wanted, now).problem?);
        let certificate = wanted.leaf().summary();
        let source = expectation.source.clone();
        let is_trusted_now = expectation.assess(current, now).problem.is_none();
        is_trusted_now.then_some(HeldBack { certificate, source, problem })
    })
}

fn report(served: &Identity, state: &Certificates, now: Timestamp) -> ServingStatus {
    let from_file = state.offer.expectations.iter().map(|expectation| (expectation, true));
    let from_cluster = state.live.values().flat_map(|live| {
        live.expectations.iter().map(|expectation| (expectation, live.unknown.is_none()))
    });
    let as_served = assess(served.chain(), &Bundle::default(), Purpose::AnyServer, now);
    let own_expiry = as_served.expiry();
    let mut chain = as_served.chain;
    let mut checks = Vec::new();
    for (expectation, is_known) in from_file.chain(from_cluster) {
        let found = TrustStatus::from(&expectation.assess(served, now));
        let Expectation { source, route, name, .. } = expectation.clone();
        let (trusted, problem) =
            if is_known { (found.trusted, found.problem) } else { (None, None) };
        checks.push(Check { source, route, name, trusted, problem, expires: found.expires });
        if found.trusted == Some(true) {
            chain = found.chain;
        }
    }
    let expires = checks.iter().filter_map(|check| check.expires).min().or(own_expiry);
    let problem = checks.iter().find_map(|check| check.problem.clone());
    let hint = "set tls.caBundle or tls.webhookConfigs to have it checked";
    let unknown = state.live.values().find_map(|live| live.unknown.clone());
    let unknown = unknown.or(checks.is_empty().then(|| hint.into()));
    let trusted = if problem.is_some() { Some(false) } else { unknown.is_none().then_some(true) };
    let overall = TrustStatus { trusted, unknown, problem, expires, chain };
    ServingStatus { overall, checks, held_back: None }
}

fn log_changes(old: &ServingStatus, new: &ServingStatus) {
    if let Some(HeldBack { source, problem, .. }) = &new.held_back
        && old.held_back != new.held_back
    {
        let cause = &problem.cause;
        tracing::warn!(
            source,
            cause,
            "the new certificate is held back until the bundle trusts it"
        );
    }
    let summary =
        |status: &TrustStatus| (status.trusted, status.problem.clone(), status.unknown.is_some());
    if summary(&old.overall) == summary(&new.overall) {
        return;
    }
    let mismatch =
        new.checks.iter().find_map(|check| Some((&check.source, check.problem.as_ref()?)));
    if let Some((source, Explanation { cause, cure, .. })) = mismatch {
        let message = "certificate mismatch: the apiserver does not trust the guard's certificate";
        tracing::error!(source, cause, cure, "{message}");
    } else if let Some(why) = &new.overall.unknown {
        tracing::info!(why, "it is unknown whether the apiserver trusts the guard's certificate");
    } else {
        tracing::info!("the apiserver trusts the guard's certificate");
    }
}
