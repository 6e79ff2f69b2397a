//! Engaging, stepping back, the fallbacks and discovery.

use super::*;
use crate::admission::{Envelope, Operation};
use crate::controller::witness::{Heard, Outcome};
use crate::model::objects::AdmissionPolicy;
use crate::telemetry::Reason;

const ENGAGE: [&str; 2] = ["Create hook--guard", "Update hook"];
const STEP_BACK: [&str; 3] = ["Update hook--guard", "Update hook", "Delete hook--guard"];
const REFRESH: &str = "Update 0--webhook-guard-witness";
const SHARE: &str = "Update 0--webhook-guard-canary";
const NOTHING: [&str; 0] = [];

impl Replica {
    fn in_mode(mode: &str) -> Self {
        let config = protecting(json!([{"name": "hook", "mode": mode}]), json!([]));
        Self { config, may_have_witnesses: true, ..Self::new() }
    }

    fn peer(&self) -> Self {
        let (config, published) = (self.config.clone(), self.published.clone());
        Self { config, published, now: self.now, may_have_witnesses: true, ..Self::new() }
    }

    fn after(&mut self, seconds: u64, cluster: &mut Configurations) -> Vec<String> {
        self.now += Duration::from_secs(seconds);
        self.settle(cluster).0
    }

    fn fail_probe(&mut self, has_ever_reached: bool) {
        self.now += Duration::from_millis(10);
        self.sight = Sight::Fails {
            why: "refused".into(),
            reason: Reason::Connect,
            since: self.now,
            has_ever_reached,
        };
    }

    fn hear(&mut self, outcome: Outcome, cluster: &Configurations) {
        for (id, summons) in self.pass(cluster).requests.summons {
            let heard = Heard { label: summons.label, started: self.now, outcome: outcome.clone() };
            self.published.testimony.entry(id).or_default().heard = Some(heard);
        }
    }

    fn suspect(&mut self) {
        self.published.suspicions.add(Phase::Validating, "e", self.now);
    }

    /// The guard fails before and after a fresh witness succeeds.
    fn lose_path(&mut self, cluster: &mut Configurations) -> Vec<String> {
        self.fail_probe(true);
        let mut made = self.after(0, cluster);
        self.hear(Outcome::Routed, cluster);
        made.extend(self.after(0, cluster));
        self.fail_probe(true);
        [made, self.after(0, cluster)].concat()
    }
}

fn failed() -> Outcome {
    Outcome::Failed("refused".into())
}

fn running(mode: &str) -> (Replica, Configurations) {
    let mut replica = Replica::in_mode(mode);
    let mut cluster = cluster(&["hook"]);
    replica.settle(&mut cluster);
    replica.hear(Outcome::Routed, &cluster);
    (replica, cluster)
}

fn protection(replica: &mut Replica, cluster: &Configurations) -> Protection {
    replica.pass(cluster).status.protection.remove(0)
}

#[test]
fn standby_serves_the_twins_path_ahead_of_it_and_steps_back_after_the_calm() {
    let (mut replica, mut cluster) = running("standby");
    let (before, mut peer) = (cluster.clone(), replica.peer());
    let path = peer.pass(&cluster).routes[0].mounts[0].prefix.clone();
    replica.suspect();
    assert_eq!(replica.after(0, &mut cluster), ENGAGE);
    assert!(
        cluster[&key("hook--guard")].entries[0]
            .client_config
            .url
            .as_ref()
            .unwrap()
            .ends_with(&path)
    );
    assert!(protection(&mut replica, &cluster).engaged);
    assert_eq!(replica.after(119, &mut cluster), NOTHING);
    assert_eq!(replica.after(1, &mut cluster), STEP_BACK);
    assert!(cluster == before && replica.pass(&cluster).reverted.is_empty());
}

