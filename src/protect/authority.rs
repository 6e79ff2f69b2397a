//! The guard's own CAs, in a Secret that replicas share.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use super::apply::IF_ABSENT;
use super::marks::FORMAT;
use super::wanted::random_seed;
use crate::k8s::{FIELD_MANAGER, Trouble, within};
use crate::trust::mint::Authority;

/// The CAs whose keys this replica has, the newest last.
#[derive(Clone, Default, PartialEq)]
pub struct Held {
    pub authorities: Vec<Authority>,
    /// Why they live in memory only.
    pub unsaved: Option<String>,
    /// What the apiserver's clock said, and when.
    pub clock: Option<(Timestamp, Instant)>,
}

const FORMAT_ANNOTATION: &str = "webhook-guard/format";
/// The Secret's keys for the CA before the last renewal, and for the current one.
const SLOTS: [(&str, &str); 2] = [("previous.crt", "previous.key"), ("ca.crt", "ca.key")];

pub fn secret_name(guard: &str) -> String {
    format!("{guard}-ca")
}

pub fn is_ours(secret: &Secret) -> bool {
    secret.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(FORMAT_ANNOTATION))
}

impl Held {
    /// By the apiserver's clock, which judges the certificates. This host's may be wrong, or jump.
    pub fn now(&self) -> Timestamp {
        self.clock
            .and_then(|(then, at)| then.checked_add(at.elapsed()).ok())
            .unwrap_or_else(Timestamp::now)
    }

    /// Reads the Secret, renews what is due, and writes it back where that changed anything.
    pub async fn refresh(
        &self,
        client: &Client,
        guard: &str,
        namespace: &str,
        validity: Duration,
    ) -> Self {
        let (api, name) =
            (Api::<Secret>::namespaced(client.clone(), namespace), secret_name(guard));
        let Some(now) = apiserver_time(client).await else { return self.clone() };
        let clock = Some((now, Instant::now()));
        let secret = within(5, api.get_opt(&name)).await.map_err(|trouble| trouble.to_string());
        let stored = secret
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|secret| secret.as_ref().map_or(Ok(Vec::new()), read));
        let authorities =
            renewed(stored.as_deref().unwrap_or_default(), &self.authorities, now, validity);
        let saved = match stored {
            Ok(stored) if stored == authorities => Ok(()),
            Ok(_) => {
                let version =
                    secret.ok().flatten().and_then(|secret| secret.metadata.resource_version);
                let patch = Patch::Apply(manifest(
                    &name,
                    version.as_deref().unwrap_or(IF_ABSENT),
                    &authorities,
                ));
                // A first start must not wait long on a webhook that hangs on Secrets.
                let seconds = if self.authorities.is_empty() { 2 } else { 30 };
                match within(
                    seconds,
                    api.patch(&name, &PatchParams::apply(FIELD_MANAGER).force(), &patch),
                )
                .await
                {
                    // Another replica was first, and its CA is the one to use.
                    Err(Trouble::Conflict(_)) => return self.clone(),
                    written => written.map(drop).map_err(|trouble| trouble.to_string()),
                }
            }
            Err(why) => Err(why),
        };
        Self { authorities, clock, unsaved: saved.err().map(|why| format!("the CA is held in memory until the Secret {namespace}/{name} can be used: {why}")) }
    }
}

async fn apiserver_time(client: &Client) -> Option<Timestamp> {
    let request = http::Request::get("/version").body(kube::client::Body::empty()).ok()?;
    let response = within(5, client.send(request)).await.ok()?;
    let date = response.headers().get(http::header::DATE);
    let parsed =
        date.and_then(|date| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok());
    Some(parsed.unwrap_or_else(Timestamp::now))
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
        let mint =
            || Authority::new(&format!("webhook-guard CA {:.12}", random_seed().ok()?), life).ok();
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
        None if data.is_empty() => {}
        None => return Err("it is someone else's; choose another cluster.name".into()),
        Some(_) => return Err("a newer webhook-guard wrote it; use that release".into()),
    }
    Ok(SLOTS
        .iter()
        .filter_map(|(cert, key)| Authority::from_pem(&data.get(*cert)?.0, &data.get(*key)?.0))
        .collect())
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
            "labels": {"app.kubernetes.io/managed-by": FIELD_MANAGER},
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
        let (stored, in_memory) = (renewed(&[], &[], now, YEAR), renewed(&[], &[], now, YEAR));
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
        assert!(read(&secret).is_err());
    }
}
