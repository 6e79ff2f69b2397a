//! What one replica serves, writes and reports.

use super::*;

#[test]
fn before_the_first_list_nothing_is_served_written_or_called_reachable() {
    let mut replica = Replica::new();
    replica.cache_error = Some((ApiError::Away("down".into()), true));
    let outputs = replica.pass(&Configurations::new());
    assert!(!outputs.is_ready && outputs.routes.is_empty() && outputs.writes.is_empty());
    assert_eq!((outputs.status.reachable, outputs.status.protection), (Some(false), Vec::new()));
    assert!(outputs.status.problems[0].contains("cannot be watched"));
}

#[test]
fn a_steady_state_has_a_route_for_the_twin_a_certificate_and_no_write() {
    let (mut replica, cluster) = protected();
    let outputs = replica.pass(&cluster);
    assert_eq!(states(&outputs), ["hook protected: split: critical requests go through the guard"]);
    assert!(outputs.is_ready && outputs.writes.is_empty() && outputs.status.problems.is_empty());
    assert_eq!(outputs.status.reachable, Some(true));
    let [route] = &outputs.routes[..] else { panic!("{:?}", outputs.routes) };
    let url = cluster[&key("hook--guard")].entries[0].client_config.url.clone().unwrap();
    assert_eq!(url, format!("https://guard{}", route.mounts[0].prefix));
    assert!(url.contains(&crate::text::digest(&format!("seed {}", key("hook")), 32)), "{url}");
    let bundle = cluster[&key("hook--guard")].ca_bundle();
    assert!(bundle.is_some() && bundle == cluster[&Canary::key("webhook-guard")].ca_bundle());
    assert!(
        matches!(&route.webhook.target, Target::Nowhere(why) if why.contains("does not exist"))
    );
    assert_eq!(Vec::from_iter(outputs.services), [("vendor".into(), "hook".into())]);
    let identity = outputs.signing.unwrap().mint().unwrap();
    let [caller] = &outputs.callers[..] else { panic!("{:?}", outputs.callers) };
    assert_eq!(caller.assess(&identity, Timestamp::now()).problem, None);
    assert!(
        replica.successor(json!([{"name": "hook"}]), json!([])).pass(&cluster).writes.is_empty()
    );
}

#[test]
fn each_missing_precondition_holds_new_protection_back_and_leaves_old_protection_alone() {
    type Change = fn(&mut Replica);
    let holds: [(Change, &str); 6] = [
        (
            |replica| replica.published.reach = Default::default(),
            "pending: the guard is finding out whether",
        ),
        (
            |replica| replica.watched = || Watched { namespaces: None, ..listed() },
            "pending: the guard is working out",
        ),
        (
            |replica| replica.published.platforms = None,
            "pending: the guard is finding out which CNI",
        ),
        (
            |replica| replica.watched = || Watched { bindings: None, ..listed() },
            "pending: the guard is finding out which CNI",
        ),
        (|replica| replica.service_lookup = None, "pending: its Service is being looked up"),
        (
            |replica| replica.service_lookup = Some(Err(ApiError::Forbidden("no".into()))),
            "refused: its Service cannot be looked up",
        ),
    ];
    for (change, state) in holds {
        let mut fresh = Replica::new();
        change(&mut fresh);
        let (writes, outputs) = fresh.settle(&mut cluster(&["hook"]));
        assert_eq!(writes, WAY_IN[..1], "{state}");
        assert!(
            states(&outputs)[0].starts_with(&format!("hook {state}")),
            "{:?}",
            states(&outputs)
        );
        assert_eq!(outputs.is_ready, fresh.service_lookup.is_some(), "{state}");

        let (mut running, mut cluster) = protected();
        change(&mut running);
        revert(&mut cluster);
        let (writes, outputs) = running.settle(&mut cluster);
        assert_eq!((writes, outputs.routes.len()), (vec!["Update hook".to_owned()], 1), "{state}");
        assert!(states(&outputs)[0].starts_with("hook protected"), "{state}");
    }
}

