//! Twins from a guard, `rescue` and `render`, the canary, an `inline` original and the CA Secret.

use std::path::Path;

use serde_json::{Value, json};

use super::{capture, releases};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, everything};
use crate::support::guard::{Guard, Setup};
use crate::support::pki::{Ca, base64};
use crate::support::webhook::Webhook;
use crate::support::{assert_has, wait_until};

const SECRET: &str = "/api/v1/namespaces/kube-system/secrets/webhook-guard-ca";
const ORIGINALS: [(&str, &str); 4] = [
    (MUTATING, "split"),
    (VALIDATING, "inlined"),
    (VALIDATING, "rescued"),
    (VALIDATING, "rendered"),
];

/// What a cluster held, with placeholders for addresses, certificates and keys.
struct Stored {
    objects: String,
    rendered: String,
}

#[test]
#[ignore = "needs kube-apiserver and kubectl: run `make test`"]
fn what_a_release_stored_opens_whole() {
    if std::env::var("CAPTURE").is_ok() {
        let stored = Stored::make();
        capture("objects.json", &stored.objects);
        capture("rendered.yaml", &stored.rendered);
    }
    releases().iter().for_each(|release| Stored::read(release).assert_opens());
}

fn guard_setup(cluster: &Cluster, names: &[&str]) -> Setup {
    Setup::protecting(cluster, names, "split")
        .with(json!({"cluster": {"protect": [{}, {"mode": "inline"}]}}))
}

pub fn configurations(cluster: &Cluster) -> Vec<Value> {
    let names = |kind| cluster.get(kind).json()["items"].as_array().unwrap().clone();
    let whole = |kind| {
        let get = move |item: Value| {
            cluster.configuration(kind, item["metadata"]["name"].as_str().unwrap()).unwrap()
        };
        names(kind).into_iter().map(get)
    };
    [MUTATING, VALIDATING].into_iter().flat_map(whole).collect()
}

/// Where each entry of each twin sends its calls. The path holds the twin's token.
fn twin_paths(cluster: &Cluster) -> Vec<Vec<String>> {
    let paths = |(kind, name): &(&str, &str)| {
        let twin = cluster.configuration(kind, &format!("{name}--guard")).unwrap();
        let urls = twin["webhooks"].as_array().unwrap().iter();
        let urls = urls.map(|entry| entry["clientConfig"]["url"].as_str().unwrap());
        let mut paths: Vec<_> =
            urls.map(|url| url.split_once("/twin/").unwrap().1.into()).collect();
        paths.dedup();
        paths
    };
    ORIGINALS.iter().map(paths).collect()
}

impl Stored {
    fn make() -> Self {
        let cluster = Cluster::start();
        let webhook = Webhook::start();
        cluster.grant_documented_rbac(&["split", "inlined"]);
        for (kind, name) in ORIGINALS {
            let more = if name == "split" { everything() } else { json!({}) };
            let config = webhook.client_config(&format!("/{name}"));
            cluster.configure(kind, name, &[entry(&format!("{name}.example.com"), config, more)]);
        }
        let guard = guard_setup(&cluster, &["split", "inlined"]).start();
        guard.await_state("protected");
        wait_until("the CA is saved", || cluster.get(SECRET).is_ok());
        cluster.run("admin", &["rescue", "rescued"]).success();
        let rendered = cluster.run("admin", &["render", "rendered"]).success().stdout;

        let secret = cluster.get(SECRET).json();
        let mut objects = configurations(&cluster);
        objects.push(secret.clone());
        for object in &mut objects {
            object["metadata"].as_object_mut().unwrap().remove("resourceVersion");
        }
        let [certificate, key] =
            ["ca.crt", "ca.key"].map(|at| secret["data"][at].as_str().unwrap());
        let anonymous = |text: &str| {
            text.replace(&guard.listen.to_string(), "GUARD-ADDRESS")
                .replace(&webhook.address.to_string(), "WEBHOOK-ADDRESS")
                .replace(&webhook.ca.base64(), "WEBHOOK-CA")
                .replace(certificate, "GUARD-CA")
                .replace(key, "GUARD-KEY")
        };
        let objects = anonymous(&serde_json::to_string_pretty(&objects).unwrap()) + "\n";
        Self { objects, rendered: anonymous(&rendered) }
    }

