//! TLS and HTTP on a new connection, as tolerant as the apiserver's own client.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Failure;
use crate::trust::tls::ServerJudge;
use crate::trust::{Assessment, Bundle, Identity};

pub(super) enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

/// A full handshake, with what the server's chain turned out to be if it got that far.
pub async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    server_name: &str,
    bundle: &Bundle,
    identity: Option<&Identity>,
    alpn: &[&[u8]],
) -> (Result<TlsStream<S>, Failure>, Option<Assessment>) {
    let judge = ServerJudge::new(bundle.clone(), server_name);
    let connected = async {
        let name = ServerName::try_from(server_name.to_owned()).map_err(io::Error::other)?;
        let config = judge.client_config(identity, alpn).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, stream).await
    };
    let (connected, assessment) = (connected.await, judge.assessment());
    let explain = |error: io::Error| match assessment.as_ref().and_then(|seen| seen.problem.clone())
    {
        Some(problem) => Failure::Certificate(problem),
        None => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(
                rustls::Error::AlertReceived(rustls::AlertDescription::HandshakeFailure)
                | rustls::Error::PeerIncompatible(_),
            ) => Failure::Handshake(format!(
                "{error}; it may want a client certificate, or offer only CBC ciphers, which the guard's TLS library lacks though the apiserver may accept them"
            )),
            Some(_) => Failure::Handshake(error.to_string()),
            None => Failure::Reset(format!("{error}, during the TLS handshake")),
        },
    };
    (connected.map_err(explain), assessment)
}

pub(super) async fn speak_http(stream: TlsStream<TcpStream>) -> hyper::Result<Sender> {
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let io = TokioIo::new(PlainEof(stream));
    if is_http2 {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .max_header_list_size(1 << 20)
            .handshake(io)
            .await?;
        tokio::spawn(connection);
        return Ok(Sender::Http2(sender));
    }
    // Go reads a denial behind each of these oddities.
    let (sender, connection) = http1::Builder::new()
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(1024)
        .handshake(io)
        .await?;
    tokio::spawn(connection);
    Ok(Sender::Http1(sender))
}

/// Reads a close without `close_notify` as the end, as Go does. Simple servers end a body that
/// way, and a truncated verdict still fails to parse.
struct PlainEof(TlsStream<TcpStream>);

impl AsyncRead for PlainEof {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            other => other,
        })
    }
}

crate::delegate_writes!(PlainEof, 0);
