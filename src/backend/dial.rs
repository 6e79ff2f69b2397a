//! Opens a TCP connection to a webhook, without cluster DNS.

use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use super::Failure;
use crate::model::{Endpoint, Place};

/// How long one of a name's addresses may stay silent before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(150);

pub(super) async fn dial(place: &Place) -> Result<TcpStream, Failure> {
    static DIALS: AtomicUsize = AtomicUsize::new(0);
    let mut addresses = match place {
        Place::Host(host, port) => {
            let found = tokio::net::lookup_host((host.as_str(), *port)).await;
            found.map_err(|error| failure(host, &error))?.collect()
        }
        Place::ClusterIp(address) | Place::Endpoint(Endpoint { address, .. }) => vec![*address],
    };
    // Rotate the addresses of the resolver's preferred IP family, so that a retry may reach another
    // replica.
    let family =
        addresses.iter().take_while(|address| address.is_ipv4() == addresses[0].is_ipv4()).count();
    addresses[..family].rotate_left(DIALS.fetch_add(1, Relaxed) % family.max(1));
    let stream = race(addresses).await?;
    // Keep-alives find a pooled connection whose peer vanished before a request does.
    let idle = Duration::from_secs(5);
    let interval = Duration::from_secs(1);
    let keepalive = TcpKeepalive::new().with_time(idle).with_interval(interval);
    let tuned = SockRef::from(&stream).set_tcp_keepalive(&keepalive).and(stream.set_nodelay(true));
    tuned.map(|()| stream).map_err(|error| Failure::Reset(error.to_string()))
}

async fn race(addresses: Vec<SocketAddr>) -> Result<TcpStream, Failure> {
    let connect = |address| async move {
        TcpStream::connect(address).await.map_err(|error| failure(&address, &error))
    };
    let mut waiting = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_failure = Failure::Connect("it has no address".into());
    loop {
        attempts.extend(waiting.next().map(connect));
        tokio::select! {
            finished = attempts.next() => match finished {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(failure)) => last_failure = failure,
                None => return Err(last_failure),
            },
            () = tokio::time::sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
}

fn failure(address: &dyn std::fmt::Display, error: &std::io::Error) -> Failure {
    #[cfg(unix)]
    {
        use rustix::io::Errno;
        if let Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) =
            Errno::from_io_error(error)
        {
            return Failure::Starved;
        }
    }
    Failure::Connect(format!("{address}: {error}"))
}
