//! Name constraints: which names a CA may sign for.

use std::net::IpAddr;

use x509_parser::extensions::{self, GeneralName, GeneralSubtree};

use super::alt_names::AltNames;

#[derive(Clone, Debug, Default)]
pub(super) struct NameConstraints {
    permitted: Subtrees,
    excluded: Subtrees,
}

#[derive(Clone, Debug, Default)]
struct Subtrees {
    dns: Vec<String>,
    /// An address followed by its mask.
    ips: Vec<Vec<u8>>,
    emails: Vec<String>,
    uris: Vec<String>,
}

impl NameConstraints {
    /// Also says whether Go knows every kind of name in it; it does not know directory names.
    pub fn of(extension: &extensions::NameConstraints<'_>) -> (Self, bool) {
        let (permitted, knows_permitted) =
            Subtrees::of(extension.permitted_subtrees.as_deref().unwrap_or_default());
        let (excluded, knows_excluded) =
            Subtrees::of(extension.excluded_subtrees.as_deref().unwrap_or_default());
        (Self { permitted, excluded }, knows_permitted && knows_excluded)
    }

    /// The first name that is not allowed. Go checks them all, not just the one being dialled.
    pub fn violation(&self, names: &AltNames) -> Option<String> {
        let permitted = &self.permitted;
        let excluded = &self.excluded;
        let dns = first_outside(&names.dns, &permitted.dns, &excluded.dns, |name, tree| {
            in_domain(name, tree)
        });
        let ips = first_outside(&names.ips, &permitted.ips, &excluded.ips, |name, tree| {
            in_network(*name, tree)
        });
        let emails =
            first_outside(&names.emails, &permitted.emails, &excluded.emails, |name, tree| {
                in_mail(name, tree)
            });
        let uris = first_outside(&names.uris, &permitted.uris, &excluded.uris, |name, tree| {
            in_uri(name, tree)
        });
        dns.or(ips).or(emails).or(uris)
    }
}

impl Subtrees {
    fn of(subtrees: &[GeneralSubtree<'_>]) -> (Self, bool) {
        let mut all = Self::default();
        let mut handled = true;
        for subtree in subtrees {
            match subtree.base {
                GeneralName::DNSName(dns) => all.dns.push(dns.to_owned()),
                GeneralName::IPAddress(network) => all.ips.push(network.to_vec()),
                GeneralName::RFC822Name(email) => all.emails.push(email.to_owned()),
                GeneralName::URI(uri) => all.uris.push(uri.to_owned()),
                _ => handled = false,
            }
        }
        (all, handled)
    }
}

fn first_outside<N: ToString, C>(
    names: &[N],
    permitted: &[C],
    excluded: &[C],
    within: impl Fn(&N, &C) -> bool,
) -> Option<String> {
    let is_in = |name, trees: &[C]| trees.iter().any(|tree| within(name, tree));
    let outside = |name| is_in(name, excluded) || !permitted.is_empty() && !is_in(name, permitted);
    names.iter().find(|name| outside(name)).map(N::to_string)
}

/// A leading dot asks for at least one more label.
fn in_domain(name: &str, tree: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let tree = tree.to_ascii_lowercase();
    name.strip_suffix(&tree).is_some_and(|rest| {
        if tree.starts_with('.') {
            !rest.is_empty()
        } else {
            tree.is_empty() || rest.is_empty() || rest.ends_with('.')
        }
    })
}

fn in_network(ip: IpAddr, network: &[u8]) -> bool {
    let octets = match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (base, mask) = network.split_at(network.len() / 2);
    octets.len() == base.len()
        && octets.iter().zip(base).zip(mask).all(|((a, b), mask)| a & mask == b & mask)
}

fn in_mail(email: &str, tree: &str) -> bool {
    let Some((user, domain)) = email.rsplit_once('@') else { return false };
    match tree.rsplit_once('@') {
        Some((tree_user, tree_domain)) => {
            user == tree_user && domain.eq_ignore_ascii_case(tree_domain)
        }
        None => in_domain(domain, tree),
    }
}

fn in_uri(uri: &str, tree: &str) -> bool {
    url::Url::parse(uri).is_ok_and(|uri| uri.domain().is_some_and(|host| in_domain(host, tree)))
}
