//! Notices a controller that gets the same denial for the same object over and over.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cures::{self, KnownDenial};
use super::subject::{MAX_TEXT, denial_note};
use super::{AuditedRequest, Subject};
use crate::admission::{Denial, Envelope, ObjectName, Operation, Verdict};
use crate::backend::{Lane, Lanes};
use crate::clock;
use crate::config::DenialLoops;
use crate::telemetry::Throttle;
use crate::text::excerpt;

pub struct Loops {
    settings: DenialLoops,
    hasher: RandomState,
    /// By lane, so that a tenant's denials cannot push out a critical request's loop.
    tables: Lanes<Mutex<Table>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DenialLoop {
    #[serde(flatten)]
    pub subject: Subject,
    pub critical: bool,
    pub since: Timestamp,
    pub last: Timestamp,
    pub count: u64,
    /// Its client has seen this text. It may quote the object, so it stays in this replica's memory.
    pub denial: String,
    pub cure: Option<String>,
    #[serde(skip)]
    note: String,
    /// Its cure is one of `cures.yaml`, and does not quote the denial.
    #[serde(skip)]
    is_known: bool,
}

impl DenialLoop {
    /// Removes the denial's text, which may quote the object, so that the loop can be stored.
    pub fn forget_text(&mut self) {
        self.denial = self.note.clone();
        if !self.is_known {
            self.cure = Some(ASK_THE_REPLICA.into());
        }
    }
}

struct Table {
    /// These are kept apart from `loops`, so that a flood of one-off denials cannot push out a
    /// known loop.
    suspects: LruCache<Key, Streak>,
    loops: LruCache<Key, Streak>,
    /// How many streaks each actor has, so that most allowed requests cost one look-up.
    actors: std::collections::HashMap<u64, usize>,
    lines: Throttle,
}

/// Hashes: of who does what where, of the object's name, and of the denial's steady parts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    actor: u64,
    object: u64,
    denial: u64,
}

struct Streak {
    found: DenialLoop,
    /// The last `threshold` denials.
    times: VecDeque<Instant>,
    /// The longest run of the text that holds no id.
    steady: String,
    known: Option<&'static KnownDenial>,
}

const WITHHELD: &str = "(withheld: it may quote a credential)";
const ASK_THE_REPLICA: &str = "Only the replica has the denial's text, and any override for it. Run `kubectl exec … -- webhook-guard status` in its pod.";
const MAX_SUSPECTS: usize = 1000;
const MAX_LOOPS: usize = 100;

impl Loops {
    pub fn new(settings: DenialLoops) -> Self {
        let table = |_| {
            let suspects = LruCache::unbounded();
            let loops = LruCache::unbounded();
            let lines = Throttle::new(10, Duration::from_secs(30));
            Mutex::new(Table { suspects, loops, actors: Default::default(), lines })
        };
        Self { settings, hasher: RandomState::new(), tables: Lanes::from_fn(table) }
    }

    pub fn observe(&self, request: AuditedRequest<'_>, verdict: &Verdict) {
        match verdict {
            Verdict::Allowed { .. } => self.allowed(request),
            Verdict::Denied(denial) => self.denied(request, denial, Instant::now()),
            Verdict::Unread => {}
        }
    }

