//! `rescue`, `release` and `render`.

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything, pod};
use crate::support::guard::Setup;
use crate::support::protecting::protected;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

/// All but what the apiserver keeps about writes.
fn contents(cluster: &Cluster) -> Vec<Value> {
    let items = [MUTATING, VALIDATING]
        .into_iter()
        .flat_map(|kind| cluster.get(kind).json()["items"].as_array().unwrap().clone());
    items
        .map(|item| {
            json!([
                item["metadata"]["name"],
                item["metadata"]["labels"],
                item["metadata"]["annotations"],
                item["webhooks"]
            ])
        })
        .collect()
}

fn workload(
    cluster: &Cluster,
    resource: &str,
    namespace: &str,
    name: &str,
    status: Value,
) -> String {
    let template = json!({"metadata": {"labels": {"a": name}}, "spec": pod("p")["spec"]});
    let spec = json!({"selector": {"matchLabels": {"a": name}}, "template": template});
    let path = format!("/apis/apps/v1/namespaces/{namespace}/{resource}");
    cluster.create(&path, &json!({"metadata": {"name": name}, "spec": spec}));
    cluster.patch(&format!("{path}/{name}/status"), &json!({"status": status}));
    for at in 0..status["currentNumberScheduled"].as_u64().unwrap_or(0) {
        let mut own = pod(&format!("{name}-{at}"));
        own["metadata"]["labels"] = json!({"a": name});
        cluster.create(&format!("/api/v1/namespaces/{namespace}/pods"), &own);
    }
    format!("{path}/{name}")
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn rescue_frees_a_stuck_cluster_a_guard_adopts_it_and_release_restores_it() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let scheduled = |current| json!({"desiredNumberScheduled": 2, "currentNumberScheduled": current, "observedGeneration": 1});
    let workloads = [
        workload(&cluster, "daemonsets", "kube-system", "cni", scheduled(1)),
        workload(&cluster, "replicasets", "kube-system", "dns", json!({"replicas": 0})),
        workload(&cluster, "daemonsets", "kube-system", "content", scheduled(2)),
        workload(&cluster, "daemonsets", "shop", "tenant", scheduled(1)),
    ];
    let woken = || {
        workloads.clone().map(|path| cluster.get(&path).json()).map(|object| {
            (
                object["metadata"]["annotations"]["webhook-guard/woken"].is_string(),
                object["spec"].clone(),
            )
        })
    };
    let asleep = woken();
    webhook.inject(Fault::RegeneratedCa);
    cluster.install("hook", &webhook, &everything());
    wait_until("it is stuck", || !cluster.try_pod("kube-system", "cni").is_ok());
    let (original, versions) = (contents(&cluster), cluster.versions());

    assert_has(
        &cluster.run("admin", &["rescue", "hook", "--dry-run"]).success().stdout,
        &["would create mutatingwebhookconfiguration/hook--guard", "would wake daemonset/cni"],
    );
    assert_eq!((cluster.versions(), woken()), (versions, asleep.clone()));

    let said = cluster.run("admin", &["rescue", "hook"]).success().stdout.replace('\n', " ");
    assert_has(
        &said,
        &[
            "created validatingwebhookconfiguration/hook--guard",
            "woke replicaset/dns",
            "now pass whenever this webhook fails to answer",
            "webhook-guard rescue --undo hook --kubeconfig",
        ],
    );
    assert_eq!(woken().map(|(is_woken, _)| is_woken), [true, true, false, false]);
    assert_eq!(woken().map(|(_, spec)| spec), asleep.clone().map(|(_, spec)| spec));
    assert!(
        cluster.create_pod("kube-system", "first").is_ok()
            && !cluster.create_pod("shop", "web").is_ok()
    );

    let rescued = (cluster.versions(), cluster.get(&workloads[0]).json());
    assert_has(&cluster.run("admin", &["rescue", "hook"]).success().stdout, &["Nothing to change"]);
    assert_eq!((cluster.versions(), cluster.get(&workloads[0]).json()), rescued);

    let guard = Setup::protecting(&cluster, &["hook"], "split").start();
    guard.await_reason("protected", &["go through the guard"]);
    wait_until("the guard serves the twins", || cluster.try_pod("kube-system", "cni").is_bypass());
    cluster.run("admin", &["rescue", "hook"]).success();
    wait_until("it takes them back", || cluster.try_pod("kube-system", "cni").is_bypass());

    // With the guard still running, and the webhook still dead.
    assert_has(
        &cluster.run("admin", &["release", "--all"]).success().stdout,
        &["deleted secret/webhook-guard-ca"],
    );
    guard.await_state("released");
    assert_eq!((contents(&cluster), woken()), (original, asleep));
    assert_eq!(cluster.get("/api/v1/namespaces/kube-system/secrets/webhook-guard-ca").status, 404);
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_running_guard_honours_release_until_rescue_clears_it() {
    let (cluster, webhook, guard) = protected(
        "inline",
        &json!({"matchConditions": [{"name": "theirs", "expression": "true"}]}),
    );
    let before = cluster.versions();
    assert_has(
        &cluster.run("admin", &["release", "hook", "--dry-run"]).success().stdout,
        &["would delete"],
    );
    assert_eq!(cluster.versions(), before);

    cluster.run("admin", &["release", "hook"]).success();
    guard.await_reason("released", &["webhook-guard/skip"]);
    let released = cluster.configuration(VALIDATING, "hook").unwrap();
    assert_eq!(released["metadata"]["annotations"]["webhook-guard/skip"], "true");
    assert_eq!(released["webhooks"][0]["clientConfig"], webhook.client_config("/validate"));
    assert_eq!(
        released["webhooks"][0]["matchConditions"],
        json!([{"name": "theirs", "expression": "true"}])
    );
    assert_eq!(cluster.configuration(VALIDATING, "hook--guard"), None);

    cluster.run("admin", &["rescue", "hook"]).success();
    guard.await_reason("protected", &["inline"]);
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn what_render_prints_applies_and_a_guard_serves_it_without_fighting_git() {
    let (cluster, mut webhook) = (Cluster::start(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    cluster.install("hook", &webhook, &everything());
    let setup = Setup::protecting(&cluster, &["hook"], "split");
    let config = setup.folder.write("config.yaml", setup.config.to_string());
    let versions = cluster.versions();
    let rendered = cluster.run("admin", &["render", "hook", "--config", &config]).success().stdout;
    assert_eq!(cluster.versions(), versions);
    let sync = || {
        cluster
            .tool(
                "kubectl",
                &[
                    "apply",
                    "--server-side",
                    "-f",
                    &cluster.folder.write("rendered.yaml", &rendered),
                ],
            )
            .success()
    };
    sync();
    webhook.inject(Fault::Refused);
    wait_until("critical requests pass", || cluster.try_pod("kube-system", "cni").is_ok());
    assert!(!cluster.try_pod("shop", "web").is_ok());

    let guard = setup.start();
    guard.await_state("protected");
    wait_until("the guard serves the twins", || cluster.try_pod("kube-system", "cni").is_bypass());
    // The guard's own canary and witnesses go on changing while the webhook is down.
    let pairs = || {
        let mut all = contents(&cluster);
        all.retain(|configuration| !configuration[0].as_str().unwrap().starts_with("0--"));
        all
    };
    let served = pairs();
    sync();
    assert_eq!(pairs(), served);
    assert_eq!(cluster.run("admin", &["render", "hook"]).success().stdout, rendered);
    assert_has(
        &cluster.run("admin", &["release", "hook"]).success().stdout,
        &["ships the guard's match condition"],
    );
    assert!(cluster.try_pod("kube-system", "cni").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn what_cannot_be_done_is_explained_and_leaves_the_cluster_as_it_was() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    let long = format!("{0}.{0}.{0}.{0}", "a".repeat(62));
    cluster.grant_documented_rbac(&["full", "taken", &long]);
    let plain = |name: &str| entry(name, webhook.client_config("/"), json!({}));
    let conditions: Vec<_> =
        (0..64).map(|at| json!({"name": format!("c{at}"), "expression": "true"})).collect();
    cluster.configure(
        MUTATING,
        "full",
        &[
            plain("a.example.com"),
            entry(
                "b.example.com",
                webhook.client_config("/"),
                json!({"matchConditions": conditions}),
            ),
        ],
    );
    for name in ["windows-gmsa", "taken", "taken--guard", &long] {
        cluster.configure(VALIDATING, name, &[plain(&format!("{}.example.com", &name[..1]))]);
    }
    // It may make the twin, but not touch the original.
    let twins_only = json!({"apiGroups": ["*"], "resources": ["*"], "resourceNames": ["windows-gmsa--guard"], "verbs": ["*"]});
    for user in ["operator", "guard"] {
        let reads = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]});
        cluster.grant(user, &json!({"kind": "ClusterRole", "metadata": {"name": user}, "rules": [twins_only, reads]}));
    }

    let before = cluster.versions();
    let obstacles =
        [("full", "limit of 64"), ("taken", "taken by someone else"), (&long, "too long")];
    for (name, cause) in obstacles {
        cluster
            .run("admin", &["rescue", "windows-gmsa", name])
            .failure(&[cause, "Nothing was changed"]);
    }
    for command in ["rescue", "release", "render"] {
        cluster.run("admin", &[command, "window-gmsa"]).failure(&["did you mean windows-gmsa?"]);
        cluster
            .run("nobody", &[command, "windows-gmsa"])
            .failure(&["permission is missing", "cannot list"]);
    }
    cluster.run("admin", &["release", "w.example.com"]).failure(&["did you mean windows-gmsa?"]);
    cluster.run("admin", &["rescue", "taken", "--context", "absent"]).failure(&["absent"]);
    cluster
        .run("operator", &["rescue", "windows-gmsa"])
        .failure(&["cannot patch", "Nothing was changed"]);
    assert_eq!(cluster.versions(), before);

    let canary = crate::support::protecting::CANARY;
    let guard =
        Setup::protecting(&cluster, &["full", "taken", &long, "windows-gmsa", canary], "split")
            .start();
    guard.await_state("refused");
    assert_has(
        &guard.status()["cluster"].to_string(),
        &["limit of 64", "taken by someone else", "too long", "cannot patch", "guard's own"],
    );
    assert_eq!(
        Vec::from_iter(cluster.versions().into_iter().filter(|it| !it.starts_with("0--"))),
        before
    );
    cluster.run("admin", &["rescue", canary]).failure(&["guard's own"]);
}

#[test]
#[ignore = "needs an old kube-apiserver: run `make test`"]
fn a_cluster_without_match_conditions_is_refused_and_a_static_route_still_works_there() {
    let (cluster, mut webhook) =
        (Cluster::with("kube-apiserver-1.25", |_| Vec::new()), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let fixed = Setup::before(&webhook).start();
    cluster.configure(
        VALIDATING,
        "hook",
        &[entry("hook.example.com", fixed.client_config("/"), json!({}))],
    );
    let before = cluster.versions();
    cluster.run("admin", &["rescue", "hook"]).failure(&["matchConditions", "1.30", "static route"]);
    assert_has(
        &Setup::protecting(&cluster, &["hook"], "split").start().await_state("refused"),
        &["matchConditions"],
    );
    assert_eq!(cluster.versions(), before);

    webhook.inject(Fault::Refused);
    wait_until("the route is in force", || cluster.try_pod("kube-system", "cni").is_bypass());
    assert!(!cluster.try_pod("shop", "web").is_ok());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn of_two_guards_render_asks_which() {
    let (cluster, webhook) = (Cluster::start(), Webhook::start());
    cluster.install("hook", &webhook, &json!({}));
    let guards = ["first", "second"].map(|name| {
        let mut setup =
            Setup::protecting(&cluster, &[], "standby").with(json!({"cluster": {"name": name}}));
        setup.args[1] = cluster.kubeconfig("admin");
        let guard = setup.start();
        wait_until("it has a canary", || {
            cluster.configuration(MUTATING, &format!("0--{name}-canary")).is_some()
        });
        (name, guard)
    });
    cluster
        .run("admin", &["render", "hook"])
        .failure(&["several guards", "--guard: first, second"]);
    cluster.run("admin", &["render", "hook", "--guard", "third"]).failure(&["has first, second"]);
    for (name, guard) in &guards {
        for flags in [["--guard", name], ["--config", &guard.folder.path("config.yaml")]] {
            let twin =
                cluster.run("admin", &[&["render", "hook"], &flags[..]].concat()).success().stdout;
            assert_has(&twin, &[&guard.listen.to_string()]);
        }
    }
}
