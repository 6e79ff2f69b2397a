//! Certificates, made when a test runs.

use std::ops::Range;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use webhook_guard::trust::mint::Authority;
pub use webhook_guard::trust::mint::Issued;

#[derive(Clone)]
pub struct Ca(pub Authority);

impl Ca {
    pub fn new(name: &str) -> Self {
        Self::valid(name, days(-1, 365))
    }

    pub fn valid(name: &str, validity: Range<Timestamp>) -> Self {
        Self(Authority::new(name, validity).unwrap())
    }

    pub fn issue(&self, names: &[&str]) -> Issued {
        self.0.issue(names, days(-1, 90)).unwrap()
    }

    pub fn loopback(&self) -> Issued {
        self.issue(&["127.0.0.1", "localhost"])
    }

    pub fn client(&self, common_name: &str) -> Issued {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, common_name);
        params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ClientAuth];
        let issuer = rcgen::Issuer::from_ca_cert_pem(
            &self.pem(),
            rcgen::KeyPair::from_pem(&self.0.key_pem).unwrap(),
        )
        .unwrap();
        Issued {
            certificate: params.signed_by(&key, &issuer).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn pem(&self) -> String {
        self.0.certificate.pem()
    }

    /// As a `caBundle` holds it.
    pub fn base64(&self) -> String {
        base64(self.pem())
    }
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// From and until so many days from now.
pub fn days(from: i32, until: i32) -> Range<Timestamp> {
    let at = |days: i32| {
        let distance = Duration::from_secs(86_400) * days.unsigned_abs();
        if days < 0 { Timestamp::now() - distance } else { Timestamp::now() + distance }
    };
    at(from)..at(until)
}
