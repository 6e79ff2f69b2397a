//! A replica that is on hold or superseded, and a configuration on standby.

use super::*;

fn held(intent: Intent) -> Intent {
    let Intent::Protect(spec) = intent else { unreachable!() };
    Intent::Cover(spec)
}

#[test]
fn a_replica_on_hold_starts_nothing_and_changes_no_rules() {
    let held = held(spec("new", 2, Mode::Inline));
    expect(&bare(), &held, &[], State::Pending, "no fail-open copy exists yet");
    expect(&protected(), &held, &[], State::Protected, "split");
}

#[test]
fn a_replica_on_hold_or_without_a_claim_puts_back_a_reverted_condition() {
    for intent in [held(spec("new", 2, Mode::Inline)), Intent::Keep] {
        let after =
            expect(&revert(&protected()), &intent, &["Update h"], State::Protected, "split");
        assert_eq!(after, protected());
    }
}

#[test]
fn a_replica_on_hold_replaces_a_lost_twin_with_one_that_any_claim_outranks() {
    let twinless = without(&protected(), "h--guard");
    let held = held(spec("n", 9, Mode::Inline));
    let after = expect(&twinless, &held, &["Create h--guard"], State::Protected, "split");
    assert!(is_covered(&after));
    assert_eq!((twin_state(&after).stamp, twin_state(&after).settings.mode), (0, Mode::Split));
}

fn standing_by() -> Intent {
    amend(split(), |spec| spec.position = Stage::Resting.into())
}

#[test]
fn stepping_back_marks_the_twin_then_restores_the_original_then_deletes_the_twin() {
    expect(&bare(), &standing_by(), &[], State::Protected, "standby");
    let engage = amend(split(), |spec| spec.position = Stage::Engaged.into());
    let engaged =
        expect(&bare(), &engage, &["Create h--guard", "Update h"], State::Protected, "engaged");
    let inline = settle(&bare(), &spec("n", 1, Mode::Inline)).1;
    for before in [engaged, protected(), inline] {
        let way_out = ["Update h--guard", "Update h", "Delete h--guard"];
        assert_eq!(expect(&before, &standing_by(), &way_out, State::Protected, "standby"), bare());

        // Any replica finishes what another began, and any may engage again.
        let mut marked = before.clone();
        settle(&before, &standing_by()).0[0].pretend(&mut marked);
        assert_eq!(settle(&marked, &Intent::Keep).1, bare());
        let again = settle(&marked, &engage).1;
        assert!(is_covered(&again) && twin_state(&again).position.stage == Stage::Engaged);
    }
}

#[test]
fn a_shipped_condition_keeps_a_twin_on_standby() {
    let shipped = ship(&bare(), "!(theirs)");
    assert!(is_covered(&expect(
        &shipped,
        &standing_by(),
        &["Create h--guard"],
        State::Protected,
        "standby"
    )));
}

#[test]
fn on_the_way_out_the_original_is_restored_before_a_lagging_twin_is_touched() {
    let inline = settle(&bare(), &spec("n", 1, Mode::Inline)).1;
    let condition =
        conditions::unsigned(inline[&key("h")].entries[0].condition(CONDITION).unwrap());
    for before in [protected(), ship(&inline, condition)] {
        let lagging = edit(&before, "h--guard", |twin| twin.entries[0].timeout_seconds = Some(1));
        let writes = settle(&lagging, &Intent::Release(Skip::Leave)).0;
        assert_eq!(order(&writes)[0], "Update h");
    }
}
