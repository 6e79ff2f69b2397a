//! Odd answers. The apiserver reads each directly, and the guard must never be laxer than it.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::client::Reply;
use crate::support::guard::Setup;
use crate::support::pki::base64;
use crate::support::wait_until;
use crate::support::webhook::{Answer, Manner, Seen, Webhook};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Read {
    Allowed,
    Denied,
    CallError,
    /// A patch that does not apply: blocked whatever the `failurePolicy`.
    Internal,
    Bypassed,
}

/// Whether the guard has to see a call error for what it is, or may relay it.
#[derive(Clone, Copy, PartialEq)]
enum Sight {
    Sure,
    MayRelay,
}

/// `$HEAD` is the right apiVersion and kind, `$UID` the right uid, and `$VERSION` the review's version.
fn bodies() -> Vec<(Vec<u8>, Sight)> {
    let response = |fields: &str| format!(r#"{{$HEAD,"response":{{"uid":"$UID",{fields}}}}}"#);
    let patch = |patch: &str| format!(r#""patchType":"JSONPatch","patch":"{}""#, base64(patch));
    let (denial, good_patch) = (
        response(r#""allowed":false"#),
        patch(r#"[{"op":"add","path":"/metadata/annotations","value":{"a":"b"}}]"#),
    );
    let yaml = "apiVersion: admission.k8s.io/$VERSION\nkind: AdmissionReview\nresponse:\n  uid: $UID\n  allowed: no\n";
    let mut sure: Vec<String> = [
        r#""allowed":true"#,
        r#""allowed":false"#,
        r#""x":0"#,
        r#""Allowed":true"#,
        r#""allowed":null"#,
        r#""allowed":true,"allowed":false"#,
        r#""allowed":false,"allowed":true"#,
        r#""allowed":true,"allowed":null"#,
        r#""\u0061llowed":true"#,
        r#""allowed":"true""#,
        r#""allowed":"false""#,
        r#""allowed":0"#,
        r#""allowed":false,"status":{"code":500,"message":"internal"}"#,
        r#""allowed":false,"status":{"code":200,"status":"Success"}"#,
        r#""allowed":false,"status":{"code":-0}"#,
        r#""allowed":false,"status":{"code":"403"}"#,
        r#""allowed":false,"status":{"code":403.0}"#,
        r#""allowed":false,"status":{"code":99999999999}"#,
        r#""allowed":false,"status":{"message":7}"#,
        r#""allowed":false,"status":{"message":null,"metadata":{},"details":null}"#,
        r#""allowed":false,"status":{"message":"\ud800 \u0000"}"#,
        r#""allowed":false,"status":null"#,
        r#""allowed":false,"status":"no""#,
        r#""allowed":false,"result":7,"\udfff":1e999"#,
        r#""allowed":false,"warnings":[null,"w"],"auditAnnotations":{"a":null}"#,
        r#""allowed":false,"warnings":"w""#,
        r#""allowed":false,"auditAnnotations":{"a":1}"#,
        r#""allowed":false,"patch":null,"patchType":null"#,
        r#""allowed":false,"patch":"""#,
        r#""allowed":false,"patch":[]"#,
        r#""allowed":false,"patch":"%%%""#,
        r#""allowed":false,"patch":"W10=""#,
        r#""allowed":false,"patchType":"JSONPatch""#,
        r#""allowed":false,"uid":"other""#,
        r#""allowed":false,"uid":null"#,
        r#""allowed":false,"#,
    ]
    .map(response)
    .into();
    sure.extend([
        response(&format!(r#""allowed":false,"deep":{}{}"#, "[".repeat(2000), "]".repeat(2000))),
        response(&format!(r#""allowed":false,"status":{{"message":"{}"}}"#, "x".repeat(5 << 20))),
        format!(" \r\n\t{denial}\n"),
        format!("{denial} trailing"),
        format!("{denial}{denial}"),
        denial[..denial.len() - 1].into(),
        r#"{$HEAD,"response":{"uid":"$UID"},"response":{"allowed":true}}"#.into(),
        r#"{$HEAD,"response":{"uid":"$UID","allowed":true},"response":null,"response":{"uid":"$UID"}}"#.into(),
        r#"{$HEAD,"response":{"uid":"$UID"},"response":null}"#.into(),
        r#"{$HEAD,"request":{"uid":"x"},"response":{"uid":"$UID"}}"#.into(),
        r#"{$HEAD,"Response":{"uid":"$UID"}}"#.into(),
        r#"{$HEAD,"response":[]}"#.into(),
        r#"{"response":{"uid":"$UID","allowed":false}}"#.into(),
        r#"{"kind":"Status","apiVersion":"v1","status":"Failure","code":403}"#.into(),
        "<!DOCTYPE html>\n<p style=\"color: red\">no response from upstream</p>".into(),
    ]);
    sure.extend(["", " ", "{}", "[]", "null", "ok"].map(String::from));
    let mut may_relay = vec![
        response(&format!(r#""allowed":true,{good_patch}"#)),
        response(&format!(r#""allowed":false,{good_patch}"#)),
        response(&format!(r#""allowed":false,{}"#, patch("not a patch"))),
        response(&format!(r#""allowed":true,{}"#, patch("not a patch"))),
        response(&format!(r#""allowed":true,{}"#, patch(r#"[{"op":"remove","path":"/absent"}]"#))),
        response(r#""allowed":false,"patchType":"Other","patch":"W1\n1=""#),
        response(r#""allowed":false,"patchType":"JSONPatch","patch":[91,93]"#),
        denial.replace("$HEAD", r#""apiVersion":"admission.k8s.io/v2","kind":"AdmissionReview""#),
        format!("\u{feff}{denial}"),
        format!("# a comment\n{denial}"),
        yaml.into(),
        yaml.replace("no\n", "yes\n"),
        yaml.replace("response", "\"\\x72esponse\""),
        yaml.replace("response", "!!binary cmVzcG9uc2U="),
        format!("<html>: x\n{yaml}"),
    ];
    may_relay.push(format!("---\n{yaml}---\nmore: 1"));
    let invalid_utf8 = response(r#""allowed":false,"status":{"message":"@"}"#)
        .bytes()
        .map(|byte| if byte == b'@' { 0xFF } else { byte })
        .collect();
    let tagged =
        |bodies: Vec<String>, sight| bodies.into_iter().map(move |body| (body.into_bytes(), sight));
    tagged(sure, Sight::Sure)
        .chain([(invalid_utf8, Sight::Sure)])
        .chain(tagged(may_relay, Sight::MayRelay))
        .collect()
}

fn fill(template: &[u8], seen: &Seen) -> Vec<u8> {
    let review = seen.review();
    let version =
        review["apiVersion"].as_str().unwrap_or_default().trim_start_matches("admission.k8s.io/");
    let as_latin1: String = template.iter().map(|byte| char::from(*byte)).collect();
    let filled = as_latin1
        .replace("$HEAD", r#""apiVersion":"admission.k8s.io/$VERSION","kind":"AdmissionReview""#)
        .replace("$VERSION", version);
    filled
        .replace("$UID", review["request"]["uid"].as_str().unwrap_or_default())
        .chars()
        .map(|c| c as u8)
        .collect()
}

const DENIAL: &[u8] = br#"{$HEAD,"response":{"uid":"$UID","allowed":false}}"#;

struct Bench {
    cluster: Cluster,
    webhook: Webhook,
    guard: crate::support::guard::Guard,
}

const VARIANTS: [(&str, &str); 4] =
    [(VALIDATING, "v1"), (MUTATING, "v1"), (VALIDATING, "v1beta1"), (MUTATING, "v1beta1")];

impl Bench {
    /// For each variant, an entry that calls the webhook directly and one that calls the guard.
    fn start() -> Self {
        let (cluster, webhook) = (Cluster::start(), Webhook::start());
        // Critical in a tenant's namespace, so that failures do not take the webhook down.
        let rule =
            json!({"critical": {"rules": [{"users": ["admin"]}]}, "routes": [{"maxWait": "8s"}]});
        let guard = Setup::before(&webhook).with(rule).start();
        for (at, (kind, version)) in VARIANTS.iter().enumerate() {
            let entries = [("direct", webhook.client_config("/hook")), ("guarded", guard.client_config("/hook"))].map(|(way, config)| {
                let more = json!({"admissionReviewVersions": [version], "objectSelector": {"matchLabels": {"way": format!("{way}{at}")}}});
                entry(&format!("{way}.example.com"), config, more)
            });
            cluster.configure(kind, version, &entries);
        }
        let bench = Self { cluster, webhook, guard };
        bench.webhook.answer(|seen| seen.deny("no"));
        wait_until("all are in force", || {
            (0..VARIANTS.len()).all(|at| bench.read("guarded", at) == Read::Denied)
        });
        bench
    }

    fn read(&self, way: &str, variant: usize) -> Read {
        let mut pod = pod("p");
        pod["metadata"]["labels"] = json!({"way": format!("{way}{variant}")});
        let reply: Reply =
            self.cluster.request(None, "POST", "/api/v1/namespaces/shop/pods?dryRun=All", &pod);
        match () {
            () if reply.is_bypass() => Read::Bypassed,
            () if reply.is_ok() => Read::Allowed,
            () if reply.message().starts_with("admission webhook") && reply.is_denial() => {
                Read::Denied
            }
            () if reply.message().contains("failed calling webhook") => Read::CallError,
            () => Read::Internal,
        }
    }

    /// Returns how the apiserver read it in each variant.
    #[track_caller]
    fn compare(&self, label: &str, sight: Sight) -> Vec<Read> {
        let compare = |variant: usize| {
            let (direct, guarded) = (self.read("direct", variant), self.read("guarded", variant));
            let is_right = match direct {
                Read::CallError => {
                    guarded == Read::Bypassed || sight == Sight::MayRelay && guarded == direct
                }
                _ => guarded == direct,
            };
            assert!(
                is_right,
                "{:?}: {direct:?} directly, {guarded:?} through the guard: {label:.200}",
                VARIANTS[variant]
            );
            direct
        };
        (0..VARIANTS.len()).map(compare).collect()
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_guard_reads_each_odd_body_as_the_apiserver_does() {
    let (bench, mut reads) = (Bench::start(), Vec::new());
    for (body, sight) in bodies() {
        let label = String::from_utf8_lossy(&body).into_owned();
        bench.webhook.answer(move |seen| Answer::body(200, fill(&body, seen)));
        reads.extend(bench.compare(&label, sight));
    }
    let count = |read| reads.iter().filter(|its| **its == read).count();
    assert!(
        count(Read::Denied) > 100
            && count(Read::CallError) > 100
            && count(Read::Allowed) > 20
            && count(Read::Internal) > 0
    );
    assert!(bench.guard.is_healthy());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_denial_survives_each_odd_status_header_and_framing() {
    let mut bench = Bench::start();
    let denied = vec![Read::Denied; VARIANTS.len()];
    for status in
        [200, 201, 202, 203, 204, 206, 207, 226, 300, 304, 307, 400, 403, 404, 429, 500, 503]
    {
        bench.webhook.answer(move |seen| Answer::body(status, fill(DENIAL, seen)));
        assert_eq!(
            bench.compare(&format!("HTTP {status}"), Sight::Sure) == denied,
            status <= 206 && status != 204,
            "{status}"
        );
    }
    for (content_type, sight) in [
        ("text/html", Sight::Sure),
        ("json", Sight::Sure),
        ("", Sight::Sure),
        ("a b", Sight::Sure),
        ("a/b/c", Sight::Sure),
        ("a/b; c", Sight::MayRelay),
        ("APPLICATION/JSON ;charset=x", Sight::Sure),
    ] {
        bench.webhook.answer(move |seen| {
            Answer::Http(
                200,
                vec![("content-type", content_type.into())],
                fill(DENIAL, seen).into(),
            )
        });
        bench.compare(content_type, sight);
    }

    bench.webhook.answer(|seen| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&fill(DENIAL, seen)).unwrap();
        Answer::Http(200, vec![("content-encoding", "gzip".into())], gzip.finish().unwrap().into())
    });
    assert_eq!(bench.compare("gzip that nobody asked for", Sight::Sure), denied);
    for (status, location) in
        [(307, "/moved".to_owned()), (308, format!("{}/moved", bench.webhook.url()))]
    {
        let redirect = Answer::Http(status, vec![("location", location)], "".into());
        bench.webhook.answer(move |seen| {
            if seen.uri.path() == "/moved" { seen.deny("no") } else { redirect.clone() }
        });
        assert_eq!(bench.compare("a redirect", Sight::Sure), denied);
    }
    let tried = std::sync::Mutex::new(std::collections::HashSet::<Value>::new());
    bench.webhook.answer(move |seen| {
        match tried.lock().unwrap().insert(seen.review()["request"]["uid"].take()) {
            true => Answer::Http(429, vec![("retry-after", "0".into())], "".into()),
            false => seen.deny("no"),
        }
    });
    assert_eq!(bench.compare("a denial after Retry-After", Sight::Sure), denied);

    bench.webhook.listener.manner = Manner::Raw;
    bench.webhook.restart();
    let many_headers = format!("HTTP/1.0 200 OK\r\n{}\r\n", "x-a: b\r\n".repeat(300));
    for head in [
        "HTTP/1.0 200 OK\r\n\r\n",
        "HTTP/1.1 200\nconnection: close\n\n",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 Fine\r\nx-a: b\r\n c\r\nx b : c\r\n\r\n",
        &many_headers,
    ] {
        let raw = [head.as_bytes(), DENIAL].concat();
        bench.webhook.answer(move |seen| Answer::body(200, fill(&raw, seen)));
        assert_eq!(bench.compare(head, Sight::Sure), denied);
    }
}
