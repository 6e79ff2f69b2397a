//! Odd answers. The apiserver reads each directly, and the guard must never be laxer than it.

#[path = "../../../src/admission/verdict/odd_answers.rs"]
mod odd_answers;

use std::collections::HashSet;
use std::io::Write;
use std::sync::Mutex;

use serde_json::{Value, json};

use self::odd_answers::{
    DENIAL, DENIED, FAILED, Read, Reads, Strictness, UNICODE_CONTENT_TYPE, VARIANTS,
};
use crate::support::apiserver::{Cluster, MUTATING, VALIDATING, entry, pod};
use crate::support::client::Reply;
use crate::support::guard::Setup;
use crate::support::wait_until;
use crate::support::webhook::{Answer, Manner, Seen, Webhook};

fn fill(template: impl AsRef<[u8]>, seen: &Seen) -> Vec<u8> {
    let review = seen.review();
    let version =
        review["apiVersion"].as_str().unwrap_or_default().trim_start_matches("admission.k8s.io/");
    odd_answers::fill(
        template.as_ref(),
        version,
        review["request"]["uid"].as_str().unwrap_or_default(),
    )
}

fn read(reply: &Reply) -> Read {
    match () {
        () if reply.is_ok() && reply.json()["metadata"]["annotations"]["a"] == "b" => Read::Mutated,
        () if reply.is_ok() => Read::Allowed,
        () if reply.message().starts_with("admission webhook") && reply.is_denial() => Read::Denied,
        () if reply.message().contains("failed calling webhook") => Read::CallError,
        () => Read::Internal,
    }
}

struct Bench {
    cluster: Cluster,
    webhook: Webhook,
    guard: crate::support::guard::Guard,
}

impl Bench {
    /// For each variant, an entry that calls the webhook directly and one that calls the guard.
    fn start() -> Self {
        let (cluster, webhook) = (Cluster::start(), Webhook::start());
        // Critical in a tenant's namespace, so that failures do not take the webhook down.
        let rule =
            json!({"critical": {"rules": [{"users": ["admin"]}]}, "routes": [{"maxWait": "8s"}]});
        let guard = Setup::before(&webhook).with(rule).start();
        for (at, variant) in VARIANTS.iter().enumerate() {
            let (kind, version) =
                (if variant.mutates { MUTATING } else { VALIDATING }, variant.version);
            let entries = [("direct", webhook.client_config("/hook")), ("guarded", guard.client_config("/hook"))].map(|(way, config)| {
                let more = json!({"admissionReviewVersions": [version], "objectSelector": {"matchLabels": {"way": format!("{way}{at}")}}});
                entry(&format!("{way}.example.com"), config, more)
            });
            cluster.configure(kind, version, &entries);
        }
        let bench = Self { cluster, webhook, guard };
        bench.webhook.answer(|seen| seen.deny("no"));
        wait_until("all are in force", || {
            (0..VARIANTS.len()).all(|at| read(&bench.create("guarded", at)) == Read::Denied)
        });
        bench
    }

    fn create(&self, way: &str, variant: usize) -> Reply {
        let mut pod = pod("p");
        pod["metadata"]["labels"] = json!({"way": format!("{way}{variant}")});
        self.cluster.request(None, "POST", "/api/v1/namespaces/shop/pods?dryRun=All", &pod)
    }

