//! A webhook that answers as a test tells it to, and breaks in every way that real ones do.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use webhook_guard::trust::tls::{self, ClientAuth};

use super::client::Error;
use super::pki::{Ca, Issued, base64, days};
use super::{RUNTIME, free_address};

pub struct Webhook {
    pub address: SocketAddr,
    pub ca: Ca,
    pub names: Vec<String>,
    /// What the next [`Self::restart`] listens with.
    pub listener: Listener,
    shared: Arc<Shared>,
    running: Option<JoinHandle<()>>,
}

#[derive(Clone)]
pub struct Listener {
    pub certificate: Issued,
    pub clients: Option<ClientAuth>,
    pub is_http2: bool,
    pub manner: Manner,
    /// What each new connection costs it, one at a time.
    pub accept_time: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Normal,
    Refuse,
    Reset,
    /// The accept queue is full, so SYNs get no answer.
    BlackHole,
    /// Writes an answer's body as the whole HTTP/1.1 response, and closes without `close_notify`.
    Raw,
    /// As `Raw`, with bytes that are not TLS after it, in the same packet.
    Garbling,
    /// As `Raw`, having read only as far as the object. It then closes, or else hangs.
    Hasty {
        closes: bool,
    },
}

/// A request that reached the webhook.
#[derive(Clone)]
pub struct Seen {
    pub method: String,
    pub uri: http::Uri,
    pub headers: http::HeaderMap,
    pub body: Bytes,
    pub is_http2: bool,
    pub connection: usize,
}

