//! Certificates as people hand them over: copied from YAML, saved on Windows, or next to their key.

use base64::Engine;
use itertools::Itertools;

use super::bundle::blocks;
use super::{Bundle, Certificate, Problem};
use crate::text::{self, GO_BASE64};

pub struct Imported {
    /// DER, in order. Whether each is a sound certificate is for the verifier to say.
    pub certificates: Vec<Vec<u8>>,
    /// Where the apiserver would read these same bytes differently in a `caBundle`.
    pub notes: Vec<String>,
}

/// The error never quotes the input, which may be a private key.
pub fn read(bytes: &[u8]) -> Result<Imported, String> {
    // PEM is ASCII, so the encoding of the comments around it does not matter.
    let (text, _) = text::decode(bytes);
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    if let Some(imported) = read_pem_or_der(bytes)? {
        return Ok(imported);
    }
    let decoded = decode_base64(&text).ok_or("it is not PEM, DER or base64 of either")?;
    let mut imported = read_pem_or_der(&decoded)?
        .ok_or("it is base64, but not of a certificate (or it was encoded twice)")?;
    let note = "it is base64, as YAML and JSON show a caBundle; paste it there as it is, since the apiserver would refuse it if it were encoded again";
    imported.notes.insert(0, note.into());
    Ok(imported)
}

/// Reads a file of trusted certificates, with notes on what the apiserver would not read.
pub fn bundle(bytes: &[u8]) -> Result<(Bundle, Vec<String>), Problem> {
    if bytes.trim_ascii().is_empty() {
        return Err(Problem::EmptyBundle);
    }
    let Imported { certificates, mut notes } =
        read(bytes).map_err(|why| Problem::DamagedBundle { why })?;
    let parsed: Vec<_> = certificates.iter().map(|der| Certificate::parse(der)).collect();
    if let Some((at, why)) =
        parsed.iter().enumerate().find_map(|(at, result)| Some((at + 1, result.as_ref().err()?)))
    {
        if parsed.iter().all(Result::is_err) {
            return Err(Problem::DamagedBundle { why: format!("its certificate {why}") });
        }
        notes.push(format!("its certificate {at} {why}; the apiserver skips it"));
    }
    Ok((Bundle::new(parsed.into_iter().flatten()), notes))
}

/// Returns `None` where the bytes are neither.
fn read_pem_or_der(bytes: &[u8]) -> Result<Option<Imported>, String> {
    let (text, _) = text::decode(bytes);
    let nonempty_blocks =
        |pem| Vec::from_iter(blocks(pem).into_iter().filter(|der| !der.is_empty()));
    let tidy_text = tidied(&text);
    let from_pem = nonempty_blocks(tidy_text.as_bytes());
    let damaged = text.matches(BEGIN).count().saturating_sub(from_pem.len());
    let mut certificates = der_certificates(bytes);
    let is_der = !certificates.is_empty();
    certificates.extend(from_pem);
    // The apiserver reads the bytes as they are, and whatever it would trust must be read here too.
    let readable = nonempty_blocks(bytes);
    for der in &readable {
        if !certificates.contains(der) {
            certificates.push(der.clone());
        }
    }

    let has_key = text.contains("PRIVATE KEY-----");
    if certificates.is_empty() {
        if !text.contains("-----BEGIN ") {
            return Ok(None);
        }
        return Err(match (damaged, has_key) {
            (1.., _) => "its PEM certificate is cut short, or is not base64",
            (0, true) => "it holds a private key, but no certificate",
            (0, false) => "it holds PEM, but no CERTIFICATE block",
        }
        .into());
    }

    let mut notes = Vec::new();
    let readable = readable.len();
    if readable < certificates.len() {
        let flaw = if is_der { "is DER, not PEM" } else { flaw(bytes, &text) };
        notes.push(match readable {
            0 => format!("it {flaw}, so the apiserver would refuse it in a caBundle; save it as plain PEM"),
            _ => format!("it {flaw}, so in a caBundle the apiserver would skip {} of its certificates; save it as plain PEM", certificates.len() - readable),
        });
    }
    if damaged > 0 {
        notes.push(format!(
            "{damaged} of its PEM blocks cannot be decoded; the apiserver skips those"
        ));
    }
    if has_key {
        notes.push(
            "it also holds a private key, which was ignored; never put that in a caBundle".into(),
        );
    }
    Ok(Some(Imported { certificates, notes }))
}

fn der_certificates(mut rest: &[u8]) -> Vec<Vec<u8>> {
    let mut certificates = Vec::new();
    while let Ok((after, _)) = x509_parser::parse_x509_certificate(rest) {
        certificates.push(rest[..rest.len() - after.len()].to_vec());
        rest = after;
    }
    certificates
}

fn flaw(bytes: &[u8], text: &str) -> &'static str {
    if !bytes.starts_with(&text.as_bytes()[..text.len().min(3)]) {
        "starts with a byte order mark (BOM)"
    } else if text.contains('\r') && !text.contains('\n') {
        "has CR-only line ends"
    } else if text.lines().any(|line| line.starts_with([' ', '\t']) && line.trim() == BEGIN) {
        "is indented"
    } else {
        "has PEM headers, or other text on the line of a PEM marker"
    }
}

/// Rewrites pasted PEM in the form that Go reads: no indentation, no headers, and each marker on a
/// line of its own. Line breaks may be written as `\n`, as in a JSON string.
fn tidied(text: &str) -> String {
    let text = text.replace("\\r", "").replace("\\n", "\n");
    let text = text.replace(BEGIN, &format!("\n{BEGIN}\n")).replace(END, &format!("\n{END}\n"));
    text.split(['\r', '\n']).map(str::trim).filter(|line| !line.contains(':')).join("\n")
}

/// A bare value, or a line such as `caBundle: "…"`.
fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let value = text.split_once(':').map_or(text, |(_, value)| value);
    let compact: String = value.split_whitespace().collect();
    GO_BASE64.decode(compact.trim_matches(['"', '\'', ',', '|', '>', '-', '%'])).ok()
}

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
