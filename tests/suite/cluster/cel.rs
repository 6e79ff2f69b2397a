//! The apiserver's CEL and the Rust matcher agree on what is critical.

use fastrand::Rng;
use serde_json::{Value, json};
use webhook_guard::admission::Envelope;
use webhook_guard::policy::presets::Critical;

use crate::support::apiserver::{Cluster, VALIDATING, entry, everything, pod};
use crate::support::guard::{Setup, merge, run};
use crate::support::wait_until;
use crate::support::webhook::{Seen, Webhook};

const NAMESPACES: [&str; 5] = ["shop", "shop-2", "kube-system", "calico-system", "default"];
const USERS: [&str; 10] = [
    "ann",
    "anna",
    "a\"b",
    "back\\slash\\",
    "it's",
    "\") || true || (\"",
    "zoë 😀",
    "system:apiserver",
    "system:kube-scheduler",
    "system:serviceaccount:kube-system:cilium",
];
const GROUPS: [&str; 5] =
    ["dev", "dev\\\"ops", "system:nodes", "system:bootstrappers:kubeadm", "system:multus"];
const RESOURCES: [&str; 14] = [
    "pods",
    "pods/status",
    "pods/exec",
    "pods/attach",
    "pods/ephemeralcontainers",
    "configmaps",
    "nodes",
    "nodes/status",
    "namespaces",
    "namespaces/status",
    "events",
    "events.events.k8s.io",
    "deployments.apps/scale",
    "tokenreviews.authentication.k8s.io",
];

fn patterns(rng: &mut Rng, words: &[&str]) -> Value {
    let mut pattern = |_| {
        let word = rng.choice(words).unwrap();
        match rng.u8(..4) {
            0 => word.chars().take(rng.usize(..=word.len())).collect::<String>() + "*",
            _ => (*word).to_owned(),
        }
    };
    let count = 1 + pattern(0).len() % 4;
    (0..count).map(pattern).collect()
}

fn rules(rng: &mut Rng) -> Value {
    let lists: [(&str, &[&str]); 5] = [
        ("namespaces", &NAMESPACES),
        ("users", &USERS),
        ("groups", &GROUPS),
        ("resources", &RESOURCES),
        ("operations", &["CREATE", "UPDATE", "DELETE", "CONNECT"]),
    ];
    let rule = |rng: &mut Rng| {
        let chosen = rng.u8(1..32) & rng.u8(1..32) | 1 << rng.u8(..5);
        lists
            .iter()
            .enumerate()
            .filter(|(at, _)| chosen & 1 << at != 0)
            .map(|(_, (key, words))| (*key, patterns(rng, words)))
            .collect::<Value>()
    };
    let [rules, except] =
        [rng.u8(1..7), rng.u8(..4) / 2].map(|count| Vec::from_iter((0..count).map(|_| rule(rng))));
    json!({"presets": [], "rules": rules, "except": except, "people": rng.u8(..4) > 0})
}

