//! Whatever tenants do, a critical request gets the healthy webhook's real verdict.

use std::time::Instant;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::{duration, rng};
use crate::support::client::Client;
use crate::support::guard::{Guard, Setup};
use crate::support::webhook::{Answer, Webhook, by_name};
use crate::support::{RUNTIME, assert_has, review, under_traffic, wait_until};

const WAIT: &str = "/?timeout=30s";

/// A connection that a caller holds open, at one of four points short of a whole request.
async fn loiter(client: &Client, manner: u8) -> Box<dyn Send> {
    if manner == 0 {
        return Box::new(tokio::net::TcpStream::connect(client.address).await.unwrap());
    }
    let Ok(mut stream) = client.handshake().await else { return Box::new(()) };
    let half_a_body = format!(
        "POST {WAIT} HTTP/1.1\r\nhost: a\r\ncontent-length: 50000000\r\n\r\n{}",
        " ".repeat(15_000)
    );
    let _ = stream
        .write_all(
            ["", "POST / HTTP/1.1\r\nhost", &half_a_body][usize::from(manner) - 1].as_bytes(),
        )
        .await;
    Box::new(stream)
}

fn loiterers(guard: &Guard, connections: usize, rng: &mut fastrand::Rng) -> Vec<Box<dyn Send>> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    (0..connections).map(|_| RUNTIME.block_on(loiter(&guard.client, rng.u8(..4)))).collect()
}

#[track_caller]
fn assert_real_verdicts(client: &Client) {
    assert!(client.post(WAIT, review::pod("kube-system", "deny-me")).is_denial());
    assert!(!client.post(WAIT, review::critical()).ok().is_bypass());
}

fn under_siege(is_http2: bool) {
    let _turn = super::take_turn();
    let (mut rng, mut webhook) = (rng(), Webhook::start());
    webhook.listener.is_http2 = is_http2;
    webhook.restart();
    let patient = json!({"routes": [{"maxWait": "20s", "probe": {"interval": "2s"}}]});
    let guard = Setup::before(&webhook).with(patient).start();
    let client = Client::tls(guard.listen, &guard.ca.pem());
    let client = if is_http2 { client.http2() } else { client };
    let siege = |rng: &mut fastrand::Rng, large_bodies: usize| {
        let (gate, gated) = watch::channel(false);
        webhook.answer(move |seen| match seen.name().as_str() {
            "slow" => Answer::Gated(gated.clone(), Box::new(seen.allow())),
            "crash" => Answer::Abort,
            _ => by_name(seen),
        });
        let held_open = loiterers(&guard, 1000, rng);
        webhook.take_seen();
        let mut held: Vec<_> =
            (0..300).map(|_| client.spawn_post(WAIT, review::pod("shop", "slow"))).collect();
        wait_until("the slow ones are at the webhook", || webhook.seen().len() >= 300);
        let large = Bytes::from(review::review(
            "ann",
            "CREATE",
            "configmaps",
            "shop",
            "slow",
            &format!("\"{}\"", "x".repeat((48 << 20) - 1000)),
        ));
        held.extend((0..large_bodies).map(|_| client.spawn_post(WAIT, large.clone())));

        let crash = || assert_eq!(client.post(WAIT, review::pod("shop", "crash")).status, 503);
        under_traffic(crash, || {
            (0..50).for_each(|_| assert_real_verdicts(&client));
            // Two fit in the lane at most; the rest are shed while the webhook still holds those.
            wait_until("the excess is shed", || {
                assert_real_verdicts(&client);
                held[300..].iter().filter(|reply| reply.is_finished()).count() + 2 >= large_bodies
            });
        });
        gate.send_replace(true);
        held.into_iter().for_each(|reply| drop(RUNTIME.block_on(reply)));
        drop(held_open);
    };

    for (large_bodies, cap) in [(0, 128.0), (10, 320.0)] {
        let end = Instant::now() + duration(0, 0.01);
        siege(&mut rng, large_bodies);
        while Instant::now() < end {
            siege(&mut rng, large_bodies);
        }
        println!(
            "peak memory with {large_bodies} large bodies: {:.0} MiB",
            guard.process.peak_mib()
        );
        assert!(guard.process.peak_mib() < cap);
    }
    assert!(guard.count("bypassed") == 0.0 && guard.lines("\"healthy\"").is_empty());
}

#[test]
fn under_siege_over_http1() {
    under_siege(false);
}

#[test]
fn under_siege_over_one_shared_http2_connection() {
    under_siege(true);
}

#[test]
fn half_sent_streams_cannot_grow_without_bound() {
    let webhook = Webhook::start();
    let guard = Setup::before(&webhook).with(json!({"routes": [{"maxWait": "20s"}]})).start();
    let apiserver = guard.client.clone().http2();
    assert_real_verdicts(&apiserver);
    for _ in 0..6 {
        RUNTIME.block_on(async {
            let stream = TokioIo::new(apiserver.handshake().await.unwrap());
            let (mut sender, connection) =
                hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
            let connection = tokio::spawn(connection);
            let unfinished = || {
                futures_util::StreamExt::chain(
                    stream::iter([Ok::<_, std::io::Error>(Frame::data(Bytes::from_static(
                        &[b' '; 15_000],
                    )))]),
                    stream::pending(),
                )
            };
            let _streams: Vec<_> = (0..2000)
                .map(|_| {
                    sender.send_request(
                        http::Request::post(format!("https://a{WAIT}"))
                            .body(StreamBody::new(unfinished()))
                            .unwrap(),
                    )
                })
                .collect();
            let _ = tokio::time::timeout(std::time::Duration::from_secs(25), connection)
                .await
                .expect("the hoarder was not cut off");
        });
        assert_real_verdicts(&apiserver);
    }
    assert!(guard.process.peak_mib() < 128.0);
}

#[test]
fn more_connections_than_descriptors_lock_nobody_out() {
    let webhook = Webhook::start();
    let mut setup = Setup::before(&webhook);
    setup.prelude = "ulimit -n 200".into();
    let guard = setup.start();
    assert_real_verdicts(&guard.client);
    let _loiterers = loiterers(&guard, 600, &mut rng());
    assert_real_verdicts(&guard.client);
    assert_real_verdicts(&Client::tls(guard.listen, &guard.ca.pem()));
    assert_has(&guard.admin.get("/readyz").text(), &["ok"]);
}

#[test]
fn idle_connections_that_each_sent_a_review_do_not_evict_one_that_is_shaking_hands() {
    let webhook = Webhook::start();
    let mut setup = Setup::before(&webhook);
    setup.prelude = "ulimit -n 200".into();
    let guard = setup.start();
    let idle_after_a_review = |_| {
        let client = Client::tls(guard.listen, &guard.ca.pem());
        client.post(WAIT, review::ordinary()).ok();
        client
    };
    let _earlier: Vec<_> = (0..100).map(idle_after_a_review).collect();
    let apiserver = RUNTIME.block_on(tokio::net::TcpStream::connect(guard.listen)).unwrap();
    let _later: Vec<_> = (0..20).map(idle_after_a_review).collect();
    RUNTIME.block_on(guard.client.handshake_on(apiserver)).unwrap();
}
