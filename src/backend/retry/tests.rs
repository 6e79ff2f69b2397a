use std::cell::Cell;
use std::iter::empty;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Debug, PartialEq)]
struct Fake {
    name: char,
    is_pod: bool,
    /// `None` fails the test if the policy asks.
    rank: Cell<Option<Rank>>,
    last_worked: Cell<Option<Instant>>,
    /// It is futile for any wait up to this.
    silent_for: Cell<Duration>,
}

impl Candidate for &Fake {
    fn is_same(&self, other: &Self) -> bool {
        self.name == other.name
    }

    fn is_pod(&self) -> bool {
        self.is_pod
    }

    fn rank(&self) -> Rank {
        self.rank.get().unwrap()
    }

    fn has_worked_since(&self, time: Instant) -> bool {
        self.last_worked.get().is_some_and(|worked| worked > time)
    }

    fn is_futile(&self, _: Lane, wait: Duration) -> bool {
        wait <= self.silent_for.get()
    }
}

/// A small letter is a pod, and a capital is an address with several replicas behind it.
fn endpoints(names: &str) -> Vec<Fake> {
    let endpoint = |name: char| Fake {
        name,
        is_pod: name.is_lowercase(),
        rank: Some(Rank::Sound).into(),
        last_worked: None.into(),
        silent_for: Duration::ZERO.into(),
    };
    names.chars().map(endpoint).collect()
}

fn policy(order: &[Fake], lane: Lane, is_repeatable: bool, now: Instant) -> RetryPolicy<&Fake> {
    RetryPolicy::new(order.iter().collect(), lane, is_repeatable, now, now + 10 * SECOND)
}

/// A critical, repeatable call whose first attempt has been sent.
fn sent(order: &[Fake], now: Instant) -> RetryPolicy<&Fake> {
    let mut policy = policy(order, Lane::Core, true, now);
    policy.note_try();
    policy.note_send();
    policy
}

fn refused() -> Failure {
    Failure::Connect("refused".into())
}

fn reset() -> Failure {
    Failure::Reset("reset".into())
}

/// The endpoints that are tried if every attempt fails in the same way.
fn tried(order: &[Fake], lane: Lane, is_repeatable: bool, is_sent: bool, why: &Failure) -> String {
    let mut policy = policy(order, lane, is_repeatable, Instant::now());
    let mut names = String::new();
    let mut next = policy.next_endpoint();
    while let Some(endpoint) = next {
        names.push(endpoint.name);
        assert!(names.len() < 20, "it never gives up: {names}");
        policy.note_try();
        if is_sent {
            policy.note_send();
        }
        next = policy.after_failure(&endpoint, is_sent, why, empty()).next;
    }
    names
}

#[test]
fn the_first_attempt_asks_nothing_about_health() {
    let order = endpoints("abS");
    order.iter().for_each(|endpoint| endpoint.rank.set(None));
    let mut policy = policy(&order, Lane::Core, true, Instant::now());
    assert_eq!(policy.next_endpoint(), Some(&order[0]));
}

#[test]
fn a_failed_dial_moves_on_to_each_pod_and_then_repeats_the_shared_address() {
    for (names, expected) in
        [("", ""), ("ab", "ab"), ("abS", "abSSSSSS"), ("abcdefghij", "abcdefgh")]
    {
        assert_eq!(tried(&endpoints(names), Lane::Ordinary, false, false, &refused()), expected);
    }
}

#[test]
fn a_webhook_that_is_down_gets_two_tries_and_no_address_gets_both() {
    for (names, expected) in [("abcS", "ab"), ("S", "S")] {
        let order = endpoints(names);
        order.iter().for_each(|endpoint| endpoint.rank.set(Some(Rank::Down)));
        assert_eq!(tried(&order, Lane::Core, true, false, &refused()), expected);
    }
}

#[test]
fn a_retry_prefers_pods_and_among_them_the_healthiest() {
    let order = endpoints("aSbc");
    order[2].rank.set(Some(Rank::Down));
    assert_eq!(tried(&order, Lane::Core, true, false, &refused()), "acbSSSSS");
}

#[test]
fn only_a_critical_repeatable_call_is_sent_again_and_only_to_pods() {
    for (names, lane, is_repeatable, expected) in [
        ("abcd", Lane::Core, true, "abc"),
        ("abS", Lane::TenantCritical, true, "ab"),
        ("abcd", Lane::Core, false, "a"),
        ("abcd", Lane::Ordinary, true, "a"),
    ] {
        assert_eq!(tried(&endpoints(names), lane, is_repeatable, true, &reset()), expected);
    }
}

#[test]
fn a_send_that_the_webhook_cannot_have_read_is_not_counted() {
    let order = endpoints("abcdS");
    let rejected = Failure::ClientCertificate("rejected".into());
    assert_eq!(tried(&order, Lane::Ordinary, false, true, &rejected), "abcdS");
    assert_eq!(tried(&order, Lane::Ordinary, true, true, &refused()), "abcdSSSS");
    assert_eq!(tried(&order, Lane::Ordinary, false, true, &refused()), "a");
}

