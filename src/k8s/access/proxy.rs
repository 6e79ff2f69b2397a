//! Chooses the proxy that leads to the apiserver, as kubectl does. No I/O.
//!
//! kube's own choice would send loopback through the proxy, and fail on a malformed `NO_PROXY`.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use itertools::Itertools;

use crate::k8s::ApiError;
use crate::model::is_loopback;

pub fn from_environment(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let either = |name: &str| {
        [name, &name.to_lowercase()]
            .into_iter()
            .filter_map(&variable)
            .find(|value| !value.is_empty())
    };
    let is_https = server.scheme_str() == Some("https");
    let proxy = either(if is_https { "HTTPS_PROXY" } else { "HTTP_PROXY" })?;
    let port = server.port_u16().unwrap_or(if is_https { 443 } else { 80 });
    let no_proxy = in_curl_syntax(&either("NO_PROXY").unwrap_or_default(), port);
    // Any address will do here. `parse` reports a bad one, but only if it is to be used.
    let matcher = Matcher::builder().all("http://proxy").no(no_proxy).build();
    let is_local = is_loopback(&server.host()?.trim_matches(['[', ']']).to_lowercase());
    (!is_local && matcher.intercept(server).is_some()).then_some(proxy)
}

/// The error does not quote it, since it may hold a password.
pub fn parse(proxy: &str) -> Result<Uri, ApiError> {
    let url = if proxy.contains("://") { proxy.parse() } else { format!("http://{proxy}").parse() };
    url.ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))).ok_or_else(|| {
        ApiError::Away("its proxy is no http, https or socks5 URL; check proxy-url in the kubeconfig, or HTTPS_PROXY".into())
    })
}

/// `Matcher` reads `NO_PROXY` as curl does. Go also takes a port, `*.domain`, and `*` for an address.
fn in_curl_syntax(no_proxy: &str, port: u16) -> String {
    let port = format!(":{port}");
    let mut items = no_proxy.split(',').map(|item| match item.trim() {
        "*" => "*,0.0.0.0/0,::/0",
        address if address.parse::<IpAddr>().is_ok() => address,
        item => item
            .strip_suffix(&port)
            .unwrap_or(item)
            .trim_start_matches(['*', '['])
            .trim_end_matches(']'),
    });
    items.join(",")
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
            ("api.example.com", ".example.com", false),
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
