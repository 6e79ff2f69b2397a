//! A webhook's URL.

/// A URL as a `clientConfig` allows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct HttpsUrl {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    pub authority: String,
    /// Without a trailing slash.
    pub path: String,
}

impl HttpsUrl {
    pub fn is_loopback(&self) -> bool {
        is_loopback(&self.host)
    }
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

impl TryFrom<String> for HttpsUrl {
    type Error = String;

    /// The error does not quote the URL, which might hold a password.
    fn try_from(text: String) -> Result<Self, String> {
        let wrong = |why: &str| format!("{why}; write it like https://127.0.0.1:8443/validate");
        let url = url::Url::parse(&text)
            .map_err(|error| wrong(&format!("this is not a URL ({error})")))?;
        let (Some(host), "https") = (url.host_str(), url.scheme()) else {
            return Err(wrong("a webhook's URL must start with https://"));
        };
        if url.query().is_some()
            || url.fragment().is_some()
            || !url.username().is_empty()
            || url.password().is_some()
        {
            return Err(wrong("a webhook's URL may have no user, query or fragment"));
        }
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(443),
            authority: url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")),
            path: url.path().trim_end_matches('/').to_owned(),
        })
    }
}
