//! Admission policies that block a cluster. The apiserver judges each finding, and each patch.

use serde_json::{Value, json};

use super::{applied, case, doctor, text};
use crate::cluster::doctor::{Report, commands, flowed};
use crate::support::apiserver::{Cluster, pod};
use crate::support::guard::run;
use crate::support::protecting::REPLICA_SET_CONTROLLER;
use crate::support::{assert_has, wait_until};

const POLICY: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/limits";
const BINDING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/limits";
const WITHOUT_PARAMETER: &str = "policy-without-its-parameter.yaml";

fn apply(cluster: &Cluster, input: &str) {
    cluster
        .tool(
            "kubectl",
            &["apply", "--validate=false", "-f", &cluster.folder.write("input.yaml", input)],
        )
        .success();
}

/// Pastes the patch and its undo. `is_free` makes the request that the policy blocks,
/// and `is_judged` one that it must go on refusing.
#[track_caller]
fn assert_the_patch_frees_it(
    cluster: &Cluster,
    is_free: impl Fn() -> bool,
    is_judged: impl Fn() -> bool,
) {
    let specs = || [POLICY, BINDING].map(|path| cluster.get(path).json()["spec"].take());
    wait_until("the policy blocks it", || !is_free());
    let before: [Value; 2] = specs();
    let report = Report::of(cluster, "admin", &[]);
    let [patch, undo] = &commands(report.finding("policy-blocks", "limits"))[..] else {
        panic!("{:#}", report.json)
    };
    assert_eq!(cluster.run("admin", &["drill"]).code, 1);
    cluster.paste(patch);
    wait_until("the patch frees it", &is_free);
    assert!(is_judged());
    cluster.run("admin", &["drill"]).success();
    cluster.paste(undo);
    assert_eq!(specs(), before);
}

#[test]
fn a_missing_parameter_is_an_error_in_manifests() {
    let input = text(WITHOUT_PARAMETER);
    let report = doctor(&input);
    report.assert_is(&["error policy-blocks limits"]);
    report.assert_says("policy-blocks", "limits", &["binding limits", "ConfigMap default/limits"]);
    let drill = run(&["drill", "-f", &case(WITHOUT_PARAMETER)]);
    assert_eq!(drill.code, 1);
    assert_has(
        &flowed(&drill.stdout),
        &["refused by ValidatingAdmissionPolicy limits", "does not recover"],
    );

    let parameter =
        "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: limits, namespace: default}}";
    let whole = doctor(&(input.clone() + parameter));
    whole.assert_is(&[]);
    assert_has(&whole.unchecked(), &["whether ValidatingAdmissionPolicy limits admits"]);
    doctor(&input.replace("Action: Deny", "Action: Allow")).assert_is(&[]);
    doctor(&input.replace("  paramKind", "  failurePolicy: Ignore\n  paramKind")).assert_is(&[]);
    doctor(&input.replace("policyName: limits", "policyName: other")).assert_is(&[]);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn each_way_to_lack_a_parameter_is_found_and_its_patch_frees_only_what_is_critical() {
    for (old, new) in [
        ("", ""),
        ("[Deny]", "[Warn]"),
        ("name: limits, namespace: default", "name: limits"),
        ("name: limits, namespace: default", "selector: {matchLabels: {a: b}}, namespace: default"),
        ("apiVersion: v1, kind: ConfigMap", "apiVersion: example.com/v1, kind: Limit"),
    ] {
        let cluster = Cluster::start();
        apply(&cluster, &text(WITHOUT_PARAMETER).replace(old, new));
        let passes = |namespace| cluster.try_controllers_pod(namespace, "p").is_ok();
        assert_the_patch_frees_it(&cluster, || passes("kube-system"), || !passes("shop"));
    }
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn rescue_names_the_policy_and_doctor_says_when_it_may_not_read_policies() {
    let cluster = applied(WITHOUT_PARAMETER);
    wait_until("the policy is in force", || !cluster.try_pod("kube-system", "p").is_ok());
    let (code, said) = cluster.said(&["rescue", "--broken"]);
    assert_eq!(code, 1, "{said}");
    assert_has(
        &said,
        &[
            "Blocked: a pod in kube-system; by the admission policy limits",
            "ConfigMap default/limits",
            "kubectl patch",
        ],
    );

    for hidden in ["validatingadmissionpolicies", "validatingadmissionpolicybindings"] {
        let mut role = crate::shipping::read_yaml("docs/doctor-rbac.yaml").remove(0);
        for rule in role["rules"].as_array_mut().unwrap() {
            rule["resources"].as_array_mut().unwrap().retain(|resource| resource != hidden);
        }
        let user = if hidden.ends_with("bindings") { "operator" } else { "nobody" };
        role["metadata"]["name"] = user.into();
        cluster.grant(user, &role);
        wait_until("it names the missing right", || {
            Report::of(&cluster, user, &[]).unchecked().contains(&format!("{hidden}\\\""))
        });
        assert_eq!(cluster.run(user, &["drill"]).code, 1);
    }
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_policy_that_would_deny_the_cnis_pods_at_a_cold_start_is_found_before_that() {
    let cluster = Cluster::start();
    cluster.plant_workload("ReplicaSet", "kube-system", "cni", true);
    let as_root =
        json!({"containers": [{"name": "c", "image": "i", "securityContext": {"runAsUser": 0}}]});
    cluster.patch(
        "/apis/apps/v1/namespaces/kube-system/replicasets/cni",
        &json!({"spec": {"template": {"spec": as_root}}}),
    );
    let rule = "  variables:\n  - {name: all, expression: object.spec.containers}\n  validations:\n  - {expression: 'variables.all.all(c, !has(c.securityContext) || !has(c.securityContext.runAsUser) || c.securityContext.runAsUser > 0)'}\n";
    let input = text(WITHOUT_PARAMETER);
    let lines =
        input.lines().filter(|line| !line.contains("param") && !line.contains("validations:"));
    let input = String::from_iter(lines.map(|line| format!("{line}\n"))).replacen(
        "---",
        &format!("{rule}---"),
        1,
    );
    apply(&cluster, &input);
    Report::of(&cluster, "admin", &[]).assert_is(&["warning policy-blocks limits"]);
    let mut object = pod("cni");
    object["spec"] = as_root;
    let admits = |user| {
        !cluster
            .request(
                Some((user, &[])),
                "POST",
                "/api/v1/namespaces/kube-system/pods?dryRun=All",
                &object,
            )
            .message()
            .contains("denied request")
    };
    assert_the_patch_frees_it(&cluster, || admits(REPLICA_SET_CONTROLLER), || !admits("ann"));
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn a_policy_that_is_denying_requests_is_listed_and_is_no_error() {
    let cluster = applied("policy-denies-crds.yaml");
    let downgrade = json!({"metadata": {"annotations": {"bundle": "1.4"}}});
    let path = format!("{}/routes.example.com?dryRun=All", crate::cluster::doctor::CRDS);
    wait_until("it is denied", || !cluster.request(None, "PATCH", &path, &downgrade).is_ok());
    let report = Report::of(&cluster, "admin", &["--fail-on", "warning"]);
    assert_eq!(report.code, 0, "{:#}", report.json);
    assert_has(
        &report.unchecked(),
        &["what ValidatingAdmissionPolicy no-downgrade is denying", "validationActions"],
    );
}
