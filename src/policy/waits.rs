//! How long a request may wait for the webhook.

use std::time::Duration;

use super::Rules;
use crate::admission::Envelope;

/// The apiserver's `?timeout=`, which is what it has left, rounded *up* to whole seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(Duration);

/// What bounds the waits on one route, beside each request's own timeout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Waits {
    pub max_wait: Option<Duration>,
    /// The entry's `timeoutSeconds`, which a static route does not know.
    pub entry_timeout: Option<Duration>,
    /// `None` on a static route.
    pub twin: Option<TwinWaits>,
}

/// How long the twin's entries let each kind of request wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TwinWaits {
    pub lifeline: Rules,
    pub for_lifeline: PartWaits,
    pub for_others: PartWaits,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartWaits {
    pub leases: Duration,
    pub nodes: Duration,
    pub rest: Duration,
}

/// 1s because the apiserver rounds `?timeout=` up, plus 250ms for the answer to reach it.
const MARGIN: Duration = Duration::from_millis(1250);
/// The wait for leases and nodes on a static route. A twin's entries have their own timeouts for
/// those.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(3);
const DEFAULT: Duration = Duration::from_secs(10);
/// The most that `timeoutSeconds` allows.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(30);

impl Timeout {
    pub fn from_query(query: Option<&str>) -> Self {
        let text =
            query.and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("timeout=")));
        let given = text
            .and_then(|text| text.parse::<jiff::SignedDuration>().ok())
            .filter(|given| given.is_positive());
        Self(given.map_or(DEFAULT, |given| given.unsigned_abs().min(MAX_TIMEOUT)))
    }

    pub fn whole(self) -> Duration {
        self.0
    }

    /// The shortest timeout, in whole seconds, that lets a critical request wait for `wait`.
    pub fn seconds_for(wait: Duration) -> u32 {
        let seconds = wait.saturating_add(MARGIN).min(MAX_TIMEOUT).as_millis().div_ceil(1000);
        u32::try_from(seconds).unwrap_or(u32::MAX)
    }

    pub fn of_seconds(seconds: u32) -> Self {
        Self(Duration::from_secs(seconds.into()))
    }

    pub fn less_margin(self) -> Duration {
        self.0.saturating_sub(MARGIN).max(Duration::from_millis(500))
    }

    /// Nearly the whole timeout: a slow webhook still works, and there is time left to tell the
    /// client why a call failed.
    pub fn for_ordinary(self) -> Duration {
        self.0 - (self.0 / 8).min(Duration::from_millis(250))
    }
}

impl TwinWaits {
    /// Returns `None` for a heartbeat that a cold start needs, if its caller would give up before
    /// the usual wait ends.
    fn for_request(&self, request: &Envelope, timeout: Timeout) -> Option<Duration> {
        let is_lifeline = self.lifeline.classify(request).is_some();
        let waits = if is_lifeline { self.for_lifeline } else { self.for_others };
        if !request.is_heartbeat() {
            return Some(waits.rest);
        }
        let wait = if request.resource.starts_with("nodes") { waits.nodes } else { waits.leases };
        (!is_lifeline || timeout.whole() > wait).then_some(wait)
    }
}

impl Waits {
    /// Behind a twin, a caller must not get a bypass by choosing a short timeout, so the guard
    /// waits until the caller gives up. It answers in time only if the webhook `is_down`, or for a
    /// heartbeat that a cold start needs.
    pub fn for_critical(
        &self,
        timeout: Timeout,
        request: &Envelope,
        is_down: impl FnOnce() -> bool,
    ) -> Duration {
        let is_short = request.is_heartbeat() && self.entry_timeout.is_none();
        let bound = self.max_wait.unwrap_or(if is_short { HEARTBEAT_WAIT } else { MAX_TIMEOUT });
        let in_time = timeout.less_margin();
        match self.twin.as_ref().and_then(|twin| twin.for_request(request, timeout)) {
            Some(wait) if !is_down() => wait.min(bound),
            _ => in_time.min(bound),
        }
    }

    /// How long the apiserver would have waited without the guard.
    pub fn own(&self, timeout: Timeout) -> Duration {
        self.entry_timeout.unwrap_or(timeout.0)
    }

