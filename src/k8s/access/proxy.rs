//! Which proxy leads to the apiserver, by Go's rules. No I/O.

use std::net::IpAddr;

use http::Uri;
use ipnet::IpNet;

use crate::k8s::ApiError;
use crate::model::is_loopback;

pub fn from_environment(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let either = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|it| !it.is_empty())
    };
    let (name, port) = if server.scheme_str() == Some("https") {
        ("HTTPS_PROXY", 443)
    } else {
        ("HTTP_PROXY", 80)
    };
    let host = server.host()?.trim_matches(['[', ']']).to_lowercase();
    let port = server.port_u16().unwrap_or(port);
    let is_local = is_loopback(&host);
    let exempt = either("NO_PROXY").unwrap_or_default().to_lowercase();
    let is_exempt = exempt.split(',').any(|item| exempts(item.trim(), &host, port));
    either(name).filter(|_| !is_local && !is_exempt)
}

/// The error does not quote it, since it may hold a password.
pub fn parse(proxy: &str) -> Result<Uri, ApiError> {
    let url = if proxy.contains("://") { proxy.parse() } else { format!("http://{proxy}").parse() };
    url.ok().filter(|it: &Uri| matches!(it.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))).ok_or_else(|| {
        ApiError::Away("its proxy is no http, https or socks5 URL; check proxy-url in the kubeconfig, or HTTPS_PROXY".into())
    })
}

/// An item that cannot be read exempts nothing.
fn exempts(item: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    let name = item
        .strip_suffix(&format!(":{port}"))
        .filter(|_| item.parse::<IpAddr>().is_err())
        .unwrap_or(item);
    match (item.parse::<IpNet>(), address) {
        _ if item == "*" => true,
        (Ok(network), _) => address.is_some_and(|it| network.contains(&it)),
        (_, Some(address)) => name.trim_matches(['[', ']']).parse() == Ok(address),
        _ => match name.strip_prefix('*').unwrap_or(name) {
            below if below.starts_with('.') => host.ends_with(below),
            _ => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_and_what_no_proxy_lists_are_dialled_directly() {
        for (server, no_proxy, is_proxied) in [
            ("127.0.0.2", "", false),
            ("LOCALHOST", "", false),
            ("[::1]", "", false),
            ("10.0.0.1", "10.0.0.0/33,,", true),
            ("10.0.0.1", "10.0.0.0/33, 10.0.0.0/8", false),
            ("10.0.0.1", "*", false),
            ("10.0.0.1:6443", "10.0.0.1:6443", false),
            ("10.0.0.1:6443", "10.0.0.1:443", true),
            ("[fd00::1]", "fd00::1", false),
            ("[fd00::1]", "[fd00::1]:443", false),
            ("api.example.com", "EXAMPLE.com", false),
            ("api.example.com", "*.example.com:443", false),
            ("example.com", ".example.com", true),
            ("myexample.com", "example.com", true),
        ] {
            let variable = |name: &str| match name {
                "https_proxy" => Some("proxy".into()),
                "no_proxy" => Some(no_proxy.into()),
                _ => Some(String::new()),
            };
            let proxy = from_environment(&format!("https://{server}").parse().unwrap(), variable);
            assert_eq!(proxy.is_some(), is_proxied, "{server} {no_proxy}");
        }
    }
}
