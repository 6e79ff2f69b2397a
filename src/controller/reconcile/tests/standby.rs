//! Engaging, stepping back, owners and discovery.

use super::*;
use crate::controller::tasks::witness::{WitnessOutcome, WitnessResult};
use crate::model::admission_policy::AdmissionPolicy;
use crate::model::standby::FallbackReason;
use crate::model::twin_state::Maker;
use crate::telemetry::Reason;

pub(super) const ENGAGE: [&str; 2] = ["Create hook--guard", "Update hook"];
pub(super) const STEP_BACK: [&str; 3] = ["Update hook--guard", "Update hook", "Delete hook--guard"];
const REFRESH: &str = "Update 0--webhook-guard-witness";
pub(super) const SHARE: &str = "Update 0--webhook-guard-canary";
pub(super) const NOTHING: [&str; 0] = [];

impl Replica {
    pub(super) fn in_mode(mode: &str) -> Self {
        let config = protecting(json!([{"name": "hook", "mode": mode}]), json!([]));
        Self { config, may_have_witnesses: true, ..Self::new() }
    }

    pub(super) fn peer(&self) -> Self {
        let config = self.config.clone();
        let published = self.published.clone();
        Self {
            config,
            published,
            seed: format!("{}+", self.seed),
            now: self.now,
            may_have_witnesses: true,
            ..Self::new()
        }
    }

    pub(super) fn after(&mut self, seconds: u64, cluster: &mut Configurations) -> Vec<String> {
        self.now += Duration::from_secs(seconds);
        self.settle(cluster).0
    }

    pub(super) fn fail_probe(&mut self, has_ever_reached: bool) {
        self.now += Duration::from_millis(10);
        self.reachability = Reachability::Fails {
            why: "refused".into(),
            reason: Reason::Connect,
            since: self.now,
            has_ever_reached,
            wants_certificate: false,
        };
    }

    pub(super) fn answer_witnesses(
        &mut self,
        outcome: WitnessOutcome,
        cluster: &mut Configurations,
    ) {
        let writes = self.pass(cluster).writes.into_iter().map(|(_, write)| write);
        for write in Vec::from_iter(writes.filter(|write| adds_or_drops_witnesses(write, cluster)))
        {
            write.pretend(cluster);
        }
        for (id, request) in self.pass(cluster).requests.witness_requests {
            let result =
                WitnessResult { label: request.label, started: self.now, outcome: outcome.clone() };
            self.published.witness_statuses.entry(id).or_default().last_result = Some(result);
        }
    }

    pub(super) fn suspect(&mut self) {
        self.published.suspicions.add(Phase::Validating, "e", self.now);
    }
}

pub(super) fn failed() -> WitnessOutcome {
    WitnessOutcome::Failed("refused".into())
}

pub(super) fn running(mode: &str) -> (Replica, Configurations) {
    running_in(mode, needing_no_lifeline())
}

fn needing_no_lifeline() -> Configurations {
    let mut cluster = cluster(&["hook"]);
    edit(&mut cluster, &key("hook"), |live| {
        live.entries[0].rest["rules"][0]["resources"] = json!(["secrets"])
    });
    cluster
}

pub(super) fn calls_guard(cluster: &Configurations) -> bool {
    cluster[&key("hook--guard")].entries.iter().any(|entry| entry.client_config.url.is_some())
}

pub(super) fn running_in(mode: &str, mut cluster: Configurations) -> (Replica, Configurations) {
    let mut replica = Replica::in_mode(mode);
    replica.settle(&mut cluster);
    (replica, cluster)
}

pub(super) fn protection(replica: &mut Replica, cluster: &Configurations) -> Protection {
    replica.pass(cluster).status.protection.remove(0)
}

#[test]
fn standby_serves_the_twins_path_ahead_of_it_and_steps_back_after_the_calm() {
    let (mut replica, mut cluster) = running("standby");
    let before = cluster.clone();
    let mut peer = replica.peer();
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
    replica.wall_clock += Duration::from_secs(120);
    assert_eq!(replica.after(1, &mut cluster), STEP_BACK);
    assert!(cluster == before && replica.pass(&cluster).reverted.is_empty());
}

#[test]
fn one_replicas_fault_keeps_all_engaged_and_a_restart_begins_the_calm_anew() {
    let (mut faulty, mut cluster) = running("standby");
    let mut healthy = faulty.peer();
    faulty.reachability = reaches(Some("one pod hangs"));
    assert_eq!(faulty.after(0, &mut cluster), ENGAGE);
    for _ in 0..100 {
        assert_eq!(healthy.after(20, &mut cluster), NOTHING);
        assert_eq!(faulty.after(20, &mut cluster), ["Update hook--guard"]);
    }
    let mut restarted = healthy.peer();
    assert_eq!(
        [restarted.after(500, &mut cluster), restarted.after(119, &mut cluster)].concat(),
        NOTHING
    );
    assert_eq!(restarted.after(1, &mut cluster), STEP_BACK);
}

