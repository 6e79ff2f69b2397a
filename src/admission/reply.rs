//! The answers that the guard writes itself.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;

use super::Envelope;
use crate::text::{PREFIX, excerpt};

/// Admits a request that the webhook did not, with a warning and an audit annotation.
///
/// The audit key must not contain a slash. A mutating and a validating webhook of the same name
/// share the key, and the apiserver refuses two different values for it. So `audit` must be the
/// same in every call for one request.
pub fn admit(request: &Envelope, warning: &str, audit: (&str, &str)) -> Bytes {
    let warnings = [format!("{PREFIX} {}", excerpt(warning, WARNING_LIMIT))];
    review(
        request,
        json!({"uid": request.uid, "allowed": true, "warnings": warnings, "auditAnnotations": {audit.0: audit.1}}),
    )
}

/// The answer to a canary, the test request that shows whether the apiserver reaches the guard.
/// Unless the canary is quiet, it is denied, so that no other webhook is called.
pub fn canary(request: &Envelope, review_bytes: &[u8]) -> Bytes {
    if memchr::memmem::find(review_bytes, QUIET_CANARY.as_bytes()).is_none() {
        return deny(request, CANARY_REACHED);
    }
    review(request, json!({"uid": request.uid, "allowed": true, "warnings": [CANARY_REACHED]}))
}

pub fn deny(request: &Envelope, message: &str) -> Bytes {
    let status = json!({"code": 403, "message": format!("{PREFIX} {message}")});
    review(request, json!({"uid": request.uid, "allowed": false, "status": status}))
}

/// The starts of the two warnings. `report --recheck` uses them to recognise a dry run that got no
/// verdict.
pub const BYPASSED: &str = "bypassed the failing webhook";
pub const OVERRIDDEN: &str = "the webhook's denial was overridden";

/// With these words the guard answers a canary, to show that it was reached.
pub const CANARY_REACHED: &str = "the canary reached the guard";
/// A canary with this label is admitted, so that the apiserver does not count an error.
pub const QUIET_CANARY: &str = "webhook-guard/quiet";

/// A response with a JSON body.
pub fn response(status: StatusCode, body: Bytes) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// The only form of error whose text the apiserver passes on to its client.
pub fn status(code: StatusCode, message: &str) -> Bytes {
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "reason": code.canonical_reason().unwrap_or_default().replace(' ', ""),
        "code": code.as_u16(),
        "message": format!("{PREFIX} {}", excerpt(message, MESSAGE_LIMIT)),
    });
    status.to_string().into()
}

fn review(request: &Envelope, response: serde_json::Value) -> Bytes {
    let review = json!({"apiVersion": request.version.api_version(), "kind": "AdmissionReview", "response": response});
    review.to_string().into()
}

/// The apiserver starts cutting and dropping warnings at 4096 characters for a whole request.
const WARNING_LIMIT: usize = 400;
const MESSAGE_LIMIT: usize = 2000;
