use super::*;
use crate::audit::Class;
use crate::audit::record::Liveness;
use crate::audit::record::tests::{at, entry, run, verdict};

fn outage(from: i64, to: Option<i64>) -> Outage {
    Outage {
        webhook: "hook".into(),
        from: at(from),
        to: to.map(at),
        why: "refused".into(),
        reason: None,
        engaged_at: None,
    }
}

fn report(runs: Vec<Run>, now: i64) -> Report {
    Report::of(&Record { runs, ..Record::new(at(0)) }, at(0), at(now))
}

fn spans(report: &Report) -> Vec<(GapKind, Timestamp, Option<Timestamp>)> {
    report.gaps.iter().map(|gap| (gap.kind, gap.from, gap.to)).collect()
}

#[test]
fn two_replicas_views_become_one_outage_with_each_object_once_and_the_denial_first() {
    let denied = Entry {
        recheck: Some(verdict(RecheckResult::Denied, None)),
        ..entry(Class::Other, "both", 150)
    };
    let mut one =
        run("one", (0, 1000), vec![entry(Class::Other, "both", 110), entry(Class::Pod, "pod", 95)]);
    let mut other = run(
        "other",
        (0, 1000),
        vec![denied, entry(Class::Other, "blip", 500), entry(Class::Other, "later", 905)],
    );
    one.outages.list = vec![outage(100, Some(200))];
    other.outages.list =
        vec![Outage { engaged_at: Some(at(104)), ..outage(102, Some(203)) }, outage(900, None)];
    let report = report(vec![one, other], 1001);
    let outages = Vec::from_iter(report.outages.iter().map(|report| report.outage.clone()));
    assert_eq!(
        outages,
        [Outage { engaged_at: Some(at(104)), ..outage(100, Some(203)) }, outage(900, None)]
    );
    let names = |entries: &[Entry]| {
        Vec::from_iter(
            entries.iter().map(|entry| format!("{} {}", entry.subject.name, entry.count)),
        )
    };
    assert_eq!(names(&report.outages[0].bypasses), ["both 2", "pod 1"]);
    assert_eq!(names(&report.outages[1].bypasses), ["later 1"]);
    assert_eq!(names(&report.stray), ["blip 1"]);
    assert_eq!((report.listing.bypasses.len(), spans(&report)), (4, Vec::new()));
}

#[test]
fn a_killed_replica_and_a_time_with_none_are_gaps_and_a_rolling_update_is_not() {
    let old = Run { ended: true, ..run("old", (0, 105), Vec::new()) };
    let killed = run("killed", (100, 200), vec![entry(Class::Pod, "pod", 190)]);
    let report =
        report(vec![old, killed, Run { ended: true, ..run("last", (300, 400), Vec::new()) }], 500);
    let expected = [
        (GapKind::ReplicaLost, at(195), Some(at(215))),
        (GapKind::GuardDown, at(200), Some(at(300))),
        (GapKind::GuardDown, at(400), None),
    ];
    assert_eq!(spans(&report), expected);
    assert_eq!(report.listing.bypasses[0].result(), Some(RecheckResult::Unknown));
}

#[test]
fn the_time_before_the_record_and_while_the_guard_was_unreached_are_gaps() {
    let mut only = run("only", (50, 100), Vec::new());
    only.unreached.list = vec![outage(60, Some(70))];
    let expected = [
        (GapKind::BeforeRecord, at(0), Some(at(50))),
        (GapKind::GuardUnreached, at(60), Some(at(70))),
    ];
    assert_eq!(spans(&report(vec![only], 101)), expected);
}

#[test]
fn a_release_ends_the_time_without_a_guard() {
    let runs = vec![Run { ended: true, ..run("only", (0, 100), Vec::new()) }];
    let after = |released| {
        spans(&Report::of(
            &Record { runs: runs.clone(), released: Some(at(released)), ..Record::new(at(0)) },
            at(0),
            at(500),
        ))
    };
    assert_eq!(after(90), []);
    assert_eq!(after(130), [(GapKind::GuardDown, at(100), Some(at(130)))]);
}

#[test]
fn a_replica_that_lives_but_cannot_write_is_a_gap_from_its_last_write() {
    let mut record = Record { runs: vec![run("known", (0, 10), Vec::new())], ..Record::new(at(0)) };
    let beat = |id: &str, seen, unsaved| {
        (id.into(), Liveness { pod: id.into(), seen: at(seen), unsaved: Some(at(unsaved)) })
    };
    record.note_seen(&[beat("known", 200, 20), beat("never-saved", 495, 150)].into());
    let expected = [(GapKind::Unsaved, at(20), Some(at(215))), (GapKind::Unsaved, at(150), None)];
    assert_eq!(spans(&Report::of(&record, at(0), at(500))), expected);
}

/// A replica that last wrote the record at 1, and showed that it was alive at 290, and a release at 300.
fn released() -> Record {
    let mut record = Record { runs: vec![run("one", (0, 1), Vec::new())], ..Record::new(at(0)) };
    let liveness = Liveness { pod: "one".into(), seen: at(290), unsaved: None };
    record.note_release(&[("one".into(), liveness)].into(), true, at(300));
    record
}

fn write(record: &mut Record, seen: i64, ended: bool) {
    record.refresh(Run { ended, ..run("one", (0, seen), Vec::new()) }, &[].into(), at(-100_000));
}

fn gaps_in(record: &Record) -> Vec<(GapKind, Timestamp, Option<Timestamp>)> {
    spans(&Report::of(record, at(0), at(900)))
}

#[test]
fn a_release_leaves_gaps_only_if_the_replica_did_not_live_to_see_it() {
    let mut record = released();
    let lost = (GapKind::ReplicaLost, at(285), Some(at(305)));
    assert_eq!(gaps_in(&record), [lost, (GapKind::GuardDown, at(290), Some(at(300)))]);
    write(&mut record, 303, true);
    assert_eq!(gaps_in(&record), []);
}

#[test]
fn a_second_release_opens_a_gap_only_if_the_first_was_unfinished() {
    let mut record = released();
    write(&mut record, 303, true);
    record.note_release(&[].into(), false, at(500));
    assert_eq!(gaps_in(&record), []);
    record.note_release(&[].into(), true, at(500));
    assert_eq!(gaps_in(&record), [(GapKind::GuardDown, at(303), Some(at(500)))]);
}

#[test]
fn a_release_hides_no_gap_once_the_replica_protects_again() {
    let mut record = released();
    write(&mut record, 303, true);
    write(&mut record, 400, false);
    assert!(gaps_in(&record).contains(&(GapKind::GuardDown, at(400), None)));
}