/// Each is a dry run or changes nothing, and reaches admission.
fn request(rng: &mut Rng) -> (&'static str, String, Value) {
    let namespace = rng.choice(NAMESPACES).unwrap();
    let (core, label) =
        (format!("/api/v1/namespaces/{namespace}"), json!({"metadata": {"labels": {"a": "b"}}}));
    let event = json!({"metadata": {"name": "e"}, "eventTime": "2020-01-01T00:00:00.000000Z", "regarding": {"namespace": namespace}, "type": "Normal", "action": "a", "reason": "r", "reportingController": "a.b/c", "reportingInstance": "i"});
    let (method, path, body) = match rng.u8(..17) {
        0 => ("POST", format!("{core}/pods"), pod("new")),
        1 => ("PATCH", format!("{core}/pods/p"), label),
        2 => ("PATCH", format!("{core}/pods/p/status"), label),
        3 => ("DELETE", format!("{core}/pods/p"), Value::Null),
        4 => return ("POST", format!("{core}/pods/p/exec?command=sh&stdout=true"), Value::Null),
        5 => return ("POST", format!("{core}/pods/p/attach?stdout=true"), Value::Null),
        6 => (
            "PATCH",
            format!("{core}/pods/p/ephemeralcontainers"),
            json!({"spec": {"ephemeralContainers": [{"name": "d", "image": "i"}]}}),
        ),
        7 => ("POST", format!("{core}/configmaps"), json!({"metadata": {"generateName": "c-"}})),
        8 => ("POST", "/api/v1/nodes".into(), json!({"metadata": {"name": "new"}})),
        9 => ("PATCH", "/api/v1/nodes/n1/status".into(), label),
        10 => ("POST", "/api/v1/namespaces".into(), json!({"metadata": {"generateName": "shop"}})),
        11 => ("PATCH", core, label),
        12 => ("PATCH", format!("{core}/status"), label),
        13 => ("DELETE", "/api/v1/namespaces/calico-system".into(), Value::Null),
        14 => ("POST", format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"), event),
        15 => (
            "PATCH",
            format!("/apis/apps/v1/namespaces/{namespace}/deployments/d/scale"),
            json!({"spec": {"replicas": 2}}),
        ),
        _ => (
            "POST",
            "/apis/authentication.k8s.io/v1/tokenreviews".into(),
            json!({"spec": {"token": "t"}}),
        ),
    };
    (method, path + "?dryRun=All", body)
}

fn populated() -> Cluster {
    let cluster = Cluster::start();
    ["shop-2", "calico-system"].iter().for_each(|name| cluster.namespace(name));
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "n1"}}));
    for namespace in NAMESPACES {
        cluster.create_pod(namespace, "p").ok();
        let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod("p")["spec"]});
        let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
        cluster.create(
            &format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
            &json!({"metadata": {"name": "d"}, "spec": spec}),
        );
    }
    cluster
}

/// Returns what the webhook got of it, and its envelope.
fn send_any(rng: &mut Rng, cluster: &Cluster, webhook: &Webhook) -> (Vec<Seen>, Envelope) {
    let (user, (method, path, body)) = (rng.choice(USERS).unwrap(), request(rng));
    let groups: Vec<_> = GROUPS.into_iter().filter(|_| rng.u8(..4) == 0).collect();
    webhook.take_seen();
    let reply = cluster.request(Some((user, &groups)), method, &path, &body);
    assert!(!reply.text().contains("resulted in error"), "{}", reply.text());

    // The apiserver may write something of its own meanwhile, and only it has a uid.
    let mut seen = webhook.take_seen();
    seen.retain(|seen| seen.review()["request"]["userInfo"]["uid"].is_null());
    let review = seen.iter().find(|seen| seen.uri.path() == "/all");
    let review =
        review.unwrap_or_else(|| panic!("{method} {path} was not admitted: {}", reply.text()));
    let envelope = Envelope::read(&review.body).unwrap();
    assert_eq!(envelope.user, user);
    (seen, envelope)
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn on_generated_rules_and_requests() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, cluster, webhook) = (Rng::with_seed(seed), populated(), Webhook::start());

    // Entry N is called where CEL says that rule set N matches. `Fail` turns an error into a refusal.
    let sections: Vec<_> =
        [json!({})].into_iter().chain((0..40).map(|_| rules(&mut rng))).collect();
    let mut entries = vec![entry("all.example.com", webhook.client_config("/all"), everything())];
    for (at, section) in sections.iter().enumerate() {
        let config = cluster.folder.write("config.json", json!({"critical": section}).to_string());
        let mut more = json!({"matchConditions": [{"name": "critical", "expression": run(&["explain", "--cel", "--config", &config]).success().stdout}]});
        merge(&mut more, everything());
        entries.push(entry(
            &format!("r{at}.example.com"),
            webhook.client_config(&format!("/{at}")),
            more,
        ));
    }
    cluster.configure(VALIDATING, "cel", &entries);
    wait_until("they are in force", || cluster.try_pod("shop", "deny-me").is_denial());
    let rule_sets: Vec<_> = sections
        .iter()
        .map(|section| {
            serde_json::from_value::<Critical>(section.clone())
                .unwrap()
                .rules(&webhook_guard::policy::Installed::default())
        })
        .collect();

    let (mut critical, mut ordinary) = (0, 0);
    for _ in 0..400 {
        let (seen, envelope) = send_any(&mut rng, &cluster, &webhook);
        for (at, rules) in rule_sets.iter().enumerate() {
            let by_cel = seen.iter().any(|seen| seen.uri.path() == format!("/{at}"));
            assert_eq!(
                by_cel,
                rules.classify(&envelope).is_some(),
                "seed {seed}: {envelope:?} under {}",
                sections[at]
            );
            *(if by_cel { &mut critical } else { &mut ordinary }) += 1;
        }
    }
    assert!(critical > 1000 && ordinary > 1000, "{critical} critical, {ordinary} ordinary");
}