    fn denied(&self, request: AuditedRequest<'_>, denial: &Denial, now: Instant) {
        if !is_automation(&request.envelope.user) {
            return;
        }
        let name = steady_name(request);
        let text = &denial.text()[..denial.text().floor_char_boundary(MAX_TEXT)];
        // Drop a word that was cut short: half of an id would not be recognised as one.
        let text =
            if text.len() < denial.text().len() { text.trim_end_matches(is_word) } else { text };
        let key = Key {
            actor: self.actor(request),
            object: self.hasher.hash_one(&name),
            denial: self.hasher.hash_one(steady_parts(text)),
        };
        let is_sensitive = request.envelope.is_sensitive();

        let mut table = self.tables[request.lane].lock();
        let earlier =
            table.remove(&key).filter(|(streak, _)| self.is_recent(streak.times.back(), now));
        let (mut streak, was_loop) = earlier.unwrap_or_else(|| {
            let subject = request.subject(&name);
            let since = clock::now();
            let steady = steady_parts(text).into_iter().max_by_key(|part| part.len());
            let steady = if is_sensitive {
                String::new()
            } else {
                steady.unwrap_or_default().trim().to_owned()
            };
            let known = cures::known(&subject.resource, denial);
            let critical = request.lane != Lane::Ordinary;
            let is_known = known.is_some();
            let found = DenialLoop {
                subject,
                critical,
                since,
                last: since,
                count: 0,
                denial: String::new(),
                note: String::new(),
                cure: None,
                is_known,
            };
            (Streak { found, times: VecDeque::new(), steady, known }, false)
        });
        streak.found.count += 1;
        streak.found.last = clock::now();
        streak.found.note = denial_note(request.route.entry(), denial.code);
        streak.found.denial =
            if is_sensitive { WITHHELD.into() } else { excerpt(denial.text(), MAX_TEXT) };
        if streak.times.len() == self.settings.threshold {
            streak.times.pop_front();
        }
        streak.times.push_back(now);
        let is_loop = was_loop
            || streak.times.len() == self.settings.threshold
                && self.is_recent(streak.times.front(), now);
        if is_loop && !was_loop && table.lines.allows(now) {
            let subject = &streak.found.subject;
            tracing::warn!(route = subject.route.as_str(), user = subject.user, object = %subject, denial = streak.found.note, "the webhook keeps denying the same request");
        }
        table.insert(key, streak, is_loop);
    }

    /// An allowed request ends its object's loops. A dry run changes nothing, so it ends none.
    pub fn allowed(&self, request: AuditedRequest<'_>) {
        self.end_loops(request, request.lane);
        // A new rule may have made the request critical since its loop began.
        if request.lane != Lane::Ordinary {
            self.end_loops(request, Lane::Ordinary);
        }
    }

    fn end_loops(&self, request: AuditedRequest<'_>, lane: Lane) {
        let table = &self.tables[lane];
        if request.envelope.dry_run || table.lock().actors.is_empty() {
            return;
        }
        let actor = self.actor(request);
        if !table.lock().actors.contains_key(&actor) {
            return;
        }
        let object = self.hasher.hash_one(steady_name(request));
        table.lock().remove_where(|key, _| key.actor == actor && key.object == object);
    }

    /// Forgets what has gone silent, and lists the rest, the most critical first.
    pub fn list(&self, now: Instant) -> Vec<DenialLoop> {
        let mut found = Vec::new();
        for lane in [Lane::Core, Lane::Heartbeat, Lane::TenantCritical, Lane::Ordinary] {
            let mut table = self.tables[lane].lock();
            table.remove_where(|_, streak| !self.is_recent(streak.times.back(), now));
            let cured =
                |streak: &Streak| DenialLoop { cure: streak.cure(), ..streak.found.clone() };
            found.extend(table.loops.iter().map(|(_, streak)| cured(streak)));
        }
        found
    }

    fn is_recent(&self, time: Option<&Instant>, now: Instant) -> bool {
        time.is_some_and(|time| now.duration_since(*time) < self.settings.window.0)
    }

    fn actor(&self, request: AuditedRequest<'_>) -> u64 {
        let Envelope { user, operation, resource, namespace, .. } = request.envelope;
        self.hasher.hash_one((request.route, request.path(), user, operation, resource, namespace))
    }
}

impl Table {
    fn insert(&mut self, key: Key, streak: Streak, is_loop: bool) {
        *self.actors.entry(key.actor).or_default() += 1;
        let (cache, room) =
            if is_loop { (&mut self.loops, MAX_LOOPS) } else { (&mut self.suspects, MAX_SUSPECTS) };
        cache.push(key, streak);
        if cache.len() > room
            && let Some((&oldest, _)) = cache.peek_lru()
        {
            self.remove(&oldest);
        }
    }

