//! Who is asking to do what: the fields of a review that the apiserver sets, and a client cannot
//! forge.

mod compact;
mod skim;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::error::Category;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub version: Version,
    pub uid: String,
    pub operation: Operation,
    /// Spelled as in rules: `resource.group/subresource`.
    pub resource: String,
    /// Empty for cluster-scoped objects, Namespaces among them.
    pub namespace: String,
    /// Empty if the apiserver has not generated the name yet.
    pub name: String,
    pub user: String,
    pub groups: Vec<String>,
    pub dry_run: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V1beta1,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

/// Never quotes the body, which may hold a credential.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotAReview {
    #[error("the body is empty; send an AdmissionReview as JSON")]
    Empty,
    #[error("the JSON is truncated; send the whole AdmissionReview")]
    Truncated,
    #[error("this is not JSON (line {0}, column {1}); send an AdmissionReview as JSON")]
    Syntax(usize, usize),
    #[error(
        "a field is repeated or has the wrong type for an AdmissionReview (line {0}, column {1})"
    )]
    Shape(usize, usize),
    #[error(
        "this is not an AdmissionReview of admission.k8s.io/v1 or v1beta1; check kind and apiVersion"
    )]
    Kind,
    #[error("this is a ConversionReview, not an AdmissionReview")]
    Conversion,
    #[error("the AdmissionReview has no {0}")]
    Missing(&'static str),
}

impl Envelope {
    /// Skips the objects without parsing them, if the apiserver's order of fields allows that.
    ///
    /// The skipped bytes are not checked, so the guard admits nothing without [`Self::read_whole`].
    pub fn read(body: &[u8]) -> Result<Self, NotAReview> {
        let skimmed = skim::after_objects(body).and_then(|rest| skim::read(body, rest));
        skimmed.map_or_else(|| Self::read_whole(body), Ok)
    }

    /// Checks every byte. Objects are skipped without recursion, so their depth has no limit.
    pub fn read_whole(body: &[u8]) -> Result<Self, NotAReview> {
        match body.trim_ascii_start().first() {
            None => return Err(NotAReview::Empty),
            Some(b'[') => return Err(NotAReview::Kind),
            Some(_) => {}
        }
        let review = super::parse_review::<RequestReview<'_>>(body).map_err(|error| match error
            .classify()
        {
            Category::Eof => NotAReview::Truncated,
            Category::Data => NotAReview::Shape(error.line(), error.column()),
            Category::Syntax | Category::Io => NotAReview::Syntax(error.line(), error.column()),
        })?;
        review.try_into()
    }

    /// A guess from the first bytes of a body that is still arriving.
    pub fn peek(start: &[u8]) -> Option<Self> {
        // Closes the request and the review where the objects would begin.
        skim::read(start, b"}}")
    }

    /// A made-up request, for asking what the rules would say of it.
    pub fn sample(user: &str, operation: Operation, resource: &str, namespace: &str) -> Self {
        Self {
            version: Version::V1,
            uid: "u".into(),
            operation,
            resource: resource.into(),
            namespace: namespace.into(),
            name: "x".into(),
            user: user.into(),
            groups: Vec::new(),
            dry_run: false,
        }
    }

    /// Whether it writes a lease or a node, whose callers give up within seconds.
    pub fn is_heartbeat(&self) -> bool {
        matches!(self.resource.as_str(), "leases.coordination.k8s.io" | "nodes" | "nodes/status")
    }

    /// Whether the object is itself a credential, or carries one.
    pub fn is_sensitive(&self) -> bool {
        let resource = self.resource.split('/').next().unwrap_or_default();
        resource == "secrets"
            || self.resource == "serviceaccounts/token"
            || resource.ends_with(".authentication.k8s.io")
            || resource.ends_with(".authorization.k8s.io")
                && !resource.ends_with(".rbac.authorization.k8s.io")
    }
}

impl Version {
    pub fn api_version(self) -> &'static str {
        match self {
            Self::V1 => "admission.k8s.io/v1",
            Self::V1beta1 => "admission.k8s.io/v1beta1",
        }
    }
}

impl Operation {
    pub const ALL: [Self; 4] = [Self::Create, Self::Update, Self::Delete, Self::Connect];

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RequestReview<'a> {
    #[serde(default, borrow)]
    api_version: Cow<'a, str>,
    #[serde(default, borrow)]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    request: Option<Request<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: Option<String>,
    #[serde(borrow)]
    resource: Option<Resource<'a>>,
    #[serde(borrow)]
    request_resource: Option<Resource<'a>>,
    sub_resource: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    operation: Option<Operation>,
    user_info: Option<UserInfo>,
    dry_run: Option<bool>,
}

#[derive(Deserialize)]
struct Resource<'a> {
    #[serde(default, borrow)]
    group: Cow<'a, str>,
    #[serde(borrow)]
    resource: Cow<'a, str>,
}

#[derive(Default, Deserialize)]
struct UserInfo {
    username: Option<String>,
    groups: Option<Vec<String>>,
}

impl TryFrom<RequestReview<'_>> for Envelope {
    type Error = NotAReview;

    fn try_from(review: RequestReview<'_>) -> Result<Self, NotAReview> {
        let version = match (&*review.kind, &*review.api_version) {
            ("AdmissionReview", "admission.k8s.io/v1") => Version::V1,
            ("AdmissionReview", "admission.k8s.io/v1beta1") => Version::V1beta1,
            ("ConversionReview", "apiextensions.k8s.io/v1" | "apiextensions.k8s.io/v1beta1") => {
                return Err(NotAReview::Conversion);
            }
            _ => return Err(NotAReview::Kind),
        };
        let request = review.request.ok_or(NotAReview::Missing("request"))?;
        let uid =
            request.uid.filter(|uid| !uid.is_empty()).ok_or(NotAReview::Missing("request.uid"))?;
        let sent = request.resource.ok_or(NotAReview::Missing("request.resource"))?;
        // With `matchPolicy: Equivalent`, the object may be sent under another group than the
        // client used. Match conditions see the client's group, so the rules must use it too.
        let asked = request.request_resource.filter(|asked| asked.resource == sent.resource);
        let Resource { group, resource } = asked.unwrap_or(sent);

        // The apiserver puts a Namespace's own name in `namespace`, and anyone may choose a name.
        let is_namespace = group.is_empty() && resource == "namespaces";
        let mut resource = resource.into_owned();
        let subresource = request.sub_resource.unwrap_or_default();
        let parts = [[".", &*group], ["/", &subresource]];
        resource.extend(parts.into_iter().filter(|[_, part]| !part.is_empty()).flatten());
        let user = request.user_info.unwrap_or_default();
        Ok(Self {
            version,
            uid,
            operation: request.operation.ok_or(NotAReview::Missing("request.operation"))?,
            resource,
            namespace: if is_namespace {
                String::new()
            } else {
                request.namespace.unwrap_or_default()
            },
            name: request.name.unwrap_or_default(),
            user: user.username.unwrap_or_default(),
            groups: user.groups.unwrap_or_default(),
            dry_run: request.dry_run.unwrap_or(false),
        })
    }
}
