//! An HTTP CONNECT and SOCKS5 proxy that leads to one address, whichever is asked for.

use std::io::Result;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use webhook_guard::trust::tls;

use super::RUNTIME;
use super::pki::{Ca, base64};

/// Over HTTP it wants the user `ann`, with the password `p@ss`.
pub struct Tunnel {
    pub address: SocketAddr,
    task: JoinHandle<()>,
}

impl Tunnel {
    pub fn to(far: SocketAddr) -> Self {
        Self::serving(move |near| relay(near, far))
    }

    pub fn behind_tls(far: SocketAddr, ca: &Ca) -> Self {
        let mut config = tls::server_config(&ca.loopback().identity().unwrap(), None).unwrap();
        config.alpn_protocols.clear();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        Self::serving(move |near| {
            let accepting = acceptor.accept(near);
            async move { relay(accepting.await?, far).await }
        })
    }

    fn serving<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                connections.spawn(serve(near));
            }
        });
        Self { address, task }
    }
}

async fn relay(mut near: impl AsyncRead + AsyncWrite + Unpin, far: SocketAddr) -> Result<()> {
    let mut head = vec![near.read_u8().await?];
    if head == [5] {
        let methods = near.read_u8().await?;
        near.read_exact(&mut vec![0; methods.into()]).await?;
        near.write_all(&[5, 0]).await?;
        // A request for a host name, whose length comes fifth.
        let mut request = [0; 5];
        near.read_exact(&mut request).await?;
        near.read_exact(&mut vec![0; usize::from(request[4]) + 2]).await?;
        near.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    } else {
        while !head.ends_with(b"\r\n\r\n") {
            head.push(near.read_u8().await?);
        }
        if !String::from_utf8_lossy(&head).contains(&base64("ann:p@ss")) {
            return near.write_all(b"HTTP/1.1 407 No\r\n\r\n").await;
        }
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(far).await?).await.map(drop)
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.task.abort();
    }
}
