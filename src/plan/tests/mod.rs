//! The order of writes, and the means to simulate a plan.

mod owners;
mod precedence;
mod restraint;
mod standby;
mod states;
mod step;

use serde_json::json;

use super::*;
use crate::admission::Phase;
use crate::model::annotations::{Address, INLINED, TWIN_STATE};
use crate::model::conditions::{self, CONDITION, set_condition};
use crate::model::stage::Stage;
use crate::model::twin_state::{Mode, Scope};
use crate::model::{Configuration, Entry};
use crate::policy::{Rule, Rules};

fn key(name: &str) -> Key {
    Key { phase: Phase::Mutating, name: name.into() }
}

fn entry(name: &str, resource: &str) -> Entry {
    let rules = json!([{"apiGroups": ["*"], "resources": [resource]}]);
    let config = json!({"url": "https://webhook/x", "caBundle": "dGhlaXJz"});
    serde_json::from_value(json!({"name": name, "clientConfig": config, "timeoutSeconds": 10, "rules": rules, "futureField": 1})).unwrap()
}

fn cluster(configurations: &[(Key, &str)]) -> Configurations {
    let original = |(key, resource): &(Key, &str)| {
        let entries = vec![entry("a.example.com", resource)];
        (
            key.clone(),
            Arc::new(Configuration {
                entries,
                uid: "uid".into(),
                ..Configuration::new(key.clone())
            }),
        )
    };
    configurations.iter().map(original).collect()
}

fn spec(namespace: &str, stamp: i64, mode: Mode) -> Intent {
    let scope = Scope {
        own_namespace: true,
        per_entry: false,
        rules: Rules::from_iter(Rule::for_namespace("r", namespace)),
        ..Scope::default()
    };
    let settings = Settings {
        mode,
        max_wait_ms: 30_000,
        address: Some(Address::Url("https://guard".into())),
        scope,
        lifeline: Default::default(),
    };
    Intent::Protect(Arc::new(TwinSpec {
        made_by: Maker::Guard,
        guard: Some("g".into()),
        stamp,
        settings,
        position: Stage::Split.into(),
    }))
}

fn want(cluster: &Configurations, intent: &Intent) -> Desired {
    let originals = cluster.values().filter(|live| !annotations::is_ours(live));
    Desired {
        intents: originals.map(|live| (live.key.clone(), intent.clone())).collect(),
        ca_bundle: Some("b3Vycw==".into()),
        seed: "s".into(),
        ..Desired::default()
    }
}

fn settle(cluster: &Configurations, intent: &Intent) -> (Vec<Write>, Configurations, Planned) {
    let (writes, after, mut steps) = simulate(cluster, &want(cluster, intent));
    assert!(steps.iter().all(|step| step.write.is_none()), "the plan never ends");
    (writes, after, steps.remove(0))
}

fn edit(
    cluster: &Configurations,
    name: &str,
    change: impl FnOnce(&mut Configuration),
) -> Configurations {
    let mut cluster = cluster.clone();
    change(Arc::make_mut(cluster.get_mut(&key(name)).unwrap()));
    cluster
}

fn bare() -> Configurations {
    cluster(&[(key("h"), "pods")])
}

fn split() -> Intent {
    spec("n", 1, Mode::Split)
}

fn protected() -> Configurations {
    settle(&bare(), &split()).1
}

/// The same, but from a command rather than a running guard.
fn by(made_by: Maker, intent: Intent) -> Intent {
    amend(intent, |spec| {
        spec.made_by = made_by;
        spec.guard = None;
    })
}

fn amend(mut intent: Intent, change: impl FnOnce(&mut TwinSpec)) -> Intent {
    let Intent::Protect(spec) = &mut intent else { panic!("{intent:?} has no spec") };
    change(Arc::make_mut(spec));
    intent
}

/// The owner writes the condition itself.
fn ship(cluster: &Configurations, condition: &str) -> Configurations {
    edit(cluster, "h", |live| {
        set_condition(&mut live.entries[0], Some(condition.into()));
        live.foreign_conditions.insert("a.example.com".into());
    })
}

fn revert(cluster: &Configurations) -> Configurations {
    edit(cluster, "h", |live| set_condition(&mut live.entries[0], None))
}

fn without(cluster: &Configurations, name: &str) -> Configurations {
    let mut cluster = cluster.clone();
    cluster.remove(&key(name));
    cluster
}

fn twin_state(cluster: &Configurations) -> TwinState {
    TwinState::read(&cluster[&key("h--guard")]).unwrap()
}

fn order(writes: &[Write]) -> Vec<String> {
    writes.iter().map(|write| format!("{:?} {}", write.action, write.object.key.name)).collect()
}

/// Checks every write that an intent leads to, and the state and reason at the end.
#[track_caller]
fn expect(
    cluster: &Configurations,
    intent: &Intent,
    writes: &[&str],
    state: State,
    why: &str,
) -> Configurations {
    let (made, after, step) = settle(cluster, intent);
    assert_eq!(order(&made), writes);
    assert_eq!(step.status.state, state, "{}", step.status.why);
    assert!(step.status.why.contains(why), "{}", step.status.why);
    after
}

