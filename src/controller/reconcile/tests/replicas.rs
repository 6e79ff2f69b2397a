//! A replica that stops, and one that is gone.

use super::standby::{ENGAGE, NOTHING, SHARE, calls_guard, running};
use super::*;

#[test]
fn a_stopping_replica_makes_the_twin_direct_once_and_may_exit_when_that_has_settled() {
    let (mut stopping, mut cluster) = running("standby");
    let mut staying = stopping.peer();
    [&mut stopping, &mut staying].into_iter().for_each(Replica::suspect);
    stopping.after(0, &mut cluster);
    assert!(!stopping.pass(&cluster).may_exit);

    stopping.is_stopping = true;
    stopping.now += Duration::from_secs(5);
    assert!(!stopping.pass(&cluster).may_exit);
    assert!(stopping.after(0, &mut cluster) == ["Update hook--guard"] && !calls_guard(&cluster));
    assert!(!stopping.pass(&cluster).may_exit);
    assert!(staying.after(0, &mut cluster) == ["Update hook--guard"] && calls_guard(&cluster));
    assert_eq!(stopping.after(1, &mut cluster), NOTHING);
    assert!(stopping.pass(&cluster).may_exit);
}

#[test]
fn a_split_stays_as_it_is_when_a_replica_stops() {
    let (mut replica, mut cluster) = running("split");
    replica.is_stopping = true;
    assert_eq!(replica.after(1, &mut cluster), NOTHING);
    assert!(replica.pass(&cluster).may_exit);
}

/// The second has loaded a newer config.
fn rivals() -> (Replica, Replica, Configurations) {
    let (mut older, mut cluster) = running("standby");
    let mut newer = older.peer();
    newer.config =
        protecting(json!([{"name": "hook", "mode": "standby"}]), json!([{"namespaces": ["net"]}]));
    newer.settle(&mut cluster);
    assert_eq!(older.after(0, &mut cluster), NOTHING);
    (older, newer, cluster)
}

fn is_in_force(replica: &mut Replica, cluster: &Configurations) -> bool {
    replica.pass(cluster).status.problems.is_empty()
}

#[test]
fn the_claim_of_a_replica_that_is_gone_lapses_and_holds_again_if_it_returns() {
    let (mut older, mut newer, mut cluster) = rivals();
    older.suspect();
    assert_eq!([3, 1, 3].map(|seconds| older.after(seconds, &mut cluster).len()), [0, 1, 0]);
    assert!(older.after(1, &mut cluster).ends_with(&ENGAGE.map(String::from)));
    assert!(is_in_force(&mut older, &cluster));

    newer.after(0, &mut cluster);
    assert!(is_in_force(&mut newer, &cluster) && !is_in_force(&mut older, &cluster));
    assert!(condition(&cluster).contains("net"));
}

#[test]
fn a_replica_that_runs_answers_each_challenge_and_keeps_its_claim() {
    let (mut older, mut newer, mut cluster) = rivals();
    let mut made = Vec::new();
    for _ in 0..300 {
        made.extend([older.after(1, &mut cluster), newer.after(1, &mut cluster)].concat());
        assert!(is_in_force(&mut newer, &cluster));
    }
    assert_eq!(made, [SHARE; 8]);
}
