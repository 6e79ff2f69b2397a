//! No list or watch lets a tenant set the guard's memory, or wake it.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, VALIDATING, entry, pod};
use crate::support::replicas::Replicas;
use crate::support::valve::Valve;
use crate::support::wait_until;

/// Of each kind. Together they are far more than the margin below.
const OBJECTS: usize = 40;
const MARGIN_MIB: f64 = 25.0;

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn large_objects_beside_a_webhook_and_in_namespaces_of_their_own_are_never_read() {
    let cluster = Cluster::with("kube-apiserver", |_| Vec::new());
    let server = Replicas::start(&cluster, "hook", 1);
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", server.client_config("/"), json!({}))]);
    let config = cluster.grant_chart_rbac("logLevel=info");
    let (valve, asked) = (Valve::before(&cluster, "/none"), Arc::new(Mutex::new(Vec::new())));
    let noted = asked.clone();
    valve.refuse(move |uri| {
        noted.lock().unwrap().push(uri.to_owned());
        None
    });
    let peak = || {
        let mut setup = crate::support::guard::Setup::from_chart(&cluster, &config);
        setup.args[1] = valve.kubeconfig(&cluster, "guard");
        asked.lock().unwrap().clear();
        let guard = setup.start();
        guard.await_state("protected");
        wait_until("it watches Events", || {
            asked
                .lock()
                .unwrap()
                .iter()
                .any(|uri| uri.contains("/events?") && uri.contains("watch"))
        });
        guard.process.peak_mib()
    };
    let before = peak();

    let filler = "x".repeat(250_000);
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod("p")["spec"]});
    let kinds: [(&str, Value); 4] = [
        ("/api/v1/namespaces", json!({})),
        ("/api/v1/namespaces/shop/services", json!({"spec": {"ports": [{"port": 1}]}})),
        (
            "/api/v1/namespaces/shop/events",
            json!({"reason": "FailedCreate", "involvedObject": {"namespace": "shop"}, "message": filler.repeat(4)}),
        ),
        (
            "/apis/apps/v1/namespaces/shop/deployments",
            json!({"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}}),
        ),
    ];
    for (path, mut object) in kinds {
        object["metadata"] = json!({"generateName": "large-", "annotations": {"a": filler}});
        (0..OBJECTS).for_each(|_| drop(cluster.create(path, &object)));
    }
    let after = peak();
    assert!(after < before + MARGIN_MIB, "{before} MiB, then {after} MiB");

    // Whatever a tenant can write is asked for by name, so their other objects never arrive.
    let is_open = |uri: &&String| {
        let path = uri.split('?').next().unwrap();
        let is_tenants = path.contains("/namespaces/shop/")
            || ["/v1/namespaces", "/v1/events", "/v1/services", "/v1/pods"]
                .iter()
                .any(|it| path.ends_with(it));
        is_tenants && !uri.contains("metadata.name") && !uri.contains("service-name")
    };
    assert_eq!(asked.lock().unwrap().iter().find(is_open), None);
}
