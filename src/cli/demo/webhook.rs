//! A webhook that denies privileged pods, and whose certificate can be swapped.

use std::error::Error;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::admission::Envelope;
use crate::cli::output::read_input;
use crate::trust::mint::Authority;
use crate::trust::{Identity, tls};

pub struct Webhook {
    pub address: SocketAddr,
    config: watch::Sender<Arc<ServerConfig>>,
}

impl Webhook {
    pub async fn start(signer: &Authority) -> Result<Self, Box<dyn Error>> {
        Self::listen("127.0.0.1:0", config(signer)?).await
    }

    /// As in a pod, with the files of a TLS Secret.
    pub async fn start_in_pod(folder: &Path) -> Result<Self, Box<dyn Error>> {
        let [chain, key] = ["tls.crt", "tls.key"].map(|name| read_input(&folder.join(name)));
        let identity = Identity::from_pem(&chain?, &key?)?;
        Self::listen("0.0.0.0:8443", Arc::new(tls::server_config(&identity, None)?)).await
    }

    async fn listen(address: &str, config: Arc<ServerConfig>) -> Result<Self, Box<dyn Error>> {
        let listener = TcpListener::bind(address)
            .await
            .map_err(|error| format!("cannot listen on {address}: {error}"))?;
        let webhook = Self { address: listener.local_addr()?, config: watch::Sender::new(config) };
        let configs = webhook.config.subscribe();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let mut configs = configs.clone();
                let acceptor = TlsAcceptor::from(configs.borrow_and_update().clone());
                let serving = async move {
                    let stream = TokioIo::new(acceptor.accept(stream).await?);
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, hyper::service::service_fn(judge))
                        .await
                };
                tokio::spawn(async move {
                    tokio::select! { _ = serving => {}, _ = configs.changed() => {} }
                });
            }
        });
        Ok(webhook)
    }

    /// Drops every connection, as a new pod would.
    pub fn restart_under(&self, signer: &Authority) -> Result<(), Box<dyn Error>> {
        self.config.send_replace(config(signer)?);
        Ok(())
    }
}

fn config(signer: &Authority) -> Result<Arc<ServerConfig>, Box<dyn Error>> {
    let mut issued = signer.issue(&["127.0.0.1"], signer.validity())?;
    issued.certificate += &signer.certificate.pem();
    Ok(Arc::new(tls::server_config(&issued.identity()?, None)?))
}

async fn judge(
    request: http::Request<Incoming>,
) -> Result<http::Response<Full<Bytes>>, Box<dyn Error + Send + Sync>> {
    let body = request.collect().await?.to_bytes();
    let envelope = Envelope::read(&body)?;
    let review: Value = serde_json::from_slice(&body)?;
    let mut containers =
        review["request"]["object"]["spec"]["containers"].as_array().into_iter().flatten();
    let response = if containers.any(|container| container["securityContext"]["privileged"] == true)
    {
        json!({"uid": envelope.uid, "allowed": false, "status": {"code": 403, "message": "no privileged pods"}})
    } else {
        json!({"uid": envelope.uid, "allowed": true})
    };
    let answer = json!({"apiVersion": envelope.version.api_version(), "kind": "AdmissionReview", "response": response});
    Ok(http::Response::builder()
        .header("content-type", "application/json")
        .body(answer.to_string().into())?)
}
