//! Fewer system calls on a socket, at no cost in memory while it is idle.
//!
//! rustls reads 4 KiB at a time. This reads all that has arrived, into a buffer that it borrows
//! only until rustls has taken it. It also tells the stall timer that bytes have come.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

pub struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    /// Set whenever bytes arrive.
    heard: Option<Arc<AtomicBool>>,
}

const SIZE: usize = 64 * 1024;
const MAX_SPARE: usize = 4;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, buffer: Vec::new(), unread: 0..0, heard: None }
    }

    /// Sets `flag` if bytes are waiting, and from now on whenever more arrive.
    pub fn report_to(&mut self, flag: Arc<AtomicBool>) {
        flag.fetch_or(!self.unread.is_empty(), Relaxed);
        self.heard = Some(flag);
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.stream.poll_read_ready(cx))?;
        self.buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; SIZE]);
        let mut filling = ReadBuf::new(&mut self.buffer);
        let read = Pin::new(&mut self.stream).poll_read(cx, &mut filling);
        self.unread = 0..filling.filled().len();
        if let Some(flag) = self.heard.as_ref().filter(|_| read.is_ready()) {
            flag.store(true, Relaxed);
        }
        read
    }
}

impl AsyncRead for Socket {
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

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // `send` skips the file layer that `writev` goes through.
            [record] => self.poll_write(cx, record),
            _ => Pin::new(&mut self.stream).poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
