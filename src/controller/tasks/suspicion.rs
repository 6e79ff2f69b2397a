//! Notes when the apiserver last failed to call each entry. That is how a hang or an HTTP 500 after
//! the handshake shows while no request passes through the guard.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::num::NonZero;
use std::ops::Range;
use std::time::{Duration, Instant};

use lru::LruCache;
use tokio::time::{sleep, timeout};

use super::Context;
use crate::admission::Phase;
use crate::k8s::ApiError;
use crate::k8s::Denials;
use crate::k8s::failed_calls::{self, Counters, EventWatch};
use crate::model::twin_entry::{Part, original_name};

#[derive(Clone, Default)]
pub struct Suspicions {
    /// By the entry's name, which is all that either source gives. An Event has no phase.
    last: BTreeMap<String, BTreeMap<Phase, Instant>>,
    /// By a twin's entry: the last two scrapes between which its failures rose.
    failed_open: BTreeMap<(Phase, String), Range<Instant>>,
    /// The entries from which some apiserver has had a verdict.
    pub answered: BTreeSet<(Phase, String)>,
    pub unseen: BTreeMap<&'static str, ApiError>,
}

/// A scrape costs the apiserver tens of milliseconds.
const SCRAPE_GAP: Duration = Duration::from_secs(10);
const ENGAGED_GAP: Duration = Duration::from_secs(3);
/// The loop is woken at most this often, however many Events tenants forge.
const MIN_GAP: Duration = Duration::from_secs(1);
const APISERVERS: NonZero<usize> = NonZero::new(16).unwrap();

impl Suspicions {
    pub fn at(&self, phase: Phase, entry: &str) -> Option<Instant> {
        self.last.get(entry)?.get(&phase).copied()
    }

    pub fn failed_open(&self, phase: Phase, twin_entry: &str) -> Option<&Range<Instant>> {
        self.failed_open.get(&(phase, twin_entry.to_owned()))
    }

    pub fn add_failed_open(&mut self, phase: Phase, twin_entry: &str, span: Range<Instant>) {
        self.failed_open.insert((phase, twin_entry.into()), span);
    }

    /// Records a failed call, unless one was just recorded. Returns whether it did.
    pub fn add(&mut self, phase: Phase, entry: &str, now: Instant) -> bool {
        let by_phase = self.last.entry(entry.into()).or_default();
        let is_news = by_phase.get(&phase).is_none_or(|last| now >= *last + MIN_GAP);
        if is_news {
            by_phase.insert(phase, now);
        }
        is_news
    }
}

impl Context {
    pub(super) async fn gather_suspicions(mut self) -> Infallible {
        self.wait_for(|requests| (!requests.entry_names.is_empty()).then_some(())).await;
        let mut events = BTreeMap::new();
        let mut denials = Denials::default();
        let mut last = LruCache::<String, (Counters, Instant)>::new(APISERVERS);
        loop {
            let namespaces = self.requests.borrow().event_namespaces.clone();
            events.retain(|namespace, _| namespaces.contains(namespace));
            for namespace in namespaces {
                events
                    .entry(namespace)
                    .or_insert_with_key(|namespace| self.watch_events(namespace));
            }
            let started = Instant::now();
            let scraped = failed_calls::scrape(&self.client).await;
            let error =
                scraped.as_ref().err().filter(|error| !denials.is_passing(error, started)).cloned();
            let mut answered = BTreeSet::new();
            if let Ok(counters) = scraped {
                denials.end();
                answered.extend(counters.answered().cloned());
                if let Some((before, since)) = last.get(&counters.process) {
                    counters
                        .risen_since(before)
                        .for_each(|(phase, entry)| self.note_failures(*phase, entry, *since));
                }
                last.put(counters.process.clone(), (counters, started));
            }
            sleep(MIN_GAP).await;
            let names = self.requests.borrow().entry_names.clone();
            self.published.send_if_modified(|published| {
                let unseen = [
                    ("failed calls, in the apiserver's metrics", error),
                    (
                        "failed calls, in controllers' Events",
                        events.values().find_map(EventWatch::error),
                    ),
                ];
                let unseen: BTreeMap<_, _> =
                    unseen.into_iter().filter_map(|(what, error)| Some((what, error?))).collect();
                published.suspicions.last.retain(|name, _| names.contains(name));
                published
                    .suspicions
                    .failed_open
                    .retain(|(_, name), _| names.contains(original_name(name)));
                answered.extend(published.suspicions.answered.iter().cloned());
                answered.retain(|(_, name)| names.contains(name));
                let has_news = answered != published.suspicions.answered
                    || unseen != published.suspicions.unseen;
                published.suspicions.answered = answered;
                published.suspicions.unseen = unseen;
                has_news
            });
            sleep(denials.pause(Instant::now()).unwrap_or(ENGAGED_GAP - MIN_GAP)).await;
            let _ = timeout(
                SCRAPE_GAP - ENGAGED_GAP,
                self.wait_for(|requests| requests.is_any_engaged.then_some(())),
            )
            .await;
        }
    }

    fn watch_events(&self, namespace: &str) -> EventWatch {
        let own = self.clone();
        EventWatch::start(&self.client, namespace, move |entry| {
            Phase::BOTH.into_iter().for_each(|phase| own.suspect(phase, entry))
        })
    }

    /// Each failure at a twin's entry admitted a request that the guard did not record.
    fn note_failures(&self, phase: Phase, entry: &str, since: Instant) {
        self.suspect(phase, original_name(entry));
        if Part::of(entry).is_some() {
            self.published.send_modify(|published| {
                published.suspicions.add_failed_open(phase, entry, since..Instant::now())
            });
        }
    }

    fn suspect(&self, phase: Phase, entry: &str) {
        if self.requests.borrow().entry_names.contains(entry) {
            self.published.send_if_modified(|published| {
                published.suspicions.add(phase, entry, Instant::now())
            });
        }
    }
}
