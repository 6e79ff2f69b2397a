//! Which CAs the apiserver should trust, and which one signs what the guard serves. No I/O.
//!
//! A CA goes into every bundle first, signs only once it has been there a while, and leaves last.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::{Inputs, TwinStates};
use crate::controller::authority::Authorities;
use crate::model::annotations::{self, Address, PathKind};
use crate::model::twin_state::Maker;
use crate::model::{ClientConfig, Configuration, Configurations, Key};
use crate::trust::mint::{Authority, MintError};
use crate::trust::{Bundle, Certificate, Expectation, Identity};

#[derive(Default)]
pub struct Signer {
    current: Option<Authority>,
    /// Since when every bundle has held the newest CA.
    trusted_since: Option<(Vec<u8>, Instant)>,
    /// Since when each CA in the bundle has had no key in the Secret.
    unbacked_since: HashMap<Vec<u8>, Instant>,
}

/// What a serving certificate is made from.
#[derive(PartialEq)]
pub struct Signing {
    pub authority: Authority,
    pub names: BTreeSet<String>,
}

/// Time for every apiserver to see a new bundle.
const SETTLE: Duration = Duration::from_secs(2);
/// Time for a replica that started with a CA of its own to move to the one in the Secret.
const GRACE: Duration = Duration::from_secs(120);
const MAX_UNBACKED: usize = 8;

impl Signer {
    /// What to serve, and what the canary should trust. Both wait for the first CA.
    pub fn plan(
        &mut self,
        inputs: &Inputs<'_>,
        address: &Address,
        callers: &[Expectation],
        canary: Option<&Configuration>,
    ) -> (Option<Signing>, Option<Bundle>) {
        let Inputs { config, published, now, .. } = inputs;
        let (None, Some(own)) = (&config.ca_bundle, &published.authorities) else {
            return (None, config.ca_bundle.clone());
        };
        let own_name = address.client_config("", None).destination().ok().map(|url| url.host);
        let names = callers.iter().filter_map(|caller| caller.name.clone());
        let names = names.chain(own_name).chain(config.names.clone()).collect();
        let bundles: Vec<_> =
            callers.iter().map(|caller| caller.bundle.clone().unwrap_or_default()).collect();
        let signing =
            self.choose(own, &bundles, *now).map(|authority| Signing { authority, names });

        // Without a `caBundle` an entry trusts the public CAs, which must not be copied into it.
        let entry =
            canary.filter(|live| live.ca_bundle().is_some()).and_then(|live| live.entries.first());
        let trusted = entry.and_then(|entry| entry.client_config.bundle().ok()).unwrap_or_default();
        (signing, Some(self.bundle(&trusted, own, *now)))
    }

    /// What the canary, and from there every twin, should trust. Other replicas' CAs stay.
    fn bundle(&mut self, live: &Bundle, own: &Authorities, now: Instant) -> Bundle {
        let ours: Vec<_> =
            own.all.iter().chain(&self.current).map(|ca| ca.certificate.clone()).collect();
        let others: Vec<_> = live.certificates().iter().filter(|ca| !ours.contains(ca)).collect();
        self.unbacked_since
            .retain(|der, _| own.unsaved.is_none() && others.iter().any(|ca| ca.der == *der));
        let mut is_abandoned = |ca: &Certificate| {
            now >= *self.unbacked_since.entry(ca.der.clone()).or_insert(now) + GRACE
        };
        let newest_first = others.iter().copied().rev().enumerate();
        let dropped = newest_first.filter(|(at, ca)| is_abandoned(ca) || *at >= MAX_UNBACKED);
        let dropped: Vec<_> = dropped.map(|(_, ca)| ca).collect();
        let kept = live.certificates().iter().filter(|ca| !dropped.contains(ca)).cloned();
        Bundle::new(kept.chain(ours.clone()).filter(|ca| ca.not_after > own.time_at(now)))
    }

    /// The CA to sign with.
    fn choose(&mut self, own: &Authorities, bundles: &[Bundle], now: Instant) -> Option<Authority> {
        let newest = own.all.last()?;
        let is_trusted = |ca: &&Authority| {
            bundles.iter().all(|bundle| bundle.certificates().contains(&ca.certificate))
        };
        let earlier = self.trusted_since.take().filter(|(der, _)| *der == newest.certificate.der);
        let since = earlier.map_or(now, |(_, since)| since);
        self.trusted_since = is_trusted(&newest).then(|| (newest.certificate.der.clone(), since));

        let authority = match &self.current {
            _ if self.trusted_since.is_some() && now >= since + SETTLE => newest,
            Some(current) if current.certificate.not_after > own.time_at(now) => current,
            _ => own.all.iter().find(is_trusted).unwrap_or(newest),
        };
        Some(self.current.insert(authority.clone()).clone())
    }
}

