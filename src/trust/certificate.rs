//! A certificate, parsed as strictly as Go's crypto/x509 parses one.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Extension, X509Name};

use super::alt_names::AltNames;
use super::constraints::NameConstraints;
use super::signature::{Algorithm, PublicKey};
use crate::text::excerpt;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub(super) subject: Name,
    pub(super) issuer: Name,
    pub(super) key: PublicKey,
    pub(super) signed: Vec<u8>,
    pub(super) signature: Vec<u8>,
    pub(super) algorithm: Algorithm,
    pub(super) is_v3: bool,
    pub(super) extensions: Extensions,
}

#[derive(Clone, Debug)]
pub(super) struct Name {
    /// Go matches issuers to subjects byte for byte.
    pub raw: Vec<u8>,
    pub shown: String,
    pub common_name: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Extensions {
    pub alt_names: Option<AltNames>,
    pub is_ca: Option<bool>,
    pub max_path_len: Option<u32>,
    /// Key usage is given, and leaves out signing certificates.
    pub forbids_signing: bool,
    pub usages: Option<Usages>,
    pub constraints: NameConstraints,
    pub key_id: Option<Vec<u8>>,
    pub issuer_key_id: Option<Vec<u8>>,
    pub has_policies: bool,
    pub explicit_policy_after: Option<u32>,
    pub unhandled_critical: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Usages {
    pub server: bool,
    pub client: bool,
}

/// What a person needs in order to tell one certificate from another. Safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub subject: String,
    pub issuer: String,
    /// SHA-256 of the certificate, as `openssl x509 -fingerprint -sha256` prints it.
    pub fingerprint: String,
    /// Its subject key identifier, where it has one.
    pub key_id: Option<String>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub names: Vec<String>,
}

/// cert-manager renews 30 days ahead, and some webhooks renew their own only 15 days ahead.
pub const EXPIRY_WINDOW: Duration = Duration::from_hours(14 * 24);

impl Summary {
    /// When it should have been renewed: `window` before it expires, or later if it is short-lived.
    /// Knative and Tekton renew with a seventh of the life left.
    pub fn renewal_due(&self, window: Duration) -> Timestamp {
        let life = self.not_after.duration_since(self.not_before).unsigned_abs();
        let ahead = if life / 4 >= window { window } else { window.min(life / 10) };
        self.not_after.checked_sub(ahead).unwrap_or(self.not_after)
    }
}

impl Certificate {
    /// The error is worded to follow "the certificate".
    pub fn parse(der: &[u8]) -> Result<Self, &'static str> {
        let Ok(([], parsed)) = X509Certificate::from_der(der) else {
            return Err("is not well-formed DER");
        };
        if parsed.raw_serial().first().is_some_and(|byte| byte & 0x80 != 0) {
            return Err("has a negative serial number, which Kubernetes refuses from 1.32");
        }
        if parsed.version().0 > 2 {
            return Err("has an unknown version");
        }
        if parsed.signature_algorithm != parsed.tbs_certificate.signature {
            return Err("names two different signature algorithms");
        }
        let is_v3 = parsed.version().0 == 2;
        let mut extensions = Extensions::default();
        let mut seen = HashSet::new();
        // Go ignores the extensions of an earlier version.
        let listed = if is_v3 { parsed.extensions() } else { &[] };
        for extension in listed {
            if !seen.insert(&extension.oid) {
                return Err("repeats an extension");
            }
            extensions.take(extension)?;
        }
        // "No expiry" is written as the year 9999, a day beyond what a Timestamp holds.
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        Ok(Self {
            der: der.to_vec(),
            not_before: time(parsed.validity().not_before.timestamp()),
            not_after: time(parsed.validity().not_after.timestamp()),
            subject: Name::of(parsed.subject()),
            issuer: Name::of(parsed.issuer()),
            key: PublicKey::of(parsed.public_key()),
            signed: parsed.tbs_certificate.as_ref().to_vec(),
            signature: parsed.signature_value.data.to_vec(),
            algorithm: Algorithm::of(&parsed.signature_algorithm),
            is_v3,
            extensions,
        })
    }

