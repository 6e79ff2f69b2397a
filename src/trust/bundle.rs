//! A `caBundle`, read as the apiserver reads it.

use std::sync::{Arc, LazyLock};

use base64::Engine;
use itertools::Itertools;

use super::{Certificate, Problem};
use crate::text::GO_BASE64;

/// The certificates that a client trusts. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle(Arc<[Certificate]>);

impl Bundle {
    pub fn new(certificates: impl IntoIterator<Item = Certificate>) -> Self {
        Self(certificates.into_iter().unique_by(|certificate| certificate.der.clone()).collect())
    }

    /// Go skips each block that it cannot read, and one good certificate is enough.
    pub fn from_ca_bundle(pem: &[u8]) -> Result<Self, Problem> {
        let parsed: Vec<_> = blocks(pem).iter().map(|der| Certificate::parse(der)).collect();
        let why = parsed.iter().find_map(|result| result.as_ref().err().copied());
        let bundle = Self::new(parsed.into_iter().flatten());
        match why {
            _ if !bundle.0.is_empty() => Ok(bundle),
            _ if pem.trim_ascii().is_empty() => Err(Problem::EmptyBundle),
            Some(why) => Err(Problem::DamagedBundle { why: format!("its certificate {why}") }),
            None => Err(Problem::DamagedBundle {
                why: "it holds no well-formed PEM certificate".into(),
            }),
        }
    }

    /// This host's public CAs, read once, or Mozilla's where it has none, as in the scratch image.
    pub fn public() -> Self {
        static PUBLIC: LazyLock<Bundle> = LazyLock::new(|| {
            let native = rustls_native_certs::load_native_certs().certs;
            let roots =
                if native.is_empty() { webpki_root_certs::TLS_SERVER_ROOT_CERTS } else { &native };
            Bundle::new(roots.iter().filter_map(|der| Certificate::parse(der).ok()))
        });
        PUBLIC.clone()
    }

    pub fn certificates(&self) -> &[Certificate] {
        &self.0
    }

    pub fn pem(&self) -> String {
        self.0.iter().map(Certificate::pem).collect()
    }
}

/// The CERTIFICATE blocks that Go's encoding/pem finds: each marker alone on its line and not
/// indented, and no headers.
pub(super) fn blocks(pem: &[u8]) -> Vec<Vec<u8>> {
    let mut blocks = Vec::new();
    let mut open: Option<Vec<u8>> = None;
    for line in pem.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end) {
        if line.starts_with(b"-----") {
            if line == b"-----END CERTIFICATE-----"
                && let Some(body) = &open
            {
                blocks.extend(GO_BASE64.decode(body).ok());
            }
            open = (line == b"-----BEGIN CERTIFICATE-----").then(Vec::new);
        } else if let Some(body) = &mut open {
            body.extend(line.iter().filter(|byte| !b" \t\r".contains(byte)));
        }
    }
    blocks
}
