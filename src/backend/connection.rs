//! One exchange on an open connection, in whichever version of HTTP the webhook chose.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::Lane;
use super::body::{BodyBuffer, Excess};
use super::{Answer, Call, Capacity, Failure, http1, http2};

pub(super) enum Connection {
    Http1(Box<http1::Connection>),
    /// The count is shared with the pool, and is the number of streams in use.
    Http2(http2::Connection, Arc<()>),
}

pub(super) struct Exchanged {
    pub answer: Answer,
    pub is_reusable: bool,
}

pub(super) enum Broken {
    /// The connection may have been dead before the request was sent.
    BeforeHead(Failure),
    /// The webhook had begun to answer, so the call is not tried again. `From<Failure>` gives this.
    InBody(Failure),
}

impl Connection {
    pub async fn open(stream: TlsStream<TcpStream>) -> Result<Self, Failure> {
        Ok(match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => Self::Http2(http2::Connection::open(stream).await?, Arc::default()),
            _ => Self::Http1(http1::Connection::new(stream)),
        })
    }

    /// Leaves the body unread, and so the connection unusable.
    pub async fn status(mut self, call: &Call, authority: &str) -> Result<StatusCode, Failure> {
        Ok(match &mut self {
            Self::Http1(connection) => connection.send(call, authority)?.head().await?.status,
            Self::Http2(connection, _) => connection.send(call, authority).await?.status(),
        })
    }

    pub async fn exchange(
        &mut self,
        call: &Call,
        authority: &str,
        lane: Lane,
        capacity: &Capacity,
    ) -> Result<Exchanged, Broken> {
        match self {
            Self::Http1(connection) => {
                let mut exchange = connection.send(call, authority).map_err(Broken::BeforeHead)?;
                let head = exchange.head().await.map_err(Broken::BeforeHead)?;
                let mut body =
                    BodyBuffer::new(head.body.remaining(), capacity).map_err(Failure::from)?;
                let read = exchange.body(head.body, |data| keep(&mut body, data, lane)).await;
                let is_reusable = read.is_ok() && head.keeps_alive && exchange.is_clean();
                read.or_else(|failure| forgive(head.status, failure))?;
                Ok(Exchanged { answer: answer(head.status, head.headers, body)?, is_reusable })
            }
            // Boxed, so that the usual request does not carry its state.
            Self::Http2(connection, _) => {
                Box::pin(exchange_http2(connection, call, authority, lane, capacity)).await
            }
        }
    }
}

async fn exchange_http2(
    connection: &mut http2::Connection,
    call: &Call,
    authority: &str,
    lane: Lane,
    capacity: &Capacity,
) -> Result<Exchanged, Broken> {
    let response = connection.send(call, authority).await.map_err(Broken::BeforeHead)?;
    let (head, mut frames) = response.into_parts();
    let mut body = BodyBuffer::new(frames.size_hint().exact(), capacity).map_err(Failure::from)?;
    while let Some(frame) = frames.frame().await {
        match frame {
            Ok(frame) => keep(&mut body, frame.data_ref().map_or(&[], |data| data), lane)?,
            Err(error) => {
                forgive(head.status, Failure::from_http2(&error))?;
                break;
            }
        }
    }
    Ok(Exchanged { answer: answer(head.status, head.headers, body)?, is_reusable: true })
}

/// Goes on reading when the lane's budget is used up. That is the guard's failure, and must not
/// become a bypass; only an answer over the size limit is the webhook's.
fn keep(body: &mut BodyBuffer<'_>, data: &[u8], lane: Lane) -> Result<(), Failure> {
    if body.push(data, |_| lane) == Err(Excess::Size) { Err(Failure::TooLarge) } else { Ok(()) }
}

/// Ignores a broken body after an error status, because Go still follows a redirect or a
/// `Retry-After` then.
fn forgive(status: StatusCode, failure: Failure) -> Result<(), Failure> {
    if status.is_success() || matches!(failure, Failure::TooLarge) { Err(failure) } else { Ok(()) }
}

fn answer(status: StatusCode, headers: HeaderMap, body: BodyBuffer<'_>) -> Result<Answer, Failure> {
    let mut answer = Answer::new(body.finish()?);
    *answer.status_mut() = status;
    *answer.headers_mut() = headers;
    Ok(answer)
}

impl From<Failure> for Broken {
    fn from(failure: Failure) -> Self {
        Self::InBody(failure)
    }
}