    /// Go's host name check: SANs only, without regard to case, and `*` for one leftmost label.
    pub fn covers(&self, host: &str) -> bool {
        let Some(names) = &self.extensions.alt_names else { return false };
        if let Ok(ip) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return names.ips.iter().any(|offered| offered.to_canonical() == ip.to_canonical());
        }
        let bare = host.strip_suffix('.').unwrap_or(host);
        names.dns.iter().any(|offered| match (offered.strip_prefix("*."), bare.split_once('.')) {
            (Some(parent), Some((_, rest))) => parent.eq_ignore_ascii_case(rest),
            _ => {
                !bare.is_empty()
                    && (offered.eq_ignore_ascii_case(bare) || offered.eq_ignore_ascii_case(host))
            }
        })
    }

    pub fn names(&self) -> Vec<String> {
        let AltNames { dns, ips, .. } = self.extensions.alt_names.clone().unwrap_or_default();
        dns.iter().map(|name| excerpt(name, 253)).chain(ips.iter().map(IpAddr::to_string)).collect()
    }

    pub fn summary(&self) -> Summary {
        Summary {
            subject: self.subject.shown.clone(),
            issuer: self.issuer.shown.clone(),
            fingerprint: colon_hex(digest(&SHA256, &self.der).as_ref()),
            key_id: self.extensions.key_id.as_deref().map(colon_hex),
            not_before: self.not_before,
            not_after: self.not_after,
            names: self.names(),
        }
    }

    pub fn pem(&self) -> String {
        let lines: String =
            self.der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }

    pub fn is_self_issued(&self) -> bool {
        self.subject.raw == self.issuer.raw
    }
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.der == other.der
    }
}

impl Name {
    fn of(name: &X509Name<'_>) -> Self {
        let common_name = name.iter_common_name().last().and_then(|cn| cn.as_str().ok());
        Self {
            raw: name.as_raw().to_vec(),
            shown: excerpt(&name.to_string(), 200),
            common_name: common_name.map(|cn| excerpt(cn, 253)),
        }
    }
}

impl Extensions {
    fn take(&mut self, extension: &X509Extension<'_>) -> Result<(), &'static str> {
        let oid = extension.oid.to_id_string();
        let mut handled = true;
        match extension.parsed_extension() {
            ParsedExtension::SubjectAlternativeName(san) => {
                let names = AltNames::of(&san.general_names)?;
                handled = names != AltNames::default();
                self.alt_names = Some(names);
            }
            ParsedExtension::BasicConstraints(basic) => {
                self.is_ca = Some(basic.ca);
                self.max_path_len = basic.path_len_constraint;
            }
            ParsedExtension::KeyUsage(usage) => {
                self.forbids_signing = usage.flags != 0 && !usage.key_cert_sign()
            }
            ParsedExtension::ExtendedKeyUsage(usage) => {
                let is_empty = extension.value.len() <= 2;
                self.usages = (!usage.any && !is_empty)
                    .then_some(Usages { server: usage.server_auth, client: usage.client_auth });
            }
            ParsedExtension::NameConstraints(constraints) => {
                (self.constraints, handled) = NameConstraints::of(constraints)
            }
            ParsedExtension::SubjectKeyIdentifier(_)
            | ParsedExtension::AuthorityKeyIdentifier(_)
            | ParsedExtension::AuthorityInfoAccess(_)
                if extension.critical =>
            {
                return Err("marks as critical an extension that may not be");
            }
            ParsedExtension::SubjectKeyIdentifier(id) => self.key_id = Some(id.0.to_vec()),
            ParsedExtension::AuthorityKeyIdentifier(id) => {
                self.issuer_key_id = id.key_identifier.as_ref().map(|id| id.0.to_vec())
            }
            ParsedExtension::CertificatePolicies(_) => self.has_policies = true,
            ParsedExtension::PolicyConstraints(policy) => {
                self.explicit_policy_after = policy.require_explicit_policy
            }
            ParsedExtension::ParseError { .. } if DECISIVE_EXTENSIONS.contains(&oid.as_str()) => {
                return Err("has a malformed extension");
            }
            _ => handled = OTHER_HANDLED_EXTENSIONS.contains(&oid.as_str()),
        }
        if extension.critical && !handled {
            self.unhandled_critical = Some(oid);
        }
        Ok(())
    }
}

/// Key usage, alternative names, basic constraints, name constraints, extended key usage.
const DECISIVE_EXTENSIONS: [&str; 5] =
    ["2.5.29.15", "2.5.29.17", "2.5.29.19", "2.5.29.30", "2.5.29.37"];
/// CRL distribution points, policies, policy mappings, inhibit any policy.
const OTHER_HANDLED_EXTENSIONS: [&str; 4] = ["2.5.29.31", "2.5.29.32", "2.5.29.33", "2.5.29.54"];

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.subject)
    }
}

pub(super) fn colon_hex(bytes: &[u8]) -> String {
    bytes.iter().take(32).map(|byte| hex::encode_upper([*byte])).collect::<Vec<_>>().join(":")
}
