//! What takes a webhook down, what brings it back, and the traces in between.

use std::collections::BTreeSet;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use serde_json::json;
use tokio::sync::watch;
use webhook_guard::trust::tls;

use super::{guarded, guarded_with};
use crate::support::guard::Setup;
use crate::support::replicas::{Balancer, sharing_a_ca};
use crate::support::webhook::{Answer, Fault, Webhook, by_name};
use crate::support::{RUNTIME, assert_has, free_address, review, wait_for, wait_until};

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
fn while_it_hangs_critical_requests_stop_waiting_and_ordinary_ones_are_still_tried() {
    let (webhook, guard) = guarded_with(json!({"routes": [{"maxWait": "300ms"}]}));
    webhook.answer(|seen| if seen.name() == "web" { seen.allow() } else { Answer::Hang });
    let is_kept_back = |_| {
        let name = format!("p{}", fastrand::u64(..));
        assert!(guard.post(review::pod("kube-system", &name)).is_bypass());
        webhook.seen_for(&name).is_empty()
    };
    // Several in a row, since requests that come seldom are all trials.
    wait_until("one is not even sent", || (0..5).any(is_kept_back));
    assert!(!guard.is_healthy());
    assert_eq!(guard.post(review::ordinary()).ok().json()["response"]["allowed"], true);
    webhook.answer(by_name);
    guard.await_health(true);
}

#[test]
fn a_webhook_that_fails_only_its_probes_path_is_reported_and_still_decides() {
    let (webhook, guard) = guarded_with(json!({"routes": [{"probe": {"path": "/health"}}]}));
    for (failure, cause) in [
        (Answer::body(500, ""), "HTTP 500"),
        (Answer::Abort, "broke off"),
        (Answer::Hang, "did not answer"),
    ] {
        webhook.answer(move |it| if it.method == "GET" { failure.clone() } else { by_name(it) });
        guard.await_health(false);
        let deny =
            |_| guard.client.spawn_post("/?timeout=3s", review::pod("kube-system", "deny-me"));
        let burst = Vec::from_iter((0..20).map(deny));
        assert!(burst.into_iter().all(|it| RUNTIME.block_on(it).unwrap().unwrap().is_denial()));
        assert_has(&guard.status_text(), &[cause, "probe.path"]);
        webhook.answer(by_name);
        guard.await_health(true);
    }
}

#[test]
fn a_review_that_the_webhook_fails_at_once_costs_no_other_its_verdict() {
    let (webhook, guard) = guarded_with(json!({"routes": [{"probe": {"interval": "1h"}}]}));
    for failure in
        [Answer::body(500, ""), Answer::body(200, "{"), Answer::body(404, ""), Answer::Abort]
    {
        webhook.answer(
            move |seen| if seen.name() == "deny-me" { by_name(seen) } else { failure.clone() },
        );
        for _ in 0..5 {
            (0..10).for_each(|_| assert!(guard.post(review::critical()).is_bypass()));
            assert!(!guard.is_healthy());
            assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
        }
    }
}

#[test]
fn one_bad_review_cannot_keep_it_down() {
    for failure in [Answer::body(500, ""), Answer::Abort, Answer::Hang] {
        let (webhook, guard) = guarded_with(json!({"routes": [{"maxWait": "300ms"}]}));
        webhook
            .answer(move |seen| if seen.name() == "bad" { failure.clone() } else { by_name(seen) });
        let burst =
            [(); 3].map(|()| guard.client.spawn_post("/", review::pod("kube-system", "bad")));
        assert!(burst.into_iter().all(|it| RUNTIME.block_on(it).unwrap().unwrap().is_bypass()));
        guard.await_health(true);
        assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
    }
}

#[test]
fn one_review_that_hangs_again_and_again_costs_a_slow_webhook_no_verdict() {
    let (webhook, guard) = guarded_with(json!({"routes": [{"maxWait": "1500ms"}]}));
    webhook.answer(|it| {
        if it.name() == "bad" {
            Answer::Hang
        } else {
            by_name(it).after(Duration::from_millis(400))
        }
    });
    (0..4).for_each(|_| assert!(guard.post(review::pod("kube-system", "bad")).is_bypass()));
    assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
}

#[test]
fn calls_on_tenants_objects_cannot_use_up_the_trials() {
    let (webhook, guard) =
        guarded_with(json!({"routes": [{"maxWait": "300ms", "sideEffects": "Some"}]}));
    webhook.answer(|_| Answer::Hang);
    (0..3).for_each(|_| assert!(guard.post(review::critical()).is_bypass()));
    webhook.answer(|it| if it.name() == "bad" { Answer::Hang } else { by_name(it) });
    for _ in 0..10 {
        guard.post(review::review("system:node:n1", "UPDATE", "pods/status", "shop", "bad", "{}"));
    }
    assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
}

