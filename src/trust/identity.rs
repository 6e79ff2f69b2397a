//! A certificate chain with the key that fits it.

use std::fmt;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::provider::provider;
use super::{Certificate, import};
use crate::text;

/// Cheap to clone.
#[derive(Clone)]
pub struct Identity {
    pub(super) certified: Arc<CertifiedKey>,
    leaf: Arc<Certificate>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error(
        "the certificate file is unusable: {0}; give the certificate and any intermediates as PEM"
    )]
    Chain(String),
    #[error(
        "the key file holds no private key; give an unencrypted PEM key (PKCS#8, PKCS#1 or SEC1)"
    )]
    NoKey,
    #[error(
        "the key is of a kind that the guard cannot sign with; use RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519"
    )]
    KeyKind,
    #[error(
        "the key does not match the certificate; give the key that it was issued for, and put that certificate first in its file"
    )]
    Mismatch,
}

impl Unusable {
    pub fn is_about_the_key(&self) -> bool {
        !matches!(self, Self::Chain(_))
    }
}

impl Identity {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, Unusable> {
        let imported = import::read(chain).map_err(Unusable::Chain)?;
        // A chain that is still being written would lack its intermediates.
        let (chain_text, _) = text::decode(chain);
        if chain_text.matches("-----BEGIN ").count() != chain_text.matches("-----END ").count() {
            return Err(Unusable::Chain("its last PEM block is cut short".into()));
        }
        let first = imported.certificates.first().map_or(&[][..], Vec::as_slice);
        let leaf = Certificate::parse(first)
            .map_err(|why| Unusable::Chain(format!("its first certificate {why}")))?;

        let key = PrivateKeyDer::from_pem_slice(text::decode(key).0.as_bytes()).ok();
        let key = provider()
            .key_provider
            .load_private_key(key.ok_or(Unusable::NoKey)?)
            .map_err(|_| Unusable::KeyKind)?;
        // rustls would check this with webpki, which cannot parse every certificate that Go can.
        let certified_key = x509_parser::parse_x509_certificate(first)
            .map(|(_, leaf)| leaf.tbs_certificate.subject_pki.raw);
        if key.public_key().as_deref() != certified_key.ok() {
            return Err(Unusable::Mismatch);
        }
        let chain = imported.certificates.into_iter().map(CertificateDer::from).collect();
        Ok(Self { certified: Arc::new(CertifiedKey::new(chain, key)), leaf: Arc::new(leaf) })
    }

    pub fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.certified.clone().into())
    }

    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.certified.cert
    }

    pub fn leaf(&self) -> &Certificate {
        &self.leaf
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.chain() == other.chain()
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identity({})", self.leaf.summary())
    }
}
