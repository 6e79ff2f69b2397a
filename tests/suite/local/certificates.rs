//! Both sides' chains, and rotation through files.

use serde_json::json;

use super::guarded;
use crate::support::client::Client;
use crate::support::guard::{Guard, Setup};
use crate::support::pki::{Ca, days};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{assert_has, review, under_traffic, wait_until};

fn is_served_under(guard: &Guard, ca: &Ca) -> bool {
    Client::tls(guard.listen, &ca.pem()).send("POST", "/", &[], review::ordinary()).is_ok()
}

#[test]
fn probes_judge_the_webhooks_chain_with_no_traffic() {
    let mut webhook = Webhook::start();
    webhook.ca = Ca::valid("short-lived", days(-1, 10));
    webhook.cure();
    let guard = Setup::before(&webhook).start();
    let of_backend = |name| guard.metric(name, &[("route", "hook"), ("side", "backend")]);
    wait_until("it is trusted", || of_backend("certificate_trusted") == Some(1.0));
    // The root ends before the certificate does.
    assert_eq!(
        of_backend("certificate_expiry_timestamp_seconds"),
        Some(webhook.ca.0.certificate.not_after.as_second() as f64)
    );
    assert!(guard.metric("certificate_expiry_timestamp_seconds", &[("side", "guard")]).is_some());
    assert_eq!(guard.metric("certificate_trusted", &[("side", "guard")]), None);

    webhook.inject(Fault::WrongName);
    wait_until("it is not", || of_backend("certificate_trusted") == Some(0.0));
    assert_has(&guard.status_text(), &["wrong-name", "other.example", "Reissue"]);

    webhook.ca = Ca::new("renewed");
    webhook.cure();
    guard.folder.write("webhook-ca.crt", webhook.ca.pem());
    wait_until("the new bundle is in force", || of_backend("certificate_trusted") == Some(1.0));
    assert!(webhook.seen().is_empty());
}

#[test]
fn a_mismatch_of_the_guards_own_chain_is_reported_and_stops_nothing() {
    let webhook = Webhook::start();
    let setup = Setup::before(&webhook)
        .with(json!({"tls": {"caBundle": "bundle.crt", "names": ["localhost"]}}));
    setup.folder.write("bundle.crt", Ca::new("guard-ca").pem());
    let mut guard = setup.start();
    assert_eq!(guard.metric("certificate_trusted", &[("side", "guard")]), Some(0.0));
    assert_eq!(guard.status()["certificate"]["problem"]["code"], "same-name-other-key");
    assert_has(
        &guard.await_line("certificate mismatch").to_string(),
        &["different key", "caBundle"],
    );
    guard.post(review::ordinary()).ok();

    guard.folder.write("bundle.crt", guard.ca.pem());
    wait_until("it is trusted", || {
        guard.metric("certificate_trusted", &[("side", "guard")]) == Some(1.0)
    });
    guard.reconfigure(|config| {
        config["tls"]["names"] = json!(["localhost", "guard.kube-system.svc"])
    });
    wait_until("the name is missed", || {
        guard.status()["certificate"]["problem"]["code"] == "wrong-name"
    });
}

#[test]
fn a_new_certificate_is_held_back_until_the_bundle_trusts_it() {
    let (webhook, old, new) = (Webhook::start(), Ca::new("old"), Ca::new("new"));
    let setup = Setup::before(&webhook)
        .with(json!({"tls": {"cert": "tls.crt", "key": "tls.key", "caBundle": "ca.crt"}}));
    let (first, second) = (old.loopback(), new.loopback());
    setup.folder.project(&[
        ("tls.crt", &first.certificate),
        ("tls.key", &first.key),
        ("ca.crt", &old.pem()),
    ]);
    let guard = setup.start();
    let on_a_new_connection = || {
        drop(
            Client::tls(guard.listen, &(old.pem() + &new.pem())).post("/", review::ordinary()).ok(),
        )
    };
    under_traffic(on_a_new_connection, || {
        guard.folder.project(&[
            ("tls.crt", &second.certificate),
            ("tls.key", &second.key),
            ("ca.crt", &old.pem()),
        ]);
        wait_until("it is held back", || guard.metric("certificate_held_back", &[]) == Some(1.0));
        assert!(is_served_under(&guard, &old) && guard.status()["certificate"]["trusted"] == true);
        assert_has(&guard.status_text(), &["held back"]);

        guard.folder.project(&[
            ("tls.crt", &second.certificate),
            ("tls.key", &second.key),
            ("ca.crt", &new.pem()),
        ]);
        wait_until("it is served", || is_served_under(&guard, &new));
    });
}

#[test]
fn a_half_written_pair_is_never_served_and_a_bad_config_does_not_stop_a_rotation() {
    let (_webhook, guard) = guarded();
    let new = Ca::new("new");
    let issued = new.loopback();
    guard.folder.write("config.yaml", "typo: 1");
    let cut_in_the_second_block = issued.certificate.clone() + &new.pem()[..100];
    for (file, contents, cause) in [
        ("guard.crt", "", "empty"),
        ("guard.crt", &issued.certificate, "does not match"),
        ("guard.crt", &cut_in_the_second_block, "cut short"),
        ("guard.key", &issued.key, "cut short"),
    ] {
        guard.folder.write(file, contents);
        wait_until("it is reported", || {
            guard.status()["configProblems"].to_string().contains(cause)
        });
        assert!(is_served_under(&guard, &guard.ca));
    }
    guard.folder.write("guard.crt", issued.certificate);
    wait_until("the whole pair is served", || is_served_under(&guard, &new));
}
