//! Turns a past review into a dry run, which a webhook must answer without side effects.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::{Envelope, Operation};

/// A review that is safe to send again.
#[derive(Clone)]
pub struct DryRun {
    pub envelope: Envelope,
    pub body: Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Objects {
    Whole,
    /// Keeps only the type and namespace, under another name. That is enough to get a verdict, and
    /// it drops any credential and whatever content the webhook may have failed on.
    Emptied,
}

type Object<'a> = BTreeMap<String, &'a RawValue>;

pub fn dry_run(envelope: &Envelope, body: &[u8], objects: Objects) -> Option<DryRun> {
    let mut review: Object<'_> = super::parse_review(body).ok()?;
    let mut request: Object<'_> = serde_json::from_str(review.get("request")?.get()).ok()?;

    let uid = fresh_uid(&envelope.uid);
    let name = if objects == Objects::Whole { &envelope.name } else { "webhook-guard-probe" };
    let mut changes = vec![("uid", json!(uid)), ("dryRun", json!(true))];
    changes.extend((objects == Objects::Emptied).then(|| ("name", json!(name))));
    let options = request.get("options").and_then(|raw| serde_json::from_str(raw.get()).ok());
    if let (Some(Value::Object(mut options)), false) =
        (options, envelope.operation == Operation::Connect)
    {
        options.insert("dryRun".into(), json!(["All"]));
        changes.push(("options", options.into()));
    }
    if objects == Objects::Emptied {
        for key in ["object", "oldObject"] {
            let object =
                request.get(key).and_then(|raw| serde_json::from_str::<Object<'_>>(raw.get()).ok());
            let emptied = object.map(|object| {
            let metadata = json!({"name": name, "namespace": envelope.namespace});
            json!({"apiVersion": object.get("apiVersion"), "kind": object.get("kind"), "metadata": metadata})
        });
            changes.push((key, emptied.into()));
        }
    }

    let raw = |(key, value): &(&str, Value)| Some(((*key).to_owned(), to_raw_value(value).ok()?));
    let changes: Vec<_> = changes.iter().map(raw).collect::<Option<_>>()?;
    request.extend(changes.iter().map(|(key, raw)| (key.clone(), &**raw)));
    let request = to_raw_value(&request).ok()?;
    review.insert("request".into(), &request);
    Some(DryRun {
        envelope: Envelope { uid, name: name.into(), dry_run: true, ..envelope.clone() },
        body: serde_json::to_vec(&review).ok()?.into_boxed_slice().into(),
    })
}

/// Shaped like a UUID, since some webhooks parse it, and never the original's.
fn fresh_uid(original: &str) -> String {
    let hex = crate::text::digest(original, 30);
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &[u8] = br#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{"uid":"u",
        "resource":{"resource":"secrets"},"name":"s","operation":"CREATE",
        "object":{"kind":"Secret","data":{"k":"hunter2"}},"dryRun":false,"options":{"kind":"CreateOptions"}}}"#;

    fn replay(objects: Objects) -> Value {
        let replay = dry_run(&Envelope::read(BODY).unwrap(), BODY, objects).unwrap();
        assert_eq!(Envelope::read_whole(&replay.body).unwrap(), replay.envelope);
        serde_json::from_slice::<Value>(&replay.body).unwrap()["request"].take()
    }

    #[test]
    fn a_replay_is_a_dry_run_of_the_same_object_under_a_new_uid() {
        let request = replay(Objects::Whole);
        assert_eq!(
            (&request["dryRun"], &request["options"]["dryRun"]),
            (&json!(true), &json!(["All"]))
        );
        assert_eq!(request["object"]["data"]["k"], "hunter2");
        assert_ne!(request["uid"], "u");
    }

    #[test]
    fn an_emptied_replay_keeps_no_content() {
        let request = replay(Objects::Emptied);
        assert_eq!(request["object"]["kind"], "Secret");
        assert!(!request.to_string().contains("hunter2"));
    }
}
