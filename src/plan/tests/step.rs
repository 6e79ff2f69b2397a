//! Each move of the state machine, and how replicas that disagree still settle.

use std::time::{Duration, Instant};

use super::*;
use crate::model::stage::{Path, Reason};

const CALM: u64 = 120;

/// One replica's view of a configuration with the entries `a` and `b`.
struct Replica {
    facts: Facts,
    current: Current,
    now: Instant,
}

impl Replica {
    fn new(id: &str, mode: Mode) -> Self {
        let entry =
            EntryFacts { health: Health::Working, access: Access::Connects, has_override: false };
        let entries = ["a", "b"].map(|name| (name.to_owned(), entry.clone())).into();
        let actor = Actor::Replica(id.into());
        let calm = Duration::from_secs(CALM);
        let now = Instant::now();
        Self {
            facts: Facts { actor, calm, ..Facts::new(mode, entries) },
            current: Current::new(None, now),
            now,
        }
    }

    fn a(&mut self) -> &mut EntryFacts {
        self.facts.entries.get_mut("a").unwrap()
    }

    /// Takes a step some seconds later, stores it, and sees that. Returns the stage, and the path of `a`.
    fn after(&mut self, seconds: u64, stored: &mut TwinState) -> (Stage, Path) {
        self.now += Duration::from_secs(seconds);
        self.current.observe(Some(stored), &self.facts, self.now);
        let next = super::super::step(&self.current, &self.facts, self.now);
        stored.position = next.position;
        if next.ends_rescue {
            stored.settings.scope.rescued.clear();
        }
        self.current.observe(Some(stored), &self.facts, self.now);
        (stored.position.stage, stored.path("a"))
    }

    fn fail(&mut self) {
        (self.a().health, self.a().access) = (Health::Failing("refused".into()), Access::Fails);
    }

    fn recover(&mut self) {
        (self.a().health, self.a().access) = (Health::Working, Access::Connects);
    }

    fn suspect(&mut self) {
        self.a().health = Health::Suspected("a hint".into(), self.now);
    }

    fn get_verdict(&mut self) {
        self.now += Duration::from_millis(1);
        self.a().access = Access::GetsVerdicts(self.now);
    }
}

fn at(stage: Stage) -> TwinState {
    TwinState { position: stage.into(), ..twin_state(&protected()) }
}

fn on_standby() -> (Replica, TwinState) {
    (Replica::new("one", Mode::Standby), at(Stage::Resting))
}

const RESTING: (Stage, Path) = (Stage::Resting, Path::Direct);
const PROXIED: (Stage, Path) = (Stage::Engaged, Path::Guard);
const DIRECT: (Stage, Path) = (Stage::Engaged, Path::Direct);
const SPLIT: (Stage, Path) = (Stage::Split, Path::Guard);

#[test]
fn only_the_failed_entry_goes_through_the_guard_and_only_until_it_recovers() {
    let (mut replica, mut stored) = on_standby();
    assert_eq!(replica.after(0, &mut stored), RESTING);
    replica.fail();
    assert_eq!((replica.after(0, &mut stored), stored.path("b")), (PROXIED, Path::Direct));
    assert!(stored.is_budgeted("a") && !stored.is_budgeted("b"));
    replica.a().health = Health::Unknown("the witness has not answered".into());
    assert_eq!(replica.after(1, &mut stored), PROXIED);
    replica.fail();
    replica.after(7, &mut stored);
    replica.recover();
    assert_eq!(replica.after(0, &mut stored), DIRECT);
    assert_eq!([CALM - 1, 1].map(|seconds| replica.after(seconds, &mut stored)), [DIRECT, RESTING]);
}

#[test]
fn it_does_not_step_back_while_an_entry_is_unknown() {
    let mut replica = on_standby().0;
    let mut stored = at(Stage::Engaged);
    replica.a().health = Health::Unknown("not probed".into());
    assert_eq!([0, 10 * CALM].map(|seconds| replica.after(seconds, &mut stored)), [DIRECT; 2]);
}

#[test]
fn an_entry_goes_through_the_guard_only_where_that_cannot_skip_a_working_webhook() {
    use Access::*;
    for (is_proven, access, reach, path) in [
        (false, Connects, Reach::Reached, Path::Guard),
        (true, Fails, Reach::Reached, Path::Guard),
        (false, Fails, Reach::Reached, Path::Direct),
        (false, Untried, Reach::Reached, Path::Direct),
        (true, OnlyApiserver, Reach::Reached, Path::Direct),
        (true, Connects, Reach::Lost, Path::Direct),
        (true, Connects, Reach::NeverReached, Path::Direct),
        (true, Connects, Reach::Untried, Path::Direct),
    ] {
        let (mut replica, mut stored) = on_standby();
        if is_proven {
            replica.fail()
        } else {
            replica.suspect()
        }
        (replica.a().access, replica.facts.reach) = (access, reach);
        assert_eq!(replica.after(0, &mut stored), (Stage::Engaged, path), "{access:?} {reach:?}");
        assert_eq!(stored.is_budgeted("a"), is_proven);
    }
}

