//! One address of one route's webhook: its connections, its health, and HTTP with it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{LOCATION, RETRY_AFTER};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Broken, Connection};
use super::connector::Peer;
use super::health::{HANDSHAKE_LIMIT, Health, Rank};
use super::pool::Pool;
use super::probe::{ProbeResult, Prober};
use super::{Answer, Call, Capacity, Failure, Lane, Lanes};
use crate::text::excerpt;

pub(super) struct Endpoint {
    pub prober: Arc<Prober>,
    /// By lane, so that what a tenant does to a connection cannot touch a critical request.
    pub pools: Lanes<Pool>,
    pub health: Mutex<Health>,
    /// The last failure that counted against its health.
    pub cause: Mutex<Option<Failure>>,
    pub last_probe: Mutex<Option<ProbeResult>>,
    /// Each dial that has outlasted its call holds a clone.
    late_dials: Lanes<Arc<()>>,
}

/// How one call may be made.
#[derive(Clone, Copy)]
pub(super) struct CallOptions {
    pub lane: Lane,
    /// No pause for a `Retry-After` runs past it.
    pub deadline: Instant,
    /// The webhook may get it twice.
    pub is_repeatable: bool,
}

const SLOW_DIAL: Duration = Duration::from_millis(250);
/// The apiserver's limit for redirects, and for retries.
const MAX_FOLLOW_UPS: usize = 10;

impl Endpoint {
    pub fn new(prober: Arc<Prober>) -> Self {
        Self {
            prober,
            pools: Lanes::default(),
            health: Mutex::default(),
            cause: Mutex::default(),
            last_probe: Mutex::default(),
            late_dials: Lanes::default(),
        }
    }

    pub fn peer(&self) -> &Peer {
        &self.prober.state.connector.peer
    }

    pub fn rank(&self) -> Rank {
        self.health.lock().rank()
    }

    pub fn is_futile(&self, lane: Lane, wait: Duration) -> bool {
        let has_connection = !self.pools[lane].is_empty();
        self.health.lock().is_futile(wait, has_connection, Instant::now().into_std())
    }

    /// Dials a new connection. If that is slow, takes the first pooled one that comes free, because
    /// a webhook that is slow to accept may still answer at once. Also returns whether it was
    /// pooled.
    pub async fn connection(
        self: Arc<Self>,
        lane: Lane,
        max_idle: usize,
    ) -> Result<(Connection, bool), Failure> {
        let pool = &self.pools[lane];
        let late_dials = &self.late_dials[lane];
        if Arc::strong_count(late_dials) > 1
            && let Ok(free) = timeout(SLOW_DIAL, pool.next_free()).await
        {
            return Ok((free, true));
        }
        let dialled = self.clone();
        let mut dial = Box::pin(async move { dialled.connect(lane).await });
        let free = tokio::select! {
            dialled = &mut dial => return Ok((dialled?, false)),
            free = async { sleep(SLOW_DIAL).await; pool.next_free().await } => free,
        };
        // Let the dial finish and pool it: the webhook does the work anyway, and the pool is too
        // small.
        let own = self.clone();
        let late = late_dials.clone();
        tokio::spawn(async move {
            // It counts as a late dial for as long as this is held.
            let _late = late;
            if let Ok(Ok(connection)) = timeout(HANDSHAKE_LIMIT, dial).await {
                own.pools[lane].give_back(connection, max_idle);
            }
        });
        Ok((free, true))
    }

    async fn connect(&self, lane: Lane) -> Result<Connection, Failure> {
        // Boxed, so that every request does not carry a handshake's state.
        let connection = Box::pin(self.prober.state.connector.connect()).await?;
        self.pools[lane].share(&connection);
        Ok(connection)
    }

    /// Follows redirects and `Retry-After` as the apiserver would, since a denial may lie behind
    /// either. The answer is a success, or a redirect to another host.
    ///
    /// `first` is a connection and whether it was pooled. The caller sets the timeout.
    pub async fn call(
        &self,
        first: (Connection, bool),
        call: &Call,
        options: CallOptions,
        capacity: &Capacity,
    ) -> Result<Answer, Failure> {
        let mut first = Some(first);
        let mut redirected = None::<Box<Call>>;
        let mut follow_ups = 0..MAX_FOLLOW_UPS;
        loop {
            let call = redirected.as_deref().unwrap_or(call);
            let open = first.take().or_else(|| Some((self.pools[options.lane].take()?, true)));
            let answer = self.exchange(open, call, options, capacity).await?;
            let status = answer.status();
            if (200..=206).contains(&status.as_u16()) {
                return Ok(answer);
            }
            let header =
                |name| Some(String::from_utf8_lossy(answer.headers().get(name)?.as_bytes()));
            let is_redirect = matches!(status.as_u16(), 301..=303 | 307 | 308);
            let location = if is_redirect { header(LOCATION) } else { None };
            let pause = header(RETRY_AFTER)
                .and_then(|seconds| seconds.parse::<u16>().ok())
                .map(|seconds| Duration::from_secs(seconds.into()));
            let pause = pause.filter(|pause| {
                (status == 429 || status.is_server_error())
                    && Instant::now() + *pause < options.deadline
            });
            match (follow_ups.next(), location, pause) {
                (Some(_), Some(location), _) => match self.redirected(call, status, &location) {
                    Some(next) => redirected = Some(Box::new(next)),
                    None => return Ok(answer),
                },
                (Some(_), None, Some(pause)) => sleep(pause).await,
                _ => return Err(Failure::Status { status, said: said(answer.body()) }),
            }
        }
    }

    async fn exchange(
        &self,
        mut open: Option<(Connection, bool)>,
        call: &Call,
        CallOptions { lane, is_repeatable, .. }: CallOptions,
        capacity: &Capacity,
    ) -> Result<Answer, Failure> {
        let pool = &self.pools[lane];
        loop {
            let (mut connection, is_reused) = match open.take() {
                Some(open) => open,
                None => (self.connect(lane).await?, false),
            };
            match connection.exchange(call, &self.peer().authority, lane, capacity).await {
                // Some servers say this as they close an idle connection.
                Ok(stale) if is_reused && stale.answer.status() == StatusCode::REQUEST_TIMEOUT => {}
                Ok(exchanged) => {
                    if exchanged.is_reusable {
                        pool.give_back(connection, capacity.max_in_flight);
                    }
                    return Ok(exchanged.answer);
                }
                // It may have gone stale in the pool, which is not the webhook's failure.
                Err(Broken::BeforeHead(_)) if is_reused && is_repeatable => {
                    pool.discard(connection)
                }
                Err(Broken::BeforeHead(failure) | Broken::InBody(failure)) => return Err(failure),
            }
        }
    }

    /// `None` where the redirect leaves this webhook.
    fn redirected(&self, call: &Call, status: StatusCode, location: &str) -> Option<Call> {
        let here =
            url::Url::parse(&format!("https://{}{}", self.peer().authority, call.path)).ok()?;
        let there = here.join(location).ok().filter(|there| there.origin() == here.origin())?;
        let path = there[url::Position::BeforePath..url::Position::AfterQuery].to_owned();
        let next = Call { path, ..call.clone() };
        let keeps_method = matches!(status.as_u16(), 307 | 308);
        Some(if keeps_method {
            next
        } else {
            Call { method: Method::GET, body: Bytes::new(), ..next }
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
    let status = serde_json::from_slice::<Status>(body);
    excerpt(status.map_or_else(|_| start(), |status| status.message).trim(), 300)
}
