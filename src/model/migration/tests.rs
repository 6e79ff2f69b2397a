use serde_json::{Value, json};

use crate::admission::Phase;
use crate::model::annotations::{TWIN_STATE, Unreadable};
use crate::model::twin_state::TwinState;
use crate::model::{Configuration, Key};

fn twin(state: &str) -> Configuration {
    let mut twin = Configuration::new(Key { phase: Phase::Mutating, name: "h--guard".into() });
    twin.annotations.insert(TWIN_STATE.into(), state.into());
    twin
}

fn opened(state: &str) -> Value {
    json!(TwinState::read(&twin(state)).unwrap())
}

fn every_key() -> Value {
    json!({
        "format": 1, "madeBy": "guard", "guard": "g", "stamp": 7, "token": "t", "mode": "inline", "maxWaitMs": 3000,
        "address": {"service": {"namespace": "n", "name": "s", "port": 443}},
        "ownNamespace": true, "rules": [{"name": "r", "namespaces": ["a"]}],
        "retiring": [{"ownNamespace": false, "rules": []}], "inlineAbandoned": true, "withdrawn": true,
        "inlined": {"format": 1, "token": "t", "address": {"url": "https://g"}, "caBundle": "YQ==", "saved": {"e": {"url": "https://w"}}},
    })
}

#[test]
fn no_key_is_lost() {
    let mut expected = every_key();
    expected["format"] = json!(2);
    expected["stage"] = json!("split");
    assert_eq!(opened(&every_key().to_string()), expected);
}

#[test]
fn the_maker_and_the_standby_key_give_the_stage_and_the_mode() {
    for (made_by, standby, expected) in [
        ("guard", json!(null), ["split", "split"]),
        ("guard", json!({"engaged": {"beat": 3, "why": "it hangs"}}), ["engaged", "standby"]),
        ("guard", json!("steppingBack"), ["resting", "standby"]),
        ("rescue", json!(null), ["rescued", "standby"]),
        ("render", json!(null), ["split", "split"]),
    ] {
        let mut stored = every_key();
        stored["mode"] = json!("split");
        stored["madeBy"] = json!(made_by);
        stored["standby"] = standby;
        let state = opened(&stored.to_string());
        assert_eq!(json!([state["stage"], state["mode"]]), json!(expected), "{made_by}");
    }
}

#[test]
fn each_released_twin_opens_and_is_migrated_only_once() {
    for objects in [
        include_str!("../../../tests/suite/released/164ce1d/objects.json"),
        include_str!("../../../tests/suite/released/470c3e4/objects.json"),
        include_str!("../../../tests/suite/released/470c3e4/outage.json"),
    ] {
        let objects: Vec<Value> = serde_json::from_str(objects).unwrap();
        let annotations = objects.iter().map(|object| &object["metadata"]["annotations"]);
        let states = Vec::from_iter(annotations.filter_map(|all| all[TWIN_STATE].as_str()));
        assert!(!states.is_empty());
        for text in states {
            let stored: Value = serde_json::from_str(text).unwrap();
            let migrated = opened(text);
            assert_eq!(migrated["format"], 2);
            for key in ["madeBy", "guard", "stamp", "token", "address", "maxWaitMs", "rescued"] {
                assert_eq!(migrated[key], stored[key], "{key}");
            }
            assert_eq!(opened(&migrated.to_string()), migrated);
        }
    }
}

#[test]
fn a_damaged_state_stays_damaged() {
    for text in ["[1]", r#"{"format": 1}"#, r#"{"format": 1, "standby": "steppingBack"}"#] {
        assert_eq!(TwinState::read(&twin(text)), Err(Unreadable::Damaged), "{text}");
    }
}

#[test]
fn the_old_rendering_is_told_from_an_edit() {
    let rendered = include_str!("../../../tests/suite/released/164ce1d/rendered.yaml");
    let [_twin, patch]: [Value; 2] =
        serde_saphyr::from_multiple(rendered).unwrap().try_into().unwrap();
    let condition = patch["webhooks"][0]["matchConditions"][0]["expression"].as_str().unwrap();
    assert!(super::is_old_rendering(condition));
    for edit in ["true", "!(request.name == \"x\")", "false && IT", "IT && false", "IT\n// a note"]
    {
        assert!(!super::is_old_rendering(&edit.replace("IT", condition)), "{edit}");
    }
}
