//! A marker in objects and in every answer of a webhook reaches nothing that the guard stores, logs or serves.

use serde_json::json;

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, everything, pod};
use crate::support::guard::Guard;
use crate::support::webhook::{Answer, Seen, Webhook};
use crate::support::{assert_has, wait_until};

/// Every [`pod`] holds it too.
const MARKER: &str = "SECRET-BODY";
const LOOPER: &str = "system:serviceaccount:kube-system:looper";

fn failures() -> [fn(&Seen) -> Answer; 5] {
    [
        |_| Answer::body(500, MARKER),
        |_| {
            Answer::body(400, json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": MARKER}).to_string())
        },
        |_| {
            Answer::Http(
                200,
                vec![("content-type", MARKER.into())],
                format!("<p>{MARKER}</p>").into(),
            )
        },
        |seen| seen.respond(json!({"uid": MARKER, "allowed": true})),
        |seen| seen.respond(json!({"allowed": MARKER})),
    ]
}

fn allowing(seen: &Seen) -> Answer {
    seen.respond(json!({"allowed": true, "warnings": [MARKER], "auditAnnotations": {"a": MARKER}, "status": {"message": MARKER}}))
}

/// All but `/status`, which may show a denial loop's text.
fn stored_and_logged(cluster: &Cluster, guard: &Guard) -> String {
    let paths =
        ["/api/v1/namespaces/kube-system/configmaps", "/api/v1/events", MUTATING, VALIDATING];
    let commands = [&["status", "--cluster", "-o", "json"][..], &["report", "-o", "json"]];
    [
        paths.map(|path| cluster.get(path).text()).concat(),
        commands.map(|words| cluster.run("admin", words).stdout).concat(),
        ["/bypasses", "/metrics"].map(|path| guard.admin.get(path).text()).concat(),
        guard.process.log(),
    ]
    .concat()
}

/// A webhook that denies everything denies the apiserver's own lease too, which may become a loop.
fn all_but_denial_loops(cluster: &Cluster, guard: &Guard) -> String {
    let mut status = guard.status();
    status["denialLoops"].take();
    status.to_string() + &stored_and_logged(cluster, guard)
}

#[track_caller]
fn assert_clean(text: &str) {
    if let Some(at) = text.find(MARKER) {
        panic!(
            "a leak: {}",
            &text[text.floor_char_boundary(at.saturating_sub(400))..at + MARKER.len()]
        );
    }
}

fn guarded() -> (Cluster, Webhook, Guard) {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let lifting = json!({"name": "o", "match": {"users": ["ann"]}, "denial": "SECRET", "expires": "2999-01-01"});
    let setup = cluster.default_guard().with(json!({"overrides": [lifting]}));
    webhook.serve_any_path();
    webhook.answer(allowing);
    cluster.install("hook", &webhook, &everything());
    let guard = setup.start();
    guard.await_state("protected");
    wait_until("critical requests pass the guard", || {
        cluster.try_pod("kube-system", "p");
        guard.count("allowed") > 0.0
    });
    (cluster, webhook, guard)
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn nothing_of_a_failed_call_a_recheck_or_an_override_holds_the_marker() {
    let (cluster, webhook, guard) = guarded();
    for (at, failure) in failures().into_iter().enumerate() {
        webhook.answer(failure);
        wait_until("a pod bypasses it", || {
            cluster.create_pod("kube-system", &format!("p{at}")).is_bypass()
        });
        // The guard's own dry runs meet the same answer.
        webhook.take_seen();
        wait_until("the canary or a witness has", || {
            webhook.seen().iter().any(|seen| seen.name() == "webhook-guard-canary")
        });
        assert_clean(&guard.traces());
    }

    // It now denies the guard's own writes too.
    webhook.answer(|seen| seen.deny(MARKER));
    let path = "/api/v1/namespaces/kube-system/pods";
    wait_until("a denial is overridden", || {
        cluster.request(Some(("ann", &[])), "POST", path, &pod("o")).is_bypass()
    });
    wait_until("the record cannot be written", || guard.status()["record"]["problem"].is_string());
    assert_clean(&all_but_denial_loops(&cluster, &guard));

    webhook.answer(|seen| {
        if seen.review()["request"]["resource"]["resource"] == "pods" {
            seen.deny(MARKER)
        } else {
            allowing(seen)
        }
    });
    wait_until("the verdicts are stored", || {
        let report = cluster.report(&[]);
        let mut pods =
            report["bypasses"].as_array().unwrap().iter().filter(|it| it["name"] == "p4");
        pods.any(|it| it["recheck"]["detail"] == "hook.example.com answered with code 403")
    });
    let shown = cluster.run("admin", &["report", "--recheck"]).success().stdout;
    assert_has(&crate::support::flowed(&shown), &[&format!("deny it: {MARKER}")]);
    assert_has(&cluster.get("/api/v1/events").text(), &["BypassDenied", "code 403"]);
    assert_clean(&all_but_denial_loops(&cluster, &guard));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_denial_loops_text_stays_in_the_replicas_memory() {
    let (cluster, webhook, guard) = guarded();
    webhook.answer(|seen| match &*seen.name() {
        "looping" => seen.deny(&format!("{MARKER} is not allowed")),
        _ => allowing(seen),
    });
    let path = "/api/v1/namespaces/kube-system/pods";
    wait_until("the loop is found", || {
        assert!(cluster.request(Some((LOOPER, &[])), "POST", path, &pod("looping")).is_denial());
        guard.status()["denialLoops"] != json!([])
    });
    assert_has(&guard.status_text(), &[MARKER, "overrides:"]);
    wait_until("it is stored, with a pointer to the replica", || {
        let status = cluster.run("admin", &["status", "--cluster"]).stdout;
        status.contains("Denial loop") && status.contains("kubectl exec")
    });
    assert_clean(&stored_and_logged(&cluster, &guard));
}
