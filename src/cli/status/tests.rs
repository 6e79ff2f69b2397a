//! The screens that an engineer sees in the commonest situations. `INSTA_UPDATE=always` rewrites them.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::text;
use crate::analysis::{Commands, Severity};
use crate::audit::Listing;
use crate::cli::fleet::{Checked, Results};
use crate::cli::output::MAX_WIDTH;
use crate::k8s::Access;
use crate::operations::status::overview::{Blocked, ColdStart, LiveCheck};
use crate::operations::status::problems::Suggestions;
use crate::operations::status::stored::{ReplicaState, ReplicaStatus, Stored};

fn before(seconds: i64) -> Timestamp {
    "2030-01-31T03:00:00Z".parse::<Timestamp>().unwrap() - SignedDuration::from_secs(seconds)
}

/// A status in which each of `names` is up and protected.
fn healthy(names: &[&str]) -> Value {
    let route = |name: &&str| {
        json!({
            "name": format!("{name}/validating/check.example.com"), "webhook": format!("https://webhook.{name}.svc:443/"),
            "healthy": true, "since": before(200), "certificate": {"trusted": true, "chain": []},
        })
    };
    let protection = |name: &&str| {
        json!({
            "kind": "validating", "configuration": name, "state": "protected", "why": "standby", "warnings": [],
            "waits": ["the requests of a cold start wait 4s"], "stage": "resting", "lifeline": true,
        })
    };
    let protection = Vec::from_iter(names.iter().map(protection));
    json!({
        "version": "0.1.0", "listen": "0.0.0.0:10643", "ready": true, "configProblems": [],
        "certificate": {"chain": [], "checks": []}, "routes": Vec::from_iter(names.iter().map(route)),
        "cluster": {"reachable": true, "problems": [], "protection": protection},
        "denialLoops": [], "overrides": [],
    })
}

/// The webhook at `index` is down, and the guard has stepped in.
fn fail(status: &mut Value, index: usize, cause: &str) {
    status["routes"][index]["healthy"] = false.into();
    status["routes"][index]["cause"] = cause.into();
    status["cluster"]["protection"][index]["engaged"] = true.into();
    status["cluster"]["protection"][index]["stage"] = "engaged".into();
}

fn wrong_ca() -> Value {
    let mut status = healthy(&["cert-manager-webhook", "gatekeeper", "windows-gmsa-webhook"]);
    fail(&mut status, 2, "FINGERPRINTS");
    status["routes"][2]["certificate"]["problem"] = json!({
        "code": "same-name-other-key", "cause": "FINGERPRINTS",
        "summary": "the certificate is signed by an unknown authority: the CA bundle has a CA of the same name, \"CN=gmsa-ca\", but with a different key. The signing CA is newer, so the bundle is out of date",
        "cure": "Add the CA that signed the certificate (usually ca.crt in the server's Secret) to the caBundle, or reissue the certificate from the CA in the bundle.",
    });
    status
}

/// The first `down` members of a ring of two have no pod.
fn ring(down: usize) -> Value {
    let mut status = healthy(&["kyverno", "policy-controller", "cert-manager-webhook"]);
    (0..down).for_each(|index| {
        fail(&mut status, index, "cannot connect: its Service has no ready endpoint")
    });
    (0..2).for_each(|index| status["cluster"]["protection"][index]["state"] = "partial".into());
    let values = r#"{"discover":{"mode":"standby"},"protect":[{"name":"kyverno"},{"name":"policy-controller"}]}"#;
    status["cluster"]["cycles"] =
        json!([{"configurations": ["kyverno", "policy-controller"], "values": values}]);
    status
}

