//! Every way in which the guard turns a request away. None of them admits it or denies it.

use std::time::Duration;

use http::{Method, StatusCode};

use crate::admission::NotAReview;
use crate::backend::Failure;
use crate::route_name::RouteName;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the method {0} is not allowed; send an AdmissionReview with POST")]
    Method(Method),
    #[error(
        "no route matches the path {0:?}; check the path in clientConfig against the routes' prefixes"
    )]
    NoRoute(String),
    #[error("the body is over the limit of {0} bytes; raise limits.maxBody if it is a real review")]
    TooLarge(usize),
    #[error("the body did not arrive within {0:?}")]
    Stalled(Duration),
    #[error("the body was truncated in transit")]
    Broken,
    #[error(transparent)]
    NotAReview(#[from] NotAReview),
    #[error(
        "too many requests or bytes are in flight; try again, and see whether the webhook is slow"
    )]
    Overloaded,
    #[error(transparent)]
    Starved(Failure),
    #[error("the webhook behind route {route} is failing, and this request is not critical, so it cannot skip it: {}", failure.for_client())]
    Webhook { route: RouteName, failure: Failure },
}

impl Refusal {
    /// A 503 carries no Retry-After: with one, the apiserver would retry until it lost the message.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Method(_) => StatusCode::METHOD_NOT_ALLOWED,
            Self::NoRoute(_) => StatusCode::NOT_FOUND,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Stalled(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Broken | Self::NotAReview(_) => StatusCode::BAD_REQUEST,
            Self::Overloaded | Self::Starved(_) | Self::Webhook { .. } => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        }
    }
}
