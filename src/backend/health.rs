//! Whether one endpoint is up, and whether asking it is futile: a pure state machine, with the clock
//! passed in.
//!
//! An endpoint that is down is reported, but still tried. A request skips it only if it cannot be
//! connected to, or has been silent for as long as that request would wait.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub enum Event {
    ProbePassed,
    ProbeFailed(Fault),
    Connected,
    /// The endpoint gave a verdict on any request, however late.
    Verdict,
    /// A critical call failed, on an object that no tenant can write.
    CoreCallFailed(Fault),
    /// A call is overdue, or one that a tenant may have caused has failed.
    SuspectCall,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// When the call or the probe began.
    pub started: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// No connection, or no handshake.
    Dial,
    /// It answered with no verdict, or hung up.
    Error,
    Timeout,
    /// Another endpoint, asked later, answered first.
    Overtaken,
}

/// The order in which endpoints are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Sound,
    Suspect,
    Down,
}

#[derive(Debug, Default)]
pub struct Health {
    failed_probes: u8,
    failed_dials: u8,
    failed_calls: u8,
    is_suspect: bool,
    /// The time of its last verdict or recovery. A failure that began earlier is out of date.
    last_good: Option<Instant>,
    last_verdict: Option<Instant>,
    silent_calls: Option<Silence>,
    /// When the oldest overdue probe began.
    silent_handshake: Option<Instant>,
}

#[derive(Debug)]
struct Silence {
    since: Instant,
    last_timeout: Instant,
    timeouts: u8,
}

const PROBES_TO_GO_DOWN: u8 = 2;
const CALLS_TO_GO_DOWN: u8 = 3;
/// An error that comes faster than this does not delay the caller enough to matter.
pub const PROMPT: Duration = Duration::from_secs(1);
/// The apiserver's own limit.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// How long a hang is remembered, unless a trial call or a replayed one hangs too.
const EVIDENCE_LIFE: Duration = Duration::from_secs(35);

impl Health {
    pub fn observe(&mut self, event: Event, now: Instant) {
        match event {
            Event::ProbePassed if self.failed_probes >= PROBES_TO_GO_DOWN => {
                // The calls failed for the same reason as the probes.
                *self = Self { last_good: Some(now), ..Self::default() }
            }
            Event::ProbePassed => {
                self.failed_probes = 0;
                self.is_suspect = false;
                self.observe(Event::Connected, now);
            }
            Event::Connected => {
                self.failed_dials = 0;
                self.silent_handshake = None;
            }
            Event::Verdict => {
                let Self { failed_probes, failed_dials, .. } = *self;
                *self = Self {
                    failed_probes,
                    failed_dials,
                    last_good: Some(now),
                    last_verdict: Some(now),
                    ..Self::default()
                }
            }
            Event::SuspectCall => self.is_suspect = true,
            Event::ProbeFailed(fault) => {
                self.failed_probes = self.failed_probes.saturating_add(1);
                match fault.kind {
                    FaultKind::Dial => self.failed_dials = self.failed_dials.saturating_add(1),
                    FaultKind::Timeout if self.is_news(fault) => {
                        self.silent_handshake.get_or_insert(fault.started);
                    }
                    _ => {}
                }
            }
            Event::CoreCallFailed(fault) if self.is_news(fault) => self.fail_call(fault, now),
            Event::CoreCallFailed(_) => self.is_suspect = true,
        }
    }

    fn fail_call(&mut self, Fault { kind, started }: Fault, now: Instant) {
        let is_dial = kind == FaultKind::Dial;
        let count = if is_dial { &mut self.failed_dials } else { &mut self.failed_calls };
        *count = count.saturating_add(1);
        self.is_suspect = true;
        if kind == FaultKind::Error && now < started + PROMPT {
            self.silent_calls = None;
        } else if kind == FaultKind::Timeout {
            let (since, timeouts) = self
                .silent_calls
                .as_ref()
                .map_or((started, 0), |silence| (silence.since, silence.timeouts));
            let timeouts = timeouts.saturating_add(1);
            self.silent_calls = Some(Silence { since, last_timeout: now, timeouts });
        }
    }