#[test]
fn one_replicas_fault_keeps_all_engaged_and_a_restart_begins_the_calm_anew() {
    let (mut faulty, mut cluster) = running("standby");
    let mut content = faulty.peer();
    faulty.sight = Sight::Reaches { trouble: Some("one pod hangs".into()), has_had_verdict: false };
    assert_eq!(faulty.after(0, &mut cluster), ENGAGE);
    for _ in 0..100 {
        assert_eq!(content.after(20, &mut cluster), NOTHING);
        assert_eq!(faulty.after(20, &mut cluster), ["Update hook--guard"]);
    }
    let mut restarted = content.peer();
    assert_eq!(
        [restarted.after(500, &mut cluster), restarted.after(119, &mut cluster)].concat(),
        NOTHING
    );
    assert_eq!(restarted.after(1, &mut cluster), STEP_BACK);
}

#[test]
fn a_webhook_that_the_guard_never_reached_is_split_only_once_the_apiserver_fails_too() {
    for mode in ["standby", "split"] {
        let mut replica = Replica::in_mode(mode);
        let mut cluster = cluster(&["hook"]);
        replica.fail_probe(false);
        replica.settle(&mut cluster);
        replica.after(600, &mut cluster);
        replica.suspect();
        assert_eq!(replica.after(0, &mut cluster), [REFRESH]);
        assert_eq!(protection(&mut replica, &cluster).state, State::Pending);
        replica.hear(failed(), &cluster);
        assert_eq!(replica.after(0, &mut cluster), ENGAGE);
    }
}

#[test]
fn a_success_on_an_old_connection_does_not_count_against_the_guards_failure() {
    let (mut replica, mut cluster) = running("standby");
    replica.fail_probe(true);
    replica.hear(Outcome::Routed, &cluster);
    assert_eq!(replica.after(0, &mut cluster), [REFRESH]);
    replica.fail_probe(true);
    assert_eq!(replica.after(3, &mut cluster), ENGAGE);
}

#[test]
fn a_webhook_that_has_just_come_back_is_no_case_of_cannot_call() {
    let (mut replica, mut cluster) = running("split");
    replica.fail_probe(true);
    replica.after(0, &mut cluster);
    replica.hear(Outcome::Routed, &cluster);
    assert_eq!(replica.after(1, &mut cluster), NOTHING);
}

#[test]
fn where_the_guard_cannot_call_only_the_witness_engages_and_its_first_success_steps_back() {
    let (mut replica, mut cluster) = running("split");
    assert_eq!(replica.lose_path(&mut cluster), [&[REFRESH, SHARE][..], &STEP_BACK].concat());
    let it = protection(&mut replica, &cluster);
    assert_eq!((it.state, it.fallbacks), (State::Protected, vec![FallbackReason::CannotCall]));
    replica.suspect();
    assert_eq!(replica.after(0, &mut cluster), NOTHING);

    replica.hear(failed(), &cluster);
    assert_eq!(replica.after(1, &mut cluster), ENGAGE);
    replica.after(1, &mut cluster);
    replica.hear(Outcome::Routed, &cluster);
    assert_eq!(replica.after(0, &mut cluster), STEP_BACK);

    replica.sight = Sight::Reaches { trouble: None, has_had_verdict: false };
    assert_eq!(replica.after(1, &mut cluster), [SHARE]);
    assert_eq!(replica.after(5, &mut cluster), [&[SHARE][..], &ENGAGE].concat());
}

#[test]
fn a_replica_that_can_call_never_splits_over_one_that_cannot() {
    let (mut blind, mut cluster) = running("split");
    let mut sighted = blind.peer();
    blind.lose_path(&mut cluster);
    let mut made = Vec::new();
    for _ in 0..600 {
        made.extend([sighted.after(1, &mut cluster), blind.after(1, &mut cluster)].concat())
    }
    assert!(made.iter().all(|it| it == SHARE) && made.len() <= 22, "{made:?}");
}

