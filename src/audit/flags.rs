//! An Event on each object that got in, and that the webhook would have denied or changed.

use kube::Client;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Recheck, Subject};
use crate::admission::parse_review;
use crate::clock;
use crate::k8s::{ApiError, events};
use crate::telemetry::RecheckResult;
use crate::text::{digest, excerpt};

pub struct Flag {
    reason: &'static str,
    message: String,
    /// An `involvedObject`.
    object: Value,
}

/// The Events that wait to be raised. Without a cluster, nothing ever takes them.
#[derive(Default)]
pub struct Flags(Mutex<Vec<Flag>>);

/// All that is read of an object.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Head {
    api_version: String,
    kind: String,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Metadata {
    name: String,
    uid: Option<String>,
    owner_references: Vec<Value>,
}

const MAX_WAITING: usize = 256;

impl Flag {
    pub(super) fn of_review(subject: &Subject, recheck: &Recheck, review: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Review {
            request: Request,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Request {
            object: Option<Head>,
            old_object: Option<Head>,
        }
        Self::new(subject, recheck, || {
            let Review { request } = parse_review(review).ok()?;
            request.object.or(request.old_object)
        })
    }

    /// A key that is equal for two flags with the same reason and object.
    pub fn identity(&self) -> String {
        format!("{} {}", self.reason, self.object)
    }

    pub fn of_object(subject: &Subject, recheck: &Recheck, object: &Value) -> Option<Self> {
        Self::new(subject, recheck, || Head::deserialize(object).ok())
    }

    fn new(subject: &Subject, recheck: &Recheck, read: impl Fn() -> Option<Head>) -> Option<Self> {
        let (reason, verdict) = match recheck.result? {
            RecheckResult::Denied => (
                "BypassDenied",
                format!(
                    "denies it ({}). `webhook-guard report --recheck` shows why",
                    recheck.detail.as_deref().unwrap_or_default()
                ),
            ),
            RecheckResult::Mutated => ("BypassMutated", "would have changed it".into()),
            RecheckResult::Allowed | RecheckResult::Unknown => return None,
        };
        let Head { api_version, kind, metadata: Metadata { name, uid, owner_references } } =
            read()?;
        // A pod has no name yet when it is mutated, so its controller stands for it.
        let mut object = match owner_references.iter().find(|owner| owner["controller"] == true) {
            _ if !name.is_empty() => {
                json!({"apiVersion": api_version, "kind": kind, "name": name, "uid": uid})
            }
            Some(owner) => {
                json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["name"], "uid": owner["uid"]})
            }
            None => return None,
        };
        object["namespace"] = subject.namespace.clone().into();
        let message = format!(
            "webhook-guard: {subject} by {} was admitted while {} was failing. Asked again, the webhook {verdict}",
            subject.user,
            subject.webhook()
        );
        Some(Self { reason, message: excerpt(&message, 1000), object })
    }

    pub async fn raise(&self, client: &Client) -> Result<(), ApiError> {
        let Self { reason, message, object } = self;
        // An Event lasts an hour, and until then the same news has the same name.
        let id = digest(&format!("{object} {message} {}", clock::now().as_second() / 3600), 20);
        let event = json!({"involvedObject": object, "type": "Warning", "reason": reason, "message": message, "action": "Recheck"});
        events::create(client, &id, event).await
    }
}

impl Flags {
    pub(super) fn extend(&self, flag: Option<Flag>) {
        let mut waiting = self.0.lock();
        if waiting.len() < MAX_WAITING {
            waiting.extend(flag);
        }
    }

    pub fn take(&self) -> Vec<Flag> {
        std::mem::take(&mut self.0.lock())
    }
}
