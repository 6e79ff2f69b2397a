//! What owners, GitOps tools and backups do to a pair.

use super::*;
use crate::model::Condition;
use crate::model::annotations::{GARDENER_OPT_OUT, SKIP};
use crate::model::conditions::RENDERED;
use crate::model::installation::{Installation, while_installed};

fn installation(account: &str) -> Option<Installation> {
    Installation::of_user(&format!("system:serviceaccount:ns:{account}"), "g")
}

fn installed(intent: Intent) -> Intent {
    amend(intent, |spec| spec.settings.scope.installation = installation("ours"))
}

fn asked(cluster: &Configurations, name: &str) -> Vec<Installation> {
    Installation::all_in(&cluster[&key(name)].entries[0]).collect()
}

fn restored(cluster: &Configurations) -> Configurations {
    edit(cluster, "h", |live| {
        live.uid = "new".into();
        live.foreign_conditions.insert("a.example.com".into());
    })
}

fn rendered(cluster: &Configurations, covered: &str) -> Configurations {
    let condition = Condition::new(RENDERED, conditions::excluding(covered));
    edit(cluster, "h", |live| live.entries[0].match_conditions.push(condition))
}

fn names(cluster: &Configurations, name: &str) -> Vec<String> {
    cluster[&key(name)].entries[0]
        .match_conditions
        .iter()
        .map(|condition| condition.name.clone())
        .collect()
}

#[test]
fn a_restored_condition_takes_new_rules_and_is_released() {
    for before in [restored(&protected()), without(&restored(&protected()), "h--guard")] {
        let changed = settle(&before, &spec("new", 2, Mode::Split)).1;
        assert!(changed[&key("h")].entries[0].condition(CONDITION).unwrap().contains("\"new\""));
        assert!(is_covered(&changed) && changed[&key("h--guard")].owner.is_some());
        let (_, released, step) = settle(&before, &Intent::Release(Skip::Clear));
        assert_eq!((released.len(), names(&released, "h"), step.warnings), (1, vec![], vec![]));
    }
}

#[test]
fn a_restored_condition_that_is_unsigned_counts_as_the_owners_and_stays_covered() {
    let unsigned = edit(&protected(), "h", |live| {
        let text = conditions::unsigned(live.entries[0].condition(CONDITION).unwrap()).to_owned();
        set_condition(&mut live.entries[0], Some(text));
    });
    let before = restored(&unsigned);
    for intent in [spec("new", 2, Mode::Split), Intent::Release(Skip::Clear)] {
        let after = settle(&before, &intent).1;
        assert_eq!(after[&key("h")].entries, before[&key("h")].entries);
        assert!(is_covered(&after) && after[&key("h--guard")].owner.is_none());
    }
}

#[test]
fn a_rendered_condition_replaces_ours_and_keeps_its_twin_through_a_release() {
    let shipped = settle(&rendered(&protected(), "theirs"), &split()).1;
    assert_eq!([names(&shipped, "h"), names(&shipped, "h--guard")], [[RENDERED], [CONDITION]]);
    assert!(is_covered(&shipped) && shipped[&key("h--guard")].owner.is_none());
    let (_, released, step) = settle(&shipped, &Intent::Release(Skip::Set));
    assert!(is_covered(&released) && step.warnings[0].contains(RENDERED));
    assert!(is_covered(&settle(&without(&released, "h--guard"), &split()).1));
}

#[test]
fn a_rendered_condition_that_asks_about_another_installation_gets_ours_beside_it() {
    for (account, expected) in [("ours", &[RENDERED][..]), ("gone", &[RENDERED, CONDITION])] {
        let shipped =
            rendered(&bare(), &while_installed("theirs".into(), installation(account).as_ref()));
        let after = settle(&shipped, &installed(split())).1;
        assert!(names(&after, "h") == expected && is_covered(&after), "{account}");
    }
}

