//! The webhook needs the pod network, and the CNI's operator needs the webhook.

use super::lab::{Lab, Vendor, scenario};
use crate::shipping::{repository, run};
use crate::support::assert_has;

const NAME: &str = "rancher.cattle.io";

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn from_a_cold_start_the_cluster_heals_and_enforcement_returns() {
    scenario(|lab| cold_starts(lab, Some(NAME)));
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn so_it_does_on_standby_with_no_name_given() {
    scenario(|lab| cold_starts(lab, None));
}

fn cold_starts(lab: &Lab, name: Option<&str>) {
    let manifests = repository("tests/suite/nodes/manifests");
    lab.write("node-1/kubernetes/operator/cni.yaml", include_str!("manifests/cni.yaml"));
    let kubectl = run("sh", &["-c", "command -v kubectl"]);
    let copy = lab.path("node-1/kubernetes/operator/kubectl");
    std::fs::copy(kubectl.trim(), &copy).unwrap();
    lab.apply(&format!("{manifests}/operator.yaml"), None);
    let choice = name.map_or("disengageAfter=5s".into(), |it| {
        format!("protect[0].name={it},protect[0].mode=split")
    });
    let values = format!("{choice},replicas=1,apiServer.host=192.0.2.1");
    lab.helm("install", &["--set", &values]);
    let vendor = Vendor::deploy(lab);
    vendor.register(lab, NAME, &Vendor::rules(&["namespaces", "pods"]));
    let await_step_back = || name.is_none().then(|| lab.await_step_back());
    lab.await_protected();
    lab.await_bypass();
    assert_eq!(lab.readiness(1)["status"], "False");
    lab.assert_tenants_are_refused();

    lab.kubectl("-n tigera-operator scale deployment/tigera-operator --replicas 1");
    await_healing(lab);
    assert_has(&lab.statuses("json")[0], &["calico-system", "tigera-operator", "cni-agent"]);
    await_step_back();

    // Again with everything down at once, the guard included, and the CNI lost as in an upgrade.
    lab.power_off(1);
    std::fs::remove_file(lab.path("node-1/disk/cni/net.d/10-lab.conflist")).unwrap();
    lab.kubectl("-n calico-system delete daemonset,pods --all --force");
    lab.kubectl("delete namespace calico-system");
    lab.power_on(1);
    await_healing(lab);
    await_step_back();
    std::fs::remove_file(copy).unwrap();
}

fn await_healing(lab: &Lab) {
    lab.await_enforcement();
    lab.await_ready(1);
    assert_eq!(lab.list("/api/v1/namespaces/calico-system/pods").len(), 1);
}
