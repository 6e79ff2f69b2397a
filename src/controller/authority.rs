//! The guard's own CAs, in a Secret that replicas share.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::clock;
use crate::config::Cluster;
use crate::k8s::write::IF_ABSENT;
use crate::k8s::{ApiError, within};
use crate::model::annotations::FORMAT;
use crate::model::{FIELD_MANAGER, MANAGED_BY};
use crate::trust::mint::Authority;

#[derive(Clone)]
pub struct Authorities {
    /// The CAs whose keys this replica has, the newest last.
    pub all: Vec<Authority>,
    /// Why they live in memory only.
    pub unsaved: Option<String>,
    /// What the apiserver's clock said, and when.
    pub clock: (Timestamp, Instant),
}

const FORMAT_ANNOTATION: &str = "webhook-guard/format";
/// The Secret's keys for the CA before the last renewal, and for the current one.
const SLOTS: [(&str, &str); 2] = [("previous.crt", "previous.key"), ("ca.crt", "ca.key")];

pub fn secret_name(guard: &str) -> String {
    format!("{guard}-ca")
}

pub fn is_ours(secret: &Secret) -> bool {
    secret.annotations().contains_key(FORMAT_ANNOTATION)
        || secret.labels().get(MANAGED_BY).is_some_and(|manager| manager == FIELD_MANAGER)
}

impl Authorities {
    /// The time by the apiserver's clock, since the apiserver judges the certificates. This host's
    /// clock may be wrong.
    pub fn time_at(&self, now: Instant) -> Timestamp {
        let (time, read_at) = self.clock;
        time.checked_add(now.saturating_duration_since(read_at)).unwrap_or(time)
    }
}

/// Reads the Secret, renews what is due, and writes it back where that changed anything. `None`
/// where this has to be tried again.
pub async fn refresh(
    client: &Client,
    cluster: &Cluster,
    current: Option<&Authorities>,
    validity: Duration,
) -> Option<Authorities> {
    let namespace = &cluster.namespace;
    let name = secret_name(&cluster.name);
    let api = Api::<Secret>::namespaced(client.clone(), namespace);
    let secret = within(5, api.get_opt(&name)).await;
    // Without an answer the apiserver's time is unknown. Even an error response gives it.
    if matches!(secret, Err(ApiError::Away(_))) {
        return None;
    }
    let clock @ (now, _) = (clock::now(), Instant::now());
    let secret = secret.map_err(|error| error.to_string());
    let secret = secret.map(Option::unwrap_or_default);
    let stored = secret.as_ref().map_err(Clone::clone).and_then(read);
    let in_memory = current.map_or(&[][..], |current| &current.all);
    let all = renewed(stored.as_deref().unwrap_or_default(), in_memory, now, validity);
    let error = match stored {
        Ok(stored) if stored == all => None,
        Ok(_) => {
            let version = secret.ok().and_then(|secret| secret.metadata.resource_version);
            let patch =
                Patch::Apply(manifest(&name, version.as_deref().unwrap_or(IF_ABSENT), &all));
            // A first start must not wait long on a webhook that hangs on Secrets.
            let seconds = if current.is_none() { 2 } else { 30 };
            let params = PatchParams::apply(FIELD_MANAGER).force();
            match within(seconds, api.patch(&name, &params, &patch)).await {
                // Another replica was first, and its CA is the one to use.
                Err(ApiError::Conflict(_)) => return None,
                written => written.err().map(|error| error.to_string()),
            }
        }
        Err(why) => Some(why),
    };
    let unsaved = error.map(|why| {
        format!("the CA is held in memory until the Secret {namespace}/{name} can be used: {why}")
    });
    (!all.is_empty()).then_some(Authorities { all, unsaved, clock })
}

