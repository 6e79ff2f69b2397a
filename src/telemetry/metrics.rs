//! Counters and histograms. Every label value is a route's name or one of the enums here.
//!
//! Gauges are not kept: they are read off the guard's state at each scrape, so none goes stale.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use prometheus::proto::MetricFamily;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::sync::Lock;

#[derive(Clone)]
pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    durations: HistogramVec,
    failures: IntCounterVec,
    rechecks: IntCounterVec,
    malformed: IntCounter,
    tasks: IntGauge,
    runtimes: Arc<Mutex<Vec<Handle>>>,
}

/// One route's series, looked up once. All exist from the start, so that `increase()` sees the first event.
pub struct RouteMetrics {
    requests: [[IntCounter; Outcome::LABELS.len()]; 2],
    duration: Histogram,
    failures: [IntCounter; Reason::LABELS.len()],
    rechecks: [IntCounter; RecheckResult::LABELS.len()],
}

/// An enum whose variants are label values.
macro_rules! labels {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name { $($(#[$variant_doc])* #[serde(rename = $label)] $variant,)* }

        impl $name {
            const LABELS: [&str; [$($label),*].len()] = [$($label),*];

            pub fn label(self) -> &'static str {
                Self::LABELS[self as usize]
            }
        }
    };
}

labels!(Outcome {
    Allowed = "allowed",
    Denied = "denied",
    Bypassed = "bypassed",
    Overridden = "overridden",
    Failed = "failed",
    /// Passed on unread, for the apiserver to judge.
    Relayed = "relayed",
});

labels!(
    /// How a webhook failed.
    Reason {
        Connect = "connect",
        Reset = "reset",
        Timeout = "timeout",
        Certificate = "certificate",
        Handshake = "handshake",
        Status = "status",
        Answer = "answer",
    }
);

labels!(RecheckResult {
    Allowed = "allowed",
    Denied = "denied",
    Mutated = "mutated",
    Unknown = "unknown",
});

const CLASSES: [&str; 2] = ["ordinary", "critical"];
const BUCKETS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 3.0, 10.0, 30.0];

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let counters = |name, help, labels: &[&str]| {
            IntCounterVec::new(Opts::new(name, help).namespace("webhook_guard"), labels)
        };
        let durations = HistogramOpts::new(
            "webhook_guard_request_duration_seconds",
            "Time from a review's first byte to its answer.",
        );
        let metrics = Self {
            registry: Registry::new(),
            requests: counters(
                "requests_total",
                "Reviews, by what became of them.",
                &["route", "class", "outcome"],
            )?,
            durations: HistogramVec::new(durations.buckets(BUCKETS.into()), &["route"])?,
            failures: counters(
                "backend_failures_total",
                "Calls and probes that the webhook failed.",
                &["route", "reason"],
            )?,
            rechecks: counters(
                "rechecks_total",
                "What the webhook said later about bypassed requests.",
                &["route", "result"],
            )?,
            tasks: IntGauge::new("webhook_guard_tasks", "Asynchronous tasks that are alive.")?,
            runtimes: Arc::new(Mutex::new(Vec::from_iter(Handle::try_current()))),
            malformed: IntCounter::new(
                "webhook_guard_malformed_requests_total",
                "Requests refused with a 4xx.",
            )?,
        };
        let build = Opts::new("webhook_guard_build_info", "Always 1.")
            .const_label("version", env!("CARGO_PKG_VERSION"));
        let build = IntGauge::with_opts(build)?;
        build.set(1);
        metrics.registry.register(Box::new(build))?;
        metrics.registry.register(Box::new(metrics.tasks.clone()))?;
        metrics.registry.register(Box::new(metrics.durations.clone()))?;
        metrics.registry.register(Box::new(metrics.malformed.clone()))?;
        for counters in [&metrics.requests, &metrics.failures, &metrics.rechecks] {
            metrics.registry.register(Box::new(counters.clone()))?;
        }
        #[cfg(target_os = "linux")]
        metrics
            .registry
            .register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        Ok(metrics)
    }

    pub fn route(&self, route: &str) -> RouteMetrics {
        RouteMetrics {
            requests: CLASSES.map(|class| {
                Outcome::LABELS
                    .map(|outcome| self.requests.with_label_values(&[route, class, outcome]))
            }),
            duration: self.durations.with_label_values(&[route]),
            failures: Reason::LABELS
                .map(|reason| self.failures.with_label_values(&[route, reason])),
            rechecks: RecheckResult::LABELS
                .map(|result| self.rechecks.with_label_values(&[route, result])),
        }
    }

    pub fn forget_route(&self, route: &str) {
        // The only error is a series that is gone already.
        for (class, outcome) in
            CLASSES.iter().flat_map(|class| Outcome::LABELS.map(|outcome| (class, outcome)))
        {
            let _ = self.requests.remove_label_values(&[route, class, outcome]);
        }
        for (counters, labels) in
            [(&self.failures, &Reason::LABELS[..]), (&self.rechecks, &RecheckResult::LABELS)]
        {
            labels.iter().for_each(|label| drop(counters.remove_label_values(&[route, label])));
        }
        let _ = self.durations.remove_label_values(&[route]);
    }

    pub fn count_malformed(&self) {
        self.malformed.inc();
    }

    pub fn count_tasks_of(&self, runtime: Handle) {
        self.runtimes.locked().push(runtime);
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        let tasks: usize =
            self.runtimes.locked().iter().map(|runtime| runtime.metrics().num_alive_tasks()).sum();
        self.tasks.set(i64::try_from(tasks).unwrap_or(i64::MAX));
        self.registry.gather()
    }
}

impl RouteMetrics {
    pub fn count_request(&self, is_critical: bool, outcome: Outcome, took: Duration) {
        self.requests[usize::from(is_critical)][outcome as usize].inc();
        self.duration.observe(took.as_secs_f64());
    }

    pub fn count_failure(&self, reason: Reason) {
        self.failures[reason as usize].inc();
    }

    pub fn count_recheck(&self, result: RecheckResult) {
        self.rechecks[result as usize].inc();
    }
}
