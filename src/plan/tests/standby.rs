//! The twin on standby: the lifeline, direct entries, and whose waits the budget may shorten.

use super::*;
use crate::model::stage::{Mark, Path, Reason};
use crate::model::twin_state::Lifeline;
use crate::policy::Policy;

const ENTRY: &str = "a.example.com";
const INJECT: &str = "cert-manager.io/inject-ca-from";

fn standby(stage: Stage, mark: Option<Reason>) -> Intent {
    amend(spec("n", 1, Mode::Standby), |spec| {
        let policy = Policy::default();
        spec.settings.scope = Scope {
            rules: policy.rules(&crate::policy::Installed::everything()),
            per_entry: true,
            ..Scope::default()
        };
        spec.settings.lifeline = Lifeline {
            rules: policy.lifeline(&crate::policy::Installed::everything()),
            entries: [ENTRY.into()].into(),
            is_copied: false,
        };
        let mark = mark.map(|reason| Mark {
            reason,
            path: Path::Guard,
            why: "why".into(),
            by: "one".into(),
            beat: 0,
        });
        spec.position =
            Position { stage, marks: mark.into_iter().map(|mark| (ENTRY.into(), mark)).collect() };
    })
}

fn on(resource: &str, names: &[&str]) -> Configurations {
    let mut all = cluster(&Vec::from_iter(names.iter().map(|name| (key(name), resource))));
    for live in all.values_mut().map(Arc::make_mut) {
        live.entries[0].rest["rules"][0]["operations"] = json!(["*"]);
    }
    all
}

/// Each entry's prefix, whether it is direct, and its timeout.
fn parts(cluster: &Configurations) -> Vec<(&str, bool, u32)> {
    let direct = &cluster[&key("h")].entries[0].client_config;
    let entries = cluster[&key("h--guard")].entries.iter();
    entries
        .map(|entry| {
            (entry.name.split('.').next().unwrap(), entry.client_config == *direct, entry.timeout())
        })
        .collect()
}

#[test]
fn the_lifeline_is_direct_follows_its_original_and_is_kept_off_tenants_requests() {
    let bare = edit(&on("*", &["h"]), "h", |live| {
        live.annotations.insert(INJECT.into(), "certs/hook".into());
        live.entries.push(entry("other.example.com", "widgets"));
        let theirs = json!({"matchExpressions": [{"key": "team", "operator": "Exists"}]});
        live.entries[0].rest.insert("namespaceSelector".into(), theirs);
    });
    let resting = standby(Stage::Resting, None);
    let after =
        expect(&bare, &resting, &["Create h--guard", "Update h"], State::Protected, "lifeline");
    assert_eq!(
        parts(&after),
        [
            ("webhook-guard-start", true, 10),
            ("webhook-guard-leases", true, 4),
            ("webhook-guard-nodes", true, 8)
        ]
    );
    assert!(is_covered(&after) && after[&key("h")].entries[1] == bare[&key("h")].entries[1]);
    let twin = &after[&key("h--guard")];
    let selector = twin.entries[0].matcher().namespace_selector;
    let selects = |name: &str, key: &str| {
        selector.matches(
            &[("kubernetes.io/metadata.name".into(), name.into()), (key.into(), "a".into())].into(),
        )
    };
    assert_eq!(
        [selects("kube-system", "team"), selects("kube-system", "x"), selects("shop", "team")],
        [true, false, false]
    );
    assert_eq!(twin.annotations[INJECT], "certs/hook");

    let rotated =
        edit(&after, "h", |live| live.entries[0].client_config.ca_bundle = Some("bmV3".into()));
    assert_eq!(
        parts(&expect(&rotated, &Intent::Keep, &["Update h--guard"], State::Protected, "")),
        parts(&after)
    );
    let engaged = settle(&after, &standby(Stage::Engaged, Some(Reason::Failing))).1;
    assert!(!engaged[&key("h--guard")].annotations.contains_key(INJECT));
}

#[test]
fn every_move_between_stages_keeps_the_condition_covered_after_each_write() {
    let stages = [
        standby(Stage::Resting, None),
        standby(Stage::Engaged, Some(Reason::Suspected)),
        standby(Stage::Engaged, Some(Reason::Failing)),
        standby(Stage::Skipped, None),
        standby(Stage::Split, None),
        amend(standby(Stage::Resting, None), |spec| spec.settings.lifeline.is_copied = true),
        amend(standby(Stage::Engaged, None), |spec| spec.settings.lifeline.is_copied = true),
        amend(standby(Stage::Resting, None), |spec| spec.settings.lifeline.entries.clear()),
    ];
    for (from, to) in itertools::iproduct!(&stages, &stages) {
        let mut cluster = settle(&on("*", &["h"]), from).1;
        for write in settle(&cluster.clone(), to).0 {
            write.pretend(&mut cluster);
            let condition = cluster[&key("h")].entries[0].condition(CONDITION);
            let is_wide = condition.is_some_and(|text| !crate::policy::cel::is_confined(text));
            assert!(is_covered(&cluster) && (!is_wide || parts(&cluster)[0].0 == "webhook-guard"));
        }
        assert_eq!(cluster, settle(&on("*", &["h"]), to).1);
    }
}

