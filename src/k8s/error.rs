//! What goes wrong with a call to the apiserver.

use crate::admission::message;
use crate::text::{causes, excerpt};

/// A failed call to the apiserver. Its text is printable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("no cluster to talk to: {0}; give --kubeconfig or set KUBECONFIG")]
    NoCluster(String),
    #[error(
        "only `doctor`, `drill`, `status` and `report` take several contexts; give --context once"
    )]
    SeveralContexts,
    #[error("no credentials for the cluster: {0}")]
    NoCredentials(String),
    #[error("the apiserver cannot be reached: {0}")]
    Away(String),
    #[error(
        "the apiserver has gone silent, so the guard is reconnecting; if this lasts, check the apiserver and any proxy in front of it"
    )]
    SilentWatch,
    #[error("a permission is missing: {0}; grant it (docs/reference/security.md lists the RBAC)")]
    Forbidden(String),
    #[error("someone else changed it first: {0}")]
    Conflict(String),
    #[error("{0}")]
    NotFound(String),
    #[error("the apiserver does not accept these credentials: {0}; renew them")]
    Unauthorized(String),
    #[error("the apiserver is overloaded or failing (HTTP {0}): {1}")]
    Unavailable(u16, String),
    #[error("the apiserver refused: {0}")]
    Refused(String),
    /// A webhook denied it, or could not be called. Only [`Self::quoted`] has what the webhook said.
    #[error("the apiserver refused: {}", message::without_answer(.0))]
    Webhook(String),
}

impl ApiError {
    /// The full text, for the person who made the request. It may quote the object, so it must
    /// never be logged.
    pub fn quoted(&self) -> String {
        match self {
            Self::Webhook(message) => format!("the apiserver refused: {message}"),
            other => other.to_string(),
        }
    }

    /// Names the admission policy that denied a write, if one did. The policy's own message is left
    /// out, since it may quote the object or its parameters.
    pub fn policy_denial(&self) -> Option<String> {
        let text = self.to_string();
        let policy = message::denying_policy(&text)?;
        Some(format!("the admission policy '{policy}' denies the write"))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        let status = match &error {
            kube::Error::Api(status) => status,
            // serde's own message may quote the object.
            kube::Error::SerdeError(error) => {
                let column = error.column();
                return Self::Refused(format!(
                    "its answer is not the JSON expected (column {column})"
                ));
            }
            // kube does not send a name that no object can have, such as one with a slash.
            kube::Error::BuildRequest(kube::core::request::Error::Validation(why)) => {
                return Self::NotFound(excerpt(why, 500));
            }
            _ => return Self::Away(excerpt(&causes(&error), 500)),
        };
        let message = excerpt(&status.message, 500);
        match status.code {
            // A webhook's denial may have any code, and a failed call to one is a 500.
            _ if message::is_about_a_webhook(&message) => Self::Webhook(message),
            401 => Self::Unauthorized(message),
            403 if message.contains(" cannot ") => Self::Forbidden(message),
            code @ (429 | 500..) => Self::Unavailable(code, message),
            404 => Self::NotFound(message),
            409 => Self::Conflict(message),
            _ => Self::Refused(message),
        }
    }
}
