//! `check`: judges a certificate chain as the apiserver would.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::net::TcpStream;

use super::CommandResult;
use super::output::{Format, labelled, read_input, say, say_json};
use crate::backend::handshake;
use crate::model::ClientConfig;
use crate::model::documents::Reader;
use crate::text::decode;
use crate::trust::{
    Assessment, Bundle, Explanation, Purpose, Summary, TrustStatus, assess, import,
};

/// Say whether the apiserver would trust a certificate, and if not why (exit 0 trusted, 1 not)
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("chain").required(true))]
pub struct Args {
    /// The caBundle, as PEM, base64 or DER, or an object that holds it; - for standard input
    #[arg(long, value_name = "FILE")]
    ca_bundle: PathBuf,
    /// The name that the apiserver asks for: SERVICE.NAMESPACE.svc, or the URL's host
    #[arg(long, value_name = "HOST", value_parser = host)]
    name: String,
    /// A file with the serving certificate, then any intermediates
    #[arg(long, value_name = "FILE", group = "chain")]
    cert: Option<PathBuf>,
    /// A running server, to check what it really serves
    #[arg(long, value_name = "HOST:PORT", group = "chain")]
    connect: Option<String>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

const EXAMPLES: &str = "\
Examples:
  webhook-guard check --ca-bundle ca.crt --name hook.system.svc --cert tls.crt
  kubectl get validatingwebhookconfiguration NAME -o jsonpath='{.webhooks[0].clientConfig.caBundle}' |
      webhook-guard check --ca-bundle - --name hook.system.svc --connect 127.0.0.1:8443";

#[derive(Serialize)]
struct Report {
    name: String,
    #[serde(flatten)]
    trust: TrustStatus,
    /// Where the apiserver would read the bundle's file differently.
    notes: Vec<String>,
}

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub async fn run(args: Args) -> CommandResult {
    let bundle_file = args.ca_bundle.display();
    let (bundle, notes) =
        import::bundle(&read(&args.ca_bundle, &["caBundle", "ca.crt"], &args.name)?)
            .map_err(|problem| format!("{bundle_file}: {problem}"))?;
    let assessment = match (&args.cert, &args.connect) {
        (Some(path), _) => {
            let chain = import::read(&read(path, &["tls.crt"], &args.name)?)
                .map_err(|why| format!("{}: {why}; give the certificate as PEM", path.display()))?;
            let purpose = Purpose::Server { name: &args.name };
            assess(&chain.certificates, &bundle, purpose, Timestamp::now())
        }
        (None, address) => {
            let address = address.as_deref().unwrap_or_default();
            let fetched =
                tokio::time::timeout(CONNECT_LIMIT, fetch(address, &args.name, &bundle)).await;
            fetched.unwrap_or_else(|_| Err(format!("no handshake within {CONNECT_LIMIT:?}"))).map_err(|why| {
                format!("{address}: {why}; give the HOST:PORT of a TLS server that this machine can reach, through `kubectl port-forward` if need be")
            })?
        }
    };
    let report = Report { name: args.name, trust: (&assessment).into(), notes };
    match args.output {
        Format::Json => say_json(&report)?,
        Format::Text => say(&report.text()),
    }
    Ok(assessment.problem.is_none())
}

/// The file's bytes. If the file holds Kubernetes objects, the value of the relevant field instead.
fn read(path: &Path, keys: &[&str], host: &str) -> Result<Vec<u8>, String> {
    let bytes = read_input(path)?;
    let documents = Reader::default().documents(&decode(&bytes).0).into_iter().flatten();
    let objects = Vec::from_iter(
        documents.map(|(_, document)| document).filter(|document| document.get("kind").is_some()),
    );
    let mut found = Vec::new();
    objects.iter().for_each(|object| find(object, keys, host, &mut found));
    let is_any_named = found.iter().any(|(_, is_named)| *is_named);
    let values = BTreeSet::from_iter(
        found.into_iter().filter(|(_, is_named)| *is_named == is_any_named).map(|(text, _)| text),
    );
    let why = match Vec::from_iter(values)[..] {
        [value] => return Ok(value.into()),
        [] if objects.is_empty() || decode(&bytes).0.contains("-----BEGIN CERTIFICATE") => {
            return Ok(bytes);
        }
        [] => format!("it has no {}", keys.join(" or ")),
        _ => format!("it has several values of {} for {host}; give the one that is meant", keys[0]),
    };
    Err(format!("{}: this is a whole Kubernetes object, and {why}", path.display()))
}

/// Each value of one of `keys`, with whether it is beside an address that names `host`.
fn find<'a>(value: &'a Value, keys: &[&str], host: &str, found: &mut Vec<(&'a str, bool)>) {
    if let Some(text) = keys.iter().find_map(|key| value.get(key)?.as_str()) {
        let destination =
            ClientConfig::deserialize(value).ok().and_then(|config| config.destination().ok());
        found.push((text, destination.is_some_and(|destination| destination.host == host)));
    }
    let members = value.as_object().into_iter().flat_map(|object| object.values());
    for child in members.chain(value.as_array().into_iter().flatten()) {
        find(child, keys, host, found);
    }
}

async fn fetch(address: &str, name: &str, bundle: &Bundle) -> Result<Assessment, String> {
    let stream =
        TcpStream::connect(address).await.map_err(|error| format!("cannot connect: {error}"))?;
    match handshake(stream, name, bundle, None, &[b"http/1.1", b"h2"]).await {
        (Err(failure), None) => Err(failure.to_string()),
        // The handshake may fail over a client certificate after the server has already shown its
        // own.
        (_, assessment) => assessment.ok_or_else(|| "it showed no certificate".into()),
    }
}

impl Report {
    fn text(&self) -> String {
        let Self { name, trust, notes } = self;
        let mut lines = vec!["Chain:".to_owned()];
        for (at, certificate) in trust.chain.iter().enumerate() {
            let Summary { subject, issuer, names, not_before, not_after, .. } = certificate;
            lines.push(labelled(&format!("{:>3}. ", at + 1), subject));
            lines.push(labelled("     issuer   ", issuer));
            lines
                .extend((!names.is_empty()).then(|| labelled("     names    ", &names.join(", "))));
            lines.push(format!("     valid    {not_before} to {not_after}"));
            lines.push(format!("     SHA-256  {}", certificate.fingerprint));
        }
        if let Some(Explanation { code, cause, cure, .. }) = &trust.problem {
            lines.push(format!("\nVerdict: NOT trusted for {name} ({code})"));
            lines.extend([labelled("Cause:   ", cause), labelled("Cure:    ", cure)]);
        } else {
            let expires = trust.expires.unwrap_or_default();
            lines.push(format!("\nVerdict: trusted for {name}, until {expires}"));
        }
        let note = |note| labelled("Note:    ", &format!("The bundle's file: {note}."));
        lines.extend(notes.iter().map(note));
        lines.join("\n")
    }
}

fn host(text: &str) -> Result<String, &'static str> {
    let host = text.trim_matches(['[', ']']);
    rustls::pki_types::ServerName::try_from(host)
        .map(|_| host.to_owned())
        .map_err(|_| "give a host name or an IP address, without a scheme or a port")
}
