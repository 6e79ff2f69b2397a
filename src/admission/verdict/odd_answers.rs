//! Odd answers, and how the apiserver reads each.
//!
//! tests/suite/cluster/verdicts.rs includes this file and proves each row on a real apiserver. The
//! unit tests hold the guard to the same rows without one.

use base64::prelude::{BASE64_STANDARD, Engine};

use self::Read::{Allowed, CallError, Denied, Internal, Mutated};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Read {
    Allowed,
    /// Allowed, and the object has gained the annotation `a: b`.
    Mutated,
    Denied,
    CallError,
    /// A patch that does not apply: blocked whatever the `failurePolicy`.
    Internal,
}

/// How exactly the guard must match the apiserver's reading.
#[derive(Clone, Copy, PartialEq)]
pub enum Strictness {
    Sure,
    /// It must match if it knows whether the webhook mutates or validates.
    GivenPhase,
    /// It may leave the answer unread, or miss a call error, and relay it.
    MayRelay,
}

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub mutates: bool,
    pub version: &'static str,
}

pub const VARIANTS: [Variant; 4] = [
    Variant { mutates: false, version: "v1" },
    Variant { mutates: true, version: "v1" },
    Variant { mutates: false, version: "v1beta1" },
    Variant { mutates: true, version: "v1beta1" },
];

/// One for each of [`VARIANTS`].
pub type Reads = [Read; 4];

const ALLOWED: Reads = [Allowed; 4];
pub const DENIED: Reads = [Denied; 4];
pub const FAILED: Reads = [CallError; 4];
const DENIED_IN_BETA: Reads = [CallError, CallError, Denied, Denied];
const DENIED_UNLESS_V1_VALIDATES: Reads = [CallError, Denied, Denied, Denied];

#[derive(Clone)]
pub struct Row {
    pub content_type: &'static str,
    /// A template for [`fill`].
    pub body: Vec<u8>,
    pub reads: Reads,
    pub strictness: Strictness,
}

pub const DENIAL: &str = r#"{$HEAD,"response":{"uid":"$UID","allowed":false}}"#;

/// Go trims any Unicode space. This is not in the table, because only a raw answer can carry it.
pub const UNICODE_CONTENT_TYPE: &str = "application/json \u{a0}";

/// `$HEAD` is the right apiVersion and kind, `$UID` the right uid, and `$VERSION` the review's version.
pub fn fill(template: &[u8], version: &str, uid: &str) -> Vec<u8> {
    let head = r#""apiVersion":"admission.k8s.io/$VERSION","kind":"AdmissionReview""#;
    [("$HEAD", head), ("$VERSION", version), ("$UID", uid)].into_iter().fold(
        template.to_vec(),
        |text, (name, value)| {
            let mut filled = Vec::new();
            let mut from = 0;
            for at in memchr::memmem::find_iter(&text, name) {
                filled.extend_from_slice(&text[from..at]);
                filled.extend_from_slice(value.as_bytes());
                from = at + name.len();
            }
            filled.extend_from_slice(&text[from..]);
            filled
        },
    )
}

pub fn rows() -> Vec<Row> {
    [fields(), patches(), documents(), other_encodings(), content_types()].concat()
}

impl Row {
    fn new(reads: Reads, body: impl Into<Vec<u8>>) -> Self {
        Self {
            content_type: "application/json",
            body: body.into(),
            reads,
            strictness: Strictness::Sure,
        }
    }

    fn with_strictness(self, strictness: Strictness) -> Self {
        Self { strictness, ..self }
    }

    pub fn label(&self) -> String {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(200)]);
        format!("{start} as {:?}", self.content_type)
    }
}

