//! Certificates written byte by byte and signed by openssl, so that any shape can be made.

use std::io::Write;
use std::process::{Command, Stdio};
use std::rc::Rc;

use crate::support::Folder;
use crate::support::pki::{base64, days};

pub const HOST: &str = "hook.shop.svc";

#[derive(Clone)]
pub struct Key {
    pub pem: String,
    kind: &'static str,
    public: Vec<u8>,
    folder: Rc<Folder>,
}

/// A certificate before it is signed.
#[derive(Clone)]
pub struct Draft {
    pub name: String,
    pub key: Key,
    pub is_v1: bool,
    pub serial: Vec<u8>,
    pub days: (i32, i32),
    /// `sha256`, `sha384`, `sha512`, `sha1` or `pss`.
    pub hash: &'static str,
    extensions: Vec<(Vec<u8>, bool, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Cert {
    pub draft: Draft,
    pub der: Vec<u8>,
}

pub const KEY_ID: u8 = 14;
pub const KEY_USAGE: u8 = 15;
pub const ALT_NAMES: u8 = 17;
pub const BASIC: u8 = 19;
pub const NAME_CONSTRAINTS: u8 = 30;
pub const POLICIES: u8 = 32;
pub const POLICY_CONSTRAINTS: u8 = 36;
pub const USAGES: u8 = 37;
pub const UNKNOWN: u8 = 99;

impl Key {
    /// `P-256` and the like, `rsa2048` and the like, or `ed25519`.
    pub fn new(kind: &'static str) -> Self {
        let algorithm = match kind.strip_prefix("rsa") {
            Some(bits) => format!("RSA -pkeyopt rsa_keygen_bits:{bits}"),
            None if kind == "ed25519" => kind.into(),
            None => format!("EC -pkeyopt ec_paramgen_curve:{kind}"),
        };
        let pem = openssl(&format!("genpkey -algorithm {algorithm}"), b"");
        let folder = Folder::new();
        folder.write("key", &pem);
        Self {
            public: openssl("pkey -pubout -outform DER", &pem),
            pem: String::from_utf8(pem).unwrap(),
            kind,
            folder: Rc::new(folder),
        }
    }

    fn algorithm(&self, hash: &str) -> Vec<u8> {
        let pkcs = |last| oid(&[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, last]);
        let sha256 = sequence(&[oid(&[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1]), tlv(5, b"")]);
        let strength =
            ["sha256", "sha384", "sha512"].iter().position(|its| *its == hash).map(|at| at as u8);
        sequence(&match (&self.kind[..1], strength) {
            ("e", _) => vec![oid(&[0x2b, 0x65, 0x70])],
            ("r", _) if hash == "pss" => vec![
                pkcs(10),
                sequence(&[
                    tlv(0xa0, &sha256),
                    tlv(0xa1, &sequence(&[pkcs(8), sha256.clone()])),
                    tlv(0xa2, &tlv(2, &[32])),
                ]),
            ],
            ("r", strength) => vec![pkcs(strength.map_or(5, |at| 11 + at)), tlv(5, b"")],
            (_, Some(at)) => vec![oid(&[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2 + at])],
            (_, None) => vec![oid(&[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 1])],
        })
    }

    fn sign(&self, hash: &str, message: &[u8]) -> Vec<u8> {
        let (key, message) = (self.folder.path("key"), self.folder.write("message", message));
        let command = match hash {
            _ if self.kind == "ed25519" => {
                format!("pkeyutl -sign -rawin -inkey {key} -in {message}")
            }
            "pss" => format!(
                "dgst -sha256 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:32 -sign {key} {message}"
            ),
            _ => format!("dgst -{hash} -sign {key} {message}"),
        };
        openssl(&command, b"")
    }
}

impl Draft {
    pub fn bare(name: &str) -> Self {
        Self {
            name: name.into(),
            key: Key::new("P-256"),
            is_v1: false,
            serial: vec![1, fastrand::u8(..)],
            days: (-1, 30),
            hash: "sha256",
            extensions: Vec::new(),
        }
    }

    pub fn ca(name: &str) -> Self {
        Self::bare(name).set(BASIC, true, basic(None)).set(KEY_USAGE, true, tlv(3, &[2, 4]))
    }

    pub fn leaf() -> Self {
        Self::bare(HOST).names(&[HOST]).set(USAGES, false, usages(&[1]))
    }

    pub fn names(self, names: &[&str]) -> Self {
        self.set(
            ALT_NAMES,
            false,
            sequence(&names.iter().map(|name| dns(name)).collect::<Vec<_>>()),
        )
    }

    /// Sets the extension 2.5.29.`id`.
    pub fn set(self, id: u8, is_critical: bool, value: Vec<u8>) -> Self {
        self.without(id).repeat(id, is_critical, value)
    }

    pub fn repeat(mut self, id: u8, is_critical: bool, value: Vec<u8>) -> Self {
        self.extensions.push((vec![0x55, 29, id], is_critical, value));
        self
    }

    pub fn without(mut self, id: u8) -> Self {
        self.extensions.retain(|(its, ..)| its[2] != id);
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn self_signed(self) -> Cert {
        self.clone().signed_by(&self)
    }

    pub fn signed_by(self, issuer: &Self) -> Cert {
        let time =
            |at: jiff::Timestamp| tlv(0x17, at.strftime("%y%m%d%H%M%SZ").to_string().as_bytes());
        let (validity, algorithm) =
            (days(self.days.0, self.days.1), issuer.key.algorithm(self.hash));
        let extension = |(id, is_critical, value): &(Vec<u8>, bool, Vec<u8>)| {
            sequence(&[
                oid(id),
                if *is_critical { tlv(1, &[0xff]) } else { Vec::new() },
                tlv(4, value),
            ])
        };
        let extensions = sequence(&self.extensions.iter().map(extension).collect::<Vec<_>>());
        let signed = sequence(&[
            if self.is_v1 { Vec::new() } else { tlv(0xa0, &tlv(2, &[2])) },
            tlv(2, &self.serial),
            algorithm.clone(),
            name(&issuer.name),
            sequence(&[time(validity.start), time(validity.end)]),
            name(&self.name),
            self.key.public.clone(),
            if self.is_v1 || self.extensions.is_empty() {
                Vec::new()
            } else {
                tlv(0xa3, &extensions)
            },
        ]);
        let signature = tlv(3, &[&[0][..], &issuer.key.sign(self.hash, &signed)].concat());
        Cert { der: sequence(&[signed, algorithm, signature]), draft: self }
    }
}

impl Cert {
    pub fn pem(&self) -> String {
        let lines: String = self.der.chunks(48).map(|chunk| base64(chunk) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }
}

pub fn tlv(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = match content.len() {
        short @ ..128 => vec![short as u8],
        medium @ ..256 => vec![0x81, medium as u8],
        long => vec![0x82, (long >> 8) as u8, long as u8],
    };
    [&[tag][..], &length, content].concat()
}

pub fn sequence(items: &[Vec<u8>]) -> Vec<u8> {
    tlv(0x30, &items.concat())
}

pub fn oid(encoded: &[u8]) -> Vec<u8> {
    tlv(6, encoded)
}

pub fn dns(name: &str) -> Vec<u8> {
    tlv(0x82, name.as_bytes())
}

pub fn name(common_name: &str) -> Vec<u8> {
    let attribute = tlv(0x31, &sequence(&[oid(&[0x55, 4, 3]), tlv(0x0c, common_name.as_bytes())]));
    tlv(0x30, if common_name.is_empty() { &[] } else { &attribute })
}

pub fn basic(path_length: Option<u8>) -> Vec<u8> {
    sequence(&[tlv(1, &[0xff]), path_length.map(|length| tlv(2, &[length])).unwrap_or_default()])
}

/// 1 is serverAuth, 2 clientAuth, and 0 any.
pub fn usages(purposes: &[u8]) -> Vec<u8> {
    let purpose = |last: &u8| {
        if *last == 0 { oid(&[0x55, 29, 37, 0]) } else { oid(&[0x2b, 6, 1, 5, 5, 7, 3, *last]) }
    };
    sequence(&purposes.iter().map(purpose).collect::<Vec<_>>())
}

pub fn permitted(base: Vec<u8>) -> Vec<u8> {
    sequence(&[tlv(0xa0, &sequence(&[base]))])
}

pub fn excluded(base: Vec<u8>) -> Vec<u8> {
    sequence(&[tlv(0xa1, &sequence(&[base]))])
}

fn openssl(command: &str, input: &[u8]) -> Vec<u8> {
    let mut child = Command::new("openssl")
        .args(command.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "openssl {command}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}
