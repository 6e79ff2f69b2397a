//! HTTP with one webhook under one set of addresses and trust. Replaced whole when those change.

use std::borrow::Cow;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, LOCATION, RETRY_AFTER};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;

use super::connect::{Sender, handshake, speak_http};
use super::dial::Dialer;
use super::pool::Pool;
use super::{Capacity, Failure};
use crate::capacity::{self, Lane, Unread};
use crate::route::Webhook;
use crate::sync::Lock;
use crate::text::excerpt;
use crate::trust::Assessment;

#[derive(Clone, Default)]
pub struct Call {
    pub method: Method,
    /// On the webhook, with the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub type Answer = Response<Bytes>;

pub(super) struct Link {
    pub webhook: Webhook,
    pub pool: Pool,
    /// The chain at the last handshake that showed one.
    pub assessment: Mutex<Option<Assessment>>,
    dialer: Dialer,
}

/// The apiserver's limit for redirects, and for retries.
const MAX_FOLLOW_UPS: usize = 10;

impl Link {
    pub fn new(webhook: Webhook) -> Self {
        let unusable = webhook
            .bundle
            .as_ref()
            .err()
            .map(|problem| Assessment { chain: Vec::new(), problem: Some(problem.clone()) });
        Self {
            webhook,
            pool: Pool::default(),
            assessment: Mutex::new(unusable),
            dialer: Dialer::default(),
        }
    }

    /// Follows redirects and `Retry-After` as the apiserver would, since a denial may lie behind
    /// either. The answer is a success, or a redirect to another host. The caller enforces `deadline`.
    pub async fn call(
        &self,
        call: &Call,
        lane: Lane,
        capacity: &Capacity,
        deadline: Instant,
    ) -> Result<Answer, Failure> {
        let mut call = Cow::Borrowed(call);
        let mut follow_ups = 0..MAX_FOLLOW_UPS;
        loop {
            let answer = self.exchange(&call, lane, capacity).await?;
            let status = answer.status();
            if (200..=206).contains(&status.as_u16()) {
                return Ok(answer);
            }
            let header = |name| answer.headers().get(name).and_then(|value| value.to_str().ok());
            let location =
                header(LOCATION).filter(|_| matches!(status.as_u16(), 301..=303 | 307 | 308));
            let pause = header(RETRY_AFTER)
                .and_then(|seconds| seconds.parse::<u16>().ok())
                .map(|s| Duration::from_secs(s.into()));
            let pause = pause.filter(|pause| {
                (status == 429 || status.is_server_error()) && Instant::now() + *pause < deadline
            });
            match (follow_ups.next(), location, pause) {
                (Some(_), Some(location), _) => match self.redirected(&call, status, location) {
                    Some(next) => call = Cow::Owned(next),
                    None => return Ok(answer),
                },
                (Some(_), None, Some(pause)) => tokio::time::sleep(pause).await,
                _ => return Err(Failure::Status { status, said: said(answer.body()) }),
            }
        }
    }

    /// A fresh handshake, since pooled connections hide a bad certificate.
    pub async fn probe(&self, path: Option<&str>) -> Result<(), Failure> {
        let mut stream = self.handshake().await?;
        let Some(path) = path else {
            // A clean close keeps the webhook's log free of errors.
            let _ = tokio::io::AsyncWriteExt::shutdown(&mut stream).await;
            return Ok(());
        };
        let mut sender =
            speak_http(stream).await.map_err(|error| Failure::from_transport(&error))?;
        let status = self
            .send(&mut sender, &Call { path: path.to_owned(), ..Call::default() })
            .await?
            .status();
        // As for a kubelet's probe.
        if (200..400).contains(&status.as_u16()) {
            Ok(())
        } else {
            Err(Failure::Probe { status, path: path.to_owned() })
        }
    }

