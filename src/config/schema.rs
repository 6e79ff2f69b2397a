//! The config's JSON Schema, made from its types, and the chart held against it.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use super::values::{self, VERBATIM};
use super::{File, Source};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn generated() -> Value {
    let settings = schemars::generate::SchemaSettings::draft07();
    settings.into_generator().into_root_schema_for::<File>().into()
}

/// For each key at any depth: its types, and its choices where it has a list of them.
fn flatten(root: &Value, schema: &Value, path: &str, found: &mut BTreeMap<String, Vec<String>>) {
    let list = |key: &str| schema[key].as_array().cloned().unwrap_or_default();
    let referred =
        schema["$ref"].as_str().map(|reference| root.pointer(&reference[1..]).unwrap().clone());
    for part in ["anyOf", "allOf", "oneOf"].into_iter().flat_map(list).chain(referred) {
        flatten(root, &part, path, found);
    }
    let facts = list("type").into_iter().chain(list("enum"));
    let facts = facts.chain([schema["type"].clone(), schema["const"].clone()]);
    found
        .entry(path.into())
        .or_default()
        .extend(facts.filter_map(|fact| fact.as_str().map(Into::into)));
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        flatten(root, property, &format!("{path}.{key}"), found);
    }
    if schema["items"].is_object() {
        flatten(root, &schema["items"], &format!("{path}[]"), found);
    }
}

#[test]
fn the_published_schema_is_the_generated_one() {
    let path = format!("{ROOT}/docs/config.schema.json");
    let text = serde_json::to_string_pretty(&generated()).unwrap() + "\n";
    if std::env::var("UPDATE_SCHEMA").is_ok() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == text, "run this test with UPDATE_SCHEMA=1");
}

#[test]
fn the_chart_offers_the_configs_keys_with_their_types_and_choices() {
    let mut config = BTreeMap::new();
    let mut chart = BTreeMap::new();
    flatten(&generated(), &generated(), "", &mut config);
    flatten(&values::SCHEMA, &values::SCHEMA, "", &mut chart);
    let moved =
        ["protect", "discover", "disengageAfter", "wakeWorkloads", "record", "ownNamespace"];
    let sections = VERBATIM.iter().chain(&["routes"]).map(|key| (key, ""));
    // The chart mounts Secrets where a config names files.
    let is_own = |path: &str| {
        [".clientCert", ".clientKey", ".clientSecretName", ".caSecret", "discover.enabled"]
            .iter()
            .any(|suffix| path.contains(suffix))
    };
    for (key, section) in sections.chain(moved.iter().map(|key| (key, ".cluster"))) {
        let under = |all: &BTreeMap<String, Vec<String>>, section: &str| {
            let own = all
                .keys()
                .filter_map(|path| path.strip_prefix(section))
                .filter(|path| !is_own(path));
            Vec::from_iter(
                own.filter(|path| path.split(['.', '[']).nth(1) == Some(key)).map(str::to_owned),
            )
        };
        let paths = under(&chart, "");
        assert!(!paths.is_empty(), "{key}");
        assert_eq!(paths, under(&config, section));
        for path in paths {
            let known = &config[&format!("{section}{path}")];
            let unknown =
                chart[&path].iter().find(|fact| !fact.is_empty() && !known.contains(fact));
            assert_eq!(unknown, None, "{path}");
        }
    }
    let presets = |all: &BTreeMap<_, Vec<String>>| {
        all[".critical.presets[]"].iter().filter(|fact| *fact != "string").count()
    };
    assert_eq!(presets(&chart), presets(&config));
}

#[test]
#[ignore = "needs helm: run `make test`"]
fn values_read_as_the_config_that_helm_renders() {
    let read = |path| std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap();
    for values in [
        read("charts/webhook-guard/values.yaml"),
        read("tests/suite/shipping/every_value.yaml"),
        read("tests/suite/released/164ce1d/every-value.yaml"),
        json!({"discover": {"mode": "observe"}, "bindAddress": "::", "ownNamespace": false}).to_string(),
        json!({"placement": "controlPlane", "fullnameOverride": "g", "doctor": {"enabled": true}}).to_string(),
        json!({"releasing": ["a"], "disengageAfter": "5m", "wakeWorkloads": true, "drainSeconds": null}).to_string(),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &values).unwrap();
        let words = "template webhook-guard charts/webhook-guard -n kube-system -s templates/configmap.yaml -f";
        let output = Command::new("helm").current_dir(ROOT).args(words.split(' ')).arg(file.path()).output();
        let map: Value = serde_saphyr::from_slice(&output.unwrap().stdout).unwrap();
        let parse = |text: &str| Source::default().read_from(text.as_bytes()).unwrap();
        let mut ours = parse(&values);
let mut helms = parse(map["data"]["config.yaml"].as_str().unwrap());
        // Pasted certificates get other file names, so their text stands in for those.
        let mut inline = ours.from_values.take().unwrap();
        let data = map["data"].as_object().unwrap().iter();
        inline.extend(data.map(|(name, text)| (name.into(), text.as_str().unwrap().into())));
        for File { tls, routes, .. } in [&mut ours, &mut helms] {
            let paths = routes.iter_mut().map(|route| &mut route.backend.ca);
            for path in paths.chain(&mut tls.ca_bundle).chain(&mut tls.client_ca) {
                *path = inline.get(path).map_or(path.clone(), Into::into);
            }
        }
        assert_eq!(ours, helms);
    }
}
