//! The state, the reason and the writes, for each situation that a configuration can be in.

use super::*;
use crate::model::annotations::{CANARY, SKIP};

const WAY_IN: &[&str] = &["Create h--guard", "Update h"];
const WAY_OUT: &[&str] = &["Update h", "Delete h--guard"];

fn annotate(cluster: &Configurations, name: &str, annotation: &str, value: &str) -> Configurations {
    edit(cluster, name, |live| drop(live.annotations.insert(annotation.into(), value.into())))
}

#[test]
fn it_is_pending_until_the_last_write_is_made() {
    let mut state = bare();
    for write in settle(&state, &split()).0 {
        assert_eq!(plan(&state, &want(&state, &split()))[0].status.state, State::Pending);
        write.pretend(&mut state);
    }
    expect(&state, &split(), &[], State::Protected, "split: critical requests go through");
}

#[test]
fn the_reason_says_where_requests_go() {
    let unserved = amend(split(), |spec| spec.settings.address = None);
    expect(&bare(), &unserved, WAY_IN, State::Protected, "no guard serves its fail-open copy");
    let inline = spec("n", 1, Mode::Inline);
    let inlined = settle(&bare(), &inline).1;
    expect(&inlined, &inline, &[], State::Protected, "inline: every request");
    let moved = edit(&inlined, "h", |live| {
        live.entries[0].client_config.url = Some("https://moved".into())
    });
    assert!(plan(&moved, &want(&moved, &inline))[0].status.why.contains("someone else changed"));
    assert!(settle(&moved, &inline).2.status.why.contains("someone else changed"));
}

#[test]
fn each_write_to_the_original_says_what_it_changes() {
    let summary = |cluster: &Configurations, intent: Intent| {
        settle(cluster, &intent)
            .0
            .iter()
            .find(|write| write.object.key == key("h"))
            .unwrap()
            .summary
    };
    assert!(summary(&bare(), split()).starts_with("add the match condition"));
    assert!(summary(&protected(), Intent::Release(Skip::Leave)).starts_with("remove"));
    assert!(
        summary(&protected(), spec("new", 2, Mode::Split)).contains("condition or clientConfig")
    );
    assert!(summary(&bare(), Intent::Release(Skip::Set)).contains("annotations"));
}

#[test]
fn a_twin_goes_with_its_original_unless_it_was_rendered() {
    let desired = want(&bare(), &split());
    let (writes, _, steps) = simulate(&without(&protected(), "h"), &desired);
    assert_eq!(
        (order(&writes), steps[0].status.state),
        (vec!["Delete h--guard".into()], State::Missing)
    );

    let rendered = settle(&bare(), &by(Maker::Render, split())).1;
    assert_eq!(rendered[&key("h--guard")].owner, None);
    assert_eq!(protected()[&key("h--guard")].owner, Some(("h".into(), "uid".into())));
    for cluster in [without(&rendered, "h"), Configurations::new()] {
        let (writes, _, steps) = simulate(&cluster, &desired);
        assert_eq!((writes, steps[0].status.state), (Vec::new(), State::Missing));
    }
}

#[test]
fn what_is_not_listed_is_left_alone() {
    assert_eq!(plan(&revert(&protected()), &Desired::default()), []);
}

#[test]
fn the_guards_own_configurations_get_no_twin() {
    let canary = annotate(&bare(), "h", CANARY, "{}");
    let step = plan(&canary, &want(&bare(), &split())).remove(0);
    assert_eq!((step.status.state, step.write), (State::Refused, None));
    assert!(step.status.why.contains("the guard's own"));
}

#[test]
fn someone_elses_configuration_under_the_twins_name_is_never_touched() {
    let mut taken = protected();
    taken.extend(cluster(&[(key("h--guard"), "pods")]));
    let (writes, _, steps) = simulate(&taken, &want(&bare(), &split()));
    assert_eq!((writes, steps[0].status.state), (Vec::new(), State::Refused));
    assert!(steps[0].status.why.contains("is taken"));

    let (writes, _, steps) = simulate(&taken, &want(&bare(), &Intent::Release(Skip::Leave)));
    assert_eq!((order(&writes), steps[0].status.state), (vec!["Update h".into()], State::Released));
}

