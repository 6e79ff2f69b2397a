//! A webhook that allows every pod, and whose certificate can be swapped.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::admission::Envelope;
use crate::trust::mint::Authority;
use crate::trust::tls;

pub struct Webhook {
    pub address: SocketAddr,
    config: watch::Sender<Arc<ServerConfig>>,
}

impl Webhook {
    pub async fn start(signer: &Authority) -> Result<Self, Box<dyn Error>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let webhook =
            Self { address: listener.local_addr()?, config: watch::Sender::new(config(signer)?) };
        let configs = webhook.config.subscribe();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let mut configs = configs.clone();
                let acceptor = TlsAcceptor::from(configs.borrow_and_update().clone());
                let serving = async move {
                    let stream = TokioIo::new(acceptor.accept(stream).await?);
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, hyper::service::service_fn(allow))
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

async fn allow(
    request: http::Request<Incoming>,
) -> Result<http::Response<Full<Bytes>>, Box<dyn Error + Send + Sync>> {
    let review = Envelope::read(&request.collect().await?.to_bytes())?;
    let answer = json!({"apiVersion": review.version.api_version(), "kind": "AdmissionReview", "response": {"uid": review.uid, "allowed": true}});
    Ok(http::Response::builder()
        .header("content-type", "application/json")
        .body(answer.to_string().into())?)
}