#[test]
fn a_split_whose_guard_was_never_reached_stands_by() {
    let mut replica = Replica::new();
    let mut cluster = cluster(&["hook"]);
    replica.published.reach.reached = None;
    replica.published.reach.last = Some(Err("firewall".into()));
    let (writes, outputs) = replica.settle(&mut cluster);
    assert!(writes == WAY_IN && !standby::calls_guard(&cluster));
    assert_eq!(
        states(&outputs),
        [
            "hook never-reached: standby, with a lifeline: what a cold start needs gets past it if it fails; it is not split, since firewall"
        ]
    );
}

#[test]
fn without_a_ca_there_is_no_canary_and_no_readiness() {
    let mut replica = Replica::new();
    replica.published = Published::default();
    let outputs = replica.pass(&cluster(&["hook"]));
    assert!(outputs.writes.is_empty() && !outputs.is_ready && outputs.signing.is_none());
    let ca_validity = Some(replica.config.cluster.ca_validity.0);
    let Requests { ca_validity: asked, canary_address, wants_platforms, .. } = outputs.requests;
    assert_eq!((asked, canary_address, wants_platforms), (ca_validity, None, true));
}

#[test]
fn a_refused_write_is_reported_for_as_long_as_it_is_due() {
    let (mut replica, mut cluster) = protected();
    replica.write_errors.insert(key("hook"), "forbidden".into());
    assert!(states(&replica.pass(&cluster))[0].starts_with("hook protected"));
    revert(&mut cluster);
    assert_eq!(states(&replica.pass(&cluster)), ["hook refused: forbidden"]);

    let mut fresh = Replica::new();
    fresh.write_errors.insert(Canary::key("webhook-guard"), "forbidden".into());
    let outputs = fresh.pass(&self::cluster(&["hook"]));
    assert_eq!(states(&outputs), ["hook refused: forbidden"]);
    assert_eq!(
        outputs.status.problems,
        [
            "the guard cannot write the webhook configuration in which its replicas share their state: forbidden"
        ]
    );
}

#[test]
fn a_canary_that_is_someone_elses_is_never_written() {
    let mut cluster = cluster(&["hook"]);
    let taken = Canary::key("webhook-guard");
    cluster.insert(taken.clone(), Arc::new(Configuration::new(taken)));
    let outputs = Replica::new().pass(&cluster);
    assert!(
        outputs.writes.is_empty()
            && states(&outputs)[0].contains("refused: the name of the guard's own")
    );
}

#[test]
fn a_failed_list_stops_writes_and_a_failed_watch_does_not() {
    for is_stale in [true, false] {
        let (mut replica, mut cluster) = protected();
        replica.cache_error = Some((ApiError::Away("down".into()), is_stale));
        revert(&mut cluster);
        let outputs = replica.pass(&cluster);
        assert_eq!((outputs.writes.is_empty(), outputs.routes.len()), (is_stale, 1));
        assert!(outputs.status.problems[0].contains("cannot be watched"));
    }
}

#[test]
fn no_twin_is_deleted_while_watches_fail() {
    let (older, mut cluster) = protected();
    let mut replica = older.successor(json!([]), json!([]));
    replica.cache_error = Some((ApiError::Away("down".into()), false));
    replica.settle(&mut cluster);
    assert!(cluster.contains_key(&key("hook--guard")));
    replica.cache_error = None;
    assert_eq!(replica.settle(&mut cluster).0, ["Delete hook--guard"]);
}

#[test]
fn the_newest_config_wins_and_an_older_replica_only_repairs() {
    let (mut older, mut cluster) = protected();
    let mut newer =
        older.successor(json!([{"name": "hook"}]), json!([{"namespaces": ["storage"]}]));
    newer.settle(&mut cluster);
    let (writes, outputs) = older.settle(&mut cluster);
    assert!(writes.is_empty() && outputs.status.problems[0].contains("a newer config"));
    revert(&mut cluster);
    older.settle(&mut cluster);
    assert!(condition(&cluster).contains("storage"));

    older.successor(json!([]), json!([])).settle(&mut cluster);
    assert!(older.settle(&mut cluster).0.is_empty() && !cluster.contains_key(&key("hook--guard")));
}

