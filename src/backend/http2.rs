//! HTTP/2 with a webhook, which the apiserver offers only to a loopback URL.

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::call::RelayedHeaders;
use super::{Call, Failure};

#[derive(Clone)]
pub(super) struct Connection(SendRequest<Full<Bytes>>);

impl Connection {
    pub async fn open(stream: TlsStream<TcpStream>) -> Result<Self, Failure> {
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .max_header_list_size(1 << 20)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| Failure::from_http2(&error))?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub async fn send(
        &mut self,
        call: &Call,
        authority: &str,
    ) -> Result<Response<Incoming>, Failure> {
        let uri = Uri::builder().scheme("https").authority(authority).path_and_query(&call.path);
        let mut request = Request::builder().method(&call.method);
        for (name, value) in call.onward_headers() {
            request = request.header(name, value);
        }
        let request = uri.build().and_then(|uri| request.uri(uri).body(call.body.clone().into()));
        let request =
            request.map_err(|why| Failure::Connect(format!("its address is unusable: {why}")))?;
        let mut response =
            self.0.send_request(request).await.map_err(|error| Failure::from_http2(&error))?;
        let mut relayed = RelayedHeaders::default();
        response
            .headers()
            .iter()
            .for_each(|(name, value)| relayed.add(name.clone(), value.clone()));
        *response.headers_mut() = relayed.kept;
        Ok(response)
    }
}