/// Prefers what is stored to what is in memory, and adds a CA when the newest has a third of its life left.
fn renewed(
    stored: &[Authority],
    in_memory: &[Authority],
    now: Timestamp,
    validity: Duration,
) -> Vec<Authority> {
    let is_fresh = |ca: &Authority| {
        let life = ca.certificate.not_after.duration_since(ca.certificate.not_before);
        ca.certificate.not_after.duration_since(now) > life / 3
    };
    let alive = |all: &[Authority]| {
        all.iter().filter(|ca| ca.certificate.not_after > now).cloned().collect::<Vec<_>>()
    };
    let mut authorities =
        Some(alive(stored)).filter(|stored| !stored.is_empty()).unwrap_or_else(|| alive(in_memory));
    if !authorities.last().is_some_and(is_fresh) {
        // Backdated for an apiserver whose clock is behind.
        let life = now - (validity / 20).min(Duration::from_secs(3600))..now + validity;
        // Two CAs of one name make for confusing errors.
        let mint = || {
            Authority::new(&format!("webhook-guard CA {:.12}", super::random_seed().ok()?), life)
                .ok()
        };
        authorities
            .extend(in_memory.last().filter(|unsaved| is_fresh(unsaved)).cloned().or_else(mint));
    }
    authorities.split_off(authorities.len().saturating_sub(SLOTS.len()))
}

fn read(secret: &Secret) -> Result<Vec<Authority>, String> {
    let format = secret.metadata.annotations.as_ref().and_then(|all| all.get(FORMAT_ANNOTATION));
    let data = secret.data.clone().unwrap_or_default();
    match format.map(|format| format.parse::<u32>()) {
        Some(Ok(..=FORMAT)) => {}
        None if data.is_empty() || is_ours(secret) => {}
        None => return Err("it is someone else's; choose another cluster.name".into()),
        Some(_) => return Err("a newer webhook-guard wrote it; use that release".into()),
    }
    let authority = |(cert, key)| Authority::from_pem(&data.get(cert)?.0, &data.get(key)?.0);
    Ok(SLOTS.into_iter().filter_map(authority).collect())
}

fn manifest(name: &str, resource_version: &str, authorities: &[Authority]) -> serde_json::Value {
    let slots = SLOTS.iter().rev().zip(authorities.iter().rev());
    let data = slots
        .flat_map(|((cert, key), ca)| [(*cert, ca.certificate.pem()), (*key, ca.key_pem.clone())]);
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": name,
            "resourceVersion": resource_version,
            "labels": {MANAGED_BY: FIELD_MANAGER},
            "annotations": {FORMAT_ANNOTATION: FORMAT.to_string()},
        },
        "data": data.map(|(key, pem)| (key, ByteString(pem.into_bytes()))).collect::<BTreeMap<_, _>>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: Duration = Duration::from_secs(365 * 86_400);

    #[test]
    fn a_ca_is_renewed_with_overlap_and_dropped_when_it_ends() {
        let start = Timestamp::now();
        let first = renewed(&[], &[], start, YEAR);
        assert!(renewed(&first, &[], start + YEAR / 2, YEAR) == first);
        let both = renewed(&first, &[], start + YEAR * 3 / 4, YEAR);
        assert!(both.len() == 2 && both[0] == first[0]);
        assert!(renewed(&both, &[], start + YEAR * 5 / 4, YEAR) == both[1..]);
    }

    #[test]
    fn the_secret_wins_over_memory_and_memory_over_minting() {
        let now = Timestamp::now();
        let stored = renewed(&[], &[], now, YEAR);
        let in_memory = renewed(&[], &[], now, YEAR);
        assert!(renewed(&stored, &in_memory, now, YEAR) == stored);
        assert!(renewed(&[], &in_memory, now, YEAR) == in_memory);
        let unsaved = renewed(&stored, &[], now + YEAR * 3 / 4, YEAR);
        assert!(renewed(&stored, &unsaved, now + YEAR * 3 / 4, YEAR) == unsaved);
    }

    #[test]
    fn what_is_written_reads_back_and_a_strangers_secret_does_not() {
        let now = Timestamp::now();
        let both = renewed(&renewed(&[], &[], now, YEAR), &[], now + YEAR * 3 / 4, YEAR);
        let mut secret: Secret = serde_json::from_value(manifest("n", "1", &both)).unwrap();
        assert!(read(&secret).unwrap() == both);
        secret.metadata.annotations = None;
        assert!(read(&secret).unwrap() == both);
        secret.metadata.labels = None;
        assert!(read(&secret).is_err());
    }
}