#[test]
fn a_webhook_that_the_guard_never_reached_goes_through_it_only_once_the_apiserver_fails_too() {
    for mode in ["standby", "split"] {
        let mut replica = Replica::in_mode(mode);
        let mut cluster = needing_no_lifeline();
        replica.fail_probe(false);
        replica.settle(&mut cluster);
        assert_eq!(replica.after(600, &mut cluster), NOTHING);
        assert_eq!(protection(&mut replica, &cluster).state, State::Pending);
        replica.suspect();
        assert!(
            replica.after(0, &mut cluster).ends_with(&ENGAGE.map(String::from))
                && !calls_guard(&cluster)
        );
        replica.answer_witnesses(failed(), &mut cluster);
        replica.after(0, &mut cluster);
        assert!(calls_guard(&cluster));
    }
}

#[test]
fn a_success_on_an_old_connection_does_not_count_against_the_guards_failure() {
    let (mut replica, mut cluster) = running("standby");
    // The witness is left from when a peer needed it.
    let mut peer = replica.peer();
    peer.fail_probe(true);
    peer.settle(&mut cluster);
    replica.fail_probe(true);
    replica.answer_witnesses(WitnessOutcome::Routed, &mut cluster);
    assert_eq!(replica.after(0, &mut cluster), [REFRESH]);
    replica.fail_probe(true);
    assert!(replica.after(3, &mut cluster) == ENGAGE && !calls_guard(&cluster));
}

#[test]
fn a_hang_up_at_the_unused_path_engages_nothing_and_behind_an_unreached_guard_the_twin_is_direct() {
    let (mut replica, mut cluster) = running("standby");
    replica.answer_witnesses(WitnessOutcome::Failed("EOF".into()), &mut cluster);
    assert_eq!(replica.after(0, &mut cluster), NOTHING);

    replica.answer_witnesses(WitnessOutcome::Routed, &mut cluster);
    replica.published.reach.by_apiserver =
        [1, 2].map(|port| (([127, 0, 0, 1], port).into(), port == 1)).into();
    replica.reachability = reaches(Some("one pod hangs"));
    assert!(replica.after(0, &mut cluster) == ENGAGE && !calls_guard(&cluster));
}

#[test]
fn the_fifth_revert_falls_back_until_the_config_or_the_uid_changes() {
    let (mut replica, mut cluster) = running("split");
    for count in 1..=4 {
        revert(&mut cluster);
        let outputs = replica.pass(&cluster);
        assert_eq!(outputs.reverted, [key("hook")]);
        assert_eq!(outputs.requests.hold.configurations.is_empty(), count == 1);
        assert_eq!(replica.after(0, &mut cluster).last().unwrap(), "Update hook");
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
    assert!([recreated, reconfigured].iter().all(|all| all.contains_key(&key("hook--guard"))));

    // Against an owner that is still alive, it keeps trying.
    restarted.reachability = reaches(Some("it hangs"));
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
        Watched { policies: vec![("Policy", Arc::new(policy))], ..listed() }
    };
    assert_eq!(replica.after(1, &mut cluster), [&[SHARE][..], &STEP_BACK].concat());
    replica.watched = listed;
    replica.suspect();
    assert_eq!(replica.after(0, &mut cluster), NOTHING);
    assert_eq!(protection(&mut replica, &cluster).fallbacks, [FallbackReason::ConditionCopied]);
}