#[test]
fn replicas_that_disagree_settle_and_the_mark_of_one_that_is_gone_lapses() {
    let ((mut faulty, mut stored), mut content) =
        (on_standby(), Replica::new("two", Mode::Standby));
    faulty.fail();
    faulty.after(0, &mut stored);
    let mut writes = 0;
    for _ in 0..600 {
        let before = stored.clone();
        assert_eq!([content.after(1, &mut stored), faulty.after(1, &mut stored)], [PROXIED; 2]);
        writes += usize::from(stored != before);
    }
    assert_eq!(writes, 600 / 15);
    assert_eq!(
        [0, CALM - 1, 1].map(|seconds| content.after(seconds, &mut stored)),
        [PROXIED, PROXIED, RESTING]
    );
}

#[test]
fn a_replica_that_is_not_reached_overrules_one_that_is_and_one_that_has_just_started_does_not() {
    let ((mut one, mut stored), mut two) = (on_standby(), Replica::new("two", Mode::Standby));
    [&mut one, &mut two].into_iter().for_each(Replica::fail);
    one.after(0, &mut stored);
    two.facts.reach = Reach::Untried;
    assert_eq!(two.after(0, &mut stored), PROXIED);
    two.facts.reach = Reach::Lost;
    assert_eq!([two.after(0, &mut stored), one.after(0, &mut stored)], [DIRECT; 2]);
    two.facts.reach = Reach::Reached;
    assert_eq!(two.after(0, &mut stored), PROXIED);
}

#[test]
fn one_suspicion_is_written_once_and_counts_from_its_own_time() {
    let (mut replica, mut stored) = on_standby();
    replica.suspect();
    replica.after(0, &mut stored);
    let marked = stored.clone();
    assert_eq!((replica.after(CALM - 1, &mut stored), &stored), (PROXIED, &marked));
    replica.recover();
    assert_eq!(replica.after(1, &mut stored), RESTING);
}

#[test]
fn a_replica_that_stops_leaves_every_entry_direct_and_one_that_is_left_switches_back() {
    let ((mut one, mut stored), mut two) = (on_standby(), Replica::new("two", Mode::Standby));
    [&mut one, &mut two].into_iter().for_each(Replica::fail);
    one.after(0, &mut stored);
    one.facts.actor = Actor::StoppingReplica;
    assert_eq!([one.after(0, &mut stored), two.after(0, &mut stored)], [DIRECT, PROXIED]);
}

#[test]
fn an_override_routes_its_entry_alone_and_costs_no_write_while_it_lasts() {
    let (mut replica, mut stored) = on_standby();
    replica.a().has_override = true;
    assert_eq!(
        (replica.after(0, &mut stored), stored.path("b")),
        ((Stage::Overriding, Path::Guard), Path::Direct)
    );
    let marked = stored.clone();
    replica.after(10 * CALM, &mut stored);
    assert_eq!(stored, marked);
    replica.a().access = Access::OnlyApiserver;
    assert_eq!(
        (replica.after(0, &mut stored).0, stored.position.marks.len()),
        (Stage::Overriding, 0)
    );
    replica.a().has_override = false;
    assert_eq!(replica.after(0, &mut stored), RESTING);
}

#[test]
fn where_a_policy_copies_the_condition_it_takes_proof_and_ends_with_it() {
    for mode in [Mode::Standby, Mode::Split] {
        let mut replica = Replica::new("one", mode);
        let mut stored = at(Stage::Split);
        replica.facts.is_copied = true;
        replica.suspect();
        assert_eq!(replica.after(0, &mut stored), (Stage::Resting, Path::Guard));
        replica.fail();
        assert_eq!(replica.after(0, &mut stored), PROXIED);
        replica.recover();
        assert_eq!(replica.after(0, &mut stored), RESTING);
    }
}

#[test]
fn a_split_waits_until_the_guard_can_take_every_call_and_then_stays() {
    let mut replica = Replica::new("one", Mode::Split);
    let mut stored = at(Stage::Resting);
    replica.facts.reach = Reach::NeverReached;
    assert_eq!(replica.after(0, &mut stored), RESTING);
    (replica.facts.reach, replica.a().access) = (Reach::Reached, Access::Fails);
    assert_eq!(replica.after(0, &mut stored), RESTING);
    replica.fail();
    assert_eq!((replica.after(0, &mut stored), stored.position.marks.len()), (SPLIT, 0));
    replica.facts.reach = Reach::Lost;
    assert_eq!(replica.after(0, &mut stored), SPLIT);
}

