//! The user's policy on credential plugins, from kubectl's preferences file.
//!
//! kube does not read that file, so it would run a plugin that the user has forbidden.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::text::decode_strictly;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Preference {
    api_version: String,
    credential_plugin_policy: Option<String>,
    credential_plugin_allowlist: Option<Vec<Allowed>>,
}

#[derive(Deserialize)]
struct Allowed {
    /// kubectl 1.35 calls it `name`.
    #[serde(alias = "name")]
    command: PathBuf,
}

/// Checks that the user allows this plugin. The error is worded to follow "the exec plugin X". A
/// file that cannot be read allows nothing.
pub fn check(plugin: &Path) -> Result<(), String> {
    let given = std::env::var_os("KUBERC").filter(|path| !path.is_empty()).map(PathBuf::from);
    let is_off = given.as_deref() == Some(Path::new("off"))
        || std::env::var("KUBECTL_KUBERC").is_ok_and(|gate| gate.eq_ignore_ascii_case("false"));
    if is_off {
        return Ok(());
    }
    let usual = || Some(std::env::home_dir()?.join(".kube").join("kuberc"));
    let Some(path) = given.clone().or_else(usual) else { return Ok(()) };
    let verdict = match std::fs::read(&path) {
        Err(error) if error.kind() == NotFound && given.is_none() => Ok(()),
        Err(error) => Err(format!("cannot be read: {error}; mend it, or set KUBERC=off")),
        Ok(bytes) => check_allowed(&bytes, plugin),
    };
    verdict.map_err(|why| format!("was not run, since {} {why}", path.display()))
}

fn check_allowed(file: &[u8], plugin: &Path) -> Result<(), String> {
    let text = decode_strictly(file).map_err(|why| format!("cannot be read: {why}"))?;
    let documents: Vec<Preference> = serde_saphyr::from_multiple(&text).map_err(|error| {
        format!(
            "is not valid at line {}; mend it",
            error.location().map_or(1, |place| place.line())
        )
    })?;
    // kubectl takes the first document in a version that it knows, which may come after newer ones.
    let is_known = |document: &&Preference| document.api_version.ends_with("/v1beta1");
    let Some(preference) = documents.iter().find(is_known).or(documents.first()) else {
        return Ok(());
    };
    let policy = preference.credential_plugin_policy.as_deref().unwrap_or_default();
    let names_plugin = |allowed: &Allowed| {
        let resolved = which::which(&allowed.command);
        allowed.command == plugin || resolved.is_ok_and(|path| which::which(plugin) == Ok(path))
    };
    match (policy, &preference.credential_plugin_allowlist) {
        ("" | "AllowAll", None) => Ok(()),
        ("Allowlist", Some(list)) if list.iter().any(names_plugin) => Ok(()),
        ("Allowlist", _) => {
            Err("does not have it in credentialPluginAllowlist; add it there".into())
        }
        ("DenyAll", _) => {
            Err("has credentialPluginPolicy: DenyAll; use other credentials, or allow it there"
                .into())
        }
        ("" | "AllowAll", Some(_)) => {
            Err("has a credentialPluginAllowlist; set credentialPluginPolicy: Allowlist".into())
        }
        _ => {
            Err("has an unknown credentialPluginPolicy; write AllowAll, DenyAll or Allowlist"
                .into())
        }
    }
}
