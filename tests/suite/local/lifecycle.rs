//! Draining, and reloading.

use serde_json::json;
use tokio::sync::watch;

use super::{guarded, guarded_with};
use crate::support::guard::Setup;
use crate::support::webhook::{Answer, Fault, Webhook};
use crate::support::{RUNTIME, assert_has, review, under_traffic, wait_for, wait_until};

#[test]
fn sigterm_finishes_what_is_in_flight_and_then_exits() {
    let (webhook, mut guard) = guarded_with(json!({"drainDelay": "0s"}));
    let (gate, gated) = watch::channel(false);
    webhook.answer(move |seen| Answer::Gated(gated.clone(), Box::new(seen.deny("late"))));
    let in_flight = [guard.client.clone(), guard.client.clone().http2()]
        .map(|client| client.spawn_post("/?timeout=30s", review::ordinary()));
    wait_until("both are at the webhook", || webhook.seen().len() == 2);

    guard.process.signal("TERM");
    wait_until("it stops accepting", || std::net::TcpStream::connect(guard.listen).is_err());
    assert_eq!((guard.admin.get("/readyz").status, guard.admin.get("/livez").status), (503, 200));
    gate.send_replace(true);
    let replies = in_flight.map(|reply| RUNTIME.block_on(reply).unwrap().unwrap());
    assert!(
        replies.iter().all(|reply| reply.is_denial())
            && replies[0].headers["connection"] == "close"
    );
    assert!(wait_for("it exits", || guard.process.child.try_wait().unwrap()).success());
}

#[test]
fn a_kept_connection_is_told_to_close_rather_than_cut() {
    let (_webhook, guard) = guarded_with(json!({"drainDelay": "60s"}));
    guard.post(review::ordinary()).ok();
    guard.process.signal("TERM");
    wait_until("it drains", || guard.admin.get("/readyz").status == 503);
    for _kept_then_new in 0..2 {
        assert_eq!(guard.post(review::ordinary()).ok().headers["connection"], "close");
    }
}

#[test]
fn a_changed_config_is_picked_up_through_a_symlink_swap_and_a_bad_one_is_not() {
    let mut webhook = Webhook::start();
    let setup = Setup::before(&webhook);
    let mut config = setup.config.clone();
    setup.folder.project(&[("config.yaml", &config.to_string())]);
    let guard = setup.start();
    webhook.inject(Fault::Refused);
    let storage = || guard.post(review::pod("longhorn", "p")).is_bypass();

    let critical = || assert!(guard.post(review::critical()).is_bypass());
    under_traffic(critical, || {
        assert!(!storage());
        config["critical"] = json!({"rules": [{"name": "storage", "namespaces": ["longhorn"]}]});
        guard.folder.project(&[("config.yaml", &config.to_string())]);
        wait_until("the rule applies", storage);

        let missing_file = config.to_string().replace("webhook-ca.crt", "gone.crt");
        for (bad, cause) in [
            ("routes: [", "YAML"),
            ("", "empty"),
            ("rootes: []", "rootes"),
            (&missing_file, "gone.crt"),
        ] {
            guard.folder.project(&[("config.yaml", bad)]);
            wait_until("it is reported", || {
                guard.status()["configProblems"].to_string().contains(cause)
            });
            guard.await_line(cause);
            assert!(storage() && guard.metric("config_valid", &[]) == Some(0.0));
        }
        config["critical"] = json!({});
        guard.folder.project(&[("config.yaml", &config.to_string())]);
        wait_until("the rule is gone", || !storage());
    });
    wait_until("the config is valid again", || guard.metric("config_valid", &[]) == Some(1.0));
}

#[test]
fn a_reload_keeps_counters_drops_removed_routes_and_says_what_needs_a_restart() {
    let (_webhook, mut guard) = guarded();
    guard.post(review::ordinary()).ok();
    guard.reconfigure(|config| {
        let mut second = config["routes"][0].clone();
        (second["name"], second["prefix"]) = ("second".into(), "/second".into());
        config["routes"].as_array_mut().unwrap().push(second);
        config["listen"] = "127.0.0.1:1".into();
    });
    assert_has(&guard.await_line("restart the guard").to_string(), &["listen"]);
    assert_eq!((guard.count("allowed"), guard.metric("backend_healthy", &[])), (1.0, Some(2.0)));
    guard.reconfigure(|config| drop(config["routes"].as_array_mut().unwrap().remove(0)));
    wait_until("its series are gone", || {
        !guard.admin.get("/metrics").text().contains("route=\"hook\"")
    });
    assert_eq!(guard.post(review::ordinary()).status, 404);
}
