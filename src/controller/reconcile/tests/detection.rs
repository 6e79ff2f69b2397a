//! What is installed, and the survey, both of which change while the guard runs.

use super::*;

fn unreadable() -> Watched {
    let error = Some(ApiError::Forbidden("clusterrolebindings".into()));
    Watched { bindings: Some(Detection { error, ..Detection::default() }), ..listed() }
}

#[test]
fn a_namespace_is_critical_for_as_long_as_its_binding_is_there_or_cannot_be_read() {
    let (mut replica, mut cluster) = protected();
    let steps: [(fn() -> Watched, _); 5] = [
        (listed, [false, false]),
        (|| with_binding("kube-flannel", "flannel"), [true, false]),
        (unreadable, [true, false]),
        (|| with_binding("calico-system", "calico-node"), [false, true]),
        (|| with_binding("kube-flannel", "default"), [false, false]),
    ];
    for (at, (watched, expected)) in steps.into_iter().enumerate() {
        replica.watched = watched;
        let outputs = replica.settle(&mut cluster).1;
        let is_critical = |namespace| condition(&cluster).contains(namespace);
        assert_eq!(["kube-flannel", "calico-system"].map(is_critical), expected, "step {at}");
        assert_eq!(
            outputs.status.problems.iter().any(|problem| problem.contains("which CNI")),
            at == 2
        );
    }
}

#[test]
fn what_was_found_outlives_the_canary_and_a_new_replica_narrows_nothing_before_it_has_looked() {
    let (mut replica, mut cluster) = protected();
    replica.watched = || with_binding("kube-flannel", "flannel");
    replica.settle(&mut cluster);
    replica.watched = unreadable;
    cluster.remove(&Canary::key("webhook-guard"));
    assert_eq!(replica.settle(&mut cluster).0, WAY_IN[..1]);

    let mut next = replica.successor(json!([{"name": "hook"}]), json!([{"namespaces": ["a"]}]));
    next.watched = || Watched { bindings: None, ..listed() };
    next.settle(&mut cluster);
    assert!(condition(&cluster).contains("kube-flannel"));
}

#[test]
fn a_failure_is_answered_while_a_survey_is_under_way_and_only_a_new_webhook_waits_for_it() {
    let mut replica = Replica::new().successor(json!([]), json!([]));
    replica.config.cluster.discover = Some(Default::default());
    let mut live = cluster(&["hook"]);
    replica.settle(&mut live);
    replica.is_survey_stuck = true;
    live.extend(cluster(&["new"]));
    replica.reachability = reaches(Some("it hangs"));
    let outputs = replica.settle(&mut live).1;
    let engaged =
        outputs.status.protection.iter().map(|protection| (protection.state, protection.engaged));
    assert_eq!(Vec::from_iter(engaged), [(State::Protected, true), (State::Pending, false)]);
}

#[test]
fn no_tenants_namespace_is_watched_unless_a_rule_has_a_pattern() {
    let (mut replica, cluster) = protected();
    let expected = ["default", "kube-node-lease", "kube-public", "kube-system", "vendor"];
    let named = Namespaces::Named(expected.map(str::to_owned).into());
    assert_eq!(replica.pass(&cluster).wanted.namespaces, Some(named));
    replica.config = protecting(json!([{"name": "hook"}]), json!([{"namespaces": ["infra-*"]}]));
    assert_eq!(replica.pass(&cluster).wanted.namespaces, Some(Namespaces::All));
}
