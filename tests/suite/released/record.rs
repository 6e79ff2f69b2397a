//! The record of outages, bypasses and rescues, and a twin that standby had engaged.

use serde_json::{Value, json};

use super::stored::{configurations, restore};
use super::{capture, releases};
use crate::support::apiserver::{Cluster, VALIDATING, entry};
use crate::support::guard::Setup;
use crate::support::pki::{Ca, base64};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{under_traffic, wait_until};

const RECORD: &str = "/api/v1/namespaces/kube-system/configmaps/webhook-guard-record";
const SECRET: &str = "/api/v1/namespaces/kube-system/secrets/webhook-guard-ca";
const DECADE: &str = "87600h";

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_upgrade_in_an_outage_refuses_no_critical_request_and_keeps_the_record() {
    if std::env::var("CAPTURE").is_ok() {
        capture_an_outage();
    }
    // The first release kept no record.
    let releases =
        Vec::from_iter(releases().into_iter().filter(|release| !release.ends_with("164ce1d")));
    assert!(!releases.is_empty());
    for release in releases {
        let read = |file| std::fs::read_to_string(release.join(file)).unwrap();
        assert_opens(&read("outage.json"), &serde_json::from_str(&read("report.json")).unwrap());
    }
}

fn guard_setup(cluster: &Cluster) -> Setup {
    cluster.grant_documented_rbac(&["hook"]);
    Setup::protecting(cluster, &["hook"], "standby")
        .with(json!({"cluster": {"disengageAfter": "1s", "record": {"retention": DECADE}}}))
}

fn capture_an_outage() {
    let cluster = Cluster::start();
    let mut webhook = Webhook::start();
    for name in ["hook", "rescued"] {
        let config = webhook.client_config(&format!("/{name}"));
        cluster.configure(VALIDATING, name, &[entry(&format!("{name}.a.b"), config, json!({}))]);
    }
    let guard = guard_setup(&cluster).start();
    guard.await_state("protected");
    cluster.run("admin", &["rescue", "rescued", "--also", "shop"]).success();
    let bypass = |name| {
        wait_until("it has engaged", || cluster.try_pod("kube-system", "try").is_bypass());
        assert!(cluster.create_pod("kube-system", name).is_bypass());
    };
    webhook.inject(Fault::Refused);
    bypass("deny-later");
    webhook.cure();
    wait_until("it is denied", || cluster.report(&[]).to_string().contains("\"denied\""));
    webhook.inject(Fault::Refused);
    bypass("pending");
    wait_until("it is recorded", || cluster.report(&[]).to_string().contains("\"pending\""));
    let address = guard.listen.to_string();
    drop(guard);

    let secret = cluster.get(SECRET).json();
    let mut objects = configurations(&cluster);
    objects.extend([secret.clone(), cluster.get(RECORD).json()]);
    for object in &mut objects {
        object["metadata"].as_object_mut().unwrap().remove("resourceVersion");
    }
    let text = serde_json::to_string_pretty(&objects)
        .unwrap()
        .replace(&address, "GUARD-ADDRESS")
        .replace(&webhook.address.to_string(), "WEBHOOK-ADDRESS")
        .replace(secret["data"]["ca.crt"].as_str().unwrap(), "GUARD-CA")
        .replace(secret["data"]["ca.key"].as_str().unwrap(), "GUARD-KEY")
        .replace(&webhook.ca.base64(), "WEBHOOK-CA");
    capture("outage.json", &(text + "\n"));
    let report = serde_json::to_string_pretty(&cluster.report(&[])).unwrap();
    capture("report.json", &(report + "\n"));
}

fn assert_opens(objects: &str, reported: &Value) {
    let cluster = Cluster::start();
    let mut webhook = Webhook::start();
    let ca = Ca::new("stored-ca");
    let setup = guard_setup(&cluster);
    let objects = objects
        .replace("GUARD-ADDRESS", &setup.listen.to_string())
        .replace("WEBHOOK-ADDRESS", &webhook.address.to_string())
        .replace("WEBHOOK-CA", &webhook.ca.base64())
        .replace("GUARD-CA", &ca.base64())
        .replace("GUARD-KEY", &base64(&ca.0.key_pem));
    webhook.inject(Fault::Refused);
    restore(&cluster, &objects);
    cluster.await_admission();

    let mut guard = None;
    let critical_passes = || drop(cluster.try_pod("kube-system", "cni").ok());
    under_traffic(critical_passes, || {
        guard = Some(setup.start());
        wait_until("the guard serves the twin", || cluster.try_pod("kube-system", "p").is_bypass());
        webhook.cure();
        wait_until("it has stepped back", || {
            guard.as_ref().unwrap().metric("engaged", &[]) == Some(0.0)
        });
    });

    let report = cluster.report(&["--since", DECADE]);
    let holds = |list: &str, keys: &[&str]| {
        let items = |report: &Value| {
            let all = report[list].as_array().unwrap().iter();
            Vec::from_iter(
                all.map(|item| Value::from_iter(keys.iter().map(|key| item[key].clone()))),
            )
        };
        let before = items(reported);
        let now = items(&report);
        assert!(
            !before.is_empty() && before.iter().all(|item| now.contains(item)),
            "{list}: {now:?}"
        );
    };
    holds("bypasses", &["route", "name", "user", "first"]);
    holds("outages", &["webhook", "from"]);
    let rescue = |report: &Value| {
        let mut gaps = report["gaps"].as_array().unwrap().iter();
        gaps.find(|gap| gap["kind"] == "rescue").unwrap()["from"].clone()
    };
    assert_eq!(rescue(&report), rescue(reported));
    assert!(report.to_string().contains("\"denied\""));
}