    fn is_news(&self, fault: Fault) -> bool {
        self.last_good.is_none_or(|good| fault.started >= good)
    }

    pub fn rank(&self) -> Rank {
        let failures = self.failed_calls.max(self.failed_dials);
        if self.failed_probes >= PROBES_TO_GO_DOWN || failures >= CALLS_TO_GO_DOWN {
            Rank::Down
        } else if self.is_suspect || self.fails_probes() {
            Rank::Suspect
        } else {
            Rank::Sound
        }
    }

    /// Its last probe or dial failed.
    pub fn fails_probes(&self) -> bool {
        self.failed_probes > 0 || self.failed_dials > 0
    }

    /// Whether probes pass but calls fail. Then only a verdict can show that it has recovered, or
    /// that it hangs on just one review.
    pub fn needs_verdict(&self) -> bool {
        (self.failed_calls >= CALLS_TO_GO_DOWN || self.silent_calls.is_some())
            && !self.fails_probes()
    }

    pub fn has_worked_since(&self, time: Instant) -> bool {
        self.last_good.is_some_and(|good| good > time)
    }

    /// `None` where a core call has failed since.
    pub fn last_verdict(&self) -> Option<Instant> {
        if self.has_failed_calls() { None } else { self.last_verdict }
    }

    pub fn has_failed_calls(&self) -> bool {
        self.failed_calls > 0
    }

    /// Whether a call that may take `wait` would end with no verdict, and cost time or a dial.
    pub fn is_futile(&self, wait: Duration, has_connection: bool, now: Instant) -> bool {
        let is_hung = self.silent_calls.as_ref().is_some_and(|silence| {
            silence.timeouts >= CALLS_TO_GO_DOWN
                && now >= silence.since + wait
                && now < silence.last_timeout + EVIDENCE_LIFE
        });
        let is_frozen =
            self.silent_handshake.is_some_and(|since| now >= since + wait.min(HANDSHAKE_LIMIT));
        // An open connection keeps working after the certificate goes bad, as it would for the
        // apiserver.
        is_hung || !has_connection && (is_frozen || self.failed_dials >= CALLS_TO_GO_DOWN)
    }
}

#[cfg(test)]
mod tests {
    use Rank::{Down, Sound, Suspect};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Probes: `P` passes, `p` is refused, `f` is overdue, `g` gets a 500. Calls: `V` has a verdict,
    /// `C` connects, `d` cannot, `e` has an error at once and `s` after a second, `t` times out, `o`
    /// is overtaken, and `?` is suspect. Each takes a second, and the last ends at the time returned.
    fn after(script: &str) -> (Health, Instant) {
        let mut health = Health::default();
        let mut now = Instant::now();
        for letter in script.chars() {
            let started = if letter == 'e' { now + SECOND / 2 } else { now };
            let fault = |kind| Fault { kind, started };
            let event = match letter {
                'P' => Event::ProbePassed,
                'p' => Event::ProbeFailed(fault(FaultKind::Dial)),
                'f' => Event::ProbeFailed(fault(FaultKind::Timeout)),
                'g' => Event::ProbeFailed(fault(FaultKind::Error)),
                'V' => Event::Verdict,
                'C' => Event::Connected,
                'd' => Event::CoreCallFailed(fault(FaultKind::Dial)),
                'e' | 's' => Event::CoreCallFailed(fault(FaultKind::Error)),
                't' => Event::CoreCallFailed(fault(FaultKind::Timeout)),
                'o' => Event::CoreCallFailed(fault(FaultKind::Overtaken)),
                _ => Event::SuspectCall,
            };
            now += SECOND;
            health.observe(event, now);
        }
        (health, now)
    }