#[test]
fn a_twin_with_a_damaged_state_is_rewritten_or_released() {
    let stripped = edit(&protected(), "h--guard", |twin| twin.annotations.clear());
    for damaged in [annotate(&protected(), "h--guard", TWIN_STATE, "{"), stripped] {
        let after = expect(&damaged, &split(), &["Update h--guard"], State::Protected, "split");
        assert_eq!(after, protected());
        expect(&damaged, &Intent::Keep, &[], State::Pending, "no fail-open copy");
        expect(&damaged, &Intent::Release(Skip::Leave), WAY_OUT, State::Released, "released");
    }
}

#[test]
fn a_name_too_long_for_a_twin_is_refused() {
    expect(&cluster(&[(key(&"h".repeat(250)), "pods")]), &split(), &[], State::Refused, "too long");
}

#[test]
fn a_validating_configuration_keeps_its_twin_when_a_new_entry_cannot_be_split() {
    let validating = Key { phase: Phase::Validating, name: "v".into() };
    let grow = |mut cluster: Configurations| {
        Arc::make_mut(cluster.get_mut(&validating).unwrap())
            .entries
            .push(entry(&"e".repeat(250), "pods"));
        cluster
    };
    let bare = cluster(&[(validating.clone(), "pods")]);
    expect(&grow(settle(&bare, &split()).1), &split(), &[], State::Refused, "too long");
    expect(&grow(bare), &split(), &[], State::Refused, "too long");
}

#[test]
fn the_skip_annotation_keeps_guards_away_until_a_rescue() {
    let skipped =
        expect(&protected(), &Intent::Release(Skip::Set), WAY_OUT, State::Released, "released");
    expect(&skipped, &split(), &[], State::Released, SKIP);
    expect(&annotate(&protected(), "h", SKIP, "true"), &split(), WAY_OUT, State::Released, SKIP);
    expect(&skipped, &Intent::Release(Skip::Leave), &[], State::Released, "released");
    assert_eq!(settle(&skipped, &Intent::Release(Skip::Clear)).1, bare());

    let rescued = expect(&skipped, &by(Maker::Rescue, split()), WAY_IN, State::Protected, "split");
    assert!(!rescued[&key("h")].annotations.contains_key(SKIP));
}

#[test]
fn a_release_warns_only_of_a_condition_that_it_must_leave() {
    let warnings = |cluster| settle(&cluster, &Intent::Release(Skip::Leave)).2.warnings;
    assert!(warnings(protected()).is_empty());
    assert!(
        warnings(ship(&bare(), "!(theirs)"))[0]
            .contains("its owner ships the guard's match condition")
    );
}

#[test]
fn an_edit_of_our_condition_is_undone_but_what_164ce1d_rendered_is_shipped() {
    let ours = protected()[&key("h")].entries[0].condition(CONDITION).unwrap().to_owned();
    let writes = ["Update h--guard", "Update h", "Update h--guard"];
    let undone =
        expect(&ship(&protected(), "!(edited)"), &split(), &writes, State::Protected, "split");
    assert_eq!(undone[&key("h")].entries[0].condition(CONDITION), Some(&*ours));

    let shipped = expect(
        &ship(&protected(), conditions::unsigned(&ours)),
        &split(),
        &["Update h--guard"],
        State::Protected,
        "split",
    );
    assert_eq!(shipped[&key("h--guard")].owner, None);
}

#[test]
fn a_twin_keeps_its_bundle_where_none_is_given() {
    let bundle = protected()[&key("h--guard")].entries[0].client_config.ca_bundle.clone();
    assert_eq!(bundle.as_deref(), Some("b3Vycw=="));
    let desired = Desired { ca_bundle: None, ..want(&bare(), &split()) };
    assert_eq!(simulate(&protected(), &desired).0, []);
}

#[test]
fn a_state_has_one_name_in_metrics_and_in_json() {
    use State::*;
    for state in [Protected, Pending, Observed, NeverReached, Contested, Released, Missing, Refused]
    {
        assert_eq!(json!(state), state.as_ref());
    }
}
