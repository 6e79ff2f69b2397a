//! Chain building by the rules of Go's crypto/x509, which is what the apiserver runs.
//!
//! It differs from webpki in both directions: a root is a whole certificate, whose dates, usage and
//! constraints count, and a served certificate may be a CA, or may itself be in the bundle.

use jiff::Timestamp;

use super::certificate::{Usages, colon_hex};
use super::problem::{Namesakes, Role};
use super::signature::Unverified;
use super::{Bundle, Certificate, Problem, Summary};
use crate::text::excerpt;

#[derive(Clone, Copy, Debug)]
pub enum Purpose<'a> {
    Server {
        name: &'a str,
    },
    /// A server whose name is not known, so that only its chain can be judged.
    AnyServer,
    Client,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    /// From the leaf to the root where it is trusted; otherwise as served.
    pub chain: Vec<Summary>,
    pub problem: Option<Problem>,
    /// The served chain, if it is not trusted, so that `repair` can try other CAs on it.
    pub untrusted: Vec<Certificate>,
}

impl Assessment {
    /// The earliest end of any certificate in the chain, the root included.
    pub fn expiry(&self) -> Option<Timestamp> {
        let at_fault = match &self.problem {
            Some(Problem::Expired(_, certificate)) => Some(&**certificate),
            _ => None,
        };
        self.chain.iter().chain(at_fault).map(|certificate| certificate.not_after).min()
    }
}

pub fn assess(
    served: &[impl AsRef<[u8]>],
    bundle: &Bundle,
    purpose: Purpose<'_>,
    now: Timestamp,
) -> Assessment {
    let mut parsed = Vec::new();
    for (at, der) in served.iter().enumerate() {
        match Certificate::parse(der.as_ref()) {
            Ok(certificate) => parsed.push(certificate),
            Err(why) => return untrusted(&parsed, Problem::Malformed { position: at + 1, why }),
        }
    }
    let Some((leaf, intermediates)) = parsed.split_first() else {
        return untrusted(&[], Problem::NothingServed);
    };
    let mut search = Search {
        intermediates,
        bundle,
        purpose,
        now,
        signature_checks: 0,
        best: None,
        closest: None,
    };
    match search.run(leaf) {
        Ok(chain) => Assessment {
            chain: chain.into_iter().map(Certificate::summary).collect(),
            problem: None,
            untrusted: Vec::new(),
        },
        Err(problem) => untrusted(&parsed, problem),
    }
}

fn untrusted(served: &[Certificate], problem: Problem) -> Assessment {
    Assessment {
        chain: served.iter().map(Certificate::summary).collect(),
        problem: Some(problem),
        untrusted: served.to_vec(),
    }
}

struct Search<'a> {
    intermediates: &'a [Certificate],
    bundle: &'a Bundle,
    purpose: Purpose<'a>,
    now: Timestamp,
    signature_checks: usize,
    /// Of the valid chains, the one that lasts longest.
    best: Option<Vec<&'a Certificate>>,
    /// The failed attempt that came closest, and so explains the problem best.
    closest: Option<(Closeness, Problem)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Closeness {
    NoIssuer { depth: usize },
    Namesake,
    RealIssuer { depth: usize },
    Undecided,
}

