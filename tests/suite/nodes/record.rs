//! A person makes a privileged pod during an outage, and then both replicas go.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::lab::{GMSA, Lab, Vendor, pod, scenario};
use crate::shipping::run;
use crate::support::guard::BINARY;
use crate::support::webhook::Fault;
use crate::support::{assert_has, flowed};

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn the_report_has_all_that_got_in_although_one_replica_was_killed_and_the_other_replaced() {
    scenario(|lab| {
        let mut vendor = Vendor::working(lab, &Vendor::rules(&["pods", "configmaps"]));
        lab.join(2);
        lab.await_schedulable(2);
        let (before, values) =
            (lab.configurations(), format!("protect[0].name={GMSA},protect[0].mode=split"));
        lab.helm("install", &["--set", &values]);
        lab.await_protected();
        vendor.break_with(lab, Fault::Refused);

        let mut privileged = pod("debug");
        privileged["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
        let maps = (0..120).map(|n| json!({"kind": "ConfigMap", "metadata": {"name": format!("map-{n}")}, "data": {"key": "SECRET-BODY"}}));
        privileged["kind"] = "Pod".into();
        let mut items = Vec::from_iter(maps.chain([privileged]));
        items.iter_mut().for_each(|it| it["apiVersion"] = "v1".into());
        let file = lab.write(
            "night.json",
            json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        );
        lab.kubectl(&format!(
            "--as alice --as-group system:masters -n kube-system create --validate=false -f {file}"
        ));
        let by_alice = || {
            let report: Value =
                serde_json::from_str(&run(BINARY, &["report", "-o", "json"])).unwrap();
            let own =
                report["bypasses"].as_array().unwrap().iter().filter(|it| it["user"] == "alice");
            BTreeSet::from_iter(own.map(|it| (it["name"].to_string(), it["route"].to_string())))
                .len()
        };
        lab.wait("the record has each object, past both configurations", || by_alice() == 2 * 121);

        // A new rule reaches the running pods.
        let old = uids(lab);
        lab.helm(
            "upgrade",
            &["--set", &values, "--set", "critical.rules[0].namespaces={longhorn}"],
        );
        lab.wait("the rule is in force", || {
            lab.configurations().iter().any(|it| it.to_string().contains("longhorn"))
        });
        assert_eq!(uids(lab), old);

        run("sh", &["-c", &format!("kill -KILL {}", lab.guard_processes()[0])]);
        lab.kubectl("-n kube-system rollout restart deployment/webhook-guard");
        lab.wait("every old pod is gone", || uids(lab).is_disjoint(&old));
        lab.await_protected();
        vendor.webhook.cure();
        vendor.webhook.answer(|seen| {
            if seen.review()["request"]["object"]["spec"]["containers"][0]["securityContext"]["privileged"] == true { seen.deny("no privileged pods") } else { seen.allow() }
        });
        lab.wait("the webhook is back, and the killed replica is missed", || {
            lab.try_pod("shop", "good").is_ok()
                && !lab.try_pod("kube-system", "good").is_bypass()
                && run(BINARY, &["report", "-o", "json"]).contains("replica-lost")
        });
        lab.await_text(&["running", "CREATE pods kube-system/debug", "alice"], || {
            lab.run("status --cluster --verbose", 0)
        });

        let first_screen = lab.run("report --recheck", 0);
        assert_has(
            &first_screen,
            &["pods/debug in kube-system was created by alice", "deny it: no privileged pods"],
        );
        let report = run(BINARY, &["report", "--all"]);
        assert_has(&flowed(&report), &["its last seconds may be missing"]);
        let described = lab.kubectl("-n kube-system describe pod debug");
        assert!(
            described.contains("BypassDenied") && !described.contains("no privileged pods"),
            "{described}"
        );
        assert!(
            !(report
                + &lab.kubectl(
                    "-n kube-system get configmap webhook-guard-record webhook-guard-status -o json"
                ))
                .contains("SECRET-BODY")
        );

        lab.uninstall(&[]);
        lab.wait("the guard's pods are gone", || lab.guard_pods().is_empty());
        lab.assert_only_the_record_is_left(&before);
        assert_eq!(by_alice(), 2 * 121);
    });
}

fn uids(lab: &Lab) -> BTreeSet<String> {
    lab.guard_pods().iter().map(|pod| pod["metadata"]["uid"].to_string()).collect()
}
