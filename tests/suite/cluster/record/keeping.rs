//! Neither Helm, a wrong clock nor a second outage takes anything out of the record.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{RECORD, STATUS, items, on, stop};
use crate::shipping::repository;
use crate::support::apiserver::{Cluster, pod};
use crate::support::guard::Setup;
use crate::support::protecting::protected;
use crate::support::valve::Valve;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_for, wait_until};

#[test]
#[ignore = "needs helm and kube-apiserver: run `make test`"]
fn no_helm_operation_on_the_release_changes_it() {
    let (cluster, chart) = (Cluster::start(), repository("charts/webhook-guard"));
    // A chart that made the record itself, as the last release's did.
    let older = cluster.folder.path("older");
    cluster.tool("cp", &["-r", &chart, &older]).success();
    let record = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "webhook-guard-record", "annotations": {"helm.sh/resource-policy": "keep"}}});
    cluster.folder.write("older/templates/record.yaml", record.to_string());
    let helm = |words: &str| {
        let words = words.replace("CHART", &chart).replace("OLDER", &older);
        let words = Vec::from_iter(words.split(' ').chain(["-n", "kube-system"]));
        cluster.tool("helm", &words).success();
    };
    helm("install webhook-guard OLDER");
    cluster.patch(RECORD, &json!({"data": {"record.json": "what got in"}}));
    for words in [
        "upgrade webhook-guard CHART --force-replace --server-side=false",
        "upgrade webhook-guard CHART --force-replace --server-side=false --set replicas=1",
        "rollback webhook-guard 2 --force-replace --server-side=false",
        "upgrade webhook-guard CHART --server-side=true --force-conflicts --take-ownership",
        "uninstall webhook-guard --no-hooks",
        "install webhook-guard CHART --take-ownership",
        "uninstall webhook-guard --no-hooks",
    ] {
        helm(words);
        assert_has(&format!("after `helm {words}`: {}", cluster.stored(RECORD)), &["what got in"]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_replica_whose_clock_is_weeks_off_expires_nothing_and_writes_the_apiservers_time() {
    for days in [-40, 40] {
        let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
        cluster.grant_documented_rbac(&["hook"]);
        cluster.install("hook", &webhook, &on(&["pods"]));
        webhook.inject(Fault::Refused);
        let (valve, shift) =
            (Valve::before(&cluster, "/none"), SignedDuration::from_hours(24 * days));
        valve.shift_clock(shift);
        let record = || -> Value {
            serde_json::from_str(
                cluster.get(RECORD).json()["data"]["record.json"].as_str().unwrap(),
            )
            .unwrap()
        };
        // The second replica would expire what the first wrote, if it went by this machine's clock.
        for name in ["first", "second"] {
            // The real apiserver keeps the real time, so it would refuse a certificate that the guard mints.
            let tls = json!({"cert": "guard.crt", "key": "guard.key", "caBundle": "guard-ca.crt"});
            let mut setup =
                Setup::protecting(&cluster, &["hook"], "standby").with(json!({"tls": tls}));
            setup.args[1] = valve.kubeconfig(&cluster, "guard");
            let guard = setup.start();
            wait_until("it is in the path", || cluster.try_pod("kube-system", "p").is_bypass());
            cluster.create_as_alice("pods", &pod(name));
            cluster.await_recorded(name);
            stop(&guard);
        }
        let record = record();
        assert_has(&record.to_string(), &["\"first\"", "\"second\""]);
        for run in record["runs"].as_array().unwrap() {
            for time in
                [&run["seen"], &run["bypasses"][0]["last"], &run["outages"]["list"][0]["from"]]
            {
                let time: Timestamp = time.as_str().unwrap().parse().unwrap();
                assert_eq!(time.duration_since(Timestamp::now() + shift).as_hours(), 0, "{run}");
            }
        }
        let report = crate::support::guard::run(&[
            "report",
            "--all",
            "--kubeconfig",
            &valve.kubeconfig(&cluster, "admin"),
        ]);
        assert_has(&report.success().stdout, &["kube-system/first", "kube-system/second"]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_cause_is_kept_whether_or_not_the_webhook_recovers_in_between() {
    let (cluster, mut webhook, guard) = protected("standby", &on(&["pods"]));
    let await_outages = |count| {
        wait_for(&format!("the report has {count} outages"), || {
            let outages = cluster.report(&[])["outages"].as_array().unwrap().clone();
            (outages.len() == count).then_some(outages)
        })
    };
    wait_until("there is a record", || cluster.get(RECORD).is_ok());
    webhook.inject(Fault::RegeneratedCa);
    await_outages(1);
    webhook.cure();
    guard.await_health(true);
    webhook.inject(Fault::Refused);
    await_outages(2);
    webhook.cure();
    webhook.inject(Fault::Http500);
    wait_until("requests show the third", || {
        cluster.try_pod("kube-system", "p");
        !items(&cluster.report(&[]), "outages", "reason", "status").is_empty()
    });
    for (outage, cause) in await_outages(3).iter().zip(["unknown authority", "refused", "HTTP 500"])
    {
        assert_has(outage["why"].as_str().unwrap(), &[cause]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn what_was_made_under_a_rescue_or_a_dead_guard_is_rechecked_and_counted() {
    for has_guard in [false, true] {
        let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
        cluster.install("hook", &webhook, &on(&["pods", "podtemplates", "secrets"]));
        if has_guard {
            let guard = cluster.default_guard().start();
            guard.await_state("protected");
            stop(&guard);
        }
        cluster.await_admission();
        webhook.inject(Fault::Refused);
        if !has_guard {
            cluster.run("admin", &["rescue", "hook"]).success();
        }
        let create = |resource: &str, object: &Value| {
            let controller = Some((crate::support::protecting::REPLICA_SET_CONTROLLER, &[][..]));
            cluster.request(
                controller,
                "POST",
                &format!("/api/v1/namespaces/kube-system/{resource}"),
                object,
            )
        };
        ["deny-privileged", "mutate-me", "fine"]
            .iter()
            .for_each(|it| drop(create("pods", &pod(it)).ok()));
        // The lifeline has only pods.
        let template = json!({"metadata": {"name": "deny-template"}, "template": pod("p")});
        assert_eq!(create("podtemplates", &template).is_ok(), !has_guard);
        let made = if has_guard { 3 } else { 4 };
        let totals = |flags: &[&str]| {
            let totals = &cluster.report(flags)["totals"];
            ["denied", "mutated", "allowed", "notKnown"].map(|key| totals[key].as_u64().unwrap())
        };
        assert_eq!([totals(&[]), totals(&["--recheck"])], [[0, 0, 0, made]; 2]);

        webhook.cure();
        if !has_guard {
            cluster.run("admin", &["rescue", "hook", "--undo"]).success();
        }
        cluster.await_admission();
        assert_eq!(totals(&["--recheck"]), [made - 2, 1, 1, 0]);
        let text = crate::cluster::doctor::flowed(
            &cluster.run("admin", &["report", "--recheck", "--all"]).success().stdout,
        );
        assert_has(
            &text,
            &["denied: the policy says no", "Did not list Secrets", "and so not checked"],
        );
        let events =
            cluster.get("/api/v1/namespaces/kube-system/events?fieldSelector=reason=BypassDenied");
        assert_has(&events.text(), &["deny-privileged"]);
        assert!(!(events.text() + &cluster.stored(RECORD)).contains("the policy says no"));
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_uninstall_leaves_a_gap_only_if_the_guard_was_dead_before_it() {
    for is_dead in [false, true] {
        let (cluster, _webhook, guard) = protected("standby", &on(&["pods"]));
        wait_until("both are stored", || {
            cluster.get(RECORD).is_ok() && cluster.get(STATUS).is_ok()
        });
        if is_dead {
            guard.process.signal("KILL");
        }
        cluster.run("admin", &["release", "--all"]).success();
        // An uninstall takes the guard's rights away, so it makes no write as it stops.
        drop(guard);

        let expected = if is_dead { &["guard-down", "replica-lost"][..] } else { &[] };
        let record = cluster.stored(RECORD);
        assert_eq!(record.contains(r#"\"ended\":true"#), !is_dead, "{record}");
        wait_until("the report has just these gaps", || {
            let gaps = cluster.report(&[])["gaps"].as_array().unwrap().clone();
            let kinds = gaps.iter().map(|gap| gap["kind"].as_str().unwrap());
            kinds.filter(|kind| *kind != "before-record").sorted().eq(expected.iter().copied())
        });
    }
}