#[test]
fn a_webhook_whose_side_effects_allow_no_dry_run_never_gets_one() {
    let webhook = Webhook::start();
    let route = |name: &str| {
        let backend = json!({"url": format!("{}/{name}", webhook.url()), "ca": "webhook-ca.crt"});
        json!({"name": name, "prefix": format!("/{name}"), "sideEffects": name, "backend": backend, "probe": {"interval": "200ms"}})
    };
    let classes = ["Some", "Unknown", "NoneOnDryRun", "None"];
    let guard = Setup::before(&webhook).with(json!({"routes": classes.map(route)})).start();
    webhook.answer(|_| Answer::body(500, ""));
    for class in classes.repeat(3) {
        assert!(guard.client.post(&format!("/{class}"), review::critical()).is_bypass());
    }
    webhook.answer(by_name);
    // Rechecks come after replays, and go in the order of the bypasses.
    wait_until("the others are replayed and rechecked", || {
        guard.metric("rechecks_total", &[("result", "allowed")]) == Some(2.0)
    });
    let seen = webhook.seen().into_iter().filter(|it| it.review()["request"]["dryRun"] == true);
    let paths: BTreeSet<_> = seen.map(|it| it.uri.path().to_owned()).collect();
    assert_eq!(Vec::from_iter(paths), ["/None", "/NoneOnDryRun"]);
    assert!(guard.client.post("/Some", review::pod("kube-system", "deny-me")).is_denial());
}

#[test]
fn routes_that_lead_to_one_address_share_its_probes() {
    let (shared, lone) = (Webhook::start(), Webhook::start());
    let route = |at| {
        let (url, ca) =
            if at == 0 { (lone.url(), "lone.crt") } else { (shared.url(), "webhook-ca.crt") };
        json!({"name": format!("r{at}"), "prefix": format!("/r{at}"), "backend": {"url": format!("{url}/{at}"), "ca": ca}, "probe": {"interval": "200ms"}})
    };
    let setup = Setup::before(&shared).with(json!({"routes": Vec::from_iter((0..50).map(route))}));
    setup.folder.write("lone.crt", lone.ca.pem());
    let guard = setup.start();
    wait_until("the lone route has had ten probes", || lone.accepted() >= 10);
    assert!(shared.accepted() < 2 * lone.accepted(), "{}", shared.accepted());
    drop(shared);
    wait_until("all hear of a failure", || guard.metric("backend_healthy", &[]) == Some(1.0));
}

#[test]
fn a_replica_with_a_bad_certificate_behind_one_address_costs_no_verdict() {
    let mut pods = sharing_a_ca("127.0.0.1", 3);
    pods[1].inject(Fault::RegeneratedCa);
    // Each call then needs a new connection.
    let closing = |seen: &_| match by_name(seen) {
        Answer::Http(status, headers, body) => {
            Answer::Http(status, [headers, vec![("connection", "close".into())]].concat(), body)
        }
        other => other,
    };
    pods.iter().for_each(|pod| pod.answer(closing));
    let balancer = Balancer::start(free_address(), pods.iter().map(|pod| pod.address));
    let backend = json!({"url": format!("https://{}", balancer.address)});
    let guard = Setup::before(&pods[0]).with(json!({"routes": [{"backend": backend}]})).start();
    (0..60).for_each(|_| assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial()));
    assert!(pods[1].accepted() >= 20);
}

#[test]
fn a_probe_sees_a_missing_client_certificate_under_either_version_of_tls() {
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        let mut webhook = Webhook::start();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(webhook.ca.pem().as_bytes()).unwrap()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider());
        let usual = tls::server_config(&webhook.ca.loopback().identity().unwrap(), None).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(tls::provider());
        let config = config.with_protocol_versions(&[version]).unwrap();
        let config = config.with_client_cert_verifier(clients.build().unwrap());
        webhook.restart_with(config.with_cert_resolver(usual.cert_resolver));
        let guard = Setup::before(&webhook).start();
        guard.await_health(false);
        assert_has(&guard.status_text(), &["client certificate", "clientCert"]);
    }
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
    assert_eq!(late, "hook answered with code 403");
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
    let lines = guard.lines("without the webhook's consent");
    assert_eq!(lines.iter().filter(|line| line["user"].is_string()).count(), 501);
    assert!(guard.process.log().lines().count() < 501 + 50);
}

#[test]
fn trials_that_hang_keep_out_neither_a_new_trial_nor_a_large_request() {
    let (webhook, guard) = guarded_with(json!({"routes": [{"maxWait": "100ms"}]}));
    webhook.answer(|seen| if seen.name() == "deny-me" { by_name(seen) } else { Answer::Hang });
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
    wait_until("a new trial reaches the webhook", || {
        guard.post(review::pod("kube-system", "deny-me")).is_denial()
    });
}