#[test]
fn both_sides_ask_about_the_installation_except_under_inline() {
    let split = installed(split());
    let inline = installed(spec("n", 1, Mode::Inline));
    let inlined = settle(&bare(), &inline).1;
    let moved = edit(&inlined, "h", |live| {
        live.entries[0].client_config.url = Some("https://moved".into())
    });
    assert_eq!(asked(&inlined, "h"), []);
    for after in [settle(&protected(), &split).1, settle(&moved, &inline).1] {
        for name in ["h", "h--guard"] {
            assert_eq!(asked(&after, name), Vec::from_iter(installation("ours")));
        }
    }
}

fn behind_a_service(path: Option<&str>) -> Configurations {
    let config =
        json!({"service": {"namespace": "n", "name": "s", "path": path, "later": 1}, "later": 2});
    edit(&bare(), "h", |live| {
        live.entries[0].client_config = serde_json::from_value(config).unwrap()
    })
}

fn inline_by_service() -> Intent {
    let address = Address::Service { namespace: "own".into(), name: "guard".into(), port: 8443 };
    amend(spec("n", 1, Mode::Inline), |spec| spec.settings.address = Some(address))
}

#[test]
fn inline_gives_way_to_split_where_the_owner_could_not_apply_or_nothing_could_be_saved() {
    let large = edit(&bare(), "h", |live| {
        live.entries[0].client_config.ca_bundle = Some("A".repeat(250_000))
    });
    for (before, intent, why) in [
        (behind_a_service(None), spec("n", 1, Mode::Inline), "set both"),
        (bare(), inline_by_service(), "set both"),
        (large, spec("n", 1, Mode::Inline), "too large"),
    ] {
        let after =
            expect(&before, &intent, &["Create h--guard", "Update h"], State::Protected, why);
        let config = |cluster: &Configurations| cluster[&key("h")].entries[0].client_config.clone();
        assert_eq!(config(&after), config(&before));
    }
}

#[test]
fn an_apply_that_takes_back_part_of_a_service_leaves_nothing_of_the_guards() {
    let inlined = settle(&behind_a_service(None), &inline_by_service()).1;
    let applied = edit(&inlined, "h", |live| {
        let service = live.entries[0].client_config.service.as_mut().unwrap();
        service.namespace = "n".into();
        service.name = "s".into();
    });
    let after = settle(&applied, &inline_by_service()).1;
    assert_eq!(
        after[&key("h")].entries[0].client_config,
        behind_a_service(None)[&key("h")].entries[0].client_config
    );
}

#[test]
fn fields_of_a_later_kubernetes_survive_every_write() {
    let theirs =
        serde_json::from_value(json!({"name": "theirs", "expression": "true", "later": 3}))
            .unwrap();
    let mut state = edit(&behind_a_service(Some("/x")), "h", |live| {
        live.entries[0].match_conditions.push(theirs)
    });
    for intent in [by(Maker::Rescue, split()), inline_by_service(), Intent::Release(Skip::Set)] {
        let writes;
        (writes, state, _) = settle(&state, &intent);
        let entry = json!(
            writes.iter().rfind(|write| write.object.key == key("h")).unwrap().object.entries[0]
        );
        let found =
            ["/clientConfig/service/later", "/clientConfig/later", "/matchConditions/0/later"];
        assert_eq!(
            found.map(|at| entry.pointer(at).and_then(|value| value.as_u64())),
            [1, 2, 3].map(Some)
        );
    }
}

#[test]
fn a_release_holds_without_its_annotation_and_unmarking_changes_nothing_else() {
    let desired = Desired { skipped: [key("h")].into(), ..want(&bare(), &split()) };
    let (writes, _, steps) = simulate(&bare(), &desired);
    assert_eq!((writes, steps[0].status.state), (vec![], State::Released));
    let marked =
        edit(&protected(), "h", |live| drop(live.annotations.insert(SKIP.into(), "true".into())));
    assert_eq!(settle(&marked, &Intent::Unmark).1, protected());
}

#[test]
fn a_configuration_without_entries_is_not_called_protected() {
    let empty = edit(&protected(), "h", |live| live.entries.clear());
    assert_eq!(settle(&empty, &split()).2.status.state, State::Observed);
}

#[test]
fn a_twin_opts_out_of_gardeners_edits() {
    assert_eq!(protected()[&key("h--guard")].labels[GARDENER_OPT_OUT], "true");
}
