//! Makes trusted connections to one address of a webhook.

use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::connection::Connection;
use super::dial::dial;
use super::handshake::handshake_with;
use super::{Call, Failure};
use crate::model::standby::UNUSED_PATH;
use crate::model::{Place, Target, Webhook};
use crate::trust::tls::ServerVerifier;
use crate::trust::{Assessment, Bundle, Identity, Problem};

/// An address, and all that decides how a handshake there ends.
#[derive(Clone, PartialEq)]
pub(super) struct Peer {
    /// The address, or the reason why there is none.
    pub place: Result<Place, String>,
    /// A ClusterIP with no ready endpoint behind it.
    is_vacant: bool,
    pub authority: String,
    server_name: String,
    offer_http2: bool,
    bundle: Result<Bundle, Problem>,
    identity: Option<Identity>,
}

pub(super) struct Connector {
    pub peer: Peer,
    /// The chain at the last handshake that showed one.
    pub assessment: Mutex<Option<Assessment>>,
}

const AUTH_CHECK_REVIEW: &str = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"00000000-0000-4000-8000-000000000000","kind":{"group":"","version":"v1","kind":"ConfigMap"},"resource":{"group":"","version":"v1","resource":"configmaps"},"name":"webhook-guard-probe","namespace":"kube-system","operation":"CREATE","userInfo":{"username":"webhook-guard"},"object":{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"webhook-guard-probe","namespace":"kube-system"}},"oldObject":null,"dryRun":true}}"#;
/// Short enough to end before the probe is overdue, which would look like a hung handshake.
const GET_LIMIT: Duration = Duration::from_millis(2500);
const NO_ENDPOINTS: &str = "its Service has no ready endpoints";
/// How long to wait for a rejection from a server that asked for a client certificate.
const REJECTION_WAIT: Duration = Duration::from_millis(500);

impl Peer {
    /// Never empty. A Service's ClusterIP comes after its ready endpoints.
    pub fn all(webhook: &Webhook) -> Vec<Self> {
        let places = match &webhook.target {
            Target::Nowhere(why) => vec![Err(why.clone())],
            Target::Host(host, port) => vec![Ok(Place::Host(host.clone(), *port))],
            Target::Service { cluster_ip: None, endpoints } if endpoints.is_empty() => {
                vec![Err(NO_ENDPOINTS.into())]
            }
            Target::Service { cluster_ip, endpoints } => {
                let pods = endpoints.iter().cloned().map(Place::Endpoint);
                pods.chain(cluster_ip.map(Place::ClusterIp)).map(Ok).collect()
            }
        };
        let is_vacant = matches!(places[..], [Ok(Place::ClusterIp(_))]);
        let peer = |place| Self {
            place,
            is_vacant,
            authority: webhook.authority.clone(),
            server_name: webhook.server_name.clone(),
            offer_http2: webhook.offer_http2,
            bundle: webhook.bundle.clone(),
            identity: webhook.identity.clone(),
        };
        places.into_iter().map(peer).collect()
    }

    pub fn has_identity(&self) -> bool {
        self.identity.is_some()
    }

    /// Any other address may lead to several replicas, and each new connection to another.
    pub fn is_pod(&self) -> bool {
        matches!(self.place, Ok(Place::Endpoint(_)))
    }
}

impl Connector {
    pub fn new(peer: Peer) -> Self {
        let problem = peer.bundle.clone().err();
        let assessment = problem.is_some().then(|| Assessment {
            chain: Vec::new(),
            problem,
            untrusted: Vec::new(),
        });
        Self { peer, assessment: assessment.into() }
    }

    pub async fn connect(&self) -> Result<Connection, Failure> {
        Connection::open(self.handshake(ServerVerifier::new).await?.0).await
    }

    /// A fresh handshake, since pooled connections hide a bad certificate.
    pub async fn probe(&self, path: Option<&str>) -> Result<(), Failure> {
        let (mut stream, wants_certificate) = self.handshake(ServerVerifier::looking).await?;
        if let Some(path) = path {
            let call = Call { path: path.to_owned(), ..Call::default() };
            let getting =
                async { Connection::open(stream).await?.status(&call, &self.peer.authority).await };
            let what = match tokio::time::timeout(GET_LIMIT, getting).await {
                // As for a kubelet's probe.
                Ok(Ok(status)) if (200..400).contains(&status.as_u16()) => return Ok(()),
                Ok(Ok(status)) => format!("answered HTTP {} to", status.as_u16()),
                Ok(Err(failure @ (Failure::ClientCertificate(_) | Failure::Starved))) => {
                    return Err(failure);
                }
                Ok(Err(_)) => "broke off".into(),
                Err(_) => "did not answer".into(),
            };
            return Err(Failure::Probe { what, path: path.to_owned() });
        }
        // In TLS 1.3 a server judges the client's certificate after the handshake seems over.
        if wants_certificate
            && let Ok(Err(error)) = tokio::time::timeout(REJECTION_WAIT, stream.read_u8()).await
        {
            return Err(Failure::ClientCertificate(error.to_string()));
        }
        // A clean close keeps the webhook's log free of errors.
        let _ = stream.shutdown().await;
        Ok(())
    }

    /// Sends the same test request that the guard has the apiserver send, so that the two answers
    /// can be compared.
    pub async fn check_auth(&self) -> Result<StatusCode, Failure> {
        let content_type = (CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let call = Call {
            method: Method::POST,
            path: UNUSED_PATH.into(),
            headers: [content_type].into_iter().collect(),
            body: AUTH_CHECK_REVIEW.into(),
        };
        self.connect().await?.status(&call, &self.peer.authority).await
    }

    /// Also returns whether the server asked for a client certificate.
    async fn handshake(
        &self,
        verifier: fn(Bundle, &str) -> Arc<ServerVerifier>,
    ) -> Result<(TlsStream<TcpStream>, bool), Failure> {
        let peer = &self.peer;
        let verifier =
            verifier(peer.bundle.clone().map_err(Failure::Certificate)?, &peer.server_name);
        let place = peer.place.as_ref().map_err(|why| Failure::Connect(why.clone()))?;
        let socket = dial(place).await.map_err(|failure| match failure {
            Failure::Connect(why) if peer.is_vacant => {
                Failure::Connect(format!("{NO_ENDPOINTS} ({why})"))
            }
            other => other,
        })?;
        let alpn: &[&[u8]] = if peer.offer_http2 { &[b"http/1.1", b"h2"] } else { &[b"http/1.1"] };
        let (stream, assessment) =
            handshake_with(&verifier, socket, peer.identity.as_ref(), alpn).await;
        if assessment.is_some() {
            *self.assessment.lock() = assessment;
        }
        Ok((stream?, verifier.wants_client_certificate()))
    }
}