fn stored(status: &Value, state: ReplicaState, age_seconds: i64) -> Stored {
    let replica = |pod: &str| ReplicaStatus {
        pod: pod.into(),
        state,
        seen: before(age_seconds),
        age_seconds,
        abridged: false,
        status: Some(serde_json::from_value(status.clone()).unwrap()),
    };
    let pods = "-l app.kubernetes.io/name=webhook-guard";
    Stored {
        replicas: vec![replica("webhook-guard-a"), replica("webhook-guard-b")],
        ledger: Listing::default(),
        record_error: None,
        live_check: None,
        suggestions: Suggestions {
            commands: Commands::default(),
            list_guards: format!("kubectl -n kube-system get pods {pods}"),
            inspect_guard: format!("kubectl -n kube-system logs {pods} --prefix"),
        },
        now: before(0),
    }
}

fn running(status: &Value) -> Stored {
    stored(status, ReplicaState::Running, 4)
}

fn dead(failing: &[&str], is_complete: bool) -> Stored {
    let failing = failing.iter().map(ToString::to_string).collect();
    let live_check = Some(LiveCheck { failing, bypassed: ["rescued".into()].into(), is_complete });
    Stored { live_check, ..stored(&healthy(&["gatekeeper", "other"]), ReplicaState::Silent, 750) }
}

#[track_caller]
fn one_screen(text: String) -> String {
    let widest = text.lines().map(|line| line.chars().count()).max();
    assert!(text.lines().count() <= 40 && widest <= Some(MAX_WIDTH), "{text}");
    text
}

#[track_caller]
fn screen(stored: &Stored) -> String {
    one_screen(text::of_cluster(stored, &stored.overview(), false))
}

#[test]
fn a_healthy_cluster() {
    let mut status = healthy(&["cert-manager-webhook", "gatekeeper", "windows-gmsa-webhook"]);
    status["cluster"]["protection"][0]["state"] = "observed".into();
    status["cluster"]["protection"][0]["harmless"] = true.into();
    insta::assert_snapshot!(screen(&running(&status)));
}

#[test]
fn a_wrong_ca() {
    insta::assert_snapshot!(screen(&running(&wrong_ca())));
}

#[test]
fn a_ring() {
    insta::assert_snapshot!(screen(&running(&ring(2))));
}

#[test]
fn a_dead_guard() {
    insta::assert_snapshot!(screen(&dead(&["gatekeeper"], true)));
}

#[test]
fn a_fleet_of_200_with_three_in_trouble() {
    let check = |index: usize| {
        let overview = match index {
            17 => running(&wrong_ca()).overview(),
            90 => return Err("the apiserver cannot be reached: no answer within 10s".to_owned()),
            163 => dead(&["gatekeeper"], true).overview(),
            _ => running(&healthy(&["gatekeeper"])).overview(),
        };
        let summary = text::summary(&overview);
        Ok(Checked {
            is_blocked: matches!(overview.blocked, Blocked::Yes(_)),
            passes: true,
            worst: overview.worst(),
            summary,
            text: String::new(),
            json: Value::Null,
        })
    };
    let results =
        Results((0..200).map(|index| (format!("prod-{index:03}"), check(index))).collect());
    let overview =
        |shows_all| results.overview(&Access::default(), "status", ("--verbose", shows_all));
    insta::assert_snapshot!(one_screen(overview(false)));
    assert_eq!(overview(true).matches("√ prod-").count(), 197);
}

#[test]
fn hundreds_of_webhooks_with_long_names_hide_no_problem() {
    let names = Vec::from_iter((0..500).map(|index| format!("{index:03}-{}", "x".repeat(59))));
    let mut status = healthy(&Vec::from_iter(names.iter().map(String::as_str)));
    fail(&mut status, 499, "timed out");
    let screen = screen(&running(&status));
    assert!(screen.contains("× 499-") && screen.contains("and 485 more"), "{screen}");
}

