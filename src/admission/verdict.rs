//! A webhook's answer, read as the apiserver reads it.
//!
//! Safety depends on this file. A [`CallError`] can lead to a bypass, so it is returned only if the
//! apiserver would certainly see an error too. Anything doubtful is [`Verdict::Unread`], and is
//! relayed.

#[cfg(test)]
mod odd_answers;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use base64::Engine;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde::{Deserialize, Serialize};

use super::go_json::{Json, WrongType};
use super::{Envelope, Version};
use crate::text::GO_BASE64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed {
        mutated: bool,
    },
    Denied(Denial),
    /// YAML, protobuf, a compressed body or a redirect elsewhere: the apiserver will decide.
    Unread,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Denial {
    pub message: String,
    pub reason: String,
    pub code: i32,
}

/// A review does not say which kind of webhook it is for, and the two may answer differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Mutating,
    Validating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("its Content-Type cannot be parsed")]
    ContentType,
    #[error("it is empty")]
    Empty,
    #[error("it is not an AdmissionReview in JSON or YAML")]
    Undecodable,
    #[error("a field has the wrong type")]
    WrongType,
    #[error("it has no response")]
    NoResponse,
    #[error("its response.uid is not the request's")]
    WrongUid,
    #[error("its apiVersion or kind is not the request's")]
    WrongVersion,
    #[error("it has only one of patch and patchType")]
    HalfAPatch,
    #[error("a validating webhook may not send a patch")]
    PatchWhileValidating,
    #[error("its patch is not a JSONPatch")]
    BadPatch,
}

impl Verdict {
    /// Reads an answer whose HTTP status was a success.
    pub fn read(
        request: &Envelope,
        phase: Option<Phase>,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<Self, CallError> {
        if headers.get(CONTENT_TYPE).is_some_and(|value| !could_be_media_type(value.as_bytes())) {
            return Err(CallError::ContentType);
        }
        if body.is_empty() {
            return Err(CallError::Empty);
        }
        if headers
            .get(CONTENT_ENCODING)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"gzip"))
        {
            return Ok(Self::Unread);
        }
        if body.trim_ascii_start().first() != Some(&b'{') {
            return if could_be_another_encoding(body) {
                Ok(Self::Unread)
            } else {
                Err(CallError::Undecodable)
            };
        }
        let text = String::from_utf8_lossy(body);
        let json = Json::parse(&text).ok_or(CallError::Undecodable)?;
        ResponseReview::decode(json)
            .map_err(|WrongType| CallError::WrongType)?
            .interpret(request, phase)
    }
}

impl Phase {
    pub const BOTH: [Self; 2] = [Self::Mutating, Self::Validating];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mutating => "mutating",
            Self::Validating => "validating",
        }
    }
}

impl Denial {
    /// What the apiserver shows: the message, or failing that the reason.
    pub fn text(&self) -> &str {
        if self.message.is_empty() { &self.reason } else { &self.message }
    }

    pub fn contains(&self, text: &str) -> bool {
        self.message.contains(text) || self.reason.contains(text)
    }
}

#[derive(Default)]
struct ResponseReview<'a> {
    api_version: Cow<'a, str>,
    kind: Cow<'a, str>,
    response: Option<Response<'a>>,
}

#[derive(Default)]
struct Response<'a> {
    uid: Cow<'a, str>,
    allowed: bool,
    denial: Denial,
    patch: Vec<u8>,
    patch_type: Option<Cow<'a, str>>,
}

// As in Go: keys are case-sensitive, a repeated object merges, and null resets only a pointer.
impl<'a> ResponseReview<'a> {
    fn decode(json: Json<'a>) -> Result<Self, WrongType> {
        let mut review = Self::default();
        for (key, value) in json.members()?.unwrap_or_default() {
            match &*key {
                "apiVersion" => set(&mut review.api_version, value.string()?),
                "kind" => set(&mut review.kind, value.string()?),
                "request" => drop(value.members()?),
                "response" => match value.members()? {
                    None => review.response = None,
                    Some(members) => {
                        let response = review.response.get_or_insert_default();
                        members
                            .into_iter()
                            .try_for_each(|(key, value)| response.take(&key, value))?;
                    }
                },
                _ => {}
            }
        }
        Ok(review)
    }

