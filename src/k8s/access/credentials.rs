//! A kubeconfig user's client certificate and exec plugin.
//!
//! kube would run the plugin three times for each client, and refuses an X.509 v1 certificate.

use std::io::IsTerminal;
use std::process::{Command, Stdio};

use base64::Engine;
use http::HeaderValue;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use super::kuberc;
use crate::k8s::ApiError;
use crate::text::{GO_BASE64, excerpt};
use crate::trust::Identity;

pub struct Credentials {
    pub identity: Option<Identity>,
    plugin: Option<(ExecConfig, Mutex<Issued>)>,
}

/// The `status` of an ExecCredential.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Issued {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

impl Credentials {
    /// Takes out of `user` what kube would handle differently from kubectl, and leaves it the rest.
    pub async fn take_from(user: &mut AuthInfo) -> Result<Self, ApiError> {
        let key_data = user.client_key_data.take().map(|secret| secret.expose_secret().to_owned());
        let certificate = load(
            "client-certificate",
            user.client_certificate_data.take(),
            user.client_certificate.take(),
        )?;
        let mut pair = certificate.zip(load("client-key", key_data, user.client_key.take())?);
        // kube would send a file's last line break too.
        let from_file =
            user.token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        if let Some(text) = from_file.filter(|text| !text.trim().is_empty()) {
            user.token = (text.trim() != text).then(|| text.trim().into());
        }
        user.token.iter().try_for_each(|token| bearer(token.expose_secret()).map(drop))?;
        let has_other = pair.is_some()
            || user.token.is_some()
            || user.token_file.is_some()
            || user.username.is_some();
        let mut plugin = None;
        // It is taken even where it is not needed, so that kube never runs it.
        let exec = user.exec.take();
        if !has_other && let Some(config) = exec {
            let issued = run(config.clone()).await?;
            let both = issued.client_certificate_data.clone().zip(issued.client_key_data.clone());
            pair = both
                .filter(|(certificate, _)| !certificate.is_empty())
                .map(|(certificate, key)| (certificate.into(), key.into()));
            plugin = Some((config, Mutex::new(issued)));
        }
        let identity =
            pair.map(|(certificate, key)| Identity::from_pem(&certificate, &key)).transpose();
        Ok(Self {
            identity: identity
                .map_err(|why| missing(format!("its client certificate cannot be used: {why}")))?,
            plugin,
        })
    }

    /// The plugin runs again only once its token has expired.
    pub async fn authorization(&self) -> Result<Option<HeaderValue>, ApiError> {
        let Some((config, issued)) = &self.plugin else { return Ok(None) };
        let mut issued = issued.lock().await;
        if issued.token.is_some()
            && issued.expiration_timestamp.is_some_and(|expiry| expiry <= Timestamp::now())
        {
            *issued = run(config.clone()).await?;
        }
        issued.token.as_deref().filter(|token| !token.is_empty()).map(bearer).transpose()
    }

    /// Marks the token as expired after a 401, as kubectl does, so that the next call logs in
    /// again. A token that has been renewed since is left alone.
    pub async fn expire(&self, refused: &HeaderValue) {
        let Some((_, issued)) = &self.plugin else { return };
        let mut issued = issued.lock().await;
        if issued
            .token
            .as_deref()
            .is_some_and(|token| bearer(token).is_ok_and(|header| header == refused))
        {
            issued.expiration_timestamp = Some(Timestamp::MIN);
        }
    }
}

fn load(
    key: &str,
    data: Option<String>,
    path: Option<String>,
) -> Result<Option<Vec<u8>>, ApiError> {
    let decoded = data.map(|data| {
        GO_BASE64.decode(data).map_err(|_| missing(format!("{key}-data is not base64")))
    });
    let read = |path| {
        std::fs::read(&path).map_err(|error| missing(format!("{key}: cannot read {path}: {error}")))
    };
    decoded.or_else(|| path.map(read)).transpose()
}

fn bearer(token: &str) -> Result<HeaderValue, ApiError> {
    let header = HeaderValue::try_from(format!("Bearer {token}"));
    let mut header = header
        .map_err(|_| missing("its token holds a line break or a control character".into()))?;
    header.set_sensitive(true);
    Ok(header)
}

async fn run(config: ExecConfig) -> Result<Issued, ApiError> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: Issued,
    }
    let program = config.command.clone().unwrap_or_default();
    kuberc::check(program.as_ref())
        .map_err(|why| missing(format!("the exec plugin {program} {why}")))?;
    let interactive = config.interactive_mode != Some(ExecInteractiveMode::Never)
        && std::io::stdin().is_terminal();
    let mut info = json!({"apiVersion": config.api_version, "kind": "ExecCredential", "spec": {"interactive": interactive}});
    if let Some(cluster) = &config.cluster {
        info["spec"]["cluster"] = json!(cluster);
    }
    let variables = config.env.iter().flatten().filter_map(|variable| {
        Some((variable.get("name")?, variable.get("value").map_or("", String::as_str)))
    });
    // On Windows, Go also finds `aws.cmd` for `aws`, and Rust only `aws.exe`.
    let mut command = Command::new(which::which(&program).unwrap_or(program.clone().into()));
    command
        .args(config.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", info.to_string());
    command
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(Stdio::inherit());
    let output = tokio::task::spawn_blocking(move || command.output())
        .await
        .map_err(std::io::Error::other)
        .flatten();
    let hint = config.install_hint.as_deref().unwrap_or("install it, or correct the kubeconfig");
    // No error quotes its output, which may hold a token.
    let why = match output {
        Err(error) => format!("cannot be run: {error}; {}", hint.trim()),
        Ok(output) if !output.status.success() => {
            format!("ended with {}; log in again", output.status)
        }
        Ok(output) => match serde_saphyr::from_slice::<serde_json::Value>(&output.stdout)
            .map(serde_json::from_value)
        {
            Ok(Ok(ExecCredential { status })) => return Ok(status),
            _ => "printed no ExecCredential; run it by hand to see why".into(),
        },
    };
    Err(missing(format!("the exec plugin {program} {why}")))
}

fn missing(why: String) -> ApiError {
    ApiError::NoCredentials(excerpt(&why, 500))
}
