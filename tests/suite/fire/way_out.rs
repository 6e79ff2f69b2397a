//! A dead webhook with random rules, and a request that it blocks. One command from `doctor` frees that.

use std::time::Instant;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{duration, rng};
use crate::cluster::doctor::{CRDS, Report, commands, crd};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::client::Reply;
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, wait_until};

struct Request {
    /// As rules spell it.
    resource: &'static str,
    operation: &'static str,
    method: &'static str,
    path: String,
    body: Value,
}

fn requests() -> Vec<Request> {
    let core = |rest: &str| format!("/api/v1/namespaces/shop/{rest}");
    let named = json!({"metadata": {"name": "new"}});
    let label = json!({"metadata": {"labels": {"a": "b"}}});
    let debug = json!({"spec": {"ephemeralContainers": [{"name": "d", "image": "i"}]}});
    let widget =
        json!({"apiVersion": "example.com/v1", "kind": "Kwidgets", "metadata": {"name": "w"}});
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "web"}});
    let all = [
        ("pods", "CREATE", "POST", core("pods"), pod("new")),
        ("pods", "DELETE", "DELETE", core("pods/web"), Value::Null),
        ("pods/status", "UPDATE", "PATCH", core("pods/web/status"), label.clone()),
        ("pods/eviction", "CREATE", "POST", core("pods/web/eviction"), eviction),
        (
            "pods/ephemeralcontainers",
            "UPDATE",
            "PATCH",
            core("pods/web/ephemeralcontainers"),
            debug,
        ),
        ("pods/exec", "CONNECT", "POST", core("pods/web/exec"), Value::Null),
        ("secrets", "CREATE", "POST", core("secrets"), named.clone()),
        (
            "configmaps",
            "CREATE",
            "POST",
            "/api/v1/namespaces/default/configmaps".into(),
            named.clone(),
        ),
        ("namespaces", "CREATE", "POST", "/api/v1/namespaces".into(), named.clone()),
        ("namespaces", "UPDATE", "PATCH", "/api/v1/namespaces/shop".into(), label),
        ("namespaces", "DELETE", "DELETE", "/api/v1/namespaces/shop".into(), Value::Null),
        (
            "clusterroles.rbac.authorization.k8s.io",
            "CREATE",
            "POST",
            "/apis/rbac.authorization.k8s.io/v1/clusterroles".into(),
            named,
        ),
        (
            "widgets.example.com",
            "CREATE",
            "POST",
            "/apis/example.com/v1/namespaces/shop/widgets".into(),
            widget,
        ),
    ];
    all.map(|(resource, operation, method, path, body)| Request {
        resource,
        operation,
        method,
        path,
        body,
    })
    .into()
}

impl Request {
    fn send(&self, cluster: &Cluster) -> Reply {
        // An exec has no dry run, and fails after admission since the pod has no node.
        let dry_run = if self.operation == "CONNECT" { "" } else { "?dryRun=All" };
        cluster.request(
            Some(("ann", &[])),
            self.method,
            &format!("{}{dry_run}", self.path),
            &self.body,
        )
    }

    /// A rule that matches it, with wildcards at random.
    fn rule(&self, rng: &mut Rng) -> Value {
        let (whole, subresource) = self.resource.split_once('/').unwrap_or((self.resource, ""));
        let (plural, group) = whole.split_once('.').unwrap_or((whole, ""));
        let exact = format!("{plural}/{subresource}");
        let resource = rng
            .choice([exact.trim_end_matches('/'), &format!("{plural}/*"), "*/*"])
            .unwrap()
            .to_owned();
        let (group, operation) = (rng.choice([group, "*"]), rng.choice([self.operation, "*"]));
        json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": [operation]})
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn one_command_frees_any_blocked_request_and_the_webhooks_denials_come_back() {
    let (mut rng, cluster, mut requests) = (rng(), Cluster::start(), requests());
    cluster.create(CRDS, &crd("widgets", "example.com", &["v1"], None));
    cluster.create_pod("shop", "web").ok();
    rng.shuffle(&mut requests);
    let end = Instant::now() + duration(0, 1.0);
    let rounds = requests.iter().cycle().enumerate();
    for (round, request) in
        rounds.take_while(|(round, _)| *round < requests.len() || Instant::now() < end)
    {
        let (mut webhook, name) = (Webhook::start(), format!("hook-{round}"));
        let mut rules = vec![request.rule(&mut rng)];
        rules.extend((0..rng.usize(..3)).map(|_| rng.choice(&requests).unwrap().rule(&mut rng)));
        let mut dead = entry(&format!("{name}.example.com"), webhook.client_config("/"), json!({}));
        dead["rules"] = rules.into();
        webhook.answer(|seen| seen.deny("no"));
        webhook.inject(rng.choice([Fault::Refused, Fault::RegeneratedCa, Fault::Expired]).unwrap());
        let kind = rng.choice([MUTATING, VALIDATING]).unwrap();
        cluster.configure(kind, &name, &[dead.clone()]);
        let is_blocked = || {
            request.send(&cluster).message().contains(&format!("failed calling webhook \"{name}"))
        };
        wait_until(&format!("{} is blocked", request.path), is_blocked);

        let report = Report::of(&cluster, "admin", &[]);
        let finding = report.findings().find(|it| it["severity"] == "error" && it["name"] == name);
        let finding = finding.unwrap_or_else(|| panic!("{dead} {:#}", report.json));
        assert_has(finding["cure"].as_str().unwrap(), &["--allow", "--everyone"]);
        let rescue = commands(finding).into_iter().find(|it| it.contains(" rescue ")).unwrap();
        let allow = format!(
            "--allow user=ann,resource={},operation={}",
            request.resource, request.operation
        );
        let flag = rng.choice([&allow, "--everyone"]).unwrap();
        cluster.paste(&format!("{rescue} {flag}"));
        assert!(!is_blocked(), "{flag} at {dead}");

        webhook.cure();
        webhook.answer(|seen| seen.deny("no"));
        assert!(request.send(&cluster).is_denial(), "{flag} at {dead}");
        [format!("{name}--guard"), name].iter().for_each(|it| {
            drop(cluster.request(None, "DELETE", &format!("{kind}/{it}"), &Value::Null))
        });
    }
}
