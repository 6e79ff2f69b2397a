//! HTTP/1.1 with a webhook, one request at a time, on the caller's own task.
//!
//! hyper's client is not used here for two reasons. It refuses answers that the apiserver reads,
//! which would turn a denial into a bypass. And it runs each connection on a task of its own.

mod body;
mod head;
mod line;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Buf;
use bytes::buf::Chain;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

pub use self::body::BodyReader;
pub use self::head::{Head, HeadReader};
use super::{Call, Failure};
use crate::admission::CallError;

pub(super) struct Connection(TlsStream<TcpStream>);

/// One request and its answer. It reads while it writes, since a webhook may answer early.
pub(super) struct Exchange<'a> {
    stream: &'a mut TlsStream<TcpStream>,
    unsent: Chain<io::Cursor<Vec<u8>>, &'a [u8]>,
    request: Request,
    /// What broke the connection, kept while the bytes that came before it are read.
    breakage: Option<Failure>,
}

#[derive(PartialEq)]
enum Request {
    Sending,
    Sent,
    Abandoned,
}

/// An answer that Go's client would not read either.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

impl From<Malformed> for Failure {
    fn from(_: Malformed) -> Self {
        Self::Answer(CallError::Undecodable)
    }
}

impl Connection {
    pub fn new(stream: TlsStream<TcpStream>) -> Box<Self> {
        Box::new(Self(stream))
    }

    /// False once the webhook has closed it, or has said something unasked.
    pub fn is_quiet(&mut self) -> bool {
        Pin::new(&mut self.0).poll_fill_buf(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    pub fn send<'a>(
        &'a mut self,
        call: &'a Call,
        authority: &str,
    ) -> Result<Exchange<'a>, Failure> {
        let head = request_head(call, authority).ok_or_else(|| {
            Failure::Connect("its address is unusable: it holds a space or a control code".into())
        })?;
        let unsent = io::Cursor::new(head).chain(&call.body[..]);
        Ok(Exchange { stream: &mut self.0, unsent, request: Request::Sending, breakage: None })
    }
}

impl Drop for Connection {
    /// A clean close keeps the webhook's log free of errors.
    fn drop(&mut self) {
        let _ = Pin::new(&mut self.0).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}

impl Exchange<'_> {
    pub async fn head(&mut self) -> Result<Head, Failure> {
        let mut reader = HeadReader::default();
        self.receive(
            |input| if input.is_empty() { Err(closed_early()) } else { Ok(reader.read(input)?) },
        )
        .await
    }

    pub async fn body(
        &mut self,
        mut reader: BodyReader,
        mut keep: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if reader.is_done() {
            return Ok(());
        }
        self.receive(|input| {
            if input.is_empty() {
                return reader.ends_at_close().then_some(Some(())).ok_or_else(closed_early);
            }
            while let Some(data) = reader.read(input)? {
                keep(data)?;
            }
            Ok(reader.is_done().then_some(()))
        })
        .await
    }

    /// Whether the whole request went out, and nothing broke. If not, no other may follow it.
    pub fn is_clean(&self) -> bool {
        self.request == Request::Sent && self.breakage.is_none()
    }

    /// Hands what arrives to `take` until that has a result. Empty input is the connection's end.
    fn receive<T>(
        &mut self,
        mut take: impl FnMut(&mut &[u8]) -> Result<Option<T>, Failure>,
    ) -> impl Future<Output = Result<T, Failure>> {
        poll_fn(move |cx| {
            // A failed write is not the last word: a denial may be waiting to be read.
            if self.request == Request::Sending
                && let Poll::Ready(written) = self.poll_send(cx)
            {
                self.request = if written.is_ok() { Request::Sent } else { Request::Abandoned };
            }
            loop {
                let is_drained = |_: &mut Failure| self.stream.get_ref().1.wants_read();
                if let Some(breakage) = self.breakage.take_if(is_drained) {
                    return Poll::Ready(Err(breakage));
                }
                let mut input = match ready!(Pin::new(&mut *self.stream).poll_fill_buf(cx)) {
                    Ok(input) => input,
                    // As in Go, a close without `close_notify` is the end. Simple servers end a
                    // body that way, and a truncated verdict still fails to parse.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => &[],
                    // rustls reports a bad record ahead of the good ones that came with it.
                    Err(error) => match self.breakage.replace(Failure::from_transport(&error)) {
                        None => continue,
                        Some(first) => return Poll::Ready(Err(first)),
                    },
                };
                let arrived = input.len();
                let taken = take(&mut input);
                let used = arrived - input.len();
                Pin::new(&mut *self.stream).consume(used);
                if let Some(result) = taken.transpose() {
                    return Poll::Ready(result);
                }
            }
        })
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unsent.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 2];
            let count = self.unsent.chunks_vectored(&mut slices);
            match ready!(Pin::new(&mut *self.stream).poll_write_vectored(cx, &slices[..count]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
        Pin::new(&mut *self.stream).poll_flush(cx)
    }
}

/// `None` where the path or the host could inject a header. `HeaderValue` has checked the rest.
fn request_head(call: &Call, authority: &str) -> Option<Vec<u8>> {
    let is_one_word = |text: &str| text.bytes().all(|byte| byte > b' ' && byte != 0x7f);
    if !is_one_word(&call.path) || !is_one_word(authority) {
        return None;
    }
    let mut head = Vec::with_capacity(512);
    for part in [call.method.as_str(), " ", &call.path, " HTTP/1.1\r\nhost: ", authority, "\r\n"] {
        head.extend_from_slice(part.as_bytes());
    }
    for (name, value) in call.onward_headers() {
        for part in [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"] {
            head.extend_from_slice(part);
        }
    }
    if !call.body.is_empty() {
        write!(head, "content-length: {}\r\n", call.body.len()).ok()?;
    }
    head.extend_from_slice(b"\r\n");
    Some(head)
}

fn closed_early() -> Failure {
    Failure::Reset("connection closed before the answer was complete".into())
}
