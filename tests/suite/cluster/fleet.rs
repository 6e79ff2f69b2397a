//! `doctor`, `drill`, `status` and `report` over several contexts.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, everything};
use crate::support::guard::run;
use crate::support::protecting::protected;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_for};

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn each_cluster_gets_its_own_result_and_one_that_hangs_holds_up_no_other() {
    let (clean, stuck, mut webhook) = (Cluster::start(), Cluster::start(), Webhook::start());
    stuck.install("hook", &webhook, &everything());
    webhook.inject(Fault::Refused);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let all = [
        ("away", silent.local_addr().unwrap(), &clean),
        ("clean", clean.address, &clean),
        ("stuck", stuck.address, &stuck),
    ];
    let clusters = all.map(|(name, address, it)| json!({"name": name, "cluster": {"server": format!("https://{address}"), "certificate-authority-data": it.ca.base64()}}));
    let contexts =
        all.map(|(name, ..)| json!({"name": name, "context": {"cluster": name, "user": "u"}}));
    let config = json!({"clusters": clusters, "contexts": contexts, "users": [{"name": "u", "user": {"token": "admin"}}]});
    let config = clean.folder.write("fleet", config.to_string());
    let guard =
        |words: &str| run(&Vec::from_iter(words.split(' ').chain(["--kubeconfig", &config])));

    let whole = guard("doctor --all-contexts")
        .failure(&["3 of 3 clusters done", "1 of 3 clusters could not be checked: away"]);
    assert_has(&whole.stdout, &["rescue hook --kubeconfig", "--context stuck"]);
    let summary = whole.stdout.split("CONTEXT").nth(1).unwrap().lines().skip(1);
    let summary =
        Vec::from_iter(summary.map(|it| Vec::from_iter(it.split_whitespace().take(2)).join(" ")));
    assert_eq!(summary, ["× stuck", "? away", "√ clean"]);

    let drilled = guard("drill --all-contexts");
    assert!(drilled.stdout.find("=== clean") < drilled.stdout.find("=== away"), "{drilled:?}");
    for (command, field) in [("doctor", "findings"), ("drill", "stuck")] {
        let two = guard(&format!("{command} --context clean --context stuck -o json"));
        let fleet: Value = serde_json::from_str(&two.stdout).unwrap();
        assert_eq!((two.code, &fleet["exitCode"]), (1, &json!(1)), "{two:?}");
        let has_any = |at: usize| fleet["clusters"][at]["result"][field][0].is_object();
        assert_eq!([0, 1].map(has_any), [false, true], "{fleet}");
    }
    guard("doctor --context clean --context stuck --fail-on never").success();
    guard("rescue hook --context clean --context stuck").failure(&["give --context once"]);
    guard("drill --all-contexts -o dot").failure(&["draws one cluster"]);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn status_and_report_show_200_clusters_on_one_screen_with_the_worst_first() {
    let (fine, _webhook, _guard) = protected("standby", &json!({}));
    let (broken, mut webhook, _its_guard) = protected("split", &json!({}));
    webhook.inject(Fault::Refused);
    assert!(broken.create_pod("kube-system", "unjudged").is_bypass());
    let clusters = [("fine", &fine), ("broken", &broken)].map(|(name, cluster)| {
        json!({"name": name, "cluster": {"server": format!("https://{}", cluster.address), "certificate-authority-data": cluster.ca.base64()}})
    });
    let context = |index: usize| {
        let cluster = if index % 70 == 50 { "broken" } else { "fine" };
        json!({"name": format!("c{index}"), "context": {"cluster": cluster, "user": "u"}})
    };
    let contexts = Vec::from_iter((0..200).map(context));
    let config = json!({"clusters": clusters, "contexts": contexts, "users": [{"name": "u", "user": {"token": "admin"}}]});
    let config = fine.folder.write("fleet", config.to_string());
    let guard =
        |words: &str| run(&Vec::from_iter(words.split(' ').chain(["--kubeconfig", &config])));

    for (command, mark) in [("status", '×'), ("report", '‼')] {
        let two = wait_for("both have stored their news", || {
            let two =
                guard(&format!("{command} --context c0 --context c50 --fail-on warning -o json"));
            let two: Value = serde_json::from_str(&two.stdout).unwrap();
            ([0, 1].map(|index| two["clusters"][index]["exitCode"].clone()) == [0, 1])
                .then_some(two)
        });
        assert_eq!(two["exitCode"], 1);
        let all = guard(&format!("{command} --all-contexts")).success();
        let rows = all.stdout.lines().skip_while(|line| !line.contains("CONTEXT")).skip(1);
        let rows = rows.map(|row| Vec::from_iter(row.split_whitespace().take(2)).join(" "));
        let expected =
            [format!("{mark} c50"), format!("{mark} c120"), format!("{mark} c190"), "√ c0".into()];
        assert_eq!(Vec::from_iter(rows.take(4)), expected, "{all:?}");
        assert!(all.stdout.lines().count() <= 40, "{all:?}");
        assert_has(&all.stdout, &["200 clusters: 3 with", "--context c50"]);
        assert_has(&all.stderr, &["200 of 200 clusters done"]);
    }
    let markdown = guard("report --context c0 --context c50 -o markdown").success().stdout;
    assert_has(&markdown, &["| c50 | ", ", in c50"]);
}
