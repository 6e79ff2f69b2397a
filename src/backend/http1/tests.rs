//! Which answers Go reads is judged by a real apiserver, in tests/suite/cluster/verdicts.rs.

use http::HeaderValue;

use super::body::MAX_FRAMING;
use super::head::MAX_HEAD;
use super::*;

/// The head, the body, and what is left over.
fn read(wire: &str) -> Result<(Head, String, String), Malformed> {
    let mut input = wire.as_bytes();
    let mut head = HeadReader::default().read(&mut input)?.expect("the head is cut short");
    let mut body = Vec::new();
    while let Some(data) = head.body.read(&mut input)? {
        body.extend_from_slice(data);
    }
    Ok((head, String::from_utf8(body).unwrap(), String::from_utf8(input.to_vec()).unwrap()))
}

const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";

#[test]
fn a_body_ends_where_its_framing_says() {
    for wire in [
        "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nabNEXT",
        &format!("{CHUNKED}1\r\na\r\n1;x\r\nb\r\n0\r\nx-a: b\r\n\r\nNEXT"),
    ] {
        let (head, body, rest) = read(wire).unwrap();
        assert_eq!((head.body.is_done(), &*body, &*rest), (true, "ab", "NEXT"), "{wire}");
    }
    let (head, body, _) = read("HTTP/1.1 204 No Content\r\ncontent-length: 2\r\n\r\nab").unwrap();
    assert!(head.body.is_done() && body.is_empty());
}

#[test]
fn no_truncation_of_a_chunked_body_counts_as_whole() {
    let chunks = "2\r\nab\r\n0\r\nx-a: b\r\n\r\n";
    for end in 0..chunks.len() {
        let (head, ..) = read(&format!("{CHUNKED}{}", &chunks[..end])).unwrap();
        assert!(!head.body.is_done() && !head.body.ends_at_close(), "cut at {end}");
    }
}

#[test]
fn a_connection_is_kept_only_where_the_webhook_keeps_it() {
    let keeps = |start: &str| read(&format!("{start}\r\n\r\n")).unwrap().0.keeps_alive;
    assert!(keeps("HTTP/1.1 200 OK\r\ncontent-length: 0"));
    assert!(keeps("HTTP/1.0 200 OK\r\ncontent-length: 0\r\nConnection: Keep-Alive"));
    assert!(!keeps("HTTP/1.0 200 OK\r\ncontent-length: 0"));
    assert!(!keeps("HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: te, Close"));
    assert!(!keeps("HTTP/1.1 200 OK"));
    assert!(!keeps("HTTP/1.1 101 Switching Protocols"));
}

#[test]
fn headers_are_unfolded_and_keep_their_repeats_but_not_the_connections_own() {
    let wire = "HTTP/1.1 200 OK\r\nWarning: a\r\n\tb\r\nwarning:c \r\nkeep-alive: 5\r\nx y: z\r\ncontent-length: 0\r\n\r\n";
    let headers = read(wire).unwrap().0.headers;
    let found: Vec<_> =
        headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    assert_eq!(found, [("warning", "a b"), ("warning", "c")]);
}

#[test]
fn nothing_but_data_may_go_on_without_end() {
    let over = |limit: usize, part: &str| part.repeat(limit / part.len() + 1);
    let header = format!("x-a: {}\r\n", "b".repeat(1000));
    for wire in [
        format!("HTTP/1.1 200 OK\r\n{}", over(MAX_HEAD, &header)),
        format!("HTTP/1.1 200 OK\r\nx-a: {}", over(MAX_HEAD, "b")),
        over(MAX_HEAD, &format!("HTTP/1.1 100 Continue\r\n{header}\r\n")),
        format!("{CHUNKED}{}", over(MAX_FRAMING, "0")),
        format!("{CHUNKED}0\r\n{}", over(MAX_FRAMING, "x-a: b\r\n")),
    ] {
        assert_eq!(read(&wire).err(), Some(Malformed), "{}", &wire[..60]);
    }
}

#[test]
fn a_huge_head_is_read_and_only_its_start_and_what_decides_are_kept() {
    let many: String = (0..30_000).map(|at| format!("x{at}: 1\r\n")).collect();
    let wide = format!("x: {}\r\n", "a".repeat(30_000)).repeat(100);
    let long = format!("x: {}\r\n", "a".repeat(2 << 20));
    for filler in [many, wide, long] {
        let types = "content-type: a/b\r\n".repeat(2000);
        let wire = format!("HTTP/1.1 200 OK\r\n{filler}{types}content-length: 2\r\n\r\nab");
        let (head, body, _) = read(&wire).unwrap();
        let kept: usize = head.headers.values().map(HeaderValue::len).sum();
        assert!(head.headers.len() <= 1025 && kept < 100_000);
        assert_eq!((head.headers["content-type"].as_bytes(), &*body), (&b"a/b"[..], "ab"));
    }
}

#[test]
fn another_protocol_is_refused_at_its_first_byte() {
    assert_eq!(HeadReader::default().read(&mut &b"SSH-2.0"[..]), Err(Malformed));
}

#[test]
fn a_request_is_framed_by_the_guard_alone() {
    let mut call = Call {
        method: http::Method::POST,
        path: "/a?b".into(),
        body: "{}".into(),
        ..Call::default()
    };
    for name in ["content-length", "transfer-encoding", "host", "expect", "traceparent"] {
        call.headers.insert(name, HeaderValue::from_static("7"));
    }
    assert_eq!(
        String::from_utf8(request_head(&call, "hook:443").unwrap()).unwrap(),
        "POST /a?b HTTP/1.1\r\nhost: hook:443\r\ntraceparent: 7\r\ncontent-length: 2\r\n\r\n"
    );
    for breakout in [" ", "\r", "\n", "\0", "\x7f"] {
        assert_eq!(request_head(&call, breakout), None);
        assert_eq!(request_head(&Call { path: format!("/{breakout}"), ..call.clone() }, "a"), None);
    }
}
