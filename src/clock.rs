//! The time by the apiserver's clock, for everything that the record holds or expires.
//!
//! One replica on a node with a wrong clock would otherwise expire what all the others wrote.

use std::sync::LazyLock;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The apiserver's time at [`START`], in milliseconds. Zero until it has answered.
static SERVER_AT_START: AtomicI64 = AtomicI64::new(0);

/// A `Date` header has whole seconds, so this machine's own clock is used while it is this close.
const TOLERANCE: Duration = Duration::from_secs(3);
/// The date on an answer that took longer may be old.
const PROMPT: Duration = Duration::from_secs(1);

pub fn now() -> Timestamp {
    let server = match SERVER_AT_START.load(Relaxed) {
        0 => None,
        at_start => Timestamp::from_millisecond(at_start + elapsed_millis()).ok(),
    };
    choose(Timestamp::now(), server)
}

/// Takes the `Date` header of the apiserver's answer to a call that began at `sent`.
pub fn observe(date: &[u8], sent: Instant) {
    if let Ok(date) = DateTimeParser::new().parse_timestamp(date)
        && (sent.elapsed() < PROMPT || SERVER_AT_START.load(Relaxed) == 0)
    {
        SERVER_AT_START.store(date.as_millisecond() + 500 - elapsed_millis(), Relaxed);
    }
}

/// The time by one `Date` header, for a command that reads several clusters at once.
pub fn by_header(date: Option<&[u8]>) -> Timestamp {
    choose(Timestamp::now(), date.and_then(|date| DateTimeParser::new().parse_timestamp(date).ok()))
}

fn choose(local: Timestamp, server: Option<Timestamp>) -> Timestamp {
    match server {
        Some(server) if server.duration_since(local).unsigned_abs() > TOLERANCE => server,
        _ => local,
    }
}

fn elapsed_millis() -> i64 {
    START.elapsed().as_millis() as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_apiservers_time_wins_only_where_the_two_differ_by_more_than_a_header_can_show() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let chosen = [None, Some(102), Some(97), Some(104), Some(50)]
            .map(|server| choose(at(100), server.map(at)).as_second());
        assert_eq!(chosen, [100, 100, 100, 104, 50]);
    }
}
