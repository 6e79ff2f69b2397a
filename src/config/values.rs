//! The chart's values, read as the config that the chart would render from them.
//!
//! `templates/_config.tpl` does the same for Helm. A test holds the two equal.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use super::{Cluster, File, Flaw, Kind, require};
use crate::text::{embedded, excerpt};

static DEFAULTS: LazyLock<Value> =
    LazyLock::new(|| embedded(include_str!("../../charts/webhook-guard/values.yaml")));
pub(super) static SCHEMA: LazyLock<Value> =
    LazyLock::new(|| embedded(include_str!("../../charts/webhook-guard/values.schema.json")));

/// Sections that go into the config as they are.
pub(super) const VERBATIM: [&str; 5] =
    ["critical", "overrides", "limits", "denialLoops", "rechecks"];
/// Keys that both kinds of file have, in different shapes.
const RESHAPED: [&str; 3] = ["tls", "routes", "doctor"];
const CONFIG_ONLY: [&str; 5] = ["listen", "admin", "reusePort", "drainDelay", "cluster"];
const SECRETS: &str = "/var/run/webhook-guard/secrets";

/// Whether it has a key that only the chart knows, and none that only a config has.
pub fn are_values(file: &Value) -> bool {
    let is_charts = |key: &String| {
        SCHEMA["properties"].get(key).is_some()
            && !VERBATIM.iter().chain(&RESHAPED).any(|shared| shared == key)
    };
    let keys = || file.as_object().into_iter().flat_map(Map::keys);
    let has_secret = |route: &Value| {
        ["caSecret", "clientSecretName"].iter().any(|key| is_set(&route["backend"][key]))
    };
    !keys().any(|key| CONFIG_ONLY.contains(&key.as_str()))
        && (keys().any(is_charts)
            || !file["tls"]["secretName"].is_null()
            || !file["doctor"]["enabled"].is_null()
            || items(&file["routes"]).any(has_secret))
}

/// Whether the file names nothing to guard, such as one with rules alone. `serve` would refuse it,
/// but it is valid as chart values, since the chart adds discovery.
pub fn lacks_a_subject(file: &Value) -> bool {
    let is_shared =
        |key: &String| VERBATIM.iter().chain(&["tls", "doctor"]).any(|shared| shared == key);
    file.as_object().is_some_and(|keys| keys.keys().all(is_shared)) && file["tls"]["cert"].is_null()
}

/// `flags` are top-level keys of the config, which win.
pub fn to_file(bytes: &[u8], flags: &Map<String, Value>) -> Result<File, Flaw> {
    let mut values = DEFAULTS.clone();
    coalesce(&mut values, File::parse(bytes, Kind::Values)?);
    check_schema(&values)?;
    check(&values)?;
    let mut inline = BTreeMap::new();
    let mut config = config(&values, &mut inline);
    flags.iter().for_each(|(key, value)| config[key] = value.clone());
    let file = File::from_value(config).map_err(|flaw| Flaw {
        key: flaw.key.strip_prefix("cluster.").unwrap_or(&flaw.key).into(),
        ..flaw
    })?;
    Ok(File { from_values: Some(inline), ..file })
}

/// As Helm does: maps merge, `null` removes a default, and anything else replaces.
fn coalesce(defaults: &mut Value, given: Value) {
    match (defaults, given) {
        (Value::Object(defaults), Value::Object(given)) => {
            for (key, value) in given {
                match value {
                    Value::Null if defaults.contains_key(&key) => drop(defaults.remove(&key)),
                    value => coalesce(defaults.entry(key).or_insert(Value::Null), value),
                }
            }
        }
        (defaults, given) => *defaults = given,
    }
}

fn check_schema(values: &Value) -> Result<(), Flaw> {
    const URL: &str = "urn:values";
    let mut compiler = boon::Compiler::new();
    let mut schemas = boon::Schemas::new();
    compiler.add_resource(URL, SCHEMA.clone()).map_err(|error| Flaw::new("", error))?;
    let schema = compiler.compile(URL, &mut schemas).map_err(|error| Flaw::new("", error))?;
    let Err(error) = schemas.validate(values, schema) else {
        return Ok(());
    };
    let first =
        std::iter::successors(Some(&error), |error| error.causes.first()).last().unwrap_or(&error);
    let key = first.instance_location.tokens.iter().map(|token| match token {
        boon::InstanceToken::Prop(name) => format!(".{name}"),
        boon::InstanceToken::Item(at) => format!("[{at}]"),
    });
    let why = format!(
        "{}; the chart's values.yaml shows each value",
        excerpt(&first.kind.to_string(), 500)
    );
    Err(Flaw::new(key.collect::<String>().trim_start_matches('.'), why))
}

