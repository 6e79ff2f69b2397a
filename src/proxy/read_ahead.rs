//! Reads all that has arrived on a socket, where rustls would read 4 KiB at a time.
//!
//! Without it, a 1 MB review over HTTP/1.1 takes 5-10% more CPU. A `BufReader` would pin its buffer
//! on each idle connection, so this borrows one only until rustls has taken the bytes.

use std::cell::RefCell;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::tcp::ReadHalf;
use tokio_util::io::poll_read_buf;

pub(super) struct ReadAhead<'a> {
    socket: ReadHalf<'a>,
    unread: Cursor<Vec<u8>>,
}

const SIZE: usize = 64 * 1024;
const MAX_IDLE_BUFFERS: usize = 4;

thread_local! {
    static IDLE_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

impl<'a> ReadAhead<'a> {
    pub fn new(socket: ReadHalf<'a>) -> Self {
        Self { socket, unread: Cursor::default() }
    }
}

impl AsyncRead for ReadAhead<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, unread } = self.get_mut();
        let mut read = Poll::Ready(Ok(0));
        if !unread.has_remaining() {
            ready!(socket.as_ref().poll_read_ready(cx))?;
            let idle = IDLE_BUFFERS.with_borrow_mut(Vec::pop);
            *unread = Cursor::new(idle.unwrap_or_else(|| Vec::with_capacity(SIZE)));
            read = poll_read_buf(Pin::new(socket), cx, unread.get_mut());
        }
        let length = unread.remaining().min(into.remaining());
        into.put_slice(&unread.chunk()[..length]);
        unread.advance(length);
        if !unread.has_remaining() {
            let mut buffer = std::mem::take(unread).into_inner();
            buffer.clear();
            IDLE_BUFFERS.with_borrow_mut(|idle| {
                idle.push(buffer);
                idle.truncate(MAX_IDLE_BUFFERS);
            });
        }
        read.map_ok(drop)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn connections_that_share_buffers_get_their_own_bytes_and_hold_none_while_idle() {
        let transfer = async |seed: u8| {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let sent: Vec<_> = (0..3 * SIZE + 7).map(|at| (at % 251) as u8 ^ seed).collect();
            let mut sender = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (mut socket, _) = listener.accept().await.unwrap();
            let mut reader = ReadAhead::new(socket.split().0);
            let mut got = Vec::new();
            let sending = async {
                sender.write_all(&sent).await.unwrap();
                sender.shutdown().await.unwrap();
            };
            let reading = async {
                while (&mut reader).take(1000).read_to_end(&mut got).await.unwrap() > 0 {
                    tokio::task::yield_now().await;
                }
            };
            tokio::join!(sending, reading);
            assert!(got == sent && reader.unread.get_ref().capacity() == 0);
        };
        tokio::join!(transfer(1), transfer(2));
    }
}
