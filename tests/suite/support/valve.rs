//! Stands before the apiserver and lets writes through one by one, to stop a client between any two.
//! It can also turn chosen calls away, and shift the time that the apiserver shows.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use jiff::{SignedDuration, Timestamp};
use webhook_guard::trust::tls;

use super::apiserver::Cluster;
use super::client::Client;
use super::{RUNTIME, wait_until};

pub struct Valve {
    pub address: SocketAddr,
    state: Arc<State>,
    task: tokio::task::JoinHandle<()>,
}

struct State {
    apiserver: Client,
    /// Only writes to paths that hold this are counted and stopped.
    path: &'static str,
    allowed: AtomicUsize,
    passed: AtomicUsize,
    refusal: Mutex<Refusal>,
    clock_shift: Mutex<SignedDuration>,
}

/// From a call's URI to the status that it is turned away with.
type Refusal = Box<dyn Fn(&str) -> Option<u16> + Send>;

impl Valve {
    pub fn before(cluster: &Cluster, path: &'static str) -> Self {
        let state = Arc::new(State {
            apiserver: Client::tls(cluster.address, &cluster.ca.pem()),
            path,
            allowed: 0.into(),
            passed: 0.into(),
            refusal: Mutex::new(Box::new(|_| None)),
            clock_shift: Mutex::default(),
        });
        let mut config =
            tls::server_config(&cluster.ca.loopback().identity().unwrap(), None).unwrap();
        config.alpn_protocols.clear();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, shared) = (listener.local_addr().unwrap(), state.clone());
        let task = RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (accepting, state) = (acceptor.accept(stream), shared.clone());
                tokio::spawn(async move {
                    let Ok(stream) = accepting.await else { return };
                    let service =
                        hyper::service::service_fn(|request| state.clone().relay(request));
                    let _ = hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service)
                        .await;
                });
            }
        });
        Self { address, state, task }
    }

    pub fn kubeconfig(&self, cluster: &Cluster, user: &str) -> String {
        let path = cluster.kubeconfig(user);
        let direct = std::fs::read_to_string(&path).unwrap();
        std::fs::write(
            &path,
            direct.replace(&cluster.address.to_string(), &self.address.to_string()),
        )
        .unwrap();
        path
    }

    pub fn allow(&self, writes: usize) {
        self.state.allowed.store(writes, Ordering::SeqCst);
    }

    pub fn refuse(&self, refusal: impl Fn(&str) -> Option<u16> + Send + 'static) {
        *self.state.refusal.lock().unwrap() = Box::new(refusal);
    }

    /// The apiserver's clock then seems to differ from this machine's by so much.
    pub fn shift_clock(&self, by: SignedDuration) {
        *self.state.clock_shift.lock().unwrap() = by;
    }

    /// Lets the next write through, and waits until it is made.
    #[track_caller]
    pub fn pass_one(&self) {
        let before = self.state.passed.load(Ordering::SeqCst);
        self.allow(1);
        wait_until("a write has passed", || self.state.passed.load(Ordering::SeqCst) > before);
    }
}

impl State {
    async fn relay(
        self: Arc<Self>,
        request: http::Request<Incoming>,
    ) -> hyper::Result<http::Response<Either<Incoming, Full<Bytes>>>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let refusal = self.refusal.lock().unwrap()(&head.uri.to_string());
        if let Some(code) = refusal {
            let status = serde_json::json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "code": code, "message": format!("injected {code}")});
            let body = Either::Right(status.to_string().into());
            let head = http::Response::builder().status(code);
            let head = if code == 429 { head.header("retry-after", "1") } else { head };
            return Ok(head.body(body).unwrap());
        }
        let is_dry_run = head.uri.to_string().contains("dryRun")
            || head.method == "DELETE" && String::from_utf8_lossy(&body).contains("dryRun");
        let is_counted = head.method != "GET" && head.uri.path().contains(self.path) && !is_dry_run;
        if is_counted
            && self
                .allowed
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1))
                .is_err()
        {
            return Ok(http::Response::builder()
                .status(503)
                .body(Either::Right("the valve is shut".into()))
                .unwrap());
        }
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(self.apiserver.handshake().await.unwrap())).await?;
        tokio::spawn(connection);
        let mut response =
            sender.send_request(http::Request::from_parts(head, Full::new(body))).await?;
        let date =
            (Timestamp::now() + *self.clock_shift.lock().unwrap()).strftime("%a, %d %b %Y %T GMT");
        response.headers_mut().insert("date", date.to_string().parse().unwrap());
        if is_counted {
            (if response.status().is_success() { &self.passed } else { &self.allowed })
                .fetch_add(1, Ordering::SeqCst);
        }
        Ok(response.map(Either::Left))
    }
}

impl Drop for Valve {
    fn drop(&mut self) {
        self.task.abort();
    }
}
