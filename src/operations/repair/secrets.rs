//! Reads the Secrets that `repair` may believe. Their keys go no further than this file.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Client;

use crate::analysis::repair::{self, SecretName, Secrets};
use crate::k8s::{ApiError, api, within};
use crate::model::{CallTarget, Snapshot};
use crate::trust::Bundle;

/// Nothing is read for a server whose endpoints are all trusted.
pub async fn read(
    client: &Client,
    snapshot: &Snapshot,
    name: &str,
    given: &[SecretName],
) -> Result<Secrets, ApiError> {
    let mut secrets = Secrets { given: given.iter().cloned().collect(), ..Secrets::default() };
    let mut wanted = BTreeSet::new();
    for targets in repair::callers(snapshot, name) {
        let mut served = repair::served(snapshot, &targets);
        served.retain(|_, served| served.problem.is_some());
        if served.is_empty() {
            continue;
        }
        wanted
            .extend(served.keys().flat_map(|place| repair::mounted_at(snapshot, &targets, place)));
        for target in &targets {
            secrets.injected.extend(injected_from(client, target).await);
        }
    }
    for name in &(&wanted | &secrets.injected) | &secrets.given {
        let files = match certificates(client, &name).await {
            Err(ApiError::NotFound(_)) if !secrets.given.contains(&name) => Vec::new(),
            files => files?,
        };
        secrets.files.insert(name, files);
    }
    Ok(secrets)
}

/// The Secret that cert-manager's annotation names, by itself or through a Certificate.
async fn injected_from(client: &Client, target: &CallTarget) -> Option<SecretName> {
    let (annotation, source) = target.injector.as_ref()?.split_once('=')?;
    let (namespace, name) = source.split_once('/')?;
    let name = match annotation {
        "cert-manager.io/inject-ca-from-secret" => name.to_owned(),
        "cert-manager.io/inject-ca-from" => {
            let certificates = api::of_resource(client, "certificates.cert-manager.io", namespace);
            let certificate = within(api::LONG_CALL, certificates.get(name)).await.ok()?;
            certificate.data["spec"]["secretName"].as_str()?.to_owned()
        }
        _ => return None,
    };
    Some((namespace.into(), name))
}

async fn certificates(
    client: &Client,
    (namespace, name): &SecretName,
) -> Result<Vec<Bundle>, ApiError> {
    let secrets = api::of_resource(client, "secrets", namespace);
    let secret = within(api::LONG_CALL, secrets.get(name)).await?.data;
    let files = secret["data"].as_object().into_iter().flat_map(|data| data.values());
    let decoded = files.filter_map(|file| BASE64_STANDARD.decode(file.as_str()?).ok());
    Ok(decoded.filter_map(|pem| Bundle::from_ca_bundle(&pem).ok()).collect())
}
