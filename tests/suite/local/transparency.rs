//! A working webhook gets the request's bytes, and the caller gets the webhook's.

use serde_json::json;

use super::{guarded, guarded_with};
use crate::support::client::Client;
use crate::support::guard::Setup;
use crate::support::pki::Ca;
use crate::support::webhook::{Answer, Fault, Manner, Webhook};
use crate::support::{assert_has, review, wait_until};

#[test]
fn bodies_and_headers_cross_unchanged_over_either_protocol_on_either_side() {
    let (mut webhook, guard) = guarded();
    let odd_answer = |uid: &str| {
        format!(
            "\n {{\"response\" :{{\"allowed\":true,\"x\":1e999,\"uid\":{uid:?}}},\"kind\":\"AdmissionReview\",\"apiVersion\":\"admission.k8s.io/v1\"}}\n\n"
        )
    };
    webhook.answer(move |seen| {
        let uid = webhook_guard::admission::Envelope::read(&seen.body).unwrap().uid;
        Answer::Http(
            201,
            vec![("content-type", "text/plain".into()), ("x-vendor", "1".into())],
            odd_answer(&uid).into(),
        )
    });
    let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
    let large = format!(r#"{{"data":"{}"}}"#, r"\u003c".repeat(2_500_000));
    for (client_http2, webhook_http2) in
        [(false, false), (true, false), (true, true), (false, true)]
    {
        webhook.listener.is_http2 = webhook_http2;
        webhook.restart();
        guard.await_health(true);
        let client = Client::tls(guard.listen, &guard.ca.pem());
        let client = if client_http2 { client.http2() } else { client };
        for (namespace, object) in [("shop", &deep), ("kube-system", &deep), ("shop", &large)] {
            let body = review::review("ann", "CREATE", "configmaps", namespace, "c", object);
            let headers = [
                ("content-type", "application/json"),
                ("authorization", "Bearer hunter2"),
                ("traceparent", "00-1-2-01"),
                ("accept-encoding", "gzip"),
            ];
            let reply =
                client.send("POST", "/a/b%20c?timeout=30s&x=%2F", &headers, body.clone()).unwrap();
            let seen = webhook.seen().pop().unwrap();
            assert!(seen.body == body && seen.is_http2 == webhook_http2);
            assert_eq!(seen.uri.path_and_query().unwrap(), "/a/b%20c?timeout=30s&x=%2F");
            assert!(
                headers[..3].iter().all(|(name, value)| seen.headers[*name] == *value)
                    && !seen.headers.contains_key("accept-encoding")
            );
            assert_eq!(
                reply.text(),
                odd_answer(&webhook_guard::admission::Envelope::read(&seen.body).unwrap().uid)
            );
            assert!(
                reply.status == 201
                    && reply.headers["x-vendor"] == "1"
                    && reply.headers["content-type"] == "text/plain"
            );
        }
    }
    assert_eq!(guard.count("allowed"), 12.0);
    assert!(!guard.traces().contains("hunter2"));
}

#[test]
fn connections_are_pooled_and_a_stale_one_is_no_failure() {
    for (is_http2, farewell) in
        [(false, Answer::Abort), (true, Answer::Abort), (false, Answer::body(408, ""))]
    {
        let mut webhook = Webhook::start();
        webhook.listener.is_http2 = is_http2;
        webhook.restart();
        let guard = Setup::before(&webhook)
            .with(json!({"routes": [{"probe": {"interval": "1h"}}]}))
            .start();
        (0..20).for_each(|_| drop(guard.post(review::critical()).ok()));
        let connections: std::collections::HashSet<_> =
            webhook.seen().iter().map(|seen| seen.connection).collect();
        assert!(connections.len() < 10, "{connections:?}");

        // The webhook closes each pooled connection just as a request is written to it.
        webhook.answer(move |seen| {
            if connections.contains(&seen.connection) { farewell.clone() } else { seen.deny("no") }
        });
        assert!(guard.post(review::critical()).is_denial());
        assert_eq!(guard.metric("backend_failures_total", &[]), Some(0.0));
    }
}

#[test]
fn the_longest_prefix_picks_the_route_and_is_stripped() {
    let (root, mut other) = (Webhook::start(), Webhook::start());
    let backend = json!({"url": format!("{}/base/", other.url()), "ca": "other.crt"});
    let setup = Setup::before(&root)
        .with(json!({"routes": [{}, {"name": "other", "prefix": "/gmsa/", "backend": backend}]}));
    setup.folder.write("other.crt", other.ca.pem());
    let guard = setup.start();
    for (path, webhook, expected) in [
        ("/gmsa/mutate", &other, "/base/mutate"),
        ("/gmsa", &other, "/base"),
        ("/gmsa/", &other, "/base"),
        ("/gmsa2/x", &root, "/gmsa2/x"),
        ("/", &root, "/"),
    ] {
        guard.client.post(path, review::ordinary()).ok();
        assert_eq!(webhook.seen().pop().unwrap().uri.path(), expected);
    }
    other.inject(Fault::Refused);
    assert!(guard.client.post("/gmsa", review::critical()).is_bypass());
    assert!(guard.post(review::pod("kube-system", "deny-me")).is_denial());
}

#[test]
fn a_bypass_answers_in_the_requests_version_whatever_the_order_of_its_fields() {
    let (mut webhook, guard) = guarded();
    webhook.inject(Fault::Http500);
    let sorted =
        |body: String| serde_json::from_str::<serde_json::Value>(&body).unwrap().to_string();
    let reply = guard.post(sorted(review::critical().replace("k8s.io/v1\"", "k8s.io/v1beta1\"")));
    assert!(reply.is_bypass() && reply.json()["apiVersion"] == "admission.k8s.io/v1beta1");

    // Each hides a field between the objects, where the quick read does not look.
    let hide = |body: String, field: &str| {
        body.replace(field, "").replace(r#""oldObject""#, &format!(r#"{field}"oldObject""#))
    };
    assert!(guard.post(hide(review::critical(), r#""namespace":"kube-system","#)).is_bypass());
    let debugger =
        review::review("ann", "UPDATE", "pods/ephemeralcontainers", "kube-system", "p", "{}");
    assert_eq!(guard.post(hide(debugger, r#""subResource":"ephemeralcontainers","#)).status, 503);
}

#[test]
fn a_denial_that_comes_before_the_request_is_sent_is_relayed() {
    let (mut webhook, guard) = guarded_with(json!({"routes": [{"maxWait": "8s"}]}));
    // More than the sockets' buffers hold.
    let object = format!("\"{}\"", "x".repeat(15 << 20));
    let review = review::review("ann", "CREATE", "configmaps", "kube-system", "big", &object);
    let uid = review.split('"').find(|word| word.starts_with("uid-")).unwrap();
    let denial = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": uid}}).to_string();
    let wire = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{denial}", denial.len());
    webhook.answer(move |_| Answer::body(200, wire.clone()));
    for closes in [true, false] {
        webhook.listener.manner = Manner::Hasty { closes };
        webhook.restart();
        wait_until("the guard has seen it back", || guard.is_healthy());
        // The second would hang on a connection that was kept with half a request on it.
        (0..2).for_each(|_| assert_eq!(guard.post(review.clone()).text(), denial, "{closes}"));
    }
}

#[test]
fn a_conversion_that_shares_the_service_is_relayed_and_never_made_up() {
    let (mut webhook, guard) = guarded();
    let conversion = r#"{"kind":"ConversionReview","apiVersion":"apiextensions.k8s.io/v1","request":{"uid":"u","objects":[]}}"#;
    webhook.answer(|_| Answer::body(200, "converted"));
    assert_eq!(guard.post(conversion).ok().text(), "converted");
    webhook.inject(Fault::Refused);
    assert_eq!(guard.post(conversion).status, 503);
}

#[test]
fn client_certificates_are_required_of_callers_and_shown_to_the_webhook() {
    let (mut webhook, clients) = (Webhook::start(), Ca::new("clients"));
    let bundle = webhook_guard::trust::Bundle::from_ca_bundle(clients.pem().as_bytes()).unwrap();
    webhook.listener.clients =
        Some(webhook_guard::trust::tls::ClientAuth { bundle, names: vec!["guard".into()] });
    webhook.restart();
    let without = Setup::before(&webhook).start();
    assert_has(&without.post(review::ordinary()).message(), &["webhook-guard:", "is failing"]);

    let setup = Setup::before(&webhook).with(json!({
        "tls": {"clientCa": "clients.crt", "clientNames": ["apiserver"]},
        "routes": [{"backend": {"clientCert": "client.crt", "clientKey": "client.key"}}],
    }));
    let own = clients.client("guard");
    for (name, contents) in
        [("clients.crt", clients.pem()), ("client.crt", own.certificate), ("client.key", own.key)]
    {
        setup.folder.write(name, contents);
    }
    let guard = setup.start();
    let call =
        |client: Client| client.send("POST", "/", &[], review::pod("kube-system", "deny-me"));
    let fresh = || Client::tls(guard.listen, &guard.ca.pem());
    assert!(call(fresh().presenting(&clients.client("apiserver"))).unwrap().is_denial());
    assert!(call(fresh()).is_err());
    for stranger in [
        clients.client("someone"),
        Ca::new("clients").client("apiserver"),
        clients.issue(&["apiserver"]),
    ] {
        assert!(call(fresh().presenting(&stranger)).is_err());
    }
}
