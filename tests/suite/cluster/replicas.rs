//! One bad replica of a webhook is no grounds for a bypass.

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::{Guard, Setup};
use crate::support::replicas::Replicas;
use crate::support::webhook::{Answer, Fault};
use crate::support::{assert_has, wait_until};

fn protected(more: Value) -> (Cluster, Replicas, Guard) {
    let cluster = Cluster::start();
    let replicas = Replicas::start(&cluster, "hook", 3);
    cluster.grant_documented_rbac(&["hook"]);
    let entry = entry("hook.example.com", replicas.client_config("/validate"), more);
    cluster.configure(VALIDATING, "hook", &[entry]);
    let setup = Setup::protecting(&cluster, &["hook"], "split");
    let guard = setup.with(json!({"cluster": {"protect": [{"ownNamespace": false}]}})).start();
    guard.await_state("protected");
    cluster.await_admission();
    (cluster, replicas, guard)
}

/// Until each pod has a pooled connection from the guard.
fn warm_up(cluster: &Cluster, replicas: &Replicas) {
    replicas.pods.iter().for_each(|pod| drop(pod.take_seen()));
    wait_until("every pod is called", || {
        assert!(cluster.try_pod("kube-system", "deny-warm").is_denial());
        replicas.pods.iter().all(|pod| !pod.seen_for("deny-warm").is_empty())
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn whatever_ails_one_replica_of_three_nothing_is_bypassed_and_it_is_named() {
    use Fault::*;
    let (cluster, mut replicas, guard) = protected(json!({}));
    let faults = [RegeneratedCa, Expired, Refused, Reset, BlackHoled, Hung, Http500, WrongUid];
    for (turn, fault) in faults.map(Some).into_iter().chain([None]).enumerate() {
        warm_up(&cluster, &replicas);
        let (bad, name) = (&mut replicas.pods[turn % 3], format!("hook-{}", turn % 3));
        match fault {
            Some(fault) => bad.inject(fault),
            None => bad.freeze(true),
        }
        let is_up = || guard.metric("endpoint_healthy", &[("webhook_pod", &name)]) == Some(1.0);
        let deny = || assert!(cluster.try_pod("kube-system", "deny-me").is_denial(), "{fault:?}");
        wait_until(&format!("{fault:?} takes the endpoint down"), || {
            std::thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(deny))));
            !is_up()
        });
        (0..6).for_each(|_| deny());
        assert!(guard.is_healthy(), "{fault:?}");
        assert_has(&guard.status_text(), &["2 of 3 up", &format!("{} (pod {name})", bad.address)]);
        bad.cure();
        wait_until(&format!("it is back from {fault:?} with no traffic"), is_up);
    }
    assert_eq!(guard.count("bypassed"), 0.0);

    replicas.pods.iter_mut().for_each(|pod| pod.inject(Refused));
    assert!(cluster.try_pod("kube-system", "deny-me").is_bypass());
    guard.await_health(false);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_call_with_side_effects_moves_on_only_while_no_replica_can_have_read_it() {
    let (cluster, mut replicas, _guard) = protected(json!({"sideEffects": "NoneOnDryRun"}));
    warm_up(&cluster, &replicas);
    replicas.pods[0].answer(|_| Answer::Abort);
    let mut names = (0..).map(|at| format!("deny-{at}"));
    wait_until("a call is lost", || {
        let name = names.next().unwrap();
        let reply = cluster.create_pod("kube-system", &name);
        let is_real = |seen: &Value| seen["request"]["dryRun"] == false;
        let seen = replicas.pods.iter().flat_map(|pod| pod.seen_for(&name));
        assert_eq!(seen.filter(|it| is_real(&it.review())).count(), 1, "{name}");
        reply.is_bypass()
    });
    // A dry run has no side effects.
    (0..6).for_each(|_| assert!(cluster.try_pod("kube-system", "deny-me").is_denial()));

    replicas.pods[0].cure();
    warm_up(&cluster, &replicas);
    replicas.pods[1].inject(Fault::RegeneratedCa);
    (0..9).for_each(|_| assert!(cluster.create_pod("kube-system", "deny-me").is_denial()));
}
