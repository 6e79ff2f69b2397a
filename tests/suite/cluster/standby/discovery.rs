//! One install with the chart's defaults covers whatever the cluster has, now and later.

use serde_json::{Value, json};

use super::await_bypass;
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::guard::{Guard, Setup};
use crate::support::replicas::Replicas;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

#[track_caller]
fn await_listing(guard: &Guard, expected: &[&str]) {
    let text = |it: &Value, key: &str| it[key].as_str().unwrap_or("-").to_owned();
    wait_until(&format!("it lists {expected:?}"), || {
        let all = guard.status()["cluster"]["protection"].take();
        let line =
            |it: &Value| ["configuration", "state", "mode"].map(|key| text(it, key)).join(" ");
        let mut lines = Vec::from_iter(all.as_array().unwrap().iter().map(line));
        lines.sort();
        lines == expected
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_configuration_gets_the_mode_that_its_reach_calls_for_and_leaves_nothing_behind() {
    let (cluster, mut webhook, steady) = (Cluster::start(), Webhook::start(), Webhook::start());
    let config = cluster.grant_chart_rbac("discover.exclude[0]=mine*,protect[0].name=absent-*");
    let first = Setup::from_chart(&cluster, &config).start();
    let add = |name: &str, webhook: &Webhook, more: Value| {
        cluster.configure(
            VALIDATING,
            name,
            &[entry(&format!("{name}.b.c"), webhook.client_config("/"), more)],
        )
    };
    let crowded =
        Vec::from_iter((0..64).map(|at| json!({"name": format!("c{at}"), "expression": "true"})));
    add("crowded", &steady, json!({"matchConditions": crowded}));
    add("istio-1", &webhook, json!({}));
    add("lenient", &steady, json!({"failurePolicy": "Ignore"}));
    add("mine", &steady, json!({}));
    add("opt-in", &steady, json!({"namespaceSelector": {"matchLabels": {"inject": "yes"}}}));
    add("wide", &steady, everything());
    let mut expected = vec![
        "absent-* missing -",
        "crowded refused standby",
        "istio-1 protected standby",
        "lenient observed observe",
        "opt-in observed observe",
        "wide protected standby",
    ];
    await_listing(&first, &expected);
    assert_has(&first.status_text(), &["matches nothing", "with a lifeline", "limit of 64"]);

    // A replica that comes later agrees, and writes nothing.
    // Witnesses come and go in their own time.
    let versions = || {
        Vec::from_iter(
            cluster.versions().into_iter().filter(|version| !version.contains("-witness@")),
        )
    };
    let before = versions();
    let second = Setup::from_chart(&cluster, &config).replica_of(&first).start();
    await_listing(&second, &expected);
    assert_eq!(versions(), before);

    cluster.patch(
        "/api/v1/namespaces/kube-public",
        &json!({"metadata": {"labels": {"inject": "yes"}}}),
    );
    cluster.delete(&format!("{VALIDATING}/istio-1"));
    add("istio-2", &webhook, json!({}));
    (expected[2], expected[4]) = ("istio-2 protected standby", "opt-in protected standby");
    cluster.patch(
        "/api/v1/namespaces/kube-system",
        &json!({"metadata": {"labels": {"inject": "yes"}}}),
    );
    await_listing(&first, &expected);
    webhook.inject(Fault::Refused);
    await_bypass(&cluster);

    cluster.delete(&format!("{VALIDATING}/istio-2"));
    wait_until("nothing of it is left", || {
        let all = cluster.get(VALIDATING).text() + &first.status()["cluster"].to_string();
        !all.contains("istio") && !all.contains(&webhook.url())
    });
    cluster.run("admin", &["release", "--all", "--guard", "webhook-guard"]).success();
    assert!(
        [MUTATING, VALIDATING]
            .iter()
            .all(|kind| !cluster.get(kind).text().contains("webhook-guard."))
    );
    assert!(cluster.versions().iter().all(|it| !it.contains("guard")), "{:?}", cluster.versions());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_install_that_only_observes_writes_nothing_and_watches_all_that_the_apiserver_calls() {
    let cluster = Cluster::start();
    let mut server = Replicas::start(&cluster, "server", 1);
    let config = server.client_config("/convert");
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", config.clone(), json!({}))]);
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let conversion = json!({"strategy": "Webhook", "webhook": {"clientConfig": config, "conversionReviewVersions": ["v1"]}});
    let spec = json!({"group": "a.test", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"}, "versions": [version], "conversion": conversion});
    let guard =
        Setup::from_chart(&cluster, &cluster.grant_chart_rbac("discover.mode=observe")).start();
    let versions = cluster.versions();
    cluster.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &json!({"metadata": {"name": "things.a.test"}, "spec": spec}),
    );
    for (group, trust) in [
        ("b.test", json!({"caBundle": config["caBundle"]})),
        ("c.test", json!({"insecureSkipTLSVerify": true})),
    ] {
        let service = json!({"namespace": "shop", "name": if group == "b.test" { "server" } else { "gone" }, "port": config["service"]["port"]});
        let mut spec = json!({"group": group, "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "service": service});
        crate::support::guard::merge(&mut spec, trust);
        cluster.create(
            "/apis/apiregistration.k8s.io/v1/apiservices",
            &json!({"metadata": {"name": format!("v1.{group}")}, "spec": spec}),
        );
    }
    let routes = ["hook/validating/a.b.c", "things.a.test/conversion", "v1.b.test/apiservice"];
    let await_all = |value| {
        for (route, metric) in
            routes.iter().flat_map(|it| [(it, "certificate_trusted"), (it, "backend_healthy")])
        {
            let labels = [("route", *route), ("side", "backend")];
            let labels = &labels[..1 + usize::from(metric == "certificate_trusted")];
            wait_until(&format!("{metric} of {route} is {value}"), || {
                guard.metric(metric, labels) == Some(value)
            });
        }
    };
    await_all(1.0);
    server.pods[0].inject(Fault::Expired);
    await_all(0.0);
    let unavailable = [("route", "v1.c.test/apiservice"), ("state", "unreachable")];
    assert_eq!(guard.metric("apiserver_view", &unavailable), Some(1.0));
    assert_eq!((cluster.versions(), guard.metric("unseen", &[])), (versions, Some(1.0)));
}
