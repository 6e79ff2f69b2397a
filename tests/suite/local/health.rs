//! What takes a webhook down, what brings it back, and the traces in between.

use serde_json::json;
use tokio::sync::watch;

use super::{guarded, guarded_with};
use crate::support::webhook::{Answer, Fault, by_name};
use crate::support::{assert_has, review, wait_for, wait_until};

#[test]
fn no_failure_of_a_tenants_request_takes_the_webhook_down() {
    let (webhook, guard) = guarded();
    webhook.answer(|seen| if seen.name() == "poison" { Answer::Abort } else { by_name(seen) });
    for _ in 0..20 {
        let reply = guard.post(review::pod("shop", "poison"));
        assert!(reply.status == 503 && !reply.headers.contains_key("retry-after"));
        assert_eq!(
            (&reply.json()["kind"], &reply.json()["status"]),
            (&json!("Status"), &json!("Failure"))
        );
        // Critical, but about an object that the tenant wrote.
        assert!(
            guard
                .post(review::review(
                    "system:node:n1",
                    "UPDATE",
                    "pods/status",
                    "shop",
                    "poison",
                    "{}"
                ))
                .is_bypass()
        );
        assert!(guard.is_healthy());
    }
    assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
}

#[test]
fn a_tenants_failure_brings_the_next_probe_forward() {
    let (mut webhook, guard) = guarded_with(json!({"routes": [{"probe": {"interval": "1h"}}]}));
    wait_until("the first probe is over", || {
        guard.status()["routes"][0]["certificate"]["trusted"] == true
    });
    webhook.inject(Fault::Refused);
    wait_until("probes take it down", || {
        guard.post(review::ordinary()).status == 503 && !guard.is_healthy()
    });
}

#[test]
fn while_it_is_down_critical_requests_do_not_wait_and_ordinary_ones_are_still_tried() {
    let (webhook, guard) =
        guarded_with(json!({"routes": [{"maxWait": "25s", "probe": {"path": "/health"}}]}));
    webhook.answer(|seen| match (seen.method.as_str(), seen.name().as_str()) {
        ("GET", _) => Answer::body(500, ""),
        (_, "cni") => Answer::Hang,
        _ => seen.allow(),
    });
    guard.await_health(false);
    // The cause is the probe's, so the request did not time out on its own.
    assert_has(
        &guard.client.post("/?timeout=30s", review::critical()).text(),
        &["bypassed", "HTTP 500"],
    );
    assert_eq!(guard.post(review::ordinary()).ok().json()["response"]["allowed"], true);
    assert!(!guard.is_healthy());
    webhook.answer(by_name);
    guard.await_health(true);
}

#[test]
fn one_poisonous_object_cannot_keep_it_down() {
    let (webhook, guard) = guarded();
    webhook
        .answer(|seen| if seen.name() == "poison" { Answer::body(500, "") } else { by_name(seen) });
    for is_healthy in [true, true, false] {
        assert!(guard.post(review::pod("kube-system", "poison")).is_bypass());
        assert_eq!(guard.is_healthy(), is_healthy);
    }
    assert!(guard.post(review::critical()).is_bypass());
    guard.await_health(true);
    assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
}

#[test]
fn without_traffic_a_dry_run_brings_it_back_and_keeps_no_secret() {
    let (webhook, guard) = guarded();
    webhook.answer(|_| Answer::body(500, ""));
    for _ in 0..3 {
        guard.post(review::review(
            "ann",
            "CREATE",
            "secrets",
            "kube-system",
            "s",
            r#"{"kind":"Secret","data":{"k":"hunter2"}}"#,
        ));
    }
    assert!(!guard.is_healthy());
    webhook.answer(by_name);
    guard.await_health(true);
    let replay = webhook.seen().pop().unwrap().review();
    assert!(replay["request"]["dryRun"] == true && !replay.to_string().contains("hunter2"));
}

