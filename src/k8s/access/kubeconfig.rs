//! Reads kubeconfig files into one cluster's settings, by kubectl's rules.
//!
//! kube's loader is not used, because it refuses setups that kubectl accepts, such as a missing
//! file in `KUBECONFIG` or a context without a cluster.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf, is_separator};

use kube::Config;
use kube::config::{AuthInfo, ExecAuthCluster, Kubeconfig};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy::LastWins;

use super::{no_cluster, proxy};
use crate::k8s::ApiError;
use crate::model::is_loopback;
use crate::text::{decode, printable};
use crate::trust::Bundle;

/// These paths are relative to the kubeconfig. So is a plugin's `command`, if it names a folder.
const PATHS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

pub fn select(path: Option<&Path>, context: Option<&str>) -> Result<Config, ApiError> {
    let (file, missing) = merge(path)?;
    let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    match missing {
        _ if is_in_pod && file.contexts.is_empty() && path.is_none() && context.is_none() => {
            Config::incluster().map_err(|error| no_cluster(&error))
        }
        Some(error) => Err(error),
        None => config(file, context),
    }
}

pub fn read(path: Option<&Path>) -> Result<Kubeconfig, ApiError> {
    merge(path).and_then(|(file, missing)| missing.map_or(Ok(file), Err))
}

/// Merges the files, and the first to define a name wins. If every file is missing, it also returns
/// an error that says so.
fn merge(path: Option<&Path>) -> Result<(Kubeconfig, Option<ApiError>), ApiError> {
    let home = || std::env::home_dir().map(|home| home.join(".kube").join("config"));
    let paths = match (path, listed()) {
        (Some(path), _) => vec![path.into()],
        (None, listed) if listed.is_empty() => Vec::from_iter(home()),
        (None, listed) => listed,
    };
    let mut merged = Kubeconfig::default();
    let mut missing = Vec::new();
    for path in &paths {
        match std::fs::read(path) {
            Ok(bytes) => {
                for file in parse(&decode(&bytes).0, path)? {
                    let file = Kubeconfig { kind: None, api_version: None, ..file };
                    merged = merged.merge(file).map_err(|error| no_cluster(&error))?;
                }
            }
            Err(error) if error.kind() == NotFound => missing.push(path.display().to_string()),
            Err(error) => return Err(unusable(format!("cannot read {}: {error}", path.display()))),
        }
    }
    let error = unusable(format!("there is no kubeconfig at {}", missing.join(" or ")));
    Ok((merged, (missing.len() == paths.len()).then_some(error)))
}

/// No error quotes the text, which may hold a token.
fn parse(text: &str, path: &Path) -> Result<Vec<Kubeconfig>, ApiError> {
    let invalid = |place: String| {
        unusable(format!("{} is not a valid kubeconfig, at {place}", path.display()))
    };
    let options = serde_saphyr::options! { duplicate_keys: LastWins };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            invalid(format!("line {}", error.location().map_or(1, |place| place.line())))
        })?;
    let typed = |mut document| {
        tidy(&mut document, path.parent().unwrap_or(Path::new("")));
        serde_path_to_error::deserialize(document)
            .map_err(|error| invalid(error.path().to_string()))
    };
    documents.into_iter().map(typed).collect()
}

/// Makes kube read the file as Go does: `null` and an empty string mean no value, and base64 may be
/// wrapped.
fn tidy(value: &mut Value, folder: &Path) {
    value.as_array_mut().into_iter().flatten().for_each(|item| tidy(item, folder));
    let Some(fields) = value.as_object_mut() else { return };
    fields.retain(|key, value| !value.is_null() && (*value != "" || key == "name"));
    for (key, value) in fields.iter_mut().filter(|(key, _)| *key != "extensions") {
        match &mut *value {
            Value::String(text) if key.ends_with("-data") => text.retain(|c| !c.is_whitespace()),
            Value::String(text)
                if PATHS.contains(&key.as_str())
                    || key == "command" && text.contains(is_separator) =>
            {
                *text = folder.join(&text).to_string_lossy().into();
            }
            value => tidy(value, folder),
        }
        // `kubectl config set-context` may leave it out, and kube demands it.
        if key == "context"
            && let Some(context) = value.as_object_mut()
        {
            context.entry("cluster").or_insert("".into());
        }
    }
}

fn listed() -> Vec<PathBuf> {
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

fn config(file: Kubeconfig, context: Option<&str>) -> Result<Config, ApiError> {
    let name = context.or(file.current_context.as_deref());
    let name = name.ok_or_else(|| {
        unusable("the kubeconfig has no current-context, and no --context was given".into())
    })?;
    let context = file
        .contexts
        .iter()
        .find(|named| named.name == name)
        .and_then(|named| named.context.as_ref());
    let context =
        context.ok_or_else(|| unusable(format!("the kubeconfig has no context {name:?}")))?;
    let cluster = file
        .clusters
        .iter()
        .find(|named| named.name == context.cluster)
        .and_then(|named| named.cluster.as_ref());
    let cluster = cluster
        .ok_or_else(|| unusable(format!("the kubeconfig has no cluster {:?}", context.cluster)))?
        .clone();
    let user = file.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
    let mut user = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();

    let given = cluster.server.as_deref().unwrap_or_default();
    let has_scheme = given.contains("://");
    let server = if has_scheme { given.into() } else { format!("http://{given}") };
    let url = server
        .parse::<http::Uri>()
        .ok()
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let url = url.ok_or_else(|| {
        unusable(format!("the server of the context {name:?} is not a URL like https://host:6443"))
    })?;
    // Credentials never leave this machine in the clear.
    if url.scheme_str() == Some("http")
        && !(has_scheme
            && url.host().is_some_and(|host| is_loopback(host.trim_matches(['[', ']']))))
    {
        let AuthInfo { impersonate, impersonate_groups, .. } = user;
        user = AuthInfo { impersonate, impersonate_groups, ..AuthInfo::default() };
    }
    let for_exec = ExecAuthCluster::try_from(&cluster).map_err(|error| no_cluster(&error))?;
    let ca = for_exec.certificate_authority_data.as_deref().map(Bundle::from_ca_bundle).transpose();
    let ca = ca.map_err(|_| {
        unusable(format!(
            "the certificate-authority of the context {name:?} holds no PEM certificate"
        ))
    })?;
    for exec in user.exec.iter_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(for_exec.clone());
    }
    let proxy_url = cluster
        .proxy_url
        .or_else(|| proxy::from_environment(&url, |name| std::env::var(name).ok()));
    let mut config = Config::new(url);
    config.root_cert = ca.map(|bundle| {
        bundle.certificates().iter().map(|certificate| certificate.der.to_vec()).collect()
    });
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.proxy_url = proxy_url.map(|url| proxy::parse(&url)).transpose()?;
    config.tls_server_name = cluster.tls_server_name;
    config.auth_info = user;
    Ok(config)
}

fn unusable(why: String) -> ApiError {
    ApiError::NoCluster(printable(&why).into_owned())
}
