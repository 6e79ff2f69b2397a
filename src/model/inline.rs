//! `inline`: the original's own `clientConfig` points at the guard, and the real one is saved.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::annotations::{self, Address, FORMAT, INLINED, Inlined, PathKind};
use super::twin_state::TwinState;
use super::{ClientConfig, Configuration, Entry};
use crate::trust::Bundle;

/// An original as its owner means it, with whatever `inline` did undone.
pub struct Restored {
    pub original: Configuration,
    pub was: Option<Inlined>,
    /// Someone else changed an address or a bundle that the guard had written.
    pub is_tampered: bool,
}

pub fn restore(live: &Configuration, twin_state: Option<&TwinState>) -> Restored {
    let was =
        annotations::read::<Inlined>(live, INLINED).ok().or_else(|| twin_state?.inlined.clone());
    let mut restored = Restored { original: live.clone(), was: None, is_tampered: false };
    if let Some(was) = &was {
        restored.original.annotations.remove(INLINED);
        for entry in &mut restored.original.entries {
            restored.is_tampered |= restore_entry(entry, was);
        }
    }
    Restored { was, ..restored }
}

/// Points every entry at the guard, and saves what was there in the same write.
pub fn insert(
    original: &mut Configuration,
    token: &str,
    address: &Address,
    ca_bundle: Option<&str>,
) {
    let replace = |entry: &mut Entry| {
        let mut guard = address
            .client_config(&annotations::path(PathKind::Inline, token, &entry.name), ca_bundle);
        guard.unknown = entry.client_config.unknown.clone();
        if let Some((ours, theirs)) =
            guard.service.as_mut().zip(entry.client_config.service.as_ref())
        {
            ours.unknown = theirs.unknown.clone();
        }
        (entry.name.clone(), std::mem::replace(&mut entry.client_config, guard))
    };
    let saved = original.entries.iter_mut().map(replace).collect();
    let inlined = Inlined {
        format: FORMAT,
        token: token.to_owned(),
        address: address.clone(),
        ca_bundle: ca_bundle.map(str::to_owned),
        saved,
    };
    annotations::write(original, INLINED, &inlined);
}

/// Why this original cannot be pointed at that address. `beside` is the size of the twin's state,
/// which gets a copy of what is saved.
pub fn obstacle(
    original: &Configuration,
    address: &Address,
    beside: usize,
) -> Option<&'static str> {
    let configs = || original.entries.iter().map(|entry| &entry.client_config);
    let by_url = matches!(address, Address::Url(_));
    let size = |entry: &Entry| {
        entry.name.len() + serde_json::to_string(&entry.client_config).map_or(0, |json| json.len())
    };
    let theirs = original.annotations.iter().map(|(key, value)| key.len() + value.len()).sum();
    let saved: usize = original.entries.iter().map(size).sum();
    if configs().any(|config| config.url.is_some() != by_url) {
        Some(
            "one of the guard and the webhook is called by `url` and the other by `service`, and the owner's next apply would set both and fail",
        )
    } else if saved + beside.max(theirs) + ROOM > MAX_ANNOTATIONS {
        Some("its caBundles are too large to be saved in an annotation")
    } else {
        None
    }
}

/// The apiserver's limit on all of an object's annotations.
const MAX_ANNOTATIONS: usize = 256 << 10;
/// Space kept free for the guard's own bundle, and for other people's annotations on the twin.
const ROOM: usize = 16 << 10;

/// Keeps whichever of address and bundle someone else has changed, and says whether they had.
fn restore_entry(entry: &mut Entry, was: &Inlined) -> bool {
    let Some(saved) = was.saved.get(&entry.name) else { return false };
    let written = was.address.client_config(
        &annotations::path(PathKind::Inline, &was.token, &entry.name),
        was.ca_bundle.as_deref(),
    );
    let live = &mut entry.client_config;
    let is_tampered = *live != written;
    if (&live.url, &live.service) == (&written.url, &written.service) {
        live.url = saved.url.clone();
        live.service = saved.service.clone();
    } else if let (Some(live), Some(written), Some(saved)) =
        (&mut live.service, &written.service, &saved.service)
        && live.path == written.path
    {
        // An owner's apply takes back only the fields that it declares.
        live.path = saved.path.clone();
        live.port = if live.port == written.port { saved.port } else { live.port };
    }
    if live.ca_bundle == written.ca_bundle {
        live.ca_bundle = saved.ca_bundle.clone();
    } else if let Some(unmerged) = without_ours(live, &written, saved) {
        live.ca_bundle = Some(unmerged);
    }
    is_tampered
}

/// cert-manager's injector adds its CA to what is there, which under `inline` is the guard's.
fn without_ours(
    live: &ClientConfig,
    written: &ClientConfig,
    saved: &ClientConfig,
) -> Option<String> {
    let read = |config: &ClientConfig| {
        Bundle::from_ca_bundle(&BASE64_STANDARD.decode(config.ca_bundle.as_ref()?).ok()?).ok()
    };
    let live = read(live)?;
    let ours = read(written)?;
    let (merged, theirs): (Vec<_>, Vec<_>) =
        live.certificates().iter().cloned().partition(|ca| ours.certificates().contains(ca));
    let before = read(saved).unwrap_or_default().certificates().to_vec();
    (!merged.is_empty())
        .then(|| ClientConfig::encode_bundle(&Bundle::new(before.into_iter().chain(theirs))))
}