#[test]
fn a_step_back_narrows_the_twin_in_a_write_of_its_own_even_where_the_original_needs_none() {
    let resting = standby(Stage::Resting, None);
    let engaged = standby(Stage::Engaged, None);
    let mut cluster = settle(&on("pods", &["h"]), &resting).1;
    let way_in = settle(&cluster.clone(), &engaged).0;
    way_in[0].pretend(&mut cluster);
    let way_out = settle(&cluster, &resting).0;
    assert_eq!(Vec::from_iter(way_out.iter().map(Write::uncovers)), [false, true]);
    assert!(!way_in.iter().any(Write::uncovers));
}

#[test]
fn a_suspicion_shortens_no_wait_and_a_failure_brings_the_budget() {
    let bare = on("pods", &["h", "i", "j", "k", "l", "m"]);
    let parts_at = |stage, mark| {
        let cluster = settle(&bare, &standby(stage, mark)).1;
        let waits = timeouts::twin_waits(
            &cluster[&key("h")].entries[0],
            Some(&cluster[&key("h--guard")]),
            &twin_state(&cluster),
        );
        (
            Vec::from_iter(parts(&cluster).iter().map(|part| part.2)),
            [waits.for_others, waits.for_lifeline].map(|waits| waits.rest.as_millis()),
        )
    };
    assert_eq!(parts_at(Stage::Resting, None).0, [4]);
    assert_eq!(parts_at(Stage::Engaged, None).0, [10, 4]);
    assert_eq!(parts_at(Stage::Engaged, Some(Reason::Suspected)), (vec![12, 4], [10_750, 3_750]));
    assert_eq!(parts_at(Stage::Engaged, Some(Reason::Failing)).0, [4, 4]);
    assert_eq!(parts_at(Stage::Rescued, None).0, [4, 4]);
}

#[test]
fn a_suspected_entry_that_has_no_lifeline_keeps_its_whole_timeout_on_leases() {
    let suspected = amend(standby(Stage::Engaged, Some(Reason::Suspected)), |spec| {
        spec.settings.lifeline.entries.clear()
    });
    assert_eq!(parts(&settle(&on("*", &["h"]), &suspected).1), [("webhook-guard", false, 12)]);
}

#[test]
fn a_command_that_has_written_the_twin_leaves_it_to_a_guard_and_still_takes_back_a_release() {
    let released = settle(&on("pods", &["h"]), &Intent::Release(Skip::Set)).1;
    let mut desired = want(&released, &by(Maker::Rescue, standby(Stage::Rescued, None)));
    let mut cluster = released.clone();
    let write = plan(&cluster, &desired).remove(0).write.unwrap();
    desired.note_written(&write.object);
    assert_eq!(order(&simulate(&cluster, &desired).0), ["Create h--guard", "Update h"]);

    write.pretend(&mut cluster);
    let adopted =
        settle(&simulate(&cluster, &desired).1, &standby(Stage::Rescued, Some(Reason::Failing))).1;
    assert!(twin_state(&adopted).calls_guard() && simulate(&adopted, &desired).0.is_empty());
}

#[test]
fn a_migrated_state_is_written_back_unless_git_owns_it() {
    for (made_by, format) in [("guard", 2), ("rescue", 2), ("render", 1)] {
        let stored = |twin: &Configuration| -> serde_json::Value {
            serde_json::from_str(&twin.annotations[TWIN_STATE]).unwrap()
        };
        let old = edit(&protected(), "h--guard", |twin| {
            let mut state = stored(twin);
            state.as_object_mut().unwrap().remove("stage");
            state["format"] = json!(1);
            state["madeBy"] = json!(made_by);
            twin.annotations.insert(TWIN_STATE.into(), state.to_string());
        });
        let after = settle(&old, &Intent::Keep).1;
        assert_eq!(stored(&after[&key("h--guard")])["format"], format, "{made_by}");
    }
}

#[test]
fn it_says_beforehand_what_it_would_refuse() {
    let Intent::Protect(spec) = standby(Stage::Engaged, None) else { unreachable!() };
    let taken = cluster(&[(key("h"), "pods"), (key("h--guard"), "pods")]);
    assert!(refusal(&taken, &key("h"), (*spec).clone()).unwrap().contains("is taken"));
    assert_eq!(refusal(&bare(), &key("h"), (*spec).clone()), None);
}

#[test]
fn a_mark_that_is_renewed_on_every_pass_does_not_delay_the_condition() {
    let resting = settle(&on("pods", &["h"]), &standby(Stage::Resting, None)).1;
    for mut cluster in [on("pods", &["h"]), resting] {
        let mut written = Vec::new();
        for beat in 0..4 {
            let engaged = amend(standby(Stage::Engaged, Some(Reason::Failing)), |spec| {
                let mark = spec.position.marks.get_mut(ENTRY).unwrap();
                mark.beat = beat;
                mark.why = format!("failure {beat}");
            });
            let write = plan(&cluster, &want(&cluster, &engaged)).remove(0).write.unwrap();
            write.pretend(&mut cluster);
            assert!(is_covered(&cluster));
            written.push(write.object.key.name);
        }
        assert_eq!(written, ["h--guard", "h", "h--guard", "h--guard"]);
    }
}
