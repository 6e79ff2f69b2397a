//! `check`, on files as people hand them over. Its verdicts are judged in `cluster::chains`.

use serde_json::Value;

use crate::support::guard::{Output, run};
use crate::support::pki::{Ca, base64, days};
use crate::support::webhook::{Fault, Webhook};
use crate::support::{Folder, assert_has};

fn check(bundle: impl AsRef<[u8]>, chain: impl AsRef<[u8]>, more: &[&str]) -> Output {
    let folder = Folder::new();
    let files =
        ["--ca-bundle", &folder.write("bundle", bundle), "--cert", &folder.write("chain", chain)];
    let output = run(&[&["check", "--name", "hook.ns.svc"], &files[..], more].concat());
    assert!(!output.stdout.contains("PRIVATE") && !output.stderr.contains("PRIVATE"));
    output
}

#[test]
fn it_reads_whatever_was_pasted_and_says_where_the_apiserver_would_not() {
    let ca = Ca::new("ca");
    let (pem, issued) = (ca.pem(), ca.issue(&["hook.ns.svc"]));
    let utf16: Vec<u8> =
        format!("\u{feff}{pem}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let wrapped = base64(&pem)
        .as_bytes()
        .chunks(76)
        .map(|line| String::from_utf8_lossy(line) + "\r\n")
        .collect::<String>();
    let after_latin1 = |pem: &str| [b"friendlyName: Soci\xE9t\xE9\n", pem.as_bytes()].concat();
    let forms: [(Vec<u8>, Option<&str>); 17] = [
        (after_latin1(&pem), None),
        (after_latin1(&format!("{}{pem}", ca.0.key_pem)), Some("private key")),
        (after_latin1(&format!("  {}", pem.replace('\n', "\n  "))), Some("indented")),
        (pem.clone().into(), None),
        (pem.replace('\n', "\r\n").into(), None),
        (format!("subject=CN = ca\n{pem}\n# the end").into(), None),
        (format!("{}{pem}", ca.0.key_pem).into(), Some("private key")),
        (base64(&pem).into(), Some("base64")),
        (wrapped.into(), Some("base64")),
        (format!("    caBundle: \"{}\"\n", base64(&pem)).into(), Some("base64")),
        (ca.0.certificate.der.clone(), Some("DER, not PEM, so the apiserver would refuse")),
        (base64(&ca.0.certificate.der).into(), Some("DER")),
        (format!("\u{feff}{pem}").into(), Some("(BOM), so the apiserver would refuse")),
        (utf16, Some("BOM")),
        (format!("ca.crt: |\n  {}", pem.replace('\n', "\n  ")).into(), Some("indented")),
        (pem.replace('\n', "\r").into(), Some("CR-only")),
        (format!("{}{pem}", pem.trim_end()).into(), Some("refuse")),
    ];
    for (bundle, note) in forms {
        let report: Value = serde_json::from_str(
            &check(&bundle, issued.key.clone() + &issued.certificate, &["-o", "json"])
                .success()
                .stdout,
        )
        .unwrap();
        match note {
            Some(note) => assert_has(&report["notes"].to_string(), &[note]),
            None => assert_eq!(report["notes"], serde_json::json!([])),
        }
    }
    for chain in
        [base64(&issued.certificate).into_bytes(), issued.identity().unwrap().leaf().der.clone()]
    {
        assert_has(
            &check(&pem, chain, &[]).success().stdout,
            &["trusted for hook.ns.svc", "CN=ca", "SHA-256"],
        );
    }
}

#[test]
fn plain_pem_is_read_after_any_other_format_as_the_apiserver_reads_it() {
    let ca = Ca::new("ca");
    let chain = ca.issue(&["hook.ns.svc"]).certificate;
    let utf16 = [&*chain, "# a comment", ""].into_iter().flat_map(|text| {
        let marked = format!("\u{feff}{text}");
        [u16::to_le_bytes, u16::to_be_bytes].map(|it| marked.encode_utf16().flat_map(it).collect())
    });
    for start in utf16.chain([ca.0.certificate.der.clone()]) {
        let appended = format!("\n{}{}", ca.pem(), "\n".repeat(1 - ca.pem().len() % 2));
        check([start, appended.into()].concat(), &chain, &[]).success();
    }
}

#[test]
fn anything_else_exits_2_with_the_cause() {
    let ca = Ca::new("ca");
    let chain = ca.issue(&["hook.ns.svc"]).certificate;
    let cut = ca.pem()[..200].to_owned();
    for (bundle, cause) in [
        ("\n", "empty"),
        ("hello, world", "not PEM"),
        (&ca.0.key_pem, "no certificate"),
        (&cut, "cut short"),
        (&base64(base64(ca.pem())), "twice"),
    ] {
        check(bundle, &chain, &[]).failure(&["bundle", cause]);
        check(ca.pem(), bundle, &[]).failure(&["chain", cause]);
    }
    let bundle = Folder::new();
    run(&[
        "check",
        "--name",
        "a",
        "--ca-bundle",
        &bundle.write("b", ca.pem()),
        "--connect",
        "127.0.0.1:1",
    ])
    .failure(&["cannot connect", "port-forward"]);
    run(&["check", "--name", "https://a:443", "--ca-bundle", "b", "--cert", "c"])
        .failure(&["without a scheme"]);
}

#[test]
fn the_gmsa_mismatch_shows_both_cas_which_is_newer_and_the_cure() {
    let (old, new) = (Ca::valid("gmsa-ca", days(-300, 65)), Ca::valid("gmsa-ca", days(-1, 364)));
    for (trusted, signer, newer, cure) in [
        (&old, &new, "The signing CA is newer", "Add the CA"),
        (&new, &old, "The bundle's CA is newer", "Restart the server"),
    ] {
        let output =
            check(trusted.pem(), signer.issue(&["hook.ns.svc"]).certificate + &signer.pem(), &[]);
        let words = output.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(output.code, 1);
        assert_has(&words, &["NOT trusted", "same name", "different key", newer, cure]);
        for ca in [&old, &new] {
            let summary = ca.0.certificate.summary();
            assert_has(
                words.split_once("Cause:").unwrap().1,
                &[&summary.fingerprint, &summary.not_before.to_string()],
            );
        }
    }
}

#[test]
fn a_live_server_is_judged_by_what_it_really_serves() {
    let (mut webhook, folder) = (Webhook::start(), Folder::new());
    let (bundle, address) = (folder.write("bundle", webhook.ca.pem()), webhook.address.to_string());
    let check =
        || run(&["check", "--ca-bundle", &bundle, "--name", "127.0.0.1", "--connect", &address]);
    check().success();
    webhook.inject(Fault::Expired);
    assert!(check().code == 1 && check().stdout.contains("expired at"));
}

#[test]
fn thousands_of_namesakes_end_the_search() {
    let cas: Vec<_> = (0..3000).map(|_| Ca::new("ca")).collect();
    let bundle: String = cas.iter().map(Ca::pem).collect();
    check(&bundle, cas[2999].issue(&["hook.ns.svc"]).certificate, &[]).success();
    let stranger = check(&bundle, Ca::new("ca").issue(&["hook.ns.svc"]).certificate, &[]);
    assert_has(&stranger.stdout, &["too-many-issuers"]);
}
