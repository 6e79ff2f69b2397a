//! Chooses the crypto provider's routine for a key and an algorithm. No arithmetic happens here.

use aws_lc_rs::signature::{self as provider, UnparsedPublicKey, VerificationAlgorithm};
use rustls::SignatureScheme;
use x509_parser::prelude::{AlgorithmIdentifier, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey as ParsedKey;
use x509_parser::signature_algorithm::RsaSsaPssParams;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PublicKey {
    kind: KeyKind,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum KeyKind {
    Rsa { bits: usize },
    P224,
    P256,
    P384,
    P521,
    Ed25519,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    RsaPkcs1(Hash),
    RsaPss(Hash),
    Ecdsa(Hash),
    Ed25519,
    /// Go refuses it too.
    Refused(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unverified {
    Mismatch,
    Refused(&'static str),
    /// Go could check this, and the provider cannot.
    Unsupported(&'static str),
}

impl PublicKey {
    pub fn of(info: &SubjectPublicKeyInfo<'_>) -> Self {
        let curve = info
            .algorithm
            .parameters()
            .and_then(|parameters| Some(parameters.as_oid().ok()?.to_id_string()));
        let algorithm = info.algorithm.algorithm.to_id_string();
        let kind = match (algorithm.as_str(), curve.as_deref(), info.parsed()) {
            ("1.2.840.113549.1.1.1", _, Ok(ParsedKey::RSA(key))) => {
                let zeros = key.modulus.iter().take_while(|byte| **byte == 0).count();
                let spare = key.modulus.get(zeros).map_or(0, |byte| byte.leading_zeros() as usize);
                KeyKind::Rsa { bits: (key.modulus.len() - zeros) * 8 - spare }
            }
            ("1.2.840.10045.2.1", Some("1.3.132.0.33"), _) => KeyKind::P224,
            ("1.2.840.10045.2.1", Some("1.2.840.10045.3.1.7"), _) => KeyKind::P256,
            ("1.2.840.10045.2.1", Some("1.3.132.0.34"), _) => KeyKind::P384,
            ("1.2.840.10045.2.1", Some("1.3.132.0.35"), _) => KeyKind::P521,
            ("1.3.101.112", ..) => KeyKind::Ed25519,
            _ => KeyKind::Other,
        };
        Self { kind, bytes: info.subject_public_key.data.to_vec() }
    }

    pub fn verify(
        &self,
        algorithm: Algorithm,
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), Unverified> {
        let key = UnparsedPublicKey::new(routine(self.kind, algorithm)?, &self.bytes);
        key.verify(message, signature).map_err(|_| Unverified::Mismatch)
    }

    /// Why a server cannot prove in a TLS handshake that it holds this key.
    pub fn unfit_for_handshake(&self) -> Option<Unverified> {
        match self.kind {
            KeyKind::Rsa { .. } => routine(self.kind, Algorithm::RsaPss(Hash::Sha256)).err(),
            KeyKind::P224 | KeyKind::Other => {
                Some(Unverified::Refused("a kind of key that TLS does not use"))
            }
            _ => None,
        }
    }
}

impl Algorithm {
    pub fn of(identifier: &AlgorithmIdentifier<'_>) -> Self {
        match identifier.algorithm.to_id_string().as_str() {
            "1.2.840.113549.1.1.11" => Self::RsaPkcs1(Hash::Sha256),
            "1.2.840.113549.1.1.12" => Self::RsaPkcs1(Hash::Sha384),
            "1.2.840.113549.1.1.13" => Self::RsaPkcs1(Hash::Sha512),
            "1.2.840.113549.1.1.10" => {
                Self::pss(identifier).unwrap_or(Self::Refused("unusual RSA-PSS parameters"))
            }
            "1.2.840.10045.4.3.2" => Self::Ecdsa(Hash::Sha256),
            "1.2.840.10045.4.3.3" => Self::Ecdsa(Hash::Sha384),
            "1.2.840.10045.4.3.4" => Self::Ecdsa(Hash::Sha512),
            "1.3.101.112" => Self::Ed25519,
            "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" => {
                Self::Refused("SHA-1")
            }
            "1.2.840.113549.1.1.4" => Self::Refused("MD5"),
            _ => Self::Refused("an algorithm that Go does not know"),
        }
    }

    /// Go takes PSS only with a salt as long as the hash.
    fn pss(identifier: &AlgorithmIdentifier<'_>) -> Option<Self> {
        let parameters = RsaSsaPssParams::try_from(identifier.parameters()?).ok()?;
        match (parameters.hash_algorithm_oid().to_id_string().as_str(), parameters.salt_length()) {
            ("2.16.840.1.101.3.4.2.1", 32) => Some(Self::RsaPss(Hash::Sha256)),
            ("2.16.840.1.101.3.4.2.2", 48) => Some(Self::RsaPss(Hash::Sha384)),
            ("2.16.840.1.101.3.4.2.3", 64) => Some(Self::RsaPss(Hash::Sha512)),
            _ => None,
        }
    }
}

pub(super) const HANDSHAKE_SCHEMES: [(SignatureScheme, Algorithm); 10] = [
    (SignatureScheme::ECDSA_NISTP256_SHA256, Algorithm::Ecdsa(Hash::Sha256)),
    (SignatureScheme::ECDSA_NISTP384_SHA384, Algorithm::Ecdsa(Hash::Sha384)),
    (SignatureScheme::ECDSA_NISTP521_SHA512, Algorithm::Ecdsa(Hash::Sha512)),
    (SignatureScheme::ED25519, Algorithm::Ed25519),
    (SignatureScheme::RSA_PSS_SHA256, Algorithm::RsaPss(Hash::Sha256)),
    (SignatureScheme::RSA_PSS_SHA384, Algorithm::RsaPss(Hash::Sha384)),
    (SignatureScheme::RSA_PSS_SHA512, Algorithm::RsaPss(Hash::Sha512)),
    (SignatureScheme::RSA_PKCS1_SHA256, Algorithm::RsaPkcs1(Hash::Sha256)),
    (SignatureScheme::RSA_PKCS1_SHA384, Algorithm::RsaPkcs1(Hash::Sha384)),
    (SignatureScheme::RSA_PKCS1_SHA512, Algorithm::RsaPkcs1(Hash::Sha512)),
];

fn routine(
    key: KeyKind,
    algorithm: Algorithm,
) -> Result<&'static dyn VerificationAlgorithm, Unverified> {
    use Algorithm::{Ecdsa, RsaPkcs1, RsaPss};
    use Hash::{Sha256, Sha384, Sha512};
    use KeyKind::{P224, P256, P384, P521, Rsa};
    Ok(match (key, algorithm) {
        (_, Algorithm::Refused(what)) => return Err(Unverified::Refused(what)),
        (Rsa { bits: ..1024 }, RsaPkcs1(_) | RsaPss(_)) => {
            return Err(Unverified::Refused("an RSA key under 1024 bits"));
        }
        (Rsa { bits: 8193.. }, RsaPkcs1(_) | RsaPss(_)) => {
            return Err(Unverified::Unsupported("an RSA key over 8192 bits"));
        }
        (Rsa { .. }, RsaPkcs1(Sha256)) => &provider::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
        (Rsa { .. }, RsaPkcs1(Sha512)) => &provider::RSA_PKCS1_1024_8192_SHA512_FOR_LEGACY_USE_ONLY,
        (Rsa { bits: ..2048 }, RsaPkcs1(_) | RsaPss(_)) => {
            return Err(Unverified::Unsupported("an RSA key under 2048 bits"));
        }
        (Rsa { .. }, RsaPkcs1(Sha384)) => &provider::RSA_PKCS1_2048_8192_SHA384,
        (Rsa { .. }, RsaPss(Sha256)) => &provider::RSA_PSS_2048_8192_SHA256,
        (Rsa { .. }, RsaPss(Sha384)) => &provider::RSA_PSS_2048_8192_SHA384,
        (Rsa { .. }, RsaPss(Sha512)) => &provider::RSA_PSS_2048_8192_SHA512,
        (P224, Ecdsa(_)) => return Err(Unverified::Unsupported("a P-224 key")),
        (P256, Ecdsa(Sha256)) => &provider::ECDSA_P256_SHA256_ASN1,
        (P256, Ecdsa(Sha384)) => &provider::ECDSA_P256_SHA384_ASN1,
        (P256, Ecdsa(Sha512)) => &provider::ECDSA_P256_SHA512_ASN1,
        (P384, Ecdsa(Sha256)) => &provider::ECDSA_P384_SHA256_ASN1,
        (P384, Ecdsa(Sha384)) => &provider::ECDSA_P384_SHA384_ASN1,
        (P384, Ecdsa(Sha512)) => &provider::ECDSA_P384_SHA512_ASN1,
        (P521, Ecdsa(Sha256)) => &provider::ECDSA_P521_SHA256_ASN1,
        (P521, Ecdsa(Sha384)) => &provider::ECDSA_P521_SHA384_ASN1,
        (P521, Ecdsa(Sha512)) => &provider::ECDSA_P521_SHA512_ASN1,
        (KeyKind::Ed25519, Algorithm::Ed25519) => &provider::ED25519,
        (KeyKind::Other, _) => {
            return Err(Unverified::Refused("a kind of key that Go does not know"));
        }
        _ => return Err(Unverified::Mismatch),
    })
}
