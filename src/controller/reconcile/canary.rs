//! The canary's entry and the guard's certificate, and what the canary shows: whether the apiserver reaches the guard.

use super::shared::Stored;
use super::signer::{self, Signer};
use super::{Inputs, Signing, TwinStates};
use crate::model::annotations::{Address, Canary};
use crate::model::{ClientConfig, Configuration};
use crate::plan::{self, State, Status};
use crate::trust::Expectation;

#[derive(Default)]
pub struct CanaryPlan {
    /// The canary as it should be, if this replica may write it.
    pub object: Option<Configuration>,
    /// The address on the stored canary, once dry runs can be sent to it.
    pub address: Option<Address>,
    /// Taken from the stored canary, so that all replicas give their twins the same bytes.
    pub ca_bundle: Option<String>,
    /// Why it cannot be written. Replicas can then agree on nothing.
    pub refusal: Option<Status>,
    pub problems: Vec<String>,
    pub is_reachable: bool,
    pub has_certificate: bool,
    pub callers: Vec<Expectation>,
    pub signing: Option<Signing>,
}

const NAME_TAKEN: &str = "the name of the guard's own webhook configuration is taken by someone else, or by a newer release; choose another cluster.name";

/// `claim` is what its annotation should say.
pub fn plan(
    inputs: &Inputs<'_>,
    (stored, claim): (&Stored<'_>, Option<&Canary>),
    twin_states: &TwinStates,
    is_released: bool,
    signer: &mut Signer,
) -> CanaryPlan {
    let Inputs { config, published, .. } = inputs;
    // A guard that only observes is never called, so it needs no canary and no certificate.
    let Some((claim, address)) = claim.zip(config.cluster.address()) else {
        return CanaryPlan { has_certificate: true, ..CanaryPlan::default() };
    };
    let callers = signer::callers(stored.live, &inputs.configurations, twin_states);
    let (signing, bundle) = signer.plan(inputs, &address, &callers, stored.live);
    let writable = if stored.is_taken || is_released { None } else { bundle.as_ref() };
    let object = writable.and_then(|bundle| {
        plan::canary::object(claim, stored.live, Some(&ClientConfig::encode_bundle(bundle)))
    });
    let address = writable.and(stored.claim.as_ref()).map(|stored| stored.address.clone());
    let reach = if address.is_some() { published.reach.last.as_ref() } else { None };
    let partial = reach.and_then(|_| published.reach.partial_loss());
    let problems = [
        partial.clone().or(reach.and_then(|reach| reach.clone().err())),
        published.authorities.as_ref().and_then(|authorities| authorities.unsaved.clone()),
    ];
    CanaryPlan {
        object,
        address,
        ca_bundle: stored
            .claim
            .as_ref()
            .and(stored.live)
            .and_then(|live| live.ca_bundle().map(str::to_owned)),
        refusal: stored.is_taken.then(|| State::Refused.because(NAME_TAKEN)),
        problems: problems.into_iter().flatten().collect(),
        is_reachable: reach == Some(&Ok(())) && partial.is_none(),
        has_certificate: bundle.is_some(),
        callers,
        signing,
    }
}
