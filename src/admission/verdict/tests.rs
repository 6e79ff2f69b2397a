use http::{HeaderName, HeaderValue};

use super::odd_answers::{
    DENIAL, Read, Row, Strictness, UNICODE_CONTENT_TYPE, VARIANTS, Variant, fill, rows,
};
use super::*;
use crate::admission::Operation;

fn request() -> Envelope {
    Envelope::sample("a", Operation::Create, "pods", "n")
}

fn read_under(name: HeaderName, value: &str, body: &[u8]) -> Result<Verdict, CallError> {
    let value = HeaderValue::from_bytes(value.as_bytes()).unwrap();
    Verdict::read(&request(), None, &HeaderMap::from_iter([(name, value)]), body)
}

/// `None` where the guard leaves it unread.
fn read_row(row: &Row, variant: Variant, phase: Option<Phase>) -> Option<Read> {
    let version = if variant.version == "v1" { Version::V1 } else { Version::V1beta1 };
    let request = Envelope { version, ..request() };
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, row.content_type.parse().unwrap())]);
    let body = fill(&row.body, variant.version, &request.uid);
    match Verdict::read(&request, phase, &headers, &body) {
        Ok(Verdict::Allowed { mutated: false }) => Some(Read::Allowed),
        Ok(Verdict::Allowed { mutated: true }) => Some(Read::Mutated),
        Ok(Verdict::Denied(_)) => Some(Read::Denied),
        Ok(Verdict::Unread) => None,
        Err(_) => Some(Read::CallError),
    }
}

#[test]
fn each_odd_answer_is_read_as_the_apiserver_reads_it() {
    for row in rows() {
        for (variant, theirs) in VARIANTS.into_iter().zip(row.reads) {
            let phase = if variant.mutates { Phase::Mutating } else { Phase::Validating };
            let ours = read_row(&row, variant, Some(phase));
            // The guard does not try patches.
            let theirs = if theirs == Read::Internal { Read::Mutated } else { theirs };
            let is_excused = row.strictness == Strictness::MayRelay
                && (ours.is_none() || theirs == Read::CallError);
            assert!(
                ours == Some(theirs) || is_excused,
                "{variant:?}: {ours:?}, not {theirs:?}: {}",
                row.label()
            );
        }
    }
}

#[test]
fn without_the_phase_a_call_error_is_only_what_is_one_in_both_phases() {
    for row in rows().iter().filter(|row| row.strictness == Strictness::GivenPhase) {
        for (variants, theirs) in VARIANTS.chunks(2).zip(row.reads.chunks(2)) {
            let ours = read_row(row, variants[0], None);
            assert_eq!(
                ours == Some(Read::CallError),
                theirs == [Read::CallError; 2],
                "{}: {}",
                variants[0].version,
                row.label()
            );
        }
    }
}

#[test]
fn a_gzipped_answer_is_left_to_the_apiserver() {
    assert_eq!(read_under(CONTENT_ENCODING, "GZIP", b"\x1f\x8b"), Ok(Verdict::Unread));
}

#[test]
fn a_denial_survives_another_encoding_header_and_a_unicode_content_type() {
    let denial = fill(DENIAL.as_bytes(), "v1", "u");
    for (name, value) in [(CONTENT_ENCODING, "identity"), (CONTENT_TYPE, UNICODE_CONTENT_TYPE)] {
        assert_eq!(read_under(name, value, &denial), Ok(Verdict::Denied(Denial::default())));
    }
}

#[test]
fn a_denial_shows_its_message_or_failing_that_its_reason() {
    let denial = |message: &str| Denial { message: message.into(), reason: "Why".into(), code: 0 };
    assert_eq!((denial("no").text(), denial("").text()), ("no", "Why"));
}

fn read(phase: Option<Phase>, response: &str) -> Result<Verdict, CallError> {
    let body = format!(
        r#"{{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{{"uid":"u",{response}}}}}"#
    );
    Verdict::read(&request(), phase, &HeaderMap::new(), body.as_bytes())
}

#[test]
fn a_denial_keeps_its_message_reason_and_code() {
    let denial =
        Denial { message: "no \u{fffd}\u{fffd}\u{fffd}".into(), reason: "Why".into(), code: 409 };
    assert_eq!(
        read(None, r#""status":{"message":"no \ud800"},"status":{"reason":"Why","code":409}"#),
        Ok(Verdict::Denied(denial))
    );
}

#[test]
fn a_patch_is_an_error_only_where_the_webhook_is_known_to_validate() {
    let patched = r#""allowed":true,"patchType":"JSONPatch","patch":"W3t9XQ==""#;
    assert_eq!(read(None, patched), Ok(Verdict::Allowed { mutated: true }));
    assert_eq!(read(Some(Phase::Validating), patched), Err(CallError::PatchWhileValidating));
}

#[test]
fn an_empty_patch_mutates_nothing() {
    let patched = r#""allowed":true,"patchType":"JSONPatch","patch":"W10=""#;
    assert_eq!(read(None, patched), Ok(Verdict::Allowed { mutated: false }));
}

#[test]
fn a_phase_has_one_name_in_routes_and_in_json() {
    for phase in Phase::BOTH {
        assert_eq!(serde_json::json!(phase), phase.as_str());
    }
}
