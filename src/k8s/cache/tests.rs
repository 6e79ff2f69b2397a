//! On a paused clock, against a mock that fails in each way. A real apiserver is in the test suite.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use kube::Client;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Watch {
    /// An answer with this status and body, which then ends.
    Answers(u16, &'static str),
    Hangs,
    /// Opens, and then neither sends nor ends.
    Silent,
    /// Sends this, and stays open for as long as the apiserver would.
    Works(&'static str),
}

const FIRST_PAGE: &str = r#"{"metadata":{"continue":"next"},"items":[{"metadata":{"name":"a"}}]}"#;
const LAST_PAGE: &str =
    r#"{"metadata":{"resourceVersion":"1"},"items":[{"metadata":{"name":"z"}}]}"#;
const MINUTE: Duration = Duration::from_secs(60);

fn watching_for(seconds: u32) -> Query {
    Query { watch_seconds: Some(seconds), ..Query::default() }
}

/// A cache of two objects, and the number of lists and watches that it has made.
fn start(watch: watch::Receiver<Watch>, query: Query) -> (Cache<()>, Arc<AtomicUsize>) {
    let length = query.watch_seconds.unwrap_or(WATCH_SECONDS);
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let apiserver = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let uri = request.uri().to_string();
        let is_watch = uri.contains("watch=true");
        let is_continued = uri.contains("continue=next");
        counted.fetch_add(usize::from(!is_continued), Relaxed);
        let page = if is_continued { LAST_PAGE } else { FIRST_PAGE };
        let answer = if is_watch { *watch.borrow() } else { Watch::Answers(200, page) };
        async move {
            let (status, body, seconds) = match answer {
                Watch::Answers(status, body) => (status, body, 0),
                Watch::Works(events) => (200, events, length.into()),
                Watch::Silent => (200, "", 3600),
                Watch::Hangs => std::future::pending().await,
            };
            let end = stream::once(sleep(Duration::from_secs(seconds))).map(|()| "");
            let frames = stream::iter([body]).chain(end);
            let frames = frames.map(|text| Ok::<_, Infallible>(Frame::data(Bytes::from(text))));
            http::Response::builder().status(status).body(StreamBody::new(frames))
        }
    });
    let api = api::api(&Client::new(apiserver, "default"), api::NODE, "");
    (
        Cache::start(
            api,
            query,
            &Arc::default(),
            Box::new(|_: kube::api::DynamicObject, _| Some(())),
        ),
        calls,
    )
}

#[tokio::test(start_paused = true)]
async fn however_a_watch_fails_it_is_reported_and_retried_slowly_until_it_works() {
    let gone = concat!(r#"{"type":"ERROR","object":{"code":410,"message":"too old"}}"#, "\n");
    let by_status = [401, 403, 404, 405, 429, 500, 503].map(|code| Watch::Answers(code, "no"));
    let by_body = ["", "<html>\n", gone].map(|body| Watch::Answers(200, body));
    for fault in by_status.into_iter().chain(by_body).chain([Watch::Hangs, Watch::Silent]) {
        let (manner, receiver) = watch::channel(fault);
        let (cache, calls) = start(receiver, watching_for(30));
        sleep(MINUTE).await;
        for _ in 0..400 {
            sleep(Duration::from_millis(100)).await;
            let contents = cache.contents();
            assert!(contents.watch_error.is_some() && contents.list_error.is_none(), "{fault:?}");
            assert!(contents.is_synced && contents.objects.len() == 2);
        }
        // A list and a watch every two seconds, after a quicker start.
        assert!(calls.load(Relaxed) <= 110, "{fault:?}: {calls:?}");

        manner.send_replace(Watch::Works(""));
        sleep(2 * MINUTE).await;
        assert_eq!(cache.contents().watch_error, None, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_works_is_renewed_without_a_list_and_its_events_apply() {
    let events = concat!(
        r#"{"type":"ADDED","object":{"metadata":{"name":"b","resourceVersion":"2"}}}"#,
        "\n",
        r#"{"type":"DELETED","object":{"metadata":{"name":"a","resourceVersion":"3"}}}"#,
        "\n",
    );
    let (cache, calls) = start(watch::channel(Watch::Works(events)).1, watching_for(30));
    sleep(MINUTE + MINUTE / 4).await;
    assert_eq!(Vec::from_iter(cache.contents().objects.keys()), ["b", "z"]);
    assert_eq!((calls.load(Relaxed), &cache.contents().watch_error), (4, &None));
}

#[tokio::test(start_paused = true)]
async fn silence_is_reported_and_answered_by_one_reconnect_within_seconds() {
    for fault in [Watch::Silent, Watch::Hangs] {
        let reconnects = Arc::new(AtomicUsize::new(0));
        let (manner, receiver) = watch::channel(Watch::Works(""));
        let counted = reconnects.clone();
        let on_silence = Arc::new(move || _ = counted.fetch_add(1, Relaxed));
        let (cache, _) = start(
            receiver,
            Query {
                on_silence: Some(on_silence),
                ..watching_for(configuration_watch_seconds(Phase::Mutating))
            },
        );
        // Just before a watch is renewed.
        sleep(MINUTE - Duration::from_millis(1)).await;
        assert_eq!((reconnects.load(Relaxed), &cache.contents().watch_error), (0, &None));
        manner.send_replace(fault);
        sleep(Duration::from_secs(14)).await;
        assert_eq!(reconnects.load(Relaxed), 1, "{fault:?}");
        assert_eq!(cache.contents().watch_error, Some(ApiError::SilentWatch));
    }
}