#[test]
fn a_rescue_is_kept_for_the_calm_and_a_released_route_outlasts_its_twin() {
    let (mut replica, mut cluster) = running("split");
    edit(&mut cluster, &key("hook--guard"), |twin| {
        let twin_state = TwinState::read(twin).unwrap();
        let position = Stage::Rescued.into();
        annotations::write(
            twin,
            annotations::TWIN_STATE,
            &TwinState { made_by: Maker::Rescue, guard: None, position, ..twin_state },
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
    replica.watched = Watched::default;
    replica.settle(&mut cluster);
    assert!(!cluster.contains_key(&key("leases--guard")));
    replica.watched = super::listed;
    let mut listed = states(&replica.settle(&mut cluster).1);
    listed.sort();
    let expected = [
        "0* missing",
        "a1 observed",
        "ab1 protected: standby",
        "abc protected: split",
        "harmless observed",
        "leases protected: standby, with a lifeline",
        "pods protected: standby",
        "z* missing",
    ];
    assert!(
        listed.len() == expected.len()
            && listed.iter().zip(expected).all(|(line, start)| line.starts_with(start)),
        "{listed:#?}"
    );

    // One that has not listed the namespaces yet undoes nothing.
    assert_eq!(
        Replica { may_have_witnesses: false, watched: Watched::default, ..replica.peer() }
            .settle(&mut cluster)
            .0,
        NOTHING
    );
}

fn with_lifeline() -> (Replica, Configurations) {
    running_in("standby", cluster(&["hook"]))
}

fn lifeline_and_state(replica: &mut Replica, cluster: &Configurations) -> (Option<bool>, State) {
    let reported = protection(replica, cluster);
    (reported.lifeline, reported.state)
}

#[test]
fn the_lifeline_needs_no_canary_and_one_that_is_turned_off_is_not_called_protected() {
    let mut replica = Replica::in_mode("standby");
    let mut cluster = cluster(&["hook"]);
    replica.published.reach = Default::default();
    replica.settle(&mut cluster);
    assert_eq!(lifeline_and_state(&mut replica, &cluster), (Some(true), State::Protected));
    assert!(!calls_guard(&cluster) && !protection(&mut replica, &cluster).engaged);

    replica.config.cluster.lifeline = false;
    assert!(replica.after(0, &mut cluster).ends_with(&STEP_BACK.map(String::from)));
    assert!(replica.pass(&cluster).reverted.is_empty());
    assert_eq!(lifeline_and_state(&mut replica, &cluster), (Some(false), State::Partial));
    let (mut replica, cluster) = running("standby");
    assert_eq!(lifeline_and_state(&mut replica, &cluster), (None, State::Protected));
}

#[test]
fn against_an_owner_that_keeps_removing_the_lifeline_it_backs_off_and_never_stops() {
    let (mut replica, mut cluster) = with_lifeline();
    let mut gaps = Vec::new();
    for _ in 0..12 {
        revert(&mut cluster);
        gaps.push(
            (0..100)
                .find(|gap| {
                    replica.after((*gap).min(1), &mut cluster).contains(&"Update hook".into())
                })
                .unwrap(),
        );
    }
    assert_eq!(gaps, [0, 0, 0, 0, 2, 4, 8, 16, 32, 60, 60, 60]);
    assert_eq!(lifeline_and_state(&mut replica, &cluster), (Some(true), State::Contested));
    replica.after(10, &mut cluster);
    assert_eq!(lifeline_and_state(&mut replica, &cluster), (Some(true), State::Protected));
}

#[test]
fn gatekeepers_policies_are_known_to_copy_before_they_do_and_keep_judging_pods() {
    let mut cluster = cluster(&["hook"]);
    edit(&mut cluster, &key("hook"), |live| {
        live.entries[0].name = "validation.gatekeeper.sh".into()
    });
    let mut replica = Replica::in_mode("standby");
    replica.watched = || {
        let metadata =
            json!({"ownerReferences": [{"apiVersion": "templates.gatekeeper.sh/v1beta1"}]});
        let policy: AdmissionPolicy =
            serde_json::from_value(json!({"metadata": metadata})).unwrap();
        Watched { policies: vec![("Policy", Arc::new(policy))], ..listed() }
    };
    replica.settle(&mut cluster);
    assert!(crate::policy::lifeline::leaves_out_pods(condition(&cluster)));
    assert_eq!(lifeline_and_state(&mut replica, &cluster), (Some(false), State::Partial));
    assert!(
        protection(&mut replica, &cluster)
            .why
            .contains(r#""operator":"NotIn","values":["kube-system"]"#)
    );
}

#[test]
fn an_override_routes_only_an_entry_that_it_can_apply_to() {
    for (more, applies) in [
        (json!({}), true),
        (
            json!({"routes": ["hook/validating/e"], "match": {"resources": ["pods", "nodes"], "operations": ["CREATE"]}}),
            true,
        ),
        (json!({"match": {"resources": ["po*"]}}), true),
        (json!({"routes": ["another"]}), false),
        (json!({"match": {"resources": ["secrets"]}}), false),
        (json!({"match": {"namespaces": ["shop"], "users": ["system:serviceaccount:a:b"]}}), false),
        (json!({"expires": "1960-01-01"}), false),
    ] {
        let mut written = json!({"name": "o", "match": {"namespaces": ["kube-system"]}, "denial": "no", "expires": "2999-01-01"});
        written.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let (mut replica, mut cluster) = with_lifeline();
        replica.config.overrides = vec![serde_json::from_value(written).unwrap()];
        replica.settle(&mut cluster);
        assert_eq!(calls_guard(&cluster), applies, "{more}");
    }
}

#[test]
fn a_gap_opens_from_the_last_good_probe_until_the_guard_is_in_the_path_and_when_a_twin_fails_open()
{
    let (mut replica, mut cluster) = with_lifeline();
    let gap = |replica: &mut Replica, cluster: &Configurations| {
        replica.pass(cluster).status.gaps.failed_open.get("hook").map(|since| since.as_second())
    };
    replica.fail_probe(true);
    assert_eq!(gap(&mut replica, &cluster), None);
    replica.answer_witnesses(failed(), &mut cluster);
    replica.after(1, &mut cluster);
    assert_eq!(gap(&mut replica, &cluster), Some(-3));
    replica.after(2, &mut cluster);
    assert_eq!(gap(&mut replica, &cluster), None);

    let scrapes = replica.now - Duration::from_secs(10)..replica.now;
    replica.published.suspicions.add_failed_open(
        Phase::Validating,
        "webhook-guard-start.e",
        scrapes,
    );
    assert_eq!(gap(&mut replica, &cluster), Some(-10));
    replica.after(2, &mut cluster);
    assert_eq!(gap(&mut replica, &cluster), None);
}