    async fn exchange(
        &self,
        call: &Call,
        lane: Lane,
        capacity: &Capacity,
    ) -> Result<Answer, Failure> {
        let mut pooled = self.pool.take(lane);
        let (connection, response) = loop {
            let is_reused = pooled.is_some();
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                // Boxed, so that every request does not carry a handshake's state.
                None => self.pool.adopt(lane, Box::pin(self.connect()).await?),
            };
            match self.send(&mut connection.sender, call).await {
                Ok(response) => break (connection, response),
                // It may have gone stale in the pool, which is not the webhook's failure.
                Err(_) if is_reused => self.pool.discard(lane, connection),
                Err(failure) => return Err(failure),
            }
        };
        let (head, body) = response.into_parts();
        let body = match capacity::collect(body, capacity.max_body, |_| &capacity.bytes[lane]).await
        {
            // An answer that ends may be a denial, so only one that does not is the webhook's failure.
            Err(Unread::OverBudget(rest, length)) => {
                match capacity::discard(rest, length, capacity.max_body).await {
                    Ok(()) => return Err(Failure::Starved),
                    Err(unread) => Err(unread),
                }
            }
            collected => collected,
        };
        let body = body.map_err(|unread| match unread {
            Unread::TooLarge | Unread::OverBudget(..) => Failure::TooLarge,
            Unread::Broken(error) => Failure::from_transport(&error),
        })?;
        self.pool.give_back(connection);
        Ok(Response::from_parts(head, body))
    }

    async fn send(&self, sender: &mut Sender, call: &Call) -> Result<Response<Incoming>, Failure> {
        let unusable =
            |error: http::Error| Failure::Connect(format!("its address is unusable: {error}"));
        let mut request = Request::new(Full::new(call.body.clone()));
        *request.method_mut() = call.method.clone();
        *request.headers_mut() = call.headers.clone();
        let authority = self.webhook.authority.as_str();
        let sent = match sender {
            Sender::Http1(sender) => {
                *request.uri_mut() =
                    PathAndQuery::try_from(&call.path).map_err(|e| unusable(e.into()))?.into();
                request.headers_mut().insert(
                    HOST,
                    HeaderValue::from_str(authority).map_err(|e| unusable(e.into()))?,
                );
                sender.send_request(request).await
            }
            Sender::Http2(sender) => {
                *request.uri_mut() = Uri::builder()
                    .scheme("https")
                    .authority(authority)
                    .path_and_query(&call.path)
                    .build()
                    .map_err(unusable)?;
                sender.send_request(request).await
            }
        };
        sent.map_err(|error| Failure::from_transport(&error))
    }

    async fn connect(&self) -> Result<Sender, Failure> {
        speak_http(self.handshake().await?).await.map_err(|error| Failure::from_transport(&error))
    }

    async fn handshake(&self) -> Result<TlsStream<TcpStream>, Failure> {
        let webhook = &self.webhook;
        let bundle =
            webhook.bundle.as_ref().map_err(|problem| Failure::Certificate(problem.clone()))?;
        let alpn: &[&[u8]] =
            if webhook.offer_http2 { &[b"http/1.1", b"h2"] } else { &[b"http/1.1"] };
        let tcp = self.dialer.dial(&webhook.target).await?;
        let (stream, assessment) =
            handshake(tcp, &webhook.server_name, bundle, webhook.identity.as_ref(), alpn).await;
        if assessment.is_some() {
            *self.assessment.locked() = assessment;
        }
        stream
    }

    /// `None` where the redirect leaves this webhook.
    fn redirected(&self, call: &Call, status: StatusCode, location: &str) -> Option<Call> {
        let here =
            url::Url::parse(&format!("https://{}{}", self.webhook.authority, call.path)).ok()?;
        let there = here.join(location).ok().filter(|there| there.origin() == here.origin())?;
        let path = there[url::Position::BeforePath..url::Position::AfterQuery].to_owned();
        Some(match status.as_u16() {
            307 | 308 => Call { path, ..call.clone() },
            _ => Call {
                path,
                method: Method::GET,
                body: Bytes::new(),
                headers: call.headers.clone(),
            },
        })
    }
}

/// A `Status`'s message, or the start of the body.
fn said(body: &[u8]) -> String {
    #[derive(serde::Deserialize)]
    struct Status {
        message: String,
    }
    let start = || String::from_utf8_lossy(&body[..body.len().min(512)]).into_owned();
    excerpt(
        serde_json::from_slice::<Status>(body)
            .map_or_else(|_| start(), |status| status.message)
            .trim(),
        300,
    )
}
