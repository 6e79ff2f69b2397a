//! Whose settings a twin holds when guards, `rescue` and `render` disagree.

use super::*;

fn settings(intent: &Intent) -> Settings {
    let Intent::Protect(spec) = intent else { panic!("{intent:?} has no spec") };
    spec.settings.clone()
}

#[test]
fn a_guard_outranks_rescue_and_nobody_outranks_render() {
    use Maker::{Guard, Render, Rescue};
    let from = |maker, intent| if maker == Guard { intent } else { by(maker, intent) };
    for (first, second, takes_over) in [
        (Guard, Guard, true),
        (Guard, Rescue, false),
        (Guard, Render, false),
        (Rescue, Guard, true),
        (Rescue, Rescue, true),
        (Rescue, Render, false),
        (Render, Guard, false),
        (Render, Rescue, false),
    ] {
        let intents =
            [from(first, spec("old", 1, Mode::Split)), from(second, spec("new", 2, Mode::Split))];
        let before = twin_state(&settle(&bare(), &intents[0]).1);
        let after = twin_state(&settle(&settle(&bare(), &intents[0]).1, &intents[1]).1);
        let Intent::Protect(winner) = &intents[usize::from(takes_over)] else { unreachable!() };
        let held = TwinSpec {
            made_by: after.made_by,
            guard: after.guard,
            stamp: after.stamp,
            settings: after.settings,
            position: after.position,
        };
        assert_eq!((&held, after.token), (&**winner, before.token), "{first:?}, then {second:?}");
    }
}

#[test]
fn a_guard_gives_a_rendered_twin_its_address_and_leaves_its_state_to_git() {
    let rendered = by(Maker::Render, amend(split(), |spec| spec.settings.address = None));
    let before = settle(&bare(), &rendered).1;
    let after = expect(
        &before,
        &spec("new", 2, Mode::Inline),
        &["Update h--guard"],
        State::Protected,
        "split",
    );
    let url = after[&key("h--guard")].entries[0].client_config.url.as_deref().unwrap();
    assert!(url.starts_with("https://guard/twin/"), "{url}");
    assert_eq!(twin_state(&after).settings, settings(&rendered));
}

#[test]
fn only_a_newer_config_or_a_rescue_stops_a_withdrawal() {
    let mut withdrawing = protected();
    settle(&withdrawing, &Intent::Withdraw(2)).0[0].pretend(&mut withdrawing);
    let step = plan(&withdrawing, &want(&withdrawing, &spec("n", 2, Mode::Split))).remove(0);
    assert_eq!(
        (step.status.state, &*step.status.why),
        (State::Released, "the newest config does not protect it")
    );
    for intent in [spec("n", 3, Mode::Split), by(Maker::Rescue, split())] {
        let after = expect(&withdrawing, &intent, &["Update h--guard"], State::Protected, "split");
        assert!(!twin_state(&after).withdrawn);
    }
}
