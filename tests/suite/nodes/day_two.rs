//! Upgrading and uninstalling.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::lab::{GMSA, Lab, Vendor, scenario};
use crate::support::apiserver::MUTATING;
use crate::support::under_traffic;

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn a_deployment_on_every_node_upgrades_without_a_refusal_and_leaves_nothing() {
    scenario(|lab| {
        let vendor = Vendor::on_pods(lab);
        lab.join(2);
        lab.await_schedulable(2);
        vendor.register(lab, "second", &Vendor::rules(&["podtemplates"]));
        let before = lab.configurations();
        lab.helm(
            "install",
            &["--set", &inline(), "--set", "protect[1].name=second,protect[1].mode=split"],
        );
        lab.await_protected();
        let nodes = || -> BTreeSet<_> {
            lab.guard_pods().iter().map(|pod| pod["spec"]["nodeName"].to_string()).collect()
        };
        assert_eq!(nodes().len(), 2);

        let twin = format!("{MUTATING}/second--guard");
        assert!(lab.get(&twin).is_object());
        lab.wait("every request goes through the guard", || {
            let configuration = lab.get(&format!("{MUTATING}/{GMSA}"));
            configuration["webhooks"][0]["clientConfig"]["service"]["name"] != "gmsa"
        });
        upgrade_under_traffic(lab, &vendor, &inline());
        assert_eq!(nodes().len(), 2);
        lab.wait("the name that left `protect` is released", || lab.get(&twin).is_null());

        lab.uninstall(&[]);
        lab.assert_only_the_record_is_left(&before);
        lab.await_enforcement();
    });
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn a_daemonset_on_one_node_upgrades_without_a_refusal_and_leaves_nothing() {
    scenario(|lab| {
        let vendor = Vendor::on_pods(lab);
        // Not `inline`, which gives way where the guard has a URL and the webhook a Service.
        let values = format!("protect[0].name={GMSA},protect[0].mode=split,placement=controlPlane");
        let before = lab.configurations();
        lab.helm("install", &["--set", &values]);
        lab.await_protected();
        upgrade_under_traffic(lab, &vendor, &values);
        lab.uninstall(&[]);
        lab.assert_only_the_record_is_left(&before);
    });
}

/// The strictest mode: a call that misses the guard refuses a tenant's request.
fn inline() -> String {
    format!("protect[0].name={GMSA},protect[0].mode=inline")
}

fn upgrade_under_traffic(lab: &Lab, vendor: &Vendor, values: &str) {
    let names = || -> BTreeSet<_> {
        lab.guard_pods().iter().map(|pod| pod["metadata"]["name"].to_string()).collect()
    };
    lab.await_enforcement();
    let (old, sent) = (names(), AtomicUsize::new(0));
    let traffic = || {
        for namespace in ["shop", "kube-system"] {
            lab.try_pod(namespace, &format!("traffic-{}", sent.fetch_add(1, Relaxed))).ok();
        }
        // Leaves the rollout some of the machine.
        std::thread::sleep(Duration::from_millis(20));
    };
    under_traffic(traffic, || {
        lab.helm("upgrade", &["--set", values, "--set", "limits.maxInFlight=400"]);
        lab.wait("every old pod is gone", || names().is_disjoint(&old));
    });
    // A twin that failed open would have admitted a request that the webhook never saw.
    let seen =
        vendor.webhook.seen().into_iter().map(|seen| (seen.name(), seen.uri.path().to_owned()));
    let seen: BTreeSet<_> = seen.filter(|(name, _)| name.starts_with("traffic-")).collect();
    assert_eq!(seen.len(), 2 * sent.load(Relaxed));
    lab.note(&format!("{sent:?} requests, none refused and none unchecked"));
    lab.await_protected();
}