impl<'a> Search<'a> {
    fn run(&mut self, leaf: &'a Certificate) -> Result<Vec<&'a Certificate>, Problem> {
        self.check_alone(leaf, Role::Leaf)?;
        if let Purpose::Server { name } = self.purpose {
            check_name(leaf, name)?;
        }
        if self.bundle.certificates().contains(leaf) {
            self.best = Some(vec![leaf]);
        } else {
            self.extend(&mut vec![leaf]);
        }
        match (self.best.take(), leaf.key.unfit_for_handshake()) {
            (Some(_), Some(unverified)) => Err(signature_problem(leaf, unverified)),
            (Some(chain), None) => Ok(chain),
            (None, _) if self.signature_checks > MAX_SIGNATURE_CHECKS => {
                Err(Problem::TooManyIssuers)
            }
            (None, _) => Err(self
                .closest
                .take()
                .map_or_else(|| self.no_issuer(&[leaf]), |(_, problem)| problem)),
        }
    }

    /// Recursion is bounded by the limit on signature checks.
    fn extend(&mut self, chain: &mut Vec<&'a Certificate>) {
        let Some(child) = chain.last().copied() else { return };
        let roots = issuers(self.bundle.certificates(), child).map(|root| (root, Role::Root));
        let served = issuers(self.intermediates, child)
            .map(|intermediate| (intermediate, Role::Intermediate));
        for (parent, role) in roots.chain(served) {
            if chain.iter().any(|certificate| is_same_party(certificate, parent)) {
                // A self-signed certificate that was reissued with its old key.
                if role == Role::Root && chain.len() == 1 {
                    self.note(Closeness::Namesake, self.no_issuer(chain));
                }
                continue;
            }
            self.signature_checks += 1;
            if self.signature_checks > MAX_SIGNATURE_CHECKS {
                return;
            }
            let depth = chain.len();
            match parent.key.verify(child.algorithm, &child.signed, &child.signature) {
                Ok(()) => match self.check_issuer(parent, role, chain) {
                    Ok(()) => self.step(chain, parent, role),
                    Err(problem) => self.note(Closeness::RealIssuer { depth }, problem),
                },
                Err(Unverified::Mismatch) if role == Role::Root => {
                    self.note(Closeness::Namesake, self.namesakes(parent, child))
                }
                Err(Unverified::Mismatch) => {}
                Err(why @ Unverified::Refused(_)) => {
                    self.note(Closeness::RealIssuer { depth }, signature_problem(child, why))
                }
                Err(why @ Unverified::Unsupported(_)) => {
                    self.note(Closeness::Undecided, signature_problem(child, why))
                }
            }
        }
        self.note(Closeness::NoIssuer { depth: chain.len() }, self.no_issuer(chain));
    }

    fn step(&mut self, chain: &mut Vec<&'a Certificate>, parent: &'a Certificate, role: Role) {
        let expiry =
            |chain: &[&Certificate]| chain.iter().map(|certificate| certificate.not_after).min();
        chain.push(parent);
        if role == Role::Intermediate {
            self.extend(chain);
        } else if self.best.as_deref().is_none_or(|best| expiry(best) < expiry(chain)) {
            self.best = Some(chain.clone());
        }
        chain.pop();
    }

    fn check_alone(&self, certificate: &Certificate, role: Role) -> Result<(), Problem> {
        let summary = || Box::new(certificate.summary());
        let extensions = &certificate.extensions;
        let is_client = matches!(self.purpose, Purpose::Client);
        let is_allowed = |usages: Usages| if is_client { usages.client } else { usages.server };
        Err(match &extensions.unhandled_critical {
            Some(oid) => Problem::UnknownCriticalExtension {
                role,
                certificate: summary(),
                oid: excerpt(oid, 80),
            },
            _ if self.now < certificate.not_before => Problem::NotYetValid(role, summary()),
            _ if self.now > certificate.not_after => Problem::Expired(role, summary()),
            _ if !extensions.usages.is_none_or(is_allowed) => {
                Problem::WrongKeyUsage(role, summary())
            }
            _ => return Ok(()),
        })
    }

    fn check_issuer(
        &self,
        parent: &Certificate,
        role: Role,
        below: &[&Certificate],
    ) -> Result<(), Problem> {
        let summary = || Box::new(parent.summary());
        let extensions = &parent.extensions;
        // A version 1 certificate cannot say that it is a CA, which Go forgives in a root.
        if !extensions.is_ca.unwrap_or(!parent.is_v3 && role == Role::Root)
            || extensions.forbids_signing
        {
            return Err(Problem::NotACa(role, summary()));
        }
        self.check_alone(parent, role)?;
        if extensions.max_path_len.is_some_and(|limit| below.len() - 1 > limit as usize) {
            return Err(Problem::PathTooLong(role, summary()));
        }
        let mut names =
            below.iter().filter_map(|certificate| certificate.extensions.alt_names.as_ref());
        if let Some(name) = names.find_map(|names| extensions.constraints.violation(names)) {
            return Err(Problem::NameNotPermitted { name: excerpt(&name, 253), ca: summary() });
        }
        let demands_policy = role == Role::Intermediate
            && extensions.explicit_policy_after.is_some_and(|skip| skip as usize <= below.len());
        if demands_policy
            && !below.iter().chain([&parent]).all(|certificate| certificate.extensions.has_policies)
        {
            return Err(Problem::PolicyRequired(role, summary()));
        }
        Ok(())
    }

    fn note(&mut self, closeness: Closeness, problem: Problem) {
        if self.closest.as_ref().is_none_or(|(closest, _)| *closest < closeness) {
            self.closest = Some((closeness, problem));
        }
    }

    fn namesakes(&self, trusted: &Certificate, child: &Certificate) -> Problem {
        let signs_child = |ca: &&Certificate| {
            ca.key.verify(child.algorithm, &child.signed, &child.signature).is_ok()
        };
        let signer = issuers(self.intermediates, child).take(4).chain([child]).find(signs_child);
        Problem::SameNameOtherKey(Box::new(Namesakes {
            trusted: trusted.summary(),
            signer: signer.map(Certificate::summary),
            signer_key_id: child.extensions.issuer_key_id.as_deref().map(colon_hex),
            signed: child.summary(),
        }))
    }

    fn no_issuer(&self, chain: &[&Certificate]) -> Problem {
        let roots = self.bundle.certificates();
        let trusted = roots.iter().map(|root| format!("\"{}\"", root.subject.shown)).collect();
        let has_room_below = |root: &Certificate| {
            root.extensions.is_ca != Some(false) && root.extensions.max_path_len != Some(0)
        };
        let could_be_missing = roots.iter().any(has_room_below);
        match chain.last() {
            Some(last) if last.is_self_issued() || !could_be_missing => {
                Problem::UnknownIssuer { issuer: last.issuer.shown.clone(), trusted }
            }
            Some(last) => Problem::MissingIntermediate { after: Box::new(last.summary()), trusted },
            None => Problem::NothingServed,
        }
    }
}

const MAX_SIGNATURE_CHECKS: usize = 100;

/// The possible issuers of `child`. Those with a matching key identifier come first, so that they
/// are tried before the limit on checks is reached.
fn issuers<'a>(
    pool: &'a [Certificate],
    child: &Certificate,
) -> std::vec::IntoIter<&'a Certificate> {
    let mut named: Vec<_> =
        pool.iter().filter(|parent| parent.subject.raw == child.issuer.raw).collect();
    named.sort_by_key(|parent| {
        match (&parent.extensions.key_id, &child.extensions.issuer_key_id) {
            (has, wants) if has == wants => 0,
            (Some(_), Some(_)) => 2,
            _ => 1,
        }
    });
    named.into_iter()
}

/// Go's test for a loop in a chain. It treats cross-signed copies of a CA as the same CA.
fn is_same_party(a: &Certificate, b: &Certificate) -> bool {
    a.subject.raw == b.subject.raw
        && a.key == b.key
        && a.extensions.alt_names == b.extensions.alt_names
}

fn check_name(leaf: &Certificate, name: &str) -> Result<(), Problem> {
    if leaf.covers(name) {
        return Ok(());
    }
    let wanted = excerpt(name, 253);
    Err(match (&leaf.extensions.alt_names, &leaf.subject.common_name) {
        (None, Some(common_name)) => {
            Problem::CommonNameOnly { wanted, common_name: common_name.clone() }
        }
        _ => Problem::WrongName { wanted, offered: leaf.names() },
    })
}

fn signature_problem(certificate: &Certificate, unverified: Unverified) -> Problem {
    let certificate = Box::new(certificate.summary());
    match unverified {
        Unverified::Unsupported(what) => Problem::Unsupported { certificate, what },
        Unverified::Refused(what) => Problem::WeakSignature { certificate, what },
        Unverified::Mismatch => {
            Problem::WeakSignature { certificate, what: "a signature that does not fit its key" }
        }
    }
}