    #[track_caller]
    fn expect(rank: Rank, scripts: &[&str]) {
        scripts.iter().for_each(|script| assert_eq!(after(script).0.rank(), rank, "{script}"));
    }

    fn is_futile(script: &str, wait: u32, has_connection: bool) -> bool {
        let (health, now) = after(script);
        health.is_futile(SECOND * wait, has_connection, now)
    }

    #[test]
    fn down_takes_two_probes_in_a_row_or_three_core_calls_with_no_verdict_between() {
        expect(Sound, &["", "C", "pP", "eV", "?V", "?P", "eeP"]);
        expect(Suspect, &["pPpPp", "g", "f", "eeVee", "dd", "ddCdd", "????", "dV"]);
        expect(Down, &["pp", "ff", "gg", "ePePe", "ddd", "eto", "ooo", "pdd"]);
    }

    #[test]
    fn up_takes_the_kind_of_evidence_that_took_it_down() {
        expect(Down, &["ppV", "ppC", "eeePP", "tttC", "eeepP"]);
        expect(Sound, &["ppP", "eeeV", "dddP", "eeeppeeeP", "tttffP"]);
        let needs_verdict = |script| after(script).0.needs_verdict();
        assert_eq!(["eee", "ee", "ddd", "eeep"].map(needs_verdict), [true, false, false, false]);
        assert_eq!(["t", "tV", "tp"].map(needs_verdict), [true, false, false]);
        let (health, now) = after("Vt");
        assert!(
            health.has_worked_since(now - SECOND * 2) && !health.has_worked_since(now - SECOND)
        );
        assert_eq!(["e", "eV"].map(|script| after(script).0.has_failed_calls()), [true, false]);
    }

    #[test]
    fn a_long_outage_overflows_nothing() {
        expect(Down, &[&"pfdet".repeat(1000), &"t".repeat(1000)]);
    }

    #[test]
    fn what_began_before_a_verdict_or_a_recovery_does_not_undo_it() {
        for script in ["V", "ppP"] {
            let (mut health, now) = after(script);
            let fault = Fault { kind: FaultKind::Timeout, started: now - SECOND };
            (0..5).for_each(|_| health.observe(Event::CoreCallFailed(fault), now));
            assert_eq!(health.rank(), Suspect);
            health.observe(Event::ProbeFailed(fault), now);
            assert!(!health.is_futile(Duration::ZERO, false, now));
        }
    }

    #[test]
    fn an_endpoint_that_answers_at_once_is_always_asked() {
        for script in ["eeeeee", "gggggg", "ttte", "ttet", "ssssss", "oooooo", "??????", "tttV"] {
            assert!(!is_futile(script, 0, false), "{script}");
        }
        assert!(is_futile("ttts", 4, true));
    }

    #[test]
    fn a_hang_spares_only_requests_that_would_wait_no_longer_than_it_has_lasted() {
        assert!(!is_futile("tt", 1, true) && is_futile("ttt", 3, true));
        assert!(!is_futile("ttt", 4, true) && is_futile("tttP", 4, true));
        assert!(is_futile("ff", 2, false) && !is_futile("ff", 3, false));
        assert!(is_futile("ffffffffff", 30, false) && !is_futile("fffffffff", 30, false));
        assert!(!is_futile("ffC", 1, false) && !is_futile("ff", 1, true));
        let (health, now) = after("ttt");
        assert!(health.is_futile(SECOND, true, now + EVIDENCE_LIFE - SECOND));
        assert!(!health.is_futile(SECOND, true, now + EVIDENCE_LIFE));
    }

    #[test]
    fn failed_dials_spare_only_requests_that_would_have_to_dial() {
        assert!(is_futile("ppd", 30, false) && is_futile("pppV", 30, false));
        assert!(!is_futile("pp", 1, false) && !is_futile("ddd", 1, true));
        assert!(!is_futile("dddC", 1, false));
    }
}
