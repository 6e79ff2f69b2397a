use std::collections::BTreeMap;

use jiff::Timestamp;

use super::*;
use crate::admission::Operation;
use crate::audit::report::Report;
use crate::audit::{Recheck, Subject};
use crate::telemetry::{Outcome, RecheckResult};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_000_000_000 + second).unwrap()
}

pub fn entry(class: Class, name: &str, second: i64) -> Entry {
    let subject = Subject {
        route: "hook/validating/e".into(),
        path: "/".into(),
        user: "alice".into(),
        operation: Operation::Create,
        resource: ["pods", "configmaps", "leases.coordination.k8s.io"][class as usize].into(),
        namespace: "kube-system".into(),
        name: name.into(),
    };
    let first = at(second);
    let last = at(second);
    let rule = "core".into();
    let cause = "refused ".repeat(100);
    Entry {
        subject,
        outcome: Outcome::Bypassed,
        dry_run: false,
        first,
        last,
        count: 1,
        rule,
        cause,
        recheck: Some(Recheck::default()),
        class,
    }
}

pub fn run(id: &str, (started, seen): (i64, i64), bypasses: Vec<Entry>) -> Run {
    Run {
        id: id.into(),
        pod: id.into(),
        started: at(started),
        seen: at(seen),
        revision: seen.unsigned_abs(),
        bypasses,
        ..Run::default()
    }
}

pub fn verdict(result: RecheckResult, live: Option<i64>) -> Recheck {
    Recheck { result: Some(result), detail: None, live: live.map(at) }
}

fn save(record: &mut Record, run: &Run) -> bool {
    let is_due = record.refresh(run.clone(), &BTreeMap::new(), at(0));
    record.trim(MAX_BYTES);
    is_due
}

fn total(record: &Record) -> u64 {
    let of =
        |run: &Run| run.dropped.count + run.bypasses.iter().map(|entry| entry.count).sum::<u64>();
    record.dropped.count + record.runs.iter().map(of).sum::<u64>()
}

/// What a ledger holds after `second` seconds at 500 bypasses a second, of which few are pods.
fn flooded(id: &str, second: i64) -> Run {
    let pods =
        (0..second / 3600).map(|hour| entry(Class::Pod, &format!("pod-{hour}"), hour * 3600));
    let rest = [Class::Other, Class::Routine].into_iter().flat_map(|class| {
        (0..1000).map(move |n| entry(class, &format!("{id}-{second}-{n}"), second))
    });
    let mut run = run(id, (0, second), pods.chain(rest).collect());
    run.dropped =
        Dropped { count: 500 * second as u64 - run.bypasses.len() as u64, until: Some(at(second)) };
    run
}

#[test]
fn a_day_at_a_thousand_a_second_fits_with_every_pod_and_counts_the_rest() {
    let mut record = Record::new(at(0));
    for second in (1..=6).map(|step| step * 14_400) {
        for id in ["a", "b"] {
            assert!(save(&mut record, &flooded(id, second)));
            assert!(size(&record) <= MAX_BYTES, "{}", size(&record));
        }
        assert_eq!(total(&record), 1000 * second as u64);
    }
    assert!(size(&record) > MAX_BYTES * 9 / 10);
    assert_eq!(record.entries_mut().filter(|entry| entry.class == Class::Pod).count(), 48);
    assert_eq!(Record::parse(&serde_json::to_string(&record).unwrap()).unwrap(), record);
}

#[test]
fn replicas_of_a_full_record_settle_and_stop_writing() {
    let mut record = Record::new(at(0));
    let runs = [flooded("a", 7200), flooded("b", 7200), flooded("c", 7199)];
    let writes = |record: &mut Record| runs.iter().filter(|run| save(record, run)).count();
    assert_eq!(writes(&mut record), 3);
    assert_eq!(writes(&mut record), 0);
}

#[test]
fn a_flagged_entry_outlives_the_ledger_and_a_flood_of_pods() {
    let denied = Entry {
        recheck: Some(verdict(RecheckResult::Denied, None)),
        ..entry(Class::Pod, "privileged", 1)
    };
    let mut record = Record::new(at(0));
    save(&mut record, &run("a", (0, 1), vec![denied]));
    for id in ["a", "b", "c"] {
        let mut later =
            run(id, (0, 9), (0..1000).map(|n| entry(Class::Pod, &format!("p{n}"), 9)).collect());
        later.dropped.count = u64::from(id == "a");
        save(&mut record, &later);
    }
    assert!(record.entries_mut().any(|entry| entry.subject.name == "privileged"));
    assert_eq!(total(&record), 3001);
}

