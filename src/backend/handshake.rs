//! TLS on a new connection to a webhook.

use std::io;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::io::AsyncWriteExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Failure;
use crate::trust::tls::ServerVerifier;
use crate::trust::{Assessment, Bundle, Identity};

/// A full handshake, with what the server's chain turned out to be if it got that far.
pub async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    server_name: &str,
    bundle: &Bundle,
    identity: Option<&Identity>,
    alpn: &[&[u8]],
) -> (Result<TlsStream<S>, Failure>, Option<Assessment>) {
    handshake_with(&ServerVerifier::new(bundle.clone(), server_name), stream, identity, alpn).await
}

pub(super) async fn handshake_with<S: AsyncRead + AsyncWrite + Unpin>(
    verifier: &Arc<ServerVerifier>,
    stream: S,
    identity: Option<&Identity>,
    alpn: &[&[u8]],
) -> (Result<TlsStream<S>, Failure>, Option<Assessment>) {
    let connected = async {
        let name = ServerName::try_from(verifier.name.clone()).map_err(io::Error::other)?;
        let config = verifier.client_config(identity, alpn).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    };
    let mut connected = connected.await;
    let assessment = verifier.take_assessment();
    // No caller gets a stream to a server that is not trusted, whatever the verifier let pass.
    if let (Ok(stream), Some(Assessment { problem: Some(_), .. })) = (&mut connected, &assessment) {
        let _ = stream.shutdown().await;
        connected = Err(io::ErrorKind::PermissionDenied.into());
    }
    let explain = |error: io::Error| match assessment.as_ref().and_then(|seen| seen.problem.clone())
    {
        Some(problem) => Failure::Certificate(problem),
        None => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(_)) if verifier.wants_client_certificate() => {
                Failure::ClientCertificate(error.to_string())
            }
            Some(
                rustls::Error::AlertReceived(rustls::AlertDescription::HandshakeFailure)
                | rustls::Error::PeerIncompatible(_),
            ) => Failure::NothingInCommon(error.to_string()),
            Some(_) => Failure::Handshake(error.to_string()),
            None => Failure::Reset(format!("{error}, during the TLS handshake")),
        },
    };
    (connected.map_err(explain), assessment)
}