#[test]
fn the_cluster_is_blocked_only_by_a_webhook_that_is_down_fails_closed_and_is_not_covered() {
    let hook = || BTreeSet::from(["hook".to_owned()]);
    let observed = json!({"state": "observed", "engaged": false, "stage": null});
    for (changes, view, expected) in [
        (vec![], "unknown", Blocked::Partly(hook())),
        (vec![], "alone", Blocked::No),
        (vec![json!({"engaged": false, "stage": "split"})], "unknown", Blocked::Partly(hook())),
        (vec![json!({"engaged": false, "stage": "resting"})], "unknown", Blocked::Yes(hook())),
        (vec![json!({"state": "refused"})], "unknown", Blocked::Yes(hook())),
        (vec![observed.clone()], "unknown", Blocked::Yes(hook())),
        (vec![observed.clone(), json!({"harmless": true})], "unknown", Blocked::Partly(hook())),
        (
            vec![observed.clone(), json!({"failOpen": ["check.example.com"]})],
            "unknown",
            Blocked::No,
        ),
    ] {
        let mut status = healthy(&["hook"]);
        fail(&mut status, 0, "timed out");
        status["cluster"]["apiserver"] =
            json!([{"route": status["routes"][0]["name"], "state": view}]);
        let protection = status["cluster"]["protection"][0].as_object_mut().unwrap();
        protection.extend(changes.iter().flat_map(|change| change.as_object().unwrap().clone()));
        assert_eq!(running(&status).overview().blocked, expected, "{changes:?} {view}");
    }
}

#[test]
fn a_ring_is_a_risk_until_all_of_its_members_are_down() {
    let overviews = [0, 1, 2].map(|down| running(&ring(down)).overview());
    assert!(matches!(
        overviews.each_ref().map(|overview| &overview.blocked),
        [Blocked::No, Blocked::Partly(_), Blocked::Yes(_)]
    ));
    assert!(overviews.iter().all(|overview| matches!(overview.cold_start, ColdStart::Blocked(_))));
    assert_eq!(overviews[0].worst(), Some(Severity::Warning));
}

#[test]
fn with_no_guard_running_only_a_complete_check_says_that_nothing_is_blocked() {
    let [complete, partial] = [true, false].map(|is_complete| dead(&[], is_complete).overview());
    assert_eq!((&complete.blocked, &partial.blocked), (&Blocked::No, &Blocked::Unknown));
    assert_eq!(
        (complete.worst(), complete.cold_start),
        (Some(Severity::Error), ColdStart::Unknown)
    );
}

#[test]
fn after_a_rescue_the_cluster_is_no_longer_called_blocked_and_no_rescue_is_suggested() {
    let mut status = ring(2);
    status["cluster"]["protection"][0]["rescued"] = json!(["elsewhere", "kyverno"]);
    assert!(matches!(running(&status).overview().blocked, Blocked::Yes(_)));
    status["cluster"]["protection"][0]["rescued"] = json!(["policy-controller"]);
    for stored in [running(&status), dead(&["rescued"], true)] {
        let screen = screen(&stored);
        assert!(screen.contains("Partly.") && !screen.contains("webhook-guard rescue"), "{screen}");
    }
    assert_eq!(
        dead(&["rescued", "other"], true).overview().blocked,
        Blocked::Yes(["other".into()].into())
    );
}

#[test]
fn it_claims_no_more_than_the_guard_has_looked_at() {
    let route = "hook/validating/check.example.com";
    let protection = |state: &str, lifeline: Value| json!([{"kind": "validating", "configuration": "hook", "state": state, "why": "", "warnings": [], "lifeline": lifeline}]);
    for (key, value, expected) in [
        ("stale", json!(true), "? Blocked now: Not known"),
        ("stale", json!(true), "? Cold start:  Not known"),
        ("excluded", json!(["other"]), "? Cold start:  Nothing that the guard sees"),
        ("unseen", json!(["namespaces"]), "? Cold start:  Nothing that the guard sees"),
        ("discoveryOff", json!(true), "? Cold start:  Nothing that the guard sees"),
        ("apiserver", json!([{"route": route, "state": "failing"}]), "‼ Blocked now: Perhaps"),
        ("protection", protection("pending", Value::Null), "? Cold start:  Not known"),
        ("protection", protection("observed", false.into()), "would stop a cold start"),
    ] {
        let mut status = healthy(&["hook"]);
        status["cluster"][key] = value;
        let screen = screen(&running(&status));
        assert!(screen.contains(expected) && !screen.contains("No problems."), "{key}:\n{screen}");
    }
}
