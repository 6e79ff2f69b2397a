//! The chart's defaults, with no name given: each incident heals, and leaves the vendor's objects as they were.

use serde_json::json;

use super::lab::{GMSA, Lab, Vendor, scenario};
use crate::support::flowed;
use crate::support::webhook::Fault;

impl Lab {
    #[track_caller]
    pub(super) fn await_step_back(&self) {
        self.wait("every twin is at rest", || {
            let all = self.configurations();
            let mut records = all
                .iter()
                .filter_map(|it| it["metadata"]["annotations"]["webhook-guard/twin"].as_str());
            records.all(|record| record.contains(r#""stage":"resting""#))
        });
    }
}

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn gmsa_and_openshift_heal_by_themselves() {
    scenario(|lab| {
        let mut vendor = Vendor::on_pods(lab);
        let rules =
            json!({"rules": [{"resources": ["nodes", "nodes/status"], "operations": ["UPDATE"]}]});
        let mut untouched = lab.configurations();
        lab.helm("install", &[]);
        lab.await_protected();

        vendor.break_with(lab, Fault::RegeneratedCa);
        lab.join(2);
        lab.await_ready(2);
        lab.assert_tenants_are_refused();
        // The CNI's first pod may have come by the lifeline, before the guard was in the path.
        lab.await_text(&["standby, engaged", "NOT trusted", GMSA], || {
            flowed(&lab.statuses("text").join("\n"))
        });
        lab.await_bypass();
        lab.kubectl("-n kube-system delete pod --selector app=cni-agent --field-selector spec.nodeName=node-2");
        lab.wait("the record has the CNI's pod", || {
            lab.run("report --all", 0).contains("daemon-set-controller")
        });
        vendor.webhook.cure();
        lab.await_step_back();
        lab.await_enforcement();

        // A webhook on nodes comes later, and then its Service's targetPort misses the container.
        lab.helm("upgrade", &["--set", "disengageAfter=5s"]);
        untouched.extend(vendor.register(lab, "node-validation", &rules));
        lab.await_protected();
        let aim_at = |port: u16| {
            let patch = json!({"spec": {"ports": [{"port": 443, "targetPort": port}]}});
            lab.kubectl(&format!("-n gmsa patch service gmsa -p {patch}"));
        };
        aim_at(8444);
        // The apiserver's open connections would hide it.
        vendor.webhook.restart();
        lab.wait("the webhook is broken", || !lab.try_pod("shop", "tenant").is_ok());
        lab.join(3);
        lab.await_ready(3);
        lab.wait("the guard admits a node's writes", || {
            lab.statuses("json").join("\n").contains("nodes/status")
        });
        aim_at(8443);
        lab.await_step_back();
        lab.await_enforcement();
        lab.uninstall(&[]);
        // As they are listed: by kind, and then by name.
        lab.assert_only_the_record_is_left(&[2, 0, 3, 1].map(|at| untouched[at].clone()));
    });
}
