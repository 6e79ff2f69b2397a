//! What must hold for any bytes, for each parser and decision. The fuzzer runs these too.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use webhook_guard::HeadReader;
use webhook_guard::admission::replay::{self, Objects};
use webhook_guard::admission::{Envelope, ObjectName, Operation, Verdict};
use webhook_guard::config::Source;
use webhook_guard::policy::{Rules, cel};
use webhook_guard::trust::mint::Authority;
use webhook_guard::trust::{Bundle, Certificate, Identity, Purpose, assess, import};

pub struct Target {
    pub name: &'static str,
    /// Says whether the input was good enough to reach the checks that matter.
    pub check: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 7] = [
    Target {
        name: "envelope",
        check: envelope,
        seeds: || {
            let no_objects = REVIEW.replace("bject\":", "ther\":");
            vec![
                REVIEW.into(),
                no_objects.into(),
                include_bytes!("../../../docs/review.json").into(),
            ]
        },
    },
    Target {
        name: "verdict",
        check: verdict,
        seeds: || vec![ANSWER.into(), PLAIN_ANSWER.into(), b"response:\n  allowed: false\n".into()],
    },
    Target { name: "http", check: http, seeds: || HTTP_ANSWERS.map(Into::into).into() },
    Target { name: "bundle", check: bundle, seeds: bundles },
    Target {
        name: "chain",
        check: chain,
        seeds: || vec![leaf().der.clone(), CA.certificate.der.clone()],
    },
    Target {
        name: "rules",
        check: rules,
        seeds: || vec![format!(r#"{{"rules": {RULES}}}"#).into()],
    },
    Target {
        name: "config",
        check: config,
        seeds: || vec![CONFIG.into(), format!(r#"{{"critical": {{"rules": {RULES}}}}}"#).into()],
    },
];

/// The envelope is what a full parse finds.
fn envelope(bytes: &[u8]) -> bool {
    let (quick, _) = (Envelope::read(bytes), Envelope::peek(bytes));
    // Any JSON at all, put where an object belongs, changes nothing that the skim finds.
    if serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok() {
        let (before, after) = REVIEW.split_once(r#"null,"dryRun""#).unwrap();
        let review = [before.as_bytes(), bytes, br#","dryRun""#, after.as_bytes()].concat();
        assert_eq!(Envelope::read(&review), Envelope::read_whole(REVIEW.as_bytes()));
    }
    // Only around objects may the skim take anything on trust.
    if memchr::memmem::find(bytes, br#""object":"#).is_none() {
        assert_eq!(quick, Envelope::read_whole(bytes));
    }
    let Ok(envelope) = Envelope::read_whole(bytes) else { return false };
    assert!(quick.is_ok());
    if is_in_the_apiservers_order(bytes) == Some(true) {
        assert_eq!(quick.as_ref(), Ok(&envelope));
    }
    ObjectName::read(&envelope, bytes);
    if let Some(replay) = replay::dry_run(&envelope, bytes, Objects::Emptied) {
        assert_eq!(Envelope::read_whole(&replay.body), Ok(replay.envelope));
    }
    // A full parse refuses some depths, numbers and strings that the apiserver may send.
    let Ok(review) = serde_json::from_slice::<Value>(bytes) else { return false };
    let text = |path: &str| {
        review.pointer(&format!("/request/{path}")).and_then(Value::as_str).unwrap_or_default()
    };
    assert_eq!(
        [&envelope.uid, &envelope.name, &envelope.user],
        [text("uid"), text("name"), text("userInfo/username")]
    );
    assert_eq!(
        (envelope.operation.as_str(), envelope.dry_run),
        (text("operation"), review["request"]["dryRun"] == true)
    );
    assert!(
        envelope.resource.starts_with(text("resource/resource"))
            && envelope.resource.ends_with(text("subResource"))
    );
    assert!(
        envelope.namespace == text("namespace")
            || envelope.namespace.is_empty() && envelope.resource.starts_with("namespaces")
    );
    assert_eq!(
        json!(envelope.groups),
        review
            .pointer("/request/userInfo/groups")
            .filter(|groups| !groups.is_null())
            .cloned()
            .unwrap_or(json!([]))
    );
    true
}

/// The request's `dryRun` is the last in the review, and only the old object lies between it and `object`.
fn is_in_the_apiservers_order(review: &[u8]) -> Option<bool> {
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let request = serde_json::from_slice::<Fields<'_>>(review).ok()?.remove("request")?;
    let mut request: Fields<'_> = serde_json::from_str(request.get()).ok()?;
    let offset = |value: &RawValue| value.get().as_ptr().addr() - review.as_ptr().addr();
    let (object, dry_run) = (offset(request.remove("object")?), offset(request.remove("dryRun")?));
    request.remove("oldObject");
    let rest = String::from_utf8_lossy(&review[dry_run..]);
    let is_last = [r#""dryRun":t"#, r#""dryRun":f"#].iter().all(|later| !rest.contains(later));
    let is_between = |value: &&RawValue| (object..dry_run).contains(&offset(value));
    Some(object < dry_run && is_last && !request.values().any(is_between))
}

/// Nothing that a denial carries turns it into anything else, and nothing is allowed unless it says so.
fn verdict(bytes: &[u8]) -> bool {
    let read = |body: &[u8]| {
        Verdict::read(
            &Envelope::sample("a", Operation::Create, "pods", "n"),
            None,
            &http::HeaderMap::new(),
            body,
        )
    };
    let denial = |fields: &[u8]| {
        [br#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"u","#, fields, b"}}"].concat()
    };
    let message = String::from_utf8_lossy(bytes);
    assert!(
        matches!(read(&denial(format!(r#""status":{}"#, json!({"message": message})).as_bytes())), Ok(Verdict::Denied(denial)) if denial.message == message)
    );
    if serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok() {
        assert!(matches!(
            read(&denial(&[br#""unknown":"#, bytes].concat())),
            Ok(Verdict::Denied(_))
        ));
    }
    let verdict = read(bytes);
    // A space means nothing.
    if bytes.starts_with(b"{") {
        assert_eq!(verdict, read(&[b" ", bytes].concat()));
    }
    if let (Ok(Verdict::Allowed { .. }), Ok(answer)) =
        (&verdict, serde_json::from_slice::<Value>(bytes))
    {
        // With repeated keys Go merges, where a full parse keeps only the last.
        assert!(
            answer["response"]["allowed"] == true
                || message.contains("true") && answer.to_string().len() < bytes.len()
        );
    }
    verdict.is_ok()
}

/// An answer reads the same wherever the network cuts it, and any body survives being chunked.
fn http(bytes: &[u8]) -> bool {
    let read = |wire: &[u8], piece: usize| {
        let (mut heads, mut head, mut body) = (HeadReader::default(), None, Vec::new());
        for mut input in wire.chunks(piece) {
            if head.is_none() {
                head = heads.read(&mut input).ok()?;
            }
            while let Some(data) =
                head.as_mut().map_or(Ok(None), |head| head.body.read(&mut input)).ok()?
            {
                body.extend_from_slice(data);
            }
        }
        head.map(|head| (head, body))
    };
    let piece = 1 + bytes.len() % 7;
    let mut chunked = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
    for chunk in bytes.chunks(piece * 5).chain([&[][..]]) {
        chunked.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    assert!(read(&chunked, piece).is_some_and(|(head, body)| head.body.is_done() && body == bytes));
    let whole = read(bytes, usize::MAX);
    assert_eq!(whole, read(bytes, piece));
    whole.is_some()
}

/// Whatever the apiserver reads in a bundle, `check` reads too. No message quotes the input.
fn bundle(bytes: &[u8]) -> bool {
    let _ = Identity::from_pem(bytes, bytes);
    let lenient =
        import::bundle(bytes).inspect_err(|problem| assert!(problem.to_string().len() < 300));
    let Ok(strict) = Bundle::from_ca_bundle(bytes) else { return false };
    assert_eq!(Bundle::from_ca_bundle(strict.pem().as_bytes()).as_ref(), Ok(&strict));
    let (lenient, _) = lenient.unwrap();
    assert!(strict.certificates().iter().all(|ca| lenient.certificates().contains(ca)));
    true
}

/// A changed certificate is never trusted, and its explanation stays text.
fn chain(der: &[u8]) -> bool {
    let purpose = Purpose::Server { name: "hook.ns.svc" };
    let roots = [CA.certificate.clone()];
    let as_leaf = assess(&[der], &Bundle::new(roots), purpose, Timestamp::now());
    let signed_part = |der: &[u8]| {
        x509_parser::parse_x509_certificate(der)
            .map(|(_, parsed)| parsed.tbs_certificate.as_ref().to_vec())
            .ok()
    };
    assert!(as_leaf.problem.is_some() || signed_part(der) == signed_part(&leaf().der));
    let Ok(certificate) = Certificate::parse(der) else { return false };
    let as_root =
        assess(&[&leaf().der, der, der], &Bundle::new([certificate]), purpose, Timestamp::now());
    for problem in [as_leaf.problem, as_root.problem].into_iter().flatten() {
        assert!(!problem.to_string().contains(char::is_control));
    }
    true
}

/// Rules survive being stored, stay inside their quotes, and cover nothing dangerous by accident.
fn rules(bytes: &[u8]) -> bool {
    let Ok(rules) = serde_json::from_slice::<Rules>(bytes) else { return false };
    let stored = serde_json::to_string(&rules).unwrap();
    assert_eq!(serde_json::from_str::<Rules>(&stored).unwrap(), rules);
    let expression = cel::critical(&rules);
    assert!(
        cel::is_balanced(&expression)
            && expression.chars().all(|c| c == '\n' || c.is_ascii() && !c.is_control())
    );
    let covers = |operation, resource| {
        rules.classify(&Envelope::sample("ann", operation, resource, "shop")).is_some()
    };
    assert!(
        !covers(Operation::Connect, "pods/exec")
            || stored.contains("\"CONNECT\"")
            || stored.contains("\"pods/exec\"")
    );
    assert!(
        !covers(Operation::Update, "pods/ephemeralcontainers")
            || stored.contains("\"pods/ephemeralcontainers\"")
    );
    assert!(
        !covers(Operation::Delete, "namespaces")
            || stored.contains("\"namespaces\"") && stored.contains("\"DELETE\"")
    );
    true
}

/// Any file gives a config or one printable line, and the same with a BOM.
fn config(bytes: &[u8]) -> bool {
    let read = |bytes: &[u8]| Source::default().read_from(bytes);
    match read(bytes) {
        Ok(file) if bytes.is_ascii() => {
            assert_eq!(read(&[b"\xEF\xBB\xBF", bytes].concat()), Ok(file))
        }
        Ok(_) => {}
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            return false;
        }
    }
    true
}

static CA: LazyLock<Authority> = LazyLock::new(|| {
    let day = Duration::from_secs(86_400);
    Authority::new("ca", Timestamp::now() - day..Timestamp::now() + day).unwrap()
});

fn leaf() -> &'static Certificate {
    static LEAF: LazyLock<Identity> = LazyLock::new(|| {
        CA.issue(&["hook.ns.svc", "127.0.0.1"], CA.validity()).unwrap().identity().unwrap()
    });
    LEAF.leaf()
}

fn bundles() -> Vec<Vec<u8>> {
    let pem = CA.certificate.pem();
    vec![
        format!("text\n{pem}{}", leaf().pem()).into(),
        pem.replace('\n', "\r\n").into(),
        CA.certificate.der.clone(),
    ]
}

const REVIEW: &str = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u","resource":{"group":"","version":"v1","resource":"pods"},"requestResource":{"group":"","resource":"pods"},"subResource":"status","name":"p","namespace":"n","operation":"UPDATE","userInfo":{"username":"a\"b","groups":["g"],"extra":{"k":["v"]}},"object":{"kind":"Pod","metadata":{"generateName":"p-"},"spec":[1.5e3,null,"\u003c"]},"oldObject":null,"dryRun":false,"options":{"dryRun":["All"]}}}"#;
const ANSWER: &str = r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"u","allowed":true,"patchType":"JSONPatch","patch":"W3t9XQ==","warnings":["w"],"auditAnnotations":{"a":"b"},"status":{"code":403,"message":"m\n","reason":"r","details":{}}}}"#;
const RULES: &str = r#"[{"name":"a","namespaces":["shop","x*"],"users":["ann","\"\\*"]},{"groups":["*"],"resources":["pods/*","pods/exec","namespaces"],"operations":["DELETE","C*"]}]"#;
const CONFIG: &str = "listen: 0.0.0.0:1\ntls: {cert: a, key: b}\nlimits: {maxBody: 1MiB}\nroutes:\n  - &r {name: r, prefix: /r, maxWait: 1s, backend: {url: 'https://h:1/p', ca: c}, probe: {path: /h}}\noverrides:\n  - {name: o, match: {users: [u]}, denial: d, expires: 2030-01-01T00:00:00Z}\ncluster:\n  advertise: {service: s}\n  protect: [{name: p, mode: inline}]\n";

const PLAIN_ANSWER: &str = r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","response":{"uid":"u","allowed":true,"status":{"metadata":{},"code":200}}}"#;

const HTTP_ANSWERS: [&str; 2] = [
    "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}",
    "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nA: b\r\n c\r\nTransfer-Encoding: chunked\r\n\r\n2;x=y\r\n{}\r\n0\r\nD: e\r\n\r\n",
];
