//! A dead webhook on every write of everything. It is the longest scenario, so its name sorts early.

use serde_json::{Value, json};

use super::lab::{GMSA, Lab, Vendor, pod, scenario};
use crate::shipping::run;
use crate::support::apiserver::everything;
use crate::support::webhook::Fault;

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn the_cluster_carries_on_with_the_guard_working_hung_and_dead() {
    scenario(|lab| {
        let mut vendor = Vendor::working(lab, &everything());
        lab.helm(
            "install",
            &[
                "--set",
                &format!("protect[0].name={GMSA},protect[0].mode=split,placement=controlPlane"),
            ],
        );
        // The kubelet would restart a hung guard, and cut the test short.
        let probe = "/spec/template/spec/containers/0/livenessProbe";
        patch_guard(lab, &json!({"op": "remove", "path": probe}));
        lab.kubectl("-n kube-system rollout status daemonset/webhook-guard --timeout 5m");
        lab.wait("the first guard is gone", || lab.guard_pods().len() == 1);
        lab.await_protected();
        for node in 2..=4 {
            lab.create("/api/v1/namespaces/shop/pods", &rival("tenant", node));
            lab.await_running("shop", &format!("tenant-{node}"));
        }
        vendor.break_with(lab, Fault::Refused);

        assert_the_cluster_carries_on(lab, 2);
        lab.await_bypass();

        let guards = lab.guard_processes();
        assert_eq!(guards.len(), 1);
        let signal = |name| run("sh", &["-c", &format!("kill -{name} {}", guards[0])]);
        signal("STOP");
        lab.note("the guard is hung");
        assert_the_cluster_carries_on(lab, 3);
        assert_eq!(lab.guard_processes(), guards);

        signal("CONT");
        let selector = "/spec/template/spec/nodeSelector/nowhere";
        patch_guard(lab, &json!({"op": "add", "path": selector, "value": "true"}));
        lab.wait("the guard is dead", || lab.guard_processes().is_empty());
        assert_the_cluster_carries_on(lab, 4);
    });
}

/// The join comes after the restart, so it also shows that the new controllers work.
fn assert_the_cluster_carries_on(lab: &Lab, node: u8) {
    lab.restart_control_plane();
    let mut critical = rival("critical", node);
    critical["spec"]["priorityClassName"] = "system-cluster-critical".into();
    lab.create("/api/v1/namespaces/kube-system/pods", &critical);
    lab.join(node);
    lab.await_ready(node);
    lab.await_running("kube-system", &format!("critical-{node}"));
    // The scheduler frees a pod's port once it has stopped. The kubelet deletes it later.
    let tenant = format!("tenant-{node}");
    lab.wait(&format!("{tenant} is deleted"), || {
        lab.list("/api/v1/namespaces/shop/pods").iter().all(|pod| pod["metadata"]["name"] != tenant)
    });
    lab.assert_tenants_are_refused();
}

/// Pods of one round want the same port on node 1, so only one of them fits.
fn rival(role: &str, round: u8) -> Value {
    let mut pod = pod(&format!("{role}-{round}"));
    pod["spec"]["hostNetwork"] = true.into();
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "node-1"});
    pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 7000 + u16::from(round)}]);
    pod
}

fn patch_guard(lab: &Lab, operation: &Value) {
    lab.kubectl(&format!(
        "-n kube-system patch daemonset webhook-guard --type json -p [{operation}]"
    ));
}
