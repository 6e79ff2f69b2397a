//! A webhook that only the apiserver can call, and one that only seems so.

use super::standby::{ENGAGE, NOTHING, SHARE, STEP_BACK, calls_guard, failed, protection, running};
use super::*;
use crate::controller::tasks::witness::WitnessOutcome;
use crate::model::standby::FallbackReason;

impl Replica {
    /// The guard fails before and after a fresh witness succeeds.
    fn fail_around_a_success(&mut self, cluster: &mut Configurations) -> Vec<String> {
        self.fail_probe(true);
        let mut made = self.after(0, cluster);
        self.answer_witnesses(WitnessOutcome::Routed, cluster);
        made.extend(self.after(0, cluster));
        self.fail_probe(true);
        [made, self.after(0, cluster)].concat()
    }

    /// The same, and then the witness succeeds again.
    fn lose_path(&mut self, cluster: &mut Configurations) -> Vec<String> {
        let made = self.fail_around_a_success(cluster);
        self.now += Duration::from_secs(1);
        self.answer_witnesses(WitnessOutcome::Routed, cluster);
        assert_eq!(self.after(0, cluster), NOTHING);
        assert!(self.pass(cluster).requests.witness_requests.is_empty());
        made
    }
}

#[test]
fn a_webhook_that_was_up_only_between_two_probes_goes_through_the_guard_again() {
    for mode in ["standby", "split"] {
        let (mut replica, mut cluster) = running(mode);
        replica.fail_around_a_success(&mut cluster);
        assert_eq!(protection(&mut replica, &cluster).fallbacks, [FallbackReason::CannotCall]);
        replica.after(1, &mut cluster);
        replica.answer_witnesses(failed(), &mut cluster);
        replica.after(0, &mut cluster);
        assert!(protection(&mut replica, &cluster).fallbacks.is_empty(), "{mode}");
        assert!(calls_guard(&cluster), "{mode}");
    }
}

#[test]
fn a_replica_with_an_older_failure_leaves_the_fallback_that_another_has_just_found() {
    for mode in ["standby", "split"] {
        let (mut finder, mut cluster) = running(mode);
        let mut behind = finder.peer();
        behind.fail_probe(true);
        behind.after(0, &mut cluster);
        behind.answer_witnesses(failed(), &mut cluster);
        behind.after(0, &mut cluster);
        finder.fail_around_a_success(&mut cluster);
        for _ in 0..3 {
            behind.after(0, &mut cluster);
            assert!(!calls_guard(&cluster), "{mode}");
            assert_eq!(protection(&mut behind, &cluster).fallbacks, [FallbackReason::CannotCall]);
            finder.after(0, &mut cluster);
        }
    }
}

#[test]
fn a_replica_withdraws_its_finding_once_and_does_not_fight_one_that_stores_it_again() {
    let (mut first, mut cluster) = running("split");
    let mut second = first.peer();
    first.fail_around_a_success(&mut cluster);
    second.fail_around_a_success(&mut cluster);
    first.answer_witnesses(failed(), &mut cluster);
    first.after(0, &mut cluster);
    second.after(0, &mut cluster);
    let turn = |_| [first.after(0, &mut cluster), second.after(0, &mut cluster)].concat();
    let made = Vec::from_iter((0..10).flat_map(turn));
    assert!(!made.iter().any(|write| write == SHARE), "{made:?}");

    second.answer_witnesses(failed(), &mut cluster);
    second.after(0, &mut cluster);
    assert!(protection(&mut first, &cluster).fallbacks.is_empty() && calls_guard(&cluster));
}

#[test]
fn a_webhook_that_has_just_come_back_is_no_case_of_cannot_call() {
    let (mut replica, mut cluster) = running("split");
    replica.fail_probe(true);
    replica.after(0, &mut cluster);
    replica.answer_witnesses(WitnessOutcome::Routed, &mut cluster);
    assert_eq!(replica.after(1, &mut cluster), NOTHING);
}

#[test]
fn where_the_guard_cannot_call_the_twin_stays_direct_even_in_an_outage() {
    let (mut replica, mut cluster) = running("split");
    assert_eq!(replica.lose_path(&mut cluster), [&[SHARE][..], &STEP_BACK].concat());
    let reported = protection(&mut replica, &cluster);
    assert_eq!(reported.state, State::Protected);
    assert_eq!(reported.fallbacks, [FallbackReason::CannotCall]);
    replica.suspect();
    replica.answer_witnesses(failed(), &mut cluster);
    assert!(replica.after(1, &mut cluster) == ENGAGE && !calls_guard(&cluster));
    replica.after(1, &mut cluster);
    replica.answer_witnesses(WitnessOutcome::Routed, &mut cluster);
    replica.after(0, &mut cluster);
    replica.fail_probe(true);
    assert_eq!(replica.after(120, &mut cluster), STEP_BACK);

    replica.reachability = reaches(None);
    assert_eq!(replica.after(1, &mut cluster), [SHARE]);
    assert_eq!(replica.after(5, &mut cluster), [&[SHARE][..], &ENGAGE].concat());
}

#[test]
fn a_replica_that_can_call_never_splits_over_one_that_cannot() {
    let (mut cut_off, mut cluster) = running("split");
    let mut reaching = cut_off.peer();
    cut_off.lose_path(&mut cluster);
    let mut made = Vec::new();
    for _ in 0..600 {
        made.extend([reaching.after(1, &mut cluster), cut_off.after(1, &mut cluster)].concat())
    }
    assert!(made.iter().all(|write| write == SHARE) && made.len() <= 22, "{made:?}");
}

#[test]
fn a_guard_that_is_unauthorized_falls_back_only_if_the_apiserver_is_not() {
    for (status, is_real, outcome, falls_back) in [
        (403, false, WitnessOutcome::Routed, true),
        (403, false, WitnessOutcome::Answered, false),
        (403, true, WitnessOutcome::Answered, true),
        (401, false, WitnessOutcome::Answered, true),
        (401, true, WitnessOutcome::Unauthorized, false),
    ] {
        let (mut replica, mut cluster) = running("split");
        replica.reachability =
            Reachability::Rejected(crate::backend::AuthRejection { status, is_real });
        replica.answer_witnesses(outcome, &mut cluster);
        replica.settle(&mut cluster);
        assert_eq!(cluster.contains_key(&key("hook--guard")), !falls_back);

        // Its probes show a new process nothing of what only real requests showed.
        let mut restarted = replica.peer();
        (0..3).for_each(|_| drop(restarted.after(10, &mut cluster)));
        assert_eq!(cluster.contains_key(&key("hook--guard")), !(falls_back && is_real));
    }
}
