//! Knows the commonest answer at a glance.

use crate::admission::compact::{Compact, once};
use crate::admission::{Envelope, Version};

/// Whether `body` is a bare "allowed", as webhook libraries write it. False says nothing.
pub fn is_allowed(request: &Envelope, body: &[u8]) -> bool {
    request.version == Version::V1 && review(Compact::new(body), &request.uid).is_some()
}

fn review(mut json: Compact<'_>, uid: &str) -> Option<()> {
    let (mut api_version, mut kind, mut allowed) = (None, None, None);
    json.object(|json, key| match key {
        b"apiVersion" => once(&mut api_version, json.word(br#""admission.k8s.io/v1""#)),
        b"kind" => once(&mut kind, json.word(br#""AdmissionReview""#)),
        b"response" => once(&mut allowed, response(json, uid)),
        _ => None,
    })?;
    api_version.and(kind).and(allowed).and(json.end())
}

fn response(json: &mut Compact<'_>, uid: &str) -> Option<()> {
    let (mut has_uid, mut allowed) = (None, None);
    json.object(|json, key| match key {
        b"uid" => once(&mut has_uid, json.plain_string().filter(|its| *its == uid.as_bytes())),
        b"allowed" => once(&mut allowed, json.word(b"true")),
        // controller-runtime's.
        b"status" => json.word(br#"{"metadata":{},"code":200}"#),
        _ => None,
    })?;
    has_uid.and(allowed)
}
