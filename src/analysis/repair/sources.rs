//! Which Secrets `repair` may believe about a server, and what they hold.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::model::objects::Pod;
use crate::model::{CallTarget, Endpoint, Place, Snapshot};
use crate::trust::{Bundle, Certificate, Purpose, assess};

/// A Secret's namespace and name.
pub type SecretName = (String, String);

/// What was read. It holds no private key.
#[derive(Default)]
pub struct Secrets {
    /// The certificates under each key.
    pub files: BTreeMap<SecretName, Vec<Bundle>>,
    /// Those that `--secret` names.
    pub given: BTreeSet<SecretName>,
    /// Those that the callers' annotations tell a CA injector to copy from.
    pub injected: BTreeSet<SecretName>,
}

/// A certificate for the server's name, with the Secret that holds it.
#[derive(Clone, Copy)]
pub struct StoredChain<'a> {
    pub secret: &'a SecretName,
    pub chain: &'a [Certificate],
}

/// The pod behind an endpoint. Any other pod with the Service's labels may be anybody's.
pub fn pod_at<'a>(
    snapshot: &'a Snapshot,
    targets: &[CallTarget],
    place: &Place,
) -> Option<&'a Pod> {
    let Place::Endpoint(Endpoint { pod: Some((namespace, name)), .. }) = place else { return None };
    let backend = snapshot.backend(targets.first()?.config.service.as_ref()?)?;
    let mut pods = backend.pods.iter().flatten();
    pods.find(|pod| (&pod.metadata.namespace, &pod.metadata.name) == (namespace, name))
}

pub fn mounted_at(
    snapshot: &Snapshot,
    targets: &[CallTarget],
    place: &Place,
) -> BTreeSet<SecretName> {
    let Some(pod) = pod_at(snapshot, targets, place) else { return BTreeSet::new() };
    let sources = pod.spec.volumes.iter().flat_map(|volume| {
        volume.projected.sources.iter().map(|source| &source.secret).chain([&volume.secret])
    });
    let names = sources.map(|source| source.name.clone()).filter(|name| !name.is_empty());
    names.map(|name| (pod.metadata.namespace.clone(), name)).collect()
}

impl Secrets {
    /// Each distinct certificate for `server_name` in these.
    pub fn held<'a>(
        &'a self,
        names: &BTreeSet<SecretName>,
        server_name: &str,
    ) -> Vec<StoredChain<'a>> {
        let mut all = Vec::<StoredChain<'_>>::new();
        for (secret, chain) in self.chains(names) {
            let is_new = all.iter().all(|known| known.chain.first() != chain.first());
            if is_new && chain.first().is_some_and(|leaf| leaf.covers(server_name)) {
                all.push(StoredChain { secret, chain });
            }
        }
        all
    }

    /// A CA in these by which the apiserver would trust `chain`, with its Secret. A root is preferred.
    pub fn ca_for<'a>(
        &'a self,
        names: &BTreeSet<SecretName>,
        (chain, server_name): (&[Certificate], &str),
        now: Timestamp,
    ) -> Option<(&'a SecretName, &'a Certificate)> {
        let all = self
            .chains(names)
            .flat_map(|(name, file)| file.iter().map(move |certificate| (name, certificate)));
        // Trusting the leaf itself would hold only until it is renewed.
        let issuers = all.filter(|(_, ca)| chain.first() != Some(*ca) || ca.is_self_issued());
        issuers
            .filter(|(_, ca)| trusts(&Bundle::new([(*ca).clone()]), (chain, server_name), now))
            .max_by_key(|(_, ca)| ca.is_self_issued())
    }

    fn chains<'a>(
        &'a self,
        names: &BTreeSet<SecretName>,
    ) -> impl Iterator<Item = (&'a SecretName, &'a [Certificate])> {
        let secrets = self.files.iter().filter(|(name, _)| names.contains(*name));
        secrets.flat_map(|(name, files)| files.iter().map(move |file| (name, file.certificates())))
    }
}

pub fn trusts(bundle: &Bundle, (chain, name): (&[Certificate], &str), now: Timestamp) -> bool {
    let chain = Vec::from_iter(chain.iter().map(|certificate| &certificate.der));
    assess(&chain, bundle, Purpose::Server { name }, now).problem.is_none()
}