    /// Also says whether the streak was a loop.
    fn remove(&mut self, key: &Key) -> Option<(Streak, bool)> {
        let was_loop = self.loops.contains(key);
        let streak = self.loops.pop(key).or_else(|| self.suspects.pop(key))?;
        match self.actors.get_mut(&key.actor) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.actors.remove(&key.actor)),
        }
        Some((streak, was_loop))
    }

    fn remove_where(&mut self, is_over: impl Fn(&Key, &Streak) -> bool) {
        let over =
            self.suspects.iter().chain(&self.loops).filter(|(key, streak)| is_over(key, streak));
        for key in over.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.remove(&key);
        }
    }
}

impl Streak {
    fn cure(&self) -> Option<String> {
        match self.known {
            Some(known) => Some(known.advice(&self.found.subject)),
            None if self.found.critical => {
                cures::ready_override(&self.found.subject, &self.steady, clock::now())
            }
            None => None,
        }
    }
}

/// Only controllers loop: a person who is denied reads the message. `system:admin` is the person on k3s and OpenShift.
fn is_automation(user: &str) -> bool {
    user.starts_with("system:") && !matches!(user, "system:admin" | "system:anonymous")
}

/// A name that stays the same across attempts, even if each gets a new random suffix.
fn steady_name(request: AuditedRequest<'_>) -> String {
    let object = ObjectName::read(request.envelope, &request.call.body);
    let is_new = request.envelope.operation == Operation::Create;
    match object.name.rsplit_once('-') {
        _ if is_new && !object.generate_name.is_empty() => format!("{}*", object.generate_name),
        Some((stem, suffix)) if is_new && suffix.len() >= 5 && is_id(suffix) => format!("{stem}-*"),
        _ => object.name,
    }
}

/// Splits a denial's text at its ids, which change from one attempt to the next.
fn steady_parts(text: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    let mut start = 0;
    let mut at = 0;
    for piece in text.split_inclusive(|c| !is_word(c)) {
        let word = piece.trim_end_matches(|c| !is_word(c));
        if is_id(word) {
            parts.push(&text[start..at]);
            start = at + word.len();
        }
        at += piece.len();
    }
    parts.push(&text[start..]);
    parts
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric()
}

