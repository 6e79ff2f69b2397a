//! Two webhooks that gate each other's pods lose them together.

use serde_json::{Value, json};

use super::lab::{SWITCH, scenario};
use crate::support::assert_has;
use crate::support::guard::merge;
use crate::support::webhook::Webhook;

const BOTH: [&str; 2] = ["mesh", "policy"];

#[test]
#[ignore = "needs root and real nodes: run `make e2e`"]
fn drill_foresees_the_deadlock_and_with_the_guard_both_come_back() {
    scenario(|lab| {
        lab.install_cni();
        let webhook = Webhook::at(
            format!("{SWITCH}:8443").parse().unwrap(),
            &["hook.mesh.svc", "hook.policy.svc"],
        );
        let mut objects = serde_saphyr::from_multiple::<Value>(include_str!(
            "../cluster/cases/two-webhooks.yaml"
        ))
        .unwrap();
        for object in &mut objects {
            if let Some(container) = object.pointer_mut("/spec/template/spec/containers/0") {
                merge(
                    container,
                    json!({"image": "gmsa-webhook:1", "readinessProbe": {"tcpSocket": {"port": 8443}, "periodSeconds": 1}}),
                );
            } else if let Some(config) = object.pointer_mut("/webhooks/0/clientConfig") {
                config["caBundle"] = webhook.ca.base64().into();
            }
        }
        let await_both = || {
            for name in BOTH {
                let path = format!("/apis/apps/v1/namespaces/{name}/deployments/hook");
                lab.wait(&format!("{name} runs"), || {
                    lab.get(&path)["status"]["readyReplicas"] == 1
                });
            }
        };
        let (configurations, rest): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|it| it.get("webhooks").is_some());
        for items in [rest, configurations] {
            lab.apply(
                &lab.write(
                    "ring.json",
                    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
                ),
                None,
            );
            await_both();
        }
        let await_enforcement = || {
            lab.wait("both judge tenants", || {
                lab.try_pod("shop", "deny-me").is_denial() && lab.try_pod("shop", "good").is_ok()
            })
        };
        let lose_pods = || {
            let scale = |replicas: u8| {
                BOTH.map(|name| {
                    lab.kubectl(&format!("-n {name} scale deployment/hook --replicas {replicas}"))
                })
            };
            scale(0);
            lab.wait("the pods are gone", || {
                BOTH.iter()
                    .all(|name| lab.list(&format!("/api/v1/namespaces/{name}/pods")).is_empty())
            });
            lab.wait("the webhooks are down", || !lab.try_pod("shop", "good").is_ok());
            scale(1);
        };
        await_enforcement();
        assert_has(&lab.run("drill", 1), &["A cycle: ├─ Deployment mesh/hook", "does not recover"]);

        lose_pods();
        lab.wait("each refuses the other's pods", || {
            BOTH.iter().all(|name| {
                lab.kubectl(&format!("-n {name} get events")).contains("failed calling webhook")
            })
        });
        assert_has(&lab.run("rescue --broken", 0), &["Free:"]);
        await_both();
        lab.run("release --all", 0);

        lab.helm("install", &["--set", "disengageAfter=5s"]);
        lab.await_protected();
        lab.wait("it has stepped back", || {
            !json!(lab.configurations()).to_string().contains("--guard")
                && lab.statuses("text").iter().all(|it| it.contains("No problems"))
        });
        await_enforcement();
        lab.run("drill", 0);
        lab.run("drill --guard-down", 1);
        lose_pods();
        await_both();
        await_enforcement();
    });
}