fn is_covered(cluster: &Configurations) -> bool {
    let twin = cluster.get(&key("h--guard")).map_or(&[][..], |twin| &twin.entries);
    cluster[&key("h")].entries.iter().all(|entry| {
        let is_covered_by = |excluded: &str, copy: &Entry| {
            copy.name.ends_with(&entry.name)
                && copy.condition(CONDITION).unwrap().contains(excluded)
        };
        conditions::guard_conditions(entry)
            .map(conditions::excluded_by)
            .all(|excluded| twin.iter().any(|copy| is_covered_by(&excluded, copy)))
    })
}

#[test]
fn the_twin_comes_first_widens_before_a_change_and_goes_last() {
    let bare = cluster(&[(key("h"), "pods")]);
    let (writes, protected, _) = settle(&bare, &spec("old", 1, Mode::Split));
    assert_eq!(order(&writes), ["Create h--guard", "Update h"]);
    assert_eq!(protected[&key("h--guard")].entries[0].rest["futureField"], 1);

    let (writes, changed, _) = settle(&protected, &spec("new", 2, Mode::Split));
    assert_eq!(order(&writes), ["Update h--guard", "Update h", "Update h--guard"]);
    assert!(!changed[&key("h--guard")].entries[0].condition(CONDITION).unwrap().contains("old"));

    assert!(
        settle(&changed, &spec("old", 1, Mode::Split)).0.is_empty(),
        "an older config fought back"
    );
    assert!(settle(&changed, &spec("new", 3, Mode::Split)).0.is_empty(), "a restart wrote");

    let (writes, released, _) = settle(&changed, &Intent::Release(Skip::Clear));
    assert_eq!(
        (order(&writes), released),
        (vec!["Update h".to_owned(), "Delete h--guard".into()], bare)
    );
}

/// Planners with different rules each read a past state, and only versions stand between their writes.
#[test]
fn the_twin_covers_the_condition_whatever_stale_planners_and_the_owner_do() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let intents = [
            spec("one", 1, Mode::Split),
            spec("two", 2, Mode::Inline),
            spec("three", 3, Mode::Split),
            Intent::Keep,
        ];
        let mut history = vec![cluster(&[(key("h"), "*")])];
        for version in 1..60 {
            let mut now = history[history.len() - 1].clone();
            let seen = &history[history.len().saturating_sub(1 + rng.usize(..4))];
            let intent = if seed % 2 == 0 && version > 40 && rng.bool() {
                &Intent::Release(Skip::Set)
            } else {
                &intents[rng.usize(..(2 + version / 15).min(4))]
            };
            let mut write = plan(seen, &want(seen, intent)).remove(0).write;
            if rng.u8(..6) == 0 {
                let mut reverted = (*now[&key("h")]).clone();
                set_condition(&mut reverted.entries[0], None);
                write = Some(Write { action: Action::Update, object: reverted, summary: "" });
            }
            let Some(mut write) = write else { continue };
            if now.get(&write.object.key).map_or("", |live| &live.resource_version)
                == write.object.resource_version
            {
                write.object.resource_version = version.to_string();
                write.pretend(&mut now);
                assert!(is_covered(&now), "seed {seed}, version {version}");
                history.push(now);
            }
        }
    }
}

#[test]
fn an_older_replica_never_puts_back_a_condition_that_a_newer_one_is_withdrawing() {
    let older = spec("n", 1, Mode::Inline);
    let bare = cluster(&[(key("h"), "pods")]);
    let (_, mut state, _) = settle(&bare, &older);
    let (writes, after, _) = settle(&state, &Intent::Withdraw(2));
    assert_eq!((writes.len(), &after), (3, &bare));
    for write in &writes[..2] {
        write.pretend(&mut state);
        for intent in [&older, &Intent::Keep] {
            assert!(
                plan(&state, &want(&state, intent))[0]
                    .write
                    .as_ref()
                    .is_some_and(|its| writes.contains(its))
            );
        }
        assert_eq!(settle(&state, &spec("n", 3, Mode::Split)).2.status.state, State::Protected);
    }
}