/// A number, a time, part of a UUID, or a generated suffix, which has no vowels.
fn is_id(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit())
        || word.len() >= 4 && word.chars().all(|c| c.is_ascii_hexdigit())
        || word.len() >= 5 && word.chars().all(|c| "bcdfghjklmnpqrstvwxz".contains(c))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;
    use crate::backend::Call;
    use crate::policy::Override;
    use crate::route_name::RouteName;

    static ROUTE: LazyLock<RouteName> = LazyLock::new(|| "r".into());

    const CONTROLLER: &str = "system:serviceaccount:capi:manager";
    const MINUTE: Duration = Duration::from_secs(60);

    struct Attempt(Envelope, Call, Lane);

    fn attempt(user: &str, name: &str, lane: Lane) -> Attempt {
        Attempt(
            Envelope {
                name: name.into(),
                ..Envelope::sample(user, Operation::Create, "pods", "ns")
            },
            Call::default(),
            lane,
        )
    }

    impl Attempt {
        fn request(&self) -> AuditedRequest<'_> {
            AuditedRequest { route: &ROUTE, envelope: &self.0, call: &self.1, lane: self.2 }
        }

        fn denied(&self, loops: &Loops, message: &str, at: Instant) {
            loops.denied(
                self.request(),
                &Denial { message: message.into(), ..Denial::default() },
                at,
            );
        }
    }

    fn fresh() -> (Loops, Instant) {
        (Loops::new(DenialLoops::default()), Instant::now())
    }

    #[test]
    fn the_tenth_denial_within_an_hour_makes_a_loop() {
        for (gap, expected) in [(6, 1), (7, 0)] {
            let (loops, start) = fresh();
            for turn in 0..10 {
                assert!(loops.list(start + turn * gap * MINUTE).is_empty());
                attempt(CONTROLLER, "p", Lane::Ordinary).denied(
                    &loops,
                    "no",
                    start + turn * gap * MINUTE,
                );
            }
            assert_eq!(loops.list(start + 9 * gap * MINUTE).len(), expected);
        }
    }

    #[test]
    fn people_other_objects_and_other_denials_make_none() {
        let (loops, now) = fresh();
        for word in "one two three four five six seven eight nine ten eleven".split(' ') {
            attempt("ann", "p", Lane::Ordinary).denied(&loops, "no", now);
            attempt(CONTROLLER, word, Lane::Ordinary).denied(&loops, "no", now);
            attempt(CONTROLLER, "p", Lane::Ordinary).denied(&loops, word, now);
        }
        assert!(loops.list(now).is_empty());
    }

    #[test]
    fn generated_names_and_ids_hide_nothing() {
        let (loops, now) = fresh();
        for suffix in "x7k2p bcdfg 24567 zzzzz q9q9q hjklm t5v6w npqrs b2b2b wxzwx".split(' ') {
            let message = format!(
                "pod web-{suffix} breaks the policy (request {}-abcd, at 10:{})",
                fastrand::u32(..),
                fastrand::u8(..60)
            );
            attempt(CONTROLLER, &format!("web-{suffix}"), Lane::Ordinary)
                .denied(&loops, &message, now);
        }
        assert_eq!(loops.list(now)[0].subject.name, "web-*");
    }

    #[test]
    fn a_loop_ends_with_an_allowed_request_or_with_silence() {
        let (loops, now) = fresh();
        for name in ["a", "b"].repeat(10) {
            attempt(CONTROLLER, name, Lane::Ordinary).denied(&loops, "no", now);
        }
        loops.allowed(attempt(CONTROLLER, "a", Lane::Ordinary).request());
        assert_eq!(
            loops
                .list(now + 59 * MINUTE)
                .iter()
                .map(|found| found.subject.name.as_str())
                .collect::<Vec<_>>(),
            ["b"]
        );
        assert!(loops.list(now + 60 * MINUTE).is_empty());
        assert!(loops.tables[Lane::Ordinary].lock().actors.is_empty());
    }

    #[test]
    fn a_million_distinct_denials_are_bounded_and_push_out_nothing_critical() {
        let (loops, now) = fresh();
        let critical = attempt(CONTROLLER, "p", Lane::Core);
        (0..5).for_each(|_| critical.denied(&loops, "no", now));
        let mut tenant = attempt(CONTROLLER, "", Lane::Ordinary);
        for at in 0..1_000_000 {
            tenant.0.name = at.to_string();
            tenant.denied(&loops, "", now);
        }
        (0..5).for_each(|_| critical.denied(&loops, "no", now));
        assert_eq!(loops.list(now).len(), 1);
        assert_eq!(loops.tables[Lane::Ordinary].lock().suspects.len(), MAX_SUSPECTS);
    }

    #[test]
    fn a_critical_loop_gets_an_override_that_would_lift_it() {
        let (loops, now) = fresh();
        let critical = attempt(CONTROLLER, "p", Lane::Core);
        let message = "request 17: \"it's\" \\ not: #allowed here";
        (0..10).for_each(|_| critical.denied(&loops, message, now));
        let cure = loops.list(now).remove(0).cure.unwrap();
        let (warning, yaml) = cure.split_once("  overrides:\n").unwrap();
        let overrides: Vec<Override> = serde_saphyr::from_str(yaml).unwrap();
        let next = Denial { message: message.replace("17", "18"), ..Denial::default() };
        assert!(
            warning.starts_with("Warning")
                && overrides[0].applies(&"r".into(), &critical.0, &next, Timestamp::now())
        );
    }

    #[test]
    fn a_huge_hostile_denial_is_cut_and_stays_text() {
        let (loops, now) = fresh();
        let message = "\x1b[2J\nforged ".repeat(100_000);
        (0..10).for_each(|_| attempt(CONTROLLER, "p", Lane::Core).denied(&loops, &message, now));
        let found = loops.list(now).remove(0);
        assert!(found.denial.len() <= MAX_TEXT + 3 && !found.denial.contains(char::is_control));
        assert!(!found.cure.unwrap_or_default().contains('\x1b'));
    }
}