/// Repeats those checks of the chart's `webhook-guard.check` that the config's own checks do not
/// cover.
fn check(values: &Value) -> Result<(), Flaw> {
    let has = |key| is_set(&values[key]);
    let why = "there is nothing to guard; leave discovery on, or name a webhook under `protect`";
    require(
        has("protect") || has("routes") || has("releasing") || discovers(values).is_some(),
        "discover.enabled",
        why,
    )?;
    let why = "routes need a certificate that your clientConfig trusts; set this";
    require(!has("routes") || is_set(&values["tls"]["secretName"]), "tls.secretName", why)?;
    let why = "it is the same as ports.webhook; give each its own";
    require(values["ports"]["admin"] != values["ports"]["webhook"], "ports.admin", why)?;
    let is_beside = values["placement"] == "controlPlane";
    let why = "placement controlPlane is reached on its node's loopback; use placement service";
    require(!is_beside || values["hostNetwork"] != false, "hostNetwork", why)?;
    let is_placed =
        !has("affinity") || is_set(&values["affinity"]["nodeAffinity"]) || has("nodeSelector");
    let why = "it replaces the control plane's selector; give it a nodeAffinity";
    require(!is_beside || is_placed, "affinity", why)?;
    let account = &values["serviceAccount"];
    let why = "with serviceAccount.create off, name the account that exists";
    require(account["create"] != false || is_set(&account["name"]), "serviceAccount.name", why)?;
    let mut needs_cluster_dns = false;
    for (at, backend) in items(&values["routes"]).map(|route| &route["backend"]).enumerate() {
        let why = "say whom to trust; set either backend.ca or backend.caSecret";
        require(
            is_set(&backend["ca"]) != is_set(&backend["caSecret"]),
            format!("routes[{at}]"),
            why,
        )?;
        let host = text(&backend["url"]).split(['/', ':']).nth(3).unwrap_or_default();
        needs_cluster_dns |= host.split('.').skip(1).any(|label| label == "svc");
    }
    let host = text(&values["apiServer"]["host"]);
    let is_name = !host.is_empty() && host.parse::<std::net::IpAddr>().is_err();
    let why =
        "a .svc route would make this depend on cluster DNS; give either one as an IP address";
    require(!(needs_cluster_dns && is_name && watches(values)), "apiServer.host", why)?;
    let rule = &values["prometheusRule"];
    if rule["enabled"] != true {
        return Ok(());
    }
    let labelled =
        rule["labelsByAlert"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    let alerts = include_str!("../../charts/webhook-guard/files/alerts.yaml");
    let mut named = items(&rule["disabled"]).map(text).chain(labelled);
    named.try_for_each(|name| {
        let why =
            format!("there is no such alert: {name}; the chart's files/alerts.yaml lists them");
        require(
            alerts.lines().any(|line| line.trim().strip_prefix("- alert: ") == Some(name)),
            "prometheusRule",
            why,
        )
    })
}

/// The mode, where discovery is on.
fn discovers(values: &Value) -> Option<&str> {
    let discover = &values["discover"];
    let is_bare = !["protect", "routes", "releasing"].iter().any(|key| is_set(&values[key]));
    let is_on = discover["enabled"].as_bool().unwrap_or(is_bare || is_set(discover));
    is_on.then(|| discover["mode"].as_str().unwrap_or("standby"))
}

fn writes(values: &Value) -> bool {
    is_set(&values["releasing"])
        || discovers(values).is_some_and(|mode| mode != "observe")
        || items(&values["protect"]).any(|protect| protect["mode"] != "observe")
}

fn watches(values: &Value) -> bool {
    writes(values) || discovers(values).is_some() || is_set(&values["protect"])
}

fn config(values: &Value, inline: &mut BTreeMap<PathBuf, String>) -> Value {
    let any = if values["bindAddress"] == "::" { "[::]" } else { "0.0.0.0" };
    let is_beside = values["placement"] == "controlPlane";
    let listen =
        format!("{}:{}", if is_beside { "127.0.0.1" } else { any }, values["ports"]["webhook"]);
    let mut as_file = |key: String, pem: &Value| {
        inline.insert(PathBuf::from(&key), text(pem).into());
        Value::from(key)
    };
    let mut config = picked(values, &VERBATIM);
    config["listen"] = listen.clone().into();
    config["admin"] = format!("{any}:{}", values["ports"]["admin"]).into();
    config["reusePort"] = true.into();
    config["drainDelay"] = format!("{}s", values["drainSeconds"].as_u64().unwrap_or(0)).into();
    if values["doctor"]["enabled"] == true {
        config["doctor"] = picked(&values["doctor"], &["interval"]);
    }

    let given = &values["tls"];
    let mut tls = picked(given, &["names", "webhookConfigs", "clientNames"]);
    if is_set(&given["secretName"]) {
        let in_secret = |key| mounted(&given["secretName"], key);
        tls["cert"] = in_secret("tls.crt");
        tls["key"] = in_secret("tls.key");
        tls["caBundle"] = writes(values).then(|| in_secret("ca.crt")).into();
    }
    for key in ["caBundle", "clientCa"].into_iter().filter(|key| is_set(&given[key])) {
        tls[key] = as_file(format!("tls.{key}"), &given[key]);
    }
    config["tls"] = tls;

    let route = |(at, route): (usize, &Value)| {
        let given = &route["backend"];
        let mut route = route.clone();
        route["backend"] = with_client(picked(given, &["url", "serverName", "clientSecretName"]));
        route["backend"]["ca"] = match &given["caSecret"] {
            Value::Null => as_file(format!("routes[{at}].backend.ca"), &given["ca"]),
            secret => mounted(&secret["name"], secret["key"].as_str().unwrap_or("ca.crt")),
        };
        route
    };
    config["routes"] = items(&values["routes"]).enumerate().map(route).collect();
    if watches(values) {
        config["cluster"] = cluster(values, is_beside.then_some(&listen));
    }
    config
}

/// Builds the `cluster` section. It assumes a release with the default name, in kube-system.
fn cluster(values: &Value, on_loopback: Option<&String>) -> Value {
    let name = values["fullnameOverride"].as_str().filter(|name| !name.is_empty());
    let name = name.map_or(Cluster::default().name, Into::into);
    let mut cluster = picked(values, &["disengageAfter", "wakeWorkloads", "record"]);
    cluster["ownNamespace"] = is_set(&values["ownNamespace"]).into();
    cluster["protect"] = items(&values["protect"]).cloned().map(with_client).collect();
    if writes(values) {
        let by_url = on_loopback.map(|listen| json!({"url": format!("https://{listen}")}));
        cluster["advertise"] = by_url.unwrap_or_else(|| json!({"service": name}));
    }
    if let Some(mode) = discovers(values) {
        cluster["discover"] = picked(&values["discover"], &["exclude"]);
        cluster["discover"]["mode"] = mode.into();
    }
    cluster["name"] = name.into();
    cluster
}

fn with_client(mut section: Value) -> Value {
    let secret = section.as_object_mut().and_then(|fields| fields.remove("clientSecretName"));
    if let Some(secret) = secret.filter(is_set) {
        section["clientCert"] = mounted(&secret, "tls.crt");
        section["clientKey"] = mounted(&secret, "tls.key");
    }
    section
}

fn mounted(secret: &Value, key: &str) -> Value {
    format!("{SECRETS}/{}/{key}", text(secret)).into()
}

/// A map of those `keys` that are set.
fn picked(section: &Value, keys: &[&str]) -> Value {
    let set = keys.iter().filter(|key| is_set(&section[key]));
    Value::Object(set.map(|key| ((*key).to_owned(), section[key].clone())).collect())
}

/// Whether a Helm template's `if` would take this value as true.
fn is_set(value: &Value) -> bool {
    ![json!(null), json!(false), json!(""), json!([]), json!({})].contains(value)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
