//! What the engineer on call gets in three incidents: one page, one screen, and commands that end it.

use serde_json::{Value, json};

use super::alerts::{dashboard_queries, hurried_prometheus};
use super::prometheus::Prometheus;
use crate::cluster::rings::ring;
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::{Guard, run};
use crate::support::replicas::Replicas;
use crate::support::webhook::Fault;
use crate::support::{assert_has, wait_for, wait_until};

/// Waits for `alert`, and then for as long as the alerts that might follow it take, while `traffic` goes on.
#[track_caller]
fn await_only_page(prometheus: &Prometheus, alert: &str, traffic: impl Fn()) -> String {
    let page = wait_for(&format!("{alert} fires"), || {
        traffic();
        prometheus.firing(alert).pop()
    });
    let has_lasted =
        format!(r#"count_over_time(ALERTS{{alertname="{alert}",alertstate="firing"}}[1h]) > 16"#);
    wait_until("the other alerts have had their time", || {
        traffic();
        !prometheus.query(&has_lasted).is_empty()
    });
    let pages =
        prometheus.query(r#"last_over_time(ALERTS{severity="critical",alertstate="firing"}[1h])"#);
    assert_eq!(pages.len(), 1, "{pages:#?}");
    page["annotations"]["description"].as_str().unwrap().to_owned()
}

/// What `status` prints once it holds `text`.
#[track_caller]
fn await_screen(cluster: &Cluster, text: &str, code: i32) -> String {
    let screen = wait_for(&format!("status says {text:?}"), || {
        let output = cluster.run("admin", &["status", "--cluster", "--fail-on", "error"]);
        (output.stdout.contains(text) && output.code == code).then_some(output.stdout)
    });
    let is_too_wide = |line: &&str| !line.starts_with("    ") && line.chars().count() > 120;
    assert!(
        screen.lines().count() <= 40 && !screen.lines().any(|line| is_too_wide(&line)),
        "{screen}"
    );
    screen
}

/// The first row's answers: how far the cluster is blocked, and whether it would recover from a cold start.
fn dashboard(prometheus: &Prometheus) -> [Value; 2] {
    [0, 1].map(|panel| prometheus.query(&dashboard_queries()[panel])[0]["value"][1].clone())
}

/// Runs the first `rescue` that `text` suggests on a line of its own.
fn paste_rescue(text: &str) {
    let line = text.lines().map(str::trim).find(|line| line.starts_with("webhook-guard rescue"));
    run(&Vec::from_iter(line.expect(text).split(' ').skip(1))).success();
}

fn default_install_beside_a_webhook(speed: i64) -> (Cluster, Replicas, [Guard; 2], Prometheus) {
    let cluster = Cluster::start();
    let server = Replicas::start(&cluster, "hook", 1);
    for name in ["first", "second"] {
        let entries = [entry(&format!("{name}.example.com"), server.client_config("/"), json!({}))];
        cluster.configure(VALIDATING, name, &entries);
    }
    let guards = cluster.default_install();
    guards[0].await_state("protected");
    let prometheus = hurried_prometheus(&cluster, &guards.each_ref(), speed);
    wait_until("the dashboard shows a healthy cluster", || dashboard(&prometheus) == ["0", "1"]);
    (cluster, server, guards, prometheus)
}

#[test]
#[ignore = "needs helm, kubectl, prometheus and kube-apiserver: run `make test`"]
fn a_wrong_ca_pages_once_and_status_goes_from_no_problems_to_the_repair_command() {
    // The guard must have time to engage, on a busy machine too.
    let (cluster, mut server, _guards, prometheus) = default_install_beside_a_webhook(3);
    let healthy = await_screen(&cluster, "No problems.", 0);
    assert_has(&healthy, &["√ Blocked now: No.", "√ Cold start:  Recovers."]);

    server.pods[0].inject(Fault::RegeneratedCa);
    let page = await_only_page(&prometheus, "WebhookGuardCertificateMismatch", || {
        cluster.try_controllers_pod("kube-system", "cni");
        cluster.try_controllers_pod("shop", "tenant");
    });
    assert_has(&page, &["`webhook-guard repair first`"]);
    let screen = await_screen(&cluster, "Partly.", 1);
    assert_has(&screen, &["webhook-guard repair first --kubeconfig"]);
    assert!(!screen.contains("SHA-256"), "{screen}");
    assert_has(&cluster.run("admin", &["status", "--verbose"]).success().stdout, &["SHA-256"]);
    assert_eq!(dashboard(&prometheus), ["1", "1"]);
}

#[test]
#[ignore = "needs helm, kubectl, prometheus and kube-apiserver: run `make test`"]
fn a_ring_pages_once_and_the_pages_command_leads_to_one_that_frees_it() {
    let (cluster, names) = ring(2, [VALIDATING; 2]);
    let guards = cluster.default_install();
    let prometheus = hurried_prometheus(&cluster, &guards.each_ref(), 10);
    let starts =
        || Vec::from_iter(names.iter().map(|name| cluster.try_controllers_pod(name, "p").is_ok()));
    let page = await_only_page(&prometheus, "WebhookGuardClusterBlocked", || drop(starts()));
    assert_has(
        &page,
        &["ring-0.example.com, ring-1.example.com", "`webhook-guard rescue --broken`"],
    );
    let screen = await_screen(&cluster, "YES. ring-0, ring-1 are down", 1);
    assert_has(&screen, &["Does NOT recover", "webhook-guard rescue ring-0 ring-1 --kubeconfig"]);
    assert_eq!(dashboard(&prometheus), ["2", "0"]);

    let first_try = cluster.run("admin", &["rescue", "--broken"]).stdout;
    assert_has(&first_try, &["Not finished"]);
    paste_rescue(&first_try);
    wait_until("both can start", || starts() == [true; 2]);
    assert!(!cluster.try_controllers_pod("shop", "tenant").is_ok());
    await_screen(&cluster, "Partly. ring-0, ring-1 are down", 1);
}

#[test]
#[ignore = "needs helm, kubectl, prometheus and kube-apiserver: run `make test`"]
fn a_power_loss_pages_once_with_every_guard_gone_and_status_shows_no_old_fact() {
    let (cluster, mut server, guards, prometheus) = default_install_beside_a_webhook(10);
    await_screen(&cluster, "2 replicas running", 0);
    drop(guards);
    server.pods[0].inject(Fault::Refused);
    server.set_ready(&cluster, 0, false);
    let page = await_only_page(&prometheus, "WebhookGuardClusterBlocked", || {
        cluster.try_controllers_pod("shop", "hook");
    });
    assert_has(&page, &["`webhook-guard rescue --broken`"]);
    let screen = await_screen(&cluster, "No replica is running", 1);
    assert!(
        screen.starts_with("× Blocked now: YES. first, second") && !screen.contains('√'),
        "{screen}"
    );
    cluster.run("admin", &["status", "--cluster"]).success();
    assert_eq!(dashboard(&prometheus), ["2", "-1"]);

    paste_rescue(&screen);
    wait_until("the webhook's pod can start", || {
        cluster.try_controllers_pod("shop", "hook").is_ok()
    });
    await_screen(&cluster, "Partly. first, second are down", 1);
}