    /// Returns how the apiserver read it in each variant.
    #[track_caller]
    fn compare(&self, label: &str, strictness: Strictness) -> Reads {
        std::array::from_fn(|variant| {
            let direct = read(&self.create("direct", variant));
            let reply = self.create("guarded", variant);
            let (guarded, is_bypass) = (read(&reply), reply.is_bypass());
            // A static route does not know its webhook's phase.
            let is_right = match direct {
                Read::CallError => is_bypass || strictness != Strictness::Sure && guarded == direct,
                // On 1.30 a patch that cannot be decoded is no verdict either, but an error of this kind.
                Read::Internal if is_bypass => self.cluster.is_1_30(),
                _ => !is_bypass && guarded == direct,
            };
            assert!(
                is_right,
                "{:?}: {direct:?} directly, {guarded:?} through the guard (bypass: {is_bypass}): {label:.300}",
                VARIANTS[variant]
            );
            direct
        })
    }
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_apiserver_reads_each_odd_answer_as_listed_and_the_guard_agrees() {
    let (bench, mut mislisted) = (Bench::start(), Vec::new());
    for row in odd_answers::rows() {
        let (label, headers) = (row.label(), vec![("content-type", row.content_type.to_owned())]);
        bench
            .webhook
            .answer(move |seen| Answer::Http(200, headers.clone(), fill(&row.body, seen).into()));
        let reads = bench.compare(&label, row.strictness);
        let is_listed = |pair: (Read, Read)| {
            pair.0 == pair.1 || pair == (Read::Internal, Read::CallError) && bench.cluster.is_1_30()
        };
        if !reads.into_iter().zip(row.reads).all(is_listed) {
            mislisted.push(format!("{reads:?}, not {:?}: {label}", row.reads));
        }
    }
    assert!(mislisted.is_empty(), "{mislisted:#?}");
    assert!(bench.guard.is_healthy());
}

#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn a_denial_survives_each_odd_status_header_and_framing() {
    let bench = Bench::start();
    for status in
        [200, 201, 202, 203, 204, 206, 207, 226, 300, 304, 307, 400, 403, 404, 429, 500, 503]
    {
        bench.webhook.answer(move |seen| Answer::body(status, fill(DENIAL, seen)));
        let reads = if status <= 206 && status != 204 { DENIED } else { FAILED };
        assert_eq!(bench.compare(&format!("HTTP {status}"), Strictness::Sure), reads, "{status}");
    }

    bench.webhook.answer(|seen| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&fill(DENIAL, seen)).unwrap();
        Answer::Http(200, vec![("content-encoding", "gzip".into())], gzip.finish().unwrap().into())
    });
    assert_eq!(bench.compare("gzip that nobody asked for", Strictness::Sure), DENIED);
    for (status, location) in
        [(307, "/moved".to_owned()), (308, format!("{}/moved", bench.webhook.url()))]
    {
        let redirect = Answer::Http(status, vec![("location", location)], "".into());
        bench.webhook.answer(move |seen| {
            if seen.uri.path() == "/moved" { seen.deny("no") } else { redirect.clone() }
        });
        assert_eq!(bench.compare("a redirect", Strictness::Sure), DENIED);
    }
    let tried = Mutex::new(HashSet::<Value>::new());
    bench.webhook.answer(move |seen| {
        if tried.lock().unwrap().insert(seen.review()["request"]["uid"].take()) {
            Answer::Http(429, vec![("retry-after", "0".into())], "".into())
        } else {
            seen.deny("no")
        }
    });
    assert_eq!(bench.compare("a denial after Retry-After", Strictness::Sure), DENIED);
}

