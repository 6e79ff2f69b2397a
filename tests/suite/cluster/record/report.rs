//! `report`, the morning after.

use serde_json::{Value, json};

use super::{CONFIG_MAPS, RECORD, STATUS, config_map, items, on, replica, stop};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::protecting::protected;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, flowed, wait_for, wait_until};

fn recheck_of(report: &Value, name: &str, phase: &str) -> Value {
    let own = items(report, "bypasses", "name", name).into_iter();
    own.filter(|it| it["route"].as_str().unwrap().contains(phase) && it["dryRun"] == false)
        .map(|it| it["recheck"].clone())
        .next()
        .unwrap()
}

fn events(cluster: &Cluster, reason: &str) -> Vec<Value> {
    let path = format!("/api/v1/namespaces/kube-system/events?fieldSelector=reason={reason}");
    cluster.get(&path).ok().json()["items"].as_array().unwrap().clone()
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn what_got_in_outlives_a_killed_and_a_replaced_replica_and_is_rechecked_from_the_live_objects() {
    let (cluster, mut webhook, first) = protected("split", &on(&["pods", "configmaps", "secrets"]));
    webhook.inject(Fault::Refused);
    cluster.create_as_alice("pods", &pod("deny-privileged"));
    (0..60).for_each(|n| cluster.create_as_alice("configmaps", &config_map(&format!("map-{n}"))));
    cluster.await_recorded("map-59");
    let second = replica(&cluster, &first, "second").start();
    first.process.signal("KILL");
    wait_until("the second replica is called", || {
        cluster.try_pod("kube-system", "probe").is_bypass()
    });
    (60..120).for_each(|n| cluster.create_as_alice("configmaps", &config_map(&format!("map-{n}"))));
    let mut generated = pod("");
    generated["metadata"] = json!({"generateName": "mutate-"});
    cluster.create_as_alice("pods", &generated);
    cluster.create_as_alice(
        "secrets",
        &json!({"metadata": {"name": "token"}, "stringData": {"key": "SECRET-BODY"}}),
    );
    cluster.create_as_alice("configmaps", &config_map("gone"));
    cluster.delete(&format!("{CONFIG_MAPS}/gone"));
    stop(&second);
    let third = replica(&cluster, &first, "third").start();

    let report = wait_for("the killed replica is missed", || {
        Some(cluster.report(&[])).filter(|it| !items(it, "gaps", "kind", "replica-lost").is_empty())
    });
    for name in (0..120).map(|n| format!("map-{n}")).chain(["deny-privileged".into()]) {
        let users = Vec::from_iter(
            items(&report, "bypasses", "name", &name).iter().map(|it| it["user"].clone()),
        );
        assert_eq!(
            users,
            ["alice", "alice"],
            "{name}, past the mutating and the validating webhook"
        );
    }
    assert_eq!((&report["dropped"], &report["outages"][0]["webhook"]), (&json!(0), &json!("hook")));
    assert_eq!(recheck_of(&report, "deny-privileged", "validating")["result"], "unknown");
    assert_eq!(
        first.lines("\"user\":\"alice\"").len() + second.lines("\"user\":\"alice\"").len(),
        2 * 124
    );
    wait_until("the lost rechecks are counted", || {
        third.metric("rechecks_lost", &[]) > Some(240.0)
    });

    let early = cluster.run("admin", &["report", "--recheck"]).success();
    assert_has(&early.stderr, &["was not rechecked, since a webhook is still failing"]);
    webhook.cure();
    third.await_health(true);
    wait_until("the webhook is asked", || cluster.try_pod("kube-system", "deny").is_denial());
    let printed = cluster.run("admin", &["report", "--recheck"]).success().stdout;
    assert!(printed.lines().count() <= 40, "{printed}");
    assert_has(
        &flowed(&printed),
        &[
            "2 objects need a person",
            "hook would deny it: the policy says no",
            "kubectl -n kube-system delete pods/deny-privileged --kubeconfig",
            "kubectl -n kube-system delete pods/mutate-",
            "no connection",
            "does not prove",
        ],
    );
    let all = cluster.run("admin", &["report", "--all"]).success().stdout;
    assert_has(&flowed(&all), &["Outage of hook", "last seconds may be missing", "map-119"]);
    assert_eq!(cluster.run("admin", &["report", "--fail-on", "error"]).code, 1);
    let report = cluster.report(&[]);
    for (name, phase, result) in [
        ("deny-privileged", "validating", "denied"),
        ("mutate-*", "mutating", "mutated"),
        ("map-7", "mutating", "allowed"),
        ("map-77", "validating", "allowed"),
        ("gone", "validating", "unknown"),
        ("token", "validating", "unknown"),
    ] {
        assert_eq!(recheck_of(&report, name, phase)["result"], result, "{name}");
    }
    let denied = cluster.get("/api/v1/namespaces/kube-system/pods/deny-privileged").ok().json();
    assert_eq!(
        events(&cluster, "BypassDenied")[0]["involvedObject"]["uid"],
        denied["metadata"]["uid"]
    );
    assert_eq!(events(&cluster, "BypassMutated").len(), 1);
    assert!(
        webhook
            .seen()
            .iter()
            .filter(|it| it.name().starts_with("map-"))
            .all(|it| it.review()["request"]["dryRun"] == true)
    );

    cluster.delete("/api/v1/namespaces/kube-system/pods/deny-privileged");
    let after = cluster.run("admin", &["report", "--fail-on", "error"]).success().stdout;
    assert!(
        after.contains("1 object needs a person") && !after.contains("deny-privileged"),
        "{after}"
    );

    let logs = [&first, &second, &third].map(|it| it.process.log()).concat();
    let all = [printed, report.to_string(), cluster.stored(RECORD), cluster.stored(STATUS), logs]
        .concat();
    assert!(!all.contains("SECRET-BODY") && !all.contains("U0VDUkVULUJPRFk"));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_guards_own_recheck_raises_an_event_and_its_text_stays_text_in_every_form() {
    let (cluster, mut webhook, guard) = protected("split", &on(&["pods"]));
    webhook.inject(Fault::Refused);
    let path = "/api/v1/namespaces/kube-system/pods";
    assert!(cluster.request(Some(("<b>eve</b>|*x*", &[])), "POST", path, &pod("bad")).is_bypass());
    webhook.cure();
    webhook.answer(|seen| seen.deny("\u{1b}[2J\n# no | [a](https://example.com) `b` <img>"));
    let event = wait_for("the pod has an Event", || {
        events(&cluster, "BypassDenied")
            .into_iter()
            .find(|it| it["involvedObject"]["uid"].is_string())
    });
    assert_eq!(
        (&event["involvedObject"]["name"], &event["type"]),
        (&json!("bad"), &json!("Warning"))
    );
    wait_until("the record has the verdict", || cluster.stored(RECORD).contains("denied"));

    let [text, markdown] = ["text", "markdown"].map(|format| {
        cluster.run("admin", &["report", "--recheck", "--all", "-o", format]).success().stdout
    });
    assert_has(&flowed(&text), &["<b>eve</b>|*x*", r"\u{1b}[2J\n# no"]);
    assert_has(
        &markdown,
        &[r"| \<b\>eve\</b\>\|\*x\* |", r"\# no \| \[a\](https\://example.com) \`b\` \<img\> |"],
    );
    assert!(![text, markdown, event.to_string(), guard.traces()].concat().contains('\u{1b}'));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_rescue_and_a_dead_guard_are_named_with_the_critical_objects_made_meanwhile() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.run("admin", &["report"]).failure(&["there is no record", "--guard"]);
    cluster.install("hook", &webhook, &on(&["pods", "configmaps"]));
    webhook.inject(Fault::Refused);
    cluster.run("admin", &["rescue", "hook"]).success();
    cluster.create_pod("kube-system", "unchecked").ok();
    webhook.cure();
    cluster.create_pod("shop", "tenant").ok();
    let names = |gap: &Value| {
        Vec::from_iter(gap["objects"].as_array().unwrap().iter().map(|it| it["name"].clone()))
    };
    let report = cluster.report(&[]);
    let gap = items(&report, "gaps", "kind", "rescue")[0];
    assert!(
        gap["to"].is_null()
            && names(gap).contains(&json!("unchecked"))
            && !names(gap).contains(&json!("tenant"))
    );

    let printed = flowed(&cluster.run("admin", &["report"]).success().stdout);
    assert_has(
        &printed,
        &["rescue of hook by admin", "still in place", "webhook-guard rescue --undo hook"],
    );

    // A guard that takes the twin over ends the rescue.
    cluster.grant_documented_rbac(&["hook"]);
    let guard = crate::support::guard::Setup::protecting(&cluster, &["hook"], "split").start();
    guard.await_state("protected");
    wait_until("the rescue has an end", || {
        items(&cluster.report(&[]), "gaps", "kind", "rescue")[0]["to"].is_string()
    });
    wait_until("its status is stored", || cluster.get(STATUS).is_ok());
    stop(&guard);
    cluster.create_pod("kube-system", "deny-later").ok();
    let report = cluster.report(&[]);
    assert!(names(items(&report, "gaps", "kind", "guard-down")[0]).contains(&json!("deny-later")));

    cluster.run("admin", &["rescue", "hook"]).success();
    let said = cluster.run("admin", &["release", "--all"]).success().stdout;
    assert_has(
        &said,
        &[
            "kept configmap/webhook-guard-record in kube-system",
            "deleted configmap/webhook-guard-status",
        ],
    );
    assert!(
        items(&cluster.report(&[]), "gaps", "kind", "rescue").iter().all(|it| it["to"].is_string())
    );
    assert_has(
        &cluster
            .run("admin", &["release", "--all", "--delete-record", "--dry-run"])
            .success()
            .stdout,
        &["would delete configmap/webhook-guard-record"],
    );
    assert!(cluster.get(RECORD).is_ok());
    cluster.run("admin", &["release", "--all", "--delete-record"]).success();
    assert_eq!((cluster.get(RECORD).status, cluster.get(STATUS).status), (404, 404));
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_dry_run_that_the_webhook_never_saw_is_not_called_allowed() {
    let (cluster, mut webhook, guard) = protected("split", &on(&["pods"]));
    webhook.inject(Fault::Refused);
    cluster.create_as_alice("pods", &pod("deny-privileged"));
    stop(&guard);
    webhook.cure();
    let why = || {
        recheck_of(&cluster.report(&["--recheck"]), "deny-privileged", "validating")["detail"]
            .to_string()
    };
    assert_has(&why(), &["no guard serves its fail-open copy"]);

    cluster.run("admin", &["release", "--all"]).success();
    [MUTATING, VALIDATING].iter().for_each(|kind| cluster.delete(&format!("{kind}/hook")));
    cluster.await_admission();
    assert_has(&why(), &["not among the cluster's configurations"]);

    cluster.configure(
        VALIDATING,
        "other",
        &[entry("other.example.com", webhook.client_config("/validate"), json!({}))],
    );
    cluster.await_admission();
    assert_has(&why(), &["another webhook, other.example.com"]);
    cluster.delete(&format!("{VALIDATING}/other"));

    let dead = json!({"url": "https://127.0.0.1:1"});
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("hook.example.com", dead, json!({"failurePolicy": "Ignore"}))],
    );
    cluster.await_admission();
    assert_has(&why(), &["fails open"]);

    let exempt = json!({"matchLabels": {"checked": "yes"}});
    for (more, reason) in [
        (json!({"objectSelector": exempt}), "its labels now exempt it"),
        (json!({"namespaceSelector": exempt}), "its namespace is now exempt"),
        (json!({"matchConditions": [{"name": "never", "expression": "false"}]}), "matchConditions"),
    ] {
        cluster.delete(&format!("{VALIDATING}/hook"));
        cluster.configure(
            VALIDATING,
            "hook",
            &[entry("hook.example.com", webhook.client_config("/validate"), more)],
        );
        cluster.await_admission();
        assert_has(&why(), &[reason]);
    }
    // The record has whole seconds, and allows for clocks that differ.
    let path = "/api/v1/namespaces/kube-system/pods/deny-privileged";
    wait_until("another pod under that name is not taken for it", || {
        cluster.delete(path);
        cluster.create_pod("kube-system", "deny-privileged").ok();
        why().contains("no longer exists")
    });
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn objects_that_the_apiserver_completes_are_rechecked_and_not_taken_for_mutated() {
    let rule = json!({"apiGroups": ["", "apps", "batch"], "apiVersions": ["v1"], "resources": ["*"], "operations": ["CREATE", "UPDATE"]});
    let (cluster, mut webhook, guard) = protected("split", &json!({"rules": [rule]}));
    webhook.inject(Fault::Refused);
    let mut spread = pod("plain");
    spread["metadata"]["labels"] = json!({"app": "a"});
    let term = json!({"topologyKey": "zone", "labelSelector": {}, "matchLabelKeys": ["app"]});
    spread["spec"]["affinity"] =
        json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    cluster.create_as_alice("pods", &spread);
    for words in [
        "create job plain --image i",
        "create deployment plain --image i",
        "create service nodeport plain --tcp 80",
        "label deployment plain changed=yes",
    ] {
        cluster
            .tool("kubectl", &Vec::from_iter(words.split(' ').chain(["-n", "kube-system"])))
            .success();
    }
    stop(&guard);
    webhook.cure();
    cluster.run("admin", &["release", "--all"]).success();
    let report = cluster.report(&["--recheck"]);
    let own = items(&report, "bypasses", "name", "plain");
    assert_eq!(own.len(), 10);
    own.iter().for_each(|it| assert_eq!(it["recheck"]["result"], "allowed", "{it}"));
}
