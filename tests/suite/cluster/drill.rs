//! What `drill` says of missing rights and of each mode, and how it prints.

use serde_json::{Value, json};

use super::doctor::Report;
use crate::support::guard::{merge, run, run_with_input};
use crate::support::{Folder, assert_has, wait_until};

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn with_any_right_missing_it_never_says_that_the_cluster_recovers() {
    let cluster = super::cases::applied("own-configmap.yaml");
    let rights = [
        "mutatingwebhookconfigurations",
        "validatingwebhookconfigurations",
        "namespaces",
        "services",
        "daemonsets",
        "deployments",
        "pods",
        "endpointslices",
        "replicasets",
        "statefulsets",
        "clusterrolebindings",
        "validatingadmissionpolicies",
    ];
    let role = |missing: &str| json!({"kind": "ClusterRole", "metadata": {"name": "part"}, "rules": [{"apiGroups": ["*"], "verbs": ["get", "list"], "resources": Vec::from_iter(rights.iter().filter(|it| **it != missing))}]});
    cluster.grant("operator", &role(""));
    let drill = || cluster.run("operator", &["drill"]);
    wait_until("it may read all", || drill().code == 0);
    for missing in rights {
        cluster.patch("/apis/rbac.authorization.k8s.io/v1/clusterroles/part", &role(missing));
        wait_until("that right is gone", || drill().stdout.contains(&format!("\"{missing}\"")));
        let output = drill();
        assert!(
            output.code == 1 && !output.stdout.contains("The cluster recovers"),
            "{missing}: {output:?}"
        );
    }
}

#[test]
fn each_mode_counts_as_far_as_it_holds_and_the_suggested_change_works() {
    let (folder, ring) = (Folder::new(), include_str!("cases/two-webhooks.yaml"));
    let drill = |manifest: &str, cluster: Value, flags: &[&str]| {
        let mut config = json!({"cluster": {"advertise": {"service": "guard"}}});
        merge(&mut config["cluster"], cluster);
        let (config, manifest) =
            (folder.write("guard.json", config.to_string()), folder.write("m.yaml", manifest));
        Report::read(&run(
            &[&["drill", "-o", "json", "-f", &manifest, "--config", &config], flags].concat()
        ))
    };
    let both = |more: Value| json!({"protect": (["mesh", "policy"].map(|name| { let mut it = json!({"name": name}); merge(&mut it, more.clone()); it }))});
    for (cluster, with_guard, without) in [
        (json!({}), false, false),
        (both(json!({"mode": "observe"})), false, false),
        (both(json!({"mode": "standby"})), true, false),
        (both(json!({"mode": "split"})), true, true),
        (both(json!({"mode": "inline"})), true, true),
        (both(json!({"ownNamespace": false})), false, false),
        (both(json!({"critical": {"except": [{"resources": ["pods"]}]}})), false, false),
        (both(json!({})), true, false),
        // Each can mutate the other's pods, which is evidence enough.
        (json!({"discover": {}}), true, false),
        (json!({"discover": {}, "ownNamespace": false}), false, false),
        (json!({"discover": {}, "protect": [{"name": "mesh", "mode": "observe"}]}), true, false),
    ] {
        let recovers =
            |flags: &[&str]| drill(ring, cluster.clone(), flags).json["recovers"].clone();
        assert_eq!(
            [recovers(&[]), recovers(&["--guard-down"])],
            [with_guard, without],
            "{cluster}"
        );
    }
    let validating = ring.replace("MutatingWebhook", "ValidatingWebhook");
    let binding = |account: &str| {
        let subjects = json!([{"kind": "ServiceAccount", "namespace": "mesh", "name": account}]);
        format!(
            "{validating}\n---\n{}",
            json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "b"}, "subjects": subjects})
        )
    };
    let codes = [validating.clone(), binding("another"), binding("default")]
        .map(|it| drill(&it, json!({"discover": {}}), &[]).code);
    assert_eq!(codes, [1, 1, 0]);

    // A name that a twin cannot have is a protection that the plan would refuse.
    let long = ring.replace(
        "WebhookConfiguration\nmetadata: {name: ",
        &format!("WebhookConfiguration\nmetadata: {{name: {}", "a".repeat(245)),
    );
    let refused = drill(&long, json!({"discover": {}}), &[]);
    assert!(refused.code == 1 && refused.json["change"]["notes"].to_string().contains("too long"));

    let on_kube_system = ring.replace("[kube-system, ", "[");
    let codes = [true, false]
        .map(|lifeline| drill(&on_kube_system, json!({"discover": {}, "lifeline": lifeline}), &[]));
    assert_eq!(codes.each_ref().map(|it| it.code), [0, 1]);
    assert_has(codes[1].json["change"]["values"].as_str().unwrap(), &[r#""lifeline":true"#]);

    assert_eq!(drill(ring, json!({}), &["mesh"]).code, 0);
    let stuck = drill(ring, json!({}), &[]).json;
    assert_eq!(stuck["stuck"][0]["blockedBy"], json!(["policy"]));
    assert_eq!(
        (stuck["change"]["exempt"].as_object().unwrap().len(), &stuck["change"]["protect"]),
        (1, &json!(["mesh", "policy"]))
    );

    let unsure = ring.replace("  sideEffects: None", "  sideEffects: None\n  matchConditions: [{name: c, expression: 'has(object.spec.hostPID)'}]");
    let unsure = drill(&unsure, json!({}), &[]).json;
    assert_eq!(
        (
            &unsure["recovers"],
            &unsure["hingesOnUndecided"],
            unsure["undecided"].as_array().unwrap().len()
        ),
        (&json!(false), &json!(true), 2)
    );
    run(&["drill", "mech", "-f", &folder.path("m.yaml")]).failure(&["did you mean mesh?"]);
}

#[test]
fn its_text_fits_a_terminal_and_names_stay_text() {
    let name = format!("a\\\" -> \\n\\e[2J{}", "x".repeat(200));
    let input = include_str!("cases/two-webhooks.yaml").replace(
        "name: hook, namespace: mesh}\nspec:\n  selector:\n",
        &format!("name: \"{name}\", namespace: mesh}}\nspec:\n  selector:\n"),
    );
    let print =
        |format| run_with_input(&["drill", "-f", "-", "-o", format], input.as_bytes()).stdout;
    let (text, dot) = (print("text"), print("dot"));
    assert_has(&text, &["A cycle:", "The smallest change:", "The cluster does not recover."]);
    assert!(
        !text.contains('\x1b')
            && text.lines().all(|line| line.chars().count() <= 100 || line.starts_with("  {")),
        "{text}"
    );
    assert_has(
        &dot,
        &[
            r#""Deployment mesh/a\" -> \\n\\u{1b}[2J"#,
            r#"[label="mesh: CREATE pods in policy", color=red]"#,
        ],
    );
}
