//! Certificates as people hand them over: copied from YAML, saved on Windows, or next to their key.

use base64::Engine;

use super::bundle::blocks;
use super::{Bundle, Certificate, Problem};
use crate::text::{self, GO_BASE64};

pub struct Imported {
    /// DER, in order. Whether each is a sound certificate is for the verifier to say.
    pub certificates: Vec<Vec<u8>>,
    /// What the apiserver would make of these same bytes in a `caBundle`, where that differs.
    pub notes: Vec<String>,
}

/// The error never quotes the input, which may be a private key.
pub fn read(bytes: &[u8]) -> Result<Imported, String> {
    let readable = blocks(bytes);
    let has_plain_pem = !readable.is_empty();
    if let Some(der) = read_der(bytes) {
        return if has_plain_pem { Err(MIXED_FORMATS.into()) } else { Ok(der) };
    }
    // PEM is ASCII, so the encoding of the comments around it does not matter.
    let (text, _) = text::decode(bytes);
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    if has_plain_pem || text.contains("-----BEGIN ") {
        return read_pem(bytes, &text, &readable);
    }
    let decoded = decode_base64(&text).ok_or("it is not PEM, DER or base64 of either")?;
    let (inner, _) = text::decode(&decoded);
    let mut imported = if inner.contains("-----BEGIN ") {
        read_pem(&decoded, &inner, &blocks(&decoded))?
    } else {
        read_der(&decoded)
            .ok_or("it is base64, but not of a certificate (or it was encoded twice)")?
    };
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
        parsed.iter().enumerate().find_map(|(at, c)| Some((at + 1, c.as_ref().err()?)))
    {
        if parsed.iter().all(Result::is_err) {
            return Err(Problem::DamagedBundle { why: format!("its certificate {why}") });
        }
        notes.push(format!("its certificate {at} {why}; the apiserver skips it"));
    }
    Ok((Bundle::new(parsed.into_iter().flatten()), notes))
}

fn read_der(bytes: &[u8]) -> Option<Imported> {
    let (mut certificates, mut rest) = (Vec::new(), bytes);
    while let Ok((after, _)) = x509_parser::parse_x509_certificate(rest) {
        certificates.push(rest[..rest.len() - after.len()].to_vec());
        rest = after;
    }
    let notes = vec![refused("is DER, not PEM")];
    (!certificates.is_empty()).then_some(Imported { certificates, notes })
}

/// `readable` holds the blocks that the apiserver finds in `bytes`.
fn read_pem(bytes: &[u8], text: &str, readable: &[Vec<u8>]) -> Result<Imported, String> {
    let body = |rest: &str| decode_body(rest.split_once(END)?.0);
    let bodies: Vec<_> = text.split(BEGIN).skip(1).map(body).collect();
    let damaged = bodies.iter().filter(|body| body.is_none()).count();
    let certificates: Vec<_> = bodies.into_iter().flatten().collect();
    if readable.iter().any(|der| !der.is_empty() && !certificates.contains(der)) {
        return Err(MIXED_FORMATS.into());
    }
    let has_key = text.contains("PRIVATE KEY-----");
    if certificates.is_empty() {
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
        let flaw = flaw(bytes, text);
        notes.push(match readable {
            0 => refused(flaw),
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
    Ok(Imported { certificates, notes })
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

fn refused(flaw: &str) -> String {
    format!("it {flaw}, so the apiserver would refuse it in a caBundle; save it as plain PEM")
}

/// Also takes line breaks written as `\n`, as in a JSON string, and drops PEM headers.
fn decode_body(body: &str) -> Option<Vec<u8>> {
    let body = body.replace("\\r", "").replace("\\n", "\n");
    let lines = body.split(['\r', '\n']).filter(|line| !line.contains(':'));
    let encoded: String = lines.flat_map(str::split_whitespace).collect();
    GO_BASE64.decode(encoded).ok().filter(|der| !der.is_empty())
}

/// A bare value, or a line such as `caBundle: "…"`.
fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let value = text.split_once(':').map_or(text, |(_, value)| value);
    let compact: String = value.split_whitespace().collect();
    GO_BASE64.decode(compact.trim_matches(['"', '\'', ',', '|', '>', '-', '%'])).ok()
}

const MIXED_FORMATS: &str = "it mixes plain PEM with DER or UTF-16; save it all as plain PEM";
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