impl Signing {
    pub fn mint(&self) -> Result<Identity, MintError> {
        let names: Vec<_> = self.names.iter().map(String::as_str).collect();
        self.authority.issue(&names, self.authority.validity())?.identity()
    }
}

/// Each distinct bundle and name with which the apiserver calls this guard.
pub fn callers(
    canary: Option<&Configuration>,
    cluster: &Configurations,
    twin_states: &TwinStates,
) -> Vec<Expectation> {
    fn configs(live: &Configuration) -> impl Iterator<Item = (&Key, &ClientConfig)> {
        live.entries.iter().map(|entry| (&live.key, &entry.client_config))
    }
    let mut all: Vec<_> = canary.into_iter().flat_map(configs).collect();
    for (key, twin_state) in
        twin_states.iter().filter(|(_, twin_state)| twin_state.made_by != Maker::Rescue)
    {
        let pair = [cluster.get(key), cluster.get(&annotations::twin_key(key))];
        let tokens = [PathKind::Twin, PathKind::Inline].map(|kind| kind.token(&twin_state.token));
        let calls_guard = |(_, config): &(&Key, &ClientConfig)| {
            let path = config.destination().unwrap_or_default().path;
            config.ca_bundle.is_some() && tokens.iter().any(|token| path.contains(token))
        };
        all.extend(pair.into_iter().flatten().flat_map(|live| configs(live)).filter(calls_guard));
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
    all.into_iter().filter_map(expectation).collect()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::trust::{Purpose, assess};

    fn authority() -> Authority {
        let now = Timestamp::now();
        let hour = Duration::from_secs(3600);
        Authority::new("ca", now - hour..now + hour).unwrap()
    }

    fn own(authorities: &[&Authority]) -> Authorities {
        Authorities {
            all: authorities.iter().map(|ca| (*ca).clone()).collect(),
            unsaved: None,
            clock: (Timestamp::now(), Instant::now()),
        }
    }

    fn bundle(authorities: &[&Authority]) -> Bundle {
        Bundle::new(authorities.iter().map(|ca| ca.certificate.clone()))
    }

    #[test]
    fn a_new_ca_signs_only_after_every_bundle_has_held_it_a_while() {
        let old = authority();
        let new = authority();
        let start = Instant::now();
        let mut signer = Signer::default();
        let mut minted = None;
        let mut next = |bundles: &[Bundle], at| {
            let authority = signer.choose(&own(&[&old, &new]), bundles, at)?;
            let signing = Signing { authority, names: ["guard".to_owned()].into() };
            crate::controller::mint(Some(signing), &mut minted)
        };
        let is_under = |identity: Identity, ca| {
            assess(identity.chain(), &bundle(&[ca]), Purpose::AnyServer, Timestamp::now())
                .problem
                .is_none()
        };
        let stale = bundle(&[&old]);
        let both = bundle(&[&old, &new]);

        assert!(is_under(next(&[both.clone(), stale.clone()], start).unwrap(), &old));
        assert!(next(&[both.clone(), stale], start + 10 * SETTLE).is_none());
        assert!(next(std::slice::from_ref(&both), start + 11 * SETTLE).is_none());
        assert!(is_under(next(&[both], start + 12 * SETTLE).unwrap(), &new));
    }

    #[test]
    fn another_replicas_ca_stays_until_the_secret_has_long_been_in_use() {
        let mine = authority();
        let theirs = authority();
        let start = Instant::now();
        let mut signer = Signer::default();
        let both = signer.bundle(&bundle(&[&theirs]), &own(&[&mine]), start);
        assert_eq!(both, bundle(&[&theirs, &mine]));
        let unsaved = Authorities { unsaved: Some(String::new()), ..own(&[&mine]) };
        assert_eq!(signer.bundle(&both, &unsaved, start + 2 * GRACE), both);
        assert_eq!(signer.bundle(&both, &own(&[&mine]), start + 4 * GRACE), bundle(&[&mine]));
    }
}
