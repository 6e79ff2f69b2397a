//! A client for one apiserver: kube's layers, over a proxy and TLS that behave as Go's do.
//!
//! kube's connector judges certificates by webpki's rules, which refuse some that kubectl accepts.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{AUTHORIZATION, DATE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::config::AuthInfo;
use kube::{Client, Config};
use rustls::pki_types::ServerName;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use super::credentials::Credentials;
use super::no_cluster;
use crate::clock;
use crate::k8s::custom_requests::IMPERSONATE_USER;
use crate::k8s::deadline::REQUEST_TIMEOUT;
use crate::k8s::{ApiError, api};
use crate::trust::tls::ServerVerifier;
use crate::trust::{Bundle, Certificate};

#[derive(Clone)]
pub struct Server {
    config: Config,
    credentials: Arc<Credentials>,
    impersonation: HeaderMap,
}

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const AGENT: &str = concat!("webhook-guard/", env!("CARGO_PKG_VERSION"));

impl Server {
    pub async fn log_in(mut config: Config) -> Result<Self, ApiError> {
        let impersonation = impersonation(&config.auth_info).map_err(|error| no_cluster(&error))?;
        if !impersonation.is_empty() && !impersonation.contains_key(IMPERSONATE_USER) {
            return Err(ApiError::NoCredentials(
                "a group can be impersonated only with a user; add --as".into(),
            ));
        }
        let credentials = Credentials::take_from(&mut config.auth_info).await?.into();
        Ok(Self { config, credentials, impersonation })
    }

    pub fn at(&self, address: SocketAddr) -> Result<Self, ApiError> {
        let mut server = self.clone();
        server.config.tls_server_name = Some(self.name().into());
        server.config.cluster_url =
            format!("https://{address}").parse().map_err(|error| no_cluster(&error))?;
        Ok(server)
    }

    pub fn client(&self) -> Result<Client, ApiError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let matcher = self
            .config
            .proxy_url
            .as_ref()
            .map(|url| Matcher::builder().all(url.to_string()).build());
        let Some(proxy) = matcher.and_then(|matcher| matcher.intercept(&self.config.cluster_url))
        else {
            return self.over(tcp);
        };
        if proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
            let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return self.over(socks);
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), self.with_tls(tcp, host(proxy.uri()))?);
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        self.over(tunnel)
    }

    fn over<C>(&self, connector: C) -> Result<Client, ApiError>
    where
        C: Service<
                Uri,
                Response: Connection + Read + Write + Send + Unpin,
                Future: Send,
                Error: Into<BoxError>,
            > + Clone
            + Send
            + Sync
            + 'static,
    {
        let limit =
            REQUEST_TIMEOUT.get().map_or(CONNECT_TIMEOUT, |given| CONNECT_TIMEOUT.max(*given));
        let connector = tower::timeout::Timeout::new(self.with_tls(connector, self.name())?, limit)
            .map_future(Box::pin);
        let http = hyper_util::client::legacy::Builder::new(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build::<_, Body>(connector);
        let credentials = self.credentials.clone();
        let impersonation = self.impersonation.clone();
        let send = move |mut request: Request<Body>| {
            // kube's layer for `--as` would also add it to a dry run that names another user.
            if !request.headers().contains_key(IMPERSONATE_USER) {
                request.headers_mut().extend(impersonation.clone());
            }
            let http = http.clone();
            let credentials = credentials.clone();
            async move {
                let token = credentials.authorization().await?;
                request.headers_mut().extend(token.clone().map(|header| (AUTHORIZATION, header)));
                // The apiserver also takes the field manager of a write from this.
                request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(AGENT));
                let sent = Instant::now();
                let response = http.request(request).await?;
                if let Some(date) = response.headers().get(DATE) {
                    clock::observe(date.as_bytes(), sent);
                }
                if let (Some(token), StatusCode::UNAUTHORIZED) = (token, response.status()) {
                    credentials.expire(&token).await;
                }
                Ok::<_, BoxError>(response)
            }
        };
        let service = ServiceBuilder::new()
            .layer(self.config.base_uri_layer())
            .option_layer(self.config.auth_layer().map_err(|error| no_cluster(&error))?)
            .service_fn(send);
        Ok(Client::new(service, "default"))
    }

    fn with_tls<C>(&self, connector: C, name: &str) -> Result<HttpsConnector<C>, ApiError> {
        let Config { root_cert, root_cert_file, accept_invalid_certs, .. } = &self.config;
        let identity = self.credentials.identity.as_ref();
        let tls = match root_cert {
            Some(roots) if root_cert_file.is_none() && !accept_invalid_certs => {
                let bundle = Bundle::new(roots.iter().flat_map(|der| Certificate::parse(der)));
                ServerVerifier::explaining(bundle, name)
                    .client_config(identity, &[])
                    .map_err(|error| no_cluster(&error))?
            }
            // kube handles the other cases: the system's CAs, no check at all, and a pod's CA file,
            // which it reads again when that rotates.
            _ => {
                let mut config = self.config.clone();
                config.auth_info = AuthInfo::default();
                if *accept_invalid_certs || config.cluster_url.scheme_str() == Some("http") {
                    config.root_cert = Some(Vec::new());
                }
                let mut tls = config.rustls_client_config().map_err(|error| no_cluster(&error))?;
                if let Some(identity) = &identity {
                    tls.client_auth_cert_resolver = identity.resolver();
                }
                tls
            }
        };
        let name = ServerName::try_from(name.to_owned()).map_err(|error| no_cluster(&error))?;
        let builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        Ok(builder
            .with_server_name_resolver(FixedServerNameResolver::new(name))
            .enable_http1()
            .wrap_connector(connector))
    }

    fn name(&self) -> &str {
        self.config.tls_server_name.as_deref().unwrap_or(host(&self.config.cluster_url))
    }
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn impersonation(user: &AuthInfo) -> Result<HeaderMap, http::Error> {
    let extras = user.impersonate_user_extra.iter().flatten();
    let extras = extras.flat_map(|(key, values)| {
        values.iter().map(|value| (format!("extra-{}", api::escaped(key)), value))
    });
    let all = user
        .impersonate
        .iter()
        .map(|name| ("user".into(), name))
        .chain(user.impersonate_uid.iter().map(|uid| ("uid".into(), uid)))
        .chain(user.impersonate_groups.iter().flatten().map(|group| ("group".into(), group)))
        .chain(extras);
    all.map(|(name, value)| {
        Ok((HeaderName::try_from(format!("impersonate-{name}"))?, HeaderValue::try_from(value)?))
    })
    .collect()
}
