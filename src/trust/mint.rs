//! Makes a CA, and serving certificates under it.

use std::ops::Range;

use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use time::OffsetDateTime;

use super::{Certificate, Identity};

#[derive(Clone, PartialEq)]
pub struct Authority {
    pub certificate: Certificate,
    pub key_pem: String,
}

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot make a certificate: {0}")]
pub struct MintError(String);

impl Authority {
    pub fn new(name: &str, validity: Range<Timestamp>) -> Result<Self, MintError> {
        let key = KeyPair::generate()?;
        let mut params = params(name, &[], validity)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = Certificate::parse(params.self_signed(&key)?.der())
            .map_err(|why| MintError(why.into()))?;
        Ok(Self { certificate, key_pem: key.serialize_pem() })
    }

    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Option<Self> {
        let identity = Identity::from_pem(certificate, key).ok()?;
        Some(Self {
            certificate: identity.leaf().clone(),
            key_pem: String::from_utf8(key.to_vec()).ok()?,
        })
    }

    pub fn validity(&self) -> Range<Timestamp> {
        self.certificate.not_before..self.certificate.not_after
    }

    pub fn issue(&self, names: &[&str], validity: Range<Timestamp>) -> Result<Issued, MintError> {
        let issuer = Issuer::from_ca_cert_der(
            &self.certificate.der.as_slice().into(),
            KeyPair::from_pem(&self.key_pem)?,
        )?;
        let key = KeyPair::generate()?;
        let mut params = params(names.first().copied().unwrap_or_default(), names, validity)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        Ok(Issued { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }
}

impl Issued {
    pub fn identity(&self) -> Result<Identity, MintError> {
        Identity::from_pem(self.certificate.as_bytes(), self.key.as_bytes())
            .map_err(|why| MintError(why.to_string()))
    }
}

fn params(
    common_name: &str,
    names: &[&str],
    validity: Range<Timestamp>,
) -> Result<CertificateParams, MintError> {
    let time = |at: Timestamp| {
        OffsetDateTime::from_unix_timestamp(at.as_second())
            .map_err(|error| MintError(error.to_string()))
    };
    let mut params =
        CertificateParams::new(names.iter().map(|name| (*name).to_owned()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = time(validity.start)?;
    params.not_after = time(validity.end)?;
    Ok(params)
}

impl From<rcgen::Error> for MintError {
    fn from(error: rcgen::Error) -> Self {
        Self(error.to_string())
    }
}