#[test]
fn timeouts_share_a_budget_for_each_resource() {
    let validating = Key { phase: Phase::Validating, name: "v".into() };
    let mixed = cluster(&[
        (key("a"), "*/*"),
        (key("b"), "*"),
        (key("c"), "*/*"),
        (key("pods"), "pods"),
        (validating, "*/*"),
    ]);
    let (_, after, step) = settle(&mixed, &spec("n", 1, Mode::Split));
    let timeouts = |name| after[&key(name)].entries.iter().map(Entry::timeout).collect::<Vec<_>>();
    assert_eq!(
        (timeouts("a--guard"), timeouts("pods--guard"), step.waits.len()),
        (vec![5, 1, 2], vec![5], 3)
    );

    let many: Vec<_> = (0..5).map(|at| (key(&format!("h{at}")), "leases")).collect();
    assert!(
        settle(&cluster(&many), &spec("n", 1, Mode::Split)).2.warnings[0].contains("leases for 5s")
    );

    let quick = edit(&cluster(&[(key("h"), "pods")]), "h", |live| {
        live.entries[0].timeout_seconds = Some(1)
    });
    assert_eq!(
        settle(&quick, &spec("n", 1, Mode::Split)).1[&key("h--guard")].entries[0].timeout(),
        3
    );
}

#[test]
fn a_mutating_configuration_is_protected_whole_or_not_at_all() {
    let intent = spec("n", 1, Mode::Split);
    let (_, protected, _) = settle(&cluster(&[(key("h"), "pods")]), &intent);
    let conditions =
        (0..64).map(|at| crate::model::Condition::new(&at.to_string(), "true".into())).collect();
    let grown = edit(&protected, "h", |live| {
        live.entries.push(Entry { match_conditions: conditions, ..entry("b.example.com", "pods") })
    });
    let (_, after, step) = settle(&grown, &intent);
    assert!(
        step.status.state == State::Refused
            && after.len() == 1
            && after[&key("h")].entries[0].condition(CONDITION).is_none()
    );
}

#[test]
fn inline_keeps_whichever_half_of_a_client_config_someone_else_changed() {
    let bare = cluster(&[(key("h"), "pods")]);
    let intent = spec("n", 1, Mode::Inline);
    let (_, inlined, _) = settle(&bare, &intent);
    assert!(
        inlined[&key("h")].entries[0]
            .client_config
            .url
            .as_ref()
            .unwrap()
            .starts_with("https://guard/inline/")
    );
    assert_eq!(settle(&inlined, &Intent::Release(Skip::Leave)).1, bare);

    let newer = spec("other", 2, Mode::Inline);
    type Change = fn(&mut Configuration);
    let changes: [(Change, _, _); 3] = [
        (
            |live| live.entries[0].client_config.ca_bundle = Some("bmV3".into()),
            "https://webhook/x",
            "bmV3",
        ),
        (
            |live| live.entries[0].client_config.url = Some("https://moved".into()),
            "https://moved",
            "dGhlaXJz",
        ),
        (
            |live| {
                live.annotations = Default::default();
                live.entries = vec![entry("a.example.com", "pods")];
            },
            "https://webhook/x",
            "dGhlaXJz",
        ),
    ];
    for (change, url, bundle) in changes {
        let (_, after, step) = settle(&edit(&inlined, "h", change), &intent);
        let original = &after[&key("h")];
        let config = &after[&key("h")].entries[0].client_config;
        assert_eq!((config.url.as_deref(), config.ca_bundle.as_deref()), (Some(url), Some(bundle)));
        assert!(
            step.status.why.starts_with("split")
                && !original.annotations.contains_key(INLINED)
                && is_covered(&after)
        );
        assert!(settle(&after, &newer).2.status.why.starts_with("split"));
    }
    let annotation_lost = edit(&inlined, "h", |live| live.annotations.clear());
    assert_eq!(settle(&annotation_lost, &newer).1, settle(&inlined, &newer).1);
    // The twin has a copy of what the annotation saved, and the annotation of the twin's token.
    assert_eq!(settle(&annotation_lost, &intent).1, inlined);
    assert_eq!(settle(&without(&inlined, "h--guard"), &intent).1, inlined);
}

#[test]
fn a_shipped_condition_is_covered_as_it_is_and_outlives_a_release() {
    let shipped = ship(&bare(), "!(a) && !(b) // why");
    let (writes, after, _) = settle(&shipped, &spec("n", 1, Mode::Split));
    let twin = &after[&key("h--guard")];
    assert_eq!(
        (writes.len(), &twin.owner, twin.entries[0].condition(CONDITION)),
        (1, &None, Some("!(!(a) && !(b) // why\n)"))
    );
    assert_eq!(settle(&after, &Intent::Release(Skip::Clear)).1, after);
}

#[test]
fn a_twin_from_a_newer_release_or_another_guard_is_left_alone() {
    let (_, protected, _) = settle(&cluster(&[(key("h"), "pods")]), &spec("n", 1, Mode::Split));
    for (from, to, why) in [
        ("\"format\":2", "\"format\":3", "newer"),
        ("\"guard\":\"g\"", "\"guard\":\"other\"", "another guard"),
    ] {
        let theirs = edit(&protected, "h--guard", |twin| {
            *twin.annotations.get_mut(TWIN_STATE).unwrap() =
                twin.annotations[TWIN_STATE].replace(from, to)
        });
        let (writes, _, step) = settle(&theirs, &spec("changed", 9, Mode::Split));
        assert!(writes.is_empty() && step.status.why.contains(why));
    }
}
