//! The guard is not the next deadlock: it keeps its own CA, and costs little when it hangs.

use std::process::Command;

use serde_json::json;

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, everything};
use crate::support::guard::Setup;
use crate::support::protecting::CANARY;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{Process, assert_has, under_traffic, wait_for, wait_until};

const SECRET: &str = "/api/v1/namespaces/kube-system/secrets/webhook-guard-ca";

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn replicas_start_past_a_dead_webhook_from_memory_and_settle_on_one_secret() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    webhook.inject(Fault::Refused);
    cluster.install("hook", &webhook, &everything());
    // This one keeps the Secret out until both replicas are serving.
    cluster.install("other", &webhook, &json!({"rules": [{"resources": ["secrets"]}]}));
    wait_until("it is stuck", || !cluster.try_pod("kube-system", "cni").is_ok());

    let first =
        Setup::protecting(&cluster, &["hook"], "split").with(json!({"reusePort": true})).start();
    let second = Setup::protecting(&cluster, &["hook"], "split").replica_of(&first).start();
    let root = |guard: &crate::support::guard::Guard| {
        guard.status()["certificate"]["chain"][0]["issuer"].take()
    };
    for guard in [&first, &second] {
        guard.await_state("protected");
        assert_has(&guard.status_text(), &["held in memory"]);
        wait_until("every bundle trusts it", || guard.status()["certificate"]["trusted"] == true);
    }
    assert_ne!(root(&first), root(&second));
    cluster.await_admission();

    under_traffic(
        || assert!(cluster.try_pod("kube-system", "cni").is_bypass()),
        || {
            [MUTATING, VALIDATING].iter().for_each(|kind| cluster.delete(&format!("{kind}/other")));
            wait_until("both sign with the Secret's CA", || {
                cluster.get(SECRET).is_ok() && root(&first) == root(&second)
            });
        },
    );
    let stored = cluster.get(SECRET).json()["data"].take();
    let third = Setup::protecting(&cluster, &["hook"], "split").replica_of(&first).start();
    assert_eq!((root(&third), cluster.get(SECRET).json()["data"].take()), (root(&first), stored));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_ca_is_renewed_with_no_untrusted_moment() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &json!({}));
    let guard = Setup::protecting(&cluster, &["hook"], "inline")
        .with(json!({"cluster": {"caValidity": "45s"}}))
        .start();
    guard.await_state("protected");
    cluster.await_admission();
    let first = cluster.get(SECRET).json()["data"]["ca.crt"].take();

    // An untrusted guard would admit the first through its twin, and fail the second.
    let denied_everywhere = || {
        ["kube-system", "shop"].iter().for_each(|namespace| {
            assert!(cluster.try_pod(namespace, "deny-me").is_denial(), "{namespace}")
        })
    };
    under_traffic(denied_everywhere, || {
        let second = wait_for("the CA is renewed", || {
            Some(cluster.get(SECRET).json()["data"].take()).filter(|data| data["ca.crt"] != first)
        });
        assert_eq!(second["previous.crt"], first);
        for (kind, name) in [(MUTATING, CANARY), (MUTATING, "hook--guard"), (VALIDATING, "hook")] {
            wait_until("the old CA has left", || {
                cluster.configuration(kind, name).unwrap()["webhooks"][0]["clientConfig"]["caBundle"]
                    == second["ca.crt"]
            });
        }
        cluster.await_admission();
    });
    assert_eq!(guard.lines("certificate mismatch").len(), 0);
}

#[test]
#[ignore = "needs kube-apiserver and kube-controller-manager: run `make test`"]
fn a_hung_guard_before_three_webhooks_costs_no_election_and_no_node() {
    let (cluster, webhook, names) = (Cluster::start(), Webhook::start(), ["a", "b", "c"]);
    cluster.grant_documented_rbac(&names);
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    names.iter().for_each(|name| cluster.install(name, &webhook, &everything()));
    let guard = Setup::protecting(&cluster, &names, "split").start();
    guard.await_state("protected");
    let flags = [
        "--kubeconfig",
        &cluster.kubeconfig("admin"),
        "--secure-port=0",
        "--controllers=ttl",
        "--leader-elect",
    ];
    let mut manager = Process::spawn(
        Command::new("kube-controller-manager").args(flags),
        cluster.folder.path("manager.log"),
    );
    let lease = || {
        cluster.get("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-controller-manager").json()["spec"].take()
    };
    let holder = wait_for("it leads", || lease()["holderIdentity"].as_str().map(str::to_owned));

    // A write that meets a conflict passes through admission twice.
    wait_until("it has done with the node", || {
        cluster.get("/api/v1/nodes/n1").text().contains("node.alpha.kubernetes.io/ttl")
    });
    cluster.await_admission();
    guard.process.signal("STOP");
    let hung = jiff::Timestamp::now();
    // The kubelet's own deadline.
    cluster
        .as_kubelet(
            "PATCH",
            "/api/v1/nodes/n1/status?timeout=10s",
            &json!({"status": {"phase": "Running"}}),
        )
        .ok();
    for seconds in [20, 40, 60] {
        wait_until("it goes on renewing", || {
            assert_eq!(manager.child.try_wait().unwrap(), None, "it lost its election");
            lease()["renewTime"]
                .as_str()
                .unwrap()
                .parse::<jiff::Timestamp>()
                .unwrap()
                .duration_since(hung)
                .as_secs()
                >= seconds
        });
    }
    assert_eq!(lease()["holderIdentity"], holder);
    assert_has(
        &cluster.get("/metrics").text(),
        &[
            "apiserver_admission_webhook_fail_open_count{name=\"webhook-guard-leases.a.example.com\"",
        ],
    );
}
