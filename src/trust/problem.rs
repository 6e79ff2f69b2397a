//! Why a chain is not trusted, and what to do about it.

use std::fmt;

use jiff::Timestamp;

use super::Summary;

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Problem {
    EmptyBundle,
    DamagedBundle {
        why: String,
    },
    #[strum(serialize = "malformed-certificate")]
    NothingServed,
    #[strum(serialize = "malformed-certificate")]
    Malformed {
        position: usize,
        why: &'static str,
    },
    SameNameOtherKey(Box<Namesakes>),
    UnknownIssuer {
        issuer: String,
        trusted: Vec<String>,
    },
    /// The chain stops at a certificate whose issuer was neither served nor is in the bundle.
    MissingIntermediate {
        after: Box<Summary>,
        trusted: Vec<String>,
    },
    Expired(Role, Box<Summary>),
    NotYetValid(Role, Box<Summary>),
    WrongName {
        wanted: String,
        offered: Vec<String>,
    },
    CommonNameOnly {
        wanted: String,
        common_name: String,
    },
    WrongKeyUsage(Role, Box<Summary>),
    #[strum(serialize = "not-a-ca")]
    NotACa(Role, Box<Summary>),
    PathTooLong(Role, Box<Summary>),
    NameNotPermitted {
        name: String,
        ca: Box<Summary>,
    },
    PolicyRequired(Role, Box<Summary>),
    UnknownCriticalExtension {
        role: Role,
        certificate: Box<Summary>,
        oid: String,
    },
    WeakSignature {
        certificate: Box<Summary>,
        what: &'static str,
    },
    TooManyIssuers,
    /// The one case in which the apiserver's verdict may differ from the guard's.
    Unsupported {
        certificate: Box<Summary>,
        what: &'static str,
    },
}

/// Two CAs of one name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namesakes {
    pub trusted: Summary,
    /// The CA that really signed, where the server sends it.
    pub signer: Option<Summary>,
    pub signer_key_id: Option<String>,
    pub signed: Summary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Leaf,
    Intermediate,
    Root,
}

impl Problem {
    /// Whether the right CA in the bundle could be the whole cure.
    pub fn lacks_ca(&self) -> bool {
        matches!(
            self,
            Self::EmptyBundle
                | Self::DamagedBundle { .. }
                | Self::SameNameOtherKey(_)
                | Self::UnknownIssuer { .. }
                | Self::MissingIntermediate { .. }
        )
    }