/// `BODY` is a denial, `SIZE` its length, and `HEX` that in hexadecimal.
#[test]
#[ignore = "needs kube-apiserver: run `make test`"]
fn the_guard_reads_http_as_the_apiserver_does() {
    let mut bench = Bench::start();
    bench.webhook.listener.manner = Manner::Raw;
    bench.webhook.restart();
    let ok = |rest: &str| format!("HTTP/1.1 200 OK\r\nconnection: close\r\n{rest}");
    let chunked = |chunks: &str| ok(&format!("Transfer-Encoding: Chunked\r\n\r\n{chunks}"));
    let denials = [
        "HTTP/1.0 200 OK\r\n\r\nBODY".into(),
        "HTTP/1.1 200\nconnection: close\n\nBODY".into(),
        "HTTP/1.1   200 \x01odd\r\n\r\nBODY".into(),
        "HTTP/1.9 200 OK\r\n\r\nBODY".into(),
        "HTTP/2.0 200 OK\r\n\r\nBODY".into(),
        "HTTP/0.0 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\nHEX\r\nBODY\r\n0\r\n\r\n".into(),
        "HTTP/1.0 200 OK\r\ntransfer-encoding: chunked\r\n\r\nBODY".into(),
        format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: a\r\n\r\n{}", ok("\r\nBODY")),
        ok("x-a: b\r\n c\r\n \r\nx b : c\r\n\r\nBODY"),
        ok(&format!("{}\r\nBODY", "x-a: b\r\n".repeat(3000))),
        ok(&format!("x-a: {}\r\n\r\nBODY", "b".repeat(20_000))),
        ok(&format!("x-a: {}\r\n\r\nBODY", "b".repeat(9 << 20))),
        ok(&format!("{}\r\nBODY", String::from_iter((0..30_000).map(|at| format!("x{at}: 1\r\n"))))),
        ok(&format!("content-type: {UNICODE_CONTENT_TYPE}\r\n\r\nBODY")),
        ok("Content-Length : 1\r\n\r\nBODY"),
        ok("content-length:\t00SIZE \r\n\r\nBODY and more"),
        ok("content-length: SIZE\r\ncontent-length: SIZE\r\n\r\nBODY"),
        ok("content-length:\r\n SIZE\r\n\r\nBODY and more"),
        ok("content-length: 1\r\ntransfer-encoding: chunked\r\n\r\nHEX\r\nBODY\r\n0\r\n\r\n"),
        chunked("1\r\n \r\n00HEX;a=b\r\nBODY\r\n0 \r\n\r\n"),
        chunked("HEX\r\nBODY\r\n0\r\nx-a: b\r\n\r\n"),
    ];
    let failures = [
        String::new(),
        "BODY".into(),
        "HTTP/1.1 200 OK\r\n".into(),
        "HTTP/1.1 20 OK\r\n\r\nBODY".into(),
        "HTTP/11 200 OK\r\n\r\nBODY".into(),
        "\r\nHTTP/1.1 200 OK\r\n\r\nBODY".into(),
        "HTTP/1.1 100 Continue\r\n\r\n".into(),
        ok(&format!("x-a: {}\r\n\r\nBODY", "b".repeat(11 << 20))),
        ok("content-length: 1SIZE\r\n\r\nBODY"),
        ok("content-length: -1\r\n\r\nBODY"),
        ok("content-length: SIZE, SIZE\r\n\r\nBODY"),
        ok("content-length: SIZE\r\ncontent-length: 1\r\n\r\nBODY"),
        ok("transfer-encoding: gzip, chunked\r\n\r\nHEX\r\nBODY\r\n0\r\n\r\n"),
        chunked("BODY"),
        chunked("HEX\r\nBODY\r\n"),
        chunked("HEX\r\nBODY\r\n0\r\n"),
        chunked("HEX\r\nBODY?\r\n0\r\n\r\n"),
        chunked("10000000000000000\r\nBODY\r\n0\r\n\r\n"),
    ];
    let rows =
        denials.map(|wire| (wire, DENIED)).into_iter().chain(failures.map(|wire| (wire, FAILED)));
    for (wire, reads) in rows {
        let label = format!("{:.200}", wire.escape_debug().to_string());
        bench.webhook.answer(move |seen| {
            let body = String::from_utf8(fill(DENIAL, seen)).unwrap();
            let sized = wire.replace("SIZE", &body.len().to_string());
            Answer::body(
                200,
                sized.replace("HEX", &format!("{:X}", body.len())).replace("BODY", &body),
            )
        });
        assert_eq!(bench.compare(&label, Strictness::Sure), reads, "{label}");
    }

    // Each of these leads to a second call, which is denied.
    for first in [
        "307 Moved\r\nlocation: /a\r\ncontent-length: 1000",
        "307 Moved\r\nlocation: /a\r\ntransfer-encoding: chunked",
        "308 Moved\r\nlocation: /é\r\ncontent-length: 0",
        "429 Busy\r\nretry-after: 0\r\ncontent-length: 1000",
    ] {
        let tried = Mutex::new(HashSet::new());
        bench.webhook.answer(move |seen| {
            let is_first = tried.lock().unwrap().insert(seen.review()["request"]["uid"].take());
            let denial = [b"HTTP/1.1 200 OK\r\n\r\n".to_vec(), fill(DENIAL, seen)].concat();
            let first = format!("HTTP/1.1 {first}\r\nconnection: close\r\n\r\n").into_bytes();
            Answer::body(200, if is_first { first } else { denial })
        });
        assert_eq!(bench.compare(first, Strictness::Sure), DENIED, "{first}");
    }

    bench.webhook.listener.manner = Manner::Garbling;
    bench.webhook.restart();
    bench.webhook.answer(|seen| {
        let denial = fill(DENIAL, seen);
        let head = format!(
            "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            denial.len()
        );
        Answer::body(200, [head.into_bytes(), denial].concat())
    });
    assert_eq!(bench.compare("bytes that are not TLS, after the denial", Strictness::Sure), DENIED);
}