#[test]
fn a_guard_that_is_turned_away_falls_back_only_if_the_apiserver_is_not() {
    for (status, is_real, outcome, falls_back) in [
        (403, false, Outcome::Routed, true),
        (403, false, Outcome::Answered, false),
        (403, true, Outcome::Answered, true),
        (401, false, Outcome::Answered, true),
        (401, true, Outcome::Unauthorized, false),
    ] {
        let (mut replica, mut cluster) = running("split");
        replica.hear(outcome, &cluster);
        replica.sight = Sight::TurnedAway(crate::backend::TurnedAway { status, is_real });
        replica.settle(&mut cluster);
        assert_eq!(cluster.contains_key(&key("hook--guard")), !falls_back);

        // Its probes show a new process nothing of what only real requests showed.
        let mut restarted = replica.peer();
        (0..3).for_each(|_| drop(restarted.after(10, &mut cluster)));
        assert_eq!(cluster.contains_key(&key("hook--guard")), !(falls_back && is_real));
    }
}

#[test]
fn a_hang_up_at_the_unused_path_and_a_bad_pod_behind_an_unreached_guard_engage_nothing() {
    let (mut replica, mut cluster) = running("standby");
    replica.hear(Outcome::Failed("EOF".into()), &cluster);
    assert_eq!(replica.after(0, &mut cluster), NOTHING);

    replica.hear(Outcome::Routed, &cluster);
    replica.published.reach.by_apiserver =
        [1, 2].map(|port| (([127, 0, 0, 1], port).into(), port == 1)).into();
    replica.sight = Sight::Reaches { trouble: Some("one pod hangs".into()), has_had_verdict: true };
    assert_eq!(replica.after(0, &mut cluster), NOTHING);
    replica.hear(failed(), &cluster);
    assert_eq!(replica.after(0, &mut cluster), ENGAGE);
}

#[test]
fn the_fifth_revert_falls_back_until_the_config_or_the_uid_changes() {
    let (mut replica, mut cluster) = running("split");
    for _ in 0..4 {
        revert(&mut cluster);
        assert_eq!(replica.pass(&cluster).reverted, [key("hook")]);
        assert_eq!(replica.after(0, &mut cluster), ["Update hook"]);
    }
    revert(&mut cluster);
    assert_eq!(replica.after(0, &mut cluster), [SHARE, "Update hook--guard", "Delete hook--guard"]);
    let mut restarted = replica.peer();
    assert_eq!(restarted.after(3600, &mut cluster), NOTHING);
    assert_eq!(protection(&mut restarted, &cluster).state, State::Contested);

    let mut recreated = cluster.clone();
    edit(&mut recreated, &key("hook"), |live| live.uid = "another".into());
    replica.peer().settle(&mut recreated);
    let mut reconfigured = cluster.clone();
    replica
        .successor(json!([{"name": "hook"}]), json!([{"namespaces": ["a"]}]))
        .settle(&mut reconfigured);
    assert!([recreated, reconfigured].iter().all(|it| it.contains_key(&key("hook--guard"))));

    // Against an owner that is still alive, it keeps trying.
    restarted.sight = Sight::Reaches { trouble: Some("it hangs".into()), has_had_verdict: false };
    assert_eq!(restarted.after(0, &mut cluster), ENGAGE);
    revert(&mut cluster);
    assert_eq!(restarted.after(1, &mut cluster), NOTHING);
    assert_eq!(restarted.after(1, &mut cluster), ["Update hook"]);
}

#[test]
fn a_copy_of_the_condition_falls_back_and_holds_once_the_copy_is_gone() {
    let (mut replica, mut cluster) = running("split");
    replica.watched = || {
        let spec = json!({"matchConditions": [{"name": "any", "expression": condition(&running("split").1)}]});
        let policy: AdmissionPolicy = serde_json::from_value(json!({"spec": spec})).unwrap();
        Watched { policies: vec![("Policy", Arc::new(policy))], ..Watched::default() }
    };
    assert_eq!(replica.after(1, &mut cluster), [&[SHARE][..], &STEP_BACK].concat());
    replica.watched = Watched::default;
    replica.suspect();
    assert_eq!(replica.after(0, &mut cluster), NOTHING);
    assert_eq!(protection(&mut replica, &cluster).fallbacks, [FallbackReason::ConditionCopied]);
}

