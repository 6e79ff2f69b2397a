//! When there is a witness, and when a canary is believed.

use super::standby::{ENGAGE, calls_guard, running};
use super::*;
use crate::controller::tasks::witness::WitnessOutcome;

fn witnesses(cluster: &Configurations) -> usize {
    Witnesses::read(&cluster[&key("0--webhook-guard-witness")]).unwrap().epochs.len()
}

#[test]
fn a_witness_stays_while_any_replica_needs_it_and_no_longer() {
    let (mut failing, mut cluster) = running("standby");
    let mut healthy = failing.peer();
    assert!(
        witnesses(&cluster) == 0 && failing.pass(&cluster).requests.witness_requests.is_empty()
    );
    failing.fail_probe(true);
    for _ in 0..20 {
        for replica in [&mut failing, &mut healthy] {
            replica.wall_clock += Duration::from_secs(10);
            replica.after(10, &mut cluster);
            assert_eq!(witnesses(&cluster), 1);
        }
    }
    healthy.wall_clock += Duration::from_secs(40);
    healthy.after(40, &mut cluster);
    assert_eq!(witnesses(&cluster), 0);
}

#[test]
fn a_webhook_that_may_work_goes_through_the_guard_only_after_fresh_canaries() {
    let (mut replica, mut cluster) = running("standby");
    replica.published.reach.is_stale = true;
    replica.suspect();
    assert!(replica.after(0, &mut cluster) == ENGAGE && !calls_guard(&cluster));
    replica.published.reach.is_stale = false;
    replica.after(0, &mut cluster);
    assert!(calls_guard(&cluster));
}

#[test]
fn a_demand_for_a_client_certificate_needs_no_second_probe_to_settle_the_question() {
    let (mut replica, mut cluster) = running("standby");
    replica.fail_probe(false);
    if let Reachability::Fails { wants_certificate, .. } = &mut replica.reachability {
        *wants_certificate = true;
    }
    replica.after(0, &mut cluster);
    replica.answer_witnesses(WitnessOutcome::Routed, &mut cluster);
    replica.after(0, &mut cluster);
    assert!(replica.pass(&cluster).requests.witness_requests.is_empty());
}