#[test]
fn the_guards_own_failure_ends_the_call_and_blames_no_endpoint() {
    let order = endpoints("ab");
    let mut policy = sent(&order, Instant::now());
    let after = policy.after_failure(&&order[0], true, &Failure::Starved, empty());
    assert_eq!(after, AfterFailure { fault: None, next: None });
}

#[test]
fn only_the_last_try_at_an_address_counts_as_a_fault() {
    let fault = |names, is_sent, failure: Failure, is_still_running: bool| {
        let order = endpoints(names);
        let failed = &order[0];
        let mut policy = policy(&order, Lane::Core, true, Instant::now());
        policy.note_try();
        if is_sent {
            policy.note_send();
        }
        let running = is_still_running.then_some(failed);
        policy.after_failure(&failed, is_sent, &failure, running.iter()).fault
    };
    assert_eq!(fault("ab", false, reset(), false), Some(FaultKind::Dial));
    assert_eq!(fault("ab", true, refused(), false), Some(FaultKind::Dial));
    assert_eq!(fault("ab", true, reset(), false), Some(FaultKind::Error));
    assert_eq!(fault("S", false, refused(), false), None);
    assert_eq!(fault("ab", false, refused(), true), None);
}

#[test]
fn a_hedge_is_due_after_a_quarter_of_the_time_within_bounds() {
    let now = Instant::now();
    let due = |time_left: u32, wait: u32| {
        let deadline = now + time_left * MILLISECOND;
        let policy = RetryPolicy::<&Fake>::new(Vec::new(), Lane::Core, true, now, deadline);
        policy.hedge_time(now + wait * MILLISECOND).map(|time| (time - now).as_millis())
    };
    assert_eq!([due(100, 999), due(1000, 999), due(9000, 999)], [Some(50), Some(250), Some(500)]);
    assert_eq!([due(50, 999), due(1000, 250)], [None, None]);
}

#[test]
fn a_hedge_needs_a_token_unless_only_the_first_pod_is_silent() {
    let start = Instant::now();
    let now = start + SECOND;
    let hedge = |worked: [bool; 2], has_token: bool| {
        let order = endpoints("ab");
        for (endpoint, has_worked) in order.iter().zip(worked) {
            endpoint.last_worked.set(has_worked.then_some(now));
        }
        let mut policy = sent(&order, start);
        let mut was_asked = false;
        let next = policy.hedge(now, [(&&order[0], start)].into_iter(), || {
            was_asked = true;
            has_token
        });
        assert_eq!(policy.hedge_time(now + SECOND), Some(now + MAX_HEDGE_DELAY));
        (next.map(|endpoint| endpoint.name), was_asked)
    };
    assert_eq!(hedge([false, false], true), (Some('b'), true));
    assert_eq!(hedge([false, false], false), (None, true));
    assert_eq!(hedge([true, true], false), (None, true));
    assert_eq!(hedge([false, true], false), (Some('b'), false));
}

#[test]
fn no_hedge_goes_to_a_pod_that_will_not_answer_in_the_time_left() {
    let start = Instant::now();
    let order = endpoints("ab");
    order[1].silent_for.set(5 * SECOND);
    let hedge = |now| sent(&order, start).hedge(now, [(&&order[0], start)].into_iter(), || true);
    assert_eq!([hedge(start + SECOND), hedge(start + 6 * SECOND)], [Some(&order[1]), None]);
}

#[test]
fn a_call_is_repeated_from_its_second_send() {
    let mut policy = sent(&[], Instant::now());
    assert!(!policy.was_repeated());
    policy.note_send();
    assert!(policy.was_repeated());
}

#[test]
fn giving_up_reports_the_first_of_the_failures_that_matter_most() {
    let reported = |failures: Vec<Failure>| {
        let mut policy = sent(&[], Instant::now());
        failures.into_iter().for_each(|failure| policy.remember(failure));
        policy.give_up()
    };
    assert!(matches!(reported(vec![refused(), reset(), Failure::TooLarge]), Failure::Reset(_)));
    assert!(matches!(reported(vec![reset(), Failure::Starved, reset()]), Failure::Starved));
    assert!(matches!(reported(Vec::new()), Failure::Starved));
}

#[test]
fn a_timeout_ends_the_retries_and_does_not_hide_the_guards_own_failure() {
    let order = endpoints("ab");
    let mut policy = sent(&order, Instant::now());
    policy.remember(reset());
    assert!(matches!(policy.time_out(SECOND), Failure::Timeout(SECOND)));
    assert_eq!(policy.next_endpoint(), None);
    policy.remember(Failure::Starved);
    assert!(matches!(policy.time_out(SECOND), Failure::Starved));
}