#[test]
fn a_rescue_is_kept_for_the_calm_and_a_released_route_outlasts_its_twin() {
    let (mut replica, mut cluster) = running("split");
    edit(&mut cluster, &key("hook--guard"), |twin| {
        let record: Record = annotations::read(twin, annotations::RECORD).unwrap();
        annotations::write(
            twin,
            annotations::RECORD,
            &Record { made_by: annotations::Maker::Rescue, guard: None, ..record },
        );
    });
    replica.config = Replica::in_mode("standby").config;
    replica.settle(&mut cluster);
    assert!(protection(&mut replica, &cluster).engaged);

    replica.config = protecting(json!([]), json!([]));
    replica.settle(&mut cluster);
    assert!(!cluster.contains_key(&key("hook--guard")) && replica.pass(&cluster).routes.len() == 1);
    replica.after(10, &mut cluster);
    assert!(replica.pass(&cluster).routes.is_empty());
}

#[test]
fn the_longest_match_wins_and_discovery_judges_the_rest_by_what_they_gate() {
    let protect = json!([{"name": "a*", "mode": "observe"}, {"name": "ab*", "mode": "standby"}, {"name": "abc"}, {"name": "z*"}, {"name": "0*"}]);
    let mut replica = Replica::new().successor(protect, json!([]));
    replica.config.cluster.discover = serde_json::from_value(json!({"exclude": ["ex*"]})).unwrap();
    let mut cluster = cluster(&["a1", "ab1", "abc", "excluded", "harmless", "leases", "pods"]);
    for (name, group, resource) in
        [("harmless", "example.com", "widgets"), ("leases", "*", "leases")]
    {
        let rules = json!([{"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": ["*"]}]);
        edit(&mut cluster, &key(name), |live| live.entries[0].rest["rules"] = rules);
    }
    replica.settle(&mut cluster);
    assert!(!cluster.contains_key(&key("leases--guard")));
    replica.watched = || Watched { namespaces: Some(Vec::new()), ..Watched::default() };
    let mut listed = states(&replica.settle(&mut cluster).1);
    listed.sort();
    let expected = [
        "0* missing",
        "a1 observed",
        "ab1 protected: standby",
        "abc protected: split",
        "harmless observed",
        "leases protected: split",
        "pods protected: standby",
        "z* missing",
    ];
    assert!(
        listed.len() == expected.len()
            && listed.iter().zip(expected).all(|(it, start)| it.starts_with(start)),
        "{listed:#?}"
    );

    // One that has not listed the namespaces yet undoes nothing.
    assert_eq!(
        Replica { may_have_witnesses: false, ..replica.peer() }.settle(&mut cluster).0,
        NOTHING
    );
}

#[test]
fn a_discovered_webhooks_namespace_is_critical_but_stays_out_of_the_core_lane() {
    for (protect, is_core) in [(json!([]), false), (json!([{"name": "hook"}]), true)] {
        let mut replica = Replica::new().successor(protect, json!([]));
        replica.config.cluster.discover = serde_json::from_value(json!({"mode": "split"})).unwrap();
        replica.watched = || Watched { namespaces: Some(Vec::new()), ..Watched::default() };
        let (_, outputs) = replica.settle(&mut cluster(&["hook"]));
        let lanes = ["vendor", "kube-system", "shop"].map(|namespace| {
            let pod = Envelope::sample("alice", Operation::Create, "pods", namespace);
            outputs.routes[0].mounts[0].rules.classify(&pod).map(|it| it.beyond_tenants)
        });
        assert_eq!(lanes, [Some(is_core), Some(true), None]);
    }
}