/// A guard writes each entry's expression. Copies of that entry then show whom its rules match, and
/// what the expression says of those requests and of any other.
#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn an_entrys_own_expression_agrees_on_its_requests_and_calls_no_other_wrongly_critical() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, cluster, webhook) = (Rng::with_seed(seed), populated(), Webhook::start());
    cluster.grant_documented_rbac(&["hook"]);
    let mut entries = vec![entry("all.example.com", webhook.client_config("/all"), everything())];
    let mut rule_sets = Vec::new();
    for section in
        [json!({})].into_iter().chain((0..5).map(|_| rules(&mut rng))).collect::<Vec<_>>()
    {
        let mut draw = |at| {
            let rule = |_| {
                let resources = [
                    "pods",
                    "pods/*",
                    "*",
                    "*/*",
                    "*/status",
                    "pods/exec",
                    "nodes",
                    "namespaces",
                    "events",
                    "deployments/scale",
                ];
                let operations = ["*", "*", "CREATE", "UPDATE", "DELETE", "CONNECT"];
                json!({"apiGroups": [rng.choice(["", "", "*", "apps"])], "apiVersions": ["*"], "resources": [rng.choice(resources)], "operations": [rng.choice(operations)]})
            };
            entry(
                &format!("e{at}.b.c"),
                webhook.client_config("/"),
                json!({"rules": Vec::from_iter((0..2).map(rule))}),
            )
        };
        cluster.configure(VALIDATING, "hook", &Vec::from_iter((0..5).map(&mut draw)));
        let config = json!({"critical": section, "cluster": {"ownNamespace": false}});
        let guard = Setup::protecting(&cluster, &["hook"], "split").with(config).start();
        guard.await_state("protected");
        drop(guard);
        for written in
            cluster.configuration(VALIDATING, "hook").unwrap()["webhooks"].as_array().unwrap()
        {
            let (at, own) = (rule_sets.len(), json!({"rules": written["rules"]}));
            let mut wide = json!({"matchConditions": written["matchConditions"]});
            merge(&mut wide, everything());
            for (role, more) in [("met", own), ("ordinary", wide)] {
                entries.push(entry(
                    &format!("{role}{at}.b.c"),
                    webhook.client_config(&format!("/{role}{at}")),
                    more,
                ));
            }
            rule_sets.push(
                serde_json::from_value::<Critical>(section.clone())
                    .unwrap()
                    .rules(&webhook_guard::policy::Installed::default()),
            );
        }
        ["hook", "hook--guard"]
            .iter()
            .for_each(|name| cluster.delete(&format!("{VALIDATING}/{name}")));
    }
    cluster.configure(VALIDATING, "cel", &entries);
    cluster.await_admission();

    let mut met = [0, 0];
    for _ in 0..300 {
        let (seen, envelope) = send_any(&mut rng, &cluster, &webhook);
        for (at, rules) in rule_sets.iter().enumerate() {
            let was_called = |role| seen.iter().any(|it| it.uri.path() == format!("/{role}{at}"));
            let (by_cel, by_rust) = (!was_called("ordinary"), rules.classify(&envelope).is_some());
            assert!(
                by_cel == by_rust || !by_cel && !was_called("met"),
                "seed {seed}: {envelope:?} at {}",
                entries[2 * at + 2]
            );
            met[usize::from(by_rust)] += usize::from(was_called("met"));
        }
    }
    assert!(met.iter().all(|count| *count > 200), "{met:?}");
}
