//! Notes when the apiserver last failed to call each entry. That is how a hang or an HTTP 500 after
//! the handshake shows while no request passes through the guard.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::num::NonZero;
use std::time::{Duration, Instant};

use lru::LruCache;
use tokio::time::{sleep, timeout};

use super::tasks::Context;
use crate::admission::Phase;
use crate::k8s::ApiError;
use crate::k8s::failed_calls::{self, Counters, EventWatch};

#[derive(Clone, Default)]
pub struct Suspicions {
    /// By the entry's name, which is all that either source gives. An Event has no phase.
    last: BTreeMap<String, [Option<Instant>; 2]>,
    pub unseen: BTreeMap<&'static str, ApiError>,
}

/// A scrape costs the apiserver tens of milliseconds.
const SCRAPE_GAP: Duration = Duration::from_secs(10);
const ENGAGED_GAP: Duration = Duration::from_secs(3);
const REFUSED_GAP: Duration = Duration::from_secs(60);
/// However many Events tenants forge, they wake the loop no more often.
const MIN_GAP: Duration = Duration::from_secs(1);
const APISERVERS: NonZero<usize> = NonZero::new(16).unwrap();

impl Suspicions {
    pub fn at(&self, phase: Phase, entry: &str) -> Option<Instant> {
        self.last.get(entry)?[phase as usize]
    }

    /// Returns whether that is news.
    pub fn add(&mut self, phase: Phase, entry: &str, now: Instant) -> bool {
        let last = &mut self.last.entry(entry.into()).or_default()[phase as usize];
        let is_news = last.is_none_or(|last| now >= last + MIN_GAP);
        *last = last.filter(|_| !is_news).or(Some(now));
        is_news
    }
}

impl Context {
    pub(super) async fn gather_suspicions(mut self) -> Infallible {
        self.wait_for(|it| (!it.entry_names.is_empty()).then_some(())).await;
        let own = self.clone();
        let events = EventWatch::start(&self.client, move |entry| {
            Phase::BOTH.into_iter().for_each(|phase| own.suspect(phase, entry))
        });
        let mut last = LruCache::<String, Counters>::new(APISERVERS);
        loop {
            let scraped = failed_calls::scrape(&self.client).await;
            let error = scraped.as_ref().err().cloned();
            if let Ok(counters) = scraped {
                let before = last.get(&counters.process).into_iter();
                for (phase, entry) in before.flat_map(|it| counters.risen_since(it)) {
                    self.suspect(*phase, entry);
                }
                last.put(counters.process.clone(), counters);
            }
            let is_refused = matches!(error, Some(ApiError::Forbidden(_)));
            sleep(MIN_GAP).await;
            let names = self.requests.borrow().entry_names.clone();
            self.published.send_if_modified(|it| {
                let unseen = [
                    ("failed calls, in the apiserver's metrics", error),
                    ("failed calls, in controllers' Events", events.error()),
                ];
                let unseen =
                    unseen.into_iter().filter_map(|(what, error)| Some((what, error?))).collect();
                it.suspicions.last.retain(|name, _| names.contains(name));
                std::mem::replace(&mut it.suspicions.unseen, unseen) != it.suspicions.unseen
            });
            sleep(if is_refused { REFUSED_GAP } else { ENGAGED_GAP - MIN_GAP }).await;
            let _ = timeout(
                SCRAPE_GAP - ENGAGED_GAP,
                self.wait_for(|it| it.is_any_engaged.then_some(())),
            )
            .await;
        }
    }

    fn suspect(&self, phase: Phase, entry: &str) {
        if self.requests.borrow().entry_names.contains(entry) {
            self.published.send_if_modified(|it| it.suspicions.add(phase, entry, Instant::now()));
        }
    }
}