#[test]
fn a_live_verdict_stays_until_the_object_is_bypassed_again_and_a_denial_for_good() {
    for (result, after) in
        [(RecheckResult::Allowed, None), (RecheckResult::Denied, Some(RecheckResult::Denied))]
    {
        let mut record = Record::new(at(0));
        let mut own = run("a", (0, 1), vec![entry(Class::Pod, "p", 1)]);
        save(&mut record, &own);
        record.runs[0].bypasses[0].take_live_recheck(verdict(result, Some(5)));
        record.runs[0].bypasses[0].take_live_recheck(verdict(RecheckResult::Unknown, Some(6)));
        own.revision += 1;
        save(&mut record, &own);
        assert_eq!(record.runs[0].bypasses[0].result(), Some(result));
        own.bypasses[0].last = at(9);
        own.revision = 9;
        save(&mut record, &own);
        assert_eq!(record.runs[0].bypasses[0].result(), after);
    }
}

#[test]
fn a_crash_loop_keeps_the_run_that_has_bypasses() {
    let mut record = Record::new(at(0));
    save(&mut record, &run("first", (0, 1), vec![entry(Class::Pod, "p", 1)]));
    for n in 2..260 {
        save(&mut record, &run(&n.to_string(), (n, n), Vec::new()));
    }
    assert_eq!((record.runs.len(), &*record.runs[0].id, total(&record)), (MAX_RUNS, "first", 1));
}

#[test]
fn a_crash_loop_keeps_the_replica_that_lives_through_it() {
    let mut record = Record::new(at(0));
    for n in 1..260 {
        save(&mut record, &Run { revision: n as u64, ..run("steady", (0, n), Vec::new()) });
        save(&mut record, &run(&n.to_string(), (n, n), Vec::new()));
        assert_eq!(record.runs[0].id, "steady");
    }
    assert_eq!(record.runs.len(), MAX_RUNS);
}

#[test]
fn a_dropped_runs_outages_and_dropped_rescues_are_counted_and_an_open_rescue_stays() {
    let mut record = Record::new(at(0));
    let mut first = run("first", (0, 1), Vec::new());
    first.outages.dropped = 2;
    first.unreached.dropped = 3;
    save(&mut record, &first);
    let dropped = |record: &Record| Report::of(record, at(0), at(999)).dropped_outages;
    assert_eq!(dropped(&record), 5);
    for n in 2..260 {
        save(&mut record, &run(&n.to_string(), (n, n), Vec::new()));
    }
    assert_eq!((&*record.runs[0].id, dropped(&record)), ("60", 5));
    for n in 0..MAX_RESCUES + 6 {
        let rescued = ["open".to_owned(), n.to_string()].map(|name| (name, BTreeSet::new()));
        record.note_rescues(rescued.into(), at(300), at(301));
    }
    assert_eq!((record.rescues.len(), dropped(&record)), (MAX_RESCUES, 12));
    assert!(record.rescues.iter().any(|rescue| rescue.webhook == "open"));
}

#[test]
fn what_is_past_its_retention_goes_and_is_not_called_dropped() {
    let mut record = Record::new(at(0));
    save(&mut record, &run("old", (0, 50), vec![entry(Class::Pod, "a", 10)]));
    let mut own =
        run("own", (0, 200), vec![entry(Class::Pod, "b", 10), entry(Class::Pod, "c", 150)]);
    own.dropped = Dropped { count: 7, until: Some(at(20)) };
    record.refresh(own, &BTreeMap::new(), at(100));
    assert_eq!((record.runs.len(), total(&record), record.since), (1, 1, at(100)));
}

#[test]
fn the_first_format_opens_and_a_later_or_broken_one_is_told_apart() {
    let record = Record::parse(include_str!("format-1.json")).unwrap();
    assert_eq!(
        (total(&record), record.runs[0].outages.list.len(), record.rescues.len()),
        (5, 1, 1)
    );
    assert!(record.runs[0].bypasses[0].is_flagged());
    assert_eq!(Record::parse(r#"{"format": 2, "runs": "other"}"#), Err(Unreadable::Newer));
    for text in ["", "{", "[]", r#"{"format": 1}"#, &"[".repeat(100_000)] {
        assert_eq!(Record::parse(text), Err(Unreadable::Damaged));
    }
}

#[test]
fn a_mutation_of_the_real_body_gives_way_only_to_a_denial() {
    let mut mutated =
        Entry { recheck: Some(verdict(RecheckResult::Mutated, None)), ..entry(Class::Pod, "p", 1) };
    mutated.take_live_recheck(verdict(RecheckResult::Allowed, Some(5)));
    assert_eq!(mutated.result(), Some(RecheckResult::Mutated));
    mutated.take_live_recheck(verdict(RecheckResult::Denied, Some(6)));
    assert_eq!(mutated.result(), Some(RecheckResult::Denied));
}
