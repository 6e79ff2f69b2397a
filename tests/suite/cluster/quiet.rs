//! What the default install does to a cluster in which nothing is wrong. The benchmark counts the requests.

use serde_json::json;

use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::audit_log::{AuditLog, is_at_rest};
use crate::support::pki::days;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{under_traffic, wait_until};

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn at_rest_no_request_fails_nothing_is_rejected_and_the_webhook_logs_nothing() {
    let (cluster, webhook) = (Cluster::audited(|_| Vec::new()), Webhook::start());
    cluster.install("hook", &webhook, &json!({}));
    let whole = AuditLog::from_now(&cluster);
    let guards = cluster.default_install();
    wait_until("it rests", || is_at_rest(&cluster, &guards));
    cluster.await_admission();

    let (log, complaints) = (AuditLog::from_now(&cluster), webhook.complaints());
    wait_until("a canary goes out", || log.requests().iter().any(|it| it.uri.contains("dryRun")));
    for routine in ["get /metrics", "get secrets", "create selfsubjectaccessreviews"] {
        wait_until(&format!("it does its {routine}"), || log.counts().contains_key(routine));
    }
    assert_eq!((log.errors(), log.rejections()), (Vec::new(), 0));
    assert_eq!((webhook.complaints(), webhook.seen().len()), (complaints, 0));

    // Events have no cache, so the apiserver would read them all to apply a selector.
    let lists = Vec::from_iter(whole.requests().into_iter().filter(|it| it.what == "list events"));
    assert!(!lists.is_empty());
    assert!(lists.iter().all(|it| it.uri.contains("limit=1") && !it.uri.contains("Selector")));
}

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn a_probe_of_a_bad_certificate_is_no_error_in_the_webhooks_log() {
    let mut webhook = Webhook::start();
    let guard = crate::support::guard::Setup::before(&webhook).start();
    for fault in [Fault::RegeneratedCa, Fault::Expired, Fault::WrongName] {
        webhook.inject(fault);
        guard.await_health(false);
        let (probes, complaints) = (webhook.accepted(), webhook.complaints());
        wait_until("it has probed again", || webhook.accepted() > probes + 3);
        assert_eq!((webhook.complaints(), webhook.seen().len()), (complaints, 0), "{fault:?}");
        webhook.cure();
        guard.await_health(true);
    }
}

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn a_restart_of_the_apiserver_costs_the_guard_no_right() {
    let (mut cluster, webhook) = (Cluster::audited(|_| Vec::new()), Webhook::start());
    cluster.install("hook", &webhook, &json!({}));
    let guards = cluster.default_install();
    wait_until("it rests", || is_at_rest(&cluster, &guards));
    let claims_none_missing = || {
        let status = guards[0].status()["cluster"]["unseen"].to_string();
        assert!(!status.contains("forbidden"), "{status}");
    };
    under_traffic(claims_none_missing, || {
        cluster.stop();
        cluster.resume();
        let log = AuditLog::from_now(&cluster);
        wait_until("it reads the counters again", || log.counts().contains_key("get /metrics"));
        wait_until("it sees everything", || {
            guards.iter().all(|it| it.metric("unseen", &[]) == Some(0.0))
        });
    });
}

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn a_certificate_of_one_week_is_overdue_only_after_its_issuer_would_have_renewed_it() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.configure(VALIDATING, "hook", &[entry("a.b.c", webhook.client_config("/"), json!({}))]);
    let findings = |hours_left: i64| {
        let shift = jiff::SignedDuration::from_hours(hours_left);
        let week = days(-7, 0);
        let issued = webhook.ca.0.issue(&["127.0.0.1"], week.start + shift..week.end + shift);
        webhook.swap_certificate(&issued.unwrap());
        cluster.run("admin", &["doctor", "--via", "direct"]).stdout
    };
    assert!(!findings(23).contains("certificate-expiring"));
    let overdue = findings(12);
    assert!(
        overdue.contains("certificate-expiring") && !overdue.contains("delete pod"),
        "{overdue}"
    );
}

#[test]
#[ignore = "needs helm, kubectl and kube-apiserver: run `make test`"]
fn one_servers_fault_is_one_outage_however_many_observed_configurations_call_it() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    let on_widgets = json!({"rules": [{"apiGroups": ["example.com"], "resources": ["widgets"]}]});
    ["a", "b", "c", "d"].iter().for_each(|name| cluster.install(name, &webhook, &on_widgets));
    let guard = cluster.default_guard().start();
    guard.await_state("observed");
    webhook.inject(Fault::RegeneratedCa);
    wait_until("every route is down", || guard.metric("backend_healthy", &[]) == Some(0.0));
    wait_until("it is recorded", || cluster.report(&[])["outages"][0].is_object());
    webhook.cure();
    wait_until("it has ended", || cluster.report(&[])["outages"][0]["to"].is_string());
    assert_eq!(cluster.report(&[])["outages"].as_array().unwrap().len(), 1);
    assert!(guard.lines("bypass").is_empty());
}
