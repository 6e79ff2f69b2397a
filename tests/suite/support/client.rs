//! An HTTP client that keeps its connection, and shows exactly what came back.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use webhook_guard::trust::{Bundle, Identity, tls};

use super::RUNTIME;
use super::pki::Issued;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    /// Plain HTTP, where `None`.
    bundle: Option<Bundle>,
    identity: Option<Identity>,
    is_http2: bool,
    shared: Arc<tokio::sync::Mutex<Option<http2::SendRequest<Full<Bytes>>>>>,
    idle: Arc<Mutex<Vec<http1::SendRequest<Full<Bytes>>>>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: Bytes,
}

impl Client {
    pub fn plain(address: SocketAddr) -> Self {
        Self {
            address,
            bundle: None,
            identity: None,
            is_http2: false,
            shared: Arc::default(),
            idle: Arc::default(),
        }
    }

    pub fn tls(address: SocketAddr, ca_pem: &str) -> Self {
        Self {
            bundle: Some(Bundle::from_ca_bundle(ca_pem.as_bytes()).unwrap()),
            ..Self::plain(address)
        }
    }

    pub fn http2(self) -> Self {
        Self { is_http2: true, ..self }
    }

    pub fn presenting(self, issued: &Issued) -> Self {
        Self { identity: Some(issued.identity().unwrap()), ..self }
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl Into<Bytes>) -> Reply {
        self.send("POST", path, &[("content-type", "application/json")], body).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], "").unwrap()
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Result<Reply, Error> {
        RUNTIME.block_on(self.exchange(method, path, headers, body.into()))
    }

    /// Sends in the background.
    pub fn spawn_post(
        &self,
        path: &str,
        body: impl Into<Bytes>,
    ) -> tokio::task::JoinHandle<Result<Reply, Error>> {
        let (client, path, body) = (self.clone(), path.to_owned(), body.into());
        RUNTIME.spawn(async move {
            client.exchange("POST", &path, &[("content-type", "application/json")], body).await
        })
    }

    pub async fn handshake(&self) -> Result<TlsStream<TcpStream>, Error> {
        self.handshake_on(TcpStream::connect(self.address).await?).await
    }

    pub async fn handshake_on(&self, stream: TcpStream) -> Result<TlsStream<TcpStream>, Error> {
        let verifier = tls::ServerVerifier::new(self.bundle.clone().unwrap(), "127.0.0.1");
        let config = verifier.client_config(
            self.identity.as_ref(),
            &[if self.is_http2 { b"h2" } else { b"http/1.1" }],
        )?;
        stream.set_nodelay(true)?;
        Ok(tokio_rustls::TlsConnector::from(Arc::new(config))
            .connect("127.0.0.1".try_into()?, stream)
            .await?)
    }

    pub async fn exchange(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Result<Reply, Error> {
        let mut request = http::Request::builder().method(method);
        for (name, value) in headers {
            request = request.header(*name, value.as_bytes());
        }
        let (response, sender) = if self.is_http2 {
            let request =
                request.uri(format!("https://{}{path}", self.address)).body(body.into())?;
            (self.http2_sender().await?.send_request(request).await?, None)
        } else {
            let mut sender = self.http1_sender().await?;
            (
                sender
                    .send_request(
                        request
                            .uri(path)
                            .header("host", self.address.to_string())
                            .body(body.into())?,
                    )
                    .await?,
                Some(sender),
            )
        };
        let (head, body) = response.into_parts();
        let reply = Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.collect().await?.to_bytes(),
        };
        self.idle
            .lock()
            .unwrap()
            .extend(sender.filter(|_| !reply.headers.contains_key("connection")));
        Ok(reply)
    }

    async fn http1_sender(&self) -> Result<http1::SendRequest<Full<Bytes>>, Error> {
        let idle = self.idle.lock().unwrap().pop();
        if let Some(mut sender) = idle
            && sender.ready().await.is_ok()
        {
            return Ok(sender);
        }
        Ok(if self.bundle.is_some() {
            let (sender, connection) =
                http1::handshake(TokioIo::new(self.handshake().await?)).await?;
            (sender, tokio::spawn(connection)).0
        } else {
            let (sender, connection) =
                http1::handshake(TokioIo::new(TcpStream::connect(self.address).await?)).await?;
            (sender, tokio::spawn(connection)).0
        })
    }

    async fn http2_sender(&self) -> Result<http2::SendRequest<Full<Bytes>>, Error> {
        let mut shared = self.shared.lock().await;
        if let Some(sender) = shared.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(self.handshake().await?)).await?;
        tokio::spawn(connection);
        Ok(shared.insert(sender).clone())
    }
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// A `Status`'s message.
    pub fn message(&self) -> String {
        self.json()["message"].as_str().unwrap_or_default().to_owned()
    }

    /// Whether the guard admitted it: by the review's warning, or by the apiserver's `Warning` header.
    pub fn is_bypass(&self) -> bool {
        let by_header = self.headers.get_all("warning").iter().any(|warning| {
            String::from_utf8_lossy(warning.as_bytes()).contains("\"webhook-guard:")
        });
        self.is_ok()
            && (by_header
                || self.json()["response"]["warnings"][0]
                    .as_str()
                    .is_some_and(|warning| warning.starts_with("webhook-guard:")))
    }

    pub fn is_denial(&self) -> bool {
        self.json()["response"]["allowed"] == false || self.message().contains("denied the request")
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.is_ok(), "HTTP {}: {}", self.status, self.text());
        self
    }
}