fn response(fields: &str) -> String {
    format!(r#"{{$HEAD,"response":{{"uid":"$UID",{fields}}}}}"#)
}

fn fields() -> Vec<Row> {
    let deep = format!(r#""allowed":false,"deep":{}{}"#, "[".repeat(2000), "]".repeat(2000));
    let long = format!(r#""allowed":false,"status":{{"message":"{}"}}"#, "x".repeat(5 << 20));
    let mut invalid_utf8 = response(r#""allowed":false,"status":{"message":"@"}"#).into_bytes();
    invalid_utf8.iter_mut().filter(|byte| **byte == b'@').for_each(|byte| *byte = 0xFF);
    [
        (ALLOWED, r#""allowed":true"#),
        (DENIED, r#""allowed":false"#),
        (DENIED, r#""x":0"#),
        (DENIED, r#""Allowed":true"#),
        (DENIED, r#""allowed":null"#),
        (DENIED, r#""allowed":true,"allowed":false"#),
        (ALLOWED, r#""allowed":false,"allowed":true"#),
        (ALLOWED, r#""allowed":true,"allowed":null"#),
        (ALLOWED, r#""\u0061llowed":true"#),
        (FAILED, r#""allowed":"true""#),
        (FAILED, r#""allowed":"false""#),
        (FAILED, r#""allowed":0"#),
        (DENIED, r#""allowed":false,"status":{"code":500,"message":"internal"}"#),
        (DENIED, r#""allowed":false,"status":{"code":200,"status":"Success"}"#),
        (DENIED, r#""allowed":false,"status":{"code":-0}"#),
        (FAILED, r#""allowed":false,"status":{"code":"403"}"#),
        (FAILED, r#""allowed":false,"status":{"code":403.0}"#),
        (FAILED, r#""allowed":false,"status":{"code":99999999999}"#),
        (FAILED, r#""allowed":false,"status":{"message":7}"#),
        (FAILED, r#""allowed":false,"status":{"status":403}"#),
        (FAILED, r#""allowed":false,"status":{"details":"d"}"#),
        (DENIED, r#""allowed":false,"status":{"message":null,"metadata":{},"details":null}"#),
        (DENIED, r#""allowed":false,"status":{"message":"\ud800 \u0000"}"#),
        (DENIED, r#""allowed":false,"status":null"#),
        (FAILED, r#""allowed":false,"status":"no""#),
        (DENIED, r#""allowed":false,"result":7,"\udfff":1e999"#),
        (DENIED, r#""allowed":false,"warnings":[null,"w"],"auditAnnotations":{"a":null}"#),
        (FAILED, r#""allowed":false,"warnings":"w""#),
        (FAILED, r#""allowed":false,"warnings":[1]"#),
        (FAILED, r#""allowed":false,"auditAnnotations":{"a":1}"#),
        (DENIED, r#""allowed":false,"patch":null,"patchType":null"#),
        (DENIED, r#""allowed":false,"patch":"""#),
        (DENIED, r#""allowed":false,"patch":[]"#),
        (FAILED, r#""allowed":false,"patch":"%%%""#),
        (DENIED_IN_BETA, r#""allowed":false,"patch":"W10=""#),
        (DENIED_IN_BETA, r#""allowed":false,"patch":"W10=","patchType":"""#),
        (DENIED_IN_BETA, r#""allowed":false,"patchType":"JSONPatch""#),
        (DENIED_IN_BETA, r#""allowed":false,"uid":"other""#),
        (DENIED, r#""allowed":false,"uid":null"#),
        (FAILED, r#""allowed":false,"#),
        (DENIED, &deep),
        (DENIED, &long),
    ]
    .into_iter()
    .map(|(reads, fields)| Row::new(reads, response(fields)))
    .chain([Row::new(DENIED, invalid_utf8)])
    .collect()
}

fn patches() -> Vec<Row> {
    let patch = |allowed: bool, kind: &str, patch: &str| {
        let patch = BASE64_STANDARD.encode(patch);
        format!(r#""allowed":{allowed},"patchType":"{kind}","patch":"{patch}""#)
    };
    let good = r#"[{"op":"add","path":"/metadata/annotations","value":{"a":"b"}}]"#;
    let inapplicable = r#"[{"op":"remove","path":"/absent"}]"#;
    let if_mutating = |read| [CallError, read, Allowed, read];
    let in_numbers =
        |allowed| format!(r#""allowed":{allowed},"patchType":"JSONPatch","patch":[91,93]"#);
    [
        (if_mutating(Mutated), patch(true, "JSONPatch", good)),
        ([CallError, CallError, Allowed, Mutated], patch(true, "Other", good)),
        (if_mutating(Allowed), patch(true, "Other", "[]")),
        (if_mutating(Allowed), patch(true, "JSONPatch", "null")),
        (if_mutating(Allowed), in_numbers(true)),
        (if_mutating(CallError), patch(true, "JSONPatch", "not a patch")),
        (if_mutating(CallError), patch(true, "JSONPatch", "[1]")),
        (if_mutating(Internal), patch(true, "JSONPatch", inapplicable)),
        (DENIED_UNLESS_V1_VALIDATES, patch(false, "JSONPatch", good)),
        (DENIED_UNLESS_V1_VALIDATES, patch(false, "JSONPatch", "not a patch")),
        (DENIED_UNLESS_V1_VALIDATES, in_numbers(false)),
        (
            DENIED_UNLESS_V1_VALIDATES,
            r#""allowed":false,"patchType":"Other","patch":"W1\n1=""#.into(),
        ),
    ]
    .map(|(reads, fields)| {
        Row::new(reads, response(&fields)).with_strictness(Strictness::GivenPhase)
    })
    .into()
}

fn documents() -> Vec<Row> {
    let headed = |version: &str, kind: &str, allowed: bool| {
        let head = format!(r#""apiVersion":"admission.k8s.io/{version}","kind":"{kind}""#);
        response(&format!(r#""allowed":{allowed}"#)).replace("$HEAD", &head)
    };
    let sure = [
        (DENIED, &*format!(" \r\n\t{DENIAL}\n")),
        (FAILED, &format!("{DENIAL} trailing")),
        (FAILED, &format!("{DENIAL}{DENIAL}")),
        (FAILED, &DENIAL[..DENIAL.len() - 1]),
        (ALLOWED, r#"{$HEAD,"response":{"uid":"$UID"},"response":{"allowed":true}}"#),
        (DENIED, r#"{$HEAD,"response":{"uid":"$UID","allowed":true},"response":null,"response":{"uid":"$UID"}}"#),
        (FAILED, r#"{$HEAD,"response":{"uid":"$UID"},"response":null}"#),
        (DENIED, r#"{$HEAD,"request":{"uid":"x"},"response":{"uid":"$UID"}}"#),
        (FAILED, r#"{$HEAD,"request":7,"response":{"uid":"$UID"}}"#),
        (FAILED, r#"{$HEAD,"Response":{"uid":"$UID"}}"#),
        (FAILED, r#"{$HEAD,"response":[]}"#),
        (DENIED_IN_BETA, r#"{"response":{"uid":"$UID","allowed":false}}"#),
        (DENIED_IN_BETA, &headed("$VERSION", "", false)),
        ([Allowed, Allowed, CallError, CallError], &headed("v1", "AdmissionReview", true)),
        (FAILED, r#"{"kind":"Status","apiVersion":"v1","status":"Failure","code":403}"#),
        (FAILED, "<!DOCTYPE html>\n<p style=\"color: red\">no response from upstream</p>"),
        (FAILED, "<a href=\"https://example.com\">no response from upstream</a>"),
        (FAILED, ""),
        (FAILED, " "),
        (FAILED, "{}"),
        (FAILED, "[]"),
        (FAILED, "null"),
        (FAILED, "ok"),
    ]
    .map(|(reads, body)| Row::new(reads, body));
    let misnamed = [
        (FAILED, headed("v2", "AdmissionReview", false)),
        ([Denied, Denied, CallError, CallError], headed("v1", "AdmissionReview", false)),
    ]
    .map(|(reads, body)| Row::new(reads, body).with_strictness(Strictness::MayRelay));
    sure.into_iter().chain(misnamed).collect()
}

fn other_encodings() -> Vec<Row> {
    let yaml = "apiVersion: admission.k8s.io/$VERSION\nkind: AdmissionReview\nresponse:\n  uid: $UID\n  allowed: no\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        "\u{feff}response: {allowed: no}".encode_utf16().flat_map(bytes).collect()
    };
    let protobuf = b"k8s\0\x0a\x2b\x0a\x18admission.k8s.io/v1beta1\x12\x0fAdmissionReview\x12\x04\x12\x02\x10\x00";
    let bodies: [(_, Vec<u8>); _] = [
        (DENIED, format!("\u{feff}{DENIAL}").into()),
        (DENIED, format!("# a comment\n{DENIAL}").into()),
        (DENIED, yaml.into()),
        (ALLOWED, yaml.replace("no\n", "yes\n").into()),
        (DENIED, yaml.replace("response", "\"\\x72esponse\"").into()),
        (DENIED, yaml.replace("response", "!!binary cmVzcG9uc2U=").into()),
        (DENIED, format!("<html>: x\n{yaml}").into()),
        (DENIED, format!("<html>:\n{yaml}").into()),
        (DENIED, format!("---\n{yaml}---\nmore: 1").into()),
        (DENIED_IN_BETA, utf16(u16::to_le_bytes)),
        (DENIED_IN_BETA, utf16(u16::to_be_bytes)),
        (DENIED_IN_BETA, protobuf.into()),
    ];
    bodies.map(|(reads, body)| Row::new(reads, body).with_strictness(Strictness::MayRelay)).into()
}

fn content_types() -> Vec<Row> {
    [
        (DENIED, "text/html", Strictness::Sure),
        (DENIED, "json", Strictness::Sure),
        (DENIED, "", Strictness::Sure),
        (DENIED, "APPLICATION/JSON ;charset=x", Strictness::Sure),
        (FAILED, "a b", Strictness::Sure),
        (FAILED, "a/", Strictness::Sure),
        (FAILED, "a/b/c", Strictness::Sure),
        (FAILED, "a/b; c", Strictness::MayRelay),
    ]
    .map(|(reads, content_type, strictness)| Row {
        content_type,
        strictness,
        ..Row::new(reads, DENIAL)
    })
    .into()
}