    /// Stable, for programs.
    pub fn code(&self) -> &'static str {
        self.into()
    }

    /// The cause without fingerprints and dates, for a line that must be read at a glance.
    pub fn summary(&self) -> String {
        match self {
            Self::SameNameOtherKey(namesakes) => namesakes.summary(),
            _ => self.cause(),
        }
    }

    pub fn cause(&self) -> String {
        match self {
            Self::EmptyBundle => "the CA bundle is empty".into(),
            Self::DamagedBundle { why } => format!("the CA bundle is damaged: {why}"),
            Self::NothingServed => "no certificate was presented".into(),
            Self::Malformed { position, why } => {
                format!("certificate {position} of the served chain {why}")
            }
            Self::SameNameOtherKey(namesakes) => namesakes.cause(),
            Self::UnknownIssuer { issuer, trusted } => format!(
                "the certificate is signed by an unknown authority, \"{issuer}\"; the CA bundle holds {}",
                list(trusted)
            ),
            Self::MissingIntermediate { after, trusted } => format!(
                "the certificate {after} is signed by an unknown authority, \"{}\", which was not served and is not in the CA bundle ({}): an intermediate is missing, or the bundle is for another issuer",
                after.issuer,
                list(trusted)
            ),
            Self::Expired(role, certificate) => {
                format!("the {role} {certificate} expired at {}", certificate.not_after)
            }
            Self::NotYetValid(role, certificate) => {
                format!(
                    "the {role} {certificate} is not yet valid: it starts at {}",
                    certificate.not_before
                )
            }
            Self::WrongName { wanted, offered } => {
                format!(
                    "the certificate has the wrong name: it must be valid for {wanted}, but offers {}",
                    list(offered)
                )
            }
            Self::CommonNameOnly { wanted, common_name } => format!(
                "the certificate has only a Common Name ({common_name}), which Kubernetes ignores; it needs {wanted} as a subject alternative name (SAN)"
            ),
            Self::WrongKeyUsage(role, certificate) => {
                format!(
                    "the extended key usage of the {role} {certificate} does not allow this use"
                )
            }
            Self::NotACa(role, certificate) => format!(
                "the {role} {certificate} may not sign certificates: it lacks CA:TRUE or the key usage keyCertSign"
            ),
            Self::PathTooLong(role, certificate) => {
                format!(
                    "the {role} {certificate} allows fewer intermediates below it than the chain has"
                )
            }
            Self::NameNotPermitted { name, ca } => {
                format!("the name constraints of the CA {ca} do not permit {name}")
            }
            Self::PolicyRequired(role, certificate) => {
                format!(
                    "the {role} {certificate} requires a certificate policy, and the chain has none"
                )
            }
            Self::UnknownCriticalExtension { role, certificate, oid } => {
                format!(
                    "the {role} {certificate} has a critical extension that Kubernetes does not know ({oid})"
                )
            }
            Self::WeakSignature { certificate, what } => {
                format!("the certificate {certificate} relies on {what}, which Kubernetes refuses")
            }
            Self::TooManyIssuers => {
                "no chain was found within Go's limit of 100 signature checks".into()
            }
            Self::Unsupported { certificate, what } => format!(
                "the certificate {certificate} relies on {what}, which the guard's TLS library cannot verify, though the apiserver may accept it"
            ),
        }
    }

    pub fn cure(&self) -> String {
        match self {
            Self::EmptyBundle | Self::DamagedBundle { .. } => "Put the issuing CA's certificate in the bundle, as plain PEM.".into(),
            Self::NothingServed | Self::Malformed { .. } => "Reissue that certificate, or remove it from the served chain.".into(),
            Self::SameNameOtherKey(namesakes) if namesakes.bundle_is_newer() => {
                "Restart the server so that it loads a certificate from the new CA (reissue it first if its Secret is old too), or add the old CA to the caBundle meanwhile.".into()
            }
            Self::SameNameOtherKey(_) => {
                "Add the CA that signed the certificate (usually ca.crt in the server's Secret) to the caBundle, or reissue the certificate from the CA in the bundle.".into()
            }
            Self::UnknownIssuer { .. } => "Add that CA to the caBundle, or reissue the certificate from a CA in the bundle.".into(),
            Self::MissingIntermediate { .. } => {
                "If that issuer is an intermediate, append it to the served certificate file; if it is a root, add it to the caBundle.".into()
            }
            Self::Expired(Role::Root, _) => "Renew the CA and put it in the caBundle; reissue the serving certificate if the CA's key changes.".into(),
            Self::Expired(..) => "Renew it, and restart the server if it does not reload certificates.".into(),
            Self::NotYetValid(..) => "Check the clocks of the issuer and of this machine, or reissue it with an earlier start.".into(),
            Self::WrongName { wanted, .. } | Self::CommonNameOnly { wanted, .. } => {
                format!("Reissue it with {wanted} among its subject alternative names.")
            }
            Self::WrongKeyUsage(..) => "Reissue it with serverAuth (clientAuth for a client's), or without an extended key usage.".into(),
            Self::NotACa(..) => "Reissue the CA with basicConstraints CA:TRUE and keyCertSign, and update the caBundle.".into(),
            Self::PathTooLong(..) => "Issue the certificate from a CA nearer the root, or reissue that CA with a larger pathlen.".into(),
            Self::NameNotPermitted { .. } => "Reissue the certificate without that name, even if nobody uses it, or from another CA.".into(),
            Self::PolicyRequired(..) => "Reissue the chain with that policy, or the CA without requireExplicitPolicy.".into(),
            Self::UnknownCriticalExtension { .. } => "Reissue it without the extension, or with it not marked critical.".into(),
            Self::WeakSignature { .. } | Self::Unsupported { .. } => {
                "Reissue it with SHA-256, and with P-256 or RSA-2048 keys for it and its CA.".into()
            }
            Self::TooManyIssuers => "Remove unused CAs of the same name from the bundle and from the served chain.".into(),
        }
    }
}

impl Namesakes {
    fn cause(&self) -> String {
        let shown = |certificate: &Summary| {
            format!(
                "SHA-256 {}, valid {} to {}",
                certificate.fingerprint, certificate.not_before, certificate.not_after
            )
        };
        let key_id = |id: &Option<String>| {
            id.as_ref().map(|id| format!(", key id {id}")).unwrap_or_default()
        };
        let signer = match &self.signer {
            Some(signer) => format!("The signing CA: {}", shown(signer)),
            None => format!(
                "The signing CA was not served{}; the certificate it signed: {}",
                key_id(&self.signer_key_id),
                shown(&self.signed)
            ),
        };
        let trusted = format!("{}{}", shown(&self.trusted), key_id(&self.trusted.key_id));
        format!("{}. The bundle's CA: {trusted}. {signer}", self.summary())
    }

    fn summary(&self) -> String {
        let newer = match (self.bundle_is_newer(), &self.signer) {
            (true, _) => {
                "The bundle's CA is newer, so the server still has a certificate from before the CA was regenerated"
            }
            _ if self.signed_since() == self.trusted.not_before => {
                "Their dates do not tell which is newer"
            }
            (false, Some(_)) => "The signing CA is newer, so the bundle is out of date",
            (false, None) => {
                "The certificate is newer than the bundle's CA, so the bundle is probably out of date"
            }
        };
        format!(
            "the certificate is signed by an unknown authority: the CA bundle has a CA of the same name, {}, but with a different key. {newer}",
            self.trusted
        )
    }

    fn signed_since(&self) -> Timestamp {
        self.signer.as_ref().unwrap_or(&self.signed).not_before
    }

    fn bundle_is_newer(&self) -> bool {
        self.trusted.not_before > self.signed_since()
    }
}

fn list(items: &[String]) -> String {
    match items.len() {
        0 => "nothing".into(),
        1..=5 => items.join("; "),
        many => format!("{} and {} more", items[..4].join("; "), many - 4),
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.cause(), self.cure())
    }
}

impl std::error::Error for Problem {}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Leaf => "certificate",
            Self::Intermediate => "intermediate CA",
            Self::Root => "root CA",
        })
    }
}