#[test]
fn release_all_stops_a_running_guard_and_not_one_that_starts_later() {
    let (mut running, mut cluster) = protected();
    edit(&mut cluster, &Canary::key("webhook-guard"), |live| {
        let canary = Canary { released: true, ..annotations::read(live, CANARY).unwrap() };
        annotations::write(live, CANARY, &canary);
    });
    revert(&mut cluster);
    let outputs = running.pass(&cluster);
    assert!(outputs.writes.is_empty() && states(&outputs)[0].starts_with("hook released"));
    assert_eq!((outputs.requests.ca_validity, outputs.requests.canary_address), (None, None));

    let (_, outputs) = running.successor(json!([{"name": "hook"}]), json!([])).settle(&mut cluster);
    assert!(states(&outputs)[0].starts_with("hook protected"));
    assert!(states(&running.pass(&cluster))[0].starts_with("hook released"));
}

#[test]
fn the_canary_comes_first_then_repairs_then_new_protection() {
    let (older, mut cluster) = protected();
    let mut replica = older.successor(json!([{"name": "added"}, {"name": "hook"}]), json!([]));
    replica.settle(&mut cluster);
    cluster.extend(self::cluster(&["added"]));
    cluster.remove(&key("hook--guard"));
    edit(&mut cluster, &Canary::key("webhook-guard"), |live| {
        live.entries[0].timeout_seconds = Some(30)
    });
    let expected = ["Update 0--webhook-guard-canary", "Create hook--guard", "Create added--guard"];
    assert_eq!(names(&replica.pass(&cluster).writes), expected);
}

#[test]
fn observing_probes_and_writes_nothing_and_an_absent_name_is_listed_once() {
    let protect =
        json!([{"name": "hook", "mode": "observe"}, {"name": "absent", "mode": "observe"}]);
    let mut replica = Replica::new().successor(protect, json!([]));
    replica.config.cluster.advertise = None;
    let outputs = replica.pass(&cluster(&["hook"]));
    assert_eq!(
        states(&outputs),
        ["absent missing: it does not exist", "hook observed: it is only probed"]
    );
    assert!(outputs.is_ready && outputs.writes.is_empty() && outputs.routes[0].mounts.is_empty());
    let requests = Requests {
        entry_names: ["e".into()].into(),
        event_namespaces: ["kube-system".into()].into(),
        ..Requests::default()
    };
    assert_eq!((outputs.status.reachable, outputs.requests), (None, requests));
}

#[test]
fn an_undecodable_original_is_left_alone_and_an_undecodable_twin_or_canary_is_rewritten() {
    let (mut replica, sound) = protected();
    for (damaged, writes, state) in [
        (key("hook"), &[][..], "hook refused: it cannot be decoded"),
        (key("hook--guard"), &["Update hook--guard"], "hook protected"),
        (Canary::key("webhook-guard"), &["Update 0--webhook-guard-canary"], "hook protected"),
    ] {
        let mut cluster = sound.clone();
        edit(&mut cluster, &damaged, |live| live.undecodable = Some("why".into()));
        let (made, outputs) = replica.settle(&mut cluster);
        assert_eq!(
            (made, outputs.routes.len()),
            (writes.iter().map(|write| write.to_string()).collect(), 1)
        );
        assert!(states(&outputs)[0].starts_with(state), "{:?}", states(&outputs));
    }
}

#[test]
fn a_replica_that_does_not_yet_know_its_installation_leaves_the_check_on_a_condition() {
    use crate::k8s::installation::OwnInstallation::{Holds, Unknown};
    let own = crate::model::installation::Installation::of_user(
        "system:serviceaccount:a:b",
        "webhook-guard",
    );
    let mut first = Replica::new();
    let mut cluster = cluster(&["hook"]);
    first.published.installation = own.map(Holds);
    first.settle(&mut cluster);
    for unknown in [None, Some(Unknown)] {
        cluster.remove(&key("hook--guard"));
        let mut next = Replica { published: first.published.clone(), ..Replica::new() };
        next.published.installation = unknown;
        next.settle(&mut cluster);
        assert!(
            cluster.contains_key(&key("hook--guard")) && condition(&cluster).contains("authorizer")
        );
    }
}