#[test]
fn a_late_verdict_is_recorded_and_shows_a_slow_webhook_to_be_up() {
    let (webhook, guard) = guarded_with(
        json!({"routes": [{"maxWait": "200ms", "probe": {"interval": "1h"}}], "rechecks": {"enabled": false}}),
    );
    let (gate, gated) = watch::channel(false);
    webhook.answer(move |seen| Answer::Gated(gated.clone(), Box::new(by_name(seen))));
    for name in ["a", "b", "deny-me"] {
        assert!(guard.post(review::pod("kube-system", name)).is_bypass());
    }
    assert!(!guard.is_healthy());
    gate.send_replace(true);
    guard.await_health(true);
    let late = wait_for("the verdict is recorded", || {
        guard.bypasses()[0]["recheck"]["detail"].as_str().map(str::to_owned)
    });
    assert_eq!(late, "the policy says no");
}

#[test]
fn a_bypass_leaves_every_trace_and_an_outage_is_no_flood() {
    let (mut webhook, guard) = guarded();
    for series in ["requests_total", "backend_failures_total", "rechecks_total", "denial_loops"] {
        assert_eq!(guard.metric(series, &[("route", "hook")]), Some(0.0), "{series}");
    }
    webhook.inject(Fault::Refused);
    let response = guard
        .post(review::review(
            review::CONTROLLER,
            "CREATE",
            "pods",
            "kube-system",
            "a\u{1b}[2J",
            "{}",
        ))
        .json()["response"]
        .take();
    assert_has(
        response["warnings"][0].as_str().unwrap(),
        &["webhook-guard: bypassed", "core/system-namespaces", "refused"],
    );
    assert_eq!(
        response["auditAnnotations"],
        json!({"webhook-guard.bypassed": "core/system-namespaces"})
    );
    assert_eq!(guard.await_line("without the webhook's consent")["namespace"], "kube-system");
    assert_eq!(
        guard.metric(
            "requests_total",
            &[("route", "hook"), ("class", "critical"), ("outcome", "bypassed")]
        ),
        Some(1.0)
    );
    assert_has(
        &guard.bypasses()[0].to_string(),
        &["daemon-set-controller", "core/system-namespaces", "refused", "CREATE"],
    );

    for turn in 0..500 {
        guard.post(review::pod("kube-system", &format!("p{turn}")));
        guard.post(review::ordinary());
    }
    guard.await_health(false);
    assert_eq!(
        (guard.metric("backend_healthy", &[]), guard.admin.get("/readyz").status),
        (Some(0.0), 200)
    );
    let traces = guard.traces();
    assert!(!traces.contains("SECRET-BODY") && !traces.contains('\u{1b}'));
    assert_has(
        &traces,
        &[
            "webhook_guard_build_info",
            "process_resident_memory_bytes",
            "webhook_guard_request_duration_seconds_bucket",
        ],
    );
    webhook.cure();
    guard.await_line("the webhook is up");
    assert_eq!(guard.lines("\"healthy\"").len(), 2);

    guard.process.signal("TERM");
    guard.await_line("stopped");
    let logged: u64 = guard
        .lines("without the webhook's consent")
        .iter()
        .map(|line| line["count"].as_u64().unwrap_or(1))
        .sum();
    assert_eq!(logged, 501);
    assert!(guard.process.log().lines().count() < 50);
}

#[test]
fn trials_that_hang_keep_out_neither_a_new_trial_nor_a_large_request() {
    let (webhook, guard) = guarded_with(json!({"routes": [{"maxWait": "100ms"}]}));
    webhook.answer(
        |seen| if seen.name().starts_with("poison") { Answer::Hang } else { by_name(seen) },
    );
    let large = format!("\"{}\"", "x".repeat(3 << 20));
    for turn in 0..60 {
        let object = if turn < 20 { &large } else { "{}" };
        assert!(
            guard
                .post(review::review(
                    "ann",
                    "UPDATE",
                    "configmaps",
                    "kube-system",
                    &format!("poison-{turn}"),
                    object
                ))
                .is_bypass()
        );
    }
    assert!(!guard.is_healthy() && guard.post(review::critical()).is_bypass());
    wait_until("its trial reaches the webhook", || !webhook.seen_for("cni").is_empty());
}