    fn read(release: &Path) -> Self {
        let read = |file| std::fs::read_to_string(release.join(file)).unwrap();
        Self { objects: read("objects.json"), rendered: read("rendered.yaml") }
    }

    fn assert_opens(&self) {
        let cluster = Cluster::start();
        let webhook = Webhook::start();
        let ca = Ca::new("stored-ca");
        let names = ORIGINALS.map(|(_, name)| name);
        cluster.grant_documented_rbac(&names);
        let setup = guard_setup(&cluster, &names);
        let filled = |text: &str| {
            text.replace("GUARD-ADDRESS", &setup.listen.to_string())
                .replace("WEBHOOK-ADDRESS", &webhook.address.to_string())
                .replace("WEBHOOK-CA", &webhook.ca.base64())
                .replace("GUARD-CA", &ca.base64())
                .replace("GUARD-KEY", &base64(&ca.0.key_pem))
        };
        let rendered = cluster.folder.write("rendered.yaml", filled(&self.rendered));
        restore(&cluster, &filled(&self.objects));
        cluster.tool("kubectl", &["apply", "--server-side", "-f", &rendered]).success();
        let paths = twin_paths(&cluster);
        let secret = cluster.get(SECRET).json();

        let guard = setup.start();
        guard.await_state("protected");
        assert_eq!(guard.status()["certificate"]["chain"][0]["issuer"], "CN=stored-ca");
        assert_eq!((twin_paths(&cluster), cluster.get(SECRET).json()), (paths, secret));
        assert_each_is_served(&cluster, &guard);

        let said = cluster.run("admin", &["release", "--all"]).success().stdout;
        assert_has(
            &said,
            &["deleted secret/webhook-guard-ca", "ships the guard's match condition"],
        );
        for (kind, name) in &ORIGINALS[..3] {
            let original = cluster.configuration(kind, name).unwrap();
            let entry = &original["webhooks"][0];
            assert_eq!(entry["clientConfig"], webhook.client_config(&format!("/{name}")));
            assert!(entry["matchConditions"].is_null(), "{name}");
            assert!(original["metadata"]["annotations"].is_null(), "{name}");
        }
        // The rendered twin is Git's to remove.
        assert_eq!(cluster.versions().len(), ORIGINALS.len() + 1);
    }
}

/// Straight into etcd, which keeps each uid and each field's manager.
pub fn restore(cluster: &Cluster, objects: &str) {
    let objects: Vec<Value> = serde_json::from_str(objects).unwrap();
    for object in &objects {
        let text =
            |value: &Value| value.as_str().map(|text| format!("/{text}")).unwrap_or_default();
        let kind = text(&object["kind"]).to_lowercase();
        let metadata = &object["metadata"];
        let key =
            format!("/registry{kind}s{}{}", text(&metadata["namespace"]), text(&metadata["name"]));
        cluster.put_in_etcd(&key, object);
    }
    let count = objects.iter().filter(|object| object.get("webhooks").is_some()).count();
    wait_until("the apiserver has them all", || cluster.versions().len() == count);
}

fn assert_each_is_served(cluster: &Cluster, guard: &Guard) {
    cluster.await_admission();
    cluster.try_pod("kube-system", "p").ok();
    cluster.try_pod("shop", "p").ok();
    for (kind, name) in ORIGINALS {
        let phase = if kind == MUTATING { "mutating" } else { "validating" };
        let route = format!("{name}/{phase}/{name}.example.com");
        let allowed = |class| {
            let labels = [("route", route.as_str()), ("class", class), ("outcome", "allowed")];
            guard.metric("requests_total", &labels) > Some(0.0)
        };
        assert_eq!(["critical", "ordinary"].map(allowed), [true, name == "inlined"], "{name}");
    }
}
