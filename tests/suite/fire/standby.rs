//! Standby engages, steps back and releases at random, behind two apiservers of which one lags. Each
//! replica of the guard watches another. No request may skip the webhook while it is healthy.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{duration, rng};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, pod};
use crate::support::client::Client;
use crate::support::guard::{Guard, Setup};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{under_traffic, wait_until};

#[derive(Clone, Copy, Debug)]
enum Event {
    Forge,
    Break(Fault),
    SplitAndStepBack,
    SplitAndRelease,
}

const LAG: Duration = Duration::from_millis(400);

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn no_request_skips_a_healthy_webhook() {
    let (mut rng, mut webhook) = (rng(), Webhook::start());
    let cluster = Cluster::with("kube-apiserver", |_| Vec::new());
    let lagging = cluster.second_apiserver(&[], LAG);
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &json!({"timeoutSeconds": 4}));
    let setup = || {
        let config = json!({"reusePort": true, "cluster": {"disengageAfter": "2s", "protect": [{"probe": {"interval": "1s"}}]}});
        Setup::protecting(&cluster, &["hook"], "standby").with(config)
    };
    let first = setup().start();
    first.await_state("protected");
    let mut second = setup().replica_of(&first);
    let kubeconfig = std::fs::read_to_string(&second.args[1]).unwrap();
    let kubeconfig = kubeconfig.replace(
        r#""server":"https://127.0.0.1"#,
        r#""tls-server-name":"127.0.0.1","server":"https://127.0.0.2"#,
    );
    second.args[1] = second.folder.write("kubeconfig", kubeconfig);
    let mut replicas = [first, second.start()];
    replicas[1].await_state("protected");

    let apiservers = [Client::tls(cluster.address, &cluster.ca.pem()), lagging.client.clone()];
    let ask = |at: usize, namespace: &str| {
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
        let headers = [("authorization", "Bearer admin"), ("content-type", "application/json")];
        apiservers[at % 2].send("POST", &path, &headers, pod("deny-me").to_string()).unwrap()
    };
    wait_until("both enforce it", || (0..2).all(|at| ask(at, "shop").is_denial()));
    let (sent, not_denied) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let send = || {
        let (number, start) = (sent.fetch_add(1, Ordering::Relaxed), Instant::now());
        let is_critical = number % 8 > 1;
        let reply = ask(number, if is_critical { "kube-system" } else { "shop" });
        assert!(!reply.is_ok() || is_critical, "request {number} was a tenant's");
        if !reply.is_denial() {
            not_denied.lock().unwrap().push((start..Instant::now(), reply.text()));
        }
        std::thread::sleep(Duration::from_millis(20));
    };

    let is_at = |stage: Option<&str>| {
        [MUTATING, VALIDATING].iter().all(|kind| {
            cluster.stage(kind, "hook").as_deref() == stage
                && cluster.condition(kind, "hook").is_some() == stage.is_some()
        })
    };
    let at_rest = cluster.condition(VALIDATING, "hook");
    let original = replicas[0].config["cluster"]["protect"].clone();
    let mut events = [
        Event::Forge,
        Event::Break(Fault::Refused),
        Event::Break(Fault::RegeneratedCa),
        Event::SplitAndStepBack,
        Event::SplitAndRelease,
    ];
    let (mut outages, mut count, end) =
        (Vec::<Range<Instant>>::new(), 0, Instant::now() + duration(0, 1.0));
    let mut suffer = |event| {
        match event {
            Event::Forge => {
                cluster.forge_failed_call("kube-system", "hook.example.com");
                wait_until("it engages", || cluster.condition(VALIDATING, "hook") != at_rest);
            }
            Event::Break(fault) => {
                let start = Instant::now();
                webhook.inject(fault);
                wait_until("both admit a critical pod", || {
                    (0..2).all(|at| ask(at, "kube-system").is_bypass())
                });
                webhook.cure();
                replicas.iter().for_each(|replica| replica.await_health(true));
                outages.push(start..Instant::now());
            }
            Event::SplitAndStepBack | Event::SplitAndRelease => {
                protect(&mut replicas, &json!([{"name": "hook", "mode": "split"}]));
                wait_until("it is split", || is_at(Some("split")));
                if matches!(event, Event::SplitAndRelease) {
                    protect(&mut replicas, &json!([]));
                    wait_until("it is released", || is_at(None));
                }
                protect(&mut replicas, &original);
            }
        }
        wait_until(&format!("it has stepped back after {event:?}"), || is_at(Some("resting")));
        replicas.iter().for_each(|replica| drop(replica.await_state("protected")));
    };
    under_traffic(send, || {
        under_traffic(send, || {
            while count == 0 || Instant::now() < end {
                rng.shuffle(&mut events);
                events.into_iter().for_each(&mut suffer);
                count += events.len();
            }
        });
    });

    let not_denied = not_denied.into_inner().unwrap();
    for (during, reply) in &not_denied {
        assert!(outages.iter().any(|it| it.start < during.end && during.start < it.end), "{reply}");
    }
    println!("{count} events, {sent:?} requests, {} of them in outages", not_denied.len());
    assert!(replicas.iter().all(|replica| !replica.process.log().contains("someone removed")));
}

fn protect(replicas: &mut [Guard], list: &Value) {
    for replica in replicas {
        let reloads = replica.lines("reloaded the config").len();
        replica.reconfigure(|config| config["cluster"]["protect"] = list.clone());
        wait_until("it has reloaded", || replica.lines("reloaded the config").len() > reloads);
    }
}
