//! What is not a review is never admitted, and nothing can hold the guard's memory or time.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{guarded, guarded_with};
use crate::support::guard::Guard;
use crate::support::webhook::{Answer, Fault};
use crate::support::{RUNTIME, assert_has, review};

/// Sends these bytes, and reads until the guard closes the connection.
async fn raw(guard: &Guard, request: &str) -> String {
    let mut stream = guard.client.handshake().await.unwrap();
    let _ = stream.write_all(request.as_bytes()).await;
    let mut answer = Vec::new();
    let _ =
        tokio::time::timeout(std::time::Duration::from_secs(60), stream.read_to_end(&mut answer))
            .await
            .expect("the guard never hung up");
    String::from_utf8_lossy(&answer).into_owned()
}

#[test]
fn what_is_not_a_review_gets_a_4xx_status_that_names_the_cause() {
    let (mut webhook, guard) = guarded_with(json!({"routes": [{"prefix": "/hook"}]}));
    webhook.inject(Fault::Refused);
    let good = review::critical();
    let cases = [
        ("GET", "/hook", good.clone(), 405, "POST"),
        ("POST", "/elsewhere", good.clone(), 404, "/elsewhere"),
        ("POST", "/hook", String::new(), 400, "empty"),
        ("POST", "/hook", "<html>".into(), 400, "not JSON"),
        ("POST", "/hook", "[]".into(), 400, "not an AdmissionReview"),
        ("POST", "/hook", "null".into(), 400, "AdmissionReview"),
        ("POST", "/hook", r#"{"kind":"Pod"}"#.into(), 400, "not an AdmissionReview"),
        ("POST", "/hook", good.replace("k8s.io/v1", "k8s.io/v2"), 400, "apiVersion"),
        ("POST", "/hook", good.replace("\"uid\"", "\"id\""), 400, "request.uid"),
        ("POST", "/hook", good.replace("CREATE", "PATCH"), 400, "wrong type"),
        ("POST", "/hook", good[..good.len() - 3].into(), 400, "truncated"),
        ("POST", "/hook", good[..good.find("SECRET").unwrap()].into(), 400, "truncated"),
        ("POST", "/hook", good.replace("\"spec\":{", "\"spec\":"), 400, "not JSON"),
        (
            "POST",
            "/hook",
            good.replace("\"oldObject\"", "\"namespace\":\"shop\",\"oldObject\""),
            400,
            "repeated",
        ),
        ("POST", "/hook", good.clone() + "x", 400, "not JSON"),
    ];
    for is_down in [false, true] {
        for (method, path, body, status, cause) in &cases {
            let reply = guard.client.send(method, path, &[], body.clone()).unwrap();
            assert_eq!(
                (reply.status, reply.json()["kind"].as_str()),
                (*status, Some("Status")),
                "down: {is_down}, {body}"
            );
            assert_has(&reply.message(), &["webhook-guard:", cause]);
        }
        guard.await_health(false);
    }
    assert_eq!(
        (guard.count("bypassed"), guard.metric("malformed_requests_total", &[])),
        (0.0, Some(30.0))
    );
    assert!(
        guard
            .client
            .post("/hook", format!("\u{feff}{}", good.replace(",\"", ",\r\n\"")))
            .is_bypass()
    );
}

#[test]
fn a_body_over_the_limit_is_refused_at_once() {
    let (_webhook, guard) = guarded();
    let declared = "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 50331649\r\n\r\n";
    assert_has(&RUNTIME.block_on(raw(&guard, declared)), &["413", "limits.maxBody"]);

    let (_webhook, guard) = guarded_with(json!({"limits": {"maxBody": "1KiB"}}));
    let chunked = format!(
        "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n401\r\n{}\r\n",
        " ".repeat(1025)
    );
    assert_has(&RUNTIME.block_on(raw(&guard, &chunked)), &["413"]);
    guard.post(review::ordinary()).ok();
}

#[test]
fn an_endless_answer_is_cut_off() {
    let (webhook, guard) = guarded_with(json!({"limits": {"maxBody": "4MiB"}}));
    webhook.answer(|_| Answer::Endless);
    assert_has(&guard.post(review::ordinary()).message(), &["too large"]);
    assert!(guard.post(review::critical()).is_bypass());
}

#[test]
fn a_client_that_stalls_at_any_point_is_cut_off() {
    let (_webhook, guard) = guarded();
    let before_handshake = async {
        let mut stream = tokio::net::TcpStream::connect(guard.listen).await.unwrap();
        tokio::time::timeout(std::time::Duration::from_secs(60), stream.read(&mut [0]))
            .await
            .unwrap()
            .unwrap()
    };
    let in_the_head = raw(&guard, "POST / HTTP/1.1\r\nhost");
    let in_the_body =
        raw(&guard, "POST /?timeout=1s HTTP/1.1\r\nhost: a\r\ncontent-length: 100\r\n\r\n{");
    let (first, second, third) =
        RUNTIME.block_on(async { tokio::join!(before_handshake, in_the_head, in_the_body) });
    assert_eq!((first, second.as_str()), (0, ""));
    assert_has(&third, &["408", "did not arrive"]);
}