    fn interpret(self, request: &Envelope, phase: Option<Phase>) -> Result<Verdict, CallError> {
        let response = self.response.ok_or(CallError::NoResponse)?;
        let has_patch = !response.patch.is_empty();
        match request.version {
            Version::V1 => {
                if response.uid != request.uid {
                    return Err(CallError::WrongUid);
                }
                if self.api_version != Version::V1.api_version() || self.kind != "AdmissionReview" {
                    return Err(CallError::WrongVersion);
                }
                if has_patch != response.patch_type.is_some()
                    || response.patch_type.as_deref() == Some("")
                {
                    return Err(CallError::HalfAPatch);
                }
                if has_patch && phase == Some(Phase::Validating) {
                    return Err(CallError::PatchWhileValidating);
                }
            }
            // A denial is relayed whatever type it declares, because Go detects the type by looser
            // rules.
            Version::V1beta1
                if response.allowed && self.api_version == Version::V1.api_version() =>
            {
                return Err(CallError::WrongVersion);
            }
            Version::V1beta1 => {}
        }
        if !response.allowed {
            return Ok(Verdict::Denied(response.denial));
        }
        let is_v1 = request.version == Version::V1;
        if !has_patch || phase == Some(Phase::Validating) {
            return Ok(Verdict::Allowed { mutated: false });
        }
        match count_operations(&response.patch) {
            Some(0) => Ok(Verdict::Allowed { mutated: false }),
            Some(_) if is_v1 && response.patch_type.as_deref() != Some("JSONPatch") => {
                Err(CallError::BadPatch)
            }
            Some(_) => Ok(Verdict::Allowed { mutated: true }),
            None if is_v1 || phase.is_some() => Err(CallError::BadPatch),
            // The webhook may be a validating one, whose patch is ignored in v1beta1.
            None => Ok(Verdict::Unread),
        }
    }
}

impl<'a> Response<'a> {
    fn take(&mut self, key: &str, value: Json<'a>) -> Result<(), WrongType> {
        match key {
            "uid" => set(&mut self.uid, value.string()?),
            "allowed" => set(&mut self.allowed, value.scalar()?),
            "patch" => self.patch = bytes(value)?,
            "patchType" => self.patch_type = value.string()?,
            "warnings" => {
                for warning in value.items()?.unwrap_or_default() {
                    warning.string()?;
                }
            }
            "auditAnnotations" => {
                for (_, annotation) in value.members()?.unwrap_or_default() {
                    annotation.string()?;
                }
            }
            "status" => match value.members()? {
                None => self.denial = Denial::default(),
                Some(members) => members
                    .into_iter()
                    .try_for_each(|(key, value)| self.take_status(&key, value))?,
            },
            _ => {}
        }
        Ok(())
    }

    fn take_status(&mut self, key: &str, value: Json<'a>) -> Result<(), WrongType> {
        match key {
            "message" => set(&mut self.denial.message, value.string()?.map(Cow::into_owned)),
            "reason" => set(&mut self.denial.reason, value.string()?.map(Cow::into_owned)),
            "code" => set(&mut self.denial.code, value.scalar()?),
            "status" | "kind" | "apiVersion" => drop(value.string()?),
            "metadata" | "details" => drop(value.members()?),
            _ => {}
        }
        Ok(())
    }
}

fn set<T>(field: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *field = value;
    }
}

/// Go fills a `[]byte` from base64, line breaks and all, or from a list of numbers.
fn bytes(value: Json<'_>) -> Result<Vec<u8>, WrongType> {
    if let Ok(text) = value.string() {
        return GO_BASE64
            .decode(text.unwrap_or_default().replace(['\r', '\n'], ""))
            .map_err(|_| WrongType);
    }
    let numbers = value.items()?.unwrap_or_default();
    numbers.into_iter().map(|number| Ok(number.scalar()?.unwrap_or(0))).collect()
}

fn count_operations(patch: &[u8]) -> Option<usize> {
    let text = String::from_utf8_lossy(patch);
    let operations = Json::parse(&text)?.items().ok()?.unwrap_or_default();
    // Each operation is an object or `null`.
    operations
        .iter()
        .all(|operation| operation.raw().starts_with(['{', 'n']))
        .then_some(operations.len())
}

/// Only the part before any parameter is judged.
fn could_be_media_type(value: &[u8]) -> bool {
    let is_token =
        |part: &[u8]| !part.is_empty() && !part.iter().any(|b| b"()<>@,:\\\"/[]?= ".contains(b));
    let base = value.split(|b| *b == b';').next().unwrap_or_default().trim_ascii();
    value.is_empty() || !value.is_ascii() || base.splitn(2, |b| *b == b'/').all(is_token)
}

/// The apiserver tries protobuf and YAML on whatever does not start with a brace.
fn could_be_another_encoding(body: &[u8]) -> bool {
    if [&b"k8s\0"[..], b"\xFF\xFE", b"\xFE\xFF"].iter().any(|magic| body.starts_with(magic)) {
        return true;
    }
    // If the first line starts like markup and is not `key: value`, YAML reads the whole document
    // as one scalar.
    let first_line = body.trim_ascii_start().split(|b| *b == b'\n').next().unwrap_or_default();
    let ends_a_key = |(at, b): (usize, &u8)| {
        *b == b':' && !first_line.get(at + 1).is_some_and(u8::is_ascii_graphic)
    };
    if first_line.starts_with(b"<") && !first_line.iter().enumerate().any(ends_a_key) {
        return false;
    }
    // A verdict needs the key `response`: spelled out, escaped, or in base64 behind a tag.
    [&b"response"[..], b"\\", b"!!", b"!<", b"%TAG"]
        .iter()
        .any(|sign| memchr::memmem::find(body, sign).is_some())
}
