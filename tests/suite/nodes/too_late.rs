//! The cluster is stuck before any guard is installed.

use std::process::Command;
use std::time::{Duration, Instant};

use super::lab::{GMSA, Lab, Vendor, scenario};
use crate::shipping::{repository, run};
use crate::support::apiserver::everything;
use crate::support::assert_has;
use crate::support::guard::BINARY;
use crate::support::webhook::Fault;

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn rescue_frees_the_node_and_the_chart_takes_over() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        let before = lab.configurations();
        vendor.break_with(lab, Fault::RegeneratedCa);
        lab.join(2);
        lab.wait("the webhook has refused the CNI's pod ten times", || refusals(lab) >= 10);
        lab.await_text(&["cni plugin not initialized"], || lab.readiness(2).to_string());
        assert_eq!(lab.readiness(2)["status"], "False");

        let rescued = Instant::now();
        assert_has(&run(BINARY, &["rescue", GMSA]), &["woke daemonset/cni-agent"]);
        lab.await_ready(2);
        lab.note(&format!("the rescue took {:.1?}", rescued.elapsed()));
        assert!(rescued.elapsed() < Duration::from_secs(30));
        lab.assert_tenants_are_refused();

        lab.helm("install", &["--set", &format!("protect[0].name={GMSA}")]);
        await_takeover(lab);
        lab.uninstall(&[]);
        lab.assert_only_the_record_is_left(&before);
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn past_a_webhook_on_everything_helm_needs_the_administrators_rule() {
    scenario(|lab| {
        let mut vendor = Vendor::working(lab, &everything());
        let before = lab.configurations();
        vendor.break_with(lab, Fault::Refused);
        let rule = repository("docs/examples/administrators.yaml");
        let is_rbac_writable = || {
            let words = "create clusterrole probe --verb get --resource pods --dry-run=server";
            Command::new("kubectl").args(words.split(' ')).output().unwrap().status.success()
        };
        run(BINARY, &["rescue", GMSA]);
        assert!(!is_rbac_writable());
        run(BINARY, &["rescue", GMSA, "--config", &rule]);
        lab.wait("an administrator can write RBAC", is_rbac_writable);

        lab.helm("install", &["--set", &format!("protect[0].name={GMSA}"), "--values", &rule]);
        await_takeover(lab);
        lab.helm(
            "upgrade",
            &["--reuse-values", "--set", "disengageAfter=5m", "--server-side=false"],
        );
        // Helm's own writes need a condition that outlasts the guard, which only `rescue` writes.
        run(BINARY, &["release", "--all"]);
        run(BINARY, &["rescue", GMSA, "--config", &rule]);
        lab.uninstall(&["--no-hooks"]);
        lab.wait("the guards have stopped", || lab.guard_processes().is_empty());
        run(BINARY, &["release", "--all"]);
        lab.assert_only_the_record_is_left(&before);
    });
}

fn await_takeover(lab: &Lab) {
    lab.await_protected();
    lab.await_bypass();
    lab.assert_tenants_are_refused();
}

fn refusals(lab: &Lab) -> u64 {
    let events =
        lab.list("/api/v1/namespaces/kube-system/events?fieldSelector=reason=FailedCreate");
    let ours = events.iter().filter(|event| event["message"].as_str().unwrap().contains("x509"));
    ours.map(|event| event["count"].as_u64().unwrap()).sum()
}