    /// The limit for a call that nobody waits for. It is long, so that a webhook with a backlog can
    /// still answer.
    pub fn for_trial(&self, timeout: Timeout) -> Duration {
        self.own(timeout).max(DEFAULT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Operation;

    fn seconds(seconds: u64) -> Option<Duration> {
        Some(Duration::from_secs(seconds))
    }

    fn critical(waits: Waits, timeout: Timeout, resource: &str) -> u128 {
        let request = Envelope::sample("u", Operation::Update, resource, "");
        waits.for_critical(timeout, &request, || false).as_millis()
    }

    #[test]
    fn behind_a_twin_a_callers_timeout_hurries_only_the_lifelines_heartbeats_and_a_webhook_that_is_down()
     {
        let [leases, nodes, rest] = [4, 5, 6].map(Duration::from_secs);
        let for_others = PartWaits { leases, nodes, rest };
        let for_lifeline = PartWaits { leases, nodes: Duration::from_millis(1750), rest: rest / 2 };
        let lifeline =
            crate::policy::Policy::default().lifeline(&crate::policy::Installed::everything());
        let twin = Some(TwinWaits { lifeline, for_lifeline, for_others });
        let waits = Waits { max_wait: None, entry_timeout: seconds(10), twin };
        let leases = "leases.coordination.k8s.io";
        for (user, resource, is_down, millis) in [
            ("ann", "pods", false, 6000),
            ("ann", "nodes/status", false, 5000),
            ("ann", leases, false, 4000),
            ("system:kube-scheduler", "pods/binding", false, 3000),
            ("system:kube-scheduler", leases, false, 750),
            ("system:kube-scheduler", "nodes", false, 1750),
            ("ann", "pods", true, 750),
        ] {
            let request = Envelope::sample(user, Operation::Update, resource, "kube-system");
            let wait = waits.for_critical(Timeout::of_seconds(2), &request, || is_down);
            assert_eq!(wait.as_millis(), millis, "{user} {resource} {is_down}");
        }
    }

    #[test]
    fn only_max_wait_and_a_static_routes_heartbeats_wait_less_than_the_timeout_allows() {
        let waits = |max_wait, entry_timeout| {
            let waits = Waits { max_wait, entry_timeout, twin: None };
            let timeout = Timeout::of_seconds(30);
            ["pods", "nodes/status", "leases.coordination.k8s.io"]
                .map(|resource| critical(waits.clone(), timeout, resource))
        };
        assert_eq!(waits(None, None), [28_750, 3000, 3000]);
        assert_eq!(waits(None, seconds(10)), [28_750; 3]);
        assert_eq!((waits(seconds(20), None), waits(seconds(1), None)), ([20_000; 3], [1000; 3]));
    }

    #[test]
    fn a_twins_timeout_is_the_shortest_that_leaves_the_whole_wait() {
        for wait in (510..=28_750).step_by(10).map(Duration::from_millis) {
            let seconds = Timeout::seconds_for(wait);
            let left = |seconds| Timeout::of_seconds(seconds).less_margin();
            assert!(left(seconds) >= wait && left(seconds - 1) < wait, "{wait:?}");
        }
        assert_eq!(Timeout::seconds_for(Duration::MAX), 30);
    }

    #[test]
    fn a_trial_has_the_webhooks_own_timeout_and_at_least_ten_seconds() {
        let trial = |entry_timeout, timeout| {
            Waits { max_wait: seconds(1), entry_timeout, twin: None }
                .for_trial(Timeout::of_seconds(timeout))
        };
        let all = [trial(None, 1), trial(None, 20), trial(seconds(30), 4)];
        assert_eq!(all.map(|wait| wait.as_secs()), [10, 20, 30]);
    }

    #[test]
    fn waits_fit_inside_the_apiservers_timeout() {
        let waits = |query| {
            let timeout = Timeout::from_query(query);
            (
                critical(Waits { max_wait: seconds(3), ..Waits::default() }, timeout, "pods"),
                timeout.for_ordinary().as_millis(),
            )
        };
        assert_eq!(waits(Some("timeout=1s")), (500, 875));
        assert_eq!(waits(Some("a=b&timeout=2s")), (750, 1750));
        assert_eq!(waits(Some("timeout=4s")), (2750, 3750));
        assert_eq!(waits(Some("timeout=9999h")), (3000, 29_750));
        for unusable in
            [None, Some("timeout="), Some("timeout=-1s"), Some("timeout=0s"), Some("timeout=soon")]
        {
            assert_eq!(waits(unusable), (3000, 9750));
        }
    }

    #[test]
    fn the_whole_timeout_is_the_apiservers_up_to_30_seconds() {
        let whole = |query| Timeout::from_query(query).whole().as_secs();
        assert_eq!([Some("timeout=2s"), Some("timeout=1h"), None].map(whole), [2, 30, 10]);
    }
}
