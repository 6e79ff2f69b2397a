//! Which CAs the apiserver should trust, and which one signs what the guard serves. No I/O.
//!
//! A CA goes into every bundle first, signs only once it has been there a while, and leaves last.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::authority::Held;
use crate::trust::mint::Authority;
use crate::trust::{Bundle, Certificate, Identity};

#[derive(Default)]
pub struct Signer {
    current: Option<(Authority, BTreeSet<String>)>,
    /// Since when every bundle has held the newest CA.
    trusted_since: Option<(Vec<u8>, Instant)>,
    /// Since when each CA in the bundle has had no key in the Secret.
    unbacked_since: HashMap<Vec<u8>, Instant>,
}

/// For every apiserver to see a new bundle.
const SETTLE: Duration = Duration::from_secs(2);
/// For a replica that started with a CA of its own to move to the Secret's.
const GRACE: Duration = Duration::from_secs(120);
const MAX_UNBACKED: usize = 8;

impl Signer {
    /// What the canary, and from there every twin, should trust. Other replicas' CAs stay.
    pub fn bundle(&mut self, live: &Bundle, held: &Held, now: Instant) -> Bundle {
        let ours: Vec<_> = held
            .authorities
            .iter()
            .chain(self.current.iter().map(|(ca, _)| ca))
            .map(|ca| ca.certificate.clone())
            .collect();
        let others: Vec<_> = live.certificates().iter().filter(|ca| !ours.contains(ca)).collect();
        self.unbacked_since
            .retain(|der, _| held.unsaved.is_none() && others.iter().any(|ca| ca.der == *der));
        let mut is_abandoned = |ca: &Certificate| {
            now >= *self.unbacked_since.entry(ca.der.clone()).or_insert(now) + GRACE
        };
        let dropped: Vec<_> = others
            .iter()
            .rev()
            .enumerate()
            .filter(|(at, ca)| is_abandoned(ca) || *at >= MAX_UNBACKED)
            .map(|(_, ca)| *ca)
            .collect();
        let kept = live.certificates().iter().filter(|ca| !dropped.contains(ca)).cloned();
        Bundle::new(kept.chain(ours.clone()).filter(|ca| ca.not_after > held.now()))
    }

    /// A new serving certificate, when the CA or the names have changed.
    pub fn next_identity(
        &mut self,
        held: &Held,
        bundles: &[Bundle],
        names: BTreeSet<String>,
        now: Instant,
    ) -> Option<Identity> {
        let newest = held.authorities.last()?;
        let is_trusted = |ca: &&Authority| {
            bundles.iter().all(|bundle| bundle.certificates().contains(&ca.certificate))
        };
        let since = self
            .trusted_since
            .take()
            .filter(|(der, _)| *der == newest.certificate.der)
            .map_or(now, |(_, since)| since);
        self.trusted_since = is_trusted(&newest).then(|| (newest.certificate.der.clone(), since));

        let authority = match &self.current {
            _ if self.trusted_since.is_some() && now >= since + SETTLE => newest,
            Some((current, _)) if current.certificate.not_after > held.now() => current,
            _ => held.authorities.iter().find(is_trusted).unwrap_or(newest),
        };
        if self
            .current
            .as_ref()
            .is_some_and(|(current, named)| current == authority && *named == names)
        {
            return None;
        }
        let issued = authority
            .issue(&names.iter().map(String::as_str).collect::<Vec<_>>(), authority.validity());
        let identity = issued
            .and_then(|issued| issued.identity())
            .inspect_err(|error| tracing::error!(%error))
            .ok()?;
        self.current = Some((authority.clone(), names));
        Some(identity)
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::trust::{Purpose, assess};

    fn authority() -> Authority {
        let (now, hour) = (Timestamp::now(), Duration::from_secs(3600));
        Authority::new("ca", now - hour..now + hour).unwrap()
    }

    fn held(authorities: &[&Authority]) -> Held {
        Held {
            authorities: authorities.iter().map(|ca| (*ca).clone()).collect(),
            ..Held::default()
        }
    }

    fn bundle(authorities: &[&Authority]) -> Bundle {
        Bundle::new(authorities.iter().map(|ca| ca.certificate.clone()))
    }

    #[test]
    fn a_new_ca_signs_only_after_every_bundle_has_held_it_a_while() {
        let (old, new, start, mut signer) =
            (authority(), authority(), Instant::now(), Signer::default());
        let mut next = |bundles: &[Bundle], at| {
            signer.next_identity(&held(&[&old, &new]), bundles, ["guard".to_owned()].into(), at)
        };
        let is_under = |identity: Identity, ca| {
            assess(identity.chain(), &bundle(&[ca]), Purpose::AnyServer, Timestamp::now())
                .problem
                .is_none()
        };
        let (stale, both) = (bundle(&[&old]), bundle(&[&old, &new]));

        assert!(is_under(next(&[both.clone(), stale.clone()], start).unwrap(), &old));
        assert!(next(&[both.clone(), stale], start + 10 * SETTLE).is_none());
        assert!(next(std::slice::from_ref(&both), start + 11 * SETTLE).is_none());
        assert!(is_under(next(&[both], start + 12 * SETTLE).unwrap(), &new));
    }

    #[test]
    fn another_replicas_ca_stays_until_the_secret_has_long_been_in_use() {
        let (mine, theirs, start, mut signer) =
            (authority(), authority(), Instant::now(), Signer::default());
        let both = signer.bundle(&bundle(&[&theirs]), &held(&[&mine]), start);
        assert_eq!(both, bundle(&[&theirs, &mine]));
        let unsaved = Held { unsaved: Some(String::new()), ..held(&[&mine]) };
        assert_eq!(signer.bundle(&both, &unsaved, start + 2 * GRACE), both);
        assert_eq!(signer.bundle(&both, &held(&[&mine]), start + 4 * GRACE), bundle(&[&mine]));
    }
}
