//! Fewer system calls on a socket, at no cost in memory while it is idle.
//!
//! rustls reads 4 KiB at a time. This reads all that has arrived, into a buffer that it borrows
//! only until rustls has taken it.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;

pub(super) struct ReadAhead {
    stream: TcpStream,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
}

const SIZE: usize = 64 * 1024;
const MAX_SPARE: usize = 4;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

impl ReadAhead {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, buffer: Vec::new(), unread: 0..0 }
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.stream.poll_read_ready(cx))?;
        self.buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; SIZE]);
        let mut filling = ReadBuf::new(&mut self.buffer);
        let read = Pin::new(&mut self.stream).poll_read(cx, &mut filling);
        self.unread = 0..filling.filled().len();
        read
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = if self.unread.is_empty() { self.poll_fill(cx) } else { Poll::Ready(Ok(())) };
        let length = self.unread.len().min(into.remaining());
        into.put_slice(&self.buffer[self.unread.start..][..length]);
        self.unread.start += length;
        if self.unread.is_empty() && !self.buffer.is_empty() {
            let buffer = std::mem::take(&mut self.buffer);
            self.unread = 0..0;
            SPARE
                .with_borrow_mut(|spare| spare.extend((spare.len() < MAX_SPARE).then_some(buffer)));
        }
        read
    }
}

crate::delegate_writes!(ReadAhead, stream);