#[derive(Clone)]
pub enum Answer {
    Http(u16, Vec<(&'static str, String)>, Bytes),
    /// Once the gate holds `true`.
    Gated(watch::Receiver<bool>, Box<Answer>),
    After(Duration, Box<Answer>),
    Hang,
    Drip,
    Endless,
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Refused,
    Reset,
    BlackHoled,
    Hung,
    Dripping,
    Http500,
    Html,
    WrongUid,
    Expired,
    WrongName,
    RegeneratedCa,
}

type Handler = Arc<dyn Fn(&Seen) -> Answer + Send + Sync>;

struct Shared {
    handler: Mutex<Handler>,
    seen: Mutex<Vec<Seen>>,
    is_frozen: watch::Sender<bool>,
    accepted: AtomicUsize,
    complaints: AtomicUsize,
    serves_any_path: AtomicBool,
    tls: Mutex<Option<Arc<rustls::ServerConfig>>>,
}

impl Webhook {
    pub fn start() -> Self {
        Self::at(free_address(), &["127.0.0.1"])
    }

    pub fn at(address: SocketAddr, names: &[&str]) -> Self {
        let ca = Ca::new("webhook-ca");
        let listener = Listener {
            certificate: ca.issue(names),
            clients: None,
            is_http2: false,
            manner: Manner::Normal,
            accept_time: Duration::ZERO,
        };
        let shared = Arc::new(Shared {
            handler: Mutex::new(Arc::new(by_name)),
            seen: Mutex::default(),
            is_frozen: watch::Sender::new(false),
            accepted: 0.into(),
            complaints: 0.into(),
            serves_any_path: false.into(),
            tls: Mutex::default(),
        });
        let mut webhook = Self {
            address,
            ca,
            names: names.iter().map(|name| (*name).into()).collect(),
            listener,
            shared,
            running: None,
        };
        webhook.restart();
        webhook
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn client_config(&self, path: &str) -> Value {
        json!({"url": format!("{}{path}", self.url()), "caBundle": self.ca.base64()})
    }

    pub fn answer(&self, handler: impl Fn(&Seen) -> Answer + Send + Sync + 'static) {
        *self.shared.handler.lock().unwrap() = Arc::new(handler);
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.shared.seen.lock().unwrap().clone()
    }

    /// What it has seen since the last call.
    pub fn take_seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.shared.seen.lock().unwrap())
    }

    /// The requests for the object `name`.
    pub fn seen_for(&self, name: &str) -> Vec<Seen> {
        self.seen().into_iter().filter(|seen| seen.name() == name).collect()
    }

    /// How many connections it has accepted.
    pub fn accepted(&self) -> usize {
        self.shared.accepted.load(Ordering::Relaxed)
    }

    /// How many errors a Go server would have logged: failed handshakes, and calls to the witnesses' path.
    pub fn complaints(&self) -> usize {
        self.shared.complaints.load(Ordering::Relaxed)
    }

    /// Gives its handler the calls to the witnesses' path too, which otherwise get a 404.
    pub fn serve_any_path(&self) {
        self.shared.serves_any_path.store(true, Ordering::Relaxed);
    }

    /// As SIGSTOP does: its connections stay open, and new ones queue in the kernel.
    pub fn freeze(&self, is_frozen: bool) {
        self.shared.is_frozen.send_replace(is_frozen);
    }

    pub fn inject(&mut self, fault: Fault) {
        let names: Vec<_> = self.names.iter().map(String::as_str).collect();
        match fault {
            Fault::Refused => self.listener.manner = Manner::Refuse,
            Fault::Reset => self.listener.manner = Manner::Reset,
            Fault::BlackHoled => self.listener.manner = Manner::BlackHole,
            Fault::Hung => self.answer(|_| Answer::Hang),
            Fault::Dripping => self.answer(|_| Answer::Drip),
            Fault::Http500 => self.answer(|_| Answer::body(500, "boom")),
            Fault::Html => self.answer(|_| {
                Answer::Http(
                    200,
                    vec![("content-type", "text/html".into())],
                    "<html><body>Welcome!</body></html>".into(),
                )
            }),
            Fault::WrongUid => {
                self.answer(|seen| seen.respond(json!({"uid": "another", "allowed": true})))
            }
            Fault::Expired => {
                self.listener.certificate = self.ca.0.issue(&names, days(-2, -1)).unwrap()
            }
            Fault::WrongName => self.listener.certificate = self.ca.issue(&["other.example"]),
            Fault::RegeneratedCa => self.listener.certificate = Ca::new("webhook-ca").issue(&names),
        }
        self.restart();
    }

    pub fn cure(&mut self) {
        self.listener.certificate =
            self.ca.issue(&self.names.iter().map(String::as_str).collect::<Vec<_>>());
        self.listener.manner = Manner::Normal;
        self.answer(by_name);
        self.freeze(false);
        self.restart();
    }

    /// Drops every connection, as a new pod would.
    pub fn restart(&mut self) {
        self.stop();
        let (Listener { certificate, clients, is_http2, manner, .. }, shared) =
            (self.listener.clone(), self.shared.clone());
        if manner == Manner::Refuse {
            return;
        }
        let mut config =
            tls::server_config(&certificate.identity().unwrap(), clients.as_ref()).unwrap();
        config.alpn_protocols = vec![if is_http2 { b"h2".to_vec() } else { b"http/1.1".to_vec() }];
        self.serve(config, manner, shared);
    }

    /// For new connections only, as when a server reloads its files.
    pub fn swap_certificate(&self, issued: &Issued) {
        let mut config = tls::server_config(&issued.identity().unwrap(), None).unwrap();
        config.alpn_protocols.clear();
        *self.shared.tls.lock().unwrap() = Some(Arc::new(config));
    }

    /// For chains that the guard itself would refuse to load.
    pub fn restart_with(&mut self, config: rustls::ServerConfig) {
        self.stop();
        self.serve(config, Manner::Normal, self.shared.clone());
    }

    fn serve(&mut self, config: rustls::ServerConfig, manner: Manner, shared: Arc<Shared>) {
        let _context = RUNTIME.enter();
        // A child process that another test is just starting may still hold the old socket.
        let listener = super::wait_for("the webhook's port is free", || {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket
                .bind(self.address)
                .and_then(|()| socket.listen(if manner == Manner::BlackHole { 0 } else { 1024 }))
                .ok()
        });
        let filler = (manner == Manner::BlackHole).then(|| {
            std::net::TcpStream::connect_timeout(&self.address, Duration::from_millis(100))
        });
        *shared.tls.lock().unwrap() = Some(Arc::new(config));
        let accept_time = self.listener.accept_time;
        self.running = Some(RUNTIME.spawn(async move {
            if let Some(_filler) = filler {
                std::future::pending::<()>().await;
            }
            let mut connections = JoinSet::new();
            for connection in 0.. {
                let Ok((stream, _)) = listener.accept().await else { continue };
                shared.await_thaw().await;
                shared.accepted.fetch_add(1, Ordering::Relaxed);
                if !accept_time.is_zero() {
                    tokio::time::sleep(accept_time).await;
                }
                while connections.try_join_next().is_some() {}
                connections.spawn(serve_connection(
                    stream,
                    shared.tls.lock().unwrap().clone().unwrap().into(),
                    manner,
                    shared.clone(),
                    connection,
                ));
            }
        }));
    }

    fn stop(&mut self) {
        if let Some(running) = self.running.take() {
            running.abort();
            let _ = RUNTIME.block_on(running);
        }
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The default policy: denies what is named `deny…`, and labels what is named `mutate…` on `/mutate`.
pub fn by_name(seen: &Seen) -> Answer {
    match seen.name() {
        name if name.starts_with("deny") => seen.deny("the policy says no"),
        name if name.starts_with("mutate") && seen.uri.path().ends_with("/mutate") => seen
            .patch(json!([{"op": "add", "path": "/metadata/labels", "value": {"mutated": "yes"}}])),
        _ => seen.allow(),
    }
}

impl Seen {
    pub fn review(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn name(&self) -> String {
        webhook_guard::admission::Envelope::read(&self.body)
            .map(|envelope| envelope.name)
            .unwrap_or_default()
    }

    pub fn allow(&self) -> Answer {
        self.respond(json!({"allowed": true}))
    }

    pub fn deny(&self, message: &str) -> Answer {
        self.respond(json!({"allowed": false, "status": {"code": 403, "message": message}}))
    }

    pub fn patch(&self, patch: Value) -> Answer {
        self.respond(
            json!({"allowed": true, "patchType": "JSONPatch", "patch": base64(patch.to_string())}),
        )
    }

    pub fn respond(&self, mut response: Value) -> Answer {
        let Ok(request) = webhook_guard::admission::Envelope::read(&self.body) else {
            return Answer::body(204, "");
        };
        response.as_object_mut().unwrap().entry("uid").or_insert(request.uid.into());
        Answer::body(200, json!({"apiVersion": request.version.api_version(), "kind": "AdmissionReview", "response": response}).to_string())
    }
}

impl Answer {
    pub fn body(status: u16, body: impl Into<Bytes>) -> Self {
        Self::Http(status, vec![("content-type", "application/json".into())], body.into())
    }

    pub fn after(self, delay: Duration) -> Self {
        Self::After(delay, Box::new(self))
    }

    async fn send(mut self) -> Result<http::Response<UnsyncBoxBody<Bytes, Infallible>>, io::Error> {
        if let Self::After(delay, then) = self {
            tokio::time::sleep(delay).await;
            self = *then;
        }
        while let Self::Gated(mut gate, then) = self {
            gate.wait_for(|is_open| *is_open).await.map(drop).map_err(io::Error::other)?;
            self = *then;
        }
        let repeat = |chunk: Bytes, pause| {
            let frames = stream::repeat(chunk).then(move |chunk| async move {
                (tokio::time::sleep(pause).await, Ok(Frame::data(chunk))).1
            });
            http::Response::new(StreamBody::new(frames).boxed_unsync())
        };
        match self {
            Self::Http(status, headers, body) => {
                let response = headers
                    .into_iter()
                    .fold(http::Response::builder().status(status), |response, (name, value)| {
                        response.header(name, value)
                    });
                Ok(response.body(Full::new(body).boxed_unsync()).unwrap())
            }
            Self::Drip => Ok(repeat(" ".into(), Duration::from_millis(100))),
            Self::Endless => Ok(repeat(vec![b' '; 1 << 20].into(), Duration::ZERO)),
            Self::Abort => Err(io::Error::other("aborted")),
            Self::Hang | Self::Gated(..) | Self::After(..) => std::future::pending().await,
        }
    }
}

impl Shared {
    async fn await_thaw(&self) {
        self.is_frozen.subscribe().wait_for(|is_frozen| !is_frozen).await.map(drop).unwrap();
    }

    fn handle(&self, seen: Seen) -> Answer {
        let is_witness = seen.uri.path() == "/webhook-guard-witness";
        self.complaints.fetch_add(is_witness.into(), Ordering::Relaxed);
        if is_witness && !self.serves_any_path.load(Ordering::Relaxed) {
            return Answer::Http(
                404,
                vec![("content-type", "text/plain".into())],
                "not found".into(),
            );
        }
        let handler = self.handler.lock().unwrap().clone();
        let answer = handler(&seen);
        self.seen.lock().unwrap().push(seen);
        answer
    }
}

async fn serve_connection(
    stream: TcpStream,
    acceptor: tokio_rustls::TlsAcceptor,
    manner: Manner,
    shared: Arc<Shared>,
    connection: usize,
) -> Result<(), Error> {
    stream.set_nodelay(true)?;
    if manner == Manner::Reset {
        return Ok(socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?);
    }
    let stream = acceptor.accept(stream).await;
    shared.complaints.fetch_add(stream.is_err().into(), Ordering::Relaxed);
    let mut stream = stream?;
    if matches!(manner, Manner::Raw | Manner::Garbling | Manner::Hasty { .. }) {
        let mut request = Vec::new();
        let last = if matches!(manner, Manner::Hasty { .. }) { r#""object":"# } else { "}\n" };
        while !request.ends_with(last.as_bytes()) {
            request.push(stream.read_u8().await?);
        }
        let body = request
            .split_off(request.windows(4).position(|window| window == b"\r\n\r\n").unwrap() + 4)
            .into();
        let seen = Seen {
            method: "POST".into(),
            uri: http::Uri::default(),
            headers: http::HeaderMap::new(),
            body,
            is_http2: false,
            connection,
        };
        let Answer::Http(.., raw) = shared.handle(seen) else { return Ok(()) };
        if manner == Manner::Garbling {
            let ((socket, tls), mut packet) = (stream.get_mut(), Vec::new());
            std::io::Write::write_all(&mut tls.writer(), &raw)?;
            tls.write_tls(&mut packet)?;
            return Ok(socket.write_all(&[&packet[..], b"goodbye\n"].concat()).await?);
        }
        stream.write_all(&raw).await?;
        stream.flush().await?;
        if manner == (Manner::Hasty { closes: false }) {
            std::future::pending::<()>().await;
        }
        return Ok(());
    }
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let shared = shared.clone();
        async move {
            shared.await_thaw().await;
            let (head, body) = request.into_parts();
            let (body, is_http2) = (
                body.collect().await.map_err(io::Error::other)?.to_bytes(),
                head.version == http::Version::HTTP_2,
            );
            shared
                .handle(Seen {
                    method: head.method.to_string(),
                    uri: head.uri,
                    headers: head.headers,
                    body,
                    is_http2,
                    connection,
                })
                .send()
                .await
        }
    });
    auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
}