#[test]
fn a_split_falls_back_for_each_reason_unless_its_owner_ships_it() {
    let reasons: [fn(&mut Replica); 3] = [
        |replica| replica.facts.is_contested = true,
        |replica| replica.facts.is_copied = true,
        |replica| replica.a().access = Access::OnlyApiserver,
    ];
    for reason in reasons {
        let mut replica = Replica::new("one", Mode::Inline);
        let mut stored = at(Stage::Split);
        reason(&mut replica);
        assert_eq!(replica.after(0, &mut stored), RESTING);
        replica.facts.is_shipped = true;
        replica.facts.mode = Mode::Standby;
        assert_eq!(replica.after(0, &mut stored), SPLIT);
    }
}

#[test]
fn a_split_that_becomes_standby_leaves_by_way_of_the_calm_period() {
    let mut replica = on_standby().0;
    let mut stored = at(Stage::Split);
    assert_eq!(
        [0, CALM - 1, 1].map(|seconds| replica.after(seconds, &mut stored)),
        [DIRECT, DIRECT, RESTING]
    );
}

#[test]
fn what_a_rescue_made_critical_stays_until_a_verdict_that_came_after_it() {
    for (mode, stage) in [
        (Mode::Standby, Stage::Rescued),
        (Mode::Standby, Stage::Engaged),
        (Mode::Split, Stage::Rescued),
    ] {
        let mut replica = Replica::new("one", mode);
        let mut stored = at(Stage::Resting);
        replica.get_verdict();
        replica.after(1, &mut stored);
        stored.position = stage.into();
        stored.settings.scope.rescued = ["net".into()].into();
        assert!(
            [0, 10 * CALM]
                .iter()
                .all(|seconds| replica.after(*seconds, &mut stored).1 == Path::Guard)
        );
        replica.get_verdict();
        replica.suspect();
        replica.after(0, &mut stored);
        assert!(!stored.settings.scope.rescued.is_empty(), "{mode:?} {stage:?}");
        replica.a().health = Health::Working;
        replica.facts.entries.get_mut("b").unwrap().access = Access::GetsErrors;
        replica.after(10 * CALM, &mut stored);
        assert!(!stored.settings.scope.rescued.is_empty(), "{mode:?} {stage:?}");
        replica.facts.entries.get_mut("b").unwrap().access = Access::Connects;
        let end = if mode == Mode::Split { SPLIT } else { RESTING };
        assert_eq!(
            (replica.after(CALM, &mut stored), stored.settings.scope.rescued.len()),
            (end, 0)
        );
    }
}

#[test]
fn a_rescue_ends_after_the_calm_where_it_added_nothing_or_no_verdict_can_be_seen() {
    for (is_widened, access, reach) in [
        (false, Access::Connects, Reach::Reached),
        (true, Access::OnlyApiserver, Reach::Reached),
        (true, Access::Connects, Reach::NeverReached),
    ] {
        let mut replica = on_standby().0;
        let mut stored = at(Stage::Rescued);
        (replica.a().access, replica.facts.reach) = (access, reach);
        stored.settings.scope.rescued.extend(is_widened.then(|| "net".into()));
        assert_eq!(
            [0, CALM - 1, 1].map(|seconds| replica.after(seconds, &mut stored).0),
            [Stage::Rescued, Stage::Rescued, Stage::Resting]
        );
        assert_eq!(replica.after(0, &mut stored), RESTING);
    }
}

#[test]
fn rescue_is_direct_and_only_a_person_ends_one_despite_denials() {
    for mode in [Mode::Standby, Mode::Split] {
        let mut person = Replica::new("", mode);
        let mut guard = Replica::new("one", mode);
        let mut stored = at(Stage::Split);
        person.facts.actor = Actor::Rescue { despite_denials: false };
        assert_eq!(person.after(0, &mut stored), (Stage::Rescued, Path::Direct));
        person.facts.actor = Actor::Rescue { despite_denials: true };
        person.after(0, &mut stored);
        assert_eq!(
            [0, 10 * CALM].map(|seconds| guard.after(seconds, &mut stored)),
            [(Stage::Skipped, Path::Nowhere); 2]
        );
        person.facts.actor = Actor::UndoRescue;
        assert_eq!(person.after(0, &mut stored), RESTING);
    }
    let (mut replica, mut stored) = on_standby();
    replica.fail();
    replica.after(0, &mut stored);
    replica.facts.actor = Actor::UndoRescue;
    assert_eq!(
        (replica.after(0, &mut stored), stored.position.marks["a"].reason),
        (PROXIED, Reason::Failing)
    );
}
